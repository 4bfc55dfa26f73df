"""Reads the marks of a finished program: its sites, their paths, and which of them a pattern selects."""
