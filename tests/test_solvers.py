"""Sites in the forward solve of implicit solvers, and loops within JAX's own functions."""

import functools
import re
import typing

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
import pytest
from flags import upgraded_jax
from jax import lax
from jax.scipy.sparse.linalg import bicgstab, cg, gmres
from models import ONE_THREE_TWO, assert_close, equations

import jaxtap
from jaxtap import tap
from jaxtap._marking import skip_reasons

EIGENVALUES = jnp.array([1.0, 2, 3])


def square_root(a):
    residual = lambda y: tap(y * y - a, "residual")
    newton = lambda f, y: lax.fori_loop(0, 2, lambda _, y: y - f(y) / (2 * y), y)
    return lax.custom_root(residual, jnp.ones_like(a), newton, lambda g, y: y / g(jnp.ones_like(y)))


def halved(b):
    """Solves 2x = b by two steps of an iteration that starts at b."""
    double = lambda x: tap(2 * x, "residual")
    iterate = lambda matvec, b: lax.fori_loop(0, 2, lambda _, x: x + (b - matvec(x)) / 4, b)
    return lax.custom_linear_solve(double, b, iterate, symmetric=True)


SOLVERS = {"root": (square_root, [-3, 2.25], [2.5, 2.05]), "linear": (halved, [8, 6], [3, 2.5])}
solvers = pytest.mark.parametrize(("solve", "residuals", "carries"), SOLVERS.values(), ids=SOLVERS)


@solvers
@pytest.mark.parametrize(
    "outer",
    [lambda f: f, jax.grad, lambda f: lambda x: jax.jvp(f, (x,), (x,)), jax.hessian, lambda f: jax.grad(jax.jit(f))],
    ids=["bare", "grad", "jvp", "hessian", "grad_of_jit"],
)
def test_the_forward_solve_is_captured_once(outer, solve, residuals, carries):
    result, taps = jax.jit(jaxtap.transform(outer(solve)))(4.0)
    assert_close(result, jax.jit(outer(solve))(4.0))
    assert_close(
        ({**taps.intermediates}, {**taps.carries}), ({"residual": np.array(residuals)}, {"scan": np.array(carries)})
    )


@solvers
def test_the_implicit_derivative_stays_in_force_and_bypasses_the_sites(solve, residuals, carries):
    expected = jax.grad(solve)(4.0)
    grad, taps = jaxtap.grad_with_taps(lambda a: solve(tap(a, "a")))(4.0)
    outside = jax.grad(lambda a: jaxtap.transform(solve)(a)[0])(4.0)
    assert_close((grad, taps.adjoints["a"], outside, taps.carries["scan"]), (*[expected] * 3, np.array(carries)))
    assert "bypasses" in taps.skipped["residual"]["adjoints"]


@solvers
def test_a_batched_solve_has_a_row_for_each_example(solve, residuals, carries):
    _, taps = jaxtap.transform(jax.vmap(jax.grad(solve)))(jnp.full(3, 4.0))
    assert_close(taps.carries["scan"], np.tile(carries, (3, 1)))


@solvers
def test_a_solve_is_streamed_once_and_takes_an_edit(solve, residuals, carries):
    events = []
    jax.grad(jaxtap.stream(solve, events.append, where="scan", capture="carries"))(4.0)
    jax.effects_barrier()
    assert_close([event.value for event in events], carries)
    assert jaxtap.patch(solve, carries={"scan": jnp.ones_like})(4.0) == 1


@solvers
def test_a_captured_solve_leaves_no_effect(solve, residuals, carries):
    jaxpr = jax.make_jaxpr(jaxtap.transform(solve))(4.0)
    assert not jaxpr.effects
    assert not [eqn for eqn in equations(jaxpr) if "jaxtap" in eqn.primitive.name]


@pytest.mark.filterwarnings("ignore::jaxtap.JaxtapWarning")
def test_a_linear_solve_of_tangents_can_still_be_transposed():
    fn = jax.custom_jvp(lambda x: x / 2)
    fn.defjvp(lambda primals, tangents: (primals[0] / 2, halved(tangents[0])))
    grad, taps = jaxtap.grad_with_taps(lambda x: fn(tap(x, "x")))(4.0)
    assert grad == taps.adjoints["x"] == jax.grad(fn)(4.0)


def conjugate_gradients(b):
    with jax.named_scope("solve"):
        return cg(lambda v: EIGENVALUES * v, b)[0].sum()


@pytest.mark.parametrize("outer", [lambda f: f, jax.grad, jax.jit], ids=["bare", "grad", "jit"])
def test_a_loop_within_jax_is_a_site_through_the_function_that_the_user_called(outer):
    b = jnp.array([1.0, 1, 0])  # It takes a step for each eigenvalue that it has a part of.
    result, taps = jaxtap.transform(outer(conjugate_gradients), where="cg()/while", max_steps=4)(b)
    assert_close(result, outer(conjugate_gradients)(b))
    assert dict(taps.trip_counts) == {"solve/cg()/while": 2}
    assert taps.carries["while"][-1].tolist() == [1, 2, 0, 0]  # Its own counter.
    assert [site.path for site in jaxtap.sites(outer(conjugate_gradients))(b)] == ["solve"]


def test_each_example_has_its_own_count_and_no_other_loop_is_renumbered():
    def fn(b):
        return lax.while_loop(lambda x: x < 1, jnp.exp, jax.vmap(conjugate_gradients)(b).sum())

    _, taps = jaxtap.transform(fn, where=["cg()/while", "/while"], capture="trip_counts")(jnp.tri(3))
    assert {path: count.tolist() for path, count in taps.trip_counts.items()} == {
        "solve/cg()/while": [1, 2, 3],
        "while": 0,
    }


def matrix_free(product):
    def solve(b):
        operator = lineax.FunctionLinearOperator(product, jax.eval_shape(lambda: b), lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, b, lineax.CG(1e-4, 1e-4)).value

    return solve


@pytest.mark.parametrize(
    "name", [lambda v: tap(2 * v, "product"), jax.named_scope("product")(lambda v: 2 * v)], ids=["tag", "scope"]
)
def test_a_site_that_a_primitive_runs_only_when_compiled_is_reported(name):
    with pytest.warns(jaxtap.JaxtapWarning, match="inside linear_solve"):
        _, taps = jax.eval_shape(jaxtap.transform(matrix_free(lambda v: name(v))), EIGENVALUES)
    assert any("product" in path for path in taps.skipped)


def test_a_site_in_an_operator_that_is_named_after_a_jax_function_is_reported():
    product = functools.wraps(jnp.positive)(lambda v: tap(2 * v, "product"))
    with pytest.warns(jaxtap.JaxtapWarning, match="inside linear_solve"):
        _, taps = jax.eval_shape(jaxtap.transform(matrix_free(product)), EIGENVALUES)
    assert any(path.endswith("/product") for path in taps.skipped)


def test_a_site_in_the_users_own_class_of_operator_is_reported():
    class Doubling(lineax.MatrixLinearOperator):
        def mv(self, vector):
            return tap(2 * vector, "product")

    def solve(b):
        operator = Doubling(2 * jnp.eye(3), lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, b, lineax.CG(1e-4, 1e-4)).value

    with pytest.warns(jaxtap.JaxtapWarning, match="inside linear_solve"):
        _, taps = jax.eval_shape(jaxtap.transform(solve), EIGENVALUES)
    assert any(path.endswith("/product") for path in taps.skipped)


def test_a_gradient_outside_a_stream_passes_a_root_finder():
    def loss(layer):
        residual = lambda y, layer: layer(y) - 1
        return optimistix.root_find(residual, optimistix.Newton(1e-3, 1e-3), jnp.ones(2), layer).value.sum()

    layer = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    with pytest.warns(jaxtap.JaxtapWarning):
        found = jax.eval_shape(jax.grad(jaxtap.stream(loss, id)), layer)
    assert found.weight.shape == layer.weight.shape


def test_an_operator_without_a_site_is_not_reported():
    assert not jax.eval_shape(jaxtap.transform(matrix_free(lambda v: 2 * v)), EIGENVALUES)[1].skipped


def checkpointed(body):
    """Keeps only its argument, and runs `body` again in the backward pass."""
    fn = jax.custom_vjp(body)
    fn.defvjp(lambda x: (body(x), x), lambda x, adjoint: jax.vjp(body, x)[1](adjoint))
    return fn


def paths_in(reason):
    return re.findall(r"'([^']+)'", reason)


@pytest.mark.parametrize(
    "name", [lambda x: tap(2 * x, "inner"), jax.named_scope("inner")(lambda x: 2 * x)], ids=["tag", "scope"]
)
@pytest.mark.parametrize(
    "tapped",
    [jaxtap.grad_with_taps, lambda fn, **options: jaxtap.transform(jax.grad(fn), **options)],
    ids=["outside", "inside"],
)
def test_a_bypassed_adjoint_points_to_where_the_backward_rule_has_it(tapped, name):
    first = jax.named_scope("first")(checkpointed(lambda x: 3 * name(x)))
    second = jax.named_scope("second")(checkpointed(lambda x: 5 * name(x)))
    _, taps = tapped(lambda x: second(first(x)), where="inner")(jnp.float32(1))
    found = [[taps.adjoints[path] for path in paths_in(why["adjoints"])] for why in taps.skipped.values()]
    assert found == [[3 * 2 * 5], [5]]


def test_nested_rules_point_to_the_innermost_rerun():
    _, taps = jaxtap.grad_with_taps(checkpointed(checkpointed(lambda x: 3 * tap(2 * x, "inner"))))(1.0)
    assert [paths_in(why["adjoints"]) for why in taps.skipped.values()] == [list(taps.adjoints)] * 2
    assert list(taps.adjoints.values()) == [3]


def test_a_namesake_that_has_no_adjoint_is_not_pointed_to():
    fn = jax.custom_vjp(lambda x: 2 * x)
    fn.defvjp(lambda x: (tap(2 * x, "twice"), None), lambda _, adjoint: (tap(2 * adjoint, "twice"),))
    _, taps = jaxtap.grad_with_taps(fn)(1.0)
    assert taps.skipped["twice#0"]["adjoints"] == skip_reasons.BYPASSED


def test_a_warning_does_not_list_a_reason_for_each_of_many_sites():
    def body(x):
        for layer in range(11):
            x = tap(2 * x, f"layer_{layer}")
        return x

    with pytest.warns(jaxtap.JaxtapWarning, match="And 3 more reason") as caught:
        jaxtap.grad_with_taps(checkpointed(body), capture="adjoints")(1.0)
    assert str(caught[0].message).count("read the adjoint at") == 8


def test_looking_for_hidden_bodies_runs_none_of_jaxs_own_primitives(capsys):
    class Pair(typing.NamedTuple):
        first: jax.Array

    jaxtap.sites(lambda x: jax.debug.print("{}", Pair(x)))(EIGENVALUES)
    assert not capsys.readouterr().out


def test_the_forward_solve_of_each_example_under_grad_and_jaxs_upgrade_flags():
    def square_root(a):
        newton = lambda _, x: lax.scan(lambda x, _: (tap((x + a / x) / 2, "estimate"), None), x, length=6)[0]
        return lax.custom_root(lambda x: x * x - a, jnp.float32(1), newton, lambda slope, y: y / slope(1.0))

    squares, estimates = np.float32([1, 2, 3]), [np.ones(3, np.float32)]
    for _ in range(6):
        estimates.append((estimates[-1] + squares / estimates[-1]) / 2)
    with upgraded_jax():
        slopes, taps = jaxtap.transform(jax.vmap(jax.grad(jax.checkpoint(square_root))), where="estimate")(squares)
    assert_close((slopes, taps.intermediates["estimate"]), (0.5 / np.sqrt(squares), np.stack(estimates[1:], 1)))


@pytest.mark.parametrize("solver", [bicgstab, gmres])
def test_transposing_the_operator_adds_no_site(solver):
    matrix, b = jnp.array([[3.0, 1], [0, 2]]), jnp.ones(2)
    solve = lambda b: solver(lambda v: tap(matrix @ v, "product"), b, x0=b)[0]
    x, taps = jaxtap.transform(solve, max_steps=3)(b)
    assert_close(matrix @ x, b, 1e-4)
    assert not taps.skipped
    assert list(taps.intermediates) == ["product#0", "product#1", "product#2"]


def scoped(value, name):
    with jax.named_scope(name):
        return 1.0 * value


def root_with_a_site_in_its_derivative(site, a):
    solve, tangent_solve = lambda f, y: site(jnp.sqrt(a), "solve"), lambda g, y: site(y / g(1.0), "other")
    return lax.custom_root(lambda y: y * y - a, 1.0, solve, tangent_solve)


def solve_with_a_site_in_its_transpose(site, b):
    solve, transposed = lambda _, b: site(b / 2, "solve"), lambda _, b: site(b / 2, "other")
    return lax.custom_linear_solve(lambda x: 2 * x, b, solve, transposed)


@pytest.mark.parametrize("site", [tap, scoped])
@pytest.mark.parametrize("solver", [root_with_a_site_in_its_derivative, solve_with_a_site_in_its_transpose])
@pytest.mark.parametrize(
    "outer",
    [jax.grad, jax.hessian, lambda f: jax.grad(jax.checkpoint(f)), lambda f: lambda x: jax.vmap(jax.grad(f))(x[None])],
    ids=["grad", "hessian", "remat", "vmap"],
)
def test_a_site_that_only_the_derivative_runs_is_reported(outer, solver, site):
    fn, x = outer(lambda x: tap(solver(site, x), "other")), jnp.array(4.0)
    with pytest.warns(jaxtap.JaxtapWarning, match="derivative/other"):
        result, taps = jaxtap.transform(fn, capture=["intermediates", "inputs"], where=["solve", "other"])(x)
    assert_close(result, fn(x))
    assert_close({path: value.sum() for path, value in taps.intermediates.items()}, {"solve": 2.0, "other": 2.0})
    assert set(taps.skipped["derivative/other"].values()) == {skip_reasons.ONLY_IN_DERIVATIVE}


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit, jax.grad])
def test_a_scope_in_the_rule_of_a_custom_vmap_is_seen(outer):
    double = jax.custom_batching.custom_vmap(lambda x: 2 * x)
    double.def_vmap(lambda size, is_batched, x: (scoped(2 * x, "rule"), True))
    with pytest.warns(jaxtap.JaxtapWarning, match="batch"):
        _, taps = jaxtap.transform(outer(lambda x: jax.vmap(double)(x).sum()), capture="intermediates")(EIGENVALUES)
    assert_close(taps.intermediates["rule"], 2 * EIGENVALUES)


@pytest.mark.parametrize("outer", [jax.grad, jax.hessian])
def test_the_linear_solves_within_a_root_are_counted_under_a_derivative(outer):
    def loss(b):
        newton = lambda residual, y: y - cg(lambda v: EIGENVALUES * v, residual(y))[0]
        return (lax.custom_root(lambda y: EIGENVALUES * y - b, 0 * b, newton, lambda _, y: y / EIGENVALUES) ** 2).sum()

    result, taps = jaxtap.transform(outer(loss), where="cg()/while", capture="trip_counts")(jnp.ones(3))
    assert_close((result, taps.trip_counts["cg()/while"]), (outer(loss)(jnp.ones(3)), 3))


def test_grad_of_a_batched_diffrax_solve():
    def final(rate):
        term = diffrax.ODETerm(lambda t, y, _: jaxtap.tap(-rate * y, "slope"))
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 0.5, 0.25, jnp.ones(()), max_steps=2).ys[0]

    tapped = jaxtap.transform(final, where="**/slope", max_steps=2)
    gradient = jax.grad(lambda rates: jax.vmap(tapped)(rates)[0].sum())(ONE_THREE_TWO)
    np.testing.assert_allclose(gradient, -0.5 * (1 - ONE_THREE_TWO / 4), rtol=1e-5)
