"""What the leading axes of a capture mean: which of them are drawn together, and words for the rest."""

from __future__ import annotations

import collections
import enum
import math
import posixpath
from collections.abc import Iterator, Sequence

import numpy as np

from jaxtap._display.names import short
from jaxtap._taps.contents import ADJOINT_OF, MEASURED, Contents, Loop
from jaxtap._taps.order import is_timed
from jaxtap._taps.rows import Leaf, leaves, sizes

Steps = tuple[int, ...]  # One for each of some nested loops, outermost first.


class Role(enum.Enum):
    """What a loop goes over. Nested loops share an axis only if they have one role, and lie in one module."""

    STEPS = enum.auto()  # Time, as far as a capture can tell.
    LAYERS = enum.auto()  # Its weights differ from step to step.
    GRADIENTS = enum.auto()  # Each step takes a gradient, as for microbatches.
    MODELS = enum.auto()  # Each step runs a model that has loops of its own, as in a sampler.


class Loops:
    """The loops of one capture. Each goes by its `Loop.start` in the forward pass."""

    def __init__(self, taps: Contents) -> None:
        found = [leaf for leaf in leaves(taps, MEASURED) if leaf.loop_axes]
        self._forward = {backward: forward for forward, backward in _forward_and_backward(found)}
        self._roles = {
            **dict.fromkeys(self._around_models(found), Role.MODELS),
            **dict(self._over_layers(found, taps._summary.reduced)),
            **{loop.start: Role.GRADIENTS for leaf in found for loop in _loops(leaf) if loop.around_gradient},
        }
        # What an earlier release stored does not tell the two apart.
        self._lanes = "devices or vmap lanes" if taps._summary.statistics is None else "vmap lanes"
        self._paths: dict[int, dict[str, None]] = collections.defaultdict(dict)
        for leaf in found:
            for loop in self.of(leaf).values():
                self._paths[loop][leaf.path] = None
        carries = [leaf for leaf in found if leaf.attribute in ("carries", "carry_adjoints")]
        self._own_paths = {self.of(leaf)[leaf.loop_axes[-1]]: leaf.path for leaf in carries}

    def of(self, leaf: Leaf) -> dict[int, int]:
        """The loop of each axis that has one."""
        starts = [self._forward.get(loop.start, loop.start) for loop in _loops(leaf)]
        return dict(zip(leaf.loop_axes, starts, strict=True))

    def role(self, loop: int) -> Role:
        return self._roles.get(loop, Role.STEPS)

    def paths(self, loop: int) -> list[str]:
        """Those of the sites in a loop."""
        return list(self._paths[loop])

    def name(self, loop: int) -> str:
        if self.role(loop) is Role.GRADIENTS:
            return "the loop around the gradient"
        if loop in self._own_paths:
            return short(self._own_paths[loop])
        paths = self.paths(loop)
        shared = posixpath.commonprefix([f"{path}/" for path in paths]).rpartition("/")[0]
        if shared in paths:
            return f"the loop around {short(shared)}"
        return f"the loop around {short(paths[0])} and {len(paths) - 1} more"

    def curve_axes(self, leaf: Leaf) -> list[int]:
        """The innermost loop and its like around it. Failing that, the last axis from outside the wrapper."""
        if not leaf.loop_axes:
            return [] if leaf.step_axis is None else [leaf.step_axis]
        loops = zip(self.of(leaf).items(), _loops(leaf), strict=True)
        kinds = {axis: (self.role(start), loop.modules) for (axis, start), loop in loops}
        *outer, innermost = leaf.loop_axes
        axes = [innermost]
        while outer and kinds[outer[-1]] == kinds[innermost] and _loops(leaf)[-1].modules is not None:
            axes.insert(0, outer.pop())
        return axes

    def line_axes(self, leaf: Leaf) -> list[int]:
        """The loops whose steps are places in the model, and so get lines in a map."""
        roles = {axis: self.role(loop) for axis, loop in self.of(leaf).items()}
        layers = [axis for axis, role in roles.items() if role is Role.LAYERS]
        return layers or [axis for axis, role in roles.items() if role is Role.STEPS]

    def merged_words(self, leaf: Leaf, kept: Sequence[int]) -> list[str]:
        """A phrase for each thing that is merged if only the `kept` axes are drawn."""
        loops = self.of(leaf)
        merged = {axis: rows for axis, rows in enumerate(leaf.rows) if axis not in kept and rows > 1}
        words = []
        for letter, name in {"o": "rows added outside the wrapper", "d": "devices", "b": self._lanes}.items():
            count = math.prod(rows for axis, rows in merged.items() if leaf.meanings[axis] == letter)
            words += [f"{count} {name}"] if count > 1 else []
        bound = "" if leaf.mask is None else "up to "
        return words + [f"{bound}{merged[axis]} steps of {self.name(loops[axis])}" for axis in loops if axis in merged]

    def _around_models(self, found: Sequence[Leaf]) -> Iterator[int]:
        for leaf in found:
            if _loops(leaf)[-1].modules:
                starts = zip(self.of(leaf).values(), _loops(leaf), strict=True)
                yield from (start for start, loop in starts if not loop.modules)

    def _over_layers(self, found: Sequence[Leaf], reduced: bool) -> Iterator[tuple[int, Role]]:
        """Also the loops around those, which run the whole stack again."""
        for leaf in found:
            if leaf.attribute == "weights" and (rows := sizes(leaf, reduced)) is not None and rows.size:
                rows, loops = np.ma.masked_invalid(rows), self.of(leaf)
                varying = [axis for axis in loops if np.ma.filled(rows.max(axis) > rows.min(axis), False).any()]
                for axis, loop in loops.items():
                    if varying and axis <= varying[-1]:
                        yield loop, Role.LAYERS if axis in varying else Role.MODELS


def _loops(leaf: Leaf) -> Sequence[Loop]:
    return leaf.timing.loops if leaf.timing else ()


def _forward_and_backward(found: Sequence[Leaf]) -> Iterator[tuple[int, int]]:
    """The start of each loop around a value, with that of the loop around its adjoint."""
    adjoints = {(leaf.attribute, leaf.path): _loops(leaf) for leaf in found if is_timed(leaf)}
    for leaf in found:
        backward = adjoints.get((ADJOINT_OF.get(leaf.attribute, ""), leaf.path), ())
        if len(backward) == len(leaf.loop_axes):
            yield from ((value.start, adjoint.start) for value, adjoint in zip(_loops(leaf), backward, strict=True))


def directions(leaf: Leaf, axes: Sequence[int]) -> Steps:
    """For each axis, 1 if its loop runs the same way as that of the first, and else -1."""
    reverse = dict(zip(leaf.loop_axes, (loop.reverse for loop in _loops(leaf)), strict=True))
    return tuple(1 if reverse.get(axis) == reverse.get(axes[0]) else -1 for axis in axes)


def by_steps(leaf: Leaf, values: np.ma.MaskedArray, axes: Sequence[int]) -> dict[Steps, np.ndarray | None]:
    """What `values` holds at each step along `axes`, or None where nothing ran. Its other rows are merged by RMS."""
    own_shape = values.shape[len(leaf.rows) :]
    count = math.prod(leaf.rows[axis] for axis in axes)
    order = [*axes, *(axis for axis in range(values.ndim) if axis not in axes)]
    numbers = values.filled(0).transpose(order).reshape(count, -1, math.prod(own_shape))
    ran = (~np.ma.getmaskarray(values)).transpose(order).reshape(numbers.shape)[..., 0].sum(1)
    if numbers.shape[1] > 1:
        with np.errstate(over="ignore", invalid="ignore"):
            # Squares would overflow, and `hypot` does not.
            numbers = np.hypot.reduce(numbers, axis=1) / np.sqrt(np.maximum(ran, 1))[:, None]
    # Nested loops can hold millions of rows of padding, and one row is enough to make a gap.
    kept = (ran > 0) | (np.roll(ran, 1) > 0) | (len(axes) < 2)
    grids = np.meshgrid(*(leaf.steps(axis) for axis in axes), indexing="ij")
    steps = zip(*(grid.ravel()[kept].tolist() for grid in grids), strict=True) if axes else [()]
    rows = zip(steps, numbers.reshape(count, *own_shape)[kept], ran[kept].tolist(), strict=True)
    return {step: row if rows_that_ran else None for step, row, rows_that_ran in rows}
