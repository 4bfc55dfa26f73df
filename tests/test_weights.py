"""`weights` and `weight_adjoints`. The answers are the models' own arrays, and what `jax.grad` gives for them."""

import dataclasses
import functools
import types
from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from flax import nnx
from jax.sharding import PartitionSpec as P
from models import MLP, XS, Mlp, X, assert_close, checking_leaks, energy, mlp_loss, normal
from nnx_models import Affine, Pair

import jaxtap

BOTH = ("weights", "weight_adjoints")


def by_own_gradient(loss, *args, **options):
    return jaxtap.transform(jax.jit(jax.grad(loss)), capture=BOTH, **options)(*args)[1]


def by_gradient_call(loss, *args, **options):
    return jaxtap.grad_with_taps(loss, capture=BOTH, **options)(*args)[1]


ways = pytest.mark.parametrize("capture", [by_own_gradient, by_gradient_call])


@ways
def test_a_linen_module_has_its_own_parameters_and_not_its_submodules(capture):
    with checking_leaks():
        taps = capture(mlp_loss, MLP, X)
    gradient = jax.grad(mlp_loss)(MLP, X)["params"]
    assert_close(dict(taps.weights), {f"Mlp/{name}": own for name, own in MLP["params"].items()})
    assert_close(dict(taps.weight_adjoints), {f"Mlp/{name}": own for name, own in gradient.items()})
    assert not taps.skipped


def test_weights_are_captured_only_on_request():
    _, taps = jaxtap.grad_with_taps(mlp_loss)(MLP, X)
    assert taps.adjoints
    assert not taps.weights
    assert not taps.weight_adjoints


class Odd(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        pair = self.param("pair", lambda key: {"scale": normal(1, 3), "shift": normal(2, 3)})
        boxed = self.param("boxed", nn.with_partitioning(nn.initializers.normal(), (None,)), (3,))
        x = nn.BatchNorm(use_running_average=True, name="norm")(x * pair["scale"] + pair["shift"])
        return jnp.sin(x * boxed), None


@ways
def test_each_scanned_layer_has_a_row_with_dicts_and_boxes_and_without_statistics(capture):
    axes, metadata = {"params": 0, "batch_stats": 0}, {nn.PARTITION_NAME: None}
    model = nn.scan(nn.remat(Odd), axes, split_rngs={"params": True}, length=4, metadata_params=metadata)(name="odd")
    variables = model.init(jax.random.key(0), X, None)
    loss = lambda params: energy(model.apply({**variables, "params": params}, X, None)[0])
    taps = capture(loss, variables["params"])
    for found, expected in (
        (taps.weights, variables["params"]),
        (taps.weight_adjoints, jax.grad(loss)(variables["params"])),
    ):
        expected = nn.unbox(expected)
        assert_close(dict(found), {"odd/norm": expected.pop("norm"), "odd": expected})


class Tied(nn.Module):
    def setup(self):
        self.embed, self.positions = nn.Embed(5, 3), Positions()

    def __call__(self, tokens):
        return self.embed.attend(jnp.tanh(self.embed(tokens) + self.positions()))


class Positions(nn.Module):
    @nn.compact
    def __call__(self):
        return self.param("table", nn.initializers.normal(), (2, 3))


@ways
def test_each_call_gets_its_share_of_a_tied_weight_and_a_returned_weight_gets_all(capture):
    tokens = jnp.array([1, 4])
    params = Tied().init(jax.random.key(0), tokens)["params"]
    taps = capture(lambda params: energy(Tied().apply({"params": params}, tokens)), params)
    by_hand = lambda first, table, last: energy(jnp.tanh(first[tokens] + table) @ last.T)
    embedding = params["embed"]["embedding"]
    first, table, last = jax.grad(by_hand, (0, 1, 2))(embedding, params["positions"]["table"], embedding)
    expected = {"embed": {"embedding": first}, "positions": {"table": table}, "embed.attend": {"embedding": last}}
    assert_close(dict(taps.weight_adjoints), {f"Tied/{name}": value for name, value in expected.items()})


@ways
def test_a_use_outside_the_call_is_not_counted(capture):
    taps = capture(lambda model: energy(model(X)) + (model.w[...] ** 2).sum(), Affine(0))
    assert_close(taps.weight_adjoints["Affine"]["w"], jax.grad(lambda m: energy(m(X)))(Affine(0)).w[...])


@ways
def test_the_steps_of_a_recurrence_sum_to_the_gradient(capture):
    loss = lambda cell: energy(jax.lax.scan(lambda h, x: (jnp.tanh(cell(h) + x), None), X, XS)[0])
    rows = capture(loss, Affine(0)).weight_adjoints["Affine"]["w"]
    assert rows.shape == (4, 3, 3)
    assert_close(rows.sum(0), jax.grad(loss)(Affine(0)).w[...])


class Mixed(nnx.Module):
    def __init__(self):
        self.scales = nnx.List([nnx.Param(normal(0, 3)), nnx.Param(normal(1, 3))])
        self.count, self.inner = nnx.BatchStat(jnp.ones(3)), Affine(2)

    def __call__(self, x):
        return self.inner(x * self.scales[0][...]) * self.scales[1][...] * self.count[...]


def test_nnx_parameters_in_containers_are_nested():
    gradient, taps = jaxtap.grad_with_taps(lambda model: energy(model(X)), where=Mixed, capture=BOTH)(Mixed())
    expected = nnx.to_pure_dict(nnx.grad(lambda model: energy(model(X)))(Mixed()))
    assert_close(nnx.to_pure_dict(gradient), expected)
    assert_close(dict(taps.weight_adjoints), {"Mixed": {"scales": expected["scales"]}})


@ways
def test_haiku(capture):
    model = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([4, 2], activation=jnp.tanh)(x)))
    params, loss = model.init(jax.random.key(0), X), lambda params: energy(model.apply(params, X))
    taps = capture(loss, params)
    for found, expected in (taps.weights, params), (taps.weight_adjoints, jax.grad(loss)(params)):
        assert_close(dict(found), {name.replace("~/", ""): own for name, own in expected.items()})


def test_equinox_under_vmap_and_for_each_example():
    model = eqx.nn.MLP(3, 2, 4, 1, jnp.tanh, key=jax.random.key(0))
    batch = eqx.filter_grad(lambda model: energy(jax.vmap(model)(X)))
    each = eqx.filter_vmap(eqx.filter_grad(lambda model, x: energy(model(x))), in_axes=(None, 0))
    for fn, args in (batch, [model]), (each, [model, X]):
        _, taps = jaxtap.transform(eqx.filter_jit(fn), capture=BOTH)(*args)
        for found, expected in (taps.weights, model), (taps.weight_adjoints, fn(*args)):
            layers = enumerate(expected.layers)
            assert_close(dict(found), {f"MLP/layers/{i}": {"weight": a.weight, "bias": a.bias} for i, a in layers})


def test_frozen_weights_get_adjoints_from_the_gradient_calls_and_are_skipped_otherwise():
    frozen = lambda x: mlp_loss(MLP, x)
    assert_close(by_gradient_call(frozen, X).weight_adjoints["out"], jax.grad(mlp_loss)(MLP, X)["params"]["out"])
    with pytest.warns(jaxtap.JaxtapWarning, match="frozen"):
        assert "weight_adjoints" in by_own_gradient(frozen, X).skipped["out"]


class Baking(Affine):
    def __call__(self, x):
        return jax.jit(lambda x: x @ self.w[...])(x)


def _numpy_weights():
    params = jax.tree.map(np.asarray, MLP)
    return lambda x: Mlp().apply(params, x)


def _ref_weights():
    with nnx.var_defaults(ref=True):
        return Affine(0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Baking(0),
        _numpy_weights,
        _ref_weights,
        lambda: lambda x: Mlp().init_with_output(jax.random.key(0), x)[0],
    ],
    ids=["constant_of_a_jit", "numpy", "ref", "init"],
)
def test_weights_whose_uses_cannot_be_followed_never_get_a_false_zero(make):
    model = make()
    taps = by_gradient_call(lambda x: energy(model(x)), X)
    assert jax.tree.leaves(taps.weights)
    assert not jax.tree.leaves(taps.weight_adjoints)
    assert all("cannot be followed" in taps.skipped[path]["weight_adjoints"] for path in taps.weights)


@pytest.mark.parametrize("is_gradient_outside", [False, True])
def test_streams(is_gradient_outside):
    events, model = [], Pair(10, 2)
    loss = lambda model: energy(jax.lax.scan(lambda x, pair: (pair(x), None), X, model)[0])
    stream = lambda fn: jaxtap.stream(fn, events.append, where="first", capture=BOTH)
    (jax.grad(stream(loss)) if is_gradient_outside else stream(jax.grad(loss)))(model)
    jax.effects_barrier()
    rows = {"weights": model.first.w[...], "weight_adjoints": jax.grad(loss)(model).first.w[...]}
    assert len(events) == 4
    assert_close([event.value["w"] for event in events], [rows[event.kind][event.step] for event in events])


def test_a_backward_rule_decides_the_weight_adjoints():
    def doubled(call, adjoint):
        inputs, weights = call.pullback(adjoint)
        return inputs, jax.tree.map(lambda leaf: 2 * leaf, weights)

    taps = by_gradient_call(jaxtap.patch(mlp_loss, backward={"out": doubled}), MLP, X)
    assert_close(taps.weight_adjoints["out"]["kernel"], 2 * jax.grad(mlp_loss)(MLP, X)["params"]["out"]["kernel"])


def test_weights_are_printed_logged_compared_and_saved(tmp_path):
    taps = by_gradient_call(mlp_loss, MLP, X, reduce=jaxtap.rms)
    size = float(np.sqrt(np.mean(np.square(MLP["params"]["out"]["kernel"]))))
    assert taps.scalars()["weights/Mlp/out/kernel"] == pytest.approx(size)
    assert any("[weights/kernel]" in line and f"{size:.3g}" in line for line in str(taps).splitlines())
    jaxtap.save(tmp_path / "taps", taps)
    assert jaxtap.load(tmp_path / "taps").scalars() == taps.scalars()
    changed = {"params": MLP["params"] | {"out": jax.tree.map(lambda w: 2 * w, MLP["params"]["out"])}}
    first = jaxtap.compare(by_gradient_call(mlp_loss, changed, X, reduce=jaxtap.rms), taps).differences[0]
    assert (first.attribute, first.path) == ("weights", "Mlp/out")


def without_weight_adjoints(call, adjoint):
    return call.pullback(adjoint)[0], None


class Scaled(nn.Module):
    factor: jax.Array

    def __call__(self, x):
        return x * self.factor


class Derived(nn.Module):
    """Its calls read only what `setup` has made of its weights."""

    transform: Callable = jnp.exp

    def setup(self):
        self.decay = -self.transform(self.param("log_decay", nn.initializers.normal(), (3,)))
        self.inner = Scaled(2 * self.param("half", nn.initializers.ones, (3,)))

    def __call__(self, x):
        return jnp.sin(x * self.decay)

    def scale(self, x):
        return self.inner(x)


def derived_loss(model, method):
    variables = model.init(jax.random.key(0), X)
    return (lambda variables: energy(model.apply(variables, X, method=method))), variables


@ways
def test_each_call_gets_its_share_of_a_weight_that_setup_has_transformed(capture):
    loss, variables = derived_loss(Derived(), lambda model, x: model.scale(model(model(x))))
    weights = variables["params"]

    def by_hand(first, second, half):
        return energy(jnp.sin(jnp.sin(X * -jnp.exp(first)) * -jnp.exp(second)) * 2 * half)

    first, second, half = jax.grad(by_hand, (0, 1, 2))(weights["log_decay"], weights["log_decay"], weights["half"])
    found = capture(loss, variables).weight_adjoints
    assert_close([found[f"Derived#{call}"]["log_decay"] for call in (0, 1)], [first, second])
    assert_close(found["Derived.scale"]["half"], half)


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: jax.Array

    def apply(self, x):
        return x * self.scale


def in_circle(scale):
    holder = types.SimpleNamespace(scale=scale)
    holder.itself = [holder]
    return lambda x: x * holder.scale


@pytest.mark.parametrize(
    "keep",
    [
        lambda scale: Slotted(scale).apply,
        lambda scale: functools.partial(jnp.multiply, scale),
        lambda scale: jax.jit(lambda x: x * scale),
        in_circle,
    ],
)
def test_a_transformed_weight_is_followed_into_any_object(keep):
    class Keeping(nn.Module):
        def setup(self):
            self.layer = keep(jnp.exp(self.param("w", nn.initializers.normal(), (3,))))

        def __call__(self, x):
            return self.layer(x)

    loss, variables = derived_loss(Keeping(), "__call__")
    assert_close(by_gradient_call(loss, variables).weight_adjoints["Keeping"], jax.grad(loss)(variables)["params"])


@ways
@pytest.mark.parametrize("transform", [jax.nn.relu, jax.vmap(jax.nn.softplus)], ids=["relu", "vmap of softplus"])
def test_setup_may_transform_a_weight_with_a_custom_function_of_jaxs(capture, transform):
    loss, variables = derived_loss(Derived(lambda w: transform(w + 1)), lambda model, x: model(model(x)))
    found = capture(loss, variables).weight_adjoints
    expected = jax.grad(loss)(variables)["params"]["log_decay"]
    assert_close(found["Derived#0"]["log_decay"] + found["Derived#1"]["log_decay"], expected)


def test_a_module_may_hold_a_value_of_an_earlier_trace():
    seen = []
    loss, variables = derived_loss(Derived(lambda w: (seen.append(w), jnp.exp(w))[1]), "__call__")
    expected = jax.jit(jax.grad(loss))(variables)["params"]
    assert_close(by_gradient_call(loss, variables).weight_adjoints["Derived"], expected)


@ways
def test_a_partitioned_embedding_under_a_mesh(capture):
    model, ids = (
        nn.Embed(8, 4, embedding_init=nn.with_partitioning(nn.initializers.normal(), ("d", None))),
        np.arange(4),
    )
    loss = lambda variables: energy(model.apply(variables, ids, method=lambda model, ids: model.attend(model(ids))))
    with jax.set_mesh(make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))):
        variables = model.init(jax.random.key(0), ids)
        found, expected = capture(loss, variables).weight_adjoints, jax.grad(loss)(variables)["params"]["embedding"]
    assert_close(found["Embed"]["embedding"] + found["Embed.attend"]["embedding"], expected.value)


def test_a_backward_rule_governs_a_weight_that_setup_has_transformed():
    loss, variables = derived_loss(Derived(), "__call__")
    assert jax.grad(loss)(variables)["params"]["log_decay"].all()
    frozen = jaxtap.patch(loss, backward={"Derived": without_weight_adjoints})
    assert not jax.grad(frozen)(variables)["params"]["log_decay"].any()


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (Derived(lambda w: jaxtap.tap(jnp.exp(w), "exp")), "__call__"),
        (Derived(), lambda model, x: (model.decay, jax.checkpoint(lambda x: model(x))(x))[1]),
    ],
    ids=["a site in setup", "setup outside remat"],
)
def test_a_transformed_weight_that_cannot_be_followed_is_reported(model, method):
    loss, variables = derived_loss(model, method)
    taps = by_gradient_call(loss, variables, where="Derived")
    assert "computed from it before the call" in taps.skipped["Derived"]["weight_adjoints"]
    assert taps.weight_adjoints["Derived"]["log_decay"] is None
    with pytest.raises(ValueError, match=r"'Derived'.*computed from its weights before the call"):
        jaxtap.patch(loss, backward={"Derived": without_weight_adjoints})(variables)


@ways
@pytest.mark.parametrize("around", [hk.remat, lambda layer: lambda x: hk.cond(x[0, 0] < 99, layer, jnp.sin, x)])
def test_haiku_within_its_own_transformations(capture, around):
    model = hk.without_apply_rng(
        hk.transform(lambda x: (around if not hk.running_init() else lambda layer: layer)(hk.Linear(3))(x))
    )
    params, loss = model.init(jax.random.key(0), X), lambda params: energy(model.apply(params, X))
    assert_close(capture(loss, params).weight_adjoints["linear"], jax.grad(loss)(params)["linear"])
    assert not jax.grad(jaxtap.patch(loss, backward={"linear": without_weight_adjoints}))(params)["linear"]["w"].any()


class Prior(nn.Module):
    @nn.compact
    def __call__(self, x):
        mean, scale = (self.param(name, nn.initializers.ones, (3,)) for name in ("mean", "scale"))
        return {"mean": mean, "sample": scale * x}


@ways
def test_a_weight_that_is_returned_in_a_dict_never_gets_a_false_zero(capture):
    variables = Prior().init(jax.random.key(0), X)
    loss = lambda variables: sum(map(energy, Prior().apply(variables, X).values()))
    taps = capture(loss, variables)
    assert_close(taps.weight_adjoints["Prior"], {"mean": None, "scale": jax.grad(loss)(variables)["params"]["scale"]})
    assert "returned in a list or dict" in taps.skipped["Prior"]["weight_adjoints"]


class TiedHead(nnx.Module):
    def __init__(self, around):
        self.embed, self.around = nnx.Embed(5, 3, rngs=nnx.Rngs(0)), around

    def __call__(self, tokens):
        return jnp.tanh(self.around(self.embed)(tokens)) @ self.embed.embedding[...].T


@ways
@pytest.mark.parametrize("around", [lambda f: f, lambda f: jax.vmap(lambda x: f(x))], ids=["bare", "vmap"])
def test_a_weight_that_is_read_from_a_submodule_is_an_entry_of_the_reader(capture, around):
    model, tokens = TiedHead(around), jnp.array([1, 4])
    table = model.embed.embedding[...]
    first, last = jax.grad(lambda first, last: energy(jnp.tanh(first[tokens]) @ last.T), (0, 1))(table, table)
    taps = capture(lambda model: energy(model(tokens)), model)
    assert_close(
        dict(taps.weight_adjoints), {"TiedHead/embed": {"embedding": first}, "TiedHead": {"embed/embedding": last}}
    )
    assert_close(taps.weights["TiedHead"], {"embed/embedding": table})
    assert not taps.skipped


class Decay(nn.Module):
    def setup(self):
        self.rate = jnp.exp(self.param("log_rate", nn.initializers.normal(), (3,)))

    def __call__(self, x):
        return x * self.rate


class TiedInSetup(nn.Module):
    def setup(self):
        self.embed, self.decay = nn.Embed(5, 3), Decay()
        self.head = self.embed.embedding.T

    def __call__(self, tokens):
        return self.decay(self.embed(tokens)) @ self.head


@ways
def test_setup_may_read_a_submodules_weight_and_a_submodules_setup_is_no_use_of_its_parents(capture):
    tokens = jnp.array([1, 4])
    variables = TiedInSetup().init(jax.random.key(0), tokens)
    table, log_rate = variables["params"]["embed"]["embedding"], variables["params"]["decay"]["log_rate"]
    by_hand = lambda first, log_rate, last: energy(first[tokens] * jnp.exp(log_rate) @ last.T)
    first, log_rate, last = jax.grad(by_hand, (0, 1, 2))(table, log_rate, table)
    taps = capture(lambda variables: energy(TiedInSetup().apply(variables, tokens)), variables)
    expected = {"/embed": {"embedding": first}, "/decay": {"log_rate": log_rate}, "": {"embed/embedding": last}}
    assert_close(dict(taps.weight_adjoints), {f"TiedInSetup{path}": value for path, value in expected.items()})


@ways
def test_a_wrapper_has_the_gradient_of_the_weight_that_it_normalizes(capture):
    model = nn.WeightNorm(nn.Dense(2))
    variables, loss = model.init(jax.random.key(0), X), lambda variables: energy(model.apply(variables, X))
    gradient, taps = jax.grad(loss)(variables)["params"], capture(loss, variables)
    layer = gradient.pop("layer_instance")
    assert_close(taps.weight_adjoints["WeightNorm"], gradient | {"layer_instance/kernel": layer["kernel"]})
    assert_close(taps.weight_adjoints["layer_instance"], {"kernel": None, "bias": layer["bias"]})
    assert "of that module" in taps.skipped["layer_instance"]["weight_adjoints"]


class Adapted(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False, use_scale=False, use_bias=False)(x)
        return jnp.sin(x @ self.variable("lora", "a", normal, 0, 3, 3).value)


def adapted_loss(around=lambda model: model):
    model = around(Adapted)(name="adapted")
    variables = model.init(jax.random.key(0), X)
    return (lambda lora: energy(model.apply(variables | {"lora": lora}, X, mutable="batch_stats")[0])), variables[
        "lora"
    ]


@ways
@pytest.mark.parametrize("around", [lambda model: model, nn.remat, nn.jit], ids=["bare", "remat", "jit"])
def test_a_variable_of_any_collection_is_a_weight_if_it_is_differentiated(capture, around):
    loss, lora = adapted_loss(around)
    taps = capture(loss, lora)
    assert_close(dict(taps.weights), {"adapted": lora})
    assert_close(dict(taps.weight_adjoints), {"adapted": jax.grad(loss)(lora)})
    assert not jaxtap.transform(loss, capture=["weights", "intermediates"])(lora)[1].weights


@pytest.mark.parametrize("is_gradient_outside", [False, True])
def test_a_stream_sends_the_adjoint_of_an_adapter_and_none_of_a_statistic(is_gradient_outside):
    (loss, lora), events = adapted_loss(), []
    stream = lambda fn: jaxtap.stream(fn, events.append, capture="weight_adjoints")
    (jax.grad(stream(loss)) if is_gradient_outside else stream(jax.grad(loss)))(lora)
    jax.effects_barrier()
    found = {event.path: event.value for event in events if event.kind == "weight_adjoints"}
    assert_close(found, {"adapted": jax.grad(loss)(lora)})


def test_an_nnx_variable_of_any_class_is_a_weight_if_it_is_differentiated():
    step = nnx.grad(lambda model: energy(model(X)), argnums=nnx.DiffState(0, nnx.BatchStat))
    with pytest.warns(jaxtap.JaxtapWarning, match="frozen"):
        gradient, taps = jaxtap.transform(step, capture=BOTH)(Mixed())
    assert_close(taps.weight_adjoints["Mixed"]["count"], gradient["count"][...])


@ways
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("kernel_spec", [P(), P(None, "model")], ids=["replicated", "split"])
def test_the_rows_of_a_weight_under_shard_map_sum_to_its_gradient(capture, check_vma, kernel_spec):
    mesh = make_mesh((2, 2), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    apply = lambda kernel, x: nn.Dense(kernel.shape[1], False).apply({"params": {"kernel": kernel}}, x)
    out_specs = P("data", "model") if kernel_spec != P() else P("data")
    mapped = jax.shard_map(
        apply, mesh=mesh, in_specs=(kernel_spec, P("data")), out_specs=out_specs, check_vma=check_vma
    )
    loss, kernel = lambda kernel: energy(mapped(kernel, normal(0, 4, 3))), normal(1, 3, 2)
    rows = np.asarray(capture(loss, kernel).weight_adjoints["Dense"]["kernel"])
    found = rows.sum(0) if kernel_spec == P() else np.concatenate(rows.reshape(2, 2, 3, 1).sum(0), axis=1)
    assert_close(found, jax.jit(jax.grad(loss))(kernel))


@ways
def test_a_method_that_returns_nothing_has_the_weights_that_it_uses(capture):
    class Penalized(Affine):
        def penalize(self, losses):
            losses.append(energy(self.w[...]))

        def describe(self):
            return self.w.shape

    def loss(model):
        losses = []
        model.penalize(losses)
        model.describe()
        return losses[0]

    taps = capture(loss, Penalized(0))
    assert_close(dict(taps.weight_adjoints), {"Penalized.penalize": {"w": jax.grad(loss)(Penalized(0)).w[...]}})


def total(tree):
    return sum(leaf.sum() for leaf in jax.tree.leaves(tree))


def _haiku_head_with_an_outer_embedding():
    class Head(hk.Module):
        def __init__(self, embed):
            super().__init__()
            self.embed = embed

        def __call__(self, x):
            return self.embed(jnp.array([0, 1])) @ self.embed.embeddings.T

    model = hk.transform(lambda: Head(hk.Embed(5, 4))(X))
    return lambda params: energy(model.apply(params, None)), model.init(jax.random.key(0))


def _haiku_layer_stack():
    model = hk.transform(lambda: hk.layer_stack(2)(lambda x: hk.Linear(3)(x))(X))
    return lambda params: energy(model.apply(params, None)), model.init(jax.random.key(0))


def _linen_head_with_a_sibling():
    class Head(nn.Module):
        embed: nn.Module

        def __call__(self, x):
            return x @ self.embed.embedding.T

    class Net(nn.Module):
        def setup(self):
            self.embed = nn.Embed(5, 4)
            self.head = Head(self.embed)

    run = lambda net: net.head(net.embed(jnp.array([0, 1])))
    return lambda variables: energy(Net().apply(variables, method=run)), Net().init(jax.random.key(0), method=run)


def _linen_hypernetwork():
    class Hyper(nn.Module):
        @nn.compact
        def __call__(self, x):
            kernel = nn.Dense(3)(jnp.eye(3))
            return nn.Dense(3, False, parent=None).apply({"params": {"kernel": kernel}}, x)

    return lambda variables: energy(Hyper().apply(variables, X)), Hyper().init(jax.random.key(0), X)


def _nnx_head_that_is_given_a_module():
    class Head(nnx.Module):
        def __call__(self, x, layer):
            return x @ layer.w[...].T

    return lambda layer: energy(Head()(layer(X), layer)), Affine(0)


def _equinox_shared():
    class Tying(eqx.Module):
        tied: eqx.nn.Shared

        def __call__(self, token):
            embed, head = self.tied()
            return head(embed(token))

    layers = eqx.nn.Embedding(5, 4, key=jax.random.key(0)), eqx.nn.Linear(4, 5, key=jax.random.key(1))
    model = Tying(eqx.nn.Shared(layers, lambda layers: layers[1].weight, lambda layers: layers[0].weight))
    return lambda model: energy(model(jnp.array(1))), model


@pytest.mark.parametrize(
    "make",
    [
        _haiku_head_with_an_outer_embedding,
        _haiku_layer_stack,
        _linen_head_with_a_sibling,
        _linen_hypernetwork,
        _nnx_head_that_is_given_a_module,
        _equinox_shared,
    ],
)
def test_weights_that_cross_between_modules_count_once(make):
    loss, weights = make()
    taps = jaxtap.transform(eqx.filter_grad(loss), capture=BOTH)(weights)[1]
    assert_close(total(taps.weight_adjoints), total(eqx.filter_grad(loss)(weights)), tol=1e-4)
    assert bool(taps.skipped) == (make is _linen_hypernetwork)


def test_a_wrapper_that_overwrites_its_weight_and_is_called_twice_counts_it_once():
    make = lambda: nnx.SpectralNorm(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    step = nnx.grad(lambda model: energy(model(X)) - jnp.sin(model(X + 1)).sum())
    taps = jaxtap.transform(step, capture=BOTH)(make())[1]
    assert_close(total(taps.weight_adjoints), total(step(make())), tol=1e-4)


def test_two_steps_in_one_function_each_have_their_weight_adjoints():
    def step(params):
        return jax.tree.map(lambda weight, grad: weight - 0.1 * grad, params, jax.grad(mlp_loss)(params, X))

    taps = jaxtap.transform(lambda params: step(step(params)), capture=BOTH)(MLP)[1]
    assert_close(taps.weight_adjoints["Mlp#1/out"], jax.grad(mlp_loss)(step(MLP), X)["params"]["out"])
    assert not taps.skipped


def test_a_statistic_that_an_earlier_call_has_computed_is_no_weight():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            dense, norm = nn.Dense(3), nn.BatchNorm()
            return norm(norm(dense(x), use_running_average=False), use_running_average=True)

    variables = Twice().init(jax.random.key(0), X)
    loss = lambda params: energy(Twice().apply(variables | {"params": params}, X, mutable="batch_stats")[0])
    taps = by_own_gradient(loss, variables["params"])
    assert sorted(taps.weights["BatchNorm_0#1"]) == ["bias", "scale"]
