"""Mends those of JAX's rules that would drop or refuse an equation with jaxtap's effect. `_jax/patches.py` lists them.

For an equation without that effect, each defers to JAX's rule.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.interpreters import ad

from jaxtap._jax import compat, patches
from jaxtap._jax.replacing import Shared
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._jaxpr.stripping import without


def _while_transpose(rule: Callable[..., Any], cotangents: Sequence[Any], *operands: Any, **params: Any) -> Any:
    has_effect = any(tap_effect in jaxpr.effects for jaxpr in jaxprs_in_params(params))
    if has_effect and all(type(cotangent) is ad.Zero for cotangent in cotangents):
        return [None] * len(operands)
    return rule(cotangents, *operands, **params)


def _is_record_or_event(eqn: JaxprEqn) -> bool:
    return tap_effect in eqn.effects and not construct_of(eqn).bodies


def _while_remat(rule: Callable[..., Any], policy: Any, unknown: Sequence[bool], at_hand: Any, eqn: JaxprEqn) -> Any:
    if tap_effect not in eqn.effects or any(unknown):
        return rule(policy, unknown, at_hand, eqn)
    silent = eqn.replace(params=without(_is_record_or_event, eqn.params), effects=eqn.effects - {tap_effect})
    return eqn, *rule(policy, unknown, at_hand, silent)[1:]


def _remat_dce(rule: Callable[..., Any], used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    (used_operands, kept), eqn = rule(used, *rest), rest[-1]
    if kept is None and tap_effect in eqn.effects:
        params = eqn.params | {"jaxpr": compat.only_effects(eqn.params["jaxpr"]), "prevent_cse": False}
        kept = eqn.replace(invars=[], outvars=[], params=params, effects=params["jaxpr"].effects)
    return used_operands, kept


def _new_equation(rule: Callable[..., Any], trace: Any, operands: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    recipe = rule(trace, operands, *args, **kwargs)
    if tap_effect in recipe.effects:
        compat.keep_for_its_effect(trace, operands, recipe)
    return recipe


@Shared
def keeping_effects() -> contextlib.AbstractContextManager[None]:
    rules = {
        patches.NEW_EQUATION: _new_equation,
        patches.WHILE_TRANSPOSE: _while_transpose,
        patches.WHILE_REMAT: _while_remat,
        **dict.fromkeys(patches.REMAT_DCE, _remat_dce),
    }
    return patches.mended(rules)


@functools.cache
def keep_effects_for_good() -> None:
    """For a program that leaves its wrapper with the effect in it."""
    keeping_effects.__enter__()
