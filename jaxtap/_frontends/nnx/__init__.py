"""Flax NNX: its modules, and the state that they carry in and out of a trace."""
