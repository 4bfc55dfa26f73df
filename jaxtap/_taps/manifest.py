"""Takes a `Taps` apart into named tensors and a description in JSON's types, and puts it together again.

This is version 1 of the format in docs/files.md. Every later release must read what it writes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, FlattenedIndexKey, SequenceKey

from jaxtap._errors import printable
from jaxtap._taps.assembly import Captured, Described, assembled
from jaxtap._taps.contents import ATTRIBUTES
from jaxtap._taps.leaves import as_array, children, name_of
from jaxtap._taps.rows import Leaf, are_counts, leaves, readable
from jaxtap._taps.summary_json import statistic_from_json, summary_from_json, timing_from_json, to_json
from jaxtap._taps.taps import Taps
from jaxtap._taps.tensors import to_tensor


def describe(taps: Taps) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The manifest of a capture, and its tensors by name."""
    found = list(leaves(taps, ATTRIBUTES))
    tensors: dict[str, np.ndarray] = {}
    nodes = (_store(leaf, name, tensors) for leaf, name in zip(found, _tensor_names(found), strict=True))
    timings = {(attribute, path): timing for attribute, path, timing in taps._summary.timings}
    untimed = {(leaf.attribute, leaf.path) for leaf in found if leaf.timing is None}
    without_steps = {(leaf.attribute, leaf.path, start) for leaf in found for start in _loops_without_steps(leaf)}
    entries = []
    for attribute in ATTRIBUTES:
        for path, value in getattr(taps, attribute).items():
            entry = {"attribute": attribute, "path": path, "value": _node(value, nodes, f"{attribute}[{path!r}]")}
            if (timing := timings.get((attribute, path))) and (attribute, path) not in untimed:
                entry["moment"] = timing.moment
                entry["loops"] = []
                for loop in timing.loops:
                    steps = None if (attribute, path, loop.start) in without_steps else loop.steps
                    entry["loops"].append(to_json(dataclasses.replace(loop, steps=steps)))
            entries.append(entry)
    summary = taps._summary
    manifest = {
        "paths": summary.paths,
        "roots": summary.roots,
        "aliases": dict(summary.aliases),
        "reduced": summary.reduced,
        "knows_statistics": summary.statistics is not None,
        "skipped": [{"path": path, "attribute": name, "reason": why} for path, name, why in summary.skipped],
        "entries": entries,
    }
    return manifest, tensors


def _loops_without_steps(leaf: Leaf) -> list[int]:
    """The start of each loop for whose rows no steps are known, as when `jax.tree.map` has cut some away."""
    loops = zip(leaf.loop_axes, leaf.timing.loops, strict=True) if leaf.timing else ()
    return [loop.start for axis, loop in loops if axis not in leaf.kept_steps]


def _tensor_names(found: list[Leaf]) -> list[str]:
    """A different name for each leaf. Leaf 0 of the site `blocks` gives way to the site `blocks/0`."""
    names: dict[int, str] = {}
    taken: set[str] = set()
    for index, leaf in sorted(enumerate(found), key=lambda item: len(item[1].keys)):
        site = f"{leaf.attribute}/{leaf.path}"
        name = printable("/".join((site, *leaf.keys)))
        if name in taken:
            name = printable(site + "".join(f"[{key}]" for key in leaf.keys))
        while name in taken:
            name += "'"
        names[index] = name
        taken.add(name)
    return [names[index] for index in range(len(found))]


def _store(leaf: Leaf, name: str, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    """Adds a leaf to `tensors`, and gives its node."""
    site = f"{leaf.attribute}[{leaf.path!r}]"
    if not readable(leaf.array):
        raise ValueError(
            f"Cannot save {site}: it is traced, abstract, deleted or partly on another host. Return the taps from "
            "the jitted function and save them outside it; with several hosts, gather or reduce them first."
        )
    if (stored := to_tensor(leaf.array)) is None:
        raise TypeError(f"Cannot save {site}: it has the dtype {leaf.array.dtype}. Keep only arrays of numbers.")
    tensors[name], dtype = stored
    node = {"tensor": name, "dtype": dtype, "rows": len(leaf.rows), "axes": leaf.axes.replace("d", "b")}
    if "d" in leaf.axes:  # The first readers of this version know no such letter.
        node["devices"] = [place for place, letter in enumerate(leaf.axes) if letter == "d"]
    if leaf.edges is not None:
        node["edges"] = list(map(repr, leaf.edges))  # As text, since JSON has no infinity.
    if not are_counts(leaf.seen):  # It is then like the result of any other reducer.
        return node
    if leaf.statistic is not None:
        node["statistic"] = to_json(leaf.statistic)
    if leaf.seen is not None:  # Nor would they take a tensor that no node names.
        node["seen"] = np.asarray(leaf.seen, np.float64).ravel().tolist()
    if leaf.remainder is not None:
        remainder = np.asarray(np.real(leaf.remainder), np.float64)
        node["remainder"] = np.nan_to_num(remainder).ravel().tolist()
    return node


def _node(value: Any, arrays: Iterator[dict[str, Any]], site: str) -> Any:
    """The structure of a value. `arrays` has the nodes of its arrays, in the order that `children` finds them."""
    if value is None:
        return None
    if (inside := children(value)) is None:
        if as_array(value) is None:
            raise TypeError(f"Cannot save {site}: it holds a {type(value).__name__}. Keep only arrays of numbers.")
        return next(arrays)
    if type(value) in (tuple, list):
        return {type(value).__name__: [_node(child, arrays, site) for _, child in inside]}
    if isinstance(value, Mapping) and jax.tree_util.all_leaves([value]):
        raise TypeError(f"Cannot save {site}: its {type(value).__name__} is not a pytree. Make it a dict.")
    keys = [_plain_key(key) for key, _ in inside]
    if len({type(key) for key in keys}) > 1:  # JAX sorts the keys of a dict, so they must be of one type.
        keys = list(map(str, keys))
    if len(set(keys)) < len(keys):
        raise ValueError(f"Cannot save {site}: two of its keys read the same as text: {keys}. Rename one.")
    return {"dict": [[key, _node(child, arrays, site)] for key, (_, child) in zip(keys, inside, strict=True)]}


def _plain_key(key: Any) -> str | int:
    if isinstance(key, SequenceKey):
        return key.idx
    if isinstance(key, DictKey | FlattenedIndexKey) and type(key.key) in (int, bool):
        return key.key  # pyright: ignore[reportReturnType]
    return name_of(key)


def rebuild(manifest: Mapping[str, Any], arrays: Mapping[str, Any]) -> Taps:
    """Undoes `describe`, given a manifest that has been checked and the array in each tensor."""
    entries = []
    for entry in manifest["entries"]:
        stored = _value(entry["value"], arrays)
        timing = timing_from_json({key: entry[key] for key in ("moment", "loops")}) if "loops" in entry else None
        # A container that became a dict may have its leaves in another order for JAX, so they are gathered anew.
        entries.append(Captured(entry["attribute"], entry["path"], _arrays_of(stored), jax.tree.leaves(stored), timing))
    shared = {key: manifest[key] for key in ("paths", "reduced", "roots")}
    skipped = [(each["path"], each["attribute"], each["reason"]) for each in manifest["skipped"]]
    summary = summary_from_json({**shared, "skipped": skipped, "aliases": manifest["aliases"].items()})
    return assembled(entries, summary, knows_statistics=manifest.get("knows_statistics", False))


def _described(node: Mapping[str, Any], array: Any) -> Described:
    devices = node.get("devices", ())
    axes = "".join("d" if place in devices else letter for place, letter in enumerate(node["axes"]))
    for_each_row = lambda key: np.array(node[key], np.float64).reshape(array.shape[: node["rows"]])
    seen, remainder = (for_each_row(key) if key in node else None for key in ("seen", "remainder"))
    edges = tuple(map(float, node.get("edges", ())))
    return Described(array, node["rows"], axes, edges, statistic_from_json(node.get("statistic")), seen, remainder)


def _value(node: Any, arrays: Mapping[str, Any]) -> Any:
    if node is None:
        return None
    if "tensor" in node:
        return _described(node, arrays[node["tensor"]])
    if "dict" in node:
        return {key: _value(child, arrays) for key, child in node["dict"]}
    if "tuple" in node:
        return tuple(_value(child, arrays) for child in node["tuple"])
    return [_value(child, arrays) for child in node["list"]]


def _arrays_of(value: Any) -> Any:
    """Unwraps each `Described`. `jax.tree.map` would sort the dicts."""
    if isinstance(value, dict):
        return {key: _arrays_of(child) for key, child in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map(_arrays_of, value))
    return value.array if isinstance(value, Described) else value
