"""Loads and runs the examples. conftest.py makes its fixtures known."""

import functools
import importlib.util
import pathlib
import sys

import pytest
from absl import flags
from absl.testing import flagsaver

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


@functools.cache  # A second import would define the flags again.
def load(name):
    spec = importlib.util.spec_from_file_location(f"examples.{name}", EXAMPLES / f"{name}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs an example's `main` with flags in an empty directory, and returns what it printed on each stream."""
    monkeypatch.chdir(tmp_path)

    def run(example, *arguments):
        with flagsaver.flagsaver():
            example.main(flags.FLAGS(["example", *arguments]))
        return capsys.readouterr()

    return run


@pytest.fixture
def spy(monkeypatch):
    """Records the arguments and result of each call of an example's function, so that a test checks what `main` got."""

    def spy(example, name):
        calls, original = [], getattr(example, name)

        def recording(*args):
            calls.append((args, original(*args)))
            return calls[-1][1]

        monkeypatch.setattr(example, name, recording)
        return calls

    return spy
