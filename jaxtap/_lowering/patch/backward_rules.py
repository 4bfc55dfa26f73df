"""Replaces the derivative of a site by the user's rule."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.interpreters import ad

from jaxtap._errors import explain
from jaxtap._jax import custom_calls
from jaxtap._jaxpr.interpreter import Staged, stage
from jaxtap._jaxpr.stripping import without
from jaxtap._lowering.backward_taps import is_zero, reverse_mode_only
from jaxtap._lowering.extras import Extras, call_with
from jaxtap._lowering.options import Options
from jaxtap._lowering.patch.batched_rules import Batch, Pullback
from jaxtap._lowering.patch.edits import conformed, leaves_like
from jaxtap._lowering.stream.events import is_send
from jaxtap._marking.labels import hidden, with_role
from jaxtap._marking.session import interpreting, running_user_code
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


def _adjoint(cotangent: Any, primal: Any) -> Any:
    """An array, or `None` for a value that has no adjoint."""
    if not is_inexact(jax.typeof(primal)):
        return None
    return ad.zeros_like_aval(cotangent.aval) if is_zero(cotangent) else cotangent


def _cotangents(adjoints: Sequence[Any], primals: Sequence[Any]) -> list[Any]:
    """Adjoints as a pullback of JAX's takes them."""
    pairs = zip(map(_adjoint, adjoints, primals), primals, strict=True)
    return [np.zeros(jnp.shape(primal), jax.dtypes.float0) if each is None else each for each, primal in pairs]


def _from_user(template: Template, adjoint: Any, primals: Sequence[Any], what: str) -> list[Any]:
    """The leaves of an adjoint that a rule gives, in which `None` is zero."""

    def checked(leaf: Any, aval: Any) -> Any:
        if not is_inexact(aval):
            return None
        return ad.zeros_like_aval(aval) if leaf is None else conformed(leaf, aval, what)

    leaves = leaves_like(template, adjoint, what) if jax.tree.leaves(adjoint) else [None] * len(primals)
    return list(map(checked, leaves, map(jax.typeof, primals)))


@dataclasses.dataclass(frozen=True)
class CustomDerivative:
    rule: int  # Its index among the options.
    path: str
    inputs: Template
    weights: Template
    output: Template
    batch: Batch  # How the function's own `vmap`s batch the site.

    def __call__(
        self, options: Options, extras: Extras, region: Staged, inputs: list[Any], weights: list[Any], rest: list[Any]
    ) -> tuple[Any, Any]:
        """Runs a site's equations with the rule as their derivative.

        `region` takes the leaves of the inputs, those of the weights, and all else that flows in. It returns the
        leaves of the output, and all else that flows out. Those two remainders keep their default derivatives.
        """
        count = len(region.consts)
        operands = inputs, weights, [*region.consts, *rest]
        tree = region.tree

        def evaluate(jaxpr: Any, inputs: list[Any], weights: list[Any], rest: list[Any]) -> tuple[list[Any], list[Any]]:
            return Staged(jaxpr, rest[:count], tree)(*inputs, *weights, *rest[count:])

        run, rerun = (functools.partial(evaluate, jaxpr) for jaxpr in (region.jaxpr, without(is_send, region.jaxpr)))

        # Traced now, while all that the rule closes over is in reach.
        output_avals = region.avals[0]
        adjoint_avals = [aval.to_ct_aval() if is_inexact(aval) else None for aval in output_avals]
        avals, structure = jax.tree.flatten((jax.tree.map(jax.typeof, operands), output_avals, adjoint_avals))

        def apply_rule(values: Sequence[Any], extras: Extras, *leaves: Any) -> Any:
            rule = functools.partial(call_with, extras, values[self.rule])
            return self._apply_rule(rule, rerun, *structure.unflatten(leaves))

        rule = stage(functools.partial(options.call, object(), apply_rule, extras), avals)
        closure, rule = rule.consts, rule.with_consts([])

        tied = [index for index, weight in enumerate(weights) if sum(weight is other for other in weights) > 1]

        def forward(*primals: Any) -> tuple[Any, Any]:
            if any(primals[0][1][index].perturbed for index in tied):
                raise ValueError(
                    f"Cannot apply `backward` at {self.path!r}: one array is several of its weights, so their "
                    "adjoints cannot be told apart. Give the rule to the submodules that use them."
                )
            values, rule_consts = custom_vjp_primal_tree_values(primals)
            results = run(*values)
            moving = {index: () for index, primal in enumerate(primals[0][2]) if primal.perturbed}
            return results, (values, rule_consts, results, moving)

        def backward(residuals: Any, cotangents: Any) -> tuple[Any, dict[str, Any]]:
            values, rule_consts, results, moving = residuals
            adjoints = list(map(_adjoint, cotangents[0], results[0]))
            by_rule, logs = rule.with_consts(rule_consts)(*jax.tree.leaves((values, results[0], adjoints)))
            return (self._add_defaults(rerun, values, results, cotangents, list(moving), by_rule), None), logs

        message = (
            f"Forward-mode differentiation cannot pass {self.path!r}, whose derivative is a `backward` rule. "
            "Use reverse mode, or patch without the rule."
        )
        with hidden():
            guarded = tuple(reverse_mode_only(part, message) for part in operands)
        with custom_calls.classic_custom_calls():
            call = jax.custom_vjp(lambda values, rule_consts: run(*values))
            custom_calls.define_vjp(call, forward, backward)
            return call(guarded, closure)

    def _apply_rule(
        self, rule: BackwardRule, run: Any, values: Any, outputs: list[Any], adjoints: list[Any]
    ) -> tuple[Any, Any]:
        """The cotangents of the inputs and weights, and what custom rules logged when the rule called `pullback`."""
        inputs, weights, rest = values
        logs: dict[str, Any] = {}

        def default(given: list[Any]) -> list[Any]:
            # Only now, since a rule may exist because JAX cannot take the default derivative.
            with with_role("recomputed"), interpreting():
                _, pull = jax.vjp(lambda *both: run(*both, rest)[0], inputs, weights)
                found, logged = custom_calls.pull_back(pull, _cotangents(given, outputs))
            logs.update(logged)
            return list(map(_adjoint, [*found[0], *found[1]], [*inputs, *weights]))

        found = self.batch.map_rule(
            functools.partial(self._one_example, rule), default, [*inputs, *weights], outputs, adjoints
        )
        return (found[: len(inputs)], found[len(inputs) :]), logs

    def _one_example(
        self, rule: BackwardRule, default: Pullback, operands: list[Any], outputs: list[Any], adjoints: list[Any]
    ) -> list[Any]:
        count, what = len(self.inputs.holes), f"The backward rule of {self.path!r}"
        inputs, weights = operands[:count], operands[count:]

        def pullback(adjoint: Any) -> tuple[Any, Any]:
            given = _from_user(self.output, adjoint, outputs, f"The adjoint for the pullback of {self.path!r}")
            found = default(given)
            return self.inputs.present(found[:count]), self.weights.present(found[count:])

        call = BackwardCall(
            self.inputs.present(inputs), self.weights.present(weights), self.output.present(outputs), pullback
        )
        try:
            with running_user_code():
                result = rule(call, self.output.present(adjoints))
        except Exception as error:
            explain(error, f"jaxtap: this was raised by the backward rule of {self.path!r}.")
            raise
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"{what} must return (input_adjoints, weight_adjoints). Either may be None, for zeros.")
        for_inputs = _from_user(self.inputs, result[0], inputs, f"{what}, for the inputs,")
        return for_inputs + _from_user(self.weights, result[1], weights, f"{what}, for the weights,")

    @staticmethod
    def _add_defaults(run: Any, values: Any, results: Any, cotangents: Any, moving: list[int], by_rule: Any) -> Any:
        """Adds the derivatives that the rule knows nothing of: of side results, and for values that are closed over."""
        inputs, weights, rest = values

        def dense(part: int) -> list[Any]:
            return _cotangents(cotangents[part], results[part])

        def with_rest(changed: dict[int, Any]) -> Any:
            return run(inputs, weights, [changed.get(index, value) for index, value in enumerate(rest)])

        with hidden():
            if not all(map(is_zero, cotangents[1])):
                found = jax.vjp(lambda *both: run(*both, rest)[1], inputs, weights)[1](dense(1))
                by_rule = jax.tree.map(
                    lambda a, b: a if a is None else a + b, by_rule, found, is_leaf=lambda a: a is None
                )
            [others] = jax.vjp(with_rest, {i: rest[i] for i in moving})[1]((dense(0), dense(1))) if moving else [{}]
        return *by_rule, [others.get(index) for index in range(len(rest))]
