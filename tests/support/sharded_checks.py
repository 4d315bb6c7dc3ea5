"""Checks of work along a sharded axis, which hold for any mesh and any number of processes.

Each splits the working axis over all of an explicit mesh, and compares this process's shards with
NumPy. So every process must pass a generator with the same seed.
"""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import reference
import statistics_reference as statistics
from jax import P

import jax_scan

QUARTERS = np.float32([0, 0.25, 0.5, 0.5, 1])


def placed(mesh, *arrays, axis=-1):
    def split(x):
        sharding = jax.NamedSharding(mesh, P(*[None] * (axis % x.ndim), mesh.axis_names))
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return list(map(split, arrays))


def assert_shards(got, want, compare=reference.assert_same_bits):
    for y, whole in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert y.shape == whole.shape
        for shard in y.addressable_shards:
            compare(shard.data, np.asarray(whole[shard.index]))


def sizes_in(text):
    shapes = re.findall(r"[a-z]\d+\[([\d,]*)\]", text)
    return [math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes]


def compile_within_shards(function, *arrays):
    """No array in a device's program is much larger than a shard, so none is the gathered data."""
    compiled = jax.jit(function).lower(*arrays).compile()
    shard = max(x.addressable_shards[0].data.size for x in arrays)
    assert shard <= max(sizes_in(compiled.as_text())) < 1.5 * shard
    return compiled


def with_gradient(function):
    """Adds the gradient of the first result, under a cotangent that comes last."""

    def both(x, *others):
        y, pull_back, rest = jax.vjp(lambda x: function(x, *others[:-1]), x, has_aux=True)
        return y, rest, *pull_back(others[-1])

    return both


def scattered(cotangent, places, like):
    gradient = np.zeros_like(like)
    np.add.at(gradient, (np.arange(len(like))[:, None], places), cotangent)
    return gradient


def awkward_keys(rng, shape, shards):
    """Those of zeros and ones decide whether any sort by fixed routes is right."""
    rising = np.broadcast_to(np.arange(shape[1], dtype=np.float32), shape)
    yield from (reference.sort_input(rng, shape, "float32"), 0 * rising, rising, -rising)
    yield np.float32(rng.zipf(1.5, shape))
    within = rising % (length := shape[1] // shards)
    for _ in range(12):
        yield np.float32(within < np.repeat(rng.integers(0, length + 1, shards), length)[None])


def check_sorts(mesh, rng, rows=1, length=403):
    """`length` is that of a shard."""
    shape = rows, length * mesh.size
    weights = np.float32(rng.permutation(math.prod(shape))).reshape(shape)
    function = with_gradient(lambda x: (jax_scan.sort(x), jax_scan.argsort(x, descending=True)))
    (split,) = placed(mesh, weights)
    compiled = jax.jit(function).lower(split, split).compile()
    assert "all-gather" not in compiled.as_text()
    for x in awkward_keys(rng, shape, mesh.size):
        got, order = compiled(*placed(mesh, x), split), reference.argsort(x)
        down = reference.argsort(x, descending=True).astype(np.int32)
        assert_shards(got, (np.take_along_axis(x, order, 1), down, scattered(weights, order, x)))
        assert all(y.sharding.is_equivalent_to(split.sharding, 2) for y in got)
    return compiled


def check_top_k(mesh, rng, k=7):
    x, weights = (
        reference.sort_input(rng, (2, 400 * mesh.size), "float32"),
        rng.random((2, k)),
    )
    function, want = with_gradient(lambda x: tuple(jax_scan.top_k(x, k))), reference.top_k(x, k)
    compiled = compile_within_shards(lambda x: function(x, np.float32(weights)), *placed(mesh, x))
    assert_shards(compiled(*placed(mesh, x)), (*want, scattered(weights, want[1], x)))


def check_top_k_of_many(mesh, rng):
    """All the candidates would be more than a shard."""
    check_top_k(mesh, rng, k=250)


def check_top_p(mesh, rng):
    x, p = np.float32(rng.normal(size=(6, 400 * mesh.size))), np.float32([0.9, 0.5, 0, 1, 0.3, 0.6])
    x[1], x[4, -1], x[5, ::300] = np.round(x[1]), np.nan, np.inf
    function = with_gradient(lambda x: (jax_scan.top_p(x, p), ()))
    arrays = placed(mesh, x, np.ones_like(x))
    want = statistics.top_p(x, p[:, None])
    got = compile_within_shards(function, *arrays)(*arrays)
    assert_shards(got, (want, np.float32(want != -np.inf)))


def check_quantiles(mesh, rng):
    """Ties span the shards, and the gradient shows which of the tied items was found."""
    x = np.float32(rng.integers(-9, 9, (3, 400 * mesh.size)))
    x[1, rng.random(x.shape[1]) < 0.3], x[2] = np.nan, np.arange(x.shape[1])
    weights = np.float32(rng.integers(1, 9, (5, 3)))

    def ranks(x):
        others = jax_scan.median(x, 1), jax_scan.nanpercentile(x, 100 * QUARTERS, 1)
        return jax_scan.quantile(x, QUARTERS, 1, method="lower"), others

    compiled = compile_within_shards(lambda x: with_gradient(ranks)(x, weights), *placed(mesh, x))
    places = reference.argsort(x)[:, (QUARTERS * (x.shape[1] - 1)).astype(int)]
    want = (
        statistics.quantile(x, QUARTERS, 1, "lower"),
        statistics.quantile(x, 0.5, 1)[0],
        statistics.quantile(x, QUARTERS, 1, skips_nan=True),
        scattered(weights.T * ~np.isnan(x).any(1, keepdims=True), places, x),
    )
    assert_shards(compiled(*placed(mesh, x)), list(map(np.float32, want)), reference.assert_equal)


def check_segments(mesh, rng):
    """One segment is empty, and some ids are out of range."""
    n, weights = 400 * mesh.size, np.float32(rng.integers(1, 9, (5, 2)))
    x, ids = reference.scan_input(rng, (n, 2), "float32", "mul"), rng.choice([-1, 0, 1, 2, 4, 5], n)
    names, arrays = statistics.SEGMENT_OPS, placed(mesh, x, np.int32(ids), axis=0)

    def reduce(name, x, ids):
        function = getattr(jax_scan, f"segment_{name}")
        return with_gradient(lambda x: (function(x, ids, 5), ()))(x, weights)[::2]

    compiled = compile_within_shards(lambda *xs: [reduce(name, *xs) for name in names], *arrays)
    own, is_held = np.clip(ids, 0, 4), ((ids >= 0) & (ids < 5))[:, None]
    for name, got in zip(names, compiled(*arrays), strict=True):
        want = statistics.segments(name, x, ids, 5)
        wins = np.float32(x == want[own])
        ties = np.maximum(statistics.segments("sum", wins, ids, 5), 1)
        slope = {"sum": 1, "prod": want[own] / x}.get(name, wins / ties[own])
        assert_shards(got, (want, is_held * weights[own] * slope), reference.assert_close)


def check_scans(mesh, rng):
    a, b, weights = reference.scan_input(rng, (3, 2, 400 * mesh.size), "float32", "mul")

    def scans(b, a):
        # Of ones and minus ones, this function gives the running maximum.
        latest = jax_scan.scan(b, lambda p, q: jnp.where(q > 0, q, p))
        return jax_scan.linear_recurrence(a, b), (jax_scan.cumsum(b, 1), latest)

    arrays = placed(mesh, b, a, weights)
    got = compile_within_shards(with_gradient(scans), *arrays)(*arrays)
    want = reference.recurrence(a, b), reference.scan(b), reference.scan(b, "max")
    assert_shards(got, (want, reference.recurrence_vjp(a, b, weights)[1]), reference.assert_equal)


STATISTICS = (
    check_top_k,
    check_top_k_of_many,
    check_top_p,
    check_quantiles,
    check_segments,
)
