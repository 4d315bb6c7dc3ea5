"""The examples in the manual and in the docstrings give what they show."""

import doctest
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jax_scan

ROOT = Path(__file__).parents[1]
TEXTS = {
    **{page.name: page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))},
    **{name: getattr(jax_scan, name).__doc__ for name in jax_scan.__all__},
}


@pytest.mark.parametrize("name", sorted(name for name, text in TEXTS.items() if ">>>" in text))
@pytest.mark.sampled
def test_examples(name):
    known = {**vars(jax_scan), "jax": jax, "jnp": jnp, "jax_scan": jax_scan}
    examples = doctest.DocTestParser().get_doctest(TEXTS[name], known, name, None, 0)
    assert doctest.DocTestRunner().run(examples).failed == 0
