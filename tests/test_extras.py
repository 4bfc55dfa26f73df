"""Reducers, filters and edits that ask for `site`, `attribute`, `step` or `args`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import first_devices
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from models import MLP, XS, Mlp, W, X, assert_close, checking_leaks, compilations, energy, layer, mlp_answer
from nnx_models import Affine

import jaxtap
from jaxtap import tap


def recurrent(x, keep=None, reverse=False):
    return energy(jax.lax.scan(lambda h, _: (layer(W, h), None), x, length=3, reverse=reverse)[0])


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_a_reducer_masks_with_the_arguments_of_each_call(wrap):
    def reduce(value, site, args):
        return jaxtap.rms(value, mask=args[2]) if site.path.endswith("hidden") else None

    tapped = jaxtap.grad_with_taps(wrap(lambda variables, x, keep: energy(Mlp().apply(variables, x))), reduce=reduce)
    adjoint = mlp_answer()[1]["hidden"]
    tapped(MLP, X, jnp.array([[True], [True]]))
    for row, keep in enumerate([jnp.array([[True], [False]]), jnp.array([[False], [True]])]):
        with compilations() as compiled:
            _, taps = tapped(MLP, X, keep)
        assert not compiled
        assert_close(taps.adjoints["hidden"], np.sqrt(np.mean(adjoint[row] ** 2)))
        assert taps.adjoints["out"] is None
    with checking_leaks():
        tapped(MLP, X, jnp.array([[True], [True]]))


def test_args_are_those_of_the_wrapper_with_modules_and_python_values():
    fn = functools.partial(lambda bound, model, mode, *, x: model(x), 1)
    reduce = lambda value, args: args[0].w[...].sum() * {"double": 2}[args[1]] * len(args)
    _, taps = jaxtap.transform(fn, reduce=reduce)(Affine(0), "double", x=X)
    assert_close(taps.intermediates["Affine"], 4 * Affine(0).w[...].sum())
    _, taps = jaxtap.transform(nnx.jit(lambda model: model(X)), reduce=lambda value, args: args[0](value))(Affine(0))
    assert_close(taps.intermediates["Affine"], Affine(0)(Affine(0)(X)))


def test_args_reach_into_a_shard_map():
    rows = PartitionSpec("data")
    mapped = jax.shard_map(lambda x: tap(x, "x"), mesh=Mesh(first_devices(4), ["data"]), in_specs=rows, out_specs=rows)
    _, taps = jaxtap.transform(jax.jit(lambda x, scale: mapped(x)), reduce=lambda x, args: args[1] * x.sum())(XS, 3.0)
    assert_close(taps.intermediates["x"], 3 * XS.sum((1, 2)))


@pytest.mark.parametrize("reverse", [False, True])
def test_each_of_several_reducers_gets_what_it_asks_for_in_both_passes(reverse):
    reduce = {"when": lambda _, *, step: step[-1], "what": lambda _, attribute: len(attribute), "size": jnp.size}
    loss = jax.vmap(functools.partial(recurrent, reverse=reverse))
    _, taps = jaxtap.grad_with_taps(lambda xs: loss(xs).sum(), where="layer", reduce=reduce)(XS)
    for attribute in ("intermediates", "adjoints"):
        expected = {"when": np.arange(3), "what": len(attribute), "size": 6}
        assert_close(getattr(taps, attribute)["layer"], {k: np.broadcast_to(v, (4, 3)) for k, v in expected.items()})


def test_an_adjoint_that_is_summed_from_parts_is_reduced_with_its_step():
    def penalized(x):
        value, gradient = jax.value_and_grad(recurrent)(x)
        return value + (gradient**2).sum()

    whole = jaxtap.grad_with_taps(penalized, where="layer")(X)[1].adjoints["layer"]
    reduce = lambda value, step, args: value[0, 0] + 100 * step[0] + args[0].sum()
    _, taps = jaxtap.grad_with_taps(penalized, where="layer", reduce=reduce)(X)
    assert_close(taps.adjoints["layer"], whole[:, 0, 0] + 100 * np.arange(3) + X.sum())


@pytest.mark.parametrize("is_gradient_outside", [False, True])
def test_the_reducer_and_the_filter_of_a_stream(is_gradient_outside):
    events = []
    when = lambda value, attribute, step, args: (attribute == "adjoints") & (step[0] == args[1])
    reduce = lambda value, site, args: args[0].sum() + len(site.path)
    stream = functools.partial(jaxtap.stream, on_event=events.append, where="layer", reduce=reduce, when=when)
    (jax.grad(stream(recurrent)) if is_gradient_outside else stream(jax.grad(recurrent)))(X, jnp.array(1))
    jax.effects_barrier()
    assert [(event.kind, event.step) for event in events] == [("adjoints", (1,))]
    assert_close(events[0].value, X.sum() + 5)


def test_edits_and_backward_rules():
    fn = jax.jit(lambda x, scale: tap(tap(x, "a") + 1, "b").sum())
    edit = lambda value, site, args: value * (args[1] if site.path == "b" else 1)
    for scale in (2.0, 3.0):
        assert_close(jaxtap.patch(fn, intermediates={"*": edit})(X, scale), scale * (X + 1).sum())
    scaled = jaxtap.patch(fn, adjoints={"a": lambda g, attribute, args: g * args[1] * (attribute == "adjoints")})
    assert_close(jax.grad(scaled)(X, 5.0), np.full(X.shape, 5.0))

    def rule(call, adjoint, step, args):
        return call.pullback(adjoint * jnp.where(step[0] == 1, args[1], 1))

    assert_close(jax.grad(jaxtap.patch(recurrent, backward={"layer": rule}))(X, 7.0), 7 * jax.grad(recurrent)(X))


def test_a_default_or_the_value_itself_may_have_such_a_name():
    fn = lambda x: tap(x, "x")
    for reduce in (lambda site: site.sum(), lambda value, step=1, site=0: step * value.sum() + site):
        assert_close(jaxtap.transform(fn, reduce=reduce)(X)[1].intermediates["x"], X.sum())


def test_a_decorator_may_fill_the_parameters_of_what_it_wraps():
    def scaled(value, factor):
        return factor * value.sum()

    reduce = functools.wraps(scaled)(lambda *values: scaled(*values, 2))
    assert_close(jaxtap.transform(lambda x: tap(x, "x"), reduce=reduce)(X)[1].intermediates["x"], 2 * X.sum())


@pytest.mark.parametrize(
    "make",
    [
        lambda option: jaxtap.transform(recurrent, reduce={"size": option}),
        lambda option: jaxtap.stream(recurrent, when=option),
        lambda option: jaxtap.patch(recurrent, intermediates={"layer": option}),
    ],
)
def test_an_unknown_name_is_refused_at_once(make):
    with pytest.raises(ValueError, match=r"'path'.*'site', 'attribute', 'step'"):
        make(lambda value, path: value)
