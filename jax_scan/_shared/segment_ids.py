"""What every back end of the segment reductions needs to know of their ids."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_scan._operators import NAMED


def empty_value(op: str, dtype: np.dtype) -> Any:
    """Returns the result for a segment without items."""
    if dtype == np.bool_:
        return NAMED[op].on_bool == "and"
    identity = NAMED[op].identity(dtype)
    return identity.real if dtype.kind == "c" else identity


def as_unsigned(ids: jax.Array) -> jax.Array:
    """Widens to at least 32 bits, in which a negative id wraps past every segment."""
    return ids.astype(np.dtype(f"u{max(ids.dtype.itemsize, 4)}"))


def in_range(ids: jax.Array, segments: Any) -> jax.Array:
    ids = as_unsigned(ids)
    return ids < jnp.asarray(segments, ids.dtype)


def sort_key(ids: jax.Array, segments: Any) -> jax.Array:
    """Returns the ids in the fewest bytes, with `segments` for each that is out of range."""
    ids = as_unsigned(ids)
    dtype = ids.dtype if jax.export.is_symbolic_dim(segments) else np.min_scalar_type(segments)
    return jnp.minimum(ids, jnp.asarray(segments, ids.dtype)).astype(dtype)
