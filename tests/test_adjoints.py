"""Adjoints: what a zero added at one boundary would get, whoever differentiates."""

import flax.linen as nn
import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir
from models import (
    MLP,
    Mlp,
    W,
    X,
    assert_close,
    assert_taps,
    dense,
    energy,
    layer,
    mlp_answer,
    mlp_loss,
    scoped,
    zeros_added,
)

import jaxtap
from jaxtap import tap

gradients = pytest.mark.parametrize(
    "gradient",
    [jaxtap.grad_with_taps, lambda f, **options: jaxtap.transform(jax.grad(f), **options)],
    ids=["gradient_call", "inner_grad"],
)
INPUTS = ("inputs", "input_adjoints")


def module(fn):
    class Site(nn.Module):
        def __call__(self, *args):
            return fn(*args)

    return lambda *args: Site().apply({}, *args)


@gradients
def test_a_module_that_returns_its_input_has_the_adjoint_of_its_own_result(gradient):
    _, taps = gradient(lambda x: 2 * module(lambda x: x)(x) + 5 * x, capture=("adjoints", *INPUTS))(1.0)
    assert (taps.adjoints["Site"], taps.input_adjoints["Site"]) == (2, 2)


@gradients
def test_one_array_at_two_leaves_has_two_adjoints(gradient):
    def loss(x):
        a, b = module(lambda a, b: (a * b**2,) * 2)(x, x)
        return 2 * a + 3 * b

    _, taps = gradient(loss, capture=("adjoints", "input_adjoints"))(1.0)
    assert (taps.adjoints["Site"], taps.input_adjoints["Site"]) == ((2, 3), (5, 10))


@gradients
def test_uses_inside_a_scope_are_no_part_of_its_adjoint(gradient):
    def loss(x):
        with jax.named_scope("both"):
            a = 2 * x
            b = 3 * a
        return a + 10 * b

    assert_taps(gradient(loss)(1.0)[1], ({"both": (2, 6)}, {"both": (1, 10)}))


@gradients
def test_a_scopes_inputs_come_in_order_of_first_use_and_count_only_the_path_through_it(gradient):
    def loss(xs):
        a, b = xs
        with jax.named_scope("mix"):
            y = jnp.square(b) * a
        return y + 100 * a

    _, taps = gradient(loss, capture=INPUTS)((2.0, 3.0))
    assert (taps.inputs["mix"], taps.input_adjoints["mix"]) == ((3, 2), (12, 9))


@pytest.mark.parametrize("other", [jnp.ones(3), jnp.ones((4, 3), jnp.bfloat16)])
def test_that_order_is_the_same_with_and_without_a_jit(other):
    """JAX broadcasts or converts the second operand before it reads the first."""
    layer, x = jax.named_scope("layer")(jnp.add), jnp.ones((4, 3))
    for fn in layer, jax.jit(layer):
        _, taps = jax.eval_shape(jaxtap.transform(fn, capture="inputs"), x, other)
        assert [(each.shape, each.dtype) for each in taps.inputs["layer"]] == [(a.shape, a.dtype) for a in (other, x)]


@pytest.mark.parametrize("around", [lambda fn: fn, jax.jit, lambda fn: jax.grad(fn, (0, 1))])
def test_an_array_that_a_function_of_jax_only_passes_on_is_no_input_and_no_value_of_a_scope(around):
    def loss(x, bias):
        x, bias = jax.named_scope("layer")(jnp.broadcast_arrays)(x, bias)
        return (x * bias).sum()

    wrapped = jaxtap.transform(around(loss), capture=["inputs", "intermediates"])
    _, taps = jax.eval_shape(wrapped, jnp.ones((4, 3)), jnp.ones(3))
    assert (taps.inputs["layer"].shape, taps.intermediates["layer"].shape) == ((3,), (4, 3))


def test_a_modules_inputs_come_in_signature_order_and_hold_only_arrays():
    class Attend(nn.Module):
        def __call__(self, query, train, *, keys, mask=None, size=3):
            return jnp.sum(query * keys["k"] * mask)

    loss = lambda x: Attend().apply({}, mask=X > 0, size=2, keys={"k": 2 * x}, train=True, query=x)
    _, taps = jaxtap.grad_with_taps(loss, capture=INPUTS)(X)
    assert_close(taps.inputs["Attend"], (X, {"k": 2 * X}, X > 0))
    assert_close(taps.input_adjoints["Attend"], (2 * X * (X > 0), {"k": X * (X > 0)}, None))


@gradients
def test_integer_boolean_and_key_leaves_have_none(gradient):
    value = lambda x: (x, jnp.int32(x), x > 0, jax.random.key(0))
    _, taps = gradient(lambda x: 3 * tap(value(x), "mixed")[0])(2.0)
    assert taps.adjoints["mixed"] == (3, None, None, None)
    assert taps.intermediates["mixed"][1:3] == (2, True)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.complex64])
def test_an_adjoint_has_its_values_dtype_and_jaxs_complex_convention(dtype):
    head = lambda y: jnp.sum(jnp.abs(y * y)).astype(jnp.float32)
    x = (X + 1j * X[::-1] if dtype is jnp.complex64 else X).astype(dtype)
    _, taps = jaxtap.grad_with_taps(lambda x: head(tap(x, "y")))(x)
    assert taps.adjoints["y"].dtype == dtype
    assert_close(taps.adjoints["y"].astype(jnp.complex64), jax.grad(head)(x).astype(jnp.complex64))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["bare", "jit", "remat"])
def test_frozen_layers_and_model_inputs_have_adjoints(wrap):
    loss = wrap(lambda scale, x: scale * mlp_loss(MLP, x))
    _, taps = jaxtap.grad_with_taps(loss, capture=("intermediates", "adjoints", *INPUTS))(1.0, X)
    assert_taps(taps, mlp_answer())
    assert_close(taps.input_adjoints["Mlp"], jax.grad(mlp_loss, 1)(MLP, X))


@pytest.mark.parametrize("constant", [np.float32(3), jnp.array(3, np.float32), 3.0], ids=lambda c: type(c).__name__)
def test_a_tapped_constant_has_an_adjoint(constant):
    _, taps = jaxtap.grad_with_taps(lambda x: x * tap(constant, "constant"))(2.0)
    assert (taps.intermediates["constant"], taps.adjoints["constant"]) == (3, 2)


def test_an_adjoint_is_zero_behind_stop_gradient_and_for_auxiliary_values():
    def loss(x):
        return x * tap(jax.lax.stop_gradient(tap(2 * x, "behind")), "stopped"), tap(x + 1, "aux")

    _, taps = jaxtap.grad_with_taps(loss, has_aux=True)(3.0)
    assert dict(taps.adjoints) == {"behind": 0, "stopped": 3, "aux": 0}


@gradients
@pytest.mark.parametrize("name", [module, lambda f: scoped("Site", f)], ids=["module", "scope"])
def test_an_unused_leaf_with_an_infinite_derivative_poisons_nothing(gradient, name):
    assert gradient(lambda x: jax.jit(name(lambda x: (2 * x, jnp.sqrt(x))))(x)[0])(0.0)[0] == 2


def test_a_frozen_value_with_an_infinite_derivative_poisons_no_gradient():
    loss = lambda w: w * jnp.sqrt(tap(jnp.float32(0), "frozen")) + w
    grad, taps = jaxtap.grad_with_taps(loss)(2.0)
    assert (grad, taps.adjoints["frozen"]) == (1, np.inf)


no_derivative_p = Primitive("no_derivative")
no_derivative_p.def_impl(lambda x: 2 * x)
no_derivative_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(no_derivative_p, mlir.lower_fun(no_derivative_p.impl, multiple_results=False))

BLOCKERS = {
    "while": lambda x: jax.lax.while_loop(lambda x: x < 5, lambda x: 2 * x, x),
    "pure_callback": lambda x: jax.pure_callback(lambda x: 2 * x, jax.typeof(x), x),
    "io_callback": lambda x: jax.experimental.io_callback(lambda x: 2 * x, jax.typeof(x), x),
    "no_derivative": no_derivative_p.bind,
}


@pytest.mark.parametrize("operation", BLOCKERS)
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jax.jit(lambda x: jax.lax.map(f, x[None])[0])])
def test_an_adjoint_that_jax_cannot_take_is_skipped_naming_the_operation(operation, wrap):
    loss = lambda w: w * tap(wrap(BLOCKERS[operation])(tap(jnp.float32(3), "before")), "after")
    grad, taps = jaxtap.grad_with_taps(loss, where=["before", "after"])(2.0)
    assert (grad, taps.intermediates["before"], dict(taps.adjoints)) == (6, 3, {"after": 2})
    assert operation in taps.skipped["before"]["adjoints"]


def test_a_frozen_value_that_also_reaches_the_loss_past_a_blocker_is_skipped_not_halved():
    def loss(w):
        x = tap(jnp.float32(3), "frozen")
        return w * (x + BLOCKERS["while"](x))

    grad, taps = jaxtap.grad_with_taps(loss, where="frozen")(2.0)
    assert (grad, list(taps.skipped["frozen"])) == (9, ["adjoints"])
    assert "frozen" not in taps.adjoints


def test_a_blocker_that_only_feeds_an_auxiliary_value_blocks_nothing():
    def loss(w):
        x = tap(jnp.float32(3), "frozen")
        return w * x, BLOCKERS["while"](x)

    (grad, aux), taps = jaxtap.grad_with_taps(loss, has_aux=True, where="frozen")(2.0)
    assert (grad, aux, taps.adjoints["frozen"]) == (3, 6, 2)


def test_an_inner_grad_skips_the_adjoints_that_it_does_not_compute():
    step = jax.grad(lambda w: tap(w * tap(X, "frozen"), "live").sum())
    _, taps = jaxtap.transform(step)(2.0)
    assert (list(taps.adjoints), list(taps.skipped["frozen"])) == (["live"], ["adjoints"])
    with pytest.warns(jaxtap.JaxtapWarning, match="frozen"):
        jaxtap.transform(step, capture=("intermediates", "adjoints"))(2.0)


def penalised(x):
    value, slope = jax.value_and_grad(lambda x: tap(2 * x, "y") ** 3)(x)
    return value + slope**2


def test_a_gradient_call_gives_the_total_adjoint_under_a_gradient_penalty():
    def probed(probe):
        y = probe("y", jnp.float32(1))
        return y**3 + (6 * y**2) ** 2

    grad, taps = jaxtap.grad_with_taps(penalised)(0.5)
    assert_taps(taps, zeros_added(probed))
    assert_close(grad, jax.grad(penalised)(0.5))


def pulled_back_twice(x):
    pullback = jax.vjp(lambda x: tap(2 * x, "y"), x)[1]
    return pullback(1.0)[0] + pullback(5.0)[0]


def test_an_adjoint_that_several_backward_passes_reach_is_skipped():
    result, taps = jaxtap.transform(pulled_back_twice)(0.5)
    assert (result, taps.intermediates["y"], dict(taps.adjoints)) == (pulled_back_twice(0.5), 1, {})
    assert "several" in taps.skipped["y"]["adjoints"]


def test_a_gradient_call_is_not_fooled_by_an_inner_gradient_that_it_stops():
    def loss(x):
        slope = jax.grad(lambda x: 7 * tap(x, "inner"))(x)
        return x * jax.lax.stop_gradient(slope)

    grad, taps = jaxtap.grad_with_taps(loss)(1.0)
    assert (grad, taps.adjoints["inner"]) == (7, 0)


def test_two_losses_differentiated_in_turn_each_have_their_adjoints():
    step = lambda v: (jax.grad(mlp_loss)(v, X), jax.grad(lambda v: 3 * mlp_loss(v, X))(v))
    _, taps = jax.jit(jaxtap.transform(step, where="hidden"))(MLP)
    expected = mlp_answer()[1]["hidden"]
    assert_close(dict(taps.adjoints), {"Mlp#0/hidden": expected, "Mlp#1/hidden": 3 * expected})


@pytest.mark.parametrize("reduce", [None, jnp.sum])
def test_a_jacobian_adds_an_axis_over_the_flattened_output(reduce):
    capture = ("intermediates", "adjoints", "input_adjoints")
    jacobian, taps = jaxtap.transform(jax.jacobian(Mlp().apply, 1), capture=capture, reduce=reduce)(MLP, X)
    hidden = dense(MLP["params"]["hidden"], X)
    expected = jax.jacobian(lambda h: dense(MLP["params"]["out"], jnp.tanh(h)).ravel())(hidden)
    rows = lambda value: value.sum((-1, -2)) if reduce else value
    assert_taps(taps, ({"hidden": rows(hidden)}, {"hidden": rows(expected)}))
    assert_close(taps.input_adjoints["Mlp"], rows(jacobian.reshape(6, 2, 3)))


def test_the_axis_of_a_jacobian_comes_before_those_of_loops_and_vmaps():
    fn = lambda x: jax.lax.scan(lambda h, _: (jax.vmap(lambda row: tap(row @ W, "h"))(h), None), x, length=4)[0]
    _, taps = jax.jit(jaxtap.transform(jax.jacobian(fn), where="h"))(X)
    rest = lambda h, steps: (h @ np.linalg.matrix_power(W, steps)).ravel()
    assert_close(taps.adjoints["h"], np.stack([jax.jacobian(rest)(X, 3 - step) for step in range(4)], 1))


def test_an_op_has_its_value_and_adjoint():
    _, taps = jaxtap.grad_with_taps(lambda x: energy(layer(W, x)), where="layer/@dot_general")(X)
    assert_taps(taps, zeros_added(lambda probe: energy(jnp.tanh(probe("@dot_general", X @ W)))))


def test_adjoints_alone_can_be_captured():
    _, taps = jaxtap.grad_with_taps(mlp_loss, capture="adjoints", where="hidden")(MLP, X)
    assert_close(jax.tree.leaves(taps), [mlp_answer()[1]["hidden"]])


def doubled_past_ten(x):
    return jax.lax.while_loop(lambda x: x < 10, lambda x: 2 * x, x)


def test_a_while_loop_that_the_loss_does_not_differentiate_blocks_no_adjoint():
    def loss(w, x):
        frozen = jaxtap.tap(2 * x, "frozen")
        return w * frozen * doubled_past_ten(jax.lax.stop_gradient(frozen)), doubled_past_ten(frozen)

    (gradient, aux), taps = jaxtap.grad_with_taps(loss, has_aux=True, where="frozen")(3.0, jnp.float32(1))
    assert (gradient, aux, taps.adjoints["frozen"]) == (2 * 16, 16, 3 * 16)


def test_an_adjoint_that_reaches_a_while_loop_only_at_a_later_step_is_skipped():
    def loss(w, x):
        rotate = lambda pair, _: ((pair[1], jaxtap.tap(2 * pair[0], "next")), None)
        return w * doubled_past_ten(jax.lax.scan(rotate, (x, 3 * x), length=2)[0][0])

    gradient, taps = jaxtap.grad_with_taps(loss, where="next")(3.0, jnp.float32(1))
    assert gradient == 16
    assert "while_loop" in taps.skipped["next"]["adjoints"]


def test_a_gradient_penalty_sums_the_parts_of_an_adjoint_beside_an_integer():
    def penalized(x):
        value, slope = jax.value_and_grad(lambda x: jaxtap.tap((3 * x, jnp.int32(1)), "y")[0] ** 3)(x)
        return value + slope**2

    _, taps = jaxtap.grad_with_taps(penalized)(0.5)
    assert_close(taps.adjoints["y"], (jax.grad(lambda y: y**3 + (9 * y**2) ** 2)(1.5), None))


def test_a_scope_that_nothing_uses_is_reported_under_a_gradient_too():
    fn = jax.grad(lambda x: (layer(W, x), tap(x, "x").sum())[1])
    with pytest.warns(jaxtap.JaxtapWarning, match="no code outside the scope uses"):
        assert_taps(jaxtap.transform(fn)(X)[1], ({"x": X}, {"x": np.ones(X.shape)}))
