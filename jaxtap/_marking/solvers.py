"""Shows the forward solve of `lax.custom_root` and `lax.custom_linear_solve` to the other passes.

JAX runs a solver's bodies again for tangents and cotangents, so marks in them would be met several times. A solver
that holds a site therefore becomes a `custom_jvp` call of its forward body. Its rule takes the derivative of the
original equation out of sight, and runs the forward body once more for the marks.

A site that only the derivative runs, as in `tangent_solve`, gets a mark without a value, and so is reported as skipped.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jaxtap._jax import compat
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import Construct
from jaxtap._jaxpr.derivative_rules import held_constant, jvp_of
from jaxtap._jaxpr.hijax import as_custom_call
from jaxtap._jaxpr.interpreter import bind, stage
from jaxtap._jaxpr.stripping import without
from jaxtap._marking import marks, skip_reasons
from jaxtap._marking.eqn_contexts import walk
from jaxtap._marking.labels import Call, hidden
from jaxtap._marking.session import Needs, interpreting, listening
from jaxtap._marking.work import site_of

_Tree = dict[Hashable, tuple[Call, "_Tree"]]  # Sites by name, each with those within it.


def as_forward_solve(eqn: JaxprEqn, construct: Construct) -> JaxprEqn:
    assert construct.solver is not None
    body = compat.opened(construct.solver.body)
    own = dict(zip(construct.solver.operands, body.invars, strict=True))
    invars = [own.get(index) or Var(atom.aval) for index, atom in enumerate(eqn.invars)]
    info = body.debug_info.with_unknown_names()._replace(func_src_info=construct.name)
    forward = compat.with_body(construct.solver.body, invars=invars, debug_info=info)
    silent = eqn.replace(params=without(marks.is_mark, eqn.params))

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        with interpreting():
            bind(call, held_constant(primals))
            if listening():
                derivative = stage(lambda: jvp_of(lambda *values: bind(eqn, values), primals, tangents), []).jaxpr
                with Call("group", "derivative").scope():  # So that they renumber no other site.
                    _report(_lacking(_sites_in(derivative), _sites_in(body)))
            with hidden():
                return jvp_of(lambda *values: bind(silent, values), primals, tangents)

    def with_rule(fn: Callable[..., Any]) -> Any:
        custom = jax.custom_jvp(fn)
        custom.defjvp(jvp, symbolic_zeros=True)
        return custom

    call = as_custom_call(eqn, forward, with_rule)
    return call


def is_forward_solve(params: dict[str, Any]) -> bool:
    """Whether `as_forward_solve` made the `custom_jvp` call with these parameters. It shows no work on tangents."""
    return f" at {__file__}:" in params["subfuns"][1].debug_info.func_src_info


def _sites_in(jaxpr: Jaxpr) -> _Tree:
    tree: _Tree = {}
    for _, eqn, construct, eqn_context in walk(jaxpr):
        if eqn_context.hidden:
            continue
        names = [scope.entry.name for scope in eqn_context.scopes]
        calls = [getattr(name, "call", None) or Call("scope", name) for name in names]
        level = tree
        for call in (*calls, site_of(eqn, construct, eqn_context, Needs())):
            if call is not None and call.is_in_paths:
                level = level.setdefault(call.address(0) or call.name, (call, {}))[1]
            elif call is not None and call.kind == "loop":
                level.setdefault(call.name, (call, {}))
    return tree


def _lacking(tree: _Tree, known: _Tree) -> _Tree:
    """The sites of `tree` that `known` does not have, with those that they lie in."""
    rest = {
        key: (call, _lacking(inner, known[key][1]) if key in known else inner) for key, (call, inner) in tree.items()
    }
    return {key: site for key, site in rest.items() if key not in known or site[1]}


def _report(tree: _Tree) -> None:
    for call, inner in tree.values():
        with call.scope():
            _report(inner)
            marks.record(marks.new_mark(call, call.main_slot, []).replace(problem=skip_reasons.ONLY_IN_DERIVATIVE), [])
