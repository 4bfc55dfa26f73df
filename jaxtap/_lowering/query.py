"""The options of a capture, checked."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Hashable, Sequence

from jaxtap._lowering.extras import asked_by, check_names
from jaxtap._lowering.loop_steps import MaxSteps, StepOptions, Steps
from jaxtap._lowering.values import Reduce, fixed_part, reducers_in
from jaxtap._marking.session import Needs
from jaxtap._paths import listed
from jaxtap._sites.selection import Selection, Where
from jaxtap._sites.survey import Survey
from jaxtap._taps.contents import ADJOINT_OF, ATTRIBUTES

DEFAULT_MAX_BYTES = 8 * 2**30
_DEFAULT = ("intermediates", "carries", "adjoints", "carry_adjoints", "ran", "trip_counts")


@dataclasses.dataclass(frozen=True)
class Query:
    """The options of a capture."""

    selection: Selection
    attributes: tuple[str, ...]
    by_name: bool  # Whether `capture` named them.
    reduce: Reduce
    max_bytes: float | None
    steps: StepOptions
    streams: bool = False

    @classmethod
    def checked(
        cls,
        where: Where,
        capture: str | Sequence[str] | None,
        reduce: Reduce,
        max_steps: MaxSteps = None,
        max_bytes: float | None = None,
        steps: Steps = None,
    ) -> Query:
        names = (
            _DEFAULT if capture is None else tuple(capture) if isinstance(capture, list | tuple | set) else (capture,)
        )
        if unknown := [name for name in names if name not in (*ATTRIBUTES, "skipped")]:
            raise ValueError(f"`capture` has no {unknown[0]!r}. Choose from {listed(ATTRIBUTES)}.")
        if not names:
            raise ValueError(f"`capture` is empty, so nothing would be captured. Choose from {listed(ATTRIBUTES)}.")
        reducers = reducers_in(reduce)
        if reduce is not None and not (reducers and all(map(callable, reducers))):
            raise TypeError(f"`reduce` must be a function such as jaxtap.rms, or a dict of such, and is {reduce!r}.")
        for reducer in reducers:
            check_names(reducer, "`reduce`")
        if max_bytes is not None and not (isinstance(max_bytes, numbers.Real) and max_bytes >= 0):
            raise ValueError(f"`max_bytes` must be a number of bytes or None, and is {max_bytes!r}.")
        attributes = tuple(name for name in ATTRIBUTES if name in names)
        step_options = StepOptions.checked(steps, max_steps)
        return cls(Selection(where), attributes, capture is not None, reduce, max_bytes, step_options)

    @functools.cached_property
    def asked(self) -> tuple[str, ...]:
        """What the reducers ask for beside their value."""
        return asked_by(reducers_in(self.reduce))

    @property
    def needs(self) -> Needs:
        return (
            Needs(inputs=self.wants("inputs"), weights=self.wants("weights"), streams=self.streams)
            | self.selection.needs
            | self.steps.needs
        )

    def key(self, survey: Survey) -> Hashable:
        """What a plan depends on, with the sites that `where` selects now."""
        sites, by_entry = self.selection.select(survey)
        entries = tuple(map(tuple, by_entry.values()))
        return (
            tuple(sites),
            entries,
            self.attributes,
            self.by_name,
            fixed_part(self.reduce),
            self.max_bytes,
            self.steps,
            self.asked,
        )

    def wants_adjoint(self, slot: str) -> bool:
        return ADJOINT_OF.get(slot) in self.attributes

    def wants(self, slot: str) -> bool:
        """Whether the value in a slot, or its adjoint, is asked for."""
        return slot in self.attributes or ADJOINT_OF[slot] in self.attributes
