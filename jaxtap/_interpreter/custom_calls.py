"""How each release of JAX calls a function with a custom derivative, and its rules."""

# pyright: reportPrivateImportUsage=false, reportAttributeAccessIssue=false, reportCallIssue=false

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import linear_util

from jaxtap._interpreter.compat import CUSTOM_FLAGS, IS_0_10, VJP_FLAG, HiCustomVjp, HiVjpFunction


def hijax_rule(primitive: Any) -> Callable[..., Any]:
    """The JVP rule or the backward rule of a custom function's hijax form."""
    if type(primitive) is HiCustomVjp:
        return primitive.bwd
    return primitive.params.get("jvp_fun") or primitive.jvp_rule  # 0.11 has the first.


def hijax_consts(primitive: Any) -> int:
    """How many of the operands of a custom function's hijax form are values that the function closes over."""
    takes_none = IS_0_10 or "jvp_fun" in primitive.params  # Nor does the `custom_jvp` of 0.11.
    return 0 if takes_none else len(jax.tree.leaves(primitive.in_avals[0]))


def replace_subfun(subfun: Any, fn: Callable[..., Any]) -> Any:
    """`fn` in the form in which a custom derivative's `bind` takes `subfun`."""
    return linear_util.wrap_init(fn, debug_info=subfun.debug_info.with_unknown_names())


def append_cotangents(result: Any, more: list[Any]) -> Any:
    """What a flat `custom_vjp` backward rule returns, with more cotangents."""
    if isinstance(result, tuple):
        cotangents, logs = result
        return [*cotangents, *more], logs
    return [*result, *more]  # 0.10


def pull_back(pullback: Any, cotangents: Any) -> tuple[Any, dict[str, Any]]:
    """What the pullback of `jax.vjp` returns, and what the backward rules logged."""
    return pullback.with_logs(cotangents) if hasattr(pullback, "with_logs") else (pullback(cotangents), {})  # 0.10


def define_vjp(fn: Any, forward: Callable[..., Any], backward: Callable[..., tuple[Any, Any]]) -> None:
    """Gives a `custom_vjp` rules that see symbolic zeros. `backward` returns the cotangents and its logs."""
    if hasattr(fn, "defvjp_with_logs"):
        fn.defvjp_with_logs(forward, backward, symbolic_zeros=True)
    else:  # 0.10
        fn.defvjp(forward, lambda *args: backward(*args)[0], symbolic_zeros=True)


def hijax_backward(primitive: Any, residuals: Any, cotangents: Any) -> tuple[Any, Any]:
    """The cotangents and the logs of a hijax primitive's backward rule."""
    if IS_0_10:
        return primitive.vjp_bwd_retval(residuals, cotangents), None
    return primitive.vjp_bwd_retval_logs(residuals, cotangents)


@contextlib.contextmanager
def _setting(flags: Sequence[Any], value: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for flag in flags:
            stack.enter_context(flag(value))
        yield


@contextlib.contextmanager
def classic_custom_calls() -> Iterator[None]:
    """Makes `custom_jvp` and `custom_vjp` bind their own primitives, whatever JAX's flags say.

    jaxtap's own rules need that, since in 0.10 the hijax form of `custom_vjp` lacks symbolic zeros within a `remat`.
    """
    with _setting(CUSTOM_FLAGS, False):
        yield


_CALL_JVP, _CALL_VJP = jax.custom_jvp.__call__, jax.custom_vjp.__call__


def has_classic_form(custom: Any) -> bool:
    """Whether a `custom_jvp` or `custom_vjp` function uses nothing that only hijax has."""
    return not any(vars(custom).get(option) for option in ("remat_rules", "generic_batching"))


def call_as_classic(custom: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a copy of a custom function, which it may change, as if the hijax flags were off for that call alone."""
    flags = [flag for flag in CUSTOM_FLAGS if flag.value]
    if isinstance(custom, HiVjpFunction):  # 0.10
        with classic_custom_calls():
            made, custom = custom, jax.custom_vjp(custom.f, tuple(sorted(custom.static_argnums)))
        custom.defvjp(made.fwd, made.bwd, symbolic_zeros=made.symz)
    call: Any = _CALL_JVP if isinstance(custom, jax.custom_jvp) else _CALL_VJP
    if not flags:
        return call(custom, *args, **kwargs)
    function = custom.fun

    @functools.wraps(function)
    def with_flags(*args: Any, **kwargs: Any) -> Any:
        with _setting(flags, True):
            return function(*args, **kwargs)

    # The classic `optimize_remat` has no second derivative, and the other has.
    vars(custom).update(fun=with_flags, **({"optimize_remat": False} if VJP_FLAG in flags else {}))
    with classic_custom_calls():
        return call(custom, *args, **kwargs)
