"""What a stream sends under a transformation outside it, and what it says of the events that it cannot send."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flags import upgraded_jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from models import assert_close

import jaxtap
from jaxtap import JaxtapWarning, tap

V = np.float32([1, 2, 3])


def sent(events, kind="adjoints"):
    jax.effects_barrier()
    as_list = lambda leaf: np.asarray(leaf).tolist()
    return [(event.path, jax.tree.map(as_list, event.value)) for event in events if event.kind == kind]


def square(x):
    return tap(3 * x, "y") ** 2


ASKING = {"capture": {"capture": "adjoints"}, "reducer": {"reduce": lambda value, adjoint: value * adjoint}}


@pytest.mark.parametrize(("asking", "expected"), [("capture", 6), ("reducer", 18)])
def test_one_trace_warns_without_a_gradient_and_sends_with_one(asking, expected):
    events = []
    streamed = jax.jit(jaxtap.stream(square, events.append, **ASKING[asking]))
    with pytest.warns(JaxtapWarning, match="(?s)lacks 'adjoints'.*'y': no gradient is taken.*jax.grad of the streamed"):
        assert streamed(1.0) == 9
    assert jax.grad(streamed)(1.0) == 18
    assert sent(events) == [("y", expected)]


@pytest.mark.parametrize("around", [lambda fn: fn, jax.vmap, lambda fn: lambda xs: lax.map(fn, xs)])
def test_adjoints_that_are_named_and_never_computed_cost_a_warning(around):
    with pytest.warns(JaxtapWarning, match="'y': no gradient is taken"):
        assert_close(around(jaxtap.stream(square, capture="adjoints"))(V), 9 * V**2)


@pytest.mark.parametrize("side", ["inside", "outside"])
def test_the_adjoint_of_a_frozen_site_costs_a_warning(side):
    def loss(w, x):
        return square(w) * tap(x.astype(np.float32), "data") + tap(lax.stop_gradient(w), "stopped")

    events = []
    stream = lambda fn: jax.jit(jaxtap.stream(fn, events.append))
    with pytest.warns(JaxtapWarning, match="(?s)lacks 'adjoints'.* 2 selected.*'data', 'stopped': .*grad_with_taps"):
        (stream(jax.grad(loss)) if side == "inside" else jax.grad(stream(loss)))(1.0, 2)
    assert sent(events) == [("y", 12)]


ignoring = jax.custom_vjp(jnp.multiply)
ignoring.defvjp(lambda x, y: (x * y, y), lambda y, g: (g * y, None))
UNUSED = {
    "stopped": lambda x: (square(x) + lax.stop_gradient(tap(x, "unused")), ()),
    "auxiliary": lambda x: (square(x), tap(x, "unused")),
    "floored": lambda x: (square(x) * jnp.floor(tap(x, "unused")), ()),
    "of a floor": lambda x: (square(x) * tap(jnp.floor(x), "unused"), ()),
    "ignored by a rule": lambda x: (ignoring(square(x), tap(x, "unused")), ()),
    "in a remat": lambda x: (square(x), jax.checkpoint(lambda x: tap(x, "unused"))(x)),
}


@pytest.mark.parametrize("side", ["inside", "outside"])
@pytest.mark.parametrize("case", UNUSED)
def test_the_adjoint_of_an_unused_site_costs_one_warning(side, case):
    events = []
    stream, grad = lambda fn: jaxtap.stream(fn, events.append), lambda fn: jax.grad(fn, has_aux=True)
    with pytest.warns(JaxtapWarning, match="lacks 'adjoints'.* 1 selected.*\n  'unused': .*grad_with_taps") as caught:
        gradient, _ = (stream(grad(UNUSED[case])) if side == "inside" else grad(stream(UNUSED[case])))(1.0)
    assert (gradient, sent(events), len(caught)) == (18, [("y", 6)], 1)


def test_a_gradient_that_stops_outside_the_stream_costs_a_warning_and_one_that_passes_none():
    events = []
    streamed = jax.jit(jaxtap.stream(square, events.append))
    with pytest.warns(JaxtapWarning, match="'y': the differentiated result does not depend on it"):
        assert jax.grad(lambda x: x * lax.stop_gradient(streamed(x)))(1.0) == 9
    assert jax.grad(streamed)(1.0) == 18
    assert sent(events) == [("y", 6)]


def test_an_unused_site_brings_no_nan_into_the_gradient():
    roots = lambda x: lax.scan(lambda h, _: (jnp.sqrt(h), None), x, length=2)[0]
    streamed = jaxtap.stream(lambda x: (3 * x, tap(roots(x), "unused")), id, where="unused")
    with pytest.warns(JaxtapWarning, match="'unused'"):
        assert jax.jit(jax.grad(streamed, has_aux=True))(0.0) == (3, 0)


@pytest.mark.parametrize("side", ["inside", "outside"])
def test_an_unused_metric_costs_a_warning_only_if_it_is_asked_for(side):
    loss = lambda w: w * lax.stop_gradient(jax.named_scope("metric")(jnp.sin)(w))
    streamed_gradient(side, loss).lower(1.0)
    with pytest.warns(JaxtapWarning, match="lacks 'adjoints'.*\n  'metric'"):
        streamed_gradient(side, loss, capture=("intermediates", "adjoints")).lower(1.0)


class Positions(eqx.Module):
    def __call__(self):
        return jnp.sin(V)


class Scale(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return self.weight * x


def streamed_gradient(side, loss, **options):
    stream = lambda fn: jaxtap.stream(fn, id, **options)
    return jax.jit(stream(jax.grad(loss)) if side == "inside" else jax.grad(stream(loss)))


@pytest.mark.parametrize("side", ["inside", "outside"])
def test_a_constant_without_weights_costs_a_warning_only_if_it_is_asked_for(side):
    def loss(w):
        step = lambda carry, _: ((w * carry[0], carry[1] + 1), None)
        return lax.scan(step, (Positions()(), 0.0), length=2)[0][0].sum()

    streamed_gradient(side, loss).lower(1.0)
    for options in ({"where": "Positions"}, {"capture": ("intermediates", "adjoints")}):
        with pytest.warns(JaxtapWarning, match="lacks 'adjoints'.*\n  'Positions'"):
            streamed_gradient(side, loss, **options).lower(1.0)


@pytest.mark.parametrize("side", ["inside", "outside"])
def test_a_frozen_layer_costs_one_warning(side):
    frozen = Scale(jnp.float32(2))
    with pytest.warns(JaxtapWarning, match="1 selected site.*\n  'Scale'") as caught:
        streamed_gradient(side, lambda w: w * frozen(Positions()()).sum()).lower(1.0)
    assert len(caught) == 1


def test_an_adjoint_that_comes_from_a_rules_second_run_costs_no_warning():
    layer, events = Scale(jnp.float32(2)), []
    rerun = jax.custom_vjp(lambda x: layer(x))
    rerun.defvjp(lambda x: (layer(x), x), lambda x, g: jax.vjp(lambda x: layer(x), x)[1](g))
    jaxtap.stream(jax.grad(lambda x: 3 * rerun(x)), events.append)(1.0)
    assert [value for _, value in sent(events)] == [3]


def test_the_carry_of_a_scan_outside_is_not_taken_for_frozen():
    events = []
    cell = jaxtap.stream(lambda w, h: w * tap(2 * h, "doubled"), events.append)
    jax.grad(lambda w: lax.scan(lambda h, _: (cell(w, h), None), 1.0, length=2)[0])(3.0)
    assert sent(events) == [("doubled", 3), ("doubled", 18)]


spike = jax.custom_jvp(lambda x: (x > 0).astype(np.float32))
spike.defjvp(lambda primals, tangents: (spike(*primals), tangents[0]))


@pytest.mark.parametrize("before", [lambda x: jax.new_ref(x)[...], spike], ids=["ref", "surrogate"])
def test_a_site_that_a_tangent_reaches_in_a_roundabout_way_is_not_taken_for_frozen(before):
    events = []
    jax.grad(jaxtap.stream(lambda x: square(before(x)), events.append))(jnp.float32(1))
    assert sent(events) == [("y", 6)]


@pytest.mark.parametrize("case", ["bare", "symbolic zeros", "shard_map"])
def test_a_site_that_a_jvp_rule_freezes_costs_a_warning(case):
    events, runs, pair = [], [], jax.custom_jvp(lambda x: (x, 2 * x))

    def rule(primals, tangents):
        runs.append(case)
        zeros = SymbolicZero(jax.typeof(*tangents)) if case == "symbolic zeros" else jnp.zeros_like(*tangents)
        return (*primals, 2 * primals[0]), (zeros, 2 * tangents[0])

    def loss(x):
        frozen, moving = pair(x)
        return tap(frozen, "frozen") * tap(moving, "moving")

    pair.defjvp(rule, symbolic_zeros=case == "symbolic zeros")
    if case == "shard_map":
        mesh = jax.sharding.Mesh(jax.devices()[:1], "i")
        loss = jax.shard_map(loss, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    streamed = jaxtap.stream(lambda x: loss(x).sum(), events.append)
    with pytest.warns(JaxtapWarning, match="1 selected.*\n  'frozen': it does not depend on what is differentiated"):
        assert jax.jit(jax.grad(streamed))(V).tolist() == [2, 4, 6]
    assert (sent(events), len(runs)) == ([("moving", [1, 2, 3])], 1)


def test_a_stream_that_awaits_a_gradient_keeps_its_functions_donation():
    events, x = [], jnp.ones(3)
    assert_close(jaxtap.stream(jax.jit(lambda x: tap(2 * x, "y"), donate_argnums=0), events.append)(x), 2 * np.ones(3))
    assert x.is_deleted()


def with_rules(function=lambda x: x, forward=lambda x: x, backward=lambda g: g):
    def layer(x):
        return function(2 * x)

    custom = jax.custom_vjp(layer)
    custom.defvjp(lambda x: (forward(layer(x)), None), lambda _, g: (backward(2 * g),))
    return lambda x: square(custom(x))


def inner(x):
    return tap(x, "inner")


class Inner(eqx.Module):
    def __call__(self, x):
        return 1 * x


def test_an_adjoint_that_a_rule_bypasses_costs_a_warning_only_under_a_gradient():
    events = []
    streamed = jax.jit(jaxtap.stream(with_rules(function=inner), events.append))
    streamed(1.0)
    with pytest.warns(JaxtapWarning, match="'inner': a custom derivative rule bypasses it"):
        assert jax.grad(streamed)(1.0) == 72
    assert sorted(sent(events, "intermediates")) == [("inner", 2), ("inner", 2), ("y", 6), ("y", 6)]


@pytest.mark.parametrize(
    ("rules", "name", "flags"),
    [
        ({"forward": inner}, "inner", contextlib.nullcontext),
        ({"backward": inner}, "inner", upgraded_jax),
        ({"backward": jax.named_scope("y")(jnp.abs)}, "y", contextlib.nullcontext),
        ({"backward": lambda g: Inner()(g)}, "Inner", contextlib.nullcontext),
    ],
)
def test_a_site_in_a_rule_that_runs_after_the_stream_costs_a_warning(rules, name, flags):
    events = []
    with flags():
        streamed = jax.jit(jaxtap.stream(with_rules(**rules), events.append))
        jax.eval_shape(streamed, 1.0)  # So the trace is made before any gradient is in sight.
        with pytest.warns(JaxtapWarning, match=f"for '{name}' in the derivative rule of 'layer'.*Take it inside"):
            assert jax.grad(streamed)(1.0) == 72
    assert sent(events) == [("y", 12)]


def test_a_site_in_a_jvp_rule_costs_a_warning_only_if_it_is_selected():
    doubled = jax.custom_jvp(lambda x: 2 * x)
    doubled.defjvp(lambda primals, tangents: (doubled(*primals), tap(primals[0], "slope") * tangents[0]))
    loss = jax.jit(lambda x: square(doubled(x)))
    assert jax.grad(jaxtap.stream(loss, id, where="y"))(5.0) == 900
    with pytest.warns(JaxtapWarning, match="for 'slope' in the derivative rule"):
        assert jax.grad(jaxtap.stream(loss, id, where="*"))(5.0) == 900


def test_a_gradient_outside_leaves_the_adjoints_of_the_functions_own():
    events = []
    penalized = lambda x: square(x) + jax.grad(lambda x: tap(x, "x") ** 3)(x)
    assert jax.grad(jaxtap.stream(penalized, events.append))(2.0) == 48
    assert sorted(sent(events)) == [("x", 12), ("y", 12)]


def bijector(scale, x):
    y, shared, _ = tap((x * scale, scale**2, x + 1), "out")
    return y + shared


@pytest.mark.parametrize("around", [lambda fn: fn, jax.jit], ids=["bare", "jit"])
def test_the_adjoint_of_a_shared_leaf_is_one_sum_under_a_gradient_of_a_vmap(around):
    events = []
    batched = jax.vmap(around(jaxtap.stream(bijector, events.append)), (None, 0))
    jax.grad(lambda scale, xs: V @ batched(scale, xs), (0, 1))(2.0, V)
    assert sent(events) == [("out", ([1, 2, 3], 6, [0, 0, 0]))]


def test_an_adjoint_that_is_the_same_in_all_lanes_has_the_lanes_of_its_value():
    events = []
    jax.vmap(jax.grad(jaxtap.stream(bijector, events.append), (0, 1)), (None, 0))(2.0, V)
    assert sent(events) == [("out", ([1, 1, 1], 1, [0, 0, 0]))]


@pytest.mark.parametrize("flags", [contextlib.nullcontext, upgraded_jax])
def test_a_remat_outside_repeats_no_event(flags):
    events, loss = [], lambda x: lax.scan(lambda h, _: (square(h), None), x, length=2)[0]
    with flags():
        streamed = jaxtap.stream(loss, events.append, where="y", capture=("intermediates", "adjoints"))
        jax.jit(jax.grad(jax.checkpoint(streamed)))(1.0)
    assert (sent(events, "intermediates"), sent(events)) == ([("y", 3), ("y", 27)], [("y", 54), ("y", 972)])


def test_another_where_traces_a_jitted_function_no_second_time():
    traces, events = [], []

    @jax.jit
    def twice(x):
        traces.append(x.shape)
        return jaxtap.tap(2 * jaxtap.tap(jax.nn.relu(x), "first"), "second")

    for where in ("first", "second"):
        jaxtap.stream(twice, events.append, where=where)(3.0)
    jax.effects_barrier()
    assert [(event.path, event.value) for event in events] == [("first", 3), ("second", 6)]
    assert len(traces) == 1
