"""top_k, by each method."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import lax
from jax.test_util import check_grads
from orders import patterns
from overrides import H100, change_budget
from reference import assert_equal, assert_same_bits

import jax_scan
from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core import devices
from jax_scan._backends.cuda.core.sizes import Expected
from jax_scan._backends.cuda.select import top_k_plan, top_k_tuning


def check(x, k, axis=-1):
    for got, want in zip(jax_scan.top_k(x, k, axis=axis), reference.top_k(x, k, axis), strict=True):
        assert_same_bits(got, want)


def use(methods):
    change_budget(top_k_tuning.TopKBudget, top_k_methods=methods)


@pytest.fixture(params=["network", "tree", "sort"])
def each_method(request, kernels):
    use(request.param)
    yield
    family = {"network": "NetworkTopK<", "tree": "TreeTopK<", "sort": "Sort<"}[request.param]
    assert all(family in plan.source for plan in kernels if "Transpose<" not in plan.source)


def test_the_order_is_total_and_ties_go_first(backend):
    x = np.float32([0, -0.0, -np.nan, 1, np.nan, -np.inf])
    assert jax_scan.top_k(x, 6)[1].tolist() == [4, 3, 0, 1, 5, 2]
    assert jax_scan.top_k(np.float32([1, 3, 3, 3, 2]), 2)[1].tolist() == [1, 2]


def test_payloads_and_subnormals_order_by_their_bits(each_method):
    bits = np.uint32([0x7FC00001, 0xFFC00002, 1, 0x7FC00002, 0x80000001, 0xFFC00001, 0, 2])
    values, indices = jax_scan.top_k(bits.view(np.float32), 8)
    assert indices.tolist() == [3, 0, 7, 2, 6, 4, 5, 1]
    assert_same_bits(values, bits[np.asarray(indices)].view(np.float32))


@pytest.mark.parametrize(("n", "k"), [(1, 1), (100, 2), (777, 13)])
@pytest.mark.sampled
def test_patterns(each_method, rng, n, k):
    check(patterns(rng, n), k)


@pytest.mark.parametrize(("n", "k"), [(384, 200), (385, 1), (6145, 70), (20000, 30)])
def test_trees_of_each_height(kernels, rng, n, k):
    use("tree")
    check(patterns(rng, n), k)
    assert (kernels[0].tuning.group > 1) == (n > 384)


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "uint32", "int64", "float64"])
@pytest.mark.sampled
def test_dtypes(each_method, x64, rng, dtype):
    check(reference.sort_input(rng, (3, 1000), dtype), 5)


@pytest.mark.parametrize("shape", [(2, 30, 70), (2, 9001, 3)], ids=str)
@pytest.mark.sampled
def test_any_axis(each_method, rng, shape):
    check(rng.normal(size=shape).astype(np.float16), 3, axis=1)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_large_k_sorts_only_the_best_items(kernels, monkeypatch, rng, dtype):
    use("sort")
    monkeypatch.setattr(top_k_plan, "_LEAST_SELECTED", 0)
    x = patterns(rng, 999) if dtype == "float32" else reference.sort_input(rng, (2, 999), dtype)
    check(x.T, 40, axis=0)
    families = [re.search(r"Device(\w+)<", plan.source)[1] for plan in kernels]
    assert families[-4:] == ["LongKth", "Compact", "Compact", "MergeSort"]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu", "int4"])
def test_rare_dtypes(backend, rng, dtype):
    x = reference.sort_input(rng, (3, 40), dtype)
    for got, want in zip(jax_scan.top_k(x, 39), reference.top_k(x, 39), strict=True):
        assert_equal(got, want)


@pytest.mark.launches_nothing
def test_nothing_to_select(backend):
    check(np.ones((2, 3), np.float32), 0)
    check(np.ones((0, 3), np.float32), 2)
    gradient = jax.grad(lambda x: jax_scan.top_k(x, 0)[0].sum())(np.ones(3, np.float32))
    assert gradient.tolist() == [0, 0, 0]


def test_it_gives_what_jax_does(backend):
    x = jnp.broadcast_to(2.0, (3,))
    got, want = jax_scan.lax.top_k(x, np.int8(2)), lax.top_k(x, 2)
    assert type(got) is type(want)
    jax.tree.map(assert_equal, got, want)
    assert [y.weak_type for y in got] == [True, False]


def test_transformations(backend, rng):
    x = rng.permutation(3 * 20 * 4).reshape(3, 20, 4).astype(np.float32)
    for mapped, axis in (0, 0), (2, 1):
        got = jax.vmap(lambda x, axis=axis: jax_scan.top_k(x, 2, axis=axis), mapped, mapped)(x)
        jax.tree.map(assert_equal, tuple(got), reference.top_k(x, 2, 1))
    check_grads(lambda x: jax_scan.top_k(x, 2, axis=1)[0] ** 2, (x / 8,), 2, eps=1 / 64, rtol=0.05)
    tied = jax.grad(lambda x: jax_scan.top_k(x, 2, axis=1)[0].sum())(x * 0)
    assert tied[0, :, 0].tolist() == [1, 1] + [0] * 18


@pytest.mark.parametrize("k", [3, "k"])
def test_one_plan_serves_any_size(kernels, rng, k):
    shape = jax.export.symbolic_shape("k, n, inner", constraints=["n >= 3", "n >= k"])
    function = jax.jit(lambda x: jax_scan.top_k(x, x.shape[0] if k == "k" else k, axis=1))
    exported = jax.export.export(function, disabled_checks=jax_scan.export_checks())(
        jax.ShapeDtypeStruct(shape, "i4")
    )
    for shape in (3, 3, 1), (3, 500, 2), (3, 9000, 1):
        x = rng.integers(0, 999, shape, np.int32)
        jax.tree.map(assert_equal, tuple(exported.call(x)), reference.top_k(x, 3, 1))
    assert len(kernels) == (2 if k == "k" else 1)  # a sort has a plan for long rows too


def test_one_long_row_uses_the_whole_gpu(tuned, rng):
    check(rng.normal(size=200000).astype(np.float32), 50)
    tile = tuned[0].tuning
    assert 200000 // (tile.reduce_threads * tile.reduce_items) >= H100.multiprocessors // 3
    assert tile.threads * tile.items < 200000 // 20  # all that the last, lone block reads at once


@pytest.mark.parametrize("target", [H100, devices.PORTABLE], ids=["H100", "portable"])
def test_every_tuning_fits(target):
    for rows, n, k, size in np.ndindex(2, 14, 8, 4):
        n, k, sizes = 5**n, 3**k, Expected(9999**rows, 5**n, 1)
        if k <= n <= 2**31 and (
            tile := top_k_tuning.tune(Context(target), sizes, k, 2**size).tuning
        ):
            assert tile.shared_bytes <= target.shared_bytes
            assert tile.threads <= 1024


@pytest.mark.launches_nothing
def test_explain(kernels):
    report = jax_scan.explain(jax_scan.top_k, np.ones((2, 9999), np.float32), 20)
    assert re.match(r"top 20 of float32\[2, 9999\] along axis 1\n  kernel top_k_maxima", report)


def test_a_nan_is_found_in_a_long_row(backend, rng):
    """XLA's own top-k misses these on a GPU."""
    x = reference.sort_input(rng, 1024, "float32")
    jax.tree.map(reference.assert_same_bits, tuple(jax_scan.top_k(x, 5)), reference.top_k(x, 5))
