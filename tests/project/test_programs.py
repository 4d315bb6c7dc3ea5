"""The benchmarks' whole programs agree in all their ways, and their timing reports faults."""

import jax
import jax.numpy as jnp
import pytest

import jax_scan
from benchmarks import wall_clock, whole
from benchmarks.programs import CASES
from benchmarks.programs.program import Input, Program

BUILDERS = {build.__name__: build for build, *_ in CASES}
TINY = {
    "mamba": (2, 5, 3, 4),
    "spiking": ((9, 2, 3),),
    "sru": ((9, 2, 3),),
    "heston": (9, 4),
    "random_walks": (4, 9),
    "biquad": (3, 9),
    "tridiagonal": (3, 9),
    "kalman_tracks": (2, 3),
    "hmm_filter": (2, 9, 3),
    "stacked_layers": (2, 3, 4),
}


@pytest.fixture(autouse=True)
def _as_users_run(monkeypatch):
    monkeypatch.setenv("JAX_SCAN_BACKEND", "")
    monkeypatch.setattr(wall_clock, "ROUND_SECONDS", 0)
    with jax.numpy_rank_promotion("allow"), jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("name", BUILDERS)
def test_all_ways_agree(rng, name):
    program = BUILDERS[name](*TINY[name.removesuffix("_vjp")])
    # JAX's generator would take longer to compile than the programs do.
    arrays = [(x.scale * rng.random(x.shape)).astype(x.dtype) for x in program.inputs]
    want, *others = (jax.tree.leaves(jax.jit(f)(*arrays)) for f in program.contenders().values())
    assert all(y.any() for y in want)
    for got in others:
        assert whole.relative_error(want, got) < (0.01 if "mamba" in name else 1e-5)


def test_the_table_flags_each_fault_and_goes_on():
    ways = {
        "loop": lambda lib, x: lib.scan(lambda total, x: (total + x,) * 2, x[0] * 0, x)[1],
        "raising": lambda lib, x: x[1, 2],
        "wrong": lambda lib, x: x * jnp.nan,
        "cumsum": lambda lib, x: jax_scan.cumsum(x),
    }
    program = Program([Input((50_000,))], ways)
    row, _ = whole.measure(program, "import", {})
    assert list(whole.flags(program, row)) == [
        "import loop: no kernel, while",
        "import raising: FAILED",
        "import wrong: WRONG, no kernel",
    ]
    assert row.moved_bytes == 2 * 4 * 50_000 and row.cells["import cumsum"].microseconds
    assert whole.table_line("sums", program, row).count("|") == len(whole.COLUMNS) + 1
