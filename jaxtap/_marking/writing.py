"""Binds marks, with the operands that they need from the loops and branches around them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Primitive

from jaxtap._jax.meshes import moved_here
from jaxtap._jaxpr.interpreter import Ambient, Value, replaced
from jaxtap._marking import marks, session
from jaxtap._marking.marks import MarkParams
from jaxtap._marking.probes import Probes
from jaxtap._marking.serials import note_call


class MarkWriter:
    """`ambient.operands` is the probe, where `probes` are in force."""

    def __init__(self, ambient: Ambient, probes: Probes | None) -> None:
        self.ambient = ambient
        self.probes = None if ambient.operands is None else probes

    def insert(self, mark: MarkParams, leaves: Sequence[Value], guards: Sequence[Value] = ()) -> list[Value]:
        """Passes the leaves in `mark.gated` through a gate, and records all of them."""
        leaves = list(leaves)
        if mark.gated:
            gated = [leaves[index] for index in mark.gated]
            leaves = replaced(leaves, mark.gated, self.gate(mark.keep(mark.gated), [*gated, *guards]))
        self.record(mark, [*leaves, *guards])
        return leaves

    def gate(self, mark: MarkParams, operands: Sequence[Value]) -> list[Value]:
        if mark.slot == "intermediates" and not session.sessions()[-1].needs.adjoints:
            return mark.split(operands)[0]
        return self.bind(marks.gate_p, mark, operands)

    def record(self, mark: MarkParams, operands: Sequence[Value]) -> None:
        self.bind(marks.record_p, mark, operands)

    def bind(
        self, primitive: Primitive, mark: MarkParams, operands: Sequence[Any], *, is_backward: bool = False
    ) -> list[Value]:
        """Binds a new mark, or one that a transformation within this function has passed on."""
        session.begin_marking()
        note_call(mark)
        if mark.draft is not None:
            session.sessions()[0].has_drafts = True
        leaves, guards, steps = mark.split(operands)
        # A mask that a `vmap` had batched before jaxtap was called cannot be lined up with the value's axes.
        masks = [guard for guard in self.ambient.guards if guard.ndim == 0]
        if masks:
            unbatched = (None,) * len(mark.sizes)
            mark = mark.replace(batch_dims=(*mark.batch_dims, *[unbatched] * len(masks)))
        operands = [*leaves, *guards, *masks, *self.ambient.steps, *steps]
        if self.probes is not None and mark.phase == "value" and self.probes.takes(mark.call, mark.slot):
            if primitive is marks.gate_p:
                operands.append(moved_here(self.ambient.operands))
            if not is_backward:  # A gate that `remat` runs again belongs to an evaluation that is over.
                mark = mark.replace(instance=self.probes.instances[mark.call, mark.slot])
                self.probes.instances[mark.call, mark.slot] += primitive is marks.record_p
        return marks.bind(primitive, mark, operands)
