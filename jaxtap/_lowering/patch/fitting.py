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


def new_leaves(mark: MarkParams, value: Any, what: str) -> list[Any]:
    """The leaves of what an edit gives. If the site holds just one array, that may come bare."""
    if (is_array(value) or is_number(value)) and len(mark.present) == 1 and not unreached(mark):
        return [value if index in mark.present else None for index in range(len(mark.avals))]
    leaves = leaves_like(mark.template, value, what)
    if mark.template.static_leaves():
        entries = enumerate(mark.template.structure.leaves_of(value))
        if set_to := [entry for index, entry in entries if entry is not None and index not in mark.template.holes]:
            raise ValueError(
                f"{what} gives a {type(set_to[0]).__name__} for a leaf that is no array, such as a string or a module, "
                "so no edit can replace it. Put None there to keep it."
            )
    return leaves


def check_absent(mark: MarkParams, new: Sequence[Any], what: str) -> None:
    """Refuses a change to a leaf that does not pass the gate, since it could not take effect."""
    constants, zeros = dict(mark.constants), unreached(mark)
    for index, leaf in enumerate(new):
        if index in mark.present or leaf is None:
            continue
        if index in zeros:
            if not _holds_only(0, leaf, mark.avals[index]):
                raise ValueError(
                    f"{what} sets leaf {index}, which the function's own backward pass does not reach. "
                    "Patch the loss, not the step that takes its gradient."
                )
        elif index not in constants:
            raise ValueError(f"{what} sets leaf {index}, which has no adjoint. Put None there.")
        elif not _holds_only(constants[index], leaf, mark.avals[index]):
            change = "has a traced value for" if isinstance(leaf, Tracer) else "changes"
            raise ValueError(
                f"{what} {change} leaf {index}, which is a NumPy array or a Python number, so no edit can replace it. "
                "Put None there to keep it. To edit it, make it a JAX array in the model."
            )


def _holds_only(constant: Any, rows: Any, aval: ShapedArray) -> bool:
    """Whether each row is known to be `constant`, as `Taps` would hold that."""
    if isinstance(rows, Tracer) or not (is_array(rows) or is_number(rows)):
        return False
    rows, constant = np.asarray(rows), np.asarray(constant)
    if is_inexact(aval):
        rows, constant = rows.astype(aval.dtype), constant.astype(aval.dtype)
    try:
        return np.array_equal(*np.broadcast_arrays(rows, constant), equal_nan=True)
    except ValueError:  # The shapes differ.
        return False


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
