"""Wrappers and kinds of value that each work alone, taken together."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import first_devices, make_mesh
from flax import nnx

import jaxtap
from jaxtap import tap

X = np.float32([1, 2])


def sampling_loop(steps, key):
    def advance(carry):
        return carry[0] + 1, tap(jax.random.fold_in(carry[1], 1), "key")

    return jax.lax.while_loop(lambda carry: carry[0] < steps, advance, (0, key))[1]


def folded(key, times):
    for _ in range(times):
        key = jax.random.fold_in(key, 1)
    return jax.random.key_data(key).tolist()


def test_keys_in_a_batched_while_loop_are_captured():
    keys, batched = jax.random.split(jax.random.key(0)), jax.vmap(sampling_loop)
    _, taps = jaxtap.transform(batched, max_steps=2)(jnp.array([1, 2]), keys)
    expected = [[folded(keys[0], 1), [0, 0]], [folded(keys[1], 1), folded(keys[1], 2)]]
    assert jax.random.key_data(taps.intermediates["key"]).tolist() == expected


def test_keys_in_a_while_loop_are_streamed_as_their_data():
    events, key = [], jax.random.key(0)
    jaxtap.stream(sampling_loop, events.append, where="key")(2, key)
    jax.effects_barrier()
    assert [event.value.tolist() for event in events] == [folded(key, 1), folded(key, 2)]


def test_a_pullback_sends_no_forward_event_again():
    @jax.named_scope("square")
    def square(x):
        return tap(3 * x, "tripled") ** 2

    events = []
    streamed = jaxtap.stream(lambda x: square(x).sum(), events.append, where="tripled")
    grad = jax.grad(jaxtap.patch(streamed, backward={"square": lambda call, g: call.pullback(2 * g)}))(jnp.array(X))
    jax.effects_barrier()
    assert grad.tolist() == (36 * X).tolist()
    assert [(event.kind, event.value.tolist()) for event in events] == [
        ("intermediates", [3, 6]),
        ("adjoints", [12, 24]),
    ]


def test_an_empty_scan_takes_an_empty_replacement():
    def loop(x):
        return jax.lax.scan(lambda h, _: (tap(2 * h, "doubled"), None), x, length=0)[0]

    assert jaxtap.patch(loop, intermediates={"doubled": jnp.zeros((0, 2))})(X).tolist() == X.tolist()


def test_a_new_nnx_object_shares_the_layers_of_an_argument_that_it_wraps():
    def wrap(model):
        model.alias = nnx.Sequential(model.layers[0])
        model.layers[0].kernel.set_metadata(frozen=True)
        return nnx.Sequential(model.layers[0])

    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    layer = model.layers[0]
    wrapper, _ = jaxtap.transform(wrap)(model)
    assert model.alias.layers[0] is layer
    assert wrapper.layers[0] is layer
    assert layer.kernel.get_metadata()["frozen"]


def test_loops_and_einsums_in_a_custom_rule_are_named_as_they_are_elsewhere():
    def quadruple(x):
        return jax.lax.fori_loop(0, 2, lambda _, h: 2 * h, jnp.einsum("i,ij->j", x, jnp.eye(2)))

    fn = jax.custom_vjp(quadruple)
    fn.defvjp(lambda x: (quadruple(x), None), lambda _, g: (quadruple(g),))
    _, taps = jaxtap.grad_with_taps(lambda x: fn(x).sum())(X)
    assert not taps.intermediates
    found = {path: rows.tolist() for path, rows in taps.carries.items()}
    assert found == {"scan": [[2, 4], [4, 8]], "backward/scan": [[2, 2], [4, 4]]}


def test_a_key_in_a_branch_that_did_not_run_is_zero():
    def maybe_fold(flag, key):
        return jax.lax.cond(flag, lambda: tap(jax.random.fold_in(key, 1), "key"), lambda: key)

    key = jax.random.key(0)
    found = [jaxtap.transform(maybe_fold)(jnp.array(flag), key)[1].intermediates["key"] for flag in (True, False)]
    assert [jax.random.key_data(each).tolist() for each in found] == [folded(key, 1), [0, 0]]


def test_an_edit_can_use_the_axis_name_of_the_vmap_that_it_is_in():
    batched = jax.vmap(lambda x: tap(x, "x"), axis_name="batch")
    assert jaxtap.patch(batched, intermediates={"x": lambda x: jax.lax.pmean(x, "batch")})(X).tolist() == [1.5, 1.5]


def test_a_replacement_takes_the_explicit_sharding_of_its_site():
    def loss(x):
        return jax.lax.scan(lambda h, _: (tap(2 * h, "doubled"), None), x, length=2)[0].sum()

    rows = {"doubled": np.ones((2, 2), np.float32)}
    with jax.set_mesh(make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(X, jax.P("data"))
        assert jax.jit(jaxtap.patch(loss, intermediates=rows))(x) == 2
        assert jax.jit(jax.grad(jaxtap.patch(loss, adjoints=rows)))(x).tolist() == [2, 2]


def test_transform_can_decorate_the_call_method_of_a_module():
    class Outer(nnx.Module):
        def __init__(self):
            self.inner = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

        @jaxtap.transform
        def __call__(self, x):
            return self.inner(x)

    model = Outer()
    _, taps = model(X)
    np.testing.assert_allclose(taps.intermediates["Outer/inner"], model.inner(X), rtol=1e-6)


def test_a_gradient_outside_a_stream_sends_adjoints_from_under_a_jvp_inside():
    def loss(x):
        return jax.jvp(lambda x: tap(x * x, "square") ** 2, (x,), (x,))[0].sum()

    events = []
    jax.grad(jaxtap.stream(loss, events.append, capture="adjoints"))(jnp.array(X))
    jax.effects_barrier()
    assert [event.value.tolist() for event in events] == [[2, 8]]


def test_a_stream_warns_of_an_adjoint_that_several_backward_passes_reach():
    penalty = lambda x: jax.grad(lambda x: tap(x * x, "square") ** 2)(x) ** 2
    with pytest.warns(jaxtap.JaxtapWarning, match="'square': several backward passes"):
        jaxtap.stream(jax.grad(penalty), lambda event: None)(2.0)


def test_a_backward_rule_refuses_weights_that_are_one_array():
    class Tied(nnx.Module):
        def __init__(self, w):
            self.a, self.b = nnx.Param(w), nnx.Param(w)

        def __call__(self, x):
            return self.a[...] * x + self.b[...]

    patched = jaxtap.patch(lambda w: Tied(w)(X).sum(), backward={"Tied": lambda call, g: call.pullback(g)})
    with pytest.raises(ValueError, match="'Tied': one array is several of its weights"):
        jax.grad(patched)(jnp.array(X))


@pytest.mark.parametrize("kind", ["custom_vjp", "defjvps"])
def test_a_users_rule_for_a_jax_function_is_never_taken_for_another(kind):
    def loss(x, slope):
        slope = slope + 1
        if kind == "custom_vjp":
            floor = jax.custom_vjp(jnp.floor)
            floor.defvjp(lambda x: (jnp.floor(x), None), lambda _, g: (slope * g,))
        else:
            floor = jax.custom_jvp(jnp.floor)
            floor.defjvps(lambda dot, *_: slope * dot)
        return tap(floor(x), "floored")

    for slope in (1.0, 5.0):
        assert jax.grad(lambda x, slope=slope: jaxtap.transform(loss)(x, slope)[0])(0.5) == slope + 1
    for slope in (1.0, 5.0, jnp.float32(7)):
        assert jaxtap.grad_with_taps(loss)(0.5, slope)[0] == slope + 1


def test_a_scope_in_a_users_rule_for_a_jax_function_is_captured():
    floor = jax.custom_vjp(jnp.floor)
    floor.defvjp(lambda x: (jnp.floor(x), None), lambda _, g: (jax.named_scope("triple")(lambda: 3 * g)(),))
    assert jaxtap.grad_with_taps(floor)(0.5)[1].intermediates["backward/triple"] == 3


def test_a_carry_with_many_constants_is_still_a_tuple():
    def loop(x):
        return jax.lax.scan(lambda c, _: ((*c[:6], c[6] * c[0]), None), (x,) * 7, length=2)[0]

    *constants, changing = jaxtap.transform(loop)(jnp.float32(2))[1].carries["scan"]
    assert (constants, changing.tolist()) == ([None] * 6, [4, 8])


def test_a_replicated_value_in_shard_map_takes_a_replacement_and_must_stay_replicated():
    def local(w, x):
        return jax.lax.psum((tap(2 * w, "scale") * x).sum(), "data")

    mesh = jax.sharding.Mesh(first_devices(2), ["data"])
    loss = jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    assert jaxtap.patch(loss, intermediates={"scale": jnp.full(2, 10.0)})(jnp.float32(1), X) == 30
    with pytest.raises(ValueError, match=r"'scale' varies over \['data'\]"):
        jaxtap.patch(loss, intermediates={"scale": lambda w: w + jax.lax.axis_index("data")})(jnp.float32(1), X)


def test_a_partialmethod_is_a_module_call():
    class Scale(nnx.Module):
        def times(self, x, factor):
            return factor * x

        __call__ = functools.partialmethod(times, factor=2)

    assert jaxtap.transform(Scale())(X)[1].intermediates["Scale"].tolist() == [2, 4]
