"""Replaces the derivative of a site by the user's rule."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.interpreters import ad

from jaxtap._jax import compat, custom_calls
from jaxtap._jaxpr.interpreter import Frame, Staged, Value, stage
from jaxtap._jaxpr.stripping import without
from jaxtap._lowering.backward_taps import is_zero, reverse_mode_only
from jaxtap._lowering.extras import Extras
from jaxtap._lowering.options import Options
from jaxtap._lowering.patch.batched_rules import Batch, Pullback
from jaxtap._lowering.patch.chosen_steps import if_chosen, is_chosen
from jaxtap._lowering.patch.edits import Supplies, call_edit
from jaxtap._lowering.patch.fitting import conformed, leaves_like
from jaxtap._lowering.patch.plan import Target
from jaxtap._lowering.patch.pullbacks import Adjoints, Logs, Pullbacks, placeholder, pulled_back
from jaxtap._lowering.stream.events import is_send
from jaxtap._marking.labels import hidden, with_role
from jaxtap._marking.session import interpreting
from jaxtap._trees import Template, is_inexact


@dataclasses.dataclass(frozen=True)
class BackwardCall:
    """The call whose derivative a `backward` rule of `patch` supplies.

    Attributes:
        inputs: As `Taps.inputs` would hold them.
        weights: The module's variables, nested by name. Empty for any other site.
        output: What the call returned.
        pullback: Takes an adjoint of `output`, and returns the default `(input_adjoints, weight_adjoints)`.
    """

    inputs: Any
    weights: Any
    output: Any
    pullback: Callable[[Any], tuple[Any, Any]]


BackwardRule = Callable[..., tuple[Any, Any]]  # Takes a `BackwardCall`, an adjoint, and what it asks for.


def _from_user(template: Template, adjoint: Any, primals: Sequence[Value], what: str) -> list[Value | None]:
    """The leaves of an adjoint that a rule gives, in which `None` is zero."""

    def checked(leaf: Any, aval: ShapedArray) -> Value | None:
        if not is_inexact(aval):
            return None
        return ad.zeros_like_aval(aval) if leaf is None else conformed(leaf, aval, what)

    leaves = leaves_like(template, adjoint, what) if jax.tree.leaves(adjoint) else [None] * len(primals)
    return list(map(checked, leaves, map(jax.typeof, primals)))


def _reached(cotangents: Sequence[Any]) -> Adjoints:
    return {index: each for index, each in enumerate(cotangents) if not is_zero(each) and is_inexact(jax.typeof(each))}


@dataclasses.dataclass(frozen=True)
class CustomDerivative:
    """A site's *operands* are the leaves of its inputs, and then those of its weights."""

    target: Target
    inputs: Template
    weights: Template
    output: Template
    batch: Batch  # How the function's own `vmap`s batch the site.

    def __call__(
        self, options: Options, supplies: Supplies, region: Staged, operands: list[Value], rest: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        """Runs a site's equations with the rule as their derivative.

        `region` takes the operands, and all else that flows in. It returns the leaves of the output, and all else
        that flows out. Those two remainders keep their default derivatives.
        """
        count, closed_over, tree = len(operands), len(region.consts), region.tree

        def evaluate(jaxpr: Any, values: Sequence[Value]) -> tuple[list[Value], list[Value]]:
            return Staged(jaxpr, list(values[count : count + closed_over]), tree)(
                *values[:count], *values[count + closed_over :]
            )

        run, rerun = (functools.partial(evaluate, jaxpr) for jaxpr in (region.jaxpr, without(is_send, region.jaxpr)))
        rule = self._traced_rule(options, supplies, list(map(jax.typeof, operands)), region.avals[0])
        closure, rule = rule.consts, rule.with_consts([])
        uses = collections.Counter(map(id, operands[len(self.inputs.holes) :]))
        tied = [index for index in range(len(self.inputs.holes), count) if uses[id(operands[index])] > 1]

        def forward(*primals: Any) -> tuple[Any, Any]:
            if any(primals[0][index].perturbed for index in tied):
                self.target.refuse(
                    "one array is several of its weights, so their adjoints cannot be told apart; give the rule to "
                    "the submodules that use them"
                )
            values, rule_consts = custom_vjp_primal_tree_values(primals)
            results = run(values)
            moving = {index: () for index, primal in enumerate(primals[0]) if primal.perturbed}
            return results, (values, rule_consts, results[0], moving)

        def backward(residuals: Any, cotangents: Any) -> tuple[Any, Logs]:
            values, rule_consts, outputs, moving = residuals
            wanted = [index for index in range(count) if is_inexact(jax.typeof(values[index]))]
            # The custom rules in an early site have been traced for the operands that the step differentiates.
            wanted = [index for index in wanted if index in moving or not self.target.is_early]
            with interpreting():
                own = _only(wanted, rule.with_consts(rule_consts))
                by_rule, logs = _run_rule(own, rerun, values, count, outputs, cotangents[0])
                with hidden():
                    found = _with_defaults(rerun, values, count, list(moving), cotangents, by_rule)
            return ([found.get(index) for index in range(len(values))], None), logs

        message = (
            f"Forward-mode differentiation cannot pass {self.target.node.path!r}, whose derivative is a `backward` "
            "rule. Use reverse mode, or patch without the rule."
        )
        with hidden():
            guarded = reverse_mode_only([*operands, *region.consts, *rest], message)
        with custom_calls.classic_custom_calls():
            call = jax.custom_vjp(lambda values, rule_consts: run(values))
            custom_calls.define_vjp(call, forward, backward)
            return call(guarded, closure)

    def _traced_rule(
        self, options: Options, supplies: Supplies, operands: list[ShapedArray], outputs: list[ShapedArray]
    ) -> Staged:
        """It takes the operands, the outputs, and the adjoints of those outputs that have one."""
        adjoints = [aval.to_ct_aval() if is_inexact(aval) else None for aval in outputs]
        avals, structure = jax.tree.flatten((operands, outputs, adjoints))

        def apply_rule(values: Sequence[Any], supplies: Supplies, *leaves: Value) -> list[Value | None]:
            operands, outputs, adjoints = structure.unflatten(leaves)
            default = functools.partial(placeholder, operands)
            one_example = functools.partial(self._one_example, values[self.target.index], supplies.extras)
            by_rule = functools.partial(self.batch.map_rule, one_example, default, operands, outputs, supplies.read)
            test = is_chosen(self.target.steps, supplies.steps)
            return if_chosen(test, lambda: by_rule(adjoints), lambda: default(adjoints))

        return stage(functools.partial(options.call, self.target.name, apply_rule, supplies), avals)

    def _one_example(
        self,
        rule: BackwardRule,
        extras: Extras,
        default: Pullback,
        operands: list[Value],
        outputs: list[Value],
        read: list[Value],
        adjoints: list[Value | None],
    ) -> list[Value | None]:
        count, what = len(self.inputs.holes), str(self.target)
        inputs, weights = operands[:count], operands[count:]

        def pullback(adjoint: Any) -> tuple[Any, Any]:
            found = default(
                _from_user(self.output, adjoint, outputs, f"The adjoint for the pullback of {self.target.node.path!r}")
            )
            return self.inputs.present(found[:count]), self.weights.present(found[count:])

        call = BackwardCall(
            self.inputs.present(inputs), self.weights.present(weights), self.output.present(outputs), pullback
        )
        extras = {**extras, "inputs": call.inputs, **self.target.reading.extras(read, what)}
        result = call_edit(self.target, rule, extras, call, self.output.present(adjoints))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"{what} must return (input_adjoints, weight_adjoints). Either may be None, for zeros.")
        for_inputs = _from_user(self.inputs, result[0], inputs, f"{what}, for the inputs,")
        return for_inputs + _from_user(self.weights, result[1], weights, f"{what}, for the weights,")


Rerun = Callable[[Sequence[Value]], tuple[list[Value], list[Value]]]


def _only(wanted: Sequence[int], rule: Staged) -> Staged:
    """The rule, for the adjoints of some operands alone. It gives them by index."""
    results = rule.tree.unflatten(rule.jaxpr.outvars)
    outvars, tree = jax.tree.flatten({index: results[index] for index in wanted})
    return Staged(compat.dead_code_removed(rule.jaxpr.replace(outvars=outvars)), rule.consts, tree)


def _run_rule(
    rule: Staged, rerun: Rerun, values: list[Value], count: int, outputs: list[Value], cotangents: Sequence[Any]
) -> tuple[Adjoints, Logs]:
    """The adjoints of the first `count` values, which are the operands."""
    floats = [index for index in range(count) if is_inexact(jax.typeof(values[index]))]

    def derivative(adjoints: Adjoints, is_used: Sequence[bool]) -> tuple[list[Value], Logs]:
        moving = list(itertools.compress(floats, is_used))
        with with_role("recomputed"):
            found, logs = pulled_back(lambda values: rerun(values)[0], values, moving, adjoints)
        found |= {index: _zero_adjoint(values[index]) for index in floats if index not in found}
        return [found[index] for index in floats], logs

    reached = _reached(cotangents)
    inexact = [index for index, output in enumerate(outputs) if is_inexact(jax.typeof(output))]
    zeros = {index: _zero_adjoint(outputs[index]) for index in inexact if index not in reached}
    adjoints, frame = [(reached | zeros)[index] for index in inexact], Frame()
    found = Pullbacks(derivative, zeros).evaluate(rule, [*values[:count], *outputs, *adjoints], frame)
    return found, frame.take_extra_outputs().get(0, {})


def _zero_adjoint(value: Value) -> Value:
    return ad.zeros_like_aval(jax.typeof(value).to_ct_aval())


def _with_defaults(
    rerun: Rerun, values: list[Value], count: int, moving: list[int], cotangents: Any, by_rule: Adjoints
) -> Adjoints:
    """Adds the derivatives that the rule knows nothing of: of side results, and for values that are closed over."""
    outputs, sides = map(_reached, cotangents)
    others = [index for index in moving if index >= count]
    found = dict(by_rule)
    for part, adjoints, indices in ((0, outputs, others), (1, sides, moving)):
        if adjoints and indices:
            more, _ = pulled_back(lambda values, part=part: rerun(values)[part], values, indices, adjoints)
            found |= {index: found[index] + each if index in found else each for index, each in more.items()}
    return found
