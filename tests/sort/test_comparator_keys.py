"""A comparator that is an order on keys sorts by those keys."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lowered import kernel_names, lower_for_cuda
from meshes import mesh_of
from reference import assert_equal, assert_same_bits

import jax_scan

TABLE = np.int32([5, 1, 4, 1, 3, 9, 2, 6])
LONG_TABLE = np.arange(5000, dtype=np.float32)


def in_turn(a, b):
    return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))


def in_a_branch(x):
    return jax.lax.cond(x > 0, lambda: jnp.asarray(LONG_TABLE)[x.astype(int)], lambda: x)


# Each takes NumPy or jax.numpy, and then two pairs of small integers.
KEYED = {
    "less": lambda xp, a, b: a[0] < b[0],
    "mirrored": lambda xp, a, b: b[1] > a[1],
    "magnitude": lambda xp, a, b: abs(a[0]) > abs(b[0]),
    "negated": lambda xp, a, b: ~(a[0] * 0.5 >= b[0] * 0.5),
    "of both scalars": lambda xp, a, b: a[0] * a[1] % 5 < b[0] * b[1] % 5,
    "bools": lambda xp, a, b: (a[0] > 0) < (b[0] > 0),
    "in turn": lambda xp, a, b: in_turn(a, b),
    "the second first": lambda xp, a, b: in_turn(a[::-1], b[::-1]),
    "by where": lambda xp, a, b: xp.where(a[1] % 3 != b[1] % 3, a[1] % 3 > b[1] % 3, a[0] < b[0]),
    "without equality": lambda xp, a, b: (a[0] < b[0]) | (~(b[0] < a[0]) & (a[1] < b[1])),
    "a key that decides nothing": lambda xp, a, b: (a[1] < b[1]) & ((a[0] < b[0]) | (a[0] >= b[0])),
}
# None is an order on keys, though each is close to one.
KEYLESS = {
    "difference": lambda a, b: a[0] - b[0] < 0,
    "cross products": lambda a, b: a[0] * b[1] < b[0] * a[1],
    "other scalars": lambda a, b: a[0] < b[1],
    "other numbers": lambda a, b: a[0] + 1 < b[0] + 2,
    "other types": lambda a, b: a[0].astype("int8") < b[0].astype("int16"),
    "other powers": lambda a, b: a[0] ** 3 < b[0] ** 5,
    "dominance": lambda a, b: (a[0] < b[0]) & (a[1] < b[1]),
    "either": lambda a, b: (a[0] < b[0]) | (a[1] < b[1]),
    "inequality": lambda a, b: a[0] != b[0],
    "NaNs first": lambda a, b: (a[0] < b[0]) | (jnp.isnan(a[0]) & ~jnp.isnan(b[0])),
    "a table in a branch": lambda a, b: in_a_branch(a[0]) < in_a_branch(b[0]),
    "one item": lambda a, b: a[0] < a[1],
}


def order_by(less, pair, descending):
    """Python's stable sort of one row."""
    items = list(zip(*pair, strict=True))

    def compare(i, j):
        return int(less(items[j], items[i])) - int(less(items[i], items[j]))

    return sorted(range(len(items)), key=functools.cmp_to_key(compare), reverse=descending)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("name", KEYED)
@pytest.mark.sampled
def test_it_sorts_by_the_keys(backend, rng, name, descending):
    pair = rng.integers(-6, 7, (2, 300, 3), np.int32)
    rows, less = pair.transpose(2, 0, 1), functools.partial(KEYED[name], np)
    order = np.int32([order_by(less, row, descending) for row in rows]).T
    got, moved = jax_scan.mergesort(
        tuple(pair),
        np.indices(order.shape, np.int32)[0],
        axis=0,
        descending=descending,
        less=functools.partial(KEYED[name], jnp),
    )
    assert_equal(moved, order)
    assert_equal(np.stack(got), np.take_along_axis(pair, order[None], 1))
    assert not any("ComparatorSort" in plan.source for plan in backend)


@pytest.mark.parametrize("name", KEYLESS)
def test_any_other_keeps_the_mergesort(planned, name):
    x = np.ones(999, np.float32)
    lower_for_cuda(lambda *pair: jax_scan.mergesort(pair, less=KEYLESS[name]), x, x)
    assert ["ComparatorSort" in plan.source for plan in planned] == [True]


def test_a_plain_comparison_is_the_plain_sort(planned):
    x = jax.ShapeDtypeStruct((2**22,), np.float32)
    lower_for_cuda(lambda x: jax_scan.mergesort(x, less=jnp.greater), x)
    lower_for_cuda(lambda x: jax_scan.mergesort(x, descending=True), x)
    assert planned[0].source == planned[1].source
    assert "sort_move_float32" in kernel_names(planned)


def test_a_captured_table_and_a_gradient(backend, rng):
    x, weights = np.float32(rng.uniform(0, 8, (2, 200)))

    def loss(x, table):
        y = jax_scan.mergesort(x, less=lambda a, b: table[a.astype(int)] < table[b.astype(int)])
        return y @ weights, y

    gradient, y = jax.jit(jax.grad(loss, has_aux=True))(x, TABLE)
    order = np.argsort(TABLE[x.astype(int)], kind="stable")
    assert_equal(y, x[order])
    assert_equal(gradient, weights[np.argsort(order)])
    assert not any("ComparatorSort" in plan.source for plan in backend)


@pytest.mark.parametrize("has_equality", [False, True])
def test_a_group_whose_keys_are_all_nans(backend, rng, has_equality):
    """With `==` its items tie, and without that the last key orders them."""
    group, last = np.float32(rng.integers(0, 4, (2, 200)))
    keys = group, np.where(group == 1, np.nan, np.float32(rng.integers(0, 3, 200))), last

    def less(a, b):
        verdict = a[2] < b[2]
        for x, y in (a[1], b[1]), (a[0], b[0]):
            verdict = (x < y) | ((x == y if has_equality else ~(y < x)) & verdict)
        return verdict

    moved = jax_scan.mergesort(keys, np.arange(200, dtype=np.int32), less=less)[1]
    assert moved.tolist() == order_by(less, keys, False)
    assert not any("ComparatorSort" in plan.source for plan in backend)


@pytest.mark.launches_nothing
def test_a_table_and_rows_on_an_explicit_mesh(native, rng):
    x = rng.integers(0, 8, (4, 50), np.int32)

    def sort(x, table):
        return jax_scan.mergesort(x, less=lambda a, b: table[a] < table[b])

    with jax.set_mesh(mesh_of("explicit")):
        got = jax.jit(sort)(jax.device_put(x, jax.P("a")), TABLE)
    assert_equal(got, np.take_along_axis(x, np.argsort(TABLE[x], kind="stable"), 1))


def test_items_keep_their_bits(backend):
    x = np.float32([2, -0.0, np.nan, 0.0, -2, 1e-40, -0.0, -np.inf] * 3)
    assert_same_bits(jax_scan.mergesort(x, less=jnp.less), x[np.argsort(x, kind="stable")])


def test_an_eager_call_tells_equal_numbers_from_unequal_ones(kernels):
    x = np.float32([3, 0, 7, 4, 5])
    for centre, other in itertools.product([4.0, 6.0], repeat=2):
        kernels.clear()
        got = jax_scan.mergesort(x, less=lambda a, b, c=centre, d=other: abs(a - c) < abs(b - d))
        if centre == other:
            assert_equal(got, x[np.argsort(abs(x - centre), kind="stable")])
        assert all(("ComparatorSort" in plan.source) == (centre != other) for plan in kernels)
    jax.clear_caches()
    assert_equal(jax_scan.mergesort(x, less=jnp.less), np.sort(x))
