"""Carries facts about values forward through the bodies of a construct, as `use_analysis.py` carries uses back.

What is known of a value is a set, such as the mesh axes along which it varies. A result has the union over all the ways
in which it can come about.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from jaxtap._jaxpr.constructs import LOOPS, Construct, Kind

Fact = TypeVar("Fact", bound=Hashable)


def through_bodies(
    construct: Construct,
    operands: Sequence[frozenset[Fact]],
    run: Callable[[int, list[frozenset[Fact]]], list[frozenset[Fact]]],
    *,
    with_control: bool,
) -> list[frozenset[Fact]]:
    """The facts of the results of a construct that is not opaque.

    `run` takes the index of a body and the facts of its arguments, and gives those of its results. `with_control`, the
    results also get the facts of the index of a `cond`, or of the predicate of a `while`.
    """
    if construct.kind is Kind.BRANCH:
        choice = operands[0] if with_control else frozenset[Fact]()
        branches = [run(index, list(operands[1:])) for index in range(len(construct.bodies))]
        return [choice.union(*results) for results in zip(*branches, strict=True)]
    if construct.kind not in LOOPS:
        return run(0, list(operands))
    tested, arguments = operands[: construct.condition_consts], list(operands[construct.condition_consts :])
    carried = slice(construct.consts, construct.consts + construct.carried)
    while True:  # A carry also has the facts that the last step left it, so the body is read until nothing changes.
        carry, results = arguments[carried], run(0, arguments)
        predicate = run(1, [*tested, *carry]) if with_control and construct.kind is Kind.WHILE else []
        arguments[carried] = [old.union(new, *predicate) for old, new in zip(carry, results, strict=False)]
        if arguments[carried] == carry:
            return [*carry, *results[construct.carried :]]
