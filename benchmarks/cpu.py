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
from benchmarks.programs import segments
from benchmarks.programs.program import Program, matching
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
PROGRAMS = [
    (segments.segment_sum, (2**22,), 2**16),
    (segments.segment_sum, (2**22,), 2**20),
    (segments.segment_max, (2**19, 8), 2**14),
    (segments.segment_sum_unsorted, (2**17, 64), 2**12),
    (segments.segment_sum_unsorted, (2**22,), 2**16),
    (segments.unique_counts, 2**20, 2**12),
    (segments.median, (1024, 1024), 1),
    (segments.median, (2**20,), 0),
    (segments.top_p, (8, 131072), 3),
]
LOOP_STEPS, LOOP_ITEMS = 10_000, 4
COLUMNS = "jax_scan", "copy", "JAX", "NumPy", "NumPy, stable"


def compiled(function: Callable[..., Any], *arrays: jax.Array) -> Callable[[], Any]:
    run = jax.jit(function)
    return lambda: jax.block_until_ready(run(*arrays))


def contenders(name: str, x: np.ndarray, argument: int) -> dict[str, Callable[[], Any]]:
    def call_of(module: Any) -> Callable[[], Any]:
        return compiled(lambda x: getattr(module, name)(x, argument), jnp.asarray(x))

    stock = jax.lax if name == "top_k" else jnp
    calls = {"jax_scan": call_of(jax_scan), "copy": x.copy, "JAX": call_of(stock)}
    if name != "top_k":
        calls["NumPy"] = functools.partial(getattr(np, name), x, argument)
    if "sort" in name:
        calls["NumPy, stable"] = functools.partial(calls["NumPy"], kind="stable")
    return calls


def imported(program: Program) -> dict[str, Callable[[], Any]]:
    """JAX's way is the first, and our own way, if there is one, is the last that is imported."""
    ways, arrays = program.contenders(), program.arrays()
    ours = [way for label, way in ways.items() if label.startswith("import")][-1]
    stock = next(iter(ways.values()))
    return {"jax_scan": compiled(ours, *arrays), "JAX": compiled(stock, *arrays)}


def in_a_loop(is_accelerated: bool) -> dict[str, Callable[[], Any]]:
    """A tiny scan at each step of a loop, by the import or under `accelerate`."""

    def loop(cumsum: Callable[..., Any], x: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, LOOP_STEPS, lambda _, x: jnp.cos(cumsum(x * x) / len(x)), x)

    stock, ours = (functools.partial(loop, own.cumsum) for own in (jnp, jax_scan))
    ours, x = jax_scan.accelerate(stock) if is_accelerated else ours, jnp.linspace(0, 1, LOOP_ITEMS)
    return {"jax_scan": compiled(ours, x), "JAX": compiled(stock, x)}


def is_same_answer(title: str, want: Any, got: Any) -> bool:
    if title.startswith("top_p"):  # JAX's rounding may move the edge of a nucleus by one token
        return bool((want != got).sum(-1).max() <= 1)
    return agrees(want, got, 1e-4 if "sum" in title else 0)


def report(title: str, calls: dict[str, Callable[[], Any]]) -> None:
    if not is_same_answer(title, calls["JAX"](), calls["jax_scan"]()):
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
    for title, (build, *sizes) in matching(PROGRAMS, [pattern]).items():
        report(title, imported(build(*sizes)))
    for way in "import", "accelerate":
        title = f"cumsum ({LOOP_ITEMS},) in each of {LOOP_STEPS:,} steps, by {way}"
        if re.search(pattern, title):
            report(title, in_a_loop(way == "accelerate"))


if __name__ == "__main__":
    main()
