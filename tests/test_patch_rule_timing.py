"""Under the step's own gradient, an edit leaves custom rules reading what they read in plain JAX."""

import functools
import itertools
import random
import tracemalloc

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from flags import upgraded_jax
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from models import assert_close, checking_leaks
from stepping import step_through

import jaxtap
from jaxtap import patch, tap

X = jnp.array([1.0, 2.0])


class Options:
    scale = 1.0


def with_jvp(options):
    fn = jax.custom_jvp(lambda x: x)
    fn.defjvp(lambda primals, tangents: (primals[0], options.scale * tangents[0]))
    return fn


def with_vjp(options):
    fn = jax.custom_vjp(lambda x, data: x * data)
    fn.defvjp(lambda x, data: (x * data, options.scale * data), lambda slope, g: (slope * g, None))
    return lambda x: fn(x, lax.stop_gradient(x))


def with_symbolic_jvp(options):
    fn = eqx.filter_custom_jvp(lambda x, data: x * data)
    fn.def_jvp(lambda primals, dots: (primals[0] * primals[1], options.scale * dots[0] + (dots[1] is not None)))
    return lambda x: fn(x, lax.stop_gradient(x))


def with_symbolic_vjp(options):
    fn = eqx.filter_custom_vjp(lambda x: x)
    fn.def_fwd(lambda _, x: (x, jnp.asarray(options.scale)))
    fn.def_bwd(lambda scale, g, *_: scale * g)
    return fn


def with_a_closure(options):
    def scaled(x):
        size, fn = lax.stop_gradient(x) + 1, jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (primals[0], options.scale * size * tangents[0]))
        return fn(x)

    return scaled


# The keywords of `patch`, and the function that does the same to the input of the scope.
EDITS = {
    "backward": ({"backward": {"site": lambda call, g: call.pullback(g)}}, lambda x: x),
    "inputs": ({"inputs": {"site": jnp.sin}}, jnp.sin),
}


def loss_with(make, around=lambda fn: fn, edit=lambda x: x):
    def loss(x):
        options, x = Options(), edit(x)
        with jax.named_scope("site"):
            for options.scale in 2.0, 5.0:
                x = around(make(options))(jnp.sin(x))
        options.scale = 7.0
        return (x**2).sum()

    return loss


def check(kind, make, around=lambda fn: fn, derive=jax.value_and_grad):
    edits, by_hand = EDITS[kind]
    found = step_through(patch(derive(loss_with(make, around)), **edits), X)
    assert_close(found, step_through(derive(loss_with(make, around, by_hand)), X))


@pytest.mark.parametrize("kind", EDITS)
@pytest.mark.parametrize("make", [with_jvp, with_vjp, with_symbolic_jvp, with_symbolic_vjp, with_a_closure])
def test_a_rule_in_an_edited_site_reads_an_attribute_as_it_was_at_its_call(kind, make):
    with checking_leaks():
        check(kind, make)


def in_shard_map(fn):
    return jax.shard_map(fn, mesh=make_mesh((2,), ("data",), (AxisType.Auto,)), in_specs=P("data"), out_specs=P("data"))


AROUND = {
    "vmap": jax.vmap,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda fn: functools.partial(lax.map, fn),
    "cond": lambda fn: lambda x: lax.cond(x.sum() < 9, fn, jnp.cos, x),
    "shard_map": in_shard_map,
}


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize(("kind", "make"), [("backward", with_vjp), ("inputs", with_jvp)])
def test_so_it_does_within_each_construct(kind, make, around):
    check(kind, make, AROUND[around])


@pytest.mark.parametrize(("kind", "make"), [("backward", with_symbolic_vjp), ("inputs", with_symbolic_jvp)])
def test_so_does_a_rule_that_sees_symbolic_zeros_in_a_loop(kind, make):
    check(kind, make, AROUND["scan"])


@pytest.mark.parametrize(("make", "around"), [(with_jvp, "vmap"), (with_vjp, "jit")])
def test_so_does_a_hijax_rule(make, around):
    with upgraded_jax():
        check("backward", make, AROUND[around])


def test_so_does_a_rule_within_a_rule_in_a_second_derivative():
    def nested(options):
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (primals[0], with_jvp(options)(primals[0]) * tangents[0]))
        return fn

    check("inputs", nested, derive=jax.hessian)


def test_so_does_a_rule_in_a_remat_around_the_site():
    def loss(x):
        options = Options()
        for options.scale in 2.0, 5.0:
            x = jax.checkpoint(jax.named_scope("site")(with_jvp(options)))(x)
        return x.sum()

    assert_close(step_through(patch(jax.grad(loss), **EDITS["backward"][0]), X), jnp.full(2, 10.0))


def test_so_does_a_rule_after_an_edited_scope_that_holds_an_edited_gradient():
    def loss(x, edit=lambda value: value):
        with jax.named_scope("forces"):
            x = jax.grad(lambda x: (edit(tap(x, "h")) ** 3).sum())(x)
        return loss_with(with_jvp)(edit(x))

    patched = patch(jax.grad(loss), intermediates={"forces": jnp.cos, "h": jnp.cos})
    assert_close(step_through(patched, X), step_through(jax.grad(functools.partial(loss, edit=jnp.cos)), X))


def test_a_rule_draws_the_keys_that_it_draws_in_jax_and_none_for_a_call_on_data():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x, data):
            noise = lambda: jax.random.uniform(self.make_rng("dropout"), (2,))
            fn = jax.custom_vjp(lambda x: x + 0 * noise())
            fn.defvjp(lambda x: (x * (factor := noise()), factor), lambda factor, g: (factor * g,))
            return (fn(fn(x)) * fn(2 * data) * noise()).sum()

    step = jax.value_and_grad(lambda x, data: Noisy().apply({}, x, data, rngs={"dropout": jax.random.key(0)}))
    patched = patch(step, backward={Noisy: lambda call, g: call.pullback(g)})
    assert_close(step_through(patched, X, X + 1), step_through(step, X, X + 1))


def test_a_backward_rule_spares_a_custom_rule_that_raises():
    fn = jax.custom_jvp(lambda x: 2 * x)
    fn.defjvp(lambda *_: 1 / 0)
    step = jax.value_and_grad(jax.named_scope("site")(fn))
    assert patch(step, backward={"site": lambda call, g: (3 * g, None)})(1.0) == (2, 3)


def test_no_value_is_made_up_for_a_site_on_the_tangents_of_a_rule():
    fn = jax.custom_jvp(lambda x: 2 * x)
    fn.defjvp(lambda primals, tangents: (tap(2 * primals[0], "primal"), tap(2 * tangents[0], "tangent")))
    step = patch(jax.grad(lambda x: jax.named_scope("site")(fn)(x).sum()), **EDITS["backward"][0])
    with pytest.warns(jaxtap.JaxtapWarning, match="'site/tangent': it depends on tangents"):
        _, taps = step_through(jaxtap.transform(step, capture="intermediates"), X)
    assert_close(dict(taps.intermediates), {"site/primal": 2 * X, "site": 2 * X})


def frozen(make, around=lambda fn: fn, edit=lambda x, weight: x):
    """Only an edit gives the scope's input a tangent."""
    return lambda weight, x: loss_with(make, around)(edit(x, tap(weight, "weight")))


def check_adapter(make, around=lambda fn: fn, run=step_through):
    runs = []
    adapter = lambda x, taps: runs.append(x.shape) or x + taps.intermediates["weight"]
    found = run(patch(jax.value_and_grad(frozen(make, around)), inputs={"site": adapter}, read="weight"), 0.5, X)
    assert_close(found, step_through(jax.value_and_grad(frozen(make, around, jnp.add)), 0.5, X))
    assert len(runs) == 1


@pytest.mark.parametrize(("make", "around"), [(with_jvp, "vmap"), (with_vjp, "scan"), (with_symbolic_jvp, "jit")])
def test_a_rule_that_only_an_edit_makes_jax_need_runs_at_its_call_and_the_edit_once(make, around):
    with checking_leaks():
        check_adapter(make, AROUND[around])


def test_so_it_does_if_the_rule_could_not_even_run_later():
    check_adapter(with_a_closure, jax.vmap)


def test_so_it_does_outside_jit_and_within_another_wrapper():
    check_adapter(with_symbolic_vjp, run=lambda fn, *args: fn(*args))
    options = Options()
    shared = jax.jit(with_jvp(options))  # JAX keeps the first trace of its rule.

    def make(own):
        options.scale = own.scale
        return shared

    check_adapter(make, run=lambda fn, *args: step_through(jaxtap.transform(fn), *args)[0])


def test_a_rule_is_told_of_the_tangents_that_an_edit_adds_and_of_no_others():
    def loss(x, data, edit=lambda inputs: inputs):
        options, fn = Options(), eqx.filter_custom_jvp(lambda *values: sum(values))
        fn.def_jvp(lambda values, dots: (sum(values), options.scale * len(jax.tree.leaves(dots)) * dots[0]))
        x, first, second = edit((x, data + 1, data + 2))
        with jax.named_scope("site"):
            for options.scale in 2.0, 5.0:
                x = fn(x, first, second)
        return x.sum()

    mix = lambda inputs: (inputs[0], inputs[0] + inputs[1], inputs[2])
    assert_close(step_through(patch(jax.grad(loss), inputs={"site": mix}), X, X), jnp.full(2, (2 * 2.0) * (2 * 5.0)))


def test_the_function_runs_in_place_of_a_rule_that_an_edit_makes_needless():
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (2 * x, None), lambda _, g: (g,))
    step = jax.value_and_grad(lambda x: x + jax.named_scope("site")(fn)(x))
    assert step_through(patch(step, inputs={"site": lax.stop_gradient}), 3.0) == (6, 1)


def test_a_rule_that_only_a_pullback_needs_runs_at_its_call():
    loss = lambda weight, x: jax.named_scope("outer")(lambda: loss_with(with_jvp)(x) * weight)()
    of_data = lambda call, g: ((None, call.pullback(g)[0][0].sum()), None)
    found = step_through(patch(jax.grad(loss), backward={"outer": of_data}), 1.0, X)
    assert_close(found, step_through(jax.grad(loss, 1), 1.0, X).sum())


def test_a_rule_that_fails_at_its_call_does_not_get_a_later_chance():
    def loss(x):
        options, fn = Options(), jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (primals[0], options.later * tangents[0]))
        with jax.named_scope("site"):
            x, options.later = fn(x), 2.0
        return x

    with pytest.raises(ValueError, match="fails at its call: AttributeError"):
        step_through(patch(jax.grad(loss), **EDITS["backward"][0]), 1.0)


@pytest.mark.parametrize(("make", "around"), [(with_jvp, "jit"), (with_vjp, "vmap"), (with_jvp, "shard_map")])
def test_a_rule_within_an_edit_runs_at_its_call(make, around):
    edit = lambda x: x * loss_with(make, AROUND.get(around, lambda fn: fn))(x)
    loss = lambda x: tap(x, "h").sum()
    found = step_through(patch(jax.grad(loss), intermediates={"h": edit}), X)
    assert_close(found, step_through(jax.grad(lambda x: loss(edit(x))), X))


@pytest.mark.parametrize(("make", "around"), [(with_jvp, None), (with_vjp, "jit"), (with_jvp, "remat")])
def test_so_does_one_under_the_new_flags(make, around):
    with upgraded_jax():
        test_a_rule_within_an_edit_runs_at_its_call(make, around)


@pytest.mark.parametrize("around", [None, "jit", "scan", "vmap"])
@pytest.mark.parametrize("make", [with_symbolic_jvp, with_symbolic_vjp])
def test_one_with_symbolic_zeros_is_refused_if_what_it_reads_has_changed(make, around):
    with pytest.raises(ValueError, match=r"edit of 'h' calls .* has changed since the call"):
        test_a_rule_within_an_edit_runs_at_its_call(make, around)


# The state, how a rule reads it, and how an edit changes it.
HIDDEN_CHANGES = {
    "array": (lambda: np.ones(1), lambda state: state[0], lambda state: state.fill(5)),
    "object": (lambda: {"a": (1.0,)}, lambda state: state["a"][0], lambda state: state.update(a=(5.0,))),
    "removal": (lambda: [1.0, 5.0], lambda state: state[-1], list.pop),
    "set": (set, len, lambda state: state.add("a")),
    "NumPy's generator": (np.random.default_rng, np.random.Generator.random, np.random.Generator.random),
    "Python's generator": (random.Random, random.Random.random, random.Random.random),
    "iterator": (itertools.count, next, next),
}


@pytest.mark.parametrize("change", HIDDEN_CHANGES)
def test_so_is_one_whose_state_has_changed_in_any_other_way(change):
    make, read, write = HIDDEN_CHANGES[change]

    def edit(x, is_changed):
        state, fn = make(), jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda xs, dots: (xs[0], (3 + 0 * read(state)) * dots[0]), symbolic_zeros=True)
        return fn(x), is_changed and write(state)

    gradient = jax.grad(lambda x: tap(x, "h"))
    step = lambda is_changed: patch(gradient, intermediates={"h": lambda x: edit(x, is_changed)[0]})
    with pytest.raises(ValueError, match=r"edit of 'h' calls .* since the call"):
        step_through(step(True), 1.0)
    assert change == "iterator" or step_through(step(False), 1.0) == 3


SLOPE = 3.0


@pytest.mark.parametrize("name", ["SLOPE", "UNREAD"])
def test_of_its_globals_only_those_count_that_it_names(name, monkeypatch, tmp_path):
    gradient = jax.grad(lambda x: tap(x, "h"))
    with (tmp_path / "log").open("w") as log:
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda xs, dots: (xs[0], log.writable() * SLOPE * dots[0]), symbolic_zeros=True)
        edit = lambda x: (fn(x), monkeypatch.setitem(globals(), name, 5.0))[0]
        step = patch(gradient, intermediates={"h": edit})
        if name == "UNREAD":
            assert step_through(step, 1.0) == 3
        else:
            with pytest.raises(ValueError, match="has changed since the call"):
                step_through(step, 1.0)


@pytest.mark.parametrize("make", [with_symbolic_jvp, with_symbolic_vjp])
def test_a_kept_step_follows_what_such_a_rule_reads_or_refuses_it(make):
    options, calls = Options(), []

    def edit(x):
        options.scale = at_call
        x, options.scale = make(options)(x), afterwards
        calls.append(1)
        return x

    patched = patch(jax.jit(jax.grad(lambda x: tap(x, "h").sum())), intermediates={"h": edit})
    for at_call in 2.0, 3.0:
        afterwards = at_call
        assert_close(patched(X), jnp.full(2, at_call))
    at_call = 5.0
    with pytest.raises(ValueError, match="has changed since the call"):
        patched(X)
    assert len(calls) == 3


@pytest.mark.parametrize("columns", [slice(None), slice(1, None)], ids=["whole", "strided"])
def test_a_mapped_file_within_its_reach_is_not_copied(columns, tmp_path):
    tokens = np.memmap(tmp_path / "tokens", np.uint8, "w+", shape=(2**13, 2**13))[:, columns]
    fn = jax.custom_jvp(lambda x: x)
    fn.defjvp(lambda xs, dots: (xs[0], tokens.itemsize * dots[0]), symbolic_zeros=True)
    patched = patch(jax.grad(lambda x: tap(x, "h").sum()), intermediates={"h": lambda x: fn(x)})
    tracemalloc.start()
    try:
        assert_close(patched(X), jnp.ones(2))
        assert tracemalloc.get_traced_memory()[1] < tokens.nbytes
    finally:
        tracemalloc.stop()


def test_a_change_in_a_mapped_file_is_refused(tmp_path):
    scale = np.memmap(tmp_path / "scale", np.float32, "w+", shape=1)
    fn = jax.custom_jvp(lambda x: x)
    fn.defjvp(lambda xs, dots: (xs[0], float(scale[0]) * dots[0]), symbolic_zeros=True)

    def edit(x):
        for scale[0] in 2.0, 5.0:
            x = fn(x)
        return x

    with pytest.raises(ValueError, match="has changed since the call"):
        patch(jax.grad(lambda x: tap(x, "h").sum()), intermediates={"h": edit})(X)


def test_such_a_rule_may_change_what_it_reads_itself():
    def run(wrap):
        runs, fn = [], jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda xs, dots: (xs[0], runs.append(1) or (1 + len(runs)) * dots[0]), symbolic_zeros=True)
        return step_through(wrap(lambda x: fn(fn(x))), X), runs

    loss = lambda x: tap(x, "h").sum()
    found = run(lambda edit: patch(jax.grad(loss), intermediates={"h": edit}))
    assert_close(found, run(lambda edit: jax.grad(lambda x: loss(edit(x)))))


def product_by_jvp(first, second):
    fn = eqx.filter_custom_jvp(jnp.multiply)
    terms = lambda xs, dots: [x * dot for x, dot in zip(xs[::-1], dots, strict=True) if dot is not None]
    fn.def_jvp(lambda xs, dots: (fn(*xs), sum(terms(xs, dots))))
    return fn(first, second)


def product_by_vjp(first, second):
    """It keeps only the residuals that it needs."""
    fn = jax.custom_vjp(jnp.multiply)
    slope = lambda own, other: jnp.sin(other.value) if own.perturbed else None
    forward = lambda a, b: (a.value * b.value, (slope(a, b), slope(b, a)))
    fn.defvjp(forward, lambda slopes, g: jax.tree.map(g.__mul__, slopes), symbolic_zeros=True)
    return fn(first, second)


@pytest.mark.parametrize("is_scanned", [False, True])
@pytest.mark.parametrize("product", [product_by_jvp, product_by_vjp])
def test_such_a_rule_may_get_data_or_a_first_carry_beside_a_differentiated_value(product, is_scanned):
    def loss(weight, x, edit=lambda y, inputs: y):
        layer = lambda x, _: (edit(jax.named_scope("layer")(jnp.multiply)(x, weight), [x]), None)
        return (lax.scan(layer, x, length=2) if is_scanned else layer(x, None))[0].sum()

    edit = lambda y, inputs: product(y, inputs[0])
    found = patch(jax.jit(jax.grad(loss)), intermediates={"**/layer": edit})(X / 3, X)
    assert_close(found, step_through(jax.grad(functools.partial(loss, edit=edit)), X / 3, X))


def test_so_it_may_with_the_gradient_outside():
    def loss(weight, x, edit=lambda pair: pair):
        return lax.scan(lambda x, _: (edit(tap((x * weight, x), "pair"))[0], None), x, length=2)[0].sum()

    edit = lambda pair: (product_by_vjp(*pair), pair[1])
    found = jax.grad(patch(jax.jit(loss), intermediates={"**/pair": edit}))(X / 3, X)
    assert_close(found, step_through(jax.grad(functools.partial(loss, edit=edit)), X / 3, X))


def test_a_step_whose_edit_calls_such_a_rule_is_kept():
    traces = []
    step = jax.jit(jax.grad(lambda x: traces.append(x.shape) or tap(x, "h").sum()))
    patched = patch(step, intermediates={"h": lambda h: product_by_jvp(h, lax.stop_gradient(h))})
    assert_close(patched(X), X)
    traces.clear()
    assert_close(patched(2 * X), 2 * X)
    assert not traces


def test_an_edit_may_use_a_value_that_the_function_hands_to_it():
    handed = []
    loss = lambda weight, x: handed.append(weight) or frozen(with_jvp)(weight, x)
    found = patch(jax.grad(loss), inputs={"site": lambda x: x + handed[-1]})(0.5, X)
    assert_close(found, step_through(jax.grad(frozen(with_jvp, edit=jnp.add)), 0.5, X))
