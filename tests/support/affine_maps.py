"""An exact operator that does not commute, for tests of functions as operators."""

import numpy as np
from reference import assert_equal


def mirrored(p, q):
    """Composes affine maps of integers the other way round, which no built-in kernel does."""
    return p[0] * q[0], p[0] * q[1] + p[1]


def maps(rng, shape):
    """Odd factors never multiply to zero, so every step shows in every later result."""
    return tuple(rng.integers(0, 2**32, (2, *shape), np.uint32) | 1)


def assert_all_equal(got, want):
    for x, y in zip(got, want, strict=True):
        assert_equal(x, y)
