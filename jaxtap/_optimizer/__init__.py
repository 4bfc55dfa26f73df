"""Finds, in a marked jaxpr, what a training step hands to its optimizer and what that adds to each weight."""
