"""`Taps`, the result of a capture."""

import dataclasses
from typing import Any

import jax

from jaxtap._taps.contents import Contents
from jaxtap._taps.printing.tables import markup, text
from jaxtap._taps.scalars import records, scalars


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Taps(Contents):
    """The values that one call captured. It is a pytree, so it can leave `jit`, `vmap` and `scan`.

    Each attribute is a read-only mapping from path to value, in the order of the forward pass. A key is a whole
    path, or an end of one that is unique. Each enclosing loop or `vmap` adds a leading axis, outermost first.
    The `stack(pattern)` of an attribute joins the values of several sites.

    Attributes:
        intermediates: The result of each module, scope, tag, op and call.
        inputs: The array-holding arguments of each module, op and call, and what flows into each scope.
        carries: The carry of each loop after each step.
        weights: A dict of each module's own trainable arrays, by name. A module with none has no entry.
        adjoints: The gradient that a zero added to the intermediate would get.
        input_adjoints: The same for inputs.
        carry_adjoints: The same for carries.
        weight_adjoints: The gradient that reaches the weights through that call of the module.
        tangents: The tangent of each intermediate, under a `jvp` or `jacfwd` that the function takes.
        gradients: What the step hands to its optimizer for each module's weights, however often it calls the module.
        updates: What the optimizer adds to those weights.
        ran: For sites under `cond` or `while`, a mask over the leading axes. Rows that did not run hold zeros.
        trip_counts: How often each `while` loop ran.
    """

    def scalars(self) -> dict[str, float]:
        """Every captured number under its own name, for TensorBoard or Weights & Biases.

        All arrays leave the device together. Rows that did not run are left out, and trip counts are included. A
        row that `steps` kept goes by its step.

        Returns:
            Python floats keyed `attribute/path[/leaf][/statistic][/row]`. A complex number gives `real` and `imag`.
            Keys that would coincide have the parts after the path in brackets: `intermediates/blocks[0]`.

        Raises:
            ValueError: If a value is neither a scalar nor reduced, or if it is traced.

        Example:
            >>> _, taps = jaxtap.transform(lambda x: jaxtap.tap(x, "x"), reduce=jaxtap.rms)(jnp.array([1.0, 7.0]))
            >>> taps.scalars()
            {'intermediates/x': 5.0}
        """
        return scalars(self)

    def records(self) -> list[dict[str, Any]]:
        """The numbers of `scalars` as the rows of a data frame, for pandas or Polars.

        Returns:
            A dict for each number, with `attribute`, `path`, `leaf`, `row` and `value`. `leaf` is its place in the
            value, such as `"0/rms"`, or `""` for a bare array. `row` is a tuple: its index in that array, with
            the step for a row that `steps` kept.

        Raises:
            ValueError: If a value is neither a scalar nor reduced, or if it is traced.

        Example:
            >>> _, taps = jaxtap.transform(lambda x: jaxtap.tap(x, "x"), reduce=jaxtap.rms)(jnp.array([1.0, 7.0]))
            >>> taps.records()
            [{'attribute': 'intermediates', 'path': 'x', 'leaf': '', 'row': (), 'value': 5.0}]
        """
        return records(self)

    def __repr__(self) -> str:
        return text(self)

    def _repr_html_(self) -> str:
        return markup(self)
