"""The manual's signatures, commands, files and links are real. pytest runs its examples."""

import importlib.util
import inspect
import re
from pathlib import Path

import jax
import pytest
from lowered import lower_for_cuda

import jax_scan
from benchmarks import chart

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text() for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
MANUAL = "".join(PAGES.values())


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def signatures_in(text):
    """Python that is no doctest must be a list of signatures."""
    blocks = [b for b in re.findall(r"```python\n(.*?)```", text, re.S) if ">>>" not in b]
    shown = {}
    exec(re.sub(r"^(\w[^)]*\))", r"def \1: ...", "".join(blocks), flags=re.M), {}, shown)
    return shown


def test_every_signature_is_true():
    shown = signatures_in(MANUAL)
    assert shown
    for name, function in shown.items():
        assert parameters(function) == parameters(getattr(jax_scan, name))


def test_the_reference_gives_each_function_a_signature_or_a_model():
    text = PAGES[ROOT / "docs" / "reference.md"]
    rows = re.findall(r"^\| `jax_scan` \| `jax\.(\w+)` \|(.*)\|$", text, re.M)
    models = {name: module for module, row in rows for name in re.findall(r"`(\w+)`", row)}
    assert all(hasattr(getattr(jax, module), name) for name, module in models.items())
    assert sorted([*models, *signatures_in(text), "lax"]) == sorted(jax_scan.__all__)


def test_the_architecture_shows_real_source(planned):
    lower_for_cuda(lambda x: jax_scan.cumsum(x, 1), jax.ShapeDtypeStruct((64, 131072), "float32"))
    (shown,) = re.findall(r"```cpp\n(.*?)```", PAGES[ROOT / "docs" / "architecture.md"], re.S)
    assert set(shown.splitlines()) - set(planned[0].source.splitlines()) == {"  ..."}


def test_each_reason_that_has_a_remedy_is_one_that_explain_gives():
    source = "".join(path.read_text() for path in Path(jax_scan.__file__).parent.rglob("*.py"))
    cells = re.findall(r"^\| (`.*?) \|", PAGES[ROOT / "docs" / "slow.md"], re.M)
    phrases = re.findall(r"`(.*?)`", " ".join(cells))
    assert phrases
    assert [phrase for phrase in phrases if phrase not in source] == []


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
