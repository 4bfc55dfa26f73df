"""The interpreter. Importing the package registers its rules."""

from jaxtap._interpreter import extensions as extensions
from jaxtap._interpreter import rules as rules
