"""Watches Keras's `fit` with no edit to it, and draws the run. The gradient of a stack of sigmoids fades with depth."""

import os
import pathlib
from collections.abc import Sequence

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np
from absl import app, flags

import jaxtap

EPOCHS = flags.DEFINE_integer("epochs", 30, "How many times to go through the data.", lower_bound=1)
PICTURE = flags.DEFINE_string("picture", "build/keras_fit.png", "Where to write the heat map of the run.")

EXAMPLES, BATCH, WIDTH, DEPTH = 256, 32, 16, 4


def make_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(WIDTH, "sigmoid", name=f"hidden_{index}") for index in range(DEPTH)]
    model = keras.Sequential([keras.Input((2,)), *hidden, keras.layers.Dense(1, name="head")], name="net")
    model.compile(keras.optimizers.Adam(0.02), "mse")
    return model


def make_data() -> tuple[np.ndarray, np.ndarray]:
    points = np.random.default_rng(0).uniform(-2, 2, (EXAMPLES, 2)).astype(np.float32)
    return points, np.sin(points[:, :1]) + points[:, 1:] / 2


def watch_fit(model: keras.Model, epochs: int) -> dict[int, jaxtap.Taps]:
    """The taps of the first step of each epoch."""
    run = {}
    with jaxtap.watching(lambda taps, step: run.update({step: taps}), every=EXAMPLES // BATCH, reduce=jaxtap.rms):
        model.fit(*make_data(), batch_size=BATCH, epochs=epochs, shuffle=False, verbose=0)
    return run


def main(_: Sequence[str]) -> None:
    run = watch_fit(make_model(), EPOCHS.value)
    for step in sorted({min(run), max(run)}):
        print(f"Step {step}: {run[step]}")
    picture = pathlib.Path(PICTURE.value)
    picture.parent.mkdir(parents=True, exist_ok=True)
    jaxtap.plot(run).savefig(picture)
    print(f"The heat map of the run is in {picture}.")


if __name__ == "__main__":
    app.run(main)
