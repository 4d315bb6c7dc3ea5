"""Chooses a top-k's method and tiles: it tunes each method, and takes the one it expects to win.

The estimates are in microseconds on an H100, and matter only relative to each other.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_scan._backends.cuda.devices import Target
from jax_scan._backends.cuda.sizes import (
    WARP,
    Expected,
    ceil_div,
    ceil_power_of_two,
    round_up,
)

LONGEST = 2**31  # indices are int32
_SELECT_BYTES = 1600  # a bound on the shared memory of a block, besides its lists


@dataclasses.dataclass(frozen=True)
class TopKBudget:
    """The measured choices from which every tile is derived. `benchmarks/tune.py` varies them."""

    top_k_methods: str = "network tree"  # the sort takes what they leave
    # A network.
    most_kept_words: int = 32
    network_threads: int = 256
    network_items: int = 8
    # A tree, of 4-byte values. Its block holds few items per thread, unless it has 1024 threads.
    select_items: int = 16
    lone_select_items: int = 4  # if a multiprocessor has at most one row
    most_select_items: int = 24
    most_select_threads: int = 1024
    spare_percent: int = 12  # the room for items beyond k, which saves passes
    reduce_threads: int = 256
    reduce_bytes: int = 64  # per thread


BUDGET = TopKBudget()


# Each field of a tuning is a constant of its kernels. Items are per thread.
@dataclasses.dataclass(frozen=True)
class NetworkTuning:
    threads: int
    team: int  # threads per row
    kept: int  # k, up to a power of two
    items: int
    vector: int  # the items of one load; it divides n
    shared_bytes: int


@dataclasses.dataclass(frozen=True)
class TreeTopKTuning:
    threads: int
    items: int
    group: int  # 1 if the block holds a whole row
    sorters: int  # the threads that sort the chosen items
    sort_items: int
    shared_bytes: int
    reduce_threads: int
    reduce_items: int


class Choice(NamedTuple):
    microseconds: float
    tuning: NetworkTuning | TreeTopKTuning
    transposes: bool = False  # the rows are made contiguous first


def record_words(sizes: Expected, size: int) -> int:
    last = (sizes.n if sizes.exact_n else LONGEST) - 1
    return ceil_div(size + ceil_div(max(last, 1).bit_length(), 8), 4)


@dataclasses.dataclass(frozen=True)
class _Tuner:
    sizes: Expected
    k: int
    size: int  # of a value
    target: Target

    @property
    def rows(self) -> float:
        """Per multiprocessor."""
        return self.sizes.outer * self.sizes.inner / self.target.multiprocessors

    @property
    def words(self) -> int:
        return record_words(self.sizes, self.size)

    @property
    def reading(self) -> float:
        return self.rows * self.sizes.n * self.size / 21e3

    def network(self) -> Iterator[Choice]:
        (_, n, inner, exact, _), kept = self.sizes, ceil_power_of_two(self.k)
        if kept * self.words > BUDGET.most_kept_words or not exact:
            return
        threads, levels = BUDGET.network_threads, math.log2(kept)
        exchange = 4 * self.words - 2  # instructions
        sorting, merging = (
            exchange * kept * levels * (levels + 1) / 5,
            exchange * kept * (levels + 1) / 2,
        )
        for team in (2**power for power in range(threads.bit_length())):
            items = max(kept, min(BUDGET.network_items, ceil_power_of_two(ceil_div(n, team))))
            vector = 1 if inner > 1 else math.gcd(n, items, 16 // self.size)
            own, merges = round_up(ceil_div(n, team), items), math.log2(team)
            work = own * (9 + (sorting + merging) / kept) + 60 + merges * (merging + 4 * kept + 10)
            # L2 serves a request for each line that a warp touches.
            adjacent = min(threads // team, WARP, inner) if inner > 1 else min(team, WARP) * vector
            requests = (
                self.rows
                * n
                / min(max(adjacent, 32 // self.size * (inner == 1)), 128 // self.size)
                / 600
            )
            latency = own / items * 0.45 + work / 900
            time = 2 + max(
                self.rows * team * work / 115e3 + self.reading / 3, self.reading, requests, latency
            )
            shared_bytes = kept * (threads + 1) * 4 * self.words
            yield Choice(time, NetworkTuning(threads, team, kept, items, vector, shared_bytes))

    def block(self, count: int, group: int) -> TreeTopKTuning | None:
        """The tuning whose block holds `count` items, if one does."""
        scale = max(self.size // 4, 1)
        items = BUDGET.lone_select_items if self.rows <= 1 else BUDGET.select_items // scale
        sorters = max(ceil_power_of_two(ceil_div(self.listed, 5)), WARP)
        sorters = min(sorters, BUDGET.most_select_threads)
        threads = round_up(ceil_div(count, items), WARP)
        threads = min(max(threads, sorters), BUDGET.most_select_threads)
        items, sort_items = ceil_div(count, threads), ceil_div(self.listed, sorters) | 1
        listed = max(sorters * sort_items, threads * items // group * (group > 1))
        shared_bytes = _SELECT_BYTES + max(8 * listed, 4 * self.words * sorters * sort_items)
        if items > BUDGET.most_select_items // scale or shared_bytes > self.target.shared_bytes:
            return None
        if sort_items > 7:
            return None
        reducers, stretch = BUDGET.reduce_threads, min(BUDGET.reduce_bytes // self.size, 32)
        return TreeTopKTuning(
            threads, items, group, sorters, sort_items, shared_bytes, reducers, stretch
        )

    @property
    def listed(self) -> int:
        return self.k + self.k * BUDGET.spare_percent // 100 + 4

    def selecting(self, tile: TreeTopKTuning, levels: int, group: int) -> float:
        """The time of the blocks, which go through `levels` above the row's own."""
        count, rounds = tile.threads * tile.items, math.log2(tile.sorters)
        level = (count * 18 + tile.threads * 90) / 115e3
        sorting = tile.sorters * rounds * (50 + 15 * tile.sort_items) / 115e3
        strided = min(count, self.sizes.n) / 600 * (self.sizes.inner > 1)
        work = (levels + 1) * level + sorting + strided
        latency = 2 + (levels + 1) * 0.9 + rounds * 0.2
        return latency + max(self.rows, 1) * work

    def tree(self) -> Iterator[Choice]:
        n = self.sizes.n
        if self.sizes.exact_n and (tile := self.block(n, 1)):
            yield Choice(self.selecting(tile, 0, 1) + self.reading / 2, tile)
        for power in range(2, 9):
            group = 2**power
            # A symbolic length gets as many levels as it turns out to need.
            for levels in range(1, 32 // power + 1):
                count = group * max(self.listed, ceil_div(n, group ** (levels + 1)))
                if (tile := self.block(count, group)) and group <= WARP * tile.reduce_items:
                    building = self.reading * (1 + 3 / group) + 1.7 * levels
                    yield Choice(building + self.selecting(tile, levels, group), tile)

    def choices(self) -> list[Choice]:
        return [choice for name in BUDGET.top_k_methods.split() for choice in getattr(self, name)()]


def tune(sizes: Expected, k: int, size: int, target: Target) -> Choice | None:
    """How to find the top `k` of values of `size` bytes, or None if no kernel takes so many."""
    as_it_lies = _Tuner(sizes, k, size, target)
    choices = as_it_lies.choices()
    if sizes.inner > 1:
        contiguous = _Tuner(
            sizes._replace(outer=sizes.outer * sizes.inner, inner=1), k, size, target
        )
        cost = 3 + 2 * contiguous.reading * (1 + 2 * k / sizes.n)
        choices += [Choice(time + cost, tuning, True) for time, tuning, _ in contiguous.choices()]
    return min(choices, key=lambda choice: choice.microseconds, default=None)
