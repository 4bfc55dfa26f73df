"""The effect that keeps records and events in a program: in the forward pass, in their loop, and once.

In `scan(lambda c, x: (c, tap(w, "w")), ...)` the tap does not depend on the step, so differentiation would hoist it out
of the loop, and it would get one row instead of one for each step.

JAX allows a debug effect wherever a model can run, and `remat` does not recompute it. Where JAX's rules fall
short, `extensions.py` adds to them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe

from jaxtap._jax import compat


class _TapEffect(compat.DebugEffect):
    pass


tap_effect = _TapEffect()


def stay_in_loop(trace: Any, primitive: Primitive, operands: Sequence[Any], params: dict[str, Any]) -> Any:
    """Keeps an equation in the scan that is being rid of its invariants, whether or not it is one."""
    compat.release_effects_after_use(trace)
    unknown = [trace.instantiate_const(trace.to_jaxpr_tracer(operand)) for operand in operands]
    return trace.default_process_primitive(primitive, unknown, params)


def never_hoist(primitive: Primitive) -> None:
    """Makes every equation of one of jaxtap's primitives stay in its scan."""

    def partial_eval(trace: Any, *operands: Any, **params: Any) -> Any:
        if compat.is_hoisting():
            return stay_in_loop(trace, primitive, operands, params)
        return trace.default_process_primitive(primitive, operands, params)

    pe.custom_partial_eval_rules[primitive] = partial_eval


_anchor_p, ANCHOR_VALUE = Primitive("jaxtap_anchor"), np.int32(0)


def anchor() -> Any:
    """A constant that is never hoisted out of a scan, and so neither is a custom call that takes it."""
    with compat.staging_constants():
        return _anchor_p.bind(ANCHOR_VALUE)


def is_held_anchor(unknown: Any) -> bool:
    """Whether a value that a partial evaluation does not know is an anchor."""
    return compat.producer_of(unknown) is _anchor_p


_anchor_p.def_impl(lambda value: value)
_anchor_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_anchor_p, lambda _, value: [value])
never_hoist(_anchor_p)
