"""`patch` against the same programs edited by hand."""

import dataclasses
import functools
import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import first_devices, make_mesh
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from models import ONE_TWO, assert_close

import jaxtap
from jaxtap import patch, tap

XS = jnp.array([0.5, -1.0, 2.0, 0.25])
BATCH = jnp.array([[0.5, -1.0], [2.0, 0.25], [-0.5, 1.5]])

assert_near = functools.partial(assert_close, tol=1e-4, atol=1e-5)


def assert_near_with_gradients(found, expected, *args):
    argnums = tuple(range(len(args)))
    assert_near(*(jax.jit(jax.value_and_grad(fn, argnums))(*args) for fn in (found, expected)))


def scale_gradient(x, factor):
    return factor * x + lax.stop_gradient(x - factor * x)


def net(x):
    with jax.named_scope("wave"):
        h = jnp.sin(x)
    return (tap(h * x, "product") ** 2).sum()


def recurrence(w, wrap=lambda step: step, reverse=False):
    def step(h, x):
        with jax.named_scope("cell"):
            h = jnp.sin(w * h + x)
        return h, h

    return lax.scan(wrap(step), jnp.float32(1), XS, reverse=reverse)[1].sum()


def unrolled(w, edit, order=range(4)):
    h, total = 1.0, 0.0
    for index in order:
        h = edit(jnp.sin(w * h + XS[index]), index)
        total += h
    return total


def doubling(x):
    return lax.while_loop(lambda x: x < 100, lambda x: tap(2 * x, "double"), x)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return jnp.tanh(nn.Dense(2, name="dense", bias_init=nn.initializers.ones)(x)), None


class Tower(nn.Module):
    remat: bool = False

    @nn.compact
    def __call__(self, x):
        layer = nn.remat(Layer) if self.remat else Layer
        layers = nn.scan(layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return layers(name="layers")(x, None)[0].sum()


@pytest.fixture(scope="module")
def tower():
    return jax.jit(Tower().init)(jax.random.key(0), BATCH)


def tower_by_hand(variables, x, dense=lambda x, kernel, bias, index: x @ kernel + bias):
    weights = variables["params"]["layers"]["dense"]
    for index in range(3):
        x = jnp.tanh(dense(x, weights["kernel"][index], weights["bias"][index], index))
    return x.sum()


def scaled_rule(for_inputs, for_weights):
    def rule(call, adjoint):
        inputs, weights = call.pullback(adjoint)
        return jax.tree.map(lambda g: for_inputs * g, inputs), jax.tree.map(lambda g: for_weights * g, weights)

    return rule


# Forward edits.


def test_a_function_edits_a_scope_and_a_tag():
    patched = patch(net, intermediates={"wave": jnp.exp, "product": lambda h: h + 1})
    assert_near_with_gradients(patched, lambda x: ((jnp.exp(jnp.sin(x)) * x + 1) ** 2).sum(), XS)


def test_gradients_flow_into_a_replacement_and_a_closure():
    def patched(x, wave, scale):
        return patch(net, intermediates={"wave": wave, "product": lambda h: scale * h})(x)

    assert_near_with_gradients(patched, lambda x, wave, scale: ((scale * wave * x) ** 2).sum(), XS, XS + 1, 2.0)


def test_ops_and_checkpoint_names_can_be_edited():
    def fn(x):
        return checkpoint_name(jax.nn.relu(x) + 1, "saved").sum()

    patched = patch(fn, intermediates={"@relu": jnp.negative, "saved": jnp.square})
    assert_near_with_gradients(patched, lambda x: ((1 - jnp.maximum(x, 0)) ** 2).sum(), XS)


def test_edits_of_one_site_apply_in_dict_order():
    edits = {"x": lambda x: x + 1, "/x": lambda x: 10 * x, re.compile("x"): lambda x: x - 3}
    assert patch(lambda x: tap(x, "x"), intermediates=edits)(1.0) == 17
    assert patch(lambda x: tap(x, "x"), intermediates=dict(reversed(edits.items())))(1.0) == -19


def test_a_pattern_edits_every_site_that_it_matches():
    def fn(x):
        return tap(tap(x, "h") * 2, "h")

    assert patch(fn, intermediates={"h": lambda h: h + 1})(1.0) == 5
    assert patch(fn, intermediates={"h#1": lambda h: h + 1})(1.0) == 3


def test_an_input_edit_reaches_that_site_alone():
    assert_near_with_gradients(
        patch(net, inputs={"wave": lambda x: 3 * x}), lambda x: ((jnp.sin(3 * x) * x) ** 2).sum(), XS
    )


def test_pytrees_integers_and_keys_can_be_edited():
    class Chooser(nn.Module):
        def __call__(self, x, key):
            return {"index": x.argmax(), "key": jax.random.fold_in(key, 0)}

    def fn(x, key):
        value = Chooser(name="choice").apply({}, x, key)
        return x[value["index"]] + jax.random.uniform(value["key"])

    other = jax.random.key(1)
    for edit in (lambda v: {"index": v["index"] - 1, "key": other}, {"index": 1, "key": other}):
        assert_near(patch(fn, intermediates={"choice": edit})(XS, jax.random.key(0)), XS[1] + jax.random.uniform(other))


def test_an_edit_keeps_half_precision_and_weak_types():
    def fn(x):
        return tap(jnp.asarray(2.0), "weak") * tap(x, "half")

    patched = patch(fn, intermediates={"weak": lambda w: w + jnp.float32(1), "half": lambda x: x * 0.5})
    result = patched(XS.astype(jnp.bfloat16))
    assert (result.dtype, result.tolist()) == (jnp.bfloat16, (1.5 * XS).tolist())


def test_a_second_call_sees_a_changed_closure():
    scale = [2.0]
    patched = patch(jax.jit(lambda x: tap(x, "x")), intermediates={"x": lambda x: scale[0] * x})
    first, scale[0] = patched(1.0), 3.0
    assert (first, patched(1.0)) == (2, 3)


def test_an_edit_never_leaks_into_the_function_itself():
    jitted = jax.jit(net)
    assert patch(jitted, intermediates={"product": jnp.zeros_like})(XS) == 0
    assert_near(jitted(XS), ((jnp.sin(XS) * XS) ** 2).sum())


# Loops, branches, lanes and shards.


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("wrap", [lambda step: step, jax.checkpoint], ids=["plain", "remat"])
def test_step_is_the_row_of_xs(wrap, reverse):
    patched = patch(lambda w: recurrence(w, wrap, reverse), intermediates={"cell": lambda h, step: h * (step[0] + 2)})
    order = range(4)[:: -1 if reverse else 1]
    assert_near_with_gradients(patched, lambda w: unrolled(w, lambda h, i: h * (i + 2), order), 0.7)


def test_step_is_passed_only_to_a_parameter_without_a_default():
    edits = {"x": lambda x, step=5: x + step, "/x": lambda x, *, step: x * (step == ())}
    assert patch(lambda x: tap(x, "x"), intermediates=edits)(1.0) == 6


@pytest.mark.parametrize("reverse", [False, True])
def test_a_replacement_has_a_row_for_each_step(reverse):
    def fn(rows):
        return patch(
            lambda: lax.scan(lambda _, x: ((), tap(x, "x") * x), (), XS, reverse=reverse)[1].sum(),
            intermediates={"x": rows},
        )()

    assert_near_with_gradients(fn, lambda rows: rows @ XS, jnp.arange(4.0))


def test_nested_loops_give_steps_and_rows_outermost_first():
    def fn(xs):
        return lax.map(lambda row: lax.map(lambda x: tap(x, "x"), row), xs)

    assert_near(patch(fn, intermediates={"x": 2 * BATCH})(BATCH), 2 * BATCH)
    numbered = patch(fn, intermediates={"x": lambda x, step: 10.0 * step[0] + step[1]})(BATCH)
    assert numbered.tolist() == [[0, 1], [10, 11], [20, 21]]


def test_a_value_that_is_the_same_at_every_step_is_edited_at_each():
    def fn(w):
        return lax.scan(lambda total, x: (total + x * tap(w * w, "fixed"), None), 0.0, XS)[0]

    patched = patch(fn, intermediates={"fixed": lambda v, step: v * step[0]})
    assert_near_with_gradients(patched, lambda w: w * w * (XS @ jnp.arange(4.0)), 3.0)


def test_a_carry_edit_leaves_that_step_s_output_alone():
    def fn(x):
        return lax.scan(lambda c, _: ({"a": c["a"] + 1, "b": 2 * c["b"]}, c["a"] + 1), {"a": x, "b": x}, length=3)

    carry, ys = patch(fn, carries={"scan": lambda c: c | {"a": 10 * c["a"]}})(jnp.float32(1))
    assert (carry["a"], carry["b"], ys.tolist()) == (2110, 8, [2, 21, 211])


def test_a_fori_loop_s_carry_has_no_counter():
    def fn(x):
        return lax.fori_loop(0, 3, lambda i, x: x + i, x)

    assert patch(fn, carries={"scan": lambda x: 2 * x})(jnp.float32(1)) == 16
    assert patch(fn, carries={"scan": jnp.array([5.0, 6.0, 7.0])})(jnp.float32(1)) == 7


def test_an_edit_of_a_carry_that_the_body_passes_on_is_refused():
    def fn(x):
        return lax.scan(lambda c, _: ((c[0], c[1] + c[0]), None), (x, x), length=2)[0][1]

    with pytest.raises(ValueError, match="scan"):
        patch(fn, carries={"scan": lambda c: (jnp.float32(5), c[1])})(jnp.float32(1))


def test_an_edit_can_end_a_while_loop():
    patched = patch(doubling, carries={"while": lambda x, step: jnp.where(step[0] == 2, x + 1000, x)})
    assert patched(jnp.float32(1)) == 1008


def test_a_while_loop_goes_on_unedited_past_the_last_row():
    assert patch(doubling, intermediates={"double": jnp.array([3.0, 7.0])})(jnp.float32(1)) == 112


def over_lanes(fn, side, **edits):
    return patch(jax.vmap(fn), **edits) if side == "inside" else jax.vmap(patch(fn, **edits))


both_sides = pytest.mark.parametrize("side", ["inside", "outside"])


@both_sides
def test_lanes_that_have_left_a_while_loop_are_not_edited(side):
    assert over_lanes(doubling, side, carries={"while": lambda x: x + 1})(jnp.array([20.0, 60, 200])).tolist() == [
        167,
        121,
        200,
    ]


@both_sides
def test_only_the_branch_that_is_taken_is_edited(side):
    def fn(x):
        return lax.cond(x > 0, lambda: tap(x, "up"), lambda: tap(x, "down"))

    assert_near(over_lanes(fn, side, intermediates={"up": lambda x: x + 10})(XS), jnp.where(XS > 0, XS + 10, XS))


@both_sides
def test_a_function_sees_one_example(side):
    patched = over_lanes(lambda x: tap(x, "x"), side, intermediates={"x": lambda x: x - x.mean()})
    assert_near(patched(BATCH), BATCH - BATCH.mean(1, keepdims=True))


def test_a_replacement_has_the_axes_of_vmaps_and_loops_outermost_first():
    def scan_of_vmap(xs):
        return lax.map(jax.vmap(lambda x: tap(x, "x")), xs)

    vmap_of_scan = jax.vmap(lambda column: lax.map(lambda x: tap(x, "x"), column), in_axes=1)
    assert_near(patch(scan_of_vmap, intermediates={"x": 2 * BATCH})(BATCH), 2 * BATCH)
    assert_near(patch(vmap_of_scan, intermediates={"x": 2 * BATCH.T})(BATCH), 2 * BATCH.T)


def test_shards_are_edited_by_function_and_by_rows():
    mesh = make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
    fn = jax.shard_map(lambda x: lax.psum((tap(x, "x") * x).sum(), "d"), mesh=mesh, in_specs=P("d"), out_specs=P())
    assert_near_with_gradients(patch(fn, intermediates={"x": jnp.sin}), lambda x: jnp.sin(x) @ x, XS)
    assert_near_with_gradients(lambda x, rows: patch(fn, intermediates={"x": rows[:, None]})(x), jnp.dot, XS, XS + 1)
    assert_near_with_gradients(patch(fn, adjoints={"x": lambda g: 3 * g}), lambda x: scale_gradient(x, 3) @ x, XS)


def test_one_vmap_sweeps_a_patch_over_the_layers(tower):
    def ablated(layer):
        edit = lambda y, step: jnp.where(step[0] == layer, 0.5, y)
        return patch(Tower().apply, intermediates={"dense": edit})(tower, BATCH)

    def by_hand(layer):
        return tower_by_hand(tower, BATCH, lambda x, k, b, i: jnp.full_like(x, 0.5) if i == layer else x @ k + b)

    assert_near(jax.jit(jax.vmap(ablated))(jnp.arange(3)), jnp.stack([by_hand(layer) for layer in range(3)]))


def test_vmap_over_replacements():
    found = jax.vmap(lambda rows: patch(recurrence, intermediates={"cell": rows})(0.7))(jnp.stack([XS, 2 * XS]))
    assert found.tolist() == [1.75, 3.5]


def test_what_transform_captures_can_be_patched_back_in(tower):
    expected, taps = jaxtap.transform(Tower().apply, where="layers")(tower, BATCH)
    assert_near(patch(Tower().apply, intermediates=taps.intermediates)(tower, -BATCH), expected)


# Adjoint edits.


def patched_gradient(loss, side, **edits):
    return patch(jax.grad(loss), **edits) if side == "inside" else jax.grad(patch(loss, **edits))


@both_sides
def test_an_adjoint_edit_changes_only_the_backward_pass(side):
    edits = {"wave": lambda g: jnp.clip(g, -0.5, 0.5)}
    assert_near(patch(net, adjoints=edits)(XS), net(XS))
    at_product = 2 * jnp.sin(XS) * XS
    expected = at_product * jnp.sin(XS) + jnp.clip(at_product * XS, -0.5, 0.5) * jnp.cos(XS)
    assert_near(patched_gradient(net, side, adjoints=edits)(XS), expected)


@both_sides
@pytest.mark.parametrize("reverse", [False, True])
def test_an_adjoint_edit_gets_the_step_of_the_forward_pass(side, reverse):
    edits = {"cell": lambda g, step: g * (step[0] + 2)}
    found = patched_gradient(lambda w: recurrence(w, jax.checkpoint, reverse), side, adjoints=edits)(0.7)
    assert_near(
        found, jax.grad(unrolled)(0.7, lambda h, i: scale_gradient(h, i + 2), range(4)[:: -1 if reverse else 1])
    )


@both_sides
def test_adjoints_are_replaced_row_by_row(side):
    def loss(xs):
        return lax.map(lambda x: tap(3 * x, "y") ** 2, xs).sum()

    assert_near(patched_gradient(loss, side, adjoints={"y": XS + 1})(XS), 3 * (XS + 1))


@both_sides
def test_a_carry_s_adjoint_can_be_edited(side):
    def loss(x):
        return lax.scan(lambda x, _: (3 * x, None), x, length=3)[0]

    assert patched_gradient(loss, side, adjoints={"scan": lambda g: jnp.minimum(g, 2)})(jnp.float32(1)) == 6


@both_sides
def test_adjoint_edits_apply_in_dict_order(side):
    edits = {"x": lambda g: g + 1, "/x": lambda g: 10 * g}
    assert patched_gradient(lambda x: 2 * tap(x, "x"), side, adjoints=edits)(1.0) == 30


def test_an_adjoint_edit_of_a_leaf_that_the_loss_ignores_needs_the_gradient_outside():
    def loss(x):
        return tap((2 * x, 10 * x), "pair")[0]

    edits = {"pair": lambda g: (g[1], g[0])}
    assert patched_gradient(loss, "outside", adjoints=edits)(jnp.float32(1)) == 10
    with pytest.raises(ValueError, match=r"pair.*Patch the loss"):
        patched_gradient(loss, "inside", adjoints=edits)(jnp.float32(1))


@both_sides
def test_the_adjoint_of_an_integer_leaf_is_none(side):
    def edit(adjoint):
        assert adjoint[1] is None
        return -adjoint[0], None

    loss = lambda x: jnp.multiply(*tap((x, x.astype(int)), "pair"))
    assert patched_gradient(loss, side, adjoints={"pair": edit})(jnp.float32(3)) == -3


def test_per_example_clipping_under_vmap():
    def loss(xs):
        return jax.vmap(lambda x: (tap(x, "x") ** 2).sum(), in_axes=1)(xs).sum()

    found = jax.grad(patch(loss, adjoints={"x": lambda g: g / jnp.linalg.norm(g)}))(BATCH)
    assert_near(found, BATCH / jnp.linalg.norm(BATCH, axis=0))


def test_an_adjoint_edit_may_close_over_a_traced_value():
    def gradient(factor):
        return jax.grad(patch(recurrence, adjoints={"cell": lambda g: factor * g}))(0.7)

    expected = [jax.grad(unrolled)(0.7, lambda h, _, f=factor: scale_gradient(h, f)) for factor in (0.5, 2.0)]
    assert_near(jax.jit(jax.vmap(gradient))(jnp.array([0.5, 2.0])), jnp.stack(expected))


def test_a_forward_and_an_adjoint_edit_of_one_site():
    patched = patch(lambda x: 2 * tap(x, "x"), intermediates={"x": jnp.square}, adjoints={"x": lambda g: g + 1})
    assert_near(jax.value_and_grad(patched)(3.0), (18.0, 18.0))


# Backward rules.


def test_a_straight_through_estimator_for_a_scope():
    def loss(x):
        with jax.named_scope("round"):
            y = jnp.round(2 * x)
        return (y**2).sum()

    def rule(call, adjoint):
        assert jax.tree.leaves(call.weights) == []
        return adjoint, call.weights

    assert_near(jax.value_and_grad(patch(loss, backward={"round": rule}))(XS), (loss(XS), 2 * jnp.round(2 * XS)))


def test_a_scope_s_rule_gets_all_that_flows_in_and_out():
    def loss(a, b):
        with jax.named_scope("both"):
            product, total = b * a, a + b
        return 2 * product + 3 * total + a

    def rule(call, adjoint):
        return (call.inputs[0] * adjoint[0], call.output[1] * adjoint[1]), None

    assert_near(jax.grad(patch(loss, backward={"both": rule}), (0, 1))(5.0, 7.0), (37.0, 14.0))


@pytest.mark.parametrize("remat", [False, True])
def test_a_rule_for_a_linen_module_under_scan(tower, remat):
    def by_hand(variables, x):
        dense = lambda x, k, b, _: scale_gradient(x, 2) @ scale_gradient(k, -3) + scale_gradient(b, -3)
        return tower_by_hand(variables, x, dense)

    assert_near_with_gradients(patch(Tower(remat).apply, backward={"dense": scaled_rule(2, -3)}), by_hand, tower, BATCH)


def test_rules_nest(tower):
    def by_hand(variables, x):
        dense = lambda x, k, b, _: scale_gradient(x, 6) @ scale_gradient(k, 35) + scale_gradient(b, 35)
        return tower_by_hand(variables, x, dense)

    rules = {"dense": scaled_rule(2, 5), "layers": scaled_rule(3, 7)}
    assert_near_with_gradients(patch(Tower().apply, backward=rules), by_hand, tower, BATCH)


def test_a_rule_for_a_whole_linen_model_with_a_scan_inside(tower):
    def by_hand(variables, x):
        return tower_by_hand(jax.tree.map(lambda w: scale_gradient(w, 3), variables), scale_gradient(x, 2))

    assert_near_with_gradients(patch(Tower().apply, backward={Tower: scaled_rule(2, 3)}), by_hand, tower, BATCH)


def test_a_rule_for_a_linen_batch_norm_keeps_its_statistics():
    norm = nn.BatchNorm(use_running_average=False, momentum=0.5, name="norm")
    variables = norm.init(jax.random.key(0), BATCH)

    def loss(params, x):
        y, state = norm.apply(variables | {"params": params}, x, mutable=["batch_stats"])
        return jnp.sin(y).sum(), state

    args = variables["params"], BATCH
    (params, x), state = jax.grad(loss, (0, 1), has_aux=True)(*args)
    found = jax.jit(jax.grad(patch(loss, backward={"norm": scaled_rule(2, 3)}), (0, 1), has_aux=True))(*args)
    assert_near(found, ((jax.tree.map(lambda g: 3 * g, params), 2 * x), state))


def test_a_rule_for_an_embedding_whose_input_is_an_integer():
    embed, tokens = nn.Embed(3, 2, name="embed"), jnp.array([0, 2, 2])
    variables = embed.init(jax.random.key(0), tokens)
    found = jax.grad(patch(lambda v: embed.apply(v, tokens).sum(), backward={"embed": scaled_rule(1, 5)}))(variables)
    assert found["params"]["embedding"].tolist() == [[5, 5], [0, 0], [10, 10]]


def test_a_rule_supplies_a_derivative_that_jax_cannot_take():
    def loss(x):
        with jax.named_scope("solve"):
            return doubling(x)

    patched = patch(loss, backward={"solve": lambda call, adjoint: (adjoint * call.output / call.inputs, None)})
    assert jax.vmap(jax.grad(patched))(jnp.array([1.0, 30.0])).tolist() == [128, 4]


def test_a_rule_may_close_over_a_traced_value(tower):
    def gradient(factor):
        return jax.grad(patch(Tower().apply, backward={"dense": scaled_rule(factor, 1)}), 1)(tower, BATCH)

    assert_near(jax.jit(gradient)(2.0), 8 * jax.grad(tower_by_hand, 1)(tower, BATCH))


def test_a_rule_sees_edited_inputs():
    patched = patch(
        jax.named_scope("square")(jnp.square),
        inputs={"square": lambda x: 2 * x},
        intermediates={"square": lambda y: 3 * y},
        backward={"square": lambda call, adjoint: (adjoint * call.inputs, None)},
    )
    assert_near(jax.value_and_grad(patched)(5.0), (300.0, 60.0))


# With the other wrappers.


def test_transform_sees_edited_values_under_the_same_paths():
    _, taps = jaxtap.transform(patch(net, intermediates={"wave": jnp.exp}))(XS)
    wave = jnp.exp(jnp.sin(XS))
    assert_near(dict(taps.intermediates), {"wave": wave, "product": wave * XS})


def test_patch_around_transform_edits_what_is_captured_later():
    _, taps = patch(jaxtap.transform(net), intermediates={"wave": jnp.exp})(XS)
    assert_near(taps.intermediates["product"], jnp.exp(jnp.sin(XS)) * XS)


def test_grad_with_taps_sees_adjoints_beyond_an_edit():
    grad, taps = jaxtap.grad_with_taps(patch(net, adjoints={"product": jnp.negative}))(XS)
    assert_near((grad, taps.adjoints["wave"]), (-jax.grad(net)(XS), -2 * jnp.sin(XS) * XS**2))


def test_grad_with_taps_through_a_rule(tower):
    patched = patch(Tower().apply, backward={"dense": scaled_rule(2, 1)})
    grad, taps = jaxtap.grad_with_taps(patched, 1, where="dense")(tower, BATCH)

    def by_hand(zeros):
        return tower_by_hand(tower, BATCH, lambda x, k, b, i: scale_gradient(x, 2) @ k + b + zeros[i])

    assert_near(grad, 8 * jax.grad(tower_by_hand, 1)(tower, BATCH))
    assert_near(taps.adjoints["dense"], jax.grad(by_hand)(jnp.zeros((3, 3, 2))))


def test_stream_sends_edited_values():
    events = []
    jaxtap.stream(patch(recurrence, intermediates={"cell": XS}), events.append, where="cell")(0.7)
    jax.effects_barrier()
    assert [(event.step, float(event.value)) for event in events] == [((i,), x) for i, x in enumerate(XS.tolist())]


def test_an_outer_patch_applies_after_an_inner_one():
    inner = patch(recurrence, intermediates={"cell": lambda h: h + 1})
    outer = patch(inner, intermediates={"cell": lambda h: 2 * h})
    assert_near_with_gradients(outer, lambda w: unrolled(w, lambda h, _: 2 * (h + 1)), 0.7)


def test_forward_edits_allow_forward_mode_and_second_derivatives():
    patched = patch(recurrence, intermediates={"cell": jnp.square})
    assert_near(jax.hessian(patched)(0.7), jax.hessian(unrolled)(0.7, lambda h, _: h**2))


# An edit takes effect or raises.


@pytest.mark.parametrize("keyword", ["intermediates", "inputs", "adjoints"])
@pytest.mark.parametrize(
    ("edit", "error"),
    [
        (jnp.sum, ValueError),
        (lambda h: h.astype(jnp.bfloat16), ValueError),
        (lambda h: (h, h), TypeError),
        (lambda h: None, TypeError),
        (XS[:2], ValueError),
        (np.arange(4), ValueError),
        ("zero", TypeError),
    ],
    ids=["shape", "dtype", "structure", "none", "short", "integers", "string"],
)
def test_an_edit_that_does_not_fit_names_the_path(keyword, edit, error):
    with pytest.raises(error, match="wave"):
        jax.grad(patch(net, **{keyword: {"wave": edit}}))(XS)


@pytest.mark.parametrize("rows", [XS[:3], jnp.ones((4, 1))], ids=["few", "wide"])
def test_a_replacement_in_a_loop_needs_one_row_for_each_step(rows):
    with pytest.raises(ValueError, match="cell"):
        patch(recurrence, intermediates={"cell": rows})(0.7)


def test_the_adjoint_of_a_plain_scope_under_the_function_s_own_grad_can_be_edited():
    wave = jax.named_scope("wave")(jnp.sin)
    np.testing.assert_allclose(patch(jax.grad(wave), adjoints={"wave": jnp.negative})(1.0), -np.cos(1), rtol=1e-6)


def test_an_edit_that_a_custom_derivative_would_bypass():
    @jax.custom_jvp
    def double(x):
        return tap(2 * x, "inner")

    double.defjvp(lambda primals, tangents: (2 * primals[0], 2 * tangents[0]))
    patched = patch(double, intermediates={"inner": lambda y: y + 1})
    assert patched(1.0) == 3
    with pytest.raises(ValueError, match="inner"):
        jax.grad(patched)(1.0)
    with pytest.raises(ValueError, match="inner"):
        patch(double, adjoints={"inner": jnp.negative})(1.0)


def test_a_site_in_a_loop_s_condition_cannot_be_edited():
    def fn(x):
        return lax.while_loop(lambda x: tap(x, "tested") < 5, lambda x: x + 1, x)

    with pytest.raises(ValueError, match="tested"):
        patch(fn, intermediates={"tested": lambda x: x + 3})(0.0)


@pytest.mark.parametrize("edits", [{"adjoints": {"wave": jnp.negative}}, {"backward": {"wave": scaled_rule(1, 1)}}])
def test_forward_mode_is_refused_with_the_remedy(edits):
    with pytest.raises(TypeError, match=r"wave.*reverse mode"):
        jax.jvp(patch(net, **edits), (XS,), (XS,))


@pytest.mark.parametrize(
    ("rule", "error"),
    [
        (lambda call, g: g, TypeError),
        (lambda call, g: (g[:1], None), ValueError),
        (lambda call, g: ((g, g), None), TypeError),
        (lambda call, g: (g, g), ValueError),
    ],
)
def test_a_rule_whose_result_does_not_fit_names_the_path(rule, error):
    with pytest.raises(error, match="wave"):
        jax.grad(patch(net, backward={"wave": rule}))(XS)


def test_an_error_in_an_edit_keeps_its_type_and_names_the_path():
    with pytest.raises(ZeroDivisionError, match="wave"):
        patch(net, intermediates={"wave": lambda h: 1 // 0})(XS)


@pytest.mark.parametrize(
    ("edits", "error", "message"),
    [
        ({"intermediates": {"waves": jnp.exp}}, jaxtap.NoMatchError, "wave"),
        ({"carries": {"wave": jnp.exp}}, ValueError, "carries"),
        ({"inputs": {"product": jnp.exp}}, ValueError, "product"),
        ({"backward": {"product": print}}, ValueError, "product"),
        ({"backward": {"wave": print, "/wave": print}}, ValueError, "wave"),
        ({"backward": {"wave": XS}}, TypeError, "rule"),
        ({"intermediates": {"wave": None}}, TypeError, "wave"),
        ({"intermediates": jnp.exp}, TypeError, "patterns"),
    ],
)
def test_bad_keywords(edits, error, message):
    with pytest.raises(error, match=message):
        patch(net, **edits)(XS)


def test_an_integer_site_has_no_adjoint_to_edit():
    with pytest.raises(ValueError, match="index"):
        patch(lambda x: x[tap(x.argmax(), "index")], adjoints={"index": jnp.negative})(XS)


@pytest.mark.parametrize("edit", [(XS, 8), lambda pair: (pair[0], 8)], ids=["replacement", "function"])
def test_a_python_integer_in_a_value_cannot_be_edited(edit):
    with pytest.raises(ValueError, match="pair"):
        patch(lambda x: jnp.multiply(*tap((x, 2), "pair")), intermediates={"pair": edit})(XS)


def passing_on(use):
    kept = []
    return {"first": lambda value: kept.append(2 * value) or value, "second": lambda value: use(value, kept[-1])}


@pytest.mark.parametrize("use", [jnp.add, lambda _, kept: kept], ids=["computed", "returned"])
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("body", [jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.map(f, x[None])[0], jax.vmap])
def test_a_value_that_one_edit_leaks_to_another_names_the_way_out(body, outer, use):
    fn = lambda x: tap(body(lambda x: tap(x, "first"))(x), "second")
    with pytest.raises(ValueError, match=r"edit of 'second' uses a value that was kept.*`read`"):
        outer(patch(fn, intermediates=passing_on(use)))(jnp.ones(3))


def test_a_value_that_one_edit_passes_to_another_in_the_same_body_is_right_under_jit_and_refused_outside():
    fn = jax.jit(lambda x: jax.checkpoint(lambda x: tap(x, "second"))(tap(x, "first")))
    assert jax.jit(patch(fn, intermediates=passing_on(jnp.add)))(1.0) == 3
    with pytest.raises(ValueError, match=r"second.*`read`"):
        patch(fn, intermediates=passing_on(jnp.add))(1.0)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="This JAX's grad returns no backward logs.")
def test_a_rule_that_calls_the_pullback_passes_on_what_custom_rules_log():
    logged = jax.custom_vjp(lambda x: x)
    logged.defvjp_with_logs(lambda x: (x, None), lambda _, g: ((g,), {"seen": g}))
    wave = jax.named_scope("wave")(lambda x: jnp.sin(logged(x)))
    _, logs = jax.grad(patch(wave, backward={"wave": lambda call, g: call.pullback(2 * g)}), with_logs=True)(1.0)
    np.testing.assert_allclose(logs["seen"], 2 * np.cos(1), rtol=1e-6)


@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (4, 1, 1), (5, 4, 1, 3), (1, 4, 2, 3)])
def test_a_replacement_broadcasts_over_examples_steps_and_features(shape):
    replacement = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    fn = jax.vmap(lambda xs: jax.lax.map(lambda x: jaxtap.tap(x, "x"), xs))
    found = jaxtap.patch(fn, intermediates={"x": replacement})(jnp.ones((5, 4, 2, 3)))
    assert_close(found, np.broadcast_to(replacement, (5, 4, 2, 3)))


def test_a_number_replaces_every_step_of_a_while_loop_and_one_row_only_the_first():
    fn = lambda: jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + jaxtap.tap(c[0], "i")), (0, 0))[1]
    assert jaxtap.patch(fn, intermediates={"i": 10})() == 30
    assert jaxtap.patch(fn, intermediates={"i": jnp.array([10])})() == 10 + 1 + 2


@pytest.mark.parametrize("edit", [0.0, lambda out: 0 * out[0][0]], ids=["replacement", "function"])
def test_what_an_edit_gives_may_come_bare_for_the_only_array(edit):
    fn = lambda x: jaxtap.tap(((x, None), "block"), "out")[0][0]
    found = jaxtap.patch(fn, intermediates={"out": edit})(jnp.ones(3, jnp.bfloat16))
    assert (found.dtype, found.tolist()) == (jnp.bfloat16, [0, 0, 0])
    with pytest.raises(ValueError, match=r"structure \*, but the site's is \(\*, \*\)"):
        jaxtap.patch(lambda x: jaxtap.tap((x, x + 1), "out"), intermediates={"out": 0.0})(jnp.ones(3))


def twice_the_default(call, adjoint):
    return jax.tree.map(lambda leaf: 2 * leaf, call.pullback(adjoint))


@pytest.mark.parametrize("axis", [0, None], ids=["batched", "shared"])
def test_a_rule_under_vmap_for_a_site_with_integers(axis):
    site = jax.named_scope("site")(lambda x, count: (jnp.sin(x) * count, count + 1))

    def loss(xs, counts):
        ys, later = jax.vmap(site, (0, axis))(xs, counts)
        return (ys * later).sum()

    counts = jnp.arange(4) if axis == 0 else jnp.array(2)
    found = jax.grad(patch(loss, backward={"site": twice_the_default}))(XS, counts)
    assert_close(found, 2 * jax.grad(loss)(XS, counts))


def test_a_rule_under_an_outer_vmap_that_does_not_batch_its_site():
    def loss(xs):
        return jax.vmap(lambda gain: gain * jax.vmap(jax.named_scope("site")(jnp.sin))(xs))(jnp.arange(3.0)).sum()

    assert_close(jax.grad(patch(loss, backward={"site": twice_the_default}))(XS), 2 * 3 * jnp.cos(XS))


def test_an_error_in_a_rule_names_the_site():
    with pytest.raises(ZeroDivisionError, match="backward rule of 'site'"):
        jax.grad(patch(jax.named_scope("site")(jnp.sin), backward={"site": lambda call, adjoint: 1 / 0}))(1.0)


def test_an_edit_cannot_batch_a_leaf_that_vmap_shares():
    pairs = jax.vmap(lambda x, shared: tap((x, shared), "pair"), (0, None))
    with pytest.raises(ValueError, match="mixes a batched value"):
        patch(pairs, intermediates={"pair": lambda pair: (pair[0], pair[0])})(BATCH, BATCH[0])


def test_an_empty_scan_takes_an_empty_replacement():
    def loop(x):
        return jax.lax.scan(lambda h, _: (tap(2 * h, "doubled"), None), x, length=0)[0]

    assert jaxtap.patch(loop, intermediates={"doubled": jnp.zeros((0, 2))})(ONE_TWO).tolist() == ONE_TWO.tolist()


def test_an_edit_can_use_the_axis_name_of_the_vmap_that_it_is_in():
    batched = jax.vmap(lambda x: tap(x, "x"), axis_name="batch")
    assert jaxtap.patch(batched, intermediates={"x": lambda x: jax.lax.pmean(x, "batch")})(ONE_TWO).tolist() == [
        1.5,
        1.5,
    ]


def test_a_replacement_takes_the_explicit_sharding_of_its_site():
    def loss(x):
        return jax.lax.scan(lambda h, _: (tap(2 * h, "doubled"), None), x, length=2)[0].sum()

    rows = {"doubled": np.ones((2, 2), np.float32)}
    with jax.set_mesh(make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(ONE_TWO, jax.P("data"))
        assert jax.jit(jaxtap.patch(loss, intermediates=rows))(x) == 2
        assert jax.jit(jax.grad(jaxtap.patch(loss, adjoints=rows)))(x).tolist() == [2, 2]


def test_a_replicated_value_in_shard_map_takes_a_replacement_and_must_stay_replicated():
    def local(w, x):
        return jax.lax.psum((tap(2 * w, "scale") * x).sum(), "data")

    mesh = jax.sharding.Mesh(first_devices(2), ["data"])
    loss = jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    assert jaxtap.patch(loss, intermediates={"scale": jnp.full(2, 10.0)})(jnp.float32(1), ONE_TWO) == 30
    with pytest.raises(ValueError, match=r"'scale' varies over \['data'\]"):
        jaxtap.patch(loss, intermediates={"scale": lambda w: w + jax.lax.axis_index("data")})(jnp.float32(1), ONE_TWO)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["bare", "jit"])
def test_a_replacement_that_changes_a_constant_is_refused_at_each_call(wrap):
    class Masked(nn.Module):
        def __call__(self, x):
            return 2 * x, np.ones(4, np.float32)

    fn = wrap(lambda x: sum(Masked().apply({}, x)))
    assert_near(patch(fn, intermediates={Masked: (XS, jnp.ones(4))})(XS), XS + 1)
    with pytest.raises(ValueError, match=r"'Masked' changes leaf 1"):
        patch(fn, intermediates={Masked: (XS, jnp.zeros(4))})(XS)


class WithConstants(nn.Module):
    def __call__(self, x):
        return 2 * x, np.full(4, 0.1), 0.1


def with_constants(x):
    return jax.lax.scan(lambda x, _: (sum(WithConstants().apply({}, x)), None), x, length=2)[0]


@pytest.mark.parametrize("leaf", [1, 2])
@pytest.mark.parametrize("trace", [jax.jit, jax.grad])
def test_a_traced_replacement_for_a_constant_is_refused_and_none_keeps_it(trace, leaf):
    def replaced(index, value):
        replacement = tuple(value if each == index else None for each in range(3))
        return patch(with_constants, intermediates={WithConstants: replacement})(XS).sum()

    with pytest.raises(ValueError, match=rf"'WithConstants' has a traced value for leaf {leaf}.*Put None"):
        trace(functools.partial(replaced, leaf))(0.1)
    assert_near(trace(functools.partial(replaced, 0))(0.8), 4)


def test_an_edit_cannot_write_to_a_constant():
    with pytest.raises(ValueError, match=r"(?s)read-only.*'WithConstants'"):
        patch(with_constants, intermediates={WithConstants: lambda value: value[1].fill(0) or value})(XS)


@pytest.mark.parametrize("edit", [lambda value: (value[0], "gelu"), (None, 0.0)], ids=["function", "replacement"])
def test_an_edit_of_a_leaf_that_is_no_array_is_refused(edit):
    with pytest.raises(ValueError, match=r"'pair' gives a \w+ for a leaf that is no array"):
        patch(lambda x: jaxtap.tap((x, "relu"), "pair")[0], intermediates={"pair": edit})(XS)


def test_two_rows_for_one_step_are_refused():
    count = lambda total: jax.lax.scan(lambda total, _: (total + 1, None), total, length=2)[0]
    with pytest.raises(ValueError, match=r"'scan'.*two rows for one step"):
        patch(count, carries={"scan": np.float32([5, 7])}, steps=[1, -1])(0.0)


def test_the_rows_that_a_capture_has_of_a_constant_do_not_count_as_a_change():
    y, taps = jaxtap.transform(with_constants, where=WithConstants)(XS)
    assert_near(patch(with_constants, intermediates=taps.intermediates)(-XS), y)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_a_replacement_for_the_adjoint_of_an_integer_is_refused(wrap):
    step = wrap(jax.grad(lambda x: math.prod(jaxtap.tap((x, x.astype(int)), "pair"))))
    with pytest.raises(ValueError, match=r"'pair' sets leaf 1, which has no adjoint"):
        patch(step, adjoints={"pair": (1.0, jnp.float32(5))})(3.0)
    assert patch(step, adjoints={"pair": (7.0, None)})(3.0) == 7


def test_an_edit_of_inputs_leaves_the_static_fields_of_a_pytree_concrete():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Padded:
        rows: jax.Array
        length: jax.Array = dataclasses.field(metadata={"static": True})

    class Trim(nn.Module):
        def __call__(self, padded):
            return padded.rows[: int(padded.length)]

    length, negated = jnp.array(2), functools.partial(jax.tree.map, jnp.negative)
    assert_near(patch(lambda x: Trim().apply({}, Padded(x, length)), inputs={Trim: negated})(XS), -XS[:2])
