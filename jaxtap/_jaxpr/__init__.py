"""Reads jaxprs and writes them again. Importing the package registers the interpreter's rules."""

from jaxtap._jaxpr import rules as rules
