"""What a back end may know of the program around the call that it is lowering."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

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


def is_exported() -> bool:
    return _is_exported.get()


def is_partitioned() -> bool:
    """Whether XLA may split a call among devices."""
    return _is_partitioned.get()
