"""`jaxtap.plot`."""

import io
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from handmade import taps_of
from matplotlib import pyplot

import jaxtap

FIVE = np.array([1.0, -7.0])  # Its RMS is 5.


@pytest.fixture(autouse=True)
def _headless():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def drawn(taps):
    figure = jaxtap.plot(taps)
    figure.savefig(io.BytesIO(), format="raw", dpi=50)
    assert {axes.get_yscale() for axes in figure.axes} == {"log"}
    return figure.axes


def curve(axes, index=0):
    return axes.lines[index].get_ydata()


def test_by_depth():
    values = {"M/a": FIVE, "M/count": np.array([1]), "M/b": (2 * FIVE, None)}
    top, bottom = drawn(taps_of(intermediates=values, adjoints={"M/b": (FIVE / 50, None)}, own=1, reduced=False))
    np.testing.assert_allclose([curve(top), curve(bottom)], [[5, 10], [np.nan, 0.1]])
    assert [label.get_text() for label in bottom.get_xticklabels()] == ["M/a", "M/b"]


def test_by_step_without_the_rows_that_did_not_run():
    sizes = np.array([[1.0, 2, 0], [7, 0, 0]])
    (axes,) = drawn(taps_of(carries={"while": sizes}, ran={"while": sizes > 0}))
    np.testing.assert_allclose(curve(axes), [5, 2, np.nan])


def test_a_few_loops_are_drawn_by_step_only():
    (axes,) = drawn(taps_of(carries={"gru/scan": np.array([1.0, 2]), "plain/scan": np.array([3.0, 4])}))
    np.testing.assert_allclose([curve(axes), curve(axes, 1)], [[1, 2], [3, 4]])


def test_a_scanned_stack_is_drawn_both_ways():
    stats = {name: jnp.stack([value, value]) for name, value in jaxtap.stats(FIVE).items()}
    depth, step = drawn(taps_of(intermediates={"embed": jaxtap.stats(2 * FIVE), "blocks": (stats, None)}))
    np.testing.assert_allclose([curve(depth), curve(step)], [[10, 5], [5, 5]])
    assert [text.get_text() for text in step.get_legend().get_texts()] == ["blocks"]


@pytest.mark.parametrize("first", [0.0, 1.0])
def test_zeros_leave_gaps_and_nonfinite_values_are_marked(first):
    (axes,) = drawn(taps_of(carries={"scan": np.array([first, 0, np.inf, np.nan])}))
    np.testing.assert_allclose(curve(axes), [first or np.nan, np.nan, np.nan, np.nan])
    assert axes.lines[1].get_xdata().tolist() == [2, 3]
    assert axes.get_xlim()[0] < 0 < 3 < axes.get_xlim()[1]


def test_many_sites_with_odd_names():
    depth, step = drawn(taps_of(intermediates={f"{'long/' * 30}_$\\bad{i}$": np.ones(2) for i in range(200)}))
    assert (len(curve(depth)), len(step.lines)) == (200, 10)
    assert len(depth.get_xticks()) <= 30
    assert "10 of 200" in step.get_legend().get_title().get_text()


def test_bad_input(monkeypatch):
    with pytest.raises(TypeError, match="takes a Taps"):
        jaxtap.plot({"a": FIVE})
    with pytest.raises(ValueError, match=r"nothing to plot.*histograms"):
        jaxtap.plot(taps_of(intermediates={"a": np.array([1, 2])}, own=1))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        jaxtap.plot(taps_of(intermediates={"a": FIVE}))
