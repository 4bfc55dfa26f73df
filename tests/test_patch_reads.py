"""Edits that read other sites, that are for some steps only, and rules for outputs that the loss ignores."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from flax import nnx
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from models import XS, W, X, assert_close, energy, scoped
from stepping import step_through

import jaxtap
from jaxtap import patch, tap

assert_near = functools.partial(assert_close, tol=1e-4, atol=1e-5)
both_sides = pytest.mark.parametrize("side", ["outside", "inside"])


def assert_same_gradient(side, loss, by_hand, x=X, **edits):
    """With the gradient outside `patch`, or inside."""
    inside, outside = patch(jax.value_and_grad(loss), **edits), jax.value_and_grad(patch(loss, **edits))
    found = step_through(inside if side == "inside" else outside, x)
    assert_near(found, step_through(jax.value_and_grad(by_hand), x))


def early(x):
    return jnp.sin(tap(x @ W, "early"))


def late(x):
    return jnp.cos(tap(x @ W, "late"))


def times_early(h, taps):
    return h * taps.intermediates["early"]


READ_EARLY = {"intermediates": {"late": times_early}, "read": "early"}


def sharded(fn, axis_type=AxisType.Auto):
    return jax.shard_map(fn, mesh=make_mesh((2,), ("data",), (axis_type,)), in_specs=P("data"), out_specs=P("data"))


@both_sides
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.checkpoint], ids=["bare", "jit", "remat"])
@pytest.mark.parametrize("around", [lambda fn: fn, jax.vmap, sharded], ids=["alone", "vmap", "shard_map"])
def test_an_edit_reads_across_constructs_and_gradients_flow_through_the_read(side, wrap, around):
    loss = lambda x: energy(around(lambda x: wrap(late)(wrap(early)(x)))(x))
    assert_same_gradient(side, loss, lambda x: energy(jnp.cos(jnp.sin(x @ W) @ W * (x @ W))), **READ_EARLY)


@both_sides
def test_an_edit_reads_this_step_within_a_loop_and_all_rows_after_it(side):
    def loss(x, within=lambda h, first: h, after=lambda y, rows: y):
        def step(x, _):
            first = tap(x @ W, "early")
            return jnp.cos(within(tap(jnp.sin(first), "late"), first)), first

        y, rows = jax.vmap(lambda x: lax.scan(step, x, length=4))(x)
        return energy(after(tap(y, "last"), rows))

    after = lambda y, rows: y + rows[:, 1] * rows[0, 3]
    edits = {"late": times_early, "last": lambda y, taps: after(y, taps.intermediates["early"])}
    by_hand = functools.partial(loss, within=jnp.multiply, after=after)
    assert_same_gradient(side, loss, by_hand, intermediates=edits, read="early")


@both_sides
def test_an_edit_reads_edited_values_inputs_and_carries(side):
    def loss(x):
        h = scoped("early", jnp.sin)(x)
        return energy(tap(lax.scan(lambda h, _: (2 * h, None), h, length=2)[0], "late"))

    edit = lambda h, taps: h + taps.inputs["early"] * taps.intermediates["early"] * taps.carries["scan"][0]
    by_hand = lambda x: energy(4 * (h := jnp.exp(jnp.sin(x))) + x * h * 2 * h)
    assert_same_gradient(side, loss, by_hand, intermediates={"early": jnp.exp, "late": edit}, read=["early", "scan"])


@both_sides
def test_an_edit_in_a_shard_map_or_a_branch_reads_a_site_before_it(side):
    def loss(x, edit=lambda h, first: h):
        first = tap(x.sum(0), "early")
        branch = lambda x: lax.cond(x.sum() < 99, lambda: jnp.cos(edit(tap(x @ W, "late"), first)), lambda: x)
        return energy(sharded(branch)(x))

    assert_same_gradient(side, loss, functools.partial(loss, edit=jnp.multiply), **READ_EARLY)


@pytest.mark.parametrize("around", [jax.jit, jax.vmap, lambda fn: functools.partial(lax.map, fn), sharded])
def test_an_edit_under_the_gradient_reads_a_teacher_outside_it(around):
    def step(x, edit=lambda h, teacher: h):
        teacher = tap(x @ W, "early")
        return jax.grad(lambda x: energy(jax.checkpoint(lambda x: jnp.cos(edit(tap(x @ W, "late"), teacher)))(x)))(x)

    by_hand = functools.partial(step, edit=jnp.multiply)
    assert_near(step_through(patch(around(step), **READ_EARLY), X), step_through(around(by_hand), X))


def test_an_outer_gradient_flows_through_a_read_under_an_inner_one():
    def loss(x, edit=lambda h, first: h):
        first = tap(x @ W, "early")
        inner = jax.grad(lambda x: energy(jnp.cos(edit(tap(x @ W, "late"), first))))
        return energy(jax.jit(inner)(x) + inner(2 * x))

    assert_same_gradient("inside", loss, functools.partial(loss, edit=jnp.multiply), **READ_EARLY)


def test_an_edit_after_the_gradient_reads_a_site_under_it():
    step = lambda x: tap(jax.grad(lambda x: energy(jax.checkpoint(early)(x)))(x), "late")
    assert_near(step_through(patch(step, **READ_EARLY), X), step(X) * (X @ W))


@both_sides
def test_an_adjoint_edit_and_a_rule_read_the_forward_pass(side):
    loss = lambda x: energy(jax.vmap(lambda x: scoped("wave", jnp.cos)(tap(early(x), "late")))(x))
    rule = lambda call, adjoint, taps, inputs: (adjoint * inputs * taps.intermediates["early"], None)
    edits = {"adjoints": {"late": times_early}, "backward": {"wave": rule}, "read": "early"}
    found = step_through(patch(jax.grad(loss), **edits) if side == "inside" else jax.grad(patch(loss, **edits)), X)
    first, h = X @ W, jnp.sin(X @ W)
    assert_near(found, (jax.grad(energy)(jnp.cos(h)) * h * first * first * jnp.cos(first)) @ W.T)


@both_sides
def test_an_edit_reads_a_site_within_one_that_has_a_rule(side):
    loss = lambda x: energy(late(scoped("block", early)(x)))
    by_hand = lambda x: energy(jnp.cos(lax.stop_gradient(jnp.sin(x @ W)) @ W * (x @ W)))
    assert_same_gradient(side, loss, by_hand, backward={"block": lambda call, adjoint: (None, None)}, **READ_EARLY)


def in_branches(x):
    return lax.cond(x.sum() > 0, late, early, x)


def in_while(x):
    return lax.while_loop(lambda x: x.sum() > 99, early, x)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: early(late(x)), "has not run yet"),
        (lambda x: lax.scan(lambda x, _: (early(late(x)), None), x, length=2), "has not run yet"),
        (in_branches, "in a branch"),
        (jax.vmap(in_branches), "in a branch"),
        (lambda x: late(lax.cond(x.sum() > 0, early, jnp.sin, x)), "in a branch"),
        (jax.vmap(lambda x: late(lax.cond(x.sum() > 0, early, jnp.sin, x))), "in a branch"),
        (lambda x: late(in_while(x)), "while that has ended"),
        (lambda x: late(sharded(early)(x)), "shard_map that has ended"),
    ],
)
def test_a_read_that_cannot_be_given_names_both_sites(fn, cause):
    with pytest.raises(KeyError, match=f"edit of 'late' cannot read 'early': .*{cause}"):
        patch(fn, **READ_EARLY)(X)


def test_an_edit_reads_within_its_own_branch_under_vmap():
    fn = lambda x, branch=lambda x: jax.jit(late)(early(x)): lax.cond(x[0] > X[:, 0].mean(), branch, jnp.sin, x)
    by_hand = functools.partial(fn, branch=lambda x: jnp.cos(jnp.sin(x @ W) @ W * (x @ W)))
    assert_near(step_through(patch(jax.vmap(fn), **READ_EARLY), X), jax.vmap(by_hand)(X))


def test_taps_without_read_and_inputs_of_a_tag_are_refused():
    with pytest.raises(ValueError, match=r"'late' asks for `taps`.*`read`"):
        patch(late, intermediates={"late": times_early})
    with pytest.raises(ValueError, match=r"'late'.*a tag has none"):
        patch(late, intermediates={"late": lambda h, inputs: h})(X)
    with pytest.raises(jaxtap.NoMatchError, match="early"):
        patch(late, **READ_EARLY)(X)


def test_edits_that_share_a_counter_and_a_value_are_refused_beside_a_kept_program():
    fn = jax.jit(lambda x: tap(2 * tap(2 * x, "h"), "h"))
    layers, seen = itertools.count(), {}

    def skip_connection(h):
        layer = next(layers)
        seen[layer] = h
        return h + seen[0] if layer == 1 else h

    assert patch(fn, intermediates={"h": lambda h: h})(1.0) == 4
    with pytest.raises(ValueError, match=r"h#1.*`read`"):
        patch(fn, intermediates={"h": skip_connection})(1.0)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.vmap, jax.grad], ids=["bare", "vmap", "grad"])
def test_an_edit_that_changes_nnx_state_is_refused_and_leaves_it_as_it_was(wrap):
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    fn = lambda dropout, x: wrap(lambda x: tap(x, "h").sum())(x)
    with pytest.raises(ValueError, match=r"'h' changes the state"):
        patch(fn, intermediates={"h": lambda h, args: args[0](h)})(dropout, X)
    assert dropout.rngs.count[...] == 0


# Steps.


def layers(x, edit=lambda h, frame, layer: h):
    def frame(x, frame):
        layer = lambda x, layer: (x + jnp.sin(edit(scoped("h", jnp.dot)(x, W), frame, layer)), None)
        return scoped("layers", lambda x: lax.scan(layer, x, jnp.arange(4)))(x)

    return energy(lax.scan(frame, x, jnp.arange(2))[0])


@both_sides
@pytest.mark.parametrize(("steps", "chosen"), [([3, -3], [3, 1]), (slice(None, None, -2), [3, 1]), (slice(2), [0, 1])])
def test_a_replacement_has_a_row_for_each_chosen_step(side, steps, chosen):
    edit = lambda h, frame, layer: jnp.select([layer == each for each in chosen], list(XS[:2]), h)
    assert_same_gradient(side, layers, functools.partial(layers, edit=edit), intermediates={"h": XS[:2]}, steps=steps)


@both_sides
def test_each_loop_may_have_its_own_steps(side):
    edit = lambda h, frame, layer: jnp.where((frame == 1) & (layer == 2), jnp.cos(h), h)
    edits = {"intermediates": {"h": jnp.cos}, "steps": {"/scan": [1], "layers/scan": [2]}}
    assert_same_gradient(side, layers, functools.partial(layers, edit=edit), **edits)


@both_sides
@pytest.mark.parametrize(
    "edits",
    [{"adjoints": {"h": jnp.zeros_like}}, {"adjoints": {"h": 0.0}}, {"backward": {"h": lambda *_: (None, None)}}],
)
def test_the_backward_pass_is_edited_at_the_chosen_steps_only(side, edits):
    edit = lambda h, frame, layer: jnp.where(layer == 1, lax.stop_gradient(h), h)
    assert_same_gradient(side, layers, functools.partial(layers, edit=edit), steps=[1], **edits)


@both_sides
def test_an_edit_that_is_undefined_at_other_steps_puts_no_nan_into_the_gradient(side):
    loss = lambda x: lax.map(lambda x: tap(x, "h"), x).sum()
    by_hand = lambda x: x[0] + jnp.sqrt(x[1])
    assert_same_gradient(side, loss, by_hand, np.float32([-1, 4]), intermediates={"h": jnp.sqrt}, steps=[1])


def test_steps_of_a_while_loop():
    count = lambda x: lax.while_loop(lambda x: x < 10, lambda x: tap(x + 1, "next"), x)
    assert patch(count, intermediates={"next": jnp.array([0.5, 9.25])}, steps=[1, 3])(0.0) == 10.25
    with pytest.raises(ValueError, match=r"'next'.*from its start"):
        patch(count, intermediates={"next": 0.0}, steps=[-1])(0.0)


def test_one_captured_row_goes_back_only_with_its_step():
    y, taps = jaxtap.transform(layers, where="h", steps=[1])(X)
    with pytest.raises(ValueError, match=r"'layers/h'.*one row for 4 steps.*steps=\[0\]"):
        patch(layers, intermediates=taps.intermediates)(X)
    assert_near(step_through(patch(layers, intermediates=taps.intermediates, steps=[1]), X), y)


@pytest.mark.parametrize("steps", [[4], slice(4, 9)])
def test_a_step_that_does_not_exist_names_the_site(steps):
    with pytest.raises(ValueError, match=r"layers/h"):
        patch(jax.grad(layers), intermediates={"h": 0.0}, steps=steps)(X)


# Outputs that the loss ignores.


class WithNorm(nnx.Module):
    def __call__(self, w):
        return 3 * w, jnp.linalg.norm(w)


@both_sides
@pytest.mark.parametrize("around", [lambda fn: fn, jax.vmap], ids=["bare", "vmap"])
@pytest.mark.parametrize("scale", [None, 2.0])
def test_a_rule_makes_no_nan_of_an_output_that_the_loss_ignores(side, around, scale):
    def loss(w):
        tripled, norm = around(WithNorm())(w)
        return tripled.sum(), norm

    scaled = lambda adjoint: jax.tree.map(lambda each: scale * each, adjoint) if scale else adjoint
    edits = {"backward": {"WithNorm": lambda call, adjoint: call.pullback(scaled(adjoint))}}
    gradient = functools.partial(jax.grad, has_aux=True)
    patched = patch(gradient(loss), **edits) if side == "inside" else gradient(patch(loss, **edits))
    assert_near(step_through(patched, np.zeros((2, 3), np.float32))[0], np.full((2, 3), 3 * (scale or 1)))


def test_a_rule_may_give_such_an_output_an_adjoint():
    rule = lambda call, adjoint: call.pullback((adjoint[0], adjoint[1] + 1))
    patched = patch(lambda w: WithNorm()(w)[0].sum(), backward={"WithNorm": rule})
    assert_near(step_through(jax.grad(patched), X), 3 + X / np.linalg.norm(X))


@both_sides
def test_a_rule_under_vmap_in_a_shard_map_that_checks_types(side):
    def loss(x):
        return energy(sharded(lambda x: jax.vmap(scoped("layer", jnp.dot), (0, None))(x[0], x[0, 0] * W)[None])(x))

    assert_same_gradient(side, loss, loss, XS[:2], backward={"layer": lambda call, adjoint: call.pullback(adjoint)})
