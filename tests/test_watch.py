"""`watch` and `to_tensorboard`. The answers come from the same training run without jaxtap."""

import functools
import json
import pathlib
import socket
import subprocess
import sys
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
from models import (
    MLP,
    XS,
    Mlp,
    X,
    assert_close,
    compilations,
    energy,
    equations,
    mlp_loss,
    normal,
    probed_mlp,
    zeros_added,
)
from nnx_models import Pair, pair_answer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboardX import SummaryWriter

import jaxtap


def descend(variables, x):
    return jax.tree.map(lambda w, g: w - 0.01 * g, variables, jax.grad(mlp_loss)(variables, x))


def rms(x, axis=None):
    return np.sqrt(np.mean(np.square(np.asarray(x, np.float64)), axis))


def answer(variables, x):
    """What a logged step holds at `hidden`."""
    values, adjoints = zeros_added(lambda probe: energy(probed_mlp(probe, variables["params"], x)))
    kernels = (tree["params"]["hidden"]["kernel"] for tree in (variables, jax.grad(mlp_loss)(variables, x)))
    return list(map(rms, (values["hidden"], adjoints["hidden"], *kernels)))


def found(taps, name="hidden", weight="kernel"):
    kinds = (
        taps.intermediates[name],
        taps.adjoints[name],
        taps.weights[name][weight],
        taps.weight_adjoints[name][weight],
    )
    return [statistics["rms"] for statistics in kinds]


class Log(dict):
    def __call__(self, taps, step):
        assert step not in self
        self[step] = taps


@functools.cache
def states():
    history = [MLP]
    for x in XS:
        history.append(jax.jit(descend)(history[-1], x))
    return history


def in_a_loop(step):
    return functools.reduce(step, XS, MLP)


RUNS = {
    "jit": lambda watch: in_a_loop(watch(jax.jit(descend))),
    "no_jit": lambda watch: in_a_loop(watch(descend)),
    "jit_outside": lambda watch: in_a_loop(jax.jit(watch(descend))),
    "scan": lambda watch: jax.lax.scan(lambda state, x: (watch(descend)(state, x), None), MLP, XS)[0],
}


@pytest.mark.parametrize("name", RUNS)
def test_every_nth_step_is_logged_and_training_is_unchanged(name):
    log = Log()
    final = RUNS[name](functools.partial(jaxtap.watch, on_taps=log, every=2, start=np.int64(7)))
    jax.effects_barrier()
    assert_close(final, states()[-1])
    assert_close({step: found(taps) for step, taps in log.items()}, {7 + i: answer(states()[i], XS[i]) for i in (1, 3)})
    assert isinstance(found(log[8])[0], jax.Array if name in ("jit", "no_jit") else np.ndarray)


def test_a_traced_wrapper_calls_the_host_once_and_an_eager_one_never():
    watched = jaxtap.watch(jax.jit(descend), Log())
    assert jax.jit(watched).lower(MLP, X).as_text().count("custom_call @xla_ffi_python_") == 1
    tapped = jaxtap.transform(descend, capture=["weights", "weight_adjoints"], reduce=jaxtap.stats)
    assert not any(eqn.effects for eqn in equations(jax.make_jaxpr(tapped)(MLP, X).jaxpr))


def test_the_other_calls_run_the_function_itself():
    seen = []
    step = jaxtap.watch(lambda x: seen.append(isinstance(2 * x, jax.core.Tracer)), Log(), every=3)
    for _ in range(4):
        step(X)
    assert seen == [True, False, False, True]


def test_an_nnx_step_updates_its_model_and_compiles_once_for_each_kind_of_call():
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: energy(model(X)))(model))

    (plain, model), log = (Pair(), Pair()), Log()
    optimizers = [nnx.Optimizer(each, optax.adam(0.1), wrt=nnx.Param) for each in (plain, model)]
    watched = jaxtap.watch(step, log, every=2)
    for _ in range(4):
        step(plain, optimizers[0])
    for _ in range(2):
        watched(model, optimizers[1])
    with compilations() as compiled:
        for _ in range(2):
            watched(model, optimizers[1])
    assert not compiled
    assert_close(nnx.state(model), nnx.state(plain))
    values, adjoints = pair_answer(Pair())
    assert_close(
        found(log[0], "first", "w")[:3], list(map(rms, [values["first"], adjoints["first"], Pair().first.w[...]]))
    )


def test_an_equinox_step_keeps_its_donation():
    gradient = eqx.filter_grad(lambda model: energy(jax.vmap(model)(X)))
    step = eqx.filter_jit(lambda model: eqx.apply_updates(model, gradient(model)), donate="all")
    model, log = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)), Log()
    expected = rms(gradient(model).layers[0].weight)
    jaxtap.watch(step, log)(model)
    assert model.layers[0].weight.is_deleted()
    assert_close(log[0].weight_adjoints["layers/0"]["weight"]["rms"], expected)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_pmapped_step_has_a_row_for_each_device_and_counts_once(is_inside):
    def step(variables, x):
        return jax.tree.map(lambda w, g: w - 0.01 * g, variables, jax.lax.pmean(jax.grad(mlp_loss)(variables, x), "i"))

    log, pmap = Log(), functools.partial(jax.pmap, axis_name="i", donate_argnums=0, devices=first_devices(len(XS)))
    watched = pmap(jaxtap.watch(step, log)) if is_inside else jaxtap.watch(pmap(step), log)
    copies = lambda: jax.pmap(lambda _: MLP)(XS)
    first = watched(copies(), XS)
    second = watched(first, XS)
    with compilations() as compiled:
        third = watched(second, XS)
    jax.effects_barrier()
    assert (list(log), compiled) == ([0, 1, 2], [])
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(second))
    assert_close(third, functools.reduce(pmap(step), [XS] * 3, copies()))
    assert_close(found(log[0]), list(np.transpose([answer(MLP, x) for x in XS])))


def test_an_ensemble_under_vmap_counts_once():
    log = Log()
    jax.vmap(jaxtap.watch(descend, log), (None, 0))(MLP, XS)
    jax.effects_barrier()
    assert list(log) == [0]
    assert_close(found(log[0])[1], np.array([answer(MLP, x)[1] for x in XS]))


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_donated_sharded_bfloat16_step_that_accumulates_gradients(kind, is_inside):
    half = lambda tree: jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), tree)

    def step(variables, batches):
        def accumulate(total, x):
            loss = lambda variables: energy(Mlp().apply(half(variables), half(x)).astype(jnp.float32))
            return jax.tree.map(jnp.add, total, jax.grad(loss)(variables)), None

        total, _ = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, variables), batches)
        return jax.tree.map(lambda w, g: w - 0.01 * g, variables, total)

    mesh, batches, log = make_mesh((4,), ("data",), (kind,)), normal(3, 2, 8, 3), Log()
    expected = list(np.transpose([answer(MLP, x) for x in batches]))
    whole, split = NamedSharding(mesh, P()), NamedSharding(mesh, P(None, "data"))
    jit = functools.partial(jax.jit, donate_argnums=0, in_shardings=(whole, split), out_shardings=whole)
    with jax.set_mesh(mesh):
        watched = jit(jaxtap.watch(step, log, every=2)) if is_inside else jaxtap.watch(jit(step), log, every=2)
        state, plain = (jax.device_put(jax.tree.map(np.array, MLP), whole) for _ in range(2))
        batches = jax.device_put(batches, split)
        for _ in range(3):
            before, state, plain = state, watched(state, batches), jit(step)(plain, batches)
            assert all(leaf.is_deleted() for leaf in jax.tree.leaves(before))
            assert all(leaf.sharding == whole for leaf in jax.tree.leaves(state))
    jax.effects_barrier()
    assert list(log) == [0, 2]
    assert_close(state, plain, 0.01)
    assert_close(found(log[0]), expected, 0.03)


def test_both_of_two_processes_can_read_the_taps():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    command = [sys.executable, pathlib.Path(__file__).with_name("two_hosts.py"), str(port)]
    processes = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, text=True) for rank in range(2)]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    x = np.arange(8.0).reshape(4, 2)
    for process, output in zip(processes, outputs, strict=True):
        assert process.returncode == 0
        logged = json.loads(output.splitlines()[-1])
        assert_close(logged["intermediates/all"], rms(3 * x))
        assert_close([logged[f"adjoints/each/{row}"] for row in range(4)], list(rms(6 * x, 1)))


def test_by_default_it_prints_and_needs_no_gradient(capsys):
    jaxtap.watch(lambda x: jax.lax.scan(lambda h, _: (Mlp().apply(MLP, h), None), x, length=2)[0], start=5)(X)
    title, heading, *lines = capsys.readouterr().out.splitlines()
    assert (title, heading.split()) == ("Step 5: Taps of 3 sites", ["site", "shape", "value"])
    assert sum("[weights/kernel]" in line for line in lines) == 2


@pytest.mark.parametrize("outer", [lambda fn: fn, jax.jit])
def test_a_failing_logger_costs_one_warning(outer):
    with warnings.catch_warnings(record=True, action="always") as caught:
        final = in_a_loop(outer(jaxtap.watch(jax.jit(descend), lambda taps, step: 1 / 0)))
        jax.effects_barrier()
    assert_close(final, states()[-1])
    [message] = [str(warning.message) for warning in caught]
    assert "on_taps raised at step 0" in message
    assert "ZeroDivisionError" in message


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"every": 0}, ValueError, "`every` must be a positive"),
        ({"start": 1.5}, TypeError, "`start`"),
        ({"on_taps": "logs"}, TypeError, "to_tensorboard"),
        ({"where": "hiden"}, jaxtap.NoMatchError, "hidden"),
        ({"reduce": lambda value, layer: value}, ValueError, "'layer'.*'site'"),
        ({"reduce": lambda value: jaxtap.rms(value, mask=np.ones(7, bool))}, ValueError, "(?s)hidden.*not broadcast"),
    ],
)
def test_a_bad_option_is_refused_before_a_step_that_is_not_logged(options, error, message):
    state = jax.tree.map(jnp.copy, MLP)
    with pytest.raises(error, match=message):
        jaxtap.watch(jax.jit(descend, donate_argnums=0), **{"every": 100, "start": 1, **options})(state, X)
    assert_close(state, MLP)


def test_a_reducer_can_read_an_argument_that_is_donated():
    log, state = Log(), jax.tree.map(jnp.copy, MLP)
    reduce = lambda value, args: args[0]["params"]["out"]["bias"].sum()
    assert_close(jaxtap.watch(jax.jit(descend, donate_argnums=0), log, reduce=reduce)(state, XS[0]), states()[1])
    assert_close(log[0].adjoints["hidden"], MLP["params"]["out"]["bias"].sum())
    assert state["params"]["hidden"]["kernel"].is_deleted()


def test_a_pickled_wrapper_goes_on_counting(capsys):
    watched = jaxtap.watch(lambda x: jaxtap.tap(x, "x"), lambda taps, step: print(step), start=3)
    watched(X)
    cloudpickle.loads(cloudpickle.dumps(watched))(X)
    assert capsys.readouterr().out.split() == ["3", "4"]


@pytest.mark.parametrize("outer", [lambda fn: fn, jax.jit])
def test_tensorboard_gets_scalars_and_a_real_histogram_for_each_row(outer, tmp_path):
    edges = [-np.inf, -0.5, 0, 0.5, 9]
    reduce = {"peak": jaxtap.absmax, "bins": lambda value, args: jaxtap.histogram(edges)(value, mask=args[1])}
    fn = lambda xs, keep: jax.lax.map(lambda x: jaxtap.tap(x, "x"), xs)
    with SummaryWriter(str(tmp_path)) as writer:
        outer(jaxtap.watch(fn, jaxtap.to_tensorboard(writer), reduce=reduce, start=7))(
            XS, np.array([True, False, True])
        )
        jax.effects_barrier()
    events = EventAccumulator(str(tmp_path)).Reload()
    assert events.Tags()["scalars"] == [f"intermediates/x/peak/{row}" for row in range(4)]
    for row, x in enumerate(np.asarray(XS)):
        [scalar], [event] = (
            events.Scalars(f"intermediates/x/peak/{row}"),
            events.Histograms(f"intermediates/x/bins/{row}"),
        )
        assert (scalar.step, event.step, scalar.value) == (7, 7, np.abs(x).max())
        written, counts = event.histogram_value, np.histogram(x[:, ::2], edges)[0]
        nonzero = lambda limits, counts: {limit: count for limit, count in zip(limits, counts, strict=True) if count}
        assert nonzero(written.bucket_limit, written.bucket) == nonzero(edges[1:], counts)
        assert -np.inf < written.min < written.bucket_limit[0]


def test_a_saved_histogram_is_still_one(tmp_path):
    _, taps = jaxtap.transform(lambda x: jaxtap.tap(x, "x"), reduce=jaxtap.histogram([-np.inf, 0, np.inf]))(X)
    jaxtap.save(tmp_path / "taps", taps)
    with SummaryWriter(str(tmp_path)) as writer:
        jaxtap.to_tensorboard(writer)(jaxtap.load(tmp_path / "taps"), 0)
    [event] = EventAccumulator(str(tmp_path)).Reload().Histograms("intermediates/x")
    assert event.histogram_value.bucket == [(X < 0).sum(), (X >= 0).sum()]


def test_to_tensorboard_refuses_what_is_no_writer():
    with pytest.raises(TypeError, match="SummaryWriter"):
        jaxtap.to_tensorboard("logs")


def test_steps_keep_their_numbers_in_an_unrolled_scan_and_beside_direct_calls():
    def step(matrix, index):
        jaxtap.tap(1.0 * index, "index")  # It waits for no earlier step.
        return jnp.tanh(matrix @ matrix), None

    logged, matrix = [], jnp.eye(200)
    watched = jaxtap.watch(step, lambda taps, step: logged.append((step, taps.intermediates["index"])), reduce=None)
    jax.lax.scan(watched, matrix, jnp.arange(8), unroll=4)
    watched(matrix, 8)
    assert [(step, int(index)) for step, index in logged] == [(step, step) for step in range(9)]


def on_a_mesh(*levels):
    """A `shard_map` over each set of axes, outermost first."""

    def wrap(fn):
        mesh = make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
        for depth, axes in reversed(list(enumerate(levels))):
            fn = jax.shard_map(fn, mesh=None if depth else mesh, in_specs=P(), out_specs=P(), axis_names=set(axes))
        return jax.jit(fn)

    return wrap


MAPS = {
    "pmap": lambda fn: lambda matrix: jax.pmap(fn, devices=first_devices(2))(jnp.stack([matrix, matrix])),
    "shard_map": on_a_mesh("ab"),
    "partial": on_a_mesh("a"),
    "nested": on_a_mesh("a", "b"),
}


@pytest.mark.parametrize("name", MAPS)
def test_unrolled_steps_keep_their_numbers_on_several_devices(name):
    def step(matrix, index):
        jaxtap.tap(1.0 * index, "index")
        return jnp.tanh(matrix @ matrix), None

    log = Log()
    watched = jaxtap.watch(step, log, reduce=None)
    train = MAPS[name](lambda matrix: jax.lax.scan(watched, matrix, jnp.arange(8), unroll=4)[0])
    if name in ("partial", "nested") and jax.__version_info__ < (0, 11, 2):
        with pytest.raises(ValueError, match="Put `watch` outside the shard_map"):
            train(jnp.eye(200))
        return
    train(jnp.eye(200))
    jax.effects_barrier()
    assert [(step, set(taps.intermediates["index"])) for step, taps in log.items()] == [(i, {i}) for i in range(8)]


def test_a_compiled_step_gets_a_warning():
    with pytest.warns(jaxtap.JaxtapWarning, match="already compiled. Pass the jitted function"):
        jaxtap.watch(jax.jit(jnp.sin).lower(1.0).compile())


@pytest.mark.parametrize("capture", [None, ["intermediates", "adjoints"], "adjoints"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_call_that_takes_no_gradient_is_logged_without_adjoints(capture, is_inside):
    def step(x, is_training):
        loss = lambda x: jaxtap.tap(2 * x, "h") ** 2
        return jax.grad(loss)(x) if is_training else loss(x)

    log, jit = Log(), functools.partial(jax.jit, static_argnums=1)
    watch = functools.partial(jaxtap.watch, on_taps=log, where="h", capture=capture, reduce=None)
    watched = jit(watch(step)) if is_inside else watch(jit(step))
    assert [watched(3.0, is_training) for is_training in (False, True, False)] == [36, 24, 36]
    jax.effects_barrier()
    values = {} if capture == "adjoints" else {"intermediates/h": 6}
    assert [taps.scalars() for taps in log.values()] == [values, {**values, "adjoints/h": 12}, values]
