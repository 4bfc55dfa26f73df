"""`plot`, which picks the figure for one capture or for a run."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from jaxtap._taps.taps import Taps

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(taps: Taps | Mapping[int, Taps]) -> Figure:
    """Draws the size of values and adjoints: the RMS, or the magnitude of the reducer's result.

    One capture gives a curve for each role, such as `h/*/attn`, against the layer, on a log scale. In a loop the layer
    is the row. Sites that belong to no layer are points in a panel of their own. Zeros and rows that did not run leave
    gaps, and a red cross on the top edge marks a non-finite size.

    A run gives a heat map of sites by training step. The colour is a site's size over its first size in the run, and
    black marks a non-finite size.

    In both figures, weights and their adjoints have panels of their own.

    Args:
        taps: A capture, either whole or reduced to scalars, or a mapping from training step to such.

    Returns:
        A figure that `matplotlib.pyplot` manages. Call its `savefig`, or `pyplot.show()`.

    Raises:
        ImportError: If matplotlib is not installed.
        TypeError: If `taps` is neither a `Taps` nor a mapping from numbers to `Taps`.
        ValueError: If it holds nothing whose size can be drawn.

    Example:
        >>> _, taps = jaxtap.grad_with_taps(lambda x: jaxtap.tap(jnp.sin(x), "sin").sum())(jnp.ones(3))
        >>> jaxtap.plot(taps).axes[0].get_yscale()
        'log'
    """
    try:
        importlib.import_module("matplotlib")
    except ImportError as error:
        raise ImportError("jaxtap.plot needs matplotlib. Install it, or install jaxtap's `plot` extra.") from error
    from jaxtap._display import (
        curves,  # They import matplotlib.
        heat_map,  # They import matplotlib.
    )

    if isinstance(taps, Taps):
        return curves.draw(taps)
    if isinstance(taps, Mapping) and all(isinstance(each, Taps) for each in taps.values()):
        return heat_map.draw(taps)
    raise TypeError(
        "jaxtap.plot takes a Taps, the second result of a tapped call, or a mapping from training step to Taps. "
        f"This {type(taps).__name__} is neither."
    )
