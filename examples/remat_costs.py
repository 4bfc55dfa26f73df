"""Compares the FLOPs and the saved bytes of one transformer under three `remat` policies, layer by layer.

The model is given as shapes, so none of its weights is made and nothing runs.
"""

from collections.abc import Callable, Mapping, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl import app, flags

import jaxtap

WIDTH = flags.DEFINE_integer("model_width", 2048, "The width of the model, a multiple of 16.", lower_bound=16)
TOKENS = flags.DEFINE_integer("tokens", 2048, "The length of the sequence.", lower_bound=1)
BLOCKS = flags.DEFINE_integer("blocks", 4, "The number of blocks.", lower_bound=1)
flags.register_validator(WIDTH, lambda width: width % 16 == 0, "It must be a multiple of the 16 heads.")

POLICIES = {
    "everything": jax.checkpoint_policies.everything_saveable,
    "dense products": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "nothing": jax.checkpoint_policies.nothing_saveable,
}


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(4 * x.shape[-1])(x)))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + nn.MultiHeadDotProductAttention(16, name="attn")(nn.LayerNorm()(x))
        return x + Mlp(name="mlp")(nn.LayerNorm()(x))


class Transformer(nn.Module):
    blocks: int
    policy: Callable[..., bool]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index in range(self.blocks):
            x = nn.remat(Block, policy=self.policy)(name=f"block{index}")(x)
        return jnp.mean(x**2)


def count(model: Transformer, x: jax.ShapeDtypeStruct) -> Mapping[str, jaxtap.Cost]:
    """The cost of each block and of its two halves, and then that of the whole gradient."""
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    costs = jaxtap.costs(jax.grad(model.apply), where=["block*", "attn", "mlp"])(variables, x)
    return {**costs, "total": costs.total}


def main(_: Sequence[str]) -> None:
    x = jax.ShapeDtypeStruct((1, TOKENS.value, WIDTH.value), jnp.float32)
    by_policy = [count(Transformer(BLOCKS.value, policy), x) for policy in POLICIES.values()]
    print(f"{'What is saved:':<16}" + "".join(f"{name:>22}" for name in POLICIES))
    print(" " * 16 + f"{'GFLOP':>12}{'saved MB':>10}" * len(POLICIES))
    for path in by_policy[0]:
        line = f"{path.removeprefix('Transformer/'):<16}"
        for cost in (costs[path] for costs in by_policy):
            flops = cost.flops + cost.backward_flops + cost.recomputed_flops
            line += f"{flops / 1e9:>12,.0f}{cost.saved_bytes / 1e6:>10,.0f}"
        print(line)


if __name__ == "__main__":
    app.run(main)
