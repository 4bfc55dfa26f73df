"""A watched step that is not jitted has the same effects on Python objects at a logged call as at any other."""

import collections
import concurrent.futures
import copy
import dataclasses
import enum
import functools
import gc
import queue
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.errors import TraceContextError
from models import assert_close

import jaxtap

State = collections.namedtuple("State", "weights count")
update = jax.jit(lambda weights: jaxtap.tap(2 * weights, "doubled"))
schedules = pytest.mark.parametrize("options", [{"every": 1}, {"every": 2}, {"every": 2, "start": 1}], ids=str)


def run(step, options, *args):
    logged = []
    watched = jaxtap.watch(step, lambda taps, _: logged.append(taps), reduce=None, **options)
    for _ in range(4):
        watched(*args)
    assert len(logged) == 4 // options["every"]
    return logged


@schedules
def test_each_call_takes_one_batch(options):
    batches, taken = iter(np.arange(1.0, 9.0)), []
    run(lambda: update(taken.append(batch := next(batches)) or batch), options)
    assert taken == [1, 2, 3, 4]


@schedules
def test_a_trainer_may_keep_its_state_in_self(options):
    class Trainer:
        def __init__(self):
            self.state, self.history, self.recent = State(jnp.ones(2), 0), [], collections.deque(maxlen=2)

        def step(self):
            self.state = State(update(self.state.weights), self.state.count + 1)
            self.history.append({"size": self.state.weights.sum()})
            self.recent.append(self.state.weights[0])

    trainer = Trainer()
    run(trainer.step, options)
    assert_close(trainer.state, State(np.full(2, 16.0), 4))
    assert_close((trainer.history, list(trainer.recent)), ([{"size": 2.0**n} for n in (2, 3, 4, 5)], [8.0, 16.0]))


WEIGHTS = None


@schedules
def test_a_step_may_assign_a_global_a_nonlocal_and_a_slot(options):
    @dataclasses.dataclass(slots=True)
    class Slots:
        weights: jax.Array

    global WEIGHTS
    WEIGHTS = own = jnp.ones(2)

    def step(slots):
        global WEIGHTS
        nonlocal own
        WEIGHTS, own, slots.weights = update(WEIGHTS), own + 1, 3 * slots.weights

    slots = Slots(own)
    run(step, options, slots)
    assert_close((WEIGHTS[0], own[0], slots.weights[0]), (16.0, 5.0, 81.0))


@schedules
def test_an_nnx_object_that_a_step_makes_and_keeps_can_be_changed_later(options):
    kept = []

    def step():
        layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        layer.bias[...] = update(jnp.ones(1))
        kept.extend([layer, copy.deepcopy(layer)])

    run(step, options)
    for layer in kept:
        layer.bias[...] += 1
        layer.name = "changed"
    assert [layer.bias[0] for layer in kept] == [3] * 8


def test_a_trainer_whose_nnx_model_is_out_of_reach_is_pointed_to_watching():
    count, logged = nnx.Variable(jnp.ones(())), []

    def train():
        nnx.jit(lambda count: count.set_value(jax.grad(update)(count[...]) + count[...]))(count)

    with pytest.raises(TraceContextError, match=r"jaxtap\.watching"):
        jaxtap.watch(train)()
    with jaxtap.watching(lambda taps, _: logged.append(taps), reduce=None):
        train()
    assert (count[...], logged[0].intermediates["doubled"]) == (3, 2)


@schedules
def test_a_step_writes_to_the_dict_that_holds_its_nnx_model(options):
    class Counter(nnx.Module):
        def __init__(self):
            self.calls = nnx.Variable(jnp.zeros(()))

        def __call__(self):
            self.calls[...] += 1
            return 2 * self.calls[...]

    def step(state):
        state["count"] += 1
        state["last"] = state["model"]()

    model = Counter()
    state = {"model": model, "count": 0}
    run(step, options, state)
    assert state["model"] is model
    assert (state["count"], state["last"], model.calls[...]) == (4, 8, 4)


def test_a_call_that_fails_leaves_no_tracer_and_is_not_counted():
    state, steps = {"weights": jnp.ones(2), "history": []}, []

    def step(fails):
        state["weights"] = update(state["weights"])
        state["history"].append(state["weights"])
        if fails:
            raise KeyError

    with pytest.raises(jaxtap.NoMatchError):
        jaxtap.watch(step, where="missing")(False)
    watched = jaxtap.watch(step, lambda _, number: steps.append(number))
    with pytest.raises(KeyError):
        watched(True)
    watched(False)
    assert_close(state, {"weights": np.full(2, 2.0), "history": [np.full(2, 2.0)]})
    assert steps == [0]


def test_calls_from_several_threads_each_have_a_number():
    steps = []
    watched = jaxtap.watch(update, lambda _, number: steps.append(number), every=5)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(watched, [jnp.ones(2)] * 100))
    assert sorted(steps) == list(range(0, 100, 5))


# Each of these gives a function that keeps an array somewhere, and one that reads what is there.


def in_state_behind_a_data_set():
    trainer = types.SimpleNamespace(data=[[[index]] * 300 for index in range(300)], steps=list(range(300_000)))
    trainer.state = {"layers": {"first": {"weights": None}}}
    return lambda x: trainer.state["layers"]["first"].update(weights=x), lambda: trainer.state["layers"]["first"]


HISTORY = []


def in_a_global_of_a_helper_method():
    class Logger:
        def keep(self, x):
            self.log(x)

        def log(self, x):
            HISTORY.append(x)

    HISTORY.clear()
    return Logger().keep, lambda: list(HISTORY)


def in_class_attributes():
    class Base:
        history, last = collections.deque(maxlen=2), None

    class Trainer(Base):
        def keep(self, x):
            self.history.append(x)
            Base.last = x

    return Trainer().keep, lambda: (list(Trainer.history), Trainer.last)


def in_a_module():
    module = types.ModuleType("state")
    return lambda x: setattr(module, "x", x), lambda: getattr(module, "x", None)


def in_a_partial():
    state = types.SimpleNamespace(add=jnp.sin)
    return lambda x: setattr(state, "add", jax.tree_util.Partial(jnp.add, x)), lambda: state.add(1.0)


def in_a_pullback():
    state = types.SimpleNamespace(pull=jnp.sin)
    return lambda x: setattr(state, "pull", jax.vjp(jnp.sin, x)[1]), lambda: state.pull(jnp.ones(2))


def in_a_closure_and_a_default():
    state = {"get": lambda: None}
    return lambda x: state.update(get=lambda y=x + 1: x * y), lambda: state["get"]()


def in_nested_tuples_in_a_frozen_dataclass():
    frozen = dataclasses.make_dataclass("Frozen", ["value"], frozen=True)
    state = collections.OrderedDict(last=frozen(None))
    return lambda x: state.update(last=frozen(((State(x, 1),), 2))), lambda: state["last"].value


def in_an_item_of_a_list():
    items = [None, None, 3]
    return lambda x: items.__setitem__(1, x), lambda: list(items)


def in_a_generator():
    def totals():
        total = 0.0
        while True:
            x = yield total
            total = total if x is None else total + x

    running = totals()
    next(running)
    return running.send, lambda: next(running)


def in_an_installed_module():
    return lambda x: setattr(enum, "kept", x), lambda: vars(enum).pop("kept")


def in_an_installed_class():
    def read():
        kept = queue.Queue.kept
        del queue.Queue.kept
        return kept

    def keep(x):
        queue.Queue.kept = x
        assert queue.Queue.kept is x  # Python now has it in its cache of attributes.

    return keep, read


NEARBY = [
    in_state_behind_a_data_set,
    in_a_global_of_a_helper_method,
    in_class_attributes,
    in_a_module,
    in_a_partial,
    in_a_pullback,
    in_a_closure_and_a_default,
    in_nested_tuples_in_a_frozen_dataclass,
    in_an_item_of_a_list,
    in_a_generator,
]


def once(step):
    return jaxtap.watch(step, lambda *_: None)()


@pytest.mark.parametrize("place", [*NEARBY, in_an_installed_module, in_an_installed_class])
def test_a_kept_array_gets_its_value_wherever_it_is(place):
    def kept_after(call):
        keep, read = place()
        call(lambda: keep(update(jnp.arange(2.0))))
        return read()

    assert_close(kept_after(once), kept_after(lambda step: step()))


@pytest.mark.parametrize("place", NEARBY)
def test_a_call_that_fails_takes_its_tracers_back(place):
    keep, read = place()
    keep(jnp.ones(2))
    keep(jnp.zeros(2))
    before = read()

    def step():
        keep(update(jnp.arange(2.0)))
        raise KeyError

    with pytest.raises(KeyError):
        once(step)
    assert_close(read(), before)


def test_a_cache_that_the_step_fills_holds_arrays():
    mask = functools.cache(lambda: jnp.ones(2))
    once(lambda: update(mask()))
    assert (mask().tolist(), mask.cache_info().misses) == ([1, 1], 1)


def test_keeping_state_changes_no_tap():
    state, logged = {}, []

    def step():
        with jax.named_scope("kept"):
            state["weights"] = update(jnp.ones(2)) + 1
        return jax.grad(lambda x: jaxtap.tap(3 * x, "h") ** 2)(1.0)

    jaxtap.watch(step, lambda taps, _: logged.append(taps), reduce=None)()
    assert_close((logged[0].intermediates["kept"], logged[0].adjoints["h"]), (np.full(2, 3.0), 6.0))


def test_state_that_is_both_kept_and_returned_gets_its_values():
    trainer = types.SimpleNamespace()

    def step():
        trainer.state = {"all": [State(update(jnp.ones(2)), 1)]}
        return trainer.state

    assert_close(once(step), {"all": [State(np.full(2, 2.0), 1)]})
    assert_close(trainer.state, {"all": [State(np.full(2, 2.0), 1)]})


def in_an_array_of_objects(x):
    objects = np.empty(1, object)
    objects.fill(x)
    return objects


@pytest.mark.parametrize(
    ("holder", "words"),
    [
        (lambda x: x.reshape, "cannot be replaced"),
        (jax.new_ref, "Ref"),
        (lambda x: slice(x, None), "slice"),
        (in_an_array_of_objects, "cannot find"),
    ],
)
def test_a_holder_that_cannot_be_changed_is_refused_at_the_first_call(holder, words):
    state = {"weights": (weights := jnp.ones(2))}

    def step():
        state["weights"] = update(state["weights"])
        state["holder"] = holder(state["weights"])

    with pytest.raises(TypeError, match=f"{words}.*jaxtap.watching"):
        jaxtap.watch(step, every=100, start=1)()
    assert list(state) == ["weights"]
    assert state["weights"] is weights


def test_a_bounded_cache_is_refused_and_keeps_no_tracer():
    @functools.lru_cache(maxsize=4)
    def mask():
        return jnp.ones(2)

    with pytest.raises(TypeError, match=r"lru_cache '.*mask'.*watching"):
        once(lambda: update(mask()))
    assert mask().tolist() == [1, 1]


def leaves_garbage(x):
    cycle = [x.reshape]
    cycle.append(cycle)
    gc.collect()  # So that it is old by the time that it becomes garbage.
    return x + 1


def catches_an_error(x):
    try:
        raise KeyError
    except KeyError as error:
        HISTORY[:] = [error]
    return x


CLOSED_OVER = []
reads_closure = jax.jit(lambda y: y * CLOSED_OVER[0])


def fills_a_cache_of_jax(x):
    CLOSED_OVER.append(x)
    try:
        return reads_closure(x)
    finally:
        CLOSED_OVER.clear()


def leaks_from_a_gradient(x):
    return jax.grad(lambda x: HISTORY.append(x) or x.sum())(x)


def fills_a_ref_in_a_loop(x):
    total = jax.new_ref(x)
    jax.lax.fori_loop(0, 2, lambda *_: jax.ref.addupdate(total, ..., x), None)
    return total[...]


@pytest.mark.parametrize(
    "rest", [leaves_garbage, catches_an_error, fills_a_cache_of_jax, leaks_from_a_gradient, fills_a_ref_in_a_loop]
)
def test_a_tracer_that_nothing_can_use_is_no_reason_to_refuse(rest):
    step = lambda: rest(update(jnp.ones(2)))
    expected = step()
    reads_closure.clear_cache()
    assert_close(once(step), expected)


def busy_update(weights):
    scaled = jax.custom_vjp(lambda x: 2 * x)
    scaled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))

    def loss(w):
        with jax.named_scope("layers"):
            h, _ = jax.lax.scan(lambda h, _: (jax.nn.relu(h * w), None), scaled(w), length=2)
        h = jax.lax.cond(h[0] > 0, lambda: h * w, lambda: h)
        return jaxtap.tap(jax.checkpoint(jax.vmap(jnp.sin))(h), "h").sum()

    optimizer = optax.adam(0.1)
    updates, _ = optimizer.update(jax.grad(loss)(weights), optimizer.init(weights))
    return {"weights": optax.apply_updates(weights, updates), "loss": loss(weights + 1)}


@pytest.mark.parametrize("keeps", [False, True])
def test_an_ordinary_step_costs_no_search_of_the_heap(keeps, monkeypatch):
    state = {}
    step = lambda: (state.update if keeps else dict)(busy_update(jnp.ones(2)))
    monkeypatch.setattr(gc, "get_objects", None)
    gc.disable()  # A collection during the step would make its garbage old, and only a full one finds that.
    try:
        result = once(step)
    finally:
        gc.enable()
    monkeypatch.undo()
    assert_close(state if keeps else result, jax.jit(busy_update)(jnp.ones(2)))


def test_a_call_that_fails_keeps_its_other_effects():
    batches, state = queue.Queue(), {"tries": 0, "weights": jnp.ones(2), "log": []}
    batches.put("bad")
    batches.put("good")

    def step():
        state["tries"] += 1
        state["weights"] = update(state["weights"])
        state["log"] += [state["weights"], batch := batches.get_nowait()]
        if batch == "bad":
            raise KeyError

    watched = jaxtap.watch(step, every=100, start=1)
    with pytest.raises(KeyError):
        watched()
    assert (state["tries"], state["log"], list(batches.queue)) == (1, ["bad"], ["good"])
    watched()
    assert (state["tries"], state["weights"].tolist()) == (2, [2, 2])


Mode = enum.Enum("Mode", "TRAIN")


@pytest.mark.parametrize("setting", [float, Mode, Mode.TRAIN, types.MappingProxyType({})], ids=str)
def test_the_error_of_a_step_is_its_own_whatever_it_can_reach(setting):
    state = {"setting": setting}

    def step():
        state["weights"] = update(jnp.ones(2))
        raise KeyError("bad batch")

    with pytest.raises(KeyError, match="bad batch"):
        once(step)
    assert state == {"setting": setting}
