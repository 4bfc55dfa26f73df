"""JAX's private names, and what differs between its releases.

Each name is imported or read without a default, so a rename in JAX is an error and not a wrong result. For the same
reason an old form is chosen by `is_before`, and never because a name is missing: that would take a rename for old age.
"""

# pyright: reportPrivateImportUsage=false, reportAttributeAccessIssue=false, reportCallIssue=false

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType
from typing import Any, TypeAlias, TypeGuard, TypeVar

import jax
from jax._src import (
    ad_checkpoint,
    ad_util,
    array,
    callback,
    config,
    core,
    custom_batching,
    custom_derivatives,
    debugging,
    dtypes,
    hijax,
    literals,
    pjit,
    shard_map,
    sharding_impls,
    util,
)
from jax._src import source_info_util as source_info
from jax._src.core import Jaxpr as OpenJaxpr
from jax._src.interpreters import ad, partial_eval, remat
from jax._src.interpreters.ad import JVPTrace, JVPTracer, LinearizeTrace
from jax._src.interpreters.batching import AxisData as AxisData
from jax._src.lax.control_flow import solves
from jax._src.source_info_util import Scope, Transform
from jax._src.traceback_util import api_boundary
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, DebugInfo, Literal, Var

from jaxtap._jax.meshes import on_mesh_of

Jaxpr: TypeAlias = ClosedJaxpr | OpenJaxpr  # With its constants or without. After 0.10 these are one class.
_JAXPRS = (ClosedJaxpr, OpenJaxpr)
Atom: TypeAlias = Var | Literal
T = TypeVar("T")
TreeDef = Any  # `jax.tree_util.PyTreeDef`, which is no type to a checker.


def is_before(*release: int) -> bool:
    return jax.__version_info__ < release


UNSPECIFIED = sharding_impls.UNSPECIFIED
on_devices = sharding_impls._internal_use_concrete_mesh  # Unlike `jax.set_mesh`, it changes no type.
AbstractRef = jax.ref.AbstractRef
CustomVJPException = ad.CustomVJPException
DebugEffect = debugging.DebugEffect
ordered_io_effect = callback._OrderedIOEffect
canonicalize_value = dtypes.canonicalize_value
# What JAX makes of a constant where it has no need for an array yet.
TYPED_CONSTANTS = (literals.TypedNdArray, literals.TypedFloat, literals.TypedInt, literals.TypedComplex)
DeviceArray = array.ArrayImpl
API_BOUNDARY = api_boundary(abs).__code__
JitFunction = type(jax.jit(abs))

add_any_p, pvary_p, reshard_p = ad_util.add_any_p, core.pvary_p, pjit.reshard_p
MAKING_REFS = (core.ref_p, core.empty_ref_p)
layout_constraint_p, reduced_vary_cast_p = pjit.layout_constraint_p, core.reduced_vary_cast_p
forward_rule_p = custom_derivatives.remat_opt_p  # Holds that of a `custom_vjp` with `optimize_remat`.
hijax_p, shard_map_p, custom_vmap_p = hijax.call_hi_primitive_p, shard_map.shard_map_p, custom_batching.custom_vmap_p
HiRemat, HiName, HiCustomVjp = ad_checkpoint.RematTraced, ad_checkpoint.CheckpointName, hijax.CustomVJPTraced
HiCustomJvp = None if is_before(0, 11, 1) else hijax.CustomJVPTraced
CUSTOM_FLAGS = (config.custom_vjp3,) if is_before(0, 11, 1) else (config.custom_vjp3, config.custom_jvp3)
HiRoot = None if is_before(0, 11, 2) else solves.CustomRoot
_INLINE = (True,) if is_before(0, 11) else (True, jax.Inline.JAX_EARLY, jax.Inline.JAX_LATE)
_jit_cache: Any = pjit._infer_params_cached
# Traces of some classes have no parent, so this is read with a default. Here a rename fails.
_PARENT = inspect.getattr_static(partial_eval.DynamicJaxprTrace, "parent_trace").__name__
# For jaxtap's own traces. It is made once, since JAX inspects a function's signature for it.
_UNNAMED = jax.api_util.debug_info("jaxtap", lambda: None, (), {})


def code_of(fn: Any, *inner: str) -> CodeType:
    """The code of a library's function without its decorators, or that of a function defined within it."""
    code = inspect.unwrap(fn).__code__
    for name in inner:
        found = [const for const in code.co_consts if isinstance(const, CodeType) and const.co_name == name]
        if not found:
            raise ImportError(f"jaxtap needs a function {name!r} within {code.co_qualname}, in {code.co_filename}.")
        code = found[0]
    return code


# Jaxprs.


def opened(jaxpr: Jaxpr) -> OpenJaxpr:
    """The equations and variables of a jaxpr, closed or not."""
    return jaxpr if isinstance(jaxpr, OpenJaxpr) else jaxpr.jaxpr


def consts_of(jaxpr: Jaxpr) -> Sequence[Any]:
    return jaxpr.consts if isinstance(jaxpr, ClosedJaxpr) else ()


def closed(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(opened(jaxpr), ())


def is_jaxpr(value: object) -> TypeGuard[Jaxpr]:
    return isinstance(value, _JAXPRS)


def with_body(jaxpr: Jaxpr, **changes: Any) -> Jaxpr:
    """A jaxpr with other equations or variables, and the same constants."""
    body = opened(jaxpr).replace(**changes)
    return body if opened(jaxpr) is jaxpr else jaxpr.replace(jaxpr=body)


def map_jaxprs(fn: Callable[[Jaxpr], Jaxpr], value: Any) -> Any:
    """A jaxpr, or an equation's parameters, with `fn` applied to each jaxpr."""
    if isinstance(value, dict):
        return {name: map_jaxprs(fn, param) for name, param in value.items()}
    if isinstance(value, tuple) and any(map(is_jaxpr, value)):
        return getattr(type(value), "_make", tuple)(map_jaxprs(fn, item) for item in value)
    return fn(value) if is_jaxpr(value) else value


def kept_with_jaxpr(find: Callable[[Jaxpr], T]) -> Callable[[Jaxpr], T]:
    """Keeps a fact about a jaxpr for as long as that lives. The fact must not refer to the jaxpr."""
    return util.weakref_lru_cache(find, trace_context_in_key=False)


def trace_flat(
    fn: Callable[..., Sequence[Any]], avals: Sequence[Any], like: Jaxpr | None = None
) -> tuple[OpenJaxpr, list[Any]]:
    """Traces `fn`, without any cache. The jaxpr takes the values that `fn` closed over, and then its arguments."""
    info = opened(like).debug_info if like is not None else _UNNAMED
    wrapped = linear_util.wrap_init(fn, debug_info=info.with_unknown_names())
    with jax.disable_jit(False):  # Or a scan would be unrolled, and no site.
        jaxpr, _, consts = partial_eval.trace_to_jaxpr_dynamic(wrapped, avals)
    return partial_eval.convert_constvars_jaxpr(jaxpr), list(consts)


def result_paths(jaxpr: Jaxpr) -> tuple[str, ...]:
    """The path of each result in what the traced function returned, or nothing if JAX has lost them."""
    paths = opened(jaxpr).debug_info.result_paths
    return paths if isinstance(paths, tuple) else ()


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if is_before(0, 11):
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def is_inline(params: dict[str, Any]) -> bool:
    """Whether a `jit` equation stands for a call that other releases leave no equation for."""
    return params["inline"] in _INLINE


def is_old_root(function: DebugInfo) -> bool:
    """Whether this is the function that `lax.custom_root` gives a `custom_jvp` in 0.10."""
    if HiRoot is not None:
        return False
    code = code_of(solves._custom_root)
    return function.func_src_info.endswith(f" at {code.co_filename}:{code.co_firstlineno}")


def flat_tree(tree: Any) -> Any:
    """A pytree in the flat form that JAX's transformations pass around. Iterating gives its leaves."""
    return ad.ft.flatten(tree)


def structure_of(flat: Any) -> TreeDef | None:
    """Of the pytree behind a flat tree. `None` for one that JAX has put together itself."""
    return flat.tree if type(flat) is type(flat_tree(())) else None


def pytree_functions() -> dict[type, tuple[Any, Any]]:
    """By class: the functions that flatten and unflatten it. The registry shows them only to the garbage collector."""
    held = gc.get_referents(jax.tree_util.default_registry)  # For each class: itself twice, and then the two.
    starts = (index for index, each in enumerate(held[:-3]) if isinstance(each, type) and held[index + 1] is each)
    return {held[index]: (held[index + 2], held[index + 3]) for index in starts}


def emptied(flat: Any) -> Any:
    """A flat tree without its leaves. Its `update` takes new ones."""
    return flat.map(lambda _: None)


def dead_code_removed(jaxpr: OpenJaxpr) -> OpenJaxpr:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def used_arguments(jaxpr: OpenJaxpr) -> list[bool]:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]


def only_effects(jaxpr: OpenJaxpr) -> OpenJaxpr:
    """A jaxpr without results, and with only the arguments that its effects need."""
    return partial_eval.dce_jaxpr(jaxpr, [False] * len(jaxpr.outvars))[0]


# Name stacks.


def scope_entry(name: str) -> Any:
    """What `jax.named_scope` adds to a name stack."""
    return Scope(name)


def is_same_stack(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    """Two calls of one scope have equal entries, but not the same one."""
    return one is other or (len(one) == len(other) and all(map(operator.is_, one, other)))


def is_transform(entry: object) -> bool:
    """Whether a name stack's entry is a transformation, such as `jvp`, and not a scope."""
    return isinstance(entry, Transform)


# Types.


def has_state(atom: Atom) -> bool:
    """In 0.10, the type of a mutable hijax value has a state, which a plain trace of its type would lack."""
    return is_before(0, 11, 1) and atom.aval.has_qdd


def has_tangent_type(atom: Atom) -> bool:
    """A hijax type need not have one. Then JAX can neither differentiate nor recompute what takes it."""
    return (
        not isinstance(atom.aval, hijax.HiType) or type(atom.aval).to_tangent_aval is not hijax.HiType.to_tangent_aval
    )


def initial_type(var: Var) -> Any:
    """The type with which to trace a jaxpr's argument again."""
    return core.AvalQDD(var.aval, var.initial_qdd) if has_state(var) else var.aval


def vary(value: Any, axes: frozenset[str]) -> Any:
    """`value`, typed as differing between the shards of `axes`."""
    missing = tuple(sorted(axes - frozenset(jax.typeof(value).manual_axis_type.varying)))
    return jax.lax.pcast(value, missing, to="varying") if missing and config._check_vma.value else value


def uniform_axes(aval: Any, axes: Sequence[str]) -> frozenset[str]:
    """The mapped axes over which a value is known to be the same in all shards."""
    return frozenset(axes) - frozenset(aval.manual_axis_type.varying) if config._check_vma.value else frozenset()


def placed_like(value: Any, aval: Any) -> Any:
    """`value`, sharded as the explicit axes of `aval` say, and varying over its manual ones."""
    if aval.sharding.mesh.explicit_axes and jax.typeof(value).sharding != aval.sharding:
        value = jax.sharding.reshard(value, aval.sharding)
    return vary(value, frozenset(aval.manual_axis_type.varying))


def zeros(aval: Any) -> Any:
    """Zeros of exactly this type. For keys, JAX's own function gives a tangent."""
    with _on_mesh_of(aval):
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
            return placed_like(jax.numpy.zeros(aval.shape, aval.dtype), aval)
        return ad_util.zeros_like_aval(aval)


def on_abstract_mesh(mesh: Any) -> contextlib.AbstractContextManager[object]:
    is_set = jax.sharding.get_abstract_mesh() == mesh
    return contextlib.nullcontext() if is_set else jax.sharding.use_abstract_mesh(mesh)


def named_axes(added: Sequence[tuple[str, int]] = (), *, are_checked: bool = False) -> Any:
    """Those of the running `vmap`s and `shard_map`s, which collectives may use, and whether types track them."""
    return core.trace_ctx.axis_env.extend_pure(added), are_checked if added else config._check_vma.value


@contextlib.contextmanager
def with_named_axes(axes: Any) -> Iterator[None]:
    previous, (environment, check_vma) = core.trace_ctx.axis_env, axes
    core.trace_ctx.set_axis_env(environment)
    try:
        with config._check_vma(check_vma):
            yield
    finally:
        core.trace_ctx.set_axis_env(previous)


def _on_mesh_of(aval: Any) -> contextlib.AbstractContextManager[object]:
    """An argument may be sharded though no mesh is set, and then JAX leaves a new array without one."""
    is_needed = aval.sharding.mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty
    return jax.sharding.use_abstract_mesh(aval.sharding.mesh) if is_needed else on_mesh_of(aval)


# Configuration.


def is_folding_constants() -> bool:
    """Whether `jax.ensure_compile_time_eval` is in force."""
    return config.eager_constant_folding.value


def staging_constants() -> contextlib.AbstractContextManager[None]:
    """Undoes `jax.ensure_compile_time_eval`."""
    return config.eager_constant_folding(False)


def is_jit_disabled() -> bool:
    return config.disable_jit.value


def softmax_has_no_equation() -> bool:
    """Whether `jax.nn.softmax` leaves only the equations of its parts, as it does by default in 0.10."""
    return not config.softmax_custom_jvp.value


def is_jitted(fn: Any) -> bool:
    """One that was unpickled has lost all its attributes, and counts as a plain function."""
    return isinstance(fn, JitFunction) and bool(vars(fn)) and not is_jit_disabled()


def jit_cache_entry(fn: Any, key: Hashable) -> dict[Hashable, Any]:
    """A dict that lasts as a trace of a jitted function does: until the function or JAX's caches go.

    It also depends on all that such a trace does beside the arguments: x64, the mesh, matmul precision and so on.
    """
    function = fn._fun if isinstance(fn, JitFunction) else fn  # The other kind is from `pmap`.
    entry = _jit_cache(function, key, None, None, pjit.get_ctx_mesh(False))
    if entry.pjit_params is None:
        entry.pjit_params = weakref.WeakKeyDictionary()
    return entry.pjit_params.setdefault(fn, {})  # Several `jit`s may share one Python function.


def cleared_with_jax(make: Callable[[], T]) -> Callable[[], T]:
    """Keeps what `make` returns until `jax.clear_caches` is called."""
    return util.cache(trace_context_in_key=False)(make)  # pyright: ignore[reportReturnType]


# Traces and tracers.


def define_linearization(primitive: Any, rule: Callable[..., Any]) -> None:
    """Without one, JAX derives it from the JVP rule at each use, which takes several times as long.

    `rule(has_tangents, primals, **params)` gives the results, which of them have tangents, and the function from the
    tangents to those of the results. Before 0.12.1 JAX takes other forms, and derives it.
    """

    def linearize(is_vjp: bool, has_tangents: Sequence[bool], *primals: Any, **params: Any) -> tuple[Any, ...]:
        results, have_tangents, on_tangents = rule(has_tangents, primals, **params)
        return results, have_tangents, (), None, lambda residuals, structured, *tangents: on_tangents(tangents)

    if not is_before(0, 12, 1):
        ad.primitive_linearizations[primitive] = linearize


def define_single_run(primitive: Any) -> None:
    """Makes the `remat` of `jax_remat3` bind a primitive without results in its first run, and not in the second.

    Before 0.12.1 JAX takes other forms of the rule.
    """

    def rule(trace: object, *operands: Any, **params: Any) -> tuple[Any, ...]:
        return primitive.bind(*operands, **params), (), lambda residuals, *operands: []

    if not is_before(0, 12, 1):
        remat.rules[primitive] = rule


def define_uncached_staging(primitive: Any) -> None:
    """For a primitive whose parameters are new at each use. JAX would keep them in its cache of result types."""

    def stage(trace: Any, source: Any, *tracers: Any, **params: Any) -> list[Any]:
        avals, effects = primitive.abstract_eval(*(tracer.aval for tracer in tracers), **params)
        return trace.emit_eqn(list(tracers), avals, primitive, params, effects, source)

    partial_eval.custom_staging_rules[primitive] = stage


def traces_from(innermost: object = None) -> Iterator[Any]:
    trace = innermost or core.trace_ctx.trace
    while trace is not None:
        yield trace
        trace = getattr(trace, _PARENT, None)


def staging_trace() -> object | None:
    """The innermost running trace that builds a jaxpr."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, _PARENT, None)
    return trace


def is_tracing() -> bool:
    """Whether any transformation is running."""
    return not isinstance(core.trace_ctx.trace, core.EvalTrace)


def is_staging() -> bool:
    """Whether primitives go straight into a jaxpr."""
    return isinstance(core.trace_ctx.trace, partial_eval.DynamicJaxprTrace)


def derivative_order() -> int:
    """How many differentiations are running."""
    return sum(isinstance(trace, JVPTrace | LinearizeTrace) for trace in traces_from())


def is_differentiating() -> bool:
    return derivative_order() > 0


def has_tangent(value: object) -> bool:
    return isinstance(value, JVPTracer | ad.LinearizeTracer)


def is_staging_tracer(value: object) -> bool:
    return isinstance(value, partial_eval.DynamicJaxprTracer)


def stand_in(aval: Any) -> Any:
    """A tracer that belongs to no jaxpr."""
    return partial_eval.DynamicJaxprTrace(None).var_to_tracer(Var(aval), source_info.current())


def is_literal(value: Any) -> bool:
    """Whether a value is a scalar that a jaxpr spells out, and so has no variable."""
    return isinstance(value.val, Literal) if is_staging_tracer(value) else core.is_literalable(value)


def is_computed(tracer: Any) -> bool:
    """Whether a primitive's result has an equation. JAX folds some operations on constants."""
    return not is_staging_tracer(tracer) or tracer.parent is not None


def scopes_of_equation(value: Any) -> tuple[Any, ...]:
    """The name stack of the equation that computed a value, if the running trace has staged that."""
    if not (is_staging_tracer(value) and belongs_to(value, core.trace_ctx.trace)) or value.parent is None:
        return ()
    return value.parent.source_info.name_stack.stack


def jvp_primal(value: Any) -> Any:
    while isinstance(value, JVPTracer):
        value = value.primal
    return value


def belongs_to(value: object, trace: object) -> bool:
    return isinstance(value, core.Tracer) and value._trace is trace


def is_known_under(value: Any, trace: object) -> bool:
    """Whether a value is concrete, or belongs to a trace or to one below that."""
    return not isinstance(value, core.Tracer) or any(value._trace is each for each in traces_from(trace))


def foreign_traces(outermost: object) -> list[Any]:
    """The running traces above `outermost` that are neither JAX's own transformations nor jaxtap's."""
    above = itertools.takewhile(lambda trace: trace is not outermost, traces_from())
    return [trace for trace in above if not type(trace).__module__.startswith(("jax._src.", "jaxtap."))]


def lowered(value: Any) -> Any:
    """A value without the tracers that only pass it on, such as that of a `vmap` which does not batch it."""
    return core.full_lower(value)


def has_escaped(value: object) -> bool:
    """Whether a value is a tracer of a trace that is over."""
    if not isinstance(value, core.Tracer):
        return False
    # A staging trace stays valid. At its end JAX drops its weak dictionary of constants for a plain one.
    return (
        type(value._trace.frame.constid_to_tracer) is dict if is_staging_tracer(value) else not value._trace.is_valid()
    )


def escaped_constants() -> list[Any]:
    """The tracers of finished traces that the running one has used. JAX itself notices them only much later."""
    trace: Any = staging_trace()
    return list(filter(has_escaped, list(trace.frame.constvar_to_val.values()))) if trace is not None else []


class _ReadOnce(list[Any]):
    def __iter__(self) -> Iterator[Any]:
        items, self[:] = self[:], []
        return iter(items)


def is_unknown(value: object, trace: object) -> bool:
    """Whether a partial evaluation leaves a value for later."""
    return isinstance(value, partial_eval.JaxprTracer) and value._trace is trace and not value.is_known()


def producer_of(unknown: Any) -> tuple[object, dict[str, Any]]:
    """The primitive whose result an unknown value is, if any, and its parameters."""
    recipe = unknown.recipe
    return (recipe.primitive, recipe.params) if isinstance(recipe, partial_eval.JaxprEqnRecipe) else (None, {})


def operands_of(unknown: Any) -> list[Any]:
    """The operands of that primitive."""
    return list(unknown.recipe.in_tracers)


def keep_for_its_effect(trace: Any, operands: Sequence[Any], recipe: Any) -> None:
    """Makes a partial evaluation keep an equation whose results nothing uses."""
    # It holds on to the operands of effects, and `jax.checking_leaks` would take that for a leak.
    if config.check_tracer_leaks.value and type(trace.effect_handles) is list:
        trace.effect_handles = _ReadOnce(trace.effect_handles)
    trace.effect_handles.append(partial_eval.EffectHandle(list(operands), recipe))


# Tracebacks.


@contextlib.contextmanager
def own_tracebacks() -> Iterator[None]:
    """Lets new equations have tracebacks of their own. While JAX evaluates an equation, they all get that one's."""
    state = source_info._source_info_context
    previous, state.context = state.context, source_info.SourceInfo(None, state.context.name_stack)
    try:
        yield
    finally:
        state.context = previous
