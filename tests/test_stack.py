"""`stack`, on the attributes of `Taps`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from handmade import taps_of

import jaxtap

X = np.array([1.0, -2.0], np.float32)


def twelve_layers(x):
    for layer in range(12):
        with jax.named_scope(f"h/{layer}"):
            x, _ = jaxtap.tap((2 * x, None), "mlp")
    return x.sum()


def test_sites_stack_in_forward_order_also_under_jit():
    @jax.jit
    def run(x):
        _, taps = jaxtap.grad_with_taps(twelve_layers)(x)
        return taps.intermediates.stack("h/*/mlp"), taps.adjoints.stack("h/*")

    (values, nothing), adjoints = run(X)
    np.testing.assert_array_equal(values, np.outer(2 ** np.arange(1, 13), X))
    np.testing.assert_array_equal(adjoints, np.outer(2 ** np.arange(12)[::-1], [1, 1]))
    assert nothing is None


def test_a_pattern_may_leave_out_plain_scopes():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            with jax.named_scope("body"):
                return [nn.Sequential([lambda x, i=i: i * x], name=f"h{i}")(x) for i in range(3)]

    _, taps = jaxtap.transform(Net().apply)({}, X)
    assert "Net/body/h0" in list(taps.intermediates)
    np.testing.assert_array_equal(taps.intermediates.stack("Net/h*"), np.outer(range(3), X))


def test_numpy_leaves_keep_their_64_bits():
    stacked = taps_of(inputs={"cell#0": np.array(1e-300), "cell#1": np.array(2.0)}).inputs.stack("cell")
    assert (type(stacked), stacked.tolist()) == (np.ndarray, [1e-300, 2])


def test_a_skipped_site_does_not_shift_the_others():
    taps = taps_of(adjoints={"h/1": jnp.ones(2), "h/2": jnp.ones(2)}, skipped=[("h/0", "adjoints", "it is frozen")])
    for each in (taps, jax.jit(lambda taps: taps)(taps)):
        with pytest.raises(ValueError, match=r"'h/0'.*taps\.skipped"):
            each.adjoints.stack("h/*")
    assert taps.adjoints.stack("h/2").shape == (1, 2)


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        ("a/*", ValueError, r"'a/up' has the shape \(2,\), and 'a/down' has \(1,\)"),
        ("up", ValueError, r"'a/up' has the structure .*, and 'b/up' has"),
        ("c/*", ValueError, "'c/0' has the dtype float32, and 'c/1' has int32"),
        ("a/dwn", jaxtap.NoMatchError, "nearest are 'a/down'"),
        (0, TypeError, "takes a pattern"),
    ],
)
def test_bad_input(pattern, error, message):
    values = {"a/up": X, "a/down": X[:1], "b/up": (X,), "c/0": X, "c/1": np.int32(X)}
    with pytest.raises(error, match=message):
        taps_of(intermediates=values).intermediates.stack(pattern)
