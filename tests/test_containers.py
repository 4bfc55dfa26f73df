"""Values in containers that check their fields, and results that are no plain arrays."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import XS, X, assert_close, energy

import jaxtap
from jaxtap import tap


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    rows: jax.Array
    labels: jax.Array
    extra: object = None

    def __post_init__(self):
        if self.rows.ndim != 2 or self.labels.shape != self.rows.shape[:1]:
            raise ValueError("A batch is a matrix with a label for each row.")


LABELS = np.arange(2)


class Loader(nn.Module):
    def __call__(self, x):
        return {"batch": Batch(2 * x, jnp.arange(2))}


def batch_of(x):
    return Loader(name="data").apply({}, x)["batch"]


def loss(x):
    return energy(batch_of(x).rows)


def test_whole_values_keep_their_container():
    result, taps = jaxtap.transform(batch_of)(X)
    assert_close((result, taps.intermediates["data"]), (Batch(2 * X, LABELS), {"batch": Batch(2 * X, LABELS)}))


def test_shapes_statistics_rows_and_adjoints_come_as_a_dict_by_field():
    assert jaxtap.sites(loss)(X)[0].shape == {"batch": {"rows": (2, 3), "labels": (2,)}}
    _, taps = jax.jit(jaxtap.grad_with_taps(loss, reduce={"max": jnp.max}))(X)
    assert_close(taps.intermediates["data"], {"batch": {"rows": {"max": 2 * X.max()}, "labels": {"max": 1}}})
    assert_close(taps.adjoints["data"], {"batch": {"rows": {"max": jax.grad(energy)(2 * X).max()}, "labels": None}})
    assert taps.scalars()["intermediates/data/batch/labels/max"] == 1
    _, taps = jaxtap.transform(lambda xs: jax.lax.map(loss, xs), where="data")(XS)
    assert_close(taps.intermediates["data"], {"batch": {"rows": 2 * XS, "labels": np.tile(LABELS, (4, 1))}})


@pytest.mark.parametrize("reduce", [None, jnp.max])
def test_events_of_a_loop_hold_the_container_if_it_can(reduce):
    events = []
    jaxtap.stream(lambda xs: jax.lax.map(loss, xs), events.append, where="data", reduce=reduce)(XS)
    jax.effects_barrier()
    expected = [{"batch": {"rows": 2 * x.max(), "labels": 1} if reduce else Batch(2 * x, LABELS)} for x in XS]
    assert_close([event.value for event in events], expected)


def test_edits_take_the_container_and_replacements_its_dict():
    halve = lambda value: {"batch": dataclasses.replace(value["batch"], rows=value["batch"].rows / 2)}
    assert_close(jaxtap.patch(loss, intermediates={"data": halve})(X), energy(X))
    mapped = lambda xs: jax.lax.map(loss, xs)
    captured = jaxtap.transform(mapped, where="data")(-XS)[1].intermediates["data"]
    assert_close(jaxtap.patch(mapped, intermediates={"data": captured})(XS), jax.vmap(energy)(-2 * XS))


def test_a_container_that_converts_its_fields_is_not_given_shapes():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Point:
        position: jax.Array

        def __post_init__(self):
            self.position = jnp.asarray(self.position)

    assert jaxtap.sites(lambda x: tap(Point(x), "point"))(X)[0].shape == {"position": (2, 3)}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["bare", "jit"])
def test_the_gradient_of_an_integer_is_returned_as_jax_returns_it(wrap):
    gradient = wrap(jax.grad(lambda p: tap(p["w"] * p["count"], "y"), allow_int=True))
    found, _ = jaxtap.transform(gradient)({"w": jnp.ones(()), "count": jnp.array(2)})
    assert (type(found["count"]), found["count"].dtype, found["w"]) == (np.ndarray, jax.dtypes.float0, 2)


def test_a_token_is_returned_and_is_skipped_at_a_site():
    fn = lambda x: tap((jax.lax.create_token(), 2 * x), "pair")
    (token, _), taps = jaxtap.transform(fn)(X)
    assert type(token) is type(jax.jit(fn)(X)[0])
    assert_close(taps.intermediates["pair"], (None, 2 * X))
    assert "Token" in taps.skipped["pair"]["intermediates"]
