"""The built-in reducers against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxtap

EDGES = [-2.0, -0.5, 0.0, 1.0, 3.0]
X = np.random.default_rng(0).normal(0.5, 2, (8, 4, 12)).astype(np.float32)
X[X < -2.5] = 0


def everything(x):
    return {"rms": jaxtap.rms(x), "absmax": jaxtap.absmax(x), "stats": jaxtap.stats(x), "bins": binned(x)}


binned = jaxtap.histogram(EDGES)


def by_numpy(x):
    x = np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)
    with np.errstate(invalid="ignore"):
        rms, absmax = np.sqrt(np.mean(np.abs(x) ** 2)), np.abs(x).max()
        stats = {"mean": x.mean(), "std": x.std(), "rms": rms, "absmax": absmax}
    stats |= {"zeros": np.mean(x == 0), "nonfinite": np.mean(~np.isfinite(x))}
    bins = np.histogram(np.abs(x) if np.iscomplexobj(x) else x, EDGES)[0]
    return {"rms": rms, "absmax": absmax, "stats": stats, "bins": bins}


def by_numpy_per_row(rows):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *map(by_numpy, rows))


def close(found, expected, rtol=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=rtol), found, expected)


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "int32", "uint8", "bool"]
)
def test_real_dtypes_accumulate_in_float32(dtype):
    x = jnp.asarray(np.abs(X) if dtype == "uint8" else X).astype(dtype)
    found = everything(x)
    close(found, by_numpy(x))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(found)} == {"float32", "int32"}


def test_complex():
    x = X + 1j * X[::-1]
    close(everything(x), by_numpy(x))


@pytest.mark.parametrize("x", [X.astype(np.float64) / 3, X.astype(np.complex128) * (1 + 1j) / 3, np.array([2**40 + 1])])
def test_64_bits_stay_64_bits(x):
    with jax.enable_x64():
        close(everything(x), by_numpy(x), rtol=1e-13)
        assert jaxtap.rms(X).dtype == jnp.float32


@pytest.mark.parametrize(
    "x", [jnp.full(4096, 300, jnp.float16), jnp.array([-128, 5], jnp.int8), -3.0, np.array([-0.0, -1, 3, -7]), -abs(X)]
)
def test_extremes_scalars_and_signs(x):
    close(everything(x), by_numpy(x))


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3)])
def test_empty_arrays_give_zeros(shape):
    assert not any(leaf.any() for leaf in jax.tree.leaves(everything(jnp.ones(shape))))


def test_keys_give_none():
    assert set(everything(jax.random.split(jax.random.key(0))).values()) == {None}


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_one_nonfinite_value_in_a_large_array_is_not_lost(bad):
    x = np.ones(100_000, np.float32)
    x[54_321] = bad
    close(everything(x), by_numpy(x))


def test_std_around_a_large_mean_and_fractions_of_many_elements():
    x = np.random.default_rng(0).standard_normal(2**24 + 2**22, np.float32) + 1e4
    close(jaxtap.stats(x)["std"], x.std(dtype=np.float64), rtol=1e-4)
    x[3:] = 0
    close(jaxtap.stats(x)["zeros"], 1 - 3 / x.size, rtol=2e-7)
    assert binned(x).tolist() == [0, 0, x.size - 3, 0]


def test_size_beyond_32_bits():
    shapes = jax.eval_shape(jaxtap.stats, jax.ShapeDtypeStruct((2**17, 2**17), jnp.bfloat16))
    assert {leaf.shape for leaf in shapes.values()} == {()}


def test_histogram_edges():
    x = np.array([-np.inf, -1, 0, 0, 1, 2, np.inf, np.nan], np.float32)
    assert jaxtap.histogram([0, 1, 2])(x).tolist() == [2, 2]
    assert jaxtap.histogram(jnp.array([-np.inf, 0, np.inf]))(x).tolist() == [2, 5]


def test_vmap():
    close(jax.vmap(everything, in_axes=1)(X), by_numpy_per_row(X.swapaxes(0, 1)))


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = everything(X), everything(X * 1j)
    close(found, (by_numpy(X), by_numpy(X * 1j)))


@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [(AxisType.Explicit, P("a", None, "b")), (AxisType.Explicit, P(None, ("a", "b"))), (AxisType.Auto, P(("a", "b")))],
)
def test_sharded_values_are_not_gathered(axis_type, spec):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2)
    poisoned = np.where(X.max() == X, np.nan, X)
    with jax.set_mesh(mesh):
        x, bad = jax.device_put((X, poisoned), NamedSharding(mesh, spec))
        compiled = jax.jit(everything).lower(x).compile()
        close((compiled(x), compiled(bad)), (by_numpy(X), by_numpy(poisoned)))
        close(jax.vmap(everything)(x), by_numpy_per_row(X))
    assert "all-gather" not in compiled.as_text()


def test_inside_shard_map():
    mesh = jax.make_mesh((4,), ("a",), axis_types=(AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    def per_shard(x):
        return jax.tree.map(lambda leaf: leaf[None], everything(x))

    close(jax.jit(per_shard)(X), by_numpy_per_row(np.split(X, 4)))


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
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), jacobian(jaxtap.stats)(x), expected)
    close((jax.grad(jaxtap.rms)(x), jax.grad(jaxtap.absmax)(-x)), (expected["rms"], -expected["absmax"]))


def test_gradients_at_zero_are_finite():
    gradients = jax.jacrev(lambda x: (jaxtap.rms(x), jaxtap.absmax(x), jaxtap.stats(x)))(jnp.zeros(3))
    assert np.isfinite(jax.tree.leaves(gradients)).all()


@pytest.mark.parametrize("reducer", [jaxtap.rms, jaxtap.absmax, jaxtap.stats, binned])
def test_no_temporary_of_the_size_of_the_value(reducer):
    x = jnp.ones((8, 128, 512))
    assert jax.jit(reducer).lower(x).compile().memory_analysis().temp_size_in_bytes < x.nbytes / 8


@pytest.mark.parametrize("edges", [10, [1], [0, 0], [2, 1], [0, np.nan], [[0, 1]], "auto"])
def test_bad_edges(edges):
    with pytest.raises(ValueError, match=r"edges.*np\.linspace"):
        jaxtap.histogram(edges)


def test_a_pytree_is_not_an_array():
    with pytest.raises(TypeError, match=r"jaxtap\.rms takes one array, not a tuple.*jax\.tree\.map"):
        jaxtap.rms((X, X))
