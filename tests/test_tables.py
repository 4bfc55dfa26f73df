"""`print(taps)` and `print(sites)`."""

import io
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from handmade import taps_of
from rich.console import Console

import jaxtap

FIVE = jnp.array([1.0, -7.0])  # Its RMS is 5.


def cells(taps, name):
    (line,) = [line for line in str(taps).splitlines() if line.lstrip("│├└ ").startswith(name + "  ")]
    return re.split(r"  +", line.lstrip("│├└ "))[1:]


def test_the_tree_is_aligned_with_parents_first():
    taps = taps_of(
        intermediates={"Net/blocks/up": jnp.stack([FIVE, 2 * FIVE]), "Net/blocks": (FIVE, None), "Net/a/b": FIVE},
        adjoints={"Net/blocks": (FIVE / 1000, None)},
        inputs={"Net/blocks": 3 * FIVE},
        carries={"Net/scan": {"c": FIVE, "n": jnp.array(3)}},
        own=1,
        reduced=False,
    )
    assert str(taps) == repr(taps)
    assert str(taps).splitlines() == [
        "Taps of 4 sites",
        "site           shape     value rms  adjoint rms",
        "Net",
        "├ blocks       f32[2]    5          0.005",
        "│ ├ [input]    f32[2]    15",
        "│ └ up         f32[2,2]  5 to 10",
        "├ a/b          f32[2]    5",
        "└ scan",
        "  ├ [carry/c]  f32[2]    5",
        "  └ [carry/n]  i32[]     3",
    ]


def test_reduced_values():
    assert cells(taps_of(intermediates={"a": (jaxtap.stats(FIVE), None)}), "a") == ["f32[]", "5"]
    several = taps_of(intermediates={"a": {"low": jnp.array(-7.0), "bins": jnp.array([9, 9])}}, own=1)
    assert (cells(several, "[low]"), cells(several, "[bins]")) == (["f32[]", "-7"], ["i32[2]", "[9, 9]"])


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        (np.float32([0.25, -0.75]), ["[0.25, -0.75]"]),
        (np.float32([[1, 2], [3, 4]]), ["[1, 2] [3, 4]"]),
        (np.arange(-4, 5).astype(jnp.bfloat16), ["-4 to 4"]),
        (np.arange(12.0).reshape(6, 2), ["0 to 11"]),
        (np.array([12345, 0]), ["[12345, 0]"]),
        (np.array([3, -1], jnp.int4), ["[3, -1]"]),
        (np.array([True, False]), ["[1, 0]"]),
        (np.array([3 + 4j]), ["[5]"]),
        (np.array([1, np.nan]), ["[1, NaN]", "! NaN value"]),
        (np.array([*range(9), np.inf]), ["0 to 8", "! inf value"]),
        (np.full(9, np.nan), ["NaN", "! NaN value"]),
        (np.zeros(0), []),
    ],
)
def test_a_vector_statistic_shows_its_numbers_or_their_range(values, shown):
    assert cells(taps_of(intermediates={"a": values}, own=1), "a")[1:] == shown


def test_a_vector_statistic_leaves_out_the_rows_that_did_not_run():
    taps = taps_of(carries={"while": np.float32([[1, 2], [0, 0]])}, ran={"while": np.array([True, False])}, own=1)
    assert cells(taps, "while") == ["f32[2,2]", "[1, 2]"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e5m2", "complex64", "int16"])
def test_sizes_do_not_overflow(dtype):
    assert cells(taps_of(intermediates={"a": jnp.full(999, 512, dtype)}, own=1, reduced=False), "a")[1] == "512"


def test_rows_that_did_not_run_do_not_count():
    taps = taps_of(
        intermediates={"while": jnp.array([4.0, 2, 0]), "branch": jnp.array(0.0)},
        adjoints={"while": jnp.array([[1.0, 3, 0], [5, 7, 0]])},
        ran={"while": jnp.array([True, True, False]), "branch": jnp.array(False)},
        trip_counts={"while": jnp.array(2)},
    )
    assert cells(taps, "while") == ["f32[3]", "2 to 4", "1 to 7", "trips: 2"]
    assert cells(taps, "branch") == ["f32[]", "not run"]


def test_nonfinite_values_are_flagged_with_their_rows():
    bad = {"M/a": jnp.array([1, jnp.nan, jnp.nan]), "M/b": jnp.array(jnp.inf)}
    taps = taps_of(intermediates={**bad, "M/c": jnp.array(1.0)}, adjoints=bad)
    assert cells(taps, "a")[-1].startswith("! NaN value in 2 of 3 rows, first 1")
    assert cells(taps, "b")[1:] == ["inf", "inf", "! inf value; ! inf adjoint"]


def test_the_first_row_with_a_nan_adjoint_is_the_one_that_the_backward_pass_reaches_first():
    layer = lambda h, gain: (jaxtap.tap(h + jnp.sqrt(gain * h), "h"), None)  # With a gain of 0, its derivative is NaN.
    loss = lambda h: jax.lax.scan(layer, h, jnp.array([1.0, 1, 1, 0, 1]))[0]
    assert str(jaxtap.grad_with_taps(loss, where="h")(1.0)[1]).endswith("! NaN adjoint in 3 of 5 rows, first 2")


def test_skipped_sites_are_shown_with_the_reason():
    taps = taps_of(skipped=[("solve/while", "carries", "it has no max_steps")])
    assert cells(taps, "solve/while") == ["skipped: carries"]
    assert "it has no max_steps" in str(taps)
    assert "it has no max_steps" in taps._repr_html_()


def test_a_long_reason_is_wrapped_and_names_the_attributes():
    reason = "it is " + "very " * 40 + "long"
    text = str(taps_of(skipped=[("a", "inputs", reason), ("a", "adjoints", reason)]))
    assert max(map(len, text.splitlines())) <= 100
    assert f"Skipped inputs, adjoints at 'a': {reason}" in " ".join(text.split())


def test_a_thousand_sites_fit_and_keep_the_flagged_one():
    values = {f"M/{i // 10}/layer{i}": np.array(np.nan if i == 555 else 1.0) for i in range(1000)}
    taps = taps_of(intermediates=values)
    lines = str(taps).splitlines()
    assert len(lines) < 80
    assert all(cells(taps, name) for name in ("layer0", "layer555", "layer999"))
    left_out = sum(int(count) for count in re.findall(r"… (\d+) more", str(taps)))
    assert left_out + sum(line.startswith(("M", "├", "│", "└", " ")) for line in lines) == 1101


def test_a_carry_with_many_leaves_keeps_the_flagged_one():
    taps = taps_of(carries={"scan": [np.array(np.inf if i == 70 else 1.0) for i in range(100)]})
    assert cells(taps, "[carry/70]")[1] == "inf"
    assert str(taps).count("[carry/") == 8
    assert "[… 92 more]" in str(taps)


def test_values_that_cannot_be_read_show_their_shapes():
    def make(x):
        values = {"x": x, "key": jax.random.key(0), "none": None, "empty": x[:0]}
        return taps_of(intermediates=values, ran={"x": x[0] > 0}, trip_counts={"x": x[0]}, own=1, reduced=False)

    seen = []
    jax.jit(lambda x: seen.append(cells(make(x), "x")))(FIVE)
    abstract = jax.eval_shape(make, FIVE)
    assert seen == [cells(abstract, "x")] == [["f32[2]"]]
    assert cells(abstract, "key") == ["key<fry>[]"]
    assert str(jaxtap.Taps()) == "Taps of 0 sites"
    assert "none" in str(jax.tree.map(lambda _: "text", abstract))


def test_names_stay_text():
    name = "<img src=x>[bold]&\x1b[2J\n"
    taps = taps_of(intermediates={name: FIVE[0]}, skipped=[(name, "adjoints", name)])
    spelled = r"<img src=x>[bold]&\x1b[2J\n"
    Console(file=(out := io.StringIO()), width=200).print(taps)
    assert spelled in out.getvalue()
    assert "\x1b" not in str(taps)


def test_a_site_with_a_large_state_and_a_long_path_takes_one_line():
    def solve(x):
        with jax.named_scope("/".join(["adaptive_step_controller"] * 6)):
            jaxtap.tap({f"entry{i}": x for i in range(200)}, "state\n")

    header, line = str(jaxtap.sites(solve, where="state*")(FIVE)).splitlines()
    assert max(len(header), len(line)) <= 120
    path, kind, shape, source = re.split(r"  +", line)
    assert re.fullmatch(r"…(/adaptive_step_controller)+/state\\n", path)
    assert (kind, shape) == ("tag", "200 arrays: f32[2], f32[2] …")
    assert re.fullmatch(r"test_tables\.py:\d+", source)


def test_long_paths_lose_the_same_start():
    def model(x):
        with jax.named_scope(f"{'Model' * 8}/{'body' * 16}"):
            for name in ("embed", "h/0/mlp", "h/0/attention/residual_dropout", "h/1/mlp"):
                x = jaxtap.tap(x, name)
        return jaxtap.tap(x, "head")

    lines = str(jaxtap.sites(model, where=lambda site: site.kind == "tag")(FIVE)).splitlines()[1:]
    paths = [line.split()[0] for line in lines]
    assert paths == ["…/embed", "…/h/0/mlp", "…/h/0/attention/residual_dropout", "…/h/1/mlp", "head"]


@pytest.mark.parametrize("power", [-200, 200])
def test_a_table_and_a_plot_hold_over_the_range_of_float64(power):
    with jax.enable_x64():
        _, taps = jaxtap.transform(jax.vmap(lambda x: jaxtap.tap(x, "x")))(np.array([[1, -7], [5, 5]]) * 10.0**power)
        assert f"5e{power:+}" in str(taps)
        assert "!" not in str(taps)
        drawn = np.concatenate([line.get_ydata() for line in jaxtap.plot(taps).axes[0].lines])
    assert np.isclose(drawn, 5 * 10.0**power, atol=0).any()
