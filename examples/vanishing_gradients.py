"""Plots how the gradient fades on its way back through time, in a plain RNN and in a GRU."""

import pathlib
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl import app, flags
from matplotlib import pyplot

import jaxtap

LENGTH = flags.DEFINE_integer("length", 60, "The length of the sequences.", lower_bound=1)
FIGURE = flags.DEFINE_string("figure", "build/gradient_flow.png", "Where to save the picture.")

States = dict[str, jax.Array]


class Cells(nn.Module):
    """One step of two recurrent networks that read the same input."""

    @nn.compact
    def __call__(self, states: States, x: jax.Array) -> tuple[States, None]:
        plain = nn.SimpleCell(32, name="plain")
        gru = nn.GRUCell(32, bias_init=nn.initializers.constant(2), name="gru")  # Its gate starts out keeping state.
        return {"plain": plain(states["plain"], x)[0], "gru": gru(states["gru"], x)[0]}, None


class Rnns(nn.Module):
    @nn.compact
    def __call__(self, xs: jax.Array) -> States:
        cells = nn.scan(Cells, variable_broadcast="params", split_rngs={"params": False})
        start = jnp.zeros((xs.shape[1], 32))
        return cells(name="cells")({"plain": start, "gru": start}, xs)[0]


def capture(variables: Any, xs: jax.Array) -> jaxtap.Taps:
    """The RMS of each network's state and of its adjoint, at every step."""

    def loss(variables: Any) -> jax.Array:
        return sum(jnp.mean(last**2) for last in Rnns().apply(variables, xs).values())

    _grads, taps = jax.jit(jaxtap.grad_with_taps(loss, where="scan", reduce=jaxtap.rms))(variables)
    return taps


def main(_: Sequence[str]) -> None:
    xs = jax.random.normal(jax.random.key(0), (LENGTH.value, 16, 4))
    taps = capture(jax.jit(Rnns().init)(jax.random.key(1), xs), xs)
    for name, sizes in taps.carry_adjoints["scan"].items():
        print(f"{name}: the first step gets {sizes[0] / sizes[-1]:.1e} of the last step's gradient")

    pathlib.Path(FIGURE.value).parent.mkdir(parents=True, exist_ok=True)
    figure = jaxtap.plot(taps)
    figure.savefig(FIGURE.value)
    pyplot.close(figure)
    print(f"Saved {FIGURE.value}")


if __name__ == "__main__":
    app.run(main)
