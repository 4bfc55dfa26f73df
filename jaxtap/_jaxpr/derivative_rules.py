"""Wraps the rules of a `custom_jvp` or `custom_vjp` call, and makes calls with rules of jaxtap's own.

A rule is traced long after the call, so it cannot close over anything from around it. Values that a wrapper needs
are made operands of the call.
"""

import contextvars
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.core import ShapedArray, eval_jaxpr
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxtap._jax import custom_calls, origins
from jaxtap._jax.origins import Operation
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.interpreter import Staged, bind, replaced, stage
from jaxtap._jaxpr.primitives import CUSTOM_JVP
from jaxtap._trees import is_inexact


class RunRule(Protocol):
    def __call__(
        self, rule: Callable[..., Any], args: Sequence[Any], extras: Sequence[Any], *, is_backward: bool
    ) -> Any:
        """Returns what `rule(*args)` does. `extras` are the values of the extra operands."""


_is_comparing = contextvars.ContextVar("is_comparing", default=False)


class UserRuleError(Exception):
    """A derivative that is traced only to be compared has reached a rule of the user's, which must not run for that."""


def is_jvp_call(eqn: Operation) -> bool:
    """Whether a custom call has a `custom_jvp` rule, and not those of a `custom_vjp`."""
    return eqn.primitive is CUSTOM_JVP


def differentiable_operands(eqn: JaxprEqn) -> list[int]:
    consts = construct_of(eqn).consts
    return [index for index, atom in enumerate(eqn.invars) if index >= consts and _has_tangent(atom.aval)]


def stage_derivative(eqn: JaxprEqn, moving: Sequence[int] | None = None, *, runs_any_rule: bool = False) -> Staged:
    """Traces the rules of a custom call, as for a derivative with respect to the `moving` operands, or to all.

    Raises `UserRuleError` rather than run a rule that `wrap_rules` has wrapped, unless that `may_compare`
    or this `runs_any_rule`.
    """
    moving = differentiable_operands(eqn) if moving is None else moving
    results = [index for index, var in enumerate(eqn.outvars) if _has_tangent(var.aval)]

    def derivative(*args: Any) -> Any:
        primals, seeds = args[: len(eqn.invars)], list(args[len(eqn.invars) :])

        def call(*values: Any) -> tuple[list[Any], list[Any]]:
            outputs = bind(eqn, replaced(primals, moving, values))
            return [outputs[index] for index in results], outputs

        if is_jvp_call(eqn):
            return jax.jvp(call, [primals[index] for index in moving], seeds, has_aux=True)
        _, pullback, outputs = jax.vjp(call, *(primals[index] for index in moving), has_aux=True)
        return outputs, pullback(seeds)

    tangents = [eqn.invars[index].aval.to_tangent_aval() for index in moving]
    cotangents = [eqn.outvars[index].aval.to_ct_aval() for index in results]
    seeds = tangents if is_jvp_call(eqn) else cotangents
    token = _is_comparing.set(not runs_any_rule)
    try:
        return stage(derivative, [*(atom.aval for atom in eqn.invars), *seeds])
    finally:
        _is_comparing.reset(token)


def has_varying_residuals(eqn: JaxprEqn) -> bool:
    """JAX keeps their structure only for a forward rule's newest trace, so one more trace could garble them."""
    if is_jvp_call(eqn) or not eqn.params["symbolic_zeros"]:
        return False
    is_own = origins.describes_own_function(eqn.params["bwd"].debug_info)
    return not is_own and sum(is_inexact(atom.aval) for atom in eqn.invars) > 1


def _has_tangent(aval: Any) -> bool:
    return isinstance(aval, ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


def held_constant(values: Sequence[Any]) -> list[Any]:
    """`stop_gradient` of the arrays among some values. It cannot take a hijax value."""
    return [jax.lax.stop_gradient(each) if isinstance(jax.typeof(each), ShapedArray) else each for each in values]


def wrap_rules(
    params: dict[str, Any], count: int, extras: Sequence[Any], run_rule: RunRule, *, may_compare: bool = False
) -> dict[str, Any]:
    """The `bind` parameters for a call that takes `extras` after its `count` operands."""
    added, extra_avals = len(extras), [jax.typeof(extra) for extra in extras]
    is_jvp = len(params["subfuns"]) == 2
    own_out_trees = None if is_jvp else params["out_trees"]  # The closures below must not keep the function.

    def run(rule: Callable[..., Any], args: Sequence[Any], values: Sequence[Any], *, is_backward: bool = False) -> Any:
        if _is_comparing.get() and not may_compare:
            raise UserRuleError
        return run_rule(rule, args, values, is_backward=is_backward)

    def function(original: Callable[..., Any], *args: Any) -> Any:
        return original(*args[:count])

    def jvp(rule: Callable[..., Any], *args: Any) -> Any:
        primals, tangents = args[: count + added], args[count + added :]
        return run(rule, [*primals[:count], *tangents[:count]], primals[count:])

    def forward(rule: Callable[..., Any], *args: Any) -> Any:  # Each operand comes with a flag.
        return run(rule, args[: 2 * count], args[2 * count :: 2])

    def out_trees() -> Any:
        """The extras join the residuals, as operands that are passed on."""
        assert own_out_trees is not None
        results, residuals, passed_on = own_out_trees()
        residuals = jax.tree_util.treedef_tuple([residuals, jax.tree.structure([0] * added)])
        return results, residuals, [*passed_on, *range(count, count + added)]

    def backward(rule: Callable[..., Any], *args: Any) -> Any:
        saved = out_trees()[1].num_leaves - added
        result = run(rule, [*args[:saved], *args[saved + added :]], args[saved : saved + added], is_backward=True)
        return custom_calls.append_cotangents(result, [ad.Zero(aval.to_tangent_aval()) for aval in extra_avals])

    if is_jvp:
        return params | {"subfuns": tuple(map(custom_calls.wrap_subfun, params["subfuns"], (function, jvp)))}
    subfuns = tuple(map(custom_calls.wrap_subfun, params["subfuns"], (function, forward, backward)))
    return params | {"subfuns": subfuns, "out_trees": out_trees}


def call_with_derivative(staged: Staged, args: Sequence[Any], differentiate: Callable[..., Any]) -> list[Any]:
    """Calls a function that returns results and extra outputs, flat. The extra outputs carry no gradient.

    `differentiate(primals, tangents, run)` gives all that, and the tangents of the results. `run()` calls the
    function, undifferentiated.
    """
    jaxpr, count = staged.jaxpr, len(staged.consts)

    @jax.custom_jvp
    def call(*operands: Any) -> list[Any]:
        return eval_jaxpr(jaxpr, (), *operands)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        outputs, dots = differentiate(primals[count:], tangents[count:], lambda: call(*held_constant(primals)))
        return outputs, dots + [SymbolicZero(jax.typeof(tap).to_tangent_aval()) for tap in outputs[len(dots) :]]

    call.defjvp(jvp, symbolic_zeros=True)
    return call(*staged.consts, *args)


@custom_calls.classic_custom_calls()
def call_with_vjp(
    staged: Staged,
    args: Sequence[Any],
    function: Callable[..., list[Any]],
    around_rerun: Callable[[], AbstractContextManager[object]],
) -> list[Any]:
    """As `call_with_derivative`, with the reverse derivative of `function`, which gives the results alone.

    A `custom_jvp` would do, but JAX cannot batch the tangent of a `custom_vjp` within its rule.
    """
    jaxpr, count = staged.jaxpr, len(staged.consts)
    call = jax.custom_vjp(lambda *operands: eval_jaxpr(jaxpr, (), *operands))

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        values = [primal.value for primal in primals]
        moving = {index: values[index] for index in range(count, len(values)) if primals[index].perturbed}
        of_moving = lambda moving: function(*replaced(values, list(moving), list(moving.values()))[count:])
        outputs, pullback = jax.vjp(of_moving, moving)
        with around_rerun():
            extra_outputs = call(*held_constant(values))[len(outputs) :]
        return outputs + extra_outputs, (pullback, [()] * len(outputs))

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, Any]:
        pullback, outputs = residuals
        given = [
            ad.zeros_like_aval(each.aval) if type(each) is SymbolicZero else each for each in cotangents[: len(outputs)]
        ]
        [found], logs = custom_calls.pull_back(pullback, given)
        return tuple(found.get(index) for index in range(len(jaxpr.invars))), logs

    custom_calls.define_vjp(call, forward, backward)
    return call(*staged.consts, *args)


def jvp_of(
    fn: Callable[..., list[Any]], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """`jax.jvp`, where symbolic zeros stay undifferentiated."""
    moving = [index for index, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero]

    def of_moving(*values: Any) -> list[Any]:
        return fn(*replaced(primals, moving, values))

    return jax.jvp(of_moving, [primals[index] for index in moving], [tangents[index] for index in moving])
