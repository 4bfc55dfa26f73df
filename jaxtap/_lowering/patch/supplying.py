"""Gives edits what they need from around their sites: steps, lanes, arguments and the values of other sites."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxtap._jax import compat
from jaxtap._jax.compat import Jaxpr
from jaxtap._jax.meshes import moved_here
from jaxtap._jax.origins import Operation
from jaxtap._jaxpr.constructs import Kind, construct_of, kind_of
from jaxtap._jaxpr.interpreter import (
    Ambient,
    ExtraOutputs,
    Frame,
    Value,
)
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.options import Options
from jaxtap._lowering.patch.closed_over import Replaced
from jaxtap._lowering.patch.edits import Supplies
from jaxtap._lowering.patch.fetching import Lanes, Step, Wanted, wanted_at
from jaxtap._lowering.patch.places import Places
from jaxtap._lowering.patch.plan import EditPlan, Target
from jaxtap._lowering.patch.reads import ReadLeaf, Source
from jaxtap._marking import session
from jaxtap._marking.labels import hidden
from jaxtap._marking.marks import MarkParams
from jaxtap._sites.nodes import RecordRef
from jaxtap._trees import is_number

# Gives what is wanted from beyond the program that is being edited. The second argument makes a value of its type.
Outside = Callable[[Wanted, Callable[[], Value]], Value]


@dataclasses.dataclass
class Edits:
    """The edits of one call of `patch`. `options` has one for each of the plan's entries."""

    plan: EditPlan
    options: Options
    args: tuple[Any, ...]  # Those of the call, if an edit asks for them.

    def __post_init__(self) -> None:
        self.depth = len(session.sessions())  # That of the session which traces the function.
        self.replacements: dict[int, Any] = self.options.call("replacements", _replacements)
        self.replaced: list[Replaced] = []  # So far.

    def needs_guard(self, operation: Operation) -> bool:
        """Whether it is a custom call whose rules could close over an array that has been edited."""
        return bool(self.replaced) and kind_of(operation) is Kind.CUSTOM and construct_of(operation).has_user_rules


def _replacements(edits: Sequence[Any]) -> dict[int, Any]:
    """A number becomes an array, which a kept program takes as an operand."""
    values = {index: edit for index, edit in enumerate(edits) if not callable(edit)}
    return {index: jnp.asarray(value) if is_number(value) else value for index, value in values.items()}


class Supplier(Lowering):
    """Beside its results, it gives the values that it has noted for later edits to read.

    Args:
        edits: What is applied.
        places: Where.
        noted: The values from earlier pieces.
        outside: For a piece of a program, which then also keeps its marks.
    """

    def __init__(self, edits: Edits, places: Places, noted: ExtraOutputs | None, outside: Outside | None) -> None:
        super().__init__(places.holding)
        self.edits, self.outside = edits, outside
        self.keeps_marks |= outside is not None
        self._noted = [noted or {}]  # In each body that is running, outermost first.
        for source in edits.plan.sources:
            for position, mark in places.records.get((source.node, source.slot), ()):
                self.before[position].append(functools.partial(self._note, source, mark))

    def operands(self) -> dict[int, Any]:
        return self.edits.replacements

    def added(self, extra_outputs: ExtraOutputs, ambient: Ambient) -> Sequence[Any]:
        return [extra_outputs]

    @contextlib.contextmanager
    def in_body(self, frame: Frame) -> Iterator[None]:
        self._noted.append(frame.extra_outputs)
        try:
            yield
        finally:
            self._noted.pop()

    def run(self, jaxpr: Jaxpr, args: Sequence[Value], frame: Frame) -> list[Value]:
        with self.in_body(frame):
            return super().run(jaxpr, args, frame)

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        wanted = wanted_at(eqn, self.edits.depth)
        if wanted is None:
            return super().equation(eqn, args, frame)
        return [compat.placed_like(self.answer(wanted, lambda: args[0], frame), jax.typeof(args[0]))]

    def _note(self, source: Source, mark: MarkParams, operands: list[Value], frame: Frame) -> None:
        with hidden():
            frame.extra_outputs[source.key] = source.noted(mark, operands)

    def answer(self, wanted: Wanted, like: Callable[[], Value], frame: Frame) -> Value:
        """`like` makes a value of the answer's type."""
        steps = frame.ambient.steps
        match wanted.value:
            case Step(outward) if outward < len(steps):
                return steps[-1 - outward]
            case Step(outward):
                wanted = Wanted(Step(outward - len(steps)))
            case Lanes(entry, array, axes) if not any(wanted.is_batched):
                return jnp.moveaxis(jax.tree.leaves(frame.ambient.operands[entry])[array], axes, range(len(axes)))
            case ReadLeaf(source) as leaf:
                for noted in reversed(self._noted):
                    if source.key in noted:
                        return leaf.arranged(moved_here(noted[source.key]))
        assert self.outside is not None
        return moved_here(self.outside(wanted, like))

    def steps(self, record: RecordRef, frame: Frame) -> tuple[Value, ...]:
        """Those of all loops around a record."""
        outward = reversed(range(len(record.eqn_context.loops)))
        return tuple(self.answer(Wanted(Step(each)), _index, frame) for each in outward)

    def supplies(self, target: Target, record: RecordRef, mark: MarkParams, frame: Frame) -> Supplies:
        """For an edit at a gate. `record` is that of the gate in the whole program."""
        asked = [name for name in target.entry.asked if name not in ("inputs", "taps")]
        steps = self.steps(record, frame) if "step" in asked or not target.is_at_every_step else ()
        extras = self.extras(asked, target.node, target.attribute, frame.ambient._replace(steps=steps))
        further = len(record.mark.sizes) - len(mark.sizes)
        read = []
        for leaf in target.reading.leaves:
            with hidden():
                read.append(self.answer(Wanted(leaf, leaf.lanes(further)), leaf.zeros, frame))
        return Supplies(extras, () if target.is_at_every_step else steps, read)


def _index() -> Value:
    return jnp.zeros((), np.int32)
