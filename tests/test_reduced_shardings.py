"""Values with `reduced` and `unreduced` mesh axes, as in gradient accumulation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from models import assert_close, normal

import jaxtap
from jaxtap import tap

WEIGHTS, BATCHES = np.asarray(normal(0, 2, 2)), np.asarray(normal(1, 3, 4, 2))
GRADIENTS = np.stack([2 * batch.T @ batch @ WEIGHTS for batch in BATCHES])


@pytest.fixture
def arguments():
    with jax.set_mesh(make_mesh((4,), ("data",), (AxisType.Explicit,))):
        yield jax.device_put(WEIGHTS, P(None, None, reduced={"data"})), jax.device_put(BATCHES, P(None, "data"))


def loss(weights, batch):
    return ((batch @ tap(weights, "weights")) ** 2).sum()


def accumulate(weights, batches):
    """Adds up the gradients on each device, and sums over the devices once, at the end."""
    zeros = jax.reshard(jnp.zeros((2, 2)), P(None, None, unreduced={"data"}))
    total, _ = jax.lax.scan(lambda total, batch: (total + jax.grad(loss)(weights, batch), None), zeros, batches)
    return total


@pytest.mark.parametrize("reduce", [None, jaxtap.rms, jnp.max], ids=["whole", "rms", "own"])
def test_an_unreduced_value_is_captured_as_its_sum_and_a_reduced_one_as_it_reads(arguments, reduce):
    total, taps = jax.jit(jaxtap.transform(accumulate, reduce=reduce))(*arguments)
    rows = (lambda rows: rows) if reduce is None else jax.vmap(reduce)
    assert_close(jax.reshard(total, P()), GRADIENTS.sum(0), 1e-4)
    found = taps.intermediates["weights"], taps.adjoints["weights"], taps.carries["scan"]
    assert_close(found, (rows(np.stack([WEIGHTS] * 3)), rows(GRADIENTS), rows(GRADIENTS.cumsum(0))), 1e-4)


def test_they_are_streamed(arguments):
    events = []
    jax.jit(jaxtap.stream(accumulate, events.append))(*arguments)
    jax.effects_barrier()
    for kind, rows in {"intermediates": [WEIGHTS] * 3, "adjoints": GRADIENTS, "carries": GRADIENTS.cumsum(0)}.items():
        assert_close([event.value for event in events if event.kind == kind], list(rows), 1e-4)


def test_a_leaf_without_a_gradient_has_a_zero_adjoint(arguments):
    _, taps = jax.jit(jaxtap.grad_with_taps(lambda w, x: (tap(w, "unused"), x.sum())[1]))(*arguments)
    assert_close(taps.adjoints["unused"], np.zeros((2, 2)))


def test_a_nan_is_found_among_them(arguments):
    weights, batches = arguments
    assert jaxtap.find_nan(jax.jit(accumulate))(weights, batches) is None
    step = jax.jit(lambda weights, batches: accumulate(weights, jax.named_scope("root")(jnp.sqrt)(batches)))
    assert jaxtap.find_nan(step)(weights, batches).path == "root"


def test_a_while_loop_that_carries_them_is_streamed(arguments):
    def twice(weights, batches):
        add = lambda state: (state[0] + 1, state[1] + jax.grad(loss)(weights, batches[0]))
        return jax.lax.while_loop(lambda state: state[0] < 2, add, (0, accumulate(weights, batches)))[1]

    events = []
    total = jax.jit(jaxtap.stream(twice, events.append, where="weights#1", capture="adjoints"))(*arguments)
    jax.effects_barrier()
    assert_close(jax.reshard(total, P()), GRADIENTS.sum(0) + 2 * GRADIENTS[0], 1e-4)
    assert_close([event.value for event in events], [GRADIENTS[0]] * 2, 1e-4)


def in_shard_map(x):
    square = lambda x: tap(jax.lax.pcast(x.T @ x, "data", to="unreduced"), "square")
    return jax.shard_map(square, in_specs=P("data"), out_specs=P(None, None, unreduced={"data"}))(x)


def second_derivative(x):
    square = lambda x: jnp.einsum("ni,nj->ij", x, x, out_sharding=P(None, None, unreduced={"data"}))
    first = jax.grad(lambda x: (jax.reshard(square(x), P()) ** 2).sum())
    return jax.grad(lambda x: (first(x) ** 2).sum())(x)


@pytest.mark.parametrize("fn", [in_shard_map, second_derivative])
def test_a_nan_is_followed_through_what_jax_runs_only_compiled(arguments, fn):
    step = jax.jit(lambda batches: fn(jax.named_scope("root")(jnp.sqrt)(batches[0])))
    assert jaxtap.find_nan(step)(arguments[1]).path == "root"
