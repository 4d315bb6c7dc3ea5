"""The examples of docs/libraries.md. Each section runs alone, as it needs its own library."""

import doctest
from pathlib import Path

import jax
import pytest
from other_libraries import library

import jax_scan

PAGE = Path(__file__).parents[2] / "docs" / "libraries.md"
START, *_REST = PAGE.read_text().split("\n## ")
RECIPES = {text.partition("\n")[0]: text for text in _REST if ">>>" in text}
MODULES = {
    "Flax nnx": "flax.nnx",
    "Flax linen": "flax.linen",
    "Equinox": "equinox",
    "Haiku": "haiku",
    "NumPyro": "numpyro",
}


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe(request, title):
    library(MODULES[title])
    request.getfixturevalue("kernels")
    names = {"jax": jax, "jnp": jax.numpy, "jax_scan": jax_scan, "__name__": __name__}
    test = doctest.DocTestParser().get_doctest(START + RECIPES[title], names, title, PAGE.name, 0)
    assert doctest.DocTestRunner().run(test).failed == 0
