"""The only file that knows JAX's version or its private names.

Branches detect features. Each one marked "0.10" can go when jaxtap stops supporting that release.
"""

# pyright: reportPrivateImportUsage=false, reportAttributeAccessIssue=false, reportCallIssue=false

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import jax
from jax._src import config, core, debugging, sharding_impls, traceback_util
from jax._src import source_info_util as source_info
from jax._src.interpreters import ad as private_ad
from jax._src.interpreters import batching as private_batching
from jax._src.interpreters import partial_eval
from jax.extend import linear_util, source_info_util
from jax.extend.core import JaxprEqn
from jax.extend.core.primitives import while_p
from jax.interpreters import ad

# A jaxpr together with its constants: `ClosedJaxpr` in 0.10, `Jaxpr` later. Open jaxprs are accepted too.
Jaxpr = Any
TreeDef = Any  # `jax.tree_util.PyTreeDef`, which is no type to a checker.

UNSPECIFIED = sharding_impls.UNSPECIFIED
DebugEffect = debugging.DebugEffect

# Every public transformation looks one of these up at each call, and gives it the function first.
DIFFERENTIATIONS = ((private_ad, "linearize"), (private_ad, "jvp"))
BATCHING = (private_batching, "batch")
# A trace calls this for each value that it did not make.
CONSTANTS = (partial_eval.DynamicJaxprTrace, "new_const")

_JAX_SOURCE = os.path.join(os.path.dirname(jax.__file__), "_src", "")
_CONTROL_FLOW = os.path.join(_JAX_SOURCE, "lax", "control_flow")
_NUMERICS = tuple(_JAX_SOURCE + name for name in ("numpy", "scipy", "random", "third_party", "nn", "prng"))
_CALLED_BY_NAME = (*_NUMERICS, *(_JAX_SOURCE + name for name in ("ops", "image", "cudnn")))
_FUNCTIONS = (*_CALLED_BY_NAME, _JAX_SOURCE + "lax")
_API_BOUNDARY = traceback_util.api_boundary(lambda: None).__code__

source_info_util.register_exclusion(os.path.join(os.path.dirname(os.path.dirname(__file__)), ""))


def opened(jaxpr: Jaxpr) -> Any:
    """The equations and variables of a jaxpr, closed or not."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def consts_of(jaxpr: Jaxpr) -> Sequence[Any]:
    return getattr(jaxpr, "consts", ())


def closed(jaxpr: core.Jaxpr) -> Jaxpr:
    return jaxpr if hasattr(jaxpr, "consts") else core.ClosedJaxpr(jaxpr, ())  # 0.10


def is_jaxpr(value: object) -> bool:
    return hasattr(value, "eqns") and hasattr(value, "effects")


def bodies(eqn: JaxprEqn) -> list[Jaxpr]:
    """Every jaxpr that an equation holds, in a fixed order."""
    if eqn.primitive is while_p:
        return [eqn.params["body_jaxpr"], eqn.params["cond_jaxpr"]]
    params = getattr(eqn.params.get("_prim"), "params", eqn.params)  # Hijax primitives keep their own.
    values = (v for value in params.values() for v in (value if isinstance(value, tuple) else (value,)))
    values = (value.jaxpr if isinstance(value, jax.stages.Traced) else value for value in values)
    return [value for value in values if is_jaxpr(value)]


def trace_flat(
    fn: Callable[..., Sequence[Any]], avals: Sequence[Any], like: Jaxpr | None = None
) -> tuple[core.Jaxpr, list[Any]]:
    """Traces `fn`, without any cache. The jaxpr takes the values that `fn` closed over, and then its arguments."""
    info = opened(like).debug_info if like is not None else jax.api_util.debug_info("jaxtap", fn, (), {})
    wrapped = linear_util.wrap_init(fn, debug_info=info.with_unknown_names())
    with jax.disable_jit(False):  # Or a scan would be unrolled, and no site.
        jaxpr, _, consts = partial_eval.trace_to_jaxpr_dynamic(wrapped, avals)
    return partial_eval.convert_constvars_jaxpr(jaxpr), list(consts)


def replace_subfun(subfun: Any, fn: Callable[..., Any]) -> Any:
    """`fn` in the form in which a custom derivative's `bind` takes `subfun`."""
    return linear_util.wrap_init(fn, debug_info=subfun.debug_info.with_unknown_names())


def append_cotangents(result: Any, more: list[Any]) -> Any:
    """What a flat `custom_vjp` backward rule returns, with more cotangents."""
    if isinstance(result, tuple):
        cotangents, logs = result
        return [*cotangents, *more], logs
    return [*result, *more]  # 0.10


def is_if_else(eqn: JaxprEqn) -> bool:
    """Whether an equation is from `lax.cond`, which stores its branches in the opposite order of their tracing."""
    branches = eqn.params["branches"] if eqn.primitive.name == "cond" else ()
    return len(branches) == 2 and opened(branches[0]).debug_info.traced_for == "cond"


def as_switch_branch(jaxpr: core.Jaxpr) -> core.Jaxpr:
    return jaxpr.replace(debug_info=jaxpr.debug_info._replace(traced_for="switch"))


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_carry" in eqn.params:  # 0.10
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def manual_axes(eqn: JaxprEqn) -> tuple[str, ...]:
    """The mesh axes that a `shard_map` maps, in the mesh's order."""
    mesh, named = eqn.params["mesh"], eqn.params["newly_manual_axes"]
    return tuple(name for name in mesh.axis_names if name in named and name not in mesh.manual_axes)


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
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return placed_like(jax.numpy.zeros(aval.shape, aval.dtype), aval)
    return ad.zeros_like_aval(aval)


def cast_weakly(value: Any, aval: Any) -> Any:
    """`value` with the dtype of `aval`, weak if that is."""
    if jax.typeof(value).weak_type == aval.weak_type and jax.typeof(value).dtype == aval.dtype:
        return value
    params = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}
    return jax.lax.convert_element_type_p.bind(value, **params)


def is_folding_constants() -> bool:
    """Whether `jax.ensure_compile_time_eval` is in force."""
    return config.eager_constant_folding.value


def staging_constants() -> contextlib.AbstractContextManager[None]:
    """Undoes `jax.ensure_compile_time_eval`."""
    return config.eager_constant_folding(False)


def configuration() -> Hashable:
    """All that JAX's own caches key on beside the arguments: x64, the mesh, matmul precision and so on."""
    return config.trace_context()


def static_arguments(fn: Any) -> tuple[tuple[int, ...], tuple[str, ...]] | None:
    """The static positions and keywords of a function from `jax.jit` or `nnx.jit`. `None` for any other."""
    # `functools.wraps` copies attributes, so they alone do not show that `fn` is the jitted function.
    if type(fn).__name__ not in ("PjitFunction", "JitWrapped", "SimpleJitWrapped"):
        return None
    info = getattr(getattr(fn, "jitted_fn", fn), "_jit_info", None)
    if info is None or getattr(fn, "partial_args", ()) or config.disable_jit.value:
        return None
    return tuple(info.static_argnums), tuple(info.static_argnames)


def _traces() -> Iterator[Any]:
    trace = core.trace_ctx.trace
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def staging_trace() -> object | None:
    """The innermost running trace that builds a jaxpr."""
    return next((trace for trace in _traces() if isinstance(trace, partial_eval.DynamicJaxprTrace)), None)


def is_tracing_machinery(value: object) -> bool:
    return isinstance(value, core.Trace | core.Jaxpr | core.AbstractValue | core.Primitive)


def is_staging_tracer(value: object) -> bool:
    return type(value) is partial_eval.DynamicJaxprTracer


# Owns the tracers that `revive` has made usable again. Nothing is ever traced with it.
_AFTERLIFE = partial_eval.DynamicJaxprTrace(None)


def is_stale(tracer: Any) -> bool:
    """Whether a tracer's trace is over. JAX then drops the trace's weak dictionary of constants for a plain one."""
    return tracer._trace is _AFTERLIFE or type(tracer._trace.frame.constid_to_tracer) is dict


def revive(tracer: Any) -> None:
    """Lets a stale tracer become a constant of a new jaxpr. Whoever traces that must replace it."""
    tracer._trace = _AFTERLIFE


def atom_of(tracer: Any) -> Any:
    """The variable or literal that a tracer became in its jaxpr."""
    return tracer.val


def trace_of(tracer: Any) -> Any:
    return tracer._trace


def is_made_by_running_trace(value: object) -> bool:
    return isinstance(value, core.Tracer) and value._trace is core.trace_ctx.trace


def lowered(value: Any) -> Any:
    """A value without the tracers that only pass it on, such as that of a `vmap` which does not batch it."""
    return core.full_lower(value)


def tracer_for(trace: Any, variable: Any) -> Any:
    """Another tracer for one of a running trace's variables."""
    return trace.var_to_tracer(variable, source_info.current())


def stale_constants() -> list[Any]:
    """The tracers of finished traces that the running one has used. JAX itself notices them only much later."""
    trace: Any = staging_trace()
    constants = list(trace.frame.constvar_to_val.values()) if trace is not None else []
    return list(filter(has_escaped, constants))


def has_escaped(value: object) -> bool:
    """Whether a value is a tracer of a trace that is over."""
    return isinstance(value, core.Tracer) and (
        is_stale(value) if is_staging_tracer(value) else not value._trace.is_valid()
    )


def is_differentiating() -> bool:
    return any(type(trace).__name__ in ("JVPTrace", "LinearizeTrace") for trace in _traces())


def open_loops() -> int:
    """How many loop bodies JAX is tracing around the caller.

    It reads the call stack, since the chain of traces is cut at each function with a custom derivative.
    """
    loops, frame = 0, sys._getframe()
    while frame is not None:
        code, frame = frame.f_code, frame.f_back
        loops += code.co_name == "_create_jaxpr" and code.co_filename.startswith(_CONTROL_FLOW)
    return loops


def is_hoisting() -> bool:
    """Whether the running partial evaluation moves invariants out of a scan, and does not split off tangents.

    A primitive's rule gets the same arguments in both cases. Only the caller differs.
    """
    frame, hoisting = sys._getframe(), ("_scan_known_hoisting", "_scan_partial_eval_custom")
    while frame is not None and frame.f_code.co_name not in (*hoisting, "linearize_from_jvp"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name in hoisting


class _ReadOnce(list[Any]):
    def __iter__(self) -> Iterator[Any]:
        items, self[:] = self[:], []
        return iter(items)


def release_effects_after_use(trace: Any) -> None:
    """A partial evaluation holds on to the operands of effects, and `jax.checking_leaks` takes that for a leak."""
    if config.check_tracer_leaks.value and type(trace.effect_handles) is list:
        trace.effect_handles = _ReadOnce(trace.effect_handles)


@contextlib.contextmanager
def own_tracebacks() -> Iterator[None]:
    """Lets new equations have tracebacks of their own. While JAX evaluates an equation, they all get that one's."""
    state = source_info._source_info_context
    previous, state.context = state.context, source_info.SourceInfo(None, state.context.name_stack)
    try:
        yield
    finally:
        state.context = previous


def current_traceback() -> Any:
    return source_info.current().traceback


def callers(eqn: JaxprEqn) -> list[CodeType]:
    """The functions that were running when an equation was traced, innermost first, up to its jaxpr's own."""
    traceback = eqn.source_info.traceback
    return traceback.raw_frames()[0] if traceback is not None else []


def frames(eqn: JaxprEqn) -> list[tuple[CodeType, int]]:
    """Each of `callers`, with the offset of the instruction that it was running."""
    traceback = eqn.source_info.traceback
    return list(zip(*traceback.raw_frames(), strict=True)) if traceback is not None else []


def jax_callers(eqn: JaxprEqn) -> Iterator[CodeType]:
    """The callers of an equation inside JAX, up to the first one outside."""
    for code in callers(eqn):
        if not code.co_filename.startswith(_JAX_SOURCE):
            return
        yield code


def is_from_numerics(eqn: JaxprEqn) -> bool:
    """Whether `jax.numpy`, `jax.scipy` or `jax.random` made an equation."""
    return any(code.co_filename.startswith(_NUMERICS) for code in jax_callers(eqn))


def is_internal_call(code: CodeType, caller: FrameType | None) -> bool:
    """Whether a call is one of JAX's machinery by JAX itself. Those of its numerical functions never are."""
    if not code.co_filename.startswith(_JAX_SOURCE) or code.co_filename.startswith(_CALLED_BY_NAME):
        return False
    while caller is not None and caller.f_code is _API_BOUNDARY:
        caller = caller.f_back
    return caller is not None and caller.f_code.co_filename.startswith(_JAX_SOURCE)


def softmax_has_no_equation() -> bool:
    """Whether `jax.nn.softmax` leaves only the equations of its parts, as it does by default in 0.10."""
    return not config.softmax_custom_jvp.value


def is_jax_function(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr is the body of one of JAX's own functions, such as `jnp.where` or `jax.nn.relu`."""
    file = opened(jaxpr).debug_info.func_src_info.partition(" at ")[2]
    # The rest of JAX, such as `custom_gradient`, wraps the user's code.
    return file.startswith(_FUNCTIONS) and not file.startswith(_CONTROL_FLOW)


def has_jax_rules(eqn: JaxprEqn) -> bool:
    """Whether a custom call is one of JAX's own. A user may also give rules to a JAX function, such as `jnp.round`."""
    rule = eqn.params.get("bwd") or eqn.params["jvp_jaxpr_fun"]
    return is_jax_function(eqn.params["call_jaxpr"]) and f" at {_JAX_SOURCE}" in rule.debug_info.func_src_info


def is_jax_scope(name: str, eqn: JaxprEqn, innermost: bool) -> bool:
    """Whether JAX opened a scope around an equation for its own purposes."""
    if name == "rematted_computation":
        return True
    return innermost and any(code.co_name == "einsum" for code in jax_callers(eqn))


def is_inline(eqn: JaxprEqn) -> bool:
    """Whether a `jit` equation stands for a call that other releases leave no equation for."""
    inline = eqn.params.get("inline", False)
    return inline is True or "JAX" in getattr(inline, "name", "")


def op_name(eqn: JaxprEqn) -> str:
    """The name of the jitted or custom function that an equation calls, else that of its primitive."""
    if eqn.primitive.name == "jit":
        return eqn.params["name"].lstrip("_")
    if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return opened(eqn.params["call_jaxpr"]).debug_info.func_name.lstrip("_")
    if eqn.primitive.name == "div" and any(code.co_name == "softmax" for code in jax_callers(eqn)):
        return "softmax"  # 0.10 has no equation for the call.
    return eqn.primitive.name


def source_line(eqn: JaxprEqn) -> str:
    """The user's file, line and function for an equation."""
    return source_info_util.summarize(eqn.source_info)


def is_transform(entry: object) -> bool:
    """Whether a name stack's entry is a transformation, such as `jvp`, and not a scope."""
    return type(entry).__name__ == "Transform"
