"""Describes equations in the user's terms: which pass, which function that they called, and on which line."""

from __future__ import annotations

import dataclasses
import enum
from collections import Counter
from collections.abc import Hashable, Mapping
from types import CodeType
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxtap._jax import compat, origins
from jaxtap._jax.sources import directories, user_line
from jaxtap._jaxpr.constructs import Construct, Kind, construct_of, kind_of
from jaxtap._jaxpr.interpreter import Position
from jaxtap._jaxpr.primitives import PREPARING, op_name
from jaxtap._jaxpr.use_analysis import UseAnalysis
from jaxtap._marking import marks
from jaxtap._marking.eqn_contexts import EqnContext, is_recomputation, walk


@dataclasses.dataclass(frozen=True, eq=False)
class _Entry:
    eqn: JaxprEqn
    eqn_context: EqnContext
    parent: _Entry | None
    call: JaxprEqn  # The equation itself, or the call of JAX's function that it is part of.
    expression: Hashable  # The expression that made that call. Its derivative has the same.
    recomputed: bool
    repeat: int  # How often its primitive has occurred in that expression: the derivative of `pow` has one too.

    @property
    def is_transposed(self) -> bool:
        return bool(self.eqn_context.transposes) and not self.recomputed

    @property
    def signature(self) -> Hashable:
        """What an equation shares with its recomputation, and not with its derivative."""
        return self.expression, tuple(origins.frames(self.eqn)), self.eqn.primitive, self.repeat


class _Reader(enum.IntEnum):
    NONE = enum.auto()
    BACKWARD = enum.auto()
    FORWARD = enum.auto()


class _ForwardPass(UseAnalysis[_Reader]):
    """Notes the equations that lead elsewhere than into the backward pass."""

    unused = _Reader.NONE

    def __init__(self, entries: Mapping[Position, _Entry]) -> None:
        self.entries, self.signatures = entries, set[Hashable]()

    def through(self, eqn: JaxprEqn, results: list[_Reader], position: Position) -> list[_Reader]:
        # `jax.grad` leaves its loss unread.
        results = [_Reader.FORWARD if reader is _Reader.NONE else reader for reader in results]
        if self.entries[position].eqn_context.transposes or (results and _Reader.FORWARD not in results):
            return [_Reader.BACKWARD] * len(eqn.invars)
        self.signatures.add(self.entries[position].signature)
        return super().through(eqn, results, position)

    def through_whole(
        self, eqn: JaxprEqn, construct: Construct, results: list[_Reader], position: Position
    ) -> list[_Reader]:
        for index, body in enumerate(construct.bodies):
            self.flow(body, [_Reader.FORWARD] * len(compat.opened(body).outvars), (*position, index))
        return [_Reader.FORWARD] * len(eqn.invars)


class Descriptions:
    """The descriptions of all equations of a jaxpr."""

    def __init__(self, jaxpr: Any) -> None:
        self._jax = directories(["jax"])
        self._entries: dict[Position, _Entry] = {}
        self._first: dict[Hashable, _Entry] = {}  # For each expression, the operation that it spells.
        self._read(jaxpr)
        forward = _ForwardPass(self._entries)
        forward.flow(jaxpr, [_Reader.FORWARD] * len(jaxpr.outvars))
        self._primal = forward.signatures | {entry.signature for entry in self._first.values()}
        self.differentiates = any(entry.eqn_context.transposes for entry in self._entries.values())

    def eqn_context(self, position: Position) -> EqnContext:
        return self._entries[position].eqn_context

    def is_backward(self, position: Position) -> bool:
        """Whether an equation is there for a gradient's sake, though JAX may run it beside the forward pass."""
        entry = self._entries[position]
        is_residual = self.differentiates and bool(entry.eqn_context.passes) and entry.signature not in self._primal
        return entry.is_transposed or is_residual

    def is_primal(self, position: Position) -> bool:
        """Whether an equation is part of the forward pass of a differentiation."""
        return bool(self.eqn_context(position).passes) and not self.is_backward(position)

    def is_same_computation(self, position: Position, other: Position) -> bool:
        """Whether two equations are one, or one is the other's recomputation under `remat`."""
        return self._entries[position].signature == self._entries[other].signature

    def operation(self, position: Position) -> tuple[str, bool]:
        """The function that the user called, and whether the equation is part of its derivative instead."""
        entry = self._entries[position]
        # All that a `custom_vjp` rule runs has the traceback of the function's call.
        is_rule = origins.is_within(jax.custom_vjp.__call__, entry.call)
        primal = self._first.get(entry.expression) if self.is_backward(position) and not is_rule else None
        named = primal or entry
        return named.eqn.primitive.name if construct_of(named.call).is_inline else op_name(named.call), bool(primal)

    def source(self, position: Position) -> str:
        """The innermost line that belongs to no framework, else the nearest thing to it."""
        entry = innermost = self._entries[position]
        while entry is not None:
            if line := user_line(entry.eqn):
                return line
            entry = entry.parent
        return user_line(innermost.call, outside=("jax", "jaxtap"))

    def _is_jax(self, code: CodeType) -> bool:
        return code.co_filename.startswith(self._jax)

    def _read(self, jaxpr: Any) -> None:
        runs: dict[Position, tuple[Hashable, Counter[Any]]] = {}  # For each body: its last expression's primitives.
        for position, eqn, _, eqn_context in walk(jaxpr):
            parent = self._entries.get(position[:-2])
            call, expression = eqn, tuple(frame for frame in origins.frames(eqn) if not self._is_jax(frame[0]))
            # `pmap` is a `jit` of JAX's around a `shard_map` of the user's function.
            if (
                not expression
                and parent
                and construct_of(parent.call).is_jax_function
                and kind_of(eqn) is not Kind.SHARD_MAP
            ):
                call, expression = parent.call, parent.expression
            recomputed = any(map(is_recomputation, eqn.source_info.name_stack.stack)) or bool(
                parent and parent.recomputed
            )
            if position[:-1] not in runs or runs[position[:-1]][0] != expression:
                runs[position[:-1]] = expression, Counter()
            counts = runs[position[:-1]][1]
            counts[eqn.primitive] += 1
            entry = self._entries[position] = _Entry(
                eqn, eqn_context, parent, call, expression, recomputed, counts[eqn.primitive]
            )
            if expression and not (entry.is_transposed or marks.is_mark(eqn) or eqn.primitive in PREPARING):
                self._first.setdefault(expression, entry)
