"""The primitives of top-k, order statistics, compaction and search."""
