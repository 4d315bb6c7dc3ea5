"""What only a real GPU can show."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import lax
from reference import assert_equal

import jax_scan

pytestmark = pytest.mark.gpu
one_at_a_time = pytest.mark.xdist_group("most of the GPU's memory")


def needs_memory(gibibytes):
    if jax.devices()[0].memory_stats()["bytes_limit"] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB on the GPU")


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(("function", "n"), [(jax_scan.cumsum, 700), (jax_scan.argsort, 70)])
def test_any_axis_is_one_call_and_no_copy(function, n, axis):
    x = jax.ShapeDtypeStruct((3, 30, n, 50), np.float32)
    text = jax.jit(jax.vmap(lambda x: function(x, axis))).lower(x).compile().as_text()
    assert text.count('custom_call_target="jax_scan_') == 1
    assert not re.search(r" (transpose|copy|fusion)\(", text)


@pytest.mark.parametrize("shape", [(2**20, 3), (2**17, 64)], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int64"])
@pytest.mark.parametrize("function", [jax_scan.sort, jax_scan.argsort])
def test_transposing_keeps_to_the_scratch_of_a_sort(function, dtype, shape):
    with jax.enable_x64(dtype == "int64"):
        x = jax.ShapeDtypeStruct(shape, dtype)
        memory = jax.jit(lambda x: function(x, 0)).lower(x).compile().memory_analysis()
    indices = memory.output_size_in_bytes * (function is jax_scan.argsort)
    assert memory.temp_size_in_bytes <= 2.2 * (memory.argument_size_in_bytes + indices)


@pytest.mark.parametrize(
    "shape",
    [(1, 2**24 + 1, 1), (63, 131071, 1), (70001, 100, 1), (1, 2**21 + 1, 3), (3, 4099, 1021)],
    ids=str,
)
def test_large_inputs(tuned, rng, shape):
    x = rng.integers(-(2**31), 2**31, shape, np.int32)
    sums = np.cumsum(x, 1, np.int32)
    assert_equal(jax_scan.cumsum(x, 1), sums)
    assert_equal(jax_scan.argsort(x, 1), np.argsort(x, 1, kind="stable").astype(np.int32))

    keys, steps = (
        reference.segment_keys(rng, shape, 1, length=30000),
        np.arange(shape[1])[None, :, None],
    )
    starts = np.maximum.accumulate(np.where(np.diff(keys, axis=1, prepend=-1), steps, 0), 1)
    want = sums - np.take_along_axis(sums - x, starts, 1)
    assert_equal(jax_scan.scan_by_key(keys, x, axis=1), want)


@pytest.mark.parametrize("shape", [(2, 300001, 1), (4, 4099, 1021), (600, 4096, 1)], ids=str)
def test_large_backward_pass(tuned, rng, shape):
    a, b, cotangent = reference.scan_input(rng, (3, *shape), "float32", "mul")
    _, pull_back = jax.vjp(lambda a, b: jax_scan.linear_recurrence(a, b, axis=1), a, b)
    wanted = reference.recurrence_vjp(a, b, cotangent)
    for got, want in zip(pull_back(cotangent), wanted, strict=True):
        assert_equal(got, want)


def test_a_recurrence_and_its_gradient_are_two_calls_and_nothing_else():
    def both(a, b, cotangent):
        h, pull_back = jax.vjp(lambda a, b: jax_scan.linear_recurrence(a, b, axis=1), a, b)
        return h, pull_back(cotangent)

    x = jax.ShapeDtypeStruct((8, 4096, 256), np.float32)
    compiled = jax.jit(both).lower(x, x, x).compile()
    assert compiled.as_text().count('custom_call_target="jax_scan_') == 2
    assert not re.search(r" (transpose|copy|fusion)\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * x.size / 20


def test_replay_in_a_loop(tuned, rng):
    """XLA captures these calls in a CUDA graph, whose replays must clear the scratch anew."""
    x = rng.integers(0, 2**32, 200003, np.uint32)

    @jax.jit
    def rounds(x):
        return lax.fori_loop(0, 3, lambda _, x: jax_scan.cumsum(jax_scan.sort(x)), x)

    unrolled = jax.jit(lambda x: lax.fori_loop(0, 10, lambda _, x: rounds(x), x, unroll=True))
    got = x
    for _ in range(3):
        got = unrolled(got)
    for _ in range(90):
        x = np.cumsum(np.sort(x), dtype=np.uint32)
    assert_equal(got, x)


@one_at_a_time
@pytest.mark.parametrize(
    "shape",
    [
        (1, 2**32 + 5, 1),
        (2**22 + 1, 1025, 1),
        (1, 2**16 + 1, 2**16),
        (309504, 1, 16384),
        (1, 2**31 + 5, 1),
        (3, 2**28 + 1, 3),
    ],
)
def test_scan_past_32_bit_offsets(tuned, x64, shape):
    needs_memory(20)

    def pattern():  # 251 is prime, so an offset that wraps at a power of two finds another value
        return (lax.iota(np.int64, np.prod(shape)) % 251).astype(np.uint8).reshape(shape)

    @jax.jit
    def differences_match():
        sums = jax_scan.cumsum(pattern(), 1)
        return (
            sums - lax.pad(sums, np.uint8(0), [(0, 0, 0), (1, -1, 0), (0, 0, 0)]) == pattern()
        ).all()

    assert differences_match()


@one_at_a_time
@pytest.mark.parametrize("shape", [(1, 2**32 + 5), (2**12 + 1, 2**20)], ids=str)
def test_keys_and_gates_past_32_bit_offsets(tuned, x64, shape):
    needs_memory(30)

    def positions():
        return lax.broadcasted_iota(np.int64, shape, 1)

    @jax.jit
    def counts_match():
        ones, keys = jnp.ones(shape, np.uint8), (positions() // 251).astype(np.uint8)
        return (jax_scan.scan_by_key(keys, ones) == positions() % 251 + 1).all()

    @jax.jit
    def states_match():
        gates = (positions() % 251 != 0).astype(np.uint8)
        states = jax_scan.linear_recurrence(gates, jnp.ones(shape, np.uint8))
        return (states == positions() % 251 + 1).all()

    assert counts_match()
    assert states_match()


@one_at_a_time
def test_sort_past_32_bit_offsets(tuned, x64):
    needs_memory(20)
    shape = (2**24 + 1, 257)

    @jax.jit
    def rows_are_sorted():
        rows, columns = (lax.broadcasted_iota(np.int32, shape, axis) for axis in (0, 1))
        keys = jnp.minimum((columns * 5 + rows) % 257, rows % 251).astype(np.uint8)
        return (jax_scan.sort(keys) == jnp.minimum(columns, rows % 251)).all()

    assert rows_are_sorted()


@one_at_a_time
def test_argsort_of_a_row_past_31_bits(tuned, x64):
    needs_memory(45)
    n = 2**31 + 5

    def key_at(position):
        return (position % 509).astype(np.uint16)

    @jax.jit
    def is_the_stable_order():  # no position can then occur twice
        order = jax_scan.argsort(key_at(lax.iota(np.uint32, n)), dtype=np.uint32)
        ranks = key_at(order).astype(np.int64) << 32 | order
        return (ranks[1:] > ranks[:-1]).all() & (order < np.uint32(n)).all()

    assert is_the_stable_order()


@one_at_a_time
def test_sort_of_a_row_past_32_bits(tuned, x64):
    needs_memory(20)
    repeats = 2**32 // 251 + 1

    @jax.jit
    def is_sorted():
        positions = lax.iota(np.int64, 251 * repeats)
        return (jax_scan.sort((positions % 251).astype(np.uint8)) == positions // repeats).all()

    assert is_sorted()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int64"])
@pytest.mark.parametrize("shape", [(1, 2**21 + 3), (301, 9001), (9001, 701), (70001, 30)], ids=str)
def test_large_sorts_with_payloads(tuned, x64, rng, shape, dtype):
    keys = (rng.normal(size=shape) * 2**40).astype(jnp.dtype(dtype))
    values = rng.integers(0, 2**32, shape, np.uint32)
    order = np.argsort(-reference.widened(keys), 1, kind="stable")
    want = tuple(np.take_along_axis(x, order, 1) for x in (keys, values))
    jax.tree.map(assert_equal, jax_scan.mergesort(keys, values, descending=True), want)


@pytest.mark.parametrize("values", [2, 16])
@pytest.mark.parametrize("dtype", ["int32", "float16", "int64"])
@pytest.mark.parametrize("n", [256, 701, 3001])
def test_sorts_of_few_values_on_a_busy_gpu(tuned, x64, rng, n, dtype, values):
    """Equal digits queue at shared memory, so a load that nothing waits for arrives too late."""
    pool = np.sort(rng.integers(-(2**14), 2**14, values) * (1 if dtype == "float16" else 100003))
    ranks = rng.integers(0, values, (2**24 // n, n), np.uint8)
    keys, want = jnp.asarray(pool.astype(dtype)[ranks]), np.argsort(ranks, 1, kind="stable")
    assert len(np.unique(pool.astype(dtype))) == values
    for _ in range(3):
        assert np.array_equal(jax_scan.argsort(keys, 1), want)


@pytest.mark.parametrize(
    ("shape", "k"),
    [((1, 2**23 + 5), 3000), ((1, 2**22 + 1), 9000), ((301, 50257), 100), ((70001, 130), 7)],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_large_top_k(tuned, rng, shape, k, dtype):
    x = rng.normal(size=shape).astype(jnp.dtype(dtype))
    order = np.argsort(-x.astype(np.float32), 1, kind="stable")[:, :k].astype(np.int32)
    want = [np.take_along_axis(x, order, 1), order]
    jax.tree.map(assert_equal, jax_scan.top_k(x, k), want)
    jax.tree.map(assert_equal, jax_scan.top_k(x.T, k, axis=0), [y.T for y in want])


@pytest.mark.parametrize(("n", "count"), [(2**22 + 1, 2**21), (1000, 2**22 + 1), (2**24 - 1, 999)])
def test_large_searches_and_lists(tuned, rng, n, count):
    table, queries = np.sort(rng.random(n, np.float32)), rng.random(count, np.float32)
    assert_equal(jax_scan.searchsorted(table, queries), np.int32(np.searchsorted(table, queries)))
    mask = rng.random(5 * n) < 0.3
    assert_equal(jax_scan.argwhere(mask, size=2 * n), np.int32(reference.argwhere(mask, 2 * n)))


@one_at_a_time
def test_selection_past_32_bits(tuned, x64):
    needs_memory(20)
    n, places = 2**32 + 9, np.array([5, 2**31 - 1, 2**31 + 1, 2**32 + 8])

    @jax.jit
    def selections():
        positions = lax.iota(np.int64, n)
        passed = sum((positions >= place).astype(np.uint8) for place in places)
        mask = sum((positions == place).astype(np.uint8) for place in places)
        found = jax_scan.searchsorted(passed, jnp.arange(1, 6, dtype=np.uint8))
        best = jax_scan.top_k(mask[: 2**32].reshape(2, -1), 2)[1]
        return jax_scan.flatnonzero(mask, size=5, fill_value=n), found, best

    listed, found, best = (y.tolist() for y in selections())
    assert listed == found == [*places, n]
    assert best == [[5, 2**31 - 1], [1, 0]]
