"""The built-in reducers against NumPy in float64."""

import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from models import assert_close

import jaxtap
from jaxtap._reducers import groups

EDGES = [-2.0, -0.5, 0.0, 1.0, 3.0]
X = np.random.default_rng(0).normal(0.5, 2, (8, 4, 12)).astype(np.float32)
X[X < -2.5] = 0
KEEP = np.random.default_rng(1).random((8, 4, 1)) < 0.6
LARGEST = float(np.finfo(np.float32).max)

binned = jaxtap.histogram(EDGES)
REDUCERS = {
    "rms": jaxtap.rms,
    "absmax": jaxtap.absmax,
    "stats": jaxtap.stats,
    "bins": binned,
    "fits": jaxtap.fits(jnp.float4_e2m1fn),  # It holds 0.5 to 6, so X has both ends to lose.
}

assert_near = functools.partial(assert_close, tol=1e-5, atol=0)


@jax.jit
def everything(x, mask=None):
    return {name: reducer(x, mask=mask) for name, reducer in REDUCERS.items()}


def by_numpy(x, mask=True):
    x = np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)
    x = x[np.broadcast_to(mask, x.shape)]
    with np.errstate(invalid="ignore"):
        rms, absmax = np.sqrt(np.mean(np.abs(x) ** 2)), np.abs(x).max()
        stats = {"mean": x.mean(), "std": np.inf if absmax == np.inf else x.std(), "rms": rms, "absmax": absmax}
    stats |= {"zeros": np.mean(x == 0), "nonfinite": np.mean(~np.isfinite(x))}
    bins = np.histogram(np.abs(x) if np.iscomplexobj(x) else x, EDGES)[0]
    sizes = np.maximum(np.abs(x.real), np.abs(x.imag))
    fits = {"underflow": np.mean((sizes > 0) & (sizes <= 0.25)), "overflow": np.mean(sizes > 6)}
    return {"rms": rms, "absmax": absmax, "stats": stats, "bins": bins, "fits": fits}


def by_numpy_per_row(*rows):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *map(by_numpy, *rows))


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "int32", "uint8", "bool"]
)
def test_real_dtypes_accumulate_in_float32(dtype):
    x = jnp.asarray(np.abs(X) if dtype == "uint8" else X).astype(dtype)
    found = everything(x)
    assert_near(found, by_numpy(x))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(found)} == {"float32", "int32"}


def test_complex():
    x = X + 1j * X[::-1]
    assert_near(everything(x), by_numpy(x))


@pytest.mark.parametrize("x", [X.astype(np.float64) / 3, X.astype(np.complex128) * (1 + 1j) / 3, np.array([2**40 + 1])])
def test_64_bits_stay_64_bits(x):
    with jax.enable_x64():
        assert_near(everything(x), by_numpy(x), tol=1e-13)
        assert jaxtap.rms(X).dtype == jnp.float32


@pytest.mark.parametrize(
    "x", [jnp.full(4096, 300, jnp.float16), jnp.array([-128, 5], jnp.int8), -3.0, np.array([-0.0, -1, 3, -7]), -abs(X)]
)
def test_extremes_scalars_and_signs(x):
    assert_near(everything(x), by_numpy(x))


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3)])
def test_empty_arrays_give_zeros(shape):
    assert not any(leaf.any() for leaf in jax.tree.leaves(everything(jnp.ones(shape))))


def test_an_array_that_is_offloaded_to_the_host():
    assert_near(jax.jit(lambda x: everything.__wrapped__(jax.device_put(x, jax.memory.Space.Host)))(X), by_numpy(X))


def test_keys_give_none():
    assert set(everything(jax.random.split(jax.random.key(0))).values()) == {None}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_the_whole_range_of_float32(dtype):
    for size in 10.0 ** np.arange(-34, 38):
        x = (size * (X + 1j * X[::-1] if dtype == "complex64" else X)).astype(jnp.dtype(dtype))
        assert_near(everything(x), by_numpy(x))


def test_the_ends_of_float32():
    signs = np.where(X > 0, 1.0, -1.0)
    for x in (LARGEST * signs, np.where(X > 0, X, -LARGEST), np.where(X.max() == X, 1e38, 1e-30), 1e-37 * signs):
        assert_near(everything(x.astype(np.float32)), by_numpy(x.astype(np.float32)))
    for size in (-LARGEST, 1.2e-38):
        found = everything(np.full_like(X, size))
        assert_near((found["rms"], found["stats"]["rms"], found["stats"]["mean"]), (abs(size), abs(size), size))


def test_the_whole_range_of_float64():
    x = X.astype(np.float64) / 3
    with jax.enable_x64():
        for size in (1e-300, 1e300):
            found = everything(size * x)
            assert_near((found["rms"] / size, found["stats"]["std"] / size), (by_numpy(x)["rms"], x.std()), tol=1e-13)


@pytest.mark.parametrize(("factor", "x"), [(0.125, np.where(X > 0, X, -LARGEST)), (-1e38, 0 * X)])
def test_a_constant_factor_that_xla_can_merge_with_the_scale(factor, x):
    found = jax.jit(lambda x: (jaxtap.rms(x * factor), jaxtap.stats(x * factor)))(x)
    assert_near(found, (by_numpy(x * factor)["rms"], by_numpy(x * factor)["stats"]))


@pytest.mark.parametrize("mask", [KEEP, X[0] > 1], ids=["padding", "fewer axes"])
def test_a_mask_hides_elements_whatever_they_hold(mask):
    for hidden in (0, np.nan, np.inf, LARGEST):
        for size in (1, 1e-30):
            assert_near(everything(np.where(mask, size * X, hidden), mask), by_numpy(size * X, mask))
    assert not any(leaf.any() for leaf in jax.tree.leaves(everything(X, np.zeros_like(mask))))


def test_a_mask_of_python_booleans():
    assert_near((jaxtap.rms(-3.0, mask=True), jaxtap.rms(np.array([1.0, 7.0]), mask=[False, True])), (3.0, 7.0))


@pytest.mark.parametrize("reducer", REDUCERS.values())
def test_bad_masks(reducer):
    with pytest.raises(ValueError, match=r"shape \(8, 4\), which does not broadcast to .*\(8, 4, 12\).*None\]"):
        reducer(X, mask=KEEP[..., 0])
    with pytest.raises(ValueError, match="does not broadcast"):
        reducer(X[0], mask=KEEP)
    with pytest.raises(ValueError, match="does not broadcast"):
        reducer(X[:1], mask=KEEP)
    with pytest.raises(TypeError, match=r"must hold booleans, not int32.*mask != 0"):
        reducer(X, mask=KEEP.astype(np.int32))
    with pytest.raises(TypeError, match="one array of booleans, not a dict"):
        reducer(X, mask={"keep": KEEP})


def with_neighbours(values):
    with np.errstate(over="ignore"):
        values = np.array(values).astype(np.float32)
        return np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn, np.float64])
def test_fits_agrees_with_a_cast(dtype):
    info = jnp.finfo(dtype)
    x = with_neighbours([0, -float(info.smallest_subnormal) / 2, 1e-42, 1, float(info.max), -np.inf, np.nan])
    with np.errstate(all="ignore"):
        underflow = (x != 0) & (x.astype(dtype) == 0)
    overflow = np.abs(x.astype(np.float64)) > float(info.max)
    assert_near(jaxtap.fits(dtype)(x), {"underflow": underflow.mean(), "overflow": overflow.mean()})


@pytest.mark.parametrize("dtype", [jnp.int8, bool, jnp.complex64, jnp.float8_e8m0fnu, "half precision", None, X])
def test_bad_dtypes_to_fit(dtype):
    with pytest.raises(ValueError, match=r"floating-point dtype.*jnp\.float16, not"):
        jaxtap.fits(dtype)


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_one_nonfinite_value_in_a_large_array_is_not_lost(bad):
    x = np.ones(100_000, np.float32)
    x[54_321] = bad
    assert_near(everything(x), by_numpy(x))


MIDDLING = np.tile(X, (8, 4, 1)) * np.linspace(0.5, 2, 64, dtype=np.float32)[:, None, None]  # It gets one pass.


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("mask", [None, np.tile(KEEP, (8, 4, 1))], ids=["whole", "masked"])
def test_stats_in_one_pass_and_where_that_would_be_wrong(dtype, mask):
    assert groups.group_axis(jnp.asarray(MIDDLING, dtype)) is not None
    sizes = 10.0 ** np.arange(-34, 37, 2) if dtype != "float16" else [1]
    spoiled = [np.where(MIDDLING.max() == MIDDLING, bad, MIDDLING) for bad in (np.nan, -np.inf)]
    for x in (*(size * MIDDLING for size in sizes), MIDDLING + 2, MIDDLING + 100, 0 * MIDDLING, *spoiled):
        x = x.astype(jnp.dtype(dtype))
        assert_near(jaxtap.stats(x, mask=mask), by_numpy(x, True if mask is None else mask)["stats"])


def test_stats_in_one_pass_under_vmap_and_grad():
    x = np.stack([MIDDLING, 1e-30 * MIDDLING])
    assert_near(jax.vmap(jaxtap.stats)(x), by_numpy_per_row(x)["stats"])
    found = jax.grad(lambda x: jaxtap.stats(x)["std"] + jaxtap.stats(x)["absmax"])(MIDDLING)
    is_peak = np.abs(MIDDLING) == np.abs(MIDDLING).max()
    expected = (MIDDLING - MIDDLING.mean()) / MIDDLING.std() / x[0].size + is_peak * np.sign(MIDDLING) / is_peak.sum()
    assert_near(found, expected, atol=1e-9)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("spec", [P("a", None, "b"), P(("a", "b")), P(None, "a")])
def test_stats_in_one_pass_gather_nothing(axis_type, spec):
    with jax.set_mesh(make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2)):
        x, keep = jax.device_put((MIDDLING, MIDDLING > -1), spec)
        assert groups.group_axis(x) is not None
        compiled = jax.jit(lambda x, keep: jaxtap.stats(x, mask=keep)).lower(x, keep).compile()
        assert_near(compiled(x, keep), by_numpy(MIDDLING, MIDDLING > -1)["stats"])
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


def test_std_around_a_large_mean_and_fractions_of_many_elements():
    x = np.random.default_rng(0).standard_normal(2**24 + 2**22, np.float32) + 1e4
    assert_near(jaxtap.stats(x)["std"], x.std(dtype=np.float64), tol=1e-4)
    x[3:] = 0
    assert_near(jaxtap.stats(x)["zeros"], 1 - 3 / x.size, tol=2e-7)
    assert binned(x).tolist() == [0, 0, x.size - 3, 0]


def test_size_beyond_32_bits():
    logits = jax.ShapeDtypeStruct((2**17, 2**17), jnp.bfloat16)
    shapes = jax.eval_shape(everything, logits)
    assert {leaf.shape for leaf in shapes["stats"].values()} == {()}
    assert shapes["bins"].dtype == jnp.float32
    with jax.enable_x64():
        assert jax.eval_shape(binned, logits).dtype == jnp.int64


def test_counts_of_more_elements_than_32_bits_hold():
    # The product is never stored. Its odd sizes keep it from being cut up for the four devices.
    rows, columns = jnp.ones(2**16 + 1), jnp.ones(2**16 + 1)
    found = jax.jit(lambda a, b: jaxtap.fits(jnp.float16)(1e5 * a[:, None] * b))(rows, columns)
    assert_near(found, {"underflow": 0.0, "overflow": 1.0})


def test_symbolic_shapes():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 12"), jnp.float32)
    mask = jax.ShapeDtypeStruct((rows.shape[0], 4, 1), bool)
    assert_near(jax.export.export(everything)(rows, mask).call(X, KEEP), by_numpy(X, KEEP))


def test_histogram_edges():
    x = np.array([-np.inf, -1, 0, 0, 1, 2, np.inf, np.nan], np.float32)
    assert jaxtap.histogram([0, 1, 2])(x).tolist() == [2, 2]
    assert jaxtap.histogram(jnp.array([-np.inf, 0, np.inf]))(x).tolist() == [2, 5]


@pytest.mark.parametrize("edges", [np.linspace(-1, 1, 21), [-1e300, -1e-300, 0, 1e-42, 1e300], [-0.7, -0.0]])
def test_values_at_and_beside_the_edges_fall_as_in_numpy(edges):
    x = with_neighbours([*edges, -0.0, np.nan, -np.nan])
    assert_near(jaxtap.histogram(edges)(x), np.histogram(x, np.array(edges))[0])


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_integers_too_large_for_float32_fall_as_in_numpy(dtype):
    x = np.array([np.iinfo(dtype).min, 0, 2**24, 2**24 + 1, 2**24 + 2, np.iinfo(dtype).max], dtype)
    for edges in ([-np.inf, -1e10, 0.5, 2**24 + 1, 2**24 + 1.5, 1e10, np.inf], [2**24 + 1, 2**24 + 2], [1e10, 1e11]):
        assert_near(jaxtap.histogram(edges)(x), np.histogram(x, np.array(edges, np.float64))[0])
    assert jaxtap.histogram([-np.inf, np.inf])(x, mask=x > 0).tolist() == [4]


def test_made_reducers_can_be_pickled():
    made = binned, jaxtap.fits("float16")
    assert pickle.loads(pickle.dumps(made)) == made


def test_vmap():
    assert_near(jax.vmap(everything, in_axes=1)(X), by_numpy_per_row(X.swapaxes(0, 1)))


def test_each_lane_of_a_vmap_has_its_own_range():
    x = X * np.array([1e-30, 1, 1e30, 0], np.float32)[:, None]
    assert_near(jax.vmap(jax.vmap(jaxtap.rms))(x), np.sqrt(np.mean(x.astype(np.float64) ** 2, -1)))


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = everything(X), everything(X * 1j, KEEP[0])
    assert_near(found, (by_numpy(X), by_numpy(X * 1j, KEEP[0])))


@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [
        (AxisType.Explicit, P("a", None, "b")),
        (AxisType.Explicit, P(None, ("a", "b"))),
        (AxisType.Auto, P("a", None, "b")),
    ],
)
def test_sharded_values_are_not_gathered(axis_type, spec):
    mesh = make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2)
    poisoned = np.where(X.max() == X, np.nan, X)
    with jax.set_mesh(mesh):
        x, bad = jax.device_put((X, poisoned), NamedSharding(mesh, spec))
        compiled = everything.lower(x).compile()
        assert_near((compiled(x), compiled(bad)), (by_numpy(X), by_numpy(poisoned)))
        masked = jax.jit(jax.vmap(everything)).lower(x, keep := jax.device_put(KEEP, P(spec[0]))).compile()
        assert_near(masked(x, keep), by_numpy_per_row(X, KEEP))
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text() + masked.as_text())


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_on_a_single_device(axis_type):
    with jax.set_mesh(make_mesh((1,), ("a",), axis_types=(axis_type,))):
        assert_near(everything(*jax.device_put((X, KEEP), P(None, "a"))), by_numpy(X, KEEP))


def test_a_mask_may_be_sharded_otherwise_than_the_array():
    mesh = make_mesh((4,), ("a",), axis_types=(AxisType.Explicit,))
    x = jax.device_put(X, NamedSharding(mesh, P(None, None, "a")))
    assert_near(everything(x, jax.device_put(KEEP, NamedSharding(mesh, P("a")))), by_numpy(X, KEEP))


def test_reduced_and_unreduced_arrays():
    mesh = make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)
    rows = np.round(4 * X[:, 0]) / 8  # Their products and sums are exact.
    with jax.set_mesh(mesh):
        left, right = jax.device_put((rows, rows), (P("a", "b"), P("a")))
        unreduced = jnp.einsum("ni,nj->ij", left, right, out_sharding=P("b", None, unreduced={"a"}))
        reduced = jax.device_put(rows.T @ rows, P("b", None, reduced={"a"}))
        assert_near(jax.jit(jaxtap.rms)(unreduced), by_numpy(rows.T @ rows)["rms"])
    for x in (unreduced, reduced):  # Outside `jit` and the mesh.
        assert_near(everything.__wrapped__(x), by_numpy(rows.T @ rows))


def test_reduced_and_unreduced_arrays_inside_shard_map():
    mesh = make_mesh((4,), ("a",), axis_types=(AxisType.Explicit,))

    @jax.shard_map(in_specs=(P("a"), P(reduced={"a"})), out_specs=(P(), P("a")))
    def per_shard(part, whole):
        return jaxtap.rms(jax.lax.pcast(part, "a", to="unreduced")), jaxtap.rms(whole)[None]

    with jax.set_mesh(mesh):
        found = jax.jit(per_shard)(*jax.device_put((X, X), (P("a"), P(reduced={"a"}))))
    assert_near(found, (by_numpy(sum(np.split(X, 4)))["rms"], np.full(4, by_numpy(X)["rms"])))


def test_inside_shard_map():
    mesh = make_mesh((4,), ("a",), axis_types=(AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    def per_shard(x):
        return jax.tree.map(lambda leaf: leaf[None], everything(x, KEEP[:2]))

    assert_near(jax.jit(per_shard)(X), by_numpy_per_row(np.split(X, 4), [KEEP[:2]] * 4))


def test_gradients():
    x = X[0].astype(np.float64)
    expected = {
        "mean": np.full(x.shape, 1 / x.size),
        "std": (x - x.mean()) / x.std() / x.size,
        "rms": x / np.sqrt(np.mean(x**2)) / x.size,
        "absmax": np.sign(x) * (np.abs(x) == np.abs(x).max()),
        "zeros": 0 * x,
        "nonfinite": 0 * x,
    }
    for jacobian in (jax.jacrev, jax.jacfwd):
        gradients = jax.jit(jacobian(lambda x: (jaxtap.stats(x), jaxtap.rms(x), jaxtap.absmax(-x))))
        for size in (1, 1e-30, 1e30):
            assert_near(gradients(size * x), (expected, expected["rms"], expected["absmax"]), atol=1e-6)


def test_hidden_elements_get_no_gradient():
    x, mask = jnp.array([1, np.nan, -7], jnp.bfloat16), np.array([True, False, True])
    found = jax.jit(jax.jacrev(lambda x: (jaxtap.rms(x, mask=mask), jaxtap.stats(x, mask=mask)["std"])))(x)
    assert_near(np.array(found, np.float32), np.array([[0.1, 0, -0.7], [0.5, 0, -0.5]]), tol=1e-2)


def test_gradients_at_zero_are_finite():
    gradients = jax.jit(jax.jacrev(lambda x: (jaxtap.rms(x), jaxtap.absmax(x), jaxtap.stats(x))))(jnp.zeros(3))
    assert np.isfinite(jax.tree.leaves(gradients)).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("reducer", REDUCERS.values())
def test_no_temporary_of_the_size_of_the_value(reducer, dtype):
    x = jax.ShapeDtypeStruct((8, 512, 512), dtype)
    assert jax.jit(reducer).lower(x).compile().memory_analysis().temp_size_in_bytes < x.size * x.dtype.itemsize / 8


@pytest.mark.parametrize("reduce", [jaxtap.stats, jaxtap.absmax, jaxtap.fits(jnp.float16), jaxtap.histogram()])
def test_reducing_bfloat16_logits_adds_no_memory_to_a_gradient(reduce):
    def loss(weights, hidden):
        logits = jaxtap.tap(hidden @ weights, "logits")
        return -jax.nn.log_softmax(logits.astype(jnp.float32))[..., 0].mean()

    args = jax.ShapeDtypeStruct((256, 32000), jnp.bfloat16), jax.ShapeDtypeStruct((8, 512, 256), jnp.bfloat16)
    memory = lambda step: jax.jit(step).lower(*args).compile().memory_analysis().temp_size_in_bytes
    assert memory(jaxtap.grad_with_taps(loss, reduce=reduce)) < 1.05 * memory(jax.grad(loss))


@pytest.mark.parametrize("edges", [10, [1], [0, 0], [2, 1], [0, np.nan], [[0, 1]], "auto"])
def test_bad_edges(edges):
    with pytest.raises(ValueError, match=r"edges.*np\.linspace"):
        jaxtap.histogram(edges)


def test_a_pytree_is_not_an_array():
    with pytest.raises(TypeError, match=r"jaxtap\.rms takes one array, not a tuple.*jax\.tree\.map"):
        jaxtap.rms((X, X))


@pytest.mark.parametrize("name", ["rms", "std"])
def test_the_second_derivative_of_a_statistic_from_a_scan(name):
    def loop(x):
        return jax.lax.scan(lambda c, _: (jaxtap.tap(jnp.sin(c), "h"),) * 2, x, length=2)[1]

    by_hand = {"rms": lambda rows: jnp.sqrt((rows**2).mean(1)), "std": lambda rows: rows.std(1)}[name]
    tapped = jaxtap.transform(loop, where="h", reduce=jaxtap.stats)
    x = jnp.array([0.3, 0.5, 1.1])
    found = jax.jit(jax.hessian(lambda x: (tapped(x)[1].intermediates["h"][name] ** 3).sum()))(x)
    assert_close(found, jax.jit(jax.hessian(lambda x: (by_hand(loop(x)) ** 3).sum()))(x))
