"""Finds where a step changes each weight by what an optimizer has computed.

    u = mul m -0.01        optax's `update`
    v = add w u            anyone's code. `w` is a weight that a module reads, so `u` is its update.

A Keras optimizer adds to the weights itself, in several parts, so there the update is the new weight less the old.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jaxtap._jaxpr.primitives import ADD, COPYING, SUBTRACT
from jaxtap._marking import marks
from jaxtap._optimizer.graph import Operation, Value, upstream
from jaxtap._optimizer.libraries import Library, is_moving_average
from jaxtap._optimizer.views import alternatives_of, origin_of


class Difference(NamedTuple):
    """An array that is one value less another of the same body. `None` stands for zero."""

    plus: Value | None
    minus: Value | None = None

    @property
    def value(self) -> Value:
        value = self.plus or self.minus
        assert value is not None
        return value


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """One change of one stored array."""

    old: Value
    new: Value
    amount: Difference
    operation: Operation  # The one that makes the new weight.


def find_updates(operations: Sequence[Operation], weights: Collection[Value]) -> list[Update]:
    """`weights` has the roots of the arrays that modules read."""
    updates = [*_added_updates(operations, weights), *_keras_updates(operations, weights)]
    # A step may compute the new weights twice, such as once for a metric.
    distinct = {(origin_of(each.old), origin_of(each.amount.value)): each for each in reversed(updates)}
    return list(distinct.values())[::-1]


def _added_updates(operations: Sequence[Operation], weights: Collection[Value]) -> list[Update]:
    sums: dict[Value, Update] = {}
    for operation in operations:
        if operation.eqn.primitive in (ADD, SUBTRACT) and operation.library is None:
            (left, right), [new] = operation.operands, operation.results
            is_sum = operation.eqn.primitive is ADD
            for old, other in [(left, right), (right, left)] if is_sum else [(left, right)]:
                root = origin_of(old).root
                if root in weights or root in sums:
                    sums[new] = Update(old, new, Difference(other) if is_sum else Difference(None, other), operation)
                    break

    def is_from_optimizer(value: Value) -> bool:
        """`target + rate * (new - target)` holds the update of another weight, and is not."""
        sources = upstream(value, lambda each: each.library or each in sums or is_differentiated(each))
        return any(each.library is Library.OPTAX for each in sources)

    # `optax.masked` hands some gradients back as they are. The statement that adds the other updates adds those too.
    statements = {each.operation.statement for each in sums.values() if is_from_optimizer(each.amount.value)}
    return [each for each in sums.values() if each.operation.statement in statements]


def is_differentiated(value: Value) -> bool:
    return value.maker is not None and bool(value.maker.eqn_context.passes)


def _keras_updates(operations: Sequence[Operation], weights: Collection[Value]) -> Iterator[Update]:
    bodies = dict.fromkeys(operation.body for operation in operations if operation.library is Library.KERAS)
    for body in bodies:
        outside = [each for each in body.operations if each.library is None and not marks.is_mark(each.eqn)]
        read = [*body.results, *(operand for operation in outside for operand in operation.operands)]
        made = (value for value in map(Value.unmarked, read) if value.maker and value.library is Library.KERAS)
        sources = {new: upstream(new, _is_outside_optimizer) for new in made if not _is_average(new)}
        # The optimizer's state may come from the old weight too, but the new weight is then computed from that state.
        state = {source for new in sources for source in sources[new] if source is not new}
        for new in (each for each in sources if each not in state):
            for old in filter(_is_outside_optimizer, sources[new]):
                if new.maker and old.body is body and old.shape == new.shape and origin_of(old).root in weights:
                    yield Update(old, new, Difference(new, old), new.maker)


def _is_outside_optimizer(value: Value) -> bool:
    return value.unmarked() is value and value.library is None


def _is_average(value: Value) -> bool:
    def is_computed(each: Value) -> bool:
        maker = each.maker
        return maker is not None and not (maker.bodies or maker.is_identity or maker.eqn.primitive in COPYING)

    return any(each.maker and is_moving_average(each.maker.eqn) for each in upstream(value, is_computed))


def as_taken(updates: Sequence[Update], operations: Sequence[Operation]) -> dict[Update, Update]:
    """A step may keep the old weights after all, as in `where(is_finite, new, old)`. This has the changes so made."""
    by_roots: dict[frozenset[Value], list[Update]] = collections.defaultdict(list)
    for update in updates:
        by_roots[frozenset({origin_of(update.old).root, origin_of(update.new).root})].append(update)
    taken = {}
    for operation in operations:
        for result in operation.results if operation.library is None else ():
            roots = frozenset(origin_of(each).root for each in alternatives_of(result))
            for update in by_roots.get(roots, ()):
                root = origin_of(update.old).root
                old = next((each for each in operation.operands if origin_of(each).root is root), None)
                if old is not None and operation not in update.new.body.callers():
                    taken[update] = Update(old, result, Difference(result, old), operation)
    return taken
