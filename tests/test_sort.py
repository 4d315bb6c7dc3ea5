"""What the sorts compute."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import assert_equal, assert_same_bits

import jax_scan
from jax_scan._backends.cuda import sort_tuning
from jax_scan._backends.cuda.sort_tuning import SortTuning


def check_mergesort(keys, axis=-1, descending=False):
    """The keys keep their own bits, and the values show that ties keep their order."""
    values = np.arange(keys.size, dtype=np.int32).reshape(keys.shape)
    order = reference.argsort(keys, axis, descending)
    got = jax_scan.mergesort(keys, values, axis=axis, descending=descending)
    assert_equal(got[1], np.take_along_axis(values, order, axis))
    assert_same_bits(got[0], np.take_along_axis(keys, order, axis))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_every_type(kernels, x64, rng, dtype, descending):
    check_mergesort(reference.sort_input(rng, (2, 500), dtype), descending=descending)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", ["int32", "float32", "complex64", "float8_e5m2", "int4"])
def test_argsort(backend, rng, dtype, descending):
    keys = reference.sort_input(rng, (3, 210, 2), dtype)
    want = reference.argsort(keys, 1, descending).astype(np.int32)
    assert_equal(jax_scan.argsort(keys, 1, descending=descending), want)


@pytest.mark.parametrize("inner", [1, 3])
def test_merge_borders(kernels, monkeypatch, rng, inner):
    tuning = SortTuning(threads=128, team=128, items=3, merge_threads=64)
    monkeypatch.setattr(sort_tuning, "tune", lambda *_: tuning)
    for runs in (1, 1.5, 2, 3, 4, 9):  # a pair may be full, short, or lack its second run
        for extra in (-1, 0, 1):
            shape = (2, int(runs * tuning.run) + extra, inner)
            check_mergesort(reference.sort_input(rng, shape, "float32"), axis=1)


@pytest.mark.parametrize("items", [1, 3, 5, 7, 9, 11, 13, 15, 17])
def test_thread_network(kernels, monkeypatch, items):
    """A network that sorts every string of zeros and ones sorts anything."""
    tuning = SortTuning(threads=32, team=1, items=items, merge_threads=1)
    monkeypatch.setattr(sort_tuning, "tune", lambda *_: tuning)
    bits = (np.arange(2**items)[:, None] >> np.arange(items)[None] & 1).astype(np.uint8)
    assert_equal(jax_scan.sort(bits), np.sort(bits))


@pytest.mark.parametrize("pattern", ["sorted", "reversed", "equal", "organ pipe"])
def test_ordered_inputs(kernels, pattern):
    ramp = np.arange(3001, dtype=np.int32)
    patterns = {
        "sorted": ramp,
        "reversed": -ramp,
        "equal": 0 * ramp,
        "organ pipe": abs(ramp - 1500),
    }
    check_mergesort(patterns[pattern])


@pytest.mark.parametrize(
    "shape",
    [(301, 1, 1), (301, 16, 1), (7, 9, 45), (33, 100, 1), (2, 300, 5), (2, 2000, 2), (1, 12000, 2)],
    ids=str,
)
def test_tuned_tiles(tuned, rng, shape):
    keys = rng.normal(size=shape).astype(np.float32)
    assert_equal(jax_scan.argsort(keys, 1), reference.argsort(keys, 1).astype(np.int32))


def test_zeros_and_nans(backend):
    keys = np.float32([0.0, -0.0, -np.nan, 1, np.nan, -np.inf])
    assert jax_scan.argsort(keys).tolist() == [5, 0, 1, 3, 2, 4]
    assert jax_scan.argsort(keys, descending=True).tolist() == [2, 4, 3, 0, 1, 5]
    assert_same_bits(jax_scan.sort(keys, descending=True), keys[[4, 2, 3, 1, 0, 5]])


def test_subnormals_keep_their_order(kernels):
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
    assert "PayloadSizes<2>" in kernels[0].source


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("sort", {"axis": None}),
        ("sort", {"axis": 0, "stable": False, "descending": True}),
        ("argsort", {"axis": None}),
        ("argsort", {"dtype": np.uint8}),
        ("argsort", {"dtype": np.float32}),
    ],
)
@pytest.mark.parametrize("wide", [False, True])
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
