"""Calling a wrapper again is never stale, compiles nothing new, and keeps nothing for ever."""

import gc
import itertools
import weakref

import cloudpickle
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import first_devices
from flax import nnx
from jax._src import util
from jax.extend.core import JaxprEqn, Primitive, jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from models import checking_leaks

import jaxtap

X = np.array([1.0, -2.0, 3.0, 4.0], np.float32)


def net(x):
    hidden = jaxtap.tap(3 * x, "hidden")
    return jaxtap.tap(hidden - 1, "out").sum()


def rnn(weight, x):
    return jax.lax.scan(lambda h, _: (jaxtap.tap(jax.nn.relu(h * weight), "h"), None), x, length=2)[0].sum()


def counting(jit=jax.jit):
    """A jitted `net`, and a list that grows each time that it is traced."""
    traces = []
    return jit(lambda x: (traces.append(1), net(x))[1]), traces


@pytest.fixture
def compilations(caplog):
    def count(call):
        caplog.clear()
        with jax.log_compiles():
            call()
        return sum(record.getMessage().startswith("Compiling") for record in caplog.records)

    assert count(lambda: jax.jit(lambda x: x * 0.123)(X)) == 1
    return count


def test_a_reducer_reads_the_weights_of_this_call():
    lens = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    tapped = jaxtap.transform(jax.jit(net), where="hidden", reduce=lambda hidden: lens(hidden))
    for _ in range(3):
        np.testing.assert_allclose(tapped(X)[1].intermediates["hidden"], lens(3 * X), rtol=1e-6)
        lens.kernel[...] += 1


def test_an_edit_may_change_its_numbers_its_arrays_and_its_operations():
    state = {}
    patched = jaxtap.patch(jax.jit(net), intermediates={"hidden": lambda h: state["op"](h, state["by"])})
    for op, by in [(jnp.add, 1.0), (jnp.add, 2.0), (jnp.multiply, 2.0), (jnp.add, X), (jnp.add, -X), (jnp.add, 1.0)]:
        state.update(op=op, by=by)
        assert patched(X) == (op(3 * X, by) - 1).sum()


def test_an_array_that_is_changed_in_place_is_read_again():
    direction = np.zeros(4, np.float32)
    patched = jaxtap.patch(jax.jit(net), intermediates={"hidden": lambda h: h + direction})
    assert patched(X) == 14
    direction += 1
    assert patched(X) == 18


def test_a_number_within_a_jit_in_an_edit_is_not_stale():
    model = jax.jit(net)
    for scale in (2.0, 5.0):
        edit = jax.jit(lambda h, scale=scale: scale * h)
        assert jaxtap.patch(model, intermediates={"hidden": edit})(X) == 18 * scale - 4


def test_replacements_and_gradient_edits_are_those_of_this_call():
    model = jax.jit(net)
    for scale in (2.0, 5.0):
        assert jaxtap.patch(model, intermediates={"hidden": scale * X})(X) == 6 * scale - 4
        edits = {"hidden": lambda g, scale=scale: scale * g}
        np.testing.assert_array_equal(jax.grad(jaxtap.patch(model, adjoints=edits))(X), [3 * scale] * 4)


def test_an_option_with_a_state_runs_once_at_each_site_of_each_call():
    model, counter = jax.jit(net), itertools.count(1)
    tapped = jaxtap.transform(model, reduce=lambda value: value[0] * next(counter))
    assert dict(tapped(X)[1].intermediates) == {"hidden": 3 * 1, "out": 2 * 2}
    assert dict(tapped(X)[1].intermediates) == {"hidden": 3 * 3, "out": 2 * 4}
    for op, expected in [(jnp.add, 18 + 4 * 5 - 4), (jnp.multiply, 18 * 6 - 4), (jnp.add, 18 + 4 * 7 - 4)]:
        assert jaxtap.patch(model, intermediates={"hidden": lambda h, op=op: op(h, next(counter))})(X) == expected


def test_built_in_reducers_are_told_apart_by_their_names_and_arguments():
    model = jax.jit(net)
    for name, edges in [("a", [-9, 0, 20]), ("b", [-9, 0, 20]), ("b", [-9, 10, 20])]:
        taps = jaxtap.transform(model, where="hidden", reduce={name: jaxtap.histogram(edges)})(X)[1]
        np.testing.assert_array_equal(taps.intermediates["hidden"][name], np.histogram(3 * X, edges)[0])


def test_a_kept_program_warns_again_of_what_it_skips():
    model = jax.jit(lambda x: jax.lax.while_loop(lambda x: x < 3, lambda x: x + 1, x))
    for _ in range(2):
        with pytest.warns(jaxtap.JaxtapWarning, match="max_steps"):
            jaxtap.transform(model)(0.0)


def test_a_predicate_selects_anew():
    wanted = ["hidden"]
    tapped = jaxtap.transform(jax.jit(net), where=lambda site: site.path in wanted)
    assert list(tapped(X)[1].intermediates) == ["hidden"]
    wanted[0] = "out"
    assert list(tapped(X)[1].intermediates) == ["out"]


def test_when_reads_the_threshold_of_this_call():
    events, limit = [], [0.0]
    streamed = jaxtap.stream(jax.jit(net), events.append, where="hidden", when=lambda h: h.max() > limit[0])
    for limit[0], count in [(100.0, 0), (10.0, 1), (100.0, 1)]:
        streamed(X)
        jax.effects_barrier()
        assert len(events) == count


def test_two_streams_of_one_function_each_tell_their_own_listener():
    model, first, second = jax.jit(net), [], []
    jaxtap.stream(model, first.append, where="hidden")(X)
    jaxtap.stream(model, second.append, where="hidden")(2 * X)
    jax.effects_barrier()
    np.testing.assert_array_equal([event.value for event in first + second], [3 * X, 6 * X])


@pytest.mark.parametrize("clear", [lambda fn: fn.clear_cache(), lambda _: jax.clear_caches()])
def test_a_wrapper_sees_a_changed_global_exactly_when_jit_does(clear):
    scale = [1.0]
    model = jax.jit(lambda x: net(scale[0] * x))
    tapped = jaxtap.transform(model)
    assert tapped(X)[0] == model(X) == 14
    scale[0] = 2.0
    assert tapped(X)[0] == model(X) == 14
    clear(model)
    assert tapped(X)[0] == model(X) == 32


def test_a_wrapper_runs_on_the_devices_of_the_current_mesh():
    tapped = jaxtap.transform(jax.jit(net))
    for devices in (first_devices(2), first_devices(4)[2:]):
        with jax.set_mesh(Mesh(np.array(devices), ("data",))):
            result, taps = tapped(jax.device_put(X, P("data")))
        assert result == 14
        assert taps.intermediates["hidden"].devices() == set(devices)


def test_a_jitted_function_keeps_its_donation_and_its_shardings():
    sharding = NamedSharding(Mesh(np.array(first_devices(4)), ("data",)), P("data"))
    step = jax.jit(lambda x: jaxtap.tap(x + 1, "next"), donate_argnums=0, out_shardings=sharding)
    tapped = jaxtap.transform(step, reduce=jaxtap.rms)
    for _ in range(2):
        state = jax.device_put(X.copy(), sharding)
        result, _ = tapped(state)
        assert state.is_deleted()
        assert result.sharding == sharding
        np.testing.assert_array_equal(result, X + 1)


@pytest.mark.parametrize("jit", [jax.jit, nnx.jit, eqx.filter_jit])
def test_a_sweep_of_edits_traces_and_compiles_once(jit, compilations):
    model, traces = counting(jit)

    def steer(shift):
        assert jaxtap.patch(model, intermediates={"hidden": lambda h: h + shift})(X) == 14 + 4 * shift

    steer(1.0)
    assert compilations(lambda: [steer(shift) for shift in (2.0, 3.0)]) == 0
    assert len(traces) == 1


@pytest.mark.parametrize("jit", [jax.jit, lambda fn: fn])
@pytest.mark.parametrize(
    ("wrap", "slope"),
    [
        (lambda fn: jaxtap.patch(fn, intermediates={"h": lambda h: 2 * h}), 4),
        (lambda fn: jaxtap.patch(fn, adjoints={"h": lambda g: 4 * g}), 16),
        (lambda fn: lambda *args: 4 * jaxtap.transform(fn, reduce=jaxtap.rms)(*args)[0], 4),
    ],
    ids=["edit", "adjoint_edit", "capture"],
)
def test_a_second_gradient_of_a_wrapper_compiles_nothing(wrap, slope, jit, compilations):
    gradient = jax.grad(wrap(jit(rnn)), argnums=1)
    gradient(X, X)
    assert compilations(lambda: gradient(X, X)) == 0
    assert gradient(X, X)[0] == slope


def countdown(weight, x):
    return jax.lax.while_loop(lambda h: h[0] > 0, lambda h: jaxtap.tap(h - weight, "h"), x).sum()


def long_rnn(weight, x):
    step = lambda h, _: (jaxtap.tap(jnp.sin(h * weight), "h"), None)
    return jax.lax.scan(step, jnp.tile(x, (2048, 1)), length=3)[0].sum()


def ignore(event):
    pass


@pytest.mark.parametrize(
    "wrapper",
    [
        jaxtap.stream(countdown, ignore),
        jaxtap.stream(long_rnn, ignore, buffer=2),
        jax.grad(jaxtap.stream(rnn, ignore, when=lambda h: h.max() > 0)),
        jaxtap.transform(lambda weight, x: jax.vmap(countdown)(weight[None], x[None]), max_steps=2),
        jaxtap.transform(long_rnn, reduce=jaxtap.stats),
    ],
)
def test_a_second_call_with_loops_and_without_jit_compiles_nothing(wrapper, compilations):
    wrapper(X, X)
    assert compilations(lambda: wrapper(X, X)) == 0


def test_a_new_derivative_rule_is_not_taken_for_the_last_one():
    def loss(x, slope):
        layer = jax.custom_vjp(lambda x: x)
        layer.defvjp(lambda x: (x, None), lambda _, g: (slope * g,))
        return jax.lax.scan(lambda h, _: (jaxtap.tap(layer(h), "h"), None), x, length=1)[0]

    for slope in (2.0, 3.0):
        assert jax.grad(lambda x, slope=slope: jaxtap.transform(loss)(x, slope)[0])(jnp.ones(())) == slope


@pytest.mark.parametrize(
    "call",
    [
        lambda model, i: jaxtap.patch(model, intermediates={"hidden": lambda h: h + np.full(4, i, "f4")})(X),
        lambda model, i: jaxtap.transform(lambda x: model(x))(X),
        lambda model, i: jaxtap.grad_with_taps(model)(X),
        lambda model, i: jaxtap.sites(model)(X),
    ],
)
def test_no_trace_is_left_behind_by_each_call(call):
    def equations_after(calls):
        for i in range(calls):
            call(model, i)
        gc.collect()
        return sum(type(value) is JaxprEqn for value in gc.get_objects())

    model = jax.jit(net)
    before = equations_after(3)
    assert equations_after(30) - before < 30


@pytest.mark.parametrize("jit", [jax.jit, lambda fn: fn])
def test_clearing_the_caches_frees_listeners_and_arrays(jit):
    def use(model):
        listener, direction = (lambda event: None), jnp.arange(4.0)
        jaxtap.stream(model, listener)(X, X)
        jaxtap.patch(model, intermediates={"h": lambda h: h + direction})(X, X)
        jax.effects_barrier()
        return weakref.ref(listener), weakref.ref(direction)

    model = jit(rnn)
    references = use(model)
    jax.clear_caches()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize(
    "wrap",
    [
        jaxtap.transform,
        jaxtap.grad_with_taps,
        lambda fn: jaxtap.stream(fn, lambda event: None),
        lambda fn: jaxtap.patch(jax.grad(fn), intermediates={"h": jnp.sin}),
    ],
)
def test_a_trace_is_freed_without_the_garbage_collector(wrap):
    def equations_after_a_trace():
        jax.eval_shape(wrap(lambda x: jaxtap.tap(jnp.cos(x), "h").sum()), X)
        return sum(type(value) is JaxprEqn for value in gc.get_objects())

    equations_after_a_trace()  # It fills JAX's caches.
    gc.disable()
    try:
        assert equations_after_a_trace() == equations_after_a_trace()
    finally:
        gc.enable()


def test_wrappers_survive_cloudpickle():
    def sent(wrapper):
        wrapper(X)
        return cloudpickle.loads(cloudpickle.dumps(wrapper))

    model = jax.jit(net)
    assert sent(jaxtap.transform(model, reduce=jnp.max))(X)[1].intermediates["hidden"] == 12
    np.testing.assert_array_equal(sent(jaxtap.grad_with_taps(model))(X)[0], [3] * 4)
    assert sent(jaxtap.patch(model, intermediates={"hidden": lambda h: 0 * h}))(X) == -4
    assert sent(jaxtap.stream(model, lambda event: None))(X) == 14


def test_a_tower_of_shared_jits_is_not_unfolded():
    layer = jax.jit(lambda x: x + 1)
    for _ in range(40):  # Unfolded, it has 2**40 calls.
        layer = jax.jit(lambda x, inner=layer: inner(inner(x)))
    tapped = jaxtap.transform(lambda x: jaxtap.tap(layer(x), "top"))
    assert jax.eval_shape(tapped, X)[1].intermediates["top"].shape == (4,)


def test_a_jitted_function_that_closes_over_a_tracer():
    def tapped(scale):
        return jaxtap.transform(jax.jit(lambda x: jaxtap.tap(scale * x, "y")))(jnp.float32(2))[1].intermediates["y"]

    assert jax.vmap(tapped)(jnp.array([1.0, 3.0])).tolist() == [2, 6]
    assert jax.grad(tapped)(3.0) == 2


def test_the_filter_of_an_adjoint_is_that_of_this_call():
    events, limit = [], [0.0]
    square = jax.jit(lambda x: jaxtap.tap(3 * x, "y") ** 2)
    gradient = jax.grad(jaxtap.stream(square, events.append, capture="adjoints", when=lambda slope: slope > limit[0]))
    gradient(1.0)
    limit[0] = 10.0
    gradient(1.0), gradient(2.0)
    jax.effects_barrier()
    assert [float(event.value) for event in events] == [6, 12]


def test_a_reducer_that_fails_only_at_a_later_call_names_the_site():
    method = ["sum"]
    tapped = jaxtap.transform(jax.jit(lambda x: jaxtap.tap(x, "y")), reduce=lambda y: getattr(y, method[0])())
    assert tapped(X)[1].intermediates["y"] == X.sum()
    method[0] = "total"
    with pytest.raises(ValueError, match=r"failed on intermediates\['y'\]"):
        tapped(X)


@jax.custom_jvp
def tapped_within_a_rule(x):
    return jaxtap.tap(2 * x, "y")


tapped_within_a_rule.defjvp(lambda primals, tangents: (2 * primals[0], 2 * tangents[0]))
WRAPPERS = {
    "transform": jaxtap.transform,
    "stream": lambda fn: jaxtap.stream(fn, lambda event: None, capture="intermediates"),
    "patch": lambda fn: jaxtap.patch(fn, intermediates={"y": jnp.negative}),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_finished_program_keeps_nothing_that_the_function_closed_over(wrap):
    def call(w):
        return wrap(lambda x: jax.lax.scan(lambda h, _: (tapped_within_a_rule(h), None), x * w, length=2)[0])(X)

    with checking_leaks():
        jax.make_jaxpr(call)(X)
    w = jnp.array(X)
    reference = weakref.ref(w)
    jax.block_until_ready(call(w))
    del w
    gc.collect()
    assert reference() is None


def test_marked_layers_share_what_jax_has_worked_out_for_each_primitive():
    typed, identity = [], Primitive("identity")
    identity.def_abstract_eval(lambda x: (typed.append(1), x)[1])

    def typings(layers):
        def model(x):
            for _ in range(layers):
                x = jax.remat(lambda x: identity.bind(jaxtap.tap(x, "h")))(x)
            return x

        typed.clear()
        assert len(jaxtap.sites(model)(np.zeros(layers, "f4"))) == layers
        return len(typed)

    assert typings(5) == typings(2)


def in_a_rule(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda primals, tangents: (fn(*primals), 4 * tangents[0]))
    return wrapped


@pytest.mark.parametrize("around", [lambda fn: fn, jax.remat, in_a_rule])
def test_a_cache_that_jaxtap_does_not_know_reuses_no_marks(around):
    traces = []

    @util.cache()
    def doubling():
        traces.append(1)
        return jax.make_jaxpr(lambda x: jaxtap.tap(2 * x, "doubled"))(X)

    def twice(x):
        x = jaxtap.tap(x, "first")
        for _ in range(2):
            [x] = jaxpr_as_fun(doubling())(x)
        return x

    for call in (1, 2):
        _, taps = jaxtap.transform(jax.grad(lambda x: around(lambda x: twice(x))(x).sum()), capture="intermediates")(X)
        np.testing.assert_array_equal(taps.intermediates["doubled#1"], 4 * X)
        assert len(traces) == 2 * call
    assert "jaxtap" not in str(doubling())


@pytest.mark.parametrize("calling", [jax.jit, lambda fn: lambda x: jnp.piecewise(x, [x > 0], [fn, 0.0])])
def test_the_marks_of_a_custom_rule_are_not_reused_with_the_trace_of_its_function(calling):
    class Wave(nn.Module):
        def __call__(self, x):
            return jnp.sin(x)

    wave = jax.custom_jvp(jnp.sin)
    wave.defjvp(lambda primals, tangents: (Wave().apply({}, *primals), tangents[0]))
    cached, found = calling(wave), []
    slope = jax.grad(lambda x: jax.remat(lambda x: cached(jaxtap.tap(x, "h")))(x).sum())

    def twice(x):
        x, taps = jaxtap.transform(slope)(slope(x))
        found.extend(taps.intermediates)
        return x

    jax.eval_shape(jaxtap.transform(twice), X)
    assert found == ["h", "Wave"]


def test_what_linens_scan_traces_without_marks_is_not_reused():
    slope = jax.jit(jax.grad(jax.named_scope("wave")(lambda x: jnp.sin(x).sum())))

    class Cell(nn.Module):
        def __call__(self, x, _):
            return slope(x), None

    _, taps = jaxtap.transform(nn.scan(Cell, length=1)().apply, where="wave")({}, X, None)
    np.testing.assert_allclose(taps.intermediates["wave"], [np.sin(X).sum()], rtol=1e-5)
