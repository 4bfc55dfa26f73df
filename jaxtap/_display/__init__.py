"""Plots of captures, and logs for TensorBoard."""
