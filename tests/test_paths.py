"""Paths, their numbers, the patterns that select them, and `sites`."""

import inspect
import re
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from models import MLP, ONE_THREE_TWO, Mlp, W, X, assert_close, dense, layer, scoped
from nnx_models import Pair

import jaxtap
from jaxtap import tap


def paths(fn, *args, where=None):
    return [site.path for site in jaxtap.sites(fn, where=where)(*args)]


def values(fn, *args, **options):
    return jax.tree.map(lambda leaf: leaf.tolist(), dict(jaxtap.transform(fn, **options)(*args)[1].intermediates))


def network(x):
    with jax.named_scope("net"):
        with jax.named_scope("encoder"):
            x = layer(W, layer(W, x))
        x = Mlp().apply(MLP, x)
        x, _ = jax.lax.scan(lambda h, _: (tap(2 * h, "out"), None), x, length=2)
        return jax.nn.relu(jax.nn.relu(x) - 1)


LAYERS = ["net/encoder/layer#0", "net/encoder/layer#1"]
DENSE = ["net/Mlp/hidden", "net/Mlp/out"]
EVERY = [*LAYERS, "net/encoder", *DENSE, "net/Mlp", "net/out", "net/scan", "net"]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (None, EVERY),
        ("**", EVERY),
        ("layer", LAYERS),
        ("layer#1", LAYERS[1:]),
        ("out", ["net/Mlp/out", "net/out"]),
        ("/net/out", ["net/out"]),
        ("/*", ["net"]),
        ("Mlp/*", DENSE),
        ("h*n", DENSE[:1]),
        ("net/*/out", DENSE[1:]),
        ("net/**/out", ["net/Mlp/out", "net/out"]),
        (re.compile(r"p/hid|#0$"), [LAYERS[0], DENSE[0]]),
        (nn.Dense, DENSE),
        (nn.Module, [*DENSE, "net/Mlp"]),
        (lambda site: site.kind == "loop", ["net/scan"]),
        (lambda site: site.shape == (2, 5), DENSE[:1]),
        (["scan", nn.Dense, "hidden"], [*DENSE, "net/scan"]),
        ("@relu", ["net/@relu#0", "net/@relu#1"]),
        ("net/@relu#1", ["net/@relu#1"]),
        ("encoder/**/@tanh", [f"{path}/@tanh" for path in LAYERS]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_each_kind_of_entry_selects(where, expected):
    assert paths(network, X, where=where) == expected


@pytest.mark.parametrize("pattern", ["idden", "/hidden", "net/hidden", "layer#2", "relu", "h.dden", "[h]idden"])
def test_a_pattern_matches_whole_components_and_nothing_else_is_special(pattern):
    with pytest.raises(jaxtap.NoMatchError):
        paths(network, X, where=pattern)


def test_a_path_does_not_depend_on_what_is_selected():
    fn = lambda x: [scoped("cell", lambda x, i=i: tap(x + i, f"tag{i}"))(x) for i in range(3)]
    assert values(fn, 1.0, where="tag2") == {"cell#2/tag2": 3}


def test_siblings_are_numbered_across_transforms_and_kinds():
    step = scoped("step", lambda x: 2 * x)

    def fn(x):
        x = jax.checkpoint(step)(jax.jit(step)(step(x)))
        return tap(jax.lax.map(step, x[None])[0] + 1, "step")

    assert values(fn, jnp.float32(1), where="step") == {
        "step#0": 2,
        "step#1": 4,
        "step#2": 8,
        "step#3": [16],
        "step#4": 17,
    }


def test_back_to_back_calls_of_a_decorated_function_are_two_sites():
    @jax.named_scope("double")
    def double(x):
        return 2 * x

    assert values(lambda x: double(double(x)), jnp.float32(1)) == {"double#0": 2, "double#1": 4}


def test_a_scope_holds_what_is_used_outside_in_order_of_creation():
    def fn(x):
        with jax.named_scope("block"):
            first = x + 1
            private = first * 2
            last = private + 1
        return last, first, x

    assert values(fn, jnp.float32(1)) == {"block": (2, 5)}


def test_a_scope_around_a_jitted_call_or_a_loop_holds_only_what_is_used():
    def fn(x):
        with jax.named_scope("call"):
            _, used = jax.jit(lambda x: (x + 1, x + 2))(x)
        with jax.named_scope("loop"):
            last, _ = jax.lax.scan(lambda c, _: (2 * c, c + 1), used, length=2)
        return last

    assert values(fn, jnp.float32(1)) == {"call": 3, "loop": 12}


@pytest.mark.filterwarnings("ignore::jaxtap.JaxtapWarning")
@pytest.mark.parametrize("body", [lambda x: x, lambda x: (x * 2, x)[1]], ids=["empty", "unused"])
def test_a_scope_that_yields_nothing_does_not_hold_a_neighbours_value(body):
    found = values(lambda x: tap(scoped("idle", body)(x + 1) + 1, "end"), jnp.float32(1))
    assert found == {"end": 3}


def test_a_scope_is_not_split_by_a_constant_or_an_inner_module():
    def fn(x):
        with jax.named_scope("block"):
            return Pair()(x + np.ones(3, np.float32)) * jnp.arange(3.0)

    _, taps = jaxtap.transform(fn, where=["block", "first"])(X)
    assert list(taps.intermediates) == ["block/Pair/first", "block"]
    assert_close(taps.intermediates["block"], fn(X))


def test_a_name_with_a_slash_can_be_selected_and_looked_up():
    _, taps = jaxtap.transform(scoped("attn/scores", jnp.negative), where="attn/scores")(1.0)
    assert taps.intermediates["attn/scores"] == -1


def test_names_that_would_collide_lose_no_value():
    fn = lambda x: [
        tap(x + 1, "a"),
        tap(x + 2, "a"),
        tap(x + 3, "a#1"),
        tap(x + 4, "b/c"),
        scoped("b", lambda x: tap(x + 5, "c"))(x),
    ]
    assert sorted(values(fn, jnp.float32(0), where=lambda site: site.kind == "tag").values()) == [1, 2, 3, 4, 5]


def test_scopes_and_loops_of_jaxs_own_functions_are_no_sites_and_take_no_number():
    def fn(x):
        y = jnp.einsum("ij,jk,kl->il", x, W, W) + jnp.searchsorted(jnp.arange(5.0), x)
        y += jax.random.gamma(jax.random.key(0), 1.0) + jax.scipy.linalg.expm(W).sum() + jnp.polyval(W[0], x)
        y += (
            jax.random.poisson(jax.random.key(0), 2.0)
            + jnp.gcd(jnp.int32(4), 6)
            + jax.nn.dot_product_attention(*[x[None]] * 3)[0]
        )
        y = jax.lax.while_loop(lambda y: y.sum() < 0, jnp.abs, y)
        return jax.lax.scan(lambda c, _: (c + 1, None), y, length=2)[0]

    assert paths(fn, X) == ["while", "scan"]


def test_an_op_inside_einsum_is_named_without_its_scope():
    assert paths(scoped("mix", lambda x: jnp.einsum("ij,jk", x, W)), X, where="@dot_general") == ["mix/@dot_general"]


def test_loops_are_named_for_what_they_are_built_on():
    def fn(x, n):
        x = jax.lax.fori_loop(0, 2, lambda _, x: x + 1, x)
        x = jax.lax.fori_loop(0, n, lambda _, x: x + 1, x)
        return jax.lax.scan(lambda c, row: (c + row, None), x[0], x)

    assert paths(jax.jit(fn), X, 2) == ["scan#0", "while", "scan#1"]


@pytest.mark.parametrize(
    "throw_away",
    [lambda f, x: jax.eval_shape(f, x), lambda f, x: jax.make_jaxpr(f)(x), lambda f, x: jax.jit(f).lower(x)],
    ids=["eval_shape", "make_jaxpr", "lower"],
)
def test_a_trace_that_is_thrown_away_has_no_sites_and_takes_no_number(throw_away):
    def fn(x):
        throw_away(lambda x: tap(Mlp().apply(MLP, x), "ghost"), x)
        return Mlp().apply(MLP, x)

    _, taps = jaxtap.transform(fn)(X)
    assert (list(taps.intermediates), dict(taps.skipped)) == (["Mlp/hidden", "Mlp/out", "Mlp"], {})


def test_a_scan_body_that_is_traced_again_for_a_weak_carry_has_its_sites_once():
    fn = lambda xs: jax.lax.scan(lambda c, x: (tap(c + x, "sum"), None), 0, xs)[0]
    _, taps = jaxtap.transform(fn)(jnp.ones(2))
    assert (list(taps.intermediates), dict(taps.skipped)) == (["sum"], {})


def test_a_tag_is_captured_if_nothing_uses_it():
    def fn(x):
        tap({"a": x + 1, "b": [x + 2]}, "unused")
        return x

    assert values(jax.jit(fn), 1.0) == {"unused": {"a": 2, "b": [3]}}


def test_a_checkpoint_name_is_a_tag_and_its_policy_still_applies():
    policy = jax.checkpoint_policies.save_only_these_names("kept")
    loss = jax.checkpoint(scoped("block", lambda x: 3 * checkpoint_name(jnp.sin(x), "kept") ** 2), policy=policy)
    tapped = jaxtap.grad_with_taps(loss, where=lambda site: site.kind == "tag")
    assert_close(dict(tapped(1.0)[1].adjoints), {"block/kept": 6 * np.sin(1)})
    assert str(jax.make_jaxpr(tapped)(1.0)).count(" sin ") == str(jax.make_jaxpr(jax.grad(loss))(1.0)).count(" sin ")


def test_ops_are_primitives_and_jitted_functions():
    @jax.jit
    def shifted(x):
        return x + 1

    fn = lambda x: jax.nn.softmax(shifted(jnp.tanh(Mlp().apply(MLP, x))))
    y, taps = jaxtap.transform(fn, where=["@shifted", "@softmax", "Mlp/@tanh"])(X)
    hidden = jnp.tanh(dense(MLP["params"]["hidden"], X))
    assert_close(
        dict(taps.intermediates), {"Mlp/@tanh": hidden, "@shifted": jnp.tanh(Mlp().apply(MLP, X)) + 1, "@softmax": y}
    )


def test_a_site_describes_itself_and_the_list_prints_as_a_table():
    line = inspect.currentframe().f_lineno + 1
    fn = lambda x: tap(Mlp().apply(MLP, x), "end")
    found = jaxtap.sites(fn)(jax.ShapeDtypeStruct((7, 3), jnp.float32))
    assert [(site.path, site.kind, site.module_type, site.shape) for site in found] == [
        ("Mlp/hidden", "module", nn.Dense, (7, 5)),
        ("Mlp/out", "module", nn.Dense, (7, 3)),
        ("Mlp", "module", Mlp, (7, 3)),
        ("end", "tag", None, (7, 3)),
    ]
    assert f"test_paths.py:{line}" in found[-1].source
    assert "models.py" in found[0].source
    assert any("Mlp/hidden" in row and "Dense" in row for row in str(found).splitlines())


def test_listing_sites_runs_nothing():
    ran = []
    assert paths(lambda x: tap(jax.debug.callback(ran.append, x) or x, "x"), X) == ["x"]
    jax.effects_barrier()
    assert ran == []


def test_a_tag_that_is_evaluated_at_compile_time_is_captured():
    def fn(x):
        with jax.ensure_compile_time_eval():
            table = tap(jnp.arange(3.0), "table")
        return tap(x * table, "y")

    _, taps = jaxtap.transform(fn)(X)
    assert taps.intermediates["table"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("base", [nn.Module, nnx.Module], ids=["linen", "nnx"])
def test_a_module_that_calls_itself_is_a_site_at_each_level(base):
    class Tree(base):
        def __call__(self, x, depth=2):
            return 2 * (self(x, depth - 1) if depth else x)

    fn = Tree() if base is nnx.Module else lambda x: Tree().apply({}, x)
    found = jaxtap.transform(fn)(jnp.float32(1))[1].intermediates
    assert list(found.items()) == [("Tree/Tree/Tree", 2), ("Tree/Tree", 4), ("Tree", 8)]


def test_arrays_in_an_object_that_is_no_pytree_are_reported():
    class Head(nnx.Module):
        def __call__(self, x):
            return types.SimpleNamespace(mean=2 * x)

    with pytest.warns(jaxtap.JaxtapWarning, match="Head"):
        y, taps = jaxtap.transform(lambda x: tap(Head()(x).mean, "y"))(X)
    assert_close(y, 2 * X)
    assert "SimpleNamespace" in taps.skipped["Head"]["intermediates"]


def test_a_key_with_a_dot_is_one_component():
    class Net(nnx.Module):
        def __init__(self):
            self.by_rate = nnx.Dict({"0.1": nnx.Sequential(nnx.Linear(3, 1, rngs=nnx.Rngs(0)))})

        def __call__(self, x):
            return self.by_rate["0.1"](x)

    assert [site.path for site in jaxtap.sites(Net())(ONE_THREE_TWO)] == [
        "Net/by_rate/0.1/layers/0",
        "Net/by_rate/0.1",
        "Net",
    ]
