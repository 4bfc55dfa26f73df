"""The built-in values for `reduce`."""

from jaxtap._reducers.builtin import STATISTICS, Fits, Histogram, absmax, fits, histogram, rms, stats

__all__ = ["STATISTICS", "Fits", "Histogram", "absmax", "fits", "histogram", "rms", "stats"]
