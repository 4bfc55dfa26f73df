"""One jaxpr that is evaluated several times is several calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtap

X = np.float32(0.5)


@jax.named_scope("wave")
def wave(x):
    return jnp.sin(jnp.sin(x))


@pytest.mark.parametrize("fn", [wave, jax.jit(wave), jax.jit(wave, inline=True)], ids=["plain", "jit", "inline"])
def test_two_calls_in_a_row_are_two_sites(fn):
    def twice(x):
        with jax.named_scope("outer"):
            return fn(fn(x))

    _, taps = jaxtap.transform(twice)(jnp.asarray(X))
    once = np.sin(np.sin(X))
    assert list(taps.intermediates) == ["outer/wave#0", "outer/wave#1", "outer"]
    np.testing.assert_allclose(list(taps.intermediates.values()), [once, *[np.sin(np.sin(once))] * 2], rtol=1e-6)


def converted_twice(x):
    converted, _ = jax.closure_convert(lambda x: jaxtap.tap(3 * x, "tripled"), x)
    return converted(converted(x)) ** 2


def test_a_tag_in_a_converted_closure_has_the_value_and_adjoint_of_each_call():
    _, taps = jaxtap.grad_with_taps(converted_twice)(1.0)
    assert {path: float(value) for path, value in taps.intermediates.items()} == {"tripled#0": 3, "tripled#1": 9}
    assert {path: float(value) for path, value in taps.adjoints.items()} == {"tripled#0": 54, "tripled#1": 18}


def test_adjoints_that_cannot_be_told_apart_are_skipped():
    _, taps = jaxtap.transform(jax.grad(converted_twice))(1.0)
    assert [float(value) for value in taps.intermediates.values()] == [3, 9]
    assert not taps.adjoints
    assert "several times" in taps.skipped["tripled#1"]["adjoints"]
