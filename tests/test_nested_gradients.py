"""A gradient of something that holds a gradient: adjoints are those of the outermost."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from models import assert_close

import jaxtap
from jaxtap import tap

W = jnp.array([[0.3, -0.5], [0.7, 0.2]])
XS = jnp.array([[0.1, 0.4], [-0.3, 0.8], [0.5, 0.6]])
X = XS[0]


def unwrapped(fn):
    return fn


def squares(tree):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree))


def tapped(value, _):
    return tap(value, "h")


def loss_of(site, derivative, inside=unwrapped, around=unwrapped, over=jax.vmap):
    """`site(value, zero)` marks a value, or adds the zero to it."""

    def loss(w, zeros):
        def example(x, zero):
            return squares(derivative(inside(lambda x: jnp.sin(site(jnp.tanh(w @ x), zero)).sum()))(x))

        return over(around(example))(XS, zeros).sum()

    return loss


def by_hand(*args, **kwargs):
    return jax.jit(jax.grad(loss_of(jnp.add, *args, **kwargs), 1))(W, 0 * XS)


def scanned(fn):
    return lambda *rows: jax.lax.map(lambda row: fn(*row), rows)


def transposed(fn):
    return lambda x: jax.linear_transpose(jax.linearize(fn, x)[1], x)(1.0)


def with_batched_pullback(fn):
    def both(x):
        value, pullback = jax.vjp(fn, x)
        return value, jax.vmap(pullback)(X)

    return both


CASES = {
    "force": (jax.grad,),
    "penalty": (jax.value_and_grad, jax.jit),
    "jvp": (lambda fn: lambda x: jax.jvp(fn, (x,), (x,)),),
    "jacfwd": (jax.jacfwd, unwrapped, jax.checkpoint),
    "hessian": (jax.hessian, unwrapped, jax.jit, scanned),
    "linear_transpose": (transposed,),
    "three_gradients": (lambda fn: jax.grad(lambda x: squares(jax.grad(fn)(x))),),
    "recomputed_only": (jax.grad, jax.checkpoint, unwrapped, scanned),
}
# The value has uses in the forward pass, and others where the inner gradient computes it again.
IN_PARTS = {
    "penalty": (jax.value_and_grad, jax.checkpoint, jax.checkpoint, scanned),
    "jacobian": (with_batched_pullback, jax.checkpoint),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_step_has_the_adjoints_of_its_outermost_gradient(case):
    _, taps = jax.jit(jaxtap.transform(jax.grad(loss_of(tapped, *case)), where="h"))(W, XS)
    assert_close(taps.adjoints["h"], by_hand(*case))


@pytest.mark.parametrize("case", IN_PARTS.values(), ids=IN_PARTS)
@pytest.mark.parametrize(
    "gradient", [jaxtap.grad_with_taps, lambda loss, **options: jaxtap.transform(jax.grad(loss), **options)]
)
def test_a_reducer_sees_the_sum_of_the_parts(case, gradient):
    reduce = {"all": unwrapped, "squares": squares}
    _, taps = jax.jit(gradient(loss_of(tapped, *case), where="h", reduce=reduce))(W, XS)
    expected = by_hand(*case)
    assert_close(taps.adjoints["h"], {"all": expected, "squares": jax.vmap(squares)(expected)})


def test_a_forward_derivative_around_the_step_is_not_the_outermost_gradient():
    step = lambda w: jax.jvp(lambda w: jax.grad(loss_of(tapped, jax.grad))(w, XS), (w,), (w,))
    assert_close(jax.jit(jaxtap.transform(step))(W)[1].adjoints["h"], by_hand(jax.grad))


@pytest.mark.parametrize(
    "outer",
    [unwrapped, jax.jacfwd, lambda fn: lambda x: jax.linearize(fn, x)[1](x)],
    ids=["bare", "jacfwd", "linearize"],
)
def test_the_only_gradient_keeps_its_adjoints(outer):
    _, taps = jaxtap.transform(outer(jax.grad(lambda x: jnp.sin(tap(2 * x, "h")).sum())))(X)
    assert_close(taps.adjoints["h"], np.cos(2 * X))


def test_a_gradient_beside_a_nested_one_keeps_its_adjoints():
    force = jax.jit(jax.grad(lambda x: tap(2 * x, "h") ** 3))
    _, taps = jaxtap.transform(lambda x: (jax.grad(force)(x), force(x)))(1.0)
    assert_close(dict(taps.adjoints), {"h#0": 6 * 2 * 2, "h#1": 3 * 2**2})


def slope(x):
    return jax.grad(lambda x: 7 * tap(x, "h"))(x)


@pytest.mark.parametrize(
    "loss",
    [lambda w: w * slope(w), lambda w: w * jax.lax.stop_gradient(slope(w)), lambda w: slope(1.0)],
    ids=["unused", "stopped", "no_backward_pass"],
)
def test_an_inner_adjoint_never_stands_in(loss):
    _, taps = jaxtap.transform(jax.grad(loss))(2.0)
    assert not taps.adjoints
    assert "only an inner gradient" in taps.skipped["h"]["adjoints"]
    events = []
    with pytest.warns(jaxtap.JaxtapWarning, match="'h': only an inner gradient"):
        jaxtap.stream(jax.grad(loss), events.append)(2.0)
    jax.effects_barrier()
    assert [event.kind for event in events] == ["intermediates"]
    with pytest.raises(ValueError, match="'h': only an inner gradient"):
        jaxtap.patch(jax.grad(loss), adjoints={"h": jnp.negative})(2.0)


def test_two_pullbacks_of_the_outermost_gradient_are_not_summed():
    def step(x):
        pullback = jax.vjp(jax.grad(lambda x: tap(x, "h") ** 3), x)[1]
        return pullback(1.0), pullback(5.0)

    assert "several" in jaxtap.transform(step)(2.0)[1].skipped["h"]["adjoints"]


def test_carries_have_the_outermost_adjoints():
    def loss(w, zeros):
        energy = lambda x: squares(jax.lax.scan(lambda x, zero: (jnp.sin(w @ x) + zero, None), x, zeros)[0])
        return squares(jax.grad(energy)(X))

    _, taps = jax.jit(jaxtap.transform(jax.grad(loss)))(W, 0 * XS)
    assert_close(taps.carry_adjoints["scan"], jax.jit(jax.grad(loss, 1))(W, 0 * XS))


def test_an_input_of_a_scope_that_only_the_inner_gradient_follows_is_not_given_zeros():
    def energy(x, w):
        with jax.named_scope("layer"):
            y = w * x
        return y**3

    loss = lambda w, x: jax.grad(energy)(x, w)
    _, taps = jaxtap.transform(jax.grad(loss), capture="input_adjoints")(2.0, 5.0)
    assert_close(taps.input_adjoints["layer"], (jax.grad(loss)(2.0, 5.0), None))
    assert "leaves [1]" in taps.skipped["layer"]["input_adjoints"]


def test_a_watched_force_field_logs_the_gradients_of_its_weights():
    model = nn.Sequential([nn.Dense(2), jnp.tanh, nn.Dense(1), jnp.sum])
    params = {"layers_0": {"kernel": W, "bias": X}, "layers_2": {"kernel": W[:, :1], "bias": X[:1]}}
    variables, logged = {"params": params}, []
    step = jax.jit(jax.grad(lambda variables: squares(jax.grad(model.apply, 1)(variables, XS))))
    gradients = jaxtap.watch(step, lambda taps, _: logged.append(taps), reduce=None)(variables)
    assert_close(gradients, step(variables))
    assert_close({name: logged[0].weight_adjoints[name] for name in gradients["params"]}, gradients["params"])


def test_a_module_has_the_outermost_adjoints_of_its_inputs_and_weights():
    def loss(layers, zero=0.0):
        energy = lambda x: squares(jnp.sin(layers[1](jnp.tanh(layers[0](x)) + zero)))
        return squares(jax.vmap(jax.value_and_grad(energy))(XS))

    layers = [nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in range(2)]
    gradients, zero = jax.jit(jax.grad(loss, (0, 1)))(layers, jnp.zeros(2))
    second, capture = "Linear#1", ("input_adjoints", "weight_adjoints")
    _, taps = jax.jit(jaxtap.transform(nnx.grad(loss), where=second, capture=capture))(layers)
    assert_close(taps.input_adjoints[second].sum(0), zero)
    assert_close(taps.weight_adjoints[second], {"bias": gradients[1].bias[...], "kernel": gradients[1].kernel[...]})


@pytest.mark.parametrize("gradient", [jaxtap.grad_with_taps, lambda loss: jaxtap.transform(jax.grad(loss))])
def test_a_rule_that_differentiates_a_force_has_the_adjoints_of_that(gradient):
    force = jax.grad(lambda x: tap(2 * x, "h") ** 3)
    checkpointed = jax.custom_vjp(force)
    checkpointed.defvjp(lambda x: (force(x), x), lambda x, g: jax.vjp(force, x)[1](g))
    _, taps = gradient(lambda x: 5 * checkpointed(x))(1.0)
    assert_close(dict(taps.adjoints), {"h#1": 5 * jax.grad(lambda h: 6 * h**2)(2.0)})


def test_a_pullback_that_a_rule_keeps_belongs_to_the_gradient_that_runs_it():
    inner = lambda x: tap(2 * x, "h") ** 3
    kept = jax.custom_vjp(inner)
    kept.defvjp(lambda x: jax.vjp(inner, x), lambda pullback, g: pullback(g))
    assert jaxtap.transform(jax.grad(lambda x: 5 * kept(x)))(1.0)[1].adjoints["h"] == 5 * 3 * 2**2


@pytest.mark.parametrize("name", ["jvp", "recomputed_only"])
def test_a_stream_sends_the_outermost_adjoints(name):
    events = []
    jaxtap.stream(jax.grad(loss_of(tapped, *CASES[name])), events.append, where="h", capture="adjoints")(W, XS)
    jax.effects_barrier()
    rows = [event.value for event in sorted(events, key=lambda event: event.step)]
    assert_close(np.vstack(rows), by_hand(*CASES[name]))


def test_an_adjoint_in_parts_is_neither_sent_nor_edited():
    step, events = jax.grad(loss_of(tapped, *IN_PARTS["penalty"])), []
    with pytest.warns(jaxtap.JaxtapWarning, match="'h': its adjoint comes in parts"):
        jaxtap.stream(step, events.append, where="h")(W, XS)
    jax.effects_barrier()
    assert {event.kind for event in events} == {"intermediates"}
    with pytest.raises(ValueError, match="'h': its adjoint comes in parts"):
        jaxtap.patch(step, adjoints={"h": jnp.sign})(W, XS)


def test_an_edit_changes_the_outermost_adjoint_alone():
    def loss(w):
        return squares(jax.value_and_grad(lambda x: jnp.sin(tap(w * x, "h")).sum())(X))

    of_parts = lambda w, h: jnp.sin(h).sum() ** 2 + squares(w * jnp.cos(h))
    direct, adjoint = jax.grad(of_parts, (0, 1))(XS[1], XS[1] * X)
    patched = jaxtap.patch(jax.value_and_grad(loss), adjoints={"h": jnp.square})
    result, taps = jaxtap.transform(patched)(XS[1])
    assert_close(result, (of_parts(XS[1], XS[1] * X), direct + adjoint**2 * X))
    assert_close(taps.adjoints["h"], adjoint**2)
