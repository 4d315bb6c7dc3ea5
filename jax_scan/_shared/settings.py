"""Restores the JAX settings that a call was traced under."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

# A `jit` with this for `inline` leaves no call, so a lowering sees what made its operands.
WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True  # from JAX 0.11

_WIDE_TYPES = {"int64", "uint64", "float64", "complex128"}


@contextlib.contextmanager
def for_types_of(*values: Any) -> Iterator[None]:
    """Enters the settings under which to work on a call that involves `values`.

    JAX lowers and transforms a call after tracing it, when any block that changed a setting for it
    has ended. Outside `jax.enable_x64`, its 64-bit arrays would then be cut to 32 bits.
    """
    dtypes: set[Any] = set()
    for value in jax.tree.leaves(values, is_leaf=lambda value: hasattr(value, "aval")):
        dtypes.update(getattr(value, "dtypes", ()))  # of a traced function
        value = getattr(value, "aval", value)
        dtypes.update(getattr(value, name, None) for name in ("dtype", "index_dtype"))
    needs_x64 = any(str(dtype) in _WIDE_TYPES for dtype in dtypes)
    with (
        jax.enable_x64(True) if needs_x64 else contextlib.nullcontext(),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield
