"""Programs with work around a scan. Each runs in NumPy or JAX, on integers, which wrap alike."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import reference
from jax import lax

import jax_scan
from benchmarks.plain import affine


def _solve(lib, a, b, axis, reverse=False):
    """Affine maps do not commute, so this shows a wrong order of operands."""
    if lib is jnp:
        return lax.associative_scan(affine, (a, b), reverse, axis)[1]
    return reference.by_doubling(affine, [a, b], np.zeros(a.shape, bool), axis, reverse)[1]


def _steps(x, axis, start, stop):
    return x[(slice(None),) * axis + (slice(start, stop),)]


def _cummax(lib, x, axis):
    return lax.cummax(x, axis) if lib is jnp else np.maximum.accumulate(x, axis)


def neighbours(lib, axis, x, y):
    """It reads the tiles on both sides, and writes results of three types."""
    edge = lib.ones_like(_steps(x, axis, 0, 1))
    ahead = lib.concatenate([_steps(x, axis, 1, None), edge], axis)
    behind = lib.concatenate([edge, _steps(y, axis, 0, -1)], axis)
    h = _solve(lib, ahead | 1, behind - y, axis, reverse=True)
    return h ^ x, h > y, h.astype("int8")


def totals(lib, axis, x, y):
    shape = [n if i == axis else 1 for i, n in enumerate(x.shape)]
    position = lib.arange(x.shape[axis], dtype=x.dtype).reshape(shape)
    h = _solve(lib, x | 1, y + position, axis)
    return (h * y).sum(axis, x.dtype), h.max(axis), _steps(h, axis, x.shape[axis] - 1, None)


def across(lib, axis, x, y):
    return ((x.cumsum(axis, x.dtype) * y).sum(-1, x.dtype),)


def with_initial(lib, axis, x, y):
    return (lib.cumulative_sum(x * y, axis=axis, dtype=x.dtype, include_initial=True),)


def whole_rows(lib, axis, x, y):
    h = _solve(lib, y | 1, x - x.max(axis, keepdims=True), axis)
    return (_cummax(lib, h, axis) - h.sum(axis, x.dtype, keepdims=True),)


CHAINABLE = neighbours, totals, with_initial
PROGRAMS = *CHAINABLE, across, whole_rows


def pair(program, axis):
    """Returns the program under `accelerate`, and in NumPy."""
    fused = jax.jit(jax_scan.accelerate(functools.partial(program, jnp, axis)))
    return fused, functools.partial(program, np, axis)


def inputs(rng, shape, dtype="int32"):
    return tuple(rng.integers(0, 2**32, (2, *shape)).astype(dtype))
