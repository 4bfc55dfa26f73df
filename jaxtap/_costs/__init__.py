"""Counts the FLOPs and the bytes of each site, in a program that is only traced."""
