"""The effect that keeps records and events in a program: in the forward pass, in their loop, and once.

In `scan(lambda c, x: (c, tap(w, "w")), ...)` the tap does not depend on the step, so differentiation would hoist it out
of the loop, and it would get one row instead of one for each step.

JAX allows a debug effect wherever a model can run, and `remat` does not recompute it. Three of JAX's rules fall
short, so they are extended here. For an equation without this effect, each extension defers to JAX's rule.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from jaxtap._interpreter import compat
from jaxtap._interpreter.primitives import KEEPING_EFFECTS, LOSING_EFFECTS, SHARD_MAP, WHILE


class _TapEffect(compat.DebugEffect):
    pass


tap_effect = _TapEffect()


def _has_taps(params: dict[str, Any]) -> bool:
    return any(tap_effect in jaxpr.effects for jaxpr in jaxprs_in_params(params))


def stay_in_loop(trace: Any, primitive: Primitive, operands: Sequence[Any], params: dict[str, Any]) -> Any:
    """Keeps an equation in the scan that is being rid of its invariants, whether or not it is one."""
    compat.release_effects_after_use(trace)
    unknown = [trace.instantiate_const(trace.to_jaxpr_tracer(operand)) for operand in operands]
    return trace.default_process_primitive(primitive, unknown, params)


def _partial_eval(primitive: Primitive, rule: Callable[..., Any], trace: Any, *operands: Any, **params: Any) -> Any:
    if _has_taps(params) and compat.is_hoisting():
        if primitive in LOSING_EFFECTS and operands:
            return stay_in_loop(trace, primitive, operands, params)
        compat.release_effects_after_use(trace)
    return rule(trace, *operands, **params)


def _while_transpose(rule: Callable[..., Any], cotangents: Sequence[Any], *operands: Any, **params: Any) -> Any:
    """Without the effect, a loop that no cotangent reaches would be gone before JAX could refuse to transpose it."""
    if _has_taps(params) and all(type(cotangent) is ad.Zero for cotangent in cotangents):
        return [None] * len(operands)
    return rule(cotangents, *operands, **params)


def _later_equation(rule: Callable[..., Any], trace: Any, operands: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """The part of a `shard_map` that stays in a scan may have no results, and then JAX would drop it."""
    recipe = rule(trace, operands, *args, **kwargs)
    if recipe.primitive is SHARD_MAP and tap_effect in recipe.effects:
        compat.keep_for_its_effect(trace, operands, recipe)
    return recipe


def _extend_rules() -> None:
    setattr(*compat.LATER_EQUATIONS, functools.partial(_later_equation, getattr(*compat.LATER_EQUATIONS)))
    ad.primitive_transposes[WHILE] = functools.partial(_while_transpose, ad.primitive_transposes[WHILE])
    for primitive, rule in list(pe.custom_partial_eval_rules.items()):
        if primitive in (*LOSING_EFFECTS, *KEEPING_EFFECTS):
            pe.custom_partial_eval_rules[primitive] = functools.partial(_partial_eval, primitive, rule)


_extend_rules()
