"""Wraps the rules of a `custom_jvp` or `custom_vjp` call.

A rule is traced long after the call, so it cannot close over anything from around it. Values that a wrapper needs
are made operands of the call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxtap._interpreter import compat

# Takes a rule that has its arguments bound, and the extra operands. Returns what the rule does.
Wrapper = Callable[[Callable[[], Any], Sequence[Any]], Any]


def following(extras: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """`extras`, with tangents only if one of `operands` has. So they never make a rule run that would not have."""

    @jax.custom_jvp
    def follow(extras: list[Any], operands: list[Any]) -> list[Any]:
        return extras

    def jvp(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        if any(type(tangent) is not SymbolicZero for tangent in tangents[1]):
            return primals[0], tangents[0]
        return follow(*primals), [SymbolicZero(jax.typeof(extra).to_tangent_aval()) for extra in primals[0]]

    follow.defjvp(jvp, symbolic_zeros=True)
    return follow(list(extras), list(operands)) if extras else []


def wrap_rules(params: dict[str, Any], count: int, extras: Sequence[Any], wrapper: Wrapper) -> dict[str, Any]:
    """The `bind` parameters for a call that takes `extras` after its `count` operands."""
    function, *rules = params["subfuns"]
    added, extra_avals = len(extras), [jax.typeof(extra) for extra in extras]

    def run(rule: Any, args: Sequence[Any], values: Sequence[Any]) -> Any:
        return wrapper(functools.partial(rule.call_wrapped, *args), values)

    def jvp(*args: Any) -> Any:
        primals, tangents = args[: count + added], args[count + added :]
        return run(rules[0], [*primals[:count], *tangents[:count]], primals[count:])

    def forward(*args: Any) -> Any:  # Each operand comes with a flag.
        return run(rules[0], args[: 2 * count], args[2 * count :: 2])

    def out_trees() -> Any:
        """The extras join the residuals, as operands that are passed on."""
        results, residuals, passed_on = params["out_trees"]()
        residuals = jax.tree_util.treedef_tuple([residuals, jax.tree.structure([0] * added)])
        return results, residuals, [*passed_on, *range(count, count + added)]

    def backward(*args: Any) -> Any:
        saved = params["out_trees"]()[1].num_leaves
        result = run(rules[1], [*args[:saved], *args[saved + added :]], args[saved : saved + added])
        return compat.append_cotangents(result, [ad.Zero(aval.to_tangent_aval()) for aval in extra_avals])

    primal = compat.replace_subfun(function, lambda *args: function.call_wrapped(*args[:count]))
    if len(rules) == 1:
        return params | {"subfuns": (primal, compat.replace_subfun(rules[0], jvp))}
    return params | {
        "subfuns": (primal, *map(compat.replace_subfun, rules, (forward, backward))),
        "out_trees": out_trees,
    }
