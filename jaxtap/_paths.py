"""Paths as text: their numbers, the patterns that match them, and how messages quote them."""

import difflib
import re
from collections.abc import Iterable


def listed(names: Iterable[str], most: int = 8) -> str:
    """Quotes the first few names, for a message."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def unnumbered(component: str) -> str:
    """`cell` for `cell#1`."""
    name, mark, number = component.rpartition("#")
    return name if mark and number.isdigit() else component


def nearest(wanted: str, paths: Iterable[str]) -> list[str]:
    """The paths whose ends look most like `wanted`, best first."""
    depth = wanted.strip("/").count("/") + 1

    def likeness(path: str) -> float:
        return difflib.SequenceMatcher(None, wanted, "/".join(path.split("/")[-depth:])).ratio()

    return sorted(paths, key=likeness, reverse=True)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """A regular expression to search for in a path that starts with a slash."""

    def component(text: str) -> str:
        if text == "**":
            return "(?:/[^/]+)*"
        return "/" + "[^/]*".join(map(re.escape, text.split("*"))) + (r"(?:#\d+)?" if unnumbered(text) == text else "")

    anchor = "^" if pattern.startswith("/") else ""
    return re.compile(anchor + "".join(map(component, pattern.removeprefix("/").split("/"))) + r"\Z")
