"""Charges each operation and each saved array to the sites around it, as often as it runs."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Iterable, Sequence

import jax

from jaxtap._costs.flops import flops_of
from jaxtap._costs.places import Passes, Sites
from jaxtap._costs.saved import maker_of, saved_arrays
from jaxtap._costs.weights import Weight, as_stored, bytes_of, total_bytes
from jaxtap._errors import warn
from jaxtap._jaxpr.constructs import Kind
from jaxtap._lowering.loop_steps import LoopSteps
from jaxtap._marking import marks, skip_reasons
from jaxtap._sites.dataflow import Array, Body, Dataflow, Operation, Role
from jaxtap._sites.nodes import LoopRef, Node
from jaxtap._sites.survey import Survey
from jaxtap._taps.contents import PathMap
from jaxtap._taps.cost import FIELDS, Cost
from jaxtap._taps.costs import Costs
from jaxtap._taps.printing.cost_table import reasons

Account = tuple[Node | None, str]  # A site, or `None` for the whole program, and a field of `Cost`.

_UNKNOWN_LENGTH = "its while loop has no fixed length, so one step is counted; pass max_steps=N to count N"


def _no_estimate(name: str) -> str:
    return f"{name} runs code that jaxtap cannot see, and gives no cost_estimate; count it by hand"


class _Tally:
    """What one branch of a `cond` costs, or the whole program."""

    def __init__(self) -> None:
        self.own: collections.Counter[Account] = collections.Counter()
        self.conds: dict[Operation, dict[int, _Tally]] = collections.defaultdict(dict)

    def total(self) -> collections.Counter[Account]:
        """Each account takes the branch that is dearest for it."""
        total = self.own.copy()
        for branches in self.conds.values():
            total.update(functools.reduce(operator.or_, (branch.total() for branch in branches.values())))
        return total


class _Counter:
    def __init__(self, survey: Survey, steps: LoopSteps) -> None:
        self._survey, self._steps = survey, steps
        self._flow = Dataflow(survey.jaxpr)
        self._sites, self._passes = Sites(survey), Passes(self._flow.operations)
        self._tally = _Tally()
        self._loop_sites: dict[Operation, Node | None] = {}
        self.skipped: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self.lower_bounds: set[Account] = set()

    def count(self) -> collections.Counter[Account]:
        _refuse_symbolic_sizes(self._flow)
        self._count_flops()
        for array in saved_arrays(self._flow, self._passes):
            assert array.operation is not None
            body = Body(array.operation, 0) if array.role is Role.CARRY else array.operation.body
            self._charge(self._sites.around(maker_of(array)), "saved_bytes", bytes_of(array.aval), body)
        totals = self._tally.total()
        for node, weights in self._weights().items():
            totals[node, "weight_bytes"] = total_bytes(weights)
        return totals

    def unknown(self, nodes: Sequence[Node]) -> dict[Node, str]:
        """The sites whose operations are not known, each with the reason."""
        doubtful = [node for node in nodes if node.problem or (node.finished and _main_problem(node))]
        operations = self._flow.operations if doubtful else ()
        seen = {node for operation in operations for node in self._sites.around(operation)}
        unseen = {node: _main_problem(node) or "" for node in doubtful if node not in seen}
        return unseen | dict.fromkeys(filter(self._sites.is_ambiguous, nodes), skip_reasons.REPEATED)

    def _count_flops(self) -> None:
        for operation in self._flow.operations:
            if operation.is_opened or marks.is_mark(operation.eqn):
                continue
            flops = flops_of(operation.eqn, operation.construct)
            if flops == 0 or _is_copy(operation):
                continue
            nodes, field = self._sites.around(operation), self._passes.phase(operation).value
            if flops is None:
                holders = [node.path for node in nodes if node.call.is_in_paths]
                path = holders[-1] if holders else f"@{operation.construct.name}"
                self._skip(path, nodes, field, _no_estimate(operation.construct.name))
            else:
                self._charge(nodes, field, flops, operation.body)

    def _charge(self, nodes: Sequence[Node], field: str, amount: int, body: Body | None) -> None:
        """`amount` is for one run of `body`."""
        if amount == 0:
            return
        tally = self._tally
        for each in reversed([body, *body.operation.bodies_around()] if body else []):
            construct = each.operation.construct
            if construct.kind is Kind.BRANCH:
                tally = tally.conds[each.operation].setdefault(each.index, _Tally())
            elif construct.kind is Kind.WHILE:
                amount *= self._steps_of(each.operation, nodes, field)
            elif construct.axis is not None and construct.axis.size is not None:
                amount *= construct.axis.size
        for node in (None, *nodes):
            tally.own[node, field] += amount

    def _steps_of(self, loop: Operation, nodes: Sequence[Node], field: str) -> int:
        if loop not in self._loop_sites:
            self._loop_sites[loop] = self._sites.of_loop(loop)
        site = self._loop_sites[loop]
        steps = self._steps.max_steps(LoopRef(loop.position, None, site, is_innermost=True))
        if steps is None:
            path = site.path if site else f"{self._survey.path_at(loop.eqn_context)}/@while".removeprefix("/")
            self._skip(path, nodes, field, _UNKNOWN_LENGTH)
        return steps or 1

    def _skip(self, path: str, nodes: Iterable[Node], field: str, reason: str) -> None:
        self.skipped[path][field] = reason
        self.lower_bounds.update((node, field) for node in (None, *nodes))

    def _weights(self) -> dict[Node | None, list[Weight]]:
        found: dict[Node | None, list[Weight]] = collections.defaultdict(list)
        stored: set[Array] = set()
        for site in self._survey.sites:
            record = site.values.get("weights")
            arrays = self._flow.recorded.get(record.position) if record else None
            if record is None or not arrays:
                if record is not None or site.call.is_unseen:
                    self._skip(site.path, site.lineage(), "weight_bytes", site.problem_with("weights") or "")
                continue
            assert arrays[0].operation is not None
            holders = (None, *self._sites.around(arrays[0].operation))
            for leaf, array in zip(record.mark.present, arrays, strict=True):
                if leaf not in record.omitted:
                    weight = as_stored(array, stored)
                    stored.add(weight.stored)
                    # A caller that computes this one from its own weights, as `WeightNorm` does, has counted those.
                    for node in (site,) if leaf in record.counted_above else holders:
                        found[node].append(weight)
        return found


def _refuse_symbolic_sizes(flow: Dataflow) -> None:
    for aval in {id(array.aval): array.aval for array in flow.arrays}.values():
        if any(map(jax.export.is_symbolic_dim, getattr(aval, "shape", ()))):
            raise ValueError(
                f"jaxtap.costs needs numbers for all sizes, and the function has an array {aval}. "
                "Give it arguments without symbolic sizes."
            )


def _main_problem(node: Node) -> str | None:
    return node.problem_with(node.call.main_slot)


def _is_copy(operation: Operation) -> bool:
    """Whether the program has an operation a second time only for the sake of marks."""
    around = [body.operation for body in operation.bodies_around()]
    if any(map(_is_left_over, around)):
        return True
    # Such as the preparation of a weight, which runs again behind that weight's gate.
    is_hidden = operation.eqn_context.hidden and not operation.eqn_context.transposes
    return is_hidden and not any(map(_replaces_a_left_over, around))


def _is_left_over(operation: Operation) -> bool:
    """Whether differentiation has kept a `while` loop or a custom call for its marks, and computes its results anew."""
    kind = operation.construct.kind
    return kind in (Kind.WHILE, Kind.CUSTOM) and bool(operation.eqn_context.passes) and operation.is_unused


def _replaces_a_left_over(operation: Operation) -> bool:
    """A solver's rule solves again without marks, and a custom call is hoisted out of a scan without them."""
    construct = operation.construct
    return construct.solver is not None or (construct.has_user_rules and operation.eqn_context.hidden)


def count_costs(survey: Survey, nodes: Sequence[Node], steps: LoopSteps) -> Costs:
    """The costs of some of a program's sites. It warns of all that they lack."""
    counter = _Counter(survey, steps)
    totals = counter.count()
    unknown = counter.unknown(nodes)
    for node, reason in unknown.items():
        counter.skipped[node.path].update(dict.fromkeys(FIELDS, reason))

    def cost(node: Node | None) -> Cost:
        return Cost(*(totals[node, field] for field in FIELDS))

    aliases = {node.path: alias for node in nodes if (alias := node.alias)}
    costs = Costs(
        PathMap({node.path: cost(node) for node in nodes if node not in unknown}, aliases),
        cost(None),
        PathMap(counter.skipped, aliases),
        frozenset((node and node.path, field) for node, field in counter.lower_bounds),
        frozenset(node.path for node in nodes if not node.call.is_in_paths),
    )
    if costs.skipped:
        warn(
            "\n  ".join(
                ["Some costs are missing or only lower bounds. `costs.skipped` says why:", *reasons(costs.skipped)]
            )
        )
    return costs
