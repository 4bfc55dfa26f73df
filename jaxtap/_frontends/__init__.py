"""One front end for each model library. Each names module calls, and hands them to `observe`."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

# A front end is loaded only if its library has been imported. jaxtap itself imports Flax.
_FRONT_ENDS = {"flax.linen": "linen", "flax.nnx": "nnx", "haiku": "haiku", "equinox": "equinox"}


@functools.cache
def _front_end(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}").FRONT_END


def _loaded() -> list[Any]:
    return [_front_end(name) for library, name in _FRONT_ENDS.items() if library in sys.modules]


@contextlib.contextmanager
def intercepting() -> Iterator[None]:
    """Makes module calls on this thread leave marks."""
    with contextlib.ExitStack() as undo:
        for front_end in _loaded():
            undo.enter_context(front_end.intercepting())
        yield


def adopt(arguments: Any) -> None:
    """Gives the modules among a function's arguments, and all their submodules, their paths."""
    for front_end in _loaded():
        front_end.adopt(arguments)


def is_module(value: object) -> bool:
    """Whether `value` is a module that its library calls through bound methods alone."""
    return any(front_end.owns_methods(value) for front_end in _loaded())


def filtered_jit(fn: object) -> Any:
    """The `jax.jit` function behind a library's own `jit`, if that traces arrays alone. Else `None`."""
    return next((found for front_end in _loaded() if (found := front_end.filtered_jit(fn)) is not None), None)
