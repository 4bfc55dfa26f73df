"""Plans `gradients` and `updates`. No mark holds them, so each is read from the variables of the optimizer's jaxpr."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from jaxtap._lowering.query import Query
from jaxtap._lowering.values import LeafLayout
from jaxtap._optimizer.entries import Entry, Leaf, entries, weight_names
from jaxtap._optimizer.training import Training
from jaxtap._optimizer.views import shape_after
from jaxtap._paths import listed
from jaxtap._sites.nodes import Node, RecordRef
from jaxtap._sites.survey import Survey
from jaxtap._taps.contents import FROM_OPTIMIZER


@dataclasses.dataclass(frozen=True)
class OptimizerLayout(LeafLayout):
    """Its record is that of the module's weights, with the types, axes and loops that these leaves have."""

    by_leaf: Mapping[int, Leaf] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class OptimizerPlan:
    layouts: list[tuple[Node, str, OptimizerLayout]] = dataclasses.field(default_factory=list)
    skipped: list[tuple[Node, str, str]] = dataclasses.field(default_factory=list)
    repeats: set[Node] = dataclasses.field(default_factory=set)  # The calls whose entries stand at another call.


def plan_optimizer(
    survey: Survey, query: Query, sites: Sequence[Node], problem_with: Callable[[RecordRef], str | None]
) -> OptimizerPlan:
    plan, attributes = OptimizerPlan(), [name for name in FROM_OPTIMIZER if name in query.attributes]
    if not attributes:
        return plan
    training = Training(survey)
    if not training.has_optimizer:
        if query.by_name:
            raise ValueError(
                f"`capture` asks for {listed(attributes)}, but the function runs no optimizer of Optax, NNX or Keras "
                "outside its gradient. Give jaxtap.transform or jaxtap.watch the whole training step, or capture "
                "'weight_adjoints'."
            )
        return plan
    modules = [node for node in sites if "weights" in node.values or node.call.is_unseen]
    problems = {node: problem for node in modules if (problem := node.problem_with("weights"))}
    plan.skipped += [(node, attribute, problem) for node, problem in problems.items() for attribute in attributes]
    readable = [node for node in modules if node not in problems]
    plan.repeats.update(readable)
    for entry in entries(training, readable, attributes):
        plan.repeats.discard(entry.node)
        layout = _layout(entry) if entry.leaves else None
        if layout and (problem := problem_with(layout.record)):
            plan.skipped.append((entry.node, entry.attribute, problem))
            continue
        if layout:
            plan.layouts.append((entry.node, entry.attribute, layout))
        if entry.lacking:
            plan.skipped.append((entry.node, entry.attribute, _reason(entry)))
    return plan


def _layout(entry: Entry) -> OptimizerLayout:
    record = entry.node.values["weights"]
    fullest = max(entry.leaves.values(), key=lambda leaf: len(leaf.loops))
    axes = tuple(fullest.axes[index] for index in fullest.order)
    eqn_context = dataclasses.replace(fullest.reading.source.value.body.eqn_context, axes=axes)
    avals = dict(enumerate(record.mark.avals))
    avals |= {index: leaf.reading.source.value.atom.aval for index, leaf in entry.leaves.items()}
    mark = record.mark.replace(avals=tuple(avals.values()))
    if any(_is_spread_otherwise(leaf, record, index) for index, leaf in entry.leaves.items()):
        mark = mark.replace(present=())  # The mark's operands then say nothing about which devices hold the same.
    record = dataclasses.replace(record, mark=mark, eqn_context=eqn_context, loops=fullest.loops)
    return OptimizerLayout(record, (), by_leaf=entry.leaves)


def _is_spread_otherwise(leaf: Leaf, record: RecordRef, index: int) -> bool:
    """Whether the optimizer has only a shard of what the module has whole, as under ZeRO."""
    reading = leaf.reading
    meshes = [[axis for axis in axes if axis.mesh_axes] for axes in (leaf.axes, record.eqn_context.axes)]
    shape = shape_after(reading.view, reading.shape[reading.lanes :]) or ()
    own = tuple(size for axis, size in enumerate(shape) if axis not in leaf.batch_dims)
    return meshes[0] != meshes[1] or own != record.mark.avals[index].shape


def _reason(entry: Entry) -> str:
    reasons = dict.fromkeys(entry.lacking.values())
    if len(reasons) == 1 and not entry.leaves:
        return next(iter(reasons))
    names = weight_names(entry.node.values["weights"])
    return "; ".join(
        f"for {listed([names[leaf] for leaf, each in entry.lacking.items() if each == reason])}, {reason}"
        for reason in reasons
    )
