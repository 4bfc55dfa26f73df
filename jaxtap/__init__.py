"""See inside a JAX model without editing it."""

from jaxtap._analysis.reducers import absmax, histogram, rms, stats
from jaxtap._errors import JaxtapWarning, NoMatchError
from jaxtap._taps import Taps

__all__ = ["JaxtapWarning", "NoMatchError", "Taps", "absmax", "histogram", "rms", "stats"]
