"""Reads and changes, in place, what some Python objects hold at any depth."""

import collections
import contextlib
import functools
import logging
import operator
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import jax

# These hold no arrays of a caller's, or lead to every object in the process.
_SHUT: tuple[type, ...] = (
    *(str, bytes, int, float, complex, type, types.NoneType, jax.core.Tracer, logging.Logger),
    *(types.ModuleType, types.FunctionType, types.FrameType, *weakref.ProxyTypes),
)
_SHUT_PACKAGES = "jax", "jaxlib", "numpy"
_CONTAINERS = dict, list, set, collections.deque


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> tuple[Any, ...] | None:
    """Returns the descriptors of a class's slots and `__dict__`, or None if it is not entered."""
    if issubclass(kind, _SHUT) or str(kind.__module__).partition(".")[0] in _SHUT_PACKAGES:
        return None
    return tuple(
        own
        for base in kind.__mro__
        for name, own in vars(base).items()
        if type(own) is types.MemberDescriptorType
        or (type(own) is types.GetSetDescriptorType and name == "__dict__")
    )


def contents(holder: Any) -> dict[Any, Any]:
    """Returns what it holds directly, by key, position or slot. It runs no property."""
    kind: Any = type(holder)
    if issubclass(kind, dict):
        return dict(dict.items(holder))
    if issubclass(kind, _CONTAINERS):
        return dict(enumerate(list(holder)))
    if issubclass(kind, threading.local):  # only this reads the calling thread's attributes
        return {"__dict__": threading.local.__getattribute__(holder, "__dict__")}
    held = {}
    for slot in _slots_of(kind) or ():
        with contextlib.suppress(AttributeError):
            held[slot] = slot.__get__(holder)
    return held


def _put(holder: Any, key: Any, value: Any) -> None:
    if issubclass(type(holder), dict):
        dict.__setitem__(holder, key, value)
    elif not isinstance(key, int):
        with contextlib.suppress(AttributeError):  # some builtin objects cannot change
            key.__set__(holder, value)
    elif not isinstance(holder, set):
        holder[key] = value


def restore(holder: Any, held: dict[Any, Any]) -> None:
    """Gives a holder back its earlier `contents`."""
    now = contents(holder)
    if now.keys() == held.keys() and all(now[key] is held[key] for key in held):
        return
    if isinstance(holder, _CONTAINERS):
        holder.clear()
        fill = holder.update if isinstance(holder, (dict, set)) else holder.extend
        fill(held if isinstance(holder, dict) else held.values())
        return
    for slot in now.keys() - held.keys():
        slot.__delete__(holder)
    for slot, value in held.items():
        _put(holder, slot, value)


def replace_within(
    roots: Iterable[Any], change: Callable[[Any], Any], rebuilt: dict[int, Any]
) -> dict[int, Any]:
    """Puts `change(x)` in place of each object that is not entered, such as an array.

    Returns each holder with its earlier `contents`, by its id. A tuple is no holder, as a changed
    one is replaced by another. `rebuilt` records those, so that a later call which changes one back
    restores the very same object.
    """
    seen, pending = dict[int, Any](), list[Any]()

    def changed(x: Any) -> Any:
        kind: Any = type(x)
        if _slots_of(kind) is None:
            return change(x)
        if issubclass(kind, tuple):
            parts = list(map(changed, x))
            for known in x, *rebuilt.get(id(x), ()):
                if all(map(operator.is_, parts, known)):
                    return known
            new = tuple.__new__(kind, parts)
            rebuilt[id(new)] = new, x
            return new
        if id(x) not in seen:
            seen[id(x)] = x, contents(x)
            pending.append(seen[id(x)])
        return x

    changed(tuple(roots))
    while pending:
        holder, held = pending.pop()
        for key, old in held.items():
            if (new := changed(old)) is not old:
                _put(holder, key, new)
    return seen
