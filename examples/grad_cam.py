"""Shows where Hugging Face's ResNet-50 looks when it classifies a photo, by Grad-CAM. Downloads 100 MB once."""

import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from huggingface_hub import snapshot_download
from matplotlib import cbook, pyplot
from PIL import Image, ImageOps
from transformers import FlaxResNetForImageClassification

import jaxtap

IMAGE = flags.DEFINE_string("image", cbook.get_sample_data("grace_hopper.jpg", asfileobj=False), "The photo.")
OVERLAY = flags.DEFINE_string("overlay", "build/grad_cam.png", "Where to save the picture.")


def load() -> FlaxResNetForImageClassification:
    folder = snapshot_download("microsoft/resnet-50", allow_patterns=["config.json", "model.safetensors"])
    return FlaxResNetForImageClassification.from_pretrained(folder)


def read_photo(path: str) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (224, 224)), np.float32) / 255


def normalized(photo: np.ndarray) -> np.ndarray:
    """A batch of one, channels first, scaled as the ImageNet training set was."""
    return ((photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None]


def grad_cam(model: FlaxResNetForImageClassification, pixels: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """The likeliest class, and a coarse map of the evidence for it."""

    def top_logit(params: Any, pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = model(pixels, params=params).logits[0]
        return logits.max(), logits.argmax()

    @jax.jit
    def explain(params: Any, pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        (_grads, label), taps = jaxtap.grad_with_taps(top_logit, has_aux=True, where="stages/3")(params, pixels)
        features, adjoints = taps.intermediates["stages/3"][0], taps.adjoints["stages/3"][0]
        return label, jnp.maximum(features @ adjoints.mean(axis=(0, 1)), 0)

    return explain(model.params, pixels)


def main(_: Sequence[str]) -> None:
    photo, model = read_photo(IMAGE.value), load()
    label, evidence = grad_cam(model, normalized(photo))
    name = model.config.id2label[int(label)]

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(7, 3.9), layout="constrained")
    for axes in (left, right):
        axes.imshow(photo)
        axes.set_axis_off()
    right.imshow(jax.image.resize(evidence, photo.shape[:2], "cubic"), cmap="inferno", alpha=0.6)
    figure.suptitle(name)
    pathlib.Path(OVERLAY.value).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(OVERLAY.value)
    pyplot.close(figure)
    print(f"Class: {name}\nSaved {OVERLAY.value}")


if __name__ == "__main__":
    app.run(main)
