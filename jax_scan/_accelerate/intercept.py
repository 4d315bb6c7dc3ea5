"""Diverts the calls of those functions of JAX's that leave no equation of their own.

A library may hold such a function under any name, so the function object itself must change. While
any thread is intercepting, its code is exchanged for code that asks whether the calling thread is.
"""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_scan._accelerate.stand_ins import STAND_INS

# It is part of the key of JAX's caches, and is None outside `accelerate`. So nothing that was
# traced inside serves a caller outside, nor the other way round.
_INTERCEPTS = jax.make_user_context(None)


def _forward(*args: Any, **kwargs: Any) -> Any:
    """Its code runs with JAX's globals, so it gets its target as a constant."""
    target: Any = "target"
    return target(*args, **kwargs)


class _Diversion:
    """Sends a function's calls to `stand_in(own, ...)`, where `own` does what the function did."""

    def __init__(self, function: Any, stand_in: Callable[..., Any]) -> None:
        own = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__
        )
        own.__kwdefaults__ = function.__kwdefaults__

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            return (functools.partial(stand_in, own) if _INTERCEPTS.value else own)(*args, **kwargs)

        constants = tuple(dispatch if x == "target" else x for x in _forward.__code__.co_consts)
        self._forwarding = _forward.__code__.replace(co_consts=constants)
        self._function, self._own, self._signature = function, own, inspect.signature(function)
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._function.__signature__ = self._signature
                self._function.__code__ = self._forwarding
            self._users += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._function.__code__ = self._own.__code__
                del self._function.__signature__


# Python exchanges the code only of a function that has no closure.
_DIVERSIONS = [
    _Diversion(function, stand_in)
    for public, stand_in in STAND_INS.items()
    if getattr(function := inspect.unwrap(public), "__closure__", ()) is None
]


@contextlib.contextmanager
def intercepting(is_on: bool = True) -> Iterator[None]:
    """Within it, this thread's calls go to the stand-ins if it `is_on`, and otherwise to JAX."""
    with contextlib.ExitStack() as stack:
        for manager in *_DIVERSIONS, _INTERCEPTS(is_on):
            stack.enter_context(manager)
        yield
