"""Lowers gates to the user's edits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters import ad

from jaxtap._errors import warn
from jaxtap._jax.meshes import moved_here, on_mesh_of
from jaxtap._jaxpr.interpreter import (
    Ambient,
    Environment,
    Frame,
    Position,
    Staged,
    Value,
    free_variables,
    last_uses,
    stage,
)
from jaxtap._lowering.backward_taps import tap_backward, tied
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.extras import Extras
from jaxtap._lowering.options import Options
from jaxtap._lowering.patch.backward_rules import CustomDerivative
from jaxtap._lowering.patch.batched_rules import Batch
from jaxtap._lowering.patch.edits import Edit
from jaxtap._lowering.plan import layout_warnings
from jaxtap._marking import skip_reasons
from jaxtap._marking.labels import hidden
from jaxtap._marking.marks import MarkParams
from jaxtap._paths import listed
from jaxtap._sites.nodes import Node, RecordRef
from jaxtap._sites.selection import Matcher
from jaxtap._sites.survey import Survey
from jaxtap._taps.contents import ADJOINT_OF
from jaxtap._trees import cut, is_inexact

# For each entry of `patch`, in order: its keyword, and the sites that it edits.
Targets = tuple[tuple[str, tuple[Node, ...]], ...]
# For each entry of `patch`: what its edit asks for beside the value.
Asked = Sequence[tuple[str, ...]]

_KINDS = {
    "intermediates": ("module", "scope", "tag", "op", "call"),
    "inputs": ("module", "scope", "op", "call"),
    "carries": ("loop",),
    "adjoints": ("module", "scope", "tag", "op", "call", "loop"),
    "backward": ("module", "scope", "op", "call"),
}


@dataclasses.dataclass(frozen=True)
class _Region:
    """The equations between a site's inputs and its output, which a `backward` rule differentiates."""

    derivative: CustomDerivative
    extras: Callable[[Ambient], Extras]
    weights: int | None  # The indices of the three records.
    inputs: int
    output: int
    stop: int


def find_targets(survey: Survey, entries: Sequence[tuple[str, Matcher]]) -> Targets:
    targets = []
    for keyword, matcher in entries:
        matches = matcher.select(survey)
        if not (fitting := tuple(node for node in matches if node.call.kind in _KINDS[keyword])):
            raise ValueError(
                f"`{keyword}` edits sites of kind {listed(_KINDS[keyword])}, and {matcher} matches only "
                f"{listed(node.path for node in matches)}, of kind {matches[0].call.kind!r}. Use another keyword."
            )
        targets.append((keyword, fitting))
    return tuple(targets)


def _refuse(keyword: str, node: Node, problem: str | None) -> None:
    if problem:
        raise ValueError(f"Cannot apply `{keyword}` at {node.path!r}: {problem}.")


def _own_adjoints(survey: Survey, node: Node, slot: str) -> list[RecordRef]:
    """Where to edit the adjoint of a value that the function itself differentiates."""
    passes = survey.backward_passes(node, slot)
    _refuse("adjoints", node, None if node.adjoints[slot] else skip_reasons.NOT_REACHED)
    _refuse("adjoints", node, skip_reasons.REPEATED if node.ambiguous else None)
    _refuse("adjoints", node, None if passes else skip_reasons.EDIT_ONLY_INNER)
    for parts in passes:  # An edit of each part is no edit of their sum.
        leaves = [leaf for part in parts for leaf in part.mark.present]
        _refuse("adjoints", node, skip_reasons.IN_PARTS if len(set(leaves)) < len(leaves) else None)
    return [part for parts in passes for part in parts]


class Patcher(Lowering):
    """`options` has one edit for each target."""

    def __init__(self, survey: Survey, targets: Targets, asked: Asked, options: Options) -> None:
        super().__init__(survey.holding_marks)
        self.survey, self.options, self.asked = survey, options, asked
        self.regions: dict[Position, _Region] = {}
        self.edited: dict[Position, Node] = {}
        self.adjoint_edits: dict[Position, list[Edit]] = {}
        for index, (keyword, nodes) in enumerate(targets):
            for node in nodes:
                self._plan(keyword, node, index)
        for message in layout_warnings(list({node: None for _, nodes in targets for node in nodes})):
            warn(message)

    def evaluate(self, program: Staged, args: Sequence[Value] = (), frame: Frame | None = None) -> Any:
        """An edit of an adjoint also runs where that is zero, since the edit may make something else of it."""
        assert frame is not None
        results = super().evaluate(program, args, frame)
        handles = list(frame.take_extra_outputs().values())
        with hidden():
            return jax.tree.map(lambda result: tied(result, handles), results)

    def operands(self) -> dict[int, Any]:
        """The edits that are replacements, by their index."""
        return self.options.call("replacements", _replacements)

    def _plan(self, keyword: str, node: Node, change: int) -> None:
        slot = "inputs" if keyword == "inputs" else node.call.main_slot
        _refuse(keyword, node, node.problem_with(slot))
        record, what = node.values[slot], f"The `{keyword}` edit of {node.path!r}"
        _refuse(keyword, node, skip_reasons.borrowed(record.mark.borrowed, slot) if record.mark.borrowed else None)
        attribute = ADJOINT_OF[slot] if keyword in ("adjoints", "backward") else slot
        extras = functools.partial(self.extras, self.asked[change], node, attribute)
        if keyword == "adjoints" and record.eqn_context.passes:
            for adjoint in _own_adjoints(self.survey, node, slot):
                _refuse(keyword, node, adjoint.problem)
                self._edit_at(adjoint, node, adjoint.mark, Edit(change, what, adjoint.eqn_context, extras))
            return
        _refuse(keyword, node, skip_reasons.EDIT_TOO_LATE if record.eqn_context.passes else None)
        _refuse(keyword, node, None if record.gate else skip_reasons.NO_ARRAY)
        mark = record.mark.keep(record.mark.gated)
        if keyword not in ("adjoints", "backward"):
            self._edit_at(record, node, mark, Edit(change, what, record.eqn_context, extras))
            return
        _refuse(keyword, node, skip_reasons.EDIT_BYPASSED if record.eqn_context.in_custom_call else None)
        has_adjoint = any(is_inexact(mark.avals[index]) for index in mark.present)
        _refuse(keyword, node, None if has_adjoint else skip_reasons.NO_ADJOINT)
        if keyword == "backward":
            self._plan_region(node, change, extras)
            return
        _refuse(keyword, node, skip_reasons.blocked("while_loop") if record.eqn_context.in_while else None)
        assert record.gate is not None
        if record.gate not in self.adjoint_edits:
            edits = self.adjoint_edits[record.gate] = []
            self.after[record.gate].append(functools.partial(_tap, self.options, len(self.adjoint_edits), mark, edits))
        self.adjoint_edits[record.gate].append(Edit(change, what, record.eqn_context, extras))

    def _edit_at(self, record: RecordRef, node: Node, mark: MarkParams, edit: Edit) -> None:
        def action(operands: list[Any], frame: Frame) -> list[Any]:
            leaves, guards, steps = mark.split(operands)
            return [*edit(self.options, mark, leaves, frame.ambient), *guards, *steps]

        assert record.gate is not None
        self.before[record.gate].append(action)
        self.edited[record.gate] = node

    def check_bypass(self, position: Position) -> None:
        node = self.edited[self.acts_within(position)[0]]
        raise ValueError(f"Cannot differentiate through the edit of {node.path!r}: {skip_reasons.EDIT_BYPASSED}.")

    def _plan_region(self, node: Node, rule: int, extras: Callable[[Ambient], Extras]) -> None:
        _refuse("backward", node, node.problem_with("inputs"))
        inputs, weights, output = node.values["inputs"], node.values.get("variables"), node.values["intermediates"]
        _refuse("backward", node, weights and weights.problem)
        _refuse("backward", node, skip_reasons.RULE_UNDER_VMAP if node.was_batched_before else None)
        _refuse("backward", node, skip_reasons.TWO_RULES if inputs.position in self.regions else None)
        assert output.gate is not None
        weights_template = weights.mark.template if weights else cut({}, bool)[1]
        batch_dims = [
            () if record is None else record.mark.batch_dims[: len(record.mark.present)]
            for record in (inputs, weights, output)
        ]
        batch = Batch((*batch_dims[0], *batch_dims[1]), batch_dims[2])
        derivative = CustomDerivative(
            rule, node.path, inputs.mark.template, weights_template, output.mark.template, batch
        )
        indices = weights and weights.position[-1], inputs.position[-1], output.position[-1], output.gate[-1]
        self.regions[inputs.position] = _Region(derivative, extras, *indices)

    def equations(self, jaxpr: Any, env: Environment, frame: Frame) -> None:
        last_use = functools.cache(lambda: last_uses(jaxpr))
        self._run_span(jaxpr.eqns, range(len(jaxpr.eqns)), last_use, env, frame)

    def _run_span(self, eqns: Sequence[JaxprEqn], span: range, last_use: Any, env: Environment, frame: Frame) -> None:
        index = span.start
        while index < span.stop:
            self.execute(eqns[index], env, frame.at(index))
            region = self.regions.get((*frame.position, index))
            if region is not None:
                self._run_region(region, eqns, last_use, env, frame)
            index = (index if region is None else region.stop) + 1

    def _run_region(
        self, region: _Region, eqns: Sequence[JaxprEqn], last_use: Any, env: Environment, frame: Frame
    ) -> None:
        def leaves_of(record: int | None) -> list[Any]:
            return [] if record is None else eqns[record].params["mark"].split(eqns[record].invars)[0]

        span = range(region.inputs + 1, region.stop)
        inner, gate = eqns[span.start : span.stop], eqns[region.stop]
        inputs, weights = leaves_of(region.inputs), leaves_of(region.weights)
        # The output as the gate takes it, and as the record does for the constants that bypass the gate.
        gated: dict[int, Any] = dict(zip(gate.params["mark"].present, gate.invars, strict=False))
        outputs = [gated.get(index, atom) for index, atom in enumerate(leaves_of(region.output))]
        named = {atom for atom in inputs + weights if not isinstance(atom, Literal)}
        rest = [var for var in free_variables([*inner, gate]) if var not in named]
        made = (var for eqn in inner for var in eqn.outvars)
        sides = [var for var in made if last_use().get(var, -1) > region.stop]

        def run(*values: Any) -> tuple[list[Any], list[Any]]:
            local = Environment.of([*inputs, *weights, *rest], values)
            # The rule decides which adjoints are computed within, so no handle leaves.
            self._run_span(eqns, span, last_use, local, Frame(frame.position, frame.ambient))
            return local.read(outputs), local.read(sides)

        operands = [env.read(part) for part in (inputs, weights, rest)]
        staged = stage(run, [jax.typeof(value) for part in operands for value in part])
        # The equations have their whole name stacks already, so the call adds only a source line to them.
        with self.source(gate, 0), on_mesh_of(staged.avals[0]):
            extras = region.extras(moved_here(frame.ambient))
            results, side_results = region.derivative(self.options, extras, staged, *operands)
        env.write(sides, side_results)
        # The gate comes next, and must get the results even where the site returns one of its inputs as it is.
        with self.source(gate), gate.ctx.manager:
            passed = [results[index] for index in gated] + env.read(gate.invars[len(gated) :])
            env.write(gate.outvars, self.equation(gate, passed, frame.at(region.stop)))


def _tap(
    options: Options, key: int, mark: MarkParams, edits: Sequence[Edit], operands: list[Any], frame: Frame
) -> list[Any]:
    """Applies edits of an adjoint for a differentiation outside. Its handle leaves the bodies under `key`."""
    leaves = mark.split(operands)[0]
    inexact = [index for index, leaf in enumerate(leaves) if is_inexact(jax.typeof(leaf))]
    avals = [jax.typeof(leaves[index]).to_ct_aval() for index in inexact]

    def apply_edits(*adjoints: Any) -> list[Any]:
        values = list(adjoints)
        for edit in edits:
            values = edit(options, mark.keep(inexact, constants=()), values, frame.ambient)
        return values

    # Traced now, while all that the edits close over is in reach.
    edited = stage(apply_edits, avals)
    closure, edited = edited.consts, edited.with_consts([])

    def on_adjoint(adjoints: dict[int, Any], consts: list[Any]) -> dict[int, Any]:
        given = [
            adjoints[i] if i in adjoints else ad.zeros_like_aval(aval) for i, aval in zip(inexact, avals, strict=True)
        ]
        results = zip(inexact, given, edited.with_consts(consts)(*given), strict=True)
        return {index: new for index, old, new in results if new is not old}

    message = (
        f"{edits[0].what} cannot be applied in forward mode, which computes no adjoints. "
        "Use reverse mode, or patch without `adjoints`."
    )
    tapped, frame.extra_outputs[key] = tap_backward(leaves, closure, on_adjoint, message)
    return [*tapped, *operands[len(leaves) :]]


def _replacements(edits: Sequence[Any]) -> dict[int, Any]:
    return {index: edit for index, edit in enumerate(edits) if not callable(edit)}
