"""Reads name stacks: under which scopes, loops and transformations each equation lies.

JAX gives each equation a stack such as `vmap(transpose(jvp(block/attn)))`, which begins anew in each body. An
`EqnContext` joins those of all enclosing bodies: here the scopes `block` and `attn`, one `vmap`, and a backward pass.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxtap._jax import compat, origins
from jaxtap._jax.compat import Jaxpr, OpenJaxpr
from jaxtap._jax.origins import Operation
from jaxtap._jaxpr.constructs import LOOPS, Axis, Construct, Kind, construct_of, kind_of
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._jaxpr.interpreter import Position, last_uses
from jaxtap._marking import skip_reasons
from jaxtap._marking.labels import Call, Label
from jaxtap._marking.marks import record_p
from jaxtap._trees import changed


class Scope(NamedTuple):
    """A scope that may become a path component."""

    entry: Any  # From the name stack. Two calls of one scope have equal entries, but not the same one.
    markable: bool  # A plain scope that no transformation or opaque primitive hides.
    vmaps: int  # How many enclose it.
    depth: int  # Its index in the name stack of its own jaxpr.

    @property
    def call(self) -> Call | None:
        """The call whose label it is. A plain scope has none until it is marked."""
        return getattr(self.entry.name, "call", None)


@dataclasses.dataclass(frozen=True)
class EqnContext:
    """What surrounds an equation, across all enclosing jaxprs."""

    scopes: tuple[Scope, ...] = ()
    axes: tuple[Axis, ...] = ()
    passes: tuple[Any, ...] = ()  # The `jvp` and `transpose` entries, outermost first.
    transposes: tuple[int, ...] = ()  # The identities of the latter.
    entries: frozenset[int] = frozenset()
    marked: bool = False  # Its scopes, loops and ops have marks already.
    hidden: bool = False
    in_jax_function: bool = False
    custom_call: str | None = None  # The name of the innermost function with a custom derivative.
    recomputed: bool = False
    in_branch: bool = False
    in_setup: bool = False
    checked_axes: frozenset[str] = frozenset()  # The mapped mesh axes for which types tell which values vary.
    problem: str | None = None  # Why no pass can reach it.

    @property
    def markable(self) -> bool:
        return not (self.marked or self.hidden or self.passes or self.problem)

    @property
    def in_custom_call(self) -> bool:
        return self.custom_call is not None

    @property
    def vmaps(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.kind is Kind.VMAP]

    @property
    def loops(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.kind in LOOPS]

    @property
    def in_while(self) -> bool:
        return any(axis.kind is Kind.WHILE for axis in self.axes)

    def leading_axes(self, is_batched: Sequence[bool]) -> list[Axis]:
        """The axes in front of a captured array, given which of the enclosing `vmap`s batch it."""
        batches = iter(is_batched)
        return [axis for axis in self.axes if axis.kind is not Kind.VMAP or next(batches)]

    def under(self, stack: Sequence[Any], eqn: Operation) -> EqnContext:
        """This context, further under a name stack."""
        if not stack:
            return self
        scopes, axes, entries = list(self.scopes), list(self.axes), set(self.entries)
        marked, hidden, recomputed = self.marked, self.hidden, self.recomputed
        passes, transposes, problem, in_setup = self.passes, self.transposes, self.problem, self.in_setup
        vmaps = len(self.vmaps) if axes else 0
        for depth, entry in enumerate(stack):
            if id(entry) in entries:  # The backward pass of `remat` repeats the stack that it was called under.
                continue
            entries.add(id(entry))
            name = entry.name
            if compat.is_transform(entry):
                if name == "vmap":
                    axes.append(Axis(Kind.VMAP, key=id(entry)))
                    vmaps += 1
                elif name in ("jvp", "transpose"):
                    passes, marked = (*passes, entry), False
                    transposes += (id(entry),) if name == "transpose" else ()
            elif isinstance(name, Label):
                marked = name.role == "marked" or (marked and name.role not in ("unmarked", "condition"))
                problem = problem or (skip_reasons.IN_CONDITION if name.role == "condition" else None)
                hidden |= name.role == "hidden"
                recomputed |= name.role == "recomputed"
                in_setup = name.role == "setup" or (in_setup and (name.call is None or name.call.kind != "module"))
                if name.call is not None:
                    scopes.append(Scope(entry, False, vmaps, depth))
            elif is_recomputation(entry):  # Not all of the backward pass of a `remat`, where backward rules run too.
                recomputed = True
            elif not (marked or hidden or _is_library_scope(entry, eqn, depth == len(stack) - 1)):
                scopes.append(Scope(entry, not (passes or problem), vmaps, depth))
        return changed(
            self,
            scopes=tuple(scopes),
            axes=tuple(axes),
            entries=frozenset(entries),
            passes=passes,
            transposes=transposes,
            marked=marked,
            hidden=hidden,
            recomputed=recomputed,
            problem=problem,
            in_setup=in_setup,
        )

    def inside(self, construct: Construct, body: int) -> EqnContext:
        """The context of one of the bodies of a construct that lies here."""
        if construct.kind is Kind.OPAQUE:
            return self._out_of_reach(skip_reasons.in_opaque_body(construct.name), in_jax_function=True)
        if construct.kind is Kind.WHILE and body == 1:
            return self._out_of_reach(skip_reasons.IN_CONDITION, self.in_jax_function)
        checked = construct.mapped.axes if construct.mapped and construct.mapped.check_vma else ()
        return changed(
            self,
            checked_axes=self.checked_axes.union(checked),
            axes=self.axes if construct.axis is None else (*self.axes, construct.axis),
            in_branch=self.in_branch or construct.kind is Kind.BRANCH,
            in_jax_function=self.in_jax_function or (construct.is_jax_function and not construct.is_inline),
            custom_call=construct.name if construct.kind is Kind.CUSTOM else self.custom_call,
        )

    def _out_of_reach(self, problem: str, in_jax_function: bool) -> EqnContext:
        return dataclasses.replace(self, problem=self.problem or problem, marked=False, in_jax_function=in_jax_function)


class Visit(NamedTuple):
    position: Position
    eqn: JaxprEqn
    construct: Construct
    eqn_context: EqnContext


def is_recomputation(entry: Any) -> bool:
    """Whether a name stack's entry is the scope in which `remat` computes its values again."""
    return entry.name == "rematted_computation"


def _is_library_scope(entry: Any, eqn: Operation, is_innermost: bool) -> bool:
    """Whether JAX or Equinox opened a scope for its own purposes."""
    is_einsum = is_innermost and origins.is_within(jnp.einsum, eqn)
    return is_einsum or entry.name.startswith("eqx.")


def walk(
    jaxpr: Jaxpr,
    position: Position = (),
    outer: EqnContext | None = None,
    *,
    skips: Callable[[Jaxpr], bool] = lambda _: False,
) -> Iterator[Visit]:
    """Every equation outside the bodies that `skips` picks, in the order of tracing, each before those within it."""
    jaxpr, outer = compat.opened(jaxpr), outer or EqnContext()
    used, previous = None, None
    deferred: set[int] = set()  # The labels whose bodies have been walked.
    for index, (eqn, eqn_context) in enumerate(zip(jaxpr.eqns, locate(jaxpr, outer), strict=True)):
        construct = construct_of(eqn)
        yield Visit((*position, index), eqn, construct, eqn_context)
        if eqn_context is previous and not construct.bodies:  # Its labels have been searched.
            continue
        previous = eqn_context
        # Linearizing a `while` loop computes its values in a new loop, and leaves the old one behind, unused.
        if construct.kind is Kind.WHILE and eqn_context.passes:
            used = used or last_uses(jaxpr)
            if used.keys().isdisjoint(eqn.outvars):
                eqn_context = dataclasses.replace(eqn_context, recomputed=True)
        for entry in eqn.source_info.name_stack.stack:
            if isinstance(entry.name, Label) and entry.name.body is not None and id(entry) not in deferred:
                deferred.add(id(entry))
                opaque = eqn_context.inside(Construct(Kind.OPAQUE, entry.name), 0)
                yield from walk(entry.name.body, (*position, index, -1), opaque)
        for body_index, body in construct.in_call_order():
            if not skips(body):
                yield from walk(
                    body, (*position, index, body_index), eqn_context.inside(construct, body_index), skips=skips
                )


# For each marked jaxpr: its latest context, and those of its equations. Several analyses read it in turn.
_located: weakref.WeakKeyDictionary[OpenJaxpr, tuple[EqnContext, Sequence[EqnContext]]] = weakref.WeakKeyDictionary()


def locate(jaxpr: OpenJaxpr, outer: EqnContext) -> Sequence[EqnContext]:
    """The context of each equation of a jaxpr whose own context is `outer`."""
    if (latest := _located.get(jaxpr)) is not None and latest[0] == outer:
        return latest[1]
    eqn_contexts, known = [], {}
    for eqn in with_hoisted_scopes(jaxpr.eqns):
        stack = eqn.source_info.name_stack.stack
        key = tuple(map(id, stack))
        if key not in known:
            known[key] = outer.under(stack, eqn)
        eqn_contexts.append(known[key])
    has_calls = any(scope.call for each in known.values() for scope in each.scopes[len(outer.scopes) :])
    if has_calls or tap_effect in jaxpr.effects:  # Any other may be one that JAX keeps for good.
        _located[jaxpr] = outer, eqn_contexts
    return eqn_contexts


def with_hoisted_scopes(eqns: Sequence[JaxprEqn]) -> Sequence[JaxprEqn]:
    """Finds the equations that differentiation moved out of a scan, and gives them the scan's name stack back.

    They stand right before it, with name stacks and tracebacks that begin at its body. Left so, a piece of a
    scope in the loop would pass for a whole scope outside.
    """
    restored = list(eqns)
    for index, scan in enumerate(eqns):
        if kind_of(scan) is not Kind.SCAN or not _is_differentiated(scan):
            continue
        root = origins.outermost_caller(scan)
        for before in reversed(range(index)):
            eqn = eqns[before]
            if _is_differentiated(eqn) or eqn.primitive is record_p or origins.outermost_caller(eqn) is root:
                break
            stack = scan.source_info.name_stack + eqn.source_info.name_stack
            restored[before] = eqn.replace(source_info=eqn.source_info.replace(name_stack=stack))
    return restored


def _is_differentiated(eqn: JaxprEqn) -> bool:
    stack = eqn.source_info.name_stack.stack
    return any(compat.is_transform(entry) and entry.name in ("jvp", "transpose") for entry in stack)
