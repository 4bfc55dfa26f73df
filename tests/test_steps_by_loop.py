"""`steps` and `max_steps` as dicts from patterns of loops, against the same loops in Python."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import W, X, assert_close, energy, layer, zeros_added

import jaxtap
from jaxtap import tap


def frames(x):
    def frame(x, _):
        with jax.named_scope("substeps"):
            return jax.lax.scan(lambda x, _: (layer(W, x), None), x, length=3)[0], None

    return energy(jax.lax.scan(jax.checkpoint(frame), x, length=4)[0])


@pytest.fixture(scope="module")
def every_row():
    def loss(probe, h=X):
        for _ in range(12):
            h = probe("layer", jnp.tanh(h @ W))
        return energy(h)

    return [found["layer"].reshape(4, 3, *X.shape) for found in zeros_added(loss)]


@pytest.mark.parametrize(
    ("steps", "outer", "inner"),
    [({"/scan": [2, 0], "substeps/scan": slice(1, None)}, [2, 0], [1, 2]), ({"/scan": [-1]}, [3], [0, 1, 2])],
)
def test_each_loop_keeps_its_own_rows_and_the_others_all(steps, outer, inner, every_row):
    _, taps = jaxtap.grad_with_taps(frames, steps=steps)(X)
    values, adjoints = (np.asarray(each)[outer] for each in every_row)
    assert_close((taps.intermediates["layer"], taps.adjoints["layer"]), (values[:, inner], adjoints[:, inner]))
    assert_close(taps.carry_adjoints["/scan"], adjoints[:, -1])


def test_a_function_that_is_called_twice_has_two_loops():
    @jax.jit
    def triple(x):
        return jax.lax.scan(lambda x, _: (tap(3 * x, "x"), None), x, length=3)[0]

    _, taps = jaxtap.grad_with_taps(lambda x: triple(triple(x)), where="x", steps={"scan#0": [0], "scan#1": [1, 2]})(
        1.0
    )
    assert [rows.tolist() for rows in taps.intermediates.values()] == [[3], [3**5, 3**6]]
    assert [rows.tolist() for rows in taps.adjoints.values()] == [[3**5], [3, 1]]


def test_a_loop_that_carries_nothing_can_be_named():
    _, taps = jaxtap.transform(lambda x: jax.lax.map(lambda x: tap(-x, "x"), x), steps={"scan": [2]})(jnp.arange(4))
    assert taps.intermediates["x"].tolist() == [-2]


def rounds(x):
    def one_round(x):
        with jax.named_scope("inner"):
            return jax.lax.while_loop(lambda y: y < 2 * x, lambda y: tap(y + 1, "y"), x)

    return jax.lax.while_loop(lambda x: x < 8, one_round, x)


def test_each_while_loop_has_its_own_bound():
    _, taps = jaxtap.transform(rounds, where="y", max_steps={"/while": 4, "inner/while": 2})(1)
    assert taps.intermediates["y"].tolist() == [[2, 0], [3, 4], [5, 6], [0, 0]]
    _, taps = jaxtap.transform(rounds, where="y", steps={"/while": [2]}, max_steps={"inner/while": 3})(1)
    assert taps.intermediates["y"].tolist() == [[5, 6, 7]]
    assert (taps.trip_counts["/while"].tolist(), taps.trip_counts["inner/while"].tolist()) == (3, [4])
    assert "step: 2" in str(taps)


def test_a_while_loop_that_is_not_named_has_no_bound():
    with pytest.raises(ValueError, match="no fixed length"):
        jaxtap.transform(rounds, where="y", max_steps={"inner/while": 2})(1)


def test_watch_takes_a_bound_for_each_loop():
    seen = []
    options = {"where": "y", "reduce": None, "max_steps": {"/while": 1, "inner/while": 2}}
    jaxtap.watch(jax.jit(rounds), lambda taps, _: seen.append(taps.intermediates["y"].tolist()), **options)(2)
    assert seen == [[[3, 4]]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": {"substep/scan": [0]}}, jaxtap.NoMatchError, "No loop matches 'substep/scan'.*'substeps/scan'"),
        ({"steps": {"layer": [0]}}, jaxtap.NoMatchError, "No loop matches 'layer'"),
        ({"max_steps": {"scan": 2}}, jaxtap.NoMatchError, "No while loop matches 'scan'"),
        ({"steps": {"scan": [0], "substeps/scan": [1]}}, ValueError, "'substeps/scan' two values"),
        ({"steps": {"/scan": [4]}}, ValueError, "index 4, but the scan 'scan' around .* has 4 steps"),
        ({"steps": {"/scan": 1}}, TypeError, r"`steps\['/scan'\]` must be"),
        ({"max_steps": {"while": 0}}, ValueError, r"`max_steps\['while'\]` must be"),
        ({"steps": {0: [1]}}, TypeError, "must be a loop's pattern"),
    ],
)
def test_bad_dicts(options, error, message):
    with pytest.raises(error, match=message):
        jaxtap.transform(frames, **options)(X)
