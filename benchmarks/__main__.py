"""Times jax_scan beside a device copy, JAX, PyTorch and CUB, and checks its answers against JAX."""

import argparse
import inspect
import os
import re
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import torch

import jax_scan
from benchmarks import cub
from benchmarks.cases import CASES, STOCK, Case, name_of
from benchmarks.clock import copy_microseconds, device_microseconds
from jax_scan._backends.cuda import compiler

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
MARKER = "<!-- Written by python -m benchmarks -->"
TIMES = ("jax_scan", "copy", "JAX", "PyTorch", "CUB")
COLUMNS = ("case", *TIMES, "over copy", "speed-up", "first call, s", "scratch, %")


class Timing(NamedTuple):
    microseconds: float
    first_call_seconds: float
    scratch_share: float  # of the inputs' bytes
    answer: Any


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


def time_library(case: Case, library: Any) -> Timing:
    arguments = [jnp.from_dlpack(x) for x in case.inputs]
    compiler.compile_image.cache_clear()
    with TemporaryDirectory() as empty, mock.patch.dict(os.environ, JAX_SCAN_CACHE_DIR=empty):
        start = time.perf_counter()
        run = jax.jit(lambda *arrays: case.job(library, *arrays)).lower(*arguments).compile()
        answer = jax.block_until_ready(run(*arguments))
        first_call = time.perf_counter() - start
    if library is jax_scan and 'custom_call_target="jax_scan_' not in run.as_text():
        raise RuntimeError("jax_scan's kernels are off; unset JAX_SCAN_BACKEND")
    scratch = run.memory_analysis().temp_size_in_bytes / sum(x.nbytes for x in arguments)
    microseconds = device_microseconds(lambda: jax.block_until_ready(run(*arguments)))
    return Timing(microseconds, first_call, scratch, answer)


def figure(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:,.{int(microseconds < 100)}f}"


def measure(name: str, case: Case) -> list[str]:
    torch.cuda.synchronize()
    ours = time_library(case, jax_scan) if offered(case.needs) else None
    stock = time_library(case, STOCK)
    if ours and not all(jax.tree.leaves(jax.tree.map(agrees, stock.answer, ours.answer))):
        sys.exit(f"{name}: jax_scan's answer differs from JAX's")
    pytorch = case.torch and device_microseconds(case.torch)
    best_cub = min((device_microseconds(call) for call in case.cub if call), default=None)
    copy = copy_microseconds(case.moved_bytes)  # last: on a GPU that was idle it runs slow
    cub_cell = f"({figure(best_cub)})" if best_cub and case.cub_is_guide else figure(best_cub)
    others = [*map(figure, (copy, stock.microseconds, pytorch)), cub_cell]
    if not ours:
        return [name, "", *others, "", "", "", ""]
    peers = filter(None, (stock.microseconds, pytorch, None if case.cub_is_guide else best_cub))
    facts = ours.microseconds / copy, min(peers) / ours.microseconds, ours.first_call_seconds
    cells = [f"{fact:.2f}" for fact in (*facts, 100 * ours.scratch_share)]
    return [name, figure(ours.microseconds), *others, *cells]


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
