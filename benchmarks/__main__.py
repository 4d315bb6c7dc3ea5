"""Times jax_scan beside a device copy, JAX, PyTorch and CUB, and checks its answers against JAX."""

import argparse
import inspect
import re
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jax_scan
from benchmarks import cub
from benchmarks.cases import CASES, STOCK, Case, name_of
from benchmarks.clock import copy_microseconds, device_microseconds

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
MARKER = "<!-- Written by python -m benchmarks -->"
COLUMNS = ("case", "jax_scan", "copy", "JAX", "PyTorch", "CUB", "over copy", "speed-up")


def offered(needs: str) -> bool:
    """Whether jax_scan has a "function" or a "function:parameter"."""
    name, _, parameter = needs.partition(":")
    function = getattr(jax_scan, name, None)
    return bool(function) and (not parameter or parameter in inspect.signature(function).parameters)


@jax.jit
def agrees(want: jax.Array, got: jax.Array) -> Any:
    """Guards against timing a wrong answer. The tests measure accuracy."""
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return False
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        return (want == got).all()
    tolerance = 0.05 if want.dtype.itemsize == 2 else 1e-3
    return abs(want - got).max() <= tolerance * abs(want).max()


def time_library(case: Case, library: Any) -> tuple[float, Any]:
    arguments = [jnp.from_dlpack(x) for x in case.inputs]
    run = jax.jit(lambda *arrays: case.job(library, *arrays)).lower(*arguments).compile()
    if library is jax_scan and 'custom_call_target="jax_scan_' not in run.as_text():
        raise RuntimeError("jax_scan's kernels are off; unset JAX_SCAN_BACKEND")
    return device_microseconds(lambda: jax.block_until_ready(run(*arguments))), run(*arguments)


def figure(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:,.{int(microseconds < 100)}f}"


def measure(name: str, case: Case) -> list[str]:
    torch.cuda.synchronize()
    stock, want = time_library(case, STOCK)
    ours = None
    if offered(case.needs):
        ours, got = time_library(case, jax_scan)
        if not all(jax.tree.leaves(jax.tree.map(agrees, want, got))):
            sys.exit(f"{name}: jax_scan's answer differs from JAX's")
    pytorch = case.torch and device_microseconds(case.torch)
    best_cub = min((device_microseconds(call) for call in case.cub if call), default=None)
    copy = copy_microseconds(case.moved_bytes)  # last: on a GPU that was idle it runs slow
    cub_cell = f"({figure(best_cub)})" if best_cub and case.cub_is_guide else figure(best_cub)
    peers = filter(None, (stock, pytorch, None if case.cub_is_guide else best_cub))
    ratios = (f"{ours / copy:.2f}", f"{min(peers) / ours:.2f}") if ours else ("", "")
    return [name, *map(figure, (ours, copy, stock, pytorch)), cub_cell, *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="time only the cases whose names match")
    parser.add_argument("--all", action="store_true", help="include jobs that jax_scan lacks")
    parser.add_argument("--write", action="store_true", help=f"put the table in docs/{PAGE.name}")
    options = parser.parse_args()
    if jax.default_backend() != "gpu" or not torch.cuda.is_available():
        sys.exit("The benchmarks need an NVIDIA GPU that both JAX and PyTorch can use.")

    lines = []

    def emit(line: str) -> None:
        print(line, flush=True)
        lines.append(line)

    emit(
        f"{torch.cuda.get_device_name()}; JAX {jax.__version__}, PyTorch {torch.__version__}, "
        f"CUB {cub.version() or 'not built (no nvcc)'}.\n"
    )
    emit(f"| {' | '.join(COLUMNS)} |\n|---|{'--:|' * (len(COLUMNS) - 1)}")
    for entry in CASES:
        name, (build, *parameters) = name_of(entry), entry
        if not any(re.search(pattern, name) for pattern in options.patterns or [""]):
            continue
        torch.manual_seed(0)
        with jax.enable_x64("int64" in parameters):
            case = build(*parameters)
            if options.all or offered(case.needs):
                emit(f"| {' | '.join(measure(name, case))} |")
        del case
        torch.cuda.empty_cache()
    if options.write:
        prose = PAGE.read_text().partition(MARKER)[0]
        PAGE.write_text("\n".join([prose + MARKER, *lines, ""]))


if __name__ == "__main__":
    main()
