"""Checks many random calls against NumPy, from several threads, while a rival loads the GPU.

Each program, which is a function with its shapes, dtypes and options, is called on several inputs:
eagerly, in a loop, or in a CUDA graph. A failure prints the options that repeat it.
"""

import argparse
import collections
import contextlib
import faulthandler
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the rival needs room too

import jax
import numpy as np
import random_calls
import reference
from overrides import borrow_limits

import jax_scan

CALLS_EACH = 5  # the last has the first one's inputs, and must give its bits
REPEATS = 2000
PATIENCE = 180  # the seconds without any progress that count as a hang
IN_GRAPHS = {"xla_gpu_graph_min_graph_size": 1}

# It multiplies matrices until its input closes.
RIVAL = """
import select, sys, jax
square = jax.jit(lambda x: jax.numpy.tanh(x @ x))
x, rounds = square(jax.random.normal(jax.random.key(0), (int(sys.argv[1]),) * 2)), 0
print("ready", flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    x, rounds = square(square(x)).block_until_ready(), rounds + 2
print(rounds)
"""


def eagerly(function, inputs):
    return [function(*jax.device_put(arguments)) for arguments in inputs]


def in_a_graph(function, inputs):
    return eagerly(jax.jit(function, compiler_options=IN_GRAPHS), inputs)


def in_a_loop(function, inputs, options=None):
    loop = jax.jit(lambda xs: jax.lax.map(lambda x: function(*x), xs), compiler_options=options)
    results = jax.device_get(loop(jax.tree.map(lambda *xs: np.stack(xs), *inputs)))
    return [jax.tree.map(lambda y, i=i: y[i], results) for i in range(len(inputs))]


def in_a_loop_of_graphs(function, inputs):
    return in_a_loop(function, inputs, IN_GRAPHS)


WAYS = eagerly, in_a_loop, in_a_graph, in_a_loop_of_graphs


def check_program(seed, largest):
    """Returns the way that it ran, and any complaint."""
    rng = np.random.default_rng(seed)
    way = WAYS[seed % len(WAYS)]
    with jax.enable_x64(rng.random() < 0.5), np.errstate(all="ignore"):
        call = random_calls.draw(rng, largest)
        inputs = [call.inputs() for _ in range(CALLS_EACH - 1)]
        try:
            *results, again = jax.device_get(way(call.function, [*inputs, inputs[0]]))
            jax.tree.map(reference.assert_same_bits, again, results[0])
            check = reference.assert_rounded if call.rounds else reference.assert_equal
            for got, arguments in zip(results, inputs, strict=True):
                jax.tree.map(check, got, call.plain(*arguments))
        except Exception as error:
            options = f"--first={seed} --calls={CALLS_EACH} --largest={largest}"
            return way, f"{call.title}, {way.__name__} ({options}): {error!r:.600}"
    return way, None


@jax.jit
def every_family(x):
    sums, order = jax_scan.cumsum(x), jax_scan.argsort(x)
    states = jax_scan.associative_scan(jax_scan.heavy(lambda p, q: p + q + p * q), -x)
    listed = jax_scan.nonzero(x > 0.5, size=99)
    return states, order, listed, jax_scan.searchsorted(sums, x), jax_scan.top_k(x, 9)


def growth(x):
    """The bytes by which REPEATS calls grow the process and the device.

    It is the least of three rounds, since a leak shows in each, and an allocator's growth does not.
    """

    def used():
        for _ in range(REPEATS):
            jax.block_until_ready((every_family(x), jax_scan.sort(x)))
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        on_device = (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)
        return pages * os.sysconf("SC_PAGESIZE"), on_device

    return np.diff([used() for _ in range(4)], axis=0).min(0)


def graphs_hold_our_kernels(x):
    """Whether IN_GRAPHS has its effect, as the profiler sees it."""
    run = jax.jit(jax_scan.cumsum, compiler_options=IN_GRAPHS)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready([run(x) for _ in range(CALLS_EACH)])
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = (event for plane in profile.planes for line in plane.lines for event in line.events)
    ours = (dict(event.stats) for event in events if event.name.startswith("scan_add"))
    return any(facts.get("cuda_graph_id") for facts in ours)


@contextlib.contextmanager
def rival(size):
    command = [sys.executable, "-c", RIVAL, str(size)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        yield
        print(f"The rival multiplied {int(process.communicate()[0])} pairs of matrices.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10000)
    parser.add_argument("--first", type=int, default=0, help="the first program's seed")
    parser.add_argument("--largest", type=int, default=2**22, help="about the most items")
    parser.add_argument("--threads", type=int, default=max(os.cpu_count(), 4))
    options, on_gpu, start = parser.parse_args(), jax.default_backend() == "gpu", time.monotonic()
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    borrow_limits()

    x = jax.random.uniform(jax.random.key(0), (300000 if on_gpu else 3000,))
    assert "kernel" in jax_scan.explain(jax_scan.cumsum, x), "unset JAX_SCAN_BACKEND"
    complaints = [] if not on_gpu or graphs_hold_our_kernels(x) else ["XLA made no CUDA graph."]
    host, device = growth(x)
    print(f"{REPEATS} repeats grew the process by {host} bytes, and the device by {device}.")
    if host > 32 * REPEATS or device > 0:
        complaints.append("Repeating a call takes ever more memory.")

    seeds, counts = (
        range(options.first, options.first + options.calls // CALLS_EACH),
        collections.Counter(),
    )
    with rival(8192 if on_gpu else 64), ThreadPoolExecutor(options.threads) as threads:
        for way, complaint in threads.map(lambda seed: check_program(seed, options.largest), seeds):
            faulthandler.dump_traceback_later(PATIENCE, exit=True)
            counts[way.__name__.replace("_", " ")] += CALLS_EACH
            if complaint:
                complaints.append(complaint)
                print(complaint, flush=True)
    print(
        f"{counts.total()} calls of {len(seeds)} programs ran on {jax.default_backend()}, from "
        f"{options.threads} threads, in {time.monotonic() - start:.0f} s: {dict(counts)}."
    )
    sys.exit("\n".join(complaints) or 0)


if __name__ == "__main__":
    main()
