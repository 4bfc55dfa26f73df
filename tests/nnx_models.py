"""Small NNX models and their answers. They are not in `models.py`, since NNX cannot be imported with JAX 0.12.2."""

import jax.numpy as jnp
from flax import nnx
from models import X, energy, normal, zeros_added


class Affine(nnx.Module):
    def __init__(self, seed, *stacked):
        self.w = nnx.Param(normal(seed, *stacked, 3, 3))

    def __call__(self, x):
        return x @ self.w[...] + 0.25


class Pair(nnx.Module):
    def __init__(self, seed=10, *stacked):
        self.first, self.second = Affine(seed, *stacked), Affine(seed + 1, *stacked)

    def __call__(self, x):
        return self.second(jnp.tanh(self.first(x)))


def probed_pair(probe, pair, x, row=...):
    hidden = probe("first", x @ pair.first.w[...][row] + 0.25)
    return probe("second", jnp.tanh(hidden) @ pair.second.w[...][row] + 0.25)


def pair_answer(pair, x=X):
    return zeros_added(lambda probe: energy(probed_pair(probe, pair, x)))
