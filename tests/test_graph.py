"""`Site.dtype`, `parents` and `graph`."""

import importlib.util
import pickle
import re
import shutil
import sys
import tracemalloc
from xml.etree import ElementTree

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxtap
from jaxtap import tap

X = jax.ShapeDtypeStruct((2,), jnp.float32)
needs_package = pytest.mark.skipif(not importlib.util.find_spec("graphviz"), reason="graphviz is not installed")
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot is not installed")


def site(name, *values):
    with jax.named_scope(name):
        return jnp.sin(sum(values[1:], values[0]))


def parents_of(fn, **options):
    return {path: " ".join(parents) for path, parents in jaxtap.sites(fn, **options)(X).parents.items()}


def test_a_dtype_stands_where_each_shape_does():
    def model(x):
        tap({"h": x.astype(jnp.bfloat16), "rest": (x > 0, None)}, "mixed")
        tap(jax.random.key(0), "key")
        lax.while_loop(lambda x: site("condition", x).any(), lambda x: x - 1, x)

    sites = jaxtap.sites(model)(X)
    found = {each.path: each for each in sites}
    assert found["mixed"].shape == {"h": (2,), "rest": ((2,), None)}
    assert found["mixed"].dtype == {"h": jnp.bfloat16, "rest": (jnp.bool_, None)}
    assert found["condition"].dtype is None
    assert all(text in str(sites) for text in ("2 arrays: bf16[2], bool[2]", "key<fry>[]", "f32[?,2]", "skipped"))
    assert "(f32[2], i32[])" in str(jaxtap.sites(lambda x: tap((x, jnp.int32(1)), "pair"))(X))


@pytest.mark.parametrize("seed", range(3))
def test_parents_are_those_of_a_random_graph(seed):
    """Some of its nodes are no sites, and each lies in one construct or another."""
    rng, wraps = np.random.default_rng(seed), [lambda fn: fn, jax.jit, jax.checkpoint, jax.vmap]
    reads = [sorted(set(rng.integers(0, index + 1, 4).tolist())) for index in range(40)]
    is_site, expected, reaching = rng.random(40) < 0.6, {}, [set()]
    for index, sources in enumerate(reads):
        found = set().union(*(reaching[source] for source in sources))
        reaching.append({index} if is_site[index] else found)
        if is_site[index]:
            expected[f"s{index}"] = " ".join(f"s{parent}" for parent in sorted(found))

    def model(x):
        values = [x]
        for index, sources in enumerate(reads):
            node = lambda *xs, index=index: site(f"s{index}", *xs) if is_site[index] else jnp.cos(sum(xs))
            values.append(wraps[index % 4](node)(*(values[source] for source in sources)))
        return sum(values).sum()

    assert parents_of(jax.grad(model) if seed else model) == expected


def test_parents_follow_each_value_through_constructs_on_its_own():
    def model(x):
        a, b = jax.jit(lambda a, b: lax.optimization_barrier((b, a)))(site("a", x), site("b", x))
        chosen = lax.cond(site("test", x)[0] > 0, lambda: site("yes", a), lambda: b)
        ref = jax.new_ref(jnp.zeros(2))
        ref[...] = site("written", chosen)
        return site("read", ref[...])

    assert parents_of(model) == {"a": "", "b": "", "test": "", "yes": "b", "written": "a test yes", "read": "written"}


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_a_value_that_remat_computes_again_is_still_its_sites(wrap):
    loss = lambda x: (site("last", site("middle", site("first", x)) ** 2) + 1).sum()
    assert "middle" in parents_of(lambda x: site("gradient", jax.grad(wrap(loss))(x)))["gradient"].split()


def test_a_carry_leads_back_to_earlier_sites():
    def model(x):
        step = lambda h, _: (site("second", site("first", h)), site("out", h))
        last, outs = lax.scan(step, site("start", x), length=3)
        return site("end", last), site("all", outs)

    assert parents_of(model, where=lambda each: each.kind == "scope") == {
        "start": "",
        "first": "start second",
        "second": "first",
        "out": "start second",
        "end": "second",
        "all": "out",
    }


def residual(x, depth):
    for _ in range(depth):
        x = x + site("layer", x)
    return x


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("around", [lambda fn: fn, jax.jit])
def test_a_site_that_passes_an_array_on_feeds_only_those_who_read_its_result(around, dtype):
    class Shortcut(nn.Module):
        def __call__(self, x):
            return x

    def model(x):
        stem = jaxtap.tap(2 * x.astype(dtype), "stem")
        jaxtap.tap(stem, "aside")
        shortcut = Shortcut().apply({}, stem)
        return jaxtap.tap(shortcut + jaxtap.tap(3 * stem, "branch"), "sum")

    expected = {"stem": "", "aside": "stem", "Shortcut": "stem", "branch": "stem", "sum": "Shortcut branch"}
    assert parents_of(around(model)) == expected


def test_a_site_that_passes_an_array_on_changes_no_listed_shape():
    def model(x):
        with jax.named_scope("scope"):
            doubled = 2 * x
            passed = tap(doubled, "passed")
        lax.scan(lambda c, _: ((2 * c[0], tap(c[1], "kept")), None), (passed, doubled), length=3)

    sites, (_, taps) = jaxtap.sites(model)(X), jax.eval_shape(jaxtap.transform(model), X)
    assert {each.path: each.shape for each in sites} == jax.tree.map(jnp.shape, {**taps.intermediates, **taps.carries})
    assert "scope/passed" not in sites.parents["kept"]


def test_parents_are_refused_if_a_site_that_passes_an_array_on_hides_a_bound_from_jax():
    def model(x):
        x, bound = lax.fori_loop(0, 2, lambda _, c: (2 * c[0], tap(c[1], "bound")), (x, 3))
        return lax.fori_loop(0, bound, lambda _, x: 2 * x, x)

    sites = jaxtap.sites(model)(X)
    assert [each.path for each in sites] == ["bound", "scan#0", "scan#1"]
    with pytest.raises(ValueError, match="cannot find the parents"):
        dict(sites.parents)


def test_the_parents_of_a_residual_stream_take_memory_in_step_with_its_length():
    def size(depth):
        sites = jaxtap.sites(lambda x: residual(x, depth))(X)
        tracemalloc.start()
        parents = sites.parents
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert parents[f"layer#{depth - 1}"] == tuple(f"layer#{index}" for index in range(depth - 1))
        return peak

    assert size(240) < 5 * size(60)


def test_a_list_of_sites_can_be_stored_with_its_parents():
    copy = pickle.loads(pickle.dumps(jaxtap.sites(lambda x: residual(x, 2))(X)))
    assert dict(copy.parents) == {"layer#0": (), "layer#1": ("layer#0",)}


def blocks(x, count):
    for index in range(count):
        with jax.named_scope(f"block{index}"):
            x = x + site("mlp", site("attn", x))
    return site("head", x).sum()


def drawn(graph):
    """The first line of each node's label, and the edges between those."""
    names = dict(re.findall(r'(site\d+) \[label="(.*?)\\n', re.sub(r".*->.*", "", graph.source)))
    return list(names.values()), [(names[a], names[b]) for a, b in re.findall(r"(site\d+) -> (site\d+)", graph.source)]


@needs_package
def test_a_graph_has_a_box_for_each_module_and_shapes_on_its_edges():
    graph = jaxtap.sites(blocks)(X, 1).graph()
    assert drawn(graph)[1] == [("attn", "mlp"), ("mlp", "block0"), ("block0", "head")]
    assert graph.source.count('[label=" f32[2]"]') == 3
    [box] = re.findall(r"subgraph cluster\d+ {(.*?)}", graph.source, re.S)
    assert re.findall(r'label="?(\w+)', box) == ["block0", "attn", "mlp", "block0"]


@needs_package
def test_a_large_graph_loses_detail_until_it_fits():
    sites, first = jaxtap.sites(blocks)(X, 21), ["attn", "mlp", "block0"]
    assert len(drawn(sites.graph(max_nodes=None))[0]) == 64
    assert drawn(sites.graph())[0] == [*first, *(f"block{index}" for index in range(1, 21)), "head"]
    assert drawn(sites.graph(max_nodes=5))[0] == [*first, "block1 … block20", "head"]
    assert drawn(sites.graph(max_nodes=3))[1] == [("block0", "block1 … block20"), ("block1 … block20", "head")]


@needs_package
def test_sizes_become_colours():
    chain = lambda x: tap(tap(tap(x, "small") * 10, "middle") * 10, "large").sum() + tap(x / 0, "broken")[:0].sum()
    _, taps = jax.jit(jaxtap.grad_with_taps(chain, reduce=jaxtap.rms))(jnp.ones(2))
    nodes = re.findall(
        r'value (\S+) +adjoint (\S+)" fillcolor="#(\w+);0.5:#(\w+)"', jaxtap.sites(chain)(X).graph(taps).source
    )
    assert [node[:2] for node in nodes] == [("1", "100"), ("10", "10"), ("100", "1"), ("inf", "0")]
    values, adjoints = ([sum(bytes.fromhex(node[column])) for node in nodes[:3]] for column in (2, 3))
    assert values[0] > values[1] > values[2]
    assert adjoints[0] < adjoints[1] < adjoints[2]
    assert nodes[3][2:] == ("ff5050", "ffffff")
    with pytest.raises(ValueError, match=r"no size.*'head'"):
        jaxtap.sites(blocks)(X, 0).graph(taps)


def test_bad_arguments_of_a_graph_are_named():
    sites = jaxtap.sites(blocks)(X, 0)
    with pytest.raises(TypeError, match="`taps` must be a Taps"):
        sites.graph({})
    with pytest.raises(ValueError, match="`max_nodes`"):
        sites.graph(max_nodes=0)


@needs_package
@needs_dot
def test_dot_draws_each_name_as_it_is():
    names = ['a"b', "<b>x<b>", "end\\", '\\"]; x -> y [', "\\N\\l", "&lt;{|}", "node", "a:b", "größe"]

    def model(x):
        for name in names:
            with jax.named_scope(name):
                x = tap({name: x + 1}, name)[name] + 1
        return x

    picture = ElementTree.fromstring(jaxtap.sites(model)(X).graph().pipe(format="svg"))
    for kind, copies in (("node", 2), ("cluster", 1)):
        texts = [group.find("{*}text").text for group in picture.iterfind(f".//{{*}}g[@class='{kind}']")]
        assert sorted(texts) == sorted(names * copies)


def test_without_the_package_one_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)
    sites = jaxtap.sites(blocks)(X, 1)
    assert sites.parents["head"] == ("block0",)
    with pytest.raises(ImportError, match=r"pip install graphviz.*apt install graphviz"):
        sites.graph()


@needs_package
def test_without_dot_the_same_message_comes_when_drawing(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    graph = jaxtap.sites(blocks)(X, 1).graph()
    for draw in (lambda: graph.render(tmp_path / "model"), lambda: graph.pipe("svg"), graph._repr_mimebundle_):
        with pytest.raises(RuntimeError, match=r"pip install graphviz.*apt install graphviz"):
            draw()
