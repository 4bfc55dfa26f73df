"""Reducers that ask for `adjoint`, against zeros added by hand."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from devices import make_mesh
from jax.sharding import AxisType, PartitionSpec
from models import (
    MLP,
    XS,
    W,
    X,
    assert_close,
    energy,
    equations,
    layer,
    mixed_sites_answer,
    mixed_sites_loss,
    mlp_answer,
    mlp_loss,
    stack,
    zeros_added,
)

import jaxtap
from jaxtap import tap


def both(value, adjoint):
    """It tells the two apart, and is not zero where the adjoint is."""
    return jnp.sin(value) + 2 * adjoint


def own_gradient(loss, **options):
    return jaxtap.transform(jax.grad(loss), **options)


def events_of(fn, *args, around=lambda fn: fn, **options):
    events = []
    around(jaxtap.stream(fn, events.append, **options))(*args)
    jax.effects_barrier()
    return sorted(events, key=lambda event: event.step)


@pytest.mark.parametrize("wrap", [jaxtap.grad_with_taps, own_gradient])
def test_scopes_tags_and_carries_have_only_adjoints(wrap):
    _, taps = wrap(mixed_sites_loss, reduce=both)(X)
    assert_close({**taps.adjoints, **taps.carry_adjoints}, jax.tree.map(both, *mixed_sites_answer()))
    assert not taps.intermediates
    assert not taps.carries


def test_inputs_and_weights():
    capture = ["inputs", "input_adjoints", "weight_adjoints"]
    _, taps = jaxtap.grad_with_taps(mlp_loss, where="hidden", capture=capture, reduce=both)(MLP, X)
    gradients, to_input = jax.grad(mlp_loss, (0, 1))(MLP, X)
    assert_close(taps.input_adjoints["hidden"], both(X, to_input))
    assert_close(taps.weight_adjoints["hidden"], jax.tree.map(both, MLP, gradients)["params"]["hidden"])


def test_a_dict_has_the_ordinary_reducers_under_values_and_all_under_adjoints():
    reduce = {"sum": jnp.sum, "both": lambda value, site, adjoint: both(value, adjoint) * len(site.path)}
    _, taps = jaxtap.grad_with_taps(mlp_loss, where="out", reduce=reduce)(MLP, X)
    value, adjoint = (found["out"] for found in mlp_answer())
    assert_close(taps.intermediates["out"], {"sum": value.sum()})
    assert_close(taps.adjoints["out"], {"sum": adjoint.sum(), "both": both(value, adjoint) * len("Mlp/out")})


def one_example(x):
    return energy(layer(W, x))


def rows_by_hand():
    values, adjoints = zeros_added(lambda probe: energy(probe("layer", jnp.tanh(XS @ W))))
    return both(values["layer"], adjoints["layer"])


def sharded(fn):
    mesh, rows = make_mesh((4,), ("data",), (AxisType.Auto,)), PartitionSpec("data")
    return jax.shard_map(lambda x: fn(x[0])[None], mesh=mesh, in_specs=rows, out_specs=rows)


OVER_EXAMPLES = {
    "vmap": jax.vmap,
    "vmap of another axis": lambda fn: lambda xs: jax.vmap(jax.jit(fn), 2)(jnp.moveaxis(xs, 0, 2)),
    "scan of remat": lambda fn: lambda xs: jax.lax.map(jax.checkpoint(fn), xs),
    "shard_map": sharded,
}


@pytest.mark.parametrize("over", OVER_EXAMPLES.values(), ids=OVER_EXAMPLES)
def test_each_row_has_its_own_value(over):
    _, taps = jaxtap.grad_with_taps(lambda xs: over(one_example)(xs).sum(), where="layer", reduce=both)(XS)
    assert_close(taps.adjoints["layer"], rows_by_hand())


def test_the_shards_scores_of_a_replicated_weight_sum_to_its_score():
    loss = lambda variables: sharded(lambda x: mlp_loss(variables, x))(XS).sum()
    reduce = lambda value, adjoint: jnp.vdot(value, adjoint)
    _, taps = jaxtap.grad_with_taps(loss, where="out", capture="weight_adjoints", reduce=reduce)(MLP)
    expected = jax.tree.map(jnp.vdot, MLP, jax.grad(mlp_loss)(MLP, XS))["params"]["out"]
    assert_close(jax.tree.map(jnp.sum, taps.weight_adjoints["out"]), expected)


def test_one_jitted_function_serves_reducers_that_ask_and_others():
    step, (value, adjoint) = jax.jit(jax.grad(mlp_loss)), (found["out"] for found in mlp_answer())
    for reduce, expected in ((jnp.sin, jnp.sin(adjoint)), (both, both(value, adjoint))):
        assert_close(jaxtap.transform(step, where="out", reduce=reduce)(MLP, X)[1].adjoints["out"], expected)


def test_lanes_that_take_another_branch_hold_zeros():
    taken = np.array([True, False, True, False])
    loss = lambda x, is_taken: jax.lax.cond(is_taken, one_example, jnp.sum, x)
    _, taps = jaxtap.transform(jax.vmap(jax.grad(loss)), reduce=both)(XS, taken)
    assert_close(taps.adjoints["layer"], rows_by_hand() * taken[:, None, None])


def test_each_row_of_a_jacobian_gets_the_one_value():
    _, taps = jaxtap.transform(jax.jacrev(lambda x: tap(2 * x, "h") @ W), reduce=both)(X[0])
    assert_close(taps.adjoints["h"], both(2 * X[0], W.T))


def test_frozen_and_unused_values():
    def loss(x):
        used, _ = tap((2 * x, 3 * x), "pair")
        tap(4 * x, "unused")
        return jnp.sum(used * tap(jnp.cos(X), "frozen"))

    _, taps = jaxtap.grad_with_taps(loss, reduce=both)(X)
    expected = {"pair": (both(2 * X, jnp.cos(X)), both(3 * X, 0)), "unused": both(4 * X, 0)}
    assert_close(dict(taps.adjoints), expected | {"frozen": both(jnp.cos(X), 2 * X)})


def test_the_inputs_of_a_scope_and_one_that_the_backward_pass_misses():
    def loss(x):
        first, second, third = 2 * x, 3 * x, 4 * x
        with jax.named_scope("mix"):
            h = first * second * (third > 0)
        return h.sum()

    _, taps = jaxtap.grad_with_taps(loss, capture="input_adjoints", reduce=both)(X)
    assert_close(taps.input_adjoints["mix"], (both(2 * X, 3 * X * (X > 0)), both(3 * X, 2 * X * (X > 0)), None))
    assert "does not reach its leaves [2]" in taps.skipped["mix"]["input_adjoints"]


@pytest.mark.parametrize("inside", [jax.jit, jax.checkpoint])
def test_nested_gradients_give_the_outermost_adjoint(inside):
    def penalty(site, x):
        return energy(jax.grad(inside(lambda x: energy(site(jnp.tanh(x @ W)))))(x))

    adjoint = jax.grad(lambda zero: penalty(lambda h: h + zero, X))(0 * X)
    _, taps = own_gradient(lambda x: penalty(lambda h: tap(h, "h"), x), reduce=both)(X)
    assert_close(taps.adjoints["h"], both(jnp.tanh(X @ W), adjoint))


@pytest.mark.parametrize("is_outside", [False, True])
def test_a_stream_sends_one_event_for_each_step(is_outside):
    fn, around = (mixed_sites_loss, jax.grad) if is_outside else (jax.grad(mixed_sites_loss), jax.jit)
    events = events_of(fn, X, around=around, where="layer", reduce=both)
    assert [event.kind for event in events] == ["adjoints"] * 2
    assert_close(stack([event.value for event in events]), jax.tree.map(both, *mixed_sites_answer())["layer"])


def test_watch_logs_a_training_call_and_says_why_not_an_evaluation():
    seen = []
    step = lambda variables, trains: (jax.grad(mlp_loss) if trains else mlp_loss)(variables, X)
    watched = jaxtap.watch(jax.jit(step, static_argnums=1), lambda taps, _: seen.append(taps), where="out", reduce=both)
    watched(MLP, True), watched(MLP, False)
    assert_close(seen[0].adjoints["out"], jax.tree.map(both, *mlp_answer())["out"])
    assert list(seen[0].weight_adjoints["out"]) == ["bias", "kernel"]
    assert not jax.tree.leaves(seen[1])
    assert "grad_with_taps" in seen[1].skipped["out"]["adjoints"]


def widening(inside):
    def step(h, _):
        wide = tap(jnp.tile(h, 64), "wide")  # No derivative reads it.
        return tap(wide.reshape(2, 64, 3).mean(1), "narrow") @ W, None

    return lambda x: jax.lax.scan(inside(step), x, length=50)[0].sum()


def temporary_bytes(tapped):
    return jax.jit(tapped).lower(X).compile().memory_analysis().temp_size_in_bytes


def test_a_value_is_stored_only_if_it_is_selected_and_not_recomputed():
    every_row, product = 50 * 2 * 192 * 4, lambda value, adjoint: jnp.vdot(value, adjoint)
    plain, recomputed = widening(lambda step: step), widening(jax.checkpoint)
    assert temporary_bytes(jaxtap.grad_with_taps(plain, where="wide", reduce=product)) >= every_row
    assert temporary_bytes(jaxtap.grad_with_taps(recomputed, where="wide", reduce=product)) < every_row / 4
    assert temporary_bytes(own_gradient(plain, where="narrow", reduce=product)) < every_row / 4


def test_no_value_is_kept_for_an_ordinary_reducer():
    jaxpr = jax.make_jaxpr(own_gradient(widening(lambda step: step), reduce=jnp.sum))(X).jaxpr
    assert not [var for eqn in equations(jaxpr) for var in eqn.outvars if var.aval.shape == (50, 2, 192)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxtap.transform(one_example, reduce=both)(X), "differentiates nothing.*grad_with_taps"),
        (lambda: jaxtap.transform(one_example, reduce={"a": both, "b": jnp.sum})(X), "differentiates nothing"),
        (lambda: jaxtap.stream(one_example, reduce=both)(X), "nothing differentiates this call"),
        (lambda: jaxtap.grad_with_taps(one_example, capture="weights", reduce=both), "Add 'weight_adjoints'"),
        (lambda: jaxtap.transform(one_example, capture=["tangents", "adjoints"], reduce=both), "ordinary reducer"),
        (lambda: jaxtap.stream(one_example, when=both), "`when` has the parameter 'adjoint'"),
    ],
)
def test_an_adjoint_that_cannot_be_given(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def rounding_error(value, dtype):
    return np.asarray(value).astype(dtype).astype(np.float64) - np.asarray(value)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_rounding_is_the_adjoint_times_the_error(dtype):
    value, adjoint = (found["layer"] for found in mixed_sites_answer())
    changes, rounding, mask = adjoint * rounding_error(value, dtype), jaxtap.rounding(dtype), np.array([[1], [0]]) > 0
    reduce = {"all": rounding, "first": lambda value, adjoint: rounding(value, adjoint, mask=mask)}
    _, taps = jax.jit(jaxtap.grad_with_taps(mixed_sites_loss, where="layer", reduce=reduce))(X)
    assert_close(taps.adjoints["layer"], {"all": changes.sum((1, 2)), "first": changes[:, 0].sum(1)}, atol=1e-6)


def test_rounding_a_complex_value_changes_a_linear_loss_by_just_that():
    value, loss = X[0] + 1j * X[1], lambda z: jnp.sum((2 - 3j) * z).real
    error = rounding_error(X[0], np.float16) + 1j * rounding_error(X[1], np.float16)
    assert_close(jaxtap.rounding(jnp.float16)(value, jax.grad(loss)(value)), loss(error), atol=1e-9)


def test_rounding_at_the_ends_of_the_range():
    masked_logits, adjoint = np.float32([-np.inf, np.finfo(np.float32).min, 257]), np.float32([0, 0, 2])
    assert jaxtap.rounding(jnp.bfloat16)(masked_logits, adjoint) == -2
    assert jaxtap.rounding(jnp.float64)(masked_logits, adjoint) == 0
    assert jaxtap.rounding(jnp.float32)(np.float64(1 + 2**-40), np.float64(1)) == -(2**-40)
    assert np.isnan(jaxtap.rounding(jnp.float16)(np.float32([np.nan, 1e5]), np.float32([1, 1])))


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float16])
def test_the_rounding_of_overflows_is_infinite_with_and_without_debug_nans(dtype):
    estimate = lambda: jax.jit(jaxtap.rounding(dtype))(np.float32([1e5, -1e5, 1]), np.ones(3, np.float32))
    assert estimate() == np.inf
    with jax.debug_nans(True):
        assert estimate() == np.inf


def test_bad_arguments_of_rounding():
    for dtype in (jnp.int8, "nonsense", X):
        with pytest.raises(ValueError, match="takes a floating-point dtype"):
            jaxtap.rounding(dtype)
    with pytest.raises(ValueError, match=r"one shape, not \(2, 3\) and \(3,\)"):
        jaxtap.rounding(jnp.float16)(X, X[0])
