"""The two primitives that make a site, and how JAX's transformations carry them along.

A *gate* is an identity on a site's value. Edits happen there, and its transpose is where the adjoint passes.
A *record* follows each gate. It has no result, and an effect keeps it in the forward pass, once, under any
transformation. Captures and events are made from records. Both vanish when a program is lowered.

    b = gate a; record b        in the forward pass
    g = gate h; record g        what `jax.grad` makes of that gate in the backward pass, where `h` is the adjoint of `b`
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxtap._jax import compat
from jaxtap._jaxpr.effect import stay_in_loop, tap_effect
from jaxtap._jaxpr.interpreter import replaced
from jaxtap._marking import skip_reasons
from jaxtap._marking.labels import Call
from jaxtap._trees import Template, is_inexact, one_or_tuple

# For each enclosing `vmap`, outermost first: the axis of an operand that it maps, or `None`.
BatchDims = tuple[int | None, ...]
# For each enclosing `vmap`, outermost first: whether an array has a leading axis for it.
IsBatched = tuple[bool, ...]


def batched_by(batch_dims: BatchDims) -> IsBatched:
    return tuple(axis is not None for axis in batch_dims)


def union(count: int, is_batched: Sequence[IsBatched]) -> IsBatched:
    return tuple(any(each[level] for each in is_batched) for level in range(count))


@dataclasses.dataclass(frozen=True, eq=False)
class MarkParams:
    """What a mark's operands are. They are the leaves in `present`, then the guards, then perhaps a probe."""

    call: Call
    slot: str  # "intermediates", "inputs", "carries", "weights" or "variables"
    template: Template
    avals: tuple[Any, ...]  # Of every leaf, as one `vmap` lane sees it.
    present: tuple[int, ...]
    batch_dims: tuple[BatchDims, ...]  # Of each present leaf, then of each guard.
    sizes: tuple[int | None, ...] = ()  # Of each `vmap`; `None` if it was applied before the mark was made.
    names: tuple[Any, ...] = ()  # The `axis_name` of each that has a size.
    # An "alias" gate only gives a function's arguments variables of their own. A "request" record asks the
    # annotator for a gate, since a function's result cannot be replaced as it returns. `weights.py` explains
    # "opening", `derived.py` "derived", and `batch_dims_first.py` "front".
    phase: Literal["value", "tangent", "adjoint", "alias", "request", "opening", "derived", "front"] = "value"
    gated: tuple[int, ...] = ()  # The leaves that pass the gate, or in the later phases that had a tangent.
    problem: str | None = None  # Why the operands cannot be used.
    caveat: str | None = None  # What they lack.
    # The leaves that no gate can have: a function's arguments or results that others hold too, and some weights.
    borrowed: tuple[int, ...] = ()
    constants: tuple[tuple[int, Any], ...] = ()  # The leaves that are Python numbers.
    spmd: bool = False  # Whether a `vmap` with `spmd_axis_name` encloses it.
    instance: int | None = None  # Tells apart the calls of a jaxpr that is evaluated several times.
    times_linearized: int = 0  # How often linearization has put it on the primal side.

    @property
    def has_guards(self) -> bool:
        return len(self.batch_dims) > len(self.present)

    def guards_batched(self) -> IsBatched:
        """The `vmap`s that batch any of the guards."""
        return union(len(self.sizes), [batched_by(batch_dims) for batch_dims in self.batch_dims[len(self.present) :]])

    def batched_with_guards(self) -> tuple[IsBatched, ...]:
        """The `vmap`s for which each present leaf is captured with an axis: a mask gives it the lanes that it lacks."""
        batch_dims = self.batch_dims[: len(self.present)]
        return tuple(union(len(self.sizes), [batched_by(each), self.guards_batched()]) for each in batch_dims)

    def replace(self, **changes: Any) -> MarkParams:
        return dataclasses.replace(self, **changes)

    def lacking(self, reason: str) -> MarkParams:
        """The parameters for a value with a part that cannot be captured, such as a ref or a hijax value."""
        return self.replace(caveat=reason) if self.present else self.replace(problem=reason)

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Leaves, guards and probes."""
        leaves, end = len(self.present), len(self.batch_dims)
        return list(operands[:leaves]), list(operands[leaves:end]), list(operands[end:])

    def keep(self, indices: Sequence[int], **changes: Any) -> MarkParams:
        """The parameters for some of the present leaves."""
        batch_dims = tuple(self.batch_dims[i] for i in indices) + self.batch_dims[len(self.present) :]
        return self.replace(present=tuple(self.present[i] for i in indices), batch_dims=batch_dims, **changes)

    def __repr__(self) -> str:
        return f"{self.call.name}:{self.slot}:{self.phase}"


gate_p = Primitive("jaxtap_gate")
record_p = Primitive("jaxtap_record")
gate_p.multiple_results = record_p.multiple_results = True


def is_mark(eqn: JaxprEqn) -> bool:
    return eqn.primitive is gate_p or eqn.primitive is record_p


def record(mark: MarkParams, operands: Sequence[Any]) -> None:
    # Without an operand, partial evaluation could not be made to leave a record in its loop.
    with compat.staging_constants():
        record_p.bind(*(operands or [True]), mark=mark)


def insert(mark: MarkParams, leaves: Sequence[Any], guards: Sequence[Any] = ()) -> list[Any]:
    """Passes the leaves in `mark.gated` through a gate, and records all of them."""
    leaves = list(leaves)
    if mark.gated:
        passed = gate_p.bind(*(leaves[i] for i in mark.gated), *guards, mark=mark.keep(mark.gated))
        leaves = replaced(leaves, mark.gated, passed)
    record(mark, [*leaves, *guards])
    return leaves


def new_mark(
    call: Call, slot: str, leaves: Sequence[Any], template: Template | None = None, vmaps: int = 0
) -> MarkParams:
    """The parameters for a whole value, which `vmaps` enclosing `vmap`s have batched already."""
    every, unknown = tuple(range(len(leaves))), (None,) * vmaps
    template = template.emptied() if template else one_or_tuple(len(leaves))
    avals = tuple(map(jax.typeof, leaves))
    return MarkParams(call, slot, template, avals, every, (unknown,) * len(leaves), unknown, gated=every)


def lone_gate(call: Call, value: Any, phase: Literal["alias", "front"]) -> Any:
    """A gate that no record follows."""
    return gate_p.bind(value, mark=new_mark(call, "inputs", [value]).replace(phase=phase))[0]


def _identity(*operands: Any, mark: MarkParams) -> list[Any]:
    return list(operands[: len(mark.present)])


gate_p.def_impl(_identity)
gate_p.def_abstract_eval(_identity)
mlir.register_lowering(gate_p, lambda _, *operands, mark: _identity(*operands, mark=mark))
record_p.def_impl(lambda *_, mark: [])
record_p.def_effectful_abstract_eval(lambda *_, mark: ([], {tap_effect}))
mlir.register_lowering(record_p, lambda *_, mark: [])


def _gate_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, mark: MarkParams) -> tuple[list[Any], list[Any]]:
    """Marks the tangents too. A probe with a tangent puts every leaf on the backward path."""
    leaves, guards, _ = mark.split(primals)
    dots, _, probe = mark.split(tangents)
    probe = [dot for dot in probe if type(dot) is not ad.Zero]
    if mark.phase != "value":
        return gate_p.bind(*primals, mark=mark), dots
    outputs = gate_p.bind(*([*leaves, *guards] if probe else primals), mark=mark)
    active = [
        i for i, dot in enumerate(dots) if is_inexact(jax.typeof(leaves[i])) and (probe or type(dot) is not ad.Zero)
    ]
    if not active:
        return outputs, dots
    tangent_mark = mark.keep(active, phase="tangent", constants=(), gated=tuple(mark.present[i] for i in active))
    marked = gate_p.bind(*(ad.instantiate_zeros(dots[i]) for i in active), *guards, *probe, mark=tangent_mark)
    return outputs, replaced(dots, active, marked)


def _gate_transpose(cotangents: Sequence[Any], *operands: Any, mark: MarkParams) -> list[Any]:
    leaves, guards, _ = mark.split(operands)
    reached = [i for i, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]
    if mark.phase == "tangent" and reached:
        adjoint_mark = mark.keep(reached, phase="adjoint")
        adjoints = gate_p.bind(*(cotangents[i] for i in reached), *guards, mark=adjoint_mark)
        record(adjoint_mark, [*adjoints, *guards])
        cotangents = replaced(cotangents, reached, adjoints)
    linear = [ct if ad.is_undefined_primal(leaf) else None for leaf, ct in zip(leaves, cotangents, strict=True)]
    return linear + [None] * (len(operands) - len(leaves))


ad.primitive_jvps[gate_p] = _gate_jvp
ad.primitive_transposes[gate_p] = _gate_transpose
ad.primitive_jvps[record_p] = lambda primals, _, *, mark: (record_p.bind(*primals, mark=mark), [])
ad.primitive_transposes[record_p] = lambda _, *operands, mark: [None] * len(operands)


def _batched(mark: MarkParams, vmap: Any, dims: Sequence[int | None]) -> MarkParams:
    def shifted(batch_dims: BatchDims, dim: int | None) -> BatchDims:
        return dim, *(axis if axis is None or dim is None else axis + (axis >= dim) for axis in batch_dims)

    batch_dims, spmd = tuple(map(shifted, mark.batch_dims, dims)), mark.spmd or vmap.spmd_name is not None
    return mark.replace(
        batch_dims=batch_dims, sizes=(vmap.size, *mark.sizes), names=(vmap.name, *mark.names), spmd=spmd
    )


def _gate_vmap(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, mark: MarkParams) -> tuple[Any, Any]:
    if mark.phase == "front":
        [value], [dim] = operands, dims
        return ([value], [None]) if dim is None else ([batching.bdim_at_front(value, dim, axis.size)], [0])
    return gate_p.bind(*operands, mark=_batched(mark, axis, dims)), dims[: len(mark.present)]


def _record_vmap(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, mark: MarkParams
) -> tuple[Any, Any]:
    return record_p.bind(*operands, mark=_batched(mark, axis, dims)), []


batching.fancy_primitive_batchers[gate_p] = _gate_vmap
batching.fancy_primitive_batchers[record_p] = _record_vmap


def _gate_partial_eval(trace: Any, *operands: Any, mark: MarkParams) -> list[Any]:
    """Splits a gate, so that one unknown leaf does not make the others unknown."""
    leaves, guards, probes = mark.split([trace.to_jaxpr_tracer(operand) for operand in operands])
    known = [i for i, leaf in enumerate(leaves) if leaf.is_known()]
    if mark.phase == "tangent" or len(known) in (0, len(leaves)):
        return trace.default_process_primitive(gate_p, operands, {"mark": mark})
    for part in (known, [i for i in range(len(leaves)) if i not in known]):
        part_operands = [*(leaves[i] for i in part), *guards, *probes]
        passed = trace.default_process_primitive(gate_p, part_operands, {"mark": mark.keep(part)})
        leaves = replaced(leaves, part, passed)
    return leaves


def _record_partial_eval(trace: Any, *operands: Any, mark: MarkParams) -> list[Any]:
    tracers = [trace.to_jaxpr_tracer(operand) for operand in operands]
    if compat.is_hoisting():
        return stay_in_loop(trace, record_p, tracers, {"mark": mark})
    if all(tracer.is_known() for tracer in tracers):
        mark = mark.replace(times_linearized=mark.times_linearized + 1)
    else:
        tracers, mark = [True], mark.replace(present=(), batch_dims=(), problem=skip_reasons.DEPENDS_ON_TANGENTS)
    return trace.default_process_primitive(record_p, tracers, {"mark": mark})


pe.custom_partial_eval_rules[gate_p] = _gate_partial_eval
pe.custom_partial_eval_rules[record_p] = _record_partial_eval


def _gate_dce(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drops unused leaves. One that stayed could bring a NaN into a gradient, as zero times infinity."""
    eqn = rest[-1]
    kept = [i for i, is_used in enumerate(used) if is_used]
    used_operands = used + [bool(kept)] * (len(eqn.invars) - len(used))
    if len(kept) in (0, len(used)):
        return used_operands, eqn if kept else None
    invars = [var for var, is_used in zip(eqn.invars, used_operands, strict=True) if is_used]
    params = {"mark": eqn.params["mark"].keep(kept)}
    return used_operands, eqn.replace(invars=invars, outvars=[eqn.outvars[i] for i in kept], params=params)


pe.dce_rules[gate_p] = _gate_dce
