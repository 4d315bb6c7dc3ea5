"""Chooses the tile of a scan. cuda/kernels/device_scan.cuh explains its terms."""

import dataclasses
import math

from jax_scan._backends.cuda.devices import Target
from jax_scan._backends.cuda.sizes import (
    Expected,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
    round_up,
)

KIB = 1024
_WARP = 32
_LINE_BYTES = 128


@dataclasses.dataclass(frozen=True)
class ScanBudget:
    """The measured choices from which every tile is derived. `benchmarks/tune.py` varies them."""

    # Sequences that fit in one tile.
    longest_whole_bytes: int = 72 * KIB
    whole_bytes: int = 34 * KIB
    whole_threads: int = 256
    # Sequences chained across tiles.
    chained_bytes: int = 68 * KIB
    chained_threads: int = 512
    window: int = 64  # the most tiles that a look-back watches
    prefetch_bytes: int = 4096 * KIB  # how far ahead a chained tile fetches into L2
    # Small inputs get smaller tiles, down to this, so that each multiprocessor has some.
    smallest_bytes: int = 8 * KIB
    tiles_per_multiprocessor: int = 2


BUDGET = ScanBudget()


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The sizes in bytes of what a scan keeps."""

    staged: tuple[int, ...]  # an element of each array in shared memory, x first; without keys
    key: int  # 0 without keys
    state: int
    carry: int

    @property
    def element(self) -> int:
        return sum(self.staged) + self.key


@dataclasses.dataclass(frozen=True)
class ScanTuning:
    """A tile's geometry; each field is a constant of the kernel."""

    threads: int
    slices: int
    columns: int
    parts: int  # threads per sequence
    items: int  # steps per thread
    window: int = 0  # 0 unless tiles are chained
    prefetch: int = 0  # in tiles

    @property
    def steps(self) -> int:
        return self.parts * self.items

    @property
    def lanes(self) -> int:
        return _lanes(self.columns)


def _lanes(columns: int) -> int:
    return math.gcd(columns, _WARP)


def _spread_over_banks(items: int, columns: int, size: int) -> int:
    """The least count from `items` up that starts the parts of a warp in different banks."""
    if _lanes(columns) == _WARP:
        return items
    unit = max(1, 4 // (size * _lanes(columns)))  # items to a bank
    return (ceil_div(items, unit) | 1) * unit


def shared_bytes(tuning: ScanTuning, footprint: Footprint) -> int:
    """A bound on the kernel's shared memory, which the kernel checks as it compiles."""

    def stage(size: int, steps: int) -> int:
        vector, items = 16 // size, steps * tuning.columns
        slice_gap = vector if items >= 2 * vector else 0
        step_gaps = steps * (vector - 1) if tuning.columns > 1 else 0
        return round_up((tuning.slices * (items + max(slice_gap, step_gaps)) + vector) * size, 16)

    stages = sum(stage(size, tuning.steps) for size in footprint.staged)
    keys = stage(footprint.key, tuning.steps + 1) if footprint.key else 0
    span = footprint.state + min(footprint.state, 16)
    crosses_warps = tuning.parts * tuning.lanes > _WARP
    totals = span * (tuning.threads // _WARP * tuning.lanes if crosses_warps else 1)
    carries = footprint.carry * (tuning.columns if tuning.window else 1)
    return round_up(stages + keys + totals + carries + 64, 16)


def resident_blocks(tuning: ScanTuning, footprint: Footprint, target: Target) -> int:
    """How many blocks a multiprocessor should hold, while leaving a thread enough registers."""
    by_memory = (target.shared_bytes + KIB) // (shared_bytes(tuning, footprint) + KIB)
    threads = 1536 if footprint.carry <= 8 and target.shared_bytes > 64 * KIB else 1024
    threads //= 2 if footprint.carry > 16 else 1
    return max(1, min(by_memory, threads // tuning.threads, 16))


def _whole(sizes: Expected, columns: int, footprint: Footprint, tile_bytes: int) -> ScanTuning:
    """A tile of as many whole sequences as `tile_bytes` allows."""
    size, threads = footprint.staged[0], BUDGET.whole_threads
    most_items = max(BUDGET.whole_bytes // (threads * footprint.element), 3)
    if sizes.n > most_items:  # threads must cooperate anyway, so let a small input have more
        most_items = max(tile_bytes // (threads * footprint.element), 3)
    parts = ceil_power_of_two(ceil_div(sizes.n, most_items))
    if sizes.n >= 16:  # rows start on vectors, so it takes four parts to reach every bank
        parts = max(parts, 4 // _lanes(columns))
    parts = min(parts, floor_power_of_two(_most_threads(footprint) // columns))
    items = ceil_div(sizes.n, parts)
    if parts > 1:
        items = _spread_over_banks(items, columns, size)

    per_round = max(threads // parts, 1)
    sequences = max(tile_bytes // (parts * items * footprint.element), 1)
    if sequences > per_round:
        sequences -= sequences % per_round
    if sequences >= sizes.inner:
        columns = sizes.inner
    elif sequences > columns:
        columns *= floor_power_of_two(sequences // columns)
    slices = max(1, min(sequences // columns, sizes.outer))

    needed = round_up(slices * columns * parts, _WARP)
    threads = needed if needed <= _most_threads(footprint) and slices == 1 else min(needed, threads)
    threads = round_up(threads, parts * _lanes(columns))
    return ScanTuning(threads, slices, columns, parts, items)


def _chained(
    sizes: Expected, columns: int, footprint: Footprint, tile_bytes: int, target: Target
) -> ScanTuning:
    """A tile of about `tile_bytes` that holds a stretch of `columns` sequences."""
    size = footprint.staged[0]
    threads = min(BUDGET.chained_threads, _most_threads(footprint))
    threads = min(threads, max(tile_bytes // (8 * footprint.element), 64))
    parts = floor_power_of_two(threads // columns)
    gaps = 12 * (len(footprint.staged) + (footprint.key > 0)) if columns > 1 else 0
    row_bytes = columns * footprint.element + gaps
    items = max(tile_bytes // (parts * row_bytes), 1)
    links = ceil_div(sizes.n, parts * items)
    items = _spread_over_banks(ceil_div(sizes.n, links * parts), columns, size)  # even them out
    tuning = ScanTuning(round_up(parts * columns, _WARP), 1, columns, parts, items, window=1)

    # The nearest carry lags by the tiles of one chain that run together.
    chains = sizes.outer * ceil_div(sizes.inner, columns)
    resident = target.multiprocessors * resident_blocks(tuning, footprint, target)
    deepest = min(parts, _WARP) * max(32 // footprint.carry, 1)  # what registers hold
    window = min(ceil_power_of_two(min(2 * resident // chains, links)), BUDGET.window, deepest)
    prefetch = BUDGET.prefetch_bytes // (tuning.steps * columns * footprint.element)
    if chains * links <= resident:
        prefetch = 0
    return dataclasses.replace(tuning, window=window, prefetch=prefetch)


def _most_threads(footprint: Footprint) -> int:
    return 1024 if footprint.carry <= 8 else 512 if footprint.carry <= 16 else 256


def tune(sizes: Expected, footprint: Footprint, target: Target) -> ScanTuning:
    """The tile for a scan of `sizes`. Only its speed depends on `outer` and `inner`."""
    columns = min(sizes.inner, max(_WARP, _LINE_BYTES // footprint.staged[0]))
    total = sizes.outer * sizes.n * sizes.inner * footprint.element
    share = total // (target.multiprocessors * BUDGET.tiles_per_multiprocessor)
    limit = max(share, BUDGET.smallest_bytes)
    longest_whole = BUDGET.longest_whole_bytes
    while True:
        if sizes.exact_n and sizes.n * columns * footprint.element <= longest_whole:
            tuning = _whole(sizes, columns, footprint, min(limit, BUDGET.whole_bytes))
        else:
            tuning = _chained(sizes, columns, footprint, min(limit, BUDGET.chained_bytes), target)
        if shared_bytes(tuning, footprint) <= target.shared_bytes:
            return tuning
        limit = longest_whole = min(limit, longest_whole, target.shared_bytes) // 2
