"""`to_wandb`, which logs a `Taps` to a run of Weights & Biases.

A run has one open row, and a counter that only grows. A second value for a key replaces the first in the open row.
Closing the row raises the counter, and the run then drops whatever the user logs with a lower `step`. The user's next
`step` cannot be known, so taps join the open row and never close it. If it holds taps already, they wait in a file.
"""

from __future__ import annotations

import atexit
import functools
import importlib
import inspect
import math
import pathlib
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxtap._display.backlog import Backlog
from jaxtap._display.bins import filled_bins
from jaxtap._errors import warn
from jaxtap._taps.pooling import pooled_if_possible
from jaxtap._taps.scalars import Number, named_numbers
from jaxtap._taps.taps import Taps

_STEP = "jaxtap/step"
_BACKLOG = "jaxtap-waiting.jsonl"
_MOST_BINS = 512  # What W&B takes.
_PATIENCE = 600.0  # Seconds for which rows may be waiting before the user is told.


def to_wandb(run: Any, *, commit: bool = False) -> Callable[[Taps, int], None]:
    """Makes an `on_taps` for `watch` that logs `pool(taps).scalars()`, with histograms as such.

    The charts have `jaxtap/step` as their axis. The run's own step is left to the caller: each logged step joins one
    of the caller's rows, and those that find none are written when the run finishes or Python exits. Until then they
    are in `jaxtap-waiting.jsonl` in `run.dir`, where a process that is killed leaves them.

    Args:
        run: What `wandb.init` returns. Finishing it is up to the caller.
        commit: Write each logged step at once, which advances the run's step. Use it if you never pass `step` to
            `run.log`.

    Returns:
        A function of a `Taps` and the number of a step. It waits for the device.

    Raises:
        TypeError: If `run` is no run.
    """
    if not all(hasattr(run, name) for name in ("log", "define_metric")):
        raise TypeError(f"jaxtap.to_wandb takes the run that wandb.init() returns, not a {type(run).__name__}.")
    if inspect.ismodule(run):
        raise TypeError("jaxtap.to_wandb takes the run that wandb.init() returns, not the module. Pass wandb.run.")
    if id(run) not in _histories:
        _histories[id(run)] = _History(run)
    return functools.partial(_histories[id(run)].add, commit=commit)


class _History:
    """The rows of taps for one run. All its loggers share this, as they share the run's open row."""

    def __init__(self, run: Any) -> None:
        self._run, self._lock = run, threading.Lock()
        self._taken: int | None = None  # The run's step when taps last joined its open row.
        self._defined: set[str] = set()
        self._behind_since, self._has_warned = time.monotonic(), False
        run.define_metric(_STEP)
        self._is_numbered = _counts_its_rows(run)
        self._backlog: Backlog | None = None  # If rows may wait, which they may only if `_finish` is sure to run.
        if self._is_numbered and _call_before_finish(run, self._finish):
            self._backlog = Backlog(pathlib.Path(run.dir, _BACKLOG))
            atexit.register(self._finish)  # At exit, W&B runs no hooks.

    def add(self, taps: Taps, step: int, *, commit: bool) -> None:
        numbers = named_numbers(pooled_if_possible(taps), joins_bins=True)
        row = {key: _loggable(number) for key, number in numbers.items()}
        with self._lock:
            self._define(row)
            row[_STEP] = np.asarray(step).item()  # JSON takes no integer of NumPy's.
            if commit or not self._is_numbered:
                self._commit_backlog()
                self._commit(row)
            elif self._backlog is None:
                self._free_open_row()
                self._join_open_row(row)
            else:
                self._queue(row, self._backlog)

    def _queue(self, row: dict[str, Any], backlog: Backlog) -> None:
        """Even a row that need not wait passes through the file, since W&B stores the open row only when it closes."""
        is_free = self._run.step != self._taken
        if not backlog:
            self._behind_since = time.monotonic()
        if is_free:
            backlog.forget_taken()
        backlog.add(row)
        if is_free:
            self._join_open_row(backlog.take())
        self._warn_of_delay(backlog)

    def _join_open_row(self, row: dict[str, Any]) -> None:
        self._run.log(row, commit=False)
        self._taken = self._run.step

    def _define(self, row: dict[str, Any]) -> None:
        """Key by key, since a pattern such as `weights/*` would also move the user's charts to this axis."""
        for key in row.keys() - self._defined:
            start, star, _ = key.partition("*")  # W&B allows a star only at the end, as a pattern.
            self._run.define_metric(start + star, step_metric=_STEP, step_sync=False)
            self._defined.add(key)

    def _free_open_row(self) -> None:
        if self._taken is not None and self._run.step == self._taken:
            self._run.log({}, commit=True)
        self._taken = None

    def _commit(self, row: dict[str, Any]) -> None:
        self._free_open_row()
        self._run.log(row, commit=True)

    def _commit_backlog(self) -> None:
        while self._backlog:
            self._commit(self._backlog.take())
        if self._backlog is not None:
            self._backlog.forget_taken()

    def _warn_of_delay(self, backlog: Backlog) -> None:
        if backlog and not self._has_warned and time.monotonic() - self._behind_since > _PATIENCE:
            self._has_warned = True
            warn(
                f"{len(backlog)} logged step(s) wait for a row of the W&B run, which gets fewer rows from you "
                "than from jaxtap. They will be written when it finishes. To see them at once, log as often as you "
                "watch, or use jaxtap.to_wandb(run, commit=True) and pass no `step` to run.log."
            )

    def _finish(self) -> None:
        atexit.unregister(self._finish)
        _histories.pop(id(self._run), None)
        try:
            jax.effects_barrier()  # The taps of a traced wrapper may still be on their way.
        finally:
            with self._lock:
                self._commit_backlog()
                self._backlog = None


_histories: dict[int, _History] = {}


def _counts_its_rows(run: Any) -> bool:
    """A disabled run keeps no rows, and a shared one ignores the user's `step`."""
    mode = getattr(getattr(run, "settings", None), "mode", None)
    return mode not in ("disabled", "shared") and hasattr(run, "step")


def _call_before_finish(run: Any, call: Callable[[], None]) -> bool:
    """Whether that could be arranged. W&B has no public way."""
    if not hasattr(run, "_teardown_hooks"):
        return False
    module = importlib.import_module("wandb.sdk.wandb_run")
    run._teardown_hooks.append(module.TeardownHook(call, module.TeardownStage.EARLY))
    return True


def _loggable(number: Number) -> Any:
    if number.edges is None:
        return number.value
    counts, edges = filled_bins(number.value, number.edges)
    starts = np.arange(0, len(counts), math.ceil(len(counts) / _MOST_BINS))
    joined = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
    return importlib.import_module("wandb").Histogram(np_histogram=joined).to_json()
