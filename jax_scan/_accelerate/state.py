"""Carries out of a trace the arrays that a function stores in Python objects.

A layer that makes a parameter, or a step that updates its model, stores tracers. Those become
further results of the trace, and their values then take their places.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state, take_current_trace

from jax_scan._accelerate.objects import replace_within, restore

# The globals in which libraries keep the state of a call that is under way, by module.
_AMBIENT = {
    "flax.linen.module": "_context",
    "haiku._src.base": "frame_stack",
    "numpyro.primitives": "_PYRO_STACK",
}


class State:
    """All that the `roots` hold, and the state of any library's call around this one."""

    def __init__(self, *roots: Any) -> None:
        ambient = (
            getattr(sys.modules.get(module), name, None) for module, name in _AMBIENT.items()
        )
        self._roots, self._outer = [*roots, *ambient], get_opaque_trace_state()
        self._before: dict[int, Any] = {}
        self._replace = functools.partial(replace_within, self._roots, rebuilt={})
        self.stored: list[Any] = []  # the tracers that the last trace left there

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Surrounds the function's call, within its trace."""
        self._undo()  # a second trace must find what the first did
        inner = get_opaque_trace_state()
        with take_current_trace() as trace:
            pass
        stored, lent = {}, {}

        # An object that may change only in the trace that made it belongs to this one meanwhile.
        def enter(x: Any) -> Any:
            if type(x) is not type(inner) or x != self._outer:
                return x
            mark = get_opaque_trace_state()
            lent[id(mark)] = mark, x
            return mark

        def leave(x: Any) -> Any:
            if issubclass(type(x), jax.core.Tracer) and x._trace is trace:
                stored[id(x)] = x
            if type(x) is not type(inner) or x != inner:
                return x
            return lent[id(x)][1] if id(x) in lent else self._outer

        self._before = self._replace(enter)
        try:
            yield
        finally:
            self._replace(leave)
            self.stored = list(stored.values())

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """A call that fails leaves no tracer behind."""
        try:
            yield
        except BaseException:
            if self.stored:
                self._undo()
            raise

    def keeps(self, node: Any) -> bool:
        """Whether a result is an object of the state, which the caller must get and not a copy."""
        is_kept = id(node) in self._before and not isinstance(node, (dict, list))
        if is_kept:
            self._roots.append(node)
        return is_kept

    def deliver(self, values: Sequence[Any]) -> None:
        """Takes the values of the `stored` tracers."""
        if by_id := dict(zip(map(id, self.stored), values, strict=True)):
            self._replace(lambda x: by_id.get(id(x), x))

    def _undo(self) -> None:
        for holder, held in self._before.values():
            restore(holder, held)
