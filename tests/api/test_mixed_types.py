"""Numbers compare by value, whatever their types, and however small they are."""

import bisect
import itertools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import assert_equal, assert_same_bits

import jax_scan

NARROW = ["bool", "int8", "uint8", "int32", "uint32", "float16", "bfloat16", "float32", "complex64"]
WIDE = ["int64", "uint64", "float64", "complex128"]


def exactly(x):
    """A key that orders numbers of any type as the sorts do."""

    def part(y):
        return (1, 0) if y != y else (0, y if math.isinf(y) else Fraction(y))

    x = x.item() if isinstance(x, np.generic) else x
    return (
        (part(x.real), part(x.imag))
        if isinstance(x, complex)
        else ((0, x), (0, 0))
        if isinstance(x, int)
        else (part(x), (0, 0))
    )


def edges(dtype):
    """The values of `dtype` that lie at or beside the limits of any type."""
    dtype = jnp.dtype(dtype)
    powers = [
        s * 2**p + d
        for p in (0, 7, 8, 11, 24, 31, 32, 53, 63, 64)
        for s in (1, -1)
        for d in (-1, 0, 1)
    ]
    if dtype == np.bool_:
        return np.array([False, True])
    if dtype.kind in "iu":
        return np.array(
            sorted({p for p in powers if np.iinfo(dtype).min <= p <= np.iinfo(dtype).max}), dtype
        )
    tiny = float(jnp.finfo(dtype).smallest_subnormal)
    with np.errstate(over="ignore", invalid="ignore"):
        x = np.array(
            [*map(float, powers), 0.5, -0.5, 0.1, tiny, -tiny, -0.0, np.inf, -np.inf, np.nan]
        ).astype(dtype)
    if dtype.kind == "c":
        x = np.concatenate([x, np.array([1 + 1j, 1 - 1j, 2**24 + 1j, 2**24 - 1j], dtype)])
    return np.array(sorted(x, key=exactly), dtype)


def check_search(table, queries, given):
    keys = list(map(exactly, table))
    for side, search in ("left", bisect.bisect_left), ("right", bisect.bisect_right):
        got = jax_scan.searchsorted(table, given, side)
        assert np.ravel(got).tolist() == [search(keys, exactly(x)) for x in queries], (
            queries,
            side,
        )


@pytest.mark.parametrize("has_x64", [False, True])
@pytest.mark.parametrize("table", NARROW + WIDE)
@pytest.mark.sampled
def test_searchsorted_of_any_two_types(request, native, table, has_x64):
    if "complex" in table:
        request.applymarker(pytest.mark.launches_nothing)
    with jax.enable_x64(has_x64 or table in WIDE):
        for query in NARROW + WIDE * (has_x64 or table in WIDE):
            check_search(edges(table), edges(query), edges(query))


@pytest.mark.parametrize(
    ("table", "query"),
    [("uint32", "int32"), ("float32", "int32"), ("int32", "float32"), ("uint8", "int8")]
    + [(table, "int32") for table in ("bfloat16", "float16")],
)
@pytest.mark.sampled
def test_searchsorted_of_two_types_on_the_kernels(kernels, table, query):
    check_search(edges(table), edges(query), edges(query))


@pytest.mark.parametrize(
    "table",
    [
        *("bool", "uint8", "int32", "uint32", "bfloat16", "float32"),
        pytest.param("complex64", marks=pytest.mark.launches_nothing),
    ],
)
def test_searchsorted_of_a_python_number(native, table):
    keys = edges(table)
    for query in (
        5,
        257,
        300,
        -1,
        2**24 + 1,
        2**31,
        2**32 - 1,
        2**70,
        -(2**200),
        0.5,
        257.0,
        math.nan,
    ):
        check_search(keys, [query], query)
    for query in (2.0**24 + 1, 2.0**31 - 0.5, -math.inf) if keys.dtype.kind in "iu" else ():
        check_search(keys, [query], query)
    traced = jax.jit(lambda v: jax_scan.searchsorted(keys, v))(257)
    assert traced == bisect.bisect_left(list(map(exactly, keys)), exactly(257))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64"])
@pytest.mark.sampled
def test_what_a_sort_returns_a_search_finds(backend, x64, dtype):
    tiny = float(jnp.finfo(jnp.dtype(dtype)).smallest_subnormal)
    x = (np.array([3, 0, -1, 1]) * tiny).astype(jnp.dtype(dtype))
    assert_same_bits(jax_scan.sort(x), x[[2, 1, 3, 0]])
    assert jax_scan.argsort(x, descending=True).tolist() == [0, 3, 1, 2]
    assert jax_scan.searchsorted(jax_scan.sort(x), x).tolist() == [3, 1, 0, 2]
    assert jax_scan.searchsorted(x, x, sorter=np.array([2, 1, 3, 0])).tolist() == [3, 1, 0, 2]
    assert jax.jit(lambda x: jax_scan.searchsorted(x, 0.0, "right"))(x[[2, 1, 3, 0]]) == 2
    for keys in x, (x, x):
        assert jax_scan.scan_by_key(keys, np.ones(4, np.int32)).tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_a_narrow_float_compares_as_it_is_stored(backend, rng, dtype):
    """XLA may skip a rounding that a widening follows: any on a GPU, and a product's on a CPU."""
    n, dtype = 200, jnp.dtype(dtype)
    eps, ones = float(jnp.finfo(dtype).eps), np.ones(n, np.float32)
    u = (1 + eps * rng.integers(0, 5, n)).astype(dtype)
    v = (1 - eps * rng.integers(0, 5, n)).astype(dtype)
    x, wide = u * v, np.float32(u * v)
    table = np.sort(wide)

    def gradient(function, at):
        return jax.grad(lambda y: function(y).sum())(at).astype(np.float32)

    @jax.jit
    def run(u, v):
        return (
            jax_scan.argsort(u * v),
            jax_scan.searchsorted(table, u * v),
            jax_scan.searchsorted(table.astype(dtype), u * v, "right"),
            jax_scan.scan_by_key(u * v, ones),
            gradient(lambda y: jax_scan.scan_by_key(u * v, y, "mul"), ones),
            gradient(lambda y: jax_scan.scan(y, "max", dtype=np.float32)[-1], u * v),
        )

    starts = np.append(True, x[1:] != x[:-1])
    lengths = np.diff(np.append(np.flatnonzero(starts), n))
    counts = np.concatenate([np.arange(1, length + 1) for length in lengths])
    wanted = (
        np.argsort(wide, kind="stable"),
        np.searchsorted(table, wide),
        np.searchsorted(table, wide, "right"),
        counts,
        np.repeat(lengths, lengths) + 1 - counts,
        np.arange(n) == np.flatnonzero(wide == wide.max())[-1],
    )
    for got, want in zip(run(u, v), wanted, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("fixture", ["kernels", "native"])
def test_the_kernels_scan_subnormal_numbers(request, rng, fixture):
    request.getfixturevalue(fixture)
    x = np.float32(rng.integers(-9, 10, 1500) * 2.0**-149)
    for op in "add", "max", "min":
        assert_same_bits(jax_scan.scan(x, op), reference.scan(x, op))
    assert jax_scan.cumprod(np.float32([2**-140, 2**100])).tolist() == [2**-140, 2**-40]
    gradient = jax.grad(lambda x: jax_scan.cummax(x)[-1])(np.float32([2e-40, 1e-40]))
    assert gradient.tolist() == [1, 0]


@pytest.mark.parametrize("op", ["max", jnp.maximum])
def test_an_init_does_not_wrap_in_an_order(backend, op):
    x = np.uint8([5, 200, 7])
    assert jax.jit(lambda init: jax_scan.scan(x, op, init=init))(-1).tolist() == [5, 200, 200]
    assert_equal(jax_scan.scan(x, op, init=np.int8(-1)), np.int16([5, 200, 200]))
    assert jax_scan.scan(x, "max", init=-1).tolist() == [5, 200, 200]
    assert jax_scan.scan(x, "min", init=256).tolist() == [5, 5, 5]


BIG, ONE = np.uint32([2**31 + 5]), np.int32(1)
REFUSED = {
    "init": lambda: jax_scan.scan(BIG, "max", init=-ONE),
    "traced init": lambda: jax.jit(lambda init: jax_scan.scan(BIG, "max", init=init))(ONE),
    "init of a function": lambda: jax_scan.scan_by_key(BIG, ONE[None], jnp.add, init=BIG[0]),
    "gate": lambda: jax_scan.linear_recurrence(ONE[None], BIG),
    "shown init": lambda: jax_scan.scan(BIG, "max", init=-1, exclusive=True),
    "rounded init": lambda: jax_scan.scan(np.ones(2), "max", init=ONE + 2**24),
    "rounded array": lambda: jax_scan.scan_by_key(BIG, np.ones(1), init=jnp.uint32(2**31 + 1)),
    "NumPy keys": lambda: jax_scan.scan_by_key(np.int64([0, 2**32]), np.ones(2)),
    "NumPy keys in a tuple": lambda: jax_scan.mergesort((np.int64([0, 2**32]),)),
    "NumPy query": lambda: jax_scan.searchsorted(BIG, np.int64(2**32)),
    "narrow fill": lambda: jax_scan.flatnonzero(np.ones(999), size=1, fill_value=jnp.bfloat16(1)),
    "wrapping fill": lambda: jax_scan.flatnonzero(np.ones(9), size=1, fill_value=BIG[0]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_no_type_holds_is_refused(name):
    with pytest.raises(ValueError, match=r"hold|fit"):
        REFUSED[name]()


def test_every_pair_of_integer_types_keeps_an_init_that_fits(native, x64):
    for kinds in itertools.permutations(["int8", "uint32", "int64", "uint64"], 2):
        x, init = np.array([np.iinfo(kinds[0]).max], kinds[0]), np.array(1, kinds[1])
        assert jax_scan.scan(x, "max", init=init).tolist() == x.tolist()


def test_weakly_typed_integers_keep_their_values(backend):
    x = jnp.where(np.array([False, True]), 300, -5)
    for init in np.uint8(0), np.uint32(0):
        assert jax_scan.scan(x, "max", init=init).tolist() == [0, 300]


def test_integers_beside_a_narrow_float_round_once(backend):
    assert jax_scan.scan(np.int32([257, -256]), init=jnp.bfloat16(0))[1] == 1
    assert jax_scan.linear_recurrence(np.float16(1), np.int32([70001, -70000]))[1] == 1


def test_a_numpy_float_is_exact_beside_integers(without_native):
    table = 2**24 + np.arange(3, dtype=np.int32)
    assert jax_scan.searchsorted(table, np.float64(2**24 + 1)) == 1


def test_a_cast_keeps_subnormal_numbers(native, x64):
    x = np.float32([0, 3e-40, -1e-40])
    assert_equal(jax_scan.cumsum(x, dtype=np.float64), np.cumsum(x, dtype=np.float64))
    gradient = jax.grad(lambda x: jax_scan.scan(x, "max", dtype=np.float64)[-1])(x)
    assert gradient.tolist() == [0, 1, 0]
    assert jax_scan.scan(x, "or", dtype=bool).tolist() == [False, True, True]
