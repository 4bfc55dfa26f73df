"""`jaxtap.compare` of two `Taps`. Each test puts a fault in a known place, which must be the first difference."""

import pathlib
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from handmade import taps_of

import jaxtap
from jaxtap import tap

X = np.array([0.5, -1.0], np.float32)
ONES = np.ones(4, np.float32)


def spoiled(at, factor=2.0):
    return np.where(np.arange(4) == at, factor, 1).astype(np.float32)


def scale_gradient(x, factor):
    return jax.lax.stop_gradient(x) + factor * (x - jax.lax.stop_gradient(x))


def layer(h, factors):
    h = scale_gradient(tap(jnp.sin(h), "first"), factors[1])
    return tap(h * factors[0], "second"), None


def stack(x, forward=ONES, backward=ONES, body=layer, reverse=False):
    return 1e-12 * jax.lax.scan(body, tap(x, "embed"), (forward, backward), reverse=reverse)[0].sum()


def places(comparison):
    return [(each.attribute, each.path, each.row) for each in comparison.differences]


@pytest.mark.parametrize(
    "options", [{}, {"reverse": True}, {"body": jax.checkpoint(layer)}], ids=["plain", "reverse", "remat"]
)
def test_a_loop_goes_row_by_row_and_then_back(options, tmp_path):
    tapped = jaxtap.grad_with_taps(lambda *args: stack(*args, **options), where=["embed", "first", "second"])
    run = jax.jit(lambda forward, backward: tapped(X, forward, backward)[1])
    rows = [3, 2, 1, 0] if "reverse" in options else [0, 1, 2, 3]
    forward = [("intermediates", name, (row,)) for row in rows for name in ("first", "second")]
    backward = [("adjoints", name, row) for _, name, row in reversed(forward)] + [("adjoints", "embed", ())]
    good = run(ONES, ONES)
    assert jaxtap.compare(good, good).differences == []
    assert places(jaxtap.compare(run(spoiled(rows[2]), ONES), good)) == forward[5:] + backward[2:]
    jaxtap.save(tmp_path / "bad", run(ONES, spoiled(rows[2], -1)))
    comparison = jaxtap.compare(jaxtap.load(tmp_path / "bad"), jax.tree.map(np.asarray, good))
    assert (places(comparison), comparison.first_mismatch) == (backward[3:], "first")
    first = comparison.differences[0]
    assert (first.relative, first.max_error) == pytest.approx(
        (2, 2 * float(abs(good.adjoints["first"][rows[2]]).max())), 1e-5, 0
    )
    assert str(comparison).endswith(f"First mismatch: first, in adjoints, at row {rows[2]}")


@pytest.mark.parametrize("inside", [True, False])
def test_a_loop_over_training_steps_goes_step_by_step(inside):
    def train(backward, wrap=lambda step: lambda *args: (step(*args), None)):
        step = wrap(lambda x, factors: x - 1e12 * jax.grad(stack)(x, ONES, factors))
        return jax.lax.scan(step, X, jnp.stack([ONES, backward, ONES]))[1]

    capture = lambda fn: jaxtap.transform(fn, where=["first", "second"])
    run = jax.jit(lambda backward: capture(train)(backward)[1] if inside else train(backward, capture))
    found = places(jaxtap.compare(run(spoiled(2)), run(ONES)))
    assert found[0] == ("adjoints", "first", (1, 2))
    assert ("intermediates", "first", (2, 0)) in found


def test_examples_go_through_a_loop_together():
    def batch(forward):
        return jax.vmap(lambda factors: stack(X, factors))(forward)

    run = jax.jit(lambda forward: jaxtap.transform(batch, where="second")(jnp.stack(forward))[1])
    found = places(jaxtap.compare(run([spoiled(3), spoiled(2)]), run([ONES, ONES])))
    assert [row for _, _, row in found] == [(1, 2), (0, 3), (1, 3)]


@pytest.mark.parametrize("swap", [False, True])
def test_a_gradient_that_is_cut_off_is_found_at_the_cut(swap):
    def residual(x, cut):
        x = tap(x, "trunk")
        return (x + cut(tap(2 * tap(jnp.sin(x), "up"), "down"))).sum()

    runs = [jaxtap.grad_with_taps(residual)(X, cut)[1] for cut in (jax.lax.stop_gradient, lambda x: x)]
    comparison = jaxtap.compare(*(runs[::-1] if swap else runs))
    assert [path for _, path, _ in places(comparison)] == ["down", "up", "trunk"]


def test_a_value_in_a_backward_rule_belongs_to_the_backward_pass():
    @jax.custom_vjp
    def twice(x):
        return 2 * x

    twice.defvjp(lambda x: (2 * x, None), lambda _, g: (tap(2 * g, "in_rule"),))
    loss = lambda x, factor: scale_gradient(tap(twice(tap(x, "before")), "after"), factor).sum()
    run = lambda factor: jaxtap.grad_with_taps(loss)(X, factor)[1]
    assert [path for _, path, _ in places(jaxtap.compare(run(2.0), run(1.0)))] == ["after", "in_rule", "before"]


def test_masks_and_trip_counts_take_their_turn():
    def grow(limit):
        return tap(jax.lax.while_loop(lambda x: x < limit, lambda x: 2 * x, 1.0), "result")

    run = jax.jit(lambda limit: jaxtap.transform(grow, max_steps=3)(limit)[1])
    assert places(jaxtap.compare(run(8.0), run(4.0))) == [
        ("ran", "while", (2,)),
        ("carries", "while", (2,)),
        ("trip_counts", "while", ()),
        ("intermediates", "result", ()),
    ]


def test_taps_of_the_first_release_go_forward_and_then_back():
    taps = pickle.loads((pathlib.Path(__file__).parent / "data" / "taps_0.1.pickle").read_bytes())
    comparison = jaxtap.compare(taps, jax.tree.map(np.negative, taps))
    rows = [(attribute, row) for attribute, path, (*row,) in places(comparison) if path == "twice"]
    assert rows == [("intermediates", [0]), ("intermediates", [1]), ("adjoints", [1]), ("adjoints", [0])]
    assert "Not compared: what `taps.skipped` lists for 'while'." in str(comparison)


class Original(nn.Module):
    factor: float = 1.0

    @nn.compact
    def __call__(self, x):
        return self.factor * nn.LayerNorm(use_bias=False, use_scale=False, name="norm")(x)


class Port(Original):
    pass


def test_the_outermost_modules_may_have_other_names():
    def run(model):
        loss = jax.named_scope("loss")(lambda x: model.apply({}, x) + model.apply({}, 2 * x))
        return jaxtap.transform(loss, capture=["inputs", "intermediates"])(X)[1]

    assert jaxtap.compare(run(Port()), run(Original()))
    assert jaxtap.compare(run(Port(2.0)), run(Original())).first_mismatch == "loss/Port#0"


def test_an_input_comes_before_the_sites_within():
    run = lambda x: jaxtap.transform(Original().apply, capture=["inputs", "intermediates"])({}, x)[1]
    assert places(jaxtap.compare(run(X), run(-X)))[:2] == [("inputs", "Original", ()), ("inputs", "Original/norm", ())]


def test_other_names_need_rename():
    found, reference = (jaxtap.transform(tap)(X, name)[1] for name in ("ours", "theirs"))
    assert [each.path for each in jaxtap.compare(found, reference).differences] == ["ours", "theirs"]
    assert jaxtap.compare(found, reference, rename={"theirs": "ours"})


def test_what_only_one_side_has_never_passes():
    whole = taps_of(intermediates={"a": X}, adjoints={"a": X})
    part = taps_of(intermediates={"a": X}, skipped=[("a", "adjoints", "it is frozen")])
    problems = lambda *runs: [(each.attribute, each.problem) for each in jaxtap.compare(*runs).differences]
    assert problems(whole, part) == [("adjoints", "skipped in the reference")]
    assert problems(part, whole) == [("adjoints", "skipped in found")]
    assert problems(taps_of(intermediates={"a": X}), whole) == [("adjoints", "only in the reference")]
    assert problems(whole, taps_of(intermediates={"a": X}, adjoints={"a": X[:1]})) == [
        ("adjoints", "shape (2,) against (1,)")
    ]


@pytest.mark.parametrize(
    ("found", "reference", "rows"),
    [
        ([[1e4, 1e-6]], [[1e4, 0]], []),  # Rounding.
        ([[1e4, 0.01]], [[1e4, 0]], [0]),  # It would not pass without the large element either.
        ([[1, 1], [-1e-30, 1e-30]], [[1, 1], [1e-30, 1e-30]], [1]),  # A gradient that has all but vanished.
        ([[-1e9, 1.01]], [[-1e9, 1]], [0]),  # Masked logits.
        ([[0, 1e-30]], [[0, 0]], [0]),
        ([[1, 1], [np.nan, 1]], [[1, 1], [np.nan, 1]], [1]),
    ],
)
def test_the_default_tolerance_scales_with_each_row(found, reference, rows):
    runs = [taps_of(adjoints={"a": np.float32(each)}, own=1, reduced=False) for each in (found, reference)]
    assert [row for _, _, (row,) in places(jaxtap.compare(*runs))] == rows
    assert [row for _, _, (row,) in places(jaxtap.compare(*(run.adjoints for run in runs)))] == rows


HANDLINGS = {
    "as_they_are": lambda values: values,
    "fetched": jax.device_get,
    "through_jit": jax.jit(lambda values: values),
    "pickled": lambda values: pickle.loads(pickle.dumps(values)),
}


@pytest.mark.parametrize("handled", HANDLINGS.values(), ids=HANDLINGS)
def test_two_attributes_are_compared_row_by_row_as_two_captures_are(handled):
    def vanishing(x, sign):
        step = lambda h, factor: (tap(scale_gradient(h, factor), "h") / 2, None)
        return jax.lax.scan(step, x, jnp.ones(30).at[3].set(sign))[0].sum()

    found, reference = (jaxtap.grad_with_taps(vanishing, where="h")(X, sign)[1].adjoints for sign in (-1, 1))
    assert jaxtap.compare(handled(reference), reference)
    assert places(jaxtap.compare(handled(found), handled(reference))) == [("adjoints", "h", (i,)) for i in (2, 1, 0)]
    by_hand = {"h": np.outer(0.5 ** np.arange(30, 0, -1), [1, 1])}
    assert jaxtap.compare(handled(reference), by_hand)
    assert jaxtap.compare(by_hand, handled(reference))
    assert not jaxtap.compare(handled(found), by_hand)
    assert not jaxtap.compare(by_hand, handled(found))


def test_an_attribute_is_compared_with_another_or_with_one_reduced_by_hand():
    run = lambda **options: jaxtap.transform(Original().apply, where="/Original", **options)({}, X)[1]
    taps = run(capture=["inputs", "intermediates"])
    assert places(jaxtap.compare(taps.intermediates, taps.inputs)) == [("intermediates", "Original", ())]
    assert jaxtap.compare(jax.tree.map(jaxtap.rms, taps.intermediates), run(reduce=jaxtap.rms).intermediates)
    assert jax.tree.structure(taps.intermediates) == jax.tree.structure(taps.inputs)


def test_a_mean_near_zero_is_judged_against_the_rms():
    run = lambda mean: taps_of(intermediates={"norm": jaxtap.stats(jnp.array([1.0, -1.0])) | {"mean": np.array(mean)}})
    assert jaxtap.compare(run(1e-8), run(-1e-8))
    assert not jaxtap.compare(run(1e-3), run(-1e-3))
    assert jaxtap.compare(dict(run(1e-8).intermediates), dict(run(-1e-8).intermediates))
    assert not jaxtap.compare(dict(run(1e-3).intermediates), dict(run(-1e-3).intermediates))


def test_a_reduced_capture_is_not_compared_with_a_whole_one():
    with pytest.raises(ValueError, match="same `reduce`"):
        jaxtap.compare(taps_of(inputs={"a": X}), taps_of(inputs={"a": X}, reduced=False))


def tapped(x, **options):
    return jaxtap.transform(lambda x: tap(x, "x"), **options)(jnp.asarray(x, jnp.float32))[1]


def test_one_huge_element_hides_no_other():
    assert not jaxtap.compare(tapped([1e9, 1, -2]), tapped([1e9, -1, 2]))


def test_the_statistics_of_a_value_with_an_infinite_mask_agree_with_themselves():
    masked, plain = (tapped([first, 1, 2], reduce=jaxtap.stats) for first in (-np.inf, 0))
    assert jaxtap.compare(masked, masked)
    assert not jaxtap.compare(plain, masked)
    assert not jaxtap.compare(tapped([np.inf, 1, 2], reduce=jaxtap.stats), masked)
    both_signs = tapped([np.inf, -np.inf, 2], reduce=jaxtap.stats)
    assert jaxtap.compare(both_signs, both_signs)


def test_equal_numbers_for_other_edges_or_steps_do_not_agree():
    low, high = (tapped([at], reduce=jaxtap.histogram([at - 1, at + 1])) for at in (0, 100))
    assert [each.problem for each in jaxtap.compare(low, high).differences] == ["a histogram with other edges"]
    constant = lambda: jax.lax.scan(lambda h, _: (h * 1.0, None), 1.0, length=4)
    first, last = (jaxtap.transform(constant, steps=[step])()[1] for step in (0, 3))
    assert [each.problem for each in jaxtap.compare(first, last).differences] == ["step 0 against step 3"]
