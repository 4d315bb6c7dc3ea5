"""Sums on the kernels are repeatable, monotone and accurate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from floats import assert_monotone, weights, worst_error
from reference import assert_equal, assert_same_bits

import jax_scan

# Long rows, whole rows, short rows, narrow columns and wide columns.
SHAPES = [(2, 30011, 1), (40, 500, 1), (500, 40, 1), (1, 9001, 3), (1, 1501, 40)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.sampled
def test_repeatable_and_monotone(kernels, rng, shape):
    x = weights(rng, shape)
    first = jax_scan.cumsum(x, 1)
    assert_monotone(first, x, 1)
    for _ in range(3):  # the emulator orders the blocks differently each time
        assert_same_bits(jax_scan.cumsum(x, 1), first)


@pytest.mark.parametrize("shape", [(100000,), (3, 9000), (1, 3000, 16), (1, 20, 999)], ids=str)
def test_monotone_with_real_tiles(tuned, rng, shape):
    x, axis = weights(rng, shape), min(len(shape) - 1, 1)
    assert_monotone(jax_scan.cumsum(x, axis), x, axis)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_other_floats_are_monotone(kernels, x64, rng, dtype):
    x = weights(rng, 40001).astype(jnp.dtype(dtype))
    assert_monotone(reference.widened(jax_scan.cumsum(x)), reference.widened(x), 0)


@pytest.mark.parametrize("shape", SHAPES[::3], ids=str)
@pytest.mark.sampled
def test_recurrences_and_their_gradients_repeat(kernels, rng, shape):
    a, b = rng.uniform(0.999, 1.001, (2, *shape)).astype(np.float32)
    run = jax.jit(
        jax.value_and_grad(lambda a, b: jax_scan.linear_recurrence(a, b, axis=1).sum(), (0, 1))
    )
    first = jax.tree.leaves(run(a, b))
    for _ in range(3):
        for got, want in zip(jax.tree.leaves(run(a, b)), first, strict=True):
            assert_same_bits(got, want)


def test_a_million_golden_fractions_repeat(tuned):
    x = (np.arange(10**6) * 0.618 % 1).astype(np.float32)
    first = jax_scan.cumsum(x)
    assert_same_bits(jax_scan.cumsum(x), first)
    assert worst_error(first, x) <= 3 * 2.0**-23


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_accurate_in_every_regime(kernels, rng, shape):
    x = rng.random(shape, np.float32)
    exact = np.cumsum(x, 1, np.float64)
    assert (np.abs(np.asarray(jax_scan.cumsum(x, 1)) - exact) <= 3 * 2.0**-23 * exact).all()


@pytest.mark.parametrize("shape", SHAPES[::3], ids=str)
def test_options_round_alike(kernels, rng, shape):
    x = weights(rng, shape)
    sums = np.asarray(jax_scan.scan(x, axis=1))
    assert_equal(jax_scan.scan(x, axis=1, exclusive=True)[:, 1:], sums[:, :-1])
    assert_equal(jax_scan.scan(x[:, ::-1], axis=1, reverse=True), sums[:, ::-1])


def test_equal_rows_give_equal_bits(kernels, rng):
    sums = np.asarray(jax_scan.cumsum(np.tile(weights(rng, 2001), (5, 1)), 1))
    assert (sums == sums[:1]).all()


def test_segments_are_monotone(kernels, rng):
    x, keys = weights(rng, 30011), reference.segment_keys(rng, 30011, length=2000)
    sums, cuts = np.asarray(jax_scan.scan_by_key(keys, x)), np.flatnonzero(np.diff(keys)) + 1
    for run_sums, run in zip(np.split(sums, cuts), np.split(x, cuts), strict=True):
        assert_monotone(run_sums, run, 0)


def test_error_does_not_grow_with_the_tiles(kernels):
    # Even a group's total is less than half a unit of the first item, so a plain carry would stall.
    x = np.full(200000, 2.0**-14, np.float32)
    x[0] = 2.0**24
    assert worst_error(jax_scan.cumsum(x), x) <= 2.0**-23


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_infinities_and_nans_behave_as_in_a_plain_sum(kernels, shape):
    x, n = np.ones(shape, np.float32), shape[1]
    x[:, [n // 9, n // 3]], x[:, 2 * n // 3] = np.inf, -np.inf
    x[-1, n // 2, -1] = np.nan
    assert_equal(jax_scan.cumsum(x, 1), reference.scan(x, axis=1))


def test_cancellation_leaves_nothing_behind(kernels):
    x = np.zeros(60000, np.float32)
    x[[100, 20000]], x[40000:] = (1e30, -1e30), 1
    assert_equal(jax_scan.cumsum(x), reference.scan(x))


def test_narrow_floats_round_once(backend):
    want = np.arange(1, 5001, dtype=np.float32).astype(jnp.bfloat16)
    assert_equal(jax_scan.cumsum(np.ones(5000, jnp.bfloat16)), want)


@pytest.mark.gpu
@pytest.mark.parametrize("power", [20, 26])
@pytest.mark.parametrize("kind", ["uniform", "golden", "constant", "lognormal"])
def test_at_least_as_accurate_as_jax(tuned, rng, kind, power):
    n = 2**power
    make = {
        "uniform": lambda: rng.random(n),
        "golden": lambda: np.arange(n) * 0.618 % 1,
        "constant": lambda: np.full(n, 0.1),
        "lognormal": lambda: rng.lognormal(0, 2, n),
    }
    x = make[kind]().astype(np.float32)
    assert worst_error(jax_scan.cumsum(x), x) <= worst_error(jnp.cumsum(x), x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        (1, 2**25 + 1, 1),
        (1, 2**22, 3),
        (1, 2**18, 64),
        (3, 9001, 1021),
        (1, 2**20, 1),
        (20, 32000, 1),
        (4099, 4099, 1),
    ],
    ids=str,
)
def test_repeatable_and_monotone_on_a_full_gpu(tuned, rng, shape):
    x = weights(rng, shape)
    on_device = jax.device_put(x)
    first = jax_scan.cumsum(on_device, 1)
    assert_monotone(first, x, 1)
    assert all((jax_scan.cumsum(on_device, 1) == first).all() for _ in range(100))


@pytest.mark.parametrize("op", ["add", "max"])
def test_a_nan_of_all_ones_passes_from_tile_to_tile(kernels, op):
    """Inverted, it would read as a total that is not yet published."""
    x = np.ones(9001, np.float32)
    x.view(np.uint32)[5] = 2**32 - 1
    assert_equal(np.isnan(jax_scan.scan(x, op)), np.arange(x.size) >= 5)
    assert "kBare = true" in kernels[0].source
