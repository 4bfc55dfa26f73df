"""Tables, scalars and comparisons of real captures, whose leading axes come from real loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtap

FIVE = jnp.array([1.0, -7.0])  # Its RMS is 5.


def doubling(x):
    return jax.lax.scan(lambda x, _: (jaxtap.tap(2 * x, "twice"), None), x, length=3)[0].sum()


def line(taps, name):
    (found,) = [text for text in str(taps).splitlines() if text.startswith(name)]
    return " ".join(found.split())


@pytest.mark.parametrize("reduce", [None, jaxtap.rms, jaxtap.stats])
def test_the_table_has_the_range_over_steps_and_examples(reduce):
    tapped = jaxtap.grad_with_taps(doubling, where="twice", reduce=reduce)
    assert line(tapped(FIVE)[1], "twice").endswith("] 10 to 40 1 to 4")
    assert line(jax.vmap(tapped)(jnp.stack([FIVE, 2 * FIVE]))[1], "twice").endswith("] 10 to 80 1 to 4")


def test_scalars_have_one_entry_per_step():
    _, taps = jax.jit(jaxtap.grad_with_taps(doubling, where="twice", reduce={"peak": jaxtap.absmax}))(FIVE)
    expected = {f"intermediates/twice/peak/{i}": 14.0 * 2**i for i in range(3)}
    assert taps.scalars() == expected | {f"adjoints/twice/peak/{i}": 4.0 / 2**i for i in range(3)}


def test_steps_that_a_while_loop_did_not_take_are_left_out():
    def grow(x):
        return jax.lax.while_loop(lambda x: x[0] < 4, lambda x: 2 * x, x)

    _, taps = jaxtap.transform(grow, max_steps=5, reduce=jaxtap.rms)(FIVE)
    assert taps.scalars() == {"carries/while/0": 10.0, "carries/while/1": 20.0, "trip_counts/while": 2.0}
    assert line(taps, "while") == "while f32[5] 10 to 20 trips: 2"


def test_a_capture_agrees_with_an_unrolled_loop():
    _, taps = jaxtap.transform(doubling, where="twice")(FIVE)
    assert jaxtap.compare(taps.intermediates, {"twice": np.outer([2, 4, 8], FIVE)}).first_mismatch is None
