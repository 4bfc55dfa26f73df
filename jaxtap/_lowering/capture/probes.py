"""Differentiates a marked program so that every selected site is on the backward path.

Each of their gates gets one more operand, a scalar that is differentiated with the user's arguments. So a frozen
layer has a tangent, and its adjoint is computed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxtap._jax.meshes import moved_here
from jaxtap._jaxpr.constructs import Construct, Kind, kind_of
from jaxtap._jaxpr.interpreter import Ambient, Frame, Interpreter, Staged, bind, enclosing, replaced, stage
from jaxtap._lowering.capture.blockers import Blockers
from jaxtap._lowering.plan import Probing
from jaxtap._marking import marks
from jaxtap._marking.labels import Call
from jaxtap._marking.session import trace_is_uncached
from jaxtap._sites.survey import Node, Survey
from jaxtap._taps.contents import ADJOINT_OF


class _Prober(Interpreter):
    def __init__(self, survey: Survey, probed: frozenset[tuple[Call, str]], blockers: Blockers) -> None:
        self.probed, self.detached = probed, blockers.detached
        records = [(node.order, record) for node in survey.sites for record in node.values.values()]
        self.instances = {position: order for order, record in records for position in (record.gate, record.position)}
        around_detached = {outer for each in self.detached for outer in enclosing(each)}
        self.holding_marks = (survey.holding_marks if probed else set()) | around_detached

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        return frame.position in self.holding_marks and construct.kind not in (Kind.WHILE, Kind.CUSTOM)

    def equation(self, eqn: JaxprEqn, args: list[Any], frame: Frame) -> list[Any]:
        mark = eqn.params["mark"] if marks.is_mark(eqn) else None
        if mark is not None and mark.phase == "value" and (mark.call, mark.slot) in self.probed:
            probe = [moved_here(frame.ambient.operands)] if eqn.primitive is marks.gate_p else []
            mark = mark.replace(instance=self.instances.get(frame.position))
            return bind(eqn, [*args, *probe], {"mark": mark})
        if operands := self.detached.get(frame.position):
            args = replaced(args, operands, [jax.lax.stop_gradient(args[index]) for index in operands])
        if kind_of(eqn) is Kind.SHARD_MAP:  # In 0.10 it retypes the probe's cotangent, which a `cond` would refuse.
            frame = Frame(frame.position, Ambient(operands=-moved_here(frame.ambient.operands)))
        return super().equation(eqn, args, frame)


def differentiate(
    program: Staged, survey: Survey, wrt: Sequence[int], selected: Sequence[Node], attributes: Sequence[str]
) -> tuple[Staged, Probing]:
    """A program that returns what `program` does and then the gradients, with a record of each adjoint."""
    records = {
        (node.call, slot): record
        for node in selected
        for slot, record in node.values.items()
        if ADJOINT_OF.get(slot) in attributes and not (record.problem or record.eqn_context.in_custom_call)
    }

    def attempt(blockers: Blockers) -> tuple[Staged, Probing]:
        blocked = blockers.blocked | {
            key: "while_loop" for key, record in records.items() if record.eqn_context.in_while
        }
        probed = frozenset(records.keys() - blocked.keys())
        prober = _Prober(survey, probed, blockers)

        def gradients(*args: Any) -> tuple[Any, ...]:
            def loss(variables: list[Any], probe: Any) -> tuple[Any, Any]:
                results = prober.evaluate(
                    program, replaced(args, wrt, variables), Frame(ambient=Ambient(operands=probe))
                )
                return jax.tree.leaves(results)[0], results

            trace_is_uncached()
            (found, _), results = jax.grad(loss, (0, 1), has_aux=True)(
                [args[index] for index in wrt], jnp.zeros((), np.float32)
            )
            return *results, found

        return stage(gradients, program.in_avals, program.jaxpr), Probing(survey.sites, selected, probed, blocked)

    try:
        return attempt(Blockers())
    except Exception:
        # A probe may have led JAX to an operation that it cannot differentiate. Finding those is slow, and rarely
        # needed, so it is done only now.
        return attempt(Blockers.of(program.jaxpr))
