"""JAX's next `remat` and custom derivatives, and values of hijax types."""

import contextlib
import dataclasses

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from flags import upgraded_jax
from flax import nnx
from jax.experimental import hijax
from models import W, X, assert_close, energy, layer

import jaxtap
from jaxtap import tap


def model():
    """Made anew, since 0.10 reads its flags when a function is decorated."""
    clipped = jax.custom_vjp(lambda x: tap(2 * x, "primal"))
    clipped.defvjp(lambda x: (tap(2 * x, "primal"), None), lambda _, g: (layer(W, jnp.clip(g, -1, 1)),))
    rounded = jax.custom_jvp(jax.named_scope("round")(lambda x: jnp.round(x)))
    rounded.defjvp(lambda primals, tangents: (rounded(*primals), 3 * tangents[0]))
    policy = jax.checkpoint_policies.save_only_these_names("kept")
    block = jax.checkpoint(lambda x: jax.nn.relu(jax.ad_checkpoint.checkpoint_name(layer(W, x), "kept")), policy=policy)
    return lambda x: energy(jax.lax.scan(lambda h, _: (block(h) + rounded(clipped(h)), None), x, length=2)[0])


@pytest.mark.parametrize(
    "wrap",
    [jaxtap.transform, jaxtap.grad_with_taps, lambda f, **options: jaxtap.transform(jax.vmap(jax.grad(f)), **options)],
    ids=["forward", "gradient_call", "vmap_of_grad"],
)
@pytest.mark.parametrize("where", [None, ["@relu", "relu()", "@tanh"]], ids=["default", "ops"])
def test_the_flags_change_no_path_and_no_value(wrap, where):
    expected = jax.jit(wrap(model(), where=where))(X)
    with upgraded_jax():
        assert "_prim" in jax.make_jaxpr(jax.checkpoint(jnp.sin))(X).eqns[0].params
        assert_close(jax.jit(wrap(model(), where=where))(X), expected)


@pytest.mark.parametrize("flags", [contextlib.nullcontext, upgraded_jax])
def test_the_rule_of_a_jax_function_has_ops_only_if_it_is_the_users(flags):
    with flags():
        rounded = jax.custom_jvp(jnp.floor)
        rounded.defjvp(lambda primals, tangents: (rounded(*primals), jnp.cos(primals[0]) * tangents[0]))
        loss = lambda x: jnp.sum(jnp.logaddexp(jax.nn.relu(x), x) + rounded(x))
        _, taps = jaxtap.grad_with_taps(loss, where=["@relu", "@cos", "@*g*"], capture="intermediates")(X)
    relu = np.maximum(X, 0)
    assert_close(dict(taps.intermediates), {"@relu": relu, "@logaddexp": np.logaddexp(relu, X), "@cos": np.cos(X)})


@pytest.mark.parametrize("flags", [contextlib.nullcontext, upgraded_jax])
@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint, jax.vmap], ids=["bare", "remat", "vmap"])
@pytest.mark.parametrize("option", ["optimize_remat", "defremat"])
def test_the_flags_change_no_site_of_a_function_with_rules_for_remat(option, around, flags):
    if option == "defremat" and not hasattr(jax.custom_vjp, "defremat"):
        option = None
    with flags():
        sine = jax.custom_vjp(jnp.sin)
        forward, backward = lambda x: (jnp.sin(x), tap(jnp.cos(x), "slope")), lambda slope, g: (slope * g,)
        sine.defvjp(forward, backward, optimize_remat=option == "optimize_remat")
        if option == "defremat":
            sine.defremat(forward, lambda slope, x: (jnp.sin(x), slope), backward)
        grad, taps = jaxtap.transform(jax.grad(lambda x: around(sine)(x).sum()), capture="intermediates")(X)
    assert_close((grad, taps.intermediates["slope"]), (np.cos(X), np.cos(X)))


def test_a_remat_in_a_scan_keeps_its_site_though_nothing_uses_its_result():
    def loss(w, data):
        def step(h, _):
            jax.checkpoint(lambda x: tap(jnp.sin(x), "y"))(data)
            return h * w, None

        return jax.lax.scan(step, w, length=2)[0].sum()

    with upgraded_jax():
        grad, taps = jaxtap.transform(jax.grad(loss), where="y", capture="intermediates")(W, X)
    assert_close((grad, taps.intermediates["y"]), (3 * W**2, np.sin(np.stack([X, X]))))


def test_edits_streams_and_nans_under_the_flags():
    def answers():
        events, root = [], jax.checkpoint(jax.named_scope("root")(lambda x: jnp.sqrt(x)))
        edits = {"intermediates": {"kept": jnp.sin}, "backward": {"layer": lambda call, g: call.pullback(2 * g)}}
        grad = jax.jit(jax.grad(jaxtap.stream(jaxtap.patch(model(), **edits), events.append, where="kept")))(X)
        jax.effects_barrier()
        report = jaxtap.find_nan(root)(-1.0)
        return grad, {(event.kind, event.step, report.path, report.operation): event.value for event in events}

    expected = answers()
    with upgraded_jax():
        assert_close(answers(), expected)


@dataclasses.dataclass(frozen=True)
class Box:
    content: jax.Array


@dataclasses.dataclass(frozen=True)
class BoxType(hijax.HiType):
    mat = None  # The `scan` of 0.10 reads this of every type.

    def lo_ty(self):
        return [jax.typeof(X)]

    def lower_val(self, box):
        return [box.content]

    def raise_val(self, content):
        return Box(content)


class Convert(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
    def __init__(self, *, to_box):
        source, target = (jax.typeof(X), BoxType())[:: 1 if to_box else -1]
        self.in_avals, self.out_aval, self.params = (source,), target, {"to_box": to_box}
        super().__init__()

    def expand(self, value):
        return Box(value) if self.to_box else value.content


hijax.register_hitype(Box, lambda _: BoxType())
box, unbox = Convert(to_box=True), Convert(to_box=False)


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["bare", "jit_inside"])
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit_outside"])
def test_a_hijax_value_goes_in_and_out_and_through_a_loop(outer, inner):
    def fn(boxed):
        return jax.lax.fori_loop(0, 2, lambda _, boxed: box(tap(2 * unbox(boxed), "twice")), boxed)

    with pytest.warns(jaxtap.JaxtapWarning, match="'scan': it has arrays in a BoxType"):
        result, taps = outer(jaxtap.transform(inner(fn)))(Box(X))
    assert_close((result.content, taps.intermediates["twice"]), (4 * X, np.stack([2 * X, 4 * X])))


@pytest.mark.parametrize(
    "name", [lambda x: tap(box(x), "boxed"), jax.named_scope("boxed")(lambda x: box(x))], ids=["tag", "scope"]
)
def test_a_hijax_value_at_a_site_is_skipped(name):
    with pytest.warns(jaxtap.JaxtapWarning, match="'boxed': it has arrays in a BoxType"):
        assert_close(jaxtap.transform(lambda x: unbox(name(x)))(X)[0], X)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit_outside"])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["bare", "jit_inside"])
def test_nnx_variables_in_hijax_mode_work_where_they_work_under_jit(inner, outer):
    with nnx.var_defaults(hijax=True):
        linear = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    call = lambda linear, x: linear(x)
    expected = jax.jit(call)(linear, X)
    result, taps = outer(jaxtap.transform(inner(call)))(linear, X)
    assert_close((result, taps.intermediates["Linear"]), (expected, expected))


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit_outside"])
def test_a_gradient_call_differentiates_a_module_in_hijax_mode(outer):
    def build():
        return nnx.Sequential(
            nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.BatchNorm(2, use_running_average=True, rngs=nnx.Rngs(0))
        )

    def step(model, x):
        grads, taps = jaxtap.grad_with_taps(loss, where="**/layers/0", capture="weight_adjoints")(model, x)
        kernel = grads["layers"][0]["kernel"]
        assert kernel.hijax
        return kernel[...], taps.weight_adjoints["Sequential/layers/0"]["kernel"]

    loss = lambda model, x: jax.numpy.sum(model(x) ** 2)
    expected = nnx.grad(loss)(build(), X)["layers"][0]["kernel"][...]
    with nnx.var_defaults(hijax=True):
        model = build()
    assert_close(outer(step)(model, X), (expected, expected))


@pytest.mark.parametrize("jit", [jax.jit, lambda fn: fn])
def test_an_edit_and_a_reducer_may_call_a_module_in_hijax_mode(jit):
    with nnx.var_defaults(hijax=True):
        lens = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    model = jit(lambda x: jaxtap.tap(2 * x, "twice") + 1)
    patched, tapped = jaxtap.patch(model, intermediates={"twice": lens}), jaxtap.transform(model, reduce=lens)
    for _ in range(2):
        assert_close((patched(X), tapped(X)[1].intermediates["twice"]), (lens(2 * X) + 1, lens(2 * X)))
        lens.kernel[...] += 1


def test_a_while_loop_that_carries_a_hijax_value_is_streamed():
    step = lambda carry: (carry[0] + 1, box(tap(2 * unbox(carry[1]), "twice")))
    events = []
    loop = lambda boxed: jax.lax.while_loop(lambda carry: carry[0] < 2, step, (0, boxed))[1]
    result = jax.jit(jaxtap.stream(loop, events.append, where="twice"))(Box(X))
    jax.effects_barrier()
    assert_close((result.content, [event.value for event in events]), (4 * X, [2 * X, 4 * X]))


@pytest.mark.parametrize("outer", [lambda f: f, lambda f: lambda x: jax.jvp(f, (x,), (x,))], ids=["bare", "jvp"])
def test_a_while_loop_that_calls_a_module_in_hijax_mode_is_streamed(outer):
    with nnx.var_defaults(hijax=True):
        linear = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    twice = lambda linear, x: jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, linear(c[1])), (0, x))[1]
    events = []
    streamed = jaxtap.stream(twice, events.append, where="Linear", capture="intermediates")
    assert_close(outer(lambda x: streamed(linear, x))(X), outer(lambda x: twice(linear, x))(X))
    jax.effects_barrier()
    assert_close([event.value for event in events], [linear(X), linear(linear(X))])


def test_a_gradient_call_refuses_to_lose_a_use_or_an_assignment_of_a_hijax_weight():
    def assigning(linear, x):
        linear.bias[...] += 1
        return linear(x).sum()

    with nnx.var_defaults(hijax=True):
        linear = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="Argument 0 shares weights"):
        jaxtap.grad_with_taps(lambda first, second, x: (first(x) * second(x)).sum())(linear, linear, X)
    with pytest.raises(ValueError, match="assigns a weight in hijax mode"):
        jaxtap.grad_with_taps(assigning)(linear, X)
    assert_close(linear.bias[...], np.zeros(2))


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="0.10 itself refuses the closure under the flags")
def test_a_custom_vjp_and_its_rules_may_close_over_a_traced_value_but_not_a_differentiated_one():
    def loss(x, scale):
        scale = 2 * scale
        fn = jax.custom_vjp(lambda x: x * scale)
        fn.defvjp(lambda x: (x * scale, None), lambda _, g: (3 * g * scale,))
        return tap(fn(x), "y").sum()

    with upgraded_jax():
        assert_close(jaxtap.grad_with_taps(loss)(X, X)[0], 6 * X)
        with pytest.raises(Exception, match="with respect to a closed-over value"):
            jaxtap.grad_with_taps(loss, argnums=1)(X, X)


@pytest.mark.skipif(not hasattr(jax.custom_vjp, "defremat"), reason="0.10 has no defremat")
def test_the_body_of_a_custom_function_may_use_what_only_the_flags_allow():
    with upgraded_jax():
        sine = jax.custom_vjp(jnp.sin)
        sine.defremat(lambda x: (jnp.sin(x), None), lambda _, x: (jnp.sin(x), jnp.cos(x)), lambda c, g: (c * g,))
        outer = jax.custom_jvp(lambda x: sine(x))
        outer.defjvp(lambda primals, tangents: (sine(*primals), 3 * tangents[0]))
        assert_close(jaxtap.grad_with_taps(lambda x: tap(outer(x), "y").sum())(X)[0], np.full_like(X, 3))


def test_optimize_remat_keeps_the_second_derivative_that_it_has_under_the_flags():
    with upgraded_jax():
        sine = jax.custom_vjp(lambda x: jnp.sin(x))
        sine.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda slope, g: (slope * g,), optimize_remat=True)
        second = jax.grad(jax.grad(lambda x: tap(sine(x), "y")))
        assert_close(jaxtap.transform(second, capture="intermediates")(1.0)[0], -np.sin(1.0))
