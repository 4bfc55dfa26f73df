"""See inside a JAX model without editing it."""

from jaxtap._api.attaching import watching
from jaxtap._api.capturing import sites, transform
from jaxtap._api.costing import costs
from jaxtap._api.gradients import grad_with_taps, value_and_grad_with_taps
from jaxtap._api.patching import patch
from jaxtap._api.streaming import stream
from jaxtap._api.tagging import tap
from jaxtap._api.watching import watch
from jaxtap._compare.compare import compare
from jaxtap._compare.comparison import Comparison, Difference
from jaxtap._display.plot import plot
from jaxtap._display.tensorboard import to_tensorboard
from jaxtap._display.wandb import to_wandb
from jaxtap._errors import JaxtapWarning, NoMatchError
from jaxtap._lowering.patch.backward_rules import BackwardCall
from jaxtap._lowering.stream.events import Event
from jaxtap._nan.report import NanReport, find_nan
from jaxtap._reducers import absmax, fits, histogram, rms, stats
from jaxtap._reducers.rounding import rounding
from jaxtap._taps.contents import PathMap
from jaxtap._taps.cost import Cost
from jaxtap._taps.files import load, save
from jaxtap._taps.pooling import pool
from jaxtap._taps.site import Site
from jaxtap._taps.taps import Taps

__version__ = "0.3.0"

__all__ = [
    "BackwardCall",
    "Comparison",
    "Cost",
    "Difference",
    "Event",
    "JaxtapWarning",
    "NanReport",
    "NoMatchError",
    "PathMap",
    "Site",
    "Taps",
    "absmax",
    "compare",
    "costs",
    "find_nan",
    "fits",
    "grad_with_taps",
    "histogram",
    "load",
    "patch",
    "plot",
    "pool",
    "rms",
    "rounding",
    "save",
    "sites",
    "stats",
    "stream",
    "tap",
    "to_tensorboard",
    "to_wandb",
    "transform",
    "value_and_grad_with_taps",
    "watch",
    "watching",
]
