"""The README, the manual and the docstrings: their code runs, and prints what they show."""

import contextlib
import dataclasses
import doctest
import importlib
import inspect
import io
import pathlib
import re
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot

import jaxtap

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "BUILD.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
GUIDE = ROOT / "docs/interpretability.md"  # It is slow, so only test_guides.py runs it.
DOCUMENTED = [file for file in sorted(ROOT.glob("jaxtap/**/*.py")) if ">>> " in file.read_text("utf-8")]

# A `text` block right after a `python` block is its output.
EXAMPLE = re.compile(r"^```python\n(?P<code>.*?)^```\n(?:\s*^```text\n(?P<shown>.*?)^```\n)?", re.M | re.S)
FENCED = re.compile(r"^```.*?^```$", re.M | re.S)
NUMBER = re.compile(r"(-?\d+\.\d*(?:e[-+]?\d+)?|-?\d+(?:e[-+]?\d+)?)")


@pytest.fixture(autouse=True)
def _headless_and_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def run_page(text, script):
    """Runs a page as one script called train.py, and yields each example with what it printed."""
    lines = 0
    sys.modules["train"] = script  # Dataclasses look up the module of their class.
    try:
        for example in EXAMPLE.finditer(text):
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile("\n" * lines + example["code"], "train.py", "exec"), vars(script))
                jax.effects_barrier()
            lines += example["code"].count("\n")
            yield example, printed.getvalue()
    finally:
        del sys.modules["train"]


def agree(shown, printed):
    """Whether two outputs differ only in spacing, source positions and the rounding of floats."""
    ours, theirs = (NUMBER.split(re.sub(r"\S+\.py:\d+(:\d+)?", "source", text)) for text in (shown, printed))

    def same_number(a, b):
        is_integer = a.lstrip("-").isdigit() and b.lstrip("-").isdigit()
        return a == b if is_integer else float(a) == pytest.approx(float(b), rel=0.02, abs=1e-6)

    words = [["".join(part.split()) for part in parts[::2]] for parts in (ours, theirs)]
    return words[0] == words[1] and all(map(same_number, ours[1::2], theirs[1::2]))


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_outputs_may_differ_in_rounding_only():
    assert agree("a [0.411  1.] at train.py:3", "a [0.412 1. ] at /tmp/b.py:14:2")
    for wrong in ("a 0.45 (100,)", "b 0.411 (100,)", "a 0.411 (101,)", "a 0.411 (100,) 1", "a nan (100,)"):
        assert not agree("a 0.411 (100,)", wrong)


def check_page(page):
    """Runs a page, compares its outputs, and returns its variables."""
    text, script = page.read_text("utf-8"), types.ModuleType("train")
    results = list(run_page(text, script))
    assert len(results) == text.count("```python") > 0
    for example, printed in results:
        if example["shown"] is not None:
            assert agree(example["shown"], printed), f"{example['code']}\nprints\n\n{printed}"
    return script


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text("utf-8") and page != GUIDE],
    ids=lambda page: page.name,
)
def test_a_page_prints_what_it_shows(page):
    check_page(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("file", DOCUMENTED, ids=lambda file: file.name)
def test_docstring_examples(file):
    module = importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts))
    failed, attempted = doctest.testmod(module, globs={"jax": jax, "jnp": jnp, "np": np, "jaxtap": jaxtap})
    assert attempted
    assert not failed


@pytest.mark.parametrize("name", jaxtap.__all__)
def test_the_reference_has_every_public_name_with_its_arguments_or_attributes(name):
    reference, public = (ROOT / "docs/api.md").read_text("utf-8"), getattr(jaxtap, name)
    if inspect.isfunction(public):
        signature = re.search(rf"`{name}\((.*?)\)`", reference, re.S)
        assert signature
        assert re.findall(r"(?:^|,)\s*\*?(\w+)", signature[1]) == list(inspect.signature(public).parameters)
    elif dataclasses.is_dataclass(public):
        section = reference.split(f"### `{name}`\n")[1].split("\n#")[0]
        members = {*(field.name for field in dataclasses.fields(public)), *vars(public)}
        assert [m for m in members if not m.startswith("_") and not re.search(rf"`{m}(\(\))?`", section)] == []
    else:
        assert f"`{name}`" in reference


def test_every_page_and_example_is_listed():
    readme, examples = (ROOT / "README.md").read_text("utf-8"), (ROOT / "docs/examples.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
    assert [file.name for file in ROOT.glob("examples/*.py") if f"(../examples/{file.name})" not in examples] == []


def test_the_page_for_maintainers_lists_every_package():
    table = (ROOT / "docs/interpreter.md").read_text("utf-8").split("| Package | Job |")[1].split("\n\n")[0]
    listed = {name for row in table.splitlines()[1:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert listed == {file.parent.name for file in ROOT.glob("jaxtap/*/__init__.py")}
