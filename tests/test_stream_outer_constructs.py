"""A branch, a loop or a `remat` around a stream gets the events of a plain run, or an error."""

import contextlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flags import upgraded_jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify
from models import equations

import jaxtap
from jaxtap import JaxtapWarning, tap

V = np.float32([1, -1])
HOISTS = jax.__version_info__ < (0, 12, 2)


class Doubling:
    """A streamed function that sends `2 * x`, and the values that it has sent."""

    def __init__(self, capture="intermediates"):
        self.events = []
        self.streamed = jaxtap.stream(lambda x: tap(2 * x, "y"), self.events.append, capture=capture)

    def __call__(self, x):
        return self.streamed(x)

    def sent(self):
        jax.effects_barrier()
        assert all(np.all(event.ran) for event in self.events)
        return [event.value.tolist() for event in self.events]


@pytest.fixture
def double():
    return Doubling()


def refused(cause):
    return pytest.raises(ValueError, match=f"Cannot stream 'y': .*{cause}.*Put jaxtap.stream outermost")


def twice(fn, x):
    return lax.while_loop(lambda state: state[0] < 2, lambda state: (state[0] + 1, fn(state[1])), (0, x))[1]


def product_of_three(fn, w):
    return lax.scan(lambda h, _: (h * fn(w), None), 1.0, length=3)[0]


def custom(function, forward=None):
    call = jax.custom_vjp(lambda x: function(x))
    call.defvjp(lambda x: ((forward or function)(x), None), lambda _, g: (2 * g,))
    return call


def wrapped(fn):
    return lambda *args: jaxtap.transform(fn, max_steps=2)(*args)[0]


BATCHINGS = {
    "bare": jax.vmap,
    "in a wrapper": lambda fn: wrapped(jax.vmap(fn)),
    "of a wrapper": lambda fn: jax.vmap(wrapped(fn)),
}
BATCHED_CONDITIONS = {
    "cond": lambda fn, x: lax.cond(x > 0, fn, jnp.negative, x),
    "switch of a jit": lambda fn, x: lax.switch(x.astype(int), [jnp.negative, jax.jit(fn), jnp.abs], x),
    "cond of a constant": lambda fn, x: lax.cond(x > 0, lambda: fn(1.0), lambda: 0.0),
    "while": lambda fn, x: lax.while_loop(lambda x: abs(x - 1) < 3, fn, x),
    "while of a constant": lambda fn, x: lax.while_loop(lambda x: x < 0, lambda x: x + jax.jit(fn)(1.0), x),
}


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("case", BATCHED_CONDITIONS)
def test_a_batched_condition_is_refused(double, batching, case):
    with refused("a vmap batches the condition"):
        BATCHINGS[batching](lambda x: BATCHED_CONDITIONS[case](double, x))(V)
    assert double.sent() == []


def test_a_batched_condition_is_refused_if_only_adjoints_are_streamed():
    double = Doubling("adjoints")
    with refused("a vmap batches the condition"):
        jax.grad(lambda xs: jax.vmap(lambda x: lax.cond(x > 0, double, jnp.negative, x))(xs).sum())(V)


def test_a_batched_condition_is_refused_around_a_hijax_function(double):
    with upgraded_jax(), refused("a vmap batches the condition"):
        jax.vmap(lambda x: lax.cond(x > 0, custom(double), jnp.negative, x))(V)


def in_a_rule(kind, double):
    """A function that doubles, and calls `double` only when it is differentiated."""
    if kind == "forward":
        return custom(lambda x: 2 * x, forward=double)
    if kind == "backward":
        call = jax.custom_vjp(lambda x: 2 * x)
        call.defvjp(lambda x: (2 * x, None), lambda _, g: (double(g),))
        return call
    call = jax.custom_jvp(lambda x: 2 * x)
    call.defjvp(lambda primals, tangents: (double(*primals), 2 * tangents[0]))
    return call


@pytest.mark.parametrize("kind", ["forward", "backward", "jvp"])
def test_a_stream_in_a_custom_rule_is_refused_under_a_batched_cond(double, kind):
    batched = jax.vmap(lambda x: lax.cond(x > 0, in_a_rule(kind, double), jnp.negative, x))
    with refused("in a custom derivative rule within a batched"):
        jax.eval_shape(jax.grad(lambda xs: jax.jit(batched)(xs).sum()), V)


@pytest.mark.parametrize("batching", BATCHINGS)
def test_a_stream_in_a_custom_rule_is_refused_under_a_batched_while(double, batching):
    batched = BATCHINGS[batching](lambda x: BATCHED_CONDITIONS["while"](in_a_rule("jvp", double), x))
    with refused("in a custom derivative rule within a batched"):
        jax.eval_shape(lambda xs: jax.jvp(batched, [xs], [xs]), V)


@pytest.mark.parametrize("kind", ["forward", "backward", "jvp"])
def test_so_is_one_in_a_hijax_rule_but_only_under_such_a_cond(double, kind):
    with upgraded_jax():
        test_a_stream_in_a_custom_rule_is_refused_under_a_batched_cond(double, kind)
        jax.grad(lambda xs: jax.vmap(in_a_rule(kind, double))(xs).sum())(V)
    assert double.sent() == [[2, 2] if kind == "backward" else [2, -2]]


def test_it_is_not_refused_if_the_rule_never_runs(double):
    batched = jax.vmap(lambda x: BATCHED_CONDITIONS["while"](in_a_rule("jvp", double), x))
    assert (batched(V).tolist(), double.sent()) == ([4, -2], [])


@pytest.mark.parametrize("batching", BATCHINGS)
def test_a_condition_that_all_lanes_share_gives_the_events_that_ran(double, batching):
    def fn(is_taken, x):
        return lax.cond(is_taken, lambda x: twice(double, x), double, x)

    results = jax.jit(lambda is_taken: BATCHINGS[batching](lambda x: fn(is_taken, x))(V))(True)
    assert (results.tolist(), double.sent()) == ([4, -4], [[2, -2], [4, -4]])


@pytest.mark.parametrize("around", [lambda fn: fn, jax.jit, jax.checkpoint, custom])
def test_a_differentiated_scan_sends_a_value_that_no_step_changes_at_each_step(double, around):
    assert jax.jit(jax.grad(lambda w: product_of_three(around(double), w)))(1.0) == 24
    assert double.sent() == [2, 2, 2]


def test_a_differentiated_scan_with_a_ref_sends_at_each_step(double):
    def loss(w):
        count = jax.new_ref(0.0)
        return product_of_three(lambda w: jax.ref.addupdate(count, (), 1.0) or double(w), w), count[...]

    assert jax.jit(jax.grad(loss, has_aux=True))(1.0) == (24, 3)
    assert double.sent() == [2, 2, 2]


def test_a_second_gradient_leaves_an_adjoint_for_each_step():
    double = Doubling("adjoints")
    loss = lambda w: w * lax.scan(lambda _, x: (None, double(x * w)), None, V)[1].sum()
    jax.jit(jax.grad(jax.grad(loss)))(3.0)
    assert double.sent() == [3, 3]


@pytest.mark.skipif(not HOISTS, reason="JAX hoists nothing.")
def test_a_scan_whose_events_all_change_saves_an_invariant_once(double):
    loss = lambda w: lax.scan(lambda h, _: (double(h) * jnp.exp(w).sum(), None), 1.0, length=3)[0]
    saved = jax.eval_shape(lambda w: jax.vjp(loss, w)[1], np.ones(5, np.float32))
    assert [leaf.shape for leaf in jax.tree.leaves(saved) if 5 in leaf.shape] == [(5,)]


def test_a_scan_in_a_remat_sends_at_each_step_or_is_refused(double):
    with refused("no step of the scan") if HOISTS else contextlib.nullcontext():
        jax.grad(jax.checkpoint(lambda w: product_of_three(double, w)))(1.0)
    assert double.sent() == ([] if HOISTS else [2, 2, 2])


def test_a_scan_in_a_remat_sends_a_value_that_changes(double):
    jax.jit(jax.grad(jax.checkpoint(lambda x: lax.scan(lambda h, _: (double(h), None), x, length=2)[0])))(1.0)
    assert double.sent() == [2, 4]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda double, x: x * twice(double, lax.stop_gradient(x)), [2, 4]),
        (lambda double, x: jnp.sin(custom(double)(x)), [2]),
        (lambda double, x: jnp.sin(custom(lambda x: 2 * x, forward=double)(x)), [2]),
    ],
    ids=["while", "custom function", "custom rule"],
)
def test_the_remat_of_jax_remat3_repeats_no_event(double, fn, expected):
    with upgraded_jax():
        gradient = jax.jit(jax.grad(jax.checkpoint(lambda x: fn(double, x))))(1.0)
    assert gradient == pytest.approx(jax.grad(lambda x: fn(lambda x: 2 * x, x))(1.0))
    assert double.sent() == expected


@pytest.mark.parametrize(("name", "runs"), [("log", 1), ("other", 2)])
def test_the_remat_of_jax_remat3_keeps_its_policy(double, name, runs):
    fn = lambda x: jnp.sin(jax.jit(lambda x: checkpoint_name(jnp.log(double(x)), "log"))(x))
    with upgraded_jax():
        loss = jax.checkpoint(fn, policy=jax.checkpoint_policies.save_only_these_names(name))
        jaxpr = jax.make_jaxpr(jax.grad(loss))(1.0)
    assert sum(eqn.primitive is lax.log_p for eqn in equations(jaxpr)) == runs


def test_a_remat_that_nothing_uses_sends(double):
    jax.jit(lambda x: [jax.checkpoint(lambda _: double(1.0))(x), x][1])(1.0)
    assert double.sent() == [2]


def test_a_linearized_while_loop_sends_once(double):
    assert jax.linearize(lambda x: twice(double, x), 1.0)[1](1.0) == 4
    assert double.sent() == [2, 4]


@pytest.mark.parametrize("around", [lambda fn: fn, jax.checkpoint])
def test_a_while_loop_that_a_gradient_passes_by_sends_once_and_warns(around):
    double = Doubling(capture=None)
    with pytest.warns(JaxtapWarning, match="'y': the differentiated result does not depend on it"):
        assert jax.jit(jax.grad(around(lambda x: x * lax.stop_gradient(twice(double, x)))))(1.0) == 4
    assert double.sent() == [2, 4]


def test_a_linearized_while_loop_around_a_hijax_function_is_refused(double):
    with upgraded_jax(), refused("runs the while_loop around the stream again"):
        jax.linearize(lambda x: twice(lambda h: h * custom(double)(1.0), x), 1.0)


def test_a_wrapper_that_would_run_a_stream_twice_is_refused(double):
    with refused("another jaxtap wrapper"):
        jax.grad(wrapped(custom(double)))(1.0)
    with refused("another jaxtap wrapper"):
        jax.jvp(jaxtap.stream(lambda x: twice(double, x), id, capture="intermediates"), [1.0], [1.0])


def test_checkify_is_refused_around_a_condition_and_repeats_no_event_of_a_body(double):
    with refused("which checkify runs twice"):
        checkify.checkify(lambda x: lax.while_loop(lambda x: double(x) < 5, lambda x: x + 1, x))(1.0)
    assert (checkify.checkify(lambda x: twice(double, x))(1.0)[1], double.sent()) == (4, [2, 4])


def test_a_transposition_is_refused(double):
    with refused("JAX transposes"):
        jax.linear_transpose(double, 1.0)(1.0)


@pytest.mark.parametrize(("around", "is_traced"), [(lambda fn: fn, False), (wrapped, False), (lambda fn: fn, True)])
def test_a_linen_scan_is_refused_unless_it_runs_only_its_steps(double, around, is_traced):
    streamed = jax.jit(double) if is_traced else double
    assert streamed(1.0) == 2

    class Cell(nn.Module):
        def __call__(self, h, _):
            return h * streamed(1.0), None

    def run(**options):
        cells = nn.scan(Cell, variable_broadcast="params", length=3, **options)()
        return around(lambda h: cells.apply({}, h, None)[0])(jnp.float32(1))

    with refused("the nn.scan around the stream"):
        run()
    assert double.sent() == [2]
    assert (run(check_constancy_invariants=False), double.sent()[1:]) == (8, [2, 2, 2])


@pytest.mark.parametrize("sharing", [jax.jit, lambda fn: jax.jit(jax.jit(fn))])
@pytest.mark.parametrize("is_differentiated", [False, True])
def test_it_is_so_for_a_stream_without_results_that_has_run_before(double, sharing, is_differentiated):
    report = sharing(lambda x: [double(x), None][1])
    report(1.0)
    if is_differentiated:
        jax.grad(lambda h: lax.scan(lambda h, _: (2 * h, report(1.0)), h, length=1)[0])(1.0)
    sent = double.sent().copy()

    class Cell(nn.Module):
        def __call__(self, h, _):
            return h, report(1.0)

    with refused("the nn.scan around the stream"):
        nn.scan(Cell, variable_broadcast="params", length=3)().apply({}, jnp.float32(1), None)
    assert double.sent() == sent
