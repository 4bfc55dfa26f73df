"""Takes gradients and adjoints of a custom NNX 3-D convolution that holds its own `jax.jit`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from absl import app
from flax import nnx
from jax.typing import DTypeLike

import jaxtap


class Conv3d(nnx.Module):
    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(0.2 * jax.random.normal(rngs.params(), (outputs, inputs, 2, 2, 2), dtype))
        self.convolve = jax.jit(functools.partial(jax.lax.conv, window_strides=(1, 1, 1), padding="VALID"))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.convolve(x, self.kernel[...])


class CarelessConv3d(Conv3d):
    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.lax.conv(x, self.kernel, (1, 1, 1), "VALID")  # Wrong: an nnx.Param is not an array.


class Net(nnx.Module):
    def __init__(self, dtype: DTypeLike, rngs: nnx.Rngs, second: type[Conv3d] = Conv3d) -> None:
        self.first, self.second = Conv3d(2, 3, dtype, rngs), second(3, 1, dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.second(self.first(x))


def loss(model: Net, x: jax.Array) -> jax.Array:
    return jnp.mean(jnp.abs(model(x)) ** 2)


def with_nnx_grad(model: Net, x: jax.Array) -> tuple[nnx.State, jaxtap.Taps]:
    return jaxtap.transform(nnx.grad(loss), where=Conv3d)(model, x)


def with_split_and_merge(model: Net, x: jax.Array) -> tuple[nnx.State, jaxtap.Taps]:
    graph, state = nnx.split(model)
    return jaxtap.transform(jax.grad(lambda state: loss(nnx.merge(graph, state), x)), where=Conv3d)(state)


def main(_: Sequence[str]) -> None:
    for dtype in (jnp.float32, jnp.complex64):
        model, x = Net(dtype, nnx.Rngs(0)), jax.random.normal(jax.random.key(1), (1, 2, 4, 4, 4), dtype)
        for differentiate in (with_nnx_grad, with_split_and_merge):
            _grads, taps = differentiate(model, x)
            print(f"{x.dtype}, {differentiate.__name__}\n{taps}\n")

    try:
        with_nnx_grad(Net(x.dtype, nnx.Rngs(0), second=CarelessConv3d), x)
    except ValueError as error:  # The traceback still has the line at fault, and the message names the module.
        print(f"With a bare nnx.Param:\n{error}")


if __name__ == "__main__":
    app.run(main)
