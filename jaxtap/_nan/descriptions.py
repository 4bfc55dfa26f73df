"""Describes equations in the user's terms: which pass, which function that they called, and on which line."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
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
from jaxtap._marking.own_operations import is_result_gate, noted_name


@dataclasses.dataclass(frozen=True, eq=False)
class _Entry:
    eqn: JaxprEqn
    eqn_context: EqnContext
    parent: _Entry | None
    call: JaxprEqn  # The equation itself, or the call of JAX's function that it is part of.
    expression: Hashable  # The expression that made that call. Its derivative has the same.
    has_own_line: bool  # Whether its own traceback leads to code outside JAX.
    recomputed: bool
    repeat: int  # How often its primitive has occurred in that expression: the derivative of `pow` has one too.

    @property
    def is_transposed(self) -> bool:
        return bool(self.eqn_context.transposes) and not self.recomputed

    @property
    def noted_name(self) -> str | None:
        """That of the user's operation. A loop or a call that a derivative rule made has it for all within."""
        inherited = self.parent.noted_name if self.parent and not self.has_own_line else None
        return inherited or noted_name(self.eqn)

    @property
    def signature(self) -> Hashable:
        """What an equation shares with its recomputation, and not with its derivative."""
        return self.expression, tuple(origins.frames(self.eqn)), self.eqn.primitive, self.repeat


def _transposed(eqn_context: EqnContext) -> Iterable[Any]:
    """The passes around an equation that a `transpose` encloses."""
    return itertools.dropwhile(lambda entry: entry.name != "transpose", eqn_context.passes)


class _Reader(enum.IntEnum):
    NONE = enum.auto()
    BACKWARD = enum.auto()
    FORWARD = enum.auto()


class _Noted:
    """Some equations, and whatever recomputes one of them."""

    def __init__(self) -> None:
        self._entries, self._signatures = set[_Entry](), set[Hashable]()

    def add(self, entry: _Entry) -> None:
        self._entries.add(entry)
        self._signatures.add(entry.signature)

    def __contains__(self, entry: _Entry) -> bool:
        is_recomputed = entry.recomputed or entry.eqn_context.recomputed
        return entry in self._entries or (is_recomputed and entry.signature in self._signatures)


class _ForwardPass(UseAnalysis[_Reader]):
    """Notes the equations that lead elsewhere than into the backward pass."""

    unused = _Reader.NONE

    def __init__(self, entries: Mapping[Position, _Entry]) -> None:
        self.entries, self.noted = entries, _Noted()

    def through(self, eqn: JaxprEqn, results: list[_Reader], position: Position) -> list[_Reader]:
        # `jax.grad` leaves its loss unread.
        results = [_Reader.FORWARD if reader is _Reader.NONE else reader for reader in results]
        if self.entries[position].eqn_context.transposes or (results and _Reader.FORWARD not in results):
            return [_Reader.BACKWARD] * len(eqn.invars)
        self.noted.add(self.entries[position])
        return super().through(eqn, results, position)

    def through_whole(
        self, eqn: JaxprEqn, construct: Construct, results: list[_Reader], position: Position
    ) -> list[_Reader]:
        for index, body in enumerate(construct.bodies):
            self.flow(body, [_Reader.FORWARD] * len(compat.opened(body).outvars), (*position, index))
        return [_Reader.FORWARD] * len(eqn.invars)


class _Primals(UseAnalysis[bool]):
    """Notes the equations that lead to a result or a site of the function under one `jvp`, which no tangent does."""

    unused = False

    def __init__(self, entries: Mapping[Position, _Entry], jvp: Any) -> None:
        self.entries, self.jvp, self.noted = entries, jvp, _Noted()

    def through(self, eqn: JaxprEqn, results: list[bool], position: Position) -> list[bool]:
        entry = self.entries[position]
        is_within = any(each is self.jvp for each in entry.eqn_context.passes)
        if marks.is_mark(eqn):
            is_value = is_result_gate(eqn) or eqn.params["mark"].phase == "value"
            return [True] * len(eqn.invars) if is_value and is_within and not entry.is_transposed else results
        if any(results) and is_within:
            self.noted.add(entry)
        return super().through(eqn, results, position)

    def through_whole(self, eqn: JaxprEqn, construct: Construct, results: list[bool], position: Position) -> list[bool]:
        if construct.kind is Kind.WHILE:
            return self._through_while(construct, results, position)
        if construct.kind is Kind.CUSTOM or construct.classic_kind in (Kind.REMAT, Kind.CUSTOM):
            return self.flow(construct.bodies[0], results, (*position, 0))
        return [any(results)] * len(eqn.invars)

    def _through_while(self, loop: Construct, carry: list[bool], position: Position) -> list[bool]:
        while True:
            operands = self.flow(loop.bodies[0], carry, (*position, 0))
            grown = list(map(max, carry, operands[loop.consts :]))
            if grown == carry:
                return [*[False] * loop.condition_consts, *operands[: loop.consts], *carry]
            carry = grown


class Descriptions:
    """The descriptions of all equations of a jaxpr."""

    def __init__(self, jaxpr: Any) -> None:
        self._jaxpr, self._jax = jaxpr, directories(["jax"])
        self._entries: dict[Position, _Entry] = {}
        self._first: dict[Hashable, _Entry] = {}  # For each expression, the operation that it spells.
        self._read(jaxpr)
        forward = _ForwardPass(self._entries)
        forward.flow(jaxpr, [_Reader.FORWARD] * len(jaxpr.outvars))
        self._forward = forward.noted
        self._spelled = {entry.signature for entry in self._first.values()}
        self.differentiates = any(entry.eqn_context.transposes for entry in self._entries.values())

        self._transposed = {id(each) for entry in self._entries.values() for each in _transposed(entry.eqn_context)}

    def direction(self, position: Position) -> str:
        if self.is_backward(position):
            return "backward"
        return "tangent" if self._is_tangent(position) else "forward"

    def _is_tangent(self, position: Position) -> bool:
        """Whether an equation outside the backward pass is there for the sake of a derivative in forward mode."""
        entry = self._entries[position]
        for jvp in entry.eqn_context.passes:
            if jvp.name == "jvp" and id(jvp) not in self._transposed:
                primals = _Primals(self._entries, jvp)
                primals.flow(self._jaxpr, [False] * len(self._jaxpr.outvars))
                if entry not in primals.noted and not self._spells_operation(entry):
                    return True
        return False

    def _spells_operation(self, entry: _Entry) -> bool:
        """Whether an equation is the user's very operation, though its result may lead only to a ref or a tangent."""
        return self._first.get(entry.expression) is entry and entry.noted_name == op_name(entry.eqn)

    def eqn_context(self, position: Position) -> EqnContext:
        return self._entries[position].eqn_context

    def is_backward(self, position: Position) -> bool:
        """Whether an equation is there for a gradient's sake, though JAX may run it beside the forward pass."""
        entry = self._entries[position]
        is_forward = entry in self._forward or entry.signature in self._spelled
        is_residual = self.differentiates and bool(entry.eqn_context.passes) and not is_forward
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
        is_derivative = self.direction(position) != "forward"
        if entry.noted_name is not None:
            return entry.noted_name, is_derivative
        # All that a `custom_vjp` rule runs has the traceback of the function's call.
        is_rule = origins.is_within(jax.custom_vjp.__call__, entry.call)
        primal = self._first.get(entry.expression) if is_derivative and not is_rule else None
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
            has_own_line = bool(expression)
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
                eqn, eqn_context, parent, call, expression, has_own_line, recomputed, counts[eqn.primitive]
            )
            if expression and not (entry.is_transposed or marks.is_mark(eqn) or eqn.primitive in PREPARING):
                self._first.setdefault(expression, entry)
