"""`scan`, `while_loop`, `fori_loop`, `cond` and `switch`: rows, masks, counts and the structure of carries."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import XS, W, X, assert_close, assert_taps, energy, layer, scoped, zeros_added

import jaxtap
from jaxtap import tap

gradients = pytest.mark.parametrize(
    "gradient",
    [jaxtap.grad_with_taps, lambda f, **options: jaxtap.transform(jax.grad(f), **options)],
    ids=["gradient_call", "inner_grad"],
)
batchings = pytest.mark.parametrize(
    "batch",
    [
        lambda f, **options: jax.vmap(jaxtap.transform(f, **options)),
        lambda f, **options: jaxtap.transform(jax.vmap(f), **options),
    ],
    ids=["outside", "inside"],
)


def listed(mapping):
    return jax.tree.map(lambda leaf: leaf.tolist(), dict(mapping))


def grow(x):
    return lax.while_loop(lambda x: x < 10, scoped("triple", lambda x: 3 * x), x)


@gradients
@pytest.mark.parametrize(("reverse", "unroll"), [(False, 1), (True, 1), (True, 3), (False, True)])
def test_row_i_belongs_to_xs_i(gradient, reverse, unroll):
    def loss(w):
        def body(h, x):
            y = layer(w, h + x)
            return 2 * y, energy(y)

        h, ys = lax.scan(body, X, XS, reverse=reverse, unroll=unroll)
        return energy(h) + ys.sum()

    order = slice(None, None, -1 if reverse else 1)

    def probed(probe):
        h, total = X, 0
        for x in XS[order]:
            y = probe("layer", jnp.tanh((h + x) @ W))
            h, total = probe("scan", 2 * y), total + energy(y)
        return energy(h) + total

    values, adjoints = jax.tree.map(lambda rows: rows[order], zeros_added(probed))
    grad, taps = jax.jit(gradient(loss))(W)
    assert_close((taps.intermediates["layer"], taps.carries["scan"]), (values["layer"], values["scan"]))
    assert_close((taps.adjoints["layer"], taps.carry_adjoints["scan"]), (adjoints["layer"], adjoints["scan"]), 1e-4)
    assert_close(grad, jax.grad(loss)(W), 1e-4)


@gradients
def test_a_carry_adjoint_leaves_out_the_same_value_returned_as_an_output(gradient):
    loss = lambda x: (lambda last, ys: last + 10 * ys.sum())(*lax.scan(lambda c, _: (2 * c,) * 2, x, length=3))
    assert gradient(loss)(1.0)[1].carry_adjoints["scan"].tolist() == [64, 22, 1]


@gradients
def test_nested_scans_add_axes_outermost_first(gradient):
    def loss(w):
        inner = lambda h, x: (layer(w, h + x), None)
        return energy(lax.scan(lambda h, xs: lax.scan(inner, h, xs, reverse=True), X[0], XS)[0])

    def probed(probe):
        h = X[0]
        for x in XS[:, ::-1].reshape(8, 3):
            h = probe("layer", jnp.tanh((h + x) @ W))
        return energy(h)

    _, taps = jax.jit(gradient(loss))(W)
    assert_taps(taps, jax.tree.map(lambda rows: rows.reshape(4, 2, 3)[:, ::-1], zeros_added(probed)))
    assert sorted(leaf.shape for leaf in taps.carries.values()) == [(4, 2, 3), (4, 3)]


@pytest.mark.parametrize("gradient", [jaxtap.grad_with_taps, lambda f: jaxtap.transform(jax.grad(f))])
@pytest.mark.filterwarnings("ignore::jaxtap.JaxtapWarning")
def test_a_loop_invariant_value_has_a_row_and_an_adjoint_for_each_step(gradient):
    loss = lambda w: lax.scan(lambda c, x: (c + x * tap(jnp.sin(w), "fixed"), None), 0.0, jnp.arange(3.0))[0]
    assert_taps(gradient(loss)(1.0)[1], ({"fixed": np.full(3, np.sin(1))}, {"fixed": np.arange(3)}))


@pytest.mark.parametrize("length", [0, 1])
def test_very_short_scans_keep_their_axis(length):
    _, taps = jaxtap.grad_with_taps(lambda x: lax.scan(lambda h, _: (layer(W, h), None), x, length=length)[0].sum())(X)
    assert_close(taps.adjoints["layer"], np.ones((length, 2, 3)))
    assert taps.carries["scan"].shape == (length, 2, 3)


State = collections.namedtuple("State", ["z", "a"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    z: object
    a: object


@pytest.mark.parametrize("loop", ["scan", "fori", "dynamic_fori", "while"])
@pytest.mark.parametrize(
    "build",
    [
        lambda a, b: a,
        lambda a, b: (a,),
        lambda a, b: (a, b),
        lambda a, b: {"z": a, "a": b},
        lambda a, b: {"deep": ({"it's": a}, None, (b,))},
        lambda a, b: {3: a, 7: b},
    ],
    ids=["bare", "single", "tuple", "dict", "nested", "integer_keys"],
)
def test_a_carry_has_the_users_structure_without_counters(loop, build):
    double = lambda carry: jax.tree.map(lambda leaf: 2 * leaf, carry)

    def run(carry, n):
        if loop == "scan":
            return lax.scan(lambda c, _: (double(c), None), carry, length=2)[0]
        if loop == "while":
            return lax.while_loop(lambda c: sum(jax.tree.leaves(c)) < 4 * sum(jax.tree.leaves(carry)), double, carry)
        return lax.fori_loop(0, 2 if loop == "fori" else n, lambda _, c: double(c), carry)

    _, taps = jax.jit(jaxtap.transform(run, max_steps=2))(build(1.0, 5), 2)
    path = "scan" if loop in ("scan", "fori") else "while"
    assert_close(dict(taps.carries), {path: build(np.array([2, 4]), np.array([10, 20]))})


def test_a_list_in_a_carry_comes_back_as_a_tuple():
    _, taps = jaxtap.transform(lambda c: lax.scan(lambda c, _: ([c[0] + 1, [2 * c[1][0]]], None), c, length=2))(
        [1, [5]]
    )
    assert listed(taps.carries) == {"scan": ([2, 3], ([10, 20],))}


@pytest.mark.parametrize("container", [State, Box])
def test_fields_of_a_carry_keep_their_names(container):
    step = lambda c, _: (container(z=c.z + 1, a=c.a * 2), None)
    found = jaxtap.transform(lambda c: lax.scan(step, c, length=2)[0])(container(z=0.0, a=3.0))[1].carries["scan"]
    fields = found if isinstance(found, dict) else {"z": found.z, "a": found.a}
    assert listed(fields) == {"z": [1, 2], "a": [6, 12]}


@pytest.mark.parametrize("loop", ["scan", "while", "fori"])
@pytest.mark.parametrize("constant", [0, 1, 2])
def test_an_unchanged_leaf_shifts_no_other(loop, constant):
    step = lambda c: tuple(leaf if i == constant else leaf + 1 for i, leaf in enumerate(c))
    run = {
        "scan": lambda c: lax.scan(lambda c, _: (step(c), None), c, length=2)[0],
        "fori": lambda c: lax.fori_loop(0, 2, lambda _, c: step(c), c),
        "while": lambda c: lax.while_loop(lambda c: sum(c) < 64, step, c),
    }[loop]
    [found] = jax.jit(jaxtap.transform(run, max_steps=2))((10.0, 20.0, 30.0))[1].carries.values()
    for i in {0, 1, 2} - {constant}:
        assert found[i].tolist() == [10 * i + 11, 10 * i + 12]


def test_swapped_leaves_are_not_constants():
    _, taps = jaxtap.transform(lambda c: lax.scan(lambda c, _: (c[::-1], None), c, length=2))((1.0, 2.0))
    assert listed(taps.carries) == {"scan": ([2, 1], [1, 2])}


def test_integer_leaves_of_a_carry_have_no_adjoint():
    step = lambda c, _: ({"n": c["n"] + 1, "x": 3 * c["x"]}, None)
    _, taps = jaxtap.grad_with_taps(lambda x: lax.scan(step, {"n": 0, "x": x}, length=2)[0]["x"])(1.0)
    assert listed(taps.carry_adjoints) == {"scan": {"n": None, "x": [3, 1]}}


@pytest.mark.parametrize(
    ("start", "rows", "count"),
    [(1.0, [3, 9, 27], 3), (4.0, [12, 0, 0], 1), (10.0, [0, 0, 0], 0), (0.25, [0.75, 2.25, 6.75], 4)],
)
def test_a_while_loop_keeps_its_first_rows_and_its_true_count(start, rows, count):
    y, taps = jax.jit(jaxtap.transform(grow, max_steps=3))(start)
    assert y == start * 3**count
    assert taps.intermediates["triple"].tolist() == taps.carries["while"].tolist() == rows
    assert taps.ran["triple"].tolist() == taps.ran["while"].tolist() == [row > 0 for row in rows]
    assert listed(taps.trip_counts) == {"while": count}


def test_rows_that_did_not_run_hold_zeros_after_reducing():
    _, taps = jaxtap.transform(grow, max_steps=3, reduce=lambda x: x + 1)(4.0)
    assert taps.intermediates["triple"].tolist() == [13, 0, 0]


def test_without_max_steps_a_while_loops_sites_are_skipped_and_it_is_still_counted():
    with pytest.warns(jaxtap.JaxtapWarning, match="max_steps") as warned:
        y, taps = jaxtap.transform(lambda x: tap(grow(x), "end"))(1.0)
    assert (y, len(warned), listed(taps.intermediates), taps.trip_counts["while"]) == (27, 1, {"end": 27}, 3)
    assert "max_steps" in taps.skipped["triple"]["intermediates"]
    assert "max_steps" in taps.skipped["while"]["carries"]


def test_a_site_in_a_loops_predicate_is_skipped_with_a_warning():
    fn = lambda x: lax.while_loop(lambda x: tap(x * 2, "test") < 10, lambda x: x * 3, x)
    with pytest.warns(jaxtap.JaxtapWarning, match="test"):
        y, taps = jaxtap.transform(fn, max_steps=3)(1.0)
    assert y == 9
    assert "intermediates" in taps.skipped["test"]


@batchings
def test_each_lane_of_a_batched_while_loop_has_its_own_rows(batch):
    y, taps = jax.jit(batch(grow, max_steps=2))(jnp.array([1.0, 4, 10]))
    assert y.tolist() == [27, 12, 10]
    assert taps.intermediates["triple"].tolist() == taps.carries["while"].tolist() == [[3, 9], [12, 0], [0, 0]]
    assert taps.ran["triple"].tolist() == [[True, True], [True, False], [False, False]]
    assert taps.trip_counts["while"].tolist() == [3, 1, 0]


def test_a_tag_in_a_while_loop_under_two_vmaps():
    fn = lambda x: lax.while_loop(lambda x: x < 10, lambda x: tap(3 * x, "triple"), x)
    _, taps = jaxtap.transform(jax.vmap(jax.vmap(fn), 1), where="triple", max_steps=2)(jnp.array([[1.0, 4, 10]]))
    assert taps.intermediates["triple"].tolist() == [[[3, 9]], [[12, 0]], [[0, 0]]]
    assert taps.ran["triple"].tolist() == [[[True, True]], [[True, False]], [[False, False]]]


def test_a_while_loop_in_a_scan_is_counted_at_each_step():
    _, taps = jaxtap.transform(lambda xs: lax.map(grow, xs), where=["while", "triple"], max_steps=2)(
        jnp.array([1.0, 4])
    )
    assert (taps.trip_counts["while"].tolist(), taps.intermediates["triple"].tolist()) == ([3, 1], [[3, 9], [12, 0]])


def test_nested_while_loops_mask_both_axes():
    fn = lambda x: lax.while_loop(lambda c: c < 5, lambda c: c + 0 * grow(c) + 3, x)
    _, taps = jaxtap.transform(fn, where="triple", max_steps=3)(1.0)
    assert taps.intermediates["triple"].tolist() == [[3, 9, 27], [12, 0, 0], [0, 0, 0]]
    assert taps.ran["triple"].tolist() == (taps.intermediates["triple"] > 0).tolist()


def test_forward_mode_passes_through_a_captured_while_loop():
    tangent = jax.jvp(lambda x: jaxtap.transform(grow, max_steps=4)(x)[1].intermediates["triple"], (1.0,), (1.0,))[1]
    assert tangent.tolist() == [3, 9, 27, 0]


def test_a_while_loop_over_a_stopped_gradient_does_not_block_the_rest():
    loss = lambda x: tap(x, "x") * tap(grow(lax.stop_gradient(x)), "grown")
    with pytest.warns(jaxtap.JaxtapWarning, match="while"):
        grad, taps = jaxtap.grad_with_taps(loss, max_steps=3, capture=("intermediates", "adjoints"))(2.0)
    assert (grad, taps.adjoints["x"], taps.adjoints["grown"]) == (18, 18, 2)
    assert taps.intermediates["triple"].tolist() == [6, 18, 0]
    assert "while" in taps.skipped["triple"]["adjoints"]


def pick(index, x):
    return lax.switch(
        index, [scoped("sine", jnp.sin), lambda x: x, lambda x: tap(jnp.stack([x, 2 * x]), "wide").sum()], x
    )


@gradients
@pytest.mark.parametrize(("index", "sine", "wide"), [(0, True, False), (1, False, False), (7, False, True)])
def test_switch_fills_only_the_branch_that_ran(gradient, index, sine, wide):
    _, taps = jax.jit(gradient(lambda x, i: 5 * pick(i, x)))(1.0, index)
    assert listed(taps.ran) == {"sine": sine, "wide": wide}
    values = {"sine": sine * np.sin(1), "wide": wide * np.array([1, 2])}
    assert_taps(taps, (values, {"sine": sine * 5, "wide": wide * np.array([5, 5])}))


def test_sites_of_one_name_in_two_branches_are_numbered():
    fn = lambda x: lax.cond(x > 0, lambda x: tap(2 * x, "y"), lambda x: tap(3 * x, "y"), x)
    _, taps = jaxtap.transform(fn)(1.0)
    assert sorted(taps.ran) == ["y#0", "y#1"]
    assert sorted((bool(taps.ran[p]), float(taps.intermediates[p])) for p in taps.ran) == [(False, 0), (True, 2)]


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("name", [scoped("root", jnp.sqrt), lambda x: tap(jnp.sqrt(x), "root")], ids=["scope", "tag"])
def test_each_lane_of_a_batched_cond_has_its_own_mask(inside, name):
    fn = lambda x: 3 * lax.cond(x > 0, name, lambda x: x, x)
    if inside:
        _, taps = jaxtap.transform(jax.vmap(jax.grad(fn)))(jnp.array([4.0, -1]))
    else:
        _, taps = jax.vmap(jaxtap.grad_with_taps(fn))(jnp.array([4.0, -1]))
    found = listed(taps.ran), listed(taps.intermediates), listed(taps.adjoints)
    assert found == ({"root": [True, False]}, {"root": [2, 0]}, {"root": [3, 0]})


@gradients
def test_a_scan_in_a_branch_in_a_scan(gradient):
    def inner(x):
        return lax.scan(lambda c, _: (scoped("double", lambda c: 2 * c)(c), None), x, length=2)[0]

    loss = lambda xs: lax.map(lambda x: lax.cond(x > 0, inner, lambda x: x, x), xs).sum()
    _, taps = gradient(loss, where="double")(jnp.array([1.0, -1, 3]))
    assert_taps(taps, ({"double": np.array([[2, 4], [0, 0], [6, 12]])}, {"double": np.array([[2, 1], [0, 0], [2, 1]])}))
    assert taps.intermediates["double"][taps.ran["double"]].ravel().tolist() == [2, 4, 6, 12]


def test_a_branch_for_another_platform_did_not_run():
    fn = lambda x: lax.platform_dependent(x, tpu=lambda x: tap(x + 1, "tpu"), default=lambda x: tap(x + 2, "other"))
    y, taps = jax.jit(jaxtap.transform(fn))(1.0)
    assert (y, listed(taps.ran), taps.intermediates["other"]) == (3, {"tpu": False, "other": True}, 3)


def test_one_value_at_two_leaves_of_a_carry_has_two_adjoints():
    def loss(x):
        first, second = lax.scan(lambda c, _: ((2 * c[0],) * 2, None), (x, x), length=2)[0]
        return first + 10 * second

    assert listed(jaxtap.grad_with_taps(loss)(1.0)[1].carry_adjoints) == {"scan": ([22, 1], [0, 10])}


def test_two_scans_of_one_body_keep_their_adjoints_apart():
    body = lambda c, _: (tap(2 * c, "doubled"), None)
    loss = lambda x: lax.scan(body, lax.scan(body, x, length=2)[0], length=2)[0]
    _, taps = jaxtap.transform(jax.grad(loss), where="doubled")(1.0)
    assert listed(taps.adjoints) == {"doubled#0": [8, 4], "doubled#1": [2, 1]}


@jax.tree_util.register_pytree_with_keys_class
class Particle:
    def __init__(self, position, speed):
        self.position, self.speed = position, speed

    def tree_flatten_with_keys(self):
        return [("position", self.position), ("speed", self.speed)], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_a_carry_whose_keys_are_plain_strings_is_a_flat_tuple():
    move = lambda _, particle: Particle(particle.position + particle.speed, 2 * particle.speed)
    _, taps = jaxtap.transform(lambda speed: lax.fori_loop(0, 2, move, Particle(0.0, speed)).position)(1.0)
    assert listed(taps.carries) == {"scan": ([1, 3], [2, 4])}


def nested_counting(x):
    count_three = lambda start: lax.while_loop(lambda n: n < start + 3, lambda n: n + 1, start)
    return lax.while_loop(lambda n: n < 20, jax.named_scope("inner")(count_three), x)


def test_a_trip_count_that_was_asked_for_and_cannot_be_kept_gets_a_warning():
    with pytest.warns(jaxtap.JaxtapWarning, match="'inner/while'.*max_steps"):
        _, taps = jaxtap.transform(nested_counting, capture="trip_counts")(0)
    assert dict(taps.trip_counts) == {"while": 7}
    assert list(taps.skipped["inner/while"]) == ["trip_counts"]


def test_a_mask_that_was_asked_for_and_cannot_be_kept_gets_a_warning():
    with pytest.warns(jaxtap.JaxtapWarning, match="'inner'.*max_steps"):
        _, taps = jaxtap.transform(nested_counting, capture="ran")(0)
    assert list(taps.skipped["inner"]) == ["ran"]


@pytest.mark.parametrize(("where", "capture"), [("inner", "ran"), ("inner/while", "trip_counts")])
def test_an_entry_whose_masks_or_counts_are_all_skipped_is_an_error(where, capture):
    with pytest.raises(ValueError, match=r"Nothing can be captured(?s:.*)max_steps"):
        jaxtap.transform(nested_counting, where=where, capture=capture)(0)


def test_a_site_that_always_runs_lacks_no_mask():
    def with_unused_scope(x):
        scoped("unused", jnp.sin)(x)
        return lax.cond(x > 0, lambda: tap(x, "chosen"), lambda: x)

    _, taps = jaxtap.transform(with_unused_scope, capture="ran")(jnp.float32(1))
    assert (dict(taps.ran), dict(taps.skipped)) == ({"chosen": True}, {})


def test_a_carry_with_many_constants_is_still_a_tuple():
    def loop(x):
        return jax.lax.scan(lambda c, _: ((*c[:6], c[6] * c[0]), None), (x,) * 7, length=2)[0]

    *constants, changing = jaxtap.transform(loop)(jnp.float32(2))[1].carries["scan"]
    assert (constants, changing.tolist()) == ([None] * 6, [4, 8])


def test_a_batched_carry_keeps_its_structure():
    fn = lambda x: jax.lax.fori_loop(0, 2, lambda _, c: {"a": 2 * c["a"], "b": c["b"] + 1}, {"a": x, "b": x})
    _, taps = jaxtap.transform(jax.vmap(fn))(jnp.array([1.0, 3]))
    assert_close(taps.carries["scan"], {"a": np.array([[2, 4], [6, 12]]), "b": np.array([[2, 3], [4, 5]])})


@pytest.mark.parametrize("name", [jax.named_scope("test")(jnp.abs), lambda x: tap(x, "test")], ids=["scope", "tag"])
@pytest.mark.parametrize("outer", [jax.vmap, lambda f: lambda x: jax.jvp(f, (x[0],), (x[0],))], ids=["vmap", "jvp"])
def test_a_site_in_a_loops_condition_is_reported_once_below_a_transformation(outer, name):
    fn = outer(lambda x: jax.lax.while_loop(lambda x: name(x) < 5, lambda x: 2 * x, x))
    with pytest.warns(jaxtap.JaxtapWarning, match="'test': it is in the condition"):
        assert list(jaxtap.transform(fn, max_steps=3)(jnp.ones(2))[1].skipped) == ["test"]
