"""Reads a marked jaxpr into plain data: its sites, their paths, and where their marks are.

Everything after this works from the survey, and never searches the jaxpr again. Given the gradient of a function
that calls the scope `cell` twice, with each equation's name stack on the right,

    0  b = gate a;  1  record b     jvp(cell)               the first call
    4  d = gate c;  5  record d     jvp(cell)               the second: equal names, but another `Call`
    8  f = gate e;  9  record f     transpose(jvp(cell))    its adjoint

it finds the nodes `cell#0` and `cell#1`. The second has its value at position 5, and its adjoint at position 9.
"""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections import defaultdict

from jax.extend.core import JaxprEqn

from jaxtap._interpreter import compat
from jaxtap._interpreter.compat import Jaxpr
from jaxtap._interpreter.constructs import Construct, Kind
from jaxtap._interpreter.core import Position
from jaxtap._sites import gaps, marks
from jaxtap._sites.annotate import site_of
from jaxtap._sites.labels import Address, Call, Label
from jaxtap._sites.places import Place, walk
from jaxtap._sites.session import Session


@dataclasses.dataclass(frozen=True, eq=False)
class Spot:
    """One record in the jaxpr."""

    position: Position
    note: marks.Note
    place: Place
    gate: Position | None
    problem: str | None


@dataclasses.dataclass(eq=False)
class Node:
    """A path component. It is a site if it has a value or a problem."""

    call: Call
    parent: Node | None
    address: Address
    eqn: JaxprEqn | None = None  # For its source line.
    backward: bool = False
    path: str = ""
    order: int = 0
    problem: str | None = None  # Why it has no marks.
    values: dict[str, Spot] = dataclasses.field(default_factory=dict)
    adjoints: dict[str, list[Spot]] = dataclasses.field(default_factory=lambda: defaultdict(list))
    # If it is part of an `init` that runs beside the same model's `apply`: the outermost module of that.
    spare_init: Node | None = None
    ambiguous: bool = False  # Some adjoint belongs to this call or to a twin.

    @property
    def main_slot(self) -> str:
        return "carries" if self.call.kind == "loop" else "intermediates"

    @property
    def finished(self) -> bool:
        return self.main_slot in self.values

    @property
    def slots(self) -> tuple[str, ...]:
        return (self.main_slot,) if self.call.kind in ("loop", "tag") else (self.main_slot, "inputs")

    def lineage(self) -> list[Node]:
        """The components of its path, outermost first."""
        return [*self.parent.lineage(), self] if self.parent else [self]

    @property
    def alias(self) -> str | None:
        """For a module or a site in one: its path without the plain scopes, if it has any."""
        lineage = self.lineage()
        kinds = {node.call.kind for node in lineage}
        if self.call.kind == "scope" or not kinds >= {"module", "scope"}:
            return None
        kept = (node for node in lineage if node.call.kind != "scope")
        return "/".join(node.path.removeprefix(f"{node.parent.path}/") if node.parent else node.path for node in kept)

    @property
    def is_selected_by_default(self) -> bool:
        return self.call.kind not in ("op", "call") and not self.call.is_unlisted and self.spare_init is None

    @property
    def was_batched_before(self) -> bool:
        """Whether it is in a jaxpr that a `vmap` had made before jaxtap was called."""
        return any(None in spot.note.sizes for spot in self.values.values())

    def problem_with(self, slot: str) -> str | None:
        if slot in self.values:
            return self.values[slot].problem
        return self.problem or gaps.TRACED_BEFORE

    @property
    def name(self) -> str:
        """The part of the address that the enclosing module does not spell already."""
        module = self.parent
        while module is not None and module.call.kind != "module":
            module = module.parent
        shared = 0
        if module is not None and self.call.kind == "module":
            while shared < min(len(self.address) - 1, len(module.address)):
                if self.address[shared] != module.address[shared].partition(".")[0]:
                    break
                shared += 1
        return "/".join(self.address[shared:])


def _repeats(spot: Spot, first: Spot | None) -> bool:
    """Whether a record is only the backward pass computing a value again, as it does for `remat` and `while`."""
    if first is None:
        return False
    derivatives = [[id(entry) for entry in each.place.passes if entry.name == "jvp"] for each in (spot, first)]
    is_later = len(spot.place.transposes) > len(first.place.transposes)
    # Linearization splits off a `while` loop's primal part, and leaves the whole loop on the other side.
    is_leftover = spot.place.in_while and spot.note.splits < first.note.splits
    return spot.place.recomputed or is_leftover or (is_later and derivatives[0] == derivatives[1])


class Survey:
    """The sites of a jaxpr, in the order of the forward pass, each after those within it."""

    def __init__(self, jaxpr: Jaxpr, session: Session) -> None:
        self._session = session
        self._nodes: list[Node] = []
        self._instances: dict[Call, list[Node]] = defaultdict(list)
        self._plain: dict[tuple[Node | None, int], Node] = {}
        self._backward: dict[Node | None, Node] = {}
        self._gates: dict[tuple[Call, str, str], Position] = {}
        self._unmarked_loops: set[tuple[str, frozenset[int]]] = set()
        self._clock = itertools.count()
        self.differentiates = False
        self.containers: set[Position] = set()  # The equations that hold marks.
        self._read(jaxpr)
        # A function that returned no array is no site, and takes no number.
        self._nodes = [node for node in self._nodes if node.finished or node.call.kind != "call"]
        self._assign_paths()
        self._find_spare_inits()
        self.jaxpr = jaxpr
        self.sites = sorted((node for node in self._nodes if node.finished or node.problem), key=lambda n: n.order)

    def path_at(self, place: Place) -> str:
        """The path of the innermost module or scope around a place, forward or backward."""
        node = None
        for scope in place.scopes:
            name = scope.entry.name
            if not isinstance(name, Label):
                node = self._plain.get((node, id(scope.entry)), node)
            elif name.call is not None and name.call.is_in_paths and self._instances.get(name.call):
                node = self._instances[name.call][-1]
        return node.path if node else ""

    def _read(self, jaxpr: Jaxpr) -> None:
        previous = None
        for position, eqn, construct, place in walk(jaxpr):
            if marks.is_mark(eqn):
                self.containers.update(position[:end] for end in range(1, len(position), 2))
                self._visit_mark(eqn, position, place)
                continue
            if place is not previous:
                self.differentiates |= bool(place.transposes)
            if not (place.marked or place.hidden or place.markable):
                self._visit_unmarked(eqn, construct, place, place is not previous)
            previous = place

    def _visit_unmarked(self, eqn: JaxprEqn, construct: Construct, place: Place, is_new_place: bool) -> None:
        """Notes the scopes, loops and ops that could not be given marks."""
        call = None if place.transposes else site_of(eqn, construct, place, self._session.needs)
        if call is not None and construct.kind is Kind.WHILE:  # Linearization makes two of it.
            loop = compat.opened(construct.bodies[0]).debug_info.func_src_info, place.entries
            call = None if loop in self._unmarked_loops else call
            self._unmarked_loops.add(loop)
        has_plain_scope = is_new_place and any(not isinstance(scope.entry.name, Label) for scope in place.scopes)
        if call is not None or has_plain_scope:
            parent = self._resolve(place, eqn, None)
            if call is not None and (call.kind != "loop" or not call.is_unlisted):
                node = self._add(call, parent, (call.name,), eqn)
                node.problem = place.problem or gaps.DIFFERENTIATED_BEFORE
                self._touch(node, place)

    def _visit_mark(self, eqn: JaxprEqn, position: Position, place: Place) -> None:
        note: marks.Note = eqn.params["note"]
        call = note.call
        is_part_of_an_op = call.kind == "op" and place.in_jax_function
        is_unasked_loop = call.kind == "loop" and call.is_unlisted and self._asked_through(place) is None
        if place.hidden or is_part_of_an_op or is_unasked_loop or call.address(self._session.depth) is None:
            return
        if eqn.primitive is marks.gate_p:
            if note.phase != "value" or note.present == note.gated:  # Differentiation may have split it.
                self._gates[call, note.slot, note.phase] = position
            return
        gate = self._gates.pop((call, note.slot, note.phase), None)
        spot = Spot(position, note, place, gate, self._problem(note, place))
        if note.phase == "adjoint":
            self._pair(spot)
        elif not any(_repeats(spot, node.values.get(note.slot)) for node in self._instances[call]):
            parent = self._resolve(place, eqn, call)
            if not self._instances[call]:  # Another interpreter, such as `sparsify`, has dropped its scope.
                self._node_of_call(call, parent, place, call)
            node = self._instances[call][-1]
            node.values[note.slot], node.eqn = spot, eqn
            self._touch(node, place)

    def _problem(self, note: marks.Note, place: Place) -> str | None:
        if place.problem or note.problem:
            return place.problem or note.problem
        if len(note.sizes) != len(place.vmaps):
            return gaps.UNCLEAR_VMAPS
        kinds = [axis.kind for axis in place.axes]
        if note.spmd and Kind.SHARD_MAP in kinds[kinds.index(Kind.VMAP) :]:
            return gaps.SPLIT_EXAMPLES
        return None

    def _pair(self, adjoint: Spot) -> None:
        """Finds the site of an adjoint. A call has several only if its jaxpr was evaluated several times."""
        slot, nodes = adjoint.note.slot, self._instances[adjoint.note.call]
        nodes = [node for node in nodes if slot in node.values]
        if adjoint.note.instance is not None:
            nodes = [node for node in nodes if node.values[slot].note.instance == adjoint.note.instance]
        if len(nodes) > 1:
            overlap = [len(node.values[slot].place.entries & adjoint.place.entries) for node in nodes]
            nodes = [node for node, shared in zip(nodes, overlap, strict=True) if shared == max(overlap)]
        for node in nodes:
            node.adjoints[slot].append(adjoint)
            node.ambiguous |= len(nodes) > 1

    def _resolve(self, place: Place, eqn: JaxprEqn, recorded: Call | None) -> Node | None:
        """Makes sure that every scope around a place has its node, and returns the innermost that is in paths."""
        parent = None
        for scope in place.scopes:
            name = scope.entry.name
            if isinstance(name, Label):
                assert name.call is not None
                node = self._node_of_call(name.call, parent, place, recorded)
            elif (node := self._plain.get((parent, id(scope.entry)))) is None:
                node = self._add(Call("scope", name), self._parent_for_new(parent, place), (name,), eqn)
                node.problem = place.problem or gaps.DIFFERENTIATED_BEFORE
                self._plain[parent, id(scope.entry)] = node
            if node is not None and node.call.is_in_paths:
                parent = node
        if parent is not None and recorded is None:
            self._touch(parent, place)
        return parent

    def _node_of_call(self, call: Call, parent: Node | None, place: Place, recorded: Call | None) -> Node | None:
        address, known = call.address(self._session.depth), self._instances[call]
        if address is None:
            return None
        # The backward pass runs under the scopes of calls that have finished; the forward pass only to repeat them.
        repeats = recorded is not None and (call is recorded or not place.transposes)
        if not known or (repeats and known[-1].finished):
            if call.kind == "loop" and call.is_unlisted:
                if (function := self._asked_through(place)) is None:
                    return None
                parent = self._instances[function][-1]
            elif call.kind != "tag":
                parent = self._parent_for_new(parent, place)
            known.append(self._add(call, parent, address))
            known[-1].backward = bool(place.transposes)
        return known[-1]

    def _asked_through(self, place: Place) -> Call | None:
        """For a loop within JAX: the function that the user called, if a pattern such as `cg()/while` names it."""
        calls = (getattr(scope.entry.name, "call", None) for scope in place.scopes)
        return next((call for call in calls if call and call.kind == "call" and call.is_from_jax), None)

    def _parent_for_new(self, parent: Node | None, place: Place) -> Node | None:
        """What first appears in the backward pass comes from a custom rule, and must renumber nothing."""
        if not place.transposes or (parent is not None and parent.backward):
            return parent
        if parent not in self._backward:
            self._backward[parent] = self._add(Call("group", "backward"), parent, ("backward",))
            self._backward[parent].backward = True
        return self._backward[parent]

    def _add(self, call: Call, parent: Node | None, address: Address, eqn: JaxprEqn | None = None) -> Node:
        self._nodes.append(Node(call, parent, address, eqn, backward=parent is not None and parent.backward))
        return self._nodes[-1]

    def _touch(self, node: Node, place: Place) -> None:
        """Moves a node, and then the unmarked scopes around it, to the end of the order."""
        current: Node | None = node
        while current is not None:
            is_open = current.problem is not None or (current is node and node.eqn is not None)
            if is_open and (current.backward or not place.transposes):
                current.order = next(self._clock)
            current = current.parent

    def _find_spare_inits(self) -> None:
        """`generate` runs a model's `init` only to shape its cache. Those values come from random weights."""

        def model(node: Node) -> tuple[type | None, str]:
            return node.call.module_type, node.call.name.partition(".")[0]

        applied = {model(node) for node in self._nodes if not node.call.is_init}
        for node in self._nodes:
            if node.parent is not None and node.parent.spare_init is not None:
                node.spare_init = node.parent.spare_init
            elif node.call.is_init and model(node) in applied:
                is_outermost = not any(outer.call.is_init for outer in node.lineage()[:-1])
                node.spare_init = node if is_outermost else None

    def _assign_paths(self) -> None:
        """Numbers the nodes that would share a path. Shorter paths go first, since longer ones build on them."""
        children: dict[Node | None, list[Node]] = defaultdict(list)
        for node in self._nodes:
            children[node.parent].append(node)
        # An op counts from its result, since its inputs are marked only on request.
        rank = {node: node.order if node.call.kind == "op" else index for index, node in enumerate(self._nodes)}
        claims: dict[str, list[Node]] = defaultdict(list)
        queue: list[tuple[int, str]] = []

        def claim(parent: Node | None) -> None:
            for node in children[parent]:
                path = node.name if parent is None else f"{parent.path}/{node.name}"
                if not claims[path]:
                    heapq.heappush(queue, (path.count("/"), path))
                claims[path].append(node)

        claim(None)
        while queue:
            path = heapq.heappop(queue)[1]
            # A wildcard does not see unlisted calls, so they come last and change the path of no other.
            nodes = sorted(claims[path], key=lambda node: (node.call.is_unlisted, rank[node]))
            listed = [node for node in nodes if not node.call.is_unlisted] or nodes
            free = (f"{path}#{n}" for n in itertools.count() if f"{path}#{n}" not in claims)
            for node in nodes:
                numbered = next(free)
                node.path = path if listed == [node] else numbered
                claim(node)
