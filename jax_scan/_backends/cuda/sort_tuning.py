"""Chooses the tiles of a sort. cuda/kernels/device_sort.cuh explains its terms."""

import dataclasses

from jax_scan._backends.cuda.devices import Target
from jax_scan._backends.cuda.sizes import Expected, ceil_div, ceil_power_of_two, floor_power_of_two


@dataclasses.dataclass(frozen=True)
class SortBudget:
    """Measured choices, for 8-byte records. `benchmarks/tune.py` varies them."""

    items: int  # the most records per thread
    team: int  # the most threads that sort one run
    merge_threads: int
    threads: int = 128  # the fewest in a block that sorts several short rows


# The first entry that covers the input's records per multiprocessor applies. A small sort is bound
# by latency, so its threads hold few records.
BUDGETS = (
    (512, SortBudget(items=3, team=512, merge_threads=64)),
    (4096, SortBudget(items=5, team=512, merge_threads=128)),
    (float("inf"), SortBudget(items=15, team=512, merge_threads=256)),
)


@dataclasses.dataclass(frozen=True)
class SortTuning:
    """The tiles' geometry; each field is a constant of the kernels."""

    threads: int
    team: int  # threads per run
    items: int  # records per thread; odd, to spread them over the memory banks
    merge_threads: int

    @property
    def run(self) -> int:
        return self.team * self.items


def tune(sizes: Expected, record_bytes: int, target: Target) -> SortTuning:
    """The tiles for a sort of `sizes`. Only their speed depends on the sizes."""
    load = sizes.outer * sizes.n * sizes.inner / target.multiprocessors
    budget = next(budget for limit, budget in BUDGETS if load <= limit)
    items = max(budget.items * 8 // record_bytes, 3) | 1
    widest = min(
        budget.team, floor_power_of_two((target.shared_bytes - 64) // (items * record_bytes))
    )
    team = min(ceil_power_of_two(ceil_div(sizes.n, items)), widest)
    # The fewest items that need no more merges.
    runs = ceil_power_of_two(ceil_div(sizes.n, team * items))
    items = ceil_div(sizes.n, team * runs) | 1
    return SortTuning(
        max(team, min(budget.threads, widest)), team, items, min(budget.merge_threads, team)
    )
