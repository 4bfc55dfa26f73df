"""Small models that know nothing of jaxtap, and answers that come from plain JAX."""

import collections
import contextlib
import gc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import jaxprs_in_params


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(np.float32) * 0.7)


X = normal(0, 2, 3)
W = normal(1, 3, 3)
XS = normal(2, 4, 2, 3)
# For answers that are worked out by hand.
ONE_TWO = np.float32([1, 2])
ONE_THREE_TWO = np.float32([1, 3, 2])


def assert_close(found, expected, tol=1e-5, atol=None):
    """Requires the same containers, shapes and numbers. `tol` is relative, and absolute too unless `atol` is given."""
    atol = tol if atol is None else atol
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert jax.tree.leaves(expected), "there is nothing to compare"
    for (keys, one), other in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        assert np.shape(one) == np.shape(other), jax.tree_util.keystr(keys)
        np.testing.assert_allclose(one, other, rtol=tol, atol=atol, err_msg=jax.tree_util.keystr(keys))


def is_identical(found, expected):
    """Equal in container types, order, dtype and bits."""
    if isinstance(expected, dict):
        has_same_keys = type(found) is dict and list(found) == list(expected)
        return has_same_keys and is_identical([*found.values()], [*expected.values()])
    if isinstance(expected, tuple | list):
        has_same_length = type(found) is type(expected) and len(found) == len(expected)
        return has_same_length and all(map(is_identical, found, expected))
    if expected is None:
        return found is None
    expected = np.asarray(expected)
    return (type(found), found.dtype, found.shape, found.tobytes()) == (
        (np.ndarray, expected.dtype, expected.shape, expected.tobytes())
    )


def stack(rows):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


def energy(y):
    """A loss whose gradient differs at every element."""
    return jnp.sum(jnp.sin(y) + y**2)


def scoped(name, fn):
    return jax.named_scope(name)(lambda *args: fn(*args))


def layer(w, x):
    with jax.named_scope("layer"):
        return jnp.tanh(x @ w)


def zeros_added(loss):
    """The values and adjoints of `loss(probe)`, from a zero that `probe(name, value)` adds to each value.

    Loops must be unrolled in Python. The values of a name that is probed several times are stacked.
    """

    def run(zeros):
        seen = collections.defaultdict(list)

        def probe(name, value):
            if zeros is not None:
                value = jax.tree.map(jnp.add, value, zeros[name][len(seen[name])])
            seen[name].append(value)
            return value

        return loss(probe), dict(seen)

    def answer():
        zeros = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(lambda: run(None)[1]))
        return jax.grad(run, has_aux=True)(zeros)[::-1]

    return tuple(
        {name: rows[0] if len(rows) == 1 else stack(rows) for name, rows in found.items()}
        for found in jax.jit(answer)()
    )


def assert_taps(taps, expected, tol=1e-5):
    """Compares intermediates and adjoints with what `zeros_added` gave."""
    values, adjoints = expected
    assert_close({name: taps.intermediates[name] for name in values}, values, tol)
    assert_close({name: taps.adjoints[name] for name in adjoints}, adjoints, tol)


def mixed_sites_loss(x):
    """Has a scope, a loop and a tag."""
    last, _ = jax.lax.scan(lambda h, _: (layer(W, h), None), x, length=2)
    return energy(checkpoint_name(last, "named"))


def mixed_sites_answer(x=X):
    step = lambda probe, h: probe("scan", probe("layer", jnp.tanh(h @ W)))
    return zeros_added(lambda probe: energy(probe("named", step(probe, step(probe, x)))))


def values_and_adjoints(taps):
    """Those of results and of carries together, in the form that `zeros_added` gives."""
    return {**taps.intermediates, **taps.carries}, {**taps.adjoints, **taps.carry_adjoints}


def equations(jaxpr):
    """Every equation of a jaxpr, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in jaxprs_in_params(eqn.params):
            yield from equations(body)


@contextlib.contextmanager
def compilations():
    """Gives a list that gains an entry whenever XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def checking_leaks():
    """JAX searches the whole heap after each trace. Frozen objects, which hold no new tracer, are left out."""
    gc.freeze()
    try:
        with jax.checking_leaks():
            yield
    finally:
        gc.unfreeze()


def dense(params, x):
    return x @ params["kernel"] + params["bias"]


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, name="out")(jnp.tanh(nn.Dense(5, name="hidden")(x)))


MLP = {
    "params": {
        "hidden": {"kernel": normal(3, 3, 5), "bias": normal(4, 5)},
        "out": {"kernel": normal(5, 5, 3), "bias": normal(6, 3)},
    }
}


def mlp_loss(variables, x):
    return energy(Mlp().apply(variables, x))


def probed_mlp(probe, params, x):
    return probe("out", dense(params["out"], jnp.tanh(probe("hidden", dense(params["hidden"], x)))))


def mlp_answer(x=X):
    return zeros_added(lambda probe: energy(probed_mlp(probe, MLP["params"], x)))
