"""The histogram without edges, 64 bits, large integers and `jax_debug_nans`, against NumPy and exact arithmetic."""

import bisect
import functools
import re
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from test_reducers import KEEP, LARGEST, REDUCERS, X, assert_near, by_numpy, everything

import jaxtap

POWERS = 2.0 ** np.arange(-126, 129)
OCTAVES = np.concatenate([-POWERS[::-1], POWERS])
binned = jaxtap.histogram()
eagerly = everything.__wrapped__


def in_octaves(x):
    return np.histogram(np.asarray(x).astype(np.float64), OCTAVES)[0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "int8", "bool"])
def test_narrower_dtypes_have_the_same_bins(dtype):
    x = jnp.asarray(X).astype(dtype)
    assert binned(x).tolist() == in_octaves(x).tolist()


def test_without_edges_integers_complex_numbers_and_nothing():
    integers = np.array([-(2**31), -(2**25) - 1, 0, 2**25 - 1, 2**31 - 1], np.int32)
    assert binned(integers).tolist() == in_octaves(integers).tolist()
    complexes = np.array([3 + 4j, LARGEST * (1 + 1j), np.inf], np.complex64)
    assert binned(complexes).tolist() == in_octaves([5, LARGEST]).tolist()
    assert binned(jnp.ones((0, 3))).tolist() == [0] * 509
    assert binned(jax.random.key(0)) is None


def test_without_edges_float64_has_its_whole_range():
    largest, powers = np.finfo(np.float64).max, 2.0 ** np.arange(-1022, 1024)
    x = np.array([-largest, -1e-300, 0, 1, 1e300, largest, np.inf])
    expected = np.histogram(x, np.concatenate([[-largest], -powers[::-1], powers, [largest]]))[0]
    assert binned(x).tolist() == expected.tolist()


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_without_edges_a_sharded_value_is_not_gathered(axis_type):
    with jax.set_mesh(make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2)):
        x, keep = jax.device_put((X, KEEP), (P("a", None, "b"), P("a")))
        compiled = jax.jit(lambda x, keep: (binned(x, mask=keep), jax.vmap(binned)(x))).lower(x, keep).compile()
        whole, rows = compiled(x, keep)
        shards = jax.jit(jax.shard_map(lambda x: binned(x)[None], in_specs=P("a"), out_specs=P("a")))(
            jax.device_put(X, P("a"))
        )
    assert whole.tolist() == in_octaves(X[np.broadcast_to(KEEP, X.shape)]).tolist()
    assert rows.tolist() == [in_octaves(row).tolist() for row in X]
    assert shards.tolist() == [in_octaves(half).tolist() for half in np.split(X, 2)]
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_without_edges_a_large_value_is_counted_in_parts(axis_type):
    x = np.random.default_rng(0).standard_normal((4, 2**20), np.float32)
    with jax.set_mesh(make_mesh((4,), ("a",), axis_types=(axis_type,))):
        sharded = jax.device_put(x, P(None, "a"))
        compiled = jax.jit(lambda x: binned(x, mask=x < 1)).lower(sharded).compile()
        assert compiled(sharded).tolist() == in_octaves(x[x < 1]).tolist()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


WIDE = {
    "int64": (X.astype(np.float64) * 2**40).astype(np.int64),
    "uint64": np.array([0, 2, 2**63, 2**64 - 1], np.uint64),
    "huge": X.astype(np.float64) * 1e100,
    "tiny": X.astype(np.float64) * 1e-100,
    "close": 1 + 1e-9 * X.astype(np.float64),
    "complex": X.astype(np.complex128) * (1e60 + 1e61j),
    "big-endian": X.astype(">f8"),
    "int": 2**40,
    "long int": 10**30,
    "float": 1e100,
}


@pytest.mark.parametrize("name", WIDE)
def test_64_bits_from_the_host_are_kept_without_x64(name):
    found = eagerly(WIDE[name])
    assert all(isinstance(leaf, np.ndarray | np.generic) for leaf in jax.tree.leaves(found))
    assert_near(found, by_numpy(WIDE[name]), tol=1e-9)


def test_a_64_bit_constant_in_a_32_bit_program():
    found = jax.jit(lambda keep: eagerly(WIDE["int64"], keep))(KEEP)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(found)} == {"float32", "int32"}
    assert_near(found, by_numpy(WIDE["int64"], KEEP))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_the_last_digits_of_large_integers_count(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for values in ([high, high - 1, high - 5], [low, low + 1, low + 5], [high, low + 4, 0]):
        found = jaxtap.stats(np.array([*values, 77], dtype), mask=np.arange(4) < 3)
        assert_near([found["mean"], found["std"]], [sum(values) / 3, statistics.pstdev(values)])


def test_64_bit_integers_beside_an_edge():
    values, edges = [2**60 - 1, 2**60, 2**61, 2**61 + 1], [0, 2**60, 2**61]
    assert jaxtap.histogram(edges)(np.array(values)).tolist() == [1, 2]
    expected = [bisect.bisect(OCTAVES.tolist(), value) - 1 for value in values]
    assert np.repeat(np.arange(509), binned(np.array(values))).tolist() == expected


@pytest.mark.parametrize("bad", [[0, 0], [-np.inf, 1], [-np.inf, np.inf], [np.nan, 1]], ids=str)
def test_no_reducer_raises_or_changes_under_debug_nans(bad):
    x = np.array([*bad, 0, 0], np.float32)
    expected = by_numpy(x)
    with jax.debug_nans(True):
        eager, traced, counts = eagerly(x), [], binned(x)
        jax.jit(lambda x: jax.debug.callback(traced.append, eagerly(x)))(x)
        jax.effects_barrier()
    assert_near(eager, expected)
    assert_near(traced[0], expected)
    assert counts.tolist() == in_octaves(x).tolist()


def test_under_debug_nans_a_watched_step_raises_for_its_own_nans_only():
    step = jax.jit(lambda x: jax.nn.softmax(jaxtap.tap(jnp.where(x > 1, x, -jnp.inf), "logits")))
    logged, x = [], jnp.arange(4.0)
    watched = jaxtap.watch(step, lambda taps, _: logged.append(taps.intermediates["logits"]), reduce=REDUCERS)
    watched(x)
    with jax.debug_nans(True):
        assert_near(watched(x), step(x))
        with pytest.raises(Exception, match="nan") as raised:
            watched(0 * x)
    assert raised.typename.endswith("FloatingPointError")  # With JAX 0.10, its internal one gets out.
    assert len(logged) == 2
    assert_near(logged[1], by_numpy(np.array([-np.inf, -np.inf, 2, 3])))


def with_hidden_nan(x):
    logits = jaxtap.tap(jnp.where(x > 1, x, -jnp.inf), "logits")
    return jnp.exp(logits).sum() + jnp.where(x > 0, jaxtap.tap(x / x, "ratio"), 0).sum()


@pytest.mark.parametrize("reduce", [None, jaxtap.stats])
def test_under_debug_nans_taps_are_as_without_it(reduce):
    x, events = jnp.arange(4.0), []
    expected = {"logits": np.array([-np.inf, -np.inf, 2, 3]), "ratio": np.array([np.nan, 1, 1, 1])}
    if reduce is not None:
        expected = {path: by_numpy(value)["stats"] for path, value in expected.items()}
    with jax.debug_nans(True):
        _, taps = jaxtap.transform(jax.jit(with_hidden_nan), reduce=reduce)(x)
        jaxtap.stream(jax.jit(with_hidden_nan), events.append, reduce=reduce)(x)
        jax.effects_barrier()
    assert_near(dict(taps.intermediates), expected)
    assert_near({event.path: event.value for event in events}, expected)


def test_under_debug_nans_the_users_jit_raises_for_a_nan_in_a_tap_but_not_for_a_mask():
    tapped = lambda where: jax.jit(jaxtap.transform(with_hidden_nan, where=where, reduce=jaxtap.stats))
    with jax.debug_nans(True):
        _, taps = tapped("logits")(jnp.arange(4.0))
        assert_near(taps.intermediates["logits"], by_numpy([-np.inf, -np.inf, 2, 3])["stats"])
        assert_near(jaxtap.pool(taps, taps).intermediates["logits"], taps.intermediates["logits"])
        with pytest.raises(Exception, match="nan") as raised:
            tapped("ratio")(jnp.arange(4.0))
    assert raised.typename.endswith("FloatingPointError")


def test_under_debug_infs_only_the_infinities_of_the_function_raise():
    step = jax.jit(lambda x: 1 / jnp.exp(jaxtap.tap(jnp.where(x > 1, x, -jnp.inf), "logits")).sum())
    x = jnp.arange(4.0)
    with jax.debug_infs(True):
        assert jaxtap.absmax(np.array([1, -np.inf], np.float32)) == np.inf
        _, taps = jaxtap.transform(step)(x)
        with pytest.raises(Exception, match="inf") as raised:
            jaxtap.transform(step)(0 * x)
    assert raised.typename.endswith("FloatingPointError")
    assert taps.intermediates["logits"].tolist() == [-np.inf, -np.inf, 2, 3]


def test_under_debug_nans_a_gradient_call_keeps_its_nan_statistics():
    loss = lambda x: jax.nn.sigmoid(jaxtap.tap(x, "logits")).sum()
    with jax.debug_nans(True):
        _, taps = jaxtap.grad_with_taps(loss, reduce=jaxtap.stats)(jnp.array([-jnp.inf, jnp.inf]))
        with pytest.raises(Exception, match=r"invalid value \(nan\)"):
            jaxtap.grad_with_taps(lambda x: 0 * jnp.sqrt(jaxtap.tap(x, "x")), reduce=jaxtap.stats)(0.0)
    assert np.isnan(taps.intermediates["logits"]["mean"])


@pytest.mark.parametrize("wrap", [jaxtap.transform, functools.partial(jaxtap.stream, on_event=id)])
def test_under_debug_nans_the_error_names_the_operation_of_the_function(wrap):
    def step(x):
        return jnp.log(jnp.exp(jaxtap.tap(jnp.where(x > 1, x, -jnp.inf), "logits")) - 1)

    for fn in (step, jax.jit(step, donate_argnums=0)):
        with jax.debug_nans(True), pytest.raises(Exception, match="nan") as raised:
            wrap(fn, reduce=jaxtap.stats)(jnp.arange(4.0))
        # With JAX 0.10, its internal error gets out of a jitted function, and names only that.
        assert "encountered in log" in str(raised.value) or raised.typename == "InternalFloatingPointError"
