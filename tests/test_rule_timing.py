"""Custom functions and their rules run when, and as often as, JAX runs them. Plain JAX gives the answers."""

import contextlib
import contextvars
import functools
import threading

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flags import upgraded_jax
from flax import nnx
from jax import lax
from models import assert_close

import jaxtap

X = jnp.array([1.0, 2.0])


def jvp_rule(x, around):
    for scale in (2.0, 5.0):
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))  # noqa: B023
        x = jaxtap.tap(around(fn)(x), "y")
    return jnp.sum(x**2)


def rules_by_argument(x, around):
    fn = jax.custom_jvp(lambda x: x)
    fn.defjvps(lambda tangent, *_: scale * tangent)
    for scale in (2.0, 5.0):  # noqa: B007
        x = jaxtap.tap(around(lambda x: fn(x))(x), "y")
    return jnp.sum(x**2)


def forward_rule_with_a_helper(x, around):
    def scaled(factor, x):
        return factor * scale * x

    helper = functools.partial(scaled, 3.0)
    for scale in (2.0, 5.0):  # noqa: B007
        fn = jax.custom_vjp(lambda x: helper(x))
        fn.defvjp(lambda x: (helper(x), helper(1.0)), lambda slope, g: (slope * g,))
        x = jaxtap.tap(around(fn)(x), "y")
    return jnp.sum(x**2)


def rule_that_calls_its_function(x, around):
    for power in (2, 3):
        fn = jax.custom_jvp(lambda x: x**power)  # noqa: B023
        fn.defjvp(lambda primals, tangents: (fn(*primals), power * fn(*primals) * tangents[0]))  # noqa: B023
        x = jaxtap.tap(around(fn)(x), "y")
    return jnp.sum(x**2)


LOSSES = [jvp_rule, rules_by_argument, forward_rule_with_a_helper, rule_that_calls_its_function]
AROUND = {
    "bare": lambda fn: fn,
    "vmap": jax.vmap,
    "remat": jax.checkpoint,
    "scan": lambda fn: lambda x: jax.lax.map(fn, x),
}
GRADIENTS = {
    "gradient call": jaxtap.value_and_grad_with_taps,
    "grad inside": lambda loss: jaxtap.transform(jax.value_and_grad(loss)),
}


def checked(gradient, loss):
    """The loss and its gradient. The last site called `y` must have been captured, with its adjoint."""
    found, taps = gradient(loss)(X)
    last = [path for path in taps.intermediates if path.rpartition("/")[2].startswith("y")][-1]
    assert np.shape(taps.adjoints[last]) == np.shape(taps.intermediates[last])
    assert np.any(taps.adjoints[last])
    return found


WAYS = {name: functools.partial(checked, gradient) for name, gradient in GRADIENTS.items()}


def with_gradient_outside(loss):
    return jax.value_and_grad(jaxtap.stream(loss, lambda _: None, where="y"))(X)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("loss", "around"), [*((each, "bare") for each in LOSSES[1:]), *((jvp_rule, a) for a in AROUND)]
)
def test_a_rule_reads_the_values_of_its_own_call(loss, around, way):
    loss = functools.partial(loss, around=AROUND[around])
    assert_close(WAYS[way](loss), jax.value_and_grad(loss)(X))


@pytest.mark.parametrize("loss", [jvp_rule, forward_rule_with_a_helper])
def test_the_same_holds_for_hijax_rules(loss):
    loss = functools.partial(loss, around=AROUND["bare"])
    with upgraded_jax():
        assert_close(WAYS["gradient call"](loss), jax.value_and_grad(loss)(X))


def test_the_same_holds_in_a_second_derivative():
    second = jax.hessian(functools.partial(rule_that_calls_its_function, around=AROUND["bare"]))
    assert_close(jaxtap.transform(second, capture="intermediates")(X)[0], second(X))


@pytest.mark.parametrize("way", WAYS)
def test_under_the_users_own_jit_a_rule_runs_late_as_in_jax(way):
    plain = functools.partial(jvp_rule, around=AROUND["bare"])
    late = jax.value_and_grad(jax.jit(plain))(X)
    assert_close(late[1], 2 * X * 5 * 5)
    assert_close(WAYS[way](jax.jit(lambda x: plain(x))), late)


@pytest.mark.parametrize("flags", [contextlib.nullcontext, upgraded_jax])
def test_a_forward_rule_may_assign_a_variable_for_the_backward_rule(flags):
    def loss(x):
        size = None

        def forward(x):
            nonlocal size
            size = x.size
            return x, None

        fn = jax.custom_vjp(lambda x: x)
        fn.defvjp(forward, lambda _, g: (size * g,))
        return jaxtap.tap(fn(x), "y").sum()

    with flags():
        assert_close(WAYS["gradient call"](loss), (3.0, jnp.full(2, 2.0)))


SCALE = 1.0


class Options:
    scale = 1.0


def set_global(scale):
    global SCALE
    SCALE = scale


def in_attribute(holder):
    return functools.partial(setattr, holder, "scale"), lambda: holder.scale


def in_list():
    scales = []
    return scales.append, lambda: scales[-1]


def in_context_variable():
    variable = contextvars.ContextVar("scale")
    return variable.set, variable.get


def in_nnx_variable():
    variable = nnx.Variable(1.0)
    return lambda scale: variable.set_value(jnp.asarray(scale)), lambda: variable[...]


# Each makes a function that sets a scale, and one that reads it.
STATES = {
    "global": lambda: (set_global, lambda: SCALE),
    "attribute": lambda: in_attribute(Options()),
    "thread": lambda: in_attribute(threading.local()),
    "list": in_list,
    "context variable": in_context_variable,
    "nnx variable": in_nnx_variable,
}


@pytest.mark.parametrize(
    ("state", "way"), [*((each, "gradient call") for each in STATES), *(("attribute", w) for w in list(WAYS)[1:])]
)
def test_a_rule_reads_any_state_as_it_was_at_its_call(state, way):
    def loss(x):
        set_scale, scale = STATES[state]()
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (primals[0], scale() * tangents[0]))
        for each in (2.0, 5.0):
            set_scale(each)
            x = jaxtap.tap(fn(x), "y")
        set_scale(3.0)
        return jnp.sum(x**2)

    expected = jax.value_and_grad(loss)(X)
    assert_close(expected[1], 2 * X * 2 * 5)
    assert_close(WAYS[way](loss), expected)


@pytest.mark.parametrize("flags", [contextlib.nullcontext, upgraded_jax])
def test_a_forward_rule_runs_once_and_shares_what_its_function_has_made(flags):
    def loss(x, made, runs):
        def projection():
            if not made:
                made.append(np.random.default_rng(len(runs)).normal(size=2))
            return made[0]

        fn = jax.custom_vjp(lambda x: projection() * x)
        fn.defvjp(lambda x: (projection() * x, runs.append(1)), lambda _, g: (projection() * g,))
        return jaxtap.tap(fn(x), "y").sum()

    made, runs = [], []
    with flags():
        grad, _ = jaxtap.grad_with_taps(lambda x: loss(x, made, runs))(X)
    assert_close((grad, len(runs)), (np.random.default_rng(0).normal(size=2), 1))


@pytest.mark.parametrize("way", WAYS)
def test_a_rule_that_sees_symbolic_zeros_reads_the_variables_of_its_own_call(way):
    def loss(x):
        for scale in (2.0, 5.0):
            fn = eqx.filter_custom_vjp(lambda x: x)
            fn.def_fwd(lambda _, x: (x, jnp.asarray(scale)))  # noqa: B023
            fn.def_bwd(lambda scale, g, *_: scale * g)
            x = jaxtap.tap(fn(x), "y")
        return x.sum()

    assert_close(WAYS[way](loss), (3.0, jnp.full(2, 10.0)))


@pytest.mark.parametrize("way", WAYS)
def test_a_rule_reads_a_linen_variable_and_draws_a_key_as_its_function_would(way):
    class Quantizer(nn.Module):
        @nn.compact
        def __call__(self, x):
            scale = self.variable("state", "scale", lambda: jnp.float32(2))
            noise = lambda: scale.value * jax.random.uniform(self.make_rng("dropout"))
            fn = jax.custom_vjp(lambda x: x * noise())
            fn.defvjp(lambda x: (x * (factor := noise()), factor), lambda factor, g: (factor * g,))
            y = fn(fn(x))
            scale.value = jnp.abs(x).max() + 5
            return jaxtap.tap(y * noise(), "y").sum()

    loss = lambda x: Quantizer().apply({}, x, rngs={"dropout": jax.random.key(0)}, mutable="state")[0]
    assert_close(WAYS[way](loss), jax.value_and_grad(loss)(X))


def test_a_rule_reads_a_static_argument_as_it_was():
    fn = jax.custom_vjp(lambda layer, x: x, nondiff_argnums=(0,))
    fn.defvjp(lambda layer, x: (x, layer.scale), lambda _, scale, g: (scale * g,))

    def loss(x):
        layer = Options()
        for layer.scale in (2.0, 5.0):
            x = jaxtap.tap(fn(layer, x), "y")
        return x.sum()

    assert_close(WAYS["gradient call"](loss), (3.0, jnp.full(2, 10.0)))


def test_what_only_rules_change_goes_from_one_rule_to_the_next():
    def loss(x, count, log):
        def forward(x):
            count[0] += 1
            log.append("rule")
            return x, float(count[0])

        fn = jax.custom_vjp(lambda x: x)
        fn.defvjp(forward, lambda scale, g: (scale * g,))
        for _ in range(3):
            x = jaxtap.tap(fn(x), "y")
        log.append("end")
        return x.sum()

    count, log = [1], []
    grad, _ = jaxtap.grad_with_taps(lambda x: loss(x, count, log))(X)
    assert_close(grad, jax.grad(loss)(X, [1], []))
    assert (count, log) == ([4], ["rule", "rule", "rule", "end"])


def test_a_rule_has_the_matmul_precision_of_its_call():
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, x @ x), lambda scale, g: (scale * g,))

    def loss(x):
        with jax.default_matmul_precision("highest"):
            return jaxtap.tap(fn(x), "y").sum()

    assert "Precision.HIGHEST" in str(jax.make_jaxpr(jaxtap.grad_with_taps(loss))(X))


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=False)(nn.Dense(16)(x))


class WithLiftedRule(nn.Module):
    @nn.compact
    def __call__(self, x):
        call = lambda module, x: module(x)
        lifted = nn.custom_vjp(call, lambda module, x: nn.vjp(call, module, x), lambda pullback, g: pullback(2 * g))
        noisy = Noisy()
        return noisy(lifted(noisy, lifted(noisy, x)))


@pytest.mark.parametrize("way", WAYS)
def test_dropout_within_a_lifted_custom_vjp_keeps_its_masks(way):
    model, key = WithLiftedRule(), jax.random.key(0)
    variables = model.init(key, jnp.ones((4, 16)))
    loss = lambda x: jnp.sum(jaxtap.tap(model.apply(variables, jnp.tile(x, (4, 8)), rngs={"dropout": key}), "y") ** 2)
    assert_close(WAYS[way](loss), jax.value_and_grad(loss)(X))


@pytest.mark.parametrize("way", WAYS)
def test_a_rule_may_close_over_an_argument_that_vmap_maps(way):
    def scaled_gradient(x, scale):
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))
        return jaxtap.tap(fn(x), "y")

    loss = lambda x: jax.vmap(scaled_gradient)(x, jnp.array([2.0, 5.0])).sum()
    assert_close(WAYS[way](loss), (3.0, jnp.array([2.0, 5.0])))


@pytest.mark.parametrize("way", [*WAYS, "jit outside"])
def test_the_rule_of_a_call_on_data_draws_no_key_from_the_rest_of_the_model(way):
    class Quantized(nn.Module):
        @nn.compact
        def __call__(self, weights, data):
            noise = lambda: jax.random.uniform(self.make_rng("dropout"), (2,))
            rounded = jax.custom_vjp(lambda x: jnp.round(x))
            rounded.defvjp(lambda x: (jnp.floor(x + noise()), None), lambda _, g: (g,))
            return jaxtap.tap(weights * rounded(jnp.tanh(data) + lax.stop_gradient(weights)) * noise(), "y").sum()

    loss = lambda weights, data=X: Quantized().apply({}, weights, data, rngs={"dropout": jax.random.key(0)})
    found = jax.jit(jaxtap.transform(jax.value_and_grad(loss)))(X, X)[0] if way == "jit outside" else WAYS[way](loss)
    assert_close(found, jax.value_and_grad(loss)(X))


@pytest.mark.parametrize("loss", LOSSES)
def test_a_gradient_outside_refuses_a_rule_whose_closure_has_been_rebound(loss):
    with pytest.raises(ValueError, match=r"closes over `(scale|power|fn)`, which has been rebound.*inside the wrapper"):
        with_gradient_outside(functools.partial(loss, around=AROUND["bare"]))


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
def test_it_does_so_within_each_construct(around):
    with pytest.raises(ValueError, match="closes over `scale`"):
        with_gradient_outside(functools.partial(jvp_rule, around=around))


def test_a_gradient_outside_reads_an_attribute_as_a_gradient_outside_jit_does():
    def loss(x):
        options, fn = Options(), jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (primals[0], options.scale * tangents[0]))
        for options.scale in (2.0, 5.0):
            x = jaxtap.tap(fn(x), "y")
        return x.sum()

    assert_close(with_gradient_outside(loss), jax.value_and_grad(jax.jit(loss))(X))


def logging_loss(log):
    fn = jax.custom_vjp(lambda x: log.append("function") or 2 * x)
    fn.defvjp(lambda x: (log.append("forward") or 2 * x, None), lambda _, g: (log.append("backward") or 2 * g,))
    slope = jax.custom_jvp(lambda x: log.append("primal") or x)
    slope.defjvp(lambda primals, tangents: (log.append("jvp") or primals[0], 3 * tangents[0]))
    return lambda x: jaxtap.tap(slope(fn(x)), "y").sum()


@pytest.mark.parametrize("flags", [contextlib.nullcontext, upgraded_jax])
@pytest.mark.parametrize("around", [lambda fn: fn, jax.checkpoint, jax.jit], ids=["bare", "remat", "jit"])
@pytest.mark.parametrize("way", WAYS)
def test_functions_and_rules_run_in_the_order_and_as_often_as_in_jax(way, around, flags):
    found, expected = [], []
    with flags():
        gradient = WAYS[way](around(logging_loss(found)))
        assert_close(gradient, jax.jit(jax.value_and_grad(around(logging_loss(expected))))(X))
    assert found == expected


def test_with_the_gradient_outside_too():
    found, expected = [], []
    assert_close(with_gradient_outside(logging_loss(found)), jax.value_and_grad(jax.jit(logging_loss(expected)))(X))
    assert found == expected


@pytest.mark.parametrize("way", WAYS)
def test_a_function_may_only_raise_and_its_rules_may_share_a_list(way):
    def loss(x):
        saved = []

        @jax.custom_vjp
        def fn(x):
            raise NotImplementedError("for training only")

        fn.defvjp(lambda x: (saved.append(jnp.cos(x)) or jnp.sin(x), None), lambda _, g: (saved.pop() * g,))
        y = jaxtap.tap(fn(x), "y")
        return (y + lax.stop_gradient(saved[0])).sum()

    assert_close(WAYS[way](loss), jax.jit(jax.value_and_grad(loss))(X))


@pytest.mark.parametrize("way", WAYS)
def test_a_rule_may_branch_on_a_python_argument(way):
    fn = jax.custom_vjp(lambda x, doubles: x)
    fn.defvjp(lambda x, doubles: (x, 3.0 if doubles else 5.0), lambda slope, g: (slope * g, None))
    loss = lambda x: jaxtap.tap(fn(fn(x, 1), 0), "y").sum()
    assert_close(WAYS[way](loss), jax.jit(jax.value_and_grad(loss))(X))


def test_a_helper_method_that_a_rule_calls_is_no_site_of_its_own():
    class Model(nnx.Module):
        def helper(self, x):
            return 2 * x

        def __call__(self, x):
            fn = jax.custom_vjp(lambda x: 2 * x)
            fn.defvjp(lambda x: (self.helper(x), None), lambda _, g: (2 * g,))
            return fn(x)

    _, taps = jaxtap.grad_with_taps(lambda x: Model()(x).sum(), capture="intermediates")(X)
    assert_close(dict(taps.intermediates), {"Model": 2 * X})


def frozen_behind_a_callback(log, with_rule):
    def loss(x):
        log.append("trace")
        data = jax.pure_callback(np.square, jax.ShapeDtypeStruct((2,), np.float32), jaxtap.tap(X, "raw"))
        scale = len(log)
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))
        x = fn(x) if with_rule else x
        scale = 0
        return (jaxtap.tap(2 * x, "y") * jaxtap.tap(data, "data")).sum()

    return loss


def test_only_the_sites_behind_an_operation_without_a_derivative_lose_their_adjoints():
    grad, taps = jaxtap.grad_with_taps(frozen_behind_a_callback([], with_rule=False))(X)
    assert_close((grad, dict(taps.adjoints)), (2 * X**2, {"y": X**2, "data": 2 * X}))
    assert "pure_callback" in taps.skipped["raw"]["adjoints"]


def test_beside_a_custom_rule_a_second_trace_gives_the_gradient_and_skips_the_frozen_sites():
    log = []
    grad, taps = jaxtap.grad_with_taps(frozen_behind_a_callback(log, with_rule=True))(X)
    assert log == ["trace", "trace"]
    assert_close((grad, dict(taps.adjoints)), (2 * 2 * X**2, {"y": X**2}))
    assert all("frozen" in taps.skipped[path]["adjoints"] for path in ("raw", "data"))


def test_a_rule_may_close_over_a_frozen_site():
    def loss(x):
        scale = jaxtap.tap(jnp.full(2, 3.0), "scale")
        fn = jax.custom_vjp(lambda x: x * scale)
        fn.defvjp(lambda x: (x * scale, None), lambda _, g: (2 * g * scale,))
        return jaxtap.tap(fn(x), "y").sum()

    found, taps = jaxtap.value_and_grad_with_taps(loss)(X)
    assert_close(found, jax.jit(jax.value_and_grad(loss))(X))
    assert (list(taps.adjoints), list(taps.skipped)) == (["y"], ["scale"])


def test_the_functions_own_error_costs_no_second_trace():
    log = []
    with pytest.raises(KeyError):
        jaxtap.grad_with_taps(lambda x: log.append(jaxtap.tap(x, "x").shape) or {}["missing"])(X)
    assert log == [(2,)]
