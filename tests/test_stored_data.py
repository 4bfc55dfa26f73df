"""What users stored with an earlier release still opens."""

import pathlib
import pickle
import re

import jax
import ml_dtypes
import numpy as np
import pytest
from models import is_identical

import jaxtap

DATA = pathlib.Path(__file__).parent / "data"
X = np.float32([1, -2])  # The input of each stored run.


def test_taps_pickled_by_the_first_release_still_load():
    taps = pickle.loads((DATA / "taps_0.1.pickle").read_bytes())
    assert isinstance(taps, jaxtap.Taps)
    assert taps.intermediates["twice"].tolist() == taps.carries["scan"].tolist() == [[2, -2], [4, -4]]
    assert taps.adjoints["twice"].tolist() == [[6, 6], [3, 3]]
    assert taps.trip_counts["while"] == 3
    assert "max_steps" in taps.skipped["while"]["carries"]
    assert "twice" in str(taps)


@pytest.fixture
def pickled_with_weights():
    """From 0.2: `Net` is a dense layer and a scan that doubles twice. The loss is three times the sum of its result.

    The loss also has a `while` loop without `max_steps`, and a tag in a branch that is not taken.
    """
    return pickle.loads((DATA / "taps_0.2.pickle").read_bytes())


def assert_holds_the_run_with_weights(taps):
    kernel, bias = np.float32([[1, 2], [3, 4]]), np.float32([0.5, -0.5])
    dense, zeros, threes = X @ kernel + bias, np.float32([0, 0]), np.float32([3, 3])
    steps, step_adjoints = np.stack([2 * dense, 4 * dense]), np.stack([2 * threes, threes])
    dense_adjoint = 4 * threes
    expected = {
        "intermediates": {"Net/dense": dense, "Net/twice": steps, "Net": 4 * dense, "untaken": zeros},
        "inputs": {"Net/dense": X, "Net": X},
        "carries": {"Net/scan": steps},
        "weights": {"Net/dense": {"bias": bias, "kernel": kernel}},
        "adjoints": {"Net/dense": dense_adjoint, "Net/twice": step_adjoints, "Net": threes, "untaken": zeros},
        "input_adjoints": {"Net/dense": kernel @ dense_adjoint, "Net": kernel @ dense_adjoint},
        "carry_adjoints": {"Net/scan": step_adjoints},
        "weight_adjoints": {"Net/dense": {"bias": dense_adjoint, "kernel": np.outer(X, dense_adjoint)}},
        "ran": {"untaken": False},
        "trip_counts": {},
    }
    assert isinstance(taps, jaxtap.Taps)
    for attribute, values in expected.items():
        assert is_identical(dict(getattr(taps, attribute)), values), attribute
    assert {path: list(reasons) for path, reasons in taps.skipped.items()} == {"while": ["carries", "carry_adjoints"]}
    assert "max_steps" in taps.skipped["while"]["carries"]
    assert is_identical(taps.weights["dense"]["kernel"], kernel)
    assert re.search(r"\[weights/kernel\] +f32\[2,2\] +2\.74 +19\n", str(taps))  # The roots of 7.5 and 360.


def test_taps_with_weights_pickled_by_the_second_release_open_whole(pickled_with_weights):
    assert_holds_the_run_with_weights(pickled_with_weights)


def test_taps_pickled_by_the_second_release_are_still_a_pytree(pickled_with_weights):
    assert_holds_the_run_with_weights(jax.tree.map(np.copy, pickled_with_weights))


def test_taps_pickled_by_the_second_release_can_be_saved_to_a_file(pickled_with_weights, tmp_path):
    file = tmp_path / "taps.safetensors"
    jaxtap.save(file, pickled_with_weights)
    assert_holds_the_run_with_weights(jaxtap.load(file))


def test_a_file_of_version_1_still_loads():
    taps = jaxtap.load(DATA / "taps_v1.safetensors")
    dtypes = dict(taps.intermediates["dtypes"])
    assert dtypes.pop("key") == jax.random.key(7)
    expected = {
        "bf16": X.astype(ml_dtypes.bfloat16),
        "bool": X > 0,
        "e3m4": X.astype(ml_dtypes.float8_e3m4),
        "e4m3fn": X.astype(ml_dtypes.float8_e4m3fn),
        "int4": X.astype(ml_dtypes.int4),
    }
    assert is_identical(dtypes, expected)
    assert is_identical(taps.intermediates["nested"], [{"h": X, "c": 2 * X}, (None, {3: X})])
    assert is_identical(taps.intermediates["complex"], 1j * X.astype(np.complex128))
    assert is_identical(taps.intermediates["twice"], np.float32([[4, -8], [2, -4]]))
    assert is_identical(taps.carry_adjoints["scan"], np.float32([[1, 1], [2, 2]]))
    assert is_identical(taps.intermediates["Outer/inner"], -X)  # Its path is Outer/body/inner.
    assert taps.trip_counts["while"] == 3
    assert "max_steps" in taps.skipped["while"]["carries"]
    assert "3.16 to 6.32" in str(taps)


in_both_formats = pytest.mark.parametrize(
    ("suffix", "read"), [("pickle", lambda file: pickle.loads(file.read_bytes())), ("safetensors", jaxtap.load)]
)


@in_both_formats
def test_the_statistics_of_a_training_step_from_0_3_still_open_and_pool(suffix, read):
    """A step of SGD at a rate of 0.5. The loss is three times the sum of a dense layer, under a `vmap` of two lanes."""
    taps = read(DATA / f"reduced_0.3.{suffix}")
    kernel, lanes = np.float32([[1, 2], [3, 4]]), np.stack([X, 2 * X])
    dense, gradient = lanes @ kernel, np.outer(lanes.sum(0), [3, 3])
    np.testing.assert_allclose(taps.intermediates["dense"]["std"], dense.std(1), rtol=1e-6)
    np.testing.assert_allclose(jaxtap.pool(taps).intermediates["dense"]["std"], dense.std(), rtol=1e-6)
    assert taps.adjoints["dense"]["mean"].tolist() == [3, 3]
    for attribute, array in {"weights": kernel, "gradients": gradient, "updates": -gradient / 2}.items():
        np.testing.assert_allclose(getattr(taps, attribute)["dense"]["kernel"]["mean"], array.mean(), rtol=1e-6)


@in_both_formats
def test_the_statistics_of_large_integers_from_0_3_still_pool_exactly(suffix, read):
    """Two lanes hold 2**30 plus [0, 2] and [4, 6]. As float32, their means are equal."""
    taps = read(DATA / f"reduced_integers_0.3.{suffix}")
    np.testing.assert_allclose(jaxtap.pool(taps).intermediates["x"]["std"], np.std([0, 2, 4, 6]), rtol=1e-6)
