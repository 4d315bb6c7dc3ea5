"""Spares a repeated call its argument checks, which take longer than scanning a small array."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jax_scan._api.checks import ARRAYS, PYTHON_SCALARS, would_wrap
from jax_scan._shared.settings import WHILE_TRACING

P = ParamSpec("P")
T = TypeVar("T")

_JIT_SAFE = (jax.Array, *PYTHON_SCALARS, jax.core.Tracer, type(None), str, type, np.dtype)


@functools.lru_cache(maxsize=256)
def _is_jit_safe_type(kind: type) -> bool:
    return issubclass(kind, _JIT_SAFE)


def _is_jit_safe(value: Any) -> bool:
    """Whether `value` may take the jitted path. A new function or pytree would miss jit's cache."""
    if type(value) is tuple or type(value) is list:
        items = (bool, ARRAYS) if type(value) is tuple else ARRAYS
        return all(isinstance(item, items) and not would_wrap(item) for item in value)
    return isinstance(value, (*_JIT_SAFE, np.ndarray, np.generic)) and not would_wrap(value)


def dispatched(
    *arrays: str, keeps: Callable[..., bool] | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Runs a public function whole under jit, so that its checks run once for each signature.

    The parameters other than `arrays` are static. `keeps` takes the same arguments, and says
    whether jit would leave the meaning of the Python numbers among them as it is.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        static = [name for name in inspect.signature(function).parameters if name not in arrays]
        compiled = jax.jit(function, static_argnames=static, inline=WHILE_TRACING)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            given = (*args, *kwargs.values()) if kwargs else args
            # The first test is the usual one, and runs no Python.
            are_jit_safe = all(map(_is_jit_safe_type, map(type, given))) or all(
                map(_is_jit_safe, given)
            )
            if are_jit_safe and (keeps is None or keeps(*args, **kwargs)):
                try:
                    return compiled(*args, **kwargs)
                except (TypeError, ValueError, OverflowError):
                    # The function itself takes more than jit does, such as an axis that cannot be
                    # hashed, and its errors show the user's values in place of tracers.
                    pass
            return function(*args, **kwargs)

        return call

    return decorate
