"""Every lowering against a Python unrolling, on random programs.

JAXTAP_PROGRAMS sets how many programs each test tries, and JAXTAP_SEED which ones. A third of them run with
JAX's flags for its next `remat` and custom derivatives.
"""

import contextlib
import dataclasses
import os

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from models import upgraded_jax
from random_programs import MAX_STEPS, Construct, Unrolling, as_jax, blocks
from stepping import step_through

import jaxtap

W, X = np.float32([0.9, -1.1]), np.float32([0.6, 0.2])

pytestmark = pytest.mark.filterwarnings("ignore:.*selected site:jaxtap.JaxtapWarning")


def random_programs(count, **strategies):
    count, seed = int(os.environ.get("JAXTAP_PROGRAMS", count)), int(os.environ.get("JAXTAP_SEED", 0))
    settings = hypothesis.settings(
        max_examples=count,
        deadline=None,
        phases=["generate"],
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    strategies |= {"block": blocks(), "compiled": st.sampled_from([False] * 9 + [True])}

    def decorate(test):
        def with_flags(upgraded, arguments):
            with upgraded_jax() if upgraded else contextlib.nullcontext():
                test(**arguments)

        with_flags.__name__ = test.__name__
        given = hypothesis.given(st.sampled_from([False, False, True]), st.fixed_dictionaries(strategies))
        return hypothesis.seed(seed)(settings(given(with_flags)))

    return decorate


def close(found, expected, message=""):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-4, err_msg=message)


def loss_of(block):
    run = as_jax(block)
    return lambda w, x: (run(w, x) ** 2).sum()


def run_once(fn, compiled):
    """Compiling is most of the time that a tiny program takes, so only some are."""
    if not compiled:
        return step_through(fn, W, X)
    return jax.device_get(jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})(W, X))


def vector(site, value):
    """A while loop carries a counter too."""
    return value[1] if site.kind == "while" else value


def attributes(site):
    return ("carries", "carry_adjoints") if site.kind in ("scan", "while") else ("intermediates", "adjoints")


def check_rows(site, found, field):
    shape = tuple(size for _, size in site.axes)
    expected = np.zeros((*shape, 2))
    for row, value in site.rows.items():
        expected[row] = getattr(value, field)
    assert found.shape == expected.shape, site.path
    close(found, expected, site.path)


def may_lack_adjoint(site, gradient):
    if gradient == "outside":
        return site.within("custom_vjp", "while")
    return not any(value.adjoint.any() for value in site.rows.values())


@random_programs(75, gradient=st.sampled_from([None, "outside", "inside"]))
def test_captured_values_and_adjoints_are_those_of_the_unrolled_program(block, compiled, gradient):
    expected, loss = Unrolling(block, W, X), loss_of(block)
    options = {"where": expected.where, "max_steps": MAX_STEPS}
    if gradient == "outside":  # Only for x, so that what depends on w alone is frozen.
        (value, grad), taps = run_once(jaxtap.value_and_grad_with_taps(loss, 1, **options), compiled)
        close(grad, expected.x.adjoint)
    elif gradient == "inside":
        step = jax.value_and_grad(loss, (0, 1))
        (value, grads), taps = run_once(jaxtap.transform(step, **options), compiled)
        close(grads, (expected.w.adjoint, expected.x.adjoint))
    else:
        value, taps = run_once(jaxtap.transform(loss, **options), compiled)
    close(value, expected.loss)
    check_taps(taps, expected, gradient)


def check_taps(taps, expected, gradient):
    assert {*taps.intermediates, *taps.carries} == {site.path for site in expected.sites.values()}, dict(taps.skipped)
    for site in expected.sites.values():
        values, adjoints = (dict(getattr(taps, attribute)) for attribute in attributes(site))
        check_rows(site, vector(site, values[site.path]), "value")
        if site.within("cond", "while"):
            assert set(map(tuple, np.argwhere(taps.ran[site.path]))) == set(site.rows), site.path
        if site.kind == "while":
            assert np.array_equal(taps.trip_counts[site.path], taps.ran[site.path].sum(-1))
        if site.path in adjoints:
            check_rows(site, vector(site, adjoints[site.path]), "adjoint")
        elif gradient:
            assert may_lack_adjoint(site, gradient), dict(taps.skipped)
            assert attributes(site)[1] in taps.skipped[site.path]


@random_programs(10, gradient=st.sampled_from(["outside", "inside"]))
def test_the_adjoints_of_a_weight_sum_to_its_gradient(block, compiled, gradient):
    loss, gain = loss_of((Construct("nnx", bodies=(block,)), *block)), np.float32([1.1, 0.8])
    options = {"capture": "weight_adjoints", "max_steps": MAX_STEPS}
    tapped = (
        jaxtap.grad_with_taps(loss, **options) if gradient == "outside" else jaxtap.transform(jax.grad(loss), **options)
    )
    expected = run_once(lambda w, x: jax.grad(loss)(jax.numpy.concatenate([w, gain]), x), compiled)
    _, taps = run_once(lambda w, x: tapped(jax.numpy.concatenate([w, gain]), x), compiled)
    close(sum(np.reshape(rows, (-1, 2)).sum(0) for rows in jax.tree.leaves(taps.weight_adjoints)), expected[2:])


@random_programs(15)
def test_per_example_gradients_are_those_of_each_example(block, compiled):
    block = (Construct("tap"), *block)
    examples = np.stack([X, -0.5 * X], axis=1)
    expected = [Unrolling(block, W, x) for x in examples.T]
    hypothesis.assume(not any(site.within("invariant") for site in expected[0].sites.values()))
    step = lambda w, _: jax.vmap(jax.grad(loss_of(block), 1), (None, 1))(w, examples)
    grads, taps = run_once(jaxtap.transform(step, where=expected[0].where, max_steps=MAX_STEPS), compiled)
    for lane, each in enumerate(expected):
        close(grads[lane], each.x.adjoint)
        check_taps(jax.tree.map(lambda leaf, lane=lane: leaf[lane], taps), each, "inside")


@random_programs(15)
def test_each_row_of_a_jacobian_has_its_adjoints(block, compiled):
    expected = [Unrolling(block, W, X, seed=seed) for seed in np.eye(2)]
    jacobian = jax.jacobian(as_jax(block), (0, 1))
    found, taps = run_once(jaxtap.transform(jacobian, where=expected[0].where, max_steps=MAX_STEPS), compiled)
    for row, each in enumerate(expected):
        close([part[row] for part in found], [each.w.adjoint, each.x.adjoint])
        own = jax.tree.map(lambda leaf, row=row: leaf[row], (taps.adjoints, taps.carry_adjoints))
        check_taps(dataclasses.replace(taps, adjoints=own[0], carry_adjoints=own[1]), each, "inside")


def rows_of(site, events):
    """Each lane of each event, under its index on the site's leading axes."""
    for event in events:
        for lanes in map(tuple, np.argwhere(event.ran)):
            indices = {True: iter(lanes), False: iter(event.step)}
            yield tuple(int(next(indices[kind == "vmap"])) for kind, _ in site.axes), vector(site, event.value)[lanes]


@random_programs(30, gradient=st.sampled_from([None, "outside", "inside"]), buffer=st.sampled_from([None, 1, 2]))
def test_each_row_is_streamed_once(block, compiled, gradient, buffer):
    expected, loss, events = Unrolling(block, W, X), loss_of(block), []

    def watched(fn):
        return jaxtap.stream(fn, events.append, where=expected.where, buffer=buffer)

    if gradient is None:
        close(run_once(watched(loss), compiled), expected.loss)
    else:
        outside, inside = jax.grad(watched(loss), (0, 1)), watched(jax.grad(loss, (0, 1)))
        close(
            run_once(outside if gradient == "outside" else inside, compiled), (expected.w.adjoint, expected.x.adjoint)
        )
    jax.effects_barrier()

    assert {event.path for event in events} == {site.path for site in expected.sites.values() if site.rows}
    for site in expected.sites.values():
        for kind, field in zip(attributes(site), ("value", "adjoint"), strict=True):
            rows = list(rows_of(site, [event for event in events if (event.path, event.kind) == (site.path, kind)]))
            if field == "adjoint" and not rows and (gradient is None or may_lack_adjoint(site, "inside")):
                continue
            assert sorted(row for row, _ in rows) == sorted(site.rows), (site.path, kind)
            for row, value in rows:
                close(value, getattr(site.rows[row], field), site.path)


@random_programs(30, choice=st.integers(0, 100))
def test_a_patch_equals_the_edited_program(block, compiled, choice):
    # A derivative that the function takes or defines would ignore an edit within it, which is an error.
    sites = [site for site in Unrolling(block, W, X).sites.values() if not site.within("custom_vjp", "jvp")]
    hypothesis.assume(sites)
    chosen = sites[choice % len(sites)]
    expected = Unrolling(block, W, X, added={chosen.path: 0.125})

    edits = {"intermediates": {}, "carries": {}}
    for site in sites:
        edits[attributes(site)[0]][f"/{site.path}"] = lambda value: value
    added = (lambda carry: (carry[0], carry[1] + 0.125)) if chosen.kind == "while" else lambda value: value + 0.125
    edits[attributes(chosen)[0]][f"/{chosen.path}"] = added

    value, grads = run_once(jax.value_and_grad(jaxtap.patch(loss_of(block), **edits), (0, 1)), compiled)
    close(value, expected.loss)
    close(grads, (expected.w.adjoint, expected.x.adjoint))
