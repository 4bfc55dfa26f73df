"""Sites in a region of `auto_axes` or `explicit_axes`, whose values have another mesh in their types."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from models import assert_close

import jaxtap

GRID = np.array([[1.0, 2], [3, 4]])
POWERS = np.array([1.0, 2, 4])[:, None, None]
double = jax.named_scope("y")(lambda x: x + x)
ROWS = {"in_specs": P("rows"), "out_specs": P("rows"), "axis_names": {"rows"}}


@pytest.fixture(params=[AxisType.Explicit, AxisType.Auto], ids=["auto_axes", "explicit_axes"])
def region(request):
    with jax.set_mesh(make_mesh((2, 2), ("rows", "columns"), (request.param,) * 2)):
        if request.param is AxisType.Explicit:
            yield jax.sharding.auto_axes(out_sharding=P("rows", "columns"))
        else:
            yield jax.sharding.explicit_axes(in_sharding=(P("rows", "columns"),))


def grid():
    return jax.device_put(GRID, P("rows", "columns"))


def scanned(step):
    return lambda x: lax.scan(lambda x, _: (step(x), None), x, length=3)[0]


def in_branch(step):
    return lambda x: lax.cond(x.sum() > 0, step, lambda x: x, x)


programs = pytest.mark.parametrize(
    "program",
    [
        lambda region: scanned(region(double)),
        lambda region: region(scanned(double)),
        lambda region: scanned(in_branch(region(double))),
    ],
    ids=["in_a_scan", "around_a_scan", "in_a_branch"],
)


@programs
def test_values_and_adjoints(region, program):
    grad, taps = jaxtap.grad_with_taps(lambda x: program(region)(x).sum(), where="y")(grid())
    found = grad, taps.intermediates["y"], jax.reshard(taps.adjoints["y"], P()) * grid()
    assert_close(found, (np.full((2, 2), 8), 2 * POWERS * GRID, POWERS[::-1] * GRID))


@programs
def test_a_stream(region, program):
    events = []
    jax.grad(jaxtap.stream(lambda x: program(region)(x).sum(), events.append, where="y", every=2, buffer=2))(grid())
    jax.effects_barrier()
    assert [event.step for event in events] == [(0,), (2,), (2,), (0,)]
    assert_close([event.value for event in events], [2 * GRID, 8 * GRID, np.ones((2, 2)), np.full((2, 2), 4)])


def test_a_value_keeps_its_sharding_and_can_be_used_in_an_edit(region):
    fn = jax.jit(region(double))
    y = jaxtap.transform(fn)(grid())[1].intermediates["y"]
    assert y.sharding.shard_shape(y.shape) == (1, 1)
    assert_close(jaxtap.patch(fn, intermediates={"y": lambda value: value + y})(grid()), 4 * GRID)


def test_a_while_loop(region):
    loop = lambda x: lax.while_loop(lambda x: x.sum() < 80, region(double), x)
    _, taps = jaxtap.transform(loop, where="y", max_steps=3, reduce=jnp.sum)(grid())
    assert_close(taps.intermediates["y"], np.array([20, 40, 80]))


def test_edits_and_rules_get_their_step(region):
    loss = lambda x: scanned(region(double))(x).sum()
    edited = jaxtap.patch(loss, intermediates={"y": lambda y, step: y * (step[0] + 1)})
    ruled = jaxtap.patch(loss, backward={"y": lambda call, g, step: call.pullback(g * (step[0] + 1))})
    assert_close((edited(grid()), jax.grad(ruled)(grid())), (480, np.full((2, 2), 48)))


@pytest.mark.parametrize("is_within", [False, True])
def test_a_reducer_in_a_shard_map_gets_a_sharded_argument(region, is_within):
    mapped = jax.shard_map(double, **ROWS)
    fn = jax.jit(region(mapped) if is_within else mapped)
    _, taps = jaxtap.transform(fn, reduce=lambda y, args: y.sum() / args[0].sum())(grid())
    assert_close(taps.intermediates["y"], np.array([0.6, 1.4]))


def test_sites_within_and_without_are_stacked(region):
    _, taps = jaxtap.transform(lambda x: region(double)(double(x)))(grid())
    assert_close(taps.intermediates.stack("y"), np.stack([2 * GRID, 4 * GRID]))
