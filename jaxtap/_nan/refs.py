"""Turns an equation on refs into a function of their contents, so that each element of a ref can be followed."""

from __future__ import annotations

import itertools
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.ref import AbstractRef

from jaxtap._jax.effects import AccumEffect, WriteEffect
from jaxtap._jaxpr.interpreter import bind


def is_ref_type(aval: Any) -> bool:
    return isinstance(aval, AbstractRef)


def held_type(aval: Any) -> Any:
    """The type of a ref's contents. Any other type is its own."""
    return aval.inner_aval if is_ref_type(aval) else aval


def has_refs(eqn: JaxprEqn) -> bool:
    return any(is_ref_type(atom.aval) for atom in (*eqn.invars, *eqn.outvars))


def bind_on_contents(eqn: JaxprEqn, *values: Any) -> list[Any]:
    """The results of an equation, then what each ref among its operands holds afterwards. Contents stand for refs."""
    are_refs = [is_ref_type(atom.aval) for atom in eqn.invars]
    operands: list[Any] = [jax.new_ref(x) if is_ref else x for x, is_ref in zip(values, are_refs, strict=True)]
    pairs = zip(bind(eqn, operands), eqn.outvars, strict=True)
    results = [result[...] if is_ref_type(var.aval) else result for result, var in pairs]
    refs = itertools.compress(operands, are_refs)
    # After `jax.freeze`, a ref can no longer be read.
    writes = any(isinstance(effect, WriteEffect | AccumEffect) for effect in eqn.effects)
    return [*results, *((ref[...] for ref in refs) if writes else itertools.compress(values, are_refs))]
