"""Chooses the tile of a segment reduction. cuda/kernels/scan/segment_fold.cuh has the terms."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core.sizes import WARP, Expected, ceil_div, ceil_power_of_two


@dataclasses.dataclass(frozen=True)
class SegmentBudget:
    """Every tile is derived from these measured choices."""

    segment_threads: int = 256
    narrow_threads: int = 512  # for teams of up to 4, so that one block takes all the ends
    segment_bytes: int = 64  # that a thread loads in a round
    most_segment_items: int = 8  # twice this if a team has a thread for each element
    segment_warps: int = 32  # on a multiprocessor
    segment_waves: float = 1
    most_rounds: int = 64  # which bounds the roundings of a warp's running total
    last_rounds: int = 3  # one block takes this many in less time than a further launch
    shortest_own_row: int = 1024  # shorter ones are joined, or most of a block would be idle
    # XLA's scatter of sorted ids is as fast below these sizes.
    least_narrow_items: int = 2**18
    least_wide_elements: int = 2**26
    # XLA's atomics are slower than a sort if this many elements meet in so few results.
    least_crowded_items: int = 2**18
    most_crowded_results: int = 1024


@dataclasses.dataclass(frozen=True)
class SegmentTuning:
    """Each field is a constant of the kernels."""

    threads: int
    team: int
    vector: int
    items: int
    shared_bytes: int
    cleared: int = 4  # the vectors that a thread fills with the identity

    @property
    def round(self) -> int:
        """The steps that a warp takes at once."""
        return WARP // self.team * self.items


def beats_a_scatter(budget: SegmentBudget, shape: Sequence[Any], axis: int) -> bool:
    """Whether the kernels are faster than XLA for sorted ids. Its threads join in on wide items."""
    if any(map(jax.export.is_symbolic_dim, shape)):
        return True
    items, width = math.prod(shape[: axis + 1]), math.prod(shape[axis + 1 :])
    if width <= 16:
        return items >= budget.least_narrow_items
    return width % 4 == 0 and items * width >= budget.least_wide_elements


def tune(context: Context, sizes: Expected, size: int) -> SegmentTuning:
    """Returns the tile for elements of `size` bytes. The inner size is the width."""
    budget, width = context.budget(SegmentBudget), sizes.inner
    if not sizes.exact_inner:
        team, vector = WARP, 1
    elif width * max(size, 4) <= 16 or width == 1:
        team, vector = 1, width
    else:
        vector = min(width & -width, 16 // size, 8)
        team = min(ceil_power_of_two(width // vector), WARP)
    items = budget.segment_bytes // ceil_power_of_two(vector * size)
    most = budget.most_segment_items << (vector == 1 and team > 1)
    items = min(items, most, 32 // ceil_power_of_two(vector))
    warps = ceil_power_of_two(ceil_div(sizes.n, WARP // team * items))
    warps = min(warps, (budget.narrow_threads if team <= 4 else budget.segment_threads) // WARP)
    shared_bytes = 2 * warps * (team * vector * max(size, 4) + 8) + 16
    return SegmentTuning(WARP * warps, team, vector, items, shared_bytes)


def blocks_by_level(context: Context, sizes: Expected, tuning: SegmentTuning) -> list[int]:
    """Returns how many blocks share a row's steps in each launch. The last has one."""
    budget, warps = context.budget(SegmentBudget), tuning.threads // WARP
    lanes = sizes.outer * ceil_div(sizes.inner, tuning.team * tuning.vector)
    at_once = budget.segment_warps * context.target.multiprocessors // warps
    wanted = max(int(budget.segment_waves * at_once) // lanes, 1)

    def blocks_for(steps: int) -> int:
        rounds = ceil_div(steps, warps * tuning.round)
        # The scratch grows with the blocks, so a guessed length must not add to them.
        each = min(ceil_div(rounds, wanted), budget.most_rounds if sizes.exact_n else rounds)
        return 1 if rounds <= budget.last_rounds else ceil_div(rounds, each)

    levels = [blocks_for(sizes.n)]
    while levels[-1] > 1:
        levels.append(blocks_for(2 * levels[-1]))
    return levels
