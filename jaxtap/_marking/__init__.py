"""Puts marks into a program while its Python runs."""
