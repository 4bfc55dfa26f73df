"""One front end for each model library. Each names module calls, and hands them to `observe`."""

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any

from jaxtap._frontends.objects import Objects
from jaxtap._frontends.observe import FrontEnd

# A front end is loaded only if the user has imported its library.
_FRONT_ENDS = {"flax.linen": "linen", "flax.nnx": "nnx.modules", "haiku": "haiku", "equinox": "equinox"}


@functools.cache
def _front_end(name: str) -> FrontEnd:
    return importlib.import_module(f"{__name__}.{name}").FRONT_END


def is_in_use(library: str) -> bool:
    return sys.modules.get(library) is not None


def loaded() -> list[FrontEnd]:
    return [_front_end(name) for library, name in _FRONT_ENDS.items() if is_in_use(library)]


def objects(originals: Sequence[Any]) -> Objects:
    """Given the stateful objects among a call's arguments."""
    if not is_in_use("flax.nnx"):
        return Objects(originals)
    return importlib.import_module(f"{__name__}.nnx.state").NnxObjects(originals)
