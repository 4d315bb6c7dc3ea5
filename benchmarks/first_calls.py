"""Times the first call of each loop with jax_scan's import, in a new process with empty caches."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax

from benchmarks.programs.loops import LOOPS
from benchmarks.programs.program import Case, Program, kernels_in, matching

STAGES = "trace", "lower", "compile", "run"


def first_call(program: Program) -> dict[str, Any]:
    """The seconds of each stage. JAX's start and the drawing of the inputs do not count."""
    arrays, function = program.arrays(), program.contenders()["import loop"]
    jax.clear_caches()  # a `_vjp` program has traced its model to learn the cotangents' shapes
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


def in_a_new_process(name: str) -> dict[str, Any]:
    with TemporaryDirectory() as empty:
        cold = {"JAX_SCAN_CACHE_DIR": empty, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        command = [sys.executable, *sys.orig_argv[1:], f"--child={name}"]
        ended = subprocess.run(command, env=os.environ | cold, capture_output=True, text=True)
    if ended.returncode:
        return {"failure": ended.stderr[-600:] or f"it ended with {ended.returncode}"}
    return json.loads(ended.stdout.splitlines()[-1])


def main(cases: list[Case] = LOOPS) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_calls", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="REGEX", help="time only the programs whose names match")
    add("--json", type=Path, metavar="FILE", help="write all figures here, after each program")
    add("--workers", type=int, default=4, help="how many processes run at a time")
    add("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    chosen = matching(cases, options.patterns)
    if options.child:
        jax.config.update("jax_default_matmul_precision", "highest")
        build, *sizes = chosen[options.child]
        return print(json.dumps(first_call(build(*sizes))))

    print(f"| program | first call, s | {' | '.join(STAGES)} | flags |\n|---|{'--:|' * 5}---|")
    rows = {}
    with ThreadPoolExecutor(options.workers) as threads:
        for name, row in zip(chosen, threads.map(in_a_new_process, chosen), strict=True):
            if "failure" in row:
                print(f"{name}: {row['failure']}", file=sys.stderr)
                cells = [*[""] * 5, "FAILED"]
            else:
                seconds = [row[stage] for stage in STAGES]
                cells = [f"{each:.2f}" for each in (sum(seconds), *seconds)]
                cells.append("" if row["kernels"] else "no kernel")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
            rows[name] = row
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
