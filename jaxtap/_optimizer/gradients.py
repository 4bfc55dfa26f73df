"""Finds which of an optimizer's inputs is the gradient of a weight.

It is the one that comes from the weight's adjoints, however the step has summed, averaged or clipped those. Two kinds
of weights need another way:

- One behind `stop_gradient` or a custom rule has no adjoint, and one whose adjoint goes through a matrix product, as
  in DP-SGD, is not followed there. Its gradient is the input that its update comes from.
- `optax.set_to_zero` never reads its gradient. That is then what the adjoint had become when the other gradients were
  finished: the last value that comes from it in the statements that made those.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
from jax.extend.core import Literal

from jaxtap._optimizer.graph import Operation, Value, upstream
from jaxtap._optimizer.updates import Update, is_differentiated
from jaxtap._optimizer.views import Transposed, View, move_to, origin_of, simplified
from jaxtap._trees import is_inexact


def _statement(operation: Operation) -> Hashable:
    """A whole backward pass counts as one."""
    return operation.eqn_context.transposes or operation.statement


def _is_forward(value: Value) -> bool:
    """Weights that a forward pass reads may come from an earlier gradient, as in SAM. That is not this one."""
    return is_differentiated(value) and not (value.maker and value.maker.eqn_context.transposes)


class Gradients:
    def __init__(
        self, operations: Sequence[Operation], updates: Sequence[Update], weights: Mapping[Value, Value]
    ) -> None:
        """`weights` maps each adjoint of a weight to the root of that weight."""
        self._weights, self._shapes = weights, {update.new.shape for update in updates}
        operands = (operand.outermost() for each in operations if each.library for operand in each.operands)
        inputs = (each for each in operands if not each.unmarked().library and is_inexact(each.atom.aval))
        self._inputs = dict.fromkeys(inputs)
        self._read = self._by_weight(self._inputs)

    def _by_weight(self, values: Iterable[Value]) -> dict[Value, list[Value]]:
        """For the root of each weight, those of the values that come from its adjoints."""
        found: dict[Value, list[Value]] = collections.defaultdict(list)
        for value in values:
            sources = upstream(value, lambda each: each.library or _is_forward(each))
            for root in {self._weights[each] for each in sources if each in self._weights}:
                found[root].append(value)
        return dict(found)

    @functools.cached_property
    def _unread(self) -> dict[Value, list[Value]]:
        makers = [value.maker for values in self._read.values() for value in values if value.maker]
        statements = set(map(_statement, makers))
        bodies = dict.fromkeys(maker.body for maker in makers)
        operations = (operation for body in bodies for operation in body.operations)
        results = (result for each in operations if _statement(each) in statements for result in each.results)
        return self._by_weight(each for each in results if each.shape in self._shapes)

    def of(self, update: Update) -> Value | None:
        root = origin_of(update.old).root
        candidates = [each for each in self._read.get(root, ()) if _fits(each, update)]
        if feeding := self._feeding(update):
            candidates = [each for each in candidates if each in feeding] if candidates else feeding
        elif not candidates:
            candidates = [each for each in self._unread.get(root, ()) if _fits(each, update)][-1:]
        return candidates[0] if len({each.unmarked() for each in candidates}) == 1 else None

    def _feeding(self, update: Update) -> list[Value]:
        """The gradients among the inputs that an update comes from."""
        inputs = (each for each in upstream(update.amount.value, self._inputs.__contains__) if each in self._inputs)
        return [each for each in inputs if _fits(each, update) and _is_gradient(each)]


def _fits(gradient: Value, update: Update) -> bool:
    """A `vmap` may put its axis anywhere, or leave it out."""
    return gradient.shape == update.new.shape or bool(update.operation.eqn_context.vmaps)


def _is_gradient(value: Value) -> bool:
    """Whether an input of the optimizer comes from a differentiation, or is the zeros that JAX gives in its place."""
    root = origin_of(value).root
    if root.maker is None and root.index is not None:  # A weight or the optimizer's state.
        return False
    is_start = lambda each: each.library or is_differentiated(each)
    if any(map(is_differentiated, upstream(value, is_start, mixes=True))):
        return True
    zeros = (each.maker for each in upstream(value, is_start) if each.maker and _is_zeros(each.maker))
    return any(not maker.body.optimizers.is_initial_state(maker.eqn) for maker in zeros)


def _is_zeros(operation: Operation) -> bool:
    operands = operation.eqn.invars
    return len(operands) == 1 and isinstance(operands[0], Literal) and bool(np.all(operands[0].val == 0))


def view_under_vmap(gradient: Value, update: Update) -> View | None:
    """The transpositions on the way from a gradient to the new weight, which bring their batch axes into line."""
    following = upstream(update.new, lambda each: each is gradient)
    if gradient not in following:
        return None
    moves, value = [], following[gradient]
    while value is not None:
        moves.append(move_to(value))
        value = following[value]
    return simplified(move for move in moves if isinstance(move, Transposed))
