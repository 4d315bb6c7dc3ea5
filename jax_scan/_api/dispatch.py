"""Spares a repeated call its argument checks, which take longer than scanning a small array."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jax_scan._api.checks import ARRAYS

P = ParamSpec("P")
T = TypeVar("T")


def starts_with_arrays(first: Any = None, /, *_: Any, **__: Any) -> bool:
    """Not with a list, each of whose numbers jit would trace before the checks refused it."""
    return isinstance(first, (tuple, ARRAYS))


def dispatched(
    *arrays: str, when: Callable[..., bool] = starts_with_arrays
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Runs a public function whole under jit, so that its checks run once for each signature.

    The parameters other than `arrays` are static. `when` takes the arguments, and must say no
    wherever jit would change their meaning, or compile again on every call.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        static = [name for name in inspect.signature(function).parameters if name not in arrays]
        compiled = jax.jit(function, static_argnames=static, inline=True)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                if when(*args, **kwargs):
                    return compiled(*args, **kwargs)
            except (TypeError, ValueError, OverflowError):
                # The function itself takes more than jit does, such as an axis that cannot be
                # hashed, and its errors show the user's values in place of tracers.
                pass
            return function(*args, **kwargs)

        return call

    return decorate
