"""Every lowering on random programs: against a Python unrolling, or against plain JAX if they have Python state.

JAXTAP_PROGRAMS sets how many programs each test tries, and JAXTAP_SEED which ones. Some of them run with JAX's flags
for its next `remat` and custom derivatives.
"""

import collections
import dataclasses
import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from random_programs import MAX_STEPS, MODULE_KINDS, Construct, as_jax, blocks
from random_routes import TWO_INPUTS, Route, W, X, random_programs, seeded_programs
from random_state import StatefulProgram, kinds_in, needs_a_second_trace, stateful_blocks
from random_unrolling import LOOPS, Unrolling
from stepping import step_through

import jaxtap

pytestmark = pytest.mark.filterwarnings("ignore:.*selected site:jaxtap.JaxtapWarning")

GRADIENTS = st.sampled_from([None, "outside", "inside"])
SIDES = st.sampled_from(["inside", "outside"])
EDGES = [-np.inf, -0.37, 0.11, 0.63, np.inf]


def numpy_stats(value, step):
    sizes = {"rms": np.sqrt(np.mean(value**2)), "absmax": np.abs(value).max()}
    return {"mean": value.mean(), "std": value.std(), "zeros": np.mean(value == 0), "nonfinite": 0, **sizes}


# For each name, jaxtap's `reduce`, and the same in NumPy as a function of a vector and its loop indices.
REDUCERS = {
    None: (None, lambda value, step: value),
    "stats": (jaxtap.stats, numpy_stats),
    "several": (
        {"rms": jaxtap.rms, "absmax": jaxtap.absmax, "bins": jaxtap.histogram(EDGES)},
        lambda value, step: {
            "rms": np.sqrt(np.mean(value**2)),
            "absmax": np.abs(value).max(),
            "bins": np.histogram(value, EDGES)[0],
        },
    ),
    # It is not zero at zero, so a row that did not run differs from one that holds zeros.
    "own": (
        lambda value, step: jnp.cos(value + 1).sum() + sum(index / 2**depth for depth, index in enumerate(step)),
        lambda value, step: np.cos(value + 1).sum() + sum(index / 2**depth for depth, index in enumerate(step)),
    ),
}


def close(found, expected, message=""):
    def compare(found, expected):
        assert np.shape(found) == np.shape(expected), message
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-4, err_msg=message)

    jax.tree.map(compare, found, expected)


def loss_of(block):
    run = as_jax(block)
    return lambda w, x: (run(w, x) ** 2).sum()


def where_of(block):
    return Unrolling(block, W, X).where


def vector(site, value):
    """A while loop carries a counter too."""
    return value[1] if site.kind == "while" else value


def attributes(site):
    return ("carries", "carry_adjoints") if site.kind in LOOPS else ("intermediates", "adjoints")


def expected_row(site, row, field, reducer):
    return REDUCERS[reducer][1](getattr(site.rows[row], field), site.step(row))


def check_rows(site, found, field, reducer):
    shape = tuple(size for _, size in site.axes)
    zeros = jax.tree.map(np.zeros_like, REDUCERS[reducer][1](np.zeros(2), ()))
    rows = [expected_row(site, row, field, reducer) if row in site.rows else zeros for row in np.ndindex(shape)]
    close(found, jax.tree.map(lambda *leaves: np.reshape(leaves, shape + np.shape(leaves[0])), *rows), site.path)


def may_lack_adjoint(site, gradient):
    if gradient == "outside":
        return site.within("custom_vjp", "while")
    return not any(value.adjoint.any() for value in site.rows.values())


def check_taps(taps, expected, gradient, reducer=None):
    assert {*taps.intermediates, *taps.carries} == {site.path for site in expected.sites.values()}, dict(taps.skipped)
    for site in expected.sites.values():
        values, adjoints = (dict(getattr(taps, attribute)) for attribute in attributes(site))
        check_rows(site, vector(site, values[site.path]), "value", reducer)
        if site.within("cond", "while"):
            assert set(map(tuple, np.argwhere(taps.ran[site.path]))) == set(site.rows), site.path
        if site.kind == "while":
            assert np.array_equal(taps.trip_counts[site.path], taps.ran[site.path].sum(-1))
        if site.path in adjoints:
            check_rows(site, vector(site, adjoints[site.path]), "adjoint", reducer)
        elif gradient:
            assert may_lack_adjoint(site, gradient), dict(taps.skipped)
            assert attributes(site)[1] in taps.skipped[site.path]


def check_capture(block, route, gradient, reducer):
    options = {"where": where_of(block), "max_steps": MAX_STEPS, "reduce": REDUCERS[reducer][0]}
    fn, wrap = loss_of(block), functools.partial(jaxtap.transform, **options)
    if gradient == "outside":  # Only for x, so that what depends on w alone is frozen.
        wrap = functools.partial(jaxtap.value_and_grad_with_taps, argnums=1, **options)
    elif gradient == "inside":
        fn = jax.value_and_grad(fn, (0, 1))
    for w, x, (result, taps) in route.calls(wrap, fn):
        expected = Unrolling(block, w, x)
        grads = expected.x.adjoint if gradient == "outside" else (expected.w.adjoint, expected.x.adjoint)
        close(result, (expected.loss, grads) if gradient else expected.loss)
        check_taps(taps, expected, gradient, reducer)


def test_the_routes_have_their_shares():
    counts = collections.Counter()

    @seeded_programs(400, seed=0, strategies={"block": blocks(depth=2)})
    def count_routes(block, route):
        counts[route] += 1

    count_routes()
    shares = {route: count / counts.total() for route, count in counts.items()}
    expected = {Route.STEPPED: 0.7, Route.COMPILED: 0.2, Route.PLAIN: 0.05, Route.KEPT: 0.05}
    for route, share in expected.items():
        standard_error = np.sqrt(share * (1 - share) / counts.total())
        assert shares[route] == pytest.approx(share, abs=3.5 * standard_error), route


@random_programs(45, block=blocks(), gradient=GRADIENTS)
def test_captured_values_and_adjoints_are_those_of_the_unrolled_program(block, route, gradient):
    check_capture(block, route, gradient, reducer=None)


@random_programs(15, block=blocks(depth=3), gradient=GRADIENTS, reducer=st.sampled_from(["own", "stats", "several"]))
def test_each_row_is_reduced_as_numpy_reduces_it(block, route, gradient, reducer):
    check_capture(block, route, gradient, reducer)


@random_programs(8, block=blocks(), gradient=SIDES)
def test_the_adjoints_of_a_weight_sum_to_its_gradient(block, route, gradient):
    with_gain = loss_of((Construct(MODULE_KINDS[-1], bodies=(block,)), *block))
    loss = lambda w, x: with_gain(jnp.concatenate([w, np.float32([1.1, 0.8]) * w]), x)
    gain_gradient = jax.grad(lambda gain, w, x: with_gain(jnp.concatenate([w, gain]), x))
    fn, wrapper = (loss, jaxtap.grad_with_taps) if gradient == "outside" else (jax.grad(loss), jaxtap.transform)
    for w, x, (_, taps) in route.calls(functools.partial(wrapper, capture="weight_adjoints", max_steps=MAX_STEPS), fn):
        total = sum(np.reshape(rows, (-1, 2)).sum(0) for rows in jax.tree.leaves(taps.weight_adjoints))
        close(total, step_through(gain_gradient, np.float32([1.1, 0.8]) * w, w, x))


@random_programs(10, block=blocks())
def test_per_example_gradients_are_those_of_each_example(block, route):
    block = (Construct("tap"), *block)
    hypothesis.assume(not any(site.within("invariant") for site in Unrolling(block, W, X).sites.values()))
    step = lambda w, x: jax.vmap(jax.grad(loss_of(block), 1), (None, 1))(w, jnp.stack([x, -0.5 * x], axis=1))
    wrap = functools.partial(jaxtap.transform, where=where_of(block), max_steps=MAX_STEPS)
    for w, x, (grads, taps) in route.calls(wrap, step):
        for lane, example in enumerate([x, -0.5 * x]):
            expected = Unrolling(block, w, example)
            close(grads[lane], expected.x.adjoint)
            check_taps(jax.tree.map(lambda leaf, lane=lane: leaf[lane], taps), expected, "inside")


@random_programs(10, block=blocks())
def test_each_row_of_a_jacobian_has_its_adjoints(block, route):
    wrap = functools.partial(jaxtap.transform, where=where_of(block), max_steps=MAX_STEPS)
    for w, x, (found, taps) in route.calls(wrap, jax.jacobian(as_jax(block), (0, 1))):
        for row, seed in enumerate(np.eye(2)):
            expected = Unrolling(block, w, x, seed=seed)
            close([part[row] for part in found], [expected.w.adjoint, expected.x.adjoint])
            own = jax.tree.map(lambda leaf, row=row: leaf[row], (taps.adjoints, taps.carry_adjoints))
            check_taps(dataclasses.replace(taps, adjoints=own[0], carry_adjoints=own[1]), expected, "inside")


def rows_of(site, events):
    """Each lane of each event, under its index on the site's leading axes."""
    for event in events:
        for lanes in map(tuple, np.argwhere(event.ran)):
            steps = iter(event.step)
            indices = {"vmap": iter(lanes), "shard_map": iter(event.shard.values()), "scan": steps, "while": steps}
            row = tuple(int(next(indices[kind])) for kind, _ in site.axes)
            yield row, jax.tree.map(lambda leaf, lanes=lanes: leaf[lanes], vector(site, event.value))


def check_events(events, expected, gradient, reducer):
    assert {event.path for event in events} == {site.path for site in expected.sites.values() if site.rows}
    for site in expected.sites.values():
        for kind, field in zip(attributes(site), ("value", "adjoint"), strict=True):
            rows = list(rows_of(site, [event for event in events if (event.path, event.kind) == (site.path, kind)]))
            if field == "adjoint" and not rows and (gradient is None or may_lack_adjoint(site, "inside")):
                continue
            assert sorted(row for row, _ in rows) == sorted(site.rows), (site.path, kind)
            for row, value in rows:
                close(value, expected_row(site, row, field, reducer), site.path)


@random_programs(
    20,
    block=blocks(),
    gradient=GRADIENTS,
    buffer=st.sampled_from([None, 1, 2]),
    reducer=st.sampled_from([None, None, "own", "several"]),
)
def test_each_row_is_streamed_once(block, route, gradient, buffer, reducer):
    loss, events = loss_of(block), []

    def wrap(fn):
        streamed = jaxtap.stream(fn, events.append, where=where_of(block), buffer=buffer, reduce=REDUCERS[reducer][0])
        return jax.grad(streamed, (0, 1)) if gradient == "outside" else streamed

    for w, x, result in route.calls(wrap, jax.grad(loss, (0, 1)) if gradient == "inside" else loss):
        expected = Unrolling(block, w, x)
        jax.effects_barrier()
        close(result, (expected.w.adjoint, expected.x.adjoint) if gradient else expected.loss)
        check_events(events, expected, gradient, reducer)
        events.clear()


def editable_sites(block):
    """A custom derivative would ignore an edit within it, which is an error."""
    return [site for site in Unrolling(block, W, X).sites.values() if not site.within("custom_vjp")]


def check_patch(block, route, gradient, edits, **changes):
    fn, wrap = loss_of(block), lambda loss: jax.value_and_grad(jaxtap.patch(loss, **edits), (0, 1))
    if gradient == "inside":
        fn, wrap = jax.value_and_grad(fn, (0, 1)), functools.partial(jaxtap.patch, **edits)
    for w, x, result in route.calls(wrap, fn):
        expected = Unrolling(block, w, x, **changes)
        close(result, (expected.loss, (expected.w.adjoint, expected.x.adjoint)))


@random_programs(24, block=blocks(), gradient=SIDES, choice=st.integers(0, 100), is_stepwise=st.booleans())
def test_a_patch_equals_the_edited_program(block, route, gradient, choice, is_stepwise):
    sites = editable_sites(block)
    hypothesis.assume(sites)
    chosen = sites[choice % len(sites)]

    edits = {"intermediates": {}, "carries": {}}
    for site in sites:
        edits[attributes(site)[0]][f"/{site.path}"] = lambda value: value
    bent = lambda value, step: value + jnp.sin(value + sum(step)) / 4
    on_carry = lambda carry, step: (carry[0], bent(carry[1], step))
    edits[attributes(chosen)[0]][f"/{chosen.path}"] = on_carry if chosen.kind == "while" else bent
    steps = [1] if is_stepwise and chosen.within(*LOOPS) else None
    check_patch(block, route, gradient, edits | {"steps": steps}, bent={chosen.path: steps})


def changed_derivative(call, adjoint):
    """What `Unrolling` does at a ruled site. It uses the inputs, the output and the pullback."""
    # The constant arrays that a scope uses follow `w` and `x` among its inputs.
    (w_adjoint, x_adjoint, *others), weight_adjoints = call.pullback(adjoint * jnp.cos(call.output))
    return (w_adjoint / 2, x_adjoint + adjoint * call.inputs[1], *others), weight_adjoints


@random_programs(15, block=blocks(), gradient=SIDES, choice=st.integers(0, 100))
def test_backward_rules_equal_the_program_with_those_derivatives(block, route, gradient, choice):
    sites = [site for site in editable_sites(block) if site.kind in ("scope", "call", *MODULE_KINDS)]
    sites = [site for site in sites if not site.within("jvp")]  # Forward mode cannot pass a rule.
    hypothesis.assume(sites)
    ruled = [site.path for site in sites[choice % len(sites) :: 2]]
    check_patch(block, route, gradient, {"backward": {f"/{path}": changed_derivative for path in ruled}}, ruled=ruled)


def test_a_rule_within_a_scope_for_a_site_that_passes_a_value_through_a_conversion():
    block = ()
    for kind in ("scope", "vmap", "call", "scope"):
        block = (Construct(kind, bodies=(block,)),)
    check_patch(block, Route.STEPPED, "inside", {"backward": {"A()": changed_derivative}}, ruled=["A/A()"])


def history(program, call):
    """The result of each of two calls, and the effects up to its end."""
    results, logs = [], []
    for w, x in TWO_INPUTS:
        results.append(call(w, x))
        logs.append(list(program.log))
        program.gain -= 1 / 8
    return results, logs


def plain_history(program, gradient, is_traced_once):
    fn = jax.value_and_grad(program.loss, (0, 1)) if gradient else program.loss
    jitted = jax.jit(fn)
    return history(program, lambda w, x: step_through(jitted if is_traced_once else jax.jit(lambda *a: fn(*a)), w, x))


# Under JAX's upgrade flags the calls of a custom function share a trace, so most of these programs would be refused.
@random_programs(30, upgraded=st.just(False), block=stateful_blocks(), gradient=GRADIENTS, with_inputs=st.booleans())
def test_results_and_python_effects_are_those_of_plain_jax(block, route, gradient, with_inputs):
    program = StatefulProgram(block)
    options = {"where": [lambda _: True, "layer()"] if "call" in kinds_in(block) else None, "max_steps": MAX_STEPS}
    if with_inputs:
        options["capture"] = ["intermediates", "inputs", *(["adjoints", "input_adjoints"] if gradient else [])]
    if gradient == "outside":  # For all arguments, since a frozen layer may run its rule in place of its function.
        wrapper = jaxtap.value_and_grad_with_taps(route.prepare(program.loss), (0, 1), **options)
    else:
        fn = jax.value_and_grad(program.loss, (0, 1)) if gradient else program.loss
        wrapper = jaxtap.transform(route.prepare(fn), **options)

    def call(w, x):
        result, taps = route.run(wrapper, w, x)
        close(taps.intermediates["/start"], x)
        return result

    try:
        results, logs = history(program, call)
    except ValueError as error:
        if "Pass that state as an argument" in str(error) and needs_a_second_trace(block):
            return
        raise
    expected_results, expected_logs = plain_history(StatefulProgram(block), gradient, route is Route.KEPT)
    for log, expected_log in zip(logs, expected_logs, strict=True):
        assert log == expected_log
    close(results, expected_results)
