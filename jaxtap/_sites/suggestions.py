"""The op or call that a pattern probably meant, where it matches no site."""

import difflib
from typing import Any

from jaxtap._interpreter import compat
from jaxtap._paths import unnumbered
from jaxtap._sites import marks
from jaxtap._sites.survey import Survey


def _names(jaxpr: Any, seen: set[int]) -> set[str]:
    """The ops of a jaxpr, and the functions that were running when its equations were traced."""
    names: set[str] = set()
    for eqn in jaxpr.eqns:
        if marks.is_mark(eqn):
            continue
        callers = compat.callers(eqn)
        inside_jax = len(list(compat.jax_callers(eqn)))
        # Of JAX's own functions, the outermost is the one that the user called.
        names.update(f"{code.co_name}()" for code in callers[max(inside_jax - 1, 0) :] if code.co_name.isidentifier())
        if not compat.is_inline(eqn):
            names.add(f"@{compat.op_name(eqn)}")
        for body in map(compat.opened, compat.bodies(eqn)):
            if compat.is_jax_function(body):
                names.add(f"{body.debug_info.func_name.lstrip('_')}()")
            elif id(body) not in seen:
                seen.add(id(body))
                names |= _names(body, seen)
    return names


def _stem(name: str) -> str:
    return unnumbered(name).removeprefix("@").removesuffix("()")


def suggest(pattern: str, survey: Survey) -> list[str]:
    """Patterns like this one that end in an op or a call. A call comes before the op of the same name."""
    parent, slash, last = pattern.rpartition("/")
    names = _names(survey.jaxpr, set()) - {unnumbered(last)}
    stems = difflib.get_close_matches(_stem(last), {_stem(name) for name in names}, n=1, cutoff=0.75)
    return [parent + slash + name for stem in stems for name in (f"{stem}()", f"@{stem}") if name in names]
