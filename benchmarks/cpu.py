"""Times jax_scan on the CPU, beside a copy, JAX and NumPy, and checks its answers against JAX."""

import argparse
import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_scan
from benchmarks.plain import agrees
from benchmarks.wall_clock import seconds_per_call

# A function, a shape, and the function's second argument: an axis, or k.
CASES = [
    ("cumsum", (2**24,), 0),
    ("cumsum", (2048, 2048), 0),
    ("cumsum", (20, 32000), 1),
    ("argsort", (2**20,), 0),
    ("argsort", (20, 32000), 1),
    ("argsort", (8, 4000, 8), 1),
    ("argsort", (4096, 256), 1),
    ("sort", (2**20,), 0),
    ("top_k", (64, 131072), 50),
    ("cumsum", (100,), 0),
    ("argsort", (100,), 0),
    ("sort", (100,), 0),
    ("top_k", (100,), 5),
]
LOOP_STEPS, LOOP_ITEMS = 10_000, 4
COLUMNS = "jax_scan", "copy", "JAX", "NumPy", "NumPy, stable"


def contenders(name: str, x: np.ndarray, argument: int) -> dict[str, Callable[[], Any]]:
    def compiled(function: Callable[..., Any]) -> Callable[[], Any]:
        run, array = jax.jit(lambda x: function(x, argument)), jnp.asarray(x)
        return lambda: jax.block_until_ready(run(array))

    stock = getattr(jax.lax if name == "top_k" else jnp, name)
    calls = {"jax_scan": compiled(getattr(jax_scan, name)), "copy": x.copy, "JAX": compiled(stock)}
    if name != "top_k":
        calls["NumPy"] = functools.partial(getattr(np, name), x, argument)
    if "sort" in name:
        calls["NumPy, stable"] = functools.partial(calls["NumPy"], kind="stable")
    return calls


def in_a_loop(is_accelerated: bool) -> dict[str, Callable[[], Any]]:
    """A tiny scan at each step of a loop, by the import or under `accelerate`."""

    def loop(cumsum: Callable[..., Any], x: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, LOOP_STEPS, lambda _, x: jnp.cos(cumsum(x * x) / len(x)), x)

    def compiled(function: Callable[..., Any]) -> Callable[[], Any]:
        run, array = jax.jit(function), jnp.linspace(0, 1, LOOP_ITEMS)
        return lambda: jax.block_until_ready(run(array))

    stock, imported = (functools.partial(loop, own.cumsum) for own in (jnp, jax_scan))
    ours = jax_scan.accelerate(stock) if is_accelerated else imported
    return {"jax_scan": compiled(ours), "JAX": compiled(stock)}


def report(title: str, calls: dict[str, Callable[[], Any]]) -> None:
    if not agrees(calls["JAX"](), calls["jax_scan"](), 1e-4 if "cumsum" in title else 0):
        sys.exit(f"{title}: jax_scan's answer differs from JAX's")
    times = seconds_per_call(calls)
    cells = [f"{1e3 * times[column]:.3g}" if column in times else "" for column in COLUMNS]
    print(f"| {title} | {' | '.join(cells)} | {times['JAX'] / times['jax_scan']:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="time only the cases that match")
    pattern = parser.parse_args().pattern
    jax.config.update("jax_platforms", "cpu")
    if "kernel" not in jax_scan.explain(jax_scan.cumsum, np.ones(999)):
        sys.exit("jax_scan's kernels are off; unset JAX_SCAN_BACKEND")

    print(f"{os.cpu_count()} cores; JAX {jax.__version__}, NumPy {np.__version__}.\n")
    print(f"| case | {' | '.join(COLUMNS)} | speed-up |\n|---|{'--:|' * (len(COLUMNS) + 1)}")
    for name, shape, argument in CASES:
        if re.search(pattern, title := f"{name} {shape} {argument}"):
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            report(title, contenders(name, x, argument))
    for way in "import", "accelerate":
        title = f"cumsum ({LOOP_ITEMS},) in each of {LOOP_STEPS:,} steps, by {way}"
        if re.search(pattern, title):
            report(title, in_a_loop(way == "accelerate"))


if __name__ == "__main__":
    main()
