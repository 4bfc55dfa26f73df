"""Calls an edit that is a function, for each example of the operands of a gate."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtap._errors import explain
from jaxtap._frontends.values import is_stateful
from jaxtap._jax import compat, custom_calls, traces
from jaxtap._jaxpr.interpreter import Value
from jaxtap._lowering.extras import NAMES, Extras, call_with
from jaxtap._lowering.patch.chosen_steps import if_chosen, is_chosen
from jaxtap._lowering.patch.fitting import check_absent, conformed, new_leaves, unreached
from jaxtap._lowering.patch.plan import Route, Target
from jaxtap._lowering.patch.timely_rules import RulesInEdit
from jaxtap._marking.marks import IsBatched, MarkParams
from jaxtap._marking.session import running_user_code
from jaxtap._trees import cut, flatten, is_array, joined

EDIT_NAMES = (*NAMES, "inputs", "taps")  # What an edit may ask for.

_LEAKED = (
    "uses a value that was kept from another trace, and exists only there. If another edit kept it, name that site in "
    "`read`, and give this edit a parameter `taps`."
)


class Supplies(NamedTuple):
    """What an edit takes beside its value."""

    extras: Extras  # Those that are the same for all examples.
    steps: tuple[Value, ...]  # Of the loops around it, if it is only for some of them.
    read: list[Value]  # For each of `Reading.leaves`, with the lanes in front that it shares with the edit.


def read_lanes(target: Target, mark: MarkParams) -> list[IsBatched]:
    """For each array that an edit reads: which of the `vmap`s that a gate has been through batch it."""
    count = len(target.record.mark.sizes)
    return [leaf.lanes(count)[count - len(mark.sizes) :] for leaf in target.reading.leaves]


def call_edit(target: Target, edit: Callable[..., Any], extras: Extras, *values: Any) -> Any:
    """Runs the user's function. It raises if the function has an effect that would be lost."""
    extras, what = dict(extras), str(target)
    if "args" in extras:  # A copy of its own shows what the edit changes.
        extras["args"] = joined(cut(extras["args"], is_array))
    state, known = _state_in(extras.get("args")), set(map(id, compat.escaped_constants()))
    try:
        with running_user_code(), _timely_rules(target):
            result = call_with(extras, edit, *values)
    except jax.errors.UnexpectedTracerError as error:
        raise ValueError(f"{what} {_LEAKED}") from error
    except Exception as error:
        explain(error, f"jaxtap: this was raised by {what[0].lower()}{what[1:]}.")
        raise
    used = [stale for stale in compat.escaped_constants() if id(stale) not in known]
    if used or any(map(compat.has_escaped, jax.tree.leaves(result))):
        raise ValueError(f"{what} {_LEAKED}")
    if list(map(id, _state_in(extras.get("args")))) != list(map(id, state)):
        raise ValueError(
            f"{what} changes the state of an NNX object in `args`, and that change would be lost. Give the object to "
            "the model, or compute the state from what jaxtap.transform captures."
        )
    return result


@contextlib.contextmanager
def _timely_rules(target: Target) -> Iterator[None]:
    if not (target.is_early and target.route is Route.VALUE):
        yield
        return
    order = len(target.record.eqn_context.passes)
    with custom_calls.classic_custom_calls(), traces.under(RulesInEdit(target, order)):
        yield


def _state_in(args: Any) -> list[Value]:
    objects = filter(is_stateful, flatten(args, is_stateful)[0])
    return list(filter(is_array, jax.tree.leaves(list(objects))))


def _read_only(constant: Any) -> Any:
    """A NumPy array in a site's value is the model's own, which an edit must not write to."""
    return np.broadcast_to(constant, constant.shape, subok=True) if isinstance(constant, np.ndarray) else constant


def apply_function(
    target: Target, mark: MarkParams, edit: Callable[..., Any], leaves: list[Value], supplies: Supplies
) -> list[Value]:
    """The new leaves of a gate. They have their lanes in front."""
    what = str(target)

    def one_example(examples: Sequence[Value], read: Sequence[Value]) -> list[Value]:
        present, lacking = dict(zip(mark.present, examples, strict=True)), unreached(mark)
        # What an edit makes of these zeros is computed at once, to see that it is still zero.
        with jax.ensure_compile_time_eval() if lacking else contextlib.nullcontext():
            zeros = {index: jnp.zeros(mark.avals[index].shape, mark.avals[index].dtype) for index in lacking}
            known = {index: _read_only(constant) for index, constant in mark.constants} | zeros | present
            value = mark.template.present([known.get(index) for index in range(len(mark.avals))])
            own = {"inputs": value} if target.slot == "inputs" else {}
            result = call_edit(target, edit, {**supplies.extras, **own, **target.reading.extras(read, what)}, value)
            new = new_leaves(mark, result, what)
            check_absent(mark, new, what)
        return [conformed(new[index], jax.typeof(old), what) for index, old in present.items()]

    fn, lanes = one_example, read_lanes(target, mark)
    for level in reversed(range(len(mark.sizes))):
        axes = [None if batch_dims[level] is None else 0 for batch_dims in mark.batch_dims[: len(leaves)]]
        read_axes = [0 if is_batched[level] else None for is_batched in lanes]
        if 0 in axes or 0 in read_axes:
            fn = jax.vmap(fn, (axes, read_axes), axes, mark.names[level])
    try:
        return if_chosen(is_chosen(target.steps, supplies.steps), lambda: fn(leaves, supplies.read), lambda: leaves)
    except ValueError as error:
        if "out_axes" in str(error):
            explain(error, f"jaxtap: {what} mixes a batched value into one that vmap does not batch.")
        raise
