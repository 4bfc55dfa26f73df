"""The numbers of the interpretability guide, against a GPT-2 that is written out here and knows nothing of jaxtap."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import assert_close
from test_docs import GUIDE, check_page

assert_near = functools.partial(assert_close, tol=2e-3)


def gpt2(params, ids, hook=lambda name, block, value: value, xp=np):
    """The residual stream after each block. `hook` sees what the guide reads or edits, and may replace it."""
    weights, streams = params["transformer"], []
    linear = lambda layer, x: x @ layer["kernel"].T + layer["bias"]
    h = hook("embedded", 0, weights["wte"]["embedding"][ids] + weights["wpe"]["embedding"][: len(ids)])
    for i in range(6):
        block = weights["h"][str(i)]
        q, k, v = linear(block["attn"]["c_attn"], norm(block["ln_1"], h)).reshape(-1, 3, 12, 64).transpose(1, 2, 0, 3)
        scores = xp.where(np.tri(len(ids), dtype=bool), q @ k.mT / 8, -np.inf)
        pattern = xp.exp(scores - scores.max(-1, keepdims=True))
        z = (pattern / pattern.sum(-1, keepdims=True) @ v).transpose(1, 0, 2)
        h = h + linear(block["attn"]["c_proj"], hook("heads", i, z).reshape(-1, 768))
        u = linear(block["mlp"]["c_fc"], norm(block["ln_2"], hook("mlp input", i, h)))
        neurons = hook("neurons", i, u * (1 + xp.tanh((2 / np.pi) ** 0.5 * (u + 0.044715 * u**3))) / 2)
        h = hook("stream", i, h + linear(block["mlp"]["c_proj"], neurons))
        streams.append(h)
    return streams


def norm(layer, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / ((centred**2).mean(-1, keepdims=True) + 1e-5) ** 0.5 * layer["scale"] + layer["bias"]


def logits_of(params, h, tokens=slice(None)):
    return norm(params["transformer"]["ln_f"], h) @ params["transformer"]["wte"]["embedding"][tokens].T


def score(page, params, hook, xp=np):
    last = gpt2(params, page.clean, hook, xp)[-1][-1]
    april, september = logits_of(params, last, np.array([page.april, page.september]))
    return april - september


def change(page, params, name, block, edit):
    """What editing one value does to the score."""
    edited = lambda *hooked: edit(hooked[2]) if hooked[:2] == (name, block) else hooked[2]
    return score(page, params, edited) - score(page, params, lambda name, block, value: value)


def read(params, ids, wanted):
    found = []
    gpt2(params, ids, lambda name, _, value: (found.append(value) if name == wanted else None) or value)
    return np.stack(found)


def check_lens(page, params):
    assert_near(page.lens, logits_of(params, np.stack(gpt2(params, page.clean))[:, -1]))


def check_ablation_and_activation_patching(page, params):
    corrupt = read(params, page.corrupt, "heads")
    for found, values in ((page.ablated, 0 * corrupt), (page.patched, corrupt)):
        for block, head in [*page.strongest(found), (5, 11)]:
            edit = lambda z, new=values[block], head=head: np.where(np.arange(12)[:, None] == head, new, z)
            assert_near(found[block, head], change(page, params, "heads", block, edit))


def check_attribution_and_guided_backprop(page, params):
    @jax.custom_vjp
    def floored(x, floor):
        return x

    floored.defvjp(lambda x, floor: (x, floor), lambda floor, adjoint: (jnp.maximum(adjoint, floor), None))

    @jax.jit
    @jax.grad
    def adjoints(zeros, params, floor):
        def hook(name, block, value):
            return (
                floored(value, floor) if name == "neurons" else value + zeros[name][block] if name in zeros else value
            )

        return score(page, params, hook, jnp)

    clean, corrupt = (read(params, ids, "heads") for ids in (page.clean, page.corrupt))
    zeros = {"heads": 0 * clean, "embedded": np.zeros((1, 6, 768), np.float32)}
    assert_near(page.estimated, ((corrupt - clean) * adjoints(zeros, page.params, -np.inf)["heads"]).sum((1, 3)))
    assert_near(page.saliency, np.linalg.norm(adjoints(zeros, page.params, 0.0)["embedded"][0], axis=-1))


def check_path_patching(page, params):
    """The direct path adds the change in the head's result, through its columns of the projection."""
    clean, corrupt = (read(params, ids, "heads")[4, :, 1] for ids in (page.clean, page.corrupt))
    written = (corrupt - clean) @ params["transformer"]["h"]["4"]["attn"]["c_proj"]["kernel"][:, 64:128].T
    readers = {"h/4/ln_2": ("mlp input", 4), "h/5/ln_2": ("mlp input", 5), "ln_f": ("stream", 5)}
    for reader, place in readers.items():
        assert_near(page.paths[reader], change(page, params, *place, lambda h: h + written))


def slope(fn, step):
    return (fn(step) - fn(-step)) / (2 * step)


def check_derivatives_between_sites(page, params):
    whole = -change(page, params, "embedded", 0, lambda _: read(params, page.corrupt, "embedded")[0])
    assert_near(page.shares.sum(), whole, tol=0.02)

    def head(step):
        heads, direction = [], np.sign(page.jacobian[0])

        def hook(name, block, value):
            heads.extend([value] if name == "heads" else [])
            return value + step * direction if (name, block) == ("stream", 3) else value

        gpt2(params, page.clean, hook)
        return heads[4][-1, 1]

    assert_near(np.tensordot(page.jacobian, np.sign(page.jacobian[0])), slope(head, 1e-2), tol=0.02)
    feature = page.encoder[:, np.abs(page.effects).argmax()]
    scaled = lambda step: lambda h: h + step * np.outer(np.maximum(h @ feature, 0), feature)
    expected = slope(lambda step: change(page, params, "stream", 4, scaled(step)), 0.1)
    assert_near(page.effects[np.abs(page.effects).argmax()], expected, tol=0.02, atol=0)


def check_stopping_and_steering(page, params):
    assert_near(page.h[0][0], gpt2(params, page.clean)[2])
    ocean, office = (gpt2(params, page.encode(f"We talked all about the {word}"))[2] for word in ("ocean", "office"))
    prompt, vector = page.encode("This morning I went to"), 0.3 * (ocean - office)[-1]
    ids = np.asarray(page.steered(page.params, prompt, 0.3 * page.sea))
    last = gpt2(params, ids, lambda name, block, value: value + vector if (name, block) == ("stream", 2) else value)[-1]
    assert logits_of(params, last[len(prompt) - 1 : -1]).argmax(-1).tolist() == ids[len(prompt) :].tolist()


def check_data_set(page, params):
    expected = [read(params, page.encode(text), "neurons")[2, -1] for batch in page.texts for text in batch]
    assert_near(page.neurons, np.stack(expected))


def skip_random_weights(monkeypatch):
    from transformers import FlaxGPT2LMHeadModel

    # transformers takes seconds to draw random weights, which the checkpoint then replaces.
    draw = FlaxGPT2LMHeadModel.init_weights
    zeros = lambda shapes: jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)
    monkeypatch.setattr(FlaxGPT2LMHeadModel, "init_weights", lambda *args: zeros(jax.eval_shape(lambda: draw(*args))))


@pytest.mark.pretrained
def test_the_interpretability_guide(tmp_path, monkeypatch):
    """It is one test, so that only one worker loads the model."""
    skip_random_weights(monkeypatch)
    monkeypatch.chdir(tmp_path)
    page = check_page(GUIDE)
    params = jax.tree.map(np.asarray, page.params)
    check_lens(page, params)
    check_ablation_and_activation_patching(page, params)
    check_attribution_and_guided_backprop(page, params)
    check_path_patching(page, params)
    check_derivatives_between_sites(page, params)
    check_stopping_and_steering(page, params)
    check_data_set(page, params)
