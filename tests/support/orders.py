"""Inputs and checks for the tests of sorts and top-k."""

import numpy as np
import reference
from reference import assert_equal, assert_same_bits

import jax_scan


def patterns(rng, n):
    """Rows that tie, that are sorted, and whose best values are close together or far apart."""
    ramp = np.arange(n, dtype=np.float32)
    spike = np.where(ramp == n // 2, 1e30, 1 + rng.integers(0, 99, n) * 2.0**-23)
    lowest = np.full(n, 2**32 - 1, np.uint32).view(np.float32)  # as the kernels' padding
    tied = [ramp * 0, ramp % 2, ramp // 50, reference.sort_input(rng, n, "float32"), lowest]
    return np.float32([rng.normal(size=n), ramp, -ramp, spike, *tied])


def check_mergesort(keys, axis=-1, descending=False):
    """The keys keep their own bits, and the values show that ties keep their order."""
    values = np.arange(keys.size, dtype=np.int32).reshape(keys.shape)
    order = reference.argsort(keys, axis, descending)
    got = jax_scan.mergesort(keys, values, axis=axis, descending=descending)
    assert_equal(got[1], np.take_along_axis(values, order, axis))
    assert_same_bits(got[0], np.take_along_axis(keys, order, axis))
