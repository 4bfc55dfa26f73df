"""Takes absmax statistics inside both rules of a library's `custom_vjp`, and stores them in NNX variables."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from absl import app
from flax import nnx

import jaxtap

Quantize = Callable[[jax.Array, str], jax.Array]


# This stands for a library that you cannot edit. It calls your quantizer from inside its rules, where writing
# to an NNX variable raises TraceContextError.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def quantized_dot(quantize: Quantize, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return forward(quantize, x, kernel)[0]


def forward(quantize: Quantize, x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, Sequence[jax.Array]]:
    x = quantize(x, "activation")
    return x @ kernel, (x, kernel)


def backward(quantize: Quantize, saved: Sequence[jax.Array], adjoint: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, kernel), adjoint = saved, quantize(adjoint, "gradient")
    return adjoint @ kernel.T, x.T @ adjoint


quantized_dot.defvjp(forward, backward)


# Your code starts here.
def to_bfloat16(x: jax.Array, role: str) -> jax.Array:
    return jaxtap.tap(x, role).astype(jnp.bfloat16).astype(x.dtype)


class Peak(nnx.Variable):
    """The largest magnitude seen so far."""


class QuantizedLinear(nnx.Module):
    def __init__(self, kernel: jax.Array) -> None:
        self.kernel = nnx.Param(kernel)
        self.activation_peak, self.gradient_peak = Peak(jnp.zeros(())), Peak(jnp.zeros(()))

    def __call__(self, x: jax.Array) -> jax.Array:
        return quantized_dot(to_bfloat16, x, self.kernel[...])


def loss(model: QuantizedLinear, x: jax.Array) -> jax.Array:
    return jnp.sum(model(x) ** 2)


@nnx.jit
def step(model: QuantizedLinear, x: jax.Array) -> nnx.State:
    tapped = jaxtap.transform(
        nnx.grad(loss), where=["activation", "gradient"], capture="intermediates", reduce=jaxtap.absmax
    )
    grads, taps = tapped(model, x)
    # The statistics are ordinary results by now, so storing them is an ordinary update.
    model.activation_peak[...] = jnp.maximum(model.activation_peak[...], taps.intermediates["activation"])
    model.gradient_peak[...] = jnp.maximum(model.gradient_peak[...], taps.intermediates["gradient"])
    return grads


def main(_: Sequence[str]) -> None:
    model = QuantizedLinear(jnp.array([[1.0], [2.0]]))
    for x in ([[1.0, -3.0]], [[4.0, -2.0]], [[2.0, 2.0]]):
        step(model, jnp.array(x))
        print(f"after {x}: activation peak {model.activation_peak[...]}, gradient peak {model.gradient_peak[...]}")


if __name__ == "__main__":
    app.run(main)
