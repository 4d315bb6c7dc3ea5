"""Segments and order statistics against NumPy, on drawn shapes, types and transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import reference
import statistics_reference as plain
from properties import everywhere, moved
from strategies import FLOATS, REAL, default_int

import jax_scan


@everywhere
def test_segment_reductions(draw):
    name, dtype = draw.choice("function", list(plain.SEGMENT_OPS)), draw.dtype(REAL)
    shape, axis = draw.shape(most_axes=3)
    shape = (shape[axis], *np.delete(shape, axis).tolist())
    count, is_sorted = draw.choice("segments", [9, 1, 300, 3000]), draw.flag("sorted")

    def make():
        ids = plain.uneven_ids(draw.rng, shape[0], count)
        x = draw.scan_input(shape, dtype, plain.SEGMENT_OPS[name])
        return x, ids if is_sorted else draw.rng.permutation(ids)

    function = getattr(jax_scan, f"segment_{name}")
    run = functools.partial(function, num_segments=count, indices_are_sorted=is_sorted)
    draw.check(make, run, functools.partial(plain.segments, name, count=count))


@everywhere
def test_quantiles(draw):
    (shape, axis), dtype = draw.shape(empty=False), draw.dtype(REAL)
    method = draw.choice(
        "method", ["linear", "lower", "higher", "midpoint", "nearest", "inverted_cdf"]
    )
    skips_nan, count = draw.flag("skips NaN"), draw.choice("quantiles", [1, 3, 40])
    function = jax_scan.nanquantile if skips_nan else jax_scan.quantile

    def make():
        x = draw.sprinkled(draw.cast_input(shape, dtype, "add"), [np.inf, -np.inf, np.nan])
        return x, draw.small(count, np.arange(17) / 16)

    def expect(x, q):
        return plain.quantile(x, q, axis, method, skips_nan).astype(
            jax.eval_shape(jnp.median, x).dtype
        )

    draw.check(make, functools.partial(function, axis=axis, method=method), expect)


@everywhere
def test_partitions(draw):
    (shape, axis), dtype = draw.shape(empty=False), draw.dtype(REAL)
    kth = shape[axis] * draw.integer("percent", 0, 99) // 100

    def run(x):
        return jax_scan.partition(x, kth, axis), jax_scan.argpartition(x, kth, axis)

    def expect(x):
        order = plain.partition_order(x, kth, axis)
        return moved(x, order, axis), order.astype(np.int32)

    draw.check(lambda: (draw.sort_input(shape, dtype),), run, expect, reference.assert_same_bits)


@everywhere
def test_top_p(draw):
    (shape, axis), dtype = draw.shape(empty=False), draw.dtype(FLOATS)
    rows = tuple(np.delete(shape, axis).tolist())
    own = draw.broadcastable("p", rows)

    def make():
        logits = draw.sprinkled(draw.cast_input(shape, dtype, "add"), [-np.inf, np.nan])
        return logits, np.float32(draw.rng.random(own) * 1.1)

    def expect(logits, p):
        return plain.top_p(logits, np.expand_dims(np.broadcast_to(p, rows), axis), axis)

    draw.check(make, functools.partial(jax_scan.top_p, axis=axis), expect)


@everywhere
def test_unique(draw):
    (shape, _), dtype = draw.shape(empty=False), draw.dtype(REAL)
    size = draw.choice("size", [70, 1, 9])

    def padded(found, fill):
        return np.concatenate([found, np.full(size, fill, found.dtype)])[:size]

    def expect(x):
        _, first, inverse, counts = np.unique(reference.widened(x), True, True, True)
        first = padded(first, first[0])
        indices = first, inverse.reshape(shape), padded(counts, 0)
        return x.ravel()[first], *(y.astype(default_int()) for y in indices)

    def run(x):
        return jax_scan.unique(x, True, True, True, size=size)

    draw.check(lambda: (draw.sort_input(shape, dtype),), run, expect)
