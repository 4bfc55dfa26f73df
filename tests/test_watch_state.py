"""A watched step that is not jitted has the same effects on Python objects at a logged call as at any other."""

import collections
import concurrent.futures
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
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


def test_a_call_that_fails_leaves_the_objects_as_they_were_and_is_not_counted():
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
