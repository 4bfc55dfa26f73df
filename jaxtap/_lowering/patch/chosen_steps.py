"""Tells, while a loop runs, whether `steps` has chosen this step, and which row of a replacement is its own."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxtap._jaxpr.interpreter import Value

T = TypeVar("T")


def place_among(chosen: Sequence[int], step: Value) -> tuple[Value, Value]:
    """Whether a step is among the chosen ones, and its index there."""
    if isinstance(chosen, range):
        index, remainder = divmod(step - chosen.start, chosen.step)
        return (remainder == 0) & (index >= 0) & (index < len(chosen)), index
    matches = step == np.asarray(chosen, np.int32)
    return matches.any(), matches.argmax()


def is_chosen(chosen: Sequence[Sequence[int] | None], steps: Sequence[Value]) -> Value | None:
    """For the loops around a site. `None` if all their steps are."""
    tests = [place_among(each, step)[0] for each, step in zip(chosen, steps, strict=False) if each is not None]
    return functools.reduce(jnp.logical_and, tests) if tests else None


def if_chosen(test: Value | None, edited: Callable[[], T], unedited: Callable[[], T]) -> T:
    """A `where` would let a NaN of the edit at another step into the gradient."""
    return edited() if test is None else jax.lax.cond(test, edited, unedited)
