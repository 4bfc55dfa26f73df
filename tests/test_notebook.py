"""The HTML of taps, sites and comparisons."""

import base64
import html.parser
import re
import zlib
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pytest
from handmade import taps_of

import jaxtap


def tree(shown):
    markup = shown._repr_html_().partition('<summary class="jaxtap"')[0].removesuffix("<details open>")
    return ElementTree.fromstring(f"<body>{markup.removesuffix('<details>')}</body>").find(".//div[@class='tree']")


def visible(element):
    """The lines that a reader sees before clicking, by name."""
    lines = {}
    for child in element:
        if child.tag in ("div", "summary"):
            lines[child[0].text] = child
        elif child.tag == "details":
            lines |= visible(child if "open" in child.attrib else child[:1])
    return lines


def cells(line):
    return ["".join(cell.itertext()) for cell in line[1:]]


def drawn_by_treescope(taps):
    packed = re.findall(r'<script type="application/octet-stream"[^>]*>(eN[^<]*)<', taps._repr_html_())
    return "".join(zlib.decompress(base64.b64decode(each)).decode() for each in packed)


def sizes(bad=lambda block, part: False):
    parts = [(block, part) for block in range(10) for part in range(10)]
    return {f"M/b{block}/p{block}{part}": np.array(np.nan if bad(block, part) else 1.0) for block, part in parts}


BLOCKS = [f"b{block}" for block in range(10)]


def test_a_large_tree_is_folded_but_for_the_flagged_sites():
    assert list(visible(tree(taps_of(intermediates=sizes())))) == ["M", *BLOCKS]
    lines = visible(tree(taps_of(intermediates=sizes(lambda block, part: block in (2, 7) and part == 3))))
    assert {name[:2] for name in lines} == {"M", *BLOCKS, "p2", "p7"}
    assert [name for name, line in lines.items() if line.find("span[@class='flagged']") is not None] == ["p23", "p73"]


def test_a_fault_that_spreads_is_open_where_it_began():
    good, bad = sizes(), sizes(lambda block, part: (block, part) >= (4, 5))
    taps = taps_of(intermediates=bad, adjoints=sizes(lambda block, part: True))
    for shown in (taps, jaxtap.compare(bad, good)):
        lines = visible(tree(shown))
        assert {name[:2] for name in lines} == {"M", *BLOCKS, "p4"}
        assert [name for name, line in lines.items() if "first" in cells(line)[-1]] == ["p45"]


def test_bars_and_curves_are_on_log_scales():
    values = {"a": np.array(1.0), "b": np.array(10.0), "scan": np.array([1, 100, 10, np.inf])}
    lines = visible(tree(taps_of(intermediates=values)))
    a, b, scan = (float(line.find(".//rect").get("width")) for line in lines.values())
    assert 0 < a < b == pytest.approx((a + scan) / 2, abs=1)
    low, high, middle = (float(xy.split(",")[1]) for xy in lines["scan"].find(".//polyline").get("points").split())
    assert high < middle == (low + high) / 2  # The y axis points down.
    assert lines["scan"].find(".//line").get("x1") == "100"


def test_too_many_lines_keep_the_flagged_one():
    taps = taps_of(intermediates={f"layer{i}": np.array(np.nan if i == 1500 else 1.0) for i in range(2100)})
    lines = visible(tree(taps))
    assert {"layer0", "layer1500", "layer2099", "… 1100 more"} < lines.keys()
    assert "Lines are left out" in taps._repr_html_()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "complex64"])
def test_a_vector_statistic_shows_through_treescope(dtype):
    values = {"heads": np.arange(12).astype(dtype), "bad": np.full(2, np.nan), "scalar": np.array(1.0)}
    drawn = drawn_by_treescope(taps_of(intermediates=values, own=1))
    assert ("heads" in drawn, "(12,)" in drawn, "scalar&#x27;" in drawn) == (True, True, False)
    assert not re.search(r"""(src|href)=["']?(https?:)?//""", drawn)


def test_sites_and_comparisons_have_the_same_view():
    lines = visible(tree(jaxtap.sites(lambda x: jaxtap.tap(x, "x"))(jnp.ones(2))))
    assert cells(lines["x"])[:3] == ["tag", "", "f32[2]"]
    lines = visible(tree(jaxtap.compare({"M/a": 1.0, "M/b": 3.0}, {"a": 1.0, "b": 2.0, "c": 1.0})))
    assert {name: cells(line) for name, line in lines.items()} == {
        "M": ["", ""],
        "a": ["0.0e+00", ""],
        "b": ["5.0e-01", "◀ first; ! differs"],
        "c": ["", "! no such path; use `rename`"],
    }


def test_names_stay_text():
    name = "<img src=x>&\x1b[2J\n"
    taps = taps_of(intermediates={name: {name: np.ones(2)}}, skipped=[(name, "adjoints", name)], own=1)
    sites = jaxtap.sites(lambda x: jaxtap.tap({name: x}, name))(jnp.ones(2))
    for shown in (taps, sites, jaxtap.compare({name: {name: 1}}, {name: {"other": 1}})):
        assert list(visible(tree(shown))) == [r"<img src=x>&\x1b[2J\n"]
        assert "<img" not in shown._repr_html_()
    parser, tags = html.parser.HTMLParser(), set()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(drawn := drawn_by_treescope(taps))
    assert ("&lt;img" in drawn, "span" in tags, "img" in tags) == (True, True, False)
