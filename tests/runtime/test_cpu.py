"""What is particular to the CPU kernels. The `backend` fixture gives them the common tests."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from floats import assert_monotone, weights, worst_error
from jax.sharding import PartitionSpec as P
from meshes import COLLECTIVE, mesh_of, scans
from orders import check_mergesort, patterns
from overrides import override
from reference import assert_close, assert_equal, assert_same_bits

import jax_scan
from jax_scan import _cpu
from jax_scan._backends import cpu

# With tasks of 256 items: shared rows, whole rows, short rows, shared columns, many columns.
SHAPES = [(2, 1301, 1), (9, 700, 1), (99, 5, 1), (1, 600, 3), (2, 7, 2100)]


@pytest.mark.parametrize(
    ("op", "dtypes"),
    [
        *((op, "int32 uint64 float32 float64 complex64 complex128") for op in ("add", "mul")),
        *((op, "int32 uint32 int64 uint64 float32 float64") for op in ("min", "max")),
        *((op, "bool int32 uint64") for op in ("and", "or", "xor")),
        ("logaddexp", "float16 float32 float64"),
    ],
)
def test_every_operator_and_type(native, x64, rng, op, dtypes):
    check = assert_close if op == "logaddexp" else assert_equal
    for dtype, shape in itertools.product(dtypes.split(), SHAPES[::3]):
        x = reference.scan_input(rng, shape, dtype, op)
        check(jax_scan.scan(x, op, axis=1), reference.scan(x, op, axis=1))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("reverse", [False, True])
def test_options(native, rng, shape, reverse):
    a, b = (reference.scan_input(rng, shape, "float32", op) for op in ("mul", "add"))
    init, fixed = b[:, 0], {"axis": 1, "reverse": reverse}
    for reset in None, rng.random(shape) < 0.004, rng.random(shape[1:2])[None, :, None] < 0.2:
        for options in {}, {"init": init}, {"init": init, "exclusive": True}:
            got = jax_scan.scan(b, reset=reset, **fixed, **options)
            assert_equal(got, reference.scan(b, reset=reset, **fixed, **options))
        for gate in a, a[:1, :, :1], a[:, :1]:
            got = jax_scan.linear_recurrence(gate, b, reset=reset, init=3, **fixed)
            assert_equal(got, reference.recurrence(gate, b, reset=reset, init=3, **fixed))


@pytest.mark.launches_nothing
@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_a_few_items_are_sorted_by_exchanges(native, rng, n):
    override(budgets=())
    for dtype in "float16", "bfloat16", "float32", "complex64", "int8":
        check_mergesort(reference.sort_input(rng, (999, n), dtype), descending=n % 2)
    keys = tuple(rng.integers(0, 2, (2, n, 999), np.int32))
    assert_equal(jax_scan.lexsort(keys, 0), np.int32(np.lexsort(keys, 0)))


def test_a_partly_broadcast_gate(native, x64, rng):
    for dtype in "uint32", "int64", "float64", "complex64", "complex128":
        a, b = (
            reference.scan_input(rng, s, dtype, "mul") for s in [(3, 300, 2, 1), (2, 3, 300, 2, 2)]
        )
        assert_equal(jax_scan.linear_recurrence(a, b, axis=2), reference.recurrence(a, b, axis=2))


def test_complex_extremes_run_as_xla(native):
    assert jax_scan.cummax(jax_scan.cumsum(np.complex64([2, -1, 1 + 1j]))).tolist() == [
        2,
        2,
        2 + 1j,
    ]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_bits_depend_on_neither_threads_nor_vectors(native, rng, shape):
    x = weights(rng, shape)
    gates = np.float32(rng.uniform(0.99, 1.01, shape))
    x[:, 1], gates[:, 2] = 1e-38, 0.01  # a subnormal state

    @jax.jit
    def everything():
        named = [
            jax_scan.scan(y, op, axis=1) for y, op in [(x, "add"), (x, "logaddexp"), (gates, "mul")]
        ]
        return *named, jax_scan.linear_recurrence(gates, x, axis=1), jax_scan.argsort(x, 1)

    first = jax.block_until_ready(everything())
    assert_monotone(first[0], x, 1)
    for threads, wide_vectors in (1, True), (2, False), (64, True):
        _cpu.tune(wide_vectors=wide_vectors, threads=threads, piece=256)
        jax.tree.map(assert_same_bits, everything(), first)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_other_sums_are_monotone(native, x64, rng, dtype):
    x = weights(rng, 9001).astype(jnp.dtype(dtype))
    assert_monotone(reference.widened(jax_scan.cumsum(x)), reference.widened(x), 0)


def test_a_long_sum_is_rounded_once(native, rng):
    _cpu.tune()
    assert jax_scan.cumsum(np.ones(2**24 + 4, np.float32))[-1] == 2**24 + 4
    x = rng.random(2**21, np.float32)
    assert worst_error(jax_scan.cumsum(x), x) <= 2.0**-24 * 1.001
    assert_close(jax_scan.cumlogsumexp(x * 0)[-1], np.log(x.size), roundings=1)


@pytest.mark.parametrize("shape", SHAPES[::3], ids=str)
def test_infinities_nans_and_zeros_behave_as_in_a_plain_sum(native, shape):
    x, n = np.ones(shape, np.float32), shape[1]
    x[:, : n // 2], x[:, n * 2 // 3], x[-1, n * 7 // 8] = -0.0, np.inf, -np.inf
    got, want = jax_scan.cumsum(x, 1), reference.scan(x, axis=1)
    assert_equal(got, want)
    assert np.signbit(got[:, : n // 2]).all()


@pytest.mark.parametrize("n", [1, 24, 25, 512, 513, 9001])
@pytest.mark.parametrize("wide_vectors", [True, False])
def test_sorts_of_patterns(native, rng, n, wide_vectors):
    _cpu.tune(wide_vectors=wide_vectors, threads=3, piece=256)
    x = patterns(rng, n)
    keys, order = jax_scan.mergesort(x, np.indices(x.shape)[1])
    assert_equal(order, reference.argsort(x).astype(np.int32))
    assert_same_bits(keys, np.take_along_axis(x, np.asarray(order), 1))
    for k in {1, n // 8, n // 8 + 1}:
        jax.tree.map(assert_same_bits, tuple(jax_scan.top_k(x, k)), reference.top_k(x, k))


@pytest.mark.parametrize("shape", [(99, 2, 1), (65, 5, 1), (3, 17, 45), (1, 64, 129)], ids=str)
@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32", "uint64"])
def test_many_short_rows(native, x64, rng, shape, dtype):
    x, payload = reference.sort_input(rng, shape, dtype), rng.random(shape) * 1j
    for keys in x, np.take_along_axis(x, reference.argsort(x, 1), 1):
        order = reference.argsort(keys, 1)
        want = tuple(np.take_along_axis(y, order, 1) for y in (keys, payload))
        jax.tree.map(assert_same_bits, jax_scan.mergesort(keys, payload, axis=1), want)
        assert_same_bits(jax_scan.sort(keys, 1, descending=True), want[0][:, ::-1])
        got = tuple(jax_scan.top_k(keys, 2, axis=1))
        jax.tree.map(assert_same_bits, got, reference.top_k(keys, 2, 1))


@pytest.mark.parametrize(
    ("shape", "k"),
    [((33, 4, 1), 1), ((99, 77, 1), 3), ((2, 256, 35), 16), ((70, 257, 1), 2)],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "uint64"])
def test_the_best_few_of_many_rows(native, x64, rng, shape, k, dtype):
    x = reference.sort_input(rng, shape, dtype)
    ascending = np.take_along_axis(x, reference.argsort(x, 1), 1)
    for keys in x, ascending, ascending[:, ::-1]:
        got = tuple(jax_scan.top_k(keys, k, axis=1))
        jax.tree.map(assert_same_bits, got, reference.top_k(keys, k, 1))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8"])
def test_bytes_alone_are_counted(native, rng, dtype):
    x = reference.sort_input(rng, (3, 1001), dtype)
    assert_equal(jax_scan.sort(x), np.sort(x))
    assert_equal(jax_scan.sort(x.T, 0), np.sort(x).T)
    assert_equal(jax_scan.sort(x, descending=True), np.sort(x)[:, ::-1])
    assert_equal(jax_scan.mergesort(x, descending=True), np.sort(x)[:, ::-1])


@pytest.mark.parametrize("n", [1, 7, 64, 65, 1000])
@pytest.mark.parametrize("count", [1, 33, 700])
def test_searches_of_each_size(native, x64, rng, n, count):
    for dtype, side in ("int8", "left"), ("float32", "right"), ("float64", "left"):
        keys, queries = (reference.sort_input(rng, (3, size), dtype) for size in (n, count))
        tables = np.take_along_axis(keys, reference.argsort(keys), 1)
        want = np.int32(
            [np.searchsorted(*pair, side) for pair in zip(tables, queries, strict=True)]
        )
        got = jax.vmap(functools.partial(jax_scan.searchsorted, side=side))(tables, queries)
        assert_equal(got, want)


@pytest.mark.launches_nothing
@pytest.mark.parametrize(("dtype", "n"), [("int8", 4), ("float16", 7), ("float32", 16)])
def test_a_small_table_is_compared_in_xla(native, rng, dtype, n):
    override(budgets=())
    queries = reference.sort_input(rng, (9, 50), dtype)
    table = np.sort(queries[0, :n])
    for side in "left", "right":
        got = jax_scan.searchsorted(table, queries, side)
        assert_equal(got, np.int32(np.searchsorted(table, queries, side)))
    assert "while" not in jax.jit(jax_scan.searchsorted).lower(table, queries).as_text()


@pytest.mark.launches_nothing
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_the_gradient_of_small_matrices_has_no_matrix_product(native, rng, dtype):
    def gradient(x, cotangent):
        return jax.vjp(lambda x: jax_scan.associative_scan(jnp.matmul, x), x)[1](cotangent)[0]

    x, cotangent = reference.scan_input(rng, (2, 2, 3, 3), dtype, "add")
    want = np.stack([cotangent[0] + cotangent[1] @ x[1].T, x[0].T @ cotangent[1]])
    compiled = jax.jit(gradient).lower(x, cotangent).compile()
    assert_equal(compiled(x, cotangent), want)
    assert " dot(" not in compiled.as_text()


@pytest.mark.parametrize("shape", [(1, 5001, 1), (30, 700, 1), (2, 513, 3), (3, 40, 50)], ids=str)
def test_wide_keys_whose_leading_bits_tie(native, x64, rng, shape):
    """Each level of ties takes another round of the radix sort."""
    keys = sum(rng.integers(0, 3, shape) << shift for shift in (60, 40, 20)) + rng.integers(
        0, 99, shape
    )
    assert_equal(jax_scan.argsort(keys, 1), reference.argsort(keys, 1))
    several = keys % 3 == 0, np.float16(keys % 7), keys * (1 + 1j)
    got = jax_scan.mergesort(several, keys, axis=1, descending=(True, False, True))
    order = reference.argsort(several, 1, (True, False, True))
    want = jax.tree.map(lambda x: np.take_along_axis(x, order, 1), (several, keys))
    jax.tree.map(assert_equal, got, want)
    assert_equal(jax_scan.sort(keys, 1, descending=True), np.sort(keys, 1)[:, ::-1])
    jax.tree.map(assert_equal, tuple(jax_scan.top_k(keys, 4, axis=1)), reference.top_k(keys, 4, 1))


@pytest.mark.parametrize("dtype", [d for d in reference.DTYPES if "complex" not in d])
def test_every_key_type_keeps_its_bits(native, x64, rng, dtype):
    x = reference.sort_input(rng, (2, 600), dtype)
    for descending in False, True:
        want = np.take_along_axis(x, reference.argsort(x, 1, descending), 1)
        assert_same_bits(jax_scan.mergesort(x, descending=descending), want)
    jax.tree.map(assert_same_bits, tuple(jax_scan.top_k(x, 500)), reference.top_k(x, 500))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_any_axis_is_one_call_and_no_copy(native, axis):
    x = np.ones((4, 5, 6), np.float32)
    for function in jax_scan.cumsum, jax_scan.argsort:
        compiled = jax.jit(function, static_argnums=1).lower(x, axis).compile()
        assert not re.search(r" (transpose|copy|fusion)\(", compiled.as_text())
        assert compiled(x).max() == x.shape[axis] - (function is jax_scan.argsort)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_a_sharded_batch_stays_local(native, rng, mode):
    def everything(x):
        found = jax_scan.searchsorted(np.arange(0, 16, 0.25, np.float32), x)
        listed = jax.vmap(jax.vmap(functools.partial(jax_scan.nonzero, size=9), 1))(x)
        return *scans(x), jax_scan.argsort(x, 1), *jax_scan.top_k(x, 3, axis=1), found, *listed

    x = rng.integers(0, 16, (4, 700, 6)).astype(np.float32)
    want = jax.tree.map(np.asarray, jax.jit(everything)(x))
    with jax.set_mesh(mesh_of(mode)):
        split = jax.device_put(x, P("a", None, "b"))
        compiled = jax.jit(everything).lower(split).compile()
        jax.tree.map(assert_equal, compiled(split), want)
    assert not re.findall(COLLECTIVE, compiled.as_text())


@pytest.mark.parametrize(
    "change",
    [{"op": "guess"}, {"op": "affine"}, {"axis": 1}, {"has_init": True}, {"exclusive": True}],
    ids=str,
)
def test_a_damaged_call_is_an_error(native, change):
    flags = dict.fromkeys(["has_starts", "has_init", "exclusive", "reverse"], False)
    attributes = {"op": "add", "axis": 0, **flags, **change}
    x = np.ones(3, np.float32)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"jax_scan: .*damaged"):
        jax.ffi.ffi_call(cpu.SCAN, x)(x, **attributes).block_until_ready()
