"""One front end for each model library. Each names module calls, and hands them to `observe`."""

import functools
import importlib
import sys

from jaxtap._frontends.observe import FrontEnd

# A front end is loaded only if its library has been imported. jaxtap itself imports Flax.
_FRONT_ENDS = {"flax.linen": "linen", "flax.nnx": "nnx.modules", "haiku": "haiku", "equinox": "equinox"}


@functools.cache
def _front_end(name: str) -> FrontEnd:
    return importlib.import_module(f"{__name__}.{name}").FRONT_END


def loaded() -> list[FrontEnd]:
    return [_front_end(name) for library, name in _FRONT_ENDS.items() if library in sys.modules]
