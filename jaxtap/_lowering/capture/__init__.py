"""Marks become results, from which `Taps` is made."""
