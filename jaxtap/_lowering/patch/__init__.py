"""Marks become the user's edits."""
