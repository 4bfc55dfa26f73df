"""`jaxtap.compare`."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from handmade import taps_of

import jaxtap

X = np.array([3.0, 4.0], np.float32)
State = collections.namedtuple("State", ["h", "c"])


class Tensor:
    """Behaves as a PyTorch bfloat16 tensor does that is on a GPU and requires a gradient."""

    def __init__(self, *done):
        self.done = set(done)

    def __getattr__(self, method):
        if method not in ("detach", "cpu", "double"):
            raise AttributeError(method)
        return lambda: Tensor(method, *self.done)

    def is_floating_point(self):
        return True

    def numpy(self):
        assert self.done == {"detach", "cpu", "double"}
        return X.astype(np.float64)


def test_the_table_is_in_forward_order():
    found = {"Net/embed": X, "Net/h/0": X, "Net/h/1": X + np.array([0, 0.5]), "Net": -X}
    comparison = jaxtap.compare(found, {"": X, "h.1": X, "h.0": Tensor(), "pool": X})
    assert (comparison.first_mismatch, bool(comparison)) == ("Net/h/1", False)
    assert str(comparison).splitlines() == [
        "path       reference  max error  relative",
        "Net/embed                                  ! not in the reference",
        "Net/h/0    h.0          0.0e+00   0.0e+00  ok",
        "Net/h/1    h.1          5.0e-01   1.0e-01  ! differs",
        "Net                     8.0e+00   2.0e+00  ! differs",
        "           pool                            ! no such path; use `rename`",
        "First mismatch: Net/h/1",
    ]


@pytest.mark.parametrize(
    ("found", "reference"),
    [
        ((jnp.asarray(X, jnp.bfloat16), None), X),
        ({"a": X, "b": -X}, collections.OrderedDict(b=-X, a=X)),
        ({"a": X, "b": -X}, [X, -X]),
        (collections.UserDict(a=X), (X,)),
        (State(h=X, c=-X), {"c": -X, "h": X}),
        (State(h=X, c=-X), (X, -X)),
        ({"h": X, "c": -X}, (X, -X)),
        ([State(h=X, c=None), -X], ({"h": X}, -X, None)),
        ((X, (-X, 2 * X)), (X, -X, 2 * X)),
        (jnp.asarray(X, jnp.int4), X.astype(int)),
        (np.array([-np.inf, 1]), np.array([-np.inf, 1])),
        (jax.random.key(1), jax.random.key(1)),
        (np.array([True]), np.array([1])),
        (X[:0], X[:0]),
        (jnp.array(2j), 2j),
    ],
)
def test_values_that_agree(found, reference):
    comparison = jaxtap.compare({"a": found}, {"a": reference})
    assert (comparison.first_mismatch, bool(comparison)) == (None, True)


@pytest.mark.parametrize(
    ("found", "reference", "problem"),
    [
        (X[None], X, "shape (1, 2) against (2,)"),
        ((X, X), X, "number of arrays: 2 against 1"),
        (State(h=X, c=-X), {"c": X, "h": -X}, "differs"),
        ({"h": X, "c": X}, {"h": X, "cell": X}, "leaves named 'c' against 'cell'"),
        ((None, X), (X, None), "None in different places"),
        ((None, X, X), (X, None, X), "arrays in different places, as at [0]"),
        (X * np.nan, X * np.nan, "NaN in found and reference"),
        (X, X * np.inf, "differs"),
        (X * np.inf, X * -np.inf, "differs"),
        (X, X * 0, "differs"),
        (X * (1 + 1j), X, "differs"),
        (np.array(2**60), np.array(2**60 + 1), "differs"),
    ],
)
def test_values_that_do_not(found, reference, problem):
    comparison = jaxtap.compare({"a": found}, {"a": reference})
    assert comparison.first_mismatch == "a"
    assert f"! {problem}" in str(comparison)


@pytest.mark.parametrize(("rtol", "atol"), [(0, 0.39), (0, 0.41), (0.09, 0), (0.11, 0), (0.05, 0.21)])
def test_tolerances_are_numpys(rtol, atol):
    assert bool(jaxtap.compare({"a": X * 1.1}, {"a": X}, rtol=rtol, atol=atol)) == np.allclose(X * 1.1, X, rtol, atol)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_a_tolerance_on_the_norm(scale):
    found, reference = {"a": np.array([3.5, 4]) * scale}, {"a": np.array([3.0, 4]) * scale}
    assert jaxtap.compare(found, reference, relative=0.11)
    (difference,) = jaxtap.compare(found, reference, relative=0.09).differences
    assert (difference.attribute, difference.path, difference.row) == (None, "a", ())
    assert (difference.max_error / scale, difference.relative) == pytest.approx((0.5, 0.1))
    assert jaxtap.compare(found, reference, relative=0.09, atol=0.6 * scale)


@pytest.mark.parametrize("scale", [1e-30, 4e-6, 1, 1e20])
def test_the_default_tolerance_scales_with_the_reference(scale):
    reference = np.array([1, -2, 0]) * scale
    assert jaxtap.compare({"a": reference + 1e-6 * scale}, {"a": reference})
    assert not jaxtap.compare({"a": -reference}, {"a": reference})


LOGITS, NOISE = np.random.default_rng(0).normal(size=(2, 16, 16))
CAUSAL, PLACES = np.tri(16, dtype=bool), np.arange(256).reshape(16, 16)
LARGE_PARTS = {
    **{f"mask of {fill:.0e}": lambda x, fill=fill: np.where(CAUSAL, x, fill) for fill in (-50, -1e9, 1e9, -np.inf)},
    "mask of the least float": lambda x: np.where(CAUSAL, x, np.finfo(np.float64).min),
    "nearly all masked": lambda x: np.where(PLACES < 3, x, -1e9),
    "added mask": lambda x: x - 100.0 * ~CAUSAL,
    "several added masks": lambda x: x - 1e4 * (PLACES // 32),
    **{f"outlier of {size:.0e}": lambda x, size=size: np.where(PLACES == 7, size, x) for size in (50, -900, 1e30)},
    "large channel": lambda x: np.where(PLACES % 16 == 3, 1e6 * LOGITS, x),
    "mask and outlier": lambda x: np.where(CAUSAL, np.where(PLACES == 0, 1e4, x), -1e9),
    "outlier among tiny values": lambda x: 1e-12 * np.where(PLACES == 7, 1e6, x),
    "complex outlier": lambda x: np.where(PLACES == 7, 1e6j, x),
}


@pytest.mark.parametrize(("options", "limit"), [({}, 1e-4), ({"relative": 1e-2}, 1e-2)], ids=["default", "relative"])
@pytest.mark.parametrize("with_large", LARGE_PARTS.values(), ids=LARGE_PARTS)
def test_large_elements_hide_no_error_in_the_rest(with_large, options, limit):
    agrees = lambda found: bool(jaxtap.compare({"a": with_large(found)}, {"a": with_large(LOGITS)}, **options))
    assert [agrees(LOGITS + factor * limit * NOISE) for factor in (0.1, 3)] == [True, False]


@pytest.mark.parametrize("options", [{}, {"relative": 1e-2}], ids=["default", "relative"])
@pytest.mark.parametrize(
    ("found", "reference"),
    [
        ([-1e9, 1.1e4, 1, 2, 3], [-1e9, 1e4, 1, 2, 3]),
        ([-1e9, -1e9, 1], [-1e9, -1e9, 0]),
        ([1e9, 1, -2], [1e9, 0, 0]),
        ([0.5, -0.5, 0, 0, 5e4], [0, 0, 0, 0, 5e4]),
        ([0.5, -0.5, 0, 0, 500], [0, 0, 0, 0, 500]),
        ([0.5, 0, 0, 5e4, -2e4], [0, 0, 0, 5e4, -2e4]),
        ([-100, 1.1, 2], [-100, 1, 2]),
        ([1e9, -1], [1e9, 1]),
        ([-1e9, 1], [1, 1]),
    ],
)
def test_no_group_of_sizes_hides_another(found, reference, options):
    assert not jaxtap.compare({"a": np.array(found)}, {"a": np.array(reference)}, **options)


@pytest.mark.parametrize("options", [{}, {"relative": 1e-4}], ids=["default", "relative"])
@pytest.mark.parametrize(
    "exact",
    [np.maximum(LOGITS, 0), np.where(PLACES % 3, LOGITS, 1e-8 * LOGITS), 0.9**PLACES],
    ids=["relu", "a third is noise", "a long decay"],
)
def test_small_elements_are_not_held_to_their_own_size(exact, options):
    assert jaxtap.compare({"a": exact + 1e-7 * NOISE}, {"a": exact}, **options)


@pytest.mark.parametrize("options", [{}, {"rtol": 1e-4}, {"relative": 1e-4}], ids=["default", "rtol", "relative"])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e3])
def test_rounding_in_the_zeros_beside_one_element_is_no_mismatch(scale, options):
    one_hot = scale * np.eye(8)[3]
    assert jaxtap.compare({"a": one_hot + 1e-8 * scale * NOISE[0, :8]}, {"a": one_hot}, **options)


@pytest.mark.parametrize("length", [2, 3, 4, 8])
def test_short_rows_are_judged_by_their_norm(length):
    exact, noise = np.random.default_rng(length).normal(size=(2, 4000, length))
    noise *= np.linalg.norm(exact, axis=1, keepdims=True) / np.linalg.norm(noise, axis=1, keepdims=True)
    capture = lambda rows: taps_of(intermediates={"a": rows}, own=1, reduced=False)

    def failing(error):
        return len(jaxtap.compare(capture(exact + error * noise), capture(exact), relative=1e-2).differences)

    assert failing(0.9e-2) <= 4
    assert failing(1.1e-2) == 4000


def test_the_norm_excuses_neither_integers_nor_nan():
    assert not jaxtap.compare({"a": np.array([1001])}, {"a": np.array([1000])}, relative=1)
    assert not jaxtap.compare({"a": X * np.nan}, {"a": X}, relative=np.inf)


def test_a_long_table_keeps_the_first_mismatch():
    found = {f"layer{i}": X for i in range(1000)}
    text = str(jaxtap.compare(found, {name: X + (i >= 700) for i, name in enumerate(found)}))
    assert text.splitlines()[1].startswith("layer700 ")
    assert "Left out: 700 values that agree and 250 later ones that do not." in text


def test_a_name_without_a_partner_never_passes():
    assert jaxtap.compare({"a": X, "b": X}, {"a": X}).first_mismatch == "b"
    assert jaxtap.compare({"a": X}, {"a": X, "c.d": X}).first_mismatch == "c.d"


def test_pairing():
    found = {"M/h/0/norm": X, "M/norm": 2 * X, "M/embed.attend": 3 * X, "M/cell#0": 4 * X, "M/cell#1": 5 * X}
    reference = {"0.norm": X, "norm": 2 * X, "embed.attend": 3 * X, "cell#0": 4 * X, "M/cell#1": 5 * X}
    assert jaxtap.compare(found, reference)
    assert "could be 'M/cell#0', 'M/cell#1'" in str(jaxtap.compare(found, {"cell": 4 * X}))
    assert not jaxtap.compare({"M/h/10": X}, {"0": X})


@pytest.mark.parametrize("rename", [{"layers.0": "blocks/0"}, lambda name: name.replace("layers", "blocks")])
def test_rename(rename):
    assert jaxtap.compare({"M/blocks/0": X, "M/head": -X}, {"layers.0": X, "head": -X}, rename=rename)


def test_two_names_for_one_path_are_both_checked():
    assert jaxtap.compare({"M/a": X}, {"b": -X, "a": X}, rename={"b": "a"}).first_mismatch == "M/a"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxtap.compare(jaxtap.Taps(), {"a": X}), TypeError, r"taps\.intermediates"),
        (lambda: jaxtap.compare(jaxtap.Taps(), jaxtap.Taps()), ValueError, "nothing to compare"),
        (lambda: jaxtap.compare({"a": X}, {"a": X}, relative=np.nan), ValueError, "relative=nan"),
        (lambda: jaxtap.compare({}, {}), ValueError, "nothing to compare"),
        (lambda: jaxtap.compare({"a": X}, {"a": X}, rtol=-1), ValueError, "negative"),
        (lambda: jaxtap.compare({"a": X}, {"b": X}, rename={"a": "b"}), ValueError, "reference has no 'a'"),
        (lambda: jaxtap.compare({"a": X}, {"b": X}, rename={}.get), TypeError, "gave None for 'b'"),
        (lambda: jaxtap.compare({"a": X}, {"b": X}, rename="a"), TypeError, "a mapping or a function"),
        (lambda: jaxtap.compare({"a": X}, {"a": "text"}), TypeError, "'a' holds a str"),
        (lambda: jax.jit(lambda x: jaxtap.compare({"a": x}, {"a": X}))(X), TypeError, "'a' is traced"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("reference", [[1, 2, 0, 0, 1e6, -1e6], [1, 2, 1e6, -1e6]])
def test_huge_elements_of_any_number_and_sign_hide_no_error(reference):
    reference = np.float32(reference)
    found = reference + np.float32([0.5] + [0] * (len(reference) - 1))
    assert not jaxtap.compare({"y": found}, {"y": reference})


@pytest.mark.parametrize("mask", [-1e9, -1e4, 1e6])
def test_a_mask_does_not_make_tiny_values_count_as_rounding(mask):
    tiny = 1e-7 * np.random.default_rng(0).normal(size=(8, 8))
    found, reference = ({"y": np.where(np.tri(8), sign * tiny, mask)} for sign in (1, -1))
    assert not jaxtap.compare(found, reference)


def test_two_added_masks_hide_no_error():
    logits = np.random.default_rng(0).normal(size=(8, 8))
    mask = np.where(np.tri(8), 0, -100) + np.where(np.arange(8) < 5, 0, -100)
    assert not jaxtap.compare({"y": mask - logits}, {"y": mask + logits}, relative=0.05)


def test_rounding_beside_a_large_element_is_no_mismatch():
    labels = np.eye(10)[np.arange(16) % 10]
    logits = np.random.default_rng(0).normal(size=(16, 10)) + 12 * labels * (np.arange(16) > 0)[:, None]
    logits = logits.astype(np.float32)
    found = jax.grad(lambda logits: -(jax.nn.log_softmax(logits) * labels).sum())(logits)
    odds = np.exp(logits.astype(np.float64))
    assert jaxtap.compare({"y": found}, {"y": odds / odds.sum(-1, keepdims=True) - labels})
