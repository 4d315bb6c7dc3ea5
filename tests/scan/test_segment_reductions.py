"""segment_sum, segment_prod, segment_min and segment_max."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import statistics_reference as plain
from jax.experimental import jet
from jax.test_util import check_grads
from lowered import kernel_names, lower_for_cuda, passes_beside
from overrides import H100
from reference import assert_close, assert_equal, assert_same_bits
from statistics_reference import SEGMENT_OPS, uneven_ids

import jax_scan
from jax_scan import _cpu
from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core import devices
from jax_scan._backends.cuda.core.sizes import Expected
from jax_scan._backends.cuda.segment import tuning


def ours(name):
    return getattr(jax_scan, f"segment_{name}")


def check(name, x, ids, count, **options):
    assert_equal(ours(name)(x, ids, count, **options), plain.segments(name, x, ids, count))


@pytest.mark.parametrize("tail", [(), (2,), (3,), (5,), (2, 4), (64,), (131,), (260,)], ids=str)
@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.sampled
def test_widths(backend, rng, tail, is_sorted):
    n = 701 if np.prod(tail) > 9 else 5003
    x = reference.scan_input(rng, (n, *tail), "float32")
    for ids in uneven_ids(rng, n, 300), np.full(n, 7), np.arange(n) // 2:
        ids = np.int32(ids if is_sorted else rng.permutation(ids))
        check("sum", x, ids, 300, indices_are_sorted=is_sorted)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint32", "int64", "float16", "bfloat16", "float64", "complex64"]
)
@pytest.mark.parametrize("name", SEGMENT_OPS)
@pytest.mark.sampled
def test_dtypes(without_native, x64, rng, name, dtype):
    ids = uneven_ids(rng, 999, 40)
    check("sum", np.ones(999, np.float32), ids, 40, indices_are_sorted=True)
    for tail in (), (8,):
        x = reference.scan_input(rng, (999, *tail), dtype, SEGMENT_OPS[name])
        check(name, x, ids, 40, indices_are_sorted=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("count", [3, 900])
def test_the_cpu_kernels(native, x64, rng, dtype, count):
    for tail, name in ((), "sum"), ((9,), "sum"), ((), "min"), ((9,), "max"):
        x, ids = reference.scan_input(rng, (4000, *tail), dtype), uneven_ids(rng, 4000, count)
        check(name, x, rng.permutation(ids).astype(np.int64 if tail else np.int32), count)


@pytest.mark.parametrize("count", [3, 900])
def test_the_cpu_gives_the_same_bits_on_any_number_of_threads(native, rng, count):
    x, ids = rng.random((9000, 2), np.float32), rng.permutation(uneven_ids(rng, 9000, count))
    first = np.asarray(jax_scan.segment_sum(x, ids, count))
    _cpu.tune(threads=1, piece=256, wide_vectors=False)
    assert_same_bits(jax_scan.segment_sum(x, ids, count), first)


@pytest.mark.parametrize("name", ["min", "max"])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_nan_wins_and_zeros_have_an_order(backend, rng, name, is_sorted):
    sign, tiny = (1 if name == "max" else -1), np.uint32(1).view(np.float32)
    rows = sign * np.float32(
        [[-0.0, 0, -1], [1, np.nan, 2], [1, -np.nan, 2], [0, tiny, -1], [-3, -2, -9]]
    )
    x, ids = np.tile(rows, 99).ravel(), np.arange(5, dtype=np.int32).repeat(297)
    order = np.arange(len(x)) if is_sorted else rng.permutation(len(x))
    got = np.asarray(ours(name)(x[order], ids[order], 5, indices_are_sorted=is_sorted))
    assert np.isnan(got[1:3]).all()
    assert_same_bits(got[[0, 3, 4]], rows[[0, 3, 4], 1])


@pytest.mark.parametrize("tail", [(), (4,)], ids=str)
@pytest.mark.parametrize("backend", ["small", "native"], indirect=True)
def test_subnormal_sums(backend, tail):
    x = np.ones((600, *tail), np.uint32).view(np.float32)
    got = jax_scan.segment_sum(x, np.arange(600, dtype=np.int32) // 200, 3, indices_are_sorted=True)
    assert (np.asarray(got).view(np.uint32) == 200).all()


def test_narrow_floats_keep_counting(backend):
    ones, ids = np.ones(3000, jnp.bfloat16), np.int32(np.arange(3000) >= 2000)
    assert jax_scan.segment_sum(ones, ids).tolist() == [2000, 1000]
    assert jax_scan.accelerate(jax.ops.segment_sum)(ones, ids, 2).tolist() == [2000, 1000]


@pytest.mark.parametrize("count", [1, 10**5])
@pytest.mark.parametrize("backend", ["small", "native"], indirect=True)
def test_a_long_sum_is_accurate(backend, count):
    x = np.full(10**5, 0.1, np.float32)
    got = jax_scan.segment_sum(x, np.zeros(10**5, np.int32), count, indices_are_sorted=True)
    assert got[0] == pytest.approx(np.float64(x).sum(), rel=1e-6)


@pytest.mark.parametrize("period", [2, 64, 89])
def test_long_sums_that_take_turns_among_many_segments_are_accurate(native, period):
    x, ids = np.full(2**20, 0.1, np.float32), np.arange(2**20, dtype=np.int32) % period
    got = np.asarray(jax_scan.segment_sum(x, ids, 2**20))
    assert got[:period] == pytest.approx(np.bincount(ids, x), rel=4e-6)


def test_a_sum_repeats(kernels, rng):
    x, ids = (
        rng.normal(size=(9000, 2)).astype(np.float32),
        rng.permutation(uneven_ids(rng, 9000, 9)),
    )
    first, *others = (np.asarray(jax_scan.segment_sum(x, ids, 9)).tobytes() for _ in range(3))
    assert others == [first] * 2


def test_a_product_is_finite_where_a_loop_is(kernels):
    x, ids = np.tile(np.float32([2.0**-100, 2.0**100, 2.0**100, 2.0**-100]), 99), np.zeros(396, int)
    assert jax_scan.segment_prod(x, ids, 2).tolist() == [1, 1]


@pytest.mark.parametrize("name", ["sum", "max"])
@pytest.mark.parametrize("tail", [(), (8,), (132,)], ids=str)
def test_a_false_hint_changes_no_answer(kernels, rng, name, tail):
    x, ids = reference.scan_input(rng, (999, *tail), "float32"), uneven_ids(rng, 999, 9)
    for wrong in rng.permutation(ids), np.roll(ids, 300), np.where(rng.random(999) < 0.1, -1, ids):
        check(name, x, wrong, 9, indices_are_sorted=True)
    check(name, x, ids, 9, unique_indices=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64"])
@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.sampled
def test_ids_out_of_range(backend, x64, dtype, is_sorted):
    limits = np.iinfo(dtype)
    ids = np.array([limits.min, limits.min // 2, 0, 1, 100, limits.max // 2 + 1, limits.max], dtype)
    x = np.float32(2 ** np.arange(7))
    check("sum", x, ids, 256, indices_are_sorted=is_sorted)
    clipped = jax_scan.segment_sum(x, ids, 256, is_sorted, mode="clip")
    assert_equal(clipped, plain.segments("sum", x, np.clip(ids.astype(float), 0, 255), 256))


def test_it_takes_what_jax_does(native):
    x, ids = np.arange(6, dtype=np.float32), np.int32([0, 2, 2, 5, 1, -1])
    for args, options in [
        ((x, ids), {}),
        ((2.0, ids, 3), {}),
        ((x[None], ids, np.int8(3)), {"mode": "drop"}),
        ((x[:3], ids.reshape(2, 3), 4), {}),
        ((x, ids, 4), {"bucket_size": 2}),
    ]:
        got, want = (lib.segment_sum(*args, **options) for lib in (jax_scan, jax.ops))
        assert_equal(got, want)
        assert got.weak_type == want.weak_type


@pytest.mark.launches_nothing
@pytest.mark.parametrize("name", SEGMENT_OPS)
def test_empty_arrays(backend, name):
    for n, tail, count in (0, (2,), 3), (3, (0,), 2), (3, (), 0):
        check(name, np.ones((n, *tail), np.int32), np.zeros(n, np.int32), count)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_an_empty_batch(planned, is_sorted):
    function = functools.partial(jax_scan.segment_sum, num_segments=4, indices_are_sorted=is_sorted)
    x, ids = np.ones((0, 9), np.float32), np.ones((0, 9), np.int32)
    lower_for_cuda(jax.vmap(jax.value_and_grad(lambda *xs: function(*xs).sum())), x, ids)
    lower_for_cuda(jax.vmap(function, (1, None)), x.T, np.ones(9, np.int32))
    assert not planned


@pytest.mark.parametrize("name", SEGMENT_OPS)
def test_gradients(backend, rng, name):
    x = rng.permutation(24).reshape(12, 2).astype(np.float32) / 16
    ids = rng.integers(-1, 4, 12, np.int32)

    reduce = functools.partial(ours(name), segment_ids=ids, num_segments=5)
    check_grads(lambda x: jnp.tanh(reduce(x) / 2), (x,), 2, eps=2**-8, rtol=0.02, atol=0.02)
    assert_close(jet.jet(reduce, (x,), ([x],))[1][0], jax.jvp(reduce, (x,), (x,))[1])


def test_ties_share_a_gradient_and_zeros_keep_a_products(backend):
    x, ids = np.float32([2, 2, 1, 0, 3, 5, 0]), np.int32([0, 0, 0, 1, 1, 1, 9])
    want = {"max": [0.5, 0.5, 0, 0, 0, 1, 0], "prod": [2, 2, 4, 15, 0, 0, 0]}
    for name, gradient in want.items():
        assert jax.grad(lambda x, name=name: ours(name)(x, ids, 2).sum())(x).tolist() == gradient


def test_a_second_derivative_has_no_scatter(planned):
    def loss(x, ids):
        return (jax_scan.segment_sum(x, ids, 9) ** 3).sum()

    second = jax.grad(lambda x, ids: (jax.grad(loss)(x, ids) ** 2).sum())
    assert "scatter" not in lower_for_cuda(second, np.ones(99, np.float32), np.ones(99, np.int32))


@pytest.mark.parametrize("tail", [(), (3,)], ids=str)
@pytest.mark.parametrize("is_sorted", [True, False])
def test_many_short_rows_are_joined(kernels, rng, tail, is_sorted):
    x, ids = (
        reference.scan_input(rng, (200, 9, *tail), "float32"),
        rng.integers(-1, 5, (200, 9), np.int32),
    )
    ids = np.sort(ids) if is_sorted else ids
    got = jax.vmap(lambda x, ids: jax_scan.segment_sum(x, ids, 4, is_sorted))(x, ids)
    assert_equal(
        got, np.stack([plain.segments("sum", *row, 4) for row in zip(x, ids, strict=True)])
    )
    assert kernels[-1].rows == ()


def test_any_size_in_an_export(kernels, rng):
    def function(x, ids, like):
        return jax_scan.segment_sum(x, ids, like.shape[0], indices_are_sorted=True)

    n, width, count = jax.export.symbolic_shape("n, width, count")
    specs = map(jax.ShapeDtypeStruct, [(n, width), (n,), (count,)], ["f4", "i4", "f4"])
    exported = jax.export.export(jax.jit(function), disabled_checks=jax_scan.export_checks())(
        *specs
    )
    for shape, count in ((1, 1), 1), ((700, 40), 9):
        x, ids = reference.scan_input(rng, shape, "float32"), uneven_ids(rng, shape[0], count)
        got = exported.call(x, ids, np.ones(count, np.float32))
        assert_equal(got, plain.segments("sum", x, ids, count))


@pytest.mark.parametrize("backend", ["small", "native"], indirect=True)
def test_an_export_may_turn_out_to_have_no_items(backend):
    def function(x, ids):
        return jax_scan.segment_max(x[1:], ids[1:], 6, indices_are_sorted=True)

    specs = map(jax.ShapeDtypeStruct, [jax.export.symbolic_shape("n")] * 2, ["f4", "i4"])
    options = {"platforms": [jax.config.jax_default_device.platform.replace("gpu", "cuda")]}
    exported = jax.export.export(
        jax.jit(function), disabled_checks=jax_scan.export_checks(), **options
    )(*specs)
    assert exported.call(np.float32([1]), np.int32([1])).tolist() == [-np.inf] * 6


def test_a_symbolic_length_takes_little_scratch(planned):
    (n,) = jax.export.symbolic_shape("n")
    specs = jax.ShapeDtypeStruct((n, 4096), "f4"), jax.ShapeDtypeStruct((n,), "i4")
    function = jax.jit(lambda *xs: jax_scan.segment_sum(*xs, 9, indices_are_sorted=True))
    jax.export.export(function, platforms=["cuda"], disabled_checks=jax_scan.export_checks())(
        *specs
    )
    assert 0 < planned[0].scratch_bytes < 2**20


def test_which_way_a_call_takes(planned):
    x, ids = (jax.ShapeDtypeStruct(*spec) for spec in [((2**20, 8), "f4"), ((2**20,), "i4")])
    sorted_sum = functools.partial(jax_scan.segment_sum, num_segments=999, indices_are_sorted=True)
    assert not passes_beside(sorted_sum, x, ids, size=ids.size)
    assert kernel_names(planned) == [
        f"segment_{own}_add_float32" for own in ("clear", "reduce", "reduce_ends")
    ]
    assert "scatter" in lower_for_cuda(lambda *xs: jax_scan.segment_max(*xs, 999), x, ids)
    assert "scatter" not in lower_for_cuda(lambda *xs: jax_scan.segment_max(*xs, 9), x, ids)
    assert "scatter" not in lower_for_cuda(lambda *xs: jax_scan.segment_sum(*xs, 999), x, ids)


@pytest.mark.parametrize("target", [H100, devices.PORTABLE], ids=["H100", "portable"])
def test_every_tuning_fits_and_ends(target):
    for n, width, size in np.ndindex(10, 40, 5):
        sizes = Expected(1, 9**n, width**2 + 1)
        tile = tuning.tune(Context(target), sizes, 2**size)
        assert tile.shared_bytes <= target.shared_bytes
        assert len(tuning.blocks_by_level(Context(target), sizes, tile)) <= 7
