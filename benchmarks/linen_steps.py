"""The Linen models, and the gradient step with each way of tapping them."""

from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from workloads import BATCH, VOCABULARY, WIDTH, Step, Workload, attend, by_block, next_token_loss, rms, zeros

import jaxtap

Edit = Literal["none", "by hand", "perturb"]


@jax.custom_vjp
def probed(x: jax.Array, probe: jax.Array) -> jax.Array:
    """The identity. The gradient of the scalar `probe` is the RMS of the adjoint of `x`."""
    return x


probed.defvjp(lambda x, probe: (x, None), lambda _, adjoint: (adjoint, rms(adjoint)))


class TransformerBlock(nn.Module):
    @nn.compact
    def __call__(self, state: tuple[jax.Array], _: None) -> tuple[jax.Array]:
        (x,) = state
        x = x + nn.Dense(WIDTH)(attend(nn.Dense(3 * WIDTH)(nn.LayerNorm()(x))))
        hidden = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))
        return (x + nn.Dense(WIDTH)(hidden),)


class LstmBlock(nn.Module):
    @nn.compact
    def __call__(self, state: tuple[jax.Array, jax.Array], x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return nn.OptimizedLSTMCell(WIDTH)(state, x)[0]


class Layer(nn.Module):
    """A block, and the edit that a way of tapping needs."""

    block: type[nn.Module]
    edit: Edit

    @nn.compact
    def __call__(self, state: Any, x: jax.Array | None, probes: Any) -> tuple[Any, tuple[jax.Array | None, Any]]:
        state, sizes = self.block(name="block")(state, x), None
        if self.edit == "by hand":
            state, sizes = tuple(map(probed, state, probes)), tuple(map(rms, state))
        elif self.edit == "perturb":
            state = self.perturb("state", state)
        return state, (None if x is None else state[1], sizes)


class Model(nn.Module):
    workload: Workload
    edit: Edit = "none"

    @nn.compact
    def __call__(self, tokens: jax.Array, probes: Any = None) -> tuple[jax.Array, Any]:
        x, blocks = nn.Embed(VOCABULARY, WIDTH)(tokens), self.workload.blocks
        axes = {"intermediates": 0, "perturbations": 0} if self.edit == "perturb" else {}
        if self.workload.kind == "lstm":
            layers = nn.scan(Layer, axes, variable_broadcast="params", split_rngs={"params": False})
            start = (jnp.zeros((BATCH, WIDTH)),) * 2
            _, (outputs, sizes) = layers(LstmBlock, self.edit, name="layers")(start, x.swapaxes(0, 1), probes)
            x = outputs.swapaxes(0, 1)
        elif self.workload.kind == "scanned":
            layer = nn.remat(Layer, prevent_cse=False)
            layers = nn.scan(layer, {"params": 0, **axes}, split_rngs={"params": True}, length=blocks)
            (x,), (_, sizes) = layers(TransformerBlock, self.edit, name="layers")((x,), None, probes)
        else:
            sizes = []
            for i in range(blocks):  # Padded names sort in layer order.
                layer = Layer(TransformerBlock, self.edit, name=f"layer{i:04}")
                (x,), (_, size) = layer((x,), None, probes and probes[i])
                sizes.append(size)
        return next_token_loss(nn.Dense(VOCABULARY)(x), tokens), sizes


def candidates(workload: Workload) -> tuple[Any, dict[str, Callable[[], Step]]]:
    """The parameters, and a builder of each candidate's step."""
    tokens, key = workload.tokens(), jax.random.key(1)
    shapes = jax.eval_shape(Model(workload, "perturb").init, key, tokens)["perturbations"]

    def untapped() -> Step:
        grad = jax.grad(lambda params, tokens: Model(workload).apply({"params": params}, tokens)[0])
        return lambda params, tokens: (grad(params, tokens), [])

    def with_jaxtap() -> Step:
        def step(params: Any, tokens: jax.Array) -> tuple[Any, list[jax.Array]]:
            (grads, _), taps = jaxtap.transform(untapped(), where="block", reduce=jaxtap.rms)(params, tokens)
            return grads, by_block(workload, taps.intermediates) + by_block(workload, taps.adjoints)

        return step

    def by_hand() -> Step:
        def loss(params: Any, probes: Any, tokens: jax.Array) -> tuple[jax.Array, Any]:
            return Model(workload, "by hand").apply({"params": params}, tokens, probes)

        def step(params: Any, tokens: jax.Array) -> tuple[Any, list[jax.Array]]:
            if workload.kind == "unrolled":
                probes = [(0.0,)] * workload.blocks
            else:
                probes = (jnp.zeros(workload.blocks),) * len(jax.tree.leaves(shapes))
            (grads, adjoints), sizes = jax.grad(loss, (0, 1), has_aux=True)(params, probes, tokens)
            return grads, by_block(workload, sizes) + by_block(workload, adjoints)

        return step

    def with_perturb() -> Step:
        def loss(params: Any, perturbations: Any, tokens: jax.Array) -> tuple[jax.Array, Any]:
            (value, _), captured = Model(workload, "perturb").apply(
                {"params": params, "perturbations": perturbations},
                tokens,
                capture_intermediates=lambda module, _: module.name == "block",
            )
            return value, captured

        def step(params: Any, tokens: jax.Array) -> tuple[Any, list[jax.Array]]:
            (grads, adjoints), values = jax.grad(loss, (0, 1), has_aux=True)(params, zeros(shapes), tokens)
            return grads, by_block(workload, values, whole=True) + by_block(workload, adjoints, whole=True)

        return step

    return Model(workload).init(key, tokens)["params"], {
        "untapped": untapped,
        "jaxtap": with_jaxtap,
        "by hand": by_hand,
        "`capture_intermediates` + `perturb`": with_perturb,
    }
