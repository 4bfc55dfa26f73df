"""`pool`, against NumPy on all the elements together."""

import functools
import pathlib
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import first_devices, make_mesh
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from models import assert_close, checking_leaks, normal
from test_reducers_on_accelerators import lowered_for

import jaxtap

EDGES = (-9.0, -0.5, 0.0, 0.5, 9.0)
BINS = jaxtap.histogram(EDGES)
ALL = {"stats": jaxtap.stats, "bins": BINS, "fits": jaxtap.fits(jnp.float8_e4m3fn), "rms": jaxtap.rms}
DATA = pathlib.Path(__file__).parent / "data"


def numpy_stats(x):
    x = np.asarray(x, np.result_type(x, np.float64)).ravel()
    with np.errstate(invalid="ignore"):
        moments = {"mean": x.mean(), "std": x.std(), "rms": np.sqrt(np.mean(np.abs(x) ** 2)), "absmax": abs(x).max()}
    if moments["absmax"] == np.inf:
        moments["std"] = np.inf
    return moments | {"zeros": np.mean(x == 0), "nonfinite": np.mean(~np.isfinite(x))}


def numpy_bins(x):
    return np.histogram(np.asarray(x), EDGES)[0]


def numpy_all(x):
    fits = {"underflow": np.mean((x != 0) & (abs(x) <= 2.0**-10)), "overflow": np.mean(abs(x) > 448)}
    return {"stats": numpy_stats(x), "bins": numpy_bins(x), "fits": fits, "rms": numpy_stats(x)["rms"]}


def by_row(answer, rows):
    return jax.tree.map(lambda *each: np.stack(each), *map(answer, rows))


def tagged(x):
    return jaxtap.tap(x, "x")


def capture(x, reduce=jaxtap.stats, fn=tagged, **options):
    return jaxtap.transform(fn, reduce=reduce, **options)(x)[1]


def saved_and_loaded(taps, folder):
    jaxtap.save(folder / "taps.safetensors", taps)
    return jaxtap.load(folder / "taps.safetensors")


# Two devices, two microbatches, two layers and two lanes, so that no axis can be told by its size.
SCALES = np.float32([2, -3])
BATCH = np.array(normal(0, 2, 2, 2, 4)) * np.float32([1, 1e-4, 0, 300])
HIDDEN = np.stack([2 * BATCH, -6 * BATCH])  # By layer.


def layers(scales, x):
    return jax.lax.scan(lambda h, scale: (jax.vmap(tagged)(scale * h), None), x, scales)[0]


def accumulate(microbatches):
    return jax.lax.map(lambda x: jax.grad(lambda scales: jnp.sum(layers(scales, x) ** 2))(SCALES), microbatches)


def data_parallel():
    return jax.pmap(accumulate, devices=first_devices(2))


@pytest.fixture(scope="module")
def training():
    return capture(BATCH, {**ALL, "first": lambda x: x[0]}, data_parallel(), where="x")


def built_in(value):
    return {name: value[name] for name in ALL}


def test_devices_microbatches_and_lanes_are_pooled_and_layers_are_kept(training):
    pooled = jaxtap.pool(training)
    assert_close(built_in(pooled.intermediates["x"]), by_row(numpy_all, HIDDEN))
    assert_close(built_in(pooled.adjoints["x"]), by_row(numpy_all, [-6 * HIDDEN[1], 2 * HIDDEN[1]]))
    assert pooled.intermediates["x"]["bins"].dtype == np.int32
    assert "intermediates/x/rms/1" in pooled.scalars()


def test_the_results_of_other_reducers_keep_their_rows(training):
    rows = np.moveaxis(HIDDEN[..., 0], 0, 2)
    assert_close(jaxtap.pool(training).intermediates["x"]["first"], rows)
    assert_close(jaxtap.pool(training, training).intermediates["x"]["first"], np.stack([rows, rows]))
    assert list(jaxtap.pool(training).intermediates["x"]) == list(training.intermediates["x"])


@pytest.mark.parametrize(
    "reduce", [lambda x: 2 * jaxtap.rms(x), lambda x: jaxtap.stats(x)["std"], jax.vmap(jaxtap.rms)]
)
def test_what_is_made_of_a_built_in_reducers_result_keeps_its_rows(reduce):
    with checking_leaks():
        taps = capture(BATCH[0, 0], reduce, jax.vmap(tagged))
    assert_close(jaxtap.pool(taps).intermediates["x"], np.stack([reduce(row) for row in BATCH[0, 0]]))


def test_each_spread_goes_with_its_own_mean():
    def reduce(x):
        one, other = jaxtap.stats(x), jaxtap.stats(5 * x)
        return [other["mean"], one["std"], other["std"], one["mean"]]

    x = BATCH[0, 0]
    pooled = jaxtap.pool(capture(x, reduce, jax.vmap(lambda x: tagged((x, x + 7))))).intermediates["x"]
    assert_close(pooled, tuple([5 * each.mean(), each.std(), 5 * each.std(), each.mean()] for each in (x, x + 7)))


def test_files_pickles_and_pooled_captures_are_pooled_as_the_capture_is(training, tmp_path):
    expected = by_row(numpy_all, np.concatenate([HIDDEN] * 3, 1))
    once = saved_and_loaded(jaxtap.pool(training), tmp_path)
    found = jaxtap.pool(once, saved_and_loaded(training, tmp_path), pickle.loads(pickle.dumps(training)))
    assert_close(built_in(found.intermediates["x"]), expected)
    assert jaxtap.compare(once, jaxtap.pool(training))


def test_an_exported_program_gives_what_can_be_pooled():
    masked = lambda x: jaxtap.rms(x, mask=x > 0)
    tapped = jax.jit(jaxtap.transform(accumulate, where="x", reduce=masked))
    taps = jax.export.deserialize(jax.export.export(tapped)(BATCH[0]).serialize()).call(BATCH[0])[1]
    assert_close(jaxtap.pool(taps).intermediates["x"], by_row(lambda x: numpy_stats(x[x > 0])["rms"], HIDDEN[:, 0]))


def test_rows_of_a_symbolic_size_are_pooled_but_not_with_another_capture():
    tapped = jax.jit(jaxtap.transform(jax.vmap(tagged), reduce=jaxtap.rms))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, n"), np.float32)
    taps = jax.export.export(tapped)(shape).call(BATCH[0, 0])[1]
    assert_close(jaxtap.pool(taps).intermediates["x"], numpy_stats(BATCH[0, 0])["rms"])
    with pytest.raises(ValueError, match="symbolic"):
        jaxtap.pool(taps, taps)


def test_batches_of_any_size_and_axes_from_outside_the_wrapper():
    small, large = np.float32([[0, 1]]), np.array(normal(1, 3, 5)) + 10
    lanes = jax.vmap(jaxtap.transform(tagged, reduce=ALL))(large)[1]
    pooled = jaxtap.pool(capture(small, ALL), lanes, capture(small[:0], ALL))
    assert_close(pooled.intermediates["x"], numpy_all(np.append(small, large)))


def test_rows_weigh_what_their_masks_let_through(tmp_path):
    x = np.array(normal(2, 3, 4, 2)) + np.float32([1, 5, 9])[:, None, None]
    keep = np.arange(4)[:, None] < np.array([1, 4, 0])[:, None, None]
    x = np.where(keep, x, np.nan)
    reduce = lambda x: {name: each(x, mask=x[:, :1] == x[:, :1]) for name, each in ALL.items()}
    taps = saved_and_loaded(capture(x, reduce, jax.vmap(tagged)), tmp_path)
    assert_close(jaxtap.pool(taps).intermediates["x"], numpy_all(x[~np.isnan(x)]))
    again = jaxtap.pool(jaxtap.pool(taps), capture(x[0], reduce))
    assert_close(again.intermediates["x"], numpy_all(np.append(x[~np.isnan(x)], x[0, 0])))
    assert_close(jaxtap.pool(*[capture(x[2], reduce)] * 2).intermediates["x"]["stats"]["std"], 0.0)


def test_rows_that_did_not_run_are_left_out():
    def halve(x):
        return jax.lax.while_loop(lambda x: x[0] > 1, lambda x: tagged(x / 2), x)

    x = np.float32([[2, 1], [8, 3], [0, 5], [4, 4]])
    reduce = {"stats": jaxtap.stats, "first": lambda x: x[0]}
    expected = by_row(numpy_stats, [x[[0, 1, 3]] / 2, x[[1, 3]] / 4, x[1] / 8])
    pooled = jaxtap.pool(capture(x, jaxtap.stats, jax.vmap(halve), where="x", max_steps=4))
    assert pooled.ran["x"].tolist() == [True, True, True, False]
    assert pooled.trip_counts["while"].tolist() == [1, 3, 0, 2]
    assert_close(jax.tree.map(lambda rows: rows[:3], pooled.intermediates["x"]), expected)
    mixed = jaxtap.pool(capture(x, reduce, jax.vmap(halve), where="x", max_steps=4)).records()
    assert [each["row"] for each in mixed if each["leaf"] == "stats/rms"] == [(0,), (1,), (2,)]
    assert [each["value"] for each in mixed if each["leaf"] == "first"] == [1, 4, 2, 1, 2, 1]
    fewer = jaxtap.pool(pooled, capture(x[:1], jaxtap.stats, jax.vmap(halve), where="x", max_steps=4))
    assert "different numbers of rows" in fewer.skipped["while"]["trip_counts"]


def test_only_the_steps_that_were_kept_are_pooled_and_each_once():
    gradients = lambda xs: jax.lax.map(jax.grad(lambda x: tagged(x).sum()), xs)
    xs = normal(3, 3, 4)
    pooled = jaxtap.pool(capture(xs, BINS, gradients, where="x", steps=[2, 0, 2]))
    assert_close(pooled.intermediates["x"], numpy_bins(xs[::2]))
    last, first = (capture(BATCH[0], jaxtap.rms, accumulate, where="x", steps=[step]) for step in (1, 0))
    assert_close(jaxtap.pool(last).scalars()["intermediates/x/1"], numpy_stats(HIDDEN[1, 0])["rms"])
    with pytest.raises(ValueError, match="different steps"):
        jaxtap.pool(last, first)


def test_a_loop_keeps_its_rows_unless_it_is_around_the_outermost_gradient():
    descend = lambda x: jax.lax.scan(lambda x, _: (x - jax.grad(lambda x: tagged(x).sum())(x), None), x, length=3)[0]
    forward = lambda x: jax.lax.scan(lambda x, _: (tagged(x) - 1, None), x, length=3)[0]
    x = np.float32([5])
    for fn, expected in [(descend, 5), (forward, [5, 4, 3]), (jax.grad(lambda x: descend(x).sum()), [5, 4, 3])]:
        assert jaxtap.pool(capture(x, jaxtap.absmax, fn, where="x")).intermediates["x"].tolist() == expected


@pytest.mark.parametrize(
    "x",
    [
        np.float32([[1, np.inf], [2, 3]]),
        np.float32([[1, np.inf], [2, -np.inf]]),
        np.float32([[np.nan, 0], [np.inf, 3]]),
        np.float32([[3e38, 3e38], [-3e38, 1e38]]),
        np.float32([[1e-30, 0], [2e-30, 5e-30]]),
        np.float32([[0.1, 0.1], [0.1, 0.1]]),
        np.complex64([[1j, 2], [3, -4j]]),
    ],
    ids=["inf", "both infs", "nan", "huge", "tiny", "constant", "complex"],
)
def test_the_whole_range_and_what_is_not_finite(x):
    assert_close(jaxtap.pool(capture(x, fn=MAPPED)).intermediates["x"], numpy_stats(x), atol=0)


MAPPED = jax.jit(jax.vmap(tagged))


def test_a_complex_size_that_has_overflowed_stays_infinite():
    pooled = jaxtap.pool(capture(np.complex64([[3e38 + 3e38j, 3e38 - 3e38j], [1, 1]]), ALL, MAPPED)).intermediates["x"]
    assert pooled["rms"] == pooled["stats"]["rms"] == pooled["stats"]["absmax"] == np.inf
    assert_close(pooled["stats"]["std"], np.complex128([3e38 + 3e38j, 3e38 - 3e38j, 1, 1]).std())


def test_the_parts_of_a_complex_mean_are_pooled_apart():
    unit = 2.0**30  # Beside an infinity, a much smaller part would be rounded away.
    x = np.complex64([[complex(np.inf, unit), unit * 1j], [2 + unit * 3j, unit * 3j]])
    assert jaxtap.pool(capture(x, fn=MAPPED)).intermediates["x"]["mean"] == complex(np.inf, 2 * unit)


def test_the_ends_of_complex128():
    x = np.array([[1 + 1j]] + [[-1 - 1j]] * 10) * np.finfo(np.float64).max
    with jax.enable_x64():
        pooled = jaxtap.pool(capture(x, fn=MAPPED)).intermediates["x"]
    assert_close([pooled["mean"] / 1e308, pooled["std"] / 1e308], [(x / 1e308).mean(), (x / 1e308).std()])


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("base", [np.int32(2**30), np.int32(-(2**31)), np.uint32(2**32 - 9), np.int64(2**62)])
def test_large_integers_keep_a_spread_below_the_last_digit_of_their_means(base, platform, tmp_path):
    small = np.array([[0, 1, 1], [2, 5, 3], [8, 8, 8]], base.dtype)
    with jax.enable_x64(base.dtype == "int64"):
        measure = lowered_for(platform, jaxtap.transform(jax.vmap(tagged), reduce=jaxtap.stats))
        first, second = (measure(base + rows)[1] for rows in (small[:2], small[2:]))
    jaxtap.save(tmp_path / "first.safetensors", first)
    for each in first, jaxtap.pool(first), jaxtap.load(tmp_path / "first.safetensors"):
        assert_close(jaxtap.pool(each, second).intermediates["x"]["std"], small.std())


def test_counts_that_outgrow_32_bits_do_not_wrap():
    taps = jax.tree.map(lambda counts: counts * (2**31 - 1), capture(np.float32([1]), BINS))
    assert jaxtap.pool(taps, taps).intermediates["x"].tolist() == [0, 0, 0, 2**32 - 2]


DENSE = nn.Dense(4, name="dense")
KERNEL = normal(4, 4, 4)
VARIABLES = {"params": {"kernel": KERNEL, "bias": np.zeros(4, np.float32)}}


def dense_step(variables, microbatches):
    jaxtap.tap(2 * variables["params"]["kernel"], "derived")
    jaxtap.tap(jax.lax.psum(microbatches, "data"), "summed")
    jaxtap.tap(jax.jit(lambda: 0.7 * jax.lax.axis_index("data"))(), "index")
    gradient = jax.grad(lambda variables, x: DENSE.apply(variables, x).sum())
    return jax.lax.map(lambda x: gradient(variables, x)["params"]["bias"], microbatches)


def parallel(kind):
    if kind.startswith("pmap"):
        step = jax.pmap(dense_step, "data", in_axes=(None if kind == "pmap" else 0, 0), devices=first_devices(2))
        stacked = jax.tree.map(lambda weight: np.stack([weight, weight]), VARIABLES)
        return functools.partial(step, VARIABLES if kind == "pmap" else stacked)

    def shard(variables, x):
        cast = jax.lax.pcast(variables, "data", to="varying") if kind == "cast" else variables
        return dense_step(cast, x[0])

    specs = {"in_specs": (P(), P("data")), "out_specs": P("data"), "check_vma": kind != "unchecked"}
    mesh = make_mesh((2,), ("data",), (AxisType.Auto,))
    return functools.partial(jax.jit(jax.shard_map(shard, mesh=mesh, **specs)), VARIABLES)


@pytest.mark.filterwarnings("ignore:`taps.skipped` lists")  # The tags outside the gradient have no adjoints.
@pytest.mark.parametrize("kind", ["pmap", "pmap of a stack", "checked", "unchecked", "cast"])
def test_what_devices_and_microbatches_share_is_counted_once(kind, tmp_path):
    x = np.ones((2, 2, 2, 4), np.float32)  # Equal batches still count on each device.
    taps = capture(x, BINS, parallel(kind), capture=["intermediates", "adjoints", "weights"], where="*")
    pooled = jaxtap.pool(saved_and_loaded(taps, tmp_path))
    assert_close(pooled.weights["dense"], jax.tree.map(numpy_bins, VARIABLES["params"]))
    assert_close(pooled.intermediates["dense"], numpy_bins(x @ KERNEL))
    assert_close(pooled.adjoints["dense"], numpy_bins(x))
    assert_close(pooled.intermediates["summed"], numpy_bins(x.sum(0)))
    assert_close(pooled.intermediates["index"], numpy_bins([0, 0.7]))
    if kind in ("pmap", "checked", "unchecked"):
        assert_close(pooled.intermediates["derived"], numpy_bins(2 * KERNEL))
    twice = jaxtap.pool(taps, taps)
    assert_close(twice.weights["dense"], pooled.weights["dense"])
    assert_close(twice.intermediates["dense"], 2 * numpy_bins(x @ KERNEL))


@pytest.mark.parametrize("kind", ["pmap", "checked"])
def test_rounding_is_summed(kind):
    x, narrow = np.array(normal(5, 2, 2, 2, 4)), jnp.float8_e4m3fn
    taps = capture(x, jaxtap.rounding(narrow), parallel(kind), capture=["adjoints", "weight_adjoints"], where="dense")
    error = lambda value: np.asarray(value).astype(narrow).astype(np.float32) - value
    pooled = jaxtap.pool(taps, taps)
    assert_close(pooled.adjoints["dense"], 2 * error(x @ KERNEL).sum(), 1e-4)
    assert_close(pooled.weight_adjoints["dense"]["kernel"], 2 * (x @ error(KERNEL)).sum(), 1e-4)


@pytest.mark.parametrize("is_averaged", [True, False])
def test_a_gradient_counts_once_if_the_devices_share_it(is_averaged):
    def step(variables, x):
        gradient = jax.grad(lambda variables: DENSE.apply(variables, x).sum())(variables)
        gradient = jax.lax.pmean(gradient, "data") if is_averaged else gradient
        return optax.apply_updates(variables, optax.sgd(0.1).update(gradient, optax.sgd(0.1).init(variables))[0])

    x = np.array(normal(6, 2, 4))
    parallel_step = jax.pmap(step, "data", in_axes=(None, 0), devices=first_devices(2))
    pooled = jaxtap.pool(
        jaxtap.transform(parallel_step, capture=["gradients", "updates"], reduce=BINS)(VARIABLES, x)[1]
    )
    gradient = np.repeat(x.mean(0) if is_averaged else x, 4)
    assert_close(pooled.gradients["dense"]["kernel"], numpy_bins(gradient))
    assert_close(pooled.updates["dense"]["kernel"], numpy_bins(-0.1 * gradient))


def test_equal_shards_and_equal_members_of_an_ensemble_each_count():
    norm, variables = nn.RMSNorm(name="norm"), {"params": {"scale": np.ones(4, np.float32)}}
    mesh = make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    sharded = jax.shard_map(
        norm.apply, mesh=mesh, in_specs=(P("model"), P("data", "model")), out_specs=P("data", "model")
    )
    ensemble = lambda variables, x: jax.vmap(norm.apply, (0, None))(
        jax.tree.map(lambda w: w.reshape(2, 2), variables), x[:, :2]
    )
    for fn in (jax.jit(sharded), ensemble):
        taps = jaxtap.transform(fn, capture="weights", reduce=BINS)(variables, KERNEL)[1]
        assert jaxtap.pool(taps).weights["norm"]["scale"].tolist() == [0, 0, 0, 4]


def test_whole_values_are_not_pooled():
    taps = capture(BATCH[0, 0], None, MAPPED)
    assert jaxtap.pool(taps) is taps
    assert_close(jaxtap.pool(taps, taps).intermediates["x"], np.stack([BATCH[0, 0]] * 2))
    with pytest.raises(ValueError, match=r"intermediates\['x'\].*keeps its rows.*\(2, 4\) and \(1, 4\)"):
        jaxtap.pool(taps, capture(BATCH[0, 0, :1], None, MAPPED))


def test_what_cannot_be_pooled_is_refused_with_the_cause(training):
    x = np.float32([1])
    taps = capture(x, jaxtap.rms)
    with pytest.raises(TypeError, match=r"not a list. Unpack"):
        jaxtap.pool([taps, taps])
    for other in (capture(x, jaxtap.absmax), capture(x, None), capture(x, {"rms": jaxtap.rms})):
        with pytest.raises(ValueError, match="reducers differ in captures 0 and 1"):
            jaxtap.pool(taps, other)
    with pytest.raises(ValueError, match="reducers differ"):
        jaxtap.pool(capture(x, jaxtap.histogram([0, 1])), capture(x, jaxtap.histogram([0, 2])))
    with pytest.raises(ValueError, match=r"\['x'\]: capture 0 has it and capture 2 does not"):
        jaxtap.pool(taps, taps, capture(x, jaxtap.rms, lambda x: jaxtap.tap(x, "y")))
    with pytest.raises(ValueError, match="outside `jit`"):
        jax.eval_shape(jaxtap.pool, training)
    with pytest.raises(ValueError, match="before you index"):
        jaxtap.pool(jax.tree.map(lambda rows: rows[0], training))


def stacked(*captures):
    return jax.tree.map(lambda *rows: np.stack(rows), *captures)


@pytest.mark.parametrize("around", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_stacked_captures_are_pooled_only_if_their_sizes_are_equal(around, tmp_path):
    measure = around(jaxtap.transform(tagged, reduce=jaxtap.rms))
    one, other, large = (measure(np.float32(x))[1] for x in ([1], [7], [0, 0, 0]))
    assert jaxtap.pool(stacked(one, other)).intermediates["x"] == 5
    mixed = stacked(one, other, large)
    for copy in (mixed, jax.device_put(mixed), saved_and_loaded(mixed, tmp_path), pickle.loads(pickle.dumps(mixed))):
        with pytest.raises(ValueError, match=r"different sizes.*pool\(\*captures\)"):
            jaxtap.pool(copy)
    assert logged(mixed) == {"intermediates/x/0": 1, "intermediates/x/1": 7, "intermediates/x/2": 0}
    assert_close(jaxtap.pool(one, large, measure(np.float32([7]))[1]).intermediates["x"], 10**0.5)


@pytest.mark.parametrize("other", [[[1, 1], [1, 1]], [[1, 0], [1, 0]]], ids=["another mask", "the same mask"])
def test_a_difference_of_masked_captures_is_saved_and_logged_but_not_pooled(other, tmp_path):
    masked = lambda x: jaxtap.rms(x, mask=x > 0)
    difference = jax.tree.map(np.subtract, *(capture(np.float32(x), masked, MAPPED) for x in ([[3, 0], [4, 0]], other)))
    with pytest.raises(ValueError, match="changed the counts"):
        jaxtap.pool(difference)
    for copy in (difference, saved_and_loaded(difference, tmp_path)):
        assert logged(copy) == {"intermediates/x/0": 2, "intermediates/x/1": 3}


def test_a_reduced_capture_of_an_earlier_release_is_refused_and_still_logged():
    old = jaxtap.load(DATA / "reduced_0.2.safetensors")
    with pytest.raises(ValueError, match=r"earlier release.*capture it again"):
        jaxtap.pool(old)
    assert logged(old) == {"intermediates/x/0": 5, "intermediates/x/1": 2}
    whole = pickle.loads((DATA / "taps_0.2.pickle").read_bytes())
    assert_close(jaxtap.pool(whole, whole).inputs["Net"], np.float32([[1, -2], [1, -2]]))


def logged(taps, logger=jaxtap.to_tensorboard):
    class Target:
        """Both a writer of CLU and a run of W&B."""

        def write_scalars(self, step, scalars):
            found.update(scalars)

        def log(self, row, commit):
            found.update(row)

        def define_metric(self, name, **options):
            pass

    found = {}
    logger(Target())(taps, 0)
    return found


@pytest.mark.parametrize("logger", [jaxtap.to_tensorboard, jaxtap.to_wandb])
def test_a_log_has_one_curve_for_each_layer(training, logger):
    curves = {tag: value for tag, value in logged(training, logger).items() if tag.startswith("intermediates/x/rms")}
    assert_close(curves, {f"intermediates/x/rms/{layer}": numpy_stats(HIDDEN[layer])["rms"] for layer in range(2)})


def test_a_capture_that_has_been_through_a_jit_is_not_pooled_with_the_size_of_another():
    passed_on = jax.jit(lambda taps: taps)
    small, large = (passed_on(capture(np.ones(size, np.float32), jaxtap.rms)) for size in (1, 2))
    with pytest.raises(ValueError, match="argument of a `jit`"):
        jaxtap.pool(small, large)


def test_captures_of_other_batch_sizes_have_one_structure_and_those_of_other_steps_do_not(tmp_path):
    small, large = (capture(np.ones(size, np.float32), jaxtap.rms) for size in (1, 2))
    assert jax.tree.map(np.add, small, large).intermediates["x"] == 2
    forward = functools.partial(layers, SCALES)
    first, last, also_last = (capture(BATCH[0, 0], jaxtap.absmax, forward, steps=[step]) for step in (0, 1, -1))
    for same in (also_last, saved_and_loaded(last, tmp_path), pickle.loads(pickle.dumps(last))):
        assert_close(jax.tree.map(np.add, last, same).intermediates["x"], 2 * abs(HIDDEN[1:, 0, 0]).max(-1))
    with pytest.raises(ValueError, match="steps"):
        jax.tree.map(np.add, first, last)
    passed_on = jax.jit(lambda taps: taps)
    assert [passed_on(each).records()[0]["row"][0] for each in (first, last)] == [0, 1]
