"""Tells which steps of a loop only pass their NaNs on as an earlier step did, since taking a step apart is slow.

That NaNs stay in their places is not enough: `where(is_reset, log(x), total)` may swap an old one for a new one. But
`total + log(x)` keeps the old one in every step, whatever `x` is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxtap._jax.compat import Jaxpr, opened
from jaxtap._jaxpr import primitives
from jaxtap._jaxpr.constructs import CALLS, Kind, equations_within
from jaxtap._marking.eqn_contexts import EqnContext
from jaxtap._nan.flow import NO_LABEL, holds
from jaxtap._nan.labelled import Labelled, has_same_labels, is_as_spoiled
from jaxtap._sites.flow import Flow
from jaxtap._trees import is_inexact

_FIXED_ROUTES = (*CALLS, Kind.PLAIN, Kind.TAG, Kind.CUSTOM, Kind.SCAN)


class _Choices(Flow[bool]):
    """Finds whether other values decide where a NaN goes, as a predicate or an index does."""

    def __init__(self) -> None:
        self.found = False

    def through_primitive(
        self, eqn: JaxprEqn, operands: list[frozenset[bool]], eqn_context: EqnContext
    ) -> frozenset[bool]:
        is_steered = any(isinstance(atom, Var) and not is_inexact(atom.aval) for atom in eqn.invars)
        self.found |= is_steered or eqn.primitive in primitives.SORTING or eqn.primitive is primitives.POWER
        return frozenset({True})

    def at_mark(self, eqn: JaxprEqn, operands: list[frozenset[bool]], eqn_context: EqnContext) -> None:
        pass


def _has_fixed_routes(body: Jaxpr, have_nans: Sequence[bool]) -> bool:
    """Whether a NaN in an argument reaches the same results, whatever the other values are."""
    if any(construct.kind not in _FIXED_ROUTES for _, construct in equations_within(opened(body))):
        return False
    choices = _Choices()
    choices.run(body, [frozenset({True} if has_nan else ()) for has_nan in have_nans], EqnContext())
    return not choices.found


class Precedent:
    """The latest step of a loop that was taken apart, if all NaNs in its results came from its arguments."""

    def __init__(self, body: Jaxpr) -> None:
        self._body = body
        self._step: tuple[Sequence[Labelled], Sequence[Labelled]] | None = None
        self._is_fixed: dict[tuple[bool, ...], bool] = {}  # By which arguments have NaNs.

    def note(self, args: Sequence[Labelled], results: Sequence[Labelled], first_new_label: int) -> None:
        labels = (result.labels for result in results if result.labels is not None)
        has_new = any(((each >= first_new_label) & (each != NO_LABEL)).any() for each in labels)
        has_infinity = any(holds(np.isinf, arg.array) for arg in args)  # Arithmetic can remove one.
        self._step = None if has_new or has_infinity else (args, results)

    def repeated(self, args: Sequence[Labelled], arrays: Sequence[Any]) -> list[Labelled] | None:
        """The results of another step with their labels, if those must be the same."""
        if self._step is None:
            return None
        old_args, old_results = self._step
        have_nans = tuple(arg.labels is not None for arg in old_args)
        if have_nans not in self._is_fixed:
            self._is_fixed[have_nans] = _has_fixed_routes(self._body, have_nans)
        if not (self._is_fixed[have_nans] and all(map(has_same_labels, args, old_args))):
            return None
        if not all(map(is_as_spoiled, arrays, old_results)):
            return None
        return [Labelled(array, old.labels) for array, old in zip(arrays, old_results, strict=True)]
