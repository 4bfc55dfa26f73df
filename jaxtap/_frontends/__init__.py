"""One front end for each model library. Each names module calls, and hands them to `observe`."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from jaxtap._frontends.objects import Objects
from jaxtap._frontends.observe import Assignments, FrontEnd

# A front end is loaded only if the user has imported its library.
_FRONT_ENDS = {
    "flax.linen": "linen",
    "flax.nnx": "nnx.modules",
    "haiku": "haiku",
    "equinox": "equinox",
    "keras.src.backend.jax": "keras",
}


@functools.cache
def _front_end(name: str) -> FrontEnd:
    return importlib.import_module(f"{__name__}.{name}").FRONT_END


def is_in_use(library: str) -> bool:
    return sys.modules.get(library) is not None


def loaded() -> list[FrontEnd]:
    return [_front_end(name) for library, name in _FRONT_ENDS.items() if is_in_use(library)]


@contextlib.contextmanager
def deferring() -> Iterator[Assignments]:
    """On exit, the variables that a function has changed in place are as they were, and the list has the changes."""
    assignments: Assignments = []
    with contextlib.ExitStack() as stack:
        for front_end in loaded():
            stack.enter_context(front_end.deferring(assignments))
        yield assignments


def objects(originals: Sequence[Any]) -> Objects:
    """Given the stateful objects among a call's arguments."""
    if not is_in_use("flax.nnx"):
        return Objects(originals)
    return importlib.import_module(f"{__name__}.nnx.state").NnxObjects(originals)
