"""Applies one edit to the operands of a gate."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxtap._errors import explain
from jaxtap._jax import compat
from jaxtap._jax.batching import select_leading
from jaxtap._jaxpr.constructs import LOOPS, Axis, Kind
from jaxtap._jaxpr.interpreter import Ambient
from jaxtap._jaxpr.primitives import cast_weakly
from jaxtap._lowering.extras import Extras, call_with
from jaxtap._lowering.options import Options
from jaxtap._lowering.values import batch_dims_back, batch_dims_first
from jaxtap._marking.eqn_contexts import EqnContext
from jaxtap._marking.labels import Call, Label
from jaxtap._marking.marks import MarkParams, batched_by
from jaxtap._marking.session import running_user_code
from jaxtap._trees import Template, is_array, is_inexact, is_number


class KeptValueError(ValueError):
    """An edit has used a value from a trace that is over."""


_LEAKED = (
    "uses a value that was kept from inside a jit, remat, loop, branch or vmap, and exists only there. If another "
    "edit kept it, capture it first with jaxtap.transform, and then give it to jaxtap.patch."
)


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


def _new_leaves(mark: MarkParams, value: Any, what: str) -> list[Any]:
    """The leaves of what an edit gives. If the site holds just one array, that may come bare."""
    if (is_array(value) or is_number(value)) and len(mark.present) == 1 and not _unreached(mark):
        return [value if index in mark.present else None for index in range(len(mark.avals))]
    return leaves_like(mark.template, value, what)


def conformed(new: Any, aval: Any, what: str) -> Any:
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


def _shard_index(axis: Axis, aval: Any) -> Any:
    """This shard's row. A value that is replicated over a mesh axis must stay so, and takes the first shard's."""
    uniform, index = compat.uniform_axes(aval, [name for name, _ in axis.mesh_axes]), 0
    for name, size in axis.mesh_axes:
        index = index * size + (0 if name in uniform else jax.lax.axis_index(name))
    return index


def _unreached(mark: MarkParams) -> list[int]:
    """The leaves of an adjoint that JAX knows to be zero. They have no operand."""
    return [index for index in mark.gated if index not in mark.present and is_inexact(mark.avals[index])]


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    """One of the options of `patch`, at one gate."""

    index: int  # Among the options.
    what: str  # Names the edit and its site, to begin a message.
    eqn_context: EqnContext
    extras: Callable[[Ambient], Extras]

    def __call__(self, options: Options, mark: MarkParams, leaves: Sequence[Any], ambient: Ambient) -> list[Any]:
        """The new operands of a gate whose leaves are `leaves`. The context's operands are the replacements."""
        what, index, eqn_context = self.what, self.index, self.eqn_context  # A kept use must not hold the lowering.
        if index in ambient.operands:
            return _Change(None, what, eqn_context).apply(mark, leaves, ambient.steps, ambient.operands[index])

        def edited(values: Sequence[Any], leaves: Sequence[Any], extras: Extras) -> list[Any]:
            return _Change(functools.partial(call_with, extras, values[index]), what, eqn_context).apply(mark, leaves)

        return options.call((index, what), edited, list(leaves), self.extras(ambient))


@dataclasses.dataclass(frozen=True)
class _Change:
    change: Any  # A function of the site's value, or `None` for a replacement.
    what: str
    eqn_context: EqnContext

    def apply(
        self, mark: MarkParams, leaves: Sequence[Any], steps: Sequence[Any] = (), replacement: Any = None
    ) -> list[Any]:
        batch_dims = mark.batch_dims[: len(leaves)]
        old = list(map(batch_dims_first, leaves, batch_dims))
        # What an edit computes gets a path component of its own, so that it renumbers no site of the model.
        with jax.named_scope(Label("edit", Call("group", "edit"), "unmarked")), compat.own_tracebacks():
            new = self._mapped(mark, old) if callable(self.change) else self._replaced(mark, old, steps, replacement)
        return list(map(batch_dims_back, new, batch_dims))

    def _mapped(self, mark: MarkParams, leaves: list[Any]) -> list[Any]:
        def one_example(*examples: Any) -> tuple[Any, ...]:
            present = dict(zip(mark.present, examples, strict=True))
            unreached = _unreached(mark)
            # What an edit makes of these zeros is computed at once, to see that it is still zero.
            with jax.ensure_compile_time_eval() if unreached else contextlib.nullcontext():
                zeros = {index: jnp.zeros(mark.avals[index].shape, mark.avals[index].dtype) for index in unreached}
                given = [(dict(mark.constants) | zeros | present).get(index) for index in range(len(mark.avals))]
                new = _new_leaves(mark, self._call(mark.template.present(given)), self.what)
            self._check_absent(mark, new)
            return tuple(conformed(new[index], jax.typeof(old), self.what) for index, old in present.items())

        fn = one_example
        for level in reversed(range(len(mark.sizes))):
            axes = tuple(None if batch_dims[level] is None else 0 for batch_dims in mark.batch_dims[: len(leaves)])
            fn = jax.vmap(fn, axes, axes, mark.names[level]) if 0 in axes else fn
        try:
            return list(fn(*leaves))
        except ValueError as error:
            if "out_axes" in str(error):
                explain(error, f"jaxtap: {self.what} mixes a batched leaf into one that vmap does not batch.")
            raise

    def _call(self, value: Any) -> Any:
        known = set(map(id, compat.escaped_constants()))
        try:
            with running_user_code():
                result = self.change(value)
        except jax.errors.UnexpectedTracerError as error:
            raise KeptValueError(f"{self.what} {_LEAKED}") from error
        except Exception as error:
            explain(error, f"jaxtap: this was raised by {self.what[0].lower()}{self.what[1:]}.")
            raise
        used = [stale for stale in compat.escaped_constants() if id(stale) not in known]
        if used or any(map(compat.has_escaped, jax.tree.leaves(result))):
            raise KeptValueError(f"{self.what} {_LEAKED}")
        return result

    def _check_absent(self, mark: MarkParams, new: Sequence[Any]) -> None:
        """Refuses a change to a leaf that does not pass the gate, since it could not take effect."""
        unreached = _unreached(mark)
        for index, leaf in enumerate(new):
            if index in mark.present or leaf is None:
                continue
            if index in unreached and (isinstance(leaf, Tracer) or np.any(leaf)):
                raise ValueError(
                    f"{self.what} sets leaf {index}, which the function's own backward pass does not reach. "
                    "Patch the loss, not the step that takes its gradient."
                )
            if index in unreached or (isinstance(leaf, Tracer) and not callable(self.change)):
                continue
            if isinstance(leaf, Tracer) or not np.array_equal(leaf, dict(mark.constants).get(index)):  # pyright: ignore[reportArgumentType]
                raise ValueError(
                    f"{self.what} changes leaf {index}, which is a constant or has no adjoint. Leave it as it is."
                )

    def _replaced(self, mark: MarkParams, leaves: list[Any], steps: Sequence[Any], replacement: Any) -> list[Any]:
        rows = _new_leaves(mark, replacement, self.what)
        self._check_absent(mark, rows)
        return [
            old if rows[index] is None else self._row(rows[index], old, batched_by(batch_dims), steps)
            for index, old, batch_dims in zip(mark.present, leaves, mark.batch_dims, strict=False)
        ]

    def _check_rows(self, given: tuple[int, ...], axes: Sequence[Axis], aval: Any) -> None:
        sizes = iter(aval.shape)  # Those of the `vmap`s come first.
        shape = [next(sizes) if axis.kind is Kind.VMAP else axis.size for axis in axes] + list(sizes)
        pairs = zip(reversed(shape), reversed(given), strict=False)
        if len(given) > len(shape) or any(size is not None and n not in (1, size) for size, n in pairs):
            raise ValueError(
                f"{self.what} has the shape {list(given)}, which does not broadcast to the {shape} that Taps would "
                "hold, with a row for each step, example or shard. Give it that shape, or give a function."
            )

    def _row(self, rows: Any, old: Any, is_batched: Sequence[bool], steps: Sequence[Any]) -> Any:
        """This step's and this shard's part of a replacement. Past its last row, a `while` loop goes unedited."""
        axes, aval = self.eqn_context.leading_axes(is_batched), jax.typeof(old)
        if not (is_array(rows) or is_number(rows)):
            return conformed(rows, aval, self.what)  # Raises.
        self._check_rows(np.shape(rows), axes, aval)
        if np.size(rows) == 0:
            return old
        own_axes = aval.ndim - sum(axis.kind is Kind.VMAP for axis in axes)
        absent = len(axes) + own_axes - np.ndim(rows)  # It is the same all along these first axes.
        step, is_covered, position = iter(steps), None, 0
        for number, axis in enumerate(axes):
            index = next(step) if axis.kind in LOOPS else None
            if number < absent:
                continue
            if axis.kind is Kind.VMAP:
                position += 1
                continue
            if axis.kind is Kind.WHILE:
                is_covered = (index < rows.shape[position]) & (True if is_covered is None else is_covered)
            index = 0 if rows.shape[position] == 1 else _shard_index(axis, aval) if index is None else index
            rows = jax.lax.dynamic_index_in_dim(jnp.asarray(rows), index, position, keepdims=False)
        new = conformed(rows if np.shape(rows) == aval.shape else jnp.broadcast_to(rows, aval.shape), aval, self.what)
        return new if is_covered is None else select_leading(is_covered, new, old)
