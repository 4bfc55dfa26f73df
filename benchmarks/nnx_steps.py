"""The NNX models, and the gradient step with each way of tapping them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from workloads import BATCH, VOCABULARY, WIDTH, Step, Workload, attend, by_block, next_token_loss, rms, zeros

import jaxtap


class TransformerBlock(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first_norm, self.second_norm = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv, self.out = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs), nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, state: tuple[jax.Array], _: None) -> tuple[jax.Array]:
        (x,) = state
        x = x + self.out(attend(self.qkv(self.first_norm(x))))
        return (x + self.down(nnx.gelu(self.up(self.second_norm(x)))),)


class LstmBlock(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.cell = nnx.OptimizedLSTMCell(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, state: tuple[jax.Array, jax.Array], x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.cell(state, x)[0]


class Layer(nnx.Module):
    """A block, and the edit that `nnx.capture` needs."""

    def __init__(self, block: nnx.Module) -> None:
        self.block = block

    def __call__(self, state: Any, x: jax.Array | None, edited: bool) -> tuple[Any, jax.Array | None]:
        state = self.block(state, x)
        if edited:
            self.sow(nnx.Intermediate, "sizes", tuple(map(rms, state)))
            state = tuple(self.perturb(f"state{i}", leaf) for i, leaf in enumerate(state))
        return state, None if x is None else state[1]


class Model(nnx.Module):
    def __init__(self, workload: Workload, rngs: nnx.Rngs) -> None:
        self.kind = workload.kind
        self.embed, self.head = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)
        if self.kind == "lstm":
            self.layers = Layer(LstmBlock(rngs))
            return
        layers = [Layer(TransformerBlock(rngs)) for _ in range(workload.blocks)]
        self.layers = (
            jax.tree.map(lambda *rows: jnp.stack(rows), *layers) if self.kind == "scanned" else nnx.List(layers)
        )

    def __call__(self, tokens: jax.Array, edited: bool = False) -> jax.Array:
        def body(layer: Layer, state: Any, x: jax.Array | None) -> tuple[Any, jax.Array | None]:
            return layer(state, x, edited)

        x = self.embed(tokens)
        if self.kind == "lstm":
            axes = nnx.StateAxes({nnx.Param: None, ...: 0})
            scan = nnx.scan(body, in_axes=(axes, nnx.Carry, 0), out_axes=(nnx.Carry, 0))
            x = scan(self.layers, (jnp.zeros((BATCH, WIDTH)),) * 2, x.swapaxes(0, 1))[1].swapaxes(0, 1)
        elif self.kind == "scanned":
            scan = nnx.scan(nnx.remat(body, prevent_cse=False), in_axes=(0, nnx.Carry, None), out_axes=(nnx.Carry, 0))
            (x,), _ = scan(self.layers, (x,), None)
        else:
            for layer in self.layers:
                (x,), _ = body(layer, (x,), None)
        return next_token_loss(self.head(x), tokens)


def candidates(workload: Workload) -> tuple[Any, dict[str, Callable[[], Step]]]:
    """The parameters, and a builder of each candidate's step."""
    graph, params = nnx.split(Model(workload, nnx.Rngs(1)))
    shapes = jax.eval_shape(
        lambda params: nnx.capture(nnx.merge(graph, params), nnx.Perturbation)(workload.tokens(), True)[1], params
    )

    def untapped() -> Step:
        grad = jax.grad(lambda params, tokens: nnx.merge(graph, params)(tokens))
        return lambda params, tokens: (grad(params, tokens), [])

    def with_jaxtap() -> Step:
        def step(params: Any, tokens: jax.Array) -> tuple[Any, list[jax.Array]]:
            (grads, _), taps = jaxtap.transform(untapped(), where="block", reduce=jaxtap.rms)(params, tokens)
            return grads, by_block(workload, taps.intermediates) + by_block(workload, taps.adjoints)

        return step

    def with_capture() -> Step:
        def loss(params: Any, perturbations: Any, tokens: jax.Array) -> tuple[jax.Array, Any]:
            return nnx.capture(nnx.merge(graph, params), nnx.Intermediate, init=perturbations)(tokens, True)

        def step(params: Any, tokens: jax.Array) -> tuple[Any, list[jax.Array]]:
            (grads, adjoints), sizes = jax.grad(loss, (0, 1), has_aux=True)(params, zeros(shapes), tokens)
            return grads, by_block(workload, sizes) + by_block(workload, adjoints, whole=True)

        return step

    return params, {"untapped": untapped, "jaxtap": with_jaxtap, "`nnx.capture`": with_capture}
