"""A fixed tile for each regime of the scan kernel, and the shapes at its borders."""

import pytest

from jax_scan._backends.cuda.scan import tuning as scan_tuning
from jax_scan._backends.cuda.scan.tile import ScanTuning

# Threads, slices, columns, parts and items.
CHAINED = {
    "rows": ScanTuning(64, 1, 1, 64, 5, spans=True, group=16, window=2, prefetch=2),
    "narrow": ScanTuning(96, 1, 6, 16, 3, spans=True, group=8, window=4, prefetch=1),
    "wide": ScanTuning(128, 1, 32, 4, 6, group=2, window=1, prefetch=3),
    "ragged": ScanTuning(96, 1, 44, 2, 9, ragged=True, batch=8, group=4, window=3),
    "regular": ScanTuning(96, 1, 48, 2, 7, regular=True, group=2, window=2),
    "clustered rows": ScanTuning(64, 1, 1, 64, 3, spans=True, cluster=5),
    "clustered columns": ScanTuning(64, 1, 8, 8, 3, cluster=3),
}


WHOLE = {
    "rows": ScanTuning(32, 11, 1, 4, 9, spans=True),
    "full rows": ScanTuning(32, 11, 1, 4, 8, spans=True, full=True),
    "long rows": ScanTuning(64, 3, 1, 64, 3, spans=True),
    "narrow": ScanTuning(64, 5, 6, 2, 5, spans=True),
    "wide": ScanTuning(64, 2, 64, 1, 7),
    "ragged": ScanTuning(64, 2, 40, 2, 5, ragged=True),
}


def use(monkeypatch, tuning):
    """Forces a tile, and lists inner sizes for it: partitioning may leave it any that fits."""
    monkeypatch.setattr(scan_tuning, "tune", lambda *_: tuning)
    extras = (-3, 0) if tuning.spans else (-16, 32) if tuning.regular else (-3, 0, 1, 40)
    return [1] if tuning.columns == 1 else [tuning.columns + extra for extra in extras]


def shapes(monkeypatch, tuning):
    """Shapes at the tile's borders."""
    steps, items = tuning.steps, tuning.items
    lengths = [2, items + 1 if tuning.parts > 1 else 3, steps - 4, steps]
    if tuning.full:
        lengths = [steps]
    elif tuning.group:
        lengths = [2, steps, steps + 1, (tuning.group * (tuning.window + 2) + 1) * steps - 1]
    elif tuning.cluster > 1:
        lengths = [2, steps + 1, 2 * steps + items, tuning.cluster * steps]
    outer = 2 * tuning.slices + (tuning.slices > 1)
    return [(outer, n, inner) for inner in use(monkeypatch, tuning) for n in lengths]


EVERY_TILE = pytest.mark.parametrize(
    "tuning",
    [*CHAINED.values(), *WHOLE.values()],
    ids=[*CHAINED, *(f"whole {name}" for name in WHOLE)],
)
