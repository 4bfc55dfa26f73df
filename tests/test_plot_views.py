"""What the axes of a plot mean, how a run shows zeros, and the map of vectors."""

import io

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from handmade import taps_of
from matplotlib import pyplot
from matplotlib.text import Text

import jaxtap

X = np.arange(1.0, 9, dtype=np.float32).reshape(2, 4)  # For two devices, four microbatches of one number.
ONE = np.float32(1)


@pytest.fixture(autouse=True)
def _headless():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def scan(body, x, length, **options):
    return jax.lax.scan(lambda x, _: (body(x), None), x, length=length, **options)[0]


def doubled(x):
    return jaxtap.tap(2 * x, "twice")


def texts(labels):
    return [label.get_text() for label in labels]


def words(figure):
    return " ".join(" ".join(texts(figure.findobj(Text))).split())


def panels(figure):
    """For each panel of curves, the points of each curve in its top axes."""
    tops = [axes for axes in figure.axes if axes.get_legend()]
    return [
        {name: line.get_xydata() for name, line in zip(texts(axes.get_legend().get_texts()), axes.lines, strict=False)}
        for axes in tops
    ]


def assert_curve(points, places, sizes):
    np.testing.assert_allclose(points, np.transpose([places, sizes]), rtol=1e-5)


def rms(x, axis=None):
    return np.sqrt(np.mean(np.square(x), axis))


def scanned(x):
    return scan(doubled, jaxtap.tap(x, "embed"), 3)


def unrolled(x):
    for layer in range(3):
        x = jaxtap.tap(2 * x, f"h/{layer}")
    return x


def microbatches(model, x=X, **options):
    mesh = make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))

    def step(x):
        on_device = lambda x: jax.lax.map(jax.grad(model), x[0])[None]
        return jax.shard_map(on_device, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))(x)

    return jax.jit(jaxtap.transform(step, reduce=jaxtap.rms, **options))(x)[1]


@pytest.fixture(scope="module")
def scanned_microbatches():
    return microbatches(scanned, where=["embed", "twice"])


def test_layers_and_microbatches_have_an_axis_each(scanned_microbatches):
    figure = jaxtap.plot(scanned_microbatches)
    by_microbatch, by_layer = panels(figure)
    assert (list(by_microbatch), list(by_layer)) == (["embed"], ["twice"])
    assert_curve(by_microbatch["embed"], range(4), rms(X, 0))
    assert_curve(by_layer["twice"], range(3), rms(X) * np.array([2, 4, 8]))
    first, second = (" ".join(axes.get_title().split()) for axes in figure.axes[:2])
    assert first.endswith("RMS: 2 devices.")
    assert second.endswith("RMS: 2 devices; 4 steps of the loop around the gradient.")
    assert [axes.get_xlabel() for axes in figure.axes[2:]] == [
        "step of the loop around the gradient",
        "step of the loop around twice",
    ]


def test_a_run_merges_microbatches_and_says_so(scanned_microbatches):
    figure = jaxtap.plot({0: scanned_microbatches, 1: jax.tree.map(lambda x: 3 * x, scanned_microbatches)})
    assert texts(figure.axes[0].get_yticklabels()) == ["embed", "twice [0]", "twice [1]", "twice [2]"]
    np.testing.assert_allclose(figure.axes[0].images[0].get_array(), [[1, 3]] * 4, rtol=1e-5)
    assert "2 devices; 4 steps of the loop around the gradient" in words(figure)


def test_unrolled_layers_within_microbatches():
    by_layer, _ = panels(jaxtap.plot(microbatches(unrolled, where="h/*")))
    assert_curve(by_layer["h/*"], range(3), rms(X) * np.array([2, 4, 8]))


def test_adjoints_alone_tell_layers_from_microbatches():
    (by_layer,) = panels(jaxtap.plot(microbatches(scanned, where="twice", capture="adjoints")))
    assert_curve(by_layer["twice"], range(3), [4, 2, 1])


def test_values_alone_tell_layers_from_microbatches():
    figure = jaxtap.plot(microbatches(scanned, where="twice", capture="intermediates"))
    (by_layer,) = panels(figure)
    assert_curve(by_layer["twice"], range(3), rms(X) * np.array([2, 4, 8]))
    assert "4 steps of the loop around the gradient" in words(figure)


def test_calls_of_a_model_are_not_layers():
    sizes = {
        f"Net#{call}/{part}": np.array(1.0 + call + 2 * place)
        for call in range(2)
        for place, part in enumerate(["embed", "h/0", "h/1"])
    }
    by_layer, by_call = panels(jaxtap.plot(taps_of(intermediates=sizes)))
    assert (list(by_layer), list(by_call)) == (["Net#0/h/*", "Net#1/h/*"], ["Net#*/embed"])


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x * self.param("gain", nn.initializers.ones, ()), None


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.scan(Layer, variable_axes={"params": 0}, length=2)(name="layers")(x, None)[0]


@pytest.mark.parametrize(
    "options", [{}, {"where": "layers"}, {"where": "layers", "capture": ("intermediates", "weights")}]
)
def test_the_layers_of_a_model_in_a_sampler_are_not_time_steps(options):
    variables = {"params": {"layers": {"gain": jnp.array([2.0, 3.0])}}}
    taps = jaxtap.transform(lambda x: scan(lambda x: Stack().apply(variables, x), x, 3), **options)(ONE)[1]
    figure = jaxtap.plot(taps)
    assert_curve(next(iter(panels(figure)[0].values())), [0, 1], rms([1, 6, 36]) * np.array([2, 6]))
    assert "Merged by RMS: 3 steps of" in words(figure)


def test_the_time_steps_within_scanned_layers_share_no_axis_with_them():
    class Recurrent(nn.Module):
        def __call__(self, x, _):
            return scan(doubled, x, 3), None

    class Deep(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.scan(Recurrent, length=2)(name="layers")(x, None)[0]

    figure = jaxtap.plot(jaxtap.transform(Deep().apply, where="twice")({}, ONE)[1])
    (by_step,) = panels(figure)
    assert_curve(next(iter(by_step.values())), range(3), rms([1, 8]) * np.array([2, 4, 8]))
    assert "Merged by RMS: 2 steps of" in words(figure)


def test_two_loops_share_an_axis_only_as_one_part_of_two_layers():
    def model(x, names):
        for name in names:
            x = scan(lambda x, name=name: jaxtap.tap(2 * x, f"{name}/cell"), x, 3)
        return x

    def count(*names):
        return len(panels(jaxtap.plot(jaxtap.transform(lambda x: model(x, names), where="cell")(ONE)[1])))

    assert (count("rnn_0", "rnn_1"), count("encoder", "solver")) == (1, 2)
    assert count(*"abcdef") == 4  # The other two are points.


@pytest.mark.parametrize("reverse", [False, True])
def test_nested_time_steps_are_drawn_as_they_ran(reverse):
    solve = lambda x: scan(lambda x: scan(doubled, x, 3, reverse=reverse), x, 2)
    figure = jaxtap.plot(jaxtap.grad_with_taps(solve, where="twice")(ONE)[1])
    values, adjoints = figure.axes
    assert_curve(values.lines[0].get_xydata(), range(6), [2, 4, 8, 16, 32, 64])
    assert_curve(adjoints.lines[0].get_xydata(), range(6), [32, 16, 8, 4, 2, 1])
    steps = [f"[{outer}, {inner}]" for outer in range(2) for inner in ([2, 1, 0] if reverse else [0, 1, 2])]
    assert texts(adjoints.get_xticklabels()) == steps
    assert "Merged" not in words(figure)
    run = jaxtap.plot({0: jaxtap.transform(solve, where="twice")(ONE)[1]})
    assert texts(run.axes[0].get_yticklabels()) == [f"twice {step}" for step in steps]


def test_the_padding_of_an_inner_while_takes_no_room():
    def solve(limits):
        return jax.lax.map(lambda limit: jax.lax.while_loop(lambda x: x < limit, doubled, ONE), limits)

    tapped = jax.jit(jaxtap.transform(solve, where="twice", max_steps=50))
    (panel,) = panels(jaxtap.plot(tapped(np.array([4.0, 8.0]))[1]))
    assert_curve(panel["twice"], range(6), [2, 4, np.nan, 2, 4, 8])
    (panel,) = panels(jaxtap.plot(tapped(np.zeros(2))[1]))
    assert not np.isfinite(panel["twice"][:, 1]).any()


@pytest.mark.parametrize("in_layers", [False, True])
def test_the_while_loops_of_a_solver_made_of_modules_are_time_steps(in_layers):
    """As in diffrax, where one module loops over the steps, and another over the stages of each."""

    def two_times(body, x):
        return jax.lax.while_loop(lambda state: state[0] < 2, lambda state: (state[0] + 1, body(state[1])), (0, x))[1]

    class Repeat(nn.Module):
        loop: object
        body: object

        def __call__(self, x):
            return self.loop(self.body, x)

    repeat = lambda loop, body: lambda x: Repeat(loop, body, parent=None).apply({}, x)
    solve, outer = repeat(two_times, repeat(two_times, doubled)), lambda body, x: scan(body, x, 2)
    fn = repeat(outer, solve) if in_layers else lambda x: outer(solve, x)
    figure = jaxtap.plot(jaxtap.transform(fn, where="twice", max_steps=2)(ONE)[1])
    expected = rms([1, 16]) * 2.0 ** np.arange(1, 5) if in_layers else 2.0 ** np.arange(1, 9)
    assert_curve(figure.axes[0].lines[0].get_xydata(), range(len(expected)), expected)
    assert ("Merged" in words(figure)) == in_layers


def test_kept_rows_are_drawn_at_their_steps():
    nested = jaxtap.transform(lambda x: scan(lambda x: scan(doubled, x, 4), x, 2), where="twice", steps=[3, 1])(ONE)[1]
    (axes,) = jaxtap.plot(nested).axes
    assert_curve(axes.lines[0].get_xydata(), [1, 3, 5, 7], [4, 16, 64, 256])
    assert texts(axes.get_xticklabels()) == ["[0, 1]", "[0, 3]", "[1, 1]", "[1, 3]"]
    taps = jaxtap.transform(lambda x: scan(doubled, x, 6), where="twice", steps=[5, 2])(np.array([1.0, 3.0]))[1]
    for figure in (jaxtap.plot({0: taps}), jaxtap.plot(taps, labels=["a", "b"])):
        assert texts(figure.axes[0].get_yticklabels()) == ["twice [2]", "twice [5]"]
    assert figure.axes[0].images[0].get_array().tolist() == [[8, 24], [64, 192]]


def test_a_curve_marks_zeros_but_not_rows_that_did_not_run():
    figure = jaxtap.plot(taps_of(carries={"while": np.array([1.0, 0, 0])}, ran={"while": np.arange(3) < 2}))
    assert figure.axes[0].collections[0].get_offsets()[:, 0].tolist() == [1]
    assert "bottom edge is zero" in words(figure)


def colours(figure):
    """The pixel in the middle of each cell of the first map."""
    figure.canvas.draw()
    pixels, axes = np.asarray(figure.canvas.buffer_rgba())[::-1, :, :3] / 255, figure.axes[0]
    shape = axes.images[0].get_array().shape
    x, y = axes.transData.transform([(column, row) for row, column in np.ndindex(shape)]).astype(int).T
    return pixels[y, x].reshape(*shape, 3)


def test_a_gradient_of_zero_stands_out_and_a_start_at_zero_does_not():
    lines = {
        "healthy": [1, 1, 1, 1, 1, 1],
        "wakes": [0, 1e-9, 1e-4, 1e-3, 1e-3, 1e-3],
        "wakes_and_settles": [0, 0, 1, 0.9, 0.8, 0.7],
        "dead": [0, 0, 0, 0, 0, 0],
        "dies": [0, 1, 1, 0, 0, 0],
        "wakes_and_explodes": [0, 1, 1, 1, 1, 1e3],
        "fades": [1, 1, 1, 1, 1, 1e-9],
    }
    run = {i: taps_of(adjoints={path: np.array(float(line[i])) for path, line in lines.items()}) for i in range(6)}
    cells = colours(jaxtap.plot(run))
    stands_out = np.abs(cells - cells[0, 0]).max(-1) > 0.3
    assert stands_out.sum(1).tolist() == [0, 0, 0, 6, 3, 1, 1]
    assert (cells[3] == cells[4, -1]).all()
    assert np.abs(cells[3, -1] - cells[6, -1]).max() > 0.3  # Zero is not just small.


def test_vectors_are_drawn_against_their_labels():
    x = np.array([[[3.0, 4], [6, 8], [0, 0]]])
    norms = lambda x: jnp.sqrt(jnp.sum(x**2, -1))
    taps = jaxtap.grad_with_taps(lambda x: scan(doubled, x, 2).sum(), where="twice", reduce=norms)(x)[1]
    values, adjoints, *_colour_bars = jaxtap.plot(taps, labels=["The", " cat", 7]).axes
    assert texts(values.get_xticklabels()) == texts(adjoints.get_xticklabels()) == ["The", " cat", "7"]
    assert texts(values.get_yticklabels()) == ["twice [0]", "twice [1]"]
    np.testing.assert_allclose(values.images[0].get_array(), [[10, 20, 0], [20, 40, 0]])
    np.testing.assert_allclose(adjoints.images[0].get_array(), np.sqrt([[8] * 3, [2] * 3]), rtol=1e-6)


def test_vectors_keep_their_signs_and_say_what_is_merged_or_left_out():
    values = {"signed": np.array([-1.0, 4]), "lanes": np.array([[1.0, 7], [-7, 1]]), "loss": np.array(1.0)}
    taps = taps_of(intermediates=values, weights={"signed": {"w": np.ones(5)}}, own=1)
    figure = jaxtap.plot(taps, labels=np.arange(2))
    (image,) = figure.axes[0].images
    np.testing.assert_allclose(image.get_array(), [[-1, 4], [5, 5]])
    np.testing.assert_allclose(image.get_clim(), [-5, 5])
    assert "Merged by RMS: 2 rows added outside the wrapper. Not drawn: loss and 1 more." in words(figure)
    assert "Vectors are not drawn: signed and 2 more." in words(jaxtap.plot(taps))


def test_without_labels_each_length_has_a_map():
    taps = taps_of(intermediates={"heads": np.array([1.0, 2]), "tokens": np.array([1e-3, 0, np.nan, 1])}, own=1)
    figure = jaxtap.plot(taps)
    assert [axes.images[0].get_array().shape for axes in figure.axes if axes.images] == [(1, 2), (1, 4)]
    assert texts(figure.legends[0].get_texts()) == ["zero", "NaN or infinity"]


def test_names_stay_text():
    odd, spelled = "_$\\bad{$\x1b\n", "_$\\bad{$\\x1b\\n"
    model = lambda x: scan(lambda x: scan(lambda x: jaxtap.tap(x, odd), x, 2), jaxtap.tap(x, f"{odd}!"), 129)
    taps = jaxtap.transform(model, where=lambda site: "bad" in site.path)(np.array([1.0, np.inf]))[1]
    for figure in (jaxtap.plot(taps), jaxtap.plot({0: taps}), jaxtap.plot(taps, labels=[odd, "$1 or $2"])):
        figure.savefig(io.BytesIO(), format="raw", dpi=30)  # As mathematics, the name would raise.
        assert spelled in words(figure)
        assert "\x1b" not in words(figure)
    assert texts(figure.axes[0].get_xticklabels()) == [spelled, "$1 or $2"]


def test_bad_labels():
    taps = taps_of(intermediates={"a": np.ones(2), "b": np.ones(3)}, own=1)
    with pytest.raises(ValueError, match=r"has 2 names, but the vector in intermediates\['b'\] has 3 elements"):
        jaxtap.plot(taps, labels=["x", "y"])
    for labels in ("xy", 2, {"x", "y"}, np.array(2)):
        with pytest.raises(TypeError, match="takes a list"):
            jaxtap.plot(taps, labels=labels)
    with pytest.raises(ValueError, match="not for a run"):
        jaxtap.plot({0: taps}, labels=["x", "y"])
    with pytest.raises(ValueError, match="Vectors are not drawn"):
        jaxtap.plot({0: taps})
    with pytest.raises(ValueError, match=r"hold none.*reducer"):
        jaxtap.plot(taps_of(intermediates={"a": np.ones((2, 2))}, own=2, reduced=False), labels=["x", "y"])
