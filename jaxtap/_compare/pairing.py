"""Decides what is compared with what: names with paths, and the leaves of one value with those of another."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax.tree_util import KeyPath

from jaxtap._paths import listed, unnumbered
from jaxtap._taps.leaves import children, is_name, keyed_leaves, name_of

Rename = Mapping[str, str] | Callable[[str], str] | None
Placed = tuple[KeyPath, Any]  # A part of a value, and the keys that lead to it.


class UnpairedError(Exception):
    """Says how the structures of two values differ."""


def renamed(names: Iterable[str], rename: Rename) -> dict[str, str]:
    """The path, or the end of one, that each reference name stands for."""
    targets = {name: rename(name) if callable(rename) else name for name in names}
    if isinstance(rename, Mapping):
        if unknown := [name for name in rename if name not in targets]:
            raise ValueError(f"`rename` maps reference names to paths, and the reference has no {listed(unknown)}.")
        targets.update(rename)
    elif not (rename is None or callable(rename)):
        raise TypeError(f"`rename` must be a mapping or a function from reference names to paths, not {rename!r}.")
    for name, path in targets.items():
        if not isinstance(path, str):
            raise TypeError(f"`rename` must give a string for each name, but gave {path!r} for {name!r}.")
    return targets


def rerooted(path: str, theirs: Sequence[str], ours: Sequence[str]) -> str:
    """A path of the reference, with our name for its outermost module. Those that only one side has pair in order."""
    old, new = [root for root in theirs if root not in ours], [root for root in ours if root not in theirs]
    for before, after in zip(old, new, strict=False):
        if re.match(rf"{re.escape(before)}($|[/.#])", path):
            return after + path.removeprefix(before)
    # A model written as plain functions has no outermost module.
    return path.removeprefix(f"{old[0]}/") if len(old) == 1 and not new else path


def pair_paths(paths: Iterable[str], targets: Mapping[str, str]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The reference names for each path, and what is wrong with each name that has no single path."""

    def components(name: str) -> tuple[str, ...]:
        return tuple(part for part in name.replace(".", "/").split("/") if part)

    # A whole path is the best match, then one without its outermost module, then any other end.
    paths = dict.fromkeys(paths)
    ends: dict[tuple[str, ...], dict[int, list[str]]] = {}
    for path in paths:
        parts = components(path)
        for start in range(len(parts) + (len(parts) == 1)):  # PyTorch's name for the outermost module is empty.
            for end in {parts[start:], tuple(map(unnumbered, parts[start:]))}:
                ends.setdefault(end, {}).setdefault(min(start, 2), []).append(path)
    partners: dict[str, list[str]] = {}
    strays = {}
    for name, target in targets.items():
        matches = ends.get(components(target), {0: []})
        best = [target] if target in paths else matches[min(matches)]
        if len(best) == 1:
            partners.setdefault(best[0], []).append(name)
        else:
            strays[name] = f"could be {listed(best, 2)}; use `rename`" if best else "no such path; use `rename`"
    return partners, strays


def pair_leaves(found: Any, reference: Any) -> list[tuple[Placed, Placed]]:
    """Pairs the leaves of two values: by name where both have names, and else by position, `None` included."""
    try:
        return _pair(((), found), ((), reference))
    except UnpairedError:
        counts = len(_present(((), found))), len(_present(((), reference)))
        if counts[0] != counts[1]:
            raise UnpairedError(f"number of arrays: {counts[0]} against {counts[1]}") from None
        raise


def _pair(ours: Placed, theirs: Placed) -> list[tuple[Placed, Placed]]:
    left, right = _inside(ours), _inside(theirs)
    if left is None or right is None:
        # One framework returns `x` where another returns `(x, None)`.
        left, right = _present(ours), _present(theirs)
        if len(left) != len(right):
            raise UnpairedError(f"arrays in different places, as at [{'/'.join(map(name_of, ours[0]))}]")
        return list(zip(left, right, strict=True))
    if all(is_name(keys[-1]) for keys, _ in (*left, *right)):
        left, right = _by_name(left, right)
    else:
        left, right = _trimmed(left), _trimmed(right)
        if len(left) != len(right):  # JAX may have flattened a carry.
            left, right = (
                _trimmed(list(keyed_leaves(ours[1], ours[0]))),
                _trimmed(list(keyed_leaves(theirs[1], theirs[0]))),
            )
        if len(left) != len(right):
            raise UnpairedError("None in different places")
    return [pair for a, b in zip(left, right, strict=True) for pair in _pair(a, b)]


def _by_name(left: list[Placed], right: list[Placed]) -> tuple[list[Placed], list[Placed]]:
    ours, theirs = ({name_of(part[0][-1]): part for part in side if _present(part)} for side in (left, right))
    if ours.keys() != theirs.keys():
        only = [name for name in ours if name not in theirs], [name for name in theirs if name not in ours]
        raise UnpairedError(f"leaves named {listed(only[0], 3) or 'nothing'} against {listed(only[1], 3) or 'nothing'}")
    return list(ours.values()), [theirs[name] for name in ours]


def _inside(part: Placed) -> list[Placed] | None:
    keys, value = part
    return None if (inside := children(value)) is None else [((*keys, key), child) for key, child in inside]


def _present(part: Placed) -> list[Placed]:
    return [(keys, leaf) for keys, leaf in keyed_leaves(part[1], part[0]) if leaf is not None]


def _trimmed(parts: list[Placed]) -> list[Placed]:
    """Without the empty ones at the end, which shift nothing."""
    while parts and not _present(parts[-1]):
        parts = parts[:-1]
    return parts
