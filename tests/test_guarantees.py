"""Sums on the kernels are repeatable, monotone and accurate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import assert_equal, assert_same_bits

import jax_scan

# Long rows, whole rows, short rows, narrow columns and wide columns.
SHAPES = [(2, 30011, 1), (40, 500, 1), (500, 40, 1), (1, 9001, 3), (1, 1501, 40)]


def weights(rng, shape):
    """Of very different sizes, half of them zero."""
    return (rng.lognormal(0, 3, shape) * (rng.random(shape) < 0.5)).astype(np.float32)


def assert_monotone(sums, x, axis):
    steps, added = np.diff(np.asarray(sums), axis=axis), np.delete(x, 0, axis)
    assert (steps >= 0).all()
    assert (steps[added == 0] == 0).all()


def worst_error(sums, x):
    exact = np.cumsum(x, dtype=np.float64)
    return (np.abs(np.asarray(sums) - exact)[1:] / exact[1:]).max()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_repeatable_and_monotone(kernels, rng, shape):
    x = weights(rng, shape)
    first = jax_scan.cumsum(x, 1)
    assert_monotone(first, x, 1)
    for _ in range(3):  # the emulator orders the blocks differently each time
        assert_same_bits(jax_scan.cumsum(x, 1), first)


@pytest.mark.parametrize("shape", SHAPES[::3], ids=str)
def test_options_round_alike(kernels, rng, shape):
    x = weights(rng, shape)
    sums = np.asarray(jax_scan.scan(x, axis=1))
    assert_equal(jax_scan.scan(x, axis=1, exclusive=True)[:, 1:], sums[:, :-1])
    assert_equal(jax_scan.scan(x[:, ::-1], axis=1, reverse=True), sums[:, ::-1])


def test_equal_rows_give_equal_bits(kernels, rng):
    sums = np.asarray(jax_scan.cumsum(np.tile(weights(rng, 2001), (5, 1)), 1))
    assert (sums == sums[:1]).all()


def test_runs_are_monotone(kernels, rng):
    x, keys = weights(rng, 30011), reference.runs(rng, 30011, length=2000)
    sums, cuts = np.asarray(jax_scan.scan_by_key(keys, x)), np.flatnonzero(np.diff(keys)) + 1
    for run_sums, run in zip(np.split(sums, cuts), np.split(x, cuts), strict=True):
        assert_monotone(run_sums, run, 0)


def test_error_does_not_grow_with_the_tiles(kernels):
    # Each tile's total is less than half a unit of the first item, so a plain carry would stall.
    x = np.full(100000, 2.0**-12, np.float32)
    x[0] = 2.0**24
    assert worst_error(jax_scan.cumsum(x), x) <= 2.0**-23


def test_infinities_behave_as_in_a_plain_sum(kernels):
    x = np.ones(9000, np.float32)
    x[[1000, 3000, 6000]] = np.inf, np.inf, -np.inf
    assert_equal(jax_scan.cumsum(x), reference.scan(x))


def test_narrow_floats_round_once(backend):
    want = np.arange(1, 5001, dtype=np.float32).astype(jnp.bfloat16)
    assert_equal(jax_scan.cumsum(np.ones(5000, jnp.bfloat16)), want)


@pytest.mark.gpu
@pytest.mark.parametrize("power", [20, 26])
@pytest.mark.parametrize("kind", ["uniform", "golden", "constant"])
def test_at_least_as_accurate_as_jax(tuned, rng, kind, power):
    n = 2**power
    make = {
        "uniform": lambda: rng.random(n),
        "golden": lambda: np.arange(n) * 0.618 % 1,
        "constant": lambda: np.full(n, 0.1),
    }
    x = make[kind]().astype(np.float32)
    assert worst_error(jax_scan.cumsum(x), x) <= worst_error(jnp.cumsum(x), x)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 2**25 + 1, 1), (1, 2**22, 3), (1, 2**18, 64)], ids=str)
def test_repeatable_and_monotone_on_a_full_gpu(tuned, rng, shape):
    x = weights(rng, shape)
    on_device = jax.device_put(x)
    first = jax_scan.cumsum(on_device, 1)
    assert_monotone(first, x, 1)
    assert all((jax_scan.cumsum(on_device, 1) == first).all() for _ in range(100))
