"""`gradients` and `updates`, against the arrays that each step itself hands to its optimizer and gets back."""

import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from devices import first_devices, make_mesh
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P
from optax import apply_updates

import jaxtap

BOTH = ["gradients", "updates"]
X = np.linspace(-1, 2, 12, dtype=np.float32).reshape(4, 3)
ADAM, MOMENTUM = optax.adam(0.1), optax.sgd(0.1, momentum=0.9, nesterov=True)


def same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert one.shape == other.shape
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6)


def filled(shapes):
    """Random arrays, which takes no compilation."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda each: np.asarray(rng.normal(0, 0.5, each.shape), each.dtype), shapes)


def weights_of(model, *args):
    return filled(jax.eval_shape(model.init, jax.random.key(0), *(args or [X]))["params"])


def captured(step, *args, **options):
    return jaxtap.transform(jax.jit(step), **{"capture": BOTH, **options})(*args)


def by_name(values):
    return {path.rpartition("/")[2]: value for path, value in values.items()}


def check(step, *args, pick=lambda tree: tree, **options):
    """`step` returns the gradients and the updates, and `pick` arranges them by the names of the modules."""
    (gradients, updates, *_), taps = captured(step, *args, **options)
    same(by_name(taps.gradients), pick(gradients))
    same(by_name(taps.updates), pick(updates))
    assert not taps.skipped
    return taps


class Scale(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * self.param("gain", nn.initializers.ones, ()) + self.param("shift", nn.initializers.ones, ())


class Net(nn.Module):
    """Its weights have equal shapes, and some are scalars, so no shape tells one from another."""

    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, x):
        x = jnp.tanh(nn.Dense(3, name="a", dtype=self.dtype)(x))
        return Scale(name="scale")(nn.Dense(3, name="b", dtype=self.dtype)(x))


W = weights_of(Net())


def loss_of(model):
    return lambda weights, x=X: jnp.sum(model.apply({"params": weights}, x) ** 2)


loss = loss_of(Net())


def update(weights, gradients, optimizer=MOMENTUM, add=apply_updates):
    updates, state = optimizer.update(gradients, optimizer.init(weights), weights)
    return gradients, updates, add(weights, updates), state


def step(weights, x=X, *, loss=loss, **options):
    return update(weights, jax.grad(loss)(weights, x), **options)


def own_transformation():
    def update_fn(gradients, state, params=None):
        return jax.tree.map(lambda g: -0.1 * jnp.tanh(g), gradients), state

    return optax.GradientTransformation(lambda _: (), update_fn)


LABELS = {"a": "frozen", "b": "adam", "scale": "sgd"}
OPTIMIZERS = {
    "chain": optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(optax.linear_schedule(0.1, 0, 9))),
    "multi_transform": optax.multi_transform(
        {"frozen": optax.set_to_zero(), "adam": ADAM, "sgd": optax.sgd(1)}, LABELS
    ),
    "masked": optax.masked(ADAM, {"a": False, "b": True, "scale": False}),
    "MultiSteps": optax.MultiSteps(ADAM, 1),
    "apply_if_finite": optax.apply_if_finite(ADAM, 2),
    "inject_hyperparams": optax.inject_hyperparams(optax.sgd)(0.3),
    "flatten": optax.flatten(optax.lion(0.1)),
    "own": own_transformation(),
    "jitted": optax.GradientTransformation(ADAM.init, jax.jit(ADAM.update)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optax_optimizers(name):
    check(functools.partial(step, optimizer=OPTIMIZERS[name]), W)


@pytest.mark.parametrize("add", [eqx.apply_updates, jax.jit(apply_updates), lambda w, u: jax.tree.map(jnp.add, u, w)])
def test_ways_to_add_the_update(add):
    check(functools.partial(step, add=add, optimizer=optax.sgd(0.1)), W)


def test_the_update_is_what_is_added_if_the_step_scales_it():
    def by_hand(weights):
        add = lambda weights, updates: jax.tree.map(lambda w, u: w - 0.25 * u, weights, updates)
        gradients, directions, *_ = step(weights, optimizer=optax.scale_by_rms(), add=add)
        return gradients, jax.tree.map(lambda u: -0.25 * u, directions)

    check(by_hand, W)


def clip_by_hand(gradients):
    norm = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(gradients)))
    return jax.tree.map(lambda g: g * jnp.minimum(1, 0.1 / norm), gradients)


@pytest.mark.parametrize("clip", [clip_by_hand, lambda g: optax.clip_by_global_norm(0.1).update(g, None)[0]])
def test_clipping_outside_the_optimizer_comes_before_the_gradient(clip):
    optimizer = optax.multi_transform({"frozen": optax.set_to_zero(), "adam": ADAM, "sgd": optax.sgd(1)}, LABELS)
    check(lambda weights: update(weights, clip(jax.grad(loss)(weights)), optimizer), W)


def test_gradients_that_are_clipped_for_each_example():
    def private_step(weights):
        leaves, structure = jax.tree.flatten(jax.vmap(jax.grad(loss), (None, 0))(weights, X))
        clipped, _ = optax.per_example_global_norm_clip(leaves, 0.1)
        return update(weights, structure.unflatten(clipped), optax.adamw(0.1))

    check(private_step, W)


def test_transformations_that_are_chained_by_hand_are_one_optimizer():
    def chained(weights):
        gradients = jax.grad(loss)(weights)
        directions, _ = optax.scale_by_adam().update(gradients, optax.scale_by_adam().init(weights))
        return gradients, *update(weights, directions, optax.scale(-0.1))[1:]

    check(chained, W)


def test_a_train_state_that_is_an_argument():
    state = TrainState.create(apply_fn=None, params=W, tx=optax.sgd(0.5, momentum=0.9))

    def train(state):
        gradients = jax.grad(loss)(state.params)
        return gradients, jax.tree.map(lambda g: -0.5 * g, gradients), state.apply_gradients(grads=gradients)

    check(train, state)


@pytest.mark.parametrize("carries_weights", [False, True])
def test_gradients_that_a_scan_accumulates_have_no_rows(carries_weights):
    def accumulate(weights):
        def add(carry, x):
            gradients = jax.grad(loss)(carry[1] if carries_weights else weights, x)
            return (jax.tree.map(jnp.add, carry[0], gradients), carry[1]), None

        (total, _), _ = jax.lax.scan(add, (optax.tree.zeros_like(weights), weights), X.reshape(2, 2, 3))
        return update(weights, jax.tree.map(lambda g: g / 2, total))

    check(accumulate, W)


def epochs(weights):
    """As PPO does, it runs the model and then takes steps in two scans."""

    def one(carry, x):
        gradients = jax.grad(loss)(carry[0], x)
        updates, state = ADAM.update(gradients, carry[1])
        return (apply_updates(carry[0], updates), state), (gradients, updates)

    batches = Net().apply({"params": weights}, X).reshape(2, 2, 3)
    carry, rows = jax.lax.scan(lambda c, _: jax.lax.scan(one, c, batches), (weights, ADAM.init(weights)), length=3)
    return *rows, loss(carry[0])


def test_each_optimizer_step_in_a_scan_has_a_row():
    assert check(epochs, W).updates["a"]["bias"].shape == (3, 2, 3)


def test_steps_chooses_among_optimizer_steps():
    check(epochs, W, steps=[1], pick=lambda tree: jax.tree.map(lambda rows: rows[:, 1:], tree))


def test_optimizer_steps_in_a_while_loop_need_max_steps():
    def train(weights):
        return jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, step(c[1])[2]), (0, weights))

    with pytest.warns(jaxtap.JaxtapWarning, match="max_steps"):
        captured(train, W)
    expected = jax.jit(step)(W)[1]
    same(by_name(captured(train, W, max_steps=1)[1].updates), jax.tree.map(lambda u: u[None], expected))


def test_two_optimizers():
    generator, critic = nn.Dense(3, name="generator"), nn.Dense(3, name="critic")
    score = lambda c, x: critic.apply({"params": c}, x).mean() ** 2
    fake = lambda g: generator.apply({"params": g}, X)

    def train(g, c):
        of_critic = update(c, jax.grad(lambda c: score(c, X) - score(c, fake(g)))(c))
        of_generator = update(g, jax.grad(lambda g: score(of_critic[2], fake(g)))(g), optax.sgd(0.1))
        return [{"critic#0": of_critic[i], "generator#0": of_generator[i]} for i in range(2)]

    check(train, W["a"], W["b"])


def test_unrolled_steps_each_have_an_entry():
    def twice(weights):
        first = step(weights)
        return first, step(first[2])

    (first, second), taps = captured(twice, W, where="a")
    same(list(taps.updates.values()), [first[1]["a"], second[1]["a"]])
    same(list(taps.gradients.values()), [first[0]["a"], second[0]["a"]])


def test_a_target_network_has_no_update():
    def train(weights, target):
        _, updates, new, _ = update(weights, jax.grad(lambda w: loss(w) * loss(target))(weights))
        return updates, jax.tree.map(lambda t, w: t + 0.1 * (w - t), target, new)

    with pytest.warns(jaxtap.JaxtapWarning, match="no optimizer"):
        (updates, _), taps = captured(train, W, W, where="a")
    same(dict(taps.updates), {"Net#0/a": updates["a"]})
    assert list(taps.skipped) == ["Net#1/a"]


def test_a_weight_behind_stop_gradient_has_a_zero_gradient_and_still_decays():
    frozen = lambda weights, x: loss(weights | jax.lax.stop_gradient({"a": weights["a"]}), x)
    taps = check(functools.partial(step, loss=frozen, optimizer=OPTIMIZERS["chain"]), W)
    assert not taps.gradients["a"]["kernel"].any()
    assert taps.updates["a"]["kernel"].all()


def test_weights_that_the_optimizer_does_not_get_are_skipped():
    def train(weights):
        whole = lambda kernel, x: loss(weights | {"b": weights["b"] | {"kernel": kernel}}, x)
        return step(weights["b"]["kernel"], loss=whole)

    with pytest.warns(jaxtap.JaxtapWarning, match="frozen"):
        (gradient, *_), taps = captured(train, W)
    same(by_name(taps.gradients), {"b": {"kernel": gradient, "bias": None}})
    assert set(taps.skipped) == {"Net/a", "Net/b", "Net/scale"}
    assert "'bias'" in taps.skipped["Net/b"]["updates"]


def test_a_weight_that_gets_two_updates_is_skipped():
    def train(weights):
        gradients = jax.grad(loss)(weights)
        return update(update(weights, gradients)[2], gradients)

    with pytest.raises(ValueError, match="several updates"):
        captured(train, W, where="a")


class Tied(nn.Module):
    @nn.compact
    def __call__(self, x):
        embed, cell = nn.Embed(3, 3, name="embed"), nn.Dense(3, name="cell")
        hidden = cell(jnp.tanh(cell(embed(jnp.arange(3)) + x[0])))
        return embed.attend(hidden) + hidden @ embed.embedding.T


def test_a_module_has_one_entry_however_often_it_is_called():
    def pick(tree):
        return {"embed": tree["embed"], "cell#0": tree["cell"], "Tied": {"embed/embedding": tree["embed"]["embedding"]}}

    train, weights = functools.partial(step, loss=loss_of(Tied())), weights_of(Tied())
    assert "cell" in check(train, weights, pick=pick).updates
    assert list(captured(train, weights, where=["cell#0", "cell#1"])[1].updates) == ["Tied/cell#0"]
    assert list(captured(train, weights, where="cell#1")[1].updates) == ["Tied/cell#1"]


def test_weights_that_are_cast_and_resharded_before_use():
    mesh = make_mesh((3,), ("model",), (jax.sharding.AxisType.Auto,))

    def low(weights, x):
        split = lambda w: jax.lax.with_sharding_constraint(w, jax.NamedSharding(mesh, P(*["model"][: w.ndim])))
        return loss_of(Net(jnp.bfloat16))(jax.tree.map(lambda w: split(w.astype(jnp.bfloat16)), weights), x)

    taps = check(functools.partial(step, loss=low), jax.device_put(W, jax.NamedSharding(mesh, P())))
    assert taps.updates["a"]["kernel"].dtype == jnp.float32


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(3, name="dense")(x)), None


class Layers(nn.Module):
    axis: int | None = 0  # None for a recurrent cell.

    @nn.compact
    def __call__(self, x):
        variables = {"variable_broadcast": "params"} if self.axis is None else {"variable_axes": {"params": self.axis}}
        layers = nn.scan(nn.remat(Layer), **variables, split_rngs={"params": self.axis is not None}, length=3)
        return layers(name="layers")(x, None)[0]


def layered(axis):
    return functools.partial(step, loss=loss_of(Layers(axis))), weights_of(Layers(axis))


@pytest.mark.parametrize("axis", [0, 1, None])
def test_scanned_layers_have_a_row_each_and_time_steps_have_none(axis):
    check(*layered(axis), pick=lambda tree: jax.tree.map(lambda w: jnp.moveaxis(w, axis or 0, 0), tree["layers"]))


def test_a_reducer_gets_each_chosen_layer_and_its_step():
    def pick(tree):
        return jax.tree.map(lambda w: np.array([w[:, 2].max() + 2, w[:, 0].max()]), tree["layers"])

    check(*layered(1), pick=pick, reduce=lambda x, step: x.max() + step[0], steps=[2, 0])


def test_layers_that_python_cuts_from_one_array():
    def sliced(weights, x):
        for index in range(2):
            x = nn.Dense(3, name="dense").apply({"params": jax.tree.map(lambda w: w[index], weights)}, x)  # noqa: B023
        return jnp.sum(x**2)

    pick = lambda tree: {f"dense#{i}": jax.tree.map(lambda w: w[i], tree) for i in range(2)}  # noqa: B023
    check(functools.partial(step, loss=sliced), weights_of(Layers())["layers"]["dense"], pick=pick)


class NnxLayers(nnx.Module):
    def __init__(self):
        self.layers = nnx.vmap(lambda key: nnx.Linear(3, 3, rngs=nnx.Rngs(key)), out_axes=1)(
            jax.random.split(jax.random.key(0), 3)
        )

    def __call__(self, x):
        run = nnx.remat(lambda x, layer: jnp.tanh(layer(x)))
        return nnx.scan(run, in_axes=(nnx.Carry, 1), out_axes=nnx.Carry)(x, self.layers)


def test_an_nnx_optimizer_with_scanned_layers():
    @nnx.jit
    def train(model, optimizer):
        gradients = nnx.grad(lambda model: jnp.sum((model(X) - 1) ** 2))(model)
        optimizer.update(model, gradients)
        return jax.tree.map(lambda g: jnp.moveaxis(g, 1, 0), nnx.to_pure_dict(gradients))

    model = nnx.jit(NnxLayers)()
    gradients, taps = jaxtap.transform(train, capture=BOTH)(model, nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param))
    same(by_name(taps.gradients), gradients)
    same(by_name(taps.updates), jax.tree.map(lambda g: -0.5 * g, gradients))


class NnxState(nnx.Module):
    def __init__(self):
        self.model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
        self.optimizer = nnx.Optimizer(self.model, optax.sgd(0.5), wrt=nnx.Param)

    def apply_gradients(self, gradients):
        self.optimizer.update(self.model, gradients)


def test_a_method_that_only_runs_the_optimizer_has_no_entry():
    train = nnx.jit(lambda state: state.apply_gradients(nnx.grad(lambda model: model(X).sum())(state.model)))
    _, taps = jaxtap.transform(train, capture=BOTH)(NnxState())
    same(list(taps.updates.values()), [{"kernel": -0.5 * X.T @ np.ones((4, 3)), "bias": np.full(3, -2.0)}])


def test_equinox():
    model = filled(eqx.filter_eval_shape(eqx.nn.Linear, 3, 3, key=jax.random.key(0)))
    train = functools.partial(step, loss=lambda model, x: jnp.sum(jax.vmap(model)(x) ** 2), add=eqx.apply_updates)
    check(train, model, pick=lambda tree: {"Linear": {"weight": tree.weight, "bias": tree.bias}})


def test_haiku():
    model = hk.without_apply_rng(
        hk.transform(lambda x: jnp.sum(hk.Linear(3, name="b")(hk.Linear(3, name="a")(x)) ** 2))
    )
    check(functools.partial(step, loss=model.apply), filled(jax.eval_shape(model.init, jax.random.key(0), X)))


def test_under_pmap_each_device_has_a_row():
    train = jax.pmap(lambda w, x: update(w, jax.lax.pmean(jax.grad(loss)(w, x), "i")), "i", devices=first_devices(2))
    (gradients, updates, *_), taps = jaxtap.transform(train, capture=BOTH)(
        jax.tree.map(lambda w: np.stack([w, w]), W), X.reshape(2, 2, 3)
    )
    same([by_name(taps.gradients), by_name(taps.updates)], [gradients, updates])


def test_an_optimizer_outside_a_shard_map_has_no_rows():
    mesh = make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(
        lambda w, x: jax.lax.psum(loss(w, x), "data"), mesh=mesh, in_specs=(P(), P("data")), out_specs=P()
    )
    check(functools.partial(step, loss=sharded), W)


@pytest.mark.parametrize("axis", [0, -1, None])
def test_under_vmap_each_lane_has_a_row(axis):
    weights = W if axis is None else jax.tree.map(lambda w: np.stack([w, 2 * w, -w], axis), W)
    check(jax.vmap(functools.partial(step, optimizer=ADAM), (axis, 0)), weights, np.stack([X, X + 1, -X]))


def test_a_vmap_over_learning_rates_shares_the_gradient():
    sweep = jax.vmap(lambda rate, w: step(w, optimizer=optax.sgd(rate))[:2], (0, None), (None, 0))
    check(sweep, np.array([0.1, 0.2, 0.3], np.float32), W)


def test_an_ensemble_within_the_loss_has_a_row_for_each_member():
    ensemble = lambda weights, x: jax.vmap(loss, (-1, None))(weights, x).sum()
    weights = jax.tree.map(lambda w: np.stack([w, 2 * w, -w], -1), W)
    check(
        functools.partial(step, loss=ensemble),
        weights,
        pick=lambda t: jax.tree.map(lambda w: jnp.moveaxis(w, -1, 0), t),
    )


SKIPPING = {
    "where": lambda goes, w, g: jax.tree.map(functools.partial(jnp.where, goes), update(w, g)[2], w),
    "cond": lambda goes, w, g: jax.lax.cond(goes, lambda: update(w, g)[2], lambda: w),
    "late cond": lambda goes, w, g: jax.lax.cond(goes, lambda new: new, lambda _: w, update(w, g)[2]),
}


@pytest.mark.parametrize("name", SKIPPING)
def test_an_update_that_the_step_discards_is_zero(name):
    @jax.jit
    def train(weights, goes):
        gradients = jax.grad(loss)(weights)
        return gradients, jax.tree.map(jnp.subtract, SKIPPING[name](goes, weights, gradients), weights)

    for goes in (True, False):
        expected, taps = jaxtap.transform(train, capture=BOTH)(W, goes)
        same((by_name(taps.gradients), by_name(taps.updates)), expected)


def descend(weights):
    """Optax gives its loss and a metric, but no optimizer."""
    gradients = jax.grad(lambda w: optax.l2_loss(Net().apply({"params": w}, X)).sum())(weights)
    return apply_updates(weights, jax.tree.map(lambda g: -0.1 * g, gradients)), optax.tree.norm(gradients)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: jaxtap.transform(descend, capture="updates"),
        lambda: jaxtap.watch(jax.jit(descend), capture=["weights", "gradients"]),
        lambda: jaxtap.grad_with_taps(loss, capture="gradients"),
    ],
)
def test_asking_by_name_without_an_optimizer_is_an_error(wrap):
    with pytest.raises(ValueError, match="runs no optimizer"):
        wrap()(W)


def test_a_stream_refuses_them():
    with pytest.raises(ValueError, match=r"'updates'.*jaxtap\.watch"):
        jaxtap.stream(step, capture=["intermediates", "updates"])


def test_an_optimizer_within_the_loss_is_part_of_the_model():
    adapted = lambda weights, x: loss(step(weights, x, optimizer=optax.sgd(0.01))[2], x)
    with pytest.warns(jaxtap.JaxtapWarning, match="computed from the stored"):
        (gradients, updates, *_), taps = captured(functools.partial(step, loss=adapted), W, where="a")
    same([dict(taps.gradients), dict(taps.updates)], [{"Net#0/a": gradients["a"]}, {"Net#0/a": updates["a"]}])


def test_the_gradient_of_sam_is_its_second():
    def sam(weights):
        nearby = jax.tree.map(lambda w, g: w + 0.01 * g, weights, jax.grad(loss)(weights))
        return update(weights, jax.grad(loss)(nearby))

    check(sam, W, where="Net#0/*")


def test_nnx_variables_that_are_refs():
    @jax.jit
    def train(model, optimizer):
        graph, weights = nnx.split(nnx.with_vars(model, ref=False))
        gradients = jax.grad(lambda weights: jnp.sum(nnx.merge(graph, weights)(X) ** 2))(weights)
        optimizer.update(model, gradients)
        return nnx.to_pure_dict(gradients)

    with nnx.var_defaults(ref=True):
        model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
    gradients, taps = jaxtap.transform(train, capture=BOTH)(model, optimizer)
    same(taps.gradients["Linear"], gradients)
    same(taps.updates["Linear"], jax.tree.map(lambda g: -0.5 * g, gradients))


KERAS = {
    "AdamW": lambda: keras.optimizers.AdamW(0.1, weight_decay=0.5, global_clipnorm=0.1),
    "Ftrl": lambda: keras.optimizers.Ftrl(0.1),
    "loss scale": lambda: keras.optimizers.LossScaleOptimizer(
        keras.optimizers.SGD(0.1, use_ema=True), initial_scale=1.0
    ),
}


@pytest.mark.parametrize("name", KERAS)
def test_keras_fit(name):
    head = keras.layers.Dense(3, name="head", kernel_initializer=keras.initializers.Constant(W["a"]["kernel"]))
    model, logged = keras.Sequential([keras.Input((3,)), head]), []
    model.compile(KERAS[name](), "mse")
    with jaxtap.watching(lambda taps, _: logged.append(taps), reduce=None):
        model.fit(X, X, shuffle=False, verbose=0)
    error = 2 * (X @ W["a"]["kernel"] - X) / X.size
    kernel, bias = head.get_weights()
    same(logged[0].gradients["head"], {"kernel": X.T @ error, "bias": error.sum(0)})
    same(logged[0].updates["head"], {"kernel": kernel - W["a"]["kernel"], "bias": bias})


def watched(fn, *args, **options):
    logged = []
    return jaxtap.watch(jax.jit(fn), lambda taps, _: logged.append(taps), where="a", **options)(*args), logged[0]


def quantized(weights):
    def straight_through(w):
        scale = jnp.abs(w).max() / 3
        return w + jax.lax.stop_gradient(jnp.round(w / scale) * scale - w)

    return jax.tree.map(straight_through, weights)


EDITS = {
    "quantized": quantized,
    "rotated": lambda weights: weights | {"kernel": weights["kernel"] @ X[:3]},
    "replaced": {"kernel": 0.5, "bias": None},
}


def edited_by_hand(edit):
    apply = edit if callable(edit) else lambda weights: weights | {"kernel": jnp.full((3, 3), edit["kernel"])}
    return lambda weights, x: loss(weights | {"a": apply(weights["a"])}, x)


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_weight_that_patch_edits_has_the_gradient_and_update_of_the_stored_one(name, is_inside):
    patch = functools.partial(jaxtap.patch, weights={"a": EDITS[name]})
    gradients, updates, *_ = jax.jit(functools.partial(step, loss=edited_by_hand(EDITS[name])))(W)
    _, taps = watched(functools.partial(step, loss=patch(loss)) if is_inside else patch(step), W, reduce=None)
    same([taps.gradients["a"], taps.updates["a"]], [gradients["a"], updates["a"]])


@pytest.mark.parametrize("edit", [quantized, EDITS["replaced"]], ids=["quantized", "replaced"])
def test_edited_weights_of_scanned_layers(edit):
    train, weights = layered(1)
    pick = lambda tree: jax.tree.map(lambda w: jnp.moveaxis(w, 1, 0), tree["layers"])
    check(jaxtap.patch(train, weights={"dense": edit}), weights, pick=pick)


def test_edited_weights_under_vmap():
    weights = jax.tree.map(lambda w: np.stack([w, 2 * w, -w], -1), W)
    check(jax.vmap(jaxtap.patch(step, weights={"a": quantized}), -1), weights)


def test_watch_has_them_by_default():
    (gradients, updates, *_), taps = watched(functools.partial(step, optimizer=optax.sgd(0.1)), W)
    same(taps.gradients["a"]["kernel"]["absmax"], np.abs(gradients["a"]["kernel"]).max())
    same(taps.updates["a"]["bias"]["mean"], updates["a"]["bias"].mean())


def test_they_change_no_bit_of_the_new_weights_and_state():
    train = lambda weights: step(weights, optimizer=OPTIMIZERS["chain"])[2:]
    jax.tree.map(np.testing.assert_array_equal, watched(train, W, capture=BOTH)[0], jax.jit(train)(W))


def test_watch_has_none_without_an_optimizer():
    _, taps = watched(descend, W)
    assert taps.weight_adjoints
    assert (taps.gradients, taps.updates, taps.skipped) == ({}, {}, {})


def test_pool_joins_optimizer_steps_and_keeps_layers():
    train, weights = layered(1)

    def twice(weights):
        return jax.lax.scan(lambda w, x: ((result := train(w, x))[2], result[1]), weights, X.reshape(2, 2, 3))[1]

    updates, taps = captured(twice, weights, reduce=jaxtap.rms)
    expected = np.sqrt(np.mean(updates["layers"]["dense"]["kernel"] ** 2, (0, 1, 3)))
    same(jaxtap.pool(taps).updates["dense"]["kernel"], expected)


def test_a_reducer_that_cannot_take_the_optimizers_arrays_costs_a_watched_step_only_those():
    logged, jitted, is_real = [], jax.jit(step), np.array([[True], [True], [True], [False]])

    def masked(attributes):
        return lambda value, attribute: jaxtap.rms(value, mask=is_real if attribute in attributes else None)

    for attributes in (("intermediates", *BOTH), ("intermediates", *BOTH), ("intermediates",)):
        jaxtap.watch(jitted, lambda taps, _: logged.append(taps), where="a", reduce=masked(attributes))(W)
    for taps in logged[:2]:
        assert all("reducer fails" in taps.skipped["a"][attribute] for attribute in BOTH)
        assert taps.scalars()["intermediates/Net/a"] == logged[2].intermediates["a"]
    gradient = jax.grad(loss)(W, X)["a"]["kernel"]
    same(logged[2].gradients["a"]["kernel"], np.sqrt(np.mean(gradient**2)))
    with pytest.raises(ValueError, match="`reduce` failed on gradients"):
        jaxtap.transform(jitted, capture=BOTH, reduce=masked(BOTH))(W)
