"""Times the first call of each program by the import, in a new process with empty caches."""

import argparse
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax

from benchmarks.programs import FAMILIES
from benchmarks.programs.program import Program, kernels_in, matching

STAGES = "trace", "lower", "compile", "run"


def first_call(program: Program, kind: str, limit: int) -> dict[str, Any]:
    """The seconds of each stage. JAX's start and the drawing of the inputs do not count."""
    arrays, contenders = program.arrays(), program.contenders()
    labels = (f"{kind} {way}" for way in (*program.our_ways, "loop", *program.ways))
    function = next(contenders[label] for label in labels if label in contenders)
    jax.clear_caches()  # a `_vjp` program has traced its model to learn the cotangents' shapes
    signal.alarm(limit)  # which ends the process
    marks = [time.perf_counter()]

    def marked(result: Any) -> Any:
        marks.append(time.perf_counter())
        return result

    traced = marked(jax.jit(function).trace(*arrays))
    lowered = marked(traced.lower())
    compiled = marked(lowered.compile())
    marked(jax.block_until_ready(compiled(*arrays)))
    seconds = [after - before for before, after in itertools.pairwise(marks)]
    return dict(zip(STAGES, seconds, strict=True), kernels=kernels_in(lowered.as_text()))


def in_a_new_process(name: str, kind: str) -> dict[str, Any]:
    with TemporaryDirectory() as empty:
        cold = {"JAX_SCAN_CACHE_DIR": empty, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        cold["CUDA_CACHE_DISABLE"] = "1"  # NVRTC keeps a cache of its own
        command = [sys.executable, *sys.orig_argv[1:], "--child", name, kind]
        ended = subprocess.run(command, env=os.environ | cold, capture_output=True, text=True)
    if ended.returncode == -signal.SIGALRM:
        return {"is_late": True}
    if ended.returncode:
        return {"failure": ended.stderr[-600:] or f"it ended with {ended.returncode}"}
    return json.loads(ended.stdout.splitlines()[-1])


def cells(row: dict[str, Any], limit: int) -> list[str]:
    """The total, and then the stages."""
    if "run" not in row:
        return ["FAILED" if "failure" in row else f"over {limit}", *[""] * len(STAGES)]
    seconds = [row[stage] for stage in STAGES]
    return [f"{each:.2f}" for each in (sum(seconds), *seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_calls", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="REGEX", help="time only the programs whose names match")
    add("--family", choices=FAMILIES, default="loops")
    add("--jax", action="store_true", help="also time the first call of JAX's plain way")
    add("--limit", type=int, default=60, help="the seconds after which a call is given up")
    add("--json", type=Path, metavar="FILE", help="write all figures here, after each program")
    add("--workers", type=int, default=4, help="how many processes run at a time")
    add("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    chosen = matching(FAMILIES[options.family], options.patterns)
    if options.child:
        jax.config.update("jax_default_matmul_precision", "highest")
        build, *sizes = chosen[options.child[0]]
        return print(json.dumps(first_call(build(*sizes), options.child[1], options.limit)))

    def measure(name: str) -> dict[str, Any]:
        return {kind: in_a_new_process(name, kind) for kind in ["import", *["jax"] * options.jax]}

    print(f"| program | first call, s | {' | '.join(STAGES)} | JAX | flags |")
    print(f"|---|{'--:|' * 6}---|")
    rows = {}
    with ThreadPoolExecutor(options.workers) as threads:
        for name, row in zip(chosen, threads.map(measure, chosen), strict=True):
            for failed in (own for own in row.values() if "failure" in own):
                print(f"{name}: {failed['failure']}", file=sys.stderr)
            theirs = cells(row["jax"], options.limit)[0] if options.jax else ""
            flag = "no kernel" * (row["import"].get("kernels") == [])
            line = [name, *cells(row["import"], options.limit), theirs, flag]
            print(f"| {' | '.join(line)} |", flush=True)
            rows[name] = row
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
