"""Calls that share one trace in JAX give JAX's result under a wrapper too, or an error."""

import dataclasses
import functools
import gc
import itertools
import types
import weakref

import equinox as eqx
import equinox.internal as eqxi
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest
from flags import upgraded_jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental import checkify
from jax.experimental.jet import jet
from models import assert_close

import jaxtap

X = np.arange(1.0, 3.0, dtype="f4")


def scanned(fn):
    body = lambda x, _: (fn(x), None)
    return lambda x: lax.scan(body, x, length=1)[0]


def looped(fn, bound=1):
    body = lambda _, x: fn(x)
    return lambda x: lax.fori_loop(0, bound, body, x)


def branched(fn):
    return lambda x: lax.cond(x[0] > 0, fn, jnp.negative, x)


def with_static_argument(fn):
    inner = jax.remat(lambda x, _: fn(x), static_argnums=1)
    return lambda x: inner(x, "static")


def inlined(fn):
    return jax.jit(fn, inline=True)


SHARING = [jax.jit, jax.remat, scanned, looped, branched, with_static_argument, inlined]


class Scale(eqx.Module):
    factor: jax.Array

    def __call__(self, x):
        return self.factor * x


class Passing(eqx.Module):
    def __call__(self, x):
        return x


class Labelled(eqx.Module):
    value: jax.Array
    label: str = eqx.field(static=True)


def counting(sharing, site):
    """Gives a new function whose Python multiplies by 2 at its first run and by 3 at its second, and its counter."""
    counter = itertools.count(2)
    return sharing(lambda x: site(x * next(counter))), counter


@pytest.mark.parametrize("sharing", SHARING)
def test_a_function_with_taps_is_traced_as_often_as_in_jax(sharing):
    def run(wrapper):
        inner, counter = counting(sharing, lambda x: jaxtap.tap(x, "y"))
        between = jax.jit(Scale(np.float32(1)))
        return wrapper(lambda x: inner(between(inner(x))).sum())(X), next(counter)

    ((loss, grad), taps), count = run(jaxtap.value_and_grad_with_taps)
    assert_close(((loss, grad), count), run(lambda fn: jax.jit(jax.value_and_grad(fn))))
    assert count == 3
    values, adjoints = (
        [np.ravel(each) for path, each in found.items() if "y" in path] for found in (taps.intermediates, taps.adjoints)
    )
    assert_close(values, [2 * X, 4 * X])
    assert_close(adjoints, [np.full(2, 2.0), np.ones(2)])


def test_a_custom_function_with_a_tap_is_traced_as_often_as_in_jax_under_the_new_flags():
    def run(wrapper):
        inner, counter = counting(jax.custom_jvp, lambda x: jaxtap.tap(x, "y"))
        inner.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
        with upgraded_jax():
            return wrapper(lambda x: inner(inner(x)))(X), next(counter)

    (y, _), count = run(jaxtap.transform)
    assert_close((y, count), run(jax.jit))


def test_a_function_without_sites_is_traced_once_also_for_the_analysis_of_linens_scan():
    inner, counter = counting(jax.jit, jnp.positive)

    class Cell(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return inner(x), None

    model = nn.scan(Cell, variable_broadcast="params", length=2)()
    (y, _), _ = jaxtap.transform(model.apply)({}, X, None)
    assert_close((y, next(counter)), (4 * X, 3))


def test_clearing_its_cache_makes_a_function_be_traced_again():
    inner, _ = counting(jax.jit, lambda x: jaxtap.tap(x, "y"))

    def fn(x):
        x = inner(x)
        inner.clear_cache()
        return inner(x)

    assert_close(jaxtap.transform(fn)(X)[0], 6 * X)


def test_a_tap_has_its_adjoint_though_its_function_was_first_called_outside_the_gradient():
    inner = jax.jit(lambda x: jaxtap.tap(2 * x, "y"))
    step = lambda x: jax.grad(lambda x, target: (inner(x) * target).sum())(x, inner(x))
    _, taps = jaxtap.transform(step)(X)
    assert_close(taps.adjoints["y#1"], 2 * X)


@pytest.mark.parametrize("inside", [jax.jit, jax.remat, scanned, branched])
def test_each_call_of_a_shared_trace_has_its_own_adjoint(inside):
    inner = jax.jit(inside(lambda x: jaxtap.tap(2 * x, "y")))
    loss = lambda x: (lax.stop_gradient(inner(x)) + 3 * inner(x) + 5 * inner(x)).sum()
    _, taps = jaxtap.transform(jax.grad(loss), where=["y#1", "y#2"])(X)
    assert [np.ravel(adjoint).tolist() for adjoint in taps.adjoints.values()] == [[3, 3], [5, 5]]


def test_each_call_of_a_shared_trace_has_its_own_adjoint_under_the_new_flags():
    with upgraded_jax():
        test_each_call_of_a_shared_trace_has_its_own_adjoint(jax.remat)


def test_a_trace_from_under_a_foreign_interpreter_serves_no_other_call():
    inner = jax.jit(lambda x: jaxtap.tap(2 * x, "y"))
    with pytest.warns(jaxtap.JaxtapWarning, match="jet"):
        _, taps = jaxtap.transform(lambda x: inner(jet(inner, (x,), ((x,),))[0]))(jnp.asarray(X))
    assert_close(list(taps.intermediates.values()), [4 * X])


def test_each_call_of_a_shared_trace_has_its_own_edit():
    inner = jax.jit(lambda x: jaxtap.tap(2 * x, "y"))
    step = jax.grad(lambda x: inner(inner(inner(x))).sum())
    edits = {"y#0": lambda y: 5 * y, "y#2": lambda y: 7 * y}
    assert_close(jaxtap.patch(step, intermediates=edits)(X), np.full(2, 2 * 5 * 2 * 2 * 7.0))


@pytest.mark.parametrize("sharing", SHARING)
def test_a_function_with_a_module_is_refused_if_its_second_trace_differs(sharing):
    inner, _ = counting(sharing, lambda x: Passing()(x))
    with pytest.raises(ValueError, match=r"first at .*test_shared_traces.py.*Pass that state"):
        jaxtap.sites(lambda x: inner(inner(x)))(X)


@pytest.mark.parametrize(
    "impure",
    [
        lambda n, x, y, closed: x + y if n else x - y,
        lambda n, x, y, closed: x - y if n else y - x,
        lambda n, x, y, closed: x[n],
        lambda n, x, y, closed: {("eval", "train")[n]: x},
        lambda n, x, y, closed: Labelled(x, ("eval", "train")[n]),
        lambda n, x, y, closed: x.at[np.array([5])].get(mode=("clip", "promise_in_bounds")[n]),
        lambda n, x, y, closed: x.sum(keepdims=bool(n)),
        lambda n, x, y, closed: (x, y)[n],
        lambda n, x, y, closed: x * np.full(2, n, "f4"),
        lambda n, x, y, closed: x * CONCRETE[n],
        lambda n, x, y, closed: x * closed[n],
        lambda n, x, y, closed: jax.pure_callback(lambda v: v * n, jax.typeof(x), x),
        lambda n, x, y, closed: jax.pure_callback(lambda v, *, k={"k": (n,)}: v * k["k"][0], jax.typeof(x), x),
        lambda n, x, y, closed: jax.pure_callback((np.sin, np.cos)[n], jax.typeof(x), x),
        lambda n, x, y, closed: jax.pure_callback((lambda v: v, lambda v: -v)[n], jax.typeof(x), x),
        lambda n, x, y, closed: jax.debug.callback(functools.partial(print, ("eval", "train")[n]), x),
        lambda n, x, y, closed: lax.scan(lambda x, _: (2 * x, None), x, length=n + 1)[0],
    ],
)
def test_each_kind_of_difference_is_refused(impure):
    def fn(x):
        counter, closed = itertools.count(), [2 * x, 3 * x]
        inner = jax.jit(lambda x, y: impure(next(counter), Passing()(x), y, closed))
        return inner(x, x), inner(x, x)

    with pytest.raises(ValueError, match="reads Python state that has changed"):
        jaxtap.sites(fn)(jnp.asarray(X))


CONCRETE = [jnp.zeros(2), jnp.ones(2)]


@dataclasses.dataclass
class Solver:
    scale: float

    def solve(self, x):
        return self.scale * x


def closing_over(value):
    return lambda x: (value, x)[1]


@pytest.mark.parametrize(
    "new_callback",
    [
        lambda n: closing_over(np.ma.array([n])),
        lambda n: closing_over(CONCRETE[n]),
        lambda n: closing_over(Solver(n)),
        lambda n: closing_over(n * 1j),
        lambda n: closing_over(slice(n)),
        lambda n: closing_over((np.int32, np.float32)[n]),
        lambda n: closing_over([(1, None), (None, 1)][n]),
        lambda n: closing_over({"ab"[n]: 1}),
        lambda n: Solver(n).solve,
        lambda n: (np.cumsum, np.flip)[n],
    ],
)
def test_a_new_callback_is_refused_only_if_it_holds_something_else(new_callback):
    def run(*states):
        state = iter(states)
        inner = jax.jit(lambda x: jax.pure_callback(new_callback(next(state)), jax.typeof(x), Passing()(x)))
        return jaxtap.transform(lambda x: inner(inner(x)))(X)[0]

    assert_close(run(1, 1), new_callback(1)(new_callback(1)(X)))
    with pytest.raises(ValueError, match="reads Python state that has changed"):
        run(1, 0)


@pytest.mark.parametrize("around", [lambda fn: fn, jax.vmap])
def test_a_difference_is_refused_between_a_call_outside_a_gradient_and_one_inside(around):
    inner, _ = counting(jax.jit, lambda x: around(Passing())(x))
    with pytest.raises(ValueError, match="reads Python state that has changed"):
        jaxtap.transform(lambda x: jax.grad(lambda x: inner(x).sum())(inner(x)))(X)


def with_a_constant(x):
    return x * (1 - jaxtap.tap(0.5, "rate"))


def in_both_places(inner):
    return lambda x: jax.grad(lambda x, target: (inner(x) * target).sum())(x, inner(x))


@pytest.mark.parametrize(
    "states",
    [
        itertools.count,
        lambda: itertools.cycle([0, 1]),
        lambda: itertools.cycle([0, 1, 0]),
        lambda: itertools.cycle([0, 1, 1, 0]),
        lambda: iter([0, 1, 1, 1]),
        lambda: iter([0, 1, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize(
    "impure",
    [
        lambda n, x: with_a_constant(x) * (n + 2),
        lambda n, x: x - jnp.sin(x) if n else jnp.sin(x) - x,
        lambda n, x: jnp.sin(jax.vmap(Passing())(x)) if n else jax.vmap(Passing())(x),
        lambda n, x: with_an_invariant_carry(x) - x if n else x - with_an_invariant_carry(x),
    ],
)
def test_it_is_so_also_where_aliases_change_the_equations(impure, states):
    state = states()
    inner = jax.jit(lambda x: impure(next(state), Passing()(x)))
    with pytest.raises(ValueError, match="Pass that state as an argument"):
        jaxtap.costs(in_both_places(inner))(X)


def alternating():
    """Gives a function whose Python multiplies by 2 and by 3 in turn, so that each kind of trace repeats itself."""
    factors = [3, 2]

    def fn(x):
        factors.reverse()
        return with_a_constant(Passing()(x)) * factors[0]

    return fn


@pytest.mark.parametrize("sharing", [*SHARING, eqx.filter_jit])
def test_state_that_keeps_step_with_the_traces_is_refused(sharing):
    with pytest.raises(ValueError, match="has changed during its run"):
        jaxtap.sites(in_both_places(sharing(alternating())))(X)


class Schedule:
    calls = 0

    def __call__(self):
        self.calls += 1
        return (self.calls % 3 == 2) + 2


@pytest.mark.parametrize("read", [lambda held: next(held.factors), lambda held: held.schedule()])
def test_so_is_such_state_in_an_attribute(read):
    held = types.SimpleNamespace(factors=itertools.cycle([2, 3, 2]), schedule=Schedule())
    inner = jax.jit(lambda x: with_a_constant(Passing()(x)) * read(held))
    with pytest.raises(ValueError, match="during its run"):
        jaxtap.sites(in_both_places(inner))(X)


class Block(nn.Module):
    @nn.compact
    def __call__(self, carry, _):
        x, mask = carry
        return (x + nn.Dense(2)(x) * mask, mask), None


class Stack(nn.Module):
    """Its blocks pass a mask on, which JAX takes out of the carry unless an alias hides that."""

    @nn.compact
    def __call__(self, x):
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
        (x, _), _ = blocks((x, jnp.ones(2)), None)
        return nn.Dropout(0.2, deterministic=False)(x)


KEY = jax.random.key(0)


def test_a_teacher_and_a_student_share_a_jitted_model_with_dropout():
    model = nn.jit(Stack)()
    variables = model.init(KEY, X)
    step = in_both_places(lambda x: model.apply(variables, x, rngs={"dropout": KEY}))
    gradient, taps = jaxtap.transform(step, where=Block)(X)
    assert_close(gradient, jax.jit(step)(X))
    assert len(taps.adjoints) == 1


@pytest.mark.parametrize(
    "pure",
    [
        lambda x: with_an_invariant_carry(x),
        lambda x: jax.vmap(with_a_constant_carry)(x),
        lambda x: lax.cond(x[0] > 0, Passing(), lambda x: x, x),
        lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: Passing()((c[0] + 1, c[1])), (0, CONCRETE[1]))[1],
    ],
)
def test_a_value_that_is_passed_through_a_loop_or_a_branch_costs_no_further_trace(pure):
    runs = []
    inner = jax.jit(lambda x: runs.append(None) or x * pure(x))
    gradient, _ = jaxtap.transform(in_both_places(inner), where=Passing, capture="intermediates", max_steps=2)(X)
    assert len(runs) == 2
    assert_close(gradient, in_both_places(inner)(X))


def test_a_trainers_own_state_is_no_reason_to_refuse():
    class Trainer:
        def __init__(self):
            self.batches, self.variables = iter([X]), Stack().init(KEY, X)
            self.head = nn.Dense(2).bind({"params": {"kernel": jnp.eye(2), "bias": jnp.zeros(2)}})

        def apply(self, x):
            self.shape, self.mask = (*x.shape,), np.ones(2)
            return with_a_constant(self.head(Stack().apply(self.variables, x, rngs={"dropout": KEY})))

    new_step = lambda: in_both_places(jax.jit(Trainer().apply))
    assert_close(jaxtap.transform(new_step())(X)[0], jax.jit(new_step())(X))


def in_linens_scan(inner, before=lambda: None, wrap=lambda cls: cls):
    class Cell(nn.Module):
        def __call__(self, x, _):
            before()
            return inner(x), None

    model = nn.scan(wrap(Cell), variable_broadcast="params", length=2)()
    return lambda x: model.apply({}, x, None)[0]


def test_so_it_is_if_only_the_analysis_of_linens_scan_meets_the_other_state():
    factors = [2, 2, 3]

    @jax.jit
    def inner(x):
        factors.append(factors.pop(0))
        return with_a_constant(x) * factors[0]

    with pytest.raises(ValueError, match="Pass that state as an argument"):
        jaxtap.sites(jax.grad(lambda x: in_linens_scan(inner)(inner(Passing()(x))).sum()))(X)


@pytest.mark.parametrize("around", [lambda fn: fn, lambda fn: lambda x: jaxtap.transform(fn)(x)[0]])
@pytest.mark.parametrize(
    "fn",
    [
        jax.jit(lambda x: jaxtap.tap(2 * x, "y")),
        lambda x: nn.Dropout(0, (), True, name="y", parent=None).apply({}, 2 * x),
    ],
)
def test_a_wrapper_within_linens_scan_has_its_sites(fn, around):
    patched = jaxtap.patch(fn, intermediates={"y": lambda y: 5 * y})
    captured = lambda x: jaxtap.transform(fn)(x)[1].intermediates["y"]
    assert_close(around(in_linens_scan(patched))(X), 100 * X)
    assert_close(around(in_linens_scan(captured))(X), 4 * X)


@pytest.mark.parametrize("wrap", [lambda cls: cls, nn.jit, nn.remat])
def test_a_function_whose_equations_marks_change_can_be_edited_in_linens_scan(wrap):
    inner = jax.jit(jax.vmap(scanned(lambda x: jaxtap.tap(2 * x, "y"))))
    step = jax.grad(lambda x: jaxtap.tap(in_linens_scan(inner, wrap=wrap)(x), "y").sum())
    for path, expected in zip([site.path for site in jaxtap.sites(step, where="**/y")(X)], [100, 20], strict=True):
        assert_close(jaxtap.patch(step, intermediates={"/" + path: lambda y: 5 * y})(X), np.full(2, expected, "f4"))


def test_a_function_whose_equations_aliases_change_gives_the_result_of_jax():
    step = in_both_places(jax.jit(lambda x: with_a_constant(Passing()(x))))
    assert_close(jaxtap.transform(step)(X)[0], X / 4)


def with_a_backward_rule(factor):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, None), lambda _, g: (g * factor(),))
    return fn


def with_a_forward_rule(factor):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, np.full(2, factor(), "f4")), lambda slope, g: (g * slope,))
    return fn


def with_a_jvp_rule(factor):
    fn = jax.custom_jvp(lambda x: x)
    fn.defjvp(lambda primals, tangents: (primals[0], tangents[0] * factor()))
    return fn


def check_refuses_only_a_rule_that_counts(make, around):
    def gradient(factor):
        inner = around(make(factor))
        return jaxtap.grad_with_taps(lambda x: inner(inner(jaxtap.tap(x, "x"))).sum())(X)[0]

    assert_close(gradient(lambda: 3), np.full(2, 9.0))
    with pytest.raises(ValueError, match=r"a derivative rule of '<lambda>' again.*as a residual"):
        gradient(itertools.count(3).__next__)


@pytest.mark.parametrize(
    "around", [jax.jit, jax.remat, lambda fn: jax.jit(jax.vmap(fn)), lambda fn: jax.jit(scanned(fn))]
)
def test_a_backward_rule_that_jax_traces_once_is_refused_if_its_second_trace_differs(around):
    check_refuses_only_a_rule_that_counts(with_a_backward_rule, around)


def test_it_is_so_under_the_new_flags():
    with upgraded_jax():
        check_refuses_only_a_rule_that_counts(with_a_backward_rule, jax.jit)


@pytest.mark.parametrize("make", [with_a_backward_rule, with_a_forward_rule, with_a_jvp_rule])
def test_so_is_any_rule_in_a_function_that_is_traced_for_each_call(make):
    check_refuses_only_a_rule_that_counts(make, lambda fn: jax.jit(lambda x: fn(Passing()(x))))


@pytest.mark.parametrize("make", [with_a_backward_rule, with_a_forward_rule, with_a_jvp_rule])
@pytest.mark.parametrize(
    "step",
    [
        in_both_places,
        lambda inner: jax.grad(lambda x: (inner(lax.stop_gradient(x)) * inner(x)).sum()),
        lambda inner: jax.grad(lambda x: [inner(x), inner(x)][1].sum()),
    ],
)
def test_a_rule_must_equal_that_of_a_first_call_which_is_not_differentiated(make, step):
    def new_step(factors):
        def inner(x):
            factor = next(factors)
            return make(lambda: factor)(Passing()(x))

        return step(jax.jit(inner))

    assert_close(jaxtap.transform(new_step(itertools.repeat(2)))(X)[0], jax.jit(new_step(itertools.repeat(2)))(X))
    with pytest.raises(ValueError, match="a derivative rule of '<lambda>' again"):
        jaxtap.transform(new_step(itertools.count(2)))(X)


def test_so_must_that_of_a_function_with_another_name():
    def tripling(x):
        return x

    other = jax.custom_jvp(tripling)
    other.defjvp(lambda primals, tangents: (primals[0], 3 * tangents[0]))
    functions = [other, with_a_jvp_rule(lambda: 2)]
    with pytest.raises(ValueError, match="a derivative rule of 'tripling' again"):
        jaxtap.sites(in_both_places(jax.jit(lambda x: functions.pop()(Passing()(x)))))(X)


def test_a_rule_of_the_users_does_not_pass_for_one_of_jax():
    other = jax.custom_jvp(jax.nn.relu.fun)
    other.defjvp(lambda primals, tangents: (jax.nn.relu(primals[0]), 3 * tangents[0]))
    functions = itertools.chain([jax.nn.relu], itertools.repeat(other))
    with pytest.raises(ValueError, match="computed something else"):
        jaxtap.sites(in_both_places(jax.jit(lambda x: next(functions)(Passing()(x)))))(X)


@pytest.mark.parametrize("make", [with_a_backward_rule, with_a_jvp_rule])
def test_a_rule_is_compared_though_marks_have_given_its_call_more_operands(make):
    def gradient(increase):
        factors = [2]

        @jax.jit
        def inner(x):
            factor = factors[-1]
            return jax.vmap(scanned(make(lambda: factor)))(x)

        model = in_linens_scan(inner, before=lambda: factors.append(factors[-1] + increase))
        return jaxtap.transform(jax.grad(lambda x: model(x).sum()))(X)[0]

    assert_close(gradient(0), np.full(2, 4.0))
    with pytest.raises(ValueError, match="a derivative rule of '<lambda>' again"):
        gradient(1)


def test_calls_whose_residuals_differ_by_their_symbolic_zeros_give_the_gradient_of_jax():
    """Before 0.12.2, JAX itself reads the residuals of the first call as those of the second."""

    def forward(a, b):
        slopes = {"a": b.value} if a.perturbed else {"b": a.value}
        return a.value * b.value, slopes

    def new_gradient():
        product = jax.custom_vjp(jnp.multiply)
        backward = lambda slopes, g: tuple(g * slopes[name] if name in slopes else None for name in "ab")
        product.defvjp(forward, backward, symbolic_zeros=True)
        inner = jax.jit(lambda a, b: product(Passing()(a), b))
        return jax.grad(lambda x: (inner(x, 3 * X) + inner(5 * X, x)).sum())

    assert_close(jaxtap.transform(new_gradient())(X)[0], jax.jit(new_gradient())(X))


@jax.custom_vjp
def with_slope(x, slope):
    return x


with_slope.defvjp(lambda x, slope: (x, slope), lambda slope, g: (g * slope, None))


def carrying_the_slope():
    body = lambda carry, _: ((with_slope(*carry), carry[1]), None)
    return lambda x, slope: lax.scan(body, (x, slope), length=1)[0][0]


@pytest.mark.parametrize("make", [carrying_the_slope, lambda: jax.closure_convert(with_slope, X, 2.0)[0]])
def test_a_backward_rule_may_get_another_constant_at_each_call(make):
    def loss(x):
        inner = make()
        return inner(inner(jaxtap.tap(x, "x"), 2.0), 3.0).sum()

    assert_close(jaxtap.grad_with_taps(loss)(X)[0], np.full(2, 6.0))


def test_the_constants_of_a_trace_with_rules_do_not_wait_for_the_garbage_collector():
    def trace():
        constant = jnp.ones(2)
        inner = jax.jit(lambda x: with_slope(x * constant, 2.0))
        jaxtap.sites(jax.grad(lambda x: inner(Passing()(x)).sum()))(X)
        return weakref.ref(constant)

    gc.disable()
    try:
        assert trace()() is None
    finally:
        gc.enable()


def test_a_linear_solve_may_be_called_both_within_a_jvp_rule_and_outside():
    solve = jax.jit(jax.vmap(lambda b: lax.custom_linear_solve(Passing(), b, lambda matvec, b: matvec(b))))
    implicit = jax.custom_jvp(solve)
    implicit.defjvp(lambda primals, tangents: (solve(*primals), solve(*tangents)))
    derivative = lambda x: jax.jvp(lambda x: implicit(solve(x)), (x,), (x,))
    (_, tangent), _ = jaxtap.transform(derivative, where="Passing#0")(X)
    assert_close(tangent, X)


def with_an_invariant_carry(x):
    return lax.scan(lambda c, _: ((c[0] * c[1], Passing()(c[1])), None), (x, x), length=2)[0][1] * x


def with_a_constant_carry(x):
    return sum(lax.scan(lambda c, _: (Passing()((2 * c[0], c[1])), None), (x, 1.0), length=2)[0])


def with_equal_constants(x):
    with jax.ensure_compile_time_eval():
        ones, key = jnp.ones(2), jax.random.key(0)
    return x * ones * np.ones(2, "f4") * jax.random.uniform(key) + jnp.where(x < 0, np.nan, 0)


def with_checks(x):
    def checked(x):
        checkify.check(x[0] > 0, "negative")
        return jnp.log(x)

    checkify.debug_check(x[0] > 0, "negative")
    error, y = checkify.checkify(jax.jit(checked), checkify.all_checks)(lax.stop_gradient(x))
    return eqx.error_if(x * y, x[0] < 0, "negative"), error


@pytest.mark.parametrize(
    "pure",
    [
        with_an_invariant_carry,
        with_a_constant_carry,
        lambda x: x * lax.cond(x[0] > 0, Passing(), lambda c: c, CONCRETE[1]),
        with_equal_constants,
        with_checks,
        with_a_constant,
        lambda x: x * jax.pure_callback(lambda v: v, jax.typeof(x), lax.stop_gradient(x)),
        lambda x: jax.vmap(lambda v: lax.cond(v > 0, Passing(), jnp.sin, v))(x),
        lambda x: jax.vmap(lambda v: v * lax.cond(v > 0, Passing(), lambda c: c, CONCRETE[1]))(x)[0],
        lambda x: jax.vmap(with_a_constant_carry)(x),
        lambda x: jax.grad(lambda x: with_an_invariant_carry(x).sum())(x),
    ],
)
def test_a_pure_function_is_never_refused(pure):
    inner = jax.jit(lambda module, x: pure(module(x)))
    first = lambda *args: jax.tree.leaves(inner(*args))[0]

    def step(modules, x):
        target = first(modules[0], first(modules[1], x))
        return jax.grad(lambda x: (first(modules[0], first(modules[1], x)) * target).sum())(x)

    _, taps = jax.eval_shape(jaxtap.transform(step, where=Scale), [Scale(jnp.ones(2)), Scale(jnp.ones(2))], X)
    assert len(taps.intermediates) == 4


@pytest.mark.parametrize("pure", [with_an_invariant_carry, with_a_constant_carry, with_a_constant])
def test_nor_is_one_in_a_jitted_module_that_linens_scan_analyses_first(pure):
    def gradient():
        return jax.grad(lambda x: in_linens_scan(pure, wrap=nn.jit)(x).sum())

    assert_close(jaxtap.transform(gradient())(X)[0], gradient()(X))


def test_nor_is_a_function_that_jax_makes_of_a_nested_gradient():
    inner = jax.grad(lambda x: jax.jit(jax.remat(lambda x: with_slope(Passing()(x), 3.0)))(x).sum())
    shared = jax.jit(in_linens_scan(lambda x: x + inner(x), wrap=nn.jit))
    assert_close(jaxtap.transform(in_both_places(shared))(X)[0], in_both_places(shared)(X))


@pytest.mark.parametrize("stop", [jax.debug.breakpoint, lambda: jax.debug.breakpoint()])
def test_a_breakpoint_may_see_other_variables_of_its_callers_at_each_call(stop):
    @jax.jit
    def inner(x):
        lax.cond(jnp.isnan(x).any(), stop, lambda: None)
        return 2 * Passing()(x)

    def fn(x):
        hidden = inner(x)
        return inner(hidden)

    assert_close(jaxtap.transform(fn)(jnp.asarray(X))[0], 4 * X)


@pytest.mark.parametrize("site", [lambda x: x, Passing()], ids=["no site", "module"])
def test_so_may_one_in_a_backward_rule(site):
    def backward(_, adjoint):
        lax.cond(jnp.isnan(adjoint).any(), jax.debug.breakpoint, lambda: None)
        return (adjoint,)

    checked = jax.custom_vjp(lambda x: x)
    checked.defvjp(lambda x: (x, None), backward)
    inner = jax.jit(lambda x: 2 * site(checked(x)))
    gradient, _ = jaxtap.grad_with_taps(lambda x: inner(inner(jaxtap.tap(x, "x"))).sum())(X)
    assert_close(gradient, np.full(2, 4.0))


def test_a_rule_may_differentiate_a_jaxpr_with_an_alias():
    body = lambda carry: Passing()((jnp.sin(carry[0]) * carry[1] + 1, carry[1]))
    loop = lambda x: eqxi.while_loop(lambda c: c[0][0] < 2, body, (x, 2 * x), max_steps=3, kind="checkpointed")[0]
    step = in_both_places(jax.jit(loop))
    gradient, _ = jaxtap.transform(lambda x: step(jaxtap.tap(x, "x")), where="x")(jnp.asarray(X))
    assert_close(gradient, step(X))


def passing_with_a_jvp_rule(factor):
    fn = jax.custom_jvp(lambda x: Passing()(x))
    fn.defjvp(lambda primals, tangents: (primals[0], factor * tangents[0]))
    return fn


def passing_with_symbolic_zeros(factor):
    fn = jax.custom_vjp(lambda x, _: Passing()(x))
    fn.defvjp(lambda x, _: (x.value, None), lambda _, g: (factor * g, None), symbolic_zeros=True)
    return lambda x: fn(x, 2 * x)


def passing_with_a_rule_of_equinox(factor):
    fn = eqx.filter_custom_vjp(lambda pair: Passing()(pair[0]))
    fn.def_fwd(lambda _, pair: (pair[0], None))
    fn.def_bwd(lambda _, g, *__: (factor * g, None))
    return lambda x: fn((x, 2 * x))


def passing_with_a_fixed_operand(factor):
    def rule(primals, tangents):
        assert isinstance(tangents[1], SymbolicZero)
        return primals[0], factor * tangents[0]

    fn = jax.custom_jvp(lambda x, _: Passing()(x))
    fn.defjvp(rule, symbolic_zeros=True)
    return lambda x: fn(x, jnp.ones(2))


def passing_with_a_fixed_operand_and_a_backward_rule(factor):
    def forward(x, fixed):
        assert not fixed.perturbed
        return x.value, None

    fn = jax.custom_vjp(lambda x, _: Passing()(x))
    fn.defvjp(forward, lambda _, g: (factor * g, None), symbolic_zeros=True)
    return lambda x: fn(x, jnp.ones(2))


@pytest.mark.parametrize("around", [lambda fn: fn, jax.vmap])
@pytest.mark.parametrize(
    "make",
    [
        passing_with_a_jvp_rule,
        passing_with_symbolic_zeros,
        passing_with_a_fixed_operand,
        passing_with_a_fixed_operand_and_a_backward_rule,
    ],
)
def test_such_a_rule_is_still_compared_with_that_of_the_first_call(make, around):
    def gradient(later_factor):
        factors = [2]
        inner = jax.jit(lambda x: around(make(factors[-1]))(x))

        def step(x):
            target = inner(x)
            factors.append(later_factor)
            return jax.grad(lambda x: (inner(jaxtap.tap(x, "x")) * target).sum())(x)

        return jaxtap.transform(step, where="x")(jnp.asarray(X))[0]

    assert_close(gradient(2), 2 * X)
    with pytest.raises(ValueError, match="a derivative rule of '<lambda>' again"):
        gradient(3)


@pytest.mark.parametrize("make", [passing_with_symbolic_zeros, passing_with_a_rule_of_equinox])
def test_a_rule_that_must_not_run_again_is_compared_by_its_closure(make):
    def gradient(later_factor):
        factors = [2]
        inner = jax.jit(lambda x: make(factors[-1])(x))

        def loss(x):
            slope = jax.grad(lambda x: inner(jaxtap.tap(x, "x")).sum())(lax.stop_gradient(x))
            factors.append(later_factor)
            return (slope * inner(x)).sum()

        return jax.grad(lambda x: jaxtap.transform(loss, where="x")(x)[0])(X)

    assert_close(gradient(2), np.full(2, 4.0))
    with pytest.raises(ValueError, match="with other constants in its closure"):
        gradient(3)


@pytest.mark.parametrize(
    ("later_factor", "error", "words"), [(None, TypeError, "unsupported operand"), (3, ValueError, "cannot check")]
)
def test_a_first_rule_that_raises_does_not_pass_for_a_later_one(later_factor, error, words):
    factors = [None]
    inner = jax.jit(lambda x: passing_with_a_jvp_rule(factors[-1])(x))

    def step(x):
        target = inner(x)
        factors.append(later_factor)
        return jax.grad(lambda x: (inner(jaxtap.tap(x, "x")) * target).sum())(x)

    with pytest.raises(error, match=words):
        jaxtap.transform(step, where="x")(jnp.asarray(X))


def test_a_rule_that_waits_for_its_tangents_does_not_hold_up_another_of_its_name():
    inner = jax.jit(lambda x: passing_with_a_fixed_operand(2)(passing_with_a_jvp_rule(3)(x)))
    step = lambda x: in_both_places(inner)(jaxtap.tap(x, "x"))
    assert_close(jaxtap.transform(step, where="x")(jnp.asarray(X))[0], 6 * X)


def test_a_callback_may_close_over_a_module_whose_library_numbers_its_traces():
    class Logging(hk.Module):
        def __call__(self, x):
            jax.debug.callback(lambda _: self.module_name, x)
            return 2 * x

    apply = jax.jit(hk.transform(lambda x: Logging()(x)).apply)
    assert_close(jaxtap.transform(lambda x: apply({}, None, apply({}, None, x)))(X)[0], 4 * X)


def test_a_callback_may_close_over_an_array_of_new_objects():
    def inner(x):
        labels = np.array([f"unit {index}" for index in range(2)], object)
        return jax.pure_callback(lambda v: v * len(labels), jax.typeof(x), Passing()(x))

    shared = jax.jit(inner)
    assert_close(jaxtap.transform(lambda x: shared(shared(x)))(X)[0], 4 * X)


def test_a_callback_may_read_state_that_changes_between_the_calls():
    log, mode = [], "eval"
    inner = jax.jit(lambda x: jax.debug.callback(lambda _: log.append(mode), Passing()(x)))

    def fn(x):
        nonlocal mode
        for mode in "eval", "train", "test":  # noqa: B007
            inner(x)

    jaxtap.transform(fn)(X)
    jax.effects_barrier()
    assert log == ["test"] * 3


def test_a_solver_whose_operator_holds_tracers_is_not_refused():
    residual = lambda y, module: module(y) - 1
    solve = lambda module, y: optx.root_find(residual, optx.Newton(1e-3, 1e-3), y, module).value
    once, twice = (
        jaxtap.sites(fn, where=Scale)(Scale(jnp.ones(2)), jnp.asarray(X))
        for fn in (solve, lambda module, y: solve(module, solve(module, y)))
    )
    assert len(twice) == 2 * len(once)


def test_a_jaxpr_among_the_static_parts_of_a_lineax_operator_keeps_its_identity():
    def solve(x):
        static = eqx.filter_closure_convert(with_a_jvp_rule(lambda: 2), x)
        operator = lx.JacobianLinearOperator(lambda y, fn: fn(y), lax.stop_gradient(x), static)
        return lx.linear_solve(operator, jaxtap.tap(x, "x"), lx.LU()).value.sum()

    _, taps = jax.eval_shape(jaxtap.transform(jax.grad(solve), where="x"), X)
    assert list(taps.adjoints) == ["x"]


def test_a_lineax_operator_may_hold_tangents():
    loss = lambda module, matrix: lx.linear_solve(lx.MatrixLinearOperator(matrix), module(X)).value.sum()
    step = jaxtap.transform(jax.grad(loss, (0, 1)), where=Scale, capture="weight_adjoints")
    _, taps = step(Scale(jnp.ones(2)), 2 * jnp.eye(2))
    assert_close(dict(taps.weight_adjoints), {"Scale": {"factor": X / 2}})


def test_jitted_linen_blocks_with_dropout_keep_their_names_and_their_result():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.5, deterministic=False)(nn.Dense(2)(x))

    jitted = nn.jit(Block)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jitted(name="b")(jitted(name="a")(x))

    key = jax.random.key(0)
    variables = Model().init(key, X)
    apply = lambda variables: Model().apply(variables, X, rngs={"dropout": key})
    y, taps = jaxtap.transform(apply, where=nn.Dense)(variables)
    assert_close(y, jax.jit(apply)(variables))
    assert list(taps.intermediates) == ["Model/a/Dense_0", "Model/b/Dense_0"]
