"""Other libraries' code broadcasts across ranks, and may call what JAX has deprecated."""

import warnings

import jax
import pytest


@pytest.fixture(autouse=True)
def _as_users_run_them():
    with jax.numpy_rank_promotion("allow"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="(?!jax_scan)")
        yield
