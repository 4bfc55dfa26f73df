"""Writes a marked program again, with outputs, events or edits in place of its marks."""
