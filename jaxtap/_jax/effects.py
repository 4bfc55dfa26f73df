"""The effects by which an equation says that it uses a mesh axis, as `psum` does, or that it changes a ref."""

from jax._src.core import NamedAxisEffect
from jax._src.state.types import AccumEffect, WriteEffect

__all__ = ["AccumEffect", "NamedAxisEffect", "WriteEffect"]
