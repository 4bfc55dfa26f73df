"""Tells which gradient a backward pass belongs to, where gradients are nested.

Each differentiation has a `jvp` entry in the name stacks, and its backward pass has a `transpose` right before that.
For `grad(loss)`, where `loss` holds `grad(energy)` and `energy` a site, the marks have these stacks:

    jvp₁(jvp₂(site))                          the value
    jvp₁(transpose(jvp₂(site)))               the adjoint of `energy`, which is only a part of the loss's forward pass
    transpose(jvp₁(jvp₂(site)))               the adjoint of `loss`
    transpose(jvp₁(transpose(jvp₂(site))))    more of it, if `remat` made the inner gradient compute the value again
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from jaxtap._marking.eqn_contexts import EqnContext


def _reversed_at(eqn_context: EqnContext) -> set[int]:
    """The differentiations in whose backward pass an equation lies."""
    pairs = itertools.pairwise(eqn_context.passes)
    return {id(entry) for outer, entry in pairs if (outer.name, entry.name) == ("transpose", "jvp")}


def _running_at(eqn_context: EqnContext) -> list[int]:
    """The differentiations in whose forward pass an equation lies, outermost first."""
    finished = _reversed_at(eqn_context)
    return [id(entry) for entry in eqn_context.passes if entry.name == "jvp" and id(entry) not in finished]


class Nesting:
    """The gradients of one program. `gradients` has the entries of some, whose backward pass may have no equation."""

    def __init__(self, gradients: Iterable[Any]) -> None:
        self._gradients = set(map(id, gradients))
        self._within: set[tuple[int, int]] = set()  # Each differentiation, with the transposes in its forward pass.

    def note(self, eqn_context: EqnContext) -> None:
        """Must see all contexts of the program before anything is asked."""
        if eqn_context.transposes:
            self._gradients.update(_reversed_at(eqn_context))
            self._within.update(itertools.product(_running_at(eqn_context), eqn_context.transposes))

    def forward_passes(self, value: EqnContext) -> int:
        """How many differentiations around a value are no gradients."""
        return sum(entry not in self._gradients for entry in _running_at(value))

    def backward_pass(self, value: EqnContext, adjoint: EqnContext) -> tuple[int, ...] | None:
        """What all parts of one adjoint of a value share, or `None` for the adjoint of an inner gradient."""
        around = [entry for entry in _running_at(value) if entry in self._gradients]
        if len(around) < 2:
            return adjoint.transposes
        if around[0] not in _reversed_at(adjoint):
            return None
        return tuple(entry for entry in adjoint.transposes if (around[0], entry) not in self._within)


def is_differentiated_twice(value: EqnContext) -> bool:
    return len(_running_at(value)) > 1
