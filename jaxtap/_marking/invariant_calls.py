"""Lets the results of a custom call be hoisted out of a scan, while its marks stay.

A custom call with marks takes the scan's step as an operand, so that each step has a row. If no step changes its
other operands, as for a quantized weight, the backward pass would then save the same result at each step. So the
results come from a second call without marks, which JAX hoists. XLA removes the first unless its sites are selected.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import eval_jaxpr

from jaxtap._jax import compat, custom_calls
from jaxtap._jaxpr.interpreter import stage
from jaxtap._jaxpr.stripping import without
from jaxtap._marking import marks
from jaxtap._marking.labels import Call, hidden

_CALL = Call("group", "step")


def anchored(steps: Sequence[Any]) -> tuple[Any, ...]:
    """The steps as operands for a custom call. Each passes a gate, by which it is told from the call's own operands."""
    return tuple(marks.lone_gate(_CALL, step, "step") for step in steps)


def _is_anchored(unknown: Any) -> bool:
    primitive, params = compat.producer_of(unknown)
    return primitive is marks.gate_p and params["mark"].phase == "step"


def _are_steps(unknown: Sequence[Any]) -> bool:
    """The call's rules take the anchored steps. Its function closes over them as they were before their gates."""
    anchors = list(filter(_is_anchored, unknown))
    steps = {id(step) for anchor in anchors for step in (anchor, *compat.operands_of(anchor))}
    return steps.issuperset(map(id, unknown))


def hoisting_results(original: Callable[..., Any]) -> Callable[..., Any]:
    """Replaces the partial evaluation of a custom call."""

    def process(trace: Any, primitive: Any, function: Any, *rest: Any, **params: Any) -> Any:
        results, (*rules, operands) = original(trace, primitive, function, *rest, **params), rest
        unknown = [each for each in operands if compat.is_unknown(each, trace)]
        if not unknown or not _are_steps(unknown):
            return results
        if not any(compat.is_unknown(each, trace) for each in results):  # JAX 0.10 splits a `custom_jvp` call itself.
            return results
        staged = stage(function.call_wrapped, list(map(jax.typeof, operands)))
        silent = without(marks.is_mark, staged.jaxpr)
        if silent.effects:  # They must not happen twice.
            return results
        plain = custom_calls.replace_subfun(function, lambda *values: eval_jaxpr(silent, (), *staged.consts, *values))
        known = [np.zeros(each.shape, each.dtype) if compat.is_unknown(each, trace) else each for each in operands]
        with hidden():
            return original(trace, primitive, plain, *rules, known, **params)

    return process
