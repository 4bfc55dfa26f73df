"""How each release of JAX calls a function with a custom derivative, and its rules."""

# pyright: reportPrivateImportUsage=false, reportAttributeAccessIssue=false, reportCallIssue=false

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import hijax
from jax.extend import linear_util

from jaxtap._jax.compat import CUSTOM_FLAGS, AxisData, HiCustomVjp, is_before

_HAS_LOGS = not is_before(0, 11, 1)  # Whether a backward rule may return them beside its cotangents.


def hijax_rule(primitive: Any) -> Callable[..., Any]:
    """The JVP rule or the backward rule of a custom function's hijax form."""
    if type(primitive) is HiCustomVjp:
        return primitive.bwd
    return primitive.jvp_fun if is_before(0, 12) else primitive.jvp_rule


def hijax_consts(primitive: Any) -> int:
    """How many of the operands of a custom function's hijax form are values that the function closes over."""
    takes_none = is_before(0, 11, 1) if type(primitive) is HiCustomVjp else is_before(0, 12)
    return 0 if takes_none else len(jax.tree.leaves(primitive.in_avals[0]))


def axes_of_running_hijax_rules() -> Iterator[AxisData]:
    """A batched hijax call keeps its axis. But it runs a rule under a new `vmap`, whose axis is only a copy."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = frame.f_code.co_qualname if frame.f_globals is vars(hijax) else ""
        if name == "vmap_rule.<locals>.batched":
            yield inspect.getclosurevars(frame.f_locals["map_zero"]).nonlocals["axis_data"]
        elif name.startswith("VmapOf.") and "self" in frame.f_locals:  # In earlier releases.
            yield frame.f_locals["self"].axis_data


def replace_subfun(subfun: Any, fn: Callable[..., Any]) -> Any:
    """`fn` in the form in which a custom derivative's `bind` takes `subfun`."""
    return linear_util.wrap_init(fn, debug_info=subfun.debug_info.with_unknown_names())


def wrap_subfun(subfun: Any, around: Callable[..., Any]) -> Any:
    """A `subfun` that runs `around(original, *args)`. JAX can still reset what the original stores, to run it again."""
    return linear_util.transformation2(around)(subfun).with_unknown_names()


def forget_run(subfun: Any) -> None:
    """JAX notes which of a custom call's function and rule has run, and allows only one of them to have."""
    for store in subfun.stores:
        if store is not None:
            store.reset()


def keep_one_run(function: Any, rule: Any) -> None:
    """Forgets the function's run if the rule has run too, whose notes a backward rule needs."""
    with contextlib.suppress(linear_util.StoreException):
        if [store.val for store in rule.stores if store is not None]:
            forget_run(function)


def map_results(fn: Callable[[Sequence[Any]], list[Any]], result: Any, *, is_backward: bool) -> Any:
    """What a flat rule returns, with `fn` applied to the list of its values."""
    if is_backward and _HAS_LOGS:
        cotangents, logs = result
        logged, structure = jax.tree.flatten(logs)
        values = fn([*cotangents, *logged])
        return values[: len(cotangents)], structure.unflatten(values[len(cotangents) :])
    return fn(result)


def append_cotangents(result: Any, more: list[Any]) -> Any:
    """What a flat `custom_vjp` backward rule returns, with more cotangents."""
    if _HAS_LOGS:
        cotangents, logs = result
        return [*cotangents, *more], logs
    return [*result, *more]


def pull_back(pullback: Any, cotangents: Any) -> tuple[Any, dict[str, Any]]:
    """What the pullback of `jax.vjp` returns, and what the backward rules logged."""
    return pullback.with_logs(cotangents) if _HAS_LOGS else (pullback(cotangents), {})


def define_vjp(fn: Any, forward: Callable[..., Any], backward: Callable[..., tuple[Any, Any]]) -> None:
    """Gives a `custom_vjp` rules that see symbolic zeros. `backward` returns the cotangents and its logs."""
    if _HAS_LOGS:
        fn.defvjp_with_logs(forward, backward, symbolic_zeros=True)
    else:
        fn.defvjp(forward, lambda *args: backward(*args)[0], symbolic_zeros=True)


def hijax_backward(primitive: Any, residuals: Any, cotangents: Any) -> tuple[Any, Any]:
    """The cotangents and the logs of a hijax primitive's backward rule."""
    if not is_before(0, 11, 2):
        return primitive.vjp_bwd_retval_logs(residuals, cotangents)
    found = primitive.vjp_bwd_retval(residuals, cotangents)
    return found if _HAS_LOGS and primitive.vjp_bwd_retval_logs else (found, None)


@contextlib.contextmanager
def classic_custom_calls() -> Iterator[None]:
    """Makes `custom_jvp` and `custom_vjp` bind their own primitives, whatever JAX's flags say.

    jaxtap's own rules need that, since in 0.10 the hijax form of `custom_vjp` lacks symbolic zeros within a `remat`.
    """
    with contextlib.ExitStack() as stack:
        for flag in CUSTOM_FLAGS:
            stack.enter_context(flag(False))
        yield


def batches_generically(primitive: Any) -> bool:
    """Whether the hijax form of a custom function has `generic_batching`."""
    return not is_before(0, 12) and type(primitive) is HiCustomVjp and primitive.generic_batching
