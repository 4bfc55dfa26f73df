"""`to_wandb`, by reading back the files of real offline runs."""

import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
import wandb_runs
from wandb_runs import STEPS, USERS, WIDE

import jaxtap

BLOCK, HEADER = 32768, 7
LOGGED = [(i, 10 + i) for i in range(STEPS)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wandb")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    environment |= {f"WANDB_{kind}_DIR": str(folder / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    with (folder / "printed").open("w") as printed:
        command = [sys.executable, "-W", "error::UserWarning", wandb_runs.__file__]
        subprocess.run(command, cwd=folder, env=environment, stdout=printed, check=True, timeout=300)
    return folder


def records(run_folder, kind):
    """A run's file is a log in LevelDB's format: blocks of chunks, of which one or more make a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    [file] = run_folder.glob("wandb/offline-run-*/*.wandb")
    data, at, pending = file.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        _, length, chunk_type = struct.unpack_from("<IHB", data, at)
        pending += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        at += -at % BLOCK if -at % BLOCK < HEADER else 0
        if chunk_type in (1, 4):  # A whole record, or the end of one.
            record, pending = Record.FromString(pending), b""
            if record.HasField(kind):
                yield getattr(record, kind)


def rows(run_folder):
    found = []
    for history in records(run_folder, "history"):
        row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in history.item}
        found.append({"_step": history.step.num, **row})
    return found


def taps_in(found):
    return [(row["jaxtap/step"], row["intermediates/x"]) for row in found if "intermediates/x" in row]


def steps_without_jaxtap(user):
    """The step of the run at which each of the user's values belongs, as the reference of `run.log` has it."""
    steps, current = {}, 0
    for i in range(STEPS):
        if (how := USERS[user](i)) is not None:
            steps[f"loss{i}"] = current = how.get("step", current)
            current += how.get("commit", "step" not in how)
    return steps


def users_steps(found):
    return {key: row["_step"] for row in found for key in row if key.startswith("loss")}


@pytest.mark.parametrize("name", [*USERS, "traced", "never_finished"])
def test_no_row_is_lost_and_those_of_the_user_keep_their_steps(folder, name):
    found = rows(folder / name)
    assert taps_in(found) == LOGGED
    assert users_steps(found) == steps_without_jaxtap(name if name in USERS else "by_epoch")


def test_taps_do_not_wait_if_the_user_logs_as_often(folder):
    assert [(row["jaxtap/step"], row[f"loss{i}"]) for i, row in enumerate(rows(folder / "unnumbered"))] == [
        (i, i) for i in range(STEPS)
    ]


def test_two_loggers_share_a_run(folder):
    found = rows(folder / "two_loggers")
    assert (taps_in(found), users_steps(found)) == (2 * LOGGED, steps_without_jaxtap("by_epoch"))


def test_commit_writes_at_once_and_a_long_wait_is_told_once(folder):
    found = rows(folder / "committing")
    assert (taps_in(found), len(users_steps(found))) == (LOGGED, STEPS)
    _, count, warning = (folder / "printed").read_text().splitlines()
    assert count == f"Rows before the end: {2 * STEPS}"
    assert "commit=True" in warning


def test_waiting_rows_take_no_memory_and_none_is_lost(folder):
    assert int((folder / "printed").read_text().splitlines()[0].split(": ")[1]) < 200  # A row has over 2,000 bytes.
    assert [row["jaxtap/step"] for row in rows(folder / "long")] == 2 * list(range(200))


def test_rows_that_a_killed_process_leaves_can_be_logged_later(folder):
    assert taps_in(rows(folder / "recovered")) == LOGGED
    assert not list(folder.glob("*/wandb/*/files/jaxtap*"))


def test_only_the_taps_are_drawn_against_their_own_step(folder):
    axes = {metric.name or metric.glob_name: metric.step_metric for metric in records(folder / "by_tokens", "metric")}
    assert {name: axis for name, axis in axes.items() if axis} == {"intermediates/x": "jaxtap/step"}


def test_histograms_are_real_ones_of_at_most_512_bins(folder):
    [row] = rows(folder / "histograms")
    assert (row["intermediates/a*b.bins"], row["intermediates/a*b.values"]) == ([1, 2, 4, 8], [2, 0, 1])
    counts = row["intermediates/wide.values"]
    assert len(counts) <= 512
    assert (sum(counts), counts) == (4, np.histogram(WIDE, row["intermediates/wide.bins"])[0].tolist())


def test_what_is_no_run_is_refused():
    import wandb

    for wrong in (None, "project", wandb):
        with pytest.raises(TypeError, match=r"the run that wandb\.init\(\) returns"):
            jaxtap.to_wandb(wrong)
