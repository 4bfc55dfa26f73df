"""Logs each layer's statistics to TensorBoard from an unmodified NNX training step."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from absl import app, flags
from flax import nnx
from tensorboardX import SummaryWriter
from tqdm import trange

import jaxtap

STEPS = flags.DEFINE_integer("steps", 300, "How many training steps to take.", lower_bound=1)
LOG_EVERY = flags.DEFINE_integer("log_every", 10, "Log once in this many steps.", lower_bound=1)
LOGDIR = flags.DEFINE_string("logdir", "build/training_log", "Where to write TensorBoard's files.")


class Mlp(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([nnx.Linear(2, 32, rngs=rngs), nnx.Linear(32, 32, rngs=rngs)])
        self.head = nnx.Linear(32, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = nnx.gelu(layer(x))
        return self.head(x)


def batch(step: int) -> tuple[jax.Array, jax.Array]:
    x = jax.random.normal(jax.random.key(step), (64, 2))
    return x, jnp.sin(x[:, :1] * x[:, 1:])


def train_step(model: Mlp, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def main(_: Sequence[str]) -> None:
    model = Mlp(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    tapped_step = nnx.jit(jaxtap.transform(train_step, where=nnx.Linear, reduce=jaxtap.stats))

    with SummaryWriter(LOGDIR.value) as writer, trange(STEPS.value) as progress:
        for step in progress:
            loss, taps = tapped_step(model, optimizer, *batch(step))
            if step % LOG_EVERY.value == 0:  # On other steps the statistics stay on the device.
                for name, value in {"loss": float(loss), **taps.scalars()}.items():
                    writer.add_scalar(name, value, step)
                progress.set_postfix(loss=float(loss))
    print(f"{taps}\nSee the curves with: tensorboard --logdir {LOGDIR.value}")


if __name__ == "__main__":
    app.run(main)
