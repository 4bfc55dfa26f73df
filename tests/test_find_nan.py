"""`find_nan` on programs whose NaN was planted at a known place."""

import functools
import inspect
import linecache
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import first_devices, make_mesh
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxtap
from jaxtap import find_nan

X = jnp.array([-1.0, 2.0, 3.0])


def scoped(name, fn, *args):
    with jax.named_scope(name):
        return fn(*args)


def blame(report):
    return report.direction, report.path, report.step, report.operation


def line_of(report):
    """The text of the line that a report points at."""
    file, line = re.match(r"(.*):(\d+) \(", report.source).groups()
    assert file == __file__
    return linecache.getline(file, int(line)).strip()


def test_no_nan_no_report():
    assert find_nan(lambda x: {"y": 1 / (x + 1), "n": x.argmax(), "key": jax.random.key(0), "s": "text"})(X) is None


def test_a_forward_nan():
    def fn(x):
        with jax.named_scope("outer"), jax.named_scope("inner"):
            y = jnp.log(x)
        return jnp.tanh(y).sum()

    report = find_nan(fn)(X)
    assert blame(report) == ("forward", "outer/inner", (), "log")
    assert (line_of(report), report.infinity, report.argument) == ("y = jnp.log(x)", None, None)
    start = "The NaN began in the forward pass, in 'outer/inner', at index [0]."
    assert str(report) == f"{start} It was made by log, at {report.source}."


@pytest.mark.parametrize(
    ("fn", "operation"),
    [
        (lambda x: jnp.std(x[:1], ddof=1), "std"),
        (lambda x: jnp.linalg.cholesky(jnp.diag(x)), "cholesky"),
        (lambda x: jnp.take(x, jnp.array([5])), "take"),
        (lambda x: jnp.where(x > 0, x, jnp.nan), "where"),
        (lambda x: jax.nn.log_softmax(x - jnp.inf), "log_softmax"),
        (lambda x: (0 * x) / (0 * x), "div"),
    ],
)
def test_the_operation_is_the_function_that_the_user_called(fn, operation):
    fn(X)  # JAX now has the function's trace, with another line in it.
    report = find_nan(fn)(X)
    assert (report.operation, f'"{operation}"' in line_of(report)) == (operation, True)


MASKS = {
    "where": lambda y: jnp.where(X > 0, y, 0),
    "slice": lambda y: y[1:],
    "gather": lambda y: y[jnp.array([2, 1])],
    "nan_to_num": jnp.nan_to_num,
    "nansum": jnp.nansum,
    "overwrite": lambda y: y.at[0].set(0),
    "comparison": lambda y: 1.0 * (y > 0),
    "cond": lambda y: lax.cond(X[0] > 0, lambda: y, lambda: X),
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_masked_nan_is_not_blamed(mask):
    def fn(x, shift):
        return MASKS[mask](scoped("masked", jnp.log, x)).sum() + scoped("real", jnp.sqrt, shift)

    assert find_nan(fn)(X, jnp.float32(1)) is None
    assert blame(find_nan(fn)(X, jnp.float32(-1))) == ("forward", "real", (), "sqrt")


MIXERS = {
    "nothing": lambda y: y,
    "elementwise": lambda y: jnp.arctan(y) * 2,
    "matmul": lambda y: y @ jnp.ones((2, 3)),
    "sum": lambda y: y.sum(1),
    "max": lambda y: y.max(1),
    "cumsum": lambda y: y.cumsum(1),
    "sort": lambda y: jnp.sort(y, 1),
    "median": lambda y: jnp.stack([jnp.median(row) for row in y]),
    "softmax": jax.nn.softmax,
    "reshape": lambda y: y.T.reshape(2, 1, 2).transpose(2, 0, 1),
    "scatter": lambda y: jnp.zeros((2, 2)).at[jnp.arange(2)].add(y),
    "convolution": lambda y: lax.conv(y[:, None], jnp.ones((1, 1, 2)), (1,), "VALID"),
    "cholesky": lambda y: jnp.linalg.cholesky(y[:, None] * jnp.eye(2)),
    "scan": lambda y: lax.map(jnp.sum, y),
    "half precision": lambda y: y.astype(jnp.bfloat16).prod(1),
    "complex": lambda y: jnp.fft.fft(y),
}


@pytest.mark.parametrize("mixer", MIXERS)
def test_an_array_with_nans_of_two_origins(mixer):
    def fn(x, row):
        y = scoped("first", jnp.log, x) + scoped("second", jnp.sqrt, x[::-1])
        return MIXERS[mixer](y)[row]

    x = jnp.array([[-1.0, 2.0], [3.0, 4.0]])
    assert [find_nan(fn)(x, row).path for row in (0, 1, ...)] == ["first", "second", "first"]


@pytest.mark.parametrize("second", [jnp.sqrt, jnp.arccosh, lambda y: jnp.linalg.cholesky(y[:, None, None])])
def test_an_operation_that_inherits_one_nan_and_makes_another(second):
    def fn(x, index):
        return scoped("second", second, scoped("first", jnp.log, x))[index]

    assert [find_nan(fn)(jnp.array([-1.0, 0.5]), index).path for index in (0, 1)] == ["first", "second"]


def test_the_infinity_that_led_to_it():
    def fn(x):
        harmless = scoped("harmless", jnp.log, x * 0)
        with jax.named_scope("overflow"):
            large = jnp.exp(50 * x)
        with jax.named_scope("ratio"):
            return jnp.exp(harmless) + large / (2 * large).sum()

    report = find_nan(fn)(X)
    assert (blame(report), blame(report.infinity)) == (
        ("forward", "ratio", (), "div"),
        ("forward", "overflow", (), "exp"),
    )
    assert line_of(report.infinity) == "large = jnp.exp(50 * x)"
    assert "infinity that began in the forward pass, in 'overflow'" in str(report)


def test_each_nan_has_its_own_infinity():
    def fn(x, index):
        return (0 * (scoped("first", jnp.log, x) + scoped("second", jnp.reciprocal, x - 1)))[index]

    assert [find_nan(fn)(jnp.arange(2.0), index).infinity.path for index in (0, 1)] == ["first", "second"]


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.grad], ids=["plain", "jit", "grad"])
def test_a_nan_in_an_argument(wrap):
    def fn(params, batch, *, scale):
        return (params["w"] * batch[1][1:] * scale).sum()

    bad, params = X.at[1].set(jnp.nan), {"w": X[1:], "unused": jnp.array(jnp.nan)}
    report = find_nan(wrap(fn))(params, [bad + 1, np.asarray(bad)], scale=1.0)
    assert (report.operation, report.argument) == ("argument", "batch[1]")
    assert str(report) == "The NaN was already in the argument batch[1], at index [1]."
    assert find_nan(wrap(fn))(params, [X, X], scale=float("nan")).argument == "scale"


def test_an_infinity_in_an_argument():
    report = find_nan(lambda *values: values[1] - values[1])(X, X / 0)
    assert (report.operation, report.infinity.argument) == ("sub", "args[1]")


def test_options_stay_python_values():
    def fn(x, limit, mode):
        return jnp.log(x) if limit == float("inf") and mode == "log" else x

    assert find_nan(functools.partial(fn, mode="log"))(X, float("inf")).operation == "log"


@pytest.mark.parametrize("use", [lambda x, c: x * c, lambda x, c: c, lambda x, c: np.asarray(c), lambda x, c: np.nan])
def test_a_nan_in_a_constant(use):
    constant = jnp.full(3, jnp.nan)
    report = find_nan(lambda x: use(x, constant))(X)
    assert (report.operation, "closes over" in str(report)) == ("constant", True)


def distances(x, wrap=lambda step: step, reverse=False):
    def step(total, target):
        with jax.named_scope("gap"):
            gap = jnp.sqrt(jnp.sum((x - target) ** 2)) * 2
        return total + gap, None

    return lax.scan(wrap(step), 0.0, jnp.arange(5.0), reverse=reverse)[0]


WRAPS = {
    "plain": lambda fn: fn,
    "remat": jax.checkpoint,
    "nested": lambda f: jax.checkpoint(jax.jit(jax.checkpoint(f))),
}


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_backward_nan_in_a_scan(wrap, reverse):
    report = find_nan(jax.grad(lambda x: distances(x, WRAPS[wrap], reverse)))(jnp.ones(2))
    assert blame(report) == ("backward", "gap", (1,), "integer_pow")
    assert blame(report.infinity) == ("backward", "gap", (1,), "sqrt")
    assert line_of(report).startswith("gap = ")


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_residual_belongs_to_the_backward_pass(wrap):
    def loss(x):
        return jnp.where(x < 1, WRAPS[wrap](jax.named_scope("angle")(lambda x: lax.pow(x - 3, 2.0 + x)))(x), 0)

    # A negative base has a power, but the derivative by the exponent takes its logarithm.
    assert find_nan(loss)(0.0) is None
    assert blame(find_nan(jax.grad(loss))(0.0)) == ("backward", "angle", (), "pow")


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize(("fn", "operation"), [(jnp.sqrt, "sqrt"), (lambda x: jnp.std(x * jnp.inf), "std")])
def test_a_forward_nan_stays_forward_under_grad(wrap, fn, operation):
    report = find_nan(jax.grad(lambda x: WRAPS[wrap](jax.named_scope("last")(fn))(x)))(-1.0)
    assert blame(report) == ("forward", "last", (), operation)


def test_the_gradient_of_a_masked_nan_gets_a_hint():
    report = find_nan(jax.grad(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum()))(X)
    assert (report.direction, report.operation, "input as well" in str(report)) == ("forward", "sqrt", True)


def test_a_nan_that_only_the_backward_pass_masks_gets_no_hint():
    loss = lambda x: (jnp.where(x > 5, x, 0) * jnp.sqrt(x)).sum()
    assert "input as well" not in str(find_nan(jax.grad(loss))(X))


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_derivative_that_repeats_its_primitive(wrap):
    report = find_nan(jax.grad(WRAPS[wrap](lambda x: jnp.sin((x * x) ** 0.5))))(0 * X[0])
    assert (report.direction, report.infinity.direction, report.infinity.operation) == ("backward", "backward", "pow")


def tangent_of(fn):
    return lambda x: jax.jvp(fn, (x,), (jnp.ones_like(x),))[1]


def in_scan(fn):
    return lambda x: lax.scan(lambda _, row: (None, fn(row)), None, x[None])[1][0]


FORWARD_MODES = {
    "jvp": tangent_of,
    "jacfwd": jax.jacfwd,
    "linearize": lambda fn: lambda x: jax.linearize(fn, x)[1](x + 1),
    "twice": lambda fn: tangent_of(tangent_of(fn)),
    "scan": lambda fn: tangent_of(in_scan(jax.checkpoint(fn))),
    "beside a gradient": lambda fn: lambda x: (jax.grad(jnp.sin)(x), jax.jit(tangent_of(fn))(x)),
}


@pytest.mark.parametrize("mode", FORWARD_MODES)
def test_forward_mode_tells_tangents_from_values(mode):
    derive, zero = FORWARD_MODES[mode], jnp.float32(0)
    report = find_nan(derive(lambda x: scoped("length", jnp.linalg.norm, x[None])))(zero)
    assert (report.direction, report.path, report.operation) == ("tangent", "length", "norm")
    assert "began in a tangent, in 'length'" in str(report)
    assert "the derivative of norm" in str(report)
    for fn, operation in [(lambda x: jnp.sqrt(x - 1), "sqrt"), (lambda x: jnp.std((x + jnp.inf)[None]), "std")]:
        report = find_nan(derive(fn))(zero)
        assert (report.direction, report.operation) == ("forward", operation)


HIGHER_ORDERS = {
    "grad of grad": (lambda fn: jax.grad(jax.grad(fn)), "backward"),
    "hessian": (jax.hessian, "backward"),
    "jacfwd of jacfwd": (lambda fn: jax.jacfwd(jax.jacfwd(fn)), "tangent"),
    "grad of jvp": (lambda fn: jax.grad(tangent_of(fn)), "backward"),
    "grad of a scanned grad": (lambda fn: jax.grad(in_scan(jax.checkpoint(jax.grad(fn)))), "backward"),
}


@pytest.mark.parametrize("order", HIGHER_ORDERS)
def test_a_second_derivative_is_blamed_on_the_users_operation(order):
    derive, direction = HIGHER_ORDERS[order]

    def chain(x):
        for operation in (jnp.sin, jnp.sqrt, jnp.tanh):  # One line, so that only the operations tell them apart.
            x = operation(x)
        return x

    # Of the derivatives of a root, only the second overflows here.
    report = find_nan(derive(chain), inf=True)(jnp.float32(1e-30))
    assert ((report.infinity or report).direction, (report.infinity or report).operation) == (direction, "sqrt")


@pytest.mark.parametrize("derive", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize(
    ("fn", "x", "operation"),
    [
        (jnp.sqrt, [0.0], "sqrt"),
        (lax.cumprod, [1e30, 1e30, 1e30], "cumprod"),
        (lambda x: lax.reduce_prod(x, (0,)), [1e30, 1e30, 1e30], "reduce_prod"),
        (jax.scipy.special.logit, [0.0], "logit"),
        (lambda x: 1e20 * jnp.einsum("i,i", 1e20 * x, jnp.array([1e20])), [0.0], "dot_general"),
    ],
)
def test_an_operation_within_a_rule_of_jax_is_never_named(derive, fn, x, operation):
    report = find_nan(derive(fn), inf=True)(jnp.array(x))
    assert (report.path, (report.infinity or report).operation) == ("", operation)


@pytest.mark.parametrize(("derive", "direction"), [(jax.jacfwd, "tangent"), (jax.jacrev, "backward")])
def test_a_rule_that_repeats_the_operations_of_its_function(derive, direction):
    report = find_nan(derive(lambda x: jax.scipy.special.xlogy(x, x)))(0.0)
    assert (report.direction, report.operation) == (direction, "xlogy")


def test_a_users_rule_in_forward_mode():
    @jax.custom_jvp
    def root(x):
        return jnp.sqrt(x)

    root.defjvp(lambda primals, tangents: (root(*primals), tangents[0] * jnp.log(primals[0] - 1)))
    assert find_nan(tangent_of(root))(0.5).direction == "tangent"
    assert find_nan(lambda x: jax.jvp(root, (x,), (x,)))(-1.0).direction == "forward"


@pytest.mark.parametrize("kept", [0, 1, 777, 4_999])
def test_the_index_is_that_of_an_element_that_reaches_the_result(kept):
    assert find_nan(lambda x: jnp.log(x)[kept:].sum())(-jnp.ones(5_000)).index == (kept,)
    assert find_nan(lambda x: x[kept])(jnp.full(5_000, jnp.nan)).index == (kept,)
    report = find_nan(lambda x: (0 * jnp.log(x).T).ravel()[kept])(jnp.zeros((50, 100)))
    assert (report.index, report.infinity.index) == (divmod(kept, 50), divmod(kept, 50)[::-1])


def test_the_index_names_no_example_that_took_the_other_branch():
    fn = jax.vmap(lambda x: lax.cond(x > -5, jnp.log, lambda x: x, x))
    assert find_nan(fn)(jnp.array([-9.0, 1.0, -7.0, -1.0])).index == (3,)


def test_names_stay_text_in_the_report():
    def fn(x):
        return scoped("\x1b[2J", jnp.log, x)

    fn.__code__ = fn.__code__.replace(co_filename="\x1b[31m.py")
    report = find_nan(fn)(X)
    assert (report.path, str(report).isprintable()) == ("\x1b[2J", True)
    assert str(find_nan(lambda **named: named)(**{"\x1b[2J": X * jnp.nan})).isprintable()


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jit"])
def test_a_custom_backward_rule(wrap):
    @jax.custom_vjp
    def double(x):
        return 2 * x

    def backward(_, g):
        return (jnp.log(-g),)

    double.defvjp(lambda x: (2 * x, None), backward)
    report = find_nan(jax.grad(wrap(lambda x: scoped("double", double, x))))(X[0])
    assert blame(report) == ("backward", "double", (), "log")


def test_calls_of_one_scope_are_numbered():
    def loss(x):
        return sum(scoped("length", jnp.linalg.norm, x - shift) for shift in (0, 1, 2))

    assert blame(find_nan(jax.grad(loss))(jnp.ones(2))) == ("backward", "length#1", (), "norm")


def test_nested_loops_and_branches():
    def fn(limits):
        def body(state):
            i, total = state
            return i + 1, total + lax.cond(i > 0, lambda: scoped("branch", jnp.sqrt, 2.0 - i), lambda: 0.0)

        return lax.map(lambda limit: lax.while_loop(lambda s: s[0] < limit, body, (0, 0.0))[1], limits)

    assert find_nan(fn)(jnp.array([1, 3])) is None
    assert blame(find_nan(fn)(jnp.array([1, 3, 6, 5]))) == ("forward", "branch", (2, 3), "sqrt")


def test_a_carry_that_is_reset_forgets_its_nan():
    def fn(xs, resets):
        return lax.scan(lambda h, row: (jnp.where(row[1], 0, h) + jnp.log(row[0]), None), 0.0, (xs, resets))[0]

    assert find_nan(fn)(jnp.array([-1.0, 1, -1, -1]), jnp.arange(4) == 2).step == (2,)


def test_a_batched_while_loop_discards_the_steps_of_finished_lanes():
    def fn(x, limit):
        def body(state):
            return state[0] + 1, state[1] + jnp.sqrt(x - state[0])

        return lax.while_loop(lambda state: state[0] < limit, body, (0, 0.0))[1]

    assert find_nan(jax.vmap(fn))(jnp.array([0.5, 9.0]), jnp.array([1, 5])) is None
    assert find_nan(jax.vmap(fn))(jnp.array([0.5, 2.5]), jnp.array([1, 5])).step == (3,)


def test_a_batched_cond_discards_the_branch_not_taken():
    def fn(x):
        return lax.cond(x > 0, lambda: scoped("up", lambda: jnp.log(x) + jnp.sqrt(2.5 - x)), lambda: x)

    assert blame(find_nan(jax.vmap(fn))(X)) == ("forward", "up", (), "sqrt")


def test_loops_with_keys_and_with_no_steps():
    def fn(key):
        noise = lax.map(jax.random.uniform, jax.random.split(key, 3))
        _, nothing = lax.scan(lambda c, x: (c, jnp.log(x)), 0.0, noise[:0])
        step = lambda key, x: (jax.random.fold_in(key, 1), (key, jnp.log(x + jax.random.uniform(key))))
        return nothing, lax.scan(step, key, jnp.array([1.0, -5.0]))

    assert find_nan(fn)(jax.random.key(0)).step == (1,)


@pytest.mark.parametrize("kept", [slice(None), slice(9_000, None)], ids=["all", "late"])
def test_a_long_loop(kept):
    def fn(xs):
        def step(total, x):
            y = jnp.sqrt(x)
            return total + y, y

        return lax.scan(step, 0.0, xs)[1][kept].sum()

    xs = jnp.ones(10_000).at[jnp.array([7, 8_000, 9_500, 9_900])].set(-1)
    assert find_nan(fn)(xs).step == ((7,) if kept.start is None else (9_500,))


@pytest.mark.parametrize(
    "replace",
    [
        lambda is_due, old, new: jnp.where(is_due, new, old),
        lambda is_due, old, new: lax.cond(is_due, lambda: new, lambda: old),
        lambda is_due, old, new: jnp.stack([old, new])[is_due.astype(int)],
        lambda is_due, old, new: old ** (1.0 - is_due) + new,
    ],
    ids=["where", "cond", "index", "power"],
)
def test_a_late_step_that_swaps_a_nan_for_a_new_one_is_blamed(replace):
    def fn(xs):
        step = lambda total, x: (replace(x < 0, total, jnp.log(x)), None)
        return lax.scan(step, 1.0, xs)[0]

    assert blame(find_nan(fn)(jnp.ones(220).at[jnp.array([1, 215])].set(-1))) == ("forward", "", (215,), "log")


def test_the_late_rows_of_a_long_loop_have_the_origin_of_its_carry():
    def fn(xs):
        def step(total, x):
            return total + jnp.log(x), (total, jnp.sqrt(x))

        totals, roots = lax.scan(step, 0.0, xs)[1]
        return totals[-1] + roots[250]

    assert blame(find_nan(fn)(jnp.ones(300).at[jnp.array([1, 250])].set(-1))) == ("forward", "", (1,), "log")


def test_the_gradient_of_a_long_loop_and_a_long_while_loop():
    def loss(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(w * h) + jnp.log(x), None), 0.0, xs)[0]

    assert blame(find_nan(jax.grad(loss))(0.5, jnp.ones(1_000).at[30].set(-1))) == ("forward", "", (30,), "log")
    solve = lambda n: lax.fori_loop(0, n, lambda i, total: total + jnp.sqrt(1_500.0 - i), 0.0)
    assert find_nan(solve)(jnp.int32(3_000)).step == (1_501,)


class Root(nn.Module):
    @nn.compact
    def __call__(self, x, floor):
        return x * jnp.sqrt(jnp.maximum(nn.Dense(3, name="dense")(x) ** 2 * floor, floor)), None


class Roots(nn.Module):
    @nn.compact
    def __call__(self, x, floors):
        roots = nn.scan(nn.remat(Root), variable_axes={"params": 0}, split_rngs={"params": True})
        return roots(name="roots")(x, floors)[0].sum()


@pytest.mark.parametrize(("floor", "direction"), [(0.0, "backward"), (-1.0, "forward")])
def test_a_jitted_training_step_that_donates_its_state(floor, direction):
    optimizer, params = optax.adam(0.1), Roots().init(jax.random.key(0), X, jnp.ones(3))
    state = params, optimizer.init(params)
    before = jax.tree.map(np.array, state)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, floors):
        updates, moments = optimizer.update(jax.grad(Roots().apply)(state[0], X, floors), state[1])
        return optax.apply_updates(state[0], updates), moments

    assert find_nan(lambda floors: step(state, floors))(jnp.ones(3)) is None
    report = find_nan(step)(state, jnp.array([1.0, 1.0, floor]))
    assert (report.direction, report.path, report.step) == (direction, "Roots/roots", (2,))
    assert "jnp.sqrt" in line_of(report)
    jax.tree.map(np.testing.assert_array_equal, state, before)


class Normed(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.BatchNorm(3, epsilon=0, rngs=nnx.Rngs(0))])

    def __call__(self, x):
        x = self.layers[0](x)
        return self.layers[1](x)


def test_an_nnx_module_is_left_as_it_was():
    model = Normed()
    before = jax.tree.map(np.array, nnx.state(model))
    report = find_nan(model)(X[None])
    assert (report.path, report.infinity.operation) == ("Normed/layers/1", "rsqrt")
    assert line_of(report) == "return self.layers[1](x)"
    jax.tree.map(np.testing.assert_array_equal, nnx.state(model), before)


def test_a_nan_that_reaches_only_nnx_state():
    model = Normed()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.linalg.norm(model.layers[0](x)))(model))

    assert find_nan(step)(model, optimizer, X) is None
    assert blame(find_nan(step)(model, optimizer, 0 * X)) == ("backward", "", (), "norm")
    assert optimizer.step[...] == 0


def test_a_nan_in_an_nnx_weight():
    model, x = Normed(), jnp.stack([X, 2 * X])
    model.layers[0].bias[...] = jnp.full(3, jnp.nan)
    assert find_nan(lambda net: net(x))(model).argument == "net.layers[0].bias"
    assert find_nan(model)(x).argument == "self.layers[0].bias"


def test_a_ref_is_left_as_it_was():
    def fn(ref, xs):
        def step(_, x):
            ref[...] += jnp.log(x)
            return None, None

        lax.scan(step, None, xs)
        return ref[...]

    ref = jax.new_ref(jnp.float32(0))
    report = find_nan(fn)(ref, X[::-1])
    assert (report.operation, report.step, ref[...]) == ("log", (2,), 0)


def test_a_ref_that_is_an_argument_counts_as_a_result():
    def fn(ref, x):
        ref[...] = scoped("overwritten", jnp.log, x)
        ref[:2] = scoped("kept", jnp.sqrt, 1 - x[:2])

    ref = jax.new_ref(jnp.zeros(3))
    report = find_nan(fn)(ref, X)
    assert (report.path, report.index, ref[...].any()) == ("kept", (1,), False)
    assert find_nan(lambda ref: None)(jax.new_ref(X.at[2].set(jnp.nan))).argument == "ref"
    assert find_nan(fn)(jax.new_ref(jnp.full(3, jnp.nan)), jnp.ones(3)) is None
    assert find_nan(lambda ref: ref[0])(jax.new_ref(X.at[2].set(jnp.nan))).argument == "ref"


def test_a_rule_under_remat_is_told_from_its_function():
    loss = jax.checkpoint(lambda x: jnp.sin(jax.scipy.special.xlogy(x, x)))
    assert find_nan(jax.grad(loss))(0.0).direction == "backward"
    assert find_nan(jax.grad(loss))(-1.0).direction == "forward"


def test_a_ref_of_the_functions_own():
    def fn(x):
        ref = jax.new_ref(scoped("first", jnp.log, x))
        jax.ref.addupdate(ref, ..., scoped("second", jnp.sqrt, -x))
        return jax.freeze(ref)[2]

    report = find_nan(fn)(X)
    assert (report.path, report.index) == ("second", (2,))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_arrays(axis_type):
    def loss(w, x):
        h = lax.scan(lambda h, shift: (h + scoped("root", jnp.sqrt, x * w - shift), None), x, jnp.arange(3.0))[0]
        return (h[:, None] @ jnp.ones((1, 2))).max(1).sum()

    mesh = make_mesh((4,), ("d",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        x = jax.device_put(np.array([5, 1.5, 4, 3], np.float32), NamedSharding(mesh, P("d")))
        assert blame(find_nan(jax.jit(jax.grad(loss)))(1.0, x)) == ("forward", "root", (2,), "sqrt")


def test_shard_map():
    mesh = make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
    root = jax.shard_map(lambda x: lax.psum(jnp.sqrt(x), "d"), mesh=mesh, in_specs=P("d"), out_specs=P())
    fn = jax.jit(lambda x: scoped("after", root, scoped("before", jnp.log, x)))
    assert blame(find_nan(fn)(jnp.array([2, 2, 0.5, 2]))) == ("forward", "after", (), "sqrt")
    assert blame(find_nan(fn)(jnp.array([2.0, 2, -1, 2]))) == ("forward", "before", (), "log")


def test_pmap():
    report = find_nan(jax.pmap(jnp.log, devices=first_devices(4)))(X)
    assert (report.operation, list(report.shard.values()), report.index) == ("log", [0], ())


def test_other_wrappers_inside():
    events, fn = [], lambda x: scoped("root", jnp.sqrt, jaxtap.tap(x, "x"))
    patched = jaxtap.stream(jaxtap.patch(fn, intermediates={"x": jnp.negative}), events.append)
    assert find_nan(jaxtap.transform(patched))(X[1:]).path == "root"
    jax.effects_barrier()
    assert events == []


def test_it_works_where_jax_stops_at_nans():
    with jax.debug_nans(True):
        assert find_nan(jnp.log)(X).operation == "log"


def test_a_nan_that_does_not_come_back():
    answers = iter([np.float32("nan"), np.float32(1)])
    report = find_nan(lambda x: jax.pure_callback(lambda _: next(answers), jax.ShapeDtypeStruct((), x.dtype), x))(X)
    assert (report.operation, "one at a time" in str(report)) == ("unknown", True)


@pytest.mark.parametrize("transformation", [jax.jit, jax.vmap, jax.jacobian, jaxtap.transform])
def test_it_refuses_to_run_under_a_transformation(transformation):
    for fn in (find_nan(jnp.log), lambda x: find_nan(lambda: jnp.log(x))()):
        with pytest.raises(TypeError, match="outermost"):
            transformation(fn)(X)


def test_it_takes_a_function_and_keeps_its_signature():
    assert inspect.signature(find_nan(distances)) == inspect.signature(distances)
    with pytest.raises(TypeError, match=r"find_nan\(fn\)"):
        find_nan(X)


def overflowing(x):
    return scoped("second", lambda x: 32 * x, scoped("first", lambda x: 32 * x, x))


def test_an_infinity_counts_only_on_request():
    x = jnp.float16([1, 100, 1])
    assert find_nan(overflowing)(x) is None
    report = find_nan(overflowing, inf=True)(x)
    assert (*blame(report), report.index) == ("forward", "second", (), "mul", (1,))
    assert str(report).startswith("The infinity began in the forward pass, in 'second', at index [1].")
    assert find_nan(lambda x: 1 / overflowing(x), inf=True)(x) is None
    assert find_nan(overflowing, inf=True)(x.at[2].set(jnp.inf)).argument == "x"


LAYOUTS = {
    "last_axis": (lambda xs: jax.vmap(lambda x: 1e30 * x, 1, 1)(xs.T), (2, 1)),
    "matrix_first": (jax.vmap(lambda x: (1e30 * jnp.eye(3)) @ x), (2, 1)),
    "jit_and_scan": (
        jax.vmap(jax.jit(lambda x: lax.scan(lambda x, _: ((1e15 * jnp.eye(3)) @ x, 0), x, length=2)[0])),
        (2, 1),
    ),
    "nested": (
        jax.vmap(lambda x: jax.vmap(lambda scale: (scale * jnp.eye(3)) @ x)(jnp.array([1, 1, 1e30]))),
        (2, 2, 1),
    ),
    "per_example_gradient": (jax.vmap(jax.grad(lambda x: (((1e15 * jnp.eye(3)) @ x) ** 2).sum())), (2, 1)),
    "batch_gradient": (lambda xs: jax.vjp(jax.vmap(lambda x: (1e30 * jnp.eye(3)) @ x), 0 * xs)[1](xs), (2, 1)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_index_begins_with_the_example_wherever_jax_puts_it(name):
    fn, index = LAYOUTS[name]
    assert find_nan(fn, inf=True)(jnp.ones((3, 3)).at[2, 1].set(1e10)).index == index


def test_sites_count_as_results_on_request():
    def loss(w):
        return scoped("root", jnp.sqrt, jaxtap.tap(2 * w, "scaled") ** 2).sum()

    optimizer, w = optax.apply_if_finite(optax.sgd(0.1), 5), jnp.array([1.0, 0.0])
    step = jax.jit(lambda state, w: optimizer.update(jax.grad(loss)(w), state))
    assert find_nan(step)(optimizer.init(w), w) is None
    assert find_nan(step, where="root")(optimizer.init(w), w) is None
    report = find_nan(step, where="scaled")(optimizer.init(w), w)
    assert (report.direction, report.infinity.path, report.index) == ("backward", "root", (1,))
    with pytest.raises(jaxtap.NoMatchError, match="scaled"):
        find_nan(step, where="scalde")(optimizer.init(w), w)


def with_zero_derivative(fn):
    custom = jax.custom_jvp(fn)
    custom.defjvp(lambda primals, tangents: (fn(*primals), 0.0))
    return custom


@pytest.mark.parametrize(
    "loop",
    [
        lambda body: lax.fori_loop(0, 3, body, 0.0),
        lambda body: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, body(*c)), (0, 0.0))[1],
        lambda body: lax.fori_loop(0, 3, with_zero_derivative(body), 0.0),
    ],
    ids=["scan", "while", "custom"],
)
def test_a_nan_that_never_leaves_its_loop(loop):
    def body(i, total):
        return total + jnp.nan_to_num(scoped("log", jnp.log, 1.5 - i))

    assert find_nan(lambda: loop(body))() is None
    assert blame(find_nan(lambda: loop(body), where="log")()) == ("forward", "log", (2,), "log")


def test_a_site_in_a_branch_that_a_lane_does_not_take_is_not_blamed():
    fn = jax.vmap(lambda x: lax.cond(x > 0, lambda: scoped("log", jnp.log, x), lambda: x))
    assert find_nan(fn, where="log")(X) is None


@pytest.mark.parametrize(
    "differentiate", [jax.grad, jax.value_and_grad, lambda fn: jax.jit(jax.grad(jax.checkpoint(fn)))]
)
def test_a_nan_is_said_to_be_hidden_only_if_the_loss_is_finite(differentiate):
    visible = lambda x: jax.nn.logsumexp(jnp.log(x))
    assert np.isnan(visible(X))
    assert "hides it" not in str(find_nan(differentiate(visible))(X))
    assert "hides it" in str(find_nan(differentiate(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum()))(X))


def test_a_swallowed_overflow_in_the_gradient_of_a_weight_alone():
    model, x = nn.Dense(4, dtype=jnp.float16), jnp.full((8, 2), 100.0)
    gradient = jax.grad(lambda variables: 1024 * model.apply(variables, x).astype(jnp.float32).sum())
    step, variables = (
        lambda variables: jax.tree.map(jnp.nan_to_num, gradient(variables)),
        model.init(jax.random.key(0), x),
    )
    assert np.isinf(gradient(variables)["params"]["kernel"]).all()
    assert find_nan(step, inf=True)(variables) is None
    assert blame(find_nan(step, inf=True, where=nn.Dense)(variables)) == ("backward", "Dense", (), "dot_general")


def test_a_nan_passes_through_a_scan_of_no_steps():
    assert find_nan(lambda x: lax.scan(lambda h, y: (h * y, h), jnp.log(x), jnp.zeros(0)))(-1.0).operation == "log"


def test_a_chosen_site_that_cannot_be_seen_is_named():
    def swallowing(x):
        y = lax.while_loop(lambda x: jaxtap.tap(x, "test") < 3, lambda x: x + 1, x)
        return jnp.nan_to_num(jaxtap.tap(jnp.log(-y), "log"))

    with pytest.raises(ValueError, match=r"cannot look at 'test'.*condition"):
        find_nan(swallowing, where="test")(X[0])
    with pytest.warns(jaxtap.JaxtapWarning, match="cannot look at 'test'"):
        assert find_nan(swallowing, where=["test", "log"])(X[0]).operation == "log"


def test_a_nan_from_a_backward_rule_names_the_rules_own_line():
    def rule(call, adjoint):
        return jnp.log(-adjoint), None

    patched = jaxtap.patch(jax.named_scope("site")(lambda x: jnp.sin(x)), backward={"site": rule})
    report = find_nan(jax.grad(patched))(1.0)
    assert (report.operation, report.source.rpartition(" ")[2]) == ("log", "(rule)")


def test_find_nan_names_a_scope_step_and_line_under_the_functions_own_transforms():
    root = jax.named_scope("root")(jnp.sqrt)
    fn = lambda x: jax.vmap(jax.grad(lambda x: jax.lax.map(root, x).sum()))(x)
    report = jaxtap.find_nan(fn)(jnp.array([[1.0, 4], [1, -1]]))
    assert (report.path, report.step, report.operation) == ("root", (1,), "sqrt")
    assert __file__ in jaxtap.find_nan(lambda x: jax.vmap(jnp.log)(x))(-jnp.ones(2)).source
