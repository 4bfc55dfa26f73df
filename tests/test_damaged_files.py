"""`jaxtap.load` refuses a file that is wrong in any field. Each field of a real manifest is changed in turn."""

import contextlib
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from devices import first_devices

import jaxtap
from jaxtap._taps import pooling

GONE = object()
OF_EACH_TYPE = [None, True, 1, 1.0, "x", [], {}]
OF_THE_SAME_TYPE = {
    bool: [True, False],
    int: [-1, 0, 1, 2, 10**30],
    str: ["", "l", "b", "ll", "nan", "7", "ran", "trip_counts", "adjoints", "while", "int4", "key:rbg", "\x1b\ud800"],
    list: [[], [None], [[]], [0, 0]],
    dict: [{}, {"list": []}],
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The manifest and the tensors of a capture that has every kind of field."""

    def fn(x):
        with jax.named_scope("outer"):
            x = jax.lax.while_loop(lambda x: x[0] < 3, lambda x: jaxtap.tap((x + 1, None), "cell")[0], x)
        return jax.lax.while_loop(lambda x: x[0] < 5, lambda x: jax.lax.while_loop(jnp.isnan, jnp.sin, x[0]) + x, x)

    reducers = {"bins": jaxtap.histogram([-np.inf, 2, np.inf]), "rms": jaxtap.rms}
    with pytest.warns(jaxtap.JaxtapWarning):
        taps = jaxtap.transform(fn, where=["cell", is_loop], reduce=reducers, steps=[2, 0])(jnp.ones(2))[1]
    file = tmp_path_factory.mktemp("damaged") / "whole"
    jaxtap.save(file, taps)
    with safetensors.safe_open(file, "numpy") as stored:
        manifest = json.loads(stored.metadata()["jaxtap.manifest"])
    manifest["aliases"] = {"outer/cell": "cell"}
    manifest["roots"] = ["outer"]
    return manifest, safetensors.numpy.load_file(file)


@pytest.fixture(scope="module")
def poolable(tmp_path_factory):
    """The same for what only `pool` reads: devices, a loop around the gradient, and the counts of a mask."""
    step = jax.pmap(lambda xs: jax.lax.map(jax.grad(lambda x: jaxtap.tap(x, "x").sum()), xs), devices=first_devices(2))

    def reduce(x):
        found = jaxtap.stats(x, mask=x > 0)
        return found["mean"], found["std"]

    taps = jaxtap.transform(step, where="x", capture="intermediates", reduce=reduce)(np.ones((2, 1, 3), np.float32))[1]
    file = tmp_path_factory.mktemp("damaged") / "poolable"
    jaxtap.save(file, taps)
    with safetensors.safe_open(file, "numpy") as stored:
        return json.loads(stored.metadata()["jaxtap.manifest"]), safetensors.numpy.load_file(file)


def is_loop(site):
    return site.kind == "loop" and not site.path.startswith("outer")


def fields(value, keys=()):
    yield keys, value
    inside = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in inside:
        yield from fields(child, (*keys, key))


def replaced(value, keys, new):
    if not keys:
        return new
    changed = value.copy()
    changed[keys[0]] = replaced(value[keys[0]] if keys[1:] else None, keys[1:], new)
    if changed[keys[0]] is GONE:
        del changed[keys[0]]
    return changed


def name_of(keys):
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")


def load(file, manifest, tensors, version="1"):
    text = manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode()
    file.write_bytes(safetensors.numpy.save(tensors, {"jaxtap.version": version, "jaxtap.manifest": text.decode()}))
    return jaxtap.load(file)


def refusal(*args, **options):
    with pytest.raises(ValueError, match=r"Cannot load .*`") as caught:
        load(*args, **options)
    assert str(caught.value).isprintable()
    return str(caught.value)


def test_a_field_of_another_type_is_refused_by_name(saved, tmp_path):
    manifest, tensors = saved
    may_be_null = {"value", "moment", "steps", "elements", "copies", "modules"}
    seen = set()
    for keys, old in fields(manifest):
        seen.update(keys)
        for new in OF_EACH_TYPE:
            is_node = isinstance(old, dict) and {"tensor", "tuple", "list", "dict"} & old.keys()
            is_allowed = (new is None and (is_node or may_be_null & set(keys[-1:]))) or type(new) is type(old)
            is_key = keys[-3:-2] == ("dict",) and keys[-1] == 0
            if not (is_allowed or is_key):
                name = "aliases" if keys[:1] == ("aliases",) else name_of(keys) or "jaxtap.manifest"
                assert f"`{name}" in refusal(tmp_path / "file", replaced(manifest, keys, new), tensors), (keys, new)
    assert {"steps", "edges", "reason", "tuple", "dict", "reverse"} < seen


def test_each_changed_field_is_refused_or_gives_a_capture_that_works(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("treescope.render_to_html", lambda *_, **__: "")  # Slow, and it sees nothing but arrays.
    monkeypatch.setattr("os.fsync", lambda _: None)
    manifest, tensors = saved
    file, refusals, loaded = tmp_path / "file", [], 0
    original = load(file, manifest, tensors)
    for keys, old in list(fields(manifest))[1:]:
        if "statistic" in keys and keys[: len(RMS)] != RMS:  # They are all read alike.
            continue
        repeated = [[*old, *old[-1:]], old[::-1]] if isinstance(old, list) else []
        for new in (GONE, None, *repeated, *OF_THE_SAME_TYPE.get(type(old), ())):
            if new == old:
                continue
            try:
                taps = load(file, replaced(manifest, keys, new), tensors)
            except ValueError as error:
                refusals.append(str(error))
                continue
            loaded += 1
            assert len(jax.tree.leaves(taps)) == len(tensors)
            assert str(taps).replace("\n", "").isprintable()
            assert taps._repr_html_().encode()
            assert len(taps.scalars()) == len(taps.records())
            comparison = jaxtap.compare(taps, original)
            assert str(comparison)
            assert comparison._repr_html_()
            assert bool(comparison) != bool(comparison.differences)
            with contextlib.suppress(pooling._CannotPoolError):
                assert str(jaxtap.pool(taps, taps))
            jaxtap.save(file, taps)
            assert jaxtap.compare(jaxtap.load(file), taps)
    assert [each for each in refusals if not re.search(rf"`({'|'.join(manifest)})\b", each)] == []
    assert len(refusals) > 500
    assert loaded > 50


ARRAYS = ("entries", 0, "value", "tuple", 0, "dict")
BINS, RMS, LOOP = (*ARRAYS, 0, 1), (*ARRAYS, 1, 1), ("entries", 0, "loops", 0)


@pytest.mark.parametrize(
    ("keys", "new", "problem"),
    [
        ((*RMS, "tensor"), "intermediates/outer/cell/0/bins", "a second time"),
        ((*RMS, "tensor"), "other", "a tensor in the file"),
        ((*RMS, "dtype"), "int32", "cannot hold"),
        ((*RMS, "dtype"), "key:rbg", "cannot hold"),
        ((*RMS, "rows"), 2, "from 0 to 1"),
        ((*RMS, "axes"), "b", "one l for each"),
        ((*RMS, "axes"), "bl", "no longer than `rows`"),
        ((*RMS, "axes"), "x", "letters"),
        ((*BINS, "edges"), ["0", "1"], "edges of the counts"),
        ((*BINS, "edges"), ["0", "2", "1"], "rising"),
        ((*ARRAYS, 1, 0), "bins", "repeats 'bins'"),
        ((*ARRAYS, 1, 0), 1, "of the type of"),
        ((*LOOP, "steps", 0), -1, "from 0"),
        ((*LOOP, "steps"), [2], "one for each row"),
        ((*LOOP, "reverse"), True, "same `start`"),
        (("entries", 0, "moment"), GONE, "missing"),
        (("entries", 0, "value"), json.loads('{"list":[' * 150 + "]}" * 150), "nested"),
        (("paths", 1), "outer/cell", "repeats"),
        (("reduced",), False, "edges"),
    ],
    ids=lambda each: name_of(each) if isinstance(each, tuple) else str(each)[:20],
)
def test_fields_that_do_not_fit_together(saved, tmp_path, keys, new, problem):
    manifest, tensors = saved
    message = refusal(tmp_path / "file", replaced(manifest, keys, new), tensors)
    assert f"`{name_of(keys)}`" in message
    assert problem in message


MEAN, STD = (("entries", 0, "value", "tuple", index) for index in range(2))
GRADIENT_LOOP = "entries", 0, "loops", 0
BAD_FOR_POOL = {
    ("knows_statistics",): [None, 1, False],
    (*GRADIENT_LOOP, "around_gradient"): [GONE, None, 1, "true"],
    (*GRADIENT_LOOP, "modules"): [-1, 1.0, True, "1"],
    (*STD, "devices"): [None, 0, [1], [2], [-1], ["0"]],
    (*STD, "seen"): [None, 3, [3], [3, -1], [3, "3"], [3, True], [3, float("nan")], [3, float("inf")], [3, 2]],
    (*MEAN, "remainder"): [None, 0, [0], [0, "0"], [0, True], [0, float("nan")], [0, 10**400]],
    (*STD, "remainder"): [[0, 0]],
    (*STD, "statistic"): [GONE, None, "std", {}],
    (*STD, "statistic", "name"): [GONE, None, "median", "histogram"],
    (*STD, "statistic", "call"): [GONE, None, -1, 0.0],
    (*STD, "statistic", "elements"): [GONE, -1, 3, 1.5, 10**30],
    (*STD, "statistic", "copies"): [GONE, 0, -1, 1.0, 3],
}


@pytest.mark.parametrize("keys", BAD_FOR_POOL, ids=name_of)
def test_a_bad_value_in_a_field_for_pool_is_refused_by_name(poolable, tmp_path, keys):
    manifest, tensors = poolable
    assert jaxtap.pool(load(tmp_path / "file", manifest, tensors)).intermediates["x"] == (1, 0)
    for new in BAD_FOR_POOL[keys]:
        message = refusal(tmp_path / "file", replaced(manifest, keys, new), tensors)
        assert re.search(rf"[`.]{keys[-1]}\b", message), (new, message)


def test_what_is_lost_or_doubled(saved, tmp_path):
    (manifest, tensors), file = saved, tmp_path / "file"
    assert "no place for the tensor" in refusal(file, replaced(manifest, ("entries", 0), GONE), tensors)
    assert "repeats" in refusal(file, manifest | {"entries": 2 * manifest["entries"]}, tensors)
    assert "`reduced` comes twice" in refusal(file, b'{"reduced":1,' + json.dumps(manifest).encode()[1:], tensors)
    assert "`jaxtap.manifest`" in refusal(file, b"{", tensors)
    for version in ("0", "-1", "one", "", "1.0"):
        assert "`jaxtap.version`" in refusal(file, manifest, tensors, version)


def test_a_capture_whose_rows_were_cut_or_averaged_is_saved_so_that_it_loads(saved, tmp_path):
    taps = load(tmp_path / "file", *saved)
    for change in (lambda array: array[:1] if array.ndim else array, np.mean, lambda array: (array, array)):
        changed = jax.tree.map(change, taps)
        jaxtap.save(tmp_path / "file", changed)
        assert str(jaxtap.load(tmp_path / "file")) == str(changed)


def test_version_0_2_may_have_stored_the_steps_of_rows_that_were_cut_away(tmp_path):
    loop = {"start": 0, "reverse": False, "steps": [5, 7]}
    node = {"tensor": "y", "dtype": "float32", "rows": 1, "axes": "l"}
    entry = {"attribute": "intermediates", "path": "y", "value": node, "moment": 1, "loops": [loop]}
    manifest = {"paths": ["y"], "roots": [], "aliases": {}, "reduced": False, "skipped": [], "entries": [entry]}
    assert load(tmp_path / "file", manifest, {"y": np.float32([3])}).intermediates["y"].tolist() == [3]
