"""Inputs that strain a float scan, and the checks of its guarantees."""

import jax.numpy as jnp
import numpy as np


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


def loop(a, b, *, reset=False, init=None, reverse=False):
    """h = a * h + b along axis 1, in the arrays' own type, and a bound on its rounding errors.

    A sum has no `a`, and a product has no `b`.
    """
    first = b if b is not None else a
    info, starts = jnp.finfo(first.dtype), np.broadcast_to(reset, first.shape)
    results, bounds = np.empty_like(first), np.empty(first.shape, np.longdouble)
    state, bound = first[:, 0], 0
    with np.errstate(all="ignore"):
        for count, i in enumerate(range(first.shape[1])[:: -1 if reverse else 1]):
            head = starts[:, i] | (count == 0)
            state = np.where(head, first.dtype.type(init or 0), state)
            gate = 1 if a is None else a[:, i]
            state = state if a is None else gate * state
            size = abs(state).astype(np.longdouble) + (0 if b is None else abs(b[:, i]))
            state = state if b is None else state + b[:, i]
            if init is None:
                state, size = np.where(head, first[:, i], state), np.where(head, 0, size)
            bound = np.where(head, 0, abs(gate) * bound) + 8 * info.eps * size + info.tiny**0.7
            results[:, i], bounds[:, i] = state, bound
    return results, bounds


def assert_follows(got, want, bound):
    """It is close wherever the loop is finite. A real one has a NaN only where the loop does."""
    got, is_finite = np.asarray(got), np.isfinite(want)
    assert got.dtype == want.dtype
    assert np.isfinite(got[is_finite]).all()
    with np.errstate(all="ignore"):
        assert not (abs(got - want) > bound)[is_finite].any()
    if not np.iscomplexobj(want):
        assert not (np.isnan(got) & ~np.isnan(want)).any()


def hostile(rng, shape, dtype, usual):
    """Ordinary values, with short bursts of zeros, infinities, NaNs and huge and tiny numbers."""
    info = jnp.finfo(dtype)
    # One complex product can overflow or not by whether its multiplies and adds are fused.
    top, big = info.max * (0.8 if np.dtype(dtype).kind == "f" else 0.01), info.max**0.6
    bursts = [
        *([0], [np.inf], [-np.inf], [np.nan], [big], [1 / big], [0, big, big]),
        *([1 / big, big, big, 1 / big], [big, 1 / big, 1 / big, big], [-top, top, top, -top]),
    ]
    x = usual(shape).astype(dtype)
    for row in np.ndindex(shape[0], shape[2]):
        for _ in range(rng.integers(3)):
            burst = bursts[rng.integers(len(bursts))]
            places = rng.integers(shape[1]) + np.arange(len(burst)) * rng.choice([1, 1, 7, 150])
            x[row[0], places % shape[1], row[1]] = burst
    return x


def problem(rng, op, shape, dtype):
    """The `a` and `b` of `loop`."""

    def values(shape):
        return rng.normal(size=shape) * (1 + 1j * rng.normal(size=shape) if is_complex else 1)

    def gates(shape):
        return np.exp(values(shape) / 16) * rng.choice([1, -1], shape)

    is_complex = np.dtype(dtype).kind == "c"
    a = None if op == "add" else hostile(rng, shape, dtype, gates)
    return a, None if op == "mul" else hostile(rng, shape, dtype, values)
