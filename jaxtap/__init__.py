"""See inside a JAX model without editing it."""

from jaxtap._analysis.compare import compare
from jaxtap._analysis.plot import plot
from jaxtap._analysis.reducers import absmax, histogram, rms, stats
from jaxtap._errors import JaxtapWarning, NoMatchError
from jaxtap._taps import Taps

__all__ = ["JaxtapWarning", "NoMatchError", "Taps", "absmax", "compare", "histogram", "plot", "rms", "stats"]
