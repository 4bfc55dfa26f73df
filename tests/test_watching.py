"""`watching`, and the stand-ins for jitted functions. The answers are worked by hand, or come from unwatched runs."""

import functools
import gc
import inspect
import logging
import threading
import warnings

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import first_devices, make_mesh
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from models import assert_close, compilations

import jaxtap

W = np.array([4.0, 8.0], np.float32)
HALVED = {0: [8, 16], 2: [2, 4]}  # The adjoints of steps 0 and 2.


def loss(w):
    return (jaxtap.tap(w, "y") ** 2).sum()


def descend(w):
    """Halves `w`."""
    return w - 0.25 * jax.grad(loss)(w)


def cube(w):
    return w**3


def ascend(w):
    return w + jax.grad(lambda w: jaxtap.tap(w, "z").sum())(w)


class Log(dict):
    """By step, the adjoint of the first site."""

    def __call__(self, taps, step):
        assert step not in self
        self[step] = np.ravel(next(iter(taps.adjoints.values()), [])).tolist()


@pytest.fixture
def log(capsys):
    yield Log()
    assert not capsys.readouterr().err  # Where warnings are errors, those of a monitor are printed.


def watching(log, **options):
    return jaxtap.watching(log, **{"every": 2, "reduce": None, **options})


def thrice(step, w=W):
    return step(step(step(w)))


def one_warning(caught):
    [warning] = caught
    assert warning.filename == __file__
    return str(warning.message)


def with_nnx(wrap=lambda step, variable: step):
    def step(variable):
        variable[...] = descend(variable[...])

    variable = nnx.Variable(jnp.array(W))
    jitted = wrap(nnx.jit(step), variable)
    for _ in range(3):
        jitted(variable)
    return variable[...]


def with_cached_partial():
    holder = nnx.Dict(w=nnx.Variable(jnp.array(W)))
    step = nnx.cached_partial(nnx.jit(lambda holder: holder.w.set_value(descend(holder.w[...]))), holder)
    for _ in range(3):
        step()
    return holder.w[...]


def with_a_method():
    class Trainer:
        @functools.partial(jax.jit, static_argnums=0)
        def update(self, w):
            return descend(w)

    return thrice(Trainer().update)


def in_a_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(thrice(jax.jit(descend))))
    thread.start()
    thread.join()
    return results[0]


def with_static_arguments():
    step = jax.jit(lambda sign, w, *, fn: sign * fn(w), static_argnums=0, static_argnames="fn")
    return thrice(step.lower(1, W, fn=descend).compile())


def called_both_ways():
    step = jax.jit(descend)
    return step(step.trace(W).lower().compile()(step(W)))


TRAINERS = {
    "jit": lambda: thrice(jax.jit(descend)),
    "decorator with options": lambda: thrice(jax.jit(keep_unused=True)(functools.partial(descend))),
    "jitted at each step": lambda: thrice(lambda w: jax.jit(lambda w: descend(w))(w)),
    "within another jit": lambda: thrice(jax.jit(functools.partial(lambda inner, w: inner(w), jax.jit(descend)))),
    "method": with_a_method,
    "thread": in_a_thread,
    "pmap": lambda: thrice(jax.pmap(descend, devices=first_devices(2))),
    "nnx": with_nnx,
    "nnx.cached_partial": with_cached_partial,
    "equinox": lambda: thrice(eqx.filter_jit(descend)),
    "compiled": lambda: thrice(jax.jit(descend).lower(jax.ShapeDtypeStruct((2,), np.float32)).compile()),
    "compiled with static arguments": with_static_arguments,
    "compiled and not": called_both_ways,
    "compiled by nnx": lambda: with_nnx(lambda step, variable: step.lower(variable).compile()),
    "compiled by equinox": lambda: thrice(eqx.filter_jit(descend).lower(W).compile()),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_is_watched_also_after_an_unwatched_run(name, log):
    expected = TRAINERS[name]()
    with watching(log):
        found = TRAINERS[name]()
    TRAINERS[name]()
    assert found.tolist() == expected.tolist() == [0.5, 1]
    assert log == HALVED


@pytest.mark.parametrize("where", [None, "y"])
def test_the_step_is_the_first_with_a_gradient_and_a_site_and_the_log_names_it(where, log, caplog):
    with caplog.at_level(logging.INFO, "jaxtap"), watching(log, where=where):
        jax.jit(loss)(W)
        jax.jit(jax.grad(jnp.sum))(W)
        jax.eval_shape(jax.jit(ascend), W)
        jax.jit(ascend).lower(W).compile()
        thrice(jax.jit(descend))
    assert log == HALVED
    assert caplog.messages == [f"Watching 'descend' at {__file__}:{descend.__code__.co_firstlineno}."]


def test_a_function_becomes_the_step_at_its_first_call_that_takes_a_gradient(log):
    with watching(log, every=1):
        step = jax.jit(lambda w, is_training: descend(w) if is_training else loss(w), static_argnums=1)
        for is_training in (False, True, False):
            step(W, is_training)
    assert log == {0: [8, 16], 1: []}


def test_a_step_that_is_jitted_again_is_watched_though_it_evaluates_first(log):
    with watching(log, every=1):
        for _ in range(2):
            step = jax.jit(lambda w, is_training: descend(w) if is_training else loss(w), static_argnums=1)
            step(W, False), step(W, True)
    assert log == {0: [8, 16], 1: [8, 16]}


def test_other_candidates_are_named_in_one_warning(log):
    def train():
        first, second, third = jax.jit(descend), jax.jit(ascend), jax.pmap(jax.grad(loss), devices=first_devices(2))
        thrice(lambda w: (first(w), second(w), third(w))[0])

    with pytest.warns(jaxtap.JaxtapWarning) as caught, watching(log):
        train()
    assert log == HALVED
    assert [part.split()[0] for part in one_warning(caught).split("'")[1::2]] == ["descend", "ascend", "loss"]


@pytest.mark.parametrize(
    ("name", "trainer"), [("descend", "pmap"), ("descend", "equinox"), ("Trainer.update", "method"), ("step", "nnx")]
)
def test_step_names_the_function(name, trainer, log):
    first_devices(2 if trainer == "pmap" else 1)  # A skip within the block would leave a warning.
    with watching(log, step=name):
        jax.jit(ascend)(W)
        TRAINERS[trainer]()
    assert log == HALVED


@pytest.mark.parametrize(
    ("options", "run", "words"),
    [
        ({}, functools.partial(jax.jit(descend), W), "import its module within the block"),
        ({}, lambda: jax.jit(loss)(W), "took a gradient. Those that were called are 'loss'."),
        ({}, lambda: jax.jit(jax.grad(jnp.sum))(W), "It calls no module"),
        ({}, lambda: jax.pmap(descend).lower(W[:1]).compile()(W[:1]), "call the pmapped function itself"),
        ({"where": "cubbe()"}, lambda: jax.jit(jax.grad(cube))(2.0), "Did you mean 'cube()'"),
        ({"step": "decsend"}, TRAINERS["jit"], "Did you mean 'descend'?"),
        ({"where": "yy"}, TRAINERS["jit"], "No site matches 'yy'. The nearest paths are 'y'"),
        ({"where": "yy"}, TRAINERS["compiled"], "No site matches 'yy'"),
    ],
)
def test_if_nothing_is_watched_one_warning_says_why(options, run, words, log):
    with pytest.warns(jaxtap.JaxtapWarning) as caught, watching(log, **options):
        run()
    assert words in one_warning(caught)
    assert not log


def test_a_long_run_is_told_early_that_nothing_is_watched(log, caplog):
    with caplog.at_level(logging.INFO, "jaxtap"), watching(log, step="descend"):
        step = jax.jit(ascend)
        for _ in range(250):
            step(W)
        [message] = caplog.messages
        thrice(jax.jit(descend))
    assert message.startswith("Nothing is watched so far. No function named 'descend'")
    assert log == HALVED


@pytest.mark.parametrize("options", [{"step": descend}, {"every": 0}, {"capture": "adjoint"}, {"on_taps": "logs"}])
def test_a_bad_option_is_refused_before_the_block(options):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(options))}`"):
        jaxtap.watching(**options)


def fails_on_the_device(value):
    return jax.pure_callback(lambda _: 1 / 0, value, value)


@pytest.mark.parametrize("trainer", ["jit", "nnx", "compiled"])
@pytest.mark.parametrize("start", [0, 1])
def test_a_step_that_cannot_be_tapped_runs_as_it_is(trainer, start, log):
    with pytest.warns(jaxtap.JaxtapWarning) as caught, watching(log, start=start, reduce=lambda value: value[0, 0]):
        assert TRAINERS[trainer]().tolist() == [0.5, 1]
    assert "runs as it is" in one_warning(caught)
    assert "Too many indices" in one_warning(caught)


def test_a_step_whose_tapped_program_fails_runs_as_it_is(log):
    with pytest.warns(jaxtap.JaxtapWarning, match="runs as it is"), watching(log, reduce=fails_on_the_device):
        assert TRAINERS["jit"]().tolist() == [0.5, 1]


def test_a_step_with_a_callback_runs_as_it_is_if_its_tapped_program_does_not_compile(log):
    calls = []
    step = lambda w: jax.debug.callback(lambda: calls.append(None)) or descend(w)
    unknown_to_xla = lambda value: jax.ffi.ffi_call("unregistered", value)(value)
    with pytest.warns(jaxtap.JaxtapWarning, match="runs as it is"), watching(log, reduce=unknown_to_xla):
        assert jax.jit(step)(W).tolist() == [2, 4]
    jax.effects_barrier()
    assert len(calls) == 1


def test_no_warning_ends_the_run_where_warnings_are_errors(capsys):
    with warnings.catch_warnings(action="error"), watching(lambda taps, step: 1 / 0):
        assert TRAINERS["jit"]().tolist() == [0.5, 1]
    assert capsys.readouterr().err.count("on_taps raised") == 1


@pytest.mark.parametrize("error", [KeyError("bad batch"), KeyboardInterrupt(), SystemExit(3)], ids=repr)
def test_an_exception_of_the_step_passes_through(error, log):
    def step(w):
        if w.ndim == 2:
            raise error
        return descend(w)

    with pytest.raises(type(error)) as caught, watching(log, every=1):  # noqa: PT012
        jitted = jax.jit(step)
        jitted(W)
        jitted(W[None])
    assert caught.value is error
    assert list(log) == [0]


def test_a_step_that_fails_while_it_runs_is_not_run_again(log):
    calls = []

    def step(w):
        jax.debug.callback(lambda: calls.append(None) or 1 / 0)
        return descend(w)

    with pytest.raises(Exception, match="ZeroDivisionError"), watching(log):
        jax.jit(step)(W).block_until_ready()
    assert len(calls) == 1


def test_a_step_is_not_logged_after_its_block_but_is_in_the_next(log):
    with watching(log):
        step = jax.jit(descend)
        step(W)
    thrice(step)
    with watching(log, start=10):
        step(W)
    assert list(log) == [0, 10]


def test_calls_between_logged_ones_run_only_the_jitted_function(log):
    traces = []
    with watching(log, every=100):
        step = jax.jit(lambda w: traces.append(None) or descend(w))
        step(W), step(W)
        with compilations() as compiled, jax.no_tracing(True):
            step(W)
    assert (len(traces), compiled) == (2, [])


def test_memory_is_flat_over_5000_steps():
    def count_after(steps):
        for _ in range(steps):
            step(W)
        gc.collect()
        return len(gc.get_objects()), len(jax.live_arrays())

    with jaxtap.watching(lambda taps, step: None, every=5, reduce=None):
        step = jax.jit(descend)
        before, after = count_after(50), count_after(5000)
    assert after[0] < before[0] + 100
    assert after[1] <= before[1]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_donation_and_shardings_are_kept(is_compiled, log):
    split = NamedSharding(make_mesh((2,), ("data",), (AxisType.Auto,)), P("data"))
    w = jax.device_put(W, split)
    with watching(log):
        step = jax.jit(descend, donate_argnums=0)
        step = step.lower(w).compile() if is_compiled else step
        for _ in range(3):
            before, w = w, step(w)
            assert before.is_deleted()
            assert w.sharding == split
    assert log == HALVED


def test_a_function_that_is_jitted_in_the_block_is_what_jit_gives(log):
    with watching(log):
        step = jax.jit(descend, donate_argnums=0)
        step(W)
        w = jnp.array(W)
        assert jaxtap.transform(step)(w)[1].adjoints["y"].tolist() == [8, 16]
        assert w.is_deleted()
        assert isinstance(step, type(jax.jit(jnp.sin)))
        assert isinstance(step.lower(W).compile(), jax.stages.Compiled)
        assert (step.__name__, step.__doc__, step.__wrapped__) == ("descend", descend.__doc__, descend)
        assert inspect.signature(step) == inspect.signature(descend)
        assert jax.export.export(step)(W).call(W).tolist() == [2, 4]
        assert jax.vmap(step)(W).tolist() == [2, 4]
        assert b"jaxtap._api.stand_ins" not in cloudpickle.dumps(step)
    assert list(log) == [0]


def test_a_step_that_the_script_watches_itself_is_left_to_it(log):
    with pytest.warns(jaxtap.JaxtapWarning, match="watched nothing"), watching(lambda taps, step: 1 / 0):
        thrice(jaxtap.watch(jax.jit(descend), log, every=2, reduce=None))
    assert log == HALVED


def keras_model(**options):
    keras = pytest.importorskip("keras")
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="head")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.SGD(0.25), "mse", **options)
    return model


def test_keras_is_watched_after_an_earlier_fit():
    model, logged = keras_model(), []
    fit = functools.partial(model.fit, np.ones((1, 1)), np.zeros((1, 1)), verbose=0)  # Halves the weight.
    fit()
    for _ in range(2):
        with jaxtap.watching(lambda taps, _: logged.append(taps), reduce=None):
            fit()
    fit()
    assert_close([taps.intermediates["head"].item() for taps in logged], [1 / 2, 1 / 4])
    assert_close(model.get_weights()[0].item(), 1 / 16)
    first = logged[0]
    assert_close([first.gradients["head"]["kernel"].item(), first.updates["head"]["kernel"].item()], [1, -1 / 4])
    assert not [path for path in first.intermediates if model.optimizer.name in path]


def test_batches_that_steps_per_execution_leaves_over_are_trained_on_and_not_counted():
    model, logged = keras_model(steps_per_execution=2), {}
    log = lambda taps, step: logged.update({step: taps.intermediates["head"].ravel().tolist()})
    with pytest.warns(jaxtap.JaxtapWarning, match="other steps: 'train_step'"), jaxtap.watching(log, reduce=None):
        model.fit(np.ones((3, 1)), np.zeros((3, 1)), batch_size=1, epochs=2, verbose=0)
    assert logged == {0: [1, 1 / 2], 1: [1 / 8, 1 / 16]}
    assert model.get_weights()[0].item() == 1 / 64


def test_a_method_that_runs_the_optimizer_is_no_default_site():
    class State(nnx.Module):
        def __init__(self):
            self.teacher, self.student = (nnx.Linear(2, 1, rngs=nnx.Rngs(seed)) for seed in range(2))
            self.optimizer = nnx.Optimizer(self.student, optax.sgd(0.5), wrt=nnx.Param)

        def apply_gradients(self, grads):
            self.optimizer.update(self.student, grads)

    def step(state):
        target = state.teacher(W)
        state.apply_gradients(nnx.grad(lambda student: (student(W) - target).sum())(state.student))

    logged = []
    with jaxtap.watching(lambda taps, _: logged.append(taps), reduce=None):
        nnx.jit(step)(State())
    assert list(logged[0].weights) == ["State/teacher", "State/student"]
    assert logged[0].updates["student"]["kernel"].ravel().tolist() == [-2, -4]


@pytest.mark.parametrize(
    "jit",
    [
        lambda trainer: functools.partial(eqx.filter_jit(type(trainer).train), trainer),
        lambda trainer: jax.jit(trainer.train),
        lambda trainer: jax.pmap(trainer.train, devices=first_devices(2)),
    ],
    ids=["equinox", "bound", "pmap"],
)
def test_a_method_that_is_the_step_is_no_default_site(jit, log):
    first_devices(2)

    class Trainer(eqx.Module):
        def train(self, w):
            return descend(w)

    with watching(log):
        thrice(jit(Trainer()))
    assert log == HALVED


def test_the_default_printer_pools_the_devices(capsys):
    with jaxtap.watching():
        jax.pmap(descend, devices=first_devices(2))(np.array([1.0, 7.0]))
    assert capsys.readouterr().out.splitlines()[-1].split() == ["y", "f32[]", "5", "10"]


# The stand-in that `watch` gives.


def test_a_watched_function_has_the_attributes_of_the_jitted_one(log):
    jitted = jax.jit(descend)
    jitted.note = "mine"
    step = jaxtap.watch(jitted, log)
    assert (step.note, step.__name__, step.eval_shape(W)) == ("mine", "descend", jitted.eval_shape(W))
    assert step.lower(W).as_text() == jitted.lower(W).as_text()
    assert step.trace(W).jaxpr is jitted.trace(W).jaxpr
    assert not hasattr(jaxtap.watch(descend), "lower")
    assert not log


def test_a_pickled_stand_in_goes_on_counting(capsys):
    step = jaxtap.watch(jax.jit(lambda x: jaxtap.tap(x, "x")), lambda taps, step: print(step), start=3)
    step(W)
    cloudpickle.loads(cloudpickle.dumps(step))(W)
    assert capsys.readouterr().out.split() == ["3", "4"]


def pmapped_with_a_static_argument(fn):
    return jax.pmap(lambda w, _: fn(w), static_broadcasted_argnums=1, devices=first_devices(2))


@pytest.mark.parametrize(
    ("jit", "static"), [(jax.jit, ()), (nnx.jit, ()), (eqx.filter_jit, ()), (pmapped_with_a_static_argument, ("a",))]
)
def test_what_compile_gives_is_watched_on_the_same_count(jit, static, log):
    step = jaxtap.watch(jit(descend), log, every=2, reduce=None)
    compiled = step.lower(W, *static).compile()
    assert compiled(compiled(step(W, *static))).tolist() == [0.5, 1]
    assert log == HALVED


def test_a_compiled_step_keeps_the_settings_and_the_strictness_of_its_lowering(log):
    settings = {"scale": 1}
    split = NamedSharding(make_mesh((2,), ("data",), (AxisType.Auto,)), P("data"))
    step = jaxtap.watch(jax.jit(lambda w: settings["scale"] * descend(w)), log, reduce=None)
    with jax.default_matmul_precision("bfloat16"):
        compiled = step.lower(jax.ShapeDtypeStruct((2,), np.float32, sharding=split)).compile()
    settings["scale"] = 100
    result = compiled(W)
    assert (result.tolist(), result.sharding) == ([2, 4], split)
    with pytest.raises(TypeError, match="Argument types differ"):
        compiled(np.ones(3, np.float32))
    assert list(log) == [0]


@pytest.mark.parametrize("way", ["jit", "compile", "block", "equinox"])
def test_the_tapped_program_gets_the_compiler_options(way, log, tmp_path):
    options = {"xla_dump_to": str(tmp_path)}
    if way == "block":
        with watching(log):
            jax.jit(descend, compiler_options=options)(W)
    elif way == "compile":
        compiled = jaxtap.watch(jax.jit(descend), log, reduce=None).lower(W).compile(options)
        for file in tmp_path.iterdir():
            file.unlink()
        compiled(W)
    else:
        jit = jax.jit if way == "jit" else eqx.filter_jit
        jaxtap.watch(jit(descend, compiler_options=options), log, reduce=None)(W)
    assert log == {0: [8, 16]}
    assert list(tmp_path.iterdir())
