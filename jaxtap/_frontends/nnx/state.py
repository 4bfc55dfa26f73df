"""Carries NNX objects into a trace as copies, and their changes back out to the originals."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from flax import nnx
from flax.errors import TraceContextError
from flax.nnx.graphlib import GRAPH_CONTEXT
from flax.nnx.pytreelib import PytreeState
from jax.core import Tracer

from jaxtap._errors import explain
from jaxtap._frontends.objects import Objects, Packed
from jaxtap._frontends.values import is_stateful
from jaxtap._trees import Template, cut, flatten, is_array, is_data

_CLOSURE_HINT = "jaxtap: a module that changes state cannot be closed over; pass it as an argument."
_TRAINER_HINT = "To watch a trainer that holds it, run that within `with jaxtap.watching():`."


def nodes(objects: Sequence[Any]) -> list[Any]:
    """Every NNX object and variable that `objects` hold, in an order that copies share."""
    if not objects:
        return []
    return [node for _, node in nnx.iter_graph(list(objects), graph=True) if is_stateful(node)]


def _contents(node: Any) -> dict[str, Any]:
    if isinstance(node, nnx.Variable):
        return {"value": node.get_raw_value(), "metadata": node.get_metadata()}
    return {name: value for name, value in vars(node).items() if not isinstance(value, PytreeState)}


def _is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    is_plain = type(old) is type(new) and not (is_stateful(old) or is_array(old))
    return is_plain and (old == new) is True


class Snapshot:
    """Notes what copies hold before a call, to tell afterwards what it changed."""

    def __init__(self, copies: Sequence[Any]) -> None:
        self.nodes = nodes(copies)
        self._before = [{k: flatten(v, is_stateful) for k, v in _contents(node).items()} for node in self.nodes]

    def changes(self) -> dict[int, tuple[dict[str, Any], tuple[str, ...]]]:
        """By node: the attributes that were set, and the names of those that were deleted."""
        changes = {}
        for index, (node, before) in enumerate(zip(self.nodes, self._before, strict=True)):
            now = _contents(node)
            changed = {name: value for name, value in now.items() if not self._holds(before.get(name), value)}
            deleted = tuple(name for name in before if name not in now)
            if changed or deleted:
                changes[index] = changed, deleted
        return changes

    def was_changing(self, error: TraceContextError) -> bool:
        """Whether Flax refused a change to one of the copies, and so not to an object that is closed over."""
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        return any(node is frame.f_locals.get("self") for node in self.nodes)

    @staticmethod
    def _holds(before: Any, value: Any) -> bool:
        leaves, structure = flatten(value, is_stateful)
        return before is not None and before[1] == structure and all(map(_is_same, before[0], leaves))


def _apply_changes(originals: Sequence[Any], changes: dict[int, tuple[dict[str, Any], tuple[str, ...]]]) -> None:
    message = "Cannot change an NNX object that was made under another JAX transformation."
    for index in changes:  # All are checked first, so that an error leaves the model as it was.
        node = originals[index]
        if not (node._can_update if isinstance(node, nnx.Variable) else node._pytree__state.trace_state.is_valid()):
            raise TraceContextError(f"{message}\n{_CLOSURE_HINT} Around jaxtap, use nnx.jit and not jax.jit.")
    for index, (changed, deleted) in changes.items():
        node = originals[index]
        if isinstance(node, nnx.Variable):
            if "value" in changed:
                node.set_raw_value(changed["value"])
            if "metadata" in changed:
                node.set_metadata(**changed["metadata"])
            continue
        vars(node).update(changed)
        for name in deleted:
            del vars(node)[name]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _PackedObjects(Packed):
    """A Python value without its traced arrays. The NNX objects in it are copies of arguments, or new ones."""

    holes: tuple[int | str, ...]  # The index of an argument's node, "array" or "new".
    graph: Any
    state: Template
    shared: dict[int, int]  # From a node of the new objects to the argument's node that it is.

    @property
    def static_leaves(self) -> Sequence[Any]:
        return *self.template.leaves, *self.state.leaves

    def unpack(self, arrays: Sequence[Any], originals: Sequence[Any]) -> Any:
        count = self.holes.count("array")
        new = [] if self.graph is None else nnx.merge(self.graph, self.state.fill(arrays[count:]), copy=True)
        merged = nodes(new) if self.shared else []
        _swap(merged, {id(merged[index]): originals[original] for index, original in self.shared.items()})
        sources = {"array": iter(arrays), "new": iter(new)}
        return self.template.fill([next(sources[h]) if isinstance(h, str) else originals[h] for h in self.holes])


def _swap(holders: Sequence[Any], replacements: dict[int, Any]) -> None:
    for holder in holders:
        for name, value in () if isinstance(holder, nnx.Variable) else _contents(holder).items():
            found, template = cut(value, lambda leaf: id(leaf) in replacements, is_stateful)
            if found:
                vars(holder)[name] = template.fill([replacements[id(leaf)] for leaf in found])


def _pack(value: Any, copies: Sequence[Any], is_traced: Callable[[Any], bool]) -> tuple[list[Any], _PackedObjects]:
    indices = {id(node): index for index, node in enumerate(copies)}
    found, template = cut(value, lambda leaf: is_stateful(leaf) or is_traced(leaf), is_stateful)
    holes = tuple(indices.get(id(leaf), "new") if is_stateful(leaf) else "array" for leaf in found)
    arrays, new = ([leaf for leaf, hole in zip(found, holes, strict=True) if hole == kind] for kind in ("array", "new"))
    graph, state = nnx.split(new, graph=True) if new else (None, None)
    state_arrays, state_template = cut(state, is_traced)
    shared = {index: indices[id(node)] for index, node in enumerate(nodes(new)) if id(node) in indices}
    return arrays + state_arrays, _PackedObjects(template, holes, graph, state_template, shared)


class NnxObjects(Objects):
    graph: Any

    def __init__(self, originals: Sequence[Any]) -> None:
        super().__init__(originals)
        if not originals:
            return
        # Hijax variables under a transformation cannot be split. They, and those that hold refs, change in place.
        if any(isinstance(node, Tracer) for node in nodes(originals)):
            self.are_copied, self.has_hijax_variables = False, True
            return
        self.graph, state = nnx.split(originals, graph=True)
        self.leaves, self.state = cut(state, is_data)
        self.are_copied = not any(isinstance(leaf, jax.Ref) for leaf in self.state.leaves)
        # A plain variable comes apart into its value, so one that is left whole is in hijax mode.
        self.has_hijax_variables = any(map(is_stateful, self.state.leaves))

    def copies(self, leaves: Sequence[Any]) -> Sequence[Any]:
        if self.graph is None or not self.are_copied:
            return self.originals
        return nnx.merge(self.graph, self.state.fill(leaves), copy=True)

    def run(
        self, copies: Sequence[Any], call: Callable[[], Any], is_traced: Callable[[Any], bool]
    ) -> tuple[list[Any], Packed]:
        snapshot = Snapshot(copies if self.are_copied else [])
        try:
            result = call()
        except TraceContextError as error:
            if not snapshot.was_changing(error):
                explain(error, f"{_CLOSURE_HINT} {_TRAINER_HINT}")
            raise
        return _pack((result, snapshot.changes()), snapshot.nodes, is_traced)

    def unpack(self, arrays: Sequence[Any], packed: Packed) -> Any:
        if not isinstance(packed, _PackedObjects):  # It was traced before NNX was imported.
            return super().unpack(arrays, packed)
        # `nnx.cached_partial` fails unless a transformation takes its cache, and a kept program runs none.
        if GRAPH_CONTEXT.tmp_static_cache is not None:  # The assignment alone would not notice a rename.
            GRAPH_CONTEXT.tmp_static_cache = None
        originals = nodes(self.originals if self.are_copied else [])
        result, changes = packed.unpack(arrays, originals)
        _apply_changes(originals, changes)
        return result

    def differentiable_state(self, node: Any, kind: Any) -> Any:
        if not isinstance(node, nnx.Pytree):
            return node
        return nnx.state(node, nnx.Param if kind is None else kind, graph=True)

    def named_arrays(self, node: Any) -> Iterator[tuple[str, Any]]:
        for path, inner in nnx.iter_graph(node, graph=True) if is_stateful(node) else [((), node)]:
            name = "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in path)
            yield name, inner.get_raw_value() if isinstance(inner, nnx.Variable) else inner
