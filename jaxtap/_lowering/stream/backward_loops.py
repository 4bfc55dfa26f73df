"""Buffers the adjoint events of a backward loop that JAX makes after jaxtap has returned.

In `jax.grad(stream(f))` each adjoint is sent by a backward rule of its own, which knows of no loop. The rule leaves a
`send` that may wait, and when a `scan` that holds one is compiled, it gets the buffers that a forward loop has.
"""

from collections.abc import Callable, Iterator
from typing import Any

from jax.extend.core import JaxprEqn
from jax.interpreters import mlir

from jaxtap._jax import compat
from jaxtap._jaxpr.constructs import CALLS, Construct, Kind, Mapped, construct_of
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._jaxpr.interpreter import ExtraOutputs, Frame, Interpreter, LoopAccumulator, Value, stage
from jaxtap._jaxpr.primitives import SCAN
from jaxtap._lowering.stream.buffers import Buffers
from jaxtap._lowering.stream.events import Channel, Wait, blocks_of, is_send, wait_of
from jaxtap._lowering.stream.shards import Shards, leave_shard

_ENTERED = (*CALLS, Kind.BRANCH, Kind.SCAN, Kind.SHARD_MAP)


def _waits_in(jaxpr: compat.Jaxpr, loops: int) -> Iterator[Wait]:
    """Those that may wait in the buffers of so many loops around `jaxpr`."""
    if tap_effect in jaxpr.effects:
        for eqn in jaxpr.eqns:
            yield from _waits_at(eqn, loops)


def _waits_at(eqn: JaxprEqn, loops: int) -> Iterator[Wait]:
    if (wait := wait_of(eqn)) is not None and loops <= wait.loops:
        yield wait
    elif (construct := construct_of(eqn)).kind in _ENTERED:
        for body in construct.bodies:
            yield from _waits_in(body, loops + (construct.kind is Kind.SCAN))


class _Gatherer(Interpreter):
    def __init__(self, buffer: int | None) -> None:
        self.buffer = buffer
        self.channels: list[Channel] = []

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        return any(_waits_at(eqn, len(frame.ambient.steps)))

    def counts_steps(self, loop: Construct) -> bool:
        return True

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        if not (is_send(eqn) and any(_waits_at(eqn, len(frame.ambient.steps)))):
            return super().equation(eqn, args, frame)
        for channel, block in blocks_of(args, eqn.params["channels"]):
            frame.extra_outputs[len(self.channels)] = Shards(block)
            self.channels.append(channel)
        return []

    def end_of_shard(self, mapped: Mapped, frame: Frame) -> None:
        leave_shard(mapped, frame)

    def accumulator(self, loop: Construct, avals: ExtraOutputs, frame: Frame) -> LoopAccumulator:
        assert loop.axis is not None
        buffers = Buffers(avals, self.channels, self.buffer, loop.axis.size, is_inner=bool(frame.ambient.steps))
        buffers.keeps_order = True
        return buffers


def _lower_scan(original: Callable[..., Any], ambient: Any, *operands: Any, **params: Any) -> Any:
    waits = list(_waits_in(params["jaxpr"], 1))
    if not waits:
        return original(ambient, *operands, **params)
    gatherer = _Gatherer(min((wait.buffer for wait in waits if wait.buffer), default=None))
    scan = lambda *args: gatherer.evaluate(stage(lambda: SCAN.bind(*args, **params), []))
    return mlir.lower_fun(scan, multiple_results=True)(ambient, *operands)


compat.extend_lowering(SCAN, _lower_scan)
