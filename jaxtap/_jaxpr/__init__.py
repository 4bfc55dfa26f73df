"""The interpreter. Importing the package registers its rules."""

from jaxtap._jaxpr import effect_rules as effect_rules
from jaxtap._jaxpr import rules as rules
