"""Scans at the borders of tiles, in every regime."""

import jax
import numpy as np
import pytest
import reference
from emulator import H100
from reference import assert_equal

import jax_scan
from jax_scan._backends.cuda import scan_tuning
from jax_scan._backends.cuda.devices import PORTABLE
from jax_scan._backends.cuda.scan_tuning import ScanTuning
from jax_scan._backends.cuda.sizes import Expected
from jax_scan._backends.forms import AFFINE, ScanForm, ScanOperands
from jax_scan._primitives import bind_scan

CHAINED = {
    "rows": ScanTuning(threads=128, slices=1, columns=1, parts=128, items=5, window=64, prefetch=2),
    "narrow": ScanTuning(threads=96, slices=1, columns=6, parts=16, items=3, window=4),
    "wide": ScanTuning(threads=128, slices=1, columns=32, parts=4, items=6, window=8, prefetch=3),
}
WHOLE = {
    "rows": ScanTuning(threads=32, slices=11, columns=1, parts=4, items=9),
    "long rows": ScanTuning(threads=64, slices=3, columns=1, parts=64, items=3),
    "narrow": ScanTuning(threads=64, slices=5, columns=6, parts=2, items=5),
    "wide": ScanTuning(threads=64, slices=2, columns=64, parts=1, items=7),
}


def inner_sizes(tuning):
    """Whatever a tile was tuned for, partitioning may leave it any inner size."""
    return [1] if tuning.columns == 1 else [tuning.columns + extra for extra in (-3, 0, 1, 40)]


def check_order(rng, shape, *, reverse=False, keyed=False):
    """Affine maps do not commute, and on integers they compose exactly."""
    x, gate = rng.integers(0, 2**32, (2, *shape), np.uint32) | 1
    keys = reference.runs(rng, shape, 1, length=shape[1] / 3) if keyed else None
    form = ScanForm(AFFINE, 1, x.dtype, reverse=reverse)
    got = jax.jit(bind_scan, static_argnums=1)(ScanOperands(x, gate, keys), form)
    assert_equal(got, reference.scan(x, axis=1, gate=gate, keys=keys, reverse=reverse))


@pytest.mark.parametrize(
    ("reverse", "keyed"), [(False, False), (True, False), (False, True), (True, True)]
)
@pytest.mark.parametrize("regime", CHAINED)
def test_chained_tiles(kernels, monkeypatch, rng, regime, reverse, keyed):
    tuning = CHAINED[regime]
    monkeypatch.setattr(scan_tuning, "tune", lambda *_: tuning)
    steps = tuning.steps
    for inner in inner_sizes(tuning):
        for n in (1, steps - 1, steps, steps + 1, 2 * steps + tuning.items, 11 * steps - 1):
            check_order(rng, (2, n, inner), reverse=reverse, keyed=keyed)


@pytest.mark.parametrize(("reverse", "keyed"), [(False, True), (True, False)])
@pytest.mark.parametrize("regime", WHOLE)
def test_whole_tiles(kernels, monkeypatch, rng, regime, reverse, keyed):
    tuning = WHOLE[regime]
    monkeypatch.setattr(scan_tuning, "tune", lambda *_: tuning)
    for inner in inner_sizes(tuning):
        for n in (1, tuning.items + 1 if tuning.parts > 1 else 2, tuning.steps - 4, tuning.steps):
            check_order(rng, (2 * tuning.slices + 1, n, inner), reverse=reverse, keyed=keyed)


@pytest.mark.parametrize("dtype", ["int8", "float16", "complex128"])
@pytest.mark.parametrize("regime", CHAINED)
def test_every_alignment(kernels, x64, monkeypatch, rng, regime, dtype):
    tuning = CHAINED[regime]
    monkeypatch.setattr(scan_tuning, "tune", lambda *_: tuning)
    for inner in inner_sizes(tuning):
        x = reference.scan_input(rng, (17, tuning.steps + 3, inner), dtype)
        assert_equal(jax_scan.cumsum(x, 1), reference.scan(x, axis=1))


TUNED_SHAPES = [
    (3001, 1, 1),
    (3001, 3, 1),
    (700, 32, 1),
    (300, 100, 1),
    (5, 8192, 1),
    (3, 40001, 1),
    (1, 300007, 1),
    (500, 7, 5),
    (1, 20011, 3),
    (1, 20, 3203),
    (3, 300, 70),
    (2, 2001, 64),
]


@pytest.mark.parametrize("shape", TUNED_SHAPES, ids=str)
def test_tuned_tiles(tuned, rng, shape):
    x = rng.integers(0, 50, shape).astype(np.float32)
    assert_equal(jax_scan.cumsum(x, 1), np.cumsum(x, 1))
    assert len(tuned) == 1
    assert len(tuned[0].program.kernels) == 1


def test_random_shapes_get_valid_tiles(rng):
    """Checks the kernel's own static assertions, for far more tiles than could be compiled."""
    for _ in range(20000):
        sizes = Expected(
            *(int(2 ** rng.uniform(0, top)) for top in (20, 24, 14)), rng.random() < 0.9
        )
        size, key, inputs = (
            int(rng.choice(c)) for c in ([1, 2, 4, 8, 16], [0, 0, 1, 4, 16], [1, 2])
        )
        state = max(size, 4) * inputs
        carry = state * int(rng.choice([1, 2])) if inputs == 1 else state
        staged = (size,) * inputs + ((8,) if rng.random() < 0.2 else ())
        footprint = scan_tuning.Footprint(staged, key, state, carry)
        target = H100 if rng.random() < 0.5 else PORTABLE
        tile = scan_tuning.tune(sizes, footprint, target)
        assert scan_tuning.shared_bytes(tile, footprint) <= target.shared_bytes
        assert 32 <= tile.threads <= 1024
        assert tile.threads % 32 == tile.threads % (tile.parts * tile.lanes) == 0
        assert tile.parts.bit_count() == 1
        assert (tile.columns == 1) == (sizes.inner == 1)
        if tile.window:
            assert tile.window.bit_count() == tile.slices == 1
            assert tile.parts * tile.columns <= tile.threads
        else:
            assert sizes.exact_n
            assert tile.steps >= sizes.n
