"""Sorts and selection move floats bit for bit, though XLA rewrites the NaNs of those it widens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from comparators import keyless
from reference import assert_same_bits

import jax_scan

NARROW = ["float16", "bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3"]


@pytest.fixture(params=NARROW)
def x(request, rng):
    """Every NaN of the type, up to 300 of them, among as many numbers."""
    dtype = jnp.dtype(request.param)
    every = rng.permutation(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    wide = reference.widened(every)
    is_normal = abs(wide) >= float(jnp.finfo(dtype).tiny)
    return rng.permutation(np.concatenate([every[np.isnan(wide)][:300], every[is_normal][:300]]))


@pytest.mark.parametrize("descending", [False, True])
def test_keys(backend, x, descending):
    got = jax_scan.mergesort(x, descending=descending)
    assert_same_bits(got, x[reference.argsort(x, 0, descending)])


def test_values(backend, rng, x):
    keys, values = np.int32(rng.permutation(len(x))), (x, np.stack([x, x[::-1]], 1))
    for got, value in zip(jax_scan.mergesort(keys, values, axis=0)[1], values, strict=True):
        assert_same_bits(got, value[np.argsort(keys)])


def test_comparator(without_native, rng, x):
    keys = np.int32(rng.permutation(len(x)))
    as_value = jax_scan.mergesort(keys, x, less=keyless(lambda a, b: a < b))[1]
    as_key = jax_scan.mergesort((keys, x), less=keyless(lambda a, b: a[0] < b[0]))[1]
    assert_same_bits(as_value, x[np.argsort(keys)])
    assert_same_bits(as_key, x[np.argsort(keys)])


def test_floats_that_move_as_bits_have_derivatives(backend, rng):
    keys = np.int32(rng.permutation(9))
    x, weights = rng.integers(-4, 5, (2, 9, 3)).astype(jnp.float8_e5m2)
    _, pull_back = jax.vjp(lambda x: jax_scan.mergesort(keys, x, axis=0)[1], x)
    assert_same_bits(pull_back(weights)[0], weights[keys])


def test_drop_ins(backend, x):
    want = x[reference.argsort(x, 0)]
    assert_same_bits(jax_scan.sort(x), want)
    assert_same_bits(jax_scan.sort(x, descending=True), want[::-1])
    assert_same_bits(jax_scan.lax.sort(x), want)


def test_top_k(backend, x):
    values, indices = jax_scan.top_k(x, len(x) - 1)
    assert_same_bits(values, x[np.asarray(indices)])
