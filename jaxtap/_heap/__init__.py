"""Finds, reads and compares the Python objects that a function can reach."""
