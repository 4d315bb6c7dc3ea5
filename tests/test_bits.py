"""Sorts and selection move floats bit for bit, though XLA rewrites the NaNs of those it widens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import assert_same_bits

import jax_scan

NARROW = ["float16", "bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3"]


@pytest.fixture(params=NARROW)
def x(request, rng):
    """Every NaN of the type, up to 300 of them, among as many numbers."""
    dtype = jnp.dtype(request.param)
    every = rng.permutation(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        wide = every.astype(np.float32)
    is_normal = abs(wide) >= float(jnp.finfo(dtype).tiny)
    return rng.permutation(np.concatenate([every[np.isnan(wide)][:300], every[is_normal][:300]]))


@pytest.mark.parametrize("descending", [False, True])
def test_keys(backend, x, descending):
    got = jax_scan.mergesort(x, descending=descending)
    assert_same_bits(got, x[reference.argsort(x, 0, descending)])


@pytest.mark.parametrize("options", [{}, {"less": lambda a, b: a < b}], ids=["native", "less"])
def test_values(backend, rng, x, options):
    keys = np.int32(rng.permutation(len(x)))
    _, got = jax.jit(lambda *both: jax_scan.mergesort(*both, **options))(keys, x)
    assert_same_bits(got, x[np.argsort(keys)])


def test_drop_ins(backend, x):
    want = x[reference.argsort(x, 0)]
    assert_same_bits(jax_scan.sort(x), want)
    assert_same_bits(jax_scan.sort(x, descending=True), x[reference.argsort(x, 0, True)])
    assert_same_bits(jax_scan.lax.sort(x), want)


def test_top_k(backend, x):
    values, indices = jax_scan.top_k(x, len(x) - 1)
    assert_same_bits(values, x[np.asarray(indices)])
