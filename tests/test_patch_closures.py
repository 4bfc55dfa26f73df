"""An edit reaches the code that closes over the edited array, or is refused."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from devices import make_mesh
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from models import assert_close
from stepping import step_through

from jaxtap import patch, tap

X = jnp.array([1.0, 2.0])
PULLBACK = {"backward": {"outer": lambda call, g: call.pullback(g)}}


def in_function(x, mask):
    fn = jax.custom_vjp(lambda x: x * mask)
    fn.defvjp(lambda x: (fn(x), None), lambda _, g: (g,))
    return fn(x)


def in_forward_rule(x, mask):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, mask), lambda mask, g: (g * mask,))
    return fn(x)


def in_backward_rule(x, mask):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, None), lambda _, g: (g * mask,))
    return fn(x)


def in_shard_map(x, mask):
    mesh = make_mesh((2,), ("data",), (AxisType.Auto,))
    return jax.shard_map(lambda x: x * mask.sum(), mesh=mesh, in_specs=P("data"), out_specs=P("data"))(x)


def as_operand(x, mask):
    fn = jax.custom_vjp(lambda x, mask: x)
    fn.defvjp(lambda x, mask: (x, mask), lambda mask, g: (g * mask, None))
    return fn(x, mask)


def step_with(use, edit=lambda mask: mask):
    def loss(x):
        with jax.named_scope("outer"):
            mask = edit(jax.named_scope("mask")(lambda: lax.stop_gradient(jnp.cos(x)))())
            return use(x, mask).sum() + mask.sum()

    return jax.value_and_grad(loss)


@pytest.mark.parametrize("others", [{}, PULLBACK])
@pytest.mark.parametrize("use", [in_function, in_forward_rule, in_shard_map, as_operand])
def test_a_closure_gets_the_edited_array(use, others):
    found = step_through(patch(step_with(use), intermediates={"outer/mask": jnp.exp}, **others), X)
    assert_close(found, step_through(step_with(use, jnp.exp), X))


def test_a_backward_rule_that_closes_over_the_edited_array_is_refused():
    with pytest.raises(ValueError, match=r"edit of 'outer/mask' would not reach .* as a residual"):
        step_through(patch(step_with(in_backward_rule), intermediates={"outer/mask": jnp.exp}), X)


def test_so_is_one_that_closes_over_an_array_from_a_site_that_is_traced_apart():
    with pytest.raises(ValueError, match=r"at 'outer': .* as a residual"):
        step_through(patch(step_with(in_backward_rule), **PULLBACK), X)


class Frozen(nn.Module):
    use: object

    @nn.compact
    def __call__(self, x):
        weight = self.param("weight", lambda _: X)
        return (self.use(x, weight) * weight).sum()


@pytest.mark.parametrize("use", [in_function, in_forward_rule, in_backward_rule])
def test_with_the_gradient_outside_a_rule_that_closes_over_an_edited_weight_is_refused(use):
    variables = {"params": {"weight": X + 1}}
    patched = lambda use: patch(Frozen(use).apply, weights={Frozen: lambda own: {"weight": -own["weight"]}})
    by_hand = jax.grad(Frozen(as_operand).apply, 1)({"params": {"weight": -X - 1}}, X)
    assert_close(jax.grad(patched(as_operand), 1)(variables, X), by_hand)
    with pytest.raises(ValueError, match="`weights` edit of 'Frozen' would not reach the derivative rule"):
        jax.grad(patched(use), 1)(variables, X)


@pytest.mark.parametrize("use", [in_function, in_forward_rule])
def test_no_gradient_is_lost_through_the_closure_of_a_custom_function_in_an_edit(use):
    loss = jax.named_scope("site")(jnp.sin)
    with pytest.raises(Exception, match=r"closed-over value|value that is being differentiated"):
        jax.jit(patch(jax.grad(loss), intermediates={"site": lambda y: use(y, 2 * y)}))(1.0)


def quantized_with_vjp(x):
    scale = lax.stop_gradient(jnp.abs(x).max()) / 3
    fn = jax.custom_vjp(lambda x: jnp.round(x / scale) * scale)
    fn.defvjp(lambda x: (fn(x), scale), lambda slope, g: (slope * g,))
    return fn(x)


def quantized_with_jvp(x, hold=lax.stop_gradient):
    scale = hold(jnp.abs(x).max()) / 3
    fn = jax.custom_jvp(lambda x: jnp.round(x / scale) * scale)
    fn.defjvp(lambda primals, tangents: (fn(*primals), scale * tangents[0]))
    return fn(x)


def cubed(edit=lambda value: value):
    return lambda x: (edit(tap(jnp.sin(x), "site")) ** 3).sum()


@pytest.mark.parametrize("quantize", [quantized_with_vjp, quantized_with_jvp])
def test_a_rule_in_an_edit_may_close_over_a_scale_that_the_edit_computes(quantize):
    found = step_through(patch(jax.value_and_grad(cubed()), intermediates={"site": quantize}), X)
    assert_close(found, step_through(jax.value_and_grad(cubed(quantize)), X))


def test_a_scale_with_a_tangent_is_refused_there():
    edit = lambda x: quantized_with_jvp(x, hold=jnp.asarray)
    with pytest.raises(ValueError, match="closes over a value that is being differentiated"):
        patch(jax.jit(jax.grad(cubed())), intermediates={"site": edit})(X)


def test_a_backward_rule_that_closes_over_a_value_of_its_edit_is_refused():
    edit = lambda x: in_backward_rule(x, lax.stop_gradient(x))
    with pytest.raises(ValueError, match=r"at 'site': .* as a residual"):
        step_through(patch(jax.grad(cubed()), intermediates={"site": edit}), X)


def test_a_gradient_around_the_step_reaches_what_a_rule_in_an_edit_closes_over():
    def surrogate(slope):
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return lambda x: fn(x)

    patched = lambda slope: patch(jax.grad(cubed()), intermediates={"site": surrogate(slope)})(X).sum()
    assert_close(step_through(jax.grad(patched), 2.0), step_through(jax.grad(cubed()), X).sum())
