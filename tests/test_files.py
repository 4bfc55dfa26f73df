"""`jaxtap.save`, `jaxtap.load` and `jax.export`."""

import collections
import dataclasses
import enum
import json
import os
import pathlib
import stat
import subprocess
import sys
import tracemalloc

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from devices import make_mesh
from handmade import taps_of
from models import is_identical

import jaxtap

X = np.array([1.0, -2.0], np.float32)
State = collections.namedtuple("State", ["h", "c"])
Side = enum.Enum("Side", ["LEFT"])
# Every scalar type of `jax.numpy`, so that one that JAX adds is tested at once.
DTYPES = sorted({np.dtype(each).name for each in vars(jnp).values() if isinstance(each, type(jnp.float32))})
KEY_KINDS = ["threefry2x32", "rbg", "unsafe_rbg"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    rows: jax.Array
    label: str = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Nameless:
    def __init__(self, *parts):
        self.parts = parts

    def tree_flatten(self):
        return self.parts, None

    @classmethod
    def tree_unflatten(cls, _, parts):
        return cls(*parts)


def sample(dtype):
    return np.array([[0, 1.5, -2], [-1, 3, 1]]).astype(np.int8 if "int" in dtype else np.float32).astype(dtype)


def doubling(x):
    def step(state, _):
        return State(jaxtap.tap(2 * state.h, "twice"), state.c + 1), None

    return jax.lax.scan(step, State(x, 0.0), length=3)[0].h.sum()


def capture():
    """Every dtype and structure. Those that the CPU cannot compute with are put in by hand."""

    def fn(x):
        jaxtap.tap((x, [None, {"b": x, "a": ()}], {10: x, 9: 2 * x}), "plain")
        jaxtap.tap([State(x, x.sum()), Record(x, "text"), Nameless(x, -x), flax.core.freeze({"k": x})], "custom")
        jaxtap.tap([collections.OrderedDict(z=x, a=x[0]), {Side.LEFT: x}, {(0, 1): x}, x[:0]], "odd")
        jaxtap.tap({kind: jax.random.split(jax.random.key(3, impl=kind)) for kind in KEY_KINDS}, "keys")
        jax.lax.while_loop(lambda n: n < 2, lambda n: n + 1, 0)
        return doubling(x)

    taps = jaxtap.grad_with_taps(fn, max_steps=3)(X)[1]
    return dataclasses.replace(taps, inputs=type(taps.inputs)({dtype: sample(dtype) for dtype in DTYPES}))


def facts(taps):
    """All of the static part, so that a field which is added to it and not stored fails a test."""
    return vars(taps._summary) | {name: set(getattr(taps._summary, name)) for name in ("timings", "statistics")}


@pytest.fixture(scope="module")
def from_another_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    script = """
import pathlib, jax, jaxtap, test_files
taps = test_files.capture()
jaxtap.save("run.safetensors", taps)
pathlib.Path("printed").write_text(str(taps), "utf-8")
tapped = jax.jit(jaxtap.grad_with_taps(test_files.doubling, where="twice"))
pathlib.Path("exported").write_bytes(jax.export.export(tapped)(test_files.X).serialize())
"""
    folders = [pathlib.Path(__file__).parent, pathlib.Path(jaxtap.__file__).parent.parent]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, check=True)
    return folder


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.safetensors"


def test_every_dtype_survives(from_another_process):
    taps = jaxtap.load(from_another_process / "run.safetensors")
    assert {"bool", "int4", "float8_e3m4", "bfloat16", "complex128"} < set(DTYPES)
    assert [dtype for dtype in DTYPES if not is_identical(taps.inputs[dtype], sample(dtype))] == []
    for kind in KEY_KINDS:
        assert (taps.intermediates["keys"][kind] == jax.random.split(jax.random.key(3, impl=kind))).all()


def test_every_structure_survives(from_another_process):
    taps = jaxtap.load(from_another_process / "run.safetensors")
    assert list(taps.intermediates) == ["plain", "custom", "odd", "keys", "twice"]
    assert is_identical(taps.intermediates["plain"], (X, [None, {"a": (), "b": X}], {9: 2 * X, 10: X}))
    assert is_identical(taps.intermediates["custom"], [{"h": X, "c": X.sum()}, {"rows": X}, {0: X, 1: -X}, {"k": X}])
    assert is_identical(taps.intermediates["odd"], [{"z": X, "a": X[0]}, {"Side.LEFT": X}, {"(0, 1)": X}, X[:0]])
    assert is_identical(taps.adjoints["twice"], np.float32([[4, 4], [2, 2], [1, 1]]))
    assert (taps.ran["while"].tolist(), taps.trip_counts["while"]) == ([True, True, False], 2)
    assert str(taps) == (from_another_process / "printed").read_text("utf-8")


def test_an_exported_function_runs_in_another_process(from_another_process):
    _, taps = jax.export.deserialize(bytearray((from_another_process / "exported").read_bytes())).call(X)
    np.testing.assert_array_equal(taps.intermediates["twice"], np.outer([2, 4, 8], X))
    _, direct = jaxtap.grad_with_taps(doubling, where="twice")(X)
    assert jax.tree.structure(taps) == jax.tree.structure(direct)
    assert facts(taps) == facts(direct)


def test_a_loaded_copy_has_the_pytree_structure_of_the_original(file):
    loss = jax.named_scope("loss")(lambda x: doubling(nn.LayerNorm(use_bias=False, use_scale=False).apply({}, x)))
    _, taps = jax.vmap(jaxtap.grad_with_taps(loss, reduce=jaxtap.stats))(np.stack([X, 2 * X]))
    jaxtap.save(file, taps)
    assert jax.tree.structure(loaded := jaxtap.load(file)) == jax.tree.structure(taps)
    assert facts(loaded) == facts(taps)
    assert all(facts(taps)[field] for field in ("roots", "aliases", "timings"))
    assert list(loaded.scalars().items()) == list(taps.scalars().items())


def test_the_tensors_open_without_jaxtap(file):
    values = {"blocks": (X, {"k": 2 * X}), "blocks/0": 3 * X, "blocks[0]": 4 * X, "a\nb": 5 * X}
    odd = {"small": X.astype(ml_dtypes.int4), "wide": np.complex128(1 + 2j)}
    jaxtap.save(file, taps_of(intermediates=values, adjoints=odd, own=1, reduced=False))
    assert {name: tensor.tolist() for name, tensor in safetensors.numpy.load_file(file).items()} == {
        "intermediates/blocks[0]'": [1, -2],
        "intermediates/blocks/1/k": [2, -4],
        "intermediates/blocks/0": [3, -6],
        "intermediates/blocks[0]": [4, -8],
        "intermediates/a\\nb": [5, -10],
        "adjoints/small": [1, -2],
        "adjoints/wide": [1, 2],
    }
    assert is_identical(dict(jaxtap.load(file).intermediates), values)


def test_arrays_are_saved_by_value_however_they_lie_in_memory(file):
    grid = np.arange(8, dtype=np.float32).reshape(4, 2)
    sharded = jax.device_put(grid, jax.NamedSharding(make_mesh((4,), ("x",)), jax.P("x")))
    values = [grid.T, grid[::2], np.broadcast_to(X, (3, 2)), grid.astype(">f4"), sharded, 2.5]
    jaxtap.save(file, taps_of(intermediates={"a": values}))
    assert is_identical(jaxtap.load(file).intermediates["a"], [grid.T, grid[::2], np.tile(X, (3, 1)), grid, grid, 2.5])


def test_nothing_is_copied_twice(file):
    taps = taps_of(intermediates={"a": np.ones(2**20, np.float32)}, own=1)
    tracemalloc.start()
    try:
        jaxtap.save(file, taps)
        jaxtap.load(file)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 2**22 < peak < 1.5 * 2**22


def test_a_save_that_fails_half_way_leaves_the_old_file(file):
    resource = pytest.importorskip("resource")
    jaxtap.save(file, taps_of(intermediates={"old": X}))
    before, limits = file.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))  # As a full disk would.
    try:
        with pytest.raises(OSError, match=r"run\.safetensors.*unchanged"):
            jaxtap.save(file, taps_of(intermediates={"new": np.ones(2**20, np.float32)}))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(file.parent.iterdir()), file.read_bytes()) == ([file], before)


def test_an_interrupted_save_leaves_nothing(file, monkeypatch):
    def half(tensors, name, metadata):
        pathlib.Path(name).write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(safetensors.numpy, "save_file", half)
    with pytest.raises(KeyboardInterrupt):
        jaxtap.save(file, taps_of(intermediates={"a": X}))
    assert list(file.parent.iterdir()) == []


def test_permissions_and_links_are_those_of_an_ordinary_write(file):
    (ordinary := file.with_name("ordinary")).write_bytes(b"")
    jaxtap.save(file, jaxtap.Taps())
    assert file.stat().st_mode == ordinary.stat().st_mode
    file.chmod(0o640)
    (link := file.with_name("latest")).symlink_to(file)
    jaxtap.save(link, taps_of(intermediates={"a": X}))
    assert (link.is_symlink(), stat.S_IMODE(file.stat().st_mode)) == (True, 0o640)
    assert list(jaxtap.load(file).intermediates) == ["a"]


def test_a_file_that_is_cut_anywhere_says_so(file):
    jaxtap.save(file, taps_of(intermediates={"a": X}))
    whole = file.read_bytes()
    for size in range(len(whole)):
        file.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"run\.safetensors.*cut short"):
            jaxtap.load(file)


@pytest.mark.parametrize("content", [b"hello", b"PK\x03\x04" * 9, safetensors.numpy.save({"weight": X})])
def test_a_foreign_file(file, content):
    file.write_bytes(content)
    with pytest.raises(ValueError, match=r"not a file that jaxtap\.save wrote"):
        jaxtap.load(file)


@pytest.mark.parametrize(
    ("version", "old", "new", "message"),
    [
        ("2", "", "", "later format, 2"),
        ("1", '"intermediates",', '"curvatures",', "attribute 'curvatures'.*Upgrade"),
        ("1", "float32", "float3_e1m1", "dtype 'float3_e1m1'.*Upgrade"),
        ("1", "float32", "object", "damaged"),
        ("1", "intermediates/a", "intermediates/b", "damaged"),
        ("1", '"rows":1', '"rows":2', "damaged"),
        ("1", "{", "[", "damaged"),
    ],
)
def test_a_later_or_damaged_file(file, version, old, new, message):
    jaxtap.save(file, taps_of(intermediates={"a": X}))
    with safetensors.safe_open(file, "numpy") as stored:
        manifest = stored.metadata()["jaxtap.manifest"].replace(old, new)
    safetensors.numpy.save_file({"intermediates/a": X}, file, {"jaxtap.version": version, "jaxtap.manifest": manifest})
    with pytest.raises(ValueError, match=message):
        jaxtap.load(file)


def test_a_file_written_from_the_manual_loads(file):
    """It has only the keys that docs/files.md requires, and one that a later release might add."""
    entry = {
        "attribute": "carries",
        "path": "scan",
        "value": {"tensor": "t", "dtype": "float32", "rows": 1, "axes": ""},
    }
    manifest = {
        "paths": ["scan"],
        "roots": [],
        "aliases": {},
        "reduced": True,
        "skipped": [],
        "entries": [entry],
        "later": 1,
    }
    safetensors.numpy.save_file({"t": X}, file, {"jaxtap.version": "1", "jaxtap.manifest": json.dumps(manifest)})
    assert jaxtap.load(file).scalars() == {"carries/scan/0": 1, "carries/scan/1": -2}


def test_bad_input(file):
    taps = taps_of(intermediates={"a": X})
    with pytest.raises(TypeError, match="a file name and then a Taps"):
        jaxtap.save(taps, file)
    with pytest.raises(ValueError, match=r"intermediates\['a'\].*traced"):
        jax.jit(lambda taps: jaxtap.save(file, taps))(taps)
    with pytest.raises(TypeError, match=r"intermediates\['a'\].*holds a function"):
        jaxtap.save(file, jax.tree.map(lambda _: doubling, taps))
    with pytest.raises(TypeError, match=r"intermediates\['a'\].*dtype object"):
        jaxtap.save(file, jax.tree.map(lambda x: x.astype(object), taps))
    with pytest.raises(ValueError, match="two of its keys"):
        jaxtap.save(file, taps_of(intermediates={"a": collections.OrderedDict({1: X, "1": X})}))
    with pytest.raises(OSError, match="is a directory"):
        jaxtap.save(file.parent, taps)
    with pytest.raises(FileNotFoundError, match="directory does not exist"):
        jaxtap.save(file / "below", taps)
    with pytest.raises(FileNotFoundError):
        jaxtap.load(file)
