"""The code in the manual and in the docstrings runs, and gives what it shows."""

import doctest
import importlib.util
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jax_scan
from benchmarks import chart

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text() for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
MANUAL = "".join(PAGES.values())
TEXTS = {
    **{page.name: text for page, text in PAGES.items()},
    **{name: getattr(jax_scan, name).__doc__ for name in jax_scan.__all__},
}


@pytest.mark.parametrize("name", sorted(name for name, text in TEXTS.items() if ">>>" in text))
def test_examples(name):
    known = {**vars(jax_scan), "jax": jax, "jnp": jnp, "jax_scan": jax_scan}
    examples = doctest.DocTestParser().get_doctest(TEXTS[name], known, name, None, 0)
    assert doctest.DocTestRunner().run(examples).failed == 0


def test_all_other_python_is_a_true_signature():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    blocks = [b for b in re.findall(r"```python\n(.*?)```", MANUAL, re.S) if ">>>" not in b]
    shown = {}
    exec(re.sub(r"^(\w[^)]*\))", r"def \1: ...", "".join(blocks), flags=re.M), {}, shown)
    assert shown
    for name, function in shown.items():
        assert parameters(function) == parameters(getattr(jax_scan, name))


def test_the_reference_names_every_function():
    assert [name for name in jax_scan.__all__ if name not in TEXTS["reference.md"]] == []


def test_commands_exist():
    for module in re.findall(r"python -m ([\w.]+)", MANUAL):
        assert importlib.util.find_spec(module), module
    assert all((ROOT / script).exists() for script in re.findall(r"python (\S+\.py)", MANUAL))
    tasks = (
        set(re.findall(r"python run.py (\w+)", x)) for x in (MANUAL, (ROOT / "run.py").read_text())
    )
    assert next(tasks) == next(tasks)


def test_named_files_exist():
    folders = "benchmarks", "cpu", "cuda", "examples", "tests", Path(jax_scan.__file__).parent
    paths = [str(path) for folder in folders for path in (ROOT / folder).rglob("*")]
    for name in re.findall(r"`([\w/]+\.(?:py|cuh|cc|h))`", MANUAL):
        assert "foo" in name or any(path.endswith("/" + name) for path in paths), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_chart_shows_the_table():
    assert chart.CHART.read_text() == chart.draw(chart.PAGE.read_text())
