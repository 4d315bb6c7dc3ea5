"""Array operations shared by the back ends and the derivative rules."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def broadcast_like(value: Any, like: jax.Array, shape: tuple[Any, ...] | None = None) -> jax.Array:
    """Broadcasts `value` to `shape`, by default `like`'s, sharded as `like` is."""
    sharding = jax.typeof(like).sharding
    explicit = any(axis is not None for axis in sharding.spec)
    shape = like.shape if shape is None else shape
    return jnp.broadcast_to(value, shape, out_sharding=sharding if explicit else None)


def shift(x: jax.Array, axis: int, reverse: bool, fill: Any = 0) -> jax.Array:
    """Each element's predecessor in the direction of travel, or `fill` for the first."""
    edges = [(0, 0, 0)] * x.ndim
    edges[axis] = (-1, 1, 0) if reverse else (1, -1, 0)
    return lax.pad(x, np.array(fill).astype(x.dtype), edges)


def heads(x: jax.Array, keys: jax.Array | None, axis: int, reverse: bool) -> jax.Array:
    """Where a scan of `x` starts afresh. The result broadcasts against `x`."""
    line = tuple(size if i == axis else 1 for i, size in enumerate(x.shape))
    first = shift(jnp.zeros(line, bool), axis, reverse, True)
    return first if keys is None else first | (keys != shift(keys, axis, reverse))


def index_dtype(n: Any) -> np.dtype:
    """The narrowest usual type that indexes `n` items, a size that may be symbolic."""
    if jax.export.is_symbolic_dim(n):
        return jax.dtypes.canonicalize_dtype(np.int64)
    if n <= 2**31:
        return np.dtype(np.int32)
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(
            f"indexing an axis of {n} items needs 64-bit integers; turn on x64 with "
            "jax.config.update('jax_enable_x64', True)"
        )
    return np.dtype(np.int64)


def permute(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    """Reorders `x` along `axis` by a permutation per row. Axes past those of `indices` follow."""
    batch = tuple(i for i in range(indices.ndim) if i != axis)
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(indices.ndim, x.ndim)),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        operand_batching_dims=batch,
        start_indices_batching_dims=batch,
    )
    if x.size == 0:
        return x
    sizes = (1,) * indices.ndim + x.shape[indices.ndim :]
    return lax.gather(
        x, indices[..., None], numbers, sizes, unique_indices=True, mode="promise_in_bounds"
    )
