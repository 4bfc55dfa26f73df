"""`Taps.scalars` and `Taps.records`."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from handmade import taps_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboardX import SummaryWriter

ROWS = jnp.array([1.0, 2.0])
TAPS = taps_of(
    intermediates={"Net/blocks": ({"rms": ROWS}, None), "Net": jnp.array(3.0)},
    adjoints={"Net": jnp.array([[4.0], [5.0]])},
)
EXPECTED = {
    "intermediates/Net/blocks/0/rms/0": 1.0,
    "intermediates/Net/blocks/0/rms/1": 2.0,
    "intermediates/Net": 3.0,
    "adjoints/Net/0/0": 4.0,
    "adjoints/Net/1/0": 5.0,
}


def test_one_float_per_leaf_statistic_and_row_from_one_transfer():
    with mock.patch.object(jax, "device_get", wraps=jax.device_get) as transfer:
        found = TAPS.scalars()
    assert list(found.items()) == list(EXPECTED.items())
    assert {type(value) for value in found.values()} == {float}
    assert transfer.call_count == 1


def test_records_have_the_same_numbers_with_their_keys_apart():
    assert [list(record) for record in TAPS.records()] == [["attribute", "path", "leaf", "row", "value"]] * 5
    assert [tuple(record.values()) for record in TAPS.records()] == [
        ("intermediates", "Net/blocks", "0/rms", (0,), 1.0),
        ("intermediates", "Net/blocks", "0/rms", (1,), 2.0),
        ("intermediates", "Net", "", (), 3.0),
        ("adjoints", "Net", "", (0, 0), 4.0),
        ("adjoints", "Net", "", (1, 0), 5.0),
    ]
    with pytest.raises(ValueError, match=r"records of carries\['scan'\].*reduce="):
        taps_of(carries={"scan": ROWS}, own=1, reduced=False).records()


def test_tensorboard_reads_them_back(tmp_path):
    with SummaryWriter(str(tmp_path)) as writer:
        for key, value in TAPS.scalars().items():
            writer.add_scalar(key, value, global_step=7)
    events = EventAccumulator(str(tmp_path)).Reload()
    read = {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    assert read == {key: [(7, value)] for key, value in EXPECTED.items()}


def test_rows_that_did_not_run_are_left_out():
    taps = taps_of(
        carries={"while": ROWS}, ran={"while": jnp.array([True, False])}, trip_counts={"while": jnp.array(1)}
    )
    assert taps.scalars() == {"carries/while/0": 1.0, "trip_counts/while": 1.0}


def test_a_value_with_fewer_axes_than_its_mask_ran_if_any_lane_did():
    taps = taps_of(carries={"a": ROWS}, ran={"a": jnp.array([[False, False], [False, True], [False, False]])})
    assert taps.scalars() == {"carries/a/1": 2.0}


def test_histogram_bins_and_complex_numbers():
    taps = taps_of(inputs={"a": jnp.array([3, 4]), "b": jnp.array(1 + 2j)}, own=1)
    assert taps.scalars() == {"inputs/a/0": 3.0, "inputs/a/1": 4.0, "inputs/b/real": 1.0, "inputs/b/imag": 2.0}


def test_a_row_does_not_overwrite_a_site_of_the_same_name():
    taps = taps_of(inputs={"a/0": jnp.array(9.0), "a": ROWS})
    assert taps.scalars() == {"inputs/a/0": 9.0, "inputs/a[0]": 1.0, "inputs/a/1": 2.0}


def test_unreduced_values_must_be_scalars():
    taps = taps_of(carries={"scan": (ROWS, jax.random.key(0))}, reduced=False)
    assert taps.scalars() == {"carries/scan/0/0": 1.0, "carries/scan/0/1": 2.0}
    with pytest.raises(ValueError, match=r"carries\['scan'\].*\(2,\).*reduce=jaxtap\.rms"):
        taps_of(carries={"scan": ROWS}, own=1, reduced=False).scalars()


def test_traced_taps():
    with pytest.raises(ValueError, match=r"traced.*outside"):
        jax.jit(lambda taps: taps.scalars())(TAPS)
