"""The primitives of top-k, compaction and search."""
