"""Bad input gives an error that names the cause, and leaves modules and classes as they were."""

import re
import traceback
import types

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from models import MLP, ONE_THREE_TWO, XS, Mlp, W, X, assert_close, layer, mlp_loss
from nnx_models import Affine, Pair

import jaxtap
from jaxtap import tap


@pytest.mark.parametrize("wrapper", [jaxtap.transform, jaxtap.grad_with_taps, jaxtap.sites])
def test_a_misspelt_pattern_shows_the_nearest_paths(wrapper):
    with pytest.raises(jaxtap.NoMatchError, match=r"(?s)hiden.*Mlp/hidden") as raised:
        wrapper(mlp_loss, where=["out", "hiden"])(MLP, X)
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize(
    "entry", [re.compile("conv"), nn.Conv, lambda site: False, "@conv"], ids=["regex", "class", "predicate", "op"]
)
def test_every_kind_of_entry_must_match(entry):
    with pytest.raises(jaxtap.NoMatchError, match="Mlp"):
        jaxtap.transform(mlp_loss, where=["out", entry])(MLP, X)


@pytest.mark.parametrize(
    ("options", "message", "error"),
    [
        ({"capture": "activations"}, r"activations.*intermediates", ValueError),
        ({"capture": ("adjoints", "grads")}, "grads", ValueError),
        ({"capture": ()}, "capture", ValueError),
        ({"where": 3}, "pattern.*int", TypeError),
        ({"where": []}, "where", ValueError),
        ({"where": ""}, "No site matches", jaxtap.NoMatchError),
        ({"where": Mlp()}, "where|class", TypeError),
        ({"reduce": "rms"}, "reduce", TypeError),
        ({"max_steps": 0}, "max_steps", ValueError),
        ({"max_steps": 2.5}, "max_steps", ValueError),
        ({"max_bytes": "1GB"}, "max_bytes", ValueError),
    ],
)
def test_a_bad_option_is_named(options, message, error):
    with pytest.raises(error, match=message):
        jaxtap.grad_with_taps(mlp_loss, **options)(MLP, X)


@pytest.mark.parametrize("wrapper", [jaxtap.transform, jaxtap.grad_with_taps, jaxtap.sites])
def test_only_a_function_can_be_wrapped(wrapper):
    with pytest.raises(TypeError, match=r"function|callable"):
        wrapper("hidden")


def test_tap_with_its_arguments_swapped_is_refused():
    with pytest.raises(TypeError, match="name"):
        tap("hidden", X)


@pytest.mark.parametrize(
    ("loss", "message"),
    [(lambda x: x, r"scalar.*\(2, 3\)"), (lambda x: (x.sum(), x), "has_aux"), (lambda x: x.argmax(), "int32")],
)
def test_a_loss_must_be_a_real_scalar(loss, message):
    with pytest.raises(TypeError, match=message):
        jaxtap.grad_with_taps(lambda x: loss(tap(x, "x")))(X)


def test_has_aux_needs_a_pair_and_argnums_an_argument_that_can_be_differentiated():
    loss = lambda x: tap(1.0 * x, "x").sum()
    with pytest.raises(TypeError, match="has_aux"):
        jaxtap.grad_with_taps(loss, has_aux=True)(X)
    with pytest.raises(TypeError, match="argnums"):
        jaxtap.grad_with_taps(loss, 1)(X)
    with pytest.raises(TypeError, match="int32"):
        jaxtap.grad_with_taps(loss)(jnp.arange(3))


def test_a_reducer_that_fails_names_the_site_and_its_own_error():
    with pytest.raises(ValueError, match=r"(?s)Mlp/hidden.*reshape"):
        jaxtap.transform(mlp_loss, reduce=lambda x: x.reshape(6))(MLP, X)


def test_python_control_flow_on_a_traced_value_names_the_way_out():
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"lax\.cond"):
        jaxtap.grad_with_taps(lambda x: tap(x, "x") if x > 0 else -x)(1.0)


@pytest.mark.parametrize("capture", ["adjoints", "input_adjoints", "carry_adjoints"])
def test_adjoints_of_a_function_that_differentiates_nothing_cannot_be_asked_for(capture):
    with pytest.raises(ValueError, match="grad_with_taps"):
        jaxtap.transform(mlp_loss, capture=("intermediates", capture))(MLP, X)


def test_an_entry_that_yields_nothing_gives_the_reason_and_the_way_out():
    loop = lambda x: jax.lax.while_loop(lambda x: x < 5, lambda x: tap(2 * x, "step"), tap(x, "start"))
    with pytest.raises(ValueError, match=r"(?s)step.*max_steps"):
        jaxtap.transform(loop, where=["start", "step"])(1.0)
    with pytest.raises(ValueError, match=r"(?s)layer.*jaxtap.tap"):
        jaxtap.transform(lambda x: (layer(W, x), x)[1], where="layer")(X)
    with pytest.raises(ValueError, match="carries"):
        jaxtap.transform(mlp_loss, where="out", capture="carries")(MLP, X)


def test_all_gaps_come_in_one_warning_that_points_at_the_caller():
    def fn(x):
        x = jax.lax.while_loop(lambda x: x[0, 0] < 5, lambda x: tap(x + 1, "step"), x)
        return jax.grad(lambda x: (layer(W, x), tap(x, "x"))[1].sum())(x)

    with pytest.warns(jaxtap.JaxtapWarning, match=r"(?s)step.*layer") as warned:
        jaxtap.transform(fn)(X)
    assert [warning.filename for warning in warned] == [__file__]


def test_a_capture_over_max_bytes_is_refused_at_trace_time_with_the_largest_sites():
    fn = lambda xs: jax.lax.map(lambda x: tap(tap(x, "large").sum(), "small"), xs)
    size = XS.nbytes + 4 * len(XS)
    options = {"where": ["small", "large"]}
    with pytest.raises(ValueError, match=r"(?s)max_bytes.*large.*small.*reduce.*where.*stream"):
        jax.eval_shape(jaxtap.transform(fn, max_bytes=size - 1, **options), XS)
    assert_close(jaxtap.transform(fn, max_bytes=size, **options)(XS)[1].intermediates["large"], XS)
    assert_close(
        jaxtap.transform(fn, max_bytes=32, reduce=jnp.max, **options)(XS)[1].intermediates["large"], XS.max((1, 2))
    )


def test_the_default_limit_is_eight_gibibytes():
    tapped = jaxtap.transform(lambda x: tap(x, "x"))
    largest = jax.ShapeDtypeStruct((2**16, 2**15), jnp.float32)
    assert jax.eval_shape(tapped, largest)[1].intermediates["x"].shape == largest.shape
    with pytest.raises(ValueError, match="max_bytes"):
        jax.eval_shape(tapped, jax.ShapeDtypeStruct((2**16 + 1, 2**15), jnp.float32))


def test_a_parameter_that_jax_rejects_keeps_the_users_line_and_gains_the_modules_path():
    class Careless(Affine):
        def __call__(self, x):
            return jax.lax.dot(x, [self.w])

    model = Pair()
    model.second = Careless(0)
    with pytest.raises(Exception, match="Pair/second") as raised:
        jaxtap.grad_with_taps(lambda model: model(X).sum())(model)
    assert any("jax.lax.dot(x," in frame.line for frame in traceback.extract_tb(raised.tb))


def test_an_error_from_the_model_keeps_its_type_and_arguments():
    class Broken(nn.Module):
        def __call__(self, x):
            return {}["missing"]

    with pytest.raises(KeyError) as raised:
        jaxtap.transform(Broken().apply)({}, X)
    assert raised.value.args == ("missing",)


class Counting(Pair):
    def __init__(self):
        super().__init__()
        self.count = nnx.Variable(jnp.int32(0))

    def __call__(self, x, error=None):
        self.count[...] += 1
        self.note = "called"
        y = super().__call__(x)
        if error:
            raise error
        return y


def class_contents():
    return [dict(vars(cls)) for cls in (Counting, Pair, nnx.Linear, nnx.Module, eqx.Module, eqx.nn.Linear, nn.Dense)]


@pytest.mark.parametrize(
    ("fail", "error"),
    [
        (lambda model: jaxtap.transform(model)(X, RuntimeError), RuntimeError),
        (lambda model: jaxtap.transform(model)(X, KeyboardInterrupt), KeyboardInterrupt),
        (lambda model: jaxtap.transform(model, where="absent")(X), jaxtap.NoMatchError),
        (lambda model: jaxtap.transform(model, reduce=lambda x: x.reshape(7))(X), ValueError),
        (lambda model: jaxtap.transform(model, max_bytes=1)(X), ValueError),
        (lambda model: jaxtap.grad_with_taps(lambda model: model(X))(model), TypeError),
    ],
    ids=["model", "interrupt", "pattern", "reducer", "size", "loss"],
)
def test_after_an_error_modules_and_classes_are_as_they_were(fail, error):
    model = Counting()
    graph = nnx.graphdef(model)
    classes, attributes = class_contents(), dict(vars(model))
    with pytest.raises(error):
        fail(model)
    assert (class_contents(), vars(model), model.count[...], nnx.graphdef(model)) == (classes, attributes, 0, graph)
    assert "jaxtap" not in str(jax.make_jaxpr(lambda x: tap(Pair()(Mlp().apply(MLP, x)), "y"))(X))
    assert list(jaxtap.transform(model)(X)[1].intermediates) == ["Counting/first", "Counting/second", "Counting"]


def test_a_call_leaves_no_trace_on_a_module_or_on_a_class_defined_during_it():
    made = []

    def fn(model):
        class Late(nnx.Module):
            def __call__(self, x):
                return 2 * x

        made.append(Late)
        return Late()(model(X))

    model = Pair()
    before = class_contents(), nnx.graphdef(model), dict(vars(model))
    assert list(jaxtap.transform(fn)(model)[1].intermediates)[-1] == "Late"
    assert (class_contents(), nnx.graphdef(model), vars(model)) == before
    assert made[0].__call__.__code__.co_filename == __file__


def test_a_result_that_hides_arrays_in_an_object_that_is_no_pytree_is_refused():
    with pytest.raises(TypeError, match="SimpleNamespace"):
        jaxtap.transform(lambda x: types.SimpleNamespace(y=tap(2 * x, "y")))(X)


def test_an_adjoint_that_is_stored_whole_before_it_is_reduced_counts_toward_max_bytes():
    def penalised(x):
        loss = lambda x: (jax.checkpoint(lambda x: jax.numpy.sin(tap(x, "x")))(x) ** 2).sum()
        value, grad = jax.value_and_grad(loss)(x)
        return value + (grad**2).sum()

    with pytest.raises(ValueError, match=r"adjoints\['x'\], whose parts are stored whole"):
        jaxtap.grad_with_taps(penalised, reduce=jaxtap.rms, max_bytes=XS.nbytes)(XS)


def test_the_path_in_an_error_has_the_entry_method_of_each_module():
    class Encoder(nnx.Module):
        def __init__(self):
            self.project = nnx.Linear(5, 2, rngs=nnx.Rngs(0))

        def encode(self, x):
            return self.project(x)

    with pytest.raises(TypeError, match=r"in the module Encoder\.encode/project\."):
        jaxtap.transform(Encoder().encode)(X)


def count_to_three(x):
    return jax.lax.while_loop(lambda x: x < 3, lambda x: x + 1, x)


def sum_of_rows(x):
    return jax.lax.scan(lambda total, row: (total + row, None), 0.0, x)[0]


@pytest.mark.parametrize(
    ("name", "call", "error"),
    [
        ("max_steps", lambda: jaxtap.transform(count_to_three, max_steps=10**12)(0.0), ValueError),
        ("max_steps", lambda: jaxtap.transform(count_to_three, max_steps=10**30, max_bytes=None)(0.0), ValueError),
        ("every", lambda: jaxtap.stream(count_to_three, print, every=10**30)(0.0), ValueError),
        ("buffer", lambda: jaxtap.stream(count_to_three, print, buffer=10**12)(0.0), ValueError),
        ("argnums", lambda: jaxtap.grad_with_taps(sum_of_rows, argnums=10**12)(ONE_THREE_TWO), TypeError),
        ("argnums", lambda: jaxtap.grad_with_taps(sum_of_rows, argnums=0.5)(ONE_THREE_TWO), TypeError),
    ],
)
def test_an_absurd_count_is_an_error_that_names_it(name, call, error):
    with pytest.raises(error, match=name):
        call()


def test_numpy_integers_count_as_integers():
    one, events = np.int64(1), []
    carries = jaxtap.transform(count_to_three, max_steps=2 * one)(0.0)[1].carries["while"]
    np.testing.assert_array_equal(carries, [1, 2])
    np.testing.assert_array_equal(jaxtap.grad_with_taps(sum_of_rows, argnums=0 * one)(ONE_THREE_TWO)[0], [1, 1, 1])
    jaxtap.stream(sum_of_rows, events.append, every=2 * one, buffer=4 * one)(ONE_THREE_TWO)
    jax.effects_barrier()
    assert [event.value for event in events] == [1, 6]
