"""Sorts and selection against NumPy, on drawn shapes, types, options and transformations."""

import functools

import jax.numpy as jnp
import numpy as np
import reference
from comparators import keyless
from properties import everywhere, moved, without_cpu_kernels
from reference import assert_same_bits
from strategies import INTEGERS, REAL, default_int

import jax_scan


@everywhere
def test_sort_and_argsort(draw):
    (shape, axis), dtype = draw.shape(), draw.dtype()
    name, descending = draw.choice("function", ["argsort", "sort"]), draw.flag("descending")
    axis = draw.choice("axis or None", [axis, axis, None])
    options = {"axis": axis, "descending": descending, "stable": not draw.flag("unstable")}
    if name == "argsort":
        options["dtype"] = draw.choice("type of indices", [None, np.uint16, np.int32])

    def expect(x):
        x, along = (x.ravel(), 0) if axis is None else (x, axis)
        if name == "argsort":
            return reference.argsort(x, along, descending).astype(options["dtype"] or default_int())
        ascending = moved(x, reference.argsort(x, along), along)
        return np.flip(ascending, along) if descending else ascending

    run = functools.partial(getattr(jax_scan, name), **options)
    draw.check(lambda: (draw.sort_input(shape, dtype),), run, expect, assert_same_bits)


def draw_keys(draw, shape, count):
    """A maker of tuples of keys, whose leading parts tie often enough for the last to matter."""
    dtypes = [draw.dtype(label="type of keys") for _ in range(count)]
    distinct = [4] * (count - 1) + [None]
    return lambda: tuple(map(functools.partial(draw.sort_input, shape), dtypes, distinct))


@everywhere
def test_sorts_of_several_arrays(draw):
    name = draw.choice("function", ["sort_key_val", "lexsort", "lax.sort"])
    (shape, axis), dtype = draw.shape(), draw.dtype(label="type of values")
    count = 1 if name == "sort_key_val" else draw.integer("keys", 1, 3)
    make_keys = draw_keys(draw, shape, count)

    def run(keys, values):
        if name == "lexsort":
            return jax_scan.lexsort(keys[::-1], axis)
        if name == "sort_key_val":
            return jax_scan.sort_key_val(*keys, values, axis)
        return jax_scan.lax.sort((*keys, values), axis, num_keys=count)

    def expect(keys, values):
        order = reference.argsort(keys, axis)
        if name == "lexsort":
            return order.astype(default_int())
        return moved((*keys, values), order, axis)

    draw.check(lambda: (make_keys(), draw.sort_input(shape, dtype)), run, expect, assert_same_bits)


@everywhere
def test_mergesort(draw):
    (shape, axis), count = draw.shape(), draw.integer("keys", 1, 3)
    make_keys, bare = draw_keys(draw, shape, count), count == 1 and draw.flag("bare key")
    descending = tuple(draw.flag("descending") for _ in range(count))
    descending = descending[0] if bare or draw.flag("one direction") else descending
    leaves = {
        name: (shape + draw.choice("trailing axes", [(), (), (3,), (2, 1), (0,)]), draw.dtype())
        for name in "abc"[: draw.choice("values", [1, 0, 2, 3])]
    }

    def make():
        keys, values = make_keys(), {name: draw.sort_input(*leaf) for name, leaf in leaves.items()}
        return keys[0] if bare else keys, values or None

    def expect(keys, values):
        order = reference.argsort(keys, axis, descending)
        return moved(keys if values is None else (keys, values), order, axis)

    run = functools.partial(jax_scan.mergesort, axis=axis, descending=descending)
    draw.check(make, run, expect, assert_same_bits)


@without_cpu_kernels
def test_mergesort_by_a_comparator(draw):
    (shape, axis), dtype = draw.shape(), draw.dtype(INTEGERS)
    by, descending = draw.choice("by", ["table", "remainder", "pair"]), draw.flag("descending")
    hide = keyless if draw.flag("keyless") else lambda less: less

    def rank(key, table):
        return key[0] ^ key[1] if by == "pair" else table[key & 15] if by == "table" else key % 7

    def make():
        keys = draw.sort_input(shape, dtype), draw.sort_input(shape, dtype)
        return keys if by == "pair" else keys[0], draw.small(shape, 999), draw.small(16)

    def run(keys, values, table):
        def less(a, b):
            return rank(a, jnp.asarray(table)) < rank(b, jnp.asarray(table))

        return jax_scan.mergesort(keys, values, axis=axis, descending=descending, less=hide(less))

    def expect(keys, values, table):
        return moved((keys, values), reference.argsort(rank(keys, table), axis, descending), axis)

    draw.check(make, run, expect)


@everywhere
def test_top_k(draw):
    (shape, axis), dtype = draw.shape(), draw.dtype(REAL)
    k = min(draw.choice("k", [5, 1, 2, 0, 16, 33, 100, 300, 9999]), shape[axis])
    draw.check(
        lambda: (draw.sort_input(shape, dtype),),
        lambda x: tuple(jax_scan.top_k(x, k, axis=axis)),
        lambda x: reference.top_k(x, k, axis),
        assert_same_bits,
    )


@everywhere
def test_nonzero_and_its_kin(draw):
    name = draw.choice("function", ["nonzero", "flatnonzero", "argwhere"])
    (shape, _), dtype = draw.shape(), draw.dtype()
    density = draw.choice("density", [0.5, 0.01, 1, 0])
    share = draw.choice("size over items", [0.3, None, 1, 0.01, 1.5, 0])
    size = None if share is None else int(np.ceil(share * max(np.prod(shape), 1)))
    fills = [None, -1, 7] + [tuple(range(-len(shape), 0))] * (name == "nonzero")
    fill = None if size is None else draw.choice("fill_value", fills)

    def make():
        x = draw.sort_input(shape, dtype)
        x[draw.rng.random(shape) >= density] = 0
        return (x,)

    def expect(x):
        count = np.count_nonzero(reference.widened(x)) if size is None else size
        x = x.ravel() if name == "flatnonzero" else x
        found = reference.argwhere(x, count, fill or 0).astype(default_int())
        return {"nonzero": tuple(found.T), "flatnonzero": found[:, 0], "argwhere": found}[name]

    run = functools.partial(getattr(jax_scan, name), size=size, fill_value=fill)
    draw.check(make, run, expect, traced=size is not None)


@everywhere
def test_searchsorted(draw):
    length, shape, dtype = draw.length(), draw.shape(most_axes=3)[0], draw.dtype()
    shape = draw.choice("queries", [shape, shape, shape, ()])
    side, shuffled = draw.choice("side", ["left", "right"]), draw.flag("sorter")
    method = draw.choice("method", ["scan", "scan_unrolled", "sort", "compare_all"])

    def make():
        table, queries = draw.sort_input(length, dtype), draw.sort_input(shape, dtype)
        if length:
            hits = draw.rng.random(shape) < 0.5
            queries = np.where(hits, table[draw.rng.integers(length, size=shape)], queries)
        order = reference.argsort(table).astype(np.int32)
        return (table, order) if shuffled else (table[order], None), queries

    def run(table, queries):
        return jax_scan.searchsorted(table[0], queries, side, table[1], method=method)

    draw.check(make, run, lambda table, queries: reference.searchsorted(table[0], queries, side))
