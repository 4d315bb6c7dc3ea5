"""What the sorts compute."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from orders import check_mergesort
from reference import assert_equal, assert_same_bits

import jax_scan


def check_tuple_keys(rng, shape, dtypes, descending):
    pools = [reference.sort_input(rng, 7, dtype) for dtype in dtypes]  # so that every key decides
    keys = tuple(rng.choice(pool, shape) for pool in pools)
    values = np.arange(keys[0].size, dtype=np.int32).reshape(shape)
    order = reference.argsort(keys, -1, descending)
    want = jax.tree.map(lambda x: np.take_along_axis(x, order, -1), (keys, values))
    got = jax_scan.mergesort(keys, values, descending=descending)
    jax.tree.map(assert_equal, got, want)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.sampled
def test_every_type(each_sort, x64, rng, dtype, descending):
    check_mergesort(reference.sort_input(rng, (3, 600), dtype), descending=descending)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    "dtype", ["int32", "float32", "complex64", "float8_e5m2", "float8_e4m3fnuz", "int4", "int2"]
)
@pytest.mark.sampled
def test_argsort(backend, rng, dtype, descending):
    keys = reference.sort_input(rng, (3, 210, 2), dtype)
    want = reference.argsort(keys, 1, descending).astype(np.int32)
    assert_equal(jax_scan.argsort(keys, 1, descending=descending), want)


@pytest.mark.parametrize(
    ("dtypes", "descending"),
    [
        (("int32", "float32"), False),
        (("bool", "float32", "uint8"), (True, False, True)),
        (("float16", "complex64", "int8"), [False, True, False]),
        (("float8_e5m2", "int64"), (True, False)),
        (("int64", "float64", "complex128", "int8"), (False, True, True, False)),  # three calls
        (("bool",) * 11, True),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_tuple_keys(backend, x64, rng, dtypes, descending):
    check_tuple_keys(rng, (2, 400), dtypes, descending)


@pytest.mark.parametrize("dtypes", [("uint8", "float32", "int16"), ("complex64", "bool")], ids=str)
@pytest.mark.sampled
def test_tuple_keys_by_each_method(each_sort, rng, dtypes):
    check_tuple_keys(rng, (2, 1100), dtypes, [i == 1 for i in range(len(dtypes))])


def test_lexsort_ends_with_the_most_significant_key(each_sort, rng):
    keys = rng.integers(-2, 2, (3, 1100, 2)).astype(np.float32)
    assert_equal(jax_scan.lexsort(keys, 0), np.lexsort(keys, 0).astype(np.int32))
    assert jax_scan.lexsort(np.array([3, 1])).tolist() == 0


def test_lax_spellings(backend, rng):
    a, b, c = rng.integers(0, 4, (3, 90, 2)).astype(np.int32)
    order = reference.argsort((a, b), 0)
    want = tuple(np.take_along_axis(x, order, 0) for x in (a, b, c))
    jax.tree.map(assert_equal, jax_scan.lax.sort([a, b, c], 0, num_keys=2), want)
    assert_equal(jax_scan.lax.sort(a), np.sort(a))
    want = tuple(np.take_along_axis(x, reference.argsort(a, 0), 0) for x in (a, c))
    jax.tree.map(assert_equal, jax_scan.sort_key_val(a, c, 0), want)


def test_wide_integers(each_sort, x64):
    assert jax_scan.argsort(np.int64([2**40, -1, 2**40, 3])).tolist() == [1, 3, 0, 2]


def test_rows_move_with_their_keys(backend):
    rows = np.arange(9, dtype=np.float32).reshape(3, 3)
    assert_equal(jax_scan.mergesort(np.array([2, 0, 1]), rows, axis=0)[1], rows[[1, 2, 0]])


def check_zeros_and_nans():
    keys = np.float32([0.0, -0.0, -np.nan, 1, np.nan, -np.inf])
    assert jax_scan.argsort(keys).tolist() == [5, 0, 1, 3, 2, 4]
    assert jax_scan.argsort(keys, descending=True).tolist() == [2, 4, 3, 0, 1, 5]
    assert_same_bits(jax_scan.sort(keys, descending=True), keys[[4, 2, 3, 1, 0, 5]])


def test_zeros_and_nans(backend):
    check_zeros_and_nans()


@pytest.mark.sampled
def test_zeros_and_nans_by_each_method(each_sort):
    check_zeros_and_nans()


def test_subnormals_keep_their_order(each_sort):
    keys = np.float32([1e-42, 0, -1e-42, 2e-42])
    assert jax_scan.argsort(keys).tolist() == [2, 1, 0, 3]


def test_values_are_a_pytree(backend, x64, rng):
    keys = reference.sort_input(rng, (2, 300), "int16")
    dtypes = [*reference.DTYPES, "float8_e5m2"]  # more than one kernel moves
    values = {
        "scalars": [reference.scan_input(rng, keys.shape, dtype) for dtype in dtypes],
        "rows": (rng.normal(size=(*keys.shape, 3, 2)), None),
    }
    order = reference.argsort(keys)
    want = jax.tree.map(lambda leaf: leaf[np.arange(2)[:, None], order], values)
    jax.tree.map(assert_equal, jax_scan.mergesort(keys, values)[1], want)


def test_values_may_be_random_keys(backend):
    seeds = jax.random.split(jax.random.key(0), 3)
    _, moved = jax_scan.mergesort(np.array([2, 0, 1]), seeds)
    assert_equal(jax.random.key_data(moved), np.asarray(jax.random.key_data(seeds))[[1, 2, 0]])


def test_unused_results_are_not_written(kernels):
    keys = np.float32([2, 0, 1])
    got = jax.jit(lambda keys: jax_scan.mergesort(keys, (keys > 0, keys.astype("int16")))[1][1])(
        keys
    )
    assert got.tolist() == [0, 1, 2]
    assert "SizeList<2>" in kernels[0].source


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("sort", {"axis": None}),
        ("sort", {"axis": 0, "stable": False, "descending": True}),
        ("argsort", {"axis": None, "descending": None}),
        ("argsort", {"dtype": np.uint8}),
        ("argsort", {"dtype": np.float32}),
    ],
)
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.sampled
def test_drop_ins_follow_jax(backend, function, options, wide):
    with jax.enable_x64(wide):
        x = jnp.where(np.array([[True, False, True], [False, False, True]]), 1.0, -2.0)
        got, want = (getattr(library, function)(x, **options) for library in (jax_scan, jnp))
    assert_equal(got, want)
    assert got.weak_type == want.weak_type


def test_indices_narrower_than_a_byte(kernels):
    assert_equal(
        jax_scan.argsort(np.array([2, 0, 1]), dtype=jnp.int4), np.array([1, 2, 0], jnp.int4)
    )


@pytest.mark.launches_nothing
@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_empty(backend, shape):
    keys = np.zeros(shape, np.float32)
    assert_equal(jax_scan.argsort(keys), keys.astype(np.int32))
    values = np.zeros((*shape, 2), np.int8)
    jax.tree.map(assert_equal, jax_scan.mergesort(keys, values), (keys, values))
    assert jax.grad(lambda x: jax_scan.sort(x).sum())(keys).shape == shape
