"""What the wrappers take and return, and the `Taps` that they give."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from models import (
    MLP,
    ONE_THREE_TWO,
    XS,
    Mlp,
    W,
    X,
    assert_close,
    assert_taps,
    energy,
    layer,
    mlp_answer,
    mlp_loss,
    normal,
)

import jaxtap
from jaxtap import tap

ATTRIBUTES = (
    "intermediates",
    "inputs",
    "carries",
    "adjoints",
    "input_adjoints",
    "carry_adjoints",
    "ran",
    "trip_counts",
)


def filled(taps):
    return {name for name in ATTRIBUTES if getattr(taps, name)}


def test_transform_is_a_decorator_with_or_without_options():
    def net(x, scale=2):
        """Scales."""
        return tap(tap(x, "a") * scale, "b")

    bare, chosen = jaxtap.transform(net), jaxtap.transform(where="b")(net)
    assert dict(bare(1.0)[1].intermediates) == {"a": 1, "b": 2}
    assert dict(chosen(1.0, scale=3)[1].intermediates) == {"b": 3}
    assert (chosen.__name__, chosen.__doc__, list(inspect.signature(chosen).parameters)) == (
        "net",
        "Scales.",
        ["x", "scale"],
    )


def test_a_decorated_method_gets_its_instance():
    class Trainer:
        scale = 3

        @jaxtap.transform
        def step(self, x):
            return tap(self.scale * x, "y")

    assert Trainer().step(2.0)[1].intermediates["y"] == 6


@pytest.mark.parametrize("argnums", [0, 1, -1, (1,), (1, 0), [0, 1]], ids=str)
@pytest.mark.parametrize("has_aux", [False, True])
def test_gradient_calls_return_what_jax_returns(argnums, has_aux):
    def loss(params, x, *, scale):
        value = scale * energy(layer(params["w"], x))
        return (value, {"x": x}) if has_aux else value

    for ours, theirs in ((jaxtap.grad_with_taps, jax.grad), (jaxtap.value_and_grad_with_taps, jax.value_and_grad)):
        args = {"w": W}, X
        assert_close(ours(loss, argnums, has_aux)(*args, scale=2)[0], theirs(loss, argnums, has_aux)(*args, scale=2))


def test_one_array_passed_twice_has_two_gradients():
    assert jaxtap.grad_with_taps(lambda a, b: tap(a * b**2, "y"), (0, 1))(*[jnp.float32(3)] * 2)[0] == (9, 18)


@pytest.mark.parametrize("wrapper", [jaxtap.transform, functools.partial(jaxtap.grad_with_taps, has_aux=True)])
def test_python_values_pass_through_in_both_directions(wrapper):
    marker = object()

    def fn(x, size, train, names, activation, *, options):
        assert (type(size), train, names, options) == (int, True, ["batch_stats"], {"mode": "fast", "it": marker})
        return tap(activation(x[:size]), "y").sum(), (size, 0.5, False, "text", activation, marker, None)

    (_, rest), taps = wrapper(fn)(X, 1, True, ["batch_stats"], jnp.tanh, options={"mode": "fast", "it": marker})
    assert rest == (1, 0.5, False, "text", jnp.tanh, marker, None)
    assert [type(value) for value in rest[:3]] == [int, float, bool]
    assert_close(taps.intermediates["y"], jnp.tanh(X[:1]))


def test_dicts_keep_their_order_and_may_have_keys_that_cannot_be_sorted():
    fn = lambda batch: {key: tap(value + 1, str(key)) for key, value in batch.items()}
    result, taps = jaxtap.transform(fn)({"z": X, "a": X, 3: X})
    assert (list(result), list(taps.intermediates)) == (["z", "a", 3], ["z", "a", "3"])


def test_tapping_a_dict_does_not_reorder_it():
    fn = lambda x: jnp.stack(list(tap({"z": x, "a": 2 * x}, "parts").values()))
    assert_close(jaxtap.transform(fn)(X)[0], fn(X))


def test_static_arguments_of_a_jitted_function_stay_static():
    fn = jax.jit(
        lambda x, size, mode: tap(x[:size] if mode == "head" else x[size:], "y"), static_argnames=("size", "mode")
    )
    tapped = jaxtap.transform(fn)
    assert [tapped(XS, 1, mode=mode)[1].intermediates["y"].shape[0] for mode in ("head", "tail")] == [1, 3]


def test_numpy_arguments_work_as_they_do_without_jaxtap():
    y, taps = jaxtap.transform(lambda x, order: tap(jnp.asarray(x)[order], "y"))(np.arange(3.0), np.array([2, 0]))
    assert (y.dtype, taps.intermediates["y"].tolist()) == (np.float32, [2, 0])


def test_closures_are_read_afresh_at_each_call():
    settings = {"scale": 2.0, "shift": jnp.float32(1)}
    tapped = jaxtap.transform(lambda x: jax.lax.map(lambda v: tap(v * settings["scale"] + settings["shift"], "y"), x))
    found = [tapped(jnp.ones(1))[1].intermediates["y"].item()]
    for change in ({"scale": 5.0}, {"shift": jnp.float32(10)}):
        settings.update(change)
        found.append(tapped(jnp.ones(1))[1].intermediates["y"].item())
    assert found == [3, 6, 15]


def test_a_numpy_array_that_was_changed_in_place_is_read_afresh():
    weights = np.ones(2, np.float32)
    tapped = jaxtap.transform(lambda x: jax.jit(lambda x: tap(x * weights, "y"))(x))
    assert tapped(jnp.ones(2))[0].tolist() == [1, 1]
    weights[0] = 5
    assert tapped(jnp.ones(2))[0].tolist() == [5, 1]


@pytest.mark.parametrize("wrapper", [jaxtap.transform, jaxtap.grad_with_taps])
def test_the_users_callbacks_run_once_for_each_call(wrapper):
    seen = []

    def loss(x):
        jax.debug.callback(lambda v: seen.append(float(v)), tap(2 * x, "y"))
        return x

    tapped = wrapper(jax.jit(loss))
    for x in (1.0, 2.0):
        tapped(x)
        jax.effects_barrier()
    assert seen == [2, 4]


def test_writes_to_a_ref_happen_once():
    def loss(x, count):
        count[...] += 1
        return tap(x * count[...], "y")

    count = jax.new_ref(jnp.float32(1))
    grad, taps = jaxtap.grad_with_taps(loss)(3.0, count)
    assert (grad, taps.intermediates["y"], count[...]) == (2, 6, 2)


def test_tap_adds_nothing_without_jaxtap():
    value = {"x": X}
    assert tap(value, "name") is value
    marked = lambda x: tap(jnp.sin(x), "y")
    assert str(jax.make_jaxpr(marked)(X)) == str(jax.make_jaxpr(lambda x: jnp.sin(x))(X))


def everything(x):
    x = jax.lax.scan(lambda h, _: (layer(W, h), None), x, length=2)[0]
    steps = jax.lax.while_loop(lambda i: i < 2, lambda i: i + 1, 0)
    return energy(x) * steps


def test_the_default_capture_is_all_but_the_inputs():
    assert filled(jaxtap.grad_with_taps(everything, max_steps=2)(X)[1]) == set(ATTRIBUTES) - {
        "inputs",
        "input_adjoints",
    }


@pytest.mark.parametrize("capture", [*ATTRIBUTES[:6], ("carries", "ran"), ["trip_counts", "inputs"]], ids=str)
def test_capture_names_the_attributes_to_fill(capture):
    _, taps = jax.eval_shape(jaxtap.grad_with_taps(everything, capture=capture, max_steps=2), X)
    named = {capture} if isinstance(capture, str) else set(capture)
    assert named <= filled(taps) <= named | {"ran", "trip_counts"}


def test_order_is_that_of_the_forward_pass_and_survives_jit():
    def loss(x):
        with jax.named_scope("z"):
            x = tap(tap(x + 1, "y"), "b")
        return tap(x, "a") ** 2

    _, taps = jax.jit(jaxtap.grad_with_taps(loss))(1.0)
    assert list(taps.intermediates) == list(taps.adjoints) == ["z/y", "z/b", "z", "a"]


def test_taps_and_their_attributes_are_read_only_pytrees():
    _, taps = jaxtap.grad_with_taps(mlp_loss)(MLP, X)
    assert_taps(jax.tree.map(lambda leaf: 2 * leaf, taps), jax.tree.map(lambda leaf: 2 * leaf, mlp_answer()))
    assert list(jax.jit(lambda adjoints: adjoints)(taps.adjoints)) == ["Mlp/hidden", "Mlp/out", "Mlp"]
    with pytest.raises(TypeError):
        taps.adjoints["Mlp"] = X
    with pytest.raises(AttributeError):
        taps.adjoints = {}


def test_taps_of_two_calls_have_one_structure():
    first, second = (jaxtap.transform(Mlp().apply)(MLP, x)[1] for x in XS[:2])
    assert jax.tree.structure(first) == jax.tree.structure(second)


def test_look_up_takes_a_whole_path_or_a_unique_end():
    fn = lambda x: [tap(x, "out"), *(jax.named_scope(name)(tap)(x + i, "out") for i, name in enumerate("ab", 1))]
    found = jaxtap.transform(jax.named_scope("net")(fn), where="out")(0.0)[1].intermediates
    assert (found["net/out"], found["a/out"], found["net/b/out"]) == (0, 1, 2)
    with pytest.raises(KeyError, match=r"net/a/out.*net/b/out"):
        found["out"]
    with pytest.raises(KeyError, match="net/a/out"):
        found["a/ou"]
    assert ("a/out" in found, "t/out" in found) == (True, False)


def test_a_dict_of_reducers_runs_on_each_leaf_at_each_step():
    fn = lambda xs: jax.lax.map(lambda x: tap({"x": x, "twice": 2 * x}, "pair"), xs)
    _, taps = jaxtap.transform(fn, where="pair", reduce={"top": jnp.max, "row": lambda x: x[0]})(XS)
    expected = lambda xs: {"top": xs.max((1, 2)), "row": xs[:, 0]}
    assert_close(taps.intermediates["pair"], {"x": expected(XS), "twice": expected(2 * XS)})


def test_a_reducer_applies_to_adjoints_and_carries_and_turns_keys_into_none():
    step = lambda c, _: ((2 * c[0], jax.random.fold_in(c[1], 0)), None)
    loss = lambda x: jax.lax.scan(step, (x, jax.random.key(0)), length=2)[0][0].sum()
    _, taps = jaxtap.grad_with_taps(loss, reduce=jnp.sum)(jnp.ones(3))
    assert_close(
        (taps.carries["scan"], taps.carry_adjoints["scan"]), ((np.array([6, 12]), None), (np.array([6, 3]), None))
    )


@pytest.mark.parametrize("wrapper", [jaxtap.transform, jaxtap.grad_with_taps])
def test_a_numpy_table_that_a_module_returns_can_still_be_used_by_numpy(wrapper):
    class Positions(nnx.Module):
        def __call__(self):
            return np.arange(3.0)

    loss = lambda x: tap(x * np.sin(Positions()()), "y").sum()
    assert_close(wrapper(loss, where="y")(X)[1].intermediates["y"], X * np.sin(np.arange(3)))


def test_a_reducers_closure_is_read_afresh_for_a_jitted_function_too():
    settings = {"scale": 1.0}
    tapped = jaxtap.transform(jax.jit(lambda x: tap(x, "x")), reduce=lambda x: settings["scale"] * x)
    tapped(X)
    settings["scale"] = 5.0
    assert_close(tapped(X)[1].intermediates["x"], 5 * X)


@pytest.mark.parametrize("argnums", [0, -2, 1, (0, 1)])
def test_a_loss_iterates_over_its_dicts_in_the_order_that_jax_grad_gives_it(argnums):
    def loss(first, second):
        h = X
        for w in (*first.values(), *second.values()):
            h = jaxtap.tap(h @ w, "h")
        return h.sum()

    args = [{"enc": normal(seed, 3, 3), "dec": normal(seed + 1, 3, 3)} for seed in (0, 2)]
    assert_close(jaxtap.value_and_grad_with_taps(loss, argnums)(*args)[0], jax.value_and_grad(loss, argnums)(*args))


@pytest.mark.parametrize("jit", [jax.jit, lambda fn: fn])
@pytest.mark.parametrize("wrap", [lambda fn: lambda *args: jaxtap.transform(fn)(*args)[0], jaxtap.patch])
def test_a_float0_result_is_an_array(wrap, jit):
    def tangent_of_argmax(x):
        return jax.jvp(lambda x: jnp.argmax(jaxtap.tap(x, "x"), keepdims=True), (x,), (x,))[1]

    result = wrap(jit(tangent_of_argmax))(ONE_THREE_TWO)
    assert isinstance(result, np.ndarray)
    assert (result.dtype, result.shape) == (jax.dtypes.float0, (1,))


def test_a_python_integer_of_64_bits_is_captured():
    with jax.enable_x64(True):
        assert jaxtap.transform(lambda: jaxtap.tap(2**40, "tokens"))()[1].intermediates["tokens"] == 2**40


@pytest.mark.parametrize("tokens", [2**40, np.int64(2**40), np.array([1, 2**40])], ids=repr)
def test_an_integer_that_jax_cannot_hold_is_reported(tokens):
    with pytest.warns(jaxtap.JaxtapWarning, match="jax_enable_x64"):
        taps = jaxtap.transform(lambda: jaxtap.tap(tokens, "tokens"))()[1]
    assert "too large" in taps.skipped["tokens"]["intermediates"]


def test_a_numpy_argument_that_jax_cannot_hold_goes_on_whole_under_an_edit():
    fn = lambda ids: jaxtap.tap(jnp.asarray(jaxtap.tap(ids, "ids") % 7), "rows")
    assert jaxtap.patch(fn, intermediates={"rows": jnp.negative})(np.array([2**40])).tolist() == [-(2**40 % 7)]
