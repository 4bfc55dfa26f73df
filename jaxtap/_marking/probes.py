"""Puts sites on the backward path of a gradient call, so that frozen layers have adjoints too.

Each gate of such a site gets one more operand, the *probe*: a scalar that is differentiated with the user's arguments.
The gate's result then has a tangent, whether or not its operand has one.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable

from jaxtap._marking.labels import Call

SlotKey = tuple[Call, str]  # A call, and one of its slots.


@dataclasses.dataclass
class Probes:
    """Which gates of one trace get the probe, and what came of it."""

    is_wanted: Callable[[Call, str], bool]
    probed: set[SlotKey] = dataclasses.field(default_factory=set)
    passed_over: set[SlotKey] = dataclasses.field(default_factory=set)
    has_run_rules: bool = False  # Whether the differentiation has reached a custom rule of the user's.
    has_failed: bool = False  # Whether JAX has raised for a primitive, as opposed to the user's own Python.
    # How many records each has had. A jaxpr that is evaluated twice has the same marks both times.
    instances: collections.Counter[SlotKey] = dataclasses.field(default_factory=collections.Counter)

    def takes(self, call: Call, slot: str) -> bool:
        """Whether a slot's gates get the probe."""
        is_wanted = self.is_wanted(call, slot)
        (self.probed if is_wanted else self.passed_over).add((call, slot))
        return is_wanted
