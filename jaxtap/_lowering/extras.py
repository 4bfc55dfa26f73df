"""What a reducer, a filter or an edit may ask for beside its value, by the names of its parameters.

reduce=lambda value, site, args: ...      # Gets the `Site`, and the arguments of the wrapped call.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxtap._paths import listed

NAMES = ("site", "attribute", "step", "args")
REDUCER_NAMES = (*NAMES, "adjoint")

Extras = Mapping[str, Any]
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def _required(fn: Any, values: int, *, follow_wrapped: bool) -> list[str]:
    """The parameters without a default, after those that take the `values` positional arguments."""
    try:
        parameters = list(inspect.signature(fn, follow_wrapped=follow_wrapped).parameters.values())
    except (TypeError, ValueError):
        return []
    rest = (each for index, each in enumerate(parameters) if index >= values or each.kind not in _POSITIONAL)
    return [each.name for each in rest if each.default is each.empty and each.kind not in _VARIADIC]


def asked_by(fns: Iterable[Any], values: int = 1, names: Sequence[str] = NAMES) -> tuple[str, ...]:
    """Those of `names` that any of some options asks for."""
    required = {name for fn in fns if callable(fn) for name in _required(fn, values, follow_wrapped=True)}
    return tuple(name for name in names if name in required)


def asks_for_adjoint(reducer: Any) -> bool:
    return "adjoint" in asked_by([reducer], names=REDUCER_NAMES)


def check_names(fn: Any, what: str, values: int = 1, names: Sequence[str] = NAMES) -> None:
    """Refuses an option with a parameter that nothing would fill. A decorator may fill those of what it wraps."""
    if unknown := [name for name in _required(fn, values, follow_wrapped=False) if name not in names]:
        raise ValueError(
            f"{what} has the parameter {unknown[0]!r}, which jaxtap cannot supply. After its value it may ask for "
            f"{listed(names)}. Rename the parameter, or give it a default."
        )


def call_with(extras: Extras, fn: Callable[..., Any], *values: Any) -> Any:
    """Calls an option with those of the extras that it asks for."""
    asked = asked_by([fn], len(values), tuple(extras)) if extras else ()
    return fn(*values, **{name: extras[name] for name in asked})
