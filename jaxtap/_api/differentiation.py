"""Traces the gradient of a wrapped function, with a record of each selected site's adjoint.

It is the function's own gradient, as in `transform(jax.grad(fn))`, except that sites get probes (`_marking/probes.py`).
A probe makes JAX differentiate frozen layers, and there it may meet an operation that it cannot differentiate, such as
a callback. Then the function is traced again:

1. Without probes. If that fails too, the error is plain JAX's.
2. If no custom rule of the user's took part in that gradient: once more, without differentiating. A gradient of that
   jaxpr is the same, and it shows which sites cannot have a probe. Otherwise all frozen sites are skipped.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxtap._api.invocation import Invocation
from jaxtap._api.pipeline import FlatFunction, new_task, run_marked, stage_marked, survey_call, tracing
from jaxtap._api.running import Marked
from jaxtap._jax import compat, traces
from jaxtap._jaxpr.constructs import Construct, Kind
from jaxtap._jaxpr.interpreter import Frame, Interpreter, Position, Value, enclosing, replaced
from jaxtap._lowering.plan import Probing
from jaxtap._lowering.query import Query
from jaxtap._marking import session
from jaxtap._marking.blockers import Blockers
from jaxtap._marking.labels import Call
from jaxtap._marking.probes import Probes, SlotKey
from jaxtap._marking.session import Needs
from jaxtap._marking.work import MarkingTask
from jaxtap._sites.survey import Survey


@dataclasses.dataclass(frozen=True)
class Differentiation:
    """`loss` gives the loss first. `wrt` has the indices of its operands to differentiate by."""

    invocation: Invocation
    loss: FlatFunction
    wrt: Sequence[int]
    query: Query
    needs: Needs

    def marked(self) -> Marked:
        """A program that returns what `loss` does, and then the gradients."""
        probes = Probes(self._selector({}))
        try:
            return self._gradient(self.loss, probes)
        except Exception:
            if not (probes.has_failed and probes.probed):
                raise
        no_probes = Probes(lambda call, slot: False)
        plain = self._gradient(self.loss, no_probes)
        if not no_probes.has_run_rules:
            with contextlib.suppress(Exception):  # Such as a frozen rule that closes over a value with a probe.
                return self._around_blockers()
        probing = Probing(frozenset(), frozenset(), {}, self.query.selection)
        return dataclasses.replace(plain, probing=probing)

    def _selector(self, blocked: Mapping[SlotKey, str]) -> Callable[[Call, str], bool]:
        """Paths are known only once the trace is over, so all the calls that may be selected get a probe."""
        depth = len(session.sessions())

        def is_wanted(call: Call, slot: str) -> bool:
            address = call.address(depth)
            if not address or not self.query.wants_adjoint(slot) or (call, slot) in blocked:
                return False
            return self.query.selection.could_match(call, address[-1])

        return functools.cache(is_wanted)

    def _around_blockers(self) -> Marked:
        program, _ = survey_call(self.invocation, self.needs, self.loss)
        blockers = Blockers.of(program.jaxpr)
        replay = functools.partial(_Detacher(blockers.detached).evaluate, program)
        marked = self._gradient(replay, Probes(self._selector(blockers.blocked)))
        assert marked.probing is not None
        passed_over = marked.probing.passed_over.difference(blockers.blocked)
        probing = Probing(marked.probing.probed, passed_over, blockers.blocked)
        return dataclasses.replace(marked, probing=probing)

    def _gradient(self, fn: FlatFunction, probes: Probes) -> Marked:
        finished: list[weakref.ref[Any]] = []  # JAX's trace of the differentiation, once the forward pass is over.

        def gradients(task: MarkingTask, *arrays: Value) -> tuple[Any, ...]:
            def loss(variables: list[Value], probe: Value) -> tuple[Value, Any]:
                outputs, packed = run_marked(fn, replaced(arrays, self.wrt, variables), task, probe)
                finished.append(weakref.ref(traces.current_trace()))
                return outputs[0], (outputs, packed)

            variables = [arrays[index] for index in self.wrt]
            with session.differentiating():
                (found, _), results = jax.grad(loss, (0, 1), has_aux=True)(variables, jnp.zeros((), np.float32))
            return *results, found

        with tracing(self.invocation, self.needs) as opened:
            task = dataclasses.replace(new_task(opened), probes=probes)
            try:
                program = stage_marked(functools.partial(gradients, task), self.invocation.avals, opened)
                if probes.probed and any(compat.belongs_to(const, finished[0]()) for const in program.consts):
                    raise jax.errors.UnexpectedTracerError("A custom rule closes over a differentiated value.")
            except Exception:
                probes.has_failed |= bool(finished)
                raise
        probing = Probing(frozenset(probes.probed), frozenset(probes.passed_over), {})
        return Marked(program, Survey(program.jaxpr, opened), probing)


class _Detacher(Interpreter):
    """Stops the gradient at operations that JAX cannot differentiate, and that the loss does not need."""

    def __init__(self, detached: Mapping[Position, Sequence[int]]) -> None:
        self.detached = detached
        self.around = {outer for position in detached for outer in enclosing(position)}

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        return frame.position in self.around and construct.kind not in (Kind.WHILE, Kind.CUSTOM)

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        operands = self.detached.get(frame.position, ())
        stopped = [jax.lax.stop_gradient(args[index]) for index in operands]
        with session.interpreting():
            return super().equation(eqn, replaced(args, operands, stopped), frame)
