"""The code that the reducers have for GPUs and TPUs. It is lowered for those, run on the CPU, and held to float64."""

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
from test_reducer_ranges import OCTAVES, in_octaves
from test_reducers import KEEP, LARGEST, REDUCERS, X, assert_near, by_numpy, by_numpy_per_row, with_neighbours
from test_reducers import everything as on_this_machine

import jaxtap
from jaxtap._reducers import counts, one_pass

ODD = X.ravel()[:315].reshape(5, 7, 9)  # No axis can be split over devices.
SMALLEST = float(np.finfo(np.float32).tiny)


def lowered_for(platform, fn):
    """`fn` as it is on that platform."""

    @functools.cache
    def for_types(structure, types):
        anywhere = [jax.export.DisabledSafetyCheck.platform()]
        export = jax.export.export(jax.jit(fn), platforms=[platform], disabled_checks=anywhere)
        return jax.jit(export(*structure.unflatten(types)).call)

    def call(*args):
        leaves, structure = jax.tree.flatten(args)
        return for_types(structure, tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in leaves))(*args)

    return call


everything, stats = lowered_for("cuda", on_this_machine), lowered_for("cuda", jaxtap.stats)


@pytest.mark.parametrize("x", [X, ODD, np.float32(-3)], ids=["even", "odd", "scalar"])
def test_the_whole_range_of_float32(x):
    for size in 10.0 ** np.arange(-34, 38):
        scaled = (size * x).astype(np.float32)
        assert_near(everything(scaled), by_numpy(scaled))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "complex64", "int32", "bool"])
def test_other_dtypes(dtype):
    for size in (1e-30, 1, 1e30) if dtype in ("bfloat16", "complex64") else (1,):
        x = (size * (ODD + 1j * ODD[::-1] if dtype == "complex64" else ODD)).astype(jnp.dtype(dtype))
        assert_near(everything(x), by_numpy(x))


@pytest.mark.parametrize("measure", [everything, on_this_machine], ids=["cuda", "here"])
def test_a_complex_size_beyond_float32_is_infinite(measure):
    x = (np.where(ODD > 0.5, 3e38, -3e38) * (1 + 1j)).astype(np.complex64)
    found = measure(x)
    assert found["rms"] == found["absmax"] == found["stats"]["rms"] == found["stats"]["std"] == np.inf
    assert_near(found["stats"]["mean"], x.astype(np.complex128).mean())
    x[1:] = 1  # Now only the largest magnitude is out of range.
    found, expected = measure(x), by_numpy(x)["stats"] | {"absmax": np.inf}
    assert_near((found["rms"], found["stats"]), (expected["rms"], expected))


def test_the_ends_of_float32_and_both_at_once():
    signs, rising = np.where(X > 0, 1.0, -1.0), np.geomspace(SMALLEST, 3e38, X.size).reshape(X.shape)
    lonely = np.where(X.max() == X, 1e38, 1e-30)
    for x in (LARGEST * signs, np.where(X > 0, X, -LARGEST), lonely, 1e-37 * signs, rising, -np.flip(rising)):
        assert_near(everything(x.astype(np.float32)), by_numpy(x.astype(np.float32)))


@pytest.mark.parametrize("value", [0, 0.1, -LARGEST, 1.01 * SMALLEST])
def test_a_constant_has_no_spread(value):
    found = everything(np.full_like(X, value))
    assert_near((found["rms"], found["stats"]["rms"], found["stats"]["mean"]), (abs(value), abs(value), value))
    assert found["stats"]["std"] == 0


def test_the_whole_range_of_float64():
    x = ODD.astype(np.float64) / 3
    with jax.enable_x64():
        for size in (1e-300, 1, 1e300):
            found = everything(size * x)
            sizes = found["rms"], found["stats"]["mean"], found["stats"]["std"]
            assert_near(np.divide(sizes, size), np.array([by_numpy(x)["rms"], x.mean(), x.std()]), tol=1e-13)


@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_a_small_spread_around_a_large_mean(size):
    for mean in (1e2, 1e4, 1e7):  # At 1e7 the spread is a few of the float's last steps.
        for first in (mean, 0):
            x = (size * np.append(first, mean + X.ravel()[1:].astype(np.float64))).astype(np.float32).reshape(X.shape)
            assert_near(everything(x), by_numpy(x))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_the_last_digits_of_large_integers_count(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for values in ([high - 60, high - 61, high - 65], [low, low + 1, low + 5], [high, low + 4, 0]):
        found = stats(np.array(values, dtype))
        assert_near([found["mean"], found["std"]], [sum(values) / 3, statistics.pstdev(values)])


@pytest.mark.parametrize("bad", [[np.nan], [np.inf], [-np.inf], [np.inf, -np.inf], [np.inf, np.nan]], ids=str)
def test_infinities_and_nans(bad):
    for place in (0, 200, X.size - len(bad)):
        x = X.copy()
        x.flat[place : place + len(bad)] = bad
        assert_near(everything(x), by_numpy(x))


def test_a_mask_hides_elements_whatever_they_hold():
    for hidden in (0, np.nan, np.inf, LARGEST):
        for seen in (X, 1e-30 * X, X + 1e5):
            assert_near(everything(np.where(KEEP, seen, hidden), KEEP), by_numpy(seen, KEEP))
    for nothing in (everything(X, np.zeros_like(KEEP)), everything(np.ones((3, 0), np.float32))):
        assert not any(leaf.any() for leaf in jax.tree.leaves(nothing))


def test_a_constant_factor_that_xla_can_merge_with_a_scale():
    found = lowered_for("cuda", lambda x: (jaxtap.rms(x * 1e38), jaxtap.stats(x * 1e38)["rms"]))
    assert_near((found(0 * ODD), found(np.float32(0))), ((0, 0), (0, 0)))


@pytest.mark.parametrize("value", [0.0, 1e-30, 1e30])
def test_a_constant_scalar(value):
    found = lowered_for("cuda", lambda: jaxtap.stats(jnp.asarray(value, jnp.float32))["rms"])()
    assert_near(found, value)


@pytest.mark.parametrize("name", [*REDUCERS, "octaves"])
@pytest.mark.parametrize("constant", [ODD, 0 * abs(ODD)], ids=["any", "zeros"])
def test_a_constant_is_not_reduced_by_the_compiler(name, constant):
    reduce = REDUCERS.get(name, jaxtap.histogram())
    of_constant = lowered_for("cuda", lambda: reduce(jnp.asarray(constant)))
    assert re.search(r" (reduce|scatter|select)\(", jax.jit(of_constant).lower().compile().as_text())


def test_lanes_have_their_own_ranges_and_are_outermost_on_a_gpu():
    x = X * np.array([1e-30, 1, 1e30, 0], np.float32)[:, None]
    by_lane = jax.vmap(on_this_machine, in_axes=1)
    assert_near(lowered_for("cuda", by_lane)(x), by_numpy_per_row(x.swapaxes(0, 1)))
    assert "LayoutConstraint" in text_for("cuda", by_lane, x)
    assert "LayoutConstraint" not in text_for("cuda", jaxtap.stats, x) + text_for("cpu", by_lane, x)


@pytest.mark.parametrize("mask", [None, KEEP[0]], ids=["whole", "masked"])
def test_lanes_that_are_split_over_an_explicit_axis(mask):
    with jax.set_mesh(make_mesh((2,), ("a",), axis_types=(AxisType.Explicit,))):
        x = jax.device_put(X, P("a"))
        by_lane = jax.eval_shape(jax.vmap(lambda x: on_this_machine(x, mask)), x)
        found = jax.jit(jax.vmap(lambda x: one_pass.statistics(x, mask)))(x)
    assert by_lane["stats"]["std"].sharding.spec == P("a")
    assert_near(found, by_numpy_per_row(X, [True if mask is None else mask] * len(X))["stats"])


def test_a_mask_on_a_dtype_without_a_zero():
    x, keep = np.array([0.5, 4, 64], jnp.float8_e8m0fnu), np.array([True, True, False])
    assert_near([everything(x, keep), on_this_machine(x, keep)], [by_numpy(x, keep)] * 2)


def test_gradients():
    def sizes(x):
        return jaxtap.rms(x), jaxtap.stats(x)["std"], jaxtap.absmax(x)

    x = X[0].astype(np.float64)
    is_peak = np.abs(x) == np.abs(x).max()
    expected = x / np.sqrt(np.mean(x**2)) / x.size, (x - x.mean()) / x.std() / x.size, np.sign(x) * is_peak
    gradients = lowered_for("cuda", jax.jacrev(sizes))
    for size in (1, 1e-30, 1e30):
        assert_near(gradients(size * X[0]), expected, atol=1e-6)


def test_symbolic_shapes():
    def both(x):
        return on_this_machine(x), jaxtap.histogram()(x)

    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 12"), jnp.float32)
    exported = jax.export.export(jax.jit(both), platforms=["cuda"], disabled_checks=anywhere)(rows)
    assert_near(exported.call(X), (by_numpy(X), in_octaves(X)))


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_without_edges_each_finite_float_is_counted_by_its_power_of_two(platform):
    x = with_neighbours([*OCTAVES, 0, -0.0, 1e-42, np.nan, -np.nan])
    keep = np.arange(x.size) % 5 > 0
    count = lowered_for(platform, lambda x, mask: jaxtap.histogram()(x, mask=mask))
    assert count(x, np.ones_like(keep)).sum() == np.isfinite(x).sum()
    assert count(x, keep).tolist() == in_octaves(x[keep]).tolist()


def test_histograms_of_arrays_that_are_counted_in_parts():
    x = np.random.default_rng(0).normal(size=(6, 12, 2048)).astype(np.float32)
    edges = np.linspace(-4, 4, 65)
    found = lowered_for("cuda", lambda x: (jaxtap.histogram(edges)(x, mask=x < 2), jaxtap.histogram()(x)))(x)
    assert [each.tolist() for each in found] == [np.histogram(x[x < 2], edges)[0].tolist(), in_octaves(x).tolist()]


def text_for(platform, fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", [*REDUCERS, "octaves"])
def test_one_operation_reads_the_array_and_nothing_branches_on_it(name, platform):
    text = text_for(platform, REDUCERS.get(name, jaxtap.histogram()), np.zeros(1001, np.float32))
    operand_types = re.findall(r'stablehlo\.(?:reduce\(|scatter"\().*?: \((tensor[^)]*)\)', text, re.DOTALL)
    assert sum("1001x" in types for types in operand_types) == 1
    only_by_platform = text_for(platform, lambda x: jax.lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos), 1.0)
    assert text.count("stablehlo.case") == only_by_platform.count("stablehlo.case")
    assert "stablehlo.while" not in text


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("spec", [P(("a", "b")), P(None, None, ("a", "b"))], ids=["rows", "columns"])
def test_devices_exchange_one_small_message(axis_type, spec):
    x = 1e5 + X * np.geomspace(0.1, 10, 12, dtype=np.float32) + np.arange(8, dtype=np.float32)[:, None, None]
    expected = by_numpy(x, KEEP)
    with jax.set_mesh(make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2)):
        x = jax.device_put(x, spec)
        rms = jax.jit(one_pass.root_mean_square).lower(x, None).compile().as_text()
        bins = functools.partial(counts.bins, edges=[0, 1e5, 1e6], along_any_axis=False)
        reducers = one_pass.root_mean_square, one_pass.statistics, bins
        compiled = jax.jit(lambda x: [reduce(x, jnp.asarray(KEEP)) for reduce in reducers]).lower(x).compile()
        found = compiled(x)
    assert re.findall(r" (all-\w+|collective-permute)(?:-start)?\(", rms) == ["all-reduce"]
    assert_near(found[:2], [expected["rms"], expected["stats"]])
    assert found[2].tolist() == np.histogram(np.asarray(x)[KEEP[..., 0]], [0, 1e5, 1e6])[0].tolist()
    assert not re.search(r"\[8,4,12\]\S* all-gather", compiled.as_text())
