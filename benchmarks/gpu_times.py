"""Times the AdamW step of a transformer of GPT-2's size on a GPU, with taps of each kind.

The run stops if the candidates disagree.
"""

import concurrent.futures
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax
import flax.linen as nn
import jax
import numpy as np
import optax
from absl import app, flags, logging
from gpt2 import (
    BATCH,
    CONTEXT,
    VOCABULARY,
    Block,
    Step,
    Transformer,
    by_hand,
    rms_by_hand,
    untapped,
    with_flax,
    with_jaxtap,
)
from measuring import in_turn, summary

import jaxtap

LAYERS = flags.DEFINE_integer("layers", 12, "How many blocks the transformer has.", lower_bound=1)
ATTENTION = flags.DEFINE_enum("attention", "cudnn", ["cudnn", "xla"], "The implementation of attention.")
ROUNDS = flags.DEFINE_integer("rounds", 31, "How often to time each step.", lower_bound=1)

OPTIMIZER = optax.adamw(1e-4)


def training(step: Step) -> Callable[..., Any]:
    """The jitted step that also updates the weights. Its state is donated."""

    def train(state: Any, tokens: jax.Array) -> tuple[Any, Any]:
        params, moments = state
        grads, taps = step(params, tokens)
        updates, moments = OPTIMIZER.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), taps

    return jax.jit(train, donate_argnums=0)


def candidates(model: Transformer) -> dict[str, Callable[..., Any]]:
    plain, layers = training(untapped(model)), model.clone(tapped=(nn.Embed, nn.LayerNorm, nn.Dense))
    logged = []
    always = jaxtap.watch(plain, lambda taps, _: logged.append(taps))
    return {
        "untapped": plain,
        "blocks, jaxtap": training(with_jaxtap(model, jaxtap.rms)),
        "blocks, by hand": training(by_hand(model, rms_by_hand)),
        "blocks, `capture_intermediates` + `perturb`": training(with_flax(model, rms_by_hand)),
        "layers, `rms`": training(with_jaxtap(layers, jaxtap.rms)),
        "layers, `stats`": training(with_jaxtap(layers, jaxtap.stats)),
        "layers, `histogram()`": training(with_jaxtap(layers, jaxtap.histogram())),
        "layers, `histogram`, 64 bins": training(with_jaxtap(layers, jaxtap.histogram(np.linspace(-4, 4, 65)))),
        "`watch`, between two logged steps": jaxtap.watch(plain, every=10**6, start=1),
        "`watch`, a logged step": lambda *args: (always(*args)[0], logged.pop()),
    }


def check_agreement(taps: Mapping[str, Any]) -> None:
    """All that tap the blocks must give the same sizes, up to the rounding of bfloat16."""
    blocks = [f"Block_{index}" for index in range(LAYERS.value)]
    values, adjoints = taps["blocks, by hand"]
    flax_values, flax_adjoints = taps["blocks, `capture_intermediates` + `perturb`"]
    expected = [(values["values"][f"{name}:"], adjoints[f"{name}:"]) for name in blocks]
    ours, logged = taps["blocks, jaxtap"], taps["`watch`, a logged step"]
    paths = [f"Transformer/{name}" for name in blocks]
    for found in [
        [(flax_values["intermediates"][name]["__call__"][0], flax_adjoints[f"{name}:"]) for name in blocks],
        [(ours.intermediates[path], ours.adjoints[path]) for path in paths],
        [(logged.intermediates[path]["rms"], logged.adjoints[path]["rms"]) for path in paths],
    ]:
        np.testing.assert_allclose(found, expected, rtol=1e-2)


def main(_: Sequence[str]) -> None:
    model = Transformer(tapped=(Block,), attention=ATTENTION.value, layers=LAYERS.value)
    tokens = jax.random.randint(jax.random.key(0), (BATCH, CONTEXT), 0, VOCABULARY)
    params = jax.jit(model.init)(jax.random.key(1), tokens)["params"]
    steps = candidates(model)
    states = {name: jax.tree.map(jax.numpy.copy, (params, OPTIMIZER.init(params))) for name in steps}

    def take_step(name: str) -> tuple[Any, Any]:
        states[name], taps = steps[name](states[name], tokens)
        return states[name], taps

    first = {"untapped": jax.block_until_ready(take_step("untapped"))}  # Alone, since XLA times matrix products for it.
    others = list(steps)[1:]
    with concurrent.futures.ThreadPoolExecutor() as compilers:
        first |= zip(others, compilers.map(take_step, others), strict=True)
    check_agreement({name: taps for name, (_, taps) in first.items()})
    seconds = in_turn({name: functools.partial(take_step, name) for name in steps}, ROUNDS.value)

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, Flax {flax.__version__}.")
    print(f"{LAYERS.value} layers on {BATCH} x {CONTEXT} tokens, with attention by {ATTENTION.value}.")
    print("\n| Step | ms | Ratio |\n|---|--:|--:|")
    for name, times in seconds.items():
        ratio = "1" if name == "untapped" else summary(np.divide(times, seconds["untapped"]), 2)
        print(f"| {name} | {summary(np.multiply(times, 1e3), 1)} | {ratio} |")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
