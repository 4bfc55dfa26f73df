"""Under the step's own gradient, an edit leaves custom rules reading what they read in plain JAX."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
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
