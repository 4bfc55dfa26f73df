"""`plot`, which picks the figure for one capture of sizes, for one of vectors, or for a run."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from jaxtap._taps.costs import Costs
from jaxtap._taps.taps import Taps

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(taps: Taps | Mapping[int, Taps] | Costs, *, labels: Iterable[object] | None = None) -> Figure:
    """Draws the size of values and adjoints: the RMS, or the magnitude of the reducer's result.

    One capture gives a curve for each role, such as `h/*/attn`, against the layer, on a log scale. Each loop has a
    panel of its own, and nested loops of time steps are drawn in order. The other sites are points. Rows that did not
    run leave gaps. A triangle on the bottom edge marks zero, and a red cross on the top edge a non-finite size.

    One capture of vectors gives a map of sites by token, head or channel. The colour is the number itself.

    A run gives a heat map of sites by training step. The colour is a site's size over its first size in the run. Yellow
    marks zero, and black a non-finite size.

    Tangents, weights, their adjoints, gradients and updates have panels of their own. Rows that no axis shows are
    merged by RMS, as the figure says.

    The result of `costs` gives bars of FLOPs and of bytes for each site.

    Args:
        taps: A capture, either whole or reduced to scalars or vectors, or a mapping from training step to captures.
        labels: For one capture of vectors, a name for each of their elements.

    Returns:
        A figure that `matplotlib.pyplot` manages. Call its `savefig`, or `pyplot.show()`.

    Raises:
        ImportError: If matplotlib is not installed.
        TypeError: If `taps` is neither a `Taps` nor a mapping from numbers to `Taps`, or `labels` is no list.
        ValueError: If it holds nothing whose size can be drawn, or `labels` does not fit its vectors.

    Example:
        >>> _, taps = jaxtap.grad_with_taps(lambda x: jaxtap.tap(jnp.sin(x), "sin").sum())(jnp.ones(3))
        >>> jaxtap.plot(taps).axes[0].get_yscale()
        'log'
    """
    try:
        importlib.import_module("matplotlib")
    except ImportError as error:
        raise ImportError("jaxtap.plot needs matplotlib. Install it, or install jaxtap's `plot` extra.") from error
    from jaxtap._display import cost_bars, curves, heat_map, vectors  # They import matplotlib.

    if isinstance(taps, Costs):
        return cost_bars.draw(taps, labels)
    if isinstance(taps, Taps):
        if labels is not None or vectors.is_all_there_is(taps):
            return vectors.draw(taps, labels)
        return curves.draw(taps)
    if isinstance(taps, Mapping) and all(isinstance(each, Taps) for each in taps.values()):
        if labels is not None:
            raise ValueError("`labels` is for one capture of vectors, not for a run. Plot one step: `run[step]`.")
        return heat_map.draw(taps)
    raise TypeError(
        "jaxtap.plot takes a Taps, the second result of a tapped call, or a mapping from training step to Taps. "
        f"This {type(taps).__name__} is neither."
    )
