"""`find_nan` within `shard_map` and `pmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import first_devices, make_mesh
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxtap import find_nan

log = jax.named_scope("log")(jnp.log)


def over_four(fn, in_specs=P("d"), out_specs=P("d"), **options):  # noqa: B008
    mesh = make_mesh((4,), ("d",), (AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)


def negative_at(*indices, shape=(8,)):
    return jnp.ones(shape).at[tuple(np.transpose(indices)) if len(shape) > 1 else np.array(indices)].set(-1)


def place(report):
    return report.path, report.step, report.shard, report.index


def test_the_printed_report_names_the_shard():
    report = find_nan(over_four(lambda x: log(x)))(negative_at(5))
    assert str(report).startswith("The NaN began in the forward pass, in 'log', on shard d=2, at index [1]. It was")
    assert __file__ in report.source
    assert report in {report}
    unnamed = find_nan(jax.pmap(log, devices=first_devices(4)))(negative_at(5).reshape(4, 2))
    assert "in 'log', on shard 2, at index [1]." in str(unnamed)
    assert unnamed.shard == {"pmap": 2}


def test_a_nan_from_outside_has_no_shard():
    fn = lambda x: over_four(lambda y: lax.psum(y, "d"), out_specs=P())(log(x))[1]
    assert place(find_nan(fn)(negative_at(2, 7))) == ("log", (), {}, (7,))


def test_an_overflow_in_a_collective():
    fn = over_four(lambda x: lax.psum(x, "d"), out_specs=P())
    assert find_nan(fn, inf=True)(jnp.full(4, 3e38)).operation == "psum"


COLLECTIVES = {
    "psum": lambda y: lax.psum(y, "d"),
    "ppermute": lambda y: lax.ppermute(y, "d", [(0, 1), (1, 2), (2, 3), (3, 0)]),
    "all_gather": lambda y: lax.all_gather(y, "d")[2],
    "all_to_all": lambda y: lax.all_to_all(y, "d", 0, 0, tiled=True),
    "psum_scatter": lambda y: lax.psum_scatter(y, "d", tiled=True),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_the_shard_is_that_of_the_element_which_a_collective_brought(name):
    moved = jax.jit(over_four(COLLECTIVES[name]))
    target = np.flatnonzero(moved(jnp.zeros(16).at[11].set(1)))[-1]
    fn = lambda x: over_four(lambda x: COLLECTIVES[name](log(x)))(x)[target]
    assert place(find_nan(fn)(negative_at(0, 5, 10, 11, shape=(16,)))) == ("log", (), {"d": 2}, (3,))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_that_take_different_branches(check_vma):
    root = jax.named_scope("root")(jnp.sqrt)
    fn = over_four(lambda x: lax.switch(lax.axis_index("d"), [jnp.sin, log, jnp.cos, root], x), check_vma=check_vma)
    assert place(find_nan(fn)(negative_at(0, 4, 7))) == ("root", (), {"d": 3}, (1,))


def test_shards_whose_loops_have_different_lengths():
    def count(x):
        body = lambda state: (state[0] + 1, state[1] + log(x - state[0]))
        return lax.while_loop(lambda state: state[0] <= lax.axis_index("d"), body, (0, x))[1]

    # The first two shards would make a NaN in the step after their last.
    x = jnp.array([0.5, 0.5, 1.5, 1.5, 9, 9, 9, 2.5])
    assert place(find_nan(over_four(count))(x)) == ("log", (3,), {"d": 3}, (1,))


def test_a_loop_that_would_not_end_on_the_shards_that_skip_it():
    halve = lambda x: log(-lax.while_loop(lambda y: y[0] > 1, lambda y: y / 2, x))
    fn = over_four(lambda x: lax.cond(jnp.isfinite(x[0]), halve, jnp.zeros_like, x))
    assert find_nan(fn)(jnp.array([np.inf, -1, 4, -1])).shard == {"d": 2}


def test_keys_and_rows_of_a_scan_within_shards():
    def noisy(key, xs):
        def step(key, x):
            key, own = jax.random.split(key)
            return key, log(x + 0.1 * jax.random.uniform(own))

        return lax.scan(step, key[0], xs)[1]

    report = find_nan(over_four(noisy))(jax.random.split(jax.random.key(0), 4), negative_at(3))
    assert place(report) == ("log", (1,), {"d": 1}, ())


@pytest.mark.parametrize("outside", [True, False])
def test_the_index_begins_with_the_example_in_a_shard(outside):
    scale = lambda x: (1e30 * jnp.eye(3)) @ x
    x = jnp.ones((8, 12)).at[5, 7].set(1e10)
    fn = jax.vmap(over_four(scale)) if outside else over_four(jax.vmap(scale), P(None, "d"), P(None, "d"))
    assert place(find_nan(fn, inf=True)(x)) == ("", (), {"d": 2}, (5, 1))


def test_an_explicit_mesh_that_is_mapped_in_part():
    with jax.set_mesh(make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)):
        mean = jax.shard_map(lambda x: lax.pmean(log(x), "a"), in_specs=P("a"), out_specs=P(), axis_names={"a"})
        x = jax.device_put(np.asarray(negative_at((3, 2), shape=(4, 4))), P("a", "b"))
        report = find_nan(jax.jit(jax.grad(lambda x: (mean(x) ** 2).sum())))(x)
    assert place(report) == ("log", (), {"a": 1}, (1, 2))


def test_a_gradient_that_stays_unreduced():
    def loss(w, x):
        local = jax.named_scope("root")(lambda w, x: jnp.sqrt(x * w))
        return jax.shard_map(local, out_specs=P("d"))(w, x).sum()

    with jax.set_mesh(make_mesh((4,), ("d",), (AxisType.Explicit,))):
        w = jax.device_put(np.ones(2, np.float32), P(reduced={"d"}))
        x = jax.device_put(jnp.abs(jnp.arange(8.0) - 5), P("d"))
        report = find_nan(jax.jit(jax.grad(loss)))(w, x)
    assert (report.direction, *place(report)) == ("backward", "root", (), {"d": 2}, (1,))


def test_a_ref_that_shards_write_to():
    def write(ref, x):
        ref[...] = log(x)
        ref[0] = x[0]

    fn = over_four(write, out_specs=None)
    sharding = jax.NamedSharding(make_mesh((4,), ("d",), (AxisType.Auto,)), P("d"))
    ref = jax.new_ref(jax.device_put(jnp.zeros(8), sharding))
    assert place(find_nan(jax.jit(fn))(ref, negative_at(2, 5))) == ("log", (), {"d": 2}, (1,))
    assert not ref[...].any()


def test_a_swallowed_nan_at_a_site_within_shards():
    fn = over_four(lambda x: jnp.nan_to_num(log(x)))
    assert find_nan(fn)(negative_at(6)) is None
    assert place(find_nan(fn, where="log")(negative_at(6))) == ("log", (), {"d": 3}, (0,))


def test_a_masked_nan_within_shards_gets_a_hint():
    fn = jax.grad(lambda x: over_four(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0))(x).sum())
    assert "hides it" in str(find_nan(fn)(negative_at(3)))
