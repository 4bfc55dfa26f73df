"""The op or call that a pattern probably meant, where it matches no site."""

import difflib

from jaxtap._interpreter import compat
from jaxtap._interpreter.compat import Jaxpr
from jaxtap._interpreter.primitives import op_name
from jaxtap._paths import unnumbered
from jaxtap._sites import marks
from jaxtap._sites.places import walk
from jaxtap._sites.survey import Survey


def _names(jaxpr: Jaxpr) -> set[str]:
    """The ops of a jaxpr, and the functions that were running when its equations were traced."""
    names: set[str] = set()
    for _, eqn, construct, place in walk(jaxpr):
        if marks.is_mark(eqn) or place.hidden or place.transposes or place.in_jax_function:
            continue
        # Of JAX's own functions, the outermost is the one that the user called.
        outermost = max(len(list(compat.jax_callers(eqn))) - 1, 0)
        names.update(f"{code.co_name}()" for code in compat.callers(eqn)[outermost:] if code.co_name.isidentifier())
        if construct.is_jax_function:
            names.add(f"{construct.name}()")
        if not construct.is_inline:
            names.add(f"@{op_name(eqn)}")
    return names


def _stem(name: str) -> str:
    return unnumbered(name).removeprefix("@").removesuffix("()")


def suggest(pattern: str, survey: Survey) -> list[str]:
    """Patterns like this one that end in an op or a call. A call comes before the op of the same name."""
    parent, slash, last = pattern.rpartition("/")
    names = _names(survey.jaxpr) - {unnumbered(last)}
    stems = difflib.get_close_matches(_stem(last), {_stem(name) for name in names}, n=1, cutoff=0.75)
    return [parent + slash + name for stem in stems for name in (f"{stem}()", f"@{stem}") if name in names]
