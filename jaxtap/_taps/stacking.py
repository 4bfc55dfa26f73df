"""Joins the values of several sites into one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxtap._jax.meshes import is_split, moved_here


def stacked(values: Mapping[str, Any], pattern: str) -> Any:
    """See `PathMap.stack`."""
    (first_path, first), *others = values.items()
    for path, value in others:
        if jax.tree.structure(value) != jax.tree.structure(first):
            problem = f"the structure {jax.tree.structure(first)}, and {path!r} has {jax.tree.structure(value)}"
        elif _shapes(value) != _shapes(first):
            problem = f"the shape {_shapes(first)}, and {path!r} has {_shapes(value)}"
        elif _dtypes(value) != _dtypes(first):
            raise ValueError(
                f"Cannot stack {pattern!r}: {first_path!r} has the dtype {_dtypes(first)}, and {path!r} has "
                f"{_dtypes(value)}. Narrow the pattern, or convert the values with `jax.tree.map` first."
            )
        else:
            continue
        raise ValueError(
            f"Cannot stack {pattern!r}: {first_path!r} has {problem}. Narrow the pattern, or use `reduce`."
        )
    return jax.tree.map(_stack, *values.values())


def _shapes(value: Any) -> str:
    return ", ".join(str(np.shape(leaf)) for leaf in jax.tree.leaves(value))


def _dtypes(value: Any) -> str:
    dtypes = (leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype for leaf in jax.tree.leaves(value))
    return ", ".join(map(str, dtypes))


def _stack(*arrays: Any) -> Any:
    arrays = moved_here(arrays)
    on_device = [array for array in arrays if isinstance(array, jax.Array)]
    if not on_device:
        return np.stack(arrays)  # Loaded arrays stay on the host, where 64-bit values also keep their bits.
    split = list(filter(is_split, on_device))
    if split:  # Over explicit axes, JAX stacks only arrays that are sharded alike.
        sharding: Any = jax.typeof(split[0]).sharding if isinstance(split[0], Tracer) else split[0].sharding
        arrays = jax.reshard(arrays, sharding)
    return jnp.stack(arrays)
