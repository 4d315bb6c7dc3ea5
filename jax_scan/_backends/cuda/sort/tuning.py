"""Chooses a sort's method and tiles: it tunes each method, and takes the one it expects to win.

The estimates are in microseconds on an H100, and matter only relative to each other.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from jax_scan._backends.context import Context, Target
from jax_scan._backends.cuda.core.sizes import (
    KIB,
    REGISTERS,
    WARP,
    Expected,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
    round_up,
)
from jax_scan._backends.cuda.sort.job import SortJob
from jax_scan._operators import dtypes

RADIX = 256
LONGEST_SYMBOLIC = 2**32  # JAX resolves symbolic sizes in 32 bits
LONGEST_SYMBOLIC_RADIX = 2**30 - 1  # so that counts take 4 bytes
_MERGE_REGISTERS = 23  # what a merging thread needs besides its items
MOST_THREADS = 1024  # of a block
_COUNTER_BYTES, _SUM_BYTES = 4 * (RADIX + WARP) // WARP, 4 * WARP  # for a thread, and of a BlockSum
_BIN_PASSES = 2.8  # a sort by bins takes as long as so many digits
_EVEN_TILES = 16  # a row of up to so many gets tiles of about equal size
_MOST_SCRATCH = 2.2  # times the keys and payloads, unless no method can keep to that


@dataclasses.dataclass(frozen=True)
class SortBudget:
    """Every tile is derived from these measured choices. `benchmarks/tune.py` varies them."""

    methods: str = "merge block_radix radix"
    transposes: int = -1  # 1 or 0 overrides the estimate
    # Mergesort, of 8-byte records. A small sort is bound by latency, so its threads hold few.
    merge_items: int = 17
    compared_items: int = 33  # of 4 bytes, in a large sort by a comparator
    merge_tiles: int = 2  # the most that a block of such a sort takes
    least_compared_load: int = 2**17  # of such a sort, for each multiprocessor
    small_merge_items: int = 5
    tiny_merge_items: int = 3
    team: int = 512  # the most threads that sort one run
    short_row_threads: int = 64
    strided_threads: int = 512  # the most, when more rows would fill more of each cache line
    spanned_bytes: int = 63  # a tile of several rows spans an inner axis of up to this many
    # Radix sort within a block.
    block_items: int = 17
    # If a multiprocessor has at most one row, these are the items for each longest length.
    lone_block_items: tuple[tuple[int, int], ...] = (5, 2560), (9, 9216), (13, 13312), (17, 17408)
    most_block_items: int = 23
    cells_per_owner: int = 4  # of a sort by bins; 0 tries none
    # Radix sort across blocks. Small inputs, and wide items, have blocks of their own.
    shortest_symbolic_radix: int = 2**15
    radix_threads: int = 384
    small_radix_threads: int = 256
    wide_radix_threads: int = 512
    most_narrow_words: int = 3
    most_radix_items: int = 36
    small_radix_items: tuple[int, ...] = (6, 11, 16)
    radix_registers: int = 26  # what a thread needs besides its items and their digits
    stored_items: int = 4
    window: int = 4
    radix_prefetch_bytes: int = 4096 * KIB
    count_threads: int = 512
    count_items: int = 8
    least_copied_count: int = 2**16


# Each field of a tuning is a constant of its kernels, unless its planner passes it at launch.
# Items are per thread.
@dataclasses.dataclass(frozen=True)
class MergeTuning:
    threads: int
    team: int  # threads per run
    items: int  # odd in a team of several, to spread them over the memory banks
    merge_threads: int  # 0 if a row is one run
    record_words: int
    length: int = 0  # of a row, if a block holds several and is planned for just that
    spans: bool = False  # those are whole slices of a strided array
    merge_tiles: int = 1  # that a block merges in turn

    @property
    def run(self) -> int:
        return self.team * self.items


@dataclasses.dataclass(frozen=True)
class BlockRadixTuning:
    threads: int  # for the planned length; a launch takes as many as its own needs
    items: int  # odd
    owners: int  # the fewest threads
    cells: int  # of the sort by bins that is tried first, or 0
    fixed_bytes: int
    thread_bytes: int

    def shared_bytes(self, threads: Any) -> Any:
        return threads * self.thread_bytes + self.fixed_bytes


@dataclasses.dataclass(frozen=True)
class RadixTuning:
    threads: int
    items: int
    shared_bytes: int
    paired: bool  # two columns of 4 bytes travel as one of 8
    window: int  # the tiles that a look-back reads at once
    prefetch: int  # how many tiles ahead a block fetches into L2
    stored: int  # the items that a thread writes at a time
    count_threads: int
    count_items: int
    count_copies: int


class Choice(NamedTuple):
    microseconds: float
    tuning: MergeTuning | BlockRadixTuning | RadixTuning
    transposes: bool = False  # the rows are made contiguous first


def position_bytes(n: int) -> int:
    return 4 if n <= 2**32 else 8


def count_bytes(n: int) -> int:
    """Returns the size of a radix sort's counts, which leave two bits for flags."""
    return 4 if n < 2**30 else 8


def radix_columns(job: SortJob, n: int) -> list[int]:
    """Returns the element sizes of what a radix sort moves."""
    sizes = [dtype.itemsize for dtype in job.keys + job.payloads]
    return sizes + [position_bytes(n)] * job.has_indices


def resident_blocks(threads: int, shared_bytes: int, target: Target) -> int:
    """Returns the blocks that a multiprocessor should hold, leaving a thread 64 registers."""
    return max(1, min(target.blocks_that_fit(shared_bytes), 1024 // threads))


def merge_blocks(tuning: MergeTuning, shared_bytes: int, target: Target) -> int:
    """Returns all the blocks that fit, as one that looks for its splits has no loads in flight."""
    registers = round_up(tuning.items * tuning.record_words + _MERGE_REGISTERS, 8)
    threads = min(REGISTERS // registers, target.most_threads)
    return max(1, min(target.blocks_that_fit(shared_bytes), threads // tuning.merge_threads, 16))


def _marks_itself(job: SortJob, n: int) -> bool:
    """Whether a radix sort's item needs no further word. This mirrors radix_item.cuh."""
    has_position = job.has_indices and position_bytes(n) == 4
    is_bare = not job.has_indices and not job.payloads
    return len(job.keys) == 1 and job.digits <= 4 and (has_position or is_bare)


@dataclasses.dataclass(frozen=True)
class _Tuner:
    sizes: Expected
    job: SortJob
    target: Target
    budget: SortBudget
    is_bounded: bool = False  # `sizes` has only a bound on a symbolic length
    is_transposed: bool = False

    @property
    def rows(self) -> int:
        return self.sizes.outer * self.sizes.inner

    @property
    def load(self) -> float:
        """Items per multiprocessor."""
        return self.rows * self.sizes.n / self.target.multiprocessors

    def waves(self, blocks: int) -> int:
        return ceil_div(blocks, self.target.multiprocessors)

    def moving(self, item_bytes: float) -> float:
        """Estimates the time to read or write so many bytes of each item."""
        return self.load * item_bytes / 21e3

    def striding(self, adjacent_rows: int, lone: bool = False) -> float:
        """Estimates the extra time of strided rows, each step of which is a request to L2.

        A row that is `lone` in its block makes all its requests from one multiprocessor.
        """
        arrays = len(self.job.keys) + len(self.job.moved) + len(self.job.results)
        lines = 1 / min(adjacent_rows, WARP) * min(self.sizes.inner / 8, 1)
        own = lone * self.sizes.n * min(self.sizes.inner / WARP, 1)
        return (self.sizes.inner > 1) * arrays * max(self.load * lines, own) / 600

    def spanning_threads(self, team: int, most: int) -> int:
        """Returns a block size whose teams hold whole slices with few to spare, or else 0."""
        inner, size = self.sizes.inner, self.job.keys[0].itemsize
        if not self.sizes.exact_inner or not size < inner * size <= self.budget.spanned_bytes:
            return 0
        blocks = range(round_up(self.budget.short_row_threads, team), most + 1, max(team, WARP))
        return next((t for t in blocks if 8 * (t % (team * inner)) <= t), 0)

    def record_words(self) -> int:
        """Returns the words in each record that a mergesort moves."""
        job, last = self.job, (self.sizes.n if self.sizes.exact_n else LONGEST_SYMBOLIC) - 1
        if not job.less:
            return ceil_div(job.digits + ceil_div(max(last, 1).bit_length(), 8), 4)
        has_position = job.has_indices or bool(job.payloads)
        return sum(map(dtypes.words, job.keys)) + has_position * position_bytes(last + 1) // 4

    def merge(self) -> Choice:
        n, words = self.sizes.n, self.record_words()
        element = max(4 * words, *self.job.moved_sizes, 0)
        items = self.budget.tiny_merge_items if self.load <= 512 else self.budget.small_merge_items
        if self.load > 4096:
            items = self.budget.merge_items
        items = max(items * 8 // max(element, 8), 3) | 1
        is_large = self.job.less and min(self.load, n) >= self.budget.least_compared_load
        if is_large and element == 4:
            items = self.budget.compared_items
        most = floor_power_of_two((self.target.shared_bytes - 128) // ((items + 1) * element))
        team = min(ceil_power_of_two(ceil_div(n, items)), self.budget.team, most)
        runs = ceil_power_of_two(ceil_div(n, team * items))
        items = ceil_div(n, team * runs) | 1  # the fewest that need no more merges

        threads, merge_threads = team, min(team, 64 if items <= 3 else 128 if items <= 7 else 256)
        spanning = 0
        if runs == 1:
            threads, merge_threads = self.budget.short_row_threads, 0
            if self.sizes.inner > 1 and self.load > 4096:
                threads = min(max(8 * team, 2 * threads), self.budget.strided_threads)
                spanning = self.spanning_threads(team, min(most, self.budget.strided_threads))
            threads = spanning or max(team, min(threads, most))
        if team == 1:
            items = n
        teams = threads // team
        blocks = ceil_div(self.rows, teams) * ceil_div(n, team * items)
        per_block = threads * items * (math.log2(team) + 2) * (words + 0.15) / 9000
        sorting = (
            1.1 + 0.27 * math.log2(team) + self.waves(blocks) * per_block * (1.2 if spanning else 1)
        )
        merging = math.log2(runs) * (2.7 + self.moving(8 * words))
        gathering = (runs > 1) * self.load * len(self.job.moved) / 600
        time = sorting + merging + gathering + (0 if spanning else self.striding(teams))
        needed = sum(dtype.itemsize for dtype in self.job.keys + self.job.payloads)
        allowed = _MOST_SCRATCH * (needed + 4 * self.job.has_indices)
        if min(runs - 1, 2) * 4 * words > allowed and not self.job.less:
            time = math.inf
        length = n if teams > 1 and self.load > 4096 else 0  # a small input's tile serves others
        tiles = 1
        if is_large and runs > 1:  # each split takes a warp, and a pair of runs is whole blocks
            most = min(
                self.budget.merge_tiles, merge_threads // WARP - 1, 2 * team // merge_threads
            )
            tiles = floor_power_of_two(most)
        tuning = MergeTuning(
            threads, team, items, merge_threads, words, length, spanning > 0, tiles
        )
        return Choice(time, tuning)

    def block_radix(self) -> Choice | None:
        n, job, budget = self.sizes.n, self.job, self.budget
        if self.rows <= self.target.multiprocessors:  # latency decides, so a row has many threads
            fitting = (own for own, longest in budget.lone_block_items if n <= longest)
            items, owners = next(fitting, budget.most_block_items), RADIX
        else:
            threads = min(round_up(ceil_div(n, budget.block_items), WARP), MOST_THREADS)
            items, owners = ceil_div(n, threads) | 1, min(floor_power_of_two(threads), RADIX)
        cells = max(budget.cells_per_owner * owners, RADIX)
        if self.is_bounded and n <= RADIX * budget.block_items:  # shorter rows get it too
            owners, cells = min(owners, 2 * WARP), min(cells, 2 * RADIX)
        threads = max(round_up(ceil_div(n, items), WARP), owners)
        if threads > MOST_THREADS or items > budget.most_block_items:
            return None
        thread_bytes = max(_COUNTER_BYTES, 2 * items) + items * max(
            job.digits + 4, *job.moved_sizes, 0
        )
        tiles = [BlockRadixTuning(threads, items, owners, 0, 2 * _SUM_BYTES, thread_bytes)]
        if budget.cells_per_owner and len(job.keys) == 1 and job.digits == 4:
            tiles.insert(
                0, dataclasses.replace(tiles[0], cells=cells, fixed_bytes=4 * (cells + _SUM_BYTES))
            )
        for tile in tiles:
            if tile.shared_bytes(threads) <= self.target.shared_bytes:
                passes = _BIN_PASSES if tile.cells else job.digits + 0.7
                per_row = passes * (round_up(n, WARP * items) + n / items + 60) / 3900
                waiting = 1.8 + (0 if tile.cells else 0.5 * job.digits)
                time = waiting + self.waves(self.rows) * per_row + self.striding(1, lone=True)
                return Choice(time, tile)
        return None

    def radix(self) -> Choice | None:
        if self.sizes.inner > 1:
            return None
        n, target, budget = self.sizes.n, self.target, self.budget
        columns = radix_columns(self.job, n)
        words = sum(ceil_div(size, 4) for size in columns)
        # Larger tiles write longer stretches, and a second block works while the first waits.
        threads, blocks, is_small = budget.radix_threads, 2, self.load <= 8192
        if is_small:
            threads = budget.small_radix_threads
        elif words > budget.most_narrow_words:
            threads, blocks = budget.wide_radix_threads, 1
        if target.shared_bytes <= 128 * KIB:
            threads, blocks = budget.small_radix_threads, 1

        slot_bytes = 4 * (words + (not _marks_itself(self.job, n)))
        fixed = threads * _COUNTER_BYTES + RADIX * count_bytes(n) + 3 * _SUM_BYTES
        registers = min(REGISTERS // (blocks * threads) // 8 * 8, 128) - budget.radix_registers
        items = (target.room(blocks) - fixed) // (threads * slot_bytes)
        items = min(items, 4 * registers // (4 * words + 1), budget.most_radix_items)
        if is_small:  # it takes one wave, of the least tile that allows that
            fitting = (own for own in budget.small_radix_items if own * 2 * threads >= self.load)
            items = min(items, next(fitting, items))
        if (tiles := ceil_div(n, threads * items)) <= _EVEN_TILES:
            items = min(items, round_up(ceil_div(n, threads * tiles), 6 if is_small else 2))
        # Pairs need two arrays of their own, which with the transposed ones is too much scratch.
        tile, paired = threads * items, columns == [4, 4] and not self.is_transposed
        ahead = budget.radix_prefetch_bytes // (tile * sum(columns))
        ahead *= self.waves(self.rows * tiles) > blocks
        moving = threads, items, tile * slot_bytes + fixed, paired, budget.window, ahead
        tuning = RadixTuning(*moving, budget.stored_items, *self.counting())
        one_pass = 3.8 + self.moving(2 * sum(columns) + (1 if paired else 3)) * (1 + 400 / tile)
        return Choice(4 + self.job.digits * one_pass, tuning)

    def counting(self) -> tuple[int, int, int]:
        """Returns the threads, items and copies with which a radix sort counts its digits.

        Clearing and summing a copy of the counters for each bank pays only in a long piece.
        """
        budget, copied_bytes = self.budget, WARP * 4 * RADIX * self.job.digits
        is_long = min(self.load, self.sizes.n) >= budget.least_copied_count
        if is_long and copied_bytes <= self.target.shared_bytes:
            return 2 * budget.count_threads, 2 * budget.count_items, WARP
        return budget.count_threads, budget.count_items, 1

    def choices(self, methods: list[str]) -> list[Choice]:
        return [choice for method in methods if (choice := getattr(self, method)())]


def tune(context: Context, sizes: Expected, job: SortJob, method: str | None = None) -> Choice:
    """Chooses how to sort an array of `sizes`, or any smaller, by any method or the given one.

    Only a mergesort compares, or is planned for any length. It is also what always fits.
    """
    budget = context.budget(SortBudget)
    methods = budget.methods.split() if sizes.exact_n and not job.less else ["merge"]
    methods = [method] if method else methods
    tuner = _Tuner(sizes, job, context.target, budget, context.longest is not None)
    choices = tuner.choices(methods) if budget.transposes < 1 or sizes.inner == 1 else []
    if sizes.inner > 1 and (budget.transposes or method):
        rows = sizes._replace(outer=tuner.rows, inner=1)
        contiguous = dataclasses.replace(tuner, sizes=rows, is_transposed=True)
        arrays = (*job.keys, *job.payloads, *job.results)
        cost = sum(1.5 + contiguous.moving(2 * dtype.itemsize) for dtype in arrays)
        choices += [Choice(time + cost, own, True) for time, own, _ in contiguous.choices(methods)]
    if method:  # it is given for a symbolic length, of which `sizes` has only a bound
        tuner = dataclasses.replace(tuner, sizes=sizes._replace(n=2**24, exact_n=False))
    return min(choices or [tuner.merge()], key=lambda choice: choice.microseconds)
