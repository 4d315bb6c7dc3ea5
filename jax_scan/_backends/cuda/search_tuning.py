"""Chooses the tile of a search. cuda/kernels/device_search.cuh explains the terms."""

import dataclasses

from jax_scan._backends.cuda.devices import Target
from jax_scan._backends.cuda.sizes import KIB, Expected, ceil_div, ceil_power_of_two

NODE_BITS = 3
_LEAST_INDEXED_LEVELS = 8


@dataclasses.dataclass(frozen=True)
class SearchBudget:
    """The measured choices from which every tile is derived. `benchmarks/tune.py` varies them."""

    search_threads: int = 256  # doubled until a multiprocessor's trees fit in its shared memory
    search_items: int = 8
    global_search_items: int = 2  # if some steps are in global memory
    search_resident_threads: int = 1024
    tree_bytes: int = 128 * KIB
    tree_keys_per_query: int = 2  # the most, counting the queries of the tree's own block
    keys_per_indexed_query: int = 32  # the most; fewer queries do not repay an index
    least_indexed_queries: int = 2**17
    probes_in_flight: int = 1024  # per multiprocessor; a few queries take wider steps to fill it
    search_waves: int = 1
    index_threads: int = 256


BUDGET = SearchBudget()


@dataclasses.dataclass(frozen=True)
class SearchTuning:
    """Each field is a constant of the kernels."""

    threads: int
    team: int  # threads per table
    items: int  # queries per thread
    levels: int
    step_bits: int
    indexed: bool
    index_threads: int
    shared_bytes: int
    resident: int  # blocks per multiprocessor
    blocks: int  # about as many as should share all queries, or 0 for one per tile


def tune(sizes: Expected, count: int, size: int, target: Target) -> SearchTuning:
    """For tables of `sizes` and keys of `size` bytes, with `count` queries each."""
    rows, n, *_ = sizes
    bits, node_bytes = (n - 1).bit_length(), max(size, 4)
    load = ceil_div(rows * count, target.multiprocessors)  # queries per multiprocessor

    room = min(BUDGET.tree_bytes, target.shared_bytes) // node_bytes
    levels = min(bits, min(room, min(load, count) * BUDGET.tree_keys_per_query).bit_length() - 1)
    indexed = (
        bits > levels >= _LEAST_INDEXED_LEVELS + NODE_BITS - 1
        and n <= count * BUDGET.keys_per_indexed_query
        and rows * count >= BUDGET.least_indexed_queries
    )
    if indexed:
        levels -= (levels - bits) % NODE_BITS
    elif levels < bits:  # each key of the tree then costs a request of its own
        levels = min(levels, max(min(load, count) // 4, 1).bit_length() - 1)
    if load <= BUDGET.probes_in_flight // 8 and levels < bits:
        levels = 0

    items = BUDGET.search_items if levels == bits else BUDGET.global_search_items
    items = min(items * 4 // node_bytes or 1, ceil_div(load, BUDGET.search_resident_threads), count)
    threads, tree_bytes = BUDGET.search_threads, (node_bytes << levels) * (levels > 0)
    most = BUDGET.search_resident_threads
    while threads < 1024 and (
        tree_bytes * (most // threads) > target.shared_bytes * 2 // 3
        or (levels < bits and levels > 8)
    ):
        threads *= 2
    if load < threads and not levels:
        threads = max(ceil_power_of_two(load), 32)
    team = min(ceil_power_of_two(ceil_div(count, items)), threads)
    while tree_bytes * (threads // team) > max(tree_bytes, 32 * KIB):
        team *= 2
    items = min(items, ceil_div(count, team))
    shared_bytes = tree_bytes * (threads // team)
    resident = max(min(most // threads, target.blocks_that_fit(shared_bytes), 16), 1)
    step_bits = min(max((BUDGET.probes_in_flight // load).bit_length() - 1, 1), 4)
    step_bits *= not indexed and (levels < bits or not sizes.exact_n)
    blocks = target.multiprocessors * resident * BUDGET.search_waves * (levels > 0)
    return SearchTuning(
        threads,
        team,
        items,
        levels,
        step_bits,
        indexed,
        BUDGET.index_threads,
        shared_bytes,
        resident,
        blocks,
    )
