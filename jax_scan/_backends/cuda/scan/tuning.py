"""Chooses the tile of a scan, by regime."""

import dataclasses
import math

from jax_scan._backends.context import Context, Target
from jax_scan._backends.cuda.core.sizes import (
    KIB,
    LINE_BYTES,
    WARP,
    Expected,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
    round_up,
)
from jax_scan._backends.cuda.scan.tile import (
    VECTOR_BYTES,
    Footprint,
    ScanTuning,
    bank_conflicts,
    most_threads,
    resident_blocks,
    scratch_bytes,
    shared_bytes,
    stretch,
)
from jax_scan._operators import Unsupported

_SECTOR_BYTES = 32


@dataclasses.dataclass(frozen=True)
class ScanBudget:
    """Every tile is derived from these measured choices. `benchmarks/tune.py` varies them."""

    # Sequences that fit in one tile.
    longest_whole_bytes: int = 72 * KIB
    longest_fused_bytes: int = 108 * KIB  # if a chain cannot serve
    whole_bytes: int = 34 * KIB
    whole_threads: int = 256
    whole_width_bytes: int = 128  # the least of x that a tile of columns takes from each step
    # Sequences chained across tiles. A wide tile is twice as large, to outweigh its scratch.
    chained_bytes: int = 37 * KIB  # adjusted so that some whole number fill a multiprocessor
    chained_threads: int = 128
    chained_width_bytes: int = 256
    ragged_chained_width_bytes: int = 384
    ragged_scale: int = 3  # a ragged tile may be this many times as large, to be that wide
    # A wide tile that computes much is smaller and has half the threads, so that more blocks
    # overlap their phases, and each thread's fixed costs serve more items.
    busy_percent: int = 75
    busy_batch: int = 8
    fused_scratch_scale: int = 3  # fusing saves whole arrays, so it may spend more on scratch
    group: int = 64
    ragged_group: int = 16  # the least, so that groups' slots leave scratch for wide tiles
    short_row_group: int = 4
    window: int = 4
    in_flight: int = 128  # the tiles that all chains together must be able to pass at once
    lone_group_stretches: int = 32  # a chain that runs all at once is one group, up to this size
    prefetch_bytes: int = 6144 * KIB  # how far ahead a chained tile fetches into L2
    cluster: int = 8  # the most tiles
    clustered_input_bytes: int = 16384 * KIB  # larger inputs look back instead
    # Every tile.
    batch: int = 8  # the most
    conflict_percent: int = 15  # what each further way of a bank conflict adds to a thread's time
    short_conflicts: int = 2  # the most ways before a short sequence is split among threads
    vector_conflicts: int = 2  # the most ways, for a row to be read in vectors
    ragged_width_bytes: int = 512  # the most that moves in lines; wider steps move in vectors
    # Small inputs get smaller tiles, down to this, so that each multiprocessor has some.
    smallest_bytes: int = 8 * KIB
    tiles_per_multiprocessor: int = 2
    small_threads: int = 256
    fewest_items: int = 8  # per thread, in a chained tile
    # The tile for the next power of two serves a small input, or a long sequence, about as well.
    rounded_bytes: int = 1024 * KIB
    rounded_steps: int = 2**17


@dataclasses.dataclass(frozen=True)
class _Tuner:
    sizes: Expected
    footprint: Footprint
    target: Target
    budget: ScanBudget
    keeps_sizes: bool
    length: int  # the true one, which `sizes` may round up
    ceiling: int  # no tile is planned to be larger

    @property
    def input_bytes(self) -> int:
        outer, n, inner, *_ = self.sizes
        return outer * n * self.footprint.step_bytes(inner)

    @property
    def is_ragged(self) -> bool:
        """Whether steps start anywhere in a cache line."""
        return self.sizes.inner * self.footprint.size % LINE_BYTES > 0

    @property
    def share(self) -> int:
        """The largest tile that still gives every multiprocessor some."""
        tiles = self.target.multiprocessors * self.budget.tiles_per_multiprocessor
        return min(max(self.input_bytes // tiles, self.budget.smallest_bytes), self.ceiling)

    def largest_link(self, scale: float) -> int:
        blocks = round(self.target.multiprocessor_bytes / (scale * self.budget.chained_bytes))
        return min(self.target.room(max(blocks, 2)), self.ceiling)

    def shaped(self, threads: int, slices: int, columns: int, parts: int, items: int) -> ScanTuning:
        spans = self.sizes.exact_inner and columns >= self.sizes.inner
        width = columns * self.footprint.size
        fills_a_warp = 3 * _SECTOR_BYTES <= width <= self.budget.ragged_width_bytes
        ragged = self.is_ragged and fills_a_warp and not spans
        are_vectors = math.gcd(self.sizes.inner, columns) % self.footprint.vector == 0
        fits = columns == self.sizes.inner > 1 if spans else are_vectors and not ragged
        is_sure, word = self.keeps_sizes and self.sizes.exact_inner, self.footprint.word
        stride = self.sizes.inner % word + word if ragged and is_sure and word > 1 else 0
        geometry = threads, slices, columns, parts, items
        return ScanTuning(*geometry, spans, ragged, fits and is_sure, stride=stride)

    def step_bytes(self, columns: int) -> int:
        return self.footprint.step_bytes(columns, self.shaped(1, 1, columns, 1, 1).piece)

    def strip_bytes(self, columns: int) -> float:
        """Returns the size of a tile that would hold `columns` whole sequences."""
        return self.sizes.n * self.step_bytes(columns) if self.sizes.exact_n else math.inf

    def columns(self, width_bytes: int) -> int:
        return round_up(self._even_columns(width_bytes), self.footprint.width)

    def _even_columns(self, width_bytes: int) -> int:
        """Returns about `width_bytes` of columns, such that the last tile across is not thin."""
        inner, size = self.sizes.inner, self.footprint.size
        usual = max(width_bytes // size, 2)
        if not self.sizes.exact_inner or round_up(inner, usual) <= inner * 9 // 8:
            return min(usual, inner) if self.sizes.exact_inner else usual
        tiles = round(inner / usual)
        return inner if tiles <= 1 else round_up(ceil_div(inner, tiles), VECTOR_BYTES // size)

    def finished(self, tile: ScanTuning) -> ScanTuning:
        """Adds a few items to `tile` if that spares bank conflicts, and chooses their batch."""
        size, (_, n, inner, *_) = self.footprint.size, self.sizes
        extras = range(max(8 // size, 2) if tile.parts > 1 else 1)
        options = (dataclasses.replace(tile, items=tile.items + extra) for extra in extras)

        def cost(option: ScanTuning) -> int:
            ways = bank_conflicts(option, size, n, inner)
            return option.items * (100 + self.budget.conflict_percent * (ways - 1))

        tile = min(options, key=cost)
        # Each batch waits once for shared memory, and so does each item that is left over.
        most = min(max(self.budget.batch * 4 // self.footprint.state, 2), self.budget.batch)
        most = min(most, self.footprint.most_batch)
        batch = min(range(1, most + 1), key=lambda batch: sum(divmod(tile.items, batch)))
        return dataclasses.replace(tile, batch=batch)

    def whole(self, columns: int) -> ScanTuning:
        """Returns a tile of as many whole sequences as the budget allows, at least `columns`."""
        tile = self._whole(columns, self.budget.whole_threads)
        # Several folds each pay for joining a row's warps, so a large input has fewer of them.
        if self.footprint.is_whole and tile.parts > WARP and self.share >= self.budget.whole_bytes:
            return self._whole(columns, self.budget.whole_threads // 2)
        return tile

    def _whole(self, columns: int, threads: int) -> ScanTuning:
        outer, n, inner, *_ = self.sizes
        tile_bytes = min(self.share, self.budget.whole_bytes)
        element = self.step_bytes(columns) / columns
        most_items = max(int(self.budget.whole_bytes / (threads * element)), 3)
        if self.share > 2 * tile_bytes and n * element * columns > tile_bytes:
            most_items = ceil_div(n, floor_power_of_two(threads // columns))  # the tile must grow
        elif n > most_items:  # threads must cooperate anyway, so let a small input have more
            most_items = max(int(tile_bytes / (threads * element)), 3)
        parts = ceil_power_of_two(ceil_div(n, most_items))
        first_try = self.shaped(threads, 1, columns, parts, ceil_div(n, parts))
        ways = bank_conflicts(self.finished(first_try), self.footprint.size, n, inner)
        is_read_whole = self.footprint.size < 4 and self.in_vectors(first_try)
        if n >= 16 and ways > self.budget.short_conflicts and not is_read_whole:
            # Rows start on vectors, so it takes four parts to reach every bank.
            parts = max(parts, 4 // math.gcd(columns, WARP))
        parts = min(parts, floor_power_of_two(most_threads(self.footprint) // columns))

        sequences = max(int(tile_bytes / (n * element)), 1)
        if sequences > (per_round := max(threads // parts, 1)):
            sequences -= sequences % per_round
        if sequences >= inner and self.sizes.exact_inner:
            columns = inner
        elif sequences >= 2 * columns:
            columns = self.columns(floor_power_of_two(sequences) * self.footprint.size)
        slices = max(1, min(sequences // columns, outer))

        needed = round_up(slices * columns * parts, WARP)
        if slices > 1 or needed > 2 * threads:
            needed = min(needed, threads)
        threads = round_up(needed, parts * math.gcd(columns, WARP))
        tile = self.shaped(threads, slices, columns, parts, ceil_div(n, parts))
        return self.in_vectors(tile) or self.finished(tile)

    def in_vectors(self, tile: ScanTuning) -> ScanTuning | None:
        """Returns `tile` with constant places, if its threads can then read their rows in vectors.

        Threads that lie an odd number of vectors apart have no bank conflicts.
        """
        vector, inner = self.footprint.vector, self.sizes.inner
        if not self.keeps_sizes or inner > 1 or tile.steps != self.length or tile.items % vector:
            return None
        if tile.parts > 1 and math.gcd(tile.items // vector, 8) > self.budget.vector_conflicts:
            return None
        batch = 8 if self.footprint.most_batch >= 8 else 4
        return dataclasses.replace(tile, full=True, batch=math.gcd(tile.items, batch))

    def link(self, columns: int, steps: int, threads: int) -> ScanTuning:
        """Cuts a strip of `columns` into equal tiles of about `steps`, and returns one."""
        threads = min(threads * 4 // 3, most_threads(self.footprint))  # parts round it down
        threads = min(threads, max(steps * columns // self.budget.fewest_items, 64))
        parts = floor_power_of_two(threads // columns)
        links = ceil_div(self.sizes.n, max(steps, 1))
        items = ceil_div(self.sizes.n, links * parts)
        threads = round_up(parts * columns, WARP)
        return self.finished(self.shaped(threads, 1, columns, parts, items))

    def clustered(self) -> ScanTuning | None:
        """Returns a cluster's tile for a small input, whose latency a cluster hides best."""
        most = min(self.budget.cluster, self.target.cluster)
        if most < 2 or self.input_bytes > self.budget.clustered_input_bytes:
            return None
        width = self.budget.whole_width_bytes
        while (strip := self.strip_bytes(self.columns(width))) > most * self.share:
            if width <= _SECTOR_BYTES:
                break
            width //= 2
        if not 2 * self.share < strip <= most * min(self.largest_link(2) * 0.9, 4 * self.share):
            return None
        links = min(ceil_div(int(strip), self.share), most)
        tile = self.link(
            self.columns(width), ceil_div(self.sizes.n, links), self.budget.small_threads
        )
        return dataclasses.replace(tile, cluster=ceil_div(self.sizes.n, tile.steps))

    def grouped(self, tile: ScanTuning) -> ScanTuning:
        """Chooses how `tile` looks back: its group, its window and how far it prefetches."""
        (outer, n, inner, *_), footprint = self.sizes, self.footprint
        chains, links = outer * ceil_div(inner, tile.columns), ceil_div(n, tile.steps)
        group = self.budget.in_flight // (self.budget.window * chains)
        group = min(max(group, self.budget.ragged_group if tile.ragged else 8), self.budget.group)
        group = min(ceil_power_of_two(group), tile.parts * stretch(footprint))
        tile = dataclasses.replace(tile, group=group, window=self.budget.window)

        resident = self.target.multiprocessors * resident_blocks(tile, footprint, self.target)
        if chains * links <= resident:
            # One group saves a trip through L2. A segmented tile mostly needs only its neighbour.
            most = min(self.budget.lone_group_stretches // tile.columns, tile.parts) * stretch(
                footprint
            )
            lone = max(ceil_power_of_two(links), group)
            if lone <= most and not footprint.is_segmented:
                tile = dataclasses.replace(tile, group=lone)
        elif not tile.ragged:  # a ragged tile is short of requests, which prefetching would spend
            ahead = self.budget.prefetch_bytes // (tile.steps * self.step_bytes(tile.columns))
            tile = dataclasses.replace(tile, prefetch=ahead)
            # A small group has fewer totals to wait for, and costs nothing if one window still
            # reaches the row's start. Columns would pay for its slots in scratch.
            if tile.columns == 1 and links <= self.budget.short_row_group * tile.window:
                tile = dataclasses.replace(tile, group=min(group, self.budget.short_row_group))
        if footprint.is_busy and chains >= self.budget.in_flight:  # the group before has long ended
            tile = dataclasses.replace(tile, window=1)
        # Each group in the window costs registers, so it is no wider than the chain can fill.
        groups = max((links - 1) // tile.group, 1) if self.sizes.exact_n else tile.window
        return dataclasses.replace(tile, window=min(tile.window, groups))

    def in_whole_batches(self, tile: ScanTuning) -> ScanTuning:
        """Shortens a busy tile so that no item is left over, as few warps would hide its waits."""
        batch = min(self.budget.busy_batch, self.footprint.most_batch, tile.items)
        if tile.adjacent_lanes < WARP or self.footprint.state > 8:  # conflicts or registers decide
            return tile
        return dataclasses.replace(tile, items=tile.items - tile.items % batch, batch=batch)

    def looking_back(self, columns: int, scale: int) -> ScanTuning:
        is_busy = self.footprint.is_busy and scale > 1
        largest = self.largest_link(scale * self.budget.busy_percent / 100 if is_busy else scale)
        threads = scale * self.budget.chained_threads // (1 + is_busy)
        threads = self.budget.small_threads if self.share < largest else threads
        steps = min(self.share, largest) // self.step_bytes(columns)
        while True:
            tile = self.link(columns, steps, threads)
            tile = self.grouped(self.in_whole_batches(tile) if is_busy else tile)
            if shared_bytes(tile, self.footprint) <= largest or steps <= tile.parts:
                return tile
            steps -= tile.parts

    def chained(self) -> ScanTuning:
        """Returns the widest tile that looks back within its share of a large input for scratch."""
        (_, n, inner, *_), footprint = self.sizes, self.footprint
        is_large = self.share >= self.largest_link(2)
        widens = is_large and self.is_ragged and inner * footprint.size > LINE_BYTES
        widest = (
            self.budget.ragged_chained_width_bytes if widens else self.budget.chained_width_bytes
        )
        by_state = (512 if widens else 256) // footprint.state * footprint.size
        allowed = footprint.scratch_share * n * footprint.step_bytes(inner)
        if footprint.is_fused:  # its narrow arrays still move in whole lines
            by_state, allowed = max(by_state, LINE_BYTES), allowed * self.budget.fused_scratch_scale
        widest = min(widest, by_state)
        for width in range(widest, 0, -VECTOR_BYTES):
            columns = self.columns(width)
            least = 2 if 2 * footprint.state * columns > LINE_BYTES else 1
            for scale in range(least, (self.budget.ragged_scale if widens else least) + 1):
                tile = self.looking_back(columns, scale)
                scratch = inner * sum(scratch_bytes(tile, footprint, (n - 1) // tile.steps))
                if not is_large or scratch < allowed:
                    return tile
        return tile

    def tile(self) -> ScanTuning:
        if not self.footprint.is_whole and (tile := self.clustered()):
            return tile
        # A ragged step touches one line more than it fills, which matters less the wider it is.
        ragged_widths = self.budget.ragged_width_bytes, self.budget.ragged_width_bytes // 2
        for width in ragged_widths if self.is_ragged else (self.budget.whole_width_bytes,):
            columns = self.columns(width)
            if self.strip_bytes(columns) <= min(self.budget.longest_whole_bytes, self.ceiling):
                return self.whole(columns)
        if not self.footprint.is_whole:
            return self.chained()
        # Fusing whole sequences saves so much that a narrow tile, or a large one, still gains.
        columns = self.columns(2 * _SECTOR_BYTES)
        if self.strip_bytes(columns) > min(self.budget.longest_fused_bytes, self.ceiling):
            raise Unsupported("a row does not fit a block")
        return self.whole(columns)


def _rounded(sizes: Expected, footprint: Footprint, budget: ScanBudget) -> Expected:
    """Rounds the sizes up where that costs little, so that a range of shapes shares a kernel."""
    outer, n, inner, *_ = sizes
    step_bytes = outer * footprint.step_bytes(inner)
    costs_little = n * step_bytes <= budget.rounded_bytes or n >= budget.rounded_steps
    if costs_little and not footprint.is_whole:
        n = ceil_power_of_two(n)
        if n * step_bytes <= budget.smallest_bytes and n.bit_length() % 2 == 0:
            n *= 2  # what fits the smallest tile goes by powers of four
    return sizes._replace(outer=ceil_power_of_two(outer), n=n)


def tune(context: Context, sizes: Expected, footprint: Footprint) -> ScanTuning:
    """Returns the tile for a scan of `sizes`. It serves smaller ones too, if they can shrink."""
    target, budget = context.target, context.budget(ScanBudget)
    ceiling, rounded = target.shared_bytes, _rounded(sizes, footprint, budget)
    while True:
        tuner = _Tuner(rounded, footprint, target, budget, context.keeps_sizes, sizes.n, ceiling)
        tile = tuner.tile()
        if shared_bytes(tile, footprint) <= target.shared_bytes:
            return tile
        if ceiling < KIB:
            raise Unsupported("its arrays do not fit a block")
        ceiling = ceiling * 7 // 8
