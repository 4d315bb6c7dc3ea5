"""The shortcuts that depend on the keys: a block's sort by bins, and a radix pass's marks."""

import numpy as np
import pytest
import reference
from overrides import change_budget
from reference import assert_equal, assert_same_bits

import jax_scan
from jax_scan._backends.cuda.sort.task import SortBudget

# These tie in pairs, and the NaNs all tie, but each has its own bits.
TWINS = np.uint32([0, 0x80000000, 0x7FC00000, 0xFFC00001, 0x7F800001]).view(np.float32)


def with_some(rng, keys, values, count):
    for row in keys:
        row[rng.choice(row.size, count, replace=False)] = rng.choice(values, count)
    return keys


def normal(rng, shape):
    return rng.standard_normal(shape, np.float32)


def any_bits(rng, shape):
    return rng.integers(0, 2**32, shape, np.uint32)


KEYS = {
    "normal": normal,
    "twins": lambda rng, shape: with_some(rng, normal(rng, shape), TWINS, 9),
    "both ends": lambda rng, shape: with_some(rng, any_bits(rng, shape), [0, 2**32 - 1], 9),
    "a full bin": lambda rng, shape: with_some(rng, any_bits(rng, shape), [7], 24),
    "a crowded bin": lambda rng, shape: with_some(rng, any_bits(rng, shape), [7], 25),
    "an outlier": lambda rng, shape: with_some(rng, normal(rng, shape) + 999, [-np.inf], 1),
    "a narrow range": lambda rng, shape: rng.integers(-shape[1], shape[1], shape, np.int32),
    "repeated": lambda rng, shape: np.repeat(normal(rng, shape), 7, 1)[:, : shape[1]],
}


def check_both_ways(keys):
    order = reference.argsort(keys)
    assert_equal(jax_scan.argsort(keys), np.int32(order))
    want = np.take_along_axis(keys, order, 1)
    assert_same_bits(jax_scan.sort(keys, descending=True), want[:, ::-1])


@pytest.mark.parametrize("name", KEYS)
@pytest.mark.parametrize("shape", [(3, 31), (3, 1280), (3, 2561), (133, 170)], ids=str)
@pytest.mark.sampled
def test_bins(tuned, rng, shape, name):
    change_budget(SortBudget, methods="block_radix")
    check_both_ways(KEYS[name](rng, shape))
    assert all(plan.tuning.cells for plan in tuned)


@pytest.mark.parametrize("name", ["twins", "both ends", "repeated"])
@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.sampled
def test_marks(tuned, rng, name, dtype):
    """The emulator's third block takes its turns backwards, which only the marks can show."""
    change_budget(SortBudget, methods="radix")
    keys = KEYS[name](rng, (3, 4001))
    with np.errstate(all="ignore"):
        keys = keys.astype(dtype or keys.dtype)
    check_both_ways(keys)
    places = np.int32(np.indices(keys.shape)[1])
    assert_equal(jax_scan.lax.sort((keys, places))[1], np.int32(reference.argsort(keys)))


def test_neighbouring_zeros_keep_their_signs(tuned, rng):
    """They share a warp's turn in every pass, yet no mark tells them apart."""
    change_budget(SortBudget, methods="radix")
    keys = normal(rng, (3, 1500))
    keys[:, 2:4] = 0.0, -0.0
    check_both_ways(keys)
