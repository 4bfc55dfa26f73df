"""The entries of `where` that select sites."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence

from jaxtap._errors import NoMatchError
from jaxtap._interpreter import compat
from jaxtap._paths import compile_pattern, listed, nearest, unnumbered
from jaxtap._sites.survey import Node
from jaxtap._taps.site import Site

Entry = str | re.Pattern[str] | type | Callable[[Site], bool]
Where = Entry | Sequence[Entry] | None


def describe(node: Node) -> Site:
    shape, spot = None, node.values.get(node.main_slot)
    if spot is not None and spot.problem is None:
        note, shapes = spot.note, []
        for aval, lanes in zip(note.avals, note.lanes, strict=False):
            guards = note.lanes[len(note.present) :]
            vmaps = iter(zip(note.sizes, zip(lanes, *guards, strict=True), strict=True))
            axes = [next(vmaps) if axis.kind == "vmap" else (axis.size, (0,)) for axis in spot.place.axes]
            shapes.append((*(size for size, dims in axes if any(dim is not None for dim in dims)), *aval.shape))
        shape = note.template.fill(shapes)
    source = (node.eqn and compat.source_line(node.eqn)) or _definition(node.call.module_type)
    return Site(node.path, node.call.kind, node.call.module_type, shape, source)


def _definition(module_type: type | None) -> str:
    """Where a module's `__call__` is, for one that no line of the user's calls."""
    code = module_type and getattr(inspect.unwrap(module_type.__call__), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno} ({code.co_qualname})" if code else ""


class Matcher:
    """One entry of `where`."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.ops: tuple[str, ...] = ()
        if isinstance(entry, str):
            self._regex, last = compile_pattern(entry), entry.rpartition("/")[2]
            self.ops = (unnumbered(last[1:]),) if last.startswith("@") else ()
        elif isinstance(entry, re.Pattern):
            self.ops = ("*",) if "@" in entry.pattern else ()
        elif not isinstance(entry, type) and (not callable(entry) or _is_module(entry)):
            raise TypeError(
                "A site is selected by a pattern, a compiled regular expression, a module class or a predicate on "
                f"jaxtap.Site, not by an instance of {type(entry).__name__}. For one module, give its path."
            )

    def __call__(self, node: Node) -> bool:
        entry = self.entry
        if node.call.kind == "op" and not self.ops:
            return False
        if isinstance(entry, str):
            return self._regex.search(f"/{node.path}") is not None
        if isinstance(entry, re.Pattern):
            return entry.search(node.path) is not None
        if isinstance(entry, type):
            return node.call.module_type is not None and issubclass(node.call.module_type, entry)
        return bool(entry(describe(node)))

    def __str__(self) -> str:
        return getattr(self.entry, "__name__", None) or repr(self.entry)

    def select(self, sites: Sequence[Node]) -> list[Node]:
        """The sites that match. There must be one."""
        if matches := [node for node in sites if self(node)]:
            return matches
        if not sites:
            advice = "The function has no sites: it calls no module, jax.named_scope, loop or jaxtap.tap."
        else:
            text = self.entry.pattern if isinstance(self.entry, re.Pattern) else str(self).strip("'")
            paths = listed(nearest(text, [node.path for node in sites]))
            advice = f"The nearest paths are {paths}. jaxtap.sites(fn)(*args) lists them all."
        if self.ops:
            advice += " With where='@*' it lists the ops."
        raise NoMatchError(f"No site matches {self}. {advice}")


def _is_module(value: object) -> bool:
    return any(base.__name__ == "Module" for base in type(value).__mro__)


class Selection:
    """All of `where`. Without entries it selects every site but ops."""

    def __init__(self, where: Where) -> None:
        entries = () if where is None else where if isinstance(where, list | tuple | set | frozenset) else (where,)
        if where is not None and not entries:
            raise ValueError("`where` is empty, so it would select nothing. Leave it out to select every site.")
        self.matchers = [Matcher(entry) for entry in entries]  # pyright: ignore[reportArgumentType]
        self.ops = tuple(op for matcher in self.matchers for op in matcher.ops)

    def matches(self, node: Node) -> bool:
        return any(matcher(node) for matcher in self.matchers) if self.matchers else node.call.kind != "op"

    def select(self, sites: Sequence[Node]) -> tuple[list[Node], dict[Matcher, list[Node]]]:
        """The selected sites in order, and those of each entry."""
        if not self.matchers:
            return [node for node in sites if self.matches(node)], {}
        by_entry = {matcher: matcher.select(sites) for matcher in self.matchers}
        chosen = {node for nodes in by_entry.values() for node in nodes}
        return [node for node in sites if node in chosen], by_entry
