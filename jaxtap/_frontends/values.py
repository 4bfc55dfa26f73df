"""Marks the Python values that a module, a function or `tap` takes and returns."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.core import ShapedArray, Tracer

from jaxtap._jax import compat
from jaxtap._marking import marks, skip_reasons
from jaxtap._marking.labels import Call
from jaxtap._marking.session import begin_marking, sessions
from jaxtap._trees import Template, cut, flatten, hides_tracers, is_array, is_inexact, is_number

_STATEFUL_TYPES = (nnx.Pytree, nnx.Variable)
_PLAIN_TYPES = frozenset({dict, list, tuple, compat.DeviceArray})  # `isinstance` is slow for a variable.


def is_stateful(value: object) -> bool:
    """Whether `value` is an NNX object. Those are known by identity, so they are never taken apart like pytrees."""
    return type(value) not in _PLAIN_TYPES and isinstance(value, _STATEFUL_TYPES)


def holds_arrays(value: Any) -> bool:
    return any(map(is_array, flatten(value, is_stateful)[0]))


def _hides_arrays(leaf: Any) -> bool:
    if isinstance(leaf, Tracer):  # A ref, a token or a hijax value. The tangent of an integer holds nothing.
        return not isinstance(jax.typeof(leaf), ShapedArray)
    return isinstance(leaf, nnx.Variable) or (not is_stateful(leaf) and hides_tracers(leaf))


def describe_value(call: Call, slot: str, value: Any) -> tuple[list[Any], Template, marks.MarkParams]:
    """The arrays and numbers in a Python value, the rest of it, and the parameters for a mark without a gate."""
    leaves, template = cut(value, lambda leaf: is_array(leaf) or is_number(leaf), is_stateful, named=True)
    constants = tuple((index, leaf) for index, leaf in enumerate(leaves) if is_number(leaf))
    mark = marks.new_mark(call, slot, leaves, template).replace(gated=(), constants=constants)
    if slot == "intermediates" and (hiding := [leaf for leaf in template.leaves if _hides_arrays(leaf)]):
        kind = type(jax.typeof(hiding[0]) if isinstance(hiding[0], Tracer) else hiding[0]).__name__
        mark = mark.lacking(skip_reasons.hides_arrays(kind))
    elif slot == "intermediates" and any(type(leaf) is int for leaf in template.leaves):
        mark = mark.lacking(skip_reasons.TOO_LARGE)
    return leaves, template, mark


def note_value(call: Call, slot: str, value: Any, **changes: Any) -> None:
    """Records a Python value, and gives it no gate."""
    leaves, _, mark = describe_value(call, slot, value)
    marks.record(mark.replace(**changes), leaves)


def mark_value(
    call: Call, slot: str, value: Any, *, is_made_from_no_array: bool = False, untouched: Collection[int] = ()
) -> Any:
    """Marks the arrays in a Python value, and returns it with the marked ones.

    `is_made_from_no_array` says that it was made from no array, so that NumPy arrays in it should stay such. The
    arrays whose identities are in `untouched` get no gate.
    """
    leaves, template, mark = describe_value(call, slot, value)

    def is_gated(leaf: Any) -> bool:
        # The code that follows may need a constant to stay one: for a shape, an index or an `if`.
        if isinstance(leaf, Tracer) or compat.is_folding_constants():
            return isinstance(leaf, Tracer)
        if is_number(leaf):
            return call.kind == "tag" and is_inexact(jax.typeof(leaf))
        stays_numpy = is_made_from_no_array and isinstance(leaf, np.ndarray)
        return sessions()[-1].needs.edits or (is_inexact(jax.typeof(leaf)) and not stays_numpy)

    gated = tuple(index for index, leaf in enumerate(leaves) if id(leaf) not in untouched and is_gated(leaf))
    constants = tuple((index, number) for index, number in mark.constants if index not in gated)
    marked = marks.insert(mark.replace(gated=gated, constants=constants), leaves)
    return template.fill(marked) if gated else value


def mark_tag(value: Any, name: str) -> Any:
    """What `tap` does."""
    if not begin_marking():
        return value
    call = Call("tag", name)
    with call.scope():
        return mark_value(call, "intermediates", value)


@contextlib.contextmanager
def marked_inputs(call: Call, given: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    """Marks the arguments that hold arrays, which come in signature order. Gives those to pass in their place."""
    keys = [key for key, value in given.items() if holds_arrays(value)]
    if len(keys) == 1:
        marked = [mark_value(call, "inputs", given[keys[0]])]
    else:
        marked = mark_value(call, "inputs", tuple(given[key] for key in keys))
    passed = dict(given) | dict(zip(keys, marked, strict=True))
    with _writing_through([(given[key], passed[key]) for key in keys]):
        yield passed


def _entries(container: Any) -> dict[Any, Any]:
    return dict(container) if type(container) is dict else dict(enumerate(container))


@contextlib.contextmanager
def _writing_through(pairs: list[tuple[Any, Any]]) -> Iterator[None]:
    """Repeats in each original what is written to its copy, as a module may do with a cache that it is given."""
    watched, originals = [], {}
    for original, copy in pairs:
        originals[id(copy)] = original
        if original is not copy and type(original) in (dict, list, tuple):
            watched.append((original, copy, _entries(copy)))
            pairs.extend(zip(_entries(original).values(), _entries(copy).values(), strict=True))
    yield
    for original, copy, before in watched:
        now = _entries(copy)
        if list(now) != list(before) or any(now[key] is not before[key] for key in now):
            now = {key: originals.get(id(value), value) for key, value in now.items()}
            original.clear()
            original.update(now) if type(original) is dict else original.extend(now.values())
