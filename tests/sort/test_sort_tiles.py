"""Sorts at the borders of tiles, by every method."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from lowered import kernel_names, lower_for_cuda
from orders import check_mergesort
from overrides import H100
from reference import assert_equal

import jax_scan
from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core.devices import PORTABLE
from jax_scan._backends.cuda.core.sizes import Expected
from jax_scan._backends.cuda.sort import radix_plan, radix_tuning
from jax_scan._backends.cuda.sort import tuning as sort_tuning
from jax_scan._backends.cuda.sort.job import SortJob
from jax_scan._backends.cuda.sort.merge_tuning import MergeTuning
from jax_scan._backends.cuda.sort.radix_tuning import RadixTuning
from jax_scan._backends.cuda.sort.task import Choice
from jax_scan._shared.forms import SortForm


def use(monkeypatch, tuning):
    monkeypatch.setattr(sort_tuning, "tune", lambda *_: Choice(0, tuning))


def check_argsort(keys, axis=-1):
    assert_equal(jax_scan.argsort(keys, axis), reference.argsort(keys, axis).astype(np.int32))


@pytest.mark.parametrize("inner", [1, 3])
@pytest.mark.sampled
def test_merge_borders(kernels, monkeypatch, rng, inner):
    tuning = MergeTuning(threads=128, team=128, items=3, merge_threads=64, record_words=2)
    use(monkeypatch, tuning)
    for runs in (1, 1.5, 2, 3, 4, 9):  # a pair may be full, short, or lack its second run
        for extra in (-1, 0, 1):
            shape = (2, int(runs * tuning.run) + extra, inner)
            check_mergesort(reference.sort_input(rng, shape, "float32"), axis=1)


@pytest.mark.parametrize("items", [1, 2, 3, 6, 7, 9, 12, 13, 16, 17])
def test_thread_network(kernels, monkeypatch, items):
    """A network that sorts every string of zeros and ones sorts anything."""
    use(monkeypatch, MergeTuning(32, 1, items, merge_threads=0, record_words=1, length=items))
    bits = (np.arange(2**items)[:, None] >> np.arange(items)[None] & 1).astype(np.uint8)
    assert_equal(jax_scan.sort(bits), np.sort(bits))


@pytest.mark.parametrize("n", [1, 33, 300, 511, 512, 513, 768, 3585])
@pytest.mark.sampled
def test_lengths(each_sort, rng, n):
    """Random bits make every digit even, so the radix sorts rank quickly."""
    check_argsort(rng.integers(0, 2**32, (3, n), np.uint32))


@pytest.mark.parametrize("shape", [(9, 20, 5), (2, 700, 3)], ids=str)
@pytest.mark.sampled
def test_a_flipped_sort_on_any_axis(each_sort, rng, shape):
    for keys in reference.sort_input(rng, shape, "float32"), np.float32(rng.random(shape[:2])):
        want = np.take_along_axis(keys, reference.argsort(keys, 1), 1)[:, ::-1]
        reference.assert_same_bits(jax_scan.sort(keys, 1, descending=True), want)


@pytest.mark.parametrize(("team", "n"), [(1, 7), (4, 19)])
@pytest.mark.sampled
def test_tiles_that_span_the_inner_axis(kernels, monkeypatch, rng, team, n):
    items = n if team == 1 else 5
    use(monkeypatch, MergeTuning(64, team, items, 0, record_words=2, length=n, spans=True))
    for inner in 2, 3, 7, 16:
        keys = reference.sort_input(rng, (45, n, inner), "float32")
        check_mergesort(keys, axis=1)
        want = np.take_along_axis(keys, reference.argsort(keys, 1), 1)[:, ::-1]
        reference.assert_same_bits(jax_scan.sort(keys, 1, descending=True), want)


@pytest.mark.parametrize("dtype", ["int8", "float32", "complex128"])
@pytest.mark.parametrize("each_sort", ["radix"], indirect=True)
@pytest.mark.sampled
def test_a_narrow_inner_axis_is_transposed_by_a_kernel(each_sort, x64, rng, dtype):
    check_mergesort(reference.sort_input(rng, (2, 3, 611, 1, 5), dtype), axis=2)
    assert {"sort_to_rows", "sort_from_rows"} <= set(kernel_names(each_sort))


@pytest.mark.parametrize("each_sort", ["radix"], indirect=True)
def test_transposed_keys_are_scratch_but_the_callers_survive(each_sort, rng):
    """Here the transpositions cancel, which leaves the caller's own array as the operand."""
    keys = rng.integers(0, 2**32, (16, 600), np.uint32)
    held = jnp.asarray(keys)
    order = jax.jit(lambda x: jax_scan.argsort(x.T, 0))(held)
    assert_equal(order, reference.argsort(keys.T, 0).astype(np.int32))
    assert_equal(held, keys)
    assert any(plan.overwrites for plan in each_sort)


@pytest.mark.sampled
def test_rows_skip_different_digits(each_sort, x64, rng):
    """Row r varies in the digits that are the bits of r."""
    masks = [sum(255 << 8 * digit for digit in range(4) if row >> digit & 1) for row in range(16)]
    keys = rng.integers(0, 2**32, (16, 530), np.uint32) & np.uint32(masks)[:, None] ^ 0x01020304
    check_mergesort(keys)
    assert_equal(jax_scan.argsort(keys), reference.argsort(keys))
    assert_equal(jax_scan.argsort(keys.T, 0), reference.argsort(keys).T)
    halves = keys.astype(np.uint16), (keys >> 16).astype(np.uint16)
    assert_equal(jax_scan.lexsort(halves), reference.argsort(keys))


@pytest.mark.parametrize("pattern", ["sorted", "reversed", "equal", "organ pipe", "one odd"])
def test_ordered_inputs(each_sort, pattern):
    ramp = np.arange(3001, dtype=np.int32)
    patterns = {
        "sorted": ramp,
        "reversed": -ramp,
        "equal": 0 * ramp,
        "organ pipe": abs(ramp - 1500),
        "one odd": -np.int32(ramp == 3000),
    }
    check_mergesort(patterns[pattern])


@pytest.mark.parametrize("each_sort", ["radix"], indirect=True)
def test_the_wide_counts_of_very_long_rows(each_sort, monkeypatch, x64, rng):
    monkeypatch.setattr(radix_tuning, "count_bytes", lambda n: 8)
    for module in radix_tuning, radix_plan:
        monkeypatch.setattr(module, "position_bytes", lambda n: 8)
    keys = rng.integers(0, 2**16, (2, 2000), np.uint16)
    assert_equal(jax_scan.argsort(keys), reference.argsort(keys))
    assert "Count = u64" in each_sort[0].source


def test_a_position_may_fill_its_bytes(kernels):
    """The last of 256 greatest keys has the same record as padding."""
    keys = (np.full(256, 2**16 - 1, np.uint16), np.ones(256, np.uint8) * 255)
    assert_equal(jax_scan.lexsort(keys), np.arange(256, dtype=np.int32))


TUNED_SHAPES = [
    (301, 1, 1),
    (301, 16, 1),
    (7, 9, 45),
    (9001, 21, 3),
    (33, 100, 1),
    (2, 300, 5),
    (2, 2000, 2),
    (1, 12000, 2),
    (1, 70001, 1),
]


@pytest.mark.parametrize("shape", TUNED_SHAPES, ids=str)
@pytest.mark.sampled
def test_tuned_tiles(tuned, rng, shape):
    check_argsort(rng.normal(size=shape).astype(np.float32), 1)


def test_random_jobs_get_valid_tiles(rng):
    """Checks what the kernels assume, for far more tiles than could be compiled."""
    for _ in range(3000):
        outer, n, inner = (int(2 ** rng.uniform(0, top)) for top in (16, 28, 12))
        sizes = Expected(outer, n, inner if rng.random() < 0.5 else 1)
        keys, payloads = (
            (np.dtype(f"V{size}"),) * int(rng.integers(fewest, min(16 // size, 8) + 1))
            for fewest, size in zip((1, 0), rng.choice([1, 2, 4, 8, 16], 2), strict=True)
        )
        form = SortForm(1, (False,) * len(keys), np.dtype(np.int32))
        job = SortJob(dataclasses.replace(form, kept_keys=(0,)), keys, payloads)
        target = H100 if rng.random() < 0.5 else PORTABLE
        _, tile, transposes = sort_tuning.tune(Context(target), sizes, job)
        assert 32 <= tile.threads <= 1024
        assert tile.threads % 32 == 0
        if isinstance(tile, MergeTuning):
            element = max(4 * tile.record_words, *job.moved_sizes)
            assert tile.threads // tile.team * (tile.run | 1) * element <= target.shared_bytes
            assert n <= 256 ** (4 * tile.record_words - job.digits)
            assert not tile.spans or tile.threads // tile.team >= sizes.inner > 1
            assert n <= tile.run or (tile.threads == tile.team >= tile.merge_threads >= 64)
        elif isinstance(tile, RadixTuning):
            assert tile.shared_bytes <= target.shared_bytes and tile.items > 0
            assert transposes == (sizes.inner > 1)
        else:
            assert tile.shared_bytes(tile.threads) <= target.shared_bytes
            assert n <= tile.threads * tile.items < 2**16 and tile.items % 2


@pytest.mark.emulated
@pytest.mark.parametrize("each_sort", ["radix"], indirect=True)
def test_a_plan_suits_fewer_rows(each_sort, rng):
    """Partitioning gives each device some of the rows, and their share of the scratch."""
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "rows")
    keys = rng.integers(0, 2**32, (4, 701), np.uint32)
    check_argsort(jax.device_put(keys, jax.NamedSharding(mesh, jax.P("rows"))))


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "int64"])
@pytest.mark.parametrize("function", [jax_scan.sort, jax_scan.argsort])
def test_scratch_is_about_twice_the_keys_and_payload(planned, function, dtype):
    with jax.enable_x64(dtype == "int64"):
        for shape in itertools.product((1, 20, 1000), (100, 12000, 32000, 2**16, 2**20, 2**26)):
            lower_for_cuda(function, jax.ShapeDtypeStruct(shape, dtype))
            item_bytes = jnp.dtype(dtype).itemsize + 4 * (function is jax_scan.argsort)
            assert planned.pop().scratch_bytes <= 2.2 * shape[0] * shape[1] * item_bytes, shape


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32"])
@pytest.mark.parametrize("function", [jax_scan.sort, jax_scan.argsort])
def test_many_short_rows_stay_within_blocks(planned, function, dtype):
    for n in 9, 72, 219, 1000, 4000:
        lower_for_cuda(function, jax.ShapeDtypeStruct((2**25 // n, n), dtype))
        assert not isinstance(planned.pop().tuning, RadixTuning), n
