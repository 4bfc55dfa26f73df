"""The built-in values for `reduce`."""

from jaxtap._reducers.builtin import STATISTICS, Histogram, absmax, fits, histogram, rms, stats

__all__ = ["STATISTICS", "Histogram", "absmax", "fits", "histogram", "rms", "stats"]
