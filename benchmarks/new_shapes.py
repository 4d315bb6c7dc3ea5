"""Times the wait for new shapes, in seconds. Each figure is of a process with empty caches."""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jax_scan
from benchmarks.first_calls import in_a_new_process

LIBRARIES = {"jax_scan": jax_scan, "JAX": jnp}
# Each job is a series of eager calls along the last axis.
LENGTHS = np.geomspace(10, 10**7, 100).astype(int).tolist()
JOBS = {"100 lengths": [(name, (n,)) for name in ("cumsum", "argsort") for n in LENGTHS]} | {
    f"{name} {shape}": [(name, shape)]
    for name in ("cumsum", "argsort")
    for shape in ((1000,), (2**14,), (2**20,), (2**26,), (4096, 4096), (100000, 100))
}


def seconds(job: str, library: str) -> float:
    """JAX's start and the copying of the inputs do not count."""
    shapes = {shape for _, shape in JOBS[job]}
    normal = np.random.default_rng(0).standard_normal
    arrays = {shape: jax.device_put(normal(shape, np.float32)) for shape in shapes}
    jax.block_until_ready(-jax.device_put(np.float32(0)))
    start = time.perf_counter()
    for name, shape in JOBS[job]:
        jax.block_until_ready(getattr(LIBRARIES[library], name)(arrays[shape], -1))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.new_shapes", description=__doc__)
    parser.add_argument("--workers", type=int, default=4, help="how many processes run at a time")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return print(json.dumps({"seconds": seconds(*options.child)}))
    print(f"| calls | {' | '.join(LIBRARIES)} |\n|---|--:|--:|")
    with ThreadPoolExecutor(options.workers) as threads:
        started = {
            job: [threads.submit(in_a_new_process, job, library) for library in LIBRARIES]
            for job in JOBS
        }
        for job, futures in started.items():
            rows = [future.result() for future in futures]
            if failures := [row["failure"] for row in rows if "failure" in row]:
                sys.exit(failures[0])
            cells = (f"{row['seconds']:.2f}" for row in rows)
            print(f"| {job} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
