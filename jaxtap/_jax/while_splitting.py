"""JAX's partial evaluation of a `while` loop runs a loop of the known values now, and the whole loop again later.

Its rule binds the first, and asks the trace to stage the second. That is all that it asks of the trace.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

Rule = Callable[..., Any]
Params = dict[str, Any]


def only_known_loop(rule: Rule, operands: Sequence[Any], params: Params) -> None:
    """Binds the first of the two loops, if there is one."""
    results = [None] * len(params["body_jaxpr"].out_avals)
    rule(SimpleNamespace(default_process_primitive=lambda *_: results), *operands, **params)


def with_later_loop(rule: Rule, trace: Any, operands: Sequence[Any], params: Params, later: Params) -> Any:
    """What JAX's rule gives, with other parameters for the second loop."""
    stage_later = lambda primitive, operands, _: trace.default_process_primitive(primitive, operands, later)
    return rule(SimpleNamespace(default_process_primitive=stage_later), *operands, **params)
