"""The mergesort that calls `less`. test_comparator_keys.py has the comparators with keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import lax
from overrides import change_budget
from reference import assert_equal, assert_same_bits

import jax_scan
from jax_scan._backends.cuda.core import functor
from jax_scan._backends.cuda.sort.task import SortBudget
from jax_scan._primitives import sort as sort_primitive


@pytest.fixture(autouse=True)
def _no_keys_are_found(monkeypatch):
    monkeypatch.setattr(sort_primitive, "keys_of", lambda *_: None)


def by_magnitude(a, b):
    return abs(a) < abs(b)


def positions(keys, axis):
    return np.int32(np.indices(keys.shape)[axis])


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    "shape",
    [(2, 0, 1), (3, 1, 1), (70, 3, 1), (9, 20, 5), (2, 192, 1), (2, 193, 3), (1, 2000, 1)],
    ids=str,
)
@pytest.mark.sampled
def test_it_is_stable(request, without_native, rng, shape, descending):
    if 0 in shape:
        request.applymarker(pytest.mark.launches_nothing)
    keys = np.float32(rng.integers(-9, 9, shape))
    order = reference.argsort(abs(keys), 1, descending)
    options = {"axis": 1, "descending": descending, "less": by_magnitude}
    assert_same_bits(jax_scan.mergesort(keys, **options), np.take_along_axis(keys, order, 1))
    assert_equal(jax_scan.mergesort(keys, positions(keys, 1), **options)[1], np.int32(order))


@pytest.mark.parametrize("shape", [(9001, 21, 3), (33, 700, 1), (1, 70001, 1)], ids=str)
def test_tuned_tiles(tuned, rng, shape):
    keys = rng.integers(-999, 999, shape, np.int16)
    want = np.take_along_axis(keys, reference.argsort(abs(keys), 1), 1)
    assert_equal(jax_scan.mergesort(keys, axis=1, less=by_magnitude), want)


@pytest.mark.parametrize("dtypes", ["float32", "float32 int32", "float32 int32 int8"])
@pytest.mark.sampled
def test_a_block_merges_several_tiles(tuned, rng, dtypes):
    """The second row starts within a vector, and a row's last block lacks its second tile."""
    items = {"compared_items": 5, "tiny_merge_items": 9}
    change_budget(SortBudget, least_compared_load=0, **items)
    keys = tuple(rng.integers(-9, 9, (2, 9001)).astype(dtype) for dtype in dtypes.split())
    got = jax_scan.mergesort(keys, less=lambda a, b: abs(a[0]) < abs(b[0]))
    for ours, key in zip(got, keys, strict=True):
        assert_equal(ours, np.take_along_axis(key, reference.argsort(abs(keys[0])), 1))
    assert tuned[0].tuning.merge_tiles == 2


@pytest.mark.parametrize("shape", [(3, 21), (2, 700), (1, 12001)], ids=str)
@pytest.mark.sampled
def test_a_thread_sorts_many_items_in_two_pieces(tuned, rng, shape):
    change_budget(SortBudget, least_compared_load=0)
    keys = np.float32(rng.integers(-9, 9, shape))
    want = np.take_along_axis(keys, reference.argsort(abs(keys), 1), 1)
    assert_equal(jax_scan.mergesort(keys, less=by_magnitude), want)
    assert tuned[0].tuning.items > 20


def test_a_transposed_sort(kernels, rng):
    change_budget(SortBudget, transposes=1)
    keys = rng.integers(0, 99, (500, 3), np.int32)
    assert_equal(jax_scan.mergesort(keys, axis=0, less=jnp.less), np.sort(keys, 0))
    assert len(kernels) == 3


def test_tuple_keys_and_any_values(without_native, x64, rng):
    """Fractions, compared without dividing."""
    top, bottom = rng.integers(1, 9, (2, 2, 500))
    keys = top.astype(jnp.bfloat16), bottom.astype(np.int64)
    values = {"rows": rng.random((2, 500, 3)), "flags": rng.random((2, 500)) < 0.5}

    def less(a, b):
        return a[0].astype(int) * b[1] < b[0].astype(int) * a[1]

    order = reference.argsort(top / bottom)
    want = jax.tree.map(lambda x: x[np.arange(2)[:, None], order], (keys, values))
    jax.tree.map(assert_equal, jax_scan.mergesort(keys, values, less=less), want)


def test_captured_arrays_under_vmap(without_native, rng):
    keys, tables = rng.integers(0, 5000, (3, 400), np.int32), np.float32(rng.random((3, 5000)))

    def sort(keys, table):
        return jax_scan.mergesort(keys, less=lambda i, j: table[i] < table[j])

    for in_axes, given in ((0, None), tables[0]), ((0, 0), tables):
        ranks = np.take_along_axis(np.broadcast_to(given, tables.shape), keys, 1)
        want = np.take_along_axis(keys, reference.argsort(ranks), 1)
        assert_equal(jax.jit(jax.vmap(sort, in_axes))(keys, given), want)


def test_derivatives_follow_their_elements(without_native, rng):
    keys, weights = np.float32(rng.permutation(300) - 99.25), np.float32(rng.random(300))

    def loss(keys, centre):
        return (
            jax_scan.mergesort(keys, less=lambda a, b: by_magnitude(a - centre, b - centre))
            @ weights
        )

    by_keys, by_centre = jax.grad(loss, (0, 1))(keys, 7.0)
    assert_equal(by_keys, weights[np.argsort(np.argsort(abs(keys - 7)))])
    assert by_centre == 0


BROKEN = {
    "always": lambda a, b: True,
    "or equal": lambda a, b: a <= b,
    "with NaNs": lambda a, b: jnp.where(a % 7 == 0, jnp.nan, a) < jnp.where(b % 7 == 0, jnp.nan, b),
    "at random": lambda a, b: (a * 40503 + b * 9973) >> 7 & 1 == 0,
}


@pytest.mark.parametrize("name", BROKEN)
@pytest.mark.parametrize("shape", [(40, 50), (3, 2000)], ids=str)
@pytest.mark.sampled
def test_a_broken_comparator_gives_some_order(without_native, rng, name, shape):
    """Rows of negative keys are compared properly, and must not suffer."""
    keys = rng.integers(0, 999, shape, np.int32)
    keys[1] = -1 - keys[1]

    def less(a, b):
        return jnp.where(a < 0, a < b, BROKEN[name](a, b))

    got, order = jax_scan.mergesort(keys, positions(keys, 1), less=less)
    assert_equal(np.sort(order), positions(keys, 1))
    assert_equal(got, np.take_along_axis(keys, np.asarray(order), 1))
    assert_equal(got[1], np.sort(keys[1]))
    assert_equal(np.sort(jax_scan.mergesort(keys, less=less)), np.sort(keys))


def test_a_comparator_never_sees_padding(kernels, monkeypatch, rng):
    write = functor.write
    trap = "if (a[0] >> 16 != 7 || b[0] >> 16 != 7) *(volatile int*)0 = 0; return"
    monkeypatch.setattr(functor, "write", lambda *a, **k: write(*a, **k).replace("return", trap))
    for shape in (5, 2), (7, 20), (2, 1001), (3, 1538):
        keys = rng.integers(7 << 16, 8 << 16, shape, np.int32)
        for given in keys, np.sort(keys), np.sort(keys)[:, ::-1]:  # in these a stretch is empty
            assert_equal(jax_scan.mergesort(given, less=jnp.less), np.sort(keys))
    assert all(trap in plan.source for plan in kernels)


@pytest.mark.launches_nothing
def test_what_no_kernel_covers_runs_as_plain_xla(kernels, rng):
    def halvings(x):
        return lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] // 2, c[1] + 1), (x, 0))[1]

    def sort(keys):
        return jax_scan.mergesort(keys, less=lambda a, b: halvings(a) < halvings(b))

    keys = rng.integers(1, 999, 77, np.int32)
    assert_equal(sort(keys), keys[reference.argsort(np.frexp(keys)[1])])
    assert "uses while" in jax_scan.explain(sort, keys)


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (TypeError, "not callable", {"less": True}),
        (TypeError, "one bool", {"less": lambda a, b: a[0] - b[0]}),
        (TypeError, "one bool", {"less": lambda a, b: jnp.array(a) < jnp.array(b)}),
        (TypeError, "result of less", {"less": lambda a, b: None}),
        (ValueError, "differs by key", {"less": lambda a, b: True, "descending": (True, False)}),
    ],
)
def test_bad_arguments(error, message, options):
    with pytest.raises(error, match=message):
        jax_scan.mergesort((np.ones(3), np.ones(3)), **options)
