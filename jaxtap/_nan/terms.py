"""Describes equations in the user's terms: which pass, which function that they called, and on which line."""

from __future__ import annotations

import dataclasses
import itertools
import os
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from types import CodeType
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from jaxtap._interpreter import compat
from jaxtap._interpreter.core import Position
from jaxtap._sites import marks
from jaxtap._sites.places import CUSTOM_CALLS, LOOPS, Place, locate

_FRAMEWORKS = ("jax", "jaxtap", "flax", "optax", "equinox", "haiku")
# What `jax.numpy` does to operands before the operation that was asked for.
_PREPARING = frozenset({"convert_element_type", "broadcast_in_dim", "pvary", "reshard"})


def is_library_call(eqn: JaxprEqn) -> bool:
    """Whether an equation calls one of JAX's own functions, which is one operation to the user."""
    return eqn.primitive.name in ("jit", *CUSTOM_CALLS) and compat.is_jax_function(compat.bodies(eqn)[0])


def _directories(packages: Sequence[str]) -> tuple[str, ...]:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in packages)
    return tuple(os.path.join(os.path.dirname(file), "") for file in files if file)


def _line(code: CodeType, offset: int) -> str:
    line = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))[0]
    return f"{code.co_filename}:{line or code.co_firstlineno} ({code.co_qualname.rpartition('<locals>.')[2]})"


@dataclasses.dataclass(frozen=True, eq=False)
class _Entry:
    eqn: JaxprEqn
    place: Place
    parent: _Entry | None
    call: JaxprEqn  # The equation itself, or the call of JAX's function that it is part of.
    expression: Hashable  # The expression that made that call. Its derivative has the same.
    recomputed: bool
    repeat: int  # How often its primitive has occurred in that expression: the derivative of `pow` has one too.

    @property
    def is_transposed(self) -> bool:
        return bool(self.place.transposes) and not self.recomputed

    @property
    def signature(self) -> Hashable:
        """What an equation shares with its recomputation, and not with its derivative."""
        return self.expression, tuple(compat.frames(self.eqn)), self.eqn.primitive, self.repeat


class Terms:
    """The descriptions of all equations of a jaxpr."""

    def __init__(self, jaxpr: Any) -> None:
        self._jax, self._frameworks = _directories(["jax"]), _directories(_FRAMEWORKS)
        self._entries: dict[Position, _Entry] = {}
        self._first: dict[Hashable, _Entry] = {}  # For each expression, the operation that it spells.
        self._primal: set[Hashable] = set()
        self._read(jaxpr, (), Place(), None)
        self._primal.update(entry.signature for entry in self._first.values())
        self._find_primal(jaxpr, (), [True] * len(jaxpr.outvars))
        self.differentiates = any(entry.place.transposes for entry in self._entries.values())

    def place(self, position: Position) -> Place:
        return self._entries[position].place

    def is_backward(self, position: Position) -> bool:
        """Whether an equation is there for a gradient's sake, though JAX may run it beside the forward pass."""
        entry = self._entries[position]
        is_residual = self.differentiates and bool(entry.place.passes) and entry.signature not in self._primal
        return entry.is_transposed or is_residual

    def operation(self, position: Position) -> tuple[str, bool]:
        """The function that the user called, and whether the equation is part of its derivative instead."""
        entry = self._entries[position]
        # All that a `custom_vjp` rule runs has the traceback of the function's call.
        is_rule = any(code.co_qualname.startswith("custom_vjp.") for code in compat.jax_callers(entry.call))
        primal = self._first.get(entry.expression) if self.is_backward(position) and not is_rule else None
        named = primal or entry
        return named.eqn.primitive.name if compat.is_inline(named.call) else compat.op_name(named.call), bool(primal)

    def source(self, position: Position) -> str:
        """The innermost line that belongs to no framework, else the nearest thing to it."""
        entry = innermost = self._entries[position]
        while entry is not None:
            for code, offset in compat.frames(entry.eqn):
                if not code.co_filename.startswith(self._frameworks) and not _is_python_s_own(code):
                    return _line(code, offset)
            entry = entry.parent
        below = _directories(["jax", "jaxtap"])
        frames = (frame for frame in compat.frames(innermost.call) if not frame[0].co_filename.startswith(below))
        return next(itertools.starmap(_line, frames), "")

    def _is_jax(self, code: CodeType) -> bool:
        return code.co_filename.startswith(self._jax)

    def _read(self, jaxpr: Any, position: Position, outer: Place, parent: _Entry | None) -> None:
        previous, counts = None, Counter()
        for index, (eqn, place) in enumerate(zip(jaxpr.eqns, locate(jaxpr, outer), strict=True)):
            call, expression = eqn, tuple(frame for frame in compat.frames(eqn) if not self._is_jax(frame[0]))
            is_part = parent is not None and is_library_call(parent.call) and eqn.primitive.name != "shard_map"
            if not expression and parent is not None and is_part:  # `pmap` is a `jit` without a telling name.
                call, expression = parent.call, parent.expression
            scopes = eqn.source_info.name_stack.stack
            recomputed = any(compat.is_jax_scope(scope.name, eqn, innermost=False) for scope in scopes)
            recomputed |= parent is not None and parent.recomputed
            previous, counts = expression, counts if expression == previous else Counter()
            counts[eqn.primitive] += 1
            entry = _Entry(eqn, place, parent, call, expression, recomputed, counts[eqn.primitive])
            self._entries[*position, index] = entry
            if expression and not (entry.is_transposed or marks.is_mark(eqn) or eqn.primitive.name in _PREPARING):
                self._first.setdefault(expression, entry)
            for body, inner in enumerate(compat.bodies(eqn)):
                self._read(compat.opened(inner), (*position, index, body), place.inside(eqn, body), entry)

    def _find_primal(self, jaxpr: Any, position: Position, wanted: Sequence[bool]) -> None:
        """Notes the equations that lead elsewhere than into the backward pass. `jax.grad` leaves its loss unused."""
        outputs = [pair for pair in zip(jaxpr.outvars, wanted, strict=True) if not isinstance(pair[0], Literal)]
        used, needed = {var for var, _ in outputs}, {var for var, is_wanted in outputs if is_wanted}
        for index, eqn in reversed(list(enumerate(jaxpr.eqns))):
            entry, operands = self._entries[*position, index], [v for v in eqn.invars if not isinstance(v, Literal)]
            used.update(operands)
            results = [var in needed or var not in used for var in eqn.outvars]
            if entry.place.transposes or (results and not any(results)):
                continue
            self._primal.add(entry.signature)
            needed.update(operands)
            if eqn.primitive.name in LOOPS:  # A carry feeds the next step, whatever becomes of its last value.
                count = compat.scan_counts(eqn)[1] if eqn.primitive.name == "scan" else len(results)
                results[:count] = [True] * count
            for body, inner in enumerate(map(compat.opened, compat.bodies(eqn))):
                each = results if len(inner.outvars) == len(results) else [True] * len(inner.outvars)
                self._find_primal(inner, (*position, index, body), each)


def _is_python_s_own(code: CodeType) -> bool:
    return os.path.dirname(code.co_filename) == os.path.dirname(os.__file__)
