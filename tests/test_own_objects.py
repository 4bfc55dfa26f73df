"""The user's code goes on with its own objects: nothing that a site takes or returns is built again."""

import collections
import contextlib
import dataclasses
import sys
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict
from jax import lax
from models import assert_close

import jaxtap
from jaxtap import tap

X = jnp.arange(1.0, 4.0)
EVERYTHING = ("intermediates", "inputs", "adjoints", "input_adjoints")

gradients = pytest.mark.parametrize(
    "gradient",
    [jaxtap.value_and_grad_with_taps, lambda f, **options: jaxtap.transform(jax.value_and_grad(f), **options)],
    ids=["gradient_call", "inner_grad"],
)
bodies = pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.checkpoint], ids=["bare", "jit", "remat"])


def module(fn, name="m"):
    class Module(nn.Module):
        def __call__(self, *args):
            return fn(*args)

    return lambda *args: Module(name=name, parent=None).apply({}, *args)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Doubling:
    """Each time that it is built, its value changes."""

    value: jax.Array

    def __post_init__(self):
        self.value = 2 * self.value


@gradients
@bodies
def test_blocks_may_append_to_a_list_and_return_it(gradient, around):
    def block(x, penalties):
        penalties.append((x**2).sum())
        return 2 * x, penalties

    def loss(x):
        penalties = passed = []
        for name in "abc":
            x, passed = module(block, name)(x, passed)
        return x.sum() + sum(penalties)

    found, taps = gradient(around(loss))(X)
    assert_close(found, jax.value_and_grad(loss)(X))
    assert_close(taps.adjoints["b"], (2 + 2 * 4 * X, [None, np.float32(1)]))
    assert "[1]" in taps.skipped["b"]["adjoints"]  # The first block's penalty, which this one only passes on.


@gradients
@bodies
@pytest.mark.parametrize("make", [lambda x: {"z": x, "a": 2 * x}, lambda x: [x], Doubling, lambda x: (x, [x + 1])])
def test_a_result_is_the_object_that_the_module_made_and_has_its_adjoint(gradient, around, make):
    def loss(x):
        made = []
        result = module(lambda x: made.append(make(jnp.sin(x))) or made[0])(x)
        assert result is made[0]
        return sum((leaf**2).sum() for leaf in jax.tree.leaves(result))

    found, taps = gradient(around(loss), reduce=jnp.sum)(X)
    assert_close(found, jax.value_and_grad(loss)(X))
    expected = [2 * leaf.sum() for leaf in jax.tree.leaves(make(jnp.sin(X)))]
    assert_close(jax.tree.leaves(taps.adjoints["m"]), expected)


@pytest.mark.parametrize("transform", [jax.vmap, lambda f: lambda x: jax.vjp(f, x)[0]], ids=["vmap", "vjp"])
def test_a_transformation_builds_its_result_no_more_often_than_without_jaxtap(transform):
    def make(x):
        result = Doubling(x)
        result.value = module(jnp.sin)(result.value)
        return result

    fn = lambda x: transform(make)(x).value
    assert_close(jaxtap.transform(fn)(X)[0], jax.jit(fn)(X))


@gradients
def test_an_array_that_a_module_makes_and_keeps_is_the_one_that_it_returns(gradient):
    def loss(x):
        kept = []
        y = module(lambda x: kept.append(2 * x) or kept[0])(x)
        assert y is kept[0]
        return (y + 3 * kept[0]).sum()

    assert_close(gradient(loss)(X)[1].adjoints["m"], np.full(3, 4.0))


def test_without_an_adjoint_or_an_edit_an_array_that_is_passed_on_is_the_same_object():
    def fn(x):
        first, second = module(lambda x: (y := 2 * x, y))(x)
        assert first is second
        assert tap(x, "x") is x
        assert module(lambda x: x, "same")(x) is x
        return first

    assert list(jaxtap.transform(jax.jit(fn), capture=("intermediates", "inputs"))(X)[1].intermediates) == [
        "m",
        "x",
        "same",
    ]


@gradients
def test_an_array_in_a_tuple_has_an_adjoint_of_its_own(gradient):
    Pair = collections.namedtuple("Pair", "first second")

    def loss(x):
        pair = tap(Pair(x, x), "pair")
        return (x + 2 * pair.first + 3 * pair.second).sum()

    assert_close(gradient(loss)(X)[1].adjoints["pair"], Pair(np.full(3, 2.0), np.full(3, 3.0)))


@gradients
def test_an_array_that_a_dict_passes_on_has_no_adjoint_and_takes_no_edit(gradient):
    def loss(x):
        parts = {"x": x}
        assert tap(parts, "parts") is parts
        return (x + 2 * parts["x"]).sum()

    _, taps = gradient(loss)(X)
    assert_close(taps.intermediates["parts"], {"x": X})
    assert "parts" not in taps.adjoints
    assert "tuple" in taps.skipped["parts"]["adjoints"]
    with pytest.raises(ValueError, match=r"'parts'.*tuple"):
        jaxtap.patch(loss, intermediates={"parts": 0.0})(X)


@gradients
@bodies
def test_inputs_in_a_dict_have_adjoints_and_the_dict_is_the_callers(gradient, around):
    def attend(x, cache):
        cache["keys"] = cache["keys"] * x
        return cache["keys"].sum()

    def loss(x):
        keys = 3 * x
        cache = {"keys": keys}
        return module(attend)(x, cache) + 10 * cache["keys"].sum() + keys.sum()

    found, taps = gradient(around(loss), capture=EVERYTHING)(X)
    assert_close(found, jax.value_and_grad(loss)(X))
    assert_close(taps.input_adjoints["m"], (11 * 3 * X, {"keys": 11 * X}))


@gradients
def test_an_input_that_comes_back_in_its_dict_has_no_adjoint(gradient):
    def double_b(parts):
        parts["b"] *= 2
        return parts

    loss = lambda x: sum(module(double_b)({"a": 3 * x, "b": x}).values())[0]
    _, taps = gradient(loss, capture=EVERYTHING)(X)
    assert_close(taps.input_adjoints["m"], {"a": None, "b": np.array([2.0, 0, 0])})
    assert "[0]" in taps.skipped["m"]["input_adjoints"]


@gradients
@pytest.mark.parametrize("site", [lambda table: tap(table, "m"), module(lambda table: table)], ids=["tap", "module"])
def test_a_numpy_table_stays_numpy(gradient, site):
    def loss(x):
        table = site(np.arange(3) + 1e9)
        return (np.square(table - 1e9) * x).sum()

    found, taps = gradient(loss)(X)
    assert_close(found, (14.0, np.array([0.0, 1, 4])))
    assert "adjoints" in taps.skipped["m"]


def test_a_numpy_argument_has_an_adjoint_as_it_would_be_traced_by_jit():
    _, taps = jaxtap.grad_with_taps(lambda w, x: (w * tap(x, "x")).sum())(X, np.ones(3, np.float32))
    assert_close(taps.adjoints["x"], X)


def test_what_a_function_writes_to_its_argument_stays_inside_as_under_jit():
    def fn(state):
        state["h"] = tap(2 * state["h"], "h")
        return state["h"]

    state = {"h": X}
    assert_close(jaxtap.transform(fn)(state)[0], 2 * X)
    assert state["h"] is X


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_an_edit_reaches_a_custom_function_that_closes_over_the_value(kind):
    def fn(x):
        with jax.named_scope("scale"):
            scale = x + 1
        times = kind(lambda x: x * scale)
        times.defjvps(None) if kind is jax.custom_jvp else times.defvjp(lambda x: (x, None), lambda _, g: (g,))
        return times(x)

    assert_close(jaxtap.patch(fn, intermediates={"scale": 5.0})(X), 5 * X)


def test_forward_mode_sees_a_value_that_only_stop_gradient_reads():
    def fn(x):
        with jax.named_scope("target"):
            target = jnp.sin(x)
        return x * lax.stop_gradient(target)

    _, taps = jaxtap.transform(lambda x: jax.jvp(fn, (x,), (x,)), capture=("intermediates", "inputs"))(X)
    assert_close((taps.intermediates["target"], taps.inputs["target"]), (np.sin(X), X))


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["bare", "jit"])
def test_a_scope_around_a_gradient_of_a_scan_with_invariants_is_one_site(around):
    def step(w):
        with jax.named_scope("gradient"):
            return jax.grad(lambda w: lax.scan(lambda h, _: (h * jnp.sin(w), None), 1.0, length=2)[0])(w)

    _, taps = jaxtap.transform(around(step), where="gradient", capture="intermediates")(0.5)
    assert_close(dict(taps.intermediates), {"gradient": np.sin(1.0)})


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["bare", "jit"])
def test_a_scope_in_a_converted_closure_that_is_called_twice_in_a_row_is_skipped(around):
    converted, _ = jax.closure_convert(jax.named_scope("wave")(lambda x: lax.sin(x)), X)
    with pytest.warns(jaxtap.JaxtapWarning, match="twice in a row"):
        _, taps = jaxtap.transform(around(lambda x: converted(converted(x))))(X)
    assert (list(taps.intermediates), list(taps.skipped)) == ([], ["wave"])


@gradients
def test_a_value_that_setup_keeps_in_a_global_counts_toward_its_weight(gradient):
    kept = {}

    class Decay(nn.Module):
        def setup(self):
            kept["rate"] = -jnp.exp(self.param("log_rate", nn.initializers.ones, 3))

        def __call__(self, x):
            return (kept["rate"] * x).sum()

    loss = lambda log_rate: Decay().apply({"params": {"log_rate": log_rate}}, X)
    _, taps = gradient(loss, capture="weight_adjoints")(X)
    assert_close(taps.weight_adjoints["Decay"], {"log_rate": -np.exp(X) * X})


def test_a_constant_result_is_a_jax_array():
    count = lambda x: jax.grad(lambda x: (x.sum(), jnp.array(0.0, jnp.float32)), has_aux=True)(x)[1]
    assert type(jaxtap.transform(count)(X)[0]) is type(jax.jit(count)(X))


def test_a_recursion_limit_that_the_function_sets_stays():
    before = sys.getrecursionlimit()
    try:
        jaxtap.transform(lambda x: sys.setrecursionlimit(4 * before) or x)(X)
        assert sys.getrecursionlimit() == 4 * before
    finally:
        sys.setrecursionlimit(before)
    jaxtap.transform(lambda x: x)(X)
    assert sys.getrecursionlimit() == before


def input_adjoint(loss, *args, where="m"):
    taps = jaxtap.grad_with_taps(loss, where=where, capture="input_adjoints")(*args)[1]
    assert not taps.skipped
    return taps.input_adjoints[where]


def test_an_input_in_a_list_is_told_from_the_same_array_in_a_closure():
    loss = lambda x: module(lambda batch: 2 * batch[0] + 10 * x)([x]).sum()
    assert_close(input_adjoint(loss, X), [jnp.full(3, 2.0)])
    assert jaxtap.patch(loss, inputs={"m": lambda batch: [0 * batch[0]]})(X) == 10 * X.sum()


@pytest.mark.parametrize("site", ["m", "down()"])
def test_an_input_in_a_dict_that_a_call_keeps_counts_its_later_uses(site):
    def down(batch, skips):
        skips.append(batch["x"])
        return 2 * batch["x"]

    def loss(x):
        skips = []
        return ((module(down) if site == "m" else down)({"x": x}, skips) + 10 * skips[0]).sum()

    assert_close(input_adjoint(loss, X, where=site), {"x": jnp.full(3, 12.0)})


@pytest.mark.parametrize("array", [jnp.asarray, np.asarray])
def test_an_input_in_a_dict_may_be_closed_over_by_a_jit(array):
    loss = lambda w, batch: module(lambda batch: jax.jit(lambda w: w * batch["x"])(w))(batch).sum()
    assert_close(input_adjoint(loss, 3 * X, {"x": array(X)}), {"x": 3 * X})
    assert jaxtap.patch(loss, inputs={"m": lambda batch: {"x": 0 * batch["x"]}})(X, {"x": array(X)}) == 0


@pytest.mark.parametrize("raises", [False, True])
def test_a_list_of_inputs_gets_its_own_arrays_back(raises):
    first, second = X + 1, X + 2
    queue = [first, second]

    def take(queue):
        taken = queue.pop(0)
        if raises:
            raise KeyError("empty")
        return taken * queue[0]

    with pytest.raises(KeyError) if raises else contextlib.nullcontext():
        input_adjoint(lambda w: w * module(take)(queue).sum(), 1.0)
    assert len(queue) == 1
    assert queue[0] is second


def test_a_scope_s_input_that_a_jit_keeps_as_a_constant_has_no_partial_adjoint():
    loss = lambda w: jax.named_scope("m")(lambda: jax.jit(lambda w: w * X)(w) + X)().sum()
    with pytest.warns(jaxtap.JaxtapWarning, match="'m'"):
        taps = jaxtap.grad_with_taps(loss, capture=["adjoints", "input_adjoints"])(2 * X)[1]
    assert "input_adjoints" in taps.skipped["m"]
    assert not taps.input_adjoints


def batch_class(**options):
    return jax.tree_util.register_dataclass(dataclasses.make_dataclass("Batch", ["x"], **options))


def through_every_route(container):
    """The call reads its input, the same array in its closure, and keeps its input for later code."""

    def loss(x):
        batch, kept = container(x=x), []

        def layer(batch):
            kept.extend(jax.tree.leaves(batch))
            return 2 * kept[0] + 100 * x

        y = module(layer)(batch)
        assert jax.tree.leaves(batch)[0] is x
        return (y + 10 * kept[0]).sum()

    return loss


@pytest.mark.parametrize("container", [collections.OrderedDict, FrozenDict, batch_class(), batch_class(frozen=True)])
def test_an_input_in_another_container_has_the_uses_that_go_through_it(container):
    loss = through_every_route(container)
    assert_close(jax.tree.leaves(input_adjoint(loss, X)), [jnp.full(3, 12.0)])
    assert_close(jaxtap.patch(loss, inputs={"m": 0.0})(X), 100 * X.sum())


def test_an_input_in_a_container_that_cannot_take_an_alias_has_no_adjoint_and_takes_no_edit():
    loss = through_every_route(batch_class(slots=True))
    with pytest.warns(jaxtap.JaxtapWarning, match="'m'"):
        taps = jaxtap.grad_with_taps(loss, capture=["inputs", "input_adjoints"])(X)[1]
    assert "cannot be told apart" in taps.skipped["m"]["input_adjoints"]
    with pytest.raises(ValueError, match=r"'m'.*cannot be told apart"):
        jaxtap.patch(loss, inputs={"m": 0.0})(X)


@gradients
@bodies
def test_an_unbatched_value_may_leave_a_vmap_by_a_side_effect(gradient, around):
    def loss(w):
        cache = {}

        def example(x):
            with jax.named_scope("outer"), jax.named_scope("table"):
                cache["table"] = jnp.sin(w)
            return x * cache["table"]

        return jax.vmap(example)(X).sum() + 10 * cache["table"].sum()

    adjoints = gradient(around(loss))(X)[1].adjoints
    assert_close(dict(adjoints), dict.fromkeys(["outer/table", "outer"], jnp.full(3, X.sum() + 10)))
    assert jaxtap.patch(around(loss), intermediates={"table": jnp.zeros_like})(X) == 0


@pytest.mark.parametrize("outer", [jax.grad, jax.vmap])
@pytest.mark.parametrize("inner", [jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])[0]])
def test_a_scope_may_end_just_before_a_transformation_within_another(outer, inner):
    def f(x):
        with jax.named_scope("a"):
            y = jnp.sin(x)
        with jax.named_scope("b"):
            return inner(module(jnp.cos))(y)

    x = X if outer is jax.vmap else X[0]
    taps = jaxtap.transform(outer(f), capture="intermediates")(x)[1]
    assert list(taps.intermediates) == ["a", "b/m", "b"]
    assert_close(taps.intermediates["a"], jnp.sin(x))


@gradients
def test_a_function_may_catch_an_error_from_a_vmap(gradient):
    def fast(x):
        with jax.named_scope("tried"):
            y = jnp.sin(x)
        with jax.named_scope("failed"):
            raise NotImplementedError(2 * y)

    def loss(x):
        try:
            return jax.vmap(fast)(x).sum()
        except NotImplementedError:
            return tap(jnp.cos(x), "slow").sum()

    with warnings.catch_warnings(action="ignore", category=jaxtap.JaxtapWarning):  # Nothing uses what was tried.
        (value, grad), taps = gradient(loss, capture=EVERYTHING)(X)
    assert_close((value, grad), jax.value_and_grad(loss)(X))
    assert_close(taps.adjoints["slow"], jnp.ones(3))


def test_a_custom_function_in_a_scope_may_convert_a_constant_under_a_gradient():
    add = lambda x: x + jnp.asarray(np.float32([1, 2, 3]))
    shifted = jax.custom_vjp(add)
    shifted.defvjp(lambda x: (add(x), None), lambda _, adjoint: (adjoint,))
    step = jax.grad(lambda x: jax.named_scope("m")(shifted)(x).sum())
    grad, taps = jaxtap.transform(step, capture=["intermediates", "inputs"])(X)
    assert_close(grad, jnp.ones(3))
    assert_close(jax.tree.leaves(taps.inputs["m"])[0], X)
