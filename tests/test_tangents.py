"""`tangents`, against a `jvp` of a function that returns the value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from jax.sharding import AxisType, PartitionSpec
from models import MLP, XS, Mlp, W, X, assert_close, dense, energy, layer, normal, stack

import jaxtap
from jaxtap import tap


def pushed(fn):
    return lambda x: jax.jvp(fn, (x,), (normal(7, *x.shape),))[1]


def tangents(fn, *args, **options):
    return jaxtap.transform(fn, capture="tangents", **options)(*args)[1].tangents


def states(x, inside=lambda step: step):
    return jax.lax.scan(inside(lambda h, _: (layer(W, h),) * 2), x, length=3)[1]


def sharded(xs):
    mesh, rows = make_mesh((4,), ("data",), (AxisType.Auto,)), PartitionSpec("data")
    return jax.shard_map(lambda x: layer(W, x[0])[None], mesh=mesh, in_specs=rows, out_specs=rows)(xs)


def branches(xs):
    one = lambda x, is_taken: jax.lax.cond(is_taken, lambda: layer(W, x), lambda: 0 * x)
    return jax.vmap(one)(xs, np.array([True, False, False, True]))


# Each returns the rows of its site.
@pytest.mark.parametrize("fn", [states, lambda x: states(x, jax.checkpoint), sharded, branches])
def test_a_tangent_has_the_rows_of_its_value(fn):
    assert_close(tangents(pushed(fn), XS, where="layer")["layer"], jax.jit(pushed(fn))(XS))


def test_a_module_under_jacfwd_has_an_axis_over_the_input():
    found = tangents(jax.jacfwd(lambda x: Mlp().apply(MLP, x)), X[0])
    assert_close(found["hidden"], MLP["params"]["hidden"]["kernel"])
    assert list(found) == ["Mlp/hidden", "Mlp/out", "Mlp"]


def test_chosen_steps_of_a_while_loop_are_reduced():
    square = lambda x: jax.lax.while_loop(lambda x: x < 100, lambda x: tap(x * x, "x"), x)
    push = lambda x: jax.jvp(square, (x,), (1.0,))
    assert tangents(push, 2.0, steps=[2, 0, 3], reduce=jnp.negative)["x"].tolist() == [-8 * 2**7, -4, 0]


def test_a_leaf_that_does_not_move_has_zeros_and_an_integer_none():
    found = tangents(pushed(lambda x: tap((3 * x, jnp.cos(X), x.argmax()), "all")[0] + tap(x > 0, "mask")), X)
    assert_close(found["all"], (3 * normal(7, 2, 3), 0 * X, None))
    assert found["mask"] is None


@pytest.mark.parametrize("inside", [jax.jit, jax.checkpoint])
def test_a_gradient_within_the_jvp_or_around_it_changes_nothing(inside):
    expected, loss = jax.jit(pushed(states))(X), lambda x: energy(states(x, inside))
    assert_close(tangents(pushed(jax.grad(loss)), X, where="layer")["layer"], expected)
    _, taps = jaxtap.grad_with_taps(pushed(loss), where="layer", capture="tangents")(X)
    assert_close(taps.tangents["layer"], expected)


def test_of_nested_jvps_it_is_the_outermost():
    fn = lambda x, y: tap(2 * x + 3 * y, "h") ** 2
    inner = lambda x, y: jax.jvp(lambda x: jax.jit(fn)(x, y), (x,), (1.0,))[1]
    assert tangents(lambda y: jax.jvp(lambda y: inner(1.0, y), (y,), (1.0,)), 1.0)["h"] == 3
    with pytest.raises(ValueError, match="cannot tell which"):
        tangents(lambda y: jax.jvp(lambda z: z * inner(1.0, y), (y,), (1.0,)), 1.0, where="h")


def test_streams_and_watch():
    expected, events, logged = jax.jit(pushed(states))(X), [], []
    jaxtap.stream(pushed(states), events.append, where="layer", capture="tangents")(X)
    jaxtap.watch(jax.jit(pushed(states)), lambda taps, _: logged.append(taps), where="layer", capture="tangents")(X)
    jax.effects_barrier()
    assert [(event.kind, event.step) for event in events] == [("tangents", (step,)) for step in range(3)]
    assert_close(stack([event.value for event in events]), expected)
    assert_close(logged[0].tangents["layer"]["mean"], expected.mean((1, 2)))


def test_they_come_only_on_request():
    assert not jaxtap.transform(pushed(lambda x: layer(W, x)))(X)[1].tangents


def test_a_site_without_one_is_skipped():
    def fn(x):
        hidden = lambda x: tap(dense(MLP["params"]["hidden"], x * tap(jnp.cos(X), "frozen")), "hidden")
        return pushed(hidden)(tap(x, "before"))

    with pytest.warns(jaxtap.JaxtapWarning, match="2 selected site"):
        _, taps = jaxtap.transform(fn, capture="tangents")(X)
    assert list(taps.tangents) == ["hidden"]
    assert "outside every jvp" in taps.skipped["before"]["tangents"]
    assert "does not depend on" in taps.skipped["frozen"]["tangents"]


@pytest.mark.parametrize(
    "fn", [states, jax.grad(lambda x: states(x, jax.checkpoint).sum()), lambda x: jax.linearize(states, x)[0]]
)
def test_asking_where_no_jvp_is_taken(fn):
    with pytest.raises(ValueError, match=r"takes no jvp.*jax\.jvp or jax\.jacfwd"):
        tangents(fn, X)
