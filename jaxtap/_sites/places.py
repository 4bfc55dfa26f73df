"""Reads name stacks: under which scopes, loops and transformations each equation lies."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxtap._interpreter import compat
from jaxtap._interpreter.core import CUSTOM_CALLS, RULES
from jaxtap._sites.labels import Label
from jaxtap._sites.marks import is_mark, record_p

LOOPS = ("scan", "while")


class Axis(NamedTuple):
    """Something that adds a leading axis to the values within it."""

    kind: str  # "scan", "while", "shard_map" or "vmap"
    key: int = 0  # Tells one `vmap` from another, also in the backward pass.
    size: int | None = None
    mesh_axes: tuple[tuple[str, int], ...] = ()


class Scope(NamedTuple):
    """A scope that may become a path component."""

    entry: Any  # From the name stack. Two calls of one scope have equal entries, but not the same one.
    markable: bool  # A plain scope that no transformation or opaque primitive hides.
    vmaps: int  # How many enclose it.
    depth: int  # Its index in the name stack of its own jaxpr.


@dataclasses.dataclass(frozen=True)
class Place:
    """What surrounds an equation, across all enclosing jaxprs."""

    scopes: tuple[Scope, ...] = ()
    axes: tuple[Axis, ...] = ()
    passes: tuple[Any, ...] = ()  # The `jvp` and `transpose` entries, outermost first.
    entries: frozenset[int] = frozenset()
    marked: bool = False  # Its scopes, loops and ops have marks already.
    hidden: bool = False
    in_jax_function: bool = False
    custom_call: str | None = None  # The name of the innermost function with a custom derivative.
    recomputed: bool = False
    branches: int = 0
    problem: str | None = None  # Why no pass can reach it.

    @property
    def markable(self) -> bool:
        return not (self.marked or self.hidden or self.passes or self.problem)

    @property
    def in_custom_call(self) -> bool:
        return self.custom_call is not None

    @property
    def transposes(self) -> tuple[int, ...]:
        return tuple(id(entry) for entry in self.passes if entry.name == "transpose")

    @property
    def vmaps(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.kind == "vmap"]

    @property
    def loops(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.kind in LOOPS]

    @property
    def in_while(self) -> bool:
        return any(axis.kind == "while" for axis in self.axes)

    def under(self, stack: Sequence[Any], eqn: JaxprEqn) -> Place:
        """This place, further under a name stack."""
        if not stack:
            return self
        scopes, axes, passes, entries = list(self.scopes), list(self.axes), self.passes, set(self.entries)
        marked, hidden, recomputed, vmaps = self.marked, self.hidden, self.recomputed, len(self.vmaps)
        for depth, entry in enumerate(stack):
            if id(entry) in entries:  # The backward pass of `remat` repeats the stack that it was called under.
                continue
            entries.add(id(entry))
            name = entry.name
            if compat.is_transform(entry):
                if name == "vmap":
                    axes.append(Axis("vmap", id(entry)))
                    vmaps += 1
                elif name in ("jvp", "transpose"):
                    passes, marked = (*passes, entry), False
            elif isinstance(name, Label):
                marked = name.role == "marked" or (marked and name.role != "unmarked")
                hidden |= name.role == "hidden"
                recomputed |= name.role == "recomputed"
                if name.call is not None:
                    scopes.append(Scope(entry, False, vmaps, depth))
            elif not (marked or hidden or _is_library_scope(name, eqn, depth == len(stack) - 1)):
                scopes.append(Scope(entry, not (passes or self.problem), vmaps, depth))
        changes = {"scopes": tuple(scopes), "axes": tuple(axes), "entries": frozenset(entries)}
        return dataclasses.replace(self, passes=passes, marked=marked, hidden=hidden, recomputed=recomputed, **changes)

    def inside(self, eqn: JaxprEqn, body: int) -> Place:
        """The place of one of the bodies of an equation that lies here."""
        name, changes = eqn.primitive.name, {}
        if name == "while" and body == 1:
            problem = "it is in the condition of a while_loop; compute it in the body and carry it"
            changes = {"problem": self.problem or problem, "marked": False}
        elif name in LOOPS:
            changes = {"axes": (*self.axes, Axis(name, size=eqn.params.get("length")))}
        elif name == "shard_map":
            mesh_axes = tuple((axis, eqn.params["mesh"].shape[axis]) for axis in compat.manual_axes(eqn))
            size = math.prod(size for _, size in mesh_axes)
            changes = {"axes": (*self.axes, Axis(name, size=size, mesh_axes=mesh_axes))}
        elif name == "cond":
            changes = {"branches": self.branches + 1}
        elif name == "remat2":
            changes = {"recomputed": self.recomputed or eqn.params["differentiated"]}
        elif name in RULES:
            is_jax = compat.is_jax_function(compat.bodies(eqn)[body]) and not compat.is_inline(eqn)
            custom_call = compat.op_name(eqn) if name in CUSTOM_CALLS else self.custom_call
            changes = {"in_jax_function": self.in_jax_function or is_jax, "custom_call": custom_call}
        else:
            problem = f"it is inside {name}, whose body jaxtap cannot rewrite; tap the result of that call"
            changes = {"problem": self.problem or problem, "marked": False, "in_jax_function": True}
        return dataclasses.replace(self, **changes)


def _is_library_scope(name: str, eqn: JaxprEqn, innermost: bool) -> bool:
    return name.startswith("eqx.") or compat.is_jax_scope(name, eqn, innermost)


def locate(jaxpr: Any, outer: Place) -> list[Place]:
    """The place of each equation of a jaxpr whose own place is `outer`."""
    places, known = [], {}
    for index, eqn in enumerate(jaxpr.eqns):
        stack = eqn.source_info.name_stack.stack
        key = tuple(map(id, stack))
        if key not in known:
            known[key] = outer.under(stack, eqn)
        places.append(known[key])
        if eqn.primitive.name == "scan" and len(places[-1].passes) > len(outer.passes):
            _restore_hoisted(jaxpr.eqns, index, places, outer)
    return places


def _restore_hoisted(eqns: Sequence[JaxprEqn], index: int, places: list[Place], outer: Place) -> None:
    """Finds the equations that differentiation moved out of the scan at `index`, and gives them its scopes back.

    They stand right before it, with name stacks and tracebacks that begin at its body. Left so, a piece of a
    scope in the loop would pass for a whole scope outside.
    """
    scan = places[index]
    root = compat.callers(eqns[index])[-1:]
    for before in reversed(range(index)):
        eqn = eqns[before]
        has_own_pass = len(places[before].passes) > len(outer.passes)
        if has_own_pass or eqn.primitive is record_p or compat.callers(eqn)[-1:] == root:
            return
        if not is_mark(eqn):
            places[before] = scan.under(eqn.source_info.name_stack.stack, eqn)


def is_loop_site(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in LOOPS and not compat.is_from_numerics(eqn)
