"""Finds the traced values that a custom derivative rule closes over.

The rule runs only when something differentiates its call. By then jaxtap's trace is over, and those values are
stale, where under a plain `jax.grad` they would be in reach. So the annotator passes their successors as operands,
and swaps them in when the rule is traced.
"""

import gc
import types
from typing import Any

from jax.core import Tracer
from jax.extend.core import JaxprEqn

from jaxtap._interpreter import compat

_OPAQUE = (type, types.ModuleType, types.CodeType, types.FrameType, types.BuiltinFunctionType, str)
_MOST_OBJECTS = 50_000  # A rule may close over something huge, such as a data loader.


def _referents(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):  # Not its globals.
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    if type(value).__name__ == "PjitFunction":  # Not its caches.
        return [getattr(value, "__wrapped__", None)]
    if isinstance(value, _OPAQUE) or compat.is_tracing_machinery(value):
        return []
    return gc.get_referents(value)


def closed_over(eqn: JaxprEqn) -> list[Tracer]:
    """The tracers of finished traces that the rules of a custom call can reach. Some may go unused."""
    queue = [value for name, value in eqn.params.items() if name != "call_jaxpr"]
    seen, found = set(), []
    for value in queue:
        if len(seen) == _MOST_OBJECTS:
            break
        if id(value) in seen:
            continue
        seen.add(id(value))
        if not compat.is_staging_tracer(value):
            queue.extend(_referents(value))
        elif compat.is_stale(value):
            found.append(value)
    return found
