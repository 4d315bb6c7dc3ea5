"""A user's operator or comparator, traced once, in the form that a primitive holds."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_scan._operators.analysis import Analysis, analyse
from jax_scan._operators.known import Known, recognise
from jax_scan._operators.steps import Steps, flatten

# Only NumPy arrays up to this size are compiled in. JAX's arrays are operands, so that a new value
# needs no new kernel.
_MOST_CONSTANT_ELEMENTS = 1024

_recognise = functools.lru_cache(maxsize=128)(recognise)


def trace(function: Callable[..., Any], avals: Sequence[Any]) -> tuple[Any, list[Any]]:
    """A jaxpr that holds no tracer, and the closed-over arrays that it takes after `avals`."""
    closed = jax.make_jaxpr(function)(*avals)
    hoisted = {
        i: x
        for i, x in enumerate(closed.consts)
        if isinstance(x, jax.Array) or np.size(x) > _MOST_CONSTANT_ELEMENTS
    }
    if not hoisted or closed.effects:
        return closed, []

    def explicit(arguments: Sequence[Any], given: dict[int, Any]) -> list[Any]:
        constants = [given.get(i, x) for i, x in enumerate(closed.consts)]
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *arguments)

    return jax.make_jaxpr(explicit)(avals, hoisted), list(hoisted.values())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Traced:
    """A function that a kernel can run, of `count` leaves twice and then its closed-over arrays."""

    jaxpr: Any
    count: int
    steps: Steps
    analysis: Analysis

    @classmethod
    def of(cls, jaxpr: Any, count: int, *, compares: bool = False) -> "Traced":
        """Raises Unsupported if there is no kernel for it."""
        steps = flatten(jaxpr)
        return cls(jaxpr, count, steps, analyse(steps, count, compares=compares))

    def __call__(self, *arguments: Any) -> list[jax.Array]:
        return jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *arguments)

    def __repr__(self) -> str:
        return f"<{len(self.steps.steps)} steps>"

    @property
    def closed_over(self) -> int:
        return len(self.steps.inputs) - 2 * self.count

    @property
    def known(self) -> list[Known | None]:
        return _recognise(self.analysis)

    def is_recurrence_and_gates(self, leaves: Sequence[int]) -> bool:
        """Whether `leaves` are a recurrence and then its gates, of one inexact type."""
        known, dtypes = self.known[leaves[0]], {self.analysis.leaves[i].dtype for i in leaves}
        is_pair = known is not None and list(leaves[1:]) == [known.gate]
        return is_pair and len(dtypes) == 1 and jnp.issubdtype(dtypes.pop(), jnp.inexact)

    def interned(self) -> "Traced":
        """One object for all functions with equal values, so that eager calls compile once."""
        seen = _first_seen(self.steps, tuple(self.jaxpr.in_avals))
        # The user may since have changed the first one's constants.
        if not seen or flatten(seen[0].jaxpr) != self.steps:
            seen[:] = [self]
        return seen[0]


@functools.lru_cache(maxsize=128)
def _first_seen(*key: Any) -> list[Traced]:
    return []
