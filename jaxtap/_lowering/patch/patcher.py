"""Lowers gates to the user's edits, in a whole program or in a piece that is about to be differentiated."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters import ad

from jaxtap._jax import compat
from jaxtap._jax.compat import Atom, OpenJaxpr
from jaxtap._jax.meshes import on_mesh_of
from jaxtap._jaxpr.interpreter import (
    Environment,
    ExtraOutputs,
    Frame,
    Position,
    Staged,
    Value,
    free_variables,
    last_uses,
    replaced,
    stage,
)
from jaxtap._lowering.backward_taps import tap_backward, tied
from jaxtap._lowering.patch.backward_rules import CustomDerivative
from jaxtap._lowering.patch.batched_rules import Batch, dims_in_front
from jaxtap._lowering.patch.closed_over import Replaced, guarded_equation
from jaxtap._lowering.patch.edits import Supplies, apply_function, read_lanes
from jaxtap._lowering.patch.fitting import check_absent, new_leaves
from jaxtap._lowering.patch.places import MarkAt, Places
from jaxtap._lowering.patch.plan import Route, Target
from jaxtap._lowering.patch.replacements import Replacement
from jaxtap._lowering.patch.supplying import Edits, Outside, Supplier
from jaxtap._lowering.values import batch_dims_back, batch_dims_first
from jaxtap._marking import session, skip_reasons
from jaxtap._marking.labels import Call, Label, hidden
from jaxtap._marking.marks import MarkParams, in_place_of
from jaxtap._sites.nodes import RecordRef
from jaxtap._trees import cut, is_inexact


class _Region(NamedTuple):
    """The equations between a site's inputs and its output, which a `backward` rule differentiates."""

    derivative: CustomDerivative
    records: list[int]  # The indices of those of its inputs and its weights.
    gate: int  # That of its output.


class Patcher(Supplier):
    """Applies the edits in `places.targets`."""

    def __init__(
        self, edits: Edits, places: Places, noted: ExtraOutputs | None = None, outside: Outside | None = None
    ) -> None:
        super().__init__(edits, places, noted, outside)
        self._regions: dict[Position, _Region] = {}  # By the position of the last equation before it.
        self._edited: dict[Position, Target] = {}
        self._tapped: dict[Position, list[Target]] = {}
        self._handles: set[int] = set()  # Their keys among the extra outputs.
        for target in places.targets:
            self._place(target, places)

    def evaluate(self, program: Staged, args: Sequence[Value] = (), frame: Frame | None = None) -> Any:
        """An edit of an adjoint also runs where that is zero, since the edit may make something else of it."""
        assert frame is not None
        results = super().evaluate(program, args, frame)
        handles = [frame.extra_outputs.pop(key) for key in sorted(self._handles.intersection(frame.extra_outputs))]
        if self.outside is not None:
            return results
        with hidden():
            return jax.tree.map(lambda result: tied(result, handles), results)

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        if self.edits.needs_guard(eqn):
            eqn = guarded_equation(eqn, self.edits.replaced)
        return super().equation(eqn, args, frame)

    # Placing the edits.

    def _place(self, target: Target, places: Places) -> None:
        for record in places.adjoints.get(target, ()):
            assert record.gate is not None
            self._edit_at(target, MarkAt(record.gate, record.mark), record)
        for number, gate in enumerate(places.gates.get((target.node, target.slot), ())):
            if target.route is Route.VALUE:
                self._edit_at(target, gate, target.record)
            elif target.route is Route.TAP:
                self._tap_at(target, gate)
            elif target.route is Route.RULE:
                records = (places.records.get((target.node, slot)) for slot in ("inputs", "variables"))
                self._rule_at(target, [each[number] for each in records if each], gate)

    def _edit_at(self, target: Target, gate: MarkAt, record: RecordRef) -> None:
        # A module's gate also has the arrays that have turned out to be none of its weights.
        kept = [index for index, leaf in enumerate(gate.mark.present) if leaf not in record.omitted]
        mark = gate.mark
        if record.omitted:
            mark = mark.keep(kept, template=record.mark.template, gated=tuple(mark.present[index] for index in kept))

        def action(operands: list[Value], frame: Frame) -> list[Value]:
            old = [operands[index] for index in kept]
            new = self._apply(target, record, mark, old, frame)
            if target.route is Route.VALUE:
                self.edits.replaced.append(Replaced(mark.call, target.slot, str(target)))
            if self.keeps_marks and target.slot == "weights":  # So that `watch` finds the arrays that are updated.
                new = list(map(functools.partial(in_place_of, mark.call), old, new))
            return replaced(operands, kept, new)

        self.before[gate.position].append(action)
        self._edited[gate.position] = target

    def _tap_at(self, target: Target, gate: MarkAt) -> None:
        if gate.position not in self._tapped:
            key = -1 - len(self._handles)
            self._handles.add(key)
            targets = self._tapped[gate.position] = []
            self.after[gate.position].append(functools.partial(self._tap, key, gate.mark, targets))
        self._tapped[gate.position].append(target)

    def _rule_at(self, target: Target, records: Sequence[MarkAt], gate: MarkAt) -> None:
        inputs, *variables = (record.mark for record in records)
        weights = variables[0].template if variables else cut({}, bool)[1]
        operand_dims = [dims for record in records for dims in record.mark.batch_dims[: len(record.mark.present)]]
        gated_dims = dict(zip(gate.mark.present, gate.mark.batch_dims, strict=False))
        output_dims = [gated_dims.get(leaf, (None,) * len(gate.mark.sizes)) for leaf in range(len(gate.mark.avals))]
        read_dims = map(dims_in_front, read_lanes(target, gate.mark))
        batch = Batch(tuple(operand_dims), tuple(output_dims), tuple(read_dims))
        derivative = CustomDerivative(target, inputs.template, weights, gate.mark.template, batch)
        indices = [record.position[-1] for record in records]
        self._regions[max(record.position for record in records)] = _Region(derivative, indices, gate.position[-1])

    def acts_at(self) -> Iterable[Position]:
        return self._edited

    def check_bypass(self, position: Position) -> None:
        path = self._edited[self.acts_within(position)[0]].node.path
        raise ValueError(f"Cannot differentiate through the edit of {path!r}: {skip_reasons.EDIT_BYPASSED}.")

    # Applying them.

    def _apply(
        self, target: Target, record: RecordRef, mark: MarkParams, leaves: Sequence[Value], frame: Frame
    ) -> list[Value]:
        """The new leaves of a gate. `record` is that of the gate in the whole program."""
        batch_dims = mark.batch_dims[: len(leaves)]
        old = list(map(batch_dims_first, leaves, batch_dims))
        # What an edit computes gets a path component of its own, so that it renumbers no site of the model.
        label = Label("edit", Call("group", "edit"), "unmarked" if session.listening() else "hidden")
        with jax.named_scope(label), compat.own_tracebacks():
            if target.entry.is_function:
                edited = functools.partial(_edited, target, mark)
                supplies = self.supplies(target, record, mark, frame)
                new = self.edits.options.call(target.name, edited, old, supplies)
            else:
                if len(mark.present) < len(mark.avals):
                    self.edits.options.call(target.name, functools.partial(_check_replacement, target, mark))
                value, answer = frame.ambient.operands[target.index], functools.partial(self.answer, frame=frame)
                further = len(record.mark.sizes) - len(mark.sizes)
                new = Replacement(value, target, record, further, self.steps(record, frame), answer)(mark, old)
        return list(map(batch_dims_back, new, batch_dims))

    def _tap(
        self, key: int, mark: MarkParams, targets: Sequence[Target], operands: list[Value], frame: Frame
    ) -> list[Value]:
        """Applies edits of an adjoint for a differentiation that is yet to come. Its handle leaves under `key`."""
        leaves = mark.split(operands)[0]
        inexact = [index for index, leaf in enumerate(leaves) if is_inexact(jax.typeof(leaf))]
        avals = [jax.typeof(leaves[index]).to_ct_aval() for index in inexact]

        def apply_edits(*adjoints: Value) -> list[Value]:
            values = list(adjoints)
            for target in targets:
                values = self._apply(target, target.record, mark.keep(inexact, constants=()), values, frame)
            return values

        # Traced now, while all that the edits close over is in reach.
        edited = stage(apply_edits, avals)
        closure, edited = edited.consts, edited.with_consts([])

        def on_adjoint(adjoints: dict[int, Value], consts: list[Value]) -> dict[int, Value]:
            pairs = zip(inexact, avals, strict=True)
            given = [adjoints[i] if i in adjoints else ad.zeros_like_aval(aval) for i, aval in pairs]
            results = zip(inexact, given, edited.with_consts(consts)(*given), strict=True)
            return {index: new for index, old, new in results if new is not old}

        message = (
            f"{targets[0]} cannot be applied in forward mode, which computes no adjoints. "
            "Use reverse mode, or patch without `adjoints`."
        )
        tapped, frame.extra_outputs[key] = tap_backward(leaves, closure, on_adjoint, message)
        return [*tapped, *operands[len(leaves) :]]

    # The equations of a site with a `backward` rule.

    def equations(self, jaxpr: OpenJaxpr, env: Environment, frame: Frame) -> None:
        last_use = functools.cache(lambda: last_uses(jaxpr))
        self._run_span(jaxpr.eqns, range(len(jaxpr.eqns)), last_use, env, frame)

    def _run_span(self, eqns: Sequence[JaxprEqn], span: range, last_use: Any, env: Environment, frame: Frame) -> None:
        index = span.start
        while index < span.stop:
            self.execute(eqns[index], env, frame.at(index))
            region = self._regions.get((*frame.position, index))
            if region is not None:
                self._run_region(region, eqns, last_use, env, frame)
            index = (index if region is None else region.gate) + 1

    def _run_region(
        self, region: _Region, eqns: Sequence[JaxprEqn], last_use: Any, env: Environment, frame: Frame
    ) -> None:
        span = range(max(region.records) + 1, region.gate)
        inner, gate = eqns[span.start : span.stop], eqns[region.gate]
        mark: MarkParams = gate.params["mark"]
        operands = [atom for index in region.records for atom in _leaves_at(eqns[index])]
        named = {atom for atom in operands if not isinstance(atom, Literal)}
        rest = [var for var in free_variables([*inner, gate]) if var not in named]
        made = (var for eqn in inner for var in eqn.outvars)
        sides = [var for var in made if last_use().get(var, -1) > region.gate]
        trees = []

        def run(*values: Value) -> tuple[list[Value], list[Value]]:
            local, within = Environment.of([*operands, *rest], values), Frame(frame.position, frame.ambient)
            with self.in_body(within):
                self._run_span(eqns, span, last_use, local, within)
            # The rule decides which adjoints are computed within, so no handle leaves.
            noted = {key: value for key, value in within.take_extra_outputs().items() if key not in self._handles}
            side_results, tree = jax.tree.flatten((local.read(sides), noted))
            trees.append(tree)
            outputs = dict(mark.constants) | dict(zip(mark.present, local.read(_leaves_at(gate)), strict=True))
            return [outputs[leaf] for leaf in range(len(mark.avals))], side_results

        values = env.read(operands), env.read(rest)
        staged = stage(run, [jax.typeof(value) for part in values for value in part])
        target = region.derivative.target
        # The equations have their whole name stacks already, so the call adds only a source line to them.
        with self.source(gate, 0), on_mesh_of(staged.avals[0]):
            supplies = self.supplies(target, target.record, mark, frame.on_this_mesh())
            results, side_results = region.derivative(self.edits.options, supplies, staged, *values)
        side_values, noted = trees[0].unflatten(side_results)
        env.write(sides, side_values)
        frame.extra_outputs.update(noted)
        # The gate comes next, and must get the results even where the site returns one of its inputs as it is.
        with self.source(gate), gate.ctx.manager:
            passed = [results[leaf] for leaf in mark.present] + env.read(gate.invars[len(mark.present) :])
            env.write(gate.outvars, self.equation(gate, passed, frame.at(region.gate)))


def _edited(
    target: Target, mark: MarkParams, edits: Sequence[Any], leaves: list[Value], supplies: Supplies
) -> list[Value]:
    """A kept program holds this function, which so must not hold the pass."""
    return apply_function(target, mark, edits[target.index], leaves, supplies)


def _check_replacement(target: Target, mark: MarkParams, edits: Sequence[Any]) -> None:
    """On the user's own arrays at each call, since a program has only stand-ins for those."""
    check_absent(mark, new_leaves(mark, edits[target.index], str(target)), str(target))


def _leaves_at(eqn: JaxprEqn) -> list[Atom]:
    return eqn.params["mark"].split(eqn.invars)[0]
