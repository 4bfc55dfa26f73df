"""Notes the tracers that a function is given while it is marked, to tell afterwards which of them it has kept."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import Primitive

from jaxtap._jax import compat, traces
from jaxtap._jax.traces import Params
from jaxtap._marking.live import MarkingTrace
from jaxtap._marking.marker import Marker

GivenTracers = weakref.WeakValueDictionary[int, Any]  # By identity.


class _NotingTrace(MarkingTrace):
    def __init__(self, marker: Marker, given: GivenTracers) -> None:
        super().__init__(marker, (), None, ())
        self._given = given

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        results = super().intercept(primitive, args, params)
        self._note(results if primitive.multiple_results else [results])
        return results

    def intercept_constant(self, constant: Any, stage: Callable[[Any], Any]) -> Any:
        value = super().intercept_constant(constant, stage)
        self._note([value])
        return value

    def _note(self, values: Iterable[Any]) -> None:
        for value in values:
            if compat.belongs_to(value, self.parent_trace):
                self._given[id(value)] = value


def noting_tracers(given: GivenTracers) -> contextlib.AbstractContextManager[None]:
    """Takes the place of the running trace, which must be the one that marks a wrapper's function."""
    running = traces.current_trace()
    assert isinstance(running, MarkingTrace)
    with traces.under(running.parent_trace):
        noting = _NotingTrace(running.marker, given)
    return traces.under(noting)
