"""Marks become events for the host."""
