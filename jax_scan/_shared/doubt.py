"""Finds where grouping a float scan's items could give another answer than a serial loop.

These are the tests of doubt.cuh, which explains them, for the scans that XLA runs.
"""

from typing import Any

import jax
import jax.numpy as jnp


def magnitude(x: jax.Array) -> jax.Array:
    """Returns the absolute value, or for a complex number that of its larger part."""
    return jnp.maximum(abs(x.real), abs(x.imag)) if jnp.iscomplexobj(x) else abs(x)


def _growth(x: jax.Array) -> float:
    return 2 / float(jnp.finfo(x.dtype).eps)


def may_overflow_a_sum(x: jax.Array, n: Any) -> jax.Array:
    """Finds the finite items that are so large that `n` of them might not have a finite sum."""
    count = 2**31 if jax.export.is_symbolic_dim(n) else n
    parts = [x.real, x.imag] if jnp.iscomplexobj(x) else [x]
    limit = float(jnp.finfo(x.dtype).max) / (2 * count)
    return jnp.stack([jnp.isfinite(part) & (abs(part) > limit) for part in parts]).any(0)


def is_steep(gates: jax.Array) -> jax.Array:
    return magnitude(gates) > _growth(gates)


def misleads(value: jax.Array, gates: jax.Array, result: jax.Array) -> jax.Array:
    """Whether a `result` into which `gates * value` went may be far from a serial loop's."""
    info, growth = jnp.finfo(value.dtype), _growth(value)
    faint = float(info.tiny) * growth
    before, by, after = map(magnitude, (value, gates, result))
    is_huge = before > float(info.max) / (2 * growth**2)
    may_be_erased = before * faint > jnp.fmax(after, faint * growth)
    overshoots = by * before > 256 * jnp.fmax(before, after)
    return is_huge | may_be_erased | overshoots


def differs(state: jax.Array, true: jax.Array, scale: jax.Array) -> jax.Array:
    """Whether `state` is further from `true` than rounding at its size or at `scale` explains."""
    allowed = jnp.maximum(magnitude(true), magnitude(scale)) / 256
    is_close = jnp.isfinite(allowed) & (magnitude(state - true) <= allowed)
    return ~(is_close | (state == true) | (jnp.isnan(state) & jnp.isnan(true)))
