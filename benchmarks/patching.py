"""A training step with an edit from `patch`, beside the step of the model edited by hand."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from measuring import Cost, in_turn, measure, summary
from workloads import VOCABULARY, WIDTH, Workload, attend, next_token_loss

import jaxtap

OPTIMIZER = optax.adam(1e-3)


def fake_int8(kernel: jax.Array) -> jax.Array:
    scale = jnp.abs(kernel).max(axis=0) / 127
    return kernel + jax.lax.stop_gradient(jnp.round(kernel / scale) * scale - kernel)


def without_first_unit(hidden: jax.Array) -> jax.Array:
    return hidden.at[..., 0].set(0)


def quantizing_dot(x: jax.Array, kernel: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
    return jax.lax.dot_general(x, fake_int8(kernel), *args, **kwargs)


class Block(nn.Module):
    is_edited: bool

    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        dense = functools.partial(nn.Dense, dot_general=quantizing_dot if self.is_edited else None)
        x = x + dense(WIDTH)(attend(dense(3 * WIDTH)(nn.LayerNorm()(x))))
        hidden = dense(4 * WIDTH, name="up")(nn.LayerNorm()(x))
        hidden = without_first_unit(hidden) if self.is_edited else hidden
        return x + dense(WIDTH)(nn.gelu(hidden)), None


class Transformer(nn.Module):
    workload: Workload
    is_edited: bool

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(VOCABULARY, WIDTH)
        x = embed(tokens)
        if self.workload.kind == "scanned":
            layers = nn.scan(
                nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=self.workload.blocks
            )
            return embed.attend(layers(self.is_edited)(x, None)[0])
        for _ in range(self.workload.blocks):
            x, _ = Block(self.is_edited)(x, None)
        return embed.attend(x)


def train_step(model: Transformer) -> Callable[..., Any]:
    @jax.jit
    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(lambda params: next_token_loss(model.apply(params, tokens), tokens))(params)
        updates, state = OPTIMIZER.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


def patched_step(workload: Workload) -> Callable[..., Any]:
    return jaxtap.patch(
        train_step(Transformer(workload, is_edited=False)),
        weights={nn.Dense: lambda weights: weights | {"kernel": fake_int8(weights["kernel"])}},
        intermediates={"up": without_first_unit},
    )


def check_agreement(calls: Mapping[str, Callable[[], Any]]) -> None:
    """Adam's first moment is a multiple of the gradient."""
    (_, (expected, _), expected_loss), (_, (found, _), loss) = (call() for call in calls.values())
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    for one, other in zip(jax.tree.leaves(found.mu), jax.tree.leaves(expected.mu), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-3 * np.abs(other).max() + 1e-9)


def costs(workload: Workload, step_rounds: int, compile_rounds: int) -> tuple[dict[str, Cost], str]:
    """Of both steps under `jax.jit`. Then the milliseconds that a call of `patch`'s wrapper outside `jit` adds."""
    params = Transformer(workload, is_edited=False).init(jax.random.key(0), workload.tokens())
    args = params, OPTIMIZER.init(params), workload.tokens()
    candidates = {
        "by hand": lambda: train_step(Transformer(workload, is_edited=True)),
        "jaxtap": lambda: patched_step(workload),
    }
    compiled = measure(candidates, args, check_agreement, step_rounds, compile_rounds)
    calls = {name: functools.partial(build(), *args) for name, build in candidates.items()}
    check_agreement(calls)
    seconds = in_turn(calls, step_rounds)
    return compiled, summary(1e3 * np.subtract(seconds["jaxtap"], seconds["by hand"]), 1)
