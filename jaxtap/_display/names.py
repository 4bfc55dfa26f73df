"""The words on a figure: the role and layer that a path names, short labels, and notes."""

from __future__ import annotations

import collections
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len

from jaxtap._errors import printable
from jaxtap._taps.printing.text import shortened

AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # For each text that may hold a name of the user's.
_LONGEST_LABEL, _KEPT_START = 48, 10
_MOST_PHRASES, _LETTERS_PER_INCH = 4, 14
# A layer is `3`, `Block_3` or `block3`. Failing that, it is the third call of one module, `cell#3`.
_NUMBERED = (re.compile(r"(|[^#]*[^#\d])(\d+)(#\d+)?"), re.compile(r"(.*#)(\d+)()"))

Key = tuple[str, tuple[str, ...]]  # A path, and the place of an array in its value.


def layers(paths: Iterable[str]) -> dict[str, tuple[str, int]]:
    """The role and the layer of each path that has them: `h/*/ln_1` and 3 for `h/3/ln_1`.

    The layer is in the outermost component that has a sibling with another number.
    """
    split = {path: path.split("/") for path in paths}
    # Haiku calls the first of several `linear`, and the second `linear_1`.
    starts = {tuple(parts[:end]) for parts in split.values() for end in range(1, len(parts) + 1)}

    def numbered(above: list[str], part: str) -> str:
        return f"{part}_0" if (*above, f"{part}_1") in starts and (*above, f"{part}_0") not in starts else part

    split = {path: [numbered(parts[:i], part) for i, part in enumerate(parts)] for path, parts in split.items()}
    found: dict[str, tuple[str, int]] = {}
    for pattern in _NUMBERED:
        numbers = collections.defaultdict(set)
        for parts in split.values():
            for depth, part in enumerate(parts):
                if match := pattern.fullmatch(part):
                    numbers[*parts[:depth], match[1]].add(int(match[2]))
        for path, parts in split.items():
            for depth, part in enumerate(parts):
                match = pattern.fullmatch(part)
                if match and path not in found and len(numbers[*parts[:depth], match[1]]) > 1:
                    role = path.split("/")
                    role[depth] = f"{match[1]}*{match[3] or ''}"
                    found[path] = "/".join(role), int(match[2])
    return found


def labels(keys: Sequence[Key]) -> list[str]:
    """Short names that tell the keys apart.

    Each is the shortest end of its path that no other has, and that shows its layer: `h/3/mlp`, but `ln_f`.
    """
    split = {path: path.split("/") for path, _ in keys}
    ends = collections.Counter(tuple(parts[start:]) for parts in split.values() for start in range(len(parts)))
    arrays = collections.Counter(path for path, _ in keys)
    layered = layers(split)
    names = []
    for path, leaf in keys:
        parts = split[path]
        start = max((start for start in range(len(parts)) if ends[tuple(parts[start:])] == 1), default=0)
        role = layered[path][0] if path in layered else path
        start = min([start, *(depth for depth, part in enumerate(role.split("/")) if "*" in part)])
        if start and (parts[start] == "*" or parts[start].isdigit()):
            start -= 1
        name = "/".join(parts[start:]) + (f" [{'/'.join(leaf)}]" if leaf and arrays[path] > 1 else "")
        names.append(short(name))
    return names


def short(name: str) -> str:
    """A name of bounded length, with no control characters."""
    name = printable(name)
    if cell_len(name) <= _LONGEST_LABEL:
        return name
    return name[:_KEPT_START] + shortened(name, _LONGEST_LABEL - _KEPT_START)  # Its start may be all that differs.


def merged_note(words: Iterable[str]) -> str:
    """The sentence that says what a panel merges, or nothing."""
    words = list(dict.fromkeys(words))
    if len(words) > _MOST_PHRASES:
        words[_MOST_PHRASES - 1 :] = [f"{len(words) - _MOST_PHRASES + 1} more such axes"]
    return f"Merged by RMS: {'; '.join(words)}." if words else ""


def wrapped(sentences: Iterable[str], inches: float) -> str:
    """Small print that fits a width."""
    return "\n".join(textwrap.fill(sentence, int(_LETTERS_PER_INCH * inches)) for sentence in sentences if sentence)
