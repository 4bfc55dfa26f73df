"""Linen modules, against Flax's own capture and perturbations, and under the lifted transforms."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import traverse_util
from flax.training.train_state import TrainState
from models import (
    MLP,
    ONE_THREE_TWO,
    XS,
    Mlp,
    X,
    assert_close,
    assert_taps,
    energy,
    mlp_answer,
    mlp_loss,
    probed_mlp,
    stack,
    zeros_added,
)

import jaxtap

gradients = pytest.mark.parametrize(
    "gradient",
    [jaxtap.grad_with_taps, lambda f, **options: jaxtap.transform(jax.grad(f), **options)],
    ids=["gradient_call", "inner_grad"],
)
STACKED = jax.tree.map(lambda p: np.stack([p, -p / 2]), MLP["params"])


class Step(Mlp):
    def __call__(self, x, _):
        return super().__call__(x), None


def row(i):
    return jax.tree.map(lambda p: p[i], STACKED)


def host(body):
    """A module named `Host` whose compact call is `body(self, x)`."""

    class Host(nn.Module):
        @nn.compact
        def __call__(self, x):
            return body(self, x)

    return Host()


def test_every_value_equals_flaxs_own_capture():
    def body(_, x):
        norm = nn.LayerNorm()
        x = nn.MultiHeadDotProductAttention(1)(norm(x))
        return nn.Sequential([nn.Dense(2), nn.relu, Mlp()])(norm(x))

    model = host(body)
    variables = jax.jit(model.init)(jax.random.key(0), X)
    y, state = jax.jit(lambda v: model.apply(v, X, capture_intermediates=True))(variables)
    found, taps = jax.jit(jaxtap.transform(model.apply, where=nn.Module))(variables, X)
    expected = [value for calls in traverse_util.flatten_dict(state["intermediates"]).values() for value in calls]
    assert_close(found, y)
    by_sum = lambda values: sorted(values, key=lambda value: float(value.sum()))
    assert_close(by_sum(taps.intermediates.values()), by_sum(expected))
    attention = state["intermediates"]["MultiHeadDotProductAttention_0"]
    assert_close(taps.intermediates["Host/MultiHeadDotProductAttention_0/key"], attention["key"]["__call__"][0])
    assert_close(taps.intermediates["Host/LayerNorm_0#1"], state["intermediates"]["LayerNorm_0"]["__call__"][1])


def test_an_adjoint_equals_flaxs_own_perturbation():
    model = host(lambda self, x: energy(self.perturb("mlp", Mlp(name="mlp")(x))))
    variables = {"params": {"mlp": MLP["params"]}, "perturbations": {"mlp": jnp.zeros_like(X)}}
    grads, taps = jaxtap.grad_with_taps(model.apply)(variables, X)
    assert_close(taps.adjoints["mlp"], jax.grad(model.apply)(variables, X)["perturbations"]["mlp"])
    assert_close(grads, jax.grad(model.apply)(variables, X))


LIFTS = {
    "jit": nn.jit,
    "remat": nn.remat,
    "vmap": lambda target: nn.vmap(target, variable_axes={"params": None}, split_rngs={"params": False}),
    "map_variables": lambda target: nn.map_variables(target, "params"),
}


@pytest.mark.parametrize("lift", LIFTS.values(), ids=LIFTS)
@pytest.mark.parametrize("target", ["class", "function", "method"])
def test_a_lifted_transform_adds_nothing_to_a_path(lift, target):
    class Decorated(nn.Module):
        @lift
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3, name="out")(jnp.tanh(nn.Dense(5, name="hidden")(x)))

    model = host(
        {
            "class": lambda _, x: lift(Mlp)(name="mlp")(x),
            "function": lambda _, x: lift(lambda module, x: module(x))(Mlp(name="mlp"), x),
            "method": lambda _, x: Decorated(name="mlp")(x),
        }[target]
    )
    loss = lambda params: energy(model.apply({"params": {"mlp": params}}, X))
    _, taps = jax.jit(jaxtap.grad_with_taps(loss))(MLP["params"])
    assert list(taps.adjoints) == ["Host/mlp/hidden", "Host/mlp/out", "Host/mlp", "Host"]
    assert_taps(taps, mlp_answer())


@pytest.mark.parametrize("lift", [nn.jit, nn.remat])
def test_instances_of_one_lifted_class_keep_their_own_names(lift):
    lifted = lift(Mlp)
    model = host(lambda _, x: lifted(name="b")(lifted(name="a")(x)))
    variables = {"params": {"a": row(0), "b": row(1)}}
    model.apply(variables, X)
    y, taps = jaxtap.transform(model.apply, where="out")(variables, X)
    assert_close(dict(taps.intermediates), {"Host/a/out": Mlp().apply(MLP, X), "Host/b/out": y})


@gradients
@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"check_constancy_invariants": False}], ids=str)
def test_each_layer_of_a_scanned_stack_is_a_row(gradient, options):
    scanned = nn.scan(nn.remat(Step), variable_axes={"params": 0}, split_rngs={"params": True}, length=2, **options)
    model = host(lambda _, x: scanned(name="layers")(x, None)[0])
    loss = lambda params: energy(model.apply({"params": {"layers": params}}, X))
    grads, taps = jax.jit(gradient(loss, where=nn.Dense))(STACKED)
    order = slice(None, None, -1 if options.get("reverse") else 1)
    first, second = [row(0), row(1)][order]
    expected = zeros_added(lambda p: energy(probed_mlp(p, second, probed_mlp(p, first, X))))
    assert list(taps.adjoints) == ["Host/layers/hidden", "Host/layers/out"]
    assert_taps(taps, jax.tree.map(lambda rows: rows[order], expected))
    assert_close(grads, jax.jit(jax.grad(loss))(STACKED))


def test_an_lstms_state_and_its_adjoint_at_every_step():
    cell = nn.OptimizedLSTMCell(2)
    model = nn.RNN(cell, time_major=True)
    variables = jax.jit(model.init)(jax.random.key(0), XS)

    def probed(probe):
        state, total = (jnp.zeros((2, 2)),) * 2, 0
        for x in XS:
            state, y = cell.apply({"params": variables["params"]["cell"]}, state, x)
            state, total = probe("state", state), total + energy(y)
        return total

    values, adjoints = zeros_added(probed)
    _, taps = jax.jit(jaxtap.grad_with_taps(lambda v: energy(model.apply(v, XS))))(variables)
    assert_close((taps.carries["RNN/scan"], taps.intermediates["RNN/cell"][0]), (values["state"],) * 2)
    assert_close((taps.carry_adjoints["RNN/scan"], taps.adjoints["RNN/cell"][0]), (adjoints["state"],) * 2)


def test_a_carried_collection_is_no_part_of_the_users_carry():
    class Count(nn.Module):
        @nn.compact
        def __call__(self, carry, _):
            self.variable("state", "n").value += 1
            return {"x": 2 * carry["x"]}, None

    model = nn.scan(Count, variable_carry="state", length=2)()
    (_, state), taps = jaxtap.transform(model.apply)({"state": {"n": 0}}, {"x": X}, None, mutable="state")
    assert state["state"]["n"] == 2
    assert_close(list(taps.carries.values()), [{"x": np.stack([2 * X, 4 * X])}])


def test_a_lifted_while_loop_shows_the_users_carry():
    def body(self, x):
        step = lambda module, c: {"i": c["i"] + 1, "x": module(c["x"])}
        return nn.while_loop(lambda _, c: c["i"] < 2, step, Mlp(name="mlp"), {"i": 0, "x": x})["x"]

    _, taps = jaxtap.transform(host(body).apply, max_steps=2)({"params": {"mlp": MLP["params"]}}, X)
    rows = np.stack([Mlp().apply(MLP, X), Mlp().apply(MLP, Mlp().apply(MLP, X))])
    assert_close(
        (taps.carries["Host/while"], taps.intermediates["Host/mlp"]), ({"i": np.array([1, 2]), "x": rows}, rows)
    )


def test_a_lifted_cond_says_which_module_ran():
    branch = lambda name: lambda module, x: Mlp(name=name, parent=module)(x)
    model = host(lambda self, x: nn.cond(x.sum() < 99, branch("a"), branch("b"), self, x))
    y, taps = jaxtap.transform(model.apply, where=Mlp)({"params": {"a": row(0), "b": row(1)}}, X)
    assert_close(dict(taps.intermediates), {"Host/a": y, "Host/b": 0 * y})
    assert_close(dict(taps.ran), {"Host/a": True, "Host/b": False})


class Tied(nn.Module):
    def setup(self):
        self.embed = nn.Embed(4, 3)
        self.layers = [Mlp()]

    def encode(self, tokens):
        return self.layers[0](self.embed(tokens))

    def __call__(self, tokens):
        return self.embed.attend(self.encode(tokens))


def test_setup_names_entry_methods_and_helpers():
    variables, tokens = {"params": {"embed": {"embedding": XS[:, 0]}, "layers_0": MLP["params"]}}, jnp.array([3, 1])
    _, taps = jaxtap.transform(Tied(name="lm").apply, where=[nn.Embed, Mlp, Tied])(variables, tokens)
    hidden = Mlp().apply(MLP, XS[tokens, 0])
    assert list(taps.intermediates) == ["lm/embed", "lm/layers_0", "lm/embed.attend", "lm"]
    assert_close(taps.intermediates["embed.attend"], hidden @ XS[:, 0].T)
    _, taps = jaxtap.transform(Tied().apply, where=Mlp)(variables, tokens, method="encode")
    assert_close(dict(taps.intermediates), {"Tied.encode/layers_0": hidden})


def test_a_shared_module_takes_its_first_path():
    class User(nn.Module):
        shared: nn.Module

        def __call__(self, x):
            return self.shared(x)

    def body(_, x):
        mlp = Mlp(name="mlp")
        return User(mlp, name="user")(mlp(x))

    y, taps = jaxtap.transform(host(body).apply, where=Mlp)({"params": {"mlp": MLP["params"]}}, X)
    assert [path.split("/")[-1].split("#")[0] for path in taps.intermediates] == ["mlp", "mlp"]
    assert_close(list(taps.intermediates.values()), [Mlp().apply(MLP, X), y])


def test_a_bound_module_can_be_the_function():
    y, taps = jaxtap.transform(Mlp().bind(MLP))(X)
    assert list(taps.intermediates) == ["Mlp/hidden", "Mlp/out", "Mlp"]
    assert_close(y, Mlp().apply(MLP, X))


def test_initialisation_draws_the_same_parameters_and_dropout_the_same_mask():
    model = host(lambda _, x: nn.Dropout(0.5, deterministic=False)(nn.Dense(2)(x)))
    keys = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    found, taps = jax.jit(jaxtap.transform(model.init_with_output))(keys, X)
    expected = jax.jit(model.init_with_output)(keys, X)
    assert_close((found, taps.intermediates["Dropout_0"]), (expected, expected[0]))


def test_the_result_of_a_module_keeps_its_containers_and_python_values():
    model = host(lambda _, x: {"y": [2 * x, None], "label": "text", "size": x.shape[0]})
    y, taps = jaxtap.transform(lambda x: jnp.ones(model.apply({}, x)["size"]))(X)
    found = taps.intermediates["Host"]
    assert (y.shape, found["size"], set(found)) == ((2,), 2, {"y", "label", "size"})
    assert_close(found["y"], [2 * X, None])


def test_taps_of_a_module_that_returns_a_string_can_leave_jit():
    model = host(lambda _, x: (2 * x, "text"))
    _, taps = jax.jit(jaxtap.transform(lambda x: model.apply({}, x)[0]))(X)
    assert_close(taps.intermediates["Host"][0], 2 * X)


def test_a_train_state_goes_through_an_unmodified_step():
    @jax.jit
    def step(state, x):
        return state.apply_gradients(grads=jax.grad(lambda p: energy(state.apply_fn(p, x)))(state.params))

    state = TrainState.create(apply_fn=Mlp().apply, params=MLP, tx=optax.adam(0.1))
    expected = step(state, X)
    found, taps = jaxtap.transform(step)(state, X)
    assert_close(found, expected)
    assert_taps(taps, mlp_answer())


def test_a_users_interceptor_still_applies():
    def doubled(method, args, kwargs, context):
        return method(*args, **kwargs) * (2 if context.module.name == "out" else 1)

    def loss(variables):
        with nn.intercept_methods(doubled):
            return mlp_loss(variables, X)

    value, taps = jaxtap.transform(loss)(MLP)
    assert_close((value, taps.intermediates["Mlp"]), (loss(MLP), 2 * Mlp().apply(MLP, X)))


def test_paths_do_not_need_flaxs_named_calls():
    with nn.override_named_call(False):
        _, taps = jaxtap.transform(Mlp().apply)(MLP, X)
    assert list(taps.intermediates) == ["Mlp/hidden", "Mlp/out", "Mlp"]


def test_a_stack_under_remat_scan_has_an_axis_for_each_level():
    model = host(lambda _, x: nn.remat_scan(Mlp, lengths=(1, 2))(name="layers")(x))
    variables = {"params": {"layers": jax.tree.map(lambda p: p[None], STACKED)}}
    _, taps = jax.jit(jaxtap.grad_with_taps(lambda v: energy(model.apply(v, X)), where=nn.Dense))(variables)
    assert_taps(taps, stack([zeros_added(lambda p: energy(probed_mlp(p, row(1), probed_mlp(p, row(0), X))))]))


def test_a_module_that_returns_its_argument_returns_that_object():
    def is_same(x):
        return nn.Dropout(0.5, deterministic=True).apply({}, x) is x

    result, taps = jaxtap.transform(is_same)(ONE_THREE_TWO)
    assert result is True
    np.testing.assert_array_equal(taps.intermediates["Dropout"], ONE_THREE_TWO)
