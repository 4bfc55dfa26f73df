"""One rule for each kind of construct whose bodies the interpreter can rewrite.

A rule runs the pass over the bodies, binds the primitive again with all its parameters, and moves the bodies'
extra outputs to the frame. An opaque construct is bound unchanged, and the sites in it are reported as skipped.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from jaxtap._jax import compat
from jaxtap._jax.batching import lane_is_running, lane_max, mask_for, select_leading
from jaxtap._jax.compat import Jaxpr
from jaxtap._jax.meshes import replicated
from jaxtap._jaxpr.constructs import Construct, Kind, as_switch_branch
from jaxtap._jaxpr.interpreter import (
    RULES,
    ExtraOutputs,
    Frame,
    Interpreter,
    Rule,
    Staged,
    Value,
    bind,
    in_avals,
    stage,
)
from jaxtap._jaxpr.stream_tags import checked_predicate


def rule(kind: Kind) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        RULES[kind] = fn
        return fn

    return register


def _rewrite(interpreter: Interpreter, body: Jaxpr, frame: Frame) -> Staged:
    rewritten = lambda *args: (interpreter.run(body, args, frame), frame.take_extra_outputs())
    return interpreter.stage(rewritten, in_avals(body), body)


def _gather(staged: Staged, results: Sequence[Any], frame: Frame) -> list[Any]:
    outputs, extra_outputs = staged.tree.unflatten(results)
    frame.extra_outputs.update(extra_outputs)
    return outputs


def _split(values: Sequence[Any], first: int, second: int) -> tuple[list[Any], list[Any], list[Any]]:
    return list(values[:first]), list(values[first : first + second]), list(values[first + second :])


def _step_type() -> ShapedArray:
    """On the mesh that is set, or a `vmap` over an explicit axis could not batch a branch that takes the step."""
    return ShapedArray((), np.int32, sharding=NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec()))


@rule(Kind.JIT)
def _jit(interpreter: Interpreter, eqn: JaxprEqn, construct: Construct, args: list[Value], frame: Frame) -> list[Value]:
    body = _rewrite(interpreter, construct.bodies[0], frame.inside())
    params = dict(eqn.params, jaxpr=compat.closed(body.jaxpr))
    # The rewritten body takes what it closed over first, and gives its extra outputs last.
    inputs = len(body.consts)
    outputs = len(body.jaxpr.outvars) - len(eqn.outvars)
    for name, default in (("in_shardings", compat.UNSPECIFIED), ("in_layouts", None), ("donated_invars", False)):
        params[name] = (default,) * inputs + tuple(params[name])
    for name, default in (("out_shardings", compat.UNSPECIFIED), ("out_layouts", None)):
        params[name] = tuple(params[name]) + (default,) * outputs
    return _gather(body, bind(eqn, [*body.consts, *args], params), frame)


@rule(Kind.REMAT)
def _remat(
    interpreter: Interpreter, eqn: JaxprEqn, construct: Construct, args: list[Value], frame: Frame
) -> list[Value]:
    body = _rewrite(interpreter, construct.bodies[0], frame.inside())
    params = dict(eqn.params, jaxpr=body.jaxpr)
    if isinstance(params["prevent_cse"], tuple):
        params["prevent_cse"] = (False,) * len(body.consts) + params["prevent_cse"]
    return _gather(body, bind(eqn, [*body.consts, *args], params), frame)


@rule(Kind.CALL)
def _call(
    interpreter: Interpreter, eqn: JaxprEqn, construct: Construct, args: list[Value], frame: Frame
) -> list[Value]:
    return interpreter.run(construct.bodies[0], args, frame.at(0))


@rule(Kind.BRANCH)
def _cond(
    interpreter: Interpreter, eqn: JaxprEqn, construct: Construct, args: list[Value], frame: Frame
) -> list[Value]:
    index, *operands = args
    originals = construct.bodies
    branches = [
        _rewrite(interpreter, body, frame.inside(i, guard=index == i if interpreter.tracks_lanes else None))
        for i, body in enumerate(originals)
    ]
    all_extra_outputs = {key: avals for branch in branches for key, avals in branch.avals[1].items()}
    consts = list({id(const): const for branch in branches for const in branch.consts}.values())

    def widen(branch: Staged, original: Jaxpr) -> Staged:
        """Gives a branch the operands and the extra outputs of all branches."""

        def run(*values: Any) -> tuple[list[Any], ExtraOutputs]:
            passed = dict(zip(map(id, consts), values, strict=False))
            own = branch.with_consts([passed[id(const)] for const in branch.consts])
            outputs, extra_outputs = own(*values[len(consts) :])
            others = {key: avals for key, avals in all_extra_outputs.items() if key not in extra_outputs}
            return outputs, extra_outputs | jax.tree.map(compat.zeros, others)

        return stage(run, [*map(jax.typeof, consts), *in_avals(original)], original)

    branches = list(map(widen, branches, originals))
    jaxprs = [branch.jaxpr for branch in branches]
    if interpreter.tracks_lanes and construct.is_if_else:
        # A `vmap` lays the branches out one after another, and sites are numbered in the order of their calls.
        index, jaxprs = 1 - index, [as_switch_branch(jaxpr) for jaxpr in reversed(jaxprs)]
    params = dict(eqn.params, branches=tuple(map(compat.closed, jaxprs)))
    return _gather(branches[0], bind(eqn, [index, *consts, *operands], params), frame)


@rule(Kind.SCAN)
def _scan(
    interpreter: Interpreter, eqn: JaxprEqn, construct: Construct, args: list[Value], frame: Frame
) -> list[Value]:
    [body], length = construct.bodies, eqn.params["length"]
    consts, init, xs = _split(args, construct.consts, construct.carried)
    steps = [jnp.arange(length, dtype=np.int32)] if interpreter.counts_steps(construct) else []

    def rewritten(*values: Any) -> tuple[list[Any], list[Any], ExtraOutputs]:
        inner = frame.inside(step=values[0] if steps else None)
        outputs = interpreter.run(body, values[len(steps) :], inner)
        return interpreter.carry(eqn, outputs[: len(init)], inner), outputs[len(init) :], inner.extra_outputs

    staged = interpreter.stage(rewritten, [_step_type() for _ in steps] + in_avals(body), body)
    accumulator = interpreter.accumulator(construct, staged.avals[2], frame)

    def step(state: Any, row: Any) -> tuple[Any, Any]:
        (carry, kept), (index, x) = state, row
        carry, y, extra_outputs = staged(*index, *consts, *carry, *x)
        kept, stacked = accumulator.add(kept, extra_outputs)
        return (carry, kept), (y, stacked)

    unroll = 1 if accumulator.keeps_order else eqn.params["unroll"]
    # `scan` takes a symbolic length only from its rows.
    options = {"length": None if steps or xs else length, "reverse": construct.is_reversed, "unroll": unroll}
    (carry, kept), (ys, stacked) = jax.lax.scan(step, (init, accumulator.start()), (steps, xs), **options)
    frame.extra_outputs.update(accumulator.finish(kept, stacked))
    return [*carry, *ys]


@rule(Kind.WHILE)
def _while(
    interpreter: Interpreter, eqn: JaxprEqn, construct: Construct, args: list[Value], frame: Frame
) -> list[Value]:
    body, condition = construct.bodies
    condition_consts, consts, init = _split(args, construct.condition_consts, construct.consts)
    # A batched loop steps every lane until the last one is done, and discards the steps past each lane's end.
    batched = construct.is_batched_loop
    masked = batched or interpreter.tracks_lanes

    def predicate(carry: list[Any]) -> Any:
        [result] = interpreter.run(condition, [*condition_consts, *carry], frame.inside(1))
        return checked_predicate(result, construct.bodies) if masked else result  # JAX will not see it batched.

    # Each list is empty or has one entry, so that a loop carries nothing that it has no use for.
    first_step = [np.int32(0)] if interpreter.counts_steps(construct) else []
    with interpreter.moved_condition(is_first=True):
        first_mask = [predicate(init)] if masked else []

    def rewritten(*values: Any) -> tuple[list[Any], ExtraOutputs]:
        step, mask, carry = _split(values, len(first_step), len(first_mask))
        inner = frame.inside(step=step[0] if step else None, guard=mask[0] if mask else None)
        return interpreter.carry(eqn, interpreter.run(body, [*consts, *carry], inner), inner), inner.extra_outputs

    counters = [_step_type() for _ in first_step] + list(map(jax.typeof, first_mask))
    staged = interpreter.stage(rewritten, [*counters, *in_avals(body)[len(consts) :]], body)
    accumulator = interpreter.accumulator(construct, staged.avals[1], frame)

    def proceeds(state: Any) -> Any:
        carry, _, _, mask = state
        return lane_max(jnp.any(mask[0])) if mask else predicate(carry)

    def advance(state: Any) -> Any:
        carry, kept, step, mask = state
        mask = mask if batched else [lane_is_running(running) for running in mask]
        stepped, extra_outputs = staged(*step, *mask, *carry)
        kept, _ = accumulator.add(kept, extra_outputs)
        if mask:
            pairs = zip(stepped, carry, strict=True)
            stepped = [select_leading(mask_for(mask[0], old), new, old) for new, old in pairs]
            with interpreter.moved_condition(is_first=False):
                mask = [predicate(stepped)]
        return stepped, kept, [index + 1 for index in step], mask

    carry, kept, _, _ = jax.lax.while_loop(proceeds, advance, (init, accumulator.start(), first_step, first_mask))
    frame.extra_outputs.update(accumulator.finish(kept, {}))
    return carry


@rule(Kind.SHARD_MAP)
def _shard_map(
    interpreter: Interpreter, eqn: JaxprEqn, construct: Construct, args: list[Value], frame: Frame
) -> list[Value]:
    mapped = construct.mapped
    assert mapped is not None

    def rewritten(ambient: Any, *blocks: Any) -> tuple[tuple[Any, ...], ExtraOutputs]:
        inner = Frame(frame.inside().position, ambient)
        outputs = interpreter.run(construct.bodies[0], blocks, inner)
        interpreter.end_of_shard(mapped, inner)
        return tuple(outputs), jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), inner.extra_outputs)

    in_specs = (PartitionSpec(), *eqn.params["in_specs"])
    out_specs = (tuple(eqn.params["out_specs"]), PartitionSpec(mapped.axes))
    outputs, extra_outputs = mapped.apply(rewritten, in_specs, out_specs)(
        jax.tree.map(replicated, frame.ambient), *args
    )
    frame.extra_outputs.update(extra_outputs)
    return list(outputs)


@rule(Kind.CUSTOM)
def _custom_call(
    interpreter: Interpreter, eqn: JaxprEqn, construct: Construct, args: list[Value], frame: Frame
) -> list[Value]:
    primal = _rewrite(interpreter, construct.bodies[0], frame.inside())
    return _gather(primal, interpreter.custom_call(eqn, primal, args, frame), frame)
