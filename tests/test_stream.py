"""`stream` against loops written out in Python and gradients taken by hand."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from models import ONE_TWO, assert_close, equations

import jaxtap
from jaxtap import tap

XS = np.array([0.5, -1.0, 2.0, 0.25], np.float32)
V = np.array([1.0, 2.0, 3.0], np.float32)

assert_near = functools.partial(assert_close, tol=1e-5, atol=1e-6)


class Log(list):
    """A listener that keeps its events."""

    def __call__(self, event):
        self.append(event)

    def of(self, kind="intermediates", path=None):
        jax.effects_barrier()
        return [event for event in self if event.kind == kind and path in (None, event.path)]

    def steps(self, *which):
        return [event.step for event in self.of(*which)]

    def values(self, *which):
        return np.array([event.value for event in self.of(*which)])


@pytest.fixture
def log():
    return Log()


def numbered(indices):
    return [(index,) for index in indices]


def recurrence(w, xs=XS, wrap=lambda step: step, reverse=False):
    def step(h, x):
        with jax.named_scope("cell"):
            h = jnp.sin(w * h + x)
        return h, None

    return lax.scan(wrap(step), jnp.float32(1), xs, reverse=reverse)[0] ** 2


def recurrence_by_hand(w, xs=XS):
    """Each step's value, and the gradient of the loss there."""
    values, adjoints = [1.0], []
    for x in xs:
        values.append(np.sin(w * values[-1] + x))
    adjoint = 2 * values[-1]
    for x, before in zip(xs[::-1], values[-2::-1], strict=True):
        adjoints.insert(0, adjoint)
        adjoint *= w * np.cos(w * before + x)
    return np.array(values[1:]), np.array(adjoints)


def count_to(limit):
    return lax.while_loop(lambda n: n < limit, lambda n: tap(n + 1, "n"), jnp.zeros_like(limit))


def mesh(shape=(4,), names=("d",)):
    return make_mesh(shape, names, axis_types=(AxisType.Auto,) * len(names))


def test_an_event_outside_any_loop(log):
    result = jaxtap.stream(lambda x: tap({"a": 2 * x, "n": x.argmax()}, "pair")["a"] + 1, log)(jnp.asarray(V))
    assert_near(result, 2 * V + 1)
    [event] = log.of()
    assert (event.path, event.step, dict(event.shard), bool(event.ran)) == ("pair", (), {}, True)
    assert_near(event.value, {"a": 2 * V, "n": 2})
    assert all(isinstance(leaf, np.ndarray | np.generic) for leaf in jax.tree.leaves(event.value))


def test_the_default_listener_prints_a_line_for_each_event(capsys):
    jaxtap.stream(count_to, where="n")(jnp.int32(2))
    jax.effects_barrier()
    assert capsys.readouterr().out.splitlines() == ["intermediates n step 0: 1", "intermediates n step 1: 2"]


def test_values_of_every_type_arrive_and_print(log):
    def fn(x):
        def step(key, _):
            tap((key, x.astype(jnp.bfloat16), x * 1j, x > 1, x[:0], jnp.tile(x > 1, 4)), "all")
            return key, None

        return lax.scan(step, jax.random.key(7), length=2)[0]

    jaxtap.stream(fn, log, where="all")(jnp.asarray(V))
    key, half, imaginary, flags, empty, _ = log.of()[1].value
    np.testing.assert_array_equal(key, jax.random.key_data(jax.random.key(7)))
    assert (half.dtype, flags.tolist(), empty.shape) == (jnp.bfloat16, [False, True, True], (0,))
    assert_near(imaginary, V * 1j)
    assert "bool[12]" in str(log[0])


REMATS = {
    "plain": lambda fn: fn,
    "remat": jax.checkpoint,
    "nested remat": lambda fn: jax.checkpoint(jax.jit(jax.checkpoint(fn))),
    "saving remat": lambda fn: jax.checkpoint(fn, policy=jax.checkpoint_policies.everything_saveable),
}


def gradient(loss, log, side, **options):
    if side == "inside":
        return jaxtap.stream(jax.grad(loss), log, **options)
    return jax.grad(jaxtap.stream(loss, log, **options))


both_sides = pytest.mark.parametrize("side", ["inside", "outside"])


@both_sides
@pytest.mark.parametrize("remat", REMATS)
def test_one_event_for_each_kind_and_step(log, side, remat):
    def loss(w):
        return recurrence(w, wrap=REMATS[remat])

    assert_near(jax.jit(gradient(loss, log, side))(0.7), jax.grad(recurrence)(0.7))
    values, adjoints = recurrence_by_hand(0.7)
    for kind in ("intermediates", "carries"):
        assert log.steps(kind) == numbered(range(4))
        assert_near(log.values(kind), values)
    for kind in ("adjoints", "carry_adjoints"):
        assert log.steps(kind) == numbered([3, 2, 1, 0])
        assert_near(log.values(kind), adjoints[::-1])
    assert len(log) == 16


@both_sides
@pytest.mark.parametrize("buffer", [None, 1, 3])
def test_remat_around_a_whole_loop(log, side, buffer):
    gradient(jax.checkpoint(recurrence), log, side, where="cell", buffer=buffer)(0.7)
    values, adjoints = recurrence_by_hand(0.7)
    assert_near((log.values(), log.values("adjoints")), (values, adjoints[::-1]))


@both_sides
def test_steps_of_a_reversed_scan_are_rows_of_xs(log, side):
    gradient(lambda w: recurrence(w, reverse=True), log, side, where="cell")(0.7)
    values, adjoints = recurrence_by_hand(0.7, XS[::-1])
    assert (log.steps(), log.steps("adjoints")) == (numbered([3, 2, 1, 0]), numbered(range(4)))
    assert_near((log.values(), log.values("adjoints")), (values, adjoints[::-1]))


@both_sides
@pytest.mark.parametrize("buffer", [None, 1])
def test_a_value_that_is_the_same_at_every_step(log, side, buffer):
    def loss(w):
        return lax.scan(lambda total, x: (total + x * tap(w * w, "fixed"), None), 0.0, XS)[0]

    gradient(loss, log, side, where="fixed", buffer=buffer)(3.0)
    assert log.steps() == numbered(range(4))
    assert_near((log.values(), log.values("adjoints")), (np.full(4, 9.0), XS[::-1]))


@both_sides
def test_inputs_and_their_adjoints_come_when_asked_for(log, side):
    def loss(x):
        with jax.named_scope("cube"):
            y = x**3
        return 2 * y + x

    gradient(loss, log, side, capture=("inputs", "input_adjoints"))(2.0)
    assert_near((log.values("inputs"), log.values("input_adjoints")), (np.array([2.0]), np.array([24.0])))
    assert len(log) == 2


def test_a_vjp_sends_adjoints_each_time_it_is_called(log):
    _, pullback = jax.vjp(jaxtap.stream(lambda x: 3 * tap(x * x, "square"), log), 2.0)
    assert log.of("adjoints") == []
    assert_near((pullback(1.0), pullback(10.0)), ((12.0,), (120.0,)))
    assert (log.values().tolist(), log.values("adjoints").tolist()) == ([4], [3, 30])


@both_sides
def test_a_jacobian_gives_one_adjoint_event(log, side):
    def fn(x):
        return tap(2 * x, "double") ** 2

    jacobian = jaxtap.stream(jax.jacobian(fn), log) if side == "inside" else jax.jacobian(jaxtap.stream(fn, log))
    assert_near(jacobian(V), np.diag(8 * V))
    assert_near((log.values(), log.values("adjoints")), (2 * V[None], np.diag(4 * V)[None]))


@both_sides
def test_an_unused_leaf_has_a_zero_adjoint_and_an_integer_none(log, side):
    def loss(x):
        return 5 * tap((x, jnp.sqrt(x), x.astype(int)), "triple")[0]

    assert_near(gradient(loss, log, side)(jnp.float32(0)), 5.0)
    assert_near([event.value for event in log.of("adjoints")], [(5.0, 0.0, None)])


def branching(x):
    return lax.cond(x > 0, lambda: tap(2 * x, "up") ** 2, lambda: 3 * tap(-x, "down"))


def over_lanes(fn, log, side, **options):
    if side == "inside":
        return jaxtap.stream(jax.vmap(fn), log, **options)
    return jax.vmap(jaxtap.stream(fn, log, **options))


@both_sides
def test_only_the_branch_that_is_taken_sends(log, side):
    gradient(lambda w: lax.map(branching, w * XS).sum(), log, side, where=["up", "down"])(1.0)
    assert (log.steps("intermediates", "up"), log.steps("intermediates", "down")) == (numbered([0, 2, 3]), [(1,)])
    assert_near(log.values("intermediates", "up"), 2 * XS[[0, 2, 3]])
    assert (log.steps("adjoints", "up"), log.steps("adjoints", "down")) == (numbered([3, 2, 0]), [(1,)])
    assert_near(log.values("adjoints", "up"), 4 * XS[[3, 2, 0]])


@both_sides
def test_a_batched_cond_says_which_lanes_ran(log, side):
    assert_near(over_lanes(branching, log, side)(XS), np.where(XS > 0, 4 * XS**2, -3 * XS))
    [up], [down] = log.of("intermediates", "up"), log.of("intermediates", "down")
    assert (up.ran.tolist(), down.ran.tolist()) == ((XS > 0).tolist(), (XS <= 0).tolist())
    assert_near((up.value, down.value), (np.maximum(2 * XS, 0), np.maximum(-XS, 0)))


@both_sides
def test_a_branch_that_no_lane_takes_is_silent(log, side):
    over_lanes(branching, log, side)(V)
    assert [event.path for event in log.of()] == ["up"]


@both_sides
def test_adjoints_in_a_batched_cond(log, side):
    over_lanes(jax.grad(branching), log, side)(XS)
    [up] = log.of("adjoints", "up")
    assert_near((up.value, up.ran), (np.maximum(4 * XS, 0), XS > 0))


def test_grad_outside_vmap_outside_a_cond(log):
    jax.grad(lambda xs: jax.vmap(jaxtap.stream(branching, log))(xs).sum())(XS)
    [down] = log.of("adjoints", "down")
    assert_near((down.value, down.ran), (3.0 * (XS <= 0), XS <= 0))


@both_sides
@pytest.mark.parametrize("buffer", [None, 1, 2])
def test_a_batched_cond_in_a_scan(log, side, buffer):
    xs = np.array([[1, -1, -2, 4], [-3, -4, 5, 6]], np.float32)
    over_lanes(lambda row: lax.map(branching, row), log, side, where="up", buffer=buffer)(xs)
    assert log.steps() == numbered([0, 2, 3])
    assert [event.ran.tolist() for event in log] == [[True, False], [False, True], [True, True]]
    assert log.values().tolist() == [[2, 0], [0, 10], [8, 12]]


@both_sides
def test_a_loop_in_a_batched_cond(log, side):
    def fn(x):
        return lax.cond(x > 0, lambda: lax.scan(lambda h, _: (tap(2 * h, "h"), None), x, length=2)[0], lambda: x)

    over_lanes(fn, log, side, where="h")(XS[:2])
    assert [(e.step, e.ran.tolist(), e.value.tolist()) for e in log.of()] == [
        ((0,), [True, False], [1, 0]),
        ((1,), [True, False], [2, 0]),
    ]


@both_sides
@pytest.mark.parametrize("buffer", [None, 1, 2])
def test_a_batched_while_loop(log, side, buffer):
    limits = np.array([1, 3, 0, 2], np.int32)
    assert_near(over_lanes(count_to, log, side, buffer=buffer)(limits), limits)
    ran = np.arange(3)[:, None] < limits
    for kind in ("intermediates", "carries"):
        assert log.steps(kind) == numbered(range(3))
        assert [event.ran.tolist() for event in log.of(kind)] == ran.tolist()
        assert_near(log.values(kind), ran * np.arange(1, 4)[:, None])


@both_sides
def test_nested_batched_while_loops(log, side):
    def fn(limit):
        return lax.while_loop(lambda i: i < limit, lambda i: i + 1 + 0 * count_to(limit - i), 0 * limit)

    over_lanes(fn, log, side, where="n")(np.array([1, 2], np.int32))
    assert [(e.step, e.value.tolist(), e.ran.tolist()) for e in log.of()] == [
        ((0, 0), [1, 1], [True, True]),
        ((0, 1), [0, 2], [False, True]),
        ((1, 0), [0, 1], [False, True]),
    ]


@both_sides
@pytest.mark.parametrize("when", [None, lambda value: value[0] > 0])
def test_the_adjoint_of_a_leaf_that_all_lanes_share_is_one_sum(log, side, when):
    def one(scale, x):
        y, log_det = tap((x * scale, jnp.log(scale)), "bijector")
        return y + log_det

    gradient(lambda scale: jax.vmap(one, (None, 0))(scale, V).sum(), log, side, when=when)(2.0)
    [value], [adjoint] = log.of(), log.of("adjoints")
    assert_near(value.value, (2 * V, np.full(3, np.log(2))))
    assert_near(adjoint.value, (np.ones(3), 3.0))


def test_two_vmaps_give_their_axes_outermost_first(log):
    xs = np.arange(24.0, dtype=np.float32).reshape(2, 3, 4)
    inner = jaxtap.stream(jax.vmap(lambda x: tap(x + 1, "y"), in_axes=1), log, reduce=jnp.sum)
    jax.vmap(inner, in_axes=2)(xs)
    [event] = log.of()
    assert_near(event.value, (xs + 1).sum(0).T)
    assert event.ran.shape == (4, 3)


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_callback_takes_one_operand_for_each_dtype_and_no_empty_one(log, in_loop):
    def body(x, _):
        tap({"halves": x.astype(jnp.bfloat16), "none": jnp.ones((0, 2), np.int8), "x": x, "twice": 2 * x}, "site")
        return x + 1, None

    def fn(x):
        return (lax.scan(body, x, length=2) if in_loop else body(x, None))[0]

    streamed = jax.jit(jaxtap.stream(fn, log, where="site"))
    [operands] = re.findall(r"custom_call @\w+callback.* : \((.*)\) ->", streamed.lower(V).as_text())
    sent = re.findall(r"tensor<(\w+)>", operands)  # A TPU sends each by itself.
    assert sorted(re.sub(r"^[1-9]\d*x", "", each) for each in sent) == ["bf16", "f32", "i1", "i32"]
    streamed(V)
    last = log.of()[-1].value
    assert_near([last["halves"].astype(np.float32), last["x"], last["twice"] / 2], [V + in_loop] * 3)
    assert (last["none"].shape, last["none"].dtype, last["halves"].dtype) == ((0, 2), np.int8, jnp.bfloat16)


def test_vmap_does_not_grow_the_program(log):
    def size(lanes):
        text = jax.jit(jax.vmap(jaxtap.stream(recurrence, log))).lower(jnp.ones(lanes)).as_text()
        return text.count("callback")

    assert size(2) == size(16) > 0


@pytest.mark.parametrize("buffer", [None, 1, 2, 5, 7])
def test_nested_loops(log, buffer):
    def fn(limits):
        return lax.map(lambda limit: lax.map(lambda x: tap(x * count_to(limit), "x"), V), limits)

    limits = [2, 0, 3]
    jaxtap.stream(fn, log, where=["n", "x"], buffer=buffer)(np.array(limits))
    expected = [(i, j, k) for i in range(3) for j in range(3) for k in range(limits[i])]
    assert log.steps("intermediates", "n") == expected
    assert log.values("intermediates", "n").tolist() == [k + 1 for _, _, k in expected]
    assert log.steps("intermediates", "x") == [(i, j) for i in range(3) for j in range(3)]
    assert_near(log.values("intermediates", "x"), np.outer(limits, V).ravel())


def test_a_scan_of_no_steps_sends_nothing(log):
    assert_near(jaxtap.stream(lambda w: tap(recurrence(w, XS[:0]), "end"), log, where=["end", "scan"])(0.5), 1.0)
    assert [event.path for event in log.of() + log.of("carries")] == ["end"]


def test_a_loop_around_the_wrapper_sends_at_each_of_its_steps(log):
    jax.jit(lambda xs: lax.map(jaxtap.stream(lambda x: tap(2 * x, "y"), log), xs))(XS)
    assert_near(log.values(), 2 * XS)


def test_a_long_while_loop_sends_every_step_in_order_in_constant_memory(log):
    streamed = jax.jit(jaxtap.stream(count_to, log, where="n"))
    assert streamed(20_000) == 20_000
    assert log.steps() == numbered(range(20_000))
    assert log.values().tolist() == list(range(1, 20_001))
    assert streamed.lower(20_000).compile().memory_analysis().temp_size_in_bytes < 20_000


@pytest.mark.parametrize(
    ("buffer", "arrived"), [(1, [0, 1, 2, 3, 4]), (2, [0, 0, 2, 2, 4]), (None, [0, 0, 0, 0, 0])], ids=str
)
def test_buffer_decides_when_events_arrive(log, buffer, arrived):
    def fn(x):
        def step(x, _):
            seen = jax.pure_callback(lambda _: np.int32(len(log)), jax.ShapeDtypeStruct((), np.int32), x)
            return tap(x + 1 + seen, "x"), seen

        return lax.scan(step, x, length=5)[1]

    assert jaxtap.stream(fn, log, where="x", buffer=buffer)(0).tolist() == arrived
    assert len(log.of()) == 5


@both_sides
def test_every_counts_the_innermost_loop_in_both_passes(log, side):
    def loss(w):
        return lax.map(lambda scale: recurrence(scale * w), V[:2]).sum()

    gradient(loss, log, side, where="cell", every=3)(0.7)
    steps = [(0, 0), (0, 3), (1, 0), (1, 3)]
    assert (log.steps(), log.steps("adjoints")) == (steps, steps[::-1])
    assert_near(log.values(), np.concatenate([recurrence_by_hand(w)[0][::3] for w in (0.7, 1.4)]))


def test_every_keeps_sites_outside_loops(log):
    jaxtap.stream(lambda x: tap(x, "x"), log, every=5)(1.0)
    assert log.steps() == [()]


def test_when_takes_the_whole_reduced_value(log):
    def fn(xs):
        return lax.map(lambda x: tap({"a": x * V, "b": -x}, "pair"), xs)

    reduce = {"top": jnp.max, "sum": jnp.sum}
    jaxtap.stream(fn, log, where="pair", reduce=reduce, when=lambda v: v["a"]["sum"] + v["b"]["top"] > 2)(XS)
    assert log.steps() == numbered([0, 2])
    assert_near(log[1].value, {"a": {"top": 6.0, "sum": 12.0}, "b": {"top": -2.0, "sum": -2.0}})


def test_every_and_when_must_both_pass(log):
    jaxtap.stream(count_to, log, where="n", every=2, when=lambda n: n % 3 == 0)(jnp.int32(15))
    assert log.steps() == numbered([2, 8, 14])


@both_sides
@pytest.mark.parametrize("buffer", [None, 1])
def test_when_sends_all_lanes_if_one_passes(log, side, buffer):
    xs = np.array([[0, 5, 1, 0], [1, 0, 1, 7]], np.float32)
    options = {"where": "x", "when": lambda x: x > 2, "buffer": buffer}
    over_lanes(lambda row: lax.map(lambda x: tap(x, "x"), row), log, side, **options)(xs)
    assert (log.steps(), log.values().tolist()) == (numbered([1, 3]), [[5, 0], [0, 7]])


@both_sides
def test_when_ignores_the_zeros_of_lanes_that_did_not_run(log, side):
    over_lanes(count_to, log, side, where="n", when=lambda n: n < 2)(np.array([1, 3], np.int32))
    assert log.steps() == [(0,)]


@both_sides
def test_when_and_reduce_apply_to_adjoints(log, side):
    def loss(w):
        return (XS * lax.map(lambda x: tap(w * x * V, "y").sum(), XS)).sum()

    gradient(loss, log, side, capture="adjoints", where="y", reduce=jnp.sum, when=lambda total: total > 1)(1.0)
    assert (log.steps("adjoints"), log.values("adjoints").tolist(), len(log)) == (numbered([2, 0]), [6, 1.5], 2)


@both_sides
def test_each_shard_sends_its_own_events(log, side):
    def local(x):
        return lax.scan(lambda h, _: (tap(2 * h, "h"), None), x, length=2)[0] ** 2

    def loss(x):
        return jax.shard_map(local, mesh=mesh((2, 2), ("a", "b")), in_specs=P(("a", "b")), out_specs=P(("a", "b")))(x)

    assert_near(jax.jit(gradient(lambda x: loss(x).sum(), log, side, where="h"))(XS), 32 * XS)
    for kind, factors in (("intermediates", (2, 4)), ("adjoints", (16, 8))):
        found = sorted((e.shard["a"], e.shard["b"], *e.step, *e.value.tolist()) for e in log.of(kind))
        assert found == [(i // 2, i % 2, step, factors[step] * XS[i]) for i in range(4) for step in range(2)]


def test_shard_map_in_a_loop_with_a_replicated_value(log):
    local = jax.shard_map(lambda x: tap(lax.psum(x, "d"), "total"), mesh=mesh(), in_specs=P("d"), out_specs=P())
    jax.jit(jaxtap.stream(lambda xs: lax.map(local, xs), log, where="total"))(np.stack([XS, 2 * XS]))
    found = sorted((e.step, e.shard["d"], e.value.item()) for e in log.of())
    assert found == [((step,), shard, 1.75 * (step + 1)) for step in range(2) for shard in range(4)]


@pytest.mark.parametrize("loop", [False, True])
def test_shard_map_around_the_wrapper(log, loop):
    def local(x):
        return lax.map(lambda x: tap(2 * x, "y"), x) if loop else tap(2 * x[0], "y")[None]

    streamed = jaxtap.stream(local, log, where="y")
    assert_near(jax.jit(jax.shard_map(streamed, mesh=mesh(), in_specs=P("d"), out_specs=P("d")))(XS), 2 * XS)
    assert sorted((e.shard.get("d"), float(e.value)) for e in log.of()) == list(enumerate(2 * XS))


def test_shards_run_while_loops_of_their_own_lengths(log):
    fn = jax.shard_map(lambda n: count_to(n[0])[None], mesh=mesh(), in_specs=P("d"), out_specs=P("d"))
    jax.jit(jaxtap.stream(fn, log, where="n", buffer=2))(np.arange(4, dtype=np.int32))
    assert sorted((e.shard["d"], *e.step) for e in log.of()) == [(d, step) for d in range(4) for step in range(d)]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_program_sends_whole_arrays_once(log, axis_type):
    devices = make_mesh((4,), ("d",), axis_types=(axis_type,))
    x = jax.device_put(XS, NamedSharding(devices, P("d")))
    streamed = jaxtap.stream(lambda x: lax.scan(lambda h, _: (tap(2 * h, "h"), None), x, length=2)[0], log, where="h")
    with jax.set_mesh(devices):
        assert jax.jit(streamed)(x).sharding.is_equivalent_to(x.sharding, 1)
    assert_near(log.values(), np.stack([2 * XS, 4 * XS]))
    assert [dict(event.shard) for event in log] == [{}, {}]


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_an_outer_jvp_is_refused_with_the_remedy(log, wrap):
    with pytest.raises(TypeError, match="capture="):
        jax.jvp(wrap(jaxtap.stream(recurrence, log)), (0.7,), (1.0,))


def test_both_remedies_for_forward_mode(log):
    expected, values = jax.jvp(recurrence, (0.7,), (1.0,)), recurrence_by_hand(0.7)[0]
    assert_near(jax.jvp(jaxtap.stream(recurrence, log, capture="intermediates"), (0.7,), (1.0,)), expected)
    assert_near(jaxtap.stream(lambda w: jax.jvp(recurrence, (w,), (1.0,)), log)(0.7), expected)
    assert_near(log.values(), np.tile(values, 2))


def test_grad_passes_a_streamed_while_loop_that_it_does_not_differentiate(log):
    def loss(w):
        return w * count_to(lax.stop_gradient(w))

    with pytest.warns(jaxtap.JaxtapWarning, match="'n', 'while': JAX cannot differentiate while_loop"):
        assert_near(jax.grad(jaxtap.stream(loss, log))(2.0), 2.0)
    assert log.values().tolist() == [1, 2]


def test_a_custom_derivative_stays_in_force_and_sends_once(log):
    @jax.custom_jvp
    def rounded(x):
        return tap(jnp.round(x), "rounded")

    rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0]))
    streamed = jaxtap.stream(lambda w: lax.map(rounded, w * XS).sum(), log, capture="intermediates")
    assert_near(jax.grad(streamed)(2.0), XS.sum())
    assert_near(log.values(), np.round(2 * XS))


def test_a_failing_listener_costs_one_warning(log):
    def listener(event):
        log(event)
        raise KeyError("no such gauge")

    def run():
        assert jax.jit(jaxtap.stream(count_to, listener, where="n", buffer=2))(5) == 5
        jax.effects_barrier()

    with pytest.warns(jaxtap.JaxtapWarning) as caught:
        run()
    [warning] = caught
    assert all(part in str(warning.message) for part in ("Traceback", "in listener", "no such gauge"))
    assert len(log) == 5


def test_a_failing_listener_spares_the_run_where_warnings_are_errors(capsys):
    assert jaxtap.stream(count_to, lambda event: event.step[9])(jnp.int32(3)) == 3
    jax.effects_barrier()
    assert "IndexError" in capsys.readouterr().err


def test_an_unmodified_jitted_linen_step(log):
    model, x = nn.Dense(2, name="dense"), XS[None]
    variables = model.init(jax.random.key(0), x)
    streamed = jaxtap.stream(jax.jit(jax.grad(lambda v, x: (model.apply(v, x) ** 2).sum())), log)
    for scale in (1, 2):
        streamed(variables, scale * x)
    y = x @ variables["params"]["kernel"]
    assert_near((log.values(), log.values("adjoints")), (np.stack([y, 2 * y]), np.stack([2 * y, 4 * y])))


def test_streams_nest_with_each_other_and_with_transform(log):
    outer, (values, adjoints) = Log(), recurrence_by_hand(0.7)
    twice = jaxtap.stream(jaxtap.stream(recurrence, log, where="cell"), outer, where="cell")
    _, taps = jaxtap.grad_with_taps(twice)(0.7)
    for each in (log, outer):
        assert_near((each.values(), each.values("adjoints")), (values, adjoints[::-1]))
    assert_near((dict(taps.intermediates), dict(taps.adjoints)), ({"cell": values}, {"cell": adjoints}))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"every": 0}, ValueError, "every"),
        ({"buffer": -1}, ValueError, "buffer"),
        ({"buffer": 2.5}, (TypeError, ValueError), "buffer"),
        ({"on_event": []}, TypeError, "on_event"),
        ({"when": True}, TypeError, "when"),
        ({"capture": "grads"}, ValueError, "adjoints"),
        ({"where": "cel"}, jaxtap.NoMatchError, "cell"),
        ({"when": lambda h: h}, ValueError, "one boolean"),
        ({"when": lambda h: jnp.stack([h, h]) > 0}, ValueError, "one boolean"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jaxtap.stream(recurrence, **options)(0.7)


def test_a_site_that_cannot_be_streamed_is_not_passed_over_silently(log):
    with pytest.raises(ValueError, match="no code outside the scope uses"):
        jaxtap.stream(lambda x: (jax.named_scope("unused")(jnp.exp)(x), x)[1], log, where="unused")(0.7)


@pytest.mark.parametrize("buffer", [1, 2])
@pytest.mark.parametrize("unroll", [4, True])
def test_the_events_of_an_unrolled_scan_arrive_in_order(unroll, buffer):
    fn = lambda xs: jax.lax.scan(lambda c, x: (c, jaxtap.tap(jnp.tanh(x @ x).sum(), "y")), 0.0, xs, unroll=unroll)[1]
    events = []
    jax.jit(jaxtap.stream(fn, events.append, where="y", buffer=buffer))(jnp.ones((16, 64, 64)))
    jax.effects_barrier()
    assert [event.step for event in events] == [(step,) for step in range(16)]


@pytest.mark.parametrize("options", [{}, {"buffer": 1, "every": 2}, {"buffer": 3, "when": lambda x: x.sum() > 0}])
@pytest.mark.parametrize("loop", ["scan", "while"])
def test_a_loop_step_has_one_conditional_for_all_its_sites(loop, options):
    def step(x):
        return sum(jaxtap.tap(x[:size] + 1, f"site{size}").sum() for size in range(1, 5)) + x

    scan = lambda x: jax.lax.scan(lambda x, _: (step(x), None), x, length=1000)[0]
    fn = scan if loop == "scan" else lambda x: jax.lax.while_loop(lambda x: x[0] < 9, step, x)
    jaxpr = jax.make_jaxpr(jaxtap.stream(fn, **options))(jnp.ones(4))
    [body] = [
        eqn.params.get("body_jaxpr") or eqn.params["jaxpr"] for eqn in equations(jaxpr) if eqn.primitive.name == loop
    ]
    assert [eqn.primitive.name for eqn in equations(body)].count("cond") == 1


def conditionals(fn, *args):
    """How many the compiled program has."""
    return jax.jit(fn).lower(*args).as_text().count("stablehlo.case")


def counted(body, x, steps, loop="scan"):
    if loop == "scan":
        return lax.scan(lambda x, _: (body(x), None), x, length=steps)[0]
    return lax.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, body(c[1])), (0, x))[1]


@pytest.mark.parametrize("outer", ["scan", "while"])
@pytest.mark.parametrize("inner", ["scan", "while"])
def test_inner_loops_add_no_conditional_to_a_step_and_keep_their_order(log, inner, outer):
    def step(x):
        x = counted(lambda x: tap(x + 1, "first"), tap(x, "start"), 5, inner)
        return counted(lambda x: tap(x + 1, "second"), x, 4, inner)

    fn = jaxtap.stream(lambda x: counted(step, x, 4, outer), log, where=["start", "first", "second"], buffer=3)
    assert conditionals(fn, 0.0) == 4  # One in the body of each loop, and one at the end.
    jax.jit(fn)(0.0)
    assert log.steps("intermediates", "first") == [(i, j) for i in range(4) for j in range(5)]
    assert_near(log.values("intermediates", "first"), np.array([9 * i + j + 1 for i in range(4) for j in range(5)]))
    assert_near(log.values("intermediates", "second"), np.array([9 * i + j + 6 for i in range(4) for j in range(4)]))
    assert_near(log.values("intermediates", "start"), np.array([0, 9, 18, 27]))


@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint, jax.jit], ids=["bare", "remat", "jit"])
@pytest.mark.parametrize("options", [{"every": 2}, {"when": lambda g, step: step[0] % 2 == 0}], ids=["every", "when"])
def test_a_gradient_outside_sends_the_chosen_steps_in_order(log, options, around):
    step = around(lambda x: tap(2 * tap(tap(x, "a") + 1, "b"), "c") / 4)
    fn = jax.grad(jaxtap.stream(lambda x: counted(step, x, 9), log, capture="adjoints", buffer=2, **options))
    assert_near(fn(0.0), 0.5**9)
    assert log.steps("adjoints", "a") == numbered([8, 6, 4, 2, 0])
    for path, first in {"a": 0.5, "b": 0.5, "c": 0.25}.items():
        assert_near(log.values("adjoints", path), first * 0.25 ** np.arange(5))


def over(axis, fn):
    spec = P(*(name if name == axis else None for name in ("rows", "columns")))
    return jax.shard_map(fn, in_specs=spec, out_specs=spec, axis_names={axis})


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("attribute", ["intermediates", "adjoints"])
def test_shard_maps_add_no_conditional_to_a_step(log, attribute, kind):
    inner = over("columns", lambda x: tap(x + x, "cell"))  # JAX cannot differentiate `2 * x` there.
    step = lambda x: tap(2 * over("rows", lambda x: inner(tap(x + x, "row")))(x), "whole") / 4
    loss = lambda x: (counted(step, x, 7) ** 2).sum() / 2
    fn = jax.grad(loss) if attribute == "adjoints" else loss
    fn = jaxtap.stream(fn, log, where=["cell", "row", "whole"], capture=attribute, every=2, buffer=3)
    grid = np.array([[1.0, 2], [3, 4]])
    with jax.set_mesh(make_mesh((2, 2), ("rows", "columns"), (kind,) * 2)):
        x = jax.device_put(grid, P("rows", "columns"))
        assert conditionals(fn, x) == 2  # One in the loop, and one after it.
        assert_near(jax.jit(fn)(x), 4**7 * (grid if attribute == "adjoints" else 15))
    for path, factor, shards in (("row", 2, 2), ("cell", 4, 4), ("whole", 8, 1)):
        steps = [0, 2, 4, 6] if attribute == "intermediates" else [6, 4, 2, 0]
        events = sorted(log.of(attribute, path), key=lambda event: list(event.shard.values()))
        assert [event.step for event in events] == numbered(steps) * shards
        for event in events:
            scale = factor * 2 ** event.step[0]
            block = grid[tuple(slice(index, index + 1) for index in event.shard.values())]
            assert_near(event.value, block * (scale if attribute == "intermediates" else 4**7 / scale))


@pytest.mark.parametrize("around", [lambda f: f, jax.sharding.auto_axes(out_sharding=P("rows"))], ids=["bare", "auto"])
def test_each_shard_keeps_its_own_events_while_they_wait(log, around):
    step = around(over("rows", lambda x: lax.cond(x.sum() % 3 == 0, lambda: tap(x, "y"), lambda: x) + 1))
    with jax.set_mesh(make_mesh((2, 1), ("rows", "columns"), (AxisType.Explicit,) * 2)):
        x = jax.device_put(np.array([[0.0], [101.0]]), P("rows"))
        jaxtap.stream(lambda x: counted(step, x, 7, "while"), log, where="y", buffer=2)(x)
    found = [[event.value.item() for event in log.of() if event.shard["rows"] == shard] for shard in range(2)]
    assert found == [[0, 3, 6], [102, 105]]


def test_a_streamed_while_loop_has_its_second_derivative(log):
    fn = lambda x: counted(lambda x: tap(x * x, "y"), x, 2, "while") ** 2
    assert_near(jax.jacfwd(jax.jacfwd(jaxtap.stream(fn, log, where="y", capture="intermediates")))(0.5), 56 * 0.5**6)
    assert_near(log.values(), np.array([0.25, 0.0625]))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_shard_map_may_leave_two_axes_unmapped(kind):
    mesh, stage = make_mesh((2, 2, 1), ("stage", "data", "model"), (kind,) * 3), jax.sharding.PartitionSpec("stage")
    fn = jax.shard_map(lambda x: jaxtap.tap(2 * x, "y"), in_specs=stage, out_specs=stage, axis_names={"stage"})
    events, x = [], np.arange(8.0).reshape(2, 4)
    with jax.set_mesh(mesh):
        jax.jit(jaxtap.stream(fn, events.append))(jax.device_put(x, jax.sharding.PartitionSpec("stage", "data")))
    jax.effects_barrier()
    assert sorted((event.shard["stage"], event.value.tolist()) for event in events) == [
        (0, [[0, 2, 4, 6]]),
        (1, [[8, 10, 12, 14]]),
    ]


def test_a_value_that_an_outer_vmap_does_not_batch_gains_no_axis():
    events = []
    jax.vmap(jaxtap.stream(lambda x, w: x * tap(w, "w"), events.append), (0, None))(XS, V)
    jax.effects_barrier()
    assert_close([event.value for event in events], [V])


def test_options_that_cannot_be_served_are_refused():
    with pytest.raises(ValueError, match="no kind of event"):
        jaxtap.stream(jnp.sin, capture="ran")
    growing = lambda x: lax.while_loop(lambda x: x.sum() < 1, jnp.exp, x)
    with pytest.raises(ValueError, match="Give a smaller one"):
        jax.eval_shape(jaxtap.stream(growing, buffer=2**30), V)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_value_is_streamed_without_a_warning_from_xla(log, capfd, kind):
    x = jax.device_put(XS, NamedSharding(make_mesh((2,), ("data",), (kind,)), P("data")))
    jax.jit(jaxtap.stream(lambda x: counted(lambda x: tap(2 * x, "y"), x, 2), log, where="y"))(x)
    assert_near(log.values(), np.stack([2 * XS, 4 * XS]))
    assert capfd.readouterr().err == ""


def test_adjoints_do_not_wait_for_a_later_step_of_the_callers_scan(log):
    gradient = jax.grad(jaxtap.stream(lambda x: counted(lambda x: tap(x, "y"), x, 2) ** 2, log, capture="adjoints"))
    counted(lambda x: gradient(gradient(x)), 1.0, 2)
    assert_near(np.sort(log.values("adjoints").reshape(2, 4)), np.array([[2.0, 2, 4, 4], [8, 8, 16, 16]]))


def test_one_listener_may_serve_a_gradient_outside_and_one_inside(log):
    fn = lambda x: counted(lambda x: 2 * tap(x, "y"), x, 2)
    jax.grad(jaxtap.stream(fn, log, capture="adjoints"))(1.0)
    jaxtap.stream(jax.grad(fn), log, capture="adjoints")(1.0)
    assert_near(log.values("adjoints"), np.array([2.0, 4.0, 2.0, 4.0]))


def test_every_holds_for_adjoints_when_the_lanes_take_different_branches(log):
    fn = lambda x: lax.cond(x > 0, lambda: counted(lambda x: tap(2 * x, "y"), x, 4), lambda: x)
    jax.vmap(jax.grad(jaxtap.stream(fn, log, capture="adjoints", every=2)))(jnp.array([1.0, -1.0]))
    assert log.steps("adjoints") == numbered([2, 0])


def test_an_adjoint_that_is_on_one_device_is_streamed_outside_jit(log):
    x = jax.device_put(XS, NamedSharding(make_mesh((2,), ("data",), (AxisType.Auto,)), P("data")))
    jax.grad(jaxtap.stream(lambda x: tap(x, "y").mean(), log))(x)
    assert_near(log.values("adjoints"), np.full((1, 4), 0.25))


@pytest.mark.parametrize("loop", [None, "scan"])
def test_a_branch_under_a_vmap_over_an_explicit_axis(log, loop):
    branch = lambda x: lax.cond(x > 0, lambda: tap(2 * x, "y"), lambda: x)
    fn = jaxtap.stream(lambda x: counted(branch, x, 1, loop) if loop else branch(x), log, where="y")
    with jax.set_mesh(make_mesh((2,), ("data",), (AxisType.Explicit,))):
        jax.jit(jax.vmap(fn))(jax.device_put(XS, P("data")))
    assert_near(log.values(), np.maximum(2 * XS, 0)[None])


def test_an_adjoint_says_which_lanes_ran_it_when_both_branches_have_a_site(log):
    step = lambda x: lax.cond(x > 0, lambda: tap(2 * x, "up"), lambda: tap(3 * x, "down"))
    fn = jaxtap.stream(lambda x: counted(step, x, 2), log, where=["up", "down"], capture="adjoints")
    jax.vmap(jax.grad(fn))(jnp.array([1.0, -1.0]))
    for path, ran, rows in (("up", [True, False], [[1.0, 0], [2, 0]]), ("down", [False, True], [[0, 1.0], [0, 3]])):
        assert [(event.step, event.ran.tolist()) for event in log.of("adjoints", path)] == [((1,), ran), ((0,), ran)]
        assert_near(log.values("adjoints", path), np.array(rows))


def test_a_pullback_sends_no_forward_event_again():
    @jax.named_scope("square")
    def square(x):
        return tap(3 * x, "tripled") ** 2

    events = []
    streamed = jaxtap.stream(lambda x: square(x).sum(), events.append, where="tripled")
    grad = jax.grad(jaxtap.patch(streamed, backward={"square": lambda call, g: call.pullback(2 * g)}))(
        jnp.array(ONE_TWO)
    )
    jax.effects_barrier()
    assert grad.tolist() == (36 * ONE_TWO).tolist()
    assert [(event.kind, event.value.tolist()) for event in events] == [
        ("intermediates", [3, 6]),
        ("adjoints", [12, 24]),
    ]


def test_a_gradient_outside_a_stream_sends_adjoints_from_under_a_jvp_inside():
    def loss(x):
        return jax.jvp(lambda x: tap(x * x, "square") ** 2, (x,), (x,))[0].sum()

    events = []
    jax.grad(jaxtap.stream(loss, events.append, capture="adjoints"))(jnp.array(ONE_TWO))
    jax.effects_barrier()
    assert [event.value.tolist() for event in events] == [[2, 8]]


def test_a_stream_warns_of_an_adjoint_that_several_backward_passes_reach():
    def pulled_back_twice(x):
        pullback = jax.vjp(lambda x: tap(x * x, "square"), x)[1]
        return pullback(1.0), pullback(5.0)

    with pytest.warns(jaxtap.JaxtapWarning, match="'square': several backward passes"):
        jaxtap.stream(pulled_back_twice, lambda event: None)(2.0)


def test_values_that_are_offloaded_to_the_host():
    def step(x, _=None):
        jaxtap.tap(jax.device_put(x, jax.memory.Space.Host), "offloaded")
        return x + 1, None

    def run(x):
        return jax.lax.scan(step, step(x)[0], length=3)[0]

    events = []
    jax.jit(jaxtap.stream(run, events.append, where="offloaded*", buffer=2))(jnp.zeros(2))
    jax.effects_barrier()
    assert sorted(event.value.tolist() for event in events) == [[n, n] for n in range(4)]
