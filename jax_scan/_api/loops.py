"""The drop-in for `jax.lax.scan`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jax_scan._api.checks import not_to_be_confused_with
from jax_scan._primitives.loop.adopt import scan_on_kernels

Carry = TypeVar("Carry")


def _scans_an_array(*args: Any, **kwargs: Any) -> bool:
    return "x" in kwargs or any(not callable(f) for f in args[:1])


@not_to_be_confused_with(
    _scans_an_array,
    "lax.scan: f argument should be a callable; to scan an array with an operator, "
    "call jax_scan.scan",
)
def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
) -> tuple[Carry, Any]:
    """A drop-in for `jax.lax.scan`, which on a GPU compiles the whole loop into one kernel.

    >>> scan(lambda h, x: (h * h + x,) * 2, 0, jnp.array([1, 2, 3]))[1].tolist()
    [1, 3, 12]

    The steps run in order, and `f` need not be associative. Reverse mode is a kernel too. A loop
    that no kernel covers runs as JAX's own does, and `explain` says why.
    """
    call = jax.lax.scan if jax.config.jax_disable_jit else scan_on_kernels  # type: ignore[attr-defined, unused-ignore]
    return call(f, init, xs, length, reverse, unroll, _split_transpose)
