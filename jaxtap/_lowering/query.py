"""The options of a capture, checked."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Hashable, Sequence

from jaxtap._lowering.extras import REDUCER_NAMES, asked_by, asks_for_adjoint, check_names
from jaxtap._lowering.loop_steps import MaxSteps, StepOptions, Steps
from jaxtap._lowering.values import Reduce, fixed_part, reducers_in
from jaxtap._marking.session import Needs
from jaxtap._paths import listed
from jaxtap._sites.selection import Selection, Where
from jaxtap._sites.survey import Survey
from jaxtap._taps.contents import ADJOINT_OF, ADJOINTS, ATTRIBUTES, FROM_OPTIMIZER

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

    def __post_init__(self) -> None:
        if all(map(asks_for_adjoint, reducers_in(self.reduce))):  # Then no reducer is left for anything else.
            kept = tuple(name for name in self.attributes if name in (*ADJOINTS, "ran", "trip_counts"))
            object.__setattr__(self, "attributes", kept)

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
            check_names(reducer, "`reduce`", names=REDUCER_NAMES)
        if max_bytes is not None and not (isinstance(max_bytes, numbers.Real) and max_bytes >= 0):
            raise ValueError(f"`max_bytes` must be a number of bytes or None, and is {max_bytes!r}.")
        attributes = tuple(name for name in ATTRIBUTES if name in names)
        _check_adjoints(reducers, attributes)
        step_options = StepOptions.checked(steps, max_steps)
        return cls(Selection(where), attributes, capture is not None, reduce, max_bytes, step_options)

    @functools.cached_property
    def asked(self) -> tuple[str, ...]:
        """What the reducers ask for beside their value and its adjoint."""
        return asked_by(reducers_in(self.reduce))

    @functools.cached_property
    def asks_for_adjoint(self) -> bool:
        return any(map(asks_for_adjoint, reducers_in(self.reduce)))

    @property
    def insists_on_adjoints(self) -> bool:
        """Whether its adjoints, if it has any, are asked for and do not just come by default."""
        return self.by_name or self.asks_for_adjoint

    def pairs(self, attribute: str) -> bool:
        """Whether the reducers of an attribute need each value beside its adjoint."""
        return self.asks_for_adjoint and attribute in ADJOINTS

    @property
    def needs(self) -> Needs:
        own = Needs(
            inputs=self.wants("inputs"),
            weights=self.wants("weights"),
            streams=self.streams,
            values_with_adjoints=self.asks_for_adjoint,
            tangents="tangents" in self.attributes,
        )
        return own | self.selection.needs | self.steps.needs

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

    def wants_tangent(self, slot: str) -> bool:
        return slot == "intermediates" and "tangents" in self.attributes

    def wants(self, slot: str) -> bool:
        """Whether the value in a slot, its adjoint or its tangent is asked for."""
        if slot == "weights" and any(name in self.attributes for name in FROM_OPTIMIZER):
            return True  # Their marks lead to the optimizer's arrays.
        return slot in self.attributes or self.wants_adjoint(slot) or self.wants_tangent(slot)


def _check_adjoints(reducers: Sequence[object], names: Sequence[str]) -> None:
    asking = list(map(asks_for_adjoint, reducers))
    if any(asking) and not any(name in ADJOINTS for name in names):
        meant = [ADJOINT_OF[name] for name in names if name in ADJOINT_OF] or ["adjoints"]
        raise ValueError(
            "A reducer asks for `adjoint`, so its result stands under the adjoint's attribute, but `capture` names "
            f"none. Add {listed(meant)} to `capture`."
        )
    if all(asking) and (others := [name for name in ("tangents", *FROM_OPTIMIZER) if name in names]):
        raise ValueError(
            f"`capture` asks for {listed(others)}, but each reducer asks for `adjoint`, and so runs only on adjoints. "
            "Give `reduce` a dict that also has an ordinary reducer."
        )
