"""Runs each example, and holds its numbers against an answer that jaxtap did not produce."""

import functools
import importlib
import json
import pathlib
import re
import subprocess
import sys
import traceback

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from absl import app
from example_runs import EXAMPLES, load
from models import assert_close
from PIL import Image
from test_guides import gpt2, logits_of, skip_random_weights

TESTS = pathlib.Path(__file__).parent

assert_near = functools.partial(assert_close, tol=1e-4, atol=1e-6)


def rms(x, axis=None):
    return np.sqrt(np.mean(np.asarray(x, np.float64) ** 2, axis))


def dense(params, x):
    return x @ params["kernel"] + params["bias"]


def row(tree, i):
    return jax.tree.map(lambda leaf: leaf[i], tree)


def assert_is_a_picture(path):
    with Image.open(path) as image:
        assert min(image.size) > 300
        assert len(np.unique(np.asarray(image.convert("L")))) > 50


def test_every_example_has_a_test():
    tests = globals() | vars(importlib.import_module("test_patch_examples"))
    assert [path.name for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in tests] == []


def test_every_example_can_be_imported_beside_the_others():
    assert all(callable(load(path.stem).main) for path in EXAMPLES.glob("*.py"))


def test_an_example_runs_as_a_script(tmp_path):
    command = [sys.executable, "-W", "error", EXAMPLES / "solver_monitor.py", "--points=3", "--every=10"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert printed.startswith("step      0: hottest 7.071e-01, change 2.929e-01\nstep     10:")
    assert list(tmp_path.iterdir()) == []


def test_quickstart(run, spy):
    example = load("quickstart")
    calls = spy(example, "capture")
    printed = run(example, "--depth=3").out
    [((_, variables, x), taps)] = calls
    params = variables["params"]

    def unrolled(zeros):
        outputs = [dense(params["embed"], x)]
        for i, zero in enumerate(zeros):
            outputs.append(example.Block().apply({"params": row(params["blocks"], i)}, outputs[-1], None)[0] + zero)
        return jnp.mean(dense(params["head"], outputs[-1]) ** 2), jnp.stack(outputs[1:])

    adjoints, outputs = jax.jit(jax.grad(unrolled, has_aux=True))(jnp.zeros((3, 32, 16)))
    assert_near(taps.intermediates["blocks"][0], rms(outputs, (1, 2)))
    assert_near(taps.adjoints["blocks"][0], rms(adjoints, (1, 2)))
    assert re.search(r"blocks +f32\[3\]", printed)


def test_jacobian_adjoints(run, spy):
    example = load("jacobian_adjoints")
    calls = spy(example, "capture")
    assert "d model / d input of Sequential/layers_0" in run(example).out
    [((variables, x), taps)] = calls

    jacobians = {}
    for name, layer in jax.device_get(variables["params"]).items():
        x = np.tanh(dense(layer["dense"], np.asarray(x)))
        jacobians[name] = (1 - x**2)[:, None] * layer["dense"]["kernel"].T
    product = np.eye(2)
    for name in ("layers_2", "layers_1", "layers_0"):
        assert_near(taps.adjoints[name], product)
        product = product @ jacobians[name]
        assert_near(taps.input_adjoints[name], product)


def test_scan_states(run, spy):
    example = load("scan_states")
    lstm_calls, stack_calls = spy(example, "lstm_states"), spy(example, "layer_outputs")
    assert len(run(example).out.splitlines()) == 5 + 3

    [((variables, xs), states)] = lstm_calls
    state = (jnp.zeros((1, 3)),) * 2
    for t in range(5):
        state, _ = nn.LSTMCell(3).apply({"params": variables["params"]["cell"]}, state, xs[:, t])
        assert_near(row(states, t), state)

    [((variables, x), outputs)] = stack_calls
    for i in range(3):
        x = np.tanh(dense(row(variables["params"]["layers"]["dense"], i), x))
        assert_near(outputs[i], x)


def test_custom_vjp_taps(run, spy):
    example = load("custom_vjp_taps")
    calls = spy(example, "capture")
    assert "backward/inner" in run(example).out
    [((variables, x), (grads, taps))] = calls

    y = dense(jax.device_get(variables["params"]["weights"]["params"]), np.asarray(x))
    clipped = np.clip(2 * y, -0.5, 0.5)
    assert not np.allclose(clipped, 2 * y)
    assert_near(taps.intermediates["Clipped/inner"], y)
    assert_near(taps.adjoints["Clipped"], 2 * y)
    assert_near(taps.adjoints["backward/inner"], clipped)
    assert_near(grads["params"]["weights"]["params"], {"kernel": np.outer(x, clipped), "bias": clipped})


def test_nnx_convolution(run, spy):
    example = load("nnx_convolution")
    calls = spy(example, "with_nnx_grad"), spy(example, "with_split_and_merge")
    assert "Net/second" in run(example).out.split("With a bare nnx.Param:")[1]

    def convolve(x, kernel):
        n = x.shape[-1] - 1
        return sum(
            jnp.einsum("bi...,oi->bo...", x[..., d : d + n, h : h + n, w : w + n], kernel[..., d, h, w])
            for d, h, w in np.ndindex(2, 2, 2)
        )

    @jax.jit
    @jax.grad
    def by_hand(nudged, x):
        for kernel, zero in nudged.values():
            x = convolve(x, kernel) + zero
        return jnp.mean(jnp.abs(x) ** 2)

    for of_one_route in calls:
        assert [x.dtype for (_, x), _ in of_one_route] == [jnp.float32, jnp.complex64]
        for (model, x), (grads, taps) in of_one_route:
            nudged = {
                "first": (model.first.kernel[...], jnp.zeros((1, 3, 3, 3, 3), x.dtype)),
                "second": (model.second.kernel[...], jnp.zeros((1, 1, 2, 2, 2), x.dtype)),
            }
            assert_near(
                {name: (grads[name]["kernel"][...], taps.adjoints[name]) for name in nudged}, by_hand(nudged, x)
            )


def test_a_bare_param_error_keeps_the_users_line_and_names_the_module():
    from flax import nnx  # The quickstart is also tested where this fails.

    example = load("nnx_convolution")
    model, x = example.Net(jnp.float32, nnx.Rngs(0), second=example.CarelessConv3d), jnp.ones((1, 2, 4, 4, 4))
    with pytest.raises(ValueError, match="__jax_array__") as untapped:
        nnx.grad(example.loss)(model, x)
    with pytest.raises(ValueError, match="Net/second") as tapped:
        example.with_nnx_grad(model, x)
    assert str(tapped.value).startswith(str(untapped.value))
    assert any("jax.lax.conv(x, self.kernel," in frame.line for frame in traceback.extract_tb(tapped.tb))


def test_quantization_stats(run):
    # The outputs are -5, 0 and 6, and the gradient of a square is twice the output.
    peaks = re.findall(r"activation peak (\S+), gradient peak (\S+)", run(load("quantization_stats")).out)
    assert peaks == [("3.0", "10.0"), ("4.0", "10.0"), ("4.0", "12.0")]


@pytest.mark.pretrained
def test_distilgpt2(run, spy):
    example, reference = load("distilgpt2"), json.loads((TESTS / "data/distilgpt2.json").read_text())
    calls = spy(example, "capture")
    assert "Taps of 19 sites" in run(example, f"--sentence={reference['text']}").out
    [(_, (loss, taps))] = calls

    assert_near(loss, reference["loss"], tol=1e-3)
    assert len(taps.intermediates) == len(reference["rms"])
    for name, expected in reference["rms"].items():
        path = name.replace(".", "/")
        found = {"output": taps.intermediates[path], "adjoint": taps.adjoints[path]}
        assert_near({kind: jax.tree.leaves(value)[0] for kind, value in found.items()}, expected, tol=1e-3, atol=0)

    with pytest.raises(app.UsageError, match="needs 2 to 1024 tokens, and has 1"):
        run(example, "--sentence=Hello")


@pytest.mark.pretrained
def test_float8_ranking(run, spy, monkeypatch):
    skip_random_weights(monkeypatch)
    example = load("float8_ranking")
    calls = spy(example, "estimate")
    lines = [line.split() for line in run(example).out.splitlines()[1:]]
    [((model, ids), (loss, changes))] = calls
    params, ids = jax.device_get((model.params, ids))

    def real_change(layer):
        _, block, half, name = layer.split("/")
        edited = jax.tree.map(lambda leaf: leaf, params)
        weights = edited["transformer"]["h"][block][half][name]
        weights["bias"] = RoundingBias(weights["bias"])
        logits = logits_of(edited, gpt2(edited, ids)[-1][:-1])
        return np.mean(scipy.special.logsumexp(logits, -1) - logits[np.arange(len(ids) - 1), ids[1:]]) - loss

    assert len(lines) == 24
    assert [layer for layer, change in lines if change == "overflows"] == ["h/1/mlp/c_proj", "h/5/attn/c_proj"]
    assert np.isnan(real_change("h/1/mlp/c_proj"))
    sizes = [abs(float(change)) for _, change in lines[2:]]
    assert sizes == sorted(sizes, reverse=True)
    for layer, _ in lines[2::5]:
        assert_near(changes[layer], real_change(layer), tol=0.05, atol=5e-4)


class RoundingBias:
    """Stands in for a dense layer's bias, and rounds the sum to float8."""

    __array_ufunc__ = None

    def __init__(self, bias):
        self.bias = bias

    def __radd__(self, product):
        return (product + self.bias).astype(jnp.float8_e4m3fn).astype(np.float32)


def gpt2_by_hand(zeros, params, ids):
    """The loss, and for each block the attention logits and the GELU, to which a zero is added."""
    params, causal, found = params["transformer"], np.tri(len(ids), dtype=bool), []
    linear = lambda p, x: x @ p["kernel"].T + p["bias"]
    norm = lambda p, x: (
        (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * p["scale"] + p["bias"]
    )
    h = params["wte"]["embedding"][ids] + params["wpe"]["embedding"][: len(ids)]
    for index, zero in enumerate(zeros):
        block = params["h"][str(index)]
        q, k, v = linear(block["attn"]["c_attn"], norm(block["ln_1"], h)).reshape(-1, 3, 12, 64).transpose(1, 2, 0, 3)
        logits = jnp.where(causal, q @ k.transpose(0, 2, 1) / 8, -jnp.inf)
        h = h + linear(block["attn"]["c_proj"], (jax.nn.softmax(logits) @ v).transpose(1, 0, 2).reshape(h.shape))
        u = linear(block["mlp"]["c_fc"], norm(block["ln_2"], h))
        gelu = 0.5 * u * (1 + jnp.tanh((2 / np.pi) ** 0.5 * (u + 0.044715 * u**3))) + zero
        h = h + linear(block["mlp"]["c_proj"], gelu)
        found.append((logits, gelu))
    scores = jax.nn.log_softmax(norm(params["ln_f"], h) @ params["wte"]["embedding"].T)
    return -scores[np.arange(len(ids) - 1), ids[1:]].mean(), found


@pytest.mark.pretrained
def test_training_step(run, spy):
    example = load("training_step")
    calls = spy(example, "step_once")
    printed = run(example).out
    [((model, ids), (loss, _))] = calls

    by_hand = jax.value_and_grad(gpt2_by_hand, has_aux=True)
    (expected_loss, blocks), adjoints = by_hand(jnp.zeros((6, len(ids), 3072)), model.params, ids)
    expected = [(i, logits.max(), rms(gelu), rms(adjoints[i])) for i, (logits, gelu) in enumerate(blocks)]
    assert_near(loss, expected_loss)
    assert_near(
        np.array([line.split() for line in printed.splitlines()[2:]], float), np.array(expected), tol=2e-3, atol=0
    )


def test_backward_rules(run, spy):
    example = load("backward_rules")
    plain_calls, feedback_calls = spy(example, "straight_through_grads"), spy(example, "feedback_grads")
    assert "exact: [0. 0. 0.]" in run(example).out
    [(_, straight_through)], [(arguments, with_feedback)] = plain_calls, feedback_calls
    variables, feedback, x = jax.device_get(arguments)
    params = variables["params"]

    code = np.round(dense(params["encoder"], x))
    adjoint = 2 * (dense(params["decoder"], code) - 1)
    for grads, way_back in (
        (straight_through, params["decoder"]["kernel"].T),
        (with_feedback, feedback["params"]["kernel"]),
    ):
        expected = {
            "encoder": {"kernel": x.T @ adjoint @ way_back, "bias": (adjoint @ way_back).sum(0)},
            "decoder": {"kernel": code.T @ adjoint, "bias": adjoint.sum(0)},
        }
        assert_near(grads["params"], expected, atol=1e-4)


def test_solver_monitor(run):
    printed = run(load("solver_monitor"), "--points=51", "--every=500").out
    steps, hottest, change = np.array(re.findall(r"step +(\d+): hottest (\S+), change (\S+)", printed), float).T

    rate = np.cos(np.pi / 52)  # A half sine wave is an eigenvector of the sweep, with this eigenvalue.
    assert_near(steps, np.arange(0, np.log(1e-8 / (1 - rate)) / np.log(rate), 500))
    assert_near(hottest, rate ** (steps + 1), tol=2e-3, atol=0)
    assert_near(change, rate**steps * (1 - rate), tol=2e-3, atol=0)


@pytest.mark.pretrained
def test_activation_patching(run, spy, monkeypatch):
    from transformers.models.gpt2.modeling_flax_gpt2 import FlaxGPT2Block

    example = load("activation_patching")
    monkeypatch.setattr(example, "load", functools.cache(example.load))
    calls = spy(example, "sweep")
    printed = run(example, "--heatmap=pictures/map.png").out
    [((model, params, clean, corrupted), (answers, restored))] = calls
    assert "Restoring ' French' over ' German'" in printed
    assert re.search(r"block 0: \d+% at position 1, ' France'", printed)
    assert "block 5: 100% at position 5, ' speak'" in printed
    assert_is_a_picture("pictures/map.png")

    # The same experiment, with the blocks called one at a time.
    weights = params["transformer"]
    block = jax.jit(lambda layer, x: FlaxGPT2Block(model.config).apply({"params": layer}, x[None])[0][0])
    direction = np.subtract(*np.asarray(weights["wte"]["embedding"])[answers])

    def states_from(x, first):
        return [x := block(weights["h"][str(i)], x) for i in range(first, 6)]

    def gap(x):
        return nn.LayerNorm(model.config.layer_norm_epsilon).apply({"params": weights["ln_f"]}, x[-1]) @ direction

    good, bad = (
        states_from(weights["wte"]["embedding"][ids] + weights["wpe"]["embedding"][:6], 0) for ids in (clean, corrupted)
    )
    gaps = np.zeros((6, 6))
    for layer, position in np.ndindex(6, 6):
        mixed = bad[layer].at[position].set(good[layer][position])
        gaps[layer, position] = gap([mixed, *states_from(mixed, layer + 1)][-1])
    assert_near(restored, (gaps - gap(bad[-1])) / (gap(good[-1]) - gap(bad[-1])), atol=1e-3)

    with pytest.raises(app.UsageError, match="number of tokens"):
        run(example, "--corrupted=In Germany")
    with pytest.raises(app.UsageError, match="nothing to restore"):
        run(example, f"--corrupted={example.CLEAN.default}")


def test_keras_fit(run, spy, tmp_path):
    example = load("keras_fit")
    calls = spy(example, "watch_fit")
    printed = run(example, "--epochs=2", "--picture=run.png").out
    [((trained, _), logged)] = calls
    plain, (x, y) = example.make_model(), example.make_data()
    *hidden, head = zip(plain.get_weights()[::2], plain.get_weights()[1::2], strict=True)

    def loss(first_kernel):
        h = x[: example.BATCH]
        for kernel, bias in [(first_kernel, hidden[0][1]), *hidden[1:]]:
            h = jax.nn.sigmoid(h @ kernel + bias)
        return jnp.mean((h @ head[0] + head[1] - y[: example.BATCH]) ** 2)

    assert list(logged) == [0, 8]
    assert_near(logged[0].gradients["hidden_0"]["kernel"], rms(jax.jit(jax.grad(loss))(hidden[0][0])))
    assert_close(logged[0].updates["head"]["kernel"], 0.02, 1e-3)  # Adam's first step is its learning rate.
    plain.fit(x, y, batch_size=example.BATCH, epochs=2, shuffle=False, verbose=0)
    assert_close(trained.get_weights(), plain.get_weights(), 1e-3)
    assert "Step 8" in printed
    with Image.open(tmp_path / "run.png") as picture:
        assert picture.width > 100


def test_training_log(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    example = load("training_log")
    printed = run(example, "--steps=5", "--log_every=2", "--glitch_step=1", "--logdir=logs")
    assert "5/5" in printed.err
    log, state = EventAccumulator("logs").Reload(), example.initial_state()
    assert [event.step for event in log.Scalars("loss")] == [0, 2, 3, 4]
    assert [event.step for event in log.Scalars("weights/Forecaster/head/kernel/rms")] == [0, 2, 4]

    @jax.jit
    def unrolled(params, batch, nudge):
        """The loss and each block's result, with `nudge` added to the second."""
        x = nn.Dense(example.WIDTH, dtype=jnp.float16).apply({"params": params["embed"]}, batch.readings[..., None])
        x, results = x + params["positions"].astype(x.dtype), []
        for layer in range(example.DEPTH):
            weights = jax.tree.map(lambda stacked, layer=layer: stacked[layer], params["blocks"])
            x = example.Block().apply({"params": weights}, x, None)[0] + (nudge if layer == 1 else 0)
            results.append(x)
        errors = nn.Dense(1).apply({"params": params["head"]}, x)[..., 0] - batch.targets
        return jnp.mean(errors**2, where=batch.is_real), results

    batch, zeros = example.make_batch(0), jnp.zeros((example.BATCH, example.LENGTH, example.WIDTH), jnp.float16)
    (grads, adjoint), results = jax.grad(unrolled, (0, 2), has_aux=True)(state.params, batch, zeros)
    assert rms(adjoint) < 0.95 * rms(adjoint[batch.is_real])  # So the test can tell whether padding is masked.
    for tag, expected in {
        "intermediates/Forecaster/blocks/0/rms/1": rms(results[1][batch.is_real]),
        "adjoints/Forecaster/blocks/0/rms/1": rms(adjoint[batch.is_real]),
        "weights/Forecaster/blocks/up/kernel/rms/2": rms(state.params["blocks"]["up"]["kernel"][2]),
        "weight_adjoints/Forecaster/blocks/up/kernel/rms/2": rms(grads["blocks"]["up"]["kernel"][2]),
    }.items():
        assert_near(log.Scalars(tag)[0].value, expected, tol=5e-3, atol=0)

    state, _ = example.train_step(state, batch)
    _, results = unrolled(state.params, example.make_batch(1, is_glitched=True), zeros)
    layer, bad_example = np.argwhere(~np.isfinite(results))[0, :2]
    assert f"Step 1 overflowed in layer {layer} of Forecaster/blocks, on example {bad_example}." in printed.out


def test_vanishing_gradients(run, spy):
    example = load("vanishing_gradients")
    calls = spy(example, "capture")
    assert "plain: the first step gets" in run(example, "--length=30", "--figure=flow.png").out
    assert_is_a_picture("flow.png")
    [((variables, xs), taps)] = calls

    def nudged(zeros):
        def step(states, inputs):
            states, _ = example.Cells().apply({"params": variables["params"]["cells"]}, states, inputs[0])
            return jax.tree.map(jnp.add, states, inputs[1]), states

        last, states = jax.lax.scan(step, dict.fromkeys(zeros, jnp.zeros((16, 32))), (xs, zeros))
        return jnp.mean(last["plain"] ** 2) + jnp.mean(last["gru"] ** 2), states

    zeros = dict.fromkeys(("plain", "gru"), jnp.zeros((30, 16, 32)))
    adjoints, states = jax.jit(jax.grad(nudged, has_aux=True))(zeros)
    found = taps.carry_adjoints["scan"], taps.carries["scan"]
    assert_near(found, jax.tree.map(lambda rows: rms(rows, (1, 2)), (adjoints, states)), tol=1e-3, atol=0)
    assert found[0]["plain"][0] < found[0]["gru"][0] / 1000


@pytest.mark.pretrained
def test_grad_cam(run, spy):
    example = load("grad_cam")
    calls = spy(example, "grad_cam")
    assert "Class: military uniform" in run(example).out
    assert_is_a_picture("build/grad_cam.png")
    [((model, pixels), (label, evidence))] = calls

    # The head is a mean and a dense layer, so the adjoint is that layer's column over the number of cells.
    features = jax.jit(lambda params: model(pixels, params=params, output_hidden_states=True).hidden_states[-1])
    column = model.params["params"]["classifier"]["1"]["kernel"][:, label]
    assert_near(evidence, np.maximum(np.einsum("chw,c->hw", features(model.params)[0], column / 49), 0), atol=1e-4)


def test_grad_cam_reads_any_size_and_mode_of_image(run, tmp_path):
    example = load("grad_cam")
    Image.new("L", (50, 20), 51).save(tmp_path / "gray.png")
    assert_near(example.read_photo(tmp_path / "gray.png"), np.full((224, 224, 3), 0.2))
    with pytest.raises(FileNotFoundError, match=r"absent\.png"):
        run(example, "--image=absent.png")


def test_per_example_norms(run, spy):
    example = load("per_example_norms")
    calls = spy(example, "gradient_norms")
    assert "The largest is example 5." in run(example).out
    [(arguments, norms)] = calls
    grads = jax.jit(jax.vmap(jax.grad(example.loss), (None, 0, 0)))(*arguments)
    assert_near(norms, np.linalg.norm(np.hstack([leaf.reshape(8, -1) for leaf in jax.tree.leaves(grads)]), axis=1))


def test_kfac_factors(run, spy):
    example = load("kfac_factors")
    calls = spy(example, "factors")
    assert "Classifier/hidden: A (4, 4), G (6, 6)" in run(example).out
    [((model, x, labels), (of_inputs, of_adjoints))] = calls

    x, first, second = map(np.asarray, (x, model.hidden.kernel[...], model.head.kernel[...]))
    hidden = np.tanh(x @ first)
    odds = np.exp(hidden @ second)
    error = odds / odds.sum(1, keepdims=True) - np.eye(3)[labels]
    for name, (a, g) in {"hidden": (x, error @ second.T * (1 - hidden**2)), "head": (hidden, error)}.items():
        assert_near((of_inputs[name], of_adjoints[name]), (a.T @ a / 64, g.T @ g / 64))


def test_int8_calibration(run, spy):
    example = load("int8_calibration")
    calibrations, runs = spy(example, "calibrate"), spy(example, "apply_quantized")
    assert 0 < float(re.search(r"held-out data: (\S+)%", run(example).out)[1]) < 5
    [((variables, seen), scales)], [((_, _, x), quantized)] = jax.device_get((calibrations, runs))

    for name, layer in variables["params"].items():
        assert_near(scales[name], np.abs(seen).max() / 127)
        y = dense(layer, np.clip(np.round(x / scales[name]), -127, 127) * scales[name])
        seen, x = np.maximum(dense(layer, seen), 0), np.maximum(y, 0)
    # A value on a rounding boundary may go either way, so one row is allowed to differ.
    assert np.sum(np.abs(quantized - y).max(axis=1) > 1e-5) <= 1


def test_port_check(run, spy):
    example = load("port_check")
    calls = spy(example, "first_mismatch")
    assert "First mismatch: Port/block0/norm" in run(example).out
    assert [(port.epsilon, path) for (port, _, _), path in calls] == [(1e-6, "Port/block0/norm"), (1e-5, None)]


def test_remat_costs(run):
    printed = run(load("remat_costs"), "--blocks=2", "--model_width=1024", "--tokens=4096").out
    rows = {name: [int(n.replace(",", "")) for n in rest] for name, *rest in map(str.split, printed.splitlines()[2:])}
    dense, scores, activation = 2 * 4096 * 1024**2 / 1e9, 4 * 4096**2 * 1024 / 1e9, 4 * 4096 * 1024 / 1e6
    attention = 4 * dense + scores
    assert rows["block1/attn"][::2] == [
        round(flops) for flops in (3 * attention, 3 * attention + scores, 4 * attention)
    ]
    # The second policy saves the queries, keys, values and result. The third saves only what the next block takes.
    assert rows["block0/attn"][3::2] == [round(4 * activation), 0]
    assert rows["block0"][5] == round(activation)
    assert rows["total"][1] > rows["total"][3] > rows["total"][5]
