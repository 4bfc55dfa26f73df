"""An adjoint needs a second object for an array that a site passes on. That must not show in what is captured."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from models import assert_close

import jaxtap
from jaxtap import tap

X = jnp.array([1.0, 2.0])


def tapping_the_first_result(x):
    with jax.named_scope("scope"):
        first, second = x + 1, x + 2
        first = tap(first, "first")
    return (first * second).sum()


def test_the_results_of_a_scope_come_in_the_order_of_their_computation():
    _, taps = jaxtap.grad_with_taps(tapping_the_first_result)(X)
    assert_close((taps.intermediates["scope"], taps.adjoints["scope"]), ((X + 1, X + 2), (X + 2, X + 1)))


def test_so_does_an_edit_get_them():
    patched = jaxtap.patch(tapping_the_first_result, intermediates={"scope": lambda pair: (pair[0], pair[0])})
    assert_close(patched(X), ((X + 1) ** 2).sum())


def step(carry):
    h, mask = carry
    return h * mask + 1, tap(mask, "mask")


def scanning(body):
    return lambda carry: lax.scan(lambda carry, _: (body(carry), None), carry, length=2)[0]


def branching(carry):
    return lax.cond(carry[0][0] > 0, step, step, carry)


def looping(is_running):
    return lambda carry: lax.while_loop(is_running, step, carry)


def returning_an_array_twice(carry):
    with jax.named_scope("scope"):
        h = carry[0] * carry[1]
        same = tap(h, "same")
    return h + 2 * same, carry[1]


def reading_an_array_twice(carry):
    same = tap(carry[0], "same")
    with jax.named_scope("scope"):
        return carry[0] * same, carry[1]


def mapping(carry):
    return lax.map(step, carry)


def reading_a_number(carry):
    scale = tap(jnp.float32(3), "scale")
    with jax.named_scope("scope"):
        return carry[0] * scale, carry[1]


def in_a_scope(block):
    def scoped(carry):
        h, mask = jax.named_scope("scope")(block)(carry)
        return h * mask, mask

    return scoped


@pytest.mark.parametrize("block", [scanning(step), branching, mapping])
def test_a_scope_does_not_compute_what_its_loop_or_branch_passes_on(block):
    _, taps = jaxtap.grad_with_taps(lambda x: in_a_scope(block)((x, 3 * x))[0].sum(), where="scope")(X)
    assert_close((taps.intermediates["scope"], taps.adjoints["scope"]), (block((X, 3 * X))[0], 3 * X))


@pytest.mark.parametrize(
    "block",
    [
        scanning(step),
        scanning(scanning(step)),
        scanning(branching),
        scanning(jax.jit(step)),
        scanning(jax.remat(step)),
        looping(lambda carry: carry[0][0] < 5),
        looping(lambda carry: carry[0][0] < 2 * carry[1][0]),
        looping(jax.jit(lambda carry: carry[0][0] < 5)),
        in_a_scope(scanning(step)),
        in_a_scope(mapping),
        reading_a_number,
        in_a_scope(looping(lambda carry: carry[0][0] < 5)),
        returning_an_array_twice,
        reading_an_array_twice,
    ],
)
@pytest.mark.filterwarnings("ignore::jaxtap.JaxtapWarning")
def test_an_outer_wrapper_does_not_change_what_an_inner_one_captures(block):
    def captured(x):
        model = lambda x: block((x, 3 * x))[0].sum()
        _, taps = jaxtap.transform(model, capture=["intermediates", "inputs", "carries"], max_steps=2)(x)
        return dict(taps.intermediates), dict(taps.inputs), dict(taps.carries)

    differentiated = lambda x: jax.jvp(captured, (x,), (x,))
    (value, tangent), _ = jaxtap.transform(differentiated, max_steps=2)(X)
    assert jax.tree.structure(value) == jax.tree.structure(captured(X))
    assert_close((value, tangent), differentiated(X))


def test_the_outer_wrapper_skips_the_adjoint_of_an_array_that_the_inner_one_sees_once():
    model = lambda x: returning_an_array_twice((x, 3 * x))[0].sum()
    with pytest.warns(jaxtap.JaxtapWarning, match="come twice"):
        gradient, taps = jaxtap.grad_with_taps(lambda x: jaxtap.transform(model)(x)[0], capture="adjoints")(X)
    assert_close((gradient, dict(taps.adjoints)), (18 * X, {"scope/same": jnp.full(2, 2.0)}))
    assert "adjoints" in taps.skipped["scope"]


@pytest.mark.parametrize(
    ("block", "edited", "path", "attribute"),
    [
        (returning_an_array_twice, "scope/same", "scope", "intermediates"),
        (reading_an_array_twice, "same", "scope", "inputs"),
        (scanning(step), "mask", "scan", "carries"),
    ],
)
def test_the_inner_one_says_so_if_an_outer_edit_may_change_what_it_leaves_out(block, edited, path, attribute):
    inner = jaxtap.transform(lambda x: block((x, 3 * x))[0], capture=attribute, where=path)
    assert not inner(X)[1].skipped
    _, taps = jaxtap.patch(inner, intermediates={edited: lambda value: 10 * value})(X)
    assert "the patch around this wrapper may change it" in taps.skipped[path][attribute]
