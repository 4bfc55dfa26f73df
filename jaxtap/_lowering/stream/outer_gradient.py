"""Warns of the adjoints that a stream lacks, where that depends on a gradient outside it.

The wrapper cannot know of one: `jax.jit(stream(f))` is traced once, and may then be called or given to `jax.grad`. So
the program gets two primitives, which any differentiation removes. One reads the results, and warns if it is still
there when the program is compiled or run. The other reads the inputs, and leaves such a warning behind for the adjoints
that the gradient will not send. It cannot warn at once, since a `scan` differentiates its body on trial, before it
knows that the carry has a tangent.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxtap._errors import warn
from jaxtap._jax import compat
from jaxtap._jaxpr.constructs import Construct, Kind
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._jaxpr.interpreter import Value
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

_MOVING = frozenset({True})


class _Tangents(Flow[bool]):
    """Finds the marks that a differentiation may reach, among those of some calls and slots."""

    def __init__(self, tapped: set[tuple[Call, str]]) -> None:
        self.tapped = tapped
        self.reached: set[tuple[Call, str]] = set()
        self.has_refs = False  # A tangent that passes through a ref or a hijax value is not followed.

    def enters(self, construct: Construct) -> bool:
        return construct.kind not in (Kind.OPAQUE, Kind.CUSTOM)  # A rule may give a step function a slope.

    def through_primitive(
        self, eqn: JaxprEqn, operands: list[frozenset[bool]], eqn_context: EqnContext
    ) -> frozenset[bool]:
        self.has_refs |= not all(isinstance(atom.aval, ShapedArray) for atom in (*eqn.invars, *eqn.outvars))
        return frozenset() if eqn.primitive is STOP_GRADIENT else _MOVING

    def at_mark(self, eqn: JaxprEqn, operands: list[frozenset[bool]], eqn_context: EqnContext) -> None:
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
    # Variables that only a differentiation would have made weights lack nothing.
    return [item for item in unreached if marks[item].slot in item.node.values and plan.expects_adjoint(item.node)]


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
    compat.define_single_run(primitive, is_in_recomputation=True)  # That is the run which `remat` differentiates.
    return primitive


_if_differentiated_p = _primitive("jaxtap_if_gradient", on_evaluation=_silent, on_differentiation=_leave_warning)
_warning_p = _primitive("jaxtap_warning", on_evaluation=warn, on_differentiation=_silent)
