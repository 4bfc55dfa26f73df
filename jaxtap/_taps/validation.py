"""Checks each field of a manifest against docs/files.md, so that a file is refused at once or works throughout."""

from __future__ import annotations

import itertools
import math
import reprlib
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from jaxtap._taps.contents import ATTRIBUTES
from jaxtap._taps.merging import MERGEABLE
from jaxtap._taps.tensors import UnknownError, from_tensor

_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "true or false"}
_NODES = ("tensor", "tuple", "list", "dict")
_LARGEST_INDEX = 2**31 - 1
_MOST_ELEMENTS = 2**63 - 1
_DEEPEST_VALUE = 100  # Printing and comparing walk a value by recursion.


class FieldError(Exception):
    """Names a field of a file, and says what is wrong with it."""


class _Field:
    """A part of a manifest that knows its own name, such as `entries[2].loops[0].steps`."""

    def __init__(self, value: Any, name: str = "") -> None:
        self.value, self.name = value, name

    def refuse(self, problem: str) -> NoReturn:
        raise FieldError(f"the field `{self.name or 'jaxtap.manifest'}` {problem}")

    def require(self, holds: bool, wanted: str) -> None:
        if not holds:
            self.refuse(f"must be {wanted}, and is {reprlib.repr(self.value)}")

    def of_type(self, kind: type) -> Any:
        self.require(type(self.value) is kind, _KINDS[kind])
        return self.value

    def index(self, most: int = _LARGEST_INDEX) -> int:
        self.require(0 <= self.of_type(int) <= most, f"from 0 to {most}")
        return self.value

    def has(self, key: str) -> bool:
        return key in self.of_type(dict)

    def __getitem__(self, key: str) -> _Field:
        field = _Field(self.of_type(dict).get(key), f"{self.name}.{key}".removeprefix("."))
        return field if self.has(key) else field.refuse("is missing")

    def items(self) -> list[_Field]:
        return [_Field(item, f"{self.name}[{place}]") for place, item in enumerate(self.of_type(list))]


def checked_arrays(manifest: Any, names: Iterable[str], read: Callable[[str], np.ndarray]) -> dict[str, Any]:
    """Checks a manifest, and gives the array in each tensor. `names` are those of the tensors that the file has."""
    root = _Field(manifest)
    paths = root["paths"].items()
    _check_distinct((field, field.of_type(str)) for field in paths)
    checker = _Entries(root, names, read)
    for field in root["roots"].items():
        field.of_type(str)
    for path, alias in root["aliases"].of_type(dict).items():
        _Field(alias, f"aliases[{path!r}]").of_type(str)
    skipped, entries = root["skipped"].items(), root["entries"].items()
    for fields in (skipped, entries):
        _check_distinct((field, checker.place(field)) for field in fields)
    for field in skipped:
        field["reason"].of_type(str)
    for field in entries:
        checker.check(field)
    if unused := sorted(checker.names - checker.arrays.keys()):
        root["entries"].refuse(f"has no place for the tensor {unused[0]!r}")
    return checker.arrays


def _check_distinct(keyed: Iterable[tuple[_Field, Hashable]]) -> None:
    seen: dict[Hashable, _Field] = {}
    for field, key in keyed:
        if seen.setdefault(key, field) is not field:
            field.refuse(f"repeats {key!r}, which `{seen[key].name}` has")


class _Entries:
    """Checks entries against each other and against the tensors."""

    def __init__(self, root: _Field, names: Iterable[str], read: Callable[[str], np.ndarray]) -> None:
        self.reduced, self.names, self.read = root["reduced"], set(names), read
        self.reduced.of_type(bool)
        # Version 0.2 also stored the steps of rows that the user had cut away.
        self.is_after_0_2 = root.has("knows_statistics")
        self.knows_statistics = self.is_after_0_2 and root["knows_statistics"].of_type(bool)
        self.arrays: dict[str, Any] = {}
        self.loops: dict[int, _Field] = {}  # The first mention of each, by its start.

    def place(self, field: _Field) -> tuple[str, str]:
        attribute, path = field["attribute"], field["path"]
        if attribute.of_type(str) not in ATTRIBUTES:
            raise UnknownError(f"the attribute {attribute.value!r} in `{attribute.name}`")
        return attribute.value, path.of_type(str)

    def check(self, entry: _Field) -> None:
        value = entry["value"]
        nodes = self._array_nodes(value, value, 0)
        for node in nodes:
            self._check_array(node)
        _check_calls([node for node in nodes if node.has("statistic")])
        if entry.has("moment") or entry.has("loops"):
            if entry["moment"].value is not None:
                entry["moment"].index()
            loops = entry["loops"].items()
            for loop in loops:
                self._check_loop(loop)
            _check_distinct((loop["start"], loop["start"].value) for loop in loops)
            for node in nodes:
                _check_loop_axes(node, entry["loops"])
                if self.is_after_0_2:
                    _check_steps(node, self.arrays[node["tensor"].value], loops)

    def _array_nodes(self, node: _Field, value: _Field, depth: int) -> list[_Field]:
        if node.value is None:
            return []
        if depth > _DEEPEST_VALUE:
            value.refuse(f"is nested more than {_DEEPEST_VALUE} deep")
        kinds = [kind for kind in _NODES if node.has(kind)]
        node.require(len(kinds) == 1, "an object with just one of `tensor`, `tuple`, `list` and `dict`")
        if kinds == ["tensor"]:
            return [node]
        children = _dict_values(node["dict"]) if kinds == ["dict"] else node[kinds[0]].items()
        return [found for child in children for found in self._array_nodes(child, value, depth + 1)]

    def _check_array(self, node: _Field) -> None:
        name, dtype, axes = node["tensor"], node["dtype"], node["axes"]
        name.require(name.of_type(str) in self.names, "the name of a tensor in the file")
        if name.value in self.arrays:
            name.refuse(f"names the tensor {name.value!r} a second time")
        dtype.of_type(str)
        tensor = self.read(name.value)
        try:
            array = self.arrays[name.value] = from_tensor(tensor, dtype.value)
        except UnknownError as error:
            raise UnknownError(f"{error} in `{dtype.name}`") from None
        except (TypeError, ValueError):
            dtype.refuse(f"is {dtype.value!r}, which its tensor, a {tensor.dtype}{list(tensor.shape)}, cannot hold")
        rows = node["rows"].index(most=array.ndim)
        axes.require(set(axes.of_type(str)) <= set("lb"), "made of the letters l and b")
        axes.require(len(axes.value) <= rows, f"no longer than `rows`, which is {rows}")
        if node.has("edges"):
            self.reduced.require(self.reduced.value, f"true, since there is `{node['edges'].name}`")
            _check_edges(node["edges"], array)
        for place in node["devices"].items() if node.has("devices") else ():
            place.require(axes.value[place.index() :].startswith("b"), f"the place of a b in `{axes.name}`")
        if any(map(node.has, ("statistic", "seen", "remainder"))):
            if not (self.knows_statistics and self.reduced.value):
                node["statistic"].refuse("may only come if `knows_statistics` and `reduced` are true")
            _check_statistic(node, array)

    def _check_loop(self, loop: _Field) -> None:
        first = self.loops.setdefault(loop["start"].index(), loop)
        is_known = self.knows_statistics or loop.has("around_gradient")
        for key in ("reverse", "around_gradient") if is_known else ("reverse",):
            flag, same = loop[key], first[key]
            flag.require(flag.of_type(bool) == same.value, f"as `{same.name}`, whose loop has the same `start`")
        if loop.has("modules") and loop["modules"].value is not None:
            loop["modules"].index()
        if loop["steps"].value is not None:
            for step in loop["steps"].items():
                step.index()


def _dict_values(field: _Field) -> list[_Field]:
    pairs = []
    for pair in field.items():
        pair.require(len(pair.of_type(list)) == 2, "a key and a node")
        pairs.append(pair.items())
    for key, _ in pairs:
        key.require(type(key.value) in (str, int, bool), "a string, an integer or a boolean")
        key.require(type(key.value) is type(pairs[0][0].value), f"of the type of `{pairs[0][0].name}`")
    _check_distinct((key, key.value) for key, _ in pairs)
    return [value for _, value in pairs]


def _check_loop_axes(node: _Field, loops: _Field) -> None:
    axes = node["axes"]
    pooled = sum(loop.get("around_gradient", False) for loop in loops.value)
    counts = len(loops.value), len(loops.value) - pooled
    axes.require(axes.value.count("l") in counts, f"a string with one l for each of `{loops.name}`")


def _check_steps(node: _Field, array: Any, loops: list[_Field]) -> None:
    axes, rows = node["axes"].value, node["rows"].value
    lengths = [array.shape[axis] for axis, letter in enumerate(axes, rows - len(axes)) if letter == "l"]
    if len(lengths) < len(loops):  # It has been pooled.
        loops = [loop for loop in loops if not loop.value.get("around_gradient")]
    for loop, length in zip(loops, lengths, strict=True):
        steps = loop["steps"]
        fits = steps.value is None or len(steps.value) == length
        steps.require(fits, f"a list of {length} steps, one for each row of `{node.name}`")


def _check_statistic(node: _Field, array: Any) -> None:
    statistic = node["statistic"]
    name, elements, copies = statistic["name"], statistic["elements"], statistic["copies"]
    if name.of_type(str) not in MERGEABLE:
        raise UnknownError(f"the statistic {name.value!r} in `{name.name}`")
    is_number = not isinstance(array, jax.Array) and array.dtype != bool
    name.require(is_number, f"that of numbers, which `{node['dtype'].name}` does not hold")
    own_axes = array.ndim - node["rows"].value
    name.require(own_axes == (name.value == "histogram"), f"that of an array with {own_axes} axes beside its rows")
    statistic["call"].index()
    if elements.value is not None:
        elements.index(_MOST_ELEMENTS)
    if copies.value is not None:
        copies.require(copies.index() > 0, "positive")
    rows = math.prod(array.shape[: node["rows"].value])
    if node.has("seen"):
        elements.require(elements.value is None, f"null, since there is `{node['seen'].name}`")
        _check_for_each_row(node["seen"], rows, "a count", 0, _MOST_ELEMENTS)
    if node.has("remainder"):
        name.require(name.value == "mean", f"'mean', since there is `{node['remainder'].name}`")
        _check_for_each_row(node["remainder"], rows, "a finite number", -sys.float_info.max, sys.float_info.max)


def _check_for_each_row(field: _Field, rows: int, what: str, least: float, most: float) -> None:
    field.require(len(field.of_type(list)) == rows, f"a list of {rows} numbers, one for each row")
    for number in field.items():
        number.require(type(number.value) in (int, float) and least <= number.value <= most, what)


def _check_calls(nodes: list[_Field]) -> None:
    """The arrays from one call of a reducer are about the same elements."""

    def facts(node: _Field) -> object:
        statistic = node.value["statistic"]
        return statistic["elements"], statistic["copies"], node.value.get("seen")

    firsts: dict[int, _Field] = {}
    for node in nodes:
        first = firsts.setdefault(node["statistic"]["call"].value, node)
        if facts(node) != facts(first):
            node["statistic"].refuse(
                f"has the `call` of `{first['statistic'].name}`, and other `elements`, `copies` or `seen`"
            )


def _check_edges(field: _Field, counts: Any) -> None:
    edges = []
    for edge in field.items():
        try:
            edges.append(float(edge.of_type(str)))
        except ValueError:
            edge.require(False, "a string that spells a float")
    field.require(len(edges) > 1 and all(a < b for a, b in itertools.pairwise(edges)), "two or more rising numbers")
    is_key = isinstance(counts, jax.Array)  # Only random keys are loaded as JAX's arrays.
    fits = not is_key and counts.shape[-1:] == (len(edges) - 1,)
    field.require(fits, f"the edges of the counts along the last axis of a {counts.dtype}{list(counts.shape)}")


def without_repeats(pairs: list[tuple[str, Any]]) -> Mapping[str, Any]:
    """Builds an object of JSON, whose reader would keep the last of two equal keys in silence."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise FieldError(f"the field `{key}` comes twice in one object")
        found[key] = value
    return found
