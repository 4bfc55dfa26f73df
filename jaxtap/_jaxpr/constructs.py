"""What jaxtap knows about each of JAX's primitives that holds a jaxpr, as plain data.

The other files ask `construct_of(eqn)` and never test a primitive. For

    _, ys = jax.lax.scan(lambda carry, x: (carry + w * x, carry), 0.0, xs)

it gives the kind `SCAN`, one body, 1 constant and 1 carried operand, and an axis of `len(xs)` rows. `rules.py` has
the way to rebuild each kind around other bodies. Any primitive that is not in the table is `OPAQUE` if a jaxpr can be
found in its parameters, and the sites in that are reported as skipped.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import DebugInfo, JaxprEqn, Primitive, primitives

from jaxtap._jax import compat, custom_calls, origins
from jaxtap._jax.compat import Jaxpr
from jaxtap._jax.origins import Operation


class Kind(enum.StrEnum):
    PLAIN = enum.auto()  # It holds no jaxpr.
    TAG = enum.auto()
    JIT = enum.auto()
    CALL = enum.auto()
    REMAT = enum.auto()
    CUSTOM = enum.auto()  # A function with a custom derivative.
    BRANCH = enum.auto()
    SCAN = enum.auto()
    WHILE = enum.auto()
    SHARD_MAP = enum.auto()
    OPAQUE = enum.auto()
    VMAP = enum.auto()  # Leaves no equation, but adds an axis as the loops do.


CALLS = (Kind.JIT, Kind.CALL, Kind.REMAT)  # Each runs one body once, with the equation's operands and results.
LOOPS = (Kind.SCAN, Kind.WHILE)


class Axis(NamedTuple):
    """Something that adds a leading axis to the values within it."""

    kind: Kind
    size: int | None = None
    mesh_axes: tuple[tuple[str, int], ...] = ()
    key: int = 0  # Tells one `vmap` from another, also in the backward pass.


class Mapped(NamedTuple):
    """What a `shard_map` maps over."""

    mesh: Any
    axes: tuple[str, ...]
    manual_axes: frozenset[str]  # These may include some that are mapped already.
    check_vma: bool

    def apply(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        options = {"mesh": self.mesh, "axis_names": self.manual_axes, "check_vma": self.check_vma}
        return jax.shard_map(fn, in_specs=in_specs, out_specs=out_specs, **options)


class Solver(NamedTuple):
    """The body that an implicit solver runs in the forward pass. Its others serve only for derivatives."""

    body: Jaxpr
    operands: tuple[int, ...]
    is_linear: bool = False


@dataclasses.dataclass(slots=True)
class Construct:
    kind: Kind
    name: str  # That of the function that it calls, else that of its primitive. For a tag, the tag's.
    bodies: tuple[Jaxpr, ...] = ()  # For a `while`: the body, then the condition.
    # The operands come in this order, followed by the rest.
    condition_consts: int = 0
    consts: int = 0
    carried: int = 0
    donated: tuple[bool, ...] = ()  # For a `jit`: a flag for each operand.
    axis: Axis | None = None
    is_reversed: bool = False
    is_inline: bool = False  # A `jit` for which other releases of JAX leave no equation.
    is_if_else: bool = False  # `lax.cond` stores its branches in the opposite order of their tracing.
    has_user_rules: bool = False
    is_jax_function: bool = False  # Whether it calls one of JAX's own functions, which is one operation to the user.
    expands_later: bool = False  # An opaque one in whose place a transformation runs other code of the user's.
    solver: Solver | None = None
    mapped: Mapped | None = None
    # What `hijax.py` can turn it into. Until then it is opaque.
    classic_kind: Kind | None = None

    @property
    def is_batched_loop(self) -> bool:
        """Whether a `vmap` has given a `while` loop one predicate for each lane."""
        return self.kind is Kind.WHILE and getattr(compat.opened(self.bodies[1]).outvars[0].aval, "ndim", 0) > 0

    def in_call_order(self) -> list[tuple[int, Jaxpr]]:
        """The bodies with their indices, as the user's code traced them."""
        bodies = list(enumerate(self.bodies))
        return bodies[::-1] if self.is_if_else else bodies


def _jit(params: dict[str, Any]) -> Construct:
    name, donated = params["name"].lstrip("_"), params["donated_invars"]
    body, is_inline = params["jaxpr"], compat.is_inline(params)
    is_jax = origins.is_jax_function(body)
    return Construct(Kind.JIT, name, (body,), donated=donated, is_inline=is_inline, is_jax_function=is_jax)


def _call(params: dict[str, Any]) -> Construct:
    return Construct(Kind.CALL, primitives.closed_call_p.name, (params["call_jaxpr"],))


def _remat(params: dict[str, Any]) -> Construct:
    return Construct(Kind.REMAT, primitives.remat_p.name, (params["jaxpr"],))


def _function_name(body: Jaxpr) -> str:
    return compat.opened(body).debug_info.func_name.lstrip("_")


def _custom(params: dict[str, Any], rule_name: str) -> Construct:
    if "subfuns" in params:  # Python is binding it, so its function and its rules are yet to be traced.
        function, *_, rule = params["subfuns"]
        construct = _custom_function(function.debug_info, rule)
        return dataclasses.replace(construct, expands_later=compat.is_old_root(function.debug_info))
    body = params["call_jaxpr"]
    function = compat.opened(body).debug_info
    solver = Solver(body, tuple(range(len(compat.opened(body).invars)))) if compat.is_old_root(function) else None
    construct = _custom_function(function, params[rule_name])
    return dataclasses.replace(construct, bodies=(body,), consts=params["num_consts"], solver=solver)


def _custom_function(function: DebugInfo, rule: Any) -> Construct:
    is_jax = origins.describes_jax_function(function)
    # A user may also give rules to one of JAX's functions, such as `jnp.round`.
    has_user_rules = not (is_jax and origins.is_jax_rule(rule))
    return Construct(Kind.CUSTOM, function.func_name.lstrip("_"), has_user_rules=has_user_rules, is_jax_function=is_jax)


def _cond(params: dict[str, Any]) -> Construct:
    branches = tuple(params["branches"])
    is_if_else = len(branches) == 2 and compat.opened(branches[0]).debug_info.traced_for == "cond"
    return Construct(Kind.BRANCH, primitives.cond_p.name, branches, is_if_else=is_if_else)


def as_switch_branch(jaxpr: Jaxpr) -> Jaxpr:
    """A branch of `lax.cond` that has been put in the order of tracing."""
    return compat.with_body(jaxpr, debug_info=compat.opened(jaxpr).debug_info._replace(traced_for="switch"))


def _scan(params: dict[str, Any]) -> Construct:
    consts, carried = compat.scan_counts(params)
    axis = Axis(Kind.SCAN, params["length"])
    return Construct(
        Kind.SCAN, "scan", (params["jaxpr"],), consts=consts, carried=carried, axis=axis, is_reversed=params["reverse"]
    )


def _while(params: dict[str, Any]) -> Construct:
    return Construct(
        Kind.WHILE,
        "while",
        (params["body_jaxpr"], params["cond_jaxpr"]),
        condition_consts=params["cond_nconsts"],
        consts=params["body_nconsts"],
        carried=len(compat.opened(params["body_jaxpr"]).outvars),
        axis=Axis(Kind.WHILE),
    )


def _shard_map(params: dict[str, Any]) -> Construct:
    mesh = params["mesh"]
    names = [name for name in mesh.axis_names if name in params["newly_manual_axes"] and name not in mesh.manual_axes]
    sizes = [mesh.shape[name] for name in names]
    axis = Axis(Kind.SHARD_MAP, math.prod(sizes), tuple(zip(names, sizes, strict=True)))
    mapped = Mapped(mesh, tuple(names), params["newly_manual_axes"], params["check_vma"])
    return Construct(Kind.SHARD_MAP, compat.shard_map_p.name, (params["jaxpr"],), axis=axis, mapped=mapped)


def _linear_solve(params: dict[str, Any]) -> Construct:
    jaxprs, lengths = params["jaxprs"], params["const_lengths"]
    first, unknowns = lengths.matvec + lengths.vecmat, len(jaxprs.matvec.out_avals)
    operands = (*range(first, first + lengths.solve), *range(sum(lengths), sum(lengths) + unknowns))
    solver = Solver(jaxprs.solve, operands, is_linear=True)
    return Construct(Kind.OPAQUE, primitives.linear_solve_p.name, _jaxprs_in(jaxprs), solver=solver)


def _custom_vmap(params: dict[str, Any]) -> Construct:
    return Construct(Kind.OPAQUE, compat.custom_vmap_p.name, (params["call"],), expands_later=True)


def _forward_rule(params: dict[str, Any]) -> Construct:
    return Construct(Kind.CALL, compat.forward_rule_p.name, (params["fwd_jaxpr"],))


def _hijax(params: dict[str, Any]) -> Construct:
    """JAX is moving its constructs behind one primitive, whose parameter is an object of a class for each."""
    primitive = params["_prim"]
    kind, bodies = type(primitive), _jaxprs_in(primitive.params.values())
    if kind is compat.HiName:
        return Construct(Kind.TAG, primitive.name, classic_kind=Kind.TAG)
    if kind is compat.HiRemat:
        return Construct(Kind.OPAQUE, primitives.remat_p.name, bodies, classic_kind=Kind.REMAT)
    if kind is compat.HiRoot:
        solver = Solver(bodies[0], tuple(range(len(compat.opened(bodies[0]).invars))))
        return Construct(Kind.OPAQUE, "custom_root", bodies, expands_later=True, solver=solver)
    # The classic primitive has no generic batching, and JAX does not use it then whatever the flags say.
    if kind in (compat.HiCustomJvp, compat.HiCustomVjp) and not custom_calls.batches_generically(primitive):
        is_jax = origins.is_jax_function(bodies[0]) and origins.is_all_jax(custom_calls.hijax_rule(primitive))
        return Construct(
            Kind.OPAQUE,
            _function_name(bodies[0]),
            bodies,
            consts=custom_calls.hijax_consts(primitive),
            has_user_rules=not is_jax,
            is_jax_function=origins.is_jax_function(bodies[0]),
            classic_kind=Kind.CUSTOM,
        )
    return Construct(Kind.OPAQUE if bodies else Kind.PLAIN, compat.hijax_p.name, bodies)


CONSTRUCTS: dict[Primitive, Callable[[dict[str, Any]], Construct]] = {
    primitives.jit_p: _jit,
    primitives.closed_call_p: _call,
    compat.forward_rule_p: _forward_rule,
    primitives.remat_p: _remat,
    primitives.custom_jvp_call_p: lambda params: _custom(params, "jvp_jaxpr_fun"),
    primitives.custom_vjp_call_p: lambda params: _custom(params, "bwd"),
    primitives.cond_p: _cond,
    primitives.scan_p: _scan,
    primitives.while_p: _while,
    compat.shard_map_p: _shard_map,
    primitives.linear_solve_p: _linear_solve,
    compat.custom_vmap_p: _custom_vmap,
    primitives.name_p: lambda params: Construct(Kind.TAG, params["name"]),
    compat.hijax_p: _hijax,
}


_HOLDERS = (tuple, jax.stages.Traced, compat.OpenJaxpr, compat.ClosedJaxpr)
_SCALARS = frozenset({int, bool, type(None)})  # Most tuples hold only these.


def _jaxprs_in(values: Iterable[Any]) -> tuple[Jaxpr, ...]:
    """The jaxprs among some parameters, and in the tuples among them."""
    found = ()
    for value in values:
        if not isinstance(value, _HOLDERS):
            continue
        if not isinstance(value, tuple):
            found += (value.jaxpr if isinstance(value, jax.stages.Traced) else value,)
        elif not _SCALARS.issuperset(map(type, value)):
            found += _jaxprs_in(value)
    return found


def bodies_in(eqn: Operation) -> tuple[Jaxpr, ...]:
    """The jaxprs among an equation's own parameters."""
    return () if eqn.primitive in _COMMON else _jaxprs_in(eqn.params.values())


@functools.cache
def _plain(name: str) -> Construct:
    return Construct(Kind.PLAIN, name)


# Most of a model's equations are one of these, whose parameters need no search.
_COMMON = {
    primitive: _plain(primitive.name)
    for primitive in (
        *(lax.add_p, compat.add_any_p, lax.sub_p, lax.mul_p, lax.div_p, lax.dot_general_p, lax.reduce_sum_p),
        *(lax.broadcast_in_dim_p, lax.convert_element_type_p, lax.reshape_p, lax.transpose_p),
    )
}


def construct_of(eqn: Operation) -> Construct:
    if common := _COMMON.get(eqn.primitive):
        return common
    if describe := CONSTRUCTS.get(eqn.primitive):
        return describe(eqn.params)
    bodies = _jaxprs_in(eqn.params.values())
    return Construct(Kind.OPAQUE, eqn.primitive.name, bodies) if bodies else _plain(eqn.primitive.name)


def kind_of(eqn: Operation) -> Kind | None:
    """A quicker `construct_of(eqn).kind`, with `None` for the primitives that are not in the table."""
    return construct_of(eqn).kind if eqn.primitive in CONSTRUCTS else None


def constants_in(construct: Construct) -> dict[int, int]:
    """The bytes of each concrete array that the bodies of a construct hold at any depth, by its identity."""
    return {identity: size for body in construct.bodies for identity, size in _constants_in(body).items()}


@compat.kept_with_jaxpr
def _constants_in(jaxpr: Jaxpr) -> dict[int, int]:
    found = {id(const): getattr(const, "nbytes", 0) for const in compat.consts_of(jaxpr)}
    for eqn in jaxpr.eqns:
        if (construct := construct_of(eqn)).bodies:
            found |= constants_in(construct)
    return found


@compat.kept_with_jaxpr
def holds_user_rules(jaxpr: Jaxpr) -> bool:
    """Whether it calls a `custom_jvp` or `custom_vjp` function with rules of the user's, at any depth."""
    constructs = map(construct_of, jaxpr.eqns)
    return any(each.has_user_rules or any(map(holds_user_rules, each.bodies)) for each in constructs)


def equations_within(jaxpr: Jaxpr, seen: set[int] | None = None) -> Iterator[tuple[JaxprEqn, Construct]]:
    """Every equation at any depth. A body that several equations share comes once."""
    seen = set() if seen is None else seen
    for eqn in jaxpr.eqns:
        yield eqn, (construct := construct_of(eqn))
        for body in construct.bodies:
            if id(body) not in seen:
                seen.add(id(body))
                yield from equations_within(body, seen)
