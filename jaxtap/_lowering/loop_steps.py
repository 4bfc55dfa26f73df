"""The options `steps` and `max_steps`, and which steps they choose of each loop around a record."""

from __future__ import annotations

import dataclasses
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from jaxtap._errors import NoMatchError
from jaxtap._jaxpr.constructs import Kind
from jaxtap._marking import skip_reasons
from jaxtap._marking.session import Needs
from jaxtap._paths import listed, nearest
from jaxtap._sites.nodes import LoopRef, Node, RecordRef
from jaxtap._sites.selection import Matcher, needs_of
from jaxtap._sites.survey import Survey

T = TypeVar("T")
Steps = Iterable[int] | slice | Mapping[str, Iterable[int] | slice] | None
MaxSteps = int | Mapping[str, int] | None


def positive_count(name: str, value: object) -> int:
    """Steps and rows are counted in 32 bits."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) < 2**31 - 1:
        raise ValueError(f"`{name}` must be a positive integer below 2**31 - 1, and is {value!r}.")
    return int(value)


@dataclasses.dataclass(frozen=True)
class StepSelection:
    """The option `steps`: some indices, or the three parts of a slice."""

    parts: tuple[Any, ...]
    is_slice: bool

    @classmethod
    def checked(cls, name: str, steps: Any) -> StepSelection:
        is_slice = isinstance(steps, slice)
        try:
            given = (steps.start, steps.stop, steps.step) if is_slice else tuple(steps)
            parts = tuple(None if is_slice and part is None else _index(part) for part in given)
        except TypeError:
            raise TypeError(
                f"`{name}` must be a sequence of Python integers, such as [3], or a slice, and is {steps!r}."
            ) from None
        if not parts or (is_slice and parts[2] == 0):
            raise ValueError(f"`{name}` is {steps!r}, which would keep no row. Leave it out to keep them all.")
        return cls(parts, is_slice)

    def in_scan(self, length: int, scan: str) -> Sequence[int]:
        if not isinstance(length, numbers.Integral):
            raise ValueError(
                f"`steps` cannot choose among the steps of {scan}, whose length is symbolic ({length}). "
                "Leave it out, and index the rows."
            )
        if self.is_slice:
            return range(length)[slice(*self.parts)]
        if outside := [index for index in self.parts if not -length <= index < length]:
            raise ValueError(
                f"`steps` has the index {outside[0]}, but {scan} has {length} steps. "
                "Change `steps`, or do not select this site."
            )
        return tuple(index % length for index in self.parts)

    def in_while(self, max_steps: int | None) -> Sequence[int] | None:
        """`None` if it would take the loop's length to know."""
        bounds = self.parts[:2] if self.is_slice else self.parts
        if any(bound is not None and bound < 0 for bound in bounds):
            return None
        if not self.is_slice:
            return self.parts
        start, stop, stride = self.parts
        end = stop if (stride or 1) > 0 else None if start is None else start + 1
        length = max_steps if end is None else end
        return None if length is None else range(length)[slice(*self.parts)]


def _index(value: Any) -> int:
    if isinstance(value, bool) or not abs(index := operator.index(value)) < 2**31 - 1:
        raise TypeError
    return index


@dataclasses.dataclass(frozen=True)
class _ByLoop(Generic[T]):
    """An option with one value for all loops, or with one for each pattern of loops."""

    name: str
    common: T | None = None
    by_pattern: tuple[tuple[str, T], ...] = ()

    @classmethod
    def checked(cls, name: str, given: object, check: Callable[[str, Any], T]) -> _ByLoop[T]:
        if not isinstance(given, Mapping):
            return cls(name, None if given is None else check(name, given))
        for pattern in given:
            if not isinstance(pattern, str):
                raise TypeError(f"A key of `{name}` must be a loop's pattern such as 'layers/scan', not {pattern!r}.")
        return cls(name, None, tuple((key, check(f"{name}[{key!r}]", value)) for key, value in given.items()))

    def among(self, loops: Sequence[Node], kind: str) -> dict[Node | None, T]:
        """The value of each loop that a pattern names. Each pattern must name one."""
        values: dict[Node | None, T] = {}
        patterns: dict[Node, str] = {}
        for pattern, value in self.by_pattern:
            matches = Matcher(pattern).matching(loops)
            if not matches:
                paths = listed(nearest(pattern, [loop.path for loop in loops]))
                advice = f"The nearest are {paths}." if loops else "The function has none."
                raise NoMatchError(f"No {kind} matches {pattern!r}, which `{self.name}` names. {advice}")
            for loop in matches:
                first = patterns.setdefault(loop, pattern)
                if values.setdefault(loop, value) != value:
                    raise ValueError(
                        f"`{self.name}` gives the loop {loop.path!r} two values, by {first!r} and by {pattern!r}. "
                        "Narrow one of them; a pattern that starts with a slash is a whole path."
                    )
        return values


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """`steps` and `max_steps`, checked. Equal options choose the same steps, so this can be part of a cache's key."""

    steps: _ByLoop[StepSelection]
    max_steps: _ByLoop[int]

    @classmethod
    def checked(cls, steps: Steps = None, max_steps: MaxSteps = None) -> StepOptions:
        return cls(
            _ByLoop.checked("steps", steps, StepSelection.checked),
            _ByLoop.checked("max_steps", max_steps, positive_count),
        )

    @property
    def needs(self) -> Needs:
        """A pattern such as `cg()/while` names a loop that is marked only on request."""
        return needs_of(Matcher(pattern) for pattern, _ in (*self.steps.by_pattern, *self.max_steps.by_pattern))


class LoopSteps:
    """What the options say of the loops of one program. It raises for a pattern that matches no loop."""

    def __init__(self, options: StepOptions, survey: Survey) -> None:
        self._options = options
        self._selections = options.steps.among(survey.loops, "loop")
        while_loops = [loop for loop in survey.loops if loop.call.name == Kind.WHILE]
        self._limits = options.max_steps.among(while_loops, "while loop")

    def max_steps(self, loop: LoopRef) -> int | None:
        return self._limits.get(loop.site, self._options.max_steps.common)

    def selection(self, loop: LoopRef) -> StepSelection | None:
        """What `steps` says of a loop around a record, if anything."""
        return self._selections.get(loop.site, self._options.steps.common if loop.is_innermost else None)

    def chosen(self, record: RecordRef, path: str) -> list[Sequence[int] | None]:
        """The steps of each loop around a record, outermost first, or `None` for all. `path` is for errors."""
        return [self._chosen(loop, path) for loop in record.loops]

    def _chosen(self, loop: LoopRef, path: str) -> Sequence[int] | None:
        selection = self.selection(loop)
        if selection is None:
            return None
        if loop.length is None:
            return selection.in_while(self.max_steps(loop))
        name = f" {loop.site.path!r}" if loop.site in self._selections and loop.site else ""
        return selection.in_scan(loop.length, f"the scan{name} around {path!r}")

    def problem_with(self, record: RecordRef) -> str | None:
        """Why a record would have no fixed number of rows."""
        for loop in reversed(record.loops):
            if loop.length is not None:
                continue
            selection, max_steps = self.selection(loop), self.max_steps(loop)
            if selection is None and max_steps is None:
                return skip_reasons.UNBOUNDED
            if selection is not None and selection.in_while(max_steps) is None:
                return skip_reasons.OPEN_STEPS
        return None
