"""A queue of rows that wait for a logger. It lies in a file, so it takes no memory and outlives a killed process."""

from __future__ import annotations

import json
import pathlib
from collections.abc import Mapping
from typing import Any


class Backlog:
    """The file has a line of JSON for each row. Rows that have been taken stay in it until `forget_taken`."""

    def __init__(self, file: pathlib.Path) -> None:
        self.file = file
        self._waiting = 0
        self._start = self._end = 0  # Of the rows that wait, in bytes.

    def __len__(self) -> int:
        return self._waiting

    def add(self, row: Mapping[str, Any]) -> None:
        self.file.touch()
        with self.file.open("r+b") as stream:
            stream.seek(self._end)  # Over what is left of a row that a full disk cut short.
            stream.write(json.dumps(row).encode() + b"\n")
            end = stream.truncate()
        self._end, self._waiting = end, self._waiting + 1

    def take(self) -> dict[str, Any]:
        with self.file.open("rb") as stream:
            stream.seek(self._start)
            line = stream.readline()
        self._start, self._waiting = self._start + len(line), self._waiting - 1
        return json.loads(line)

    def forget_taken(self) -> None:
        """Removes the file, unless rows wait in it."""
        if not self._waiting:
            self.file.unlink(missing_ok=True)
            self._start = self._end = 0
