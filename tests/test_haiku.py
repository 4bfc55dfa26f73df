"""Haiku modules: their own names, also under Haiku's transforms."""

import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from models import X, assert_close, assert_taps, energy, normal, zeros_added

import jaxtap


class Scale(hk.Module):
    def __call__(self, x):
        return x * hk.get_parameter("w", (), init=jnp.ones)

    def inverse(self, x):
        return x / hk.get_parameter("w", (), init=jnp.ones)


class Net(hk.Module):
    def __init__(self, how=lambda f: f):
        super().__init__()
        self.first, self.how = Scale("first"), how

    def helper(self, x):
        return self.how(Scale("second"))(jnp.tanh(x))

    def __call__(self, x):
        return self.helper(self.first(x))


PARAMS = {"net/~/first": {"w": jnp.float32(2)}, "net/~helper/second": {"w": jnp.float32(3)}}


def pure(fn):
    return hk.without_apply_rng(hk.transform(fn)).apply


def answer():
    return zeros_added(lambda probe: energy(probe("second", 3 * jnp.tanh(probe("first", 2 * X)))))


@pytest.mark.parametrize("gradient", [jaxtap.grad_with_taps, lambda f: jaxtap.transform(jax.jit(jax.grad(f)))])
@pytest.mark.parametrize(
    "how", [lambda f: f, hk.remat, lambda f: hk.vmap(f, split_rng=False)], ids=["plain", "remat", "vmap"]
)
def test_paths_are_module_names_without_constructors_helpers_or_transforms(gradient, how):
    loss = pure(lambda x: energy(Net(how)(x)))
    grads, taps = gradient(loss)(PARAMS, X)
    assert list(taps.adjoints) == ["net/first", "net/second", "net"]
    assert_taps(taps, answer())
    assert_close(grads, jax.grad(loss)(PARAMS, X))


def test_values_equal_those_that_haikus_interceptor_sees():
    seen = []

    def record(method, args, kwargs, context):
        result = method(*args, **kwargs)
        seen.extend([result] * (context.method_name == "__call__"))
        return result

    model = hk.transform(lambda x: hk.nets.MLP([2, 3])(hk.LayerNorm(-1, True, True)(x)))
    params = model.init(jax.random.key(0), X)
    with hk.intercept_methods(record):
        model.apply(params, None, X)
    _, taps = jaxtap.transform(model.apply)(params, None, X)
    assert list(taps.intermediates) == ["layer_norm", "mlp/linear_0", "mlp/linear_1", "mlp"]
    assert_close(list(taps.intermediates.values()), seen)


def test_repeated_calls_are_numbered_and_another_method_is_a_suffix():
    def fn(x):
        scale = Scale()
        return scale.inverse(scale(scale(x)))

    _, taps = jaxtap.transform(pure(fn))({"scale": {"w": jnp.float32(2)}}, X)
    assert_close(dict(taps.intermediates), {"scale#0": 2 * X, "scale#1": 4 * X, "scale.inverse": 2 * X})


def test_state_is_returned_as_it_is_without_taps():
    model = hk.transform_with_state(lambda x: hk.BatchNorm(True, True, 0.5)(x, is_training=True))
    params, state = model.init(jax.random.key(0), X)
    result, taps = jax.jit(jaxtap.transform(model.apply, where=hk.BatchNorm))(params, state, None, X)
    assert_close(result, jax.jit(model.apply)(params, state, None, X))
    assert_close(taps.intermediates["batch_norm"], result[0])


def test_the_carry_of_a_haiku_scan_is_the_users_own():
    fn = pure(lambda x: hk.scan(lambda h, _: ({"h": Scale()(h["h"])}, None), {"h": x}, None, length=2)[0])
    _, taps = jaxtap.transform(fn)({"scale": {"w": jnp.float32(2)}}, X)
    rows = jnp.stack([2 * X, 4 * X])
    assert_close((taps.intermediates["scale"], taps.carries["scan"]), (rows, {"h": rows}))


def test_a_layer_stack_gives_a_row_for_each_layer():
    model = hk.transform(lambda x: energy(hk.layer_stack(3)(lambda h: Scale()(jnp.tanh(h)))(x)))
    weights = normal(0, 3)
    params = jax.tree.map(lambda _: weights, model.init(jax.random.key(0), X))

    def probed(probe):
        x = X
        for w in weights:
            x = probe("scale", w * jnp.tanh(x))
        return energy(x)

    assert_taps(jaxtap.grad_with_taps(model.apply, where=Scale)(params, None, X)[1], zeros_added(probed))


def test_a_haiku_cond_has_each_module_once():
    fn = pure(lambda x: hk.cond(x > 0, lambda x: Scale("up")(x), lambda x: Scale("down")(x), x))
    _, taps = jaxtap.transform(fn)({"up": {"w": jnp.float32(2)}, "down": {"w": jnp.float32(3)}}, 1.0)
    assert_close((dict(taps.intermediates), dict(taps.ran)), ({"up": 2, "down": 0}, {"up": True, "down": False}))


def test_initialisation_gives_the_same_parameters():
    model = hk.transform(lambda x: hk.Linear(2)(x))
    params, taps = jaxtap.transform(model.init)(jax.random.key(0), X)
    assert_close(params, model.init(jax.random.key(0), X))
    assert_close(taps.intermediates["linear"], X @ params["linear"]["w"])


def test_a_backward_rule_gets_the_weights_of_submodules_by_name():
    tripled = lambda tree: jax.tree.map(lambda leaf: 3 * leaf, tree)

    def triple_last(call, adjoint):
        inputs, weights = call.pullback(adjoint)
        return inputs, {**weights, "linear_1": tripled(weights["linear_1"])}

    net = hk.without_apply_rng(hk.transform(lambda x: energy(hk.nets.MLP([2, 2], activation=jnp.tanh)(x))))
    params = net.init(jax.random.key(0), X)
    found, plain = (
        jax.grad(fn)(params, X) for fn in (jaxtap.patch(net.apply, backward={"mlp": triple_last}), net.apply)
    )
    assert_close(found, {**plain, "mlp/~/linear_1": tripled(plain["mlp/~/linear_1"])})


def test_a_parameter_under_a_name_scope_is_a_weight_of_the_module_around_it():
    class Gated(hk.Module):
        def __init__(self):
            super().__init__()
            with hk.name_scope("early"):
                self.shift = hk.get_parameter("b", (3,), init=jnp.ones)

        def __call__(self, x):
            with hk.name_scope("gate/inner"):
                return hk.Linear(2)(x * hk.get_parameter("w", (3,), init=jnp.ones) + self.shift)

    loss = hk.without_apply_rng(hk.transform(lambda: energy(Gated()(X))))
    params = loss.init(jax.random.key(0))
    grads = jax.grad(loss.apply)(params)
    _, taps = jaxtap.grad_with_taps(loss.apply, capture="weight_adjoints")(params)
    own = {"early": grads["gated/~/early"], "gate": {"inner": grads["gated/gate/inner"]}}
    assert_close(dict(taps.weight_adjoints), {"gated/linear": grads["gated/gate/inner/linear"], "gated": own})


def test_a_method_that_reads_no_weight_has_adjoints_of_zero():
    def net(xs):
        core = hk.GRU(3)
        return energy(hk.dynamic_unroll(core, xs, core.initial_state(len(X)))[0])

    loss, xs = hk.without_apply_rng(hk.transform(net)), jnp.stack([X, X])
    params = jax.jit(loss.init)(jax.random.key(0), xs)
    _, taps = jaxtap.grad_with_taps(loss.apply, where="gru.initial_state", capture="weight_adjoints")(params, xs)
    assert_close(taps.weight_adjoints["gru.initial_state"], jax.tree.map(jnp.zeros_like, params["gru"]))


def test_haiku_may_draw_keys_and_make_weights_under_a_plain_vmap():
    def net(x):
        hidden = jax.vmap(lambda row: hk.dropout(hk.next_rng_key(), 0.5, hk.Linear(3)(row)))(x)
        return hk.dropout(hk.next_rng_key(), 0.5, hidden)

    model, key = hk.transform(net), jax.random.key(0)
    params = jax.jit(model.init)(key, X)
    assert_close(jax.jit(jaxtap.transform(model.init))(key, X)[0], params)
    assert_close(jax.jit(jaxtap.transform(model.apply))(params, key, X)[0], jax.jit(model.apply)(params, key, X))
