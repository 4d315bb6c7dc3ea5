"""`explain` says what will run."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_scan

X = np.ones((3, 5000), np.float32)


def everything(x):
    jax_scan.cummax(x)  # unused
    looped = lax.fori_loop(0, 2, lambda _, x: jax_scan.cumsum(x, 1), x)
    gradient = jax.grad(lambda a: jax_scan.linear_recurrence(a, x).sum())(x)
    products = jax_scan.associative_scan(jnp.matmul, x.reshape(-1, 5, 5))
    return jax_scan.argsort(looped), gradient, products, jax_scan.mergesort(x, less=jnp.greater)


def test_it_names_the_kernels_that_then_run(kernels):
    report = jax_scan.explain(everything, jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert not kernels
    jax.block_until_ready(jax.jit(everything)(X))
    listed = re.findall(r"kernel (.*): tile .*threads=(\d+).*; scratch (\d+) bytes", report)
    rows = [1 if "scan_tree" in plan.source else 3 for plan in kernels]
    ran = [
        (
            ", ".join(plan.program.entries),
            str(plan.tuning.threads),
            str(4 * n * math.prod(plan.scratch or [0])),
        )
        for plan, n in zip(kernels, rows, strict=True)
    ]
    assert sorted(listed) == sorted(ran)
    assert len(ran) == 6
    assert "scan of float32[3, 5000] along axis 1, by add" in report


@pytest.mark.launches_nothing
def test_why_nothing_runs(kernels, monkeypatch):
    assert "empty" in jax_scan.explain(jax_scan.cumsum, X[:0], axis=1)
    assert "No scan, sort or selection" in jax_scan.explain(lambda x: (jnp.cumsum(x), "a label"), X)
    monkeypatch.setenv("JAX_SCAN_BACKEND", "xla")
    assert "because JAX_SCAN_BACKEND=xla" in jax_scan.explain(jax_scan.scan, X, "max")


@pytest.mark.launches_nothing
def test_on_the_cpu(native):
    report = jax_scan.explain(everything, X)
    assert re.findall(r"kernel jax_scan_cpu_(\w+)_v1", report) == ["scan"] * 3 + ["sort"]
    assert "plain XLA, because the CPU kernels take no comparator" in report
    assert "plain XLA, because the CPU kernels take only the named operators" in report
    assert "no complex max" in jax_scan.explain(jax_scan.cummax, X * 1j)
    assert "platform cpu has no kernel for it" in jax_scan.explain(jax_scan.searchsorted, X[0], X)


def test_it_needs_a_function():
    with pytest.raises(TypeError, match="not callable"):
        jax_scan.explain(X)
