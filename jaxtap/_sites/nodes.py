"""What a survey finds: the calls of a program, and the records of each."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jaxtap._jaxpr.interpreter import Position
from jaxtap._marking import marks, skip_reasons
from jaxtap._marking.eqn_contexts import EqnContext
from jaxtap._marking.labels import Call
from jaxtap._trees import is_inexact


class LoopRef(NamedTuple):
    """One loop around a record."""

    position: Position
    length: int | None  # A `while` loop has none.
    site: Node | None  # Around an adjoint, that of the loop around its value. A loop within JAX has none.
    is_innermost: bool


@dataclasses.dataclass(frozen=True, eq=False)
class RecordRef:
    """One record in the jaxpr."""

    position: Position
    mark: marks.MarkParams
    eqn_context: EqnContext
    gate: Position | None
    problem: str | None
    loops: tuple[LoopRef, ...] = ()  # Outermost first.
    # Of a module's weights: the leaves that have turned out to be none, and those whose adjoints a caller's hold.
    omitted: frozenset[int] = frozenset()
    counted_above: frozenset[int] = frozenset()

    def without(self, leaves: Collection[int]) -> RecordRef:
        if not leaves:
            return self
        mark = self.mark.replace(template=self.mark.template.without(leaves))
        return dataclasses.replace(self, mark=mark, omitted=self.omitted.union(leaves))

    def has_own_adjoint(self, leaf: int) -> bool:
        return is_inexact(self.mark.avals[leaf]) and leaf not in self.omitted and leaf not in self.counted_above

    @property
    def is_conditional(self) -> bool:
        return self.eqn_context.in_branch or self.eqn_context.in_while or self.mark.has_guards


@dataclasses.dataclass(eq=False)
class Node:
    """Where a program evaluates a call. A jitted function that is traced once and called twice gives it two.

    It is a path component, and a site if it has a value or a problem.
    """

    call: Call
    parent: Node | None
    name: str  # Its component, before it is numbered.
    eqn: JaxprEqn | None = None  # For its source line.
    backward: bool = False
    path: str = ""
    order: int = 0
    problem: str | None = None  # Why it has no marks.
    values: dict[str, RecordRef] = dataclasses.field(default_factory=dict)
    # Those of inner gradients too. `Survey.backward_passes` picks the ones that count.
    adjoints: dict[str, list[RecordRef]] = dataclasses.field(default_factory=lambda: defaultdict(list))
    tangents: list[RecordRef] = dataclasses.field(default_factory=list)  # One for each `jvp` that moves its value.
    possible_weights: RecordRef | None = None  # With the variables that a gradient outside may yet make weights.
    # If it is part of an `init` that runs beside the same model's `apply`: the outermost module of that.
    spare_init: Node | None = None
    ambiguous: bool = False  # Some adjoint belongs to this call or to a twin.

    @property
    def finished(self) -> bool:
        return self.call.main_slot in self.values

    @property
    def is_site(self) -> bool:
        return self.finished or self.problem is not None or "weights" in self.values

    def lineage(self) -> list[Node]:
        """The components of its path, outermost first."""
        return [*self.parent.lineage(), self] if self.parent else [self]

    @property
    def alias(self) -> str | None:
        """For a module or a site in one: its path without the plain scopes, if it has any."""
        lineage = self.lineage()
        kinds = {node.call.kind for node in lineage}
        if self.call.kind == "scope" or not kinds >= {"module", "scope"}:
            return None
        kept = (node for node in lineage if node.call.kind != "scope")
        return "/".join(node.path.removeprefix(f"{node.parent.path}/") if node.parent else node.path for node in kept)

    @property
    def is_selected_by_default(self) -> bool:
        return self.call.kind not in ("op", "call") and not self.call.is_unlisted and self.spare_init is None

    @property
    def was_batched_before(self) -> bool:
        """Whether it is in a jaxpr that a `vmap` had made before jaxtap was called."""
        return any(None in record.mark.sizes for record in self.values.values())

    def problem_with(self, slot: str) -> str | None:
        if slot in self.values:
            return self.values[slot].problem
        main = self.values.get(self.call.main_slot)
        cause = skip_reasons.NO_RESULT if main is None and "weights" in self.values else skip_reasons.TRACED_BEFORE
        return self.problem or (main and main.problem) or cause
