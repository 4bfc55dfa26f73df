"""Makes the libraries that keep their jitted steps jit them anew, so that `watching` sees those of a second run."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

from jaxtap._jax.replacing import Replacements


@contextlib.contextmanager
def jitting_anew() -> Iterator[None]:
    """A library that is imported later has kept nothing."""
    if (equinox := sys.modules.get("equinox")) is not None:
        equinox.clear_caches()  # Or `filter_jit` would give the `jit` that it has made for the same function before.
    with Replacements() as replacements:
        if "keras.src.backend.jax.trainer" in sys.modules:
            model = sys.modules["keras"].Model
            replacements.replace(model, "make_train_function", _forced_once(model.make_train_function))
        yield


def _forced_once(make: Callable[..., None]) -> Callable[..., None]:
    """A Keras model keeps the step of its first `fit`."""
    rebuilt: WeakSet[Any] = WeakSet()

    def make_train_function(model: Any, force: bool = False) -> None:
        is_from_keras = str(getattr(model.train_function, "__module__", "")).startswith("keras.")
        make(model, force=force or (is_from_keras and model not in rebuilt))
        rebuilt.add(model)

    return make_train_function
