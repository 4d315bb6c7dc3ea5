"""Casts and broadcasts that keep to the types and shardings that the primitives take."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scan._backends.forms import fuses_cast


def cast(x: Any, dtype: np.dtype) -> jax.Array:
    """`x` as `dtype`, and no longer weakly typed."""
    x = jnp.asarray(x)
    if dtype == np.bool_ and x.dtype != np.bool_:
        return x != 0
    return lax.convert_element_type(x, dtype)


def castable(x: Any, dtype: np.dtype) -> jax.Array:
    """`x` as `dtype`, unless the scan can convert it while reading."""
    x = jnp.asarray(x)
    return cast(x, x.dtype if fuses_cast(x.dtype, dtype) else dtype)


def broadcast_like(value: Any, like: jax.Array) -> jax.Array:
    """Broadcasts `value` to `like`'s shape, sharded as `like` is."""
    sharding = jax.typeof(like).sharding
    explicit = any(axis is not None for axis in sharding.spec)
    return jnp.broadcast_to(value, like.shape, out_sharding=sharding if explicit else None)


def unshard(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """On an explicit mesh, gathers `x` along those axes."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec[axis] for axis in axes):
        return x
    spec = jax.P(*(None if axis in axes else own for axis, own in enumerate(sharding.spec)))
    return jax.sharding.reshard(x, sharding.update(spec=spec))


def with_batch_of(full: jax.Array, x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Broadcasts `x` along those of `axes` that `full` has, sharded as it is."""
    shape = [full.shape[i] if i in axes else n for i, n in enumerate(x.shape)]
    if tuple(shape) == x.shape:
        return x
    sharding = jax.typeof(full).sharding
    spec = jax.P(*(own if i in axes else None for i, own in enumerate(sharding.spec)))
    return jnp.broadcast_to(
        x, shape, out_sharding=sharding.update(spec=spec) if any(spec) else None
    )


def filled(value: Any, dtype: np.dtype, rank: int) -> jax.Array:
    """A scalar in the form of a scan's operand."""
    return jnp.full((1,) * rank, np.array(value).astype(dtype))
