"""Plain Python functions and ops as sites."""

import contextlib
import cProfile
import dataclasses
import functools
import pstats
import re
import sys
import threading
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from models import XS, W, X, assert_close, assert_taps, energy, zeros_added

import jaxtap

EVERYTHING = ["intermediates", "inputs", "adjoints", "input_adjoints"]

gradients = pytest.mark.parametrize(
    "gradient",
    [jaxtap.grad_with_taps, lambda f, **options: jaxtap.transform(jax.jit(jax.grad(f)), **options)],
    ids=["gradient_call", "inner_grad"],
)


def paths(fn, where, *args):
    return [site.path for site in jaxtap.sites(fn, where=where)(*args)]


def project(x):
    return jnp.tanh(x @ W)


def logged(fn):
    return functools.wraps(fn)(lambda *args: fn(*args))


def with_vjp(fn):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda x: (custom(x), x), lambda x, g: jax.vjp(lambda x: jnp.tanh(x @ W), x)[1](g))
    return custom


def with_jvp(fn):
    custom = jax.custom_jvp(fn)
    custom.defjvp(lambda primals, tangents: jax.jvp(fn, primals, tangents))
    return custom


class Holder:
    def project(self, x):
        return jnp.tanh(x @ W)


decorated = pytest.mark.parametrize(
    "fn",
    [
        project,
        logged(project),
        functools.partial(project),
        jax.jit(project),
        jax.jit(project, inline=True),
        jax.checkpoint(project),
        jax.vmap(project),
        with_vjp(project),
        with_jvp(jax.jit(project)),
        Holder().project,
    ],
    ids=["plain", "wraps", "partial", "jit", "inline", "remat", "vmap", "custom_vjp", "custom_jvp", "method"],
)


@gradients
@decorated
def test_values_inputs_and_their_adjoints_however_a_function_is_decorated(gradient, fn):
    def probed(probe):
        first = probe("out", jnp.tanh(probe("in", X) @ W))
        return energy(probe("out", jnp.tanh(probe("in", first) @ W)) + first)

    def loss(x):
        first = fn(x)
        return energy(fn(first) + first)

    fn(X)  # A cached trace must not hide the call.
    _, taps = gradient(loss, where="project()", capture=EVERYTHING)(X)
    values, adjoints = zeros_added(probed)
    for attribute, expected in zip(
        EVERYTHING, [values["out"], values["in"], adjoints["out"], adjoints["in"]], strict=True
    ):
        assert_close(dict(getattr(taps, attribute)), {"project()#0": expected[0], "project()#1": expected[1]})


@gradients
def test_a_call_in_a_loop_has_a_row_for_each_step(gradient):
    loss = lambda x: energy(jax.lax.scan(lambda h, _: (project(h), None), x, length=3)[0])
    probed = lambda probe: energy(functools.reduce(lambda h, _: probe("project()", jnp.tanh(h @ W)), range(3), X))
    assert_taps(gradient(loss, where="project()")(X)[1], zeros_added(probed))


def power(x, n):
    return 1 * x if n == 1 else x * power(x, n - 1)


def test_recursive_calls_are_numbered_in_call_order():
    _, taps = jaxtap.grad_with_taps(lambda x: power(x, 3), where="power()")(2.0)
    assert {path: float(value) for path, value in taps.intermediates.items()} == {
        "power()#2": 2,
        "power()#1": 4,
        "power()#0": 8,
    }
    assert [float(adjoint) for adjoint in taps.adjoints.values()] == [4, 2, 1]


def mix(first, /, scale, *rest, label="", last, **named):
    closure = lambda: first  # Makes the argument a cell.
    return scale * (closure() + sum(rest)) + last * named["bias"]["b"]


def test_inputs_are_the_arguments_with_arrays_in_signature_order_and_take_edits():
    a, b, c, d = XS
    fn = lambda: mix(a, 2, b, bias={"b": d}, label="x", last=c)
    assert_close(jaxtap.transform(fn, where="mix()", capture="inputs")()[1].inputs["mix()"], (a, b, c, {"b": d}))
    negated = jaxtap.patch(fn, inputs={"mix()": lambda inputs: jax.tree.map(jnp.negative, inputs)})
    assert_close(negated(), -2 * (a + b) + c * d)


def skip(x):
    return x


def test_a_function_that_returns_its_argument_is_told_from_the_callers_own():
    loss = lambda x: (x + 3 * skip(x)).sum()
    assert_close(jaxtap.grad_with_taps(loss, where="skip()")(X)[1].adjoints["skip()"], np.full(X.shape, 3))
    assert_close(jaxtap.patch(loss, intermediates={"skip()": jnp.zeros_like})(X), X.sum())


def test_a_result_that_others_hold_too_has_a_value_and_refuses_the_rest():
    def loss(x):
        def recall():
            return 2 * x, x

        return (x + sum(recall())).sum()

    _, taps = jaxtap.grad_with_taps(loss, where="recall()")(X)
    assert_close((taps.intermediates["recall()"], taps.adjoints["recall()"]), ((2 * X, X), (np.ones(X.shape), None)))
    assert "leaves [1] are arrays that come twice" in taps.skipped["recall()"]["adjoints"]
    with pytest.raises(ValueError, match=r"'recall\(\)'.*other code holds too.*jaxtap.tap"):
        jaxtap.patch(loss, intermediates={"recall()": lambda pair: pair})(X)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Cache:
    last: jax.Array


WATCHING = {
    "values": lambda f, where: lambda x: jaxtap.transform(f, where=where, capture="intermediates")(x)[0],
    "inputs": lambda f, where: lambda x: jaxtap.transform(f, where=where, capture="inputs")(x)[0],
    "adjoints": lambda f, where: lambda x: jaxtap.value_and_grad_with_taps(f, where=where)(x)[0][0],
    "edit": lambda f, where: jaxtap.patch(f, intermediates={where: lambda value: value}),
}


@pytest.mark.parametrize("watch", WATCHING.values(), ids=WATCHING)
def test_a_watched_function_gets_its_arguments_as_they_are(watch):
    masks = {}

    def work(cache, query, key, masked, rows, table):
        cache.last = cache.last + query
        return (2 if query is key else 3) * masks.get(id(masked), 0) * query[rows] * np.cos(table)

    def fn(x):
        cache, masked = Cache(x), 2 * x
        masks[id(masked)] = 5
        weakref.finalize(masked, masks.pop, id(masked), None)  # As Keras keeps an array's mask.
        return work(cache, x, x, masked, np.array([True, False]), np.ones(3)).sum() + cache.last.sum()

    assert_close(jax.jit(watch(fn, "work()"))(X), fn(X))


def test_inputs_in_a_container_have_adjoints_and_edits_at_the_call_alone():
    def scaled(cache):
        return 3 * cache.last

    loss = lambda x: (scaled(Cache(x)) + x).sum()
    _, taps = jaxtap.grad_with_taps(loss, where="scaled()", capture="input_adjoints")(X)
    assert_close(taps.input_adjoints["scaled()"], Cache(np.full(X.shape, 3)))
    assert_close(jaxtap.patch(loss, inputs={"scaled()": lambda cache: Cache(0 * cache.last)})(X), X.sum())


def test_one_array_as_two_inputs_has_two_adjoints():
    def attend(query, key):
        return (query + 2 * key).sum()

    _, taps = jaxtap.grad_with_taps(lambda x: attend(x, x), where="attend()", capture="input_adjoints")(X)
    assert_close(taps.input_adjoints["attend()"], (np.ones(X.shape), np.full(X.shape, 2)))


def test_a_frozen_argument_that_is_returned_has_an_adjoint():
    _, taps = jaxtap.grad_with_taps(lambda w, x: (skip(x) * w).sum(), where="skip()")(X, XS[0])
    assert_close(taps.adjoints["skip()"], X)


@pytest.mark.parametrize("outer", [jaxtap.transform, jaxtap.grad_with_taps])
def test_the_value_of_a_scope_does_not_depend_on_the_calls_that_are_selected(outer):
    def first(x, unused):
        return 1 * x

    def fn(x):
        h = x + 1
        with jax.named_scope("scope"):
            y, unused, h = 2 * x, 3 * x, skip(h)
        return (first(y, unused) + h).sum()

    assert_close(outer(fn, where=["scope", "skip()", "first()"])(X)[1].intermediates["scope"], 2 * X)


@pytest.mark.parametrize("axes", [(None, 0), (1, 1)], ids=["shared", "own"])
def test_a_backward_rule_below_vmaps_sees_one_example(axes):
    def affine(w, x):
        return jnp.tanh(w * x)

    clip = lambda adjoints: jax.tree.map(lambda each: each / (1 + jnp.linalg.norm(each)), adjoints)
    by_hand = jax.custom_vjp(affine)
    by_hand.defvjp(lambda *args: jax.vjp(affine, *args), lambda pull, g: clip(pull(g)))
    loss = lambda fn: lambda w, xs: energy(jax.vmap(jax.vmap(fn, (None, 0)), axes)(w, xs))
    w = X[0] if axes[0] is None else X.T
    rule = lambda call, adjoint: (clip(call.pullback(adjoint)[0]), call.weights)
    found = jax.jit(jax.grad(jaxtap.patch(loss(affine), backward={"affine()": rule}), (0, 1)))(w, XS)
    assert_close(found, jax.jit(jax.grad(loss(by_hand), (0, 1)))(w, XS))


def test_a_backward_rule_below_a_vmap_inside_jax():
    q = XS[None]
    loss = lambda q: energy(jax.nn.dot_product_attention(q, q, q))
    frozen = jaxtap.patch(loss, intermediates={"softmax()": jax.lax.stop_gradient})
    ruled = jaxtap.patch(loss, backward={"softmax()": lambda call, adjoint: (None, None)})
    default = jaxtap.patch(loss, backward={"softmax()": lambda call, adjoint: call.pullback(adjoint)})
    assert_close(
        *(jax.jit(lambda q, fs=fs: [jax.grad(f)(q) for f in fs])(q) for fs in ([ruled, default], [frozen, loss]))
    )


@decorated
def test_edits_and_backward_rules_of_a_call(fn):
    y = jnp.tanh(X @ W)
    assert_close(jaxtap.patch(fn, intermediates={"project()": lambda y: 2 * y})(X), 2 * y)
    loss = lambda x: fn(x).sum()
    expected = jax.grad(loss)(X)
    assert_close(jax.grad(jaxtap.patch(loss, adjoints={"project()": lambda g: 3 * g}))(X), 3 * expected)
    rule = lambda call, g: (call.pullback(g)[0] + call.inputs * call.output, call.weights)
    assert_close(jax.grad(jaxtap.patch(loss, backward={"project()": rule}))(X), expected + X * y)


def test_calls_are_streamed_with_their_steps_and_adjoints():
    events = []
    loss = lambda x: jax.lax.scan(lambda h, _: (power(h, 1) * 2, None), x, length=2)[0]
    jax.grad(jaxtap.stream(loss, events.append, where="power()"))(1.0)
    jax.effects_barrier()
    found = {(event.kind, *event.step): float(event.value) for event in events}
    assert found == {("intermediates", 0): 1, ("intermediates", 1): 2, ("adjoints", 0): 4, ("adjoints", 1): 2}


@gradients
@pytest.mark.parametrize("name", ["gelu", "relu", "sigmoid", "softmax", "softplus"])
def test_a_function_of_jax_by_its_name(gradient, name):
    activation = getattr(jax.nn, name)
    _, taps = gradient(lambda x: energy(activation(activation(x))), where=f"{name}()")(X)
    answer = zeros_added(lambda probe: energy(probe(f"{name}()#1", activation(probe(f"{name}()#0", activation(X))))))
    assert len(taps.intermediates) == 2
    assert_taps(taps, answer)


class LinenNet(nn.Module):
    def helper(self, x):
        return project(nn.Dense(3, name="dense")(x))

    @nn.compact
    def __call__(self, x):
        return nn.gelu(self.helper(x))


class NnxNet(nnx.Module):
    def describe(self):
        return "no array"

    def helper(self, x):
        return project(x)

    def encode(self, x):
        self.describe()
        return nnx.gelu(self.helper(x))


def test_a_wildcard_leaves_out_libraries_and_entry_methods_and_calls_add_nothing_to_paths():
    variables = jax.eval_shape(LinenNet().init, jax.random.key(0), X)
    assert paths(LinenNet().apply, ["*()", nn.Dense], variables, X) == [
        "LinenNet/dense",
        "LinenNet/project()",
        "LinenNet/helper()",
    ]
    assert paths(NnxNet().encode, "*()", X) == ["NnxNet.encode/project()", "NnxNet.encode/helper()"]
    assert paths(NnxNet().encode, ["gelu()", "*()"], X)[-1] == "NnxNet.encode/gelu()"
    assert paths(NnxNet().encode, re.compile(r"/h\w+\(\)|gelu\(\)"), X) == [
        "NnxNet.encode/helper()",
        "NnxNet.encode/gelu()",
    ]
    assert paths(NnxNet().encode, None, X) == paths(NnxNet().encode, "**", X) == ["NnxNet.encode"]


def test_a_wildcard_leaves_out_what_jax_calls_for_an_einsum():
    assert paths(lambda x: project(jnp.einsum("ij,ij->ij", x, x)), "*()", X) == ["project()"]


def test_a_function_has_one_path_whether_or_not_a_librarys_namesake_is_seen():
    def gelu(x):
        return 2 * x

    fn = lambda x: gelu(jax.nn.gelu(x))
    assert paths(fn, "*()", X) == ["gelu()"]
    _, taps = jaxtap.transform(fn, where="gelu()")(X)
    assert_close(dict(taps.intermediates), {"gelu()#1": jax.nn.gelu(X), "gelu()": 2 * jax.nn.gelu(X)})


def test_a_call_that_raises_or_yields_is_no_site():
    def attempt(x, fails):
        if fails:
            raise KeyError
        return 2 * x

    def rows(x):
        yield from x

    def fn(x):
        try:
            return attempt(x, True)
        except KeyError:
            return jaxtap.tap(attempt(sum(rows(x)), False), "after")

    assert paths(fn, ["*()", "after"], X) == ["attempt()", "after", "fn()"]


def test_a_jitted_step_that_was_listed_before_still_shows_its_calls_and_ops():
    step = jax.jit(jax.grad(lambda x: project(x).sum()))
    assert paths(step, None, X) == []
    assert (paths(step, "project()", X), paths(step, "@tanh", X)) == (["project()"], ["@tanh"])


def test_a_program_that_asks_for_no_call_runs_without_a_profile_function():
    seen = []
    jaxtap.transform(lambda x: seen.append((sys.getprofile(), sys.gettrace())) or jaxtap.tap(x, "x"))(X)
    assert seen == [(sys.getprofile(), sys.gettrace())]


@pytest.mark.parametrize(("install", "installed"), [(sys.setprofile, sys.getprofile), (sys.settrace, sys.gettrace)])
@pytest.mark.parametrize("fails", [False, True])
def test_a_profiler_or_debugger_keeps_seeing_calls_and_stays(install, installed, fails):
    seen, before = [], installed()

    def watch(frame, event, _):
        if frame.f_code is project.__code__:
            seen.append(event)
            return watch
        return None

    tapped = jaxtap.transform(lambda x: project(x)[5, 5, 5] if fails else project(x), where="project()")
    install(watch)
    try:
        with pytest.raises(IndexError) if fails else contextlib.nullcontext():
            found = tapped(X)
        assert installed() is watch
    finally:
        install(before)
    assert fails or list(found[1].intermediates) == ["project()"]
    assert (seen[0], seen[-1]) == ("call", "return")


def test_cprofile_counts_the_calls_that_jaxtap_watches():
    def twice():
        return jaxtap.transform(project, where="project()", capture="inputs")(X), project(X)

    profile = cProfile.Profile()
    (_, taps), _ = profile.runcall(twice)
    assert_close(taps.inputs["project()"], X)
    assert [entry[0] for key, entry in pstats.Stats(profile).stats.items() if key[2] == "project"] == [2]


def test_a_function_that_removes_the_profile_function_is_an_error():
    with pytest.raises(RuntimeError, match="Start the profiler outside"):
        jaxtap.transform(lambda x: (project(x), sys.setprofile(None), project(x)), where="project()")(X)


def test_calls_on_another_thread_are_not_seen():
    def fn(x):
        thread = threading.Thread(target=project, args=(X,))
        thread.start()
        thread.join()
        return project(x)

    assert paths(fn, "project()", X) == ["project()"]


@gradients
def test_an_op_has_inputs_and_their_adjoints(gradient):
    _, taps = gradient(lambda x: energy(x @ W + x), where="@dot_general", capture=EVERYTHING)(X)
    values, adjoints = zeros_added(lambda probe: energy(jnp.matmul(*probe("in", (X, W))) + X))
    assert_close(taps.inputs["@dot_general"], values["in"])
    assert_close(taps.input_adjoints["@dot_general"][0], adjoints["in"][0])


@pytest.mark.parametrize("op", ["relu", "tanh", "softmax", "silu"])
def test_an_op_takes_an_input_edit_and_a_backward_rule(op):
    fn = getattr(jax.nn, op)
    assert_close(jaxtap.patch(fn, inputs={f"@{op}": jnp.negative})(X), fn(-X))
    rule = lambda call, adjoint: (adjoint * call.inputs + call.output, call.weights)
    assert_close(jax.grad(jaxtap.patch(lambda x: 2 * fn(x).sum(), backward={f"@{op}": rule}))(X), 2 * X + fn(X))


@gradients
@pytest.mark.parametrize("has_rule", [False, True])
def test_a_masked_softmax_is_what_the_call_returned(gradient, has_rule):
    mask, before = np.array([[True, False, True], [False] * 3]), jax.config.jax_softmax_custom_jvp
    softmax = lambda x: jax.nn.softmax(x, where=mask)
    jax.config.update("jax_softmax_custom_jvp", has_rule)
    try:
        _, taps = gradient(lambda x: energy(softmax(x)), where=["@softmax", "softmax()"], capture=EVERYTHING)(X)
    finally:
        jax.config.update("jax_softmax_custom_jvp", before)
    assert sorted(taps.intermediates) == ["@softmax", "softmax()"]
    for path in taps.intermediates:
        assert_close((taps.intermediates[path], taps.inputs[path][:2]), (softmax(X), (X, mask)))
        assert_close(taps.adjoints[path], jax.grad(energy)(softmax(X)))


@pytest.mark.parametrize(
    ("where", "meant"),
    [
        ("softmax", "'softmax()' or '@softmax'"),
        ("@gelu", "'gelu()'"),
        ("porject()", "'project()'"),
        ("tanh", "'@tanh'"),
        ("jax.nn.GELU", "'gelu()'"),
        ("@dot", "'@dot_general'"),
    ],
)
def test_a_pattern_that_matches_nothing_suggests_an_op_or_a_call(where, meant):
    with pytest.raises(jaxtap.NoMatchError, match=f"Did you mean [^?]*{re.escape(meant)}"):
        jaxtap.transform(jax.grad(lambda x: jax.nn.softmax(jax.nn.gelu(project(x)))[0, 0]), where=where)(X)


def test_a_vmap_inside_jax_hides_nothing():
    attention, x = (
        nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0)),
        jnp.sin(jnp.arange(24.0)).reshape(2, 3, 4),
    )
    logits = jnp.einsum("bqhd,bkhd->bhqk", attention.query(x), attention.key(x)) / 2**0.5
    _, taps = nnx.jit(jaxtap.transform(nnx.grad(lambda attention: energy(attention(x))), where="@softmax"))(attention)
    assert_close(np.squeeze(taps.intermediates["@softmax"]), jax.nn.softmax(logits))


def test_the_ops_within_a_function_of_jax_stay_hidden_below_its_own_vmap():
    fn = lambda x: jnp.linalg.solve(jnp.stack([W, W]), x[..., None])
    assert [site.path for site in jaxtap.sites(fn, where="@*")(X)][-1:] == ["@solve"]
    assert not [site.path for site in jaxtap.sites(fn, where="@*")(X) if "lu" in site.path.split("@")[-1][:2]]


def test_nested_wrappers_see_each_call_once():
    def double(x):
        return 2 * x

    inner = jaxtap.transform(jax.vmap(lambda x: double(x)), where="double()")
    (_, inner_taps), outer_taps = jaxtap.transform(inner, where="double()")(np.float32([1, 2]))
    for taps in (inner_taps, outer_taps):
        assert {path: value.tolist() for path, value in taps.intermediates.items()} == {"double()": [2, 4]}


def test_a_numpy_batch_may_meet_a_custom_function_under_vmap():
    rectify = jax.vmap(lambda x: jaxtap.tap(jax.nn.relu(x), "y"))
    assert jaxtap.transform(rectify)(np.float32([-1, 2]))[1].intermediates["y"].tolist() == [0, 2]


@gradients
def test_ops_are_found_in_a_shard_map_that_is_not_jitted(gradient):
    mesh = jax.make_mesh((1,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(jax.lax.sin, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    _, taps = gradient(lambda x: 3 * mapped(x).sum(), where=["@sin", "@shard_map"])(X)
    assert_close(dict(taps.intermediates), {"@sin": np.sin(X)[None], "@shard_map": np.sin(X)})
    assert_close(dict(taps.adjoints), {"@sin": np.full((1, *X.shape), 3.0), "@shard_map": np.full(X.shape, 3.0)})


def test_all_ops_are_found_in_a_function_that_makes_a_ref():
    _, taps = jaxtap.transform(lambda x: jax.lax.sin(jax.new_ref(x)[...]), where="@*")(X)
    assert_close(dict(taps.intermediates), {"@get": X, "@sin": np.sin(X)})
