"""Scans that start afresh: keys, resets, and how they broadcast."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import assert_equal

import jax_scan


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "complex128"])
@pytest.mark.sampled
def test_keys_compare_as_numbers(backend, x64, rng, dtype):
    keys = np.repeat(reference.sort_input(rng, 300, dtype), 3)
    if jnp.issubdtype(dtype, jnp.inexact):
        keys[:4] = 0.0, -0.0, np.nan, np.nan
    x = np.ones(keys.shape, np.int32)
    assert_equal(jax_scan.scan_by_key(keys, x), reference.scan(x, keys=keys))


def test_keys_broadcast(backend, rng):
    x, keys = (
        reference.scan_input(rng, (9, 9, 9), "int32"),
        reference.segment_keys(rng, 9, length=3),
    )
    for given, meant in (keys, keys[:, None]), (keys[:, None],) * 2, (keys[None, :],) * 2, (0, 0):
        assert_equal(jax_scan.scan_by_key(given, x, axis=1), reference.scan(x, axis=1, keys=meant))


def test_a_broadcast_nan_key_is_many_segments(backend):
    x = np.ones((2, 3), np.int32)
    got = jax_scan.scan_by_key(np.float32([[np.nan], [1]]), x)
    assert got.tolist() == [[1, 1, 1], [1, 2, 3]]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.sampled
def test_tuple_keys(backend, rng, reverse):
    x = reference.scan_input(rng, (3, 400), "int32")
    first, second = (
        reference.segment_keys(rng, x.shape),
        reference.segment_keys(rng, 400).astype(np.float32),
    )
    options = {"reverse": reverse, "init": 5}
    got = jax_scan.scan_by_key((first, second, np.int8([[1], [2], [3]])), x, **options)
    assert_equal(got, reference.scan(x, keys=3 * first + second, **options))
    assert_equal(jax_scan.scan_by_key((first,), x), reference.scan(x, keys=first))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.sampled
def test_reset(backend, rng, exclusive, reverse):
    x, reset = reference.scan_input(rng, (900, 3), "float32"), rng.random((900, 3)) < 0.01
    options = {"axis": 0, "reset": reset, "exclusive": exclusive, "reverse": reverse}
    init = np.float32([1, 2, 3])
    assert_equal(jax_scan.scan(x, init=init, **options), reference.scan(x, init=init, **options))


def test_returns_by_episode(backend):
    done = np.array([False, True, False, False, True])
    assert jax_scan.scan(np.ones(5, int), reset=done, reverse=True).tolist() == [2, 1, 3, 2, 1]


def test_a_scalar_reset(backend):
    assert jax_scan.scan(np.ones(3, int), reset=True, init=4).tolist() == [5, 5, 5]
    assert jax_scan.scan(np.ones(3, int), reset=False).tolist() == [1, 2, 3]


@pytest.mark.parametrize(("first", "want"), [(1e8, [1e8, 1, 2, 3]), (np.inf, [np.inf, 1, 2, 3])])
def test_a_reset_forgets_everything(backend, first, want):
    got = jax_scan.scan(np.float32([first, 1, 1, 1]), reset=np.arange(4) == 1)
    assert_equal(got, np.float32(want))


def test_nothing_crosses_a_run(backend):
    x = np.ones(3000, np.float32)
    x[[0, 1000, 2000]] = 1e8, np.inf, np.nan
    keys = (x == 1).astype(np.int32)
    assert_equal(jax_scan.scan_by_key(keys, x), reference.scan(x, keys=keys))


@pytest.mark.parametrize("gates", [(6,), (1,)])
@pytest.mark.sampled
def test_nothing_crosses_a_reset_in_a_recurrence(backend, gates):
    reset, outside = np.arange(6) % 2 == 0, np.array([0, 1, 4, 5])

    def loss(a, b):
        h = jax_scan.linear_recurrence(a, b, reset=reset)
        return (h**2).sum(), h

    run = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    a, b = np.full(gates, 2, np.float32), np.arange(6, dtype=np.float32)
    clean = jax.tree.leaves(run(a, b))
    a[2:5], b[2:4] = np.nan, np.nan  # a[4] is where a segment starts, so nothing depends on it
    for got, want in zip(jax.tree.leaves(run(a, b)), clean, strict=True):
        if got.shape == b.shape:
            assert_equal(got[outside], want[outside])
