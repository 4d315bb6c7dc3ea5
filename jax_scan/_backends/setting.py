"""What a back end may know of the program around the call that it is lowering."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax

_WIDE_TYPES = {"int64", "uint64", "float64", "complex128"}

_is_exported = contextvars.ContextVar("is_exported", default=False)
_is_partitioned = contextvars.ContextVar("is_partitioned", default=False)


@contextlib.contextmanager
def of(module_context: Any) -> Iterator[None]:
    axes = module_context.axis_context
    if mesh := getattr(axes, "mesh", None):  # inside shard_map
        partitioned = any(n > 1 for name, n in mesh.shape.items() if name not in axes.manual_axes)
    else:
        partitioned = getattr(axes, "num_devices", 1) > 1
    exported = module_context.lowering_parameters.for_export
    tokens = _is_exported.set(exported), _is_partitioned.set(partitioned)
    try:
        yield
    finally:
        for token in tokens:
            token.var.reset(token)


@contextlib.contextmanager
def for_types_of(*values: Any) -> Iterator[None]:
    """The JAX settings under which to work on a call that involves `values`.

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


def is_exported() -> bool:
    return _is_exported.get()


def is_partitioned() -> bool:
    """Whether XLA may split a call among devices."""
    return _is_partitioned.get()
