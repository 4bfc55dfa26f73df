"""`tangents`, `gradients` and `updates` are stored, compared, printed, logged and drawn as the other attributes are."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib import pyplot

import jaxtap

LAYER = nn.Dense(1, use_bias=False, name="dense")
VARIABLES = {"params": {"kernel": np.float32([[2]])}}
EXPECTED = {"intermediates/dense": 6, "tangents/dense": 2, "gradients/dense/kernel": 3, "updates/dense/kernel": 1.5}


def step(rate, is_used=True):
    def loss(variables):
        return jax.lax.cond(is_used, lambda: LAYER.apply(variables, jnp.array([3.0])).sum(), lambda: 0.0)

    optimizer, variables = optax.chain(optax.add_decayed_weights(1 - is_used), optax.sgd(rate)), VARIABLES
    variables = jax.tree.map(jnp.asarray, variables)
    updates, _ = optimizer.update(jax.grad(loss)(variables), optimizer.init(variables), variables)
    return optax.apply_updates(variables, updates)


def trained(*args):
    return jaxtap.transform(step, where="dense", capture=["gradients", "updates"], reduce=jaxtap.rms)(*args)[1]


@pytest.fixture(scope="module")
def captures():
    pushed = lambda x: jax.jvp(lambda x: LAYER.apply(VARIABLES, x), (x,), (jnp.ones(1),))
    tapped = jaxtap.transform(pushed, capture=["intermediates", "tangents"], reduce=jaxtap.rms)
    return tapped(jnp.array([3.0]))[1], trained(0.5)


def test_they_are_saved_logged_and_printed(captures, tmp_path):
    scalars, tables = {}, []
    for taps in captures:
        jaxtap.save(tmp_path / "file", taps)
        loaded = jaxtap.load(tmp_path / "file")
        scalars |= loaded.scalars()
        tables.append([line.split() for line in str(loaded).splitlines()[1:]])
    assert scalars == pytest.approx(EXPECTED)
    assert tables[0] == [["site", "shape", "value", "tangent"], ["dense", "f32[]", "6", "2"]]
    assert tables[1] == [
        ["site", "shape", "gradient", "update"],
        ["dense"],
        ["└", "[weights/kernel]", "f32[]", "3", "1.5"],
    ]
    assert "<th>update</th>" in captures[1]._repr_html_()


def test_they_are_compared(captures):
    differences = jaxtap.compare(trained(0.25), captures[1]).differences
    assert [(each.attribute, each.path, each.max_error) for each in differences] == [("updates", "dense", 0.75)]


def test_they_are_drawn(captures):
    pyplot.switch_backend("agg")
    drawn = {axes.get_ylabel(): axes.lines[0].get_ydata()[0] for each in captures for axes in jaxtap.plot(each).axes}
    assert drawn == pytest.approx({"value size": 6, "tangent size": 2, "gradient size": 3, "update size": 1.5})
    run = jaxtap.plot({0: captures[1], 1: jax.tree.map(lambda size: 2 * size, captures[1])})
    assert [axes.get_title() for axes in run.axes[:2]] == ["gradient size", "update size"]
    pyplot.close("all")


def test_an_update_is_drawn_although_its_weight_has_a_row_for_each_microbatch():
    def accumulating(variables):
        gradients = jax.lax.map(lambda x: jax.grad(lambda v: LAYER.apply(v, x).sum())(variables), jnp.ones((3, 1)))
        total = jax.tree.map(lambda rows: rows.sum(0), gradients)
        return optax.apply_updates(variables, optax.sgd(0.5).update(total, optax.sgd(0.5).init(variables))[0])

    pyplot.switch_backend("agg")
    taps = jaxtap.transform(accumulating, where="dense", capture=["weights", "updates"])(VARIABLES)[1]
    [axes] = [axes for axes in jaxtap.plot(taps).axes if axes.get_ylabel() == "update RMS"]
    assert list(axes.lines[0].get_ydata()) == [1.5]
    pyplot.close("all")


def test_the_update_of_a_site_that_did_not_run_is_logged():
    assert trained(0.5, jnp.array(False)).scalars()["updates/dense/kernel"] == 1  # Only the decay.
