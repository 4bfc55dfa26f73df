"""Writes a `Taps` to a safetensors file, and reads it back."""

from __future__ import annotations

import json
import os
import pathlib
import re
import shutil
import tempfile
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from jaxtap._errors import printable
from jaxtap._taps.manifest import describe, rebuild
from jaxtap._taps.taps import Taps
from jaxtap._taps.tensors import NATIVE, UnknownError, dtype_named
from jaxtap._taps.validation import FieldError, checked_arrays, without_repeats

_VERSION = 1
_VERSION_KEY, _MANIFEST_KEY = "jaxtap.version", "jaxtap.manifest"
_LONGEST_HEADER = 100_000_000  # safetensors' own limit, in bytes.
_DAMAGE = (safetensors.SafetensorError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_CUT_SHORT = "it is cut short. Copy it or save it again"
_FOREIGN = "it is not a file that jaxtap.save wrote"


def save(file: str | os.PathLike[str], taps: Taps) -> None:
    """Writes a capture to one safetensors file, which it replaces whole or not at all.

    Tensors are named `attribute/path[/leaf]`, so any safetensors reader can open the file.

    Args:
        file: Where to write. Its directory must exist.
        taps: What to write.

    Raises:
        OSError: If the file cannot be written. An earlier file of that name is then unchanged.
        TypeError: If `taps` is not a `Taps`, or holds something other than arrays.
        ValueError: If a value is traced, deleted or partly on another host.

    Example:
        >>> _, taps = jaxtap.transform(lambda x: jaxtap.tap(2 * x, "twice"))(jnp.ones(2))
        >>> jaxtap.save("run.safetensors", taps)
        >>> jaxtap.load("run.safetensors").intermediates["twice"]
        array([2., 2.], dtype=float32)
    """
    if not isinstance(taps, Taps):
        raise TypeError(f"jaxtap.save takes a file name and then a Taps, not a {type(taps).__name__}.")
    target = pathlib.Path(file).resolve()  # A link is written through, not replaced.
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot save to {os.fspath(file)!r}: it is a directory or a device. Give the name of a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {os.fspath(file)!r}: its directory does not exist. Create it first.")
    manifest, tensors = describe(taps)
    metadata = {_VERSION_KEY: str(_VERSION), _MANIFEST_KEY: json.dumps(manifest, separators=(",", ":"))}
    # Beside the target, because a rename is atomic only within one file system.
    with tempfile.TemporaryDirectory(prefix=".jaxtap-", dir=target.parent) as folder:
        draft, usual = pathlib.Path(folder, "draft"), pathlib.Path(folder, "usual")
        try:
            safetensors.numpy.save_file(tensors, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot save to {os.fspath(file)!r}, which is unchanged: {error}") from error
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        usual.touch()  # safetensors lets only the owner read its files, whatever the umask allows.
        shutil.copymode(target if target.exists() else usual, draft)
        draft.replace(target)


def load(file: str | os.PathLike[str]) -> Taps:
    """Reads a file that `save` wrote. It runs no code from the file.

    Args:
        file: What to read.

    Returns:
        A `Taps` with NumPy leaves, except that random keys are JAX's. A custom container comes back as a dict.

    Raises:
        OSError: If the file cannot be opened.
        ValueError: If it is cut short, damaged, foreign or of a later format. The message says which, and names
            a field that is wrong.
    """
    with pathlib.Path(file).open("rb") as stream:
        try:
            header, start = _header(stream)
            manifest = _manifest(header)
            if start + max(_ends(header), default=0) > os.fstat(stream.fileno()).st_size:
                raise _RefusedError(_CUT_SHORT)
            with safetensors.safe_open(file, "numpy"):  # Checks that the shapes and offsets fit together.
                pass
            names = header.keys() - {"__metadata__"}
            return rebuild(manifest, checked_arrays(manifest, names, lambda name: _tensor(stream, start, header[name])))
        except FieldError as error:
            problem = f"it is damaged: {error}. Copy it or save it again"
        except _RefusedError as error:
            problem = str(error)
        except UnknownError as error:
            problem = f"it holds {error}, which came with a later release. Upgrade jaxtap and JAX"
        except _DAMAGE as error:
            problem = f"it is damaged ({type(error).__name__}: {error}). Copy it or save it again"
    raise ValueError(f"Cannot load {os.fspath(file)!r}: {printable(problem)}.")


class _RefusedError(Exception):
    """Says why a file cannot be loaded."""


def _header(stream: BinaryIO) -> tuple[dict[str, Any], int]:
    """The header of a safetensors file, and where its data begins. The library cannot say why it refuses one."""
    prefix = stream.read(9)
    size = int.from_bytes(prefix[:8], "little")
    if size > _LONGEST_HEADER or prefix[8:] not in (b"{", b""):
        raise _RefusedError(_FOREIGN)
    text = prefix[8:] + stream.read(max(size - 1, 0))
    if not text or len(text) < size:
        raise _RefusedError(_CUT_SHORT)
    return json.loads(text, object_pairs_hook=without_repeats), 8 + size


def _manifest(header: dict[str, Any]) -> Any:
    metadata = header.get("__metadata__") or {}
    if _VERSION_KEY not in metadata:
        raise _RefusedError(f"{_FOREIGN}. Read other safetensors files with safetensors.numpy.load_file")
    version = metadata[_VERSION_KEY]
    if not (isinstance(version, str) and re.fullmatch("[1-9][0-9]{0,8}", version)):
        raise FieldError(f"the field `{_VERSION_KEY}` must spell a positive integer, and is {version!r}")
    if int(version) > _VERSION:
        raise _RefusedError(
            f"it is of a later format, {version}, and this jaxtap reads up to {_VERSION}. Upgrade jaxtap"
        )
    try:
        return json.loads(metadata.get(_MANIFEST_KEY, ""), object_pairs_hook=without_repeats)
    except (RecursionError, TypeError, ValueError) as error:
        raise FieldError(f"the field `{_MANIFEST_KEY}` is missing or is not JSON ({error})") from None


def _ends(header: dict[str, Any]) -> list[int]:
    return [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]


def _tensor(stream: BinaryIO, start: int, tensor: dict[str, Any]) -> np.ndarray:
    """Reads one tensor straight into its array. safetensors' reader for NumPy has no float8."""
    begin, end = tensor["data_offsets"]
    stream.seek(start + begin)
    data = np.fromfile(stream, np.uint8, end - begin)
    return data.view(dtype_named(NATIVE[tensor["dtype"]])).reshape(tensor["shape"])
