"""Stores an array of any JAX dtype as a tensor of a dtype that safetensors has. Part of the file format."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

# The dtypes that are stored as they are, by safetensors' code. Adding one would need a new format version.
NATIVE = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
}
_HALVES = {"complex128": "float64", "complex32": "float16", "bcomplex32": "bfloat16"}
_KEY = "key:"


class UnknownError(Exception):
    """Names something in a file that the installed libraries do not know."""


def dtype_named(name: str) -> np.dtype:
    try:
        return np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        raise UnknownError(f"the dtype {name!r}") from None


def _storage(name: str) -> str | None:
    """The dtype of the tensor that holds an array of this dtype."""
    if name in NATIVE.values():
        return name
    if name in _HALVES:
        return _HALVES[name]
    if name.startswith(("int", "uint", "float")) and dtype_named(name).itemsize == 1:
        return "int8" if name.startswith("int") else "uint8"
    return None


def to_tensor(array: Any) -> tuple[np.ndarray, str] | None:
    """The tensor for an array, and the name of the array's dtype. None if it holds no numbers."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(array), order="C"), f"{_KEY}{jax.random.key_impl(array)}"
    name = array.dtype.name
    if (storage := _storage(name)) is None:
        return None
    # safetensors writes the memory as it lies, whatever the strides say.
    array = np.asarray(array, dtype_named(name), order="C")
    if name in _HALVES:
        return array.reshape(-1).view(dtype_named(storage)).reshape(*array.shape, 2), name
    if name.startswith("float"):
        return array.view(dtype_named(storage)), name
    return array.astype(dtype_named(storage), copy=False), name


def from_tensor(tensor: np.ndarray, name: str) -> Any:
    """Undoes `to_tensor`."""
    if name.startswith(_KEY):
        if tensor.dtype != np.uint32:
            raise ValueError(f"a {tensor.dtype} tensor cannot hold keys")
        try:
            return jax.random.wrap_key_data(jnp.asarray(tensor), impl=name.removeprefix(_KEY))
        except ValueError:
            raise UnknownError(f"random keys of the kind {name.removeprefix(_KEY)!r}") from None
    if not name.isidentifier() or tensor.dtype.name != _storage(name):
        raise ValueError(f"a {tensor.dtype} tensor cannot hold {name!r}")
    if name in _HALVES:
        return tensor.reshape(-1).view(dtype_named(name)).reshape(tensor.shape[:-1])
    if name.startswith("float"):
        return tensor.view(dtype_named(name))
    array = tensor.astype(dtype_named(name), copy=False)
    if array.dtype.name != name or (array is not tensor and (array.astype(tensor.dtype) != tensor).any()):
        raise ValueError(f"the tensor has values that {name!r} cannot hold")
    return array
