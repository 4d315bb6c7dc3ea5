"""Chooses the tile of a compaction. cuda/kernels/select/device_compact.cuh explains the terms."""

import dataclasses
import math

from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core.sizes import KIB, WARP, Expected, ceil_div, ceil_power_of_two

UNIT_BYTES = 32


@dataclasses.dataclass(frozen=True)
class CompactBudget:
    """Every tile is derived from these measured choices. `benchmarks/tune.py` varies them."""

    compact_threads: int = 256
    compact_rounds: int = 4  # doubled for items of 4 bytes or more, which have fewer to list
    compact_tiles: float = 2  # a small input gets fewer rounds, so a multiprocessor has this many
    compact_group: int = 64
    compact_window: int = 4
    compact_prefetch_bytes: int = 4096 * KIB


@dataclasses.dataclass(frozen=True)
class CompactTuning:
    """Each field is a constant of the kernel."""

    threads: int
    rounds: int
    group: int  # 0 if each warp has a row
    window: int
    prefetch: int  # how many tiles ahead a block fetches into L2
    shared_bytes: int


def tune(context: Context, sizes: Expected, unit: int) -> CompactTuning:
    """Returns the tile for rows of `sizes`, of which a thread takes `unit` items at a time."""
    budget = context.budget(CompactBudget)
    units, threads, most = ceil_div(sizes.n, unit), budget.compact_threads, budget.compact_rounds
    most *= 2 if 4 * unit <= UNIT_BYTES else 1
    multiprocessors, group, ahead = context.target.multiprocessors, budget.compact_group, 0
    # A small input is bound by latency, so it gets fewer rounds and more blocks.
    rounds = min(
        math.ceil(sizes.outer * units / (multiprocessors * budget.compact_tiles * threads)), most
    )
    if units <= WARP * rounds:
        rounds, group = ceil_div(units, WARP), 0
    elif units <= threads * rounds:
        threads = ceil_power_of_two(ceil_div(units, rounds))
    elif sizes.outer * units > 4 * multiprocessors * threads * rounds:
        ahead = budget.compact_prefetch_bytes // (threads * rounds * UNIT_BYTES)
    shared_bytes = 2 * threads * unit + 1024
    return CompactTuning(threads, rounds, group, budget.compact_window, ahead, shared_bytes)
