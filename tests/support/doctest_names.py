"""A pytest plugin that gives the examples in the manual and the docstrings what they assume."""

import jax
import jax.numpy as jnp
import pytest
from overrides import H100

import jax_scan
from jax_scan._backends.context import OVERRIDE, Override


@pytest.fixture(autouse=True, scope="session")
def _import_for_doctests(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jax_scan=jax_scan)


@pytest.fixture(autouse=True)
def _explain_for_an_h100(request):
    """That page's examples only trace, so they need no GPU."""
    if request.path.name != "slow.md":
        yield
        return
    with OVERRIDE(Override(platform="cuda", target=H100)):
        yield
