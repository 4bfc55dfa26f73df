"""Where the command puts the taps of a step."""

from __future__ import annotations

import importlib.util
import pathlib
import tempfile
from typing import Any

import jax

from jaxtap._api.monitor import print_taps
from jaxtap._command.programs import UsageError
from jaxtap._display.tensorboard import to_tensorboard
from jaxtap._errors import SafeCallback
from jaxtap._taps.files import save
from jaxtap._taps.taps import Taps


def _writable(option: str, name: str) -> pathlib.Path:
    folder = pathlib.Path(name).expanduser().absolute()  # The script may change the working directory.
    if "://" in name:
        raise UsageError(f"{option} takes a folder on this machine, and {name!r} is an address.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        files = [f"{str(each)!r} is a file" for each in (folder, *folder.parents) if each.is_file()]
        cause = files[0] if files else error.strerror
        raise UsageError(f"Cannot write to {name!r}: {cause}. Give {option} another folder.") from None
    return folder


class Output:
    def __init__(self, logdir: str | None, save_to: str | None) -> None:
        self._writer: Any = None
        self._targets: list[tuple[pathlib.Path, SafeCallback]] = []  # One that fails does not stop the other.
        if logdir is not None:
            if importlib.util.find_spec("tensorboardX") is None:
                raise UsageError("--logdir needs tensorboardX. Run `pip install tensorboardX`, or use --save.")
            self._targets.append((_writable("--logdir", logdir), SafeCallback(self._write_events)))
        if save_to is not None:
            self._targets.append((_writable("--save", save_to), SafeCallback(self._write_file)))

    def write(self, taps: Taps, step: int) -> None:
        if jax.process_index() != 0:  # All processes hold the same numbers.
            return
        taps = jax.device_get(taps)
        if not self._targets:
            print_taps(taps, step)
        for folder, target in self._targets:
            target.call(f"jaxtap cannot write step {step} to {str(folder)!r}", folder, taps, step)

    def _write_file(self, folder: pathlib.Path, taps: Taps, step: int) -> None:
        save(folder / f"step-{step:010d}.safetensors", taps)

    def _write_events(self, folder: pathlib.Path, taps: Taps, step: int) -> None:
        if self._writer is None:  # Only now is it known which process writes.
            self._writer = importlib.import_module("tensorboardX").SummaryWriter(str(folder), filename_suffix=".jaxtap")
        to_tensorboard(self._writer)(taps, step)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            SafeCallback(self._writer.close).call("jaxtap cannot finish TensorBoard's file")
