"""Mends those of JAX's rules by which a construct around a stream would drop, repeat or invent events.

`_jax/patches.py` lists them. For a construct that can hold no stream, each defers to JAX's rule.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval as pe

from jaxtap import _frontends
from jaxtap._jax import compat, patches
from jaxtap._jax.compat import AxisData, Jaxpr
from jaxtap._jax.while_splitting import only_known_loop, with_later_loop
from jaxtap._jaxpr.constructs import bodies_in, construct_of, equations_within, holds_user_rules
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._jaxpr.effect_rules import keep_effects_for_good
from jaxtap._jaxpr.hijax import classic_remat
from jaxtap._jaxpr.interpreter import Value, stage
from jaxtap._jaxpr.stream_tags import MaskedAxis, refuse, refuse_batched_condition, streamed_paths, tag_p
from jaxtap._jaxpr.stripping import without
from jaxtap._lowering.stream.events import Channel, is_send
from jaxtap._lowering.stream.outer_gradient import warn_of_all_within
from jaxtap._marking.labels import hidden

Rule = Callable[..., Any]
Dims = Sequence[int | None]
_never_closed = contextlib.ExitStack()


def _masked(axis: AxisData, bodies: Sequence[Jaxpr]) -> AxisData:
    """A custom rule is traced only when it is needed. JAX keeps the axis for it, so a stream in it meets this one."""
    if not any(map(holds_user_rules, bodies)):
        return axis
    return MaskedAxis(*(getattr(axis, field.name) for field in dataclasses.fields(axis)))


def _batch_cond(rule: Rule, axis: AxisData, operands: Sequence[Value], dims: Dims, **params: Any) -> Any:
    if dims[0] is None or "branches_platforms" in params:  # All lanes are on one platform.
        return rule(axis, operands, dims, **params)
    if paths := streamed_paths(params["branches"]):
        refuse_batched_condition(paths)
    return rule(_masked(axis, params["branches"]), operands, dims, **params)


def _batch_while(rule: Rule, axis: AxisData, operands: Sequence[Value], dims: Dims, **params: Any) -> Any:
    """Only JAX's rule finds out whether the condition is batched. With no stream in sight, it counts as such."""
    bodies = params["body_jaxpr"], params["cond_jaxpr"]
    if not (paths := streamed_paths(bodies)):
        return rule(_masked(axis, bodies), operands, dims, **params)
    trial = stage(lambda: rule(axis, operands, dims, **params)[0], [])
    if any(construct_of(eqn).is_batched_loop for eqn in trial.jaxpr.eqns):
        refuse_batched_condition(paths)
    return rule(axis, operands, dims, **params)


def _channels(*bodies: Jaxpr) -> list[Channel]:
    """Those to which some jaxprs send, at any depth."""
    sends = (eqn for body in bodies for eqn, _ in equations_within(body) if is_send(eqn))
    return [channel for eqn in sends for channel in eqn.params["channels"]]


def _refuse_any(channels: Sequence[Channel], cause: str) -> None:
    if channels:
        refuse([channel.path for channel in channels], cause)


def _without_sends(sent: Sequence[Channel], loop: dict[str, Any]) -> dict[str, Any]:
    """The parameters of a `while` loop that runs after one which has sent to these channels."""
    silent = without(lambda eqn: is_send(eqn) and eqn.params["channels"][0] in sent, loop)
    repeated = [channel for channel in _channels(*jaxprs_in_params(silent)) if channel in sent]
    _refuse_any(repeated, "JAX runs the while_loop around the stream again for its derivative, with a hijax call in it")
    return silent


def _split_while(rule: Rule, trace: object, *operands: Value, **params: Any) -> Any:
    if not streamed_paths([params["body_jaxpr"], params["cond_jaxpr"]]):
        return rule(trace, *operands, **params)
    known = stage(lambda: only_known_loop(rule, operands, params), [])
    return with_later_loop(rule, trace, operands, params, _without_sends(_channels(known.jaxpr), params))


def _split_while_in_remat(rule: Rule, policy: object, unknown: Sequence[bool], at_hand: Any, eqn: JaxprEqn) -> Any:
    known, later, *rest = rule(policy, unknown, at_hand, eqn)
    if known is not None and streamed_paths(bodies_in(eqn)):
        later = later.replace(params=_without_sends(_channels(*bodies_in(known)), later.params))
    return known, later, *rest


def _transpose_while(rule: Rule, *args: Any, **params: Any) -> Any:
    cotangents = rule(*args, **params)  # It raises unless no cotangent reaches the loop.
    warn_of_all_within(params["body_jaxpr"])
    return cotangents


def _check_while(rule: Rule, *args: Any, **params: Any) -> Any:
    if paths := streamed_paths([params["cond_jaxpr"]]):
        refuse(paths, "the stream is in the condition of a while_loop, which checkify runs twice")
    return rule(*args, **params)


def _hoist(hoist: Rule, body: Jaxpr, consts: Sequence[Value], residuals: int, *rest: int) -> Any:
    """Moves nothing out of a scan if a send would go too."""

    def on_trial() -> None:
        hoist(body, consts, residuals, *rest)

    # The scan of a backward pass has sends and no tag.
    if tap_effect in body.effects and _channels(body) and _channels(stage(on_trial, []).jaxpr):
        return body, consts, [False] * residuals, []
    return hoist(body, consts, residuals, *rest)


def _split_scan_in_remat(rule: Rule, policy: object, unknown: Sequence[bool], at_hand: Any, eqn: JaxprEqn) -> Any:
    """Here JAX hoists in the midst of a long rule, whose forward part is a call of what it hoisted and of the scan."""
    forward, *rest = rule(policy, unknown, at_hand, eqn)
    if tap_effect in eqn.effects:
        call = forward.params["call_jaxpr"]
        hoisted = compat.with_body(call, eqns=call.eqns[:-1], outvars=[])
        cause = f"no step of the scan around the stream changes it, so under remat JAX {jax.__version__} sends it once"
        _refuse_any(_channels(hoisted), cause)
    return forward, *rest


def _call_remat(call: Rule, remat: Any, *operands: Value) -> Any:
    return classic_remat(remat, operands) if streamed_paths([remat.jaxpr]) else call(remat, *operands)


def _refuse_probed_loop(paths: Sequence[str]) -> None:
    """It would not do to send nothing in the extra run, since JAX may keep that trace for the real steps."""
    if any(front_end.is_in_probed_loop() for front_end in _frontends.loaded()):
        cause = "the nn.scan around the stream runs its body once more, unless it has check_constancy_invariants=False"
        refuse(paths, cause)


def _split_tag(trace: Any, *operands: Value, paths: Sequence[str]) -> list[Value]:
    _refuse_probed_loop(paths)
    return trace.default_process_primitive(tag_p, operands, {"paths": paths})


def _prune(prune: Rule, jaxpr: Jaxpr, *rest: Any) -> Any:
    if paths := streamed_paths([jaxpr]):
        _refuse_probed_loop(paths)
    return prune(jaxpr, *rest)


# A stream in a `jit` that has its trace runs no Python. But Flax splits that trace or, from JAX 0.12, prunes it.
pe.custom_partial_eval_rules[tag_p] = _split_tag


@functools.cache
def mend_for_good() -> None:
    rules = {
        patches.BATCH_COND: _batch_cond,
        patches.BATCH_WHILE: _batch_while,
        patches.SPLIT_WHILE: _split_while,
        patches.WHILE_REMAT: _split_while_in_remat,
        patches.WHILE_TRANSPOSE: _transpose_while,
        patches.CHECK_WHILE: _check_while,
        patches.CALL_REMAT: _call_remat,
        patches.PRUNE: _prune,
        **dict(zip(patches.SCAN_HOISTING, (_hoist, _split_scan_in_remat), strict=False)),
    }
    keep_effects_for_good()
    _never_closed.enter_context(patches.mended(rules))


def begin_stream(paths: Sequence[str]) -> None:
    """Lets the constructs around the running trace know that it sends the events of these sites."""
    if paths:
        mend_for_good()  # A streamed function may have been unpickled.
        _refuse_probed_loop(paths)
        with hidden():
            tag_p.bind(paths=tuple(dict.fromkeys(paths)))
