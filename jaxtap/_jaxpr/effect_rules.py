"""Extends those of JAX's rules that would move, drop or refuse an equation with jaxtap's effect.

For an equation without that effect, each extension defers to JAX's rule.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from jaxtap._jax import compat
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.effect import stay_in_loop, tap_effect
from jaxtap._jaxpr.primitives import KEEPING_EFFECTS, LOSING_EFFECTS, WHILE
from jaxtap._jaxpr.stripping import without


def _has_taps(params: dict[str, Any]) -> bool:
    return any(tap_effect in jaxpr.effects for jaxpr in jaxprs_in_params(params))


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


def _is_record_or_event(eqn: JaxprEqn) -> bool:
    return tap_effect in eqn.effects and not construct_of(eqn).bodies


def _while_remat(rule: Callable[..., Any], policy: Any, unknown: Sequence[bool], at_hand: Any, eqn: JaxprEqn) -> Any:
    """`remat` would save the results of a custom call with an effect, which it cannot do in a `while` loop."""
    if tap_effect not in eqn.effects or any(unknown):
        return rule(policy, unknown, at_hand, eqn)
    silent = eqn.replace(params=without(_is_record_or_event, eqn.params), effects=eqn.effects - {tap_effect})
    return eqn, *rule(policy, unknown, at_hand, silent)[1:]


def _later_equation(rule: Callable[..., Any], trace: Any, operands: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """The rules of `shard_map` and `custom_vjp` would drop an equation whose results nothing uses, effects and all."""
    recipe = rule(trace, operands, *args, **kwargs)
    if tap_effect in recipe.effects:
        compat.keep_for_its_effect(trace, operands, recipe)
    return recipe


def _extend_rules() -> None:
    setattr(*compat.LATER_EQUATIONS, functools.partial(_later_equation, getattr(*compat.LATER_EQUATIONS)))
    ad.primitive_transposes[WHILE] = functools.partial(_while_transpose, ad.primitive_transposes[WHILE])
    remat_rules: Any = pe.partial_eval_jaxpr_custom_rules
    remat_rules[WHILE] = functools.partial(_while_remat, remat_rules[WHILE])
    for primitive, rule in list(pe.custom_partial_eval_rules.items()):
        if primitive in (*LOSING_EFFECTS, *KEEPING_EFFECTS):
            pe.custom_partial_eval_rules[primitive] = functools.partial(_partial_eval, primitive, rule)


_extend_rules()
