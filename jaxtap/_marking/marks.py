"""The two primitives that make a site, and how JAX's transformations carry them along.

A *gate* is an identity on a site's value. Edits happen there, and its transpose is where the adjoint passes.
A *record* follows each gate. It has no result, and an effect keeps it in the forward pass, once, under any
transformation. Captures and events are made from records. Both vanish when a program is lowered.

    b = gate a; record b        in the forward pass
    g = gate h; record g        what `jax.grad` makes of that gate in the backward pass, where `h` is the adjoint of `b`

On request there are two more. The gate on a tangent takes `b` as an operand, so that JAX saves or recomputes it as it
does any residual, and the adjoint's record is `record g b`. And the JVP of `record b` also records the tangent of `b`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxtap._jax import compat
from jaxtap._jax.origins import Operation
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._jaxpr.interpreter import replaced
from jaxtap._marking import session, skip_reasons
from jaxtap._marking.labels import Call
from jaxtap._trees import Template, changed, is_inexact, one_or_tuple

# For each enclosing `vmap`, outermost first: the axis of an operand that it maps, or `None`.
BatchDims = tuple[int | None, ...]
# For each enclosing `vmap`, outermost first: whether an array has a leading axis for it.
IsBatched = tuple[bool, ...]


def batched_by(batch_dims: BatchDims) -> IsBatched:
    return tuple(axis is not None for axis in batch_dims)


def union(count: int, is_batched: Sequence[IsBatched]) -> IsBatched:
    return tuple(any(each[level] for each in is_batched) for level in range(count))


@dataclasses.dataclass(eq=False)
class Draft:
    """What is learnt about a mark only after it has been bound. `drafts.py` applies it."""

    is_in_pieces: bool = False  # Whether each leaf has a gate of its own, to be joined with the others.
    is_complete: bool = False
    is_dropped: bool = False  # Whether the mark goes altogether.
    places: dict[int, int] = dataclasses.field(default_factory=dict)  # From each leaf that stays, to its final index.
    ungated: Collection[int] = ()  # The leaves that stay in the record, but not in the gate.
    changes: dict[str, Any] = dataclasses.field(default_factory=dict)  # To the other fields of the mark.
    with_tangents: set[int] = dataclasses.field(default_factory=set)

    def complete(self, places: dict[int, int], *, ungated: Collection[int] = (), **changes: Any) -> None:
        self.is_complete, self.places, self.ungated, self.changes = True, places, ungated, changes
        self.is_dropped = False

    def drop(self) -> None:
        self.complete({})
        self.is_dropped = True


@dataclasses.dataclass(frozen=True, eq=False)
class MarkParams:
    """What a mark's operands are: the leaves in `present`, the guards, the steps, perhaps a probe, and `values`.

    In `scan(lambda c, x: (c, tap(w, "w")), ...)` the tap does not depend on the step, so differentiation would hoist it
    out of the loop, and it would get one row instead of one for each step. So each mark takes the index of each scan
    around it as an operand. Those are its *steps*.
    """

    call: Call
    slot: str  # "intermediates", "inputs", "carries", "weights" or "variables"
    template: Template
    avals: tuple[Any, ...]  # Of every leaf, as one `vmap` lane sees it.
    present: tuple[int, ...]
    batch_dims: tuple[BatchDims, ...]  # Of each present leaf, then of each guard.
    sizes: tuple[int | None, ...] = ()  # Of each `vmap`; `None` if it was applied before the mark was made.
    names: tuple[Any, ...] = ()  # The `axis_name` of each that has a size.
    # The first three are a site's marks. The marker makes those from a "request" record, and from the "opening" of a
    # module's weights or of a scope's inputs. An "alias" gate only makes a second object of an array. A "step" gate is
    # for `invariant_calls.py`, a "front" gate for `batch_dims_first.py`, and an "edit" gate is from `in_place_of`.
    phase: Literal["value", "tangent", "adjoint", "request", "opening", "alias", "step", "front", "edit"] = "value"
    gated: tuple[int, ...] = ()  # The leaves that pass the gate, or in the later phases that had a tangent.
    problem: str | None = None  # Why the operands cannot be used.
    caveat: str | None = None  # What they lack.
    # The arrays that no gate can have, since other code holds them too and its uses cannot be told from the site's.
    borrowed: tuple[int, ...] = ()
    constants: tuple[tuple[int, Any], ...] = ()  # The leaves that are Python numbers or NumPy arrays.
    provisional: tuple[int, ...] = ()  # The leaves that are a module's weights only if it computes with them.
    optional: tuple[int, ...] = ()  # Those that are only if they are differentiated.
    spmd: bool = False  # Whether a `vmap` with `spmd_axis_name` encloses it.
    instance: int | None = None  # Tells apart the calls of a jaxpr that is evaluated several times.
    # For a tangent or an adjoint: the leaves whose values are the last operands, each with its batch axes.
    values: tuple[tuple[int, BatchDims], ...] = ()
    times_linearized: int = 0  # How often linearization has put it on the primal side.
    draft: Draft | None = None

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

    def unbatched_results(self) -> list[int]:
        """For a site's value within a `vmap`: the operands that it does not batch, which may leave by a side effect."""
        is_result = self.slot == "intermediates" and self.phase == "value" and self.sizes
        batch_dims = self.batch_dims[: len(self.present)] if is_result else ()
        return [index for index, each in enumerate(batch_dims) if not any(batched_by(each))]

    def replace(self, **changes: Any) -> MarkParams:
        return changed(self, **changes)

    def lacking(self, reason: str) -> MarkParams:
        """The parameters for a value with a part that cannot be captured, such as a ref or a hijax value."""
        return self.replace(caveat=reason) if self.present else self.replace(problem=reason)

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Leaves, guards, and all the rest."""
        leaves, end = len(self.present), len(self.batch_dims)
        return list(operands[:leaves]), list(operands[leaves:end]), list(operands[end:])

    def split_values(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """All other operands, and those of `values`."""
        end = len(operands) - len(self.values)
        return list(operands[:end]), list(operands[end:])

    def leaves_in(self, operands: Sequence[Any]) -> dict[int, tuple[Any, BatchDims]]:
        """Each present leaf, with its batch axes."""
        return dict(zip(self.present, zip(operands, self.batch_dims, strict=False), strict=False))

    def values_in(self, operands: Sequence[Any]) -> dict[int, tuple[Any, BatchDims]]:
        """As `leaves_in`, for the leaves of the site's value, whatever the phase."""
        if self.phase == "value":
            return self.leaves_in(operands)
        pairs = zip(self.values, self.split_values(operands)[1], strict=True)
        return {leaf: (value, batch_dims) for (leaf, batch_dims), value in pairs}

    def with_values(self, values: Mapping[int, tuple[Any, BatchDims]]) -> tuple[MarkParams, list[Any]]:
        """The parameters for a mark that holds these values and no others, and its last operands."""
        mark = self.replace(values=tuple((leaf, batch_dims) for leaf, (_, batch_dims) in values.items()))
        return mark, [value for value, _ in values.values()]

    def keep(self, indices: Sequence[int], **changes: Any) -> MarkParams:
        """The parameters for some of the present leaves."""
        batch_dims = tuple(self.batch_dims[i] for i in indices) + self.batch_dims[len(self.present) :]
        return self.replace(present=tuple(self.present[i] for i in indices), batch_dims=batch_dims, **changes)

    def __repr__(self) -> str:
        return f"{self.call.name}:{self.slot}:{self.phase}"


gate_p = Primitive("jaxtap_gate")
record_p = Primitive("jaxtap_record")
gate_p.multiple_results = record_p.multiple_results = True


def is_mark(operation: Operation) -> bool:
    return operation.primitive is gate_p or operation.primitive is record_p


def is_weights_gate(operation: Operation) -> bool:
    if operation.primitive is not gate_p:
        return False
    mark: MarkParams = operation.params["mark"]
    return mark.slot == "weights" and mark.phase == "value"


def is_of_site_value(operation: Operation) -> bool:
    """Whether a mark is for what a site returns or carries."""
    mark: MarkParams = operation.params["mark"]
    return mark.slot == mark.call.main_slot and mark.phase == "value"


def is_request(operation: Operation) -> bool:
    if operation.primitive is not record_p:
        return False
    mark: MarkParams = operation.params["mark"]
    return mark.phase == "request" or (mark.phase == "opening" and mark.draft is None)


def bind(primitive: Primitive, mark: MarkParams, operands: Sequence[Any]) -> list[Any]:
    """Under `jax.ensure_compile_time_eval` too, a mark goes into the program."""
    if not compat.is_folding_constants():
        return primitive.bind(*operands, mark=mark)
    with compat.staging_constants():
        return primitive.bind(*operands, mark=mark)


def record(mark: MarkParams, operands: Sequence[Any]) -> None:
    bind(record_p, mark, operands)


def new_mark(
    call: Call, slot: str, leaves: Sequence[Any], template: Template | None = None, vmaps: int = 0
) -> MarkParams:
    """The parameters for a whole value, which `vmaps` enclosing `vmap`s have batched already."""
    every, unknown = tuple(range(len(leaves))), (None,) * vmaps
    template = template.emptied() if template else one_or_tuple(len(leaves))
    avals = tuple(map(jax.typeof, leaves))
    return MarkParams(call, slot, template, avals, every, (unknown,) * len(leaves), unknown, gated=every)


def lone_gate(call: Call, value: Any, phase: Literal["alias", "step", "front"]) -> Any:
    """A gate that no record follows."""
    mark = new_mark(call, "inputs", [value]).replace(phase=phase)
    return gate_p.bind(value, mark=mark)[0]


def in_place_of(call: Call, old: Any, new: Any) -> Any:
    """`new`, after a gate whose last operand says which array it stands for."""
    mark = new_mark(call, "inputs", [new]).replace(phase="edit", values=((0, ()),))
    return gate_p.bind(new, old, mark=mark)[0]


def _identity(*operands: Any, mark: MarkParams) -> list[Any]:
    return list(operands[: len(mark.present)])


gate_p.def_impl(_identity)
gate_p.def_abstract_eval(_identity)
mlir.register_lowering(gate_p, lambda _, *operands, mark: _identity(*operands, mark=mark))
record_p.def_impl(lambda *_, mark: [])
record_p.def_effectful_abstract_eval(lambda *_, mark: ([], {tap_effect}))
mlir.register_lowering(record_p, lambda *_, mark: [])
compat.define_uncached_staging(gate_p)
compat.define_uncached_staging(record_p)


# The results, which of them have tangents, and the function from the operands' tangents to theirs.
_Linearized = tuple[list[Any], list[bool], Callable[[Sequence[Any]], list[Any]]]


def _gate_linearized(has_tangents: Sequence[bool], primals: Sequence[Any], *, mark: MarkParams) -> _Linearized:
    """Marks the tangents too. A probe with a tangent puts every leaf on the backward path."""
    leaves, guards, rest = mark.split(primals)
    moving, _, rest_moving = mark.split(has_tangents)
    unchanged = lambda tangents: mark.split(tangents)[0]
    if mark.phase != "value":
        return gate_p.bind(*primals, mark=mark), moving, unchanged
    probes = [index for index, value in enumerate(rest) if _is_probe(value) and rest_moving[index]]
    steps = [value for value in rest if not _is_probe(value)]
    outputs = gate_p.bind(*leaves, *guards, *(steps if probes else rest), mark=mark)
    is_probed = [bool(probes) and leaf not in mark.optional for leaf in mark.present]
    active = [i for i, leaf in enumerate(leaves) if (is_probed[i] or moving[i]) and is_inexact(jax.typeof(leaf))]
    if mark.slot == "weights" and not _needs().adjoints:  # But only an adjoint shows that an optional leaf is a weight.
        active = [i for i in active if mark.present[i] in mark.optional]
    if not active:
        return outputs, moving, unchanged
    tangent_mark = mark.keep(active, phase="tangent", constants=(), gated=tuple(mark.present[i] for i in active))
    if mark.draft is not None:
        mark.draft.with_tangents.update(tangent_mark.gated)
    values = []
    if _needs().values_with_adjoints:
        tangent_mark, values = tangent_mark.with_values(tangent_mark.leaves_in([outputs[i] for i in active]))

    def on_tangents(tangents: Sequence[Any]) -> list[Any]:
        dots, _, rest_dots = mark.split(tangents)
        operands = [*(ad.instantiate_zeros(dots[i]) for i in active), *guards, *steps, *(rest_dots[i] for i in probes)]
        return replaced(dots, active, gate_p.bind(*operands, *values, mark=tangent_mark))

    return outputs, replaced(moving, active, [True] * len(active)), on_tangents


def _gate_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, mark: MarkParams) -> tuple[list[Any], list[Any]]:
    outputs, _, on_tangents = _gate_linearized([type(dot) is not ad.Zero for dot in tangents], primals, mark=mark)
    return outputs, on_tangents(tangents)


def _needs() -> session.Needs:
    """Those of the wrapper within which JAX is differentiating."""
    sessions = session.sessions()
    return sessions[-1].needs if sessions else session.Needs()


def _is_probe(operand: Any) -> bool:
    """Tells it from a step. In a transposition it is a linear operand, which has only a type."""
    return ad.is_undefined_primal(operand) or is_inexact(jax.typeof(operand))


def _gate_transpose(cotangents: Sequence[Any], *operands: Any, mark: MarkParams) -> list[Any]:
    others, values = mark.split_values(operands)
    leaves, guards, rest = mark.split(others)
    reached = [i for i, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]
    if mark.phase == "tangent" and reached:
        adjoint_mark = mark.keep(reached, phase="adjoint")
        steps = [value for value in rest if not _is_probe(value)]
        gate_mark = adjoint_mark.replace(values=()) if values else adjoint_mark
        adjoints = gate_p.bind(*(cotangents[i] for i in reached), *guards, mark=gate_mark)
        if any(map(ad.is_undefined_primal, values)):  # The site lies in a linear function that is being transposed.
            adjoint_mark, values = gate_mark, []
        record(adjoint_mark, [*adjoints, *guards, *steps, *values])
        cotangents = replaced(cotangents, reached, adjoints)
    linear = [ct if ad.is_undefined_primal(leaf) else None for leaf, ct in zip(leaves, cotangents, strict=True)]
    return linear + [None] * (len(operands) - len(leaves))


def _record_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, mark: MarkParams) -> tuple[list[Any], list[Any]]:
    """Among nested differentiations, the outermost records its tangent first."""
    record_p.bind(*primals, mark=mark)
    if mark.phase != "value" or mark.slot != "intermediates" or not _needs().tangents:
        return [], []
    leaves, guards, steps = mark.split(primals)
    inexact = [i for i, leaf in enumerate(leaves) if is_inexact(jax.typeof(leaf))]
    if active := [i for i in inexact if type(tangents[i]) is not ad.Zero]:
        tangent_mark = mark.keep(active, phase="tangent", constants=(), gated=tuple(mark.present[i] for i in inexact))
        record_p.bind(*(tangents[i] for i in active), *guards, *steps, mark=tangent_mark)
    return [], []


def _record_linearized(has_tangents: Sequence[bool], primals: Sequence[Any], *, mark: MarkParams) -> _Linearized:
    record_p.bind(*primals, mark=mark.replace(times_linearized=mark.times_linearized + 1))
    return [], [], lambda tangents: []


compat.define_linearization(gate_p, _gate_linearized)
compat.define_linearization(record_p, _record_linearized)
ad.primitive_jvps[gate_p] = _gate_jvp
ad.primitive_transposes[gate_p] = _gate_transpose
ad.primitive_jvps[record_p] = _record_jvp
ad.primitive_transposes[record_p] = lambda _, *operands, mark: [None] * len(operands)


def _batched(mark: MarkParams, vmap: Any, dims: Sequence[int | None]) -> MarkParams:
    def shifted(batch_dims: BatchDims, dim: int | None) -> BatchDims:
        return dim, *(axis if axis is None or dim is None else axis + (axis >= dim) for axis in batch_dims)

    values = zip(mark.values, mark.split_values(dims)[1], strict=True)
    return mark.replace(
        batch_dims=tuple(map(shifted, mark.batch_dims, dims)),
        values=tuple((leaf, shifted(batch_dims, dim)) for (leaf, batch_dims), dim in values),
        sizes=(vmap.size, *mark.sizes),
        names=(vmap.name, *mark.names),
        spmd=mark.spmd or vmap.spmd_name is not None,
    )


def _gate_vmap(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, mark: MarkParams) -> tuple[Any, Any]:
    if mark.phase == "front":
        [value], [dim] = operands, dims
        return ([value], [None]) if dim is None else ([batching.bdim_at_front(value, dim, axis.size)], [0])
    if mark.phase == "edit" and dims[0] is not None and dims[-1] is not None:  # The new array gets the old's layout.
        operands, dims = [jax.numpy.moveaxis(operands[0], dims[0], dims[-1]), *operands[1:]], [dims[-1], *dims[1:]]
    return gate_p.bind(*operands, mark=_batched(mark, axis, dims)), dims[: len(mark.present)]


def _record_vmap(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, mark: MarkParams
) -> tuple[Any, Any]:
    return record_p.bind(*operands, mark=_batched(mark, axis, dims)), []


batching.fancy_primitive_batchers[gate_p] = _gate_vmap
batching.fancy_primitive_batchers[record_p] = _record_vmap


def _gate_partial_eval(trace: Any, *operands: Any, mark: MarkParams) -> list[Any]:
    """Splits a gate, so that neither an unknown leaf nor an unknown step makes the other leaves unknown."""
    leaves, guards, rest = mark.split([trace.to_jaxpr_tracer(operand) for operand in operands])
    known = [i for i, leaf in enumerate(leaves) if leaf.is_known()]
    if mark.phase in ("tangent", "edit") or not known:
        return trace.default_process_primitive(gate_p, operands, {"mark": mark})
    unknown = [i for i in range(len(leaves)) if i not in known]
    known_rest = [operand for operand in rest if operand.is_known()]
    for part, part_rest in ((known, known_rest), (unknown, rest)):
        if part:
            part_operands = [*(leaves[i] for i in part), *guards, *part_rest]
            passed = trace.default_process_primitive(gate_p, part_operands, {"mark": mark.keep(part)})
            leaves = replaced(leaves, part, passed)
    return leaves


def _record_partial_eval(trace: Any, *operands: Any, mark: MarkParams) -> list[Any]:
    """With an unknown step, JAX is hoisting a scan's invariants. Otherwise it is splitting off tangents."""
    tracers = [trace.to_jaxpr_tracer(operand) for operand in operands]
    steps = mark.split(mark.split_values(tracers)[0])[2]
    if all(tracer.is_known() for tracer in tracers):
        mark = mark.replace(times_linearized=mark.times_linearized + 1)
    elif all(step.is_known() for step in steps):
        if mark.phase == "tangent":  # It is that of a linearization, which computes none.
            return []
        tracers = steps
        mark = mark.replace(present=(), batch_dims=(), values=(), draft=None, problem=skip_reasons.DEPENDS_ON_TANGENTS)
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
