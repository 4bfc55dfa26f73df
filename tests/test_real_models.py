"""Models that others wrote, one for each library, with random weights and small sizes."""

import warnings

import diffrax
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import mamba2_jax
import numpy as np
import pytest
from flax import nnx
from models import XS, assert_close, assert_taps, energy, normal, zeros_added

import jaxtap

TOKENS = jnp.array([[1, 5, 2, 7]])


def random_like(shapes):
    leaves, tree = jax.tree.flatten(shapes)
    return tree.unflatten([normal(seed, *leaf.shape) for seed, leaf in enumerate(leaves)])


def test_bert_from_transformers():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Its Flax classes are deprecated.
        from transformers import BertConfig, FlaxBertModel

    sizes = {"hidden_size": 4, "intermediate_size": 6, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = FlaxBertModel(BertConfig(vocab_size=8, max_position_embeddings=4, **sizes), _do_init=False)
    params = random_like(model.params_shape_tree)
    loss = lambda params: energy(model(TOKENS, params=params).last_hidden_state)

    def probed(probe):
        def add_zero(method, args, kwargs, context):
            result, path = method(*args, **kwargs), "/".join(["FlaxBertModule", *context.module.path])
            return (
                probe(path, result) if isinstance(result, jax.Array) and context.method_name == "__call__" else result
            )

        with nn.intercept_methods(add_zero):
            return loss(params)

    found, taps = jax.jit(jaxtap.value_and_grad_with_taps(loss))(params)
    expected = zeros_added(probed)
    assert {"FlaxBertModule/encoder/layer/1/attention/self/query", "FlaxBertModule/pooler"} < set(expected[0])
    assert_taps(taps, expected, 1e-4)
    assert_close(found, jax.jit(jax.value_and_grad(loss))(params), 1e-4)


def test_mamba_from_a_published_nnx_package():
    config = mamba2_jax.Mamba2Config(vocab_size=8, hidden_size=4, state_size=2, head_dim=4, num_hidden_layers=2)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: mamba2_jax.Mamba2Model(config, rngs=nnx.Rngs(0))))
    model = nnx.merge(graph, random_like(shapes))
    loss = lambda model: energy(model(TOKENS)["last_hidden_state"])

    def probed(probe):
        hidden = model.embedder(TOKENS)
        for i, block in enumerate(model.layers):
            mixed, *_ = block.mixer(probe(f"layers/{i}/norm", block.norm(hidden)))
            hidden = probe(f"block{i}", hidden + mixed)
        return energy(model.final_norm(hidden))

    found, taps = nnx.jit(jaxtap.value_and_grad_with_taps(loss))(model)
    values, adjoints = zeros_added(probed)
    assert_close(found, nnx.jit(nnx.value_and_grad(loss))(model), 1e-4)
    for captured, expected in ((taps.intermediates, values), (taps.adjoints, adjoints)):
        for i in range(2):
            block = f"Mamba2Model/mamba2_backbone/layers/{i}"
            assert_close(captured[block][0], expected[f"block{i}"], 1e-4)
            assert_close(captured[f"{block}/norm"], expected[f"layers/{i}/norm"], 1e-4)
            assert_close(captured[f"{block}/norm/rms_norm"], expected[f"layers/{i}/norm"], 1e-4)


def test_a_haiku_lstm_under_dynamic_unroll():
    def unroll(xs):
        core = hk.LSTM(2)
        return energy(hk.dynamic_unroll(core, xs, core.initial_state(2))[0])

    model, step = hk.transform(unroll), hk.transform(lambda x, state: hk.LSTM(2)(x, state))
    params = random_like(jax.eval_shape(model.init, jax.random.key(0), XS))

    def probed(probe):
        state, total = hk.LSTMState(*jnp.zeros((2, 2, 2))), 0
        for x in XS:
            y, state = probe("lstm", step.apply(params, None, x, state))
            total += energy(y)
        return total

    found, taps = jax.jit(jaxtap.value_and_grad_with_taps(model.apply))(params, None, XS)
    values, adjoints = expected = zeros_added(probed)
    assert_taps(taps, expected)
    assert_close(found, jax.jit(jax.value_and_grad(model.apply))(params, None, XS))
    as_dict = lambda carry: carry if isinstance(carry, dict) else carry._asdict()
    assert_close(as_dict(taps.carries["scan"]), values["lstm"][1]._asdict())
    assert_close(as_dict(taps.carry_adjoints["scan"]), adjoints["lstm"][1]._asdict())


def solve(field, **options):
    term = diffrax.ODETerm(lambda t, y, _: field(y))
    return energy(diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 1.0, 0.25, XS[0, 0], max_steps=4, **options).ys)


def euler_answer(field):
    def probed(probe):
        y = XS[0, 0]
        for _ in range(4):
            y = y + 0.25 * probe("field", field(y))
        return energy(y)

    return zeros_added(probed)


@pytest.fixture(scope="module")
def field():
    return eqx.nn.MLP(3, 3, 4, 1, jnp.tanh, key=jax.random.key(0))


def test_an_equinox_field_in_a_diffrax_solve_shows_its_steps_and_their_adjoints(field):
    loss = lambda field: solve(field, adjoint=diffrax.DirectAdjoint())
    found, taps = eqx.filter_jit(jaxtap.value_and_grad_with_taps(loss, where=eqx.nn.MLP))(field)
    values, adjoints = euler_answer(field)
    [path] = taps.intermediates
    ran = taps.ran[path]
    assert_close((taps.intermediates[path][ran], taps.adjoints[path][ran]), (values["field"], adjoints["field"]))
    assert_close(found, eqx.filter_jit(eqx.filter_value_and_grad(loss))(field))


@pytest.mark.filterwarnings("ignore::jaxtap.JaxtapWarning")
def test_the_default_diffrax_adjoint_recomputes_the_steps_in_its_backward_rule(field):
    found, taps = eqx.filter_jit(jaxtap.value_and_grad_with_taps(solve, where=eqx.nn.MLP, max_steps=16))(field)
    values, adjoints = euler_answer(field)
    assert_close(found, eqx.filter_jit(eqx.filter_value_and_grad(solve))(field))
    [forward] = [path for path in taps.intermediates if "backward" not in path]
    assert_close(taps.intermediates[forward][taps.ran[forward]], values["field"])
    assert "adjoints" in taps.skipped[f"/{forward}"]
    [backward] = taps.adjoints
    rows = np.asarray(taps.adjoints[backward])  # Steps that only restore a checkpoint have a zero adjoint.
    assert_close(rows[rows.any(axis=1)][::-1], adjoints["field"])
