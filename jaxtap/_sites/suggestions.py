"""The op or call that a pattern probably meant, where it matches no site."""

import difflib

from jaxtap._jax import origins
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.primitives import op_name
from jaxtap._marking import marks
from jaxtap._marking.eqn_contexts import walk
from jaxtap._paths import unnumbered
from jaxtap._sites.survey import Survey


def _names(jaxpr: Jaxpr) -> set[str]:
    """The ops of a jaxpr, and the functions that were running when its equations were traced."""
    names: set[str] = set()
    for _, eqn, construct, eqn_context in walk(jaxpr):
        if marks.is_mark(eqn) or eqn_context.hidden or eqn_context.transposes or eqn_context.in_jax_function:
            continue
        # Of JAX's own functions, the outermost is the one that the user called.
        outermost = max(len(list(origins.jax_callers(eqn))) - 1, 0)
        names.update(f"{code.co_name}()" for code in origins.callers(eqn)[outermost:] if code.co_name.isidentifier())
        if construct.is_jax_function:
            names.add(f"{construct.name}()")
        if not construct.is_inline:
            names.add(f"@{op_name(eqn)}")
    return names


def _stem(name: str) -> str:
    """`gelu` for `jax.nn.GELU()#1` and for `@gelu`."""
    return unnumbered(name).removeprefix("@").removesuffix("()").rpartition(".")[2].lower()


def suggest(pattern: str, survey: Survey) -> list[str]:
    """Patterns like this one that end in an op or a call. A call comes before the op of the same name."""
    *outer, last = pattern.split("/")
    parents = [part for part in outer if not unnumbered(part).endswith("()")]  # Calls add nothing to paths.
    names, wanted = _names(survey.jaxpr), _stem(last)
    stems = {_stem(name) for name in names}
    containing = sorted(stem for stem in stems if len(wanted) > 2 and wanted in stem.split("_"))
    closest = (difflib.get_close_matches(wanted, stems, n=1, cutoff=0.75) or containing)[:1]
    meant = sorted((name for name in names if _stem(name) in closest), key=lambda name: name.startswith("@"))
    return [each for name in meant if (each := "/".join([*parents, name])) != pattern]
