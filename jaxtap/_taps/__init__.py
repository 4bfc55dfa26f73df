"""Captured values, and the ways to read them. Stored pickles name these classes by this package."""

from jaxtap._taps import exporting as exporting  # Registers the classes with `jax.export`.
from jaxtap._taps.contents import PathMap as PathMap
from jaxtap._taps.contents import Summary as Summary
from jaxtap._taps.taps import Taps as Taps
