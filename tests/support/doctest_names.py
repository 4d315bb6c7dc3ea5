"""A pytest plugin that gives the examples in the manual and the docstrings their imports."""

import jax
import jax.numpy as jnp
import pytest

import jax_scan


@pytest.fixture(autouse=True, scope="session")
def _import_for_doctests(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jax_scan=jax_scan)
