"""Marks the Python values that a module, a function or `tap` takes and returns.

A value goes on as it is, and leaves a *request* for the marker. That can gate an array which the call has made, since
all who read it later read the call's result. An array that is merely passed on has other readers, so for an adjoint
or an edit it is first replaced by an *alias*: a second object for the same array. Only a tuple is copied for that.
"""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray, Tracer

from jaxtap._frontends.lending import lending
from jaxtap._jax import compat, traces
from jaxtap._marking import marks, session, skip_reasons
from jaxtap._marking.labels import Call
from jaxtap._marking.live import MarkingTrace
from jaxtap._marking.reuse import Reuse
from jaxtap._trees import cut, flatten, hides_tracers, is_array, is_inexact, is_number

_PLAIN_TYPES = frozenset({dict, list, tuple, compat.DeviceArray})  # `isinstance` is slow for a variable.
# For a library that knows arrays by identity. Each is called with a new alias and its array.
alias_listeners: list[Callable[[Any, Any], None]] = []


class NumpyArguments(dict[int, np.ndarray]):
    """The NumPy arrays that a wrapper was called with, by identity. `jax.jit` would have made JAX arrays of them."""


def is_stateful(value: object) -> bool:
    """Whether `value` is an NNX object. Those are known by identity, so they are never taken apart like pytrees."""
    if type(value) in _PLAIN_TYPES:
        return False
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


def _is_variable(value: object) -> bool:
    return is_stateful(value) and isinstance(value, sys.modules["flax.nnx"].Variable)


def arrays_in(value: Any) -> list[Any]:
    return list(filter(is_array, flatten(value, is_stateful)[0]))


def holds_arrays(value: Any) -> bool:
    return bool(arrays_in(value))


def _hides_arrays(leaf: Any) -> bool:
    if isinstance(leaf, Tracer):  # A ref, a token or a hijax value. The tangent of an integer holds nothing.
        return not isinstance(jax.typeof(leaf), ShapedArray)
    return _is_variable(leaf) or (not is_stateful(leaf) and hides_tracers(leaf))


def _would_wrap(leaf: Any) -> bool:
    """Whether a leaf holds NumPy integers that JAX would change as it cuts them to 32 bits."""
    if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.kind not in "iu":
        return False
    return bool(np.any(leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False) != leaf))


def _can_be_captured(leaf: Any) -> bool:
    return (is_array(leaf) or is_number(leaf)) and not _would_wrap(leaf)


def request(call: Call, slot: str, value: Any, **changes: Any) -> None:
    """Asks the marker for the marks of the arrays and numbers in a Python value."""
    leaves, template = cut(value, _can_be_captured, is_stateful, named=True)
    constants = tuple((index, leaf) for index, leaf in enumerate(leaves) if not isinstance(leaf, jax.Array))
    mark = marks.new_mark(call, slot, leaves, template).replace(phase="request", gated=(), constants=constants)
    if slot == "intermediates" and (hiding := [leaf for leaf in template.leaves if _hides_arrays(leaf)]):
        kind = type(jax.typeof(hiding[0]) if isinstance(hiding[0], Tracer) else hiding[0]).__name__
        mark = mark.lacking(skip_reasons.hides_arrays(kind))
    elif any(_would_wrap(leaf) or (slot == "intermediates" and type(leaf) is int) for leaf in template.leaves):
        mark = mark.lacking(skip_reasons.TOO_LARGE)
    mark = mark.replace(**changes)
    if session.is_under_foreign_interpreter():
        # A record without operands is nothing to such an interpreter, which hands it on.
        mark, leaves = mark.replace(present=(), batch_dims=(), problem=skip_reasons.FOREIGN_INTERPRETER), []
        if mark.phase == "opening":
            return
    if mark.phase == "request" and any(each.needs.edits for each in session.sessions()):
        call.note_arrays(slot, leaves)
    marks.record(mark, leaves)


def can_alias(call: Call, value: Any) -> bool:
    """Whether a leaf may become a traced array, and would gain by it. Later code may need a constant to stay one."""
    if session.sessions()[-1].needs.parents and (isinstance(value, Tracer) or not session.wants_gates()):
        return isinstance(value, Tracer) and is_array(value)
    if is_number(value):
        return call.kind == "tag" and is_inexact(jax.typeof(value)) and not compat.is_folding_constants()
    if not _can_be_captured(value):
        return False
    if isinstance(value, np.ndarray) and id(value) not in session.sessions()[-1].state(NumpyArguments):
        return False
    if compat.is_folding_constants() and not isinstance(value, Tracer):
        return False
    return session.sessions()[-1].needs.edits or is_inexact(jax.typeof(value))


def new_alias(call: Call, array: Any) -> Any:
    alias = marks.lone_gate(call, array, "alias")
    for listener in alias_listeners if isinstance(array, jax.Array) else ():
        listener(alias, array)
    return alias


def with_aliases(value: Any, alias_of: Callable[[Any], Any]) -> Any:
    """A value with `alias_of` each leaf that is bare or in tuples. It is the same object if no leaf has changed."""
    if not session.wants_aliases() or session.is_under_foreign_interpreter():
        return value
    return _aliased(value, alias_of)


def _aliased(node: Any, alias_of: Callable[[Any], Any]) -> Any:
    is_plain_tuple = type(node) is tuple or (isinstance(node, tuple) and hasattr(node, "_fields"))
    if not is_plain_tuple:
        return alias_of(node)
    items = [_aliased(item, alias_of) for item in node]
    is_unchanged = all(item is old for item, old in zip(items, node, strict=True))
    return node if is_unchanged else tuple.__new__(type(node), items)


def _is_made_by(call: Call, array: Any) -> bool:
    trace = traces.current_trace()
    if isinstance(trace, MarkingTrace):
        region = trace.marker.region_of(call)
        return region is not None and region.has_made(array)
    return any(getattr(entry.name, "call", None) is call for entry in compat.scopes_of_equation(array))


def mark_result(call: Call, value: Any) -> Any:
    """Marks what a module or a `tap` returns. Gives the value to go on with."""
    occurrences = collections.Counter(map(id, arrays_in(value)))

    def alias_of(leaf: Any) -> Any:
        is_last = occurrences[id(leaf)] == 1
        if not can_alias(call, leaf) or (is_last and _is_made_by(call, leaf)):
            return leaf
        occurrences[id(leaf)] -= 1
        return new_alias(call, leaf)

    value = with_aliases(value, alias_of)
    request(call, "intermediates", value)
    return value


def mark_tag(value: Any, name: str) -> Any:
    """What `tap` does."""
    if not session.begin_marking(Reuse.FOR_SAME_TAPS):
        return value
    call = Call("tag", name)
    with call.scope():
        return mark_result(call, value)


@contextlib.contextmanager
def marking_inputs(call: Call, given: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    """Marks the arguments that hold arrays, which come in signature order. Yields those to pass in their place."""

    def alias_of(leaf: Any) -> Any:
        return new_alias(call, leaf) if can_alias(call, leaf) else leaf

    with lending(given.values(), lambda item: with_aliases(item, alias_of), is_stateful):
        passed = {key: with_aliases(value, alias_of) for key, value in given.items()}
        request_inputs(call, passed)
        yield passed


def request_inputs(call: Call, arguments: Mapping[Any, Any]) -> None:
    inputs = tuple(filter(holds_arrays, arguments.values()))
    request(call, "inputs", inputs[0] if len(inputs) == 1 else inputs)
