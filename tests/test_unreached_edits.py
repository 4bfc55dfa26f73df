"""An edit of an adjoint also runs where no gradient reaches its site, since it may make something of the zeros."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import assert_close

import jaxtap
from jaxtap import tap

X = jnp.array([1.0, 2.0])
AROUND = {
    "bare": lambda fn: fn,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "vmap": jax.vmap,
    "scan": lambda fn: lambda x: lax.map(fn, x),
    "cond": lambda fn: lambda x: lax.cond(x[0] > 0, fn, lambda x: x, x),
}


@pytest.mark.parametrize("outer", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
def test_the_adjoint_of_an_unused_value_is_edited(around, outer):
    def block(x):
        tap(3 * x, "unused")
        return x**2

    patched = jaxtap.patch(lambda x: around(block)(x).sum(), adjoints={"unused": lambda g: g + 1})
    assert_close(outer(jax.grad(patched))(X), 2 * X + 3)


def test_that_of_an_auxiliary_result_is_too_also_for_each_example():
    patched = jaxtap.patch(lambda x: (x**2, tap(3 * x, "aux")), adjoints={"aux": 1.0})
    assert_close(jax.vmap(jax.grad(patched, has_aux=True))(X), (2 * X + 3, 3 * X))


def test_an_edit_that_keeps_zeros_changes_nothing_there():
    loss = lambda x: (x * lax.stop_gradient(tap(3 * x, "target"))).sum()
    patched = jaxtap.patch(loss, adjoints={"target": lambda g: jnp.clip(g, -1, 1)})
    assert_close(jax.value_and_grad(patched)(X), (np.float32(15), 3 * X))


def test_an_adjoint_in_a_while_loop_takes_no_edit():
    double = lambda x: lax.while_loop(lambda x: x < 5, lambda x: tap(2 * x, "doubled"), x)
    with pytest.raises(ValueError, match=r"'doubled'.*while_loop"):
        jaxtap.patch(double, adjoints={"doubled": 1.0})(1.0)
