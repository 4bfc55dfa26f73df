"""Checks that what an edit gives fits its site."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer

from jaxtap._jax import compat
from jaxtap._jaxpr.interpreter import Value
from jaxtap._jaxpr.primitives import cast_weakly
from jaxtap._marking.marks import MarkParams
from jaxtap._trees import Template, is_array, is_inexact, is_number


def leaves_like(template: Template, value: Any, what: str) -> list[Any]:
    """The entries of `value` in the holes of `template`."""
    try:
        return template.values_of(value)
    except (ValueError, TypeError) as error:
        given, own = _outline(value), _outline(template.present(range(len(template.holes))))
        raise ValueError(f"{what} has the structure {given}, but the site's is {own}. Keep its structure.") from error


def _outline(value: Any) -> str:
    """A pytree with `*` for each leaf, as in `(*, None)`."""
    return str(jax.tree.structure(value)).removeprefix("PyTreeDef(").removesuffix(")")


def unreached(mark: MarkParams) -> list[int]:
    """The leaves of an adjoint that JAX knows to be zero. They have no operand."""
    return [index for index in mark.gated if index not in mark.present and is_inexact(mark.avals[index])]


def new_leaves(mark: MarkParams, value: Any, what: str, *, is_replacement: bool) -> list[Any]:
    """The leaves of what an edit gives. If the site holds just one array, that may come bare."""
    if (is_array(value) or is_number(value)) and len(mark.present) == 1 and not unreached(mark):
        return [value if index in mark.present else None for index in range(len(mark.avals))]
    leaves = leaves_like(mark.template, value, what)
    _check_absent(mark, leaves, what, is_replacement=is_replacement)
    return leaves


def _check_absent(mark: MarkParams, new: Sequence[Any], what: str, *, is_replacement: bool) -> None:
    """Refuses a change to a leaf that does not pass the gate, since it could not take effect."""
    zeros = unreached(mark)
    for index, leaf in enumerate(new):
        if index in mark.present or leaf is None:
            continue
        if index in zeros and (isinstance(leaf, Tracer) or np.any(leaf)):
            raise ValueError(
                f"{what} sets leaf {index}, which the function's own backward pass does not reach. "
                "Patch the loss, not the step that takes its gradient."
            )
        if index in zeros or (isinstance(leaf, Tracer) and is_replacement):
            continue
        if isinstance(leaf, Tracer) or not np.array_equal(leaf, dict(mark.constants).get(index)):  # pyright: ignore[reportArgumentType]
            raise ValueError(f"{what} changes leaf {index}, which is a constant or has no adjoint. Leave it as it is.")


def conformed(new: Any, aval: ShapedArray, what: str) -> Value:
    """`new` as a value of type `aval`. Only a weak type gives way; any other difference is an error."""
    if not (is_array(new) or is_number(new)):
        raise TypeError(f"{what} gives {type(new).__name__} where the site has an array, {aval.str_short()}.")
    found = jax.typeof(new)
    fits = found.dtype == aval.dtype or (found.weak_type and jnp.result_type(new, aval.dtype) == aval.dtype)
    if found.shape != aval.shape or not fits:
        raise ValueError(
            f"{what} gives {found.dtype}{list(found.shape)} where the site has {aval.dtype}{list(aval.shape)}. "
            "An edit must keep shape and dtype: broadcast or cast its result."
        )
    mapped = aval.sharding.mesh.manual_axes
    if lost := compat.uniform_axes(aval, mapped) - compat.uniform_axes(found, mapped):
        raise ValueError(
            f"{what} varies over {sorted(lost)}, where the site is replicated. Reduce it with jax.lax.pmean."
        )
    return compat.placed_like(cast_weakly(new, aval), aval)
