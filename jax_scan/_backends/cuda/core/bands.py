"""Plans a call of symbolic length once for each of a few bands of lengths.

The plan for any length gives each row a large tile of its own, which many short rows would waste.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_scan._backends.context import Context
from jax_scan._shared.forms import Arrays

Build = Callable[[Context], Arrays]


@dataclasses.dataclass(frozen=True)
class BandBudget:
    short_bands: tuple[int, ...] = (64, 512, 4096)  # the longest length of each
    middle_bands: tuple[int, ...] = (8192, 16384)  # for what gains from a row in one large block
    fewest_banded_rows: int = 1024  # fewer waste too little to pay for more kernels

    @property
    def every_band(self) -> tuple[int, ...]:
        return self.short_bands + self.middle_bands


def choose(context: Context, n: Any, bands: dict[int, Build], otherwise: Build) -> Arrays:
    """Runs the first of `bands` whose key is at least `n`.

    Once the length is known XLA drops the other branches, with their scratch.
    """
    passed = sum((jnp.asarray(n) > longest).astype(int) for longest in bands)
    builds = [*bands.values(), otherwise]
    branches = {build: functools.partial(build, context) for build in builds}  # each traced once
    return lax.switch(passed, [branches[x] for x in builds]) if bands else otherwise(context)


def within(
    context: Context, shape: Sequence[Any], axis: int, build: Build, bands: Sequence[int]
) -> dict[int, Build]:
    """Returns `build` for each band, if the length is symbolic and the rows may be many."""

    def up_to(longest: int, context: Context) -> Arrays:
        return build(dataclasses.replace(context, longest=longest))

    budget, symbolic = context.budget(BandBudget), jax.export.is_symbolic_dim
    rows = math.prod([*shape[:axis], *shape[axis + 1 :]])
    matters = symbolic(shape[axis]) and (symbolic(rows) or rows >= budget.fewest_banded_rows)
    return {n: functools.partial(up_to, n) for n in bands if matters}


def by_length(context: Context, shape: Sequence[Any], axis: int, build: Build) -> Arrays:
    short = within(context, shape, axis, build, context.budget(BandBudget).short_bands)
    return choose(context, shape[axis], short, build)
