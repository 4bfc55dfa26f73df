"""`steps`, against the same loops unrolled in Python."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from jax.sharding import AxisType, PartitionSpec
from models import XS, W, X, assert_close, energy, layer, zeros_added

import jaxtap
from jaxtap import tap


def recurrent(x, reverse=False, length=5):
    return energy(jax.lax.scan(lambda h, _: (layer(W, h), None), tap(x, "start"), length=length, reverse=reverse)[0])


def answer():
    def loss(probe, h=X):
        for _ in range(5):
            h = probe("layer", jnp.tanh(h @ W))
        return energy(h)

    return [np.asarray(found["layer"]) for found in zeros_added(loss)]


def counting(x, stop=6):
    return jax.lax.while_loop(lambda x: x < stop, lambda x: x + 1, x)


CHOICES = [[3, 1], (-1, 4, 0), np.array([2]), range(1, 3), slice(None, None, -2), slice(3, None), slice(7, 9)]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", CHOICES, ids=str)
def test_the_chosen_rows_of_values_adjoints_and_carries(steps, reverse):
    _, taps = jax.jit(jaxtap.grad_with_taps(lambda x: recurrent(x, reverse), steps=steps))(X)
    rows = steps if isinstance(steps, slice) else list(steps)
    values, adjoints = (each[:: -1 if reverse else 1][rows] for each in answer())
    assert_close(
        (taps.intermediates["layer"], taps.carries["scan"], taps.adjoints["layer"]), (values, values, adjoints)
    )
    assert_close(taps.intermediates["start"], X)


def test_only_the_innermost_loop_of_each_site_is_cut():
    def nested(x):
        inner = lambda x: jax.lax.scan(lambda x, _: (tap(x + 1, "inner"), None), x, length=4)[0]
        return jax.lax.scan(lambda x, _: (tap(inner(x), "outer"), None), x, length=3)[0]

    _, taps = jaxtap.transform(jax.vmap(nested), steps=[2, 0])(jnp.array([0, 100]))
    assert taps.intermediates["inner"][0].tolist() == [[3, 1], [7, 5], [11, 9]]
    assert taps.intermediates["outer"].tolist() == [[12, 4], [112, 104]]


def test_a_while_loop_needs_no_max_steps():
    _, taps = jaxtap.transform(jax.vmap(counting), steps=[4, 1, 50])(jnp.array([0, 3]))
    assert taps.carries["while"].tolist() == [[5, 2, 0], [0, 5, 0]]
    assert taps.ran["while"].tolist() == [[True, True, False], [False, True, False]]
    assert taps.trip_counts["while"].tolist() == [6, 3]
    for options in ({"steps": slice(1, 6, 2)}, {"steps": slice(1, None, 2), "max_steps": 6}):
        assert jaxtap.transform(counting, **options)(0)[1].carries["while"].tolist() == [2, 4, 6]


@pytest.mark.parametrize("steps", [[-1], slice(2, None), slice(-2, None)], ids=str)
def test_the_end_of_a_while_loop_is_not_known(steps):
    with pytest.raises(ValueError, match="cannot count from its end"):
        jaxtap.transform(counting, where="while", steps=steps)(0)


def test_an_outer_while_loop_still_needs_max_steps():
    fn = lambda x: jax.lax.while_loop(lambda x: x < 4, lambda x: jax.lax.fori_loop(0, 2, lambda _, x: x + 1, x), x)
    with pytest.raises(ValueError, match="max_steps"):
        jaxtap.transform(fn, where="scan", steps=[1])(0)
    assert jaxtap.transform(fn, where="scan", steps=[1], max_steps=3)(0)[1].carries["scan"].tolist() == [[2], [4], [0]]


def test_other_rows_take_no_memory():
    tapped = jax.jit(jaxtap.transform(lambda x: recurrent(x, length=1000), where="layer", steps=[500]))
    memory = tapped.lower(jax.ShapeDtypeStruct((4096, 3), np.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 10 * 4096 * 3 * 4


def test_a_kept_row_is_differentiable():
    kept = lambda x: jaxtap.transform(recurrent, where="layer", steps=[1])(x)[1].intermediates["layer"].sum()
    assert_close(jax.grad(kept)(X), jax.grad(lambda x: layer(W, layer(W, x)).sum())(X))


def test_kept_rows_stay_sharded():
    with jax.set_mesh(make_mesh((4,), ("data",), (AxisType.Explicit,))):
        x = jax.device_put(XS, PartitionSpec("data"))
        rows = jaxtap.transform(jax.jit(recurrent), steps=[1, 0])(x)[1].intermediates["layer"]
    assert rows.sharding.shard_shape(rows.shape) == (2, 1, 2, 3)
    assert_close(rows, np.stack([layer(W, layer(W, XS)), layer(W, XS)]))


def test_a_plot_and_a_file_know_which_steps_were_kept(tmp_path):
    from matplotlib import pyplot

    jaxtap.save(tmp_path / "taps", jaxtap.transform(recurrent, where="layer", steps=[4, 2])(X)[1])
    figure = jaxtap.plot(jaxtap.load(tmp_path / "taps"))
    pyplot.close(figure)
    sizes = np.sqrt(np.mean(answer()[0] ** 2, (1, 2)))
    assert_close(figure.axes[-1].lines[0].get_xydata(), np.array([[2, sizes[2]], [4, sizes[4]]]))


def counts(start=0.0, bad=-1, **options):
    """The site `y` holds `start` plus the step, and NaN at the step `bad`."""
    step = lambda _, i: (None, tap(jnp.where(i == bad, jnp.nan, start + i), "y"))
    return jaxtap.transform(lambda: jax.lax.scan(step, None, jnp.arange(10)), where="y", **options)()[1]


def test_scalars_and_records_go_by_step():
    taps = counts(steps=[-1, 5, 9])
    assert taps.scalars() == {"intermediates/y/9": 9, "intermediates/y/5": 5}
    assert [(record["row"], record["value"]) for record in taps.records()] == [((9,), 9), ((5,), 5)]
    pair = lambda value: jnp.stack([value, -value])
    lanes = jax.vmap(lambda start: counts(start, steps=[5], reduce=pair))(jnp.array([0.0, 100.0]))
    expected = {(0, 5, 0): 5, (0, 5, 1): -5, (1, 5, 0): 105, (1, 5, 1): -105}
    assert {record["row"]: record["value"] for record in lanes.records()} == expected
    taps = jaxtap.transform(counting, steps=[50, 4])(0)[1]
    assert taps.scalars() == {"carries/while/4": 5, "trip_counts/while": 6}


def test_a_table_goes_by_step():
    assert str(counts(bad=5, steps=[7, 5])).endswith("! NaN value in 1 of 2 rows, first 5; steps: 7, 5")
    assert str(counts(steps=slice(1, None))).endswith("1 to 9     steps: 1, 2, 3, …, 9")


def test_a_comparison_goes_by_step():
    found, reference = counts(bad=5, steps=[7, 5, 2]), counts(steps=[2, 7, 5, 2])
    for comparison in (jaxtap.compare(found, reference), jaxtap.compare(found.intermediates, reference.intermediates)):
        assert [each.row for each in comparison.differences] == [(5,)]
        assert str(comparison).endswith("in intermediates, at row 5")
    assert jaxtap.compare(counts(steps=slice(None, None, -1)), counts())
    assert [each.row for each in jaxtap.compare(counts(1.0, steps=[7, 1]), counts(steps=[7, 1])).differences] == [
        (1,),
        (7,),
    ]


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        ([5], ValueError, "index 5.*'layer' has 5 steps"),
        ([-6], ValueError, "index -6"),
        ([], ValueError, "no row"),
        (3, TypeError, r"such as \[3\]"),
        ([1.0], TypeError, "integers"),
        ([True, False], TypeError, "integers"),
    ],
)
def test_bad_steps(steps, error, message):
    with pytest.raises(error, match=message):
        jaxtap.transform(recurrent, steps=steps)(X)
