"""A bfloat16 transformer of GPT-2's size, and its gradient with taps of each kind, for the GPU benchmarks."""

from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from watching import Noting, Reducer
from workloads import next_token_loss, zeros

import jaxtap

BATCH, CONTEXT, WIDTH, HEADS, VOCABULARY = 8, 1024, 768, 12, 50304

# A step takes parameters and tokens, and returns the gradients and the taps.
Step = Callable[[Any, jax.Array], tuple[Any, Any]]


class Part(Noting):
    """Taps the results of the submodules of some classes: by hand if it has a reducer, or with `perturb`."""

    tapped: tuple[type[nn.Module], ...] = ()
    perturbs: bool = False
    attention: Literal["xla", "cudnn"] = "xla"

    def run(self, module: nn.Module, x: jax.Array) -> jax.Array:
        if not isinstance(module, self.tapped):
            return module(x)
        return self.perturb(f"{module.name}:", module(x)) if self.perturbs else super().run(module, x)

    def dense(self, width: int, x: jax.Array) -> jax.Array:
        return self.run(nn.Dense(width, dtype=jnp.bfloat16), x)

    def normalized(self, x: jax.Array) -> jax.Array:
        return self.run(nn.LayerNorm(dtype=jnp.bfloat16), x)


class Block(Part):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        heads = self.dense(3 * WIDTH, self.normalized(x)).reshape(*x.shape[:2], 3 * HEADS, -1)
        queries, keys, values = jnp.split(heads, 3, axis=2)
        attended = jax.nn.dot_product_attention(queries, keys, values, is_causal=True, implementation=self.attention)
        x += self.dense(WIDTH, attended.reshape(x.shape))
        return x + self.dense(WIDTH, nn.gelu(self.dense(4 * WIDTH, self.normalized(x))))


class Transformer(Part):
    layers: int = 12

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.run(nn.Embed(VOCABULARY, WIDTH, dtype=jnp.bfloat16), tokens)
        for _ in range(self.layers):
            x = self.run(Block(self.reduce, self.tapped, self.perturbs, self.attention), x)
        return next_token_loss(self.dense(VOCABULARY, self.normalized(x)).astype(jnp.float32), tokens)


def untapped(model: Transformer) -> Step:
    def step(params: Any, tokens: jax.Array) -> tuple[Any, None]:
        return jax.grad(lambda params: model.apply({"params": params}, tokens))(params), None

    return step


def with_jaxtap(model: Transformer, reduce: Callable[..., Any]) -> Step:
    tapped = jaxtap.transform(untapped(model), where=model.tapped, capture=["intermediates", "adjoints"], reduce=reduce)

    def step(params: Any, tokens: jax.Array) -> tuple[Any, jaxtap.Taps]:
        (grads, _), taps = tapped(params, tokens)
        return grads, taps

    return step


def by_hand(model: Transformer, reduce: Reducer) -> Step:
    return _with_probes(model.clone(reduce=reduce), "probes", lambda reduced: reduced, mutable="values")


def with_flax(model: Transformer, reduce: Reducer) -> Step:
    def is_tapped(module: nn.Module, method: str) -> bool:
        return isinstance(module, model.tapped) and method == "__call__"

    return _with_probes(model.clone(perturbs=True), "perturbations", reduce, capture_intermediates=is_tapped)


def _with_probes(model: Transformer, collection: str, finish: Reducer, **options: Any) -> Step:
    """A step whose adjoints are the gradient of a collection of zeros. `finish` is applied to each tap."""

    def loss(params: Any, probes: Any, tokens: jax.Array) -> tuple[jax.Array, Any]:
        return model.apply({"params": params, collection: probes}, tokens, **options)

    def step(params: Any, tokens: jax.Array) -> tuple[Any, Any]:
        probes = zeros(jax.eval_shape(model.init, jax.random.key(0), tokens)[collection])
        (grads, adjoints), values = jax.grad(loss, (0, 1), has_aux=True)(params, probes, tokens)
        return grads, jax.tree.map(finish, (values, adjoints))

    return step


def rms_by_hand(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean(x.astype(jnp.float32) ** 2))
