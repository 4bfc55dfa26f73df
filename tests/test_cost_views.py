"""The table, the notebook's tree and the plot of costs."""

import re

import jax
import jax.numpy as jnp
import pytest
from matplotlib import pyplot

import jaxtap
from jaxtap._taps.printing.cost_table import with_prefix


@pytest.fixture(autouse=True)
def _headless():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def product(name, x, width=10):
    """With ten columns in `x`, it takes 200 FLOPs for each of `width`."""
    with jax.named_scope(name):
        return (x @ jnp.ones((10, width)))[:, :10]


def costs_of(model):
    return jaxtap.costs(model)(jax.ShapeDtypeStruct((10, 10), jnp.float32))


def blocks(x, count=20, wide=None):
    for index in range(count):
        with jax.named_scope(f"block{index}"):
            x = product("mlp", product("attn", x), 20 if index == wide else 10)
    return x


def rows(costs):
    return [re.split(r"  +", line.strip("│├└ ")) for line in str(costs).splitlines()[2:]]


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0"), (999, "999 B"), (1000, "1.00 kB"), (999_999, "1.00 MB"), (123_456 * 10**18, "123 ZB")]
)
def test_a_count_has_three_digits(count, text):
    assert with_prefix(count, "B") == text


def test_a_small_model_shows_every_site():
    assert str(costs_of(lambda x: blocks(x, 1))).splitlines() == [
        "Costs of 3 sites",
        "site       forward",
        "block0  4.00 kFLOP",
        "├ attn  2.00 kFLOP",
        "└ mlp   2.00 kFLOP",
        "total   4.00 kFLOP",
    ]


def test_only_blocks_with_equal_costs_are_folded():
    costs = costs_of(lambda x: blocks(x, wide=7))
    assert [row for row in rows(costs) if row[0].startswith(("block", "total"))] == [
        ["block0 … block6", "4.00 kFLOP", "each of 7"],
        ["block7", "6.00 kFLOP"],
        ["block8 … block19", "4.00 kFLOP", "each of 12"],
        ["total", "82.0 kFLOP"],
    ]
    assert all(text in costs._repr_html_() for text in ("block8 … block19", "each of 12", "82.0 kFLOP"))


def test_a_model_without_repeats_is_shown_to_a_depth():
    def model(x):
        for index in range(25):
            with jax.named_scope(f"block{index}"):
                x = product("mlp", product("attn", x), 10 + index)
        return x

    *shown, total, note = rows(costs_of(model))
    assert [row[0] for row in shown] == [f"block{index}" for index in range(25)]
    assert (total[0], note[0].split(".")[0]) == ("total", "50 deeper lines are left out")


def test_a_long_flat_model_shows_its_dearest_sites():
    *shown, _, note = rows(costs_of(lambda x: [product(f"layer{width}", x, width) for width in range(10, 80)]))
    assert [row[0] for row in shown] == [f"layer{width}" for width in range(20, 80)]
    assert "dearest 60 of 70" in note[0]


def test_the_plot_stacks_the_passes():
    model = jax.checkpoint(lambda x: jnp.sin(product("first", x, 30)))
    figure = jaxtap.plot(costs_of(jax.grad(lambda x: product("second", model(x)).sum())))
    flops, saved = figure.axes
    assert [label.get_text().strip() for label in flops.get_yticklabels()] == ["first", "second"]
    assert {bars.get_label(): [(bar.get_x(), bar.get_width()) for bar in bars] for bars in flops.containers} == {
        "forward": [(0, 6000), (0, 2000)],
        "backward": [(6000, 6000), (2000, 2000)],
        "recomputed": [(12000, 6000), (4000, 0)],
    }
    assert [bar.get_width() for bar in saved.containers[0]] == [0, 400]


def test_the_plot_marks_lower_bounds():
    with pytest.warns(jaxtap.JaxtapWarning):
        costs = costs_of(lambda x: jax.lax.while_loop(jnp.any, lambda x: product("step", x), product("start", x)))
    assert [text.get_text() for text in jaxtap.plot(costs).axes[0].texts] == ["2.00 k", "≥ 2.00 k", "≥ 2.00 k"]
    with pytest.raises(ValueError, match="labels"):
        jaxtap.plot(costs, labels=["a"])


def test_a_function_without_sites_has_only_its_total():
    costs = costs_of(lambda x: x @ x)
    assert rows(costs) == [["total", "2.00 kFLOP"]]
    assert "2.00 kFLOP" in costs._repr_html_()
    assert [bar.get_width() for bar in jaxtap.plot(costs).axes[0].patches] == [2000]


def test_names_stay_text():
    costs = costs_of(lambda x: product("<img src=x>$\\x$\x1b[2J", x))
    assert "\x1b" not in str(costs)
    assert "&lt;img" in costs._repr_html_()
    jaxtap.plot(costs).canvas.draw()  # As mathematics, the name would raise.
