"""Finds out for which operands JAX needs each of the user's custom rules, once the edits are in place.

A rule is traced at its call, for the operands that seem to have tangents. But a scope's `inputs` are edited at its end:

    with jax.named_scope("frozen"):     # An edit adds a trainable adapter to `x`.
        y = quantize(x)                 # So JAX needs this rule, though `x` has no tangent yet.

Such a trace of the function is thrown away, and the next one knows.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

T = TypeVar("T")
Key = tuple[Hashable, ...]  # The way to a custom call, which is the same in each trace.
Moving = tuple[bool, ...]  # For each operand, whether it has a tangent.


def _either(first: Sequence[bool], second: Sequence[bool]) -> Moving:
    return tuple(map(operator.or_, first, second))


class RuleUse:
    """One custom call in one trace. If it `may_be_spared`, that trace holds even if JAX never asks for the rule."""

    def __init__(self, key: Key, traced: Moving, may_be_spared: bool) -> None:
        self.key, self.may_be_spared = (*key, len(traced)), may_be_spared
        self.traced = traced  # What its rule is traced for at the call.
        self.asked: Moving = (False,) * len(traced)  # What JAX has asked the rule for since.

    def note(self, asked: Sequence[bool]) -> None:
        self.asked = _either(self.asked, asked)

    def covers(self, asked: Sequence[bool]) -> bool:
        return _either(self.traced, asked) == self.traced


class RuleLog:
    """What the traces of one function have shown."""

    def __init__(self, *, has_backward_rules: bool) -> None:
        self.has_backward_rules = has_backward_rules
        self._needed: dict[Key, Moving] = {}
        self._uses: list[RuleUse] = []
        self._numbers = itertools.count()

    def next_key(self) -> Key:
        return (next(self._numbers),)

    def is_needed_within(self, key: Key) -> bool:
        return any(known[: len(key)] == key and any(moving) for known, moving in self._needed.items())

    def follow(self, use: RuleUse) -> None:
        """Puts what an earlier trace has shown in the place of the guess."""
        use.traced = self._needed.get(use.key, use.traced)
        use.may_be_spared |= self.has_backward_rules
        self._uses.append(use)

    def until_timely(self, trace: Callable[[], T]) -> T:
        """Calls `trace` until each rule has been traced for just what JAX asks of it."""
        while True:
            self._uses, self._numbers = [], itertools.count()
            try:
                result = trace()
                if not self._learn([use for use in self._uses if any(use.asked) or not use.may_be_spared]):
                    return result
            except Exception:  # A late rule may have raised only for being late.
                if not self._learn([use for use in self._uses if not use.covers(use.asked)]):
                    raise

    def _learn(self, uses: Sequence[RuleUse]) -> bool:
        """Whether any was traced for the wrong operands. What is known to be needed only grows, so the traces end."""
        needed = {use.key: _either(use.asked, self._needed.get(use.key, use.asked)) for use in uses}
        self._needed |= needed
        return any(needed[use.key] != use.traced for use in uses)
