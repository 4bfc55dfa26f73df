"""Lets jaxtap trace the forward rule of a `custom_vjp` for its own purposes, without harm to the real derivative.

With `symbolic_zeros=True` a rule may save other residuals when other operands are perturbed. JAX keeps a trace for each
such pattern, but only the residuals' structure from the latest one. So after the patterns A, B and A, as in

    jaxtap's search for what the rules close over      A: all operands
    a scan's derivative, first round                   B: not the carry yet
    its second round                                   A

the backward rule would get A's residuals in B's structure. Here a trace is kept only while its structure is the latest.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from jaxtap._interpreter import compat
from jaxtap._interpreter.replacing import Replacements, Shared

_Trace = Callable[..., Any]
_STAGES_CUSTOM_VJP = compat.code_of(getattr(*compat.CUSTOM_VJP_CALLS))


def _kept_while_latest(trace_anew: _Trace, structure: Callable[[], Any]) -> _Trace:
    known: dict[tuple[bool, ...], tuple[Any, Any]] = {}

    def traced(*pattern: bool) -> Any:
        with contextlib.suppress(Exception):  # It is new, or a trace that failed has left no structure.
            if known[pattern][1] == structure():
                return known[pattern][0]
        known[pattern] = trace_anew(*pattern), structure()
        return known[pattern][0]

    return traced


@Shared
@contextlib.contextmanager
def checking_kept_traces() -> Iterator[None]:
    """Holds for good for the calls that are staged while it is entered."""
    original = getattr(*compat.KEEPING_RULE_TRACES)

    def memoize(trace: _Trace) -> _Trace:
        caller = sys._getframe(1)
        if caller.f_code is not _STAGES_CUSTOM_VJP or not caller.f_locals["symbolic_zeros"]:
            return original(trace)
        return _kept_while_latest(lambda *pattern: original(trace)(*pattern), caller.f_locals["out_trees"])

    with Replacements() as replacements:
        replacements.replace(*compat.KEEPING_RULE_TRACES, memoize)
        yield
