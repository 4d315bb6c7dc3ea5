"""Exports that earlier releases wrote, which every later one must run. Never rewrite one.

When a custom call gains a name, an attribute or an opcode, add a file, with the oldest supported
JAX and NVRTC: `python tests/stored/__init__.py PLATFORM VERSION`.
"""

import gzip
import sys
from pathlib import Path

import jax
import numpy as np

import jax_scan

FOLDER = Path(__file__).parent


def program(x):
    """Each custom call once, and between them every opcode and each kind of recurrence."""
    counts = jax_scan.scan_by_key(jax_scan.sort(x), x * 0 + 1)
    gradient = jax.grad(lambda b: jax_scan.linear_recurrence(1.0, b).sum())(x.astype(np.float32))
    found = jax_scan.searchsorted(jax.numpy.arange(0, 999, 9), x)
    total = jax.grad(lambda b: jax_scan.lax.scan(lambda h, b: (abs(h) + b,) * 2, 1.0, b)[1].sum())
    joined = jax.grad(lambda b: jax_scan.scan(b, lambda p, q: p + q + p * q).sum())
    gradients = gradient, total(x.astype(np.float32)), joined(np.float32(0) * x.astype(np.float32))
    sums = jax_scan.segment_sum(x.astype(np.float32), x // 9, 11)
    least = jax_scan.median(jax.numpy.full(40001, x.min()))
    return (
        jax_scan.cumsum(x),
        counts,
        found,
        *(y.astype(np.int32) for y in (*gradients, sums, least)),
    )


def expected(x):
    """An earlier export has only the first of these."""
    counts = np.arange(len(x)) - np.searchsorted(np.sort(x), np.sort(x)) + 1
    found = np.searchsorted(np.arange(0, 999, 9), x)
    gradients, sums = [np.arange(len(x), 0, -1)] * 3, np.bincount(x // 9, x, 11)
    return tuple(map(np.int32, (np.cumsum(x), counts, found, *gradients, sums, x.min())))


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # no paths of this machine
    checks, spec = jax_scan.export_checks(), jax.export.symbolic_shape("n")
    export = jax.export.export(jax.jit(program), platforms=sys.argv[1:2], disabled_checks=checks)
    with (FOLDER / f"{sys.argv[1]}_{sys.argv[2]}.gz").open("xb") as file:
        file.write(gzip.compress(export(jax.ShapeDtypeStruct(spec, np.int32)).serialize(), mtime=0))
