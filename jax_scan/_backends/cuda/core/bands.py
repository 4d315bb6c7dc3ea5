"""Plans a call of symbolic length once for each of a few bands of lengths.

The plan for any length gives each row a large tile of its own, which many short rows would waste.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_scan._backends.cuda.core.sizes import assuming_at_most

T = TypeVar("T")

SHORT = 64, 512, 4096  # the longest of each band
_FEWEST_ROWS = 1024  # fewer waste too little to pay for more kernels


def choose(n: Any, plans: dict[int, Callable[[], T]], otherwise: Callable[[], T]) -> T:
    """The first of `plans` whose key is at least `n`.

    Once the length is known XLA drops the other branches, with their scratch.
    """
    passed = sum((jnp.asarray(n) > longest).astype(int) for longest in plans)
    return lax.switch(passed, [*plans.values(), otherwise]) if plans else otherwise()


def of_short_rows(
    n: Any, rows: Sequence[Any], build: Callable[[], T]
) -> dict[int, Callable[[], T]]:
    """`build` for each short band, if the length is symbolic and the rows may be many."""

    def within(longest: int) -> T:
        with assuming_at_most(longest):
            return build()

    symbolic, count = jax.export.is_symbolic_dim, math.prod(rows)
    matters = symbolic(n) and (symbolic(count) or count >= _FEWEST_ROWS)
    return {longest: functools.partial(within, longest) for longest in SHORT if matters}


def by_length(shape: Sequence[Any], axis: int, build: Callable[[], T]) -> T:
    """`build()`, which plans for an array of `shape`."""
    rows = [*shape[:axis], *shape[axis + 1 :]]
    return choose(shape[axis], of_short_rows(shape[axis], rows, build), build)
