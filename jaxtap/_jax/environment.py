"""Lets a script configure JAX through `os.environ`, though the command has imported JAX before it.

    os.environ["JAX_ENABLE_X64"] = "1"
    import jax

JAX reads such variables only when it is imported. So those that have changed by the script's first `import jax` are
applied then.
"""

from __future__ import annotations

import builtins
import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax._src import config

from jaxtap._jax.replacing import Replacements


def _apply_changes(before: Mapping[str, str]) -> None:
    for name, (kind, *_) in config.config.meta.items():
        text = os.environ.get(name.upper())
        if text is None or text == before.get(name.upper()):
            continue
        if kind is bool:
            jax.config.update(name, config.bool_env(name.upper(), False))
        else:
            jax.config.update(name, kind(text) if kind in (int, float) else text)


@contextlib.contextmanager
def reading_environment_at_import() -> Iterator[None]:
    before, original = dict(os.environ), builtins.__import__

    def noticing_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level == 0 and name.partition(".")[0] in ("jax", "jaxtap") and waiting:
            waiting.pop().close()
            _apply_changes(before)
        return original(name, globals, locals, fromlist, level)

    with Replacements() as replacements:
        waiting = [replacements]
        replacements.replace(builtins, "__import__", noticing_import)
        yield
