"""What every public wrapper has in common, apart from its work."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxtap._api import self_check
from jaxtap._errors import warn


def wraps(fn: Any, caller: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Lends a wrapper the name, docstring and signature of `fn`, but none of a module's or `jit`'s attributes."""
    if not callable(fn):
        raise TypeError(
            f"jaxtap.{caller} takes a function or a module, and got a {type(fn).__name__}. "
            f"Write jaxtap.{caller}(fn)(*args), not jaxtap.{caller}(fn(*args))."
        )
    if isinstance(fn, jax.stages.Compiled):
        warn(f"jaxtap.{caller} cannot see inside a function that is already compiled. Pass the jitted function.")

    def decorate(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fn, updated=())
        def checked(*args: Any, **kwargs: Any) -> Any:
            self_check.run_once()  # Not sooner: tracing would start JAX's backend before the user has set it up.
            return wrapper(*args, **kwargs)

        return checked

    return decorate
