"""Joins the arrays that leave for the host. Each operand of a callback is a transfer of its own."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtap._jax.compat import TreeDef
from jaxtap._jax.memory import in_device_memory
from jaxtap._jax.meshes import moved_here, replicated
from jaxtap._trees import is_key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedTree:
    """A pytree as one vector for each dtype. No vector is empty."""

    vectors: Mapping[str, Any]
    structure: TreeDef = dataclasses.field(metadata={"static": True})
    leaves: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(metadata={"static": True})  # Dtype and shape.

    @classmethod
    def of(cls, tree: Any) -> PackedTree:
        arrays, structure = jax.tree.flatten(tree)
        parts: dict[str, list[jax.Array]] = {}
        arrays = list(map(_plain, arrays))
        for array in arrays:
            if array.size:
                parts.setdefault(array.dtype.name, []).append(array.ravel())
        vectors = {dtype: jnp.concatenate(each) for dtype, each in parts.items()}
        return cls(vectors, structure, tuple((array.dtype.name, array.shape) for array in arrays))

    def opened(self) -> Any:
        """The pytree. An axis that the vectors have gained leads in each leaf."""
        offsets, arrays = dict.fromkeys(self.vectors, 0), []
        leading = next((vector.shape[:-1] for vector in self.vectors.values()), ())
        for dtype, shape in self.leaves:
            if 0 in shape:
                arrays.append(np.zeros((*leading, *shape), jnp.dtype(dtype)))
                continue
            start, offsets[dtype] = offsets[dtype], offsets[dtype] + math.prod(shape)
            arrays.append(self.vectors[dtype][..., start : offsets[dtype]].reshape((*leading, *shape)))
        return self.structure.unflatten(arrays)


def _plain(array: jax.Array) -> jax.Array:
    """An array that can be joined with any other of its dtype."""
    array = moved_here(in_device_memory(array))
    return replicated(jax.random.key_data(array) if is_key(jax.typeof(array)) else jax.lax.stop_gradient(array))
