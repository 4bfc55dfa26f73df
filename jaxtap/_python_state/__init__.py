"""Lets `watch` trace a step that keeps its arrays in Python objects. `state.py` is the entry."""
