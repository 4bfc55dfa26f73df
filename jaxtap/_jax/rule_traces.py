"""Takes the place of JAX's memory of a traced JVP rule or forward rule, for the custom calls that jaxtap stages.

That lets jaxtap trace a rule early, and trace it for its own purposes without harm to the real derivative. With
`symbolic_zeros=True` a forward rule may save other residuals when other operands are perturbed. JAX keeps a trace for
each such pattern, but only the residuals' structure from the latest one. So after the patterns A, B and A, as in

    jaxtap's search for what the rules close over      A: all operands
    a scan's derivative, first round                   B: not the carry yet
    its second round                                   A

the backward rule would get A's residuals in B's structure. Here a trace is kept only while its structure is the latest.
"""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxtap._jax import compat
from jaxtap._jax.replacing import Replacements, Shared

_STAGING_JVP, _STAGING_VJP = (
    compat.code_of(getattr(*name)) for name in (compat.CUSTOM_JVP_CALLS, compat.CUSTOM_VJP_CALLS)
)
_memoize = getattr(*compat.KEEPING_RULE_TRACES)
_collected: contextvars.ContextVar[list["RuleTraces"] | None] = contextvars.ContextVar("collected", default=None)


class RuleTraces:
    """Gives the trace of one call's rule for a pattern, which has a flag for each operand."""

    def __init__(self, trace_rule: Callable[..., Any], call: Mapping[str, Any], *, has_residuals: bool) -> None:
        """`call` has the variables of JAX's function that stages the call."""
        self.owner, self.name = call["self"], call["fun"].debug_info.func_name.lstrip("_")
        self.sees_pattern: bool = call["symbolic_zeros"]
        self._trace_rule, self._operands = trace_rule, len(call["in_avals"])
        self._structure = call["out_trees"] if self.sees_pattern and has_residuals else lambda: None
        self._known: dict[tuple[bool, ...], tuple[Any, Any]] = {}
        self._early: Any = None

    def __call__(self, *pattern: bool) -> Any:
        if self._early is not None:
            return self._early
        with contextlib.suppress(Exception):  # It is new, or a trace that failed has left no structure.
            if self._known[pattern][1] == self._structure():
                return self._known[pattern][0]
        self._known[pattern] = _memoize(self._trace_rule)(*pattern), self._structure()
        return self._known[pattern][0]

    def trace_now(self) -> None:
        """Traces a rule that does not see the pattern, for all patterns."""
        self._early = self(*[False] * self._operands)


@contextlib.contextmanager
def collecting() -> Iterator[list[RuleTraces]]:
    """Gives those of the calls that are staged meanwhile, each after those within it."""
    collected: list[RuleTraces] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def _remember(trace_rule: Callable[..., Any]) -> Callable[..., Any]:
    caller = sys._getframe(1)
    if caller.f_code not in (_STAGING_JVP, _STAGING_VJP):
        return _memoize(trace_rule)
    traces = RuleTraces(trace_rule, caller.f_locals, has_residuals=caller.f_code is _STAGING_VJP)
    if (collected := _collected.get()) is not None:
        collected.append(traces)
    return traces


@Shared
@contextlib.contextmanager
def keeping_rule_traces() -> Iterator[None]:
    """Holds for good for the calls that are staged while it is entered."""
    with Replacements() as replacements:
        replacements.replace(*compat.KEEPING_RULE_TRACES, _remember)
        yield
