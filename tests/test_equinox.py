"""Equinox modules: attribute paths, also through the filtered transforms."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import W, X, assert_close, assert_taps, energy, normal, zeros_added

import jaxtap
from jaxtap._jax import compat
from jaxtap._jax.replacing import Replacements


class Linear(eqx.Module):
    w: jax.Array

    def __call__(self, x):
        return x @ self.w

    def transposed(self, x):
        return x @ self.w.T


class Net(eqx.Module):
    first: Linear
    second: Linear
    activation: object = jnp.tanh
    how: object = eqx.field(static=True, default=lambda module, x: module(x))

    def __call__(self, x):
        return self.how(self.second, self.activation(self.how(self.first, x)))


def build(seed=0, *stacked, **fields):
    return Net(Linear(normal(seed, *stacked, 3, 3)), Linear(normal(seed + 1, *stacked, 3, 3)), **fields)


def call(model, x):
    return model(x)


def loss(model, x):
    return energy(model(x))


def probed(probe, net, x, row=...):
    return probe("second", jnp.tanh(probe("first", x @ net.first.w[row])) @ net.second.w[row])


def answer(net):
    return zeros_added(lambda probe: energy(probed(probe, net, X)))


PATHS = ["Net/first", "Net/second", "Net"]


@pytest.mark.parametrize(
    "run",
    [
        lambda net: jaxtap.transform(net)(X),
        lambda net: jaxtap.transform(net.__call__)(X),
        lambda net: jaxtap.transform(lambda x: net(x))(X),
        lambda net: jaxtap.transform(eqx.filter_jit(net))(X),
        lambda net: jaxtap.transform(eqx.filter_jit(call))(net, X),
        lambda net: jaxtap.transform(eqx.filter_vmap(net))(X),
        lambda net: jaxtap.transform(jax.vmap(net))(X),
        lambda net: eqx.filter_jit(jaxtap.transform(call))(net, X),
        lambda net: jax.jit(jaxtap.transform(net))(X),
    ],
    ids=["module", "method", "closure", "jitted", "argument", "filter_vmap", "vmap", "in_jit", "module_in_jit"],
)
def test_paths_are_attribute_paths(run):
    y, taps = run(build())
    assert list(taps.intermediates) == PATHS
    assert_close((taps.intermediates["first"], y), (X @ build().first.w, build()(X)))


@pytest.mark.parametrize(
    "gradient",
    [
        jaxtap.grad_with_taps,
        lambda f: jaxtap.transform(eqx.filter_grad(f)),
        lambda f: jaxtap.transform(eqx.filter_jit(eqx.filter_grad(eqx.filter_checkpoint(f)))),
    ],
    ids=["gradient_call", "filter_grad", "jit_and_checkpoint"],
)
def test_gradients_are_those_of_filter_grad(gradient):
    grads, taps = gradient(loss)(build(), X)
    assert_close(grads, eqx.filter_grad(loss)(build(), X))
    assert list(taps.adjoints) == PATHS
    assert_taps(taps, answer(build()))


@pytest.mark.parametrize(
    "how",
    [
        lambda module, x: jax.vmap(module)(x),
        lambda module, x: eqx.filter_vmap(module)(x),
        lambda module, x: eqx.filter_checkpoint(module)(x),
        lambda module, x: eqx.filter_jit(module)(x),
        eqx.filter_jit(call),
        eqx.filter_checkpoint(call),
        jax.jit(call),
        lambda module, x: eqx.combine(*eqx.partition(module, eqx.is_array))(x),
    ],
    ids=["vmap", "filter_vmap", "checkpoint", "jit", "shared_jit", "shared_checkpoint", "jax_jit", "combine"],
)
def test_transformed_siblings_of_one_class_keep_their_own_paths(how):
    _, taps = jaxtap.grad_with_taps(loss)(build(how=how), X)
    assert list(taps.adjoints) == PATHS
    assert_taps(taps, answer(build()))


class Trio(eqx.Module):
    a: Linear
    b: Linear
    c: Linear


def trio():
    return Trio(*(Linear(normal(seed, 3, 3)) for seed in range(3)))


def _after_a_penalty(net, module):
    jax.tree.leaves(net)
    return jax.lax.stop_gradient(module)


def _updated(_, module):
    return eqx.apply_updates(module, eqx.filter_grad(lambda module: 0 * module.w.sum())(module))


@pytest.mark.parametrize(
    "copy",
    [
        lambda _, module: jax.lax.stop_gradient(module),
        lambda _, module: jax.tree.map_with_path(lambda _, leaf: leaf + 0, module),
        lambda _, module: eqx.tree_at(lambda module: module.w, module, module.w + 0),
        lambda _, module, cast=jax.jit(lambda module: jax.tree.map(jnp.float32, module)): cast(module),  # noqa: B008
        _after_a_penalty,
        _updated,
    ],
    ids=["frozen", "with_path", "tree_at", "shared_jit", "after_a_penalty", "updated"],
)
@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit], ids=["plain", "jitted"])
def test_a_copy_keeps_its_path_whatever_is_flattened_or_called_before_its_use(copy, wrap):
    def run(net):
        b = copy(net, net.b)
        h = jax.vmap(net.a)(X)
        c = copy(net, net.c)
        return jax.vmap(c)(jax.vmap(b)(h))

    net = trio()
    h = X @ net.a.w
    _, taps = jaxtap.transform(wrap(run))(net)
    assert_close(dict(taps.intermediates), {"Trio/a": h, "Trio/b": h @ net.b.w, "Trio/c": h @ net.b.w @ net.c.w})


@pytest.mark.parametrize("copy", [jax.lax.stop_gradient, eqx.filter_checkpoint, eqx.nn.inference_mode])
def test_a_copy_of_a_module_that_holds_another_of_its_class_keeps_its_path(copy):
    class Stack(eqx.Module):
        inner: eqx.Module

        def __call__(self, x):
            return 2 * self.inner(x)

    net = Stack(Stack(Stack(Linear(W))))
    _, taps = jaxtap.transform(lambda net: copy(net.inner)(X))(net)
    assert_close(dict(taps.intermediates), {"Stack" + "/inner" * (3 - n): 2**n * X @ W for n in range(3)})


def test_a_partition_keeps_its_path_after_a_sibling_was_flattened():
    def run(net):
        return jax.tree.leaves(net.a)[0].sum() * eqx.combine(*eqx.partition(net.b, eqx.is_array))(X)

    assert_close(dict(jaxtap.transform(run)(trio())[1].intermediates), {"Trio/b": X @ trio().b.w})


def test_a_copy_without_arrays_is_not_taken_for_a_sibling_with_some():
    net = Trio(eqx.nn.LayerNorm(3), eqx.nn.LayerNorm(3, use_weight=False, use_bias=False), None)
    run = lambda net: jax.tree.leaves(net.a)[0] * eqx.filter_checkpoint(net.b)(X[0])
    assert [site.path for site in jaxtap.sites(run)(net)] == ["LayerNorm"]


def test_a_mix_of_modules_from_two_depths_is_named_by_its_class():
    def run(net):
        jax.tree.leaves(net)
        return jax.tree.map(jnp.add, net.a.layers[0], net.b)(X[0])

    wrap, linear = lambda layer: eqx.nn.Sequential([layer]), lambda: eqx.nn.Linear(3, 3, key=jax.random.key(0))
    net = Trio(wrap(wrap(linear())), wrap(linear()), None)
    assert [site.path for site in jaxtap.sites(run)(net)][-1] == "Sequential"


def test_a_partition_by_a_mask_from_outside_keeps_its_path():
    net = Trio(eqx.nn.Linear(3, 3, key=jax.random.key(0)), None, None)
    mask = jax.tree.map(lambda _: True, net.a)
    run = lambda net: eqx.combine(*eqx.partition(net.a, mask))(X[0])
    assert [site.path for site in jaxtap.sites(run)(net)] == ["Trio/a"]


def test_each_branch_knows_the_module_that_it_is_given():
    def run(net):
        return jax.lax.cond(X[0, 0] > 9, lambda a: jax.jit(call)(net.b, X), lambda a: a(X), net.a)

    _, taps = jaxtap.transform(run)(trio())
    assert_close(dict(taps.intermediates), {"Trio/b": 0 * X, "Trio/a": X @ trio().a.w})


def test_a_submodule_that_is_differentiated_alone_keeps_its_path():
    _, taps = jaxtap.transform(lambda net: eqx.filter_grad(loss)(net.b, X))(trio())
    assert_close(dict(taps.adjoints), {"Trio/b": jax.grad(energy)(X @ trio().b.w)})


def test_a_stack_of_layers_is_named_by_their_class_and_not_after_the_first():
    def run(net):
        layers = jax.tree.map(lambda *leaves: jnp.stack(leaves), net.a, net.b)
        return jax.lax.scan(lambda x, layer: (layer(x), None), X, layers)[0]

    net = trio()
    _, taps = jaxtap.transform(run, where=Linear)(net)
    assert_close(dict(taps.intermediates), {"Linear": jnp.stack([X @ net.a.w, X @ net.a.w @ net.b.w])})


def test_a_module_built_from_an_older_structure_is_not_taken_for_its_sibling():
    net = trio()
    leaves, structure = jax.tree.flatten(net.b)
    _, taps = jaxtap.transform(lambda net: jax.lax.stop_gradient(net.a)(structure.unflatten(leaves)(X)))(net)
    assert_close(dict(taps.intermediates), {"Linear": X @ net.b.w, "Trio/a": X @ net.b.w @ net.a.w})


def test_copies_of_a_class_that_is_defined_during_the_call_keep_their_paths():
    def run(w):
        class Late(Linear):
            pass

        return Net(Late(w), Late(2 * w), how=jax.jit(call))(X)

    w = normal(0, 3, 3)
    _, taps = jaxtap.transform(run, where=Linear)(w)
    assert_close(dict(taps.intermediates), {"Net/first": X @ w, "Net/second": jnp.tanh(X @ w) @ (2 * w)})


def test_the_pytree_functions_of_a_class_are_its_own_again_after_an_error():
    flatten, unflatten = compat.pytree_functions()[Linear]
    state = lambda: [(fn.__code__, fn.__kwdefaults__) for fn in (flatten, unflatten.func)]
    before = state()
    with pytest.raises(ZeroDivisionError):
        jaxtap.transform(lambda net: 1 / 0)(trio())
    assert state() == before


def test_layers_scanned_over_their_partition_keep_their_path():
    class Tower(eqx.Module):
        layers: Net

        def __call__(self, x):
            arrays, rest = eqx.partition(self.layers, eqx.is_array)
            return jax.lax.scan(lambda x, row: (eqx.combine(row, rest)(x), None), x, arrays)[0]

    tower = Tower(build(0, 2))
    _, taps = jaxtap.grad_with_taps(loss, where=Linear)(tower, X)
    assert list(taps.adjoints) == ["Tower/layers/first", "Tower/layers/second"]
    assert_taps(taps, zeros_added(lambda p: energy(probed(p, tower.layers, probed(p, tower.layers, X, 0), 1))))


@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit, eqx.filter_grad])
def test_a_submodule_called_directly_keeps_its_whole_path_and_its_method(wrap):
    _, taps = jaxtap.transform(wrap(lambda net: net.second.transposed(X).sum()))(build())
    assert_close(dict(taps.intermediates), {"Net/second.transposed": X @ build().second.w.T})


def test_a_shared_module_takes_its_first_path():
    shared = Linear(normal(0, 3, 3))
    _, taps = jaxtap.transform(loss)(Net(shared, shared), X)
    assert list(taps.intermediates) == ["Net/first#0", "Net/first#1", "Net"]


def test_a_shared_module_is_two_where_it_is_differentiated_as_it_is_in_the_gradient():
    shared = Linear(normal(0, 3, 3))
    grads, taps = jaxtap.grad_with_taps(loss)(Net(shared, shared), X)
    assert list(taps.intermediates) == ["Net/first", "Net/second", "Net"]
    assert_close(grads, eqx.filter_grad(loss)(Net(shared, shared), X))


@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit])
def test_two_models_of_one_class_are_told_apart(wrap):
    _, taps = jaxtap.transform(wrap(lambda a, b: a(X) + b(X)), where="first")(build(0), build(5))
    assert_close(dict(taps.intermediates), {"Net#0/first": X @ build(0).first.w, "Net#1/first": X @ build(5).first.w})


def test_library_layers_add_no_scope_of_their_own_and_dropout_in_inference_is_a_site():
    model = eqx.nn.Sequential([eqx.nn.Linear(3, 2, key=jax.random.key(0)), eqx.nn.Dropout(inference=True)])
    y, taps = jaxtap.transform(model)(X[0])
    assert_close(
        dict(taps.intermediates), dict.fromkeys(["Sequential/layers/0", "Sequential/layers/1", "Sequential"], y)
    )
    assert_close(y, model(X[0]))


def test_a_stateful_layer_returns_its_new_state():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")
    fn = jax.vmap(norm, (0, None), (0, None), axis_name="batch")
    (y, new), taps = jaxtap.transform(fn, capture=("inputs", "intermediates"))(X, state)
    expected = fn(X, state)
    assert_close(jax.tree.leaves((y, new)), jax.tree.leaves(expected))
    assert_close(taps.intermediates["BatchNorm"][0], expected[0])


def test_a_module_that_calls_another_of_its_class_is_two_sites():
    class Chain(eqx.Module):
        rest: object

        def __call__(self, x):
            return 2 * (x if self.rest is None else eqx.filter_jit(self.rest)(x))

    _, taps = jaxtap.transform(Chain(Chain(None)))(jnp.float32(1))
    assert_close(dict(taps.intermediates), {"Chain/rest": 2.0, "Chain": 4.0})


def test_a_checkpointed_while_loop_keeps_its_gradient():
    def run(net, x):
        step = lambda c: (c[0] + 1, net(c[1]))
        return energy(eqx.internal.while_loop(lambda c: c[0] < 2, step, (0, x), max_steps=3, kind="checkpointed")[1])

    tapped = jaxtap.grad_with_taps(run, where="first", capture="intermediates", max_steps=3)
    grads, taps = eqx.filter_jit(tapped)(build(), X)
    values, _ = zeros_added(lambda p: energy(probed(p, build(), probed(p, build(), X))))
    assert_close(grads, eqx.filter_grad(lambda net: energy(net(net(X))))(build()), 1e-4)
    assert_close(taps.intermediates["Net/first"], np.concatenate([values["first"], np.zeros((1, 2, 3))]))


def test_a_backward_rule_gets_the_weights_by_name():
    def triple_bias(call, adjoint):
        inputs, weights = call.pullback(adjoint)
        return inputs, {**weights, "bias": 3 * weights["bias"]}

    linear, loss = eqx.nn.Linear(3, 2, key=jax.random.key(0)), lambda linear: energy(linear(X[0]))
    found, plain = jax.grad(jaxtap.patch(loss, backward={"Linear": triple_bias}))(linear), jax.grad(loss)(linear)
    assert_close((found.weight, found.bias), (plain.weight, 3 * plain.bias))


def test_a_bound_method_from_filter_jit_is_a_site_with_its_weights():
    class Jitted(Linear):
        @eqx.filter_jit
        def __call__(self, x):
            return x @ self.w

    module = Jitted(normal(0, 3, 3))
    _, taps = jaxtap.transform(module.__call__, capture=("intermediates", "weights"))(X)
    assert_close((taps.intermediates["Jitted"], taps.weights["Jitted"]), (X @ module.w, {"w": module.w}))


def test_a_bound_method_can_be_redirected():
    """Equinox 0.13.1 and 0.13.2 give JAX the methods of a helper as flatten and unflatten functions."""

    class Flattener:
        def flatten(self, module):
            return [module]

    held = Flattener().flatten
    with Replacements() as replacements:
        replacements.redirect(held, lambda flatten, *args: 2 * flatten(*args))
        assert held("module") == ["module", "module"]
    assert held("module") == ["module"]


def test_a_method_that_takes_its_own_gradient_gives_no_warning():
    class Model(eqx.Module):
        gain: jax.Array

        @eqx.filter_value_and_grad
        def loss(self, x):
            return jaxtap.tap(self.gain * x, "scaled") ** 2

    _, taps = jaxtap.transform(lambda model, x: model.loss(x), where="scaled")(Model(jnp.array(2.0)), 3.0)
    assert taps.adjoints["scaled"] == 12
