"""The package's layers, and the data that earlier releases stored."""

import ast
import graphlib
import pathlib
import pickle
import re

import pytest

import jaxtap

PACKAGE = pathlib.Path(jaxtap.__file__).parent
# Each may import only those before it.
LAYERS = [
    "_errors",
    "_paths",
    "_jax",
    "_checked_containers",
    "_trees",
    "_reducers",
    "_taps",
    "_compare",
    "_display",
    "_jaxpr",
    "_marking",
    "_sites",
    "_frontends",
    "_lowering",
    "_api",
    "_nan",
]


def module_name(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture(scope="module")
def imports():
    """From each module of the package to those that it imports, also within functions."""
    files = {module_name(file): file for file in PACKAGE.rglob("*.py")}
    found = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module in files:
                submodules = (f"{node.module}.{alias.name}" for alias in node.names)
                found[name].update(each if each in files else node.module for each in submodules)
    assert "jaxtap._api.pipeline" in found["jaxtap._api.capturing"]
    return found


def test_no_import_runs_upward(imports):
    layer = lambda name: len(LAYERS) if name == "jaxtap" else LAYERS.index(name.split(".")[1])
    assert not [(name, other) for name, others in imports.items() for other in others if layer(other) > layer(name)]


def test_no_import_runs_in_a_circle(imports):
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(imports)


def test_only_two_files_know_a_primitive():
    known = re.compile(r"primitive\.name *(==|!=|(not )?in\b)|\b(lax|primitives|compat)\.\w+_p\b")
    files = {file.name for file in PACKAGE.rglob("*.py") if known.search(file.read_text())}
    assert files == {"constructs.py", "primitives.py"}


def test_only_compat_imports_from_the_private_part_of_jax():
    assert {file.name for file in PACKAGE.rglob("*.py") if "jax._src" in file.read_text()} == {"compat.py"}


def test_taps_pickled_by_the_first_release_still_load():
    taps = pickle.loads((pathlib.Path(__file__).parent / "data" / "taps_0.1.pickle").read_bytes())
    assert isinstance(taps, jaxtap.Taps)
    assert taps.intermediates["twice"].tolist() == taps.carries["scan"].tolist() == [[2, -2], [4, -4]]
    assert taps.adjoints["twice"].tolist() == [[6, 6], [3, 3]]
    assert taps.trip_counts["while"] == 3
    assert "max_steps" in taps.skipped["while"]["carries"]
    assert "twice" in str(taps)
