"""`jaxtap.plot`."""

import io
import sys

import jax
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


def texts(labels):
    return [label.get_text() for label in labels]


def curves(axes, legend=None):
    names = texts((legend or axes).get_legend().get_texts())
    return {name: line.get_xydata().tolist() for name, line in zip(names, axes.lines, strict=True)}


def block(x):
    return jaxtap.tap(2 * jaxtap.tap(3 * x, "ln_1"), "ln_2")


def scanned(x, length=3):
    return jax.lax.scan(lambda x, _: (block(x), None), x, length=length)[0].sum()


def unrolled(x):
    for layer in range(3):
        with jax.named_scope(f"h/{layer}"):
            x = block(x)
    return x.sum()


@pytest.mark.parametrize(("model", "prefix"), [(unrolled, "h/*/"), (scanned, "")])
def test_a_curve_for_each_role_whether_unrolled_or_scanned(model, prefix):
    top, bottom = drawn(jaxtap.grad_with_taps(model, where="ln_*")(FIVE)[1])
    first, second = f"{prefix}ln_1", f"{prefix}ln_2"
    assert curves(top) == {first: [[0, 15], [1, 90], [2, 540]], second: [[0, 30], [1, 180], [2, 1080]]}
    assert curves(bottom, top) == {first: [[0, 72], [1, 12], [2, 2]], second: [[0, 36], [1, 6], [2, 1]]}


@pytest.mark.parametrize(
    ("paths", "role"),
    [
        (["Net_0/Block_0/Dense_1", "Net_0/Block_1/Dense_1"], "Block_*/Dense_1"),
        (["net/linear", "net/linear_1"], "linear_*"),
        (["Net/cell#0/up", "Net/cell#1/up"], "cell#*/up"),
        (["Net#0/h/0/gelu()#1", "Net#0/h/1/gelu()#1"], "h/*/gelu()#1"),
        (["block0/@softmax", "block1/@softmax"], "block*/@softmax"),
    ],
)
def test_how_layers_are_numbered(paths, role):
    (axes,) = drawn(taps_of(intermediates={paths[0]: np.array(1.0), paths[1]: np.array(2.0)}))
    assert curves(axes) == {role: [[0, 1], [1, 2]]}


def test_equal_roles_share_a_curve():
    sizes = {f"h/{i}/{name}": np.array(i + 1.0) for i in range(2) for name in ("mlp/dropout", "mlp")}
    (axes,) = drawn(taps_of(intermediates=sizes))
    assert curves(axes) == {"h/*/mlp\n  = h/*/mlp/dropout": [[0, 1], [1, 2]]}


def test_a_vmap_within_a_loop_is_not_taken_for_its_steps():
    def loop(xs):
        return jax.lax.scan(lambda xs, _: (jax.vmap(lambda x: jaxtap.tap(2 * x, "twice"))(xs), None), xs, length=3)

    (axes,) = drawn(jaxtap.transform(loop, where="twice")(FIVE)[1])
    assert curves(axes) == {"twice": [[0, 10], [1, 20], [2, 40]]}


def test_a_run_shows_each_size_over_its_first():
    def step(a, b):
        return taps_of(intermediates={"M/a": np.array(a), **({} if b is None else {"M/b": np.array(b)})})

    figure = jaxtap.plot({200: step(0.0, np.inf), 0: step(4.0, 0.0), 100: step(40.0, 3.0), 300: step(2.0, None)})
    figure.savefig(io.BytesIO(), format="raw", dpi=50)
    axes, _colour_bar = figure.axes
    (image,) = axes.images
    np.testing.assert_allclose(image.get_array().filled(np.nan), [[1, 10, 0.1, 0.5], [1, 1, np.nan, 1]])
    assert image.get_alpha().tolist() == [[1, 1, 1, 1], [1, 1, 1, 0]]
    assert (texts(axes.get_xticklabels()), texts(axes.get_yticklabels())) == (["0", "100", "200", "300"], ["a", "b"])
    assert figure.get_suptitle().endswith("at step 200, in the value of b")


def test_a_run_of_a_scanned_stack_has_a_line_for_each_layer():
    tapped = jax.jit(jaxtap.grad_with_taps(lambda x: scanned(x, 2), where="ln_*", reduce=jaxtap.absmax))
    figure = jaxtap.plot({0: tapped(FIVE)[1], 1: tapped(FIVE * 1e37 / 2)[1]})
    values, adjoints, _colour_bar = figure.axes
    assert texts(values.get_yticklabels()) == ["ln_1 [0]", "ln_2 [0]", "ln_1 [1]", "ln_2 [1]"]
    assert values.images[0].get_array().mask[:, 1].tolist() == [False, False, True, True]
    assert (adjoints.images[0].get_array() == 1).all()
    assert figure.get_suptitle().endswith("at step 1, in the value of ln_1 [1]")


def test_sites_outside_any_layer_are_points():
    values = {"M/a": FIVE, "M/count": np.array([1]), "M/b": (2 * FIVE, None)}
    top, bottom = drawn(taps_of(intermediates=values, adjoints={"M/b": (FIVE / 50, None)}, own=1, reduced=False))
    np.testing.assert_allclose([curve(top), curve(bottom)], [[5, 10], [np.nan, 0.1]])
    assert texts(bottom.get_xticklabels()) == ["a", "b"]


def test_by_step_without_the_rows_that_did_not_run():
    sizes = np.array([[1.0, 2, 0], [7, 0, 0]])
    (axes,) = drawn(taps_of(carries={"while": sizes}, ran={"while": sizes > 0}))
    np.testing.assert_allclose(curve(axes), [5, 2, np.nan])


def test_a_few_loops_are_drawn_by_step_only():
    (axes,) = drawn(taps_of(carries={"gru/scan": np.array([1.0, 2]), "plain/scan": np.array([3.0, 4])}))
    np.testing.assert_allclose([curve(axes), curve(axes, 1)], [[1, 2], [3, 4]])


def test_a_scanned_stack_has_a_panel_beside_the_other_sites():
    stats = {name: jnp.stack([value, value]) for name, value in jaxtap.stats(FIVE).items()}
    depth, step = drawn(taps_of(intermediates={"embed": jaxtap.stats(2 * FIVE), "blocks": (stats, None)}))
    np.testing.assert_allclose([*curve(depth), *curve(step)], [10, 5, 5])
    assert [text.get_text() for text in step.get_legend().get_texts()] == ["blocks"]


@pytest.mark.parametrize("first", [0.0, 1.0])
def test_zeros_leave_gaps_and_nonfinite_values_are_marked(first):
    (axes,) = drawn(taps_of(carries={"scan": np.array([first, 0, np.inf, np.nan])}))
    np.testing.assert_allclose(curve(axes), [first or np.nan, np.nan, np.nan, np.nan])
    assert axes.lines[1].get_xdata().tolist() == [2, 3]
    assert axes.get_xlim()[0] < 0 < 3 < axes.get_xlim()[1]


def test_many_sites_with_odd_names():
    sizes = [*range(199), np.inf]
    depth, step = drawn(taps_of(intermediates={f"{'long/' * 30}_$\\bad{i}$": np.full(2, i) for i in sizes}))
    assert (len(curve(depth)), len(step.lines)) == (200, 10 + 1)  # The curve that is not finite, and its crosses.
    assert len(depth.get_xticks()) <= 30
    assert "10 of 200" in step.get_legend().get_title().get_text()


def test_bad_input(monkeypatch):
    with pytest.raises(TypeError, match="takes a Taps"):
        jaxtap.plot({"a": FIVE})
    with pytest.raises(TypeError, match="integer training steps"):
        jaxtap.plot({"first": taps_of(intermediates={"a": FIVE})})
    with pytest.raises(ValueError, match="nothing to plot"):
        jaxtap.plot({})
    with pytest.raises(ValueError, match=r"nothing to plot.*histograms"):
        jaxtap.plot(taps_of(intermediates={"a": np.array([1, 2])}, own=1))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        jaxtap.plot(taps_of(intermediates={"a": FIVE}))


def layers_with_weights(scale=1.0, roles="a"):
    places = [
        (f"h/{layer}/{role}", np.array(layer + 1.0 + 10 * i)) for layer in range(2) for i, role in enumerate(roles)
    ]
    return taps_of(
        intermediates=dict(places),
        weights={path: {"bias": 2 * size, "kernel": 3 * scale * size} for path, size in places},
        weight_adjoints={path: {"bias": 4 * size, "kernel": 5 * size} for path, size in places},
    )


def test_weights_have_panels_of_their_own():
    values, weights, adjoints = drawn(layers_with_weights())
    assert [axes.get_ylabel() for axes in (values, weights, adjoints)] == [
        "value size",
        "weight size",
        "weight adjoint size",
    ]
    assert curves(values) == {"h/*/a": [[0, 1], [1, 2]]}
    assert curves(weights) == {"h/*/a [bias]": [[0, 2], [1, 4]], "h/*/a [kernel]": [[0, 3], [1, 6]]}
    assert curves(adjoints, weights) == {"h/*/a [bias]": [[0, 4], [1, 8]], "h/*/a [kernel]": [[0, 5], [1, 10]]}


def test_biases_give_way_to_other_weights():
    _, weights, _ = drawn(layers_with_weights(roles="abcdefgh"))
    assert [name for name in curves(weights) if "kernel" not in name] == ["h/*/a [bias]", "h/*/b [bias]"]


def test_a_run_has_maps_of_its_own_for_weights():
    figure = jaxtap.plot({0: layers_with_weights(), 1: layers_with_weights(4.0), 2: layers_with_weights(np.inf)})
    values, weights, adjoints, _colour_bar = figure.axes
    assert texts(values.get_yticklabels()) == ["h/0/a", "h/1/a"]
    assert texts(weights.get_yticklabels()) == ["h/0/a [bias]", "h/0/a [kernel]", "h/1/a [bias]", "h/1/a [kernel]"]
    assert weights.images[0].get_array()[:, 1].tolist() == [1, 4, 1, 4]
    assert (adjoints.get_title(), adjoints.get_yticklabels()) == ("weight adjoint size", [])
    assert figure.get_suptitle().endswith("at step 2, in the weight of h/0/a [kernel]")


def test_long_paths_that_differ_only_at_their_start_have_different_labels():
    def model(x):
        for side in ("encoder", "decoder"):
            for layer in range(2):
                x = jaxtap.tap(2 * x, f"{side}/layers/{layer}/{'a_very_long_name_' * 3}")
        return x

    [axes] = jaxtap.plot(jaxtap.transform(model)(jnp.ones(2))[1]).axes
    assert [text.get_text().partition("/")[0] for text in axes.get_legend().get_texts()] == ["encoder", "decoder"]
