"""Puts the rows of captured values in the order in which the program computed them."""

from __future__ import annotations

import numpy as np

from jaxtap._taps.contents import ADJOINTS, FROM_OPTIMIZER
from jaxtap._taps.rows import Leaf


def is_timed(leaf: Leaf | None) -> bool:
    return leaf is not None and leaf.timing is not None and leaf.timing.moment is not None


def times(leaf: Leaf, place: int, rows: np.ndarray) -> np.ndarray:
    """For each index in `rows`, integers that sort as tuples in the order of execution.

    They read like a clock: the loop, the step in it, the inner loop, the step in that, and last the value's own
    moment. `place` is that of the site in the forward pass, and serves where the moment is not known.
    """
    if leaf.timing is None or leaf.timing.moment is None:
        is_adjoint = leaf.attribute in ADJOINTS
        sign = -1 if is_adjoint else 1
        is_result = not leaf.attribute.startswith("input")
        phase = 2 + FROM_OPTIMIZER.index(leaf.attribute) if leaf.attribute in FROM_OPTIMIZER else int(is_adjoint)
        columns = [1, phase, sign * place, sign * int(is_result), *(sign * rows.T)]
    else:
        # An axis from outside the wrapper may be a loop over training steps, so it counts first.
        columns = [0, *rows.T[: len(leaf.rows) - len(leaf.axes)]]
        for loop, axis in zip(leaf.timing.loops, leaf.loop_axes, strict=True):
            steps = leaf.steps(axis)[rows[:, axis]]
            columns += [loop.start, -steps if loop.reverse else steps]
        columns += [leaf.timing.moment, int(leaf.attribute != "ran"), *rows.T]
    return np.stack([np.broadcast_to(column, len(rows)) for column in columns], axis=1)
