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

from jaxtap._jax import compat
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import LOOPS, Construct, Kind, construct_of
from jaxtap._jaxpr.interpreter import Position, enclosing
from jaxtap._marking import marks, skip_reasons
from jaxtap._marking.eqn_contexts import EqnContext, walk
from jaxtap._marking.labels import Call, Label, relative, with_method
from jaxtap._marking.session import Session
from jaxtap._marking.work import site_of
from jaxtap._sites.forwarding import without_forwarded_calls
from jaxtap._sites.nesting import Nesting
from jaxtap._sites.nodes import LoopRef, Node, RecordRef
from jaxtap._sites.unseen_methods import UnseenMethods
from jaxtap._sites.weight_flow import settle_weights


def _repeats(record: RecordRef, first: RecordRef | None) -> bool:
    """Whether a record is only the backward pass computing a value again, as it does for `remat` and `while`."""
    if first is None:
        return False
    derivatives = [[id(entry) for entry in each.eqn_context.passes if entry.name == "jvp"] for each in (record, first)]
    is_later = len(record.eqn_context.transposes) > len(first.eqn_context.transposes)
    # Linearization splits off a `while` loop's primal part, and leaves the whole loop on the other side.
    is_leftover = record.eqn_context.in_while and record.mark.times_linearized < first.mark.times_linearized
    return record.eqn_context.recomputed or is_leftover or (is_later and derivatives[0] == derivatives[1])


def _comes_last(node: Node) -> bool:
    """A call that a wildcard does not see, has no marks or lies beside its sites changes the number of no other."""
    return node.call.is_unlisted or node.call.is_unseen or node.call.is_beside


class Survey:
    """The sites of a jaxpr, in the order of the forward pass, each after those within it."""

    def __init__(self, jaxpr: Jaxpr, session: Session) -> None:
        # Not its constants: a derivative rule in a finished program may keep the survey, and they may be tracers.
        self.jaxpr = jaxpr
        self._session = session
        self._nodes: list[Node] = []
        self._instances: dict[Call, list[Node]] = defaultdict(list)
        self._plain: dict[tuple[Node | None, int], Node] = {}
        self._backward: dict[Node | None, Node] = {}
        self._gates: dict[tuple[Call, str, str], Position] = {}
        self._loops: dict[Position, tuple[Call | None, int | None]] = {}  # The call and the length of each.
        self._unmarked_loops: set[tuple[str, frozenset[int]]] = set()
        self._unseen = UnseenMethods(session.methods)
        self._unseen_methods: set[int] = set()
        self._barren: dict[int, bool] = {}
        self._clock = itertools.count()
        self._nesting = Nesting(session.gradients)
        self.differentiates = False
        self.has_user_rules = session.has_user_rules
        self.holding_marks: set[Position] = set()  # The equations that hold marks.
        self.matches: dict[str, list[Node]] = {}  # By pattern. A kept survey is searched at every call.
        self._read(jaxpr)
        settle_weights(jaxpr, self._nodes)
        # A function that returned no array is no site, and takes no number.
        self._nodes = [node for node in self._nodes if node.finished or node.call.kind != "call"]
        self._nodes = [node for node in self._nodes if node.is_site or not node.call.is_whole_model]
        self._nodes = without_forwarded_calls(jaxpr, self._nodes)
        self._assign_paths()
        self._find_spare_inits()
        self.sites = sorted((node for node in self._nodes if node.is_site), key=lambda n: n.order)
        self.loops = [node for node in self._nodes if node.call.kind == "loop"]  # Those that carry nothing too.

    def of(self, jaxpr: Jaxpr) -> Survey:
        """The survey of a jaxpr that a pass has made of this one."""
        return self if jaxpr is self.jaxpr else Survey(jaxpr, self._session)

    def path_at(self, eqn_context: EqnContext) -> str:
        """The path of the innermost module or scope around an equation, forward or backward."""
        node = None
        for scope in eqn_context.scopes:
            name = scope.entry.name
            if not isinstance(name, Label):
                node = self._plain.get((node, id(scope.entry)), node)
            elif name.call is not None and name.call.is_in_paths and self._instances.get(name.call):
                node = self._instances[name.call][-1]
        return node.path if node else ""

    def backward_passes(self, node: Node, slot: str) -> list[list[RecordRef]]:
        """For each backward pass of the outermost gradient around a value: the records whose sum is its adjoint."""
        passes: dict[tuple[int, ...] | None, list[RecordRef]] = defaultdict(list)
        for record in node.adjoints[slot]:
            passes[self._nesting.backward_pass(node.values[slot].eqn_context, record.eqn_context)].append(record)
        return [records for key, records in passes.items() if key is not None]

    def forward_passes(self, value: RecordRef) -> int:
        """How many of the function's `jvp`s lie around a value."""
        return self._nesting.forward_passes(value.eqn_context)

    def _read(self, jaxpr: Jaxpr) -> None:
        previous = None
        enclosing_eqns: list[JaxprEqn] = []
        for position, eqn, construct, eqn_context in walk(jaxpr, skips=self._is_barren):
            del enclosing_eqns[len(position) // 2 :]
            if not (eqn_context.hidden or eqn_context.transposes) and self._unseen.may_be_at(eqn):
                self._visit_unseen(eqn, enclosing_eqns, eqn_context)
            enclosing_eqns.append(eqn)
            if eqn_context is not previous:
                self._nesting.note(eqn_context)
            if construct.kind in LOOPS:
                self._visit_loop(position, construct, eqn_context)
            if marks.is_mark(eqn):
                self.holding_marks.update(enclosing(position))
                self._visit_mark(eqn, position, eqn_context)
                continue
            if eqn_context is not previous:
                self.differentiates |= bool(eqn_context.transposes)
            if not (eqn_context.marked or eqn_context.hidden or eqn_context.markable):
                self._visit_unmarked(eqn, construct, eqn_context, eqn_context is not previous)
            previous = eqn_context

    def _is_barren(self, body: Jaxpr) -> bool:
        """Whether a body has no site wherever it is. Shared `jit`s within each other would take exponential time."""
        if id(body) not in self._barren:
            self._barren[id(body)] = not self._session.needs.ops and all(map(self._is_plain, body.eqns))
        return self._barren[id(body)]

    def _is_plain(self, eqn: JaxprEqn) -> bool:
        construct = construct_of(eqn)
        has_site = marks.is_mark(eqn) or construct.kind in (Kind.TAG, *LOOPS) or bool(eqn.source_info.name_stack.stack)
        return not (has_site or self._unseen.may_be_at(eqn)) and all(map(self._is_barren, construct.bodies))

    def _visit_unseen(self, eqn: JaxprEqn, enclosing_eqns: list[JaxprEqn], eqn_context: EqnContext) -> None:
        """Notes the methods that ran without their wrapper. Each is listed once, under the name of its class."""
        for method in self._unseen.at(eqn, enclosing_eqns, eqn_context):
            if id(method.code) not in self._unseen_methods:
                self._unseen_methods.add(id(method.code))
                [name] = with_method((method.owner.__name__,), method.name)
                node = self._add(Call("module", name, module_type=method.owner, is_unseen=True), None)
                is_the_function = method.code is self._session.methods.wrapped_function
                node.problem = skip_reasons.IS_THE_FUNCTION if is_the_function else skip_reasons.BOUND_BEFORE
                node.order = next(self._clock)

    def _visit_loop(self, position: Position, construct: Construct, eqn_context: EqnContext) -> None:
        """A loop's label lies right around it, in the backward pass too. One within JAX has no label of its own."""
        assert construct.axis is not None
        outer = [self._loops[each][0] for each in enclosing(position) if each in self._loops]
        calls = [scope.call for scope in eqn_context.scopes if scope.call and scope.call.kind == "loop"]
        call = calls[-1] if calls and calls[-1] not in outer else None
        self._loops[position] = call, construct.axis.size

    def _with_loops(self, record: RecordRef, value: RecordRef | None = None) -> RecordRef:
        """A loop whose jaxpr is evaluated twice is two sites. The loops around `value` tell which."""
        positions = [each for each in enclosing(record.position) if each in self._loops]
        known = {loop.site.call: loop.site for loop in value.loops if loop.site} if value else {}
        loops = []
        for position in positions:
            call, length = self._loops[position]
            sites = self._instances.get(call) if call else None
            site = known.get(sites[-1].call, sites[-1]) if sites else None
            loops.append(LoopRef(position, length, site, is_innermost=position == positions[-1]))
        return dataclasses.replace(record, loops=tuple(loops)) if loops else record

    def _visit_unmarked(
        self, eqn: JaxprEqn, construct: Construct, eqn_context: EqnContext, is_new_context: bool
    ) -> None:
        """Notes the scopes, loops and ops that could not be given marks."""
        can_be_site = not eqn_context.transposes and (eqn.outvars or construct.kind is not Kind.PLAIN)
        call = site_of(eqn, construct, eqn_context, self._session.needs) if can_be_site else None
        if call is not None and construct.kind is Kind.WHILE:  # Linearization makes two of it.
            loop = compat.opened(construct.bodies[0]).debug_info.func_src_info, eqn_context.entries
            call = None if loop in self._unmarked_loops else call
            self._unmarked_loops.add(loop)
        has_plain_scope = is_new_context and any(
            not isinstance(scope.entry.name, Label) for scope in eqn_context.scopes
        )
        if call is not None or has_plain_scope:
            parent = self._resolve(eqn_context, eqn, None)
            if call is not None and (call.kind != "loop" or not call.is_unlisted):
                node = self._add(call, parent, eqn)
                node.problem = eqn_context.problem or skip_reasons.DIFFERENTIATED_BEFORE
                self._touch(node, eqn_context)

    def _visit_mark(self, eqn: JaxprEqn, position: Position, eqn_context: EqnContext) -> None:
        mark: marks.MarkParams = eqn.params["mark"]
        call = mark.call
        if mark.phase in ("opening", "alias", "step", "front", "edit"):
            return
        is_part_of_an_op = call.kind == "op" and eqn_context.in_jax_function
        is_unasked_loop = call.kind == "loop" and call.is_unlisted and self._asked_through(eqn_context) is None
        if eqn_context.hidden or is_part_of_an_op or is_unasked_loop or not call.address(self._session.depth):
            return
        if eqn.primitive is marks.gate_p:
            if mark.phase != "value" or mark.present == mark.gated:  # Differentiation may have split it.
                self._gates[call, mark.slot, mark.phase] = position
            return
        gate = self._gates.pop((call, mark.slot, mark.phase), None)
        record = RecordRef(position, mark, eqn_context, gate, self._problem(mark, eqn_context))
        if mark.phase == "adjoint":
            self._pair(record)
        elif mark.phase == "tangent":
            self._add_tangent(record)
        elif not any(_repeats(record, node.values.get(mark.slot)) for node in self._instances[call]):
            parent = self._resolve(eqn_context, eqn, call)
            if not self._instances[call]:  # Another interpreter, such as `sparsify`, has dropped its scope.
                self._node_of_call(call, parent, eqn_context, call)
            node = self._instances[call][-1]
            node.values[mark.slot], node.eqn = self._with_loops(record), eqn
            self._touch(node, eqn_context)

    def _add_tangent(self, tangent: RecordRef) -> None:
        """It follows the record of its value. One in another body follows a record that only repeats that."""
        for node in self._instances[tangent.mark.call][-1:]:
            value = node.values.get(tangent.mark.slot)
            if value is not None and value.position[:-1] == tangent.position[:-1]:
                node.tangents.append(self._with_loops(tangent, value))

    def _problem(self, mark: marks.MarkParams, eqn_context: EqnContext) -> str | None:
        if eqn_context.problem or mark.problem:
            return eqn_context.problem or mark.problem
        if len(mark.sizes) != len(eqn_context.vmaps):
            return skip_reasons.UNCLEAR_VMAPS
        kinds = [axis.kind for axis in eqn_context.axes]
        if mark.spmd and Kind.SHARD_MAP in kinds[kinds.index(Kind.VMAP) :]:
            return skip_reasons.SPLIT_EXAMPLES
        return None

    def _pair(self, adjoint: RecordRef) -> None:
        """Finds the site of an adjoint. A call has several only if its jaxpr was evaluated several times."""
        slot, nodes = adjoint.mark.slot, self._instances[adjoint.mark.call]
        nodes = [node for node in nodes if slot in node.values]
        if len(nodes) > 1 and adjoint.mark.instance is not None:
            nodes = [node for node in nodes if node.values[slot].mark.instance == adjoint.mark.instance]
        if len(nodes) > 1:
            overlap = [len(node.values[slot].eqn_context.entries & adjoint.eqn_context.entries) for node in nodes]
            nodes = [node for node, shared in zip(nodes, overlap, strict=True) if shared == max(overlap)]
        for node in nodes:
            node.adjoints[slot].append(self._with_loops(adjoint, node.values[slot]))
            node.ambiguous |= len(nodes) > 1

    def _resolve(self, eqn_context: EqnContext, eqn: JaxprEqn, recorded: Call | None) -> Node | None:
        """Makes sure that every scope around an equation has its node, and returns the innermost that is in paths."""
        parent = None
        for scope in eqn_context.scopes:
            name = scope.entry.name
            if isinstance(name, Label):
                assert name.call is not None
                node = self._node_of_call(name.call, parent, eqn_context, recorded)
            elif (node := self._plain.get((parent, id(scope.entry)))) is None:
                node = self._add(Call("scope", name), self._parent_for_new(parent, eqn_context), eqn)
                node.problem = eqn_context.problem or skip_reasons.DIFFERENTIATED_BEFORE
                self._plain[parent, id(scope.entry)] = node
            if node is not None and node.call.is_in_paths:
                parent = node
        if parent is not None and recorded is None:
            self._touch(parent, eqn_context)
        return parent

    def _node_of_call(
        self, call: Call, parent: Node | None, eqn_context: EqnContext, recorded: Call | None
    ) -> Node | None:
        if not call.address(self._session.depth):
            return None
        known = self._instances[call]
        # A finished call's scope comes up again around its adjoints, which belong to it. If it comes up in the forward
        # pass, its jaxpr is being evaluated a second time, and that is another site.
        repeats = recorded is not None and (call is recorded or not eqn_context.transposes)
        if not known or (repeats and known[-1].finished):
            if call.kind == "loop" and call.is_unlisted:
                if (function := self._asked_through(eqn_context)) is None:
                    return None
                parent = self._instances[function][-1]
            elif call.kind != "tag":
                parent = self._parent_for_new(parent, eqn_context)
            known.append(self._add(call, parent))
            known[-1].backward = bool(eqn_context.transposes)
        return known[-1]

    def _asked_through(self, eqn_context: EqnContext) -> Call | None:
        """For a loop within JAX: the function that the user called, if a pattern such as `cg()/while` names it."""
        calls = (getattr(scope.entry.name, "call", None) for scope in eqn_context.scopes)
        return next((call for call in calls if call and call.kind == "call" and call.is_from_jax), None)

    def _parent_for_new(self, parent: Node | None, eqn_context: EqnContext) -> Node | None:
        """What first appears in the backward pass comes from a custom rule, and must renumber nothing."""
        if not eqn_context.transposes or (parent is not None and parent.backward):
            return parent
        if parent not in self._backward:
            self._backward[parent] = self._add(Call("group", "backward"), parent)
            self._backward[parent].backward = True
        return self._backward[parent]

    def _add(self, call: Call, parent: Node | None, eqn: JaxprEqn | None = None) -> Node:
        modules = [node.call for node in parent.lineage() if node.call.kind == "module"] if parent else []
        name = relative(call.address(self._session.depth), modules[-1].address(self._session.depth) if modules else ())
        self._nodes.append(Node(call, parent, name, eqn, backward=parent is not None and parent.backward))
        return self._nodes[-1]

    def _touch(self, node: Node, eqn_context: EqnContext) -> None:
        """Moves a node, and then the unmarked scopes around it, to the end of the order."""
        current: Node | None = node
        while current is not None:
            is_open = current.problem is not None or (current is node and node.eqn is not None)
            if is_open and (current.backward or not eqn_context.transposes):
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
            nodes = sorted(claims[path], key=lambda node: (_comes_last(node), rank[node]))
            listed = [node for node in nodes if not _comes_last(node)] or nodes
            free = (f"{path}#{n}" for n in itertools.count() if f"{path}#{n}" not in claims)
            for node in nodes:
                numbered = next(free)
                node.path = path if listed == [node] else numbered
                claim(node)
