"""Warns of the adjoints that a stream lacks, where that depends on a gradient outside it.

The wrapper cannot know of one: `jax.jit(stream(f))` is traced once, and may then be called or given to `jax.grad`. So
the program gets two primitives, which any differentiation removes. One reads the results, and warns if it is still
there when the program is compiled or run. The other reads the inputs, and leaves such a warning behind for the adjoints
that the gradient will not send. It cannot warn at once, since a `scan` differentiates its body on trial, before it
knows that the carry has a tangent.

Which sites the differentiated result depends on is known only later still. So the tangents of each site pass a third
primitive, which turns into such a warning if JAX finds no use for them.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxtap._errors import warn
from jaxtap._jax import compat, custom_calls
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import Construct, Kind, construct_of, equations_within
from jaxtap._jaxpr.derivative_rules import is_jvp_call
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._jaxpr.interpreter import Value, bind, replaced, stage
from jaxtap._jaxpr.primitives import STOP_GRADIENT
from jaxtap._lowering.plan import Item, Plan, describe_skipped
from jaxtap._marking import skip_reasons
from jaxtap._marking.eqn_contexts import EqnContext
from jaxtap._marking.labels import Call, hidden
from jaxtap._marking.marks import gate_p
from jaxtap._reducers.operands import settled
from jaxtap._sites.flow import Flow
from jaxtap._sites.nodes import Node
from jaxtap._trees import is_inexact

_Moves = frozenset[bool]  # `_MOVING` for a value that may have a tangent, and otherwise empty.
_MOVING = frozenset({True})
_WITHOUT_TANGENT = {STOP_GRADIENT, lax.bitcast_convert_type_p, lax.ceil_p, lax.floor_p, lax.round_p, lax.sign_p}


class _Tangents(Flow[bool]):
    """Finds the marks that a differentiation may reach, among those of some calls and slots."""

    def __init__(self, tapped: set[tuple[Call, str]]) -> None:
        self.tapped = tapped
        self.reached: set[tuple[Call, str]] = set()
        self.has_refs = False  # A tangent that passes through a ref or a hijax value is not followed.

    def enters(self, construct: Construct) -> bool:
        return construct.kind not in (Kind.OPAQUE, Kind.CUSTOM)  # A rule may give a step function a slope.

    def through_primitive(self, eqn: JaxprEqn, operands: list[_Moves], eqn_context: EqnContext) -> _Moves:
        self.has_refs |= not all(isinstance(atom.aval, ShapedArray) for atom in (*eqn.invars, *eqn.outvars))
        return frozenset() if eqn.primitive in _WITHOUT_TANGENT else _MOVING

    def through_equation(self, eqn: JaxprEqn, operands: list[_Moves], eqn_context: EqnContext) -> list[_Moves]:
        """A JVP rule may give zeros, so JAX is asked. It keeps the rule's trace, whose Python so still runs once."""
        results = super().through_equation(eqn, operands, eqn_context)
        if not (any(results) and is_jvp_call(eqn) and construct_of(eqn).has_user_rules) or eqn_context.problem:
            return results
        moving = [index for index, sources in enumerate(operands) if sources]

        def call(args: Sequence[Value], values: Sequence[Value]) -> None:
            outputs = bind(eqn, replaced(args, moving, values))
            results[:] = [_MOVING if compat.has_tangent(output) else frozenset() for output in outputs]

        linearize = lambda *args: jax.linearize(functools.partial(call, args), [args[index] for index in moving])[0]
        mesh_axes = [each for axis in eqn_context.axes for each in axis.mesh_axes]
        named_axes = compat.named_axes(mesh_axes, are_checked=bool(eqn_context.checked_axes))
        # A rule that raises will do so again if the gradient reaches it.
        with eqn.ctx.manager, compat.with_named_axes(named_axes), contextlib.suppress(Exception):
            stage(linearize, [atom.aval for atom in eqn.invars])
        return results

    def at_mark(self, eqn: JaxprEqn, operands: list[_Moves], eqn_context: EqnContext) -> None:
        key = eqn.params["mark"].call, eqn.params["mark"].slot
        if eqn.primitive is gate_p and key in self.tapped and any(operands):
            self.reached.add(key)
            operands[:] = [_MOVING] * len(operands)  # The tap is a `custom_vjp`, so all its results get tangents.


def _frozen(plan: Plan, moving: Collection[int]) -> list[Item]:
    """The adjoints that a gradient outside cannot reach, if only these inputs of the program have tangents."""
    marks = {item: item.layouts[0].record.mark for item in plan.items if item.deferred}
    tangents = _Tangents({(mark.call, mark.slot) for mark in marks.values()})
    inputs = enumerate(compat.opened(plan.survey.jaxpr).invars)
    may_move = [index in moving or not isinstance(var.aval, ShapedArray) for index, var in inputs]
    tangents.run(plan.survey.jaxpr, [_MOVING if each else frozenset() for each in may_move], EqnContext())
    if tangents.has_refs:
        return []
    unreached = [item for item, mark in marks.items() if (mark.call, mark.slot) not in tangents.reached]
    return [item for item in unreached if _is_expected(plan, item)]


def _is_expected(plan: Plan, item: Item) -> bool:
    """Variables that only a differentiation would have made weights lack nothing."""
    return item.layouts[0].record.mark.slot in item.node.values and plan.expects_adjoint(item.node)


@dataclasses.dataclass(frozen=True)
class _Awaited:
    """The adjoints that wait for a gradient outside. Equal ones let a second trace use the compiled first."""

    plan: Plan = dataclasses.field(compare=False, repr=False)
    adjoints: tuple[tuple[Node, str], ...] = dataclasses.field(compare=False, repr=False)
    paths: tuple[str, ...]


def _awaited(plan: Plan) -> _Awaited | None:
    adjoints = (*((item.node, item.attribute) for item in plan.items if item.deferred), *plan.skipped_outside)
    return _Awaited(plan, adjoints, tuple(node.path for node, _ in adjoints)) if adjoints else None


def warn_if_differentiated(plan: Plan, inputs: Sequence[Value]) -> None:
    """Of the adjoints that the gradient will not send."""
    if awaited := _awaited(plan):
        indices = tuple(index for index, value in enumerate(inputs) if is_inexact(jax.typeof(value)))
        with hidden():
            _if_differentiated_p.bind(*(settled(inputs[index]) for index in indices), awaited=awaited, indices=indices)


def warn_unless_differentiated(plan: Plan, results: Sequence[Value]) -> None:
    """Of all the adjoints that wait for a gradient, if the user has asked for adjoints."""
    if plan.query.insists_on_adjoints and (awaited := _awaited(plan)):
        with hidden():
            inexact = [settled(result) for result in results if is_inexact(jax.typeof(result))]
            reasons = dict.fromkeys(awaited.adjoints, skip_reasons.NO_OUTER_GRADIENT)
            _warning_p.bind(*inexact, message=_message(plan, reasons))


@custom_calls.classic_custom_calls()
def warn_if_unused(plan: Plan, item: Item, leaves: Sequence[Value]) -> list[Value]:
    """`leaves`, except that a backward pass which reaches none of their tangents warns of the item."""
    inexact = [index for index, leaf in enumerate(leaves) if is_inexact(jax.typeof(leaf))]
    if not _is_expected(plan, item):
        return list(leaves)
    message = _message(plan, {(item.node, item.attribute): skip_reasons.UNUSED_OUTSIDE})

    def jvp(primals: Sequence[Value], tangents: Sequence[Any]) -> tuple[list[Value], list[Any]]:
        moving = [index for index, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero]
        watched = _if_unused_p.bind(*(tangents[index] for index in moving), message=message) if moving else []
        return list(primals), replaced(tangents, moving, watched)

    identity = jax.custom_jvp(lambda *values: list(values))
    identity.defjvp(jvp, symbolic_zeros=True)
    return replaced(leaves, inexact, identity(*(leaves[index] for index in inexact)))


def warn_of_all_within(body: Jaxpr) -> None:
    """For a body that the backward pass leaves out."""
    for eqn, _ in equations_within(body):
        if eqn.primitive is _if_unused_p:
            _warning_p.bind(**eqn.params)


def _message(plan: Plan, reasons: Mapping[tuple[Node, str], str]) -> str:
    skipped: dict[Node, dict[str, str]] = defaultdict(dict)
    for (node, attribute), reason in reasons.items():
        skipped[node][attribute] = reason
    return describe_skipped(plan.query, skipped)


def _leave_warning(tangents: Sequence[Any], *, awaited: _Awaited, indices: tuple[int, ...]) -> None:
    moving = {index for index, tangent in zip(indices, tangents, strict=True) if type(tangent) is not ad.Zero}
    frozen = {(item.node, item.attribute): skip_reasons.FROZEN_OUTSIDE for item in _frozen(awaited.plan, moving)}
    if reasons := awaited.plan.skipped_outside | frozen:
        _warning_p.bind(message=_message(awaited.plan, reasons))  # It reads nothing, so no differentiation removes it.


def _silent(*_: object, **params: object) -> None:
    pass


def _primitive(name: str, *, on_evaluation: Callable[..., None], on_differentiation: Callable[..., None]) -> Primitive:
    """A primitive without results. Both functions take its parameters, and the second takes the tangents first."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    def evaluate(*_: object, **params: object) -> list[Any]:
        on_evaluation(**params)
        return []

    def jvp(primals: Sequence[Value], tangents: Sequence[Any], **params: object) -> tuple[list[Any], list[Any]]:
        on_differentiation(tangents, **params)
        return [], []

    def vmap(axis: object, arrays: Sequence[Value], dims: object, **params: object) -> tuple[list[Any], list[Any]]:
        return primitive.bind(*arrays, **params), []

    primitive.def_impl(evaluate)
    primitive.def_effectful_abstract_eval(lambda *_, **params: ([], {tap_effect}))
    mlir.register_lowering(primitive, evaluate, cacheable=False)
    ad.primitive_jvps[primitive] = jvp
    batching.fancy_primitive_batchers[primitive] = vmap
    return primitive


_if_differentiated_p = _primitive("jaxtap_if_gradient", on_evaluation=_silent, on_differentiation=_leave_warning)
_warning_p = _primitive("jaxtap_warning", on_evaluation=warn, on_differentiation=_silent)


def _if_unused_transpose(cotangents: Sequence[Any], *tangents: Any, message: str) -> list[Any]:
    if all(type(cotangent) is ad.Zero for cotangent in cotangents):
        _warning_p.bind(message=message)
    pairs = zip(cotangents, tangents, strict=True)
    return [cotangent if ad.is_undefined_primal(tangent) else None for cotangent, tangent in pairs]


def _if_unused_dce(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn]:
    """It keeps no unused tangent alive, since that could bring a NaN into the gradient, as zero times infinity."""
    eqn = rest[-1]
    invars, outvars = (list(itertools.compress(each, used)) for each in (eqn.invars, eqn.outvars))
    return used, eqn.replace(primitive=eqn.primitive if invars else _warning_p, invars=invars, outvars=outvars)


# An identity on tangents. Without its effect, JAX would drop it with all else that the result does not need.
_if_unused_p = Primitive("jaxtap_if_unused")
_if_unused_p.multiple_results = True
_if_unused_p.def_impl(lambda *tangents, message: list(tangents))
_if_unused_p.def_effectful_abstract_eval(lambda *avals, message: (list(avals), {tap_effect}))
mlir.register_lowering(_if_unused_p, lambda _, *tangents, message: list(tangents))
ad.primitive_jvps[_if_unused_p] = lambda primals, tangents, **params: (_if_unused_p.bind(*primals, **params), tangents)
ad.primitive_transposes[_if_unused_p] = _if_unused_transpose
batching.fancy_primitive_batchers[_if_unused_p] = lambda _, xs, dims, **params: (_if_unused_p.bind(*xs, **params), dims)
pe.dce_rules[_if_unused_p] = _if_unused_dce
