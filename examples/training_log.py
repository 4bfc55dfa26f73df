"""Watches a float16 transformer train, logs to TensorBoard, and finds the layer and the example of an overflow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from flax.training.train_state import TrainState
from tensorboardX import SummaryWriter
from tqdm import trange

import jaxtap

STEPS = flags.DEFINE_integer("steps", 300, "How many training steps to take.", lower_bound=1)
LOG_EVERY = flags.DEFINE_integer("log_every", 10, "Log once in this many steps.", lower_bound=1)
GLITCH_STEP = flags.DEFINE_integer("glitch_step", 205, "The step whose batch holds a faulty reading.")
LOGDIR = flags.DEFINE_string("logdir", "build/training_log", "Where to write TensorBoard's files.")

BATCH, LENGTH, WIDTH, DEPTH = 16, 24, 32, 4
GLITCHED_EXAMPLE, GLITCHED_TIME, GLITCH = 11, 7, 40.0


class Batch(NamedTuple):
    readings: np.ndarray
    targets: np.ndarray  # The next reading.
    is_real: np.ndarray  # False for the padding after a series has ended.


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        attention = nn.MultiHeadDotProductAttention(2, dtype=x.dtype, name="attn")
        x += attention(nn.LayerNorm(dtype=x.dtype, name="norm")(x), mask=nn.make_causal_mask(x[..., 0]))
        hidden = nn.relu(nn.Dense(2 * WIDTH, dtype=x.dtype, name="up")(x)) ** 2
        return x + 0.1 * nn.Dense(WIDTH, dtype=x.dtype, name="down")(hidden), None


class Forecaster(nn.Module):
    @nn.compact
    def __call__(self, readings: jax.Array) -> jax.Array:
        x = nn.Dense(WIDTH, dtype=jnp.float16, name="embed")(readings[..., None])
        x += self.param("positions", nn.initializers.normal(0.1), (LENGTH, WIDTH)).astype(x.dtype)
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=DEPTH)
        return nn.Dense(1, name="head")(blocks(name="blocks")(x, None)[0])[..., 0]


def make_batch(step: int, *, is_glitched: bool = False) -> Batch:
    """Waves of several lengths, padded with zeros."""
    random, time = np.random.default_rng(step), np.arange(LENGTH + 1)
    waves = 0.5 * np.sin(random.uniform(0.3, 0.6, (BATCH, 1)) * time + random.uniform(0, 6, (BATCH, 1)))
    is_real = time[:-1] < random.integers(LENGTH // 2, LENGTH + 1, (BATCH, 1))
    readings = np.where(is_real, waves[:, :-1], 0).astype(np.float32)
    if is_glitched:
        readings[GLITCHED_EXAMPLE, GLITCHED_TIME] = GLITCH
    return Batch(readings, waves[:, 1:].astype(np.float32), is_real)


@jax.jit
def initial_state() -> TrainState:
    params = Forecaster().init(jax.random.key(0), make_batch(0).readings)["params"]
    optimizer = optax.apply_if_finite(optax.adam(3e-3), max_consecutive_errors=3)
    return TrainState.create(apply_fn=Forecaster().apply, params=params, tx=optimizer)


@jax.jit(donate_argnums=0)
def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, jax.Array]:
    """An ordinary step, which knows nothing of jaxtap."""

    def loss(params: Any) -> jax.Array:
        errors = state.apply_fn({"params": params}, batch.readings) - batch.targets
        return jnp.mean(errors**2, where=batch.is_real)

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


def stats_without_padding(value: jax.Array, attribute: str, args: tuple[TrainState, Batch]) -> Any:
    if attribute in ("weights", "weight_adjoints"):
        return jaxtap.stats(value)
    return jaxtap.stats(value, mask=jnp.expand_dims(args[1].is_real, range(2, value.ndim)))


def main(_: Sequence[str]) -> None:
    state = initial_state()
    with SummaryWriter(LOGDIR.value) as writer, trange(STEPS.value) as progress:
        on_taps = jaxtap.to_tensorboard(writer)
        watched_step = jaxtap.watch(train_step, on_taps, every=LOG_EVERY.value, reduce=stats_without_padding)
        for step in progress:
            batch = make_batch(step, is_glitched=step == GLITCH_STEP.value)
            state, loss = watched_step(state, batch)
            if np.isfinite(loss):
                writer.add_scalar("loss", float(loss), step)
                progress.set_postfix(loss=float(loss), refresh=False)
            elif report := jaxtap.find_nan(train_step, inf=True)(state, batch):
                # The optimizer has skipped this update, so the same batch overflows in the same place again.
                origin = report.infinity or report
                place = f"layer {origin.step[0]} of {origin.path}" if origin.step else origin.path
                progress.write(f"Step {step} overflowed in {place}, on example {origin.index[0]}.\n{report}")
    print(f"See the curves with: tensorboard --logdir {LOGDIR.value}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Or JAX lists each backend that it did not find.
    app.run(main)
