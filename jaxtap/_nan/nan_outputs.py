"""Makes the values at chosen sites count as results, for the `where` of `find_nan`.

Each gets one more result of the program, which is the sum of the value's NaNs and so is itself one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxtap._errors import warn
from jaxtap._jaxpr.constructs import Construct, Kind
from jaxtap._jaxpr.interpreter import Ambient, ExtraOutputs, Frame, LoopAccumulator, Staged, stage
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.capture.kept_rows import Totals
from jaxtap._lowering.values import LeafLayout
from jaxtap._paths import listed
from jaxtap._sites.nodes import Node, RecordRef
from jaxtap._sites.survey import Survey
from jaxtap._trees import is_inexact


class _NanOutputs(Lowering):
    def __init__(self, survey: Survey, records: Sequence[RecordRef], inf: bool) -> None:
        super().__init__(survey.holding_marks)
        self.keeps_marks, self.inf = True, inf  # The report reads its path from them.
        for key, record in enumerate(records):
            self.before[record.position].append(functools.partial(self._add_output, key, LeafLayout.of_value(record)))

    def _add_output(self, key: int, layout: LeafLayout, operands: list[Any], frame: Frame) -> None:
        leaves = [leaf for leaf in layout.leaves(operands, None, "", {}) if is_inexact(jax.typeof(leaf))]
        sizes = [jnp.abs(leaf).astype(np.float32) for leaf in leaves]
        frame.extra_outputs[key] = [
            jnp.where(~jnp.isfinite(x) if self.inf else jnp.isnan(x), x, 0).sum() for x in sizes
        ]

    def added(self, extra_outputs: ExtraOutputs, ambient: Ambient) -> Sequence[Any]:
        return [extra_outputs]

    def counts_steps(self, loop: Construct) -> bool:
        return False

    def accumulator(self, loop: Construct, avals: ExtraOutputs, frame: Frame) -> LoopAccumulator:
        return Totals(avals) if loop.kind is Kind.WHILE else LoopAccumulator()

    def custom_call(self, eqn: JaxprEqn, primal: Staged, args: list[Any], frame: Frame) -> list[Any]:
        """Nothing differentiates this program, so a function with a chosen site in it can do without its rule."""
        if self.acts_within(frame.position):
            return jax.tree.leaves(primal(*args))
        return super().custom_call(eqn, primal, args, frame)


def with_nan_outputs(program: Staged, survey: Survey, sites: Sequence[Node], *, inf: bool) -> Staged:
    """`program` with more results, which are not finite if a value, adjoint or weight adjoint of `sites` is not."""
    records, unseen = [], {}
    for node in sites:
        if problem := node.problem_with(node.call.main_slot):
            unseen[node.path] = problem
        else:
            records += [
                node.values[node.call.main_slot],
                *node.adjoints[node.call.main_slot],
                *node.adjoints["weights"],
            ]
    if unseen:
        message = f"jaxtap.find_nan cannot look at {listed(unseen, 4)}: {next(iter(unseen.values()))}."
        if not records:
            raise ValueError(message)
        warn(message)
    lowering = _NanOutputs(survey, [record for record in records if not record.problem], inf)
    return stage(lambda *args: lowering(program, args, ()), program.in_avals, program.jaxpr)
