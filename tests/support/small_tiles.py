"""Budgets for tiles of a few hundred items, so that small arrays have many."""

from jax_scan._backends.cuda.core import bands
from jax_scan._backends.cuda.scan import tree_tuning
from jax_scan._backends.cuda.scan import tuning as scan_tuning
from jax_scan._backends.cuda.select import compact_tuning, search_tuning, top_k_tuning
from jax_scan._backends.cuda.sort import tuning as sort_tuning

SCAN = scan_tuning.ScanBudget(
    longest_whole_bytes=2048,
    whole_bytes=2048,
    whole_threads=64,
    chained_bytes=3072,
    chained_threads=64,
    small_threads=64,
    lone_group_stretches=2,
    chained_width_bytes=128,
    window=2,
    in_flight=32,
    prefetch_bytes=4096,
    clustered_input_bytes=0,
)
SORT = sort_tuning.SortBudget(
    methods="merge",
    transposes=0,
    merge_items=3,
    small_merge_items=3,
    team=64,
    short_row_threads=64,
    least_narrow_bytes=0,
    narrow_tile_bytes=1024,
    radix_threads=256,
    wide_radix_threads=256,
    most_radix_items=2,
    window=2,
    count_threads=64,
    count_items=2,
)
TREE = tree_tuning.TreeBudget(most_states=32, most_threads=32, contiguous_bytes=16)
TOP_K = top_k_tuning.TopKBudget(
    network_threads=64,
    top_k_methods="network tree",
    select_items=6,
    lone_select_threads=32,
    most_lone_counted=40,
    most_select_threads=64,
    reduce_threads=32,
    reduce_bytes=32,
)
COMPACT = compact_tuning.CompactBudget(
    compact_threads=64, compact_rounds=2, compact_tiles=0.01, compact_group=8, compact_window=2
)
SEARCH = search_tuning.SearchBudget(
    search_threads=64,
    search_items=3,
    search_resident_threads=2,
    tree_bytes=4096,
    tree_keys_per_query=512,
    least_indexed_queries=512,
    queries_of_wide_steps=4,
    queries_of_widest_steps=1,
    index_threads=32,
)


def install(patch):
    patch.setattr(scan_tuning, "BUDGET", SCAN)
    patch.setattr(sort_tuning, "BUDGET", SORT)
    patch.setattr(tree_tuning, "BUDGET", TREE)
    patch.setattr(top_k_tuning, "BUDGET", TOP_K)
    patch.setattr(compact_tuning, "BUDGET", COMPACT)
    patch.setattr(search_tuning, "BUDGET", SEARCH)
    patch.setattr(bands, "SHORT", ())
