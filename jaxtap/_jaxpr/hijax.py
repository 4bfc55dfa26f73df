"""Turns the hijax forms of `remat`, `checkpoint_name` and custom derivatives into their classic primitives.

With `jax_remat3`, `jax_custom_jvp3` or `jax_custom_vjp3`, JAX binds one primitive with an object that has the body
and the rules. The marker replaces each such equation that holds a site, so the later passes never meet one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad

from jaxtap._jax import compat, custom_calls
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr import primitives
from jaxtap._jaxpr.constructs import Construct, Kind, construct_of, equations_within, holds_user_rules
from jaxtap._jaxpr.interpreter import Frame, Interpreter, Value, in_avals, stage
from jaxtap._jaxpr.stream_tags import streamed_paths

_results_p = Primitive("jaxtap_results")
_results_p.multiple_results = True
_results_p.def_abstract_eval(lambda *, avals: list(avals))


def as_classic(eqn: JaxprEqn, construct: Construct) -> JaxprEqn:
    hijax = eqn.params["_prim"]
    if construct.classic_kind is Kind.TAG:
        return eqn.replace(primitive=primitives.NAME, params={"name": construct.name})
    [body] = construct.bodies
    if construct.classic_kind is Kind.REMAT:
        return eqn.replace(primitive=primitives.REMAT, params=_remat_params(hijax, body))
    # A rule that is JAX's own must still pass for that, or the operations in it would be sites.
    as_rule = (lambda rule: rule) if construct.has_user_rules else functools.wraps(custom_calls.hijax_rule(hijax))
    with_rules = _with_vjp if type(hijax) is compat.HiCustomVjp else _with_jvp
    return as_custom_call(eqn, body, lambda fn: with_rules(fn, hijax, as_rule))


def with_classic_rules(eqn: JaxprEqn) -> JaxprEqn:
    """The classic form of an equation that has custom rules of the user's, or holds some. Any other stays."""
    construct = construct_of(eqn)
    has_rules = construct.has_user_rules or any(map(holds_user_rules, construct.bodies))
    return as_classic(eqn, construct) if construct.classic_kind is not None and has_rules else eqn


def _remat_params(hijax: Any, body: Jaxpr) -> dict[str, Any]:
    options = {"policy": hijax.policy, "prevent_cse": True if compat.is_before(0, 11, 1) else hijax.prevent_cse}
    return {"jaxpr": compat.opened(body), "differentiated": False, **options}  # It has no constants.


class _ForClassicRemat(Interpreter):
    """Converts what a classic `remat` would not see: a `checkpoint_name`, and in 0.10 a custom function's effects."""

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        within = [construct, *(inner for body in construct.bodies for _, inner in equations_within(body))]
        return any(inner.classic_kind is Kind.TAG or _is_custom_around_stream(inner) for inner in within)

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        construct = construct_of(eqn)
        if construct.classic_kind is not None and self.enters(eqn, construct, frame):
            eqn = as_classic(eqn, construct)
        return super().equation(eqn, args, frame)


def _is_custom_around_stream(construct: Construct) -> bool:
    return Kind.CUSTOM in (construct.kind, construct.classic_kind) and bool(streamed_paths(construct.bodies))


def classic_remat(hijax: Any, operands: Sequence[Value]) -> list[Value]:
    """Binds the classic `remat` in place of a call of this hijax one."""
    body = hijax.jaxpr
    renamed = stage(lambda *values: _ForClassicRemat().run(body, values, Frame()), in_avals(body), body)
    params = _remat_params(hijax, renamed.jaxpr)
    if isinstance(params["prevent_cse"], tuple):
        params["prevent_cse"] = (False,) * len(renamed.consts) + params["prevent_cse"]
    return primitives.REMAT.bind(*renamed.consts, *operands, **params)


def as_custom_call(eqn: JaxprEqn, body: Jaxpr, with_rules: Callable[[Callable[..., Any]], Any]) -> JaxprEqn:
    """An equation in place of `eqn` that calls `body`, with the rules that `with_rules` gives a function."""
    avals = tuple(var.aval for var in eqn.outvars)

    def results(*_: Any) -> list[Any]:  # Only their types count, since `body` takes this function's place.
        return _results_p.bind(avals=avals)

    with custom_calls.classic_custom_calls():
        [call] = stage(with_rules(results), [atom.aval for atom in eqn.invars]).jaxpr.eqns
    return eqn.replace(primitive=call.primitive, params=call.params | {"call_jaxpr": compat.closed(body)})


def _to_hijax(tree: Any, tangents: Sequence[Any]) -> Any:
    return tree.unflatten([ad.Zero(each.aval) if type(each) is SymbolicZero else each for each in tangents])


def _from_hijax(tree: Any, tangents: Any) -> list[Any]:
    return [SymbolicZero(each.aval) if type(each) is ad.Zero else each for each in tree.flatten_up_to(tangents)]


def _with_jvp(fn: Callable[..., Any], hijax: Any, as_rule: Callable[..., Any]) -> Any:
    @as_rule
    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        outputs, dots = hijax.jvp(hijax.in_tree.unflatten(primals), _to_hijax(hijax.in_tree, tangents))
        return hijax.out_tree.flatten_up_to(outputs), _from_hijax(hijax.out_tree, dots)

    custom = jax.custom_jvp(fn)
    custom.defjvp(jvp, symbolic_zeros=True)
    return custom


def _with_vjp(fn: Callable[..., Any], hijax: Any, as_rule: Callable[..., Any]) -> Any:
    consts = custom_calls.hijax_consts(hijax)

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        if any(primal.perturbed for primal in primals[:consts]):
            raise compat.CustomVJPException
        perturbed = hijax.in_tree.unflatten([False] * consts + [primal.perturbed for primal in primals[consts:]])
        outputs, residuals, *_ = hijax.vjp_fwd(perturbed, *hijax.in_tree.unflatten([each.value for each in primals]))
        return hijax.out_tree.flatten_up_to(outputs), residuals

    @as_rule
    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, Any]:
        found, logs = custom_calls.hijax_backward(hijax, residuals, _to_hijax(hijax.out_tree, cotangents))
        return tuple(_from_hijax(hijax.in_tree, found)), logs

    custom = jax.custom_vjp(fn)
    custom_calls.define_vjp(custom, forward, backward)
    return custom
