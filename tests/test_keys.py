"""Random keys as captured values."""

import jax
import jax.numpy as jnp
import pytest
from models import X, assert_close

import jaxtap
from jaxtap import tap


def sampling_loop(steps, key):
    def advance(carry):
        return carry[0] + 1, tap(jax.random.fold_in(carry[1], 1), "key")

    return jax.lax.while_loop(lambda carry: carry[0] < steps, advance, (0, key))[1]


def folded(key, times):
    for _ in range(times):
        key = jax.random.fold_in(key, 1)
    return jax.random.key_data(key).tolist()


def test_keys_in_a_batched_while_loop_are_captured():
    keys, batched = jax.random.split(jax.random.key(0)), jax.vmap(sampling_loop)
    _, taps = jaxtap.transform(batched, max_steps=2)(jnp.array([1, 2]), keys)
    expected = [[folded(keys[0], 1), [0, 0]], [folded(keys[1], 1), folded(keys[1], 2)]]
    assert jax.random.key_data(taps.intermediates["key"]).tolist() == expected


def test_keys_in_a_while_loop_are_streamed_as_their_data():
    events, key = [], jax.random.key(0)
    jaxtap.stream(sampling_loop, events.append, where="key")(2, key)
    jax.effects_barrier()
    assert [event.value.tolist() for event in events] == [folded(key, 1), folded(key, 2)]


def test_a_key_in_a_branch_that_did_not_run_is_zero():
    def maybe_fold(flag, key):
        return jax.lax.cond(flag, lambda: tap(jax.random.fold_in(key, 1), "key"), lambda: key)

    key = jax.random.key(0)
    found = [jaxtap.transform(maybe_fold)(jnp.array(flag), key)[1].intermediates["key"] for flag in (True, False)]
    assert [jax.random.key_data(each).tolist() for each in found] == [folded(key, 1), [0, 0]]


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_keys_are_captured_and_draw_the_same_numbers(make):
    def loss(x, key):
        def body(key, row):
            key, draw = jax.random.split(key)
            return key, row * jax.random.normal(tap(draw, "draw"), row.shape)

        return jax.lax.scan(body, key, x)[1].sum()

    grad, taps = jax.jit(jaxtap.grad_with_taps(loss))(X, make(0))
    assert_close(grad, jax.jit(jax.grad(loss))(X, make(0)))
    assert jnp.all(taps.intermediates["draw"][0] == jax.random.split(make(0))[1])
    assert taps.adjoints["draw"] is None
    assert taps.carry_adjoints["scan"] is None
