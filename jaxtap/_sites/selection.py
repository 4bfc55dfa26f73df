"""The entries of `where`, which select sites."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxtap._errors import NoMatchError
from jaxtap._jax.sources import definition, user_line
from jaxtap._marking.labels import Call
from jaxtap._marking.session import Needs
from jaxtap._paths import compile_pattern, listed, nearest, unnumbered
from jaxtap._sites.nodes import Node, RecordRef
from jaxtap._sites.suggestions import suggest
from jaxtap._sites.survey import Survey
from jaxtap._taps.site import Site

Entry = str | re.Pattern[str] | type | Site | Callable[[Site], bool]
Where = Entry | Iterable[Entry] | None


def describe(node: Node) -> Site:
    record = node.values.get(node.call.main_slot)
    shape = dtype = None
    if record is not None and not record.problem:
        shape, dtype = _shape(record), record.mark.template.present([aval.dtype for aval in record.mark.avals])
    source = (node.eqn and user_line(node.eqn, with_column=True)) or definition(node.call.module_type)
    return Site(node.path, node.call.kind, node.call.module_type, shape, source, dtype)


def _shape(record: RecordRef) -> Any:
    mark, shapes = record.mark, []
    vmap_sizes = dict(zip(record.eqn_context.vmaps, mark.sizes, strict=True))
    for aval, is_batched in zip(mark.avals, mark.batched_with_guards(), strict=True):
        leading = [vmap_sizes.get(axis, axis.size) for axis in record.eqn_context.leading_axes(is_batched)]
        shapes.append((*leading, *aval.shape))
    return mark.template.present(shapes)


def _needs_of(pattern: str) -> Needs:
    """The op, the call or the loop within a call that the end of a pattern asks for."""
    *_, before, last = ("", *(unnumbered(part).removesuffix("#*") for part in pattern.split("/")))
    if last.startswith("@"):
        return Needs(ops=frozenset({last[1:]}))
    if last.endswith("()"):
        return Needs(calls=frozenset({last.removesuffix("()")}))
    return Needs(calls=frozenset({before.removesuffix("()")}), jax_loops=True) if before.endswith("()") else Needs()


class Matcher:
    """One entry of `where`."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.needs = entry, Needs()
        self.text = ""  # What it spells out of a path.
        if isinstance(entry, str | Site):
            self.text = entry if isinstance(entry, str) else entry.path
            self.needs = _needs_of(self.text)
            self._regex = compile_pattern(self.text)
        elif isinstance(entry, re.Pattern):
            self.text = entry.pattern
            names = re.findall(r"(\w+)\\\(\\\)", self.text)
            calls = ("*", *names) if r"\(\)" in self.text else ()
            self.needs = Needs(ops=frozenset({"*"} if "@" in self.text else ()), calls=frozenset(calls))
        elif not isinstance(entry, type) and (not callable(entry) or _is_module(entry)):
            raise TypeError(
                "A site is selected by a pattern, a compiled regular expression, a module class, a jaxtap.Site or a "
                f"predicate on one, not by an instance of {type(entry).__name__}. For one module, give its path."
            )

    def matching(self, sites: Sequence[Node]) -> list[Node]:
        entry = self.entry
        if isinstance(entry, str):
            search = self._regex.search
            found = [node for node in sites if search(f"/{node.path}") and self._may_select(node)]
            return found or [n for n in sites if n.alias and search(f"/{n.alias}") and self._may_select(n)]
        candidates = list(filter(self._may_select, sites))
        if isinstance(entry, Site):
            return [node for node in candidates if node.path == entry.path]
        if isinstance(entry, re.Pattern):
            return [node for node in candidates if entry.search(node.path)]
        if isinstance(entry, type):
            return [node for node in candidates if node.call.module_type and issubclass(node.call.module_type, entry)]
        return [node for node in candidates if entry(describe(node))]

    def could_match(self, call: Call, name: str) -> bool:
        """Whether it could select a call with this name, whatever its path and its number turn out to be."""
        if isinstance(self.entry, type):
            return call.module_type is not None and issubclass(call.module_type, self.entry)
        if not isinstance(self.entry, str | Site):
            return True
        wanted, found = (text.rpartition("/")[2].partition("#")[0] for text in (self.text, name))
        start, wildcard, _ = wanted.partition("*")
        return found.startswith(start) if wildcard else found == wanted

    def _may_select(self, node: Node) -> bool:
        """Ops, calls and a spare `init` are selected only by an entry that asks for them."""
        if node.spare_init is not None and not self._names(node.spare_init):
            return False
        if node.call.kind == "loop" and node.call.is_unlisted:
            return self.needs.jax_loops
        if node.call.kind == "call" and node.call.is_unlisted:
            return node.call.name.removesuffix("()") in self.needs.calls
        return {"op": bool(self.needs.ops), "call": bool(self.needs.calls)}.get(node.call.kind, True)

    def _names(self, node: Node) -> bool:
        """Whether the entry gives a node's number. If the node has none, it must give the whole path."""
        name = node.path.rpartition("/")[2]
        if unnumbered(name) == name:
            return f"/{node.path}/" in f"/{self.text}/"
        if isinstance(self.entry, re.Pattern):
            return "#" in self.text
        return any(unnumbered(part) != part and fnmatch.fnmatchcase(name, part) for part in self.text.split("/"))

    def __str__(self) -> str:
        if isinstance(self.entry, Site):
            return repr(self.entry.path)
        return getattr(self.entry, "__name__", None) or repr(self.entry)

    def select(self, survey: Survey) -> list[Node]:
        """The sites that match. There must be one."""
        is_pattern = isinstance(self.entry, str)  # A predicate may answer otherwise at each call.
        if is_pattern and self.text in survey.matches:
            return survey.matches[self.text]
        if matches := self.matching(survey.sites):
            return survey.matches.setdefault(self.text, matches) if is_pattern else matches
        advice = [f"No site matches {self}."]
        if self.text and (meant := suggest(self.text, survey)):
            advice.append(f"Did you mean {' or '.join(map(repr, meant))}?")
        if survey.sites:
            paths = listed(nearest(self.text or str(self), [node.path for node in survey.sites]))
            advice.append(f"The nearest paths are {paths}. jaxtap.sites(fn)(*args) lists them all.")
        else:
            advice.append("The function calls no module, jax.named_scope, loop or jaxtap.tap.")
        if self.needs.ops:
            advice.append("With where='@*' it lists the ops.")
        if self.needs.calls or not survey.sites:
            advice.append("With where='*()' it lists the calls of plain functions.")
        raise NoMatchError(" ".join(advice))


def _is_module(value: object) -> bool:
    return any(base.__name__ == "Module" for base in type(value).__mro__)


def needs_of(matchers: Iterable[Matcher]) -> Needs:
    needs = Needs()
    for matcher in matchers:
        needs |= matcher.needs
    return needs


class Selection:
    """All of `where`. Without entries it selects every site but ops, calls and those of a spare `init`."""

    def __init__(self, where: Where, *, with_loops: bool = True) -> None:
        self.with_loops = with_loops  # Whether it selects those without entries.
        is_several = isinstance(where, Iterable) and not isinstance(where, str | bytes) and not callable(where)
        entries = [] if where is None else list(where) if is_several else [where]  # pyright: ignore[reportArgumentType]
        if where is not None and not entries:
            raise ValueError("`where` is empty, so it would select nothing. Leave it out to select every site.")
        self.matchers = [Matcher(entry) for entry in entries]  # pyright: ignore[reportArgumentType]
        self.needs = needs_of(self.matchers)

    def matching(self, sites: Sequence[Node]) -> list[Node]:
        """The selected sites in order."""
        if not self.matchers:
            return [
                node for node in sites if node.is_selected_by_default and (self.with_loops or node.call.kind != "loop")
            ]
        chosen = {node for matcher in self.matchers for node in matcher.matching(sites)}
        return [node for node in sites if node in chosen]

    def could_match(self, call: Call, name: str) -> bool:
        return not self.matchers or any(matcher.could_match(call, name) for matcher in self.matchers)

    def select(self, survey: Survey) -> tuple[list[Node], dict[Matcher, list[Node]]]:
        """The selected sites in order, and those of each entry, which must have some."""
        if not self.matchers:
            return self.matching(survey.sites), {}
        by_entry = {matcher: matcher.select(survey) for matcher in self.matchers}
        chosen = {node for nodes in by_entry.values() for node in nodes}
        return [node for node in survey.sites if node in chosen], by_entry
