"""What an edit can read of the sites that ran before it, and with which leading axes.

A value is *noted* at its record, and leaves each construct as an extra output. So a `scan` that has ended has stacked
it, and one that is still running has not:

    scan(a = tap(x, "a"); b = tap(a, "b"));  c = tap(b, "c")      The edit of `b` reads one `a`, that of `c` all rows.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxtap._jax import compat
from jaxtap._jax.compat import Atom, Jaxpr
from jaxtap._jaxpr.constructs import Axis, Kind, construct_of
from jaxtap._jaxpr.interpreter import Position, Value, enclosing
from jaxtap._lowering.values import batch_dims_first, widen
from jaxtap._marking import skip_reasons
from jaxtap._marking.marks import IsBatched, MarkParams, batched_by
from jaxtap._sites.nodes import Node, RecordRef
from jaxtap._sites.survey import Survey
from jaxtap._taps.contents import PathMap, Summary
from jaxtap._taps.taps import Taps

_READABLE = ("inputs", "intermediates", "carries")


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """One value of a site that an edit may read."""

    key: int  # Among the extra outputs.
    node: Node
    slot: str

    @property
    def record(self) -> RecordRef:
        return self.node.values[self.slot]

    def is_batched(self, leaf: int) -> IsBatched:
        return batched_by(self.record.mark.batch_dims[leaf])

    def noted(self, mark: MarkParams, operands: Sequence[Value]) -> list[Value]:
        """The leaves at its record, with the lanes in front that they have in the unedited function."""
        leaves = []
        for leaf, (array, batch_dims) in enumerate(zip(mark.split(operands)[0], mark.batch_dims, strict=False)):
            is_batched = self.is_batched(leaf)
            has, wanted = batched_by(batch_dims), is_batched[len(is_batched) - len(batch_dims) :]
            if any(one and not other for one, other in zip(has, wanted, strict=True)):
                raise ValueError(f"Cannot read {self.node.path!r}: {skip_reasons.BATCHED_BY_AN_EDIT}.")
            leaves.append(widen(batch_dims_first(jnp.asarray(array), batch_dims), has, wanted, mark.sizes))
        return leaves


class ReadLeaf(NamedTuple):
    """One array of a source, as one edit sees it."""

    source: Source
    leaf: int
    shared: int  # How many of the axes around the source are around the edit too.

    def lanes(self, count: int) -> IsBatched:
        """For so many of the outermost `vmap`s around the edit: whether each batches the array."""
        axes = self.source.record.eqn_context.axes[: self.shared]
        shared = self.source.is_batched(self.leaf)[: sum(axis.kind is Kind.VMAP for axis in axes)]
        return (*shared, *[False] * count)[:count]

    @property
    def ended(self) -> list[Axis]:
        """Its leading axes from loops and `vmap`s that are over, with their sizes."""
        record = self.source.record
        lanes = zip(record.mark.sizes, self.source.is_batched(self.leaf), strict=True)
        axes = []
        for index, axis in enumerate(record.eqn_context.axes):
            size, is_present = next(lanes) if axis.kind is Kind.VMAP else (axis.size, True)
            if is_present and index >= self.shared:
                axes.append(axis._replace(size=size))
        return axes

    def zeros(self) -> Value:
        """An array of its type."""
        aval = self.source.record.mark.avals[self.leaf]
        own = compat.placed_like(jnp.zeros(aval.shape, aval.dtype), aval)
        return jnp.broadcast_to(own, (*(axis.size or 0 for axis in self.ended), *aval.shape))

    def arranged(self, noted: Sequence[Value]) -> Value:
        """Scans have stacked their rows in front. This gives the shared lanes, and then the axes of a `Taps`."""
        array, is_loop = noted[self.leaf], [axis.kind is not Kind.VMAP for axis in self.ended]
        leading = array.ndim - self.source.record.mark.avals[self.leaf].ndim
        shared = range(sum(is_loop), sum(is_loop) + leading - len(is_loop))
        loops, lanes = iter(range(shared.start)), iter(range(shared.stop, leading))
        order = [*shared, *(next(loops if each else lanes) for each in is_loop)]
        return jnp.moveaxis(array, order, range(leading))


class Read(NamedTuple):
    source: Source
    shared: int

    @property
    def leaves(self) -> list[ReadLeaf]:
        return [ReadLeaf(self.source, leaf, self.shared) for leaf in self.source.record.mark.present]


@jax.tree_util.register_pytree_with_keys_class
class _Readable(PathMap[Any]):
    """Says why a site in `read` is missing."""

    missing: Mapping[str, str] = PathMap()  # From its path to the message.

    def __getitem__(self, key: str) -> Any:
        if key not in self and key in self.missing:
            raise KeyError(self.missing[key])
        return super().__getitem__(key)


@dataclasses.dataclass(frozen=True)
class Reading:
    """All that one edit may read."""

    own_inputs: Read | None = None
    taps: tuple[Read, ...] | None = None
    missing: tuple[tuple[Node, str, str], ...] = ()  # The site, the slot and the reason.

    @property
    def reads(self) -> list[Read]:
        return [*([self.own_inputs] if self.own_inputs else ()), *(self.taps or ())]

    @property
    def leaves(self) -> list[ReadLeaf]:
        return [leaf for read in self.reads for leaf in read.leaves]

    def extras(self, arrays: Sequence[Value], what: str) -> dict[str, Any]:
        """`inputs` and `taps`, from one example's array for each of `leaves`. `what` names the edit."""
        remaining = iter(arrays)

        def value(read: Read) -> Any:
            return read.source.record.mark.template.present([next(remaining) for _ in read.leaves])

        extras = {"inputs": value(self.own_inputs)} if self.own_inputs else {}
        if self.taps is not None:
            extras["taps"] = self._taps({read.source: value(read) for read in self.taps}, what)
        return extras

    def _taps(self, values: Mapping[Source, Any], what: str) -> Taps:
        nodes = dict.fromkeys([*(source.node for source in values), *(node for node, _, _ in self.missing)])
        aliases = {node.path: node.alias for node in nodes if node.alias}
        skipped = tuple((node.path, slot, reason) for node, slot, reason in self.missing)
        taps = Taps(_summary=Summary(paths=tuple(node.path for node in nodes), skipped=skipped))
        for slot in _READABLE:
            found = _Readable(
                {source.node.path: each for source, each in values.items() if source.slot == slot}, aliases
            )
            messages = {path: f"{what} cannot read {path!r}: {why}." for path, each, why in skipped if each == slot}
            found.missing = PathMap(messages, aliases)
            object.__setattr__(taps, slot, found)
        return taps


class Sources:
    """The values of one program that edits may read. `nodes` are the sites in `read`."""

    def __init__(self, survey: Survey, nodes: Sequence[Node]) -> None:
        self._jaxpr, self._nodes = survey.jaxpr, nodes
        self._known: dict[tuple[Node, str], Source] = {}
        self._evaluations = collections.Counter(node.call for node in survey.sites)

    def reading(self, node: Node, slot: str, asks_taps: bool, asks_inputs: bool) -> Reading:
        """For an edit of one of a site's values."""
        reader = node.values[slot]
        own_inputs = self._read(node, "inputs", reader) if asks_inputs else None
        if not asks_taps:
            return Reading(own_inputs)
        reads, missing = [], []
        for other, other_slot in self._slots():
            if problem := other.problem_with(other_slot) or self._problem(other, other_slot, reader):
                missing.append((other, other_slot, problem))
            else:
                reads.append(self._read(other, other_slot, reader))
        return Reading(own_inputs, tuple(reads), tuple(missing))

    def _slots(self) -> Iterator[tuple[Node, str]]:
        for node in self._nodes:
            if node.call.kind not in ("loop", "tag"):
                yield node, "inputs"
            yield node, node.call.main_slot

    def _read(self, node: Node, slot: str, reader: RecordRef) -> Read:
        source = self._known.setdefault((node, slot), Source(len(self._known), node, slot))
        ended = sum(construct_of(eqn).axis is not None for eqn in self._ended(source.record, reader))
        axes, shared = source.record.eqn_context.axes, 0
        for index, (axis, other) in enumerate(zip(axes, reader.eqn_context.axes, strict=False)):
            is_over = axis.kind is not Kind.VMAP and sum(each.kind is not Kind.VMAP for each in axes[index:]) <= ended
            if is_over or axis != other:
                break
            shared += 1
        return Read(source, shared)

    def _problem(self, node: Node, slot: str, reader: RecordRef) -> str | None:
        record = node.values[slot]
        kinds = {construct_of(eqn).kind for eqn in self._ended(record, reader)}
        if Kind.BRANCH in kinds or not self._batched_guards(record) <= self._batched_guards(reader):
            return skip_reasons.READS_OTHER_BRANCH
        # What flows into a scope is known only when the scope has ended.
        last = node.values.get("intermediates", record) if node.call.kind == "scope" else record
        is_own_scope = last is reader and record is not reader
        if last.position >= reader.position and not is_own_scope:
            return skip_reasons.READS_LATER
        if over := kinds & {Kind.WHILE, Kind.SHARD_MAP, Kind.CUSTOM}:
            return skip_reasons.reads_from_ended(min(over))
        if node.was_batched_before:
            return skip_reasons.RULE_UNDER_VMAP
        return skip_reasons.READS_REPEATED if self._evaluations[node.call] > 1 and record.eqn_context.passes else None

    def _ended(self, record: RecordRef, reader: RecordRef) -> list[JaxprEqn]:
        """The constructs that hold a record in a body that does not hold the reader."""
        way = _way_to(self._jaxpr, record.position)
        bodies = (record.position[: len(outer) + 1] for outer in enclosing(record.position))
        return [eqn for (_, eqn), body in zip(way, bodies, strict=False) if reader.position[: len(body)] != body]

    def _batched_guards(self, record: RecordRef) -> set[Var]:
        """A `vmap` leaves no `cond`, so only its guard tells one branch from another."""
        if not any(record.mark.guards_batched()):
            return set()
        way = _way_to(self._jaxpr, record.position)
        guards = zip(
            record.mark.split(way[-1][1].invars)[1], record.mark.batch_dims[len(record.mark.present) :], strict=True
        )
        origins = (_origin(guard, way) for guard, batch_dims in guards if any(batched_by(batch_dims)))
        return {origin for origin in origins if isinstance(origin, Var)}


def _way_to(jaxpr: Jaxpr, position: Position) -> list[tuple[Jaxpr, JaxprEqn]]:
    """The equation at a position after those around it, each with its jaxpr."""
    way = [(jaxpr, jaxpr.eqns[position[0]])]
    for body, index in zip(position[1::2], position[2::2], strict=True):
        inner = construct_of(way[-1][1]).bodies[body]
        way.append((inner, inner.eqns[index]))
    return way


def _origin(atom: Atom, way: Sequence[tuple[Jaxpr, JaxprEqn]]) -> Atom:
    """The variable that the constructs on the way have passed down as `atom`."""
    for (body, _), (_, caller) in zip(way[:0:-1], way[-2::-1], strict=True):
        passed = dict(zip(map(id, compat.opened(body).invars[::-1]), caller.invars[::-1], strict=False))
        if id(atom) not in passed:
            break
        atom = passed[id(atom)]
    return atom
