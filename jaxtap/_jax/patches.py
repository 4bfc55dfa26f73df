"""All that jaxtap replaces in JAX: what, why, and for how long. Importing jaxtap replaces nothing.

`replaced` takes only these, so nothing else in JAX can be replaced. Each replacement calls the original. But for those
of `watching`, it does no more on a thread where jaxtap is not at work, or for an equation without jaxtap's effect.
Only `BATCH_COND` and `BATCH_WHILE` also act on one that holds a user's custom rule, in which a stream may yet turn up.
"""

# pyright: reportPrivateImportUsage=false

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from jax._src import ad_checkpoint, checkify, pjit, pmap
from jax._src.interpreters import ad, batching, partial_eval
from jax._src.lax.control_flow import loops, solves
from jax.extend.core import primitives

from jaxtap._jax import compat
from jaxtap._jax.replacing import Replacements


@dataclasses.dataclass(frozen=True, eq=False)
class Patch:
    """An attribute of one of JAX's modules or classes, or an entry in one of its tables of rules."""

    owner: Any
    key: Hashable

    def __post_init__(self) -> None:
        self.current()  # If JAX has renamed it, the import fails.

    def current(self) -> Any:
        return self.owner[self.key] if isinstance(self.owner, dict) else getattr(self.owner, str(self.key))


# While any thread runs a wrapped function. `_marking/hooks.py` has the replacements.

# Every public transformation calls one of these three with the user's function. Sites must get their marks before a
# transformation rewrites them, and JAX has no hook for that.
LINEARIZE = Patch(ad, "linearize")
JVP = Patch(ad, "jvp")
BATCH = Patch(batching, "batch")
# These would keep a trace with marks for as long as the traced function lives. The first also tells which calls of a
# function share a trace in JAX.
TRACE_FUNCTION = Patch(partial_eval, "trace_to_jaxpr")
TRACE_CACHES = (Patch(pjit, "_infer_params_cached"), Patch(ad_checkpoint, "_trace_to_jaxpr"))
# Calls share a trace only if these give the same wrapper of the user's function, though marks were made in between.
WRAPPER_CACHES = (
    Patch(loops, "_fori_body_fun"),
    Patch(loops, "_fori_scan_body_fun"),
    Patch(ad_checkpoint, "_dyn_args_fun"),
)
# A custom call with marks takes its scan's step, so JAX could no longer hoist its result, and would save it at each
# step. These two can go with JAX 0.12.1, the last release that hoists.
SPLIT_CUSTOM_CALLS = (
    Patch(partial_eval.JaxprTrace, "process_custom_jvp_call"),
    Patch(partial_eval.JaxprTrace, "process_custom_vjp_call"),
)
# A linear solve runs the user's operator once more to transpose it, which would renumber the operator's sites.
TRANSPOSE_OPERATOR = Patch(solves, "_transpose_one_output")

# For as long as those above, and for good with `stream` or any events, since a gradient outside the wrapper meets
# them later. Each mends a rule of JAX that mishandles an effect. `_jaxpr/effect_rules.py` has the replacements.

# The partial evaluation of `shard_map` and of `custom_vjp` drops an equation with effects if nothing uses its results.
NEW_EQUATION = Patch(partial_eval, "new_eqn_recipe")
# An effect keeps a `while` loop that no cotangent reaches, and JAX then refuses to transpose it.
WHILE_TRANSPOSE = Patch(ad.primitive_transposes, primitives.while_p)
# `remat` saves the results of a custom call with an effect, which it cannot do within a `while` loop.
WHILE_REMAT = Patch(partial_eval.partial_eval_jaxpr_custom_rules, primitives.while_p)
# JAX 0.10 drops a `remat` with effects if those need none of its operands, and nothing uses its results.
REMAT_DCE = (Patch(partial_eval.dce_rules, primitives.remat_p),) if compat.is_before(0, 12, 1) else ()

# For good once `stream` has been called, since JAX transforms a construct around the wrapper after that has returned.
# `_lowering/stream/outer_constructs.py` has the replacements.

# With a batched condition, JAX runs both branches, or further steps, in all lanes, and tells the body nothing.
BATCH_COND = Patch(batching.fancy_primitive_batchers, primitives.cond_p)
BATCH_WHILE = Patch(batching.fancy_primitive_batchers, primitives.while_p)
# Differentiation runs a `while` loop once for its values and again for its tangents, with its effects both times.
# `WHILE_REMAT` gets a second replacement for that, and `WHILE_TRANSPOSE` one that warns of the loop's adjoints.
SPLIT_WHILE = Patch(partial_eval.custom_partial_eval_rules, primitives.while_p)
# `checkify` runs the condition of a `while` loop twice, with its effects both times.
CHECK_WHILE = Patch(checkify.error_checks, primitives.while_p)
# The `remat` of `jax_remat3` recomputes effects too, which the classic one does not.
CALL_REMAT = Patch(ad_checkpoint.RematTraced, "__call__")
# `nn.scan` prunes its body and runs what is left once more. A stream in a `jit` would hide in this function's cache.
PRUNE = Patch(partial_eval, "_dce_jaxpr")
# Differentiation moves out of a `scan` what no step changes, even an effect. The second does so within `remat`.
SCAN_HOISTING = (
    (Patch(loops, "_scan_known_hoisting"), Patch(partial_eval.partial_eval_jaxpr_custom_rules, primitives.scan_p))
    if compat.is_before(0, 12, 2)
    else ()
)

# While a block of `watching` is open, on all threads. `_jax/jits.py` has the replacements.

# Every `jit` makes its function here, also that of a library which has kept `jax.jit` under a name of its own.
MAKE_JIT = Patch(pjit, "make_jit")
# Each call of a pmapped function gets its `jit` from this cache, which may have been filled before the block.
PMAP_CACHE = Patch(pmap, "_cached_shard_map")


@contextlib.contextmanager
def replaced(wrappers: Mapping[Patch, Callable[[Any], Any]]) -> Iterator[None]:
    """Puts what each wrapper makes of JAX's function in its place."""
    with Replacements() as replacements:
        for patch, wrap in wrappers.items():
            if isinstance(patch.owner, dict):
                replacements.replace_item(patch.owner, patch.key, wrap(patch.current()))
            else:
                replacements.replace(patch.owner, str(patch.key), wrap(patch.current()))
        yield


def mended(rules: Mapping[Patch, Callable[..., Any]]) -> contextlib.AbstractContextManager[None]:
    """Puts each rule in the place of JAX's function, which it gets before that function's arguments."""
    wrap = lambda rule, original: lambda *args, **kwargs: rule(original, *args, **kwargs)  # A `partial` is no method.
    return replaced({patch: functools.partial(wrap, rule) for patch, rule in rules.items()})
