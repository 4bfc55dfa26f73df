"""The sites that `watch` logs by default: those of the model, and not those of its optimizer."""

from __future__ import annotations

import weakref

from jaxtap._marking.eqn_contexts import walk
from jaxtap._marking.labels import OptimizerName
from jaxtap._optimizer.libraries import Optimizers
from jaxtap._sites.nodes import Node
from jaxtap._sites.selection import Matcher, Selection
from jaxtap._sites.survey import Survey

# A kept survey is searched at every logged call.
_optimizer_paths: weakref.WeakKeyDictionary[Survey, set[str]] = weakref.WeakKeyDictionary()


def _in_keras_optimizer(survey: Survey) -> set[str]:
    is_its_scope = lambda node: isinstance(node.call.name, OptimizerName)
    return {node.path for node in survey.sites if any(map(is_its_scope, node.lineage()))}


def _running_an_optimizer(survey: Survey) -> set[str]:
    """Methods such as `apply_gradients`, of a module that holds both the model and the optimizer."""
    modules = (node for node in survey.sites if node.call.kind == "module")
    outside = {node.path for node in modules if not any(each.eqn_context.passes for each in node.values.values())}
    if not outside or not survey.differentiates:
        return set()
    optimizers = Optimizers()
    equations = ((eqn, eqn_context) for _, eqn, _, eqn_context in walk(survey.jaxpr) if not eqn_context.passes)
    return outside & {survey.path_at(eqn_context) for eqn, eqn_context in equations if optimizers.library_of(eqn)}


class ModelSites(Selection):
    def __init__(self, *, with_loops: bool, step: str = "") -> None:
        """`step` is the qualified name of the watched function."""
        super().__init__(None, with_loops=with_loops)
        self._step = step

    def select(self, survey: Survey) -> tuple[list[Node], dict[Matcher, list[Node]]]:
        if survey not in _optimizer_paths:
            _optimizer_paths[survey] = _in_keras_optimizer(survey) | _running_an_optimizer(survey)
        left_out = _optimizer_paths[survey]
        sites = self.matching(survey.sites)
        return [node for node in sites if node.path not in left_out and not self._is_step(node)], {}

    def _is_step(self, node: Node) -> bool:
        """The step may be a module's method. Its call begins before jaxtap traces, so it would only be skipped."""
        return node.call.is_unseen and f".{self._step}".endswith(f".{node.call.name}")
