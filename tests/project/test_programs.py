"""The benchmarks' whole programs agree in all their ways, and their timing reports faults."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jax_scan
from benchmarks import cpu, tables, wall_clock, whole
from benchmarks.programs import CASES
from benchmarks.programs.program import Input, Program

BUILDERS = {build.__name__: build for build, *_ in CASES}
TINY = {
    "exp_cumsum": ((2, 9),),
    "count_positive": (9,),
    "drawdown": ((2, 9),),
    "ray_weights": ((2, 9),),
    "spline_knots": ((2, 3, 4),),
    "expert_slots": (99,),
    "small_scan_in_a_loop": (4,),
    "min_gru": ((2, 5, 3),),
    "rg_lru": ((2, 5, 3),),
    "complex_lru": ((2, 5, 3),),
    "advantages": ((5, 3),),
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
    "matrix_chain": (5, 3),
    "matrix_chain_or_loop": (5, 3),
    "matrix_recurrence": (5, 3),
    "kalman_likelihood": (3, 2),
    "parallel_kalman": (3, 2),
    "serial_kalman": (3, 2),
    "parallel_hmm": (5, 3),
    "gru": (3, 2, 4),
    "lstm": (3, 2, 4),
    "alignment": (3, 2, 4),
    "viterbi": (3, 2, 4),
    "segment_sum": ((9, 2), 4),
    "segment_max": ((9, 2), 5),
    "segment_sum_unsorted": ((9,), 4),
    "unique_counts": (9, 4),
    "median": ((2, 9), 1),
    "top_p": ((2, 9), 3),
    "style": ("LinOSS", 3),
}


@pytest.fixture(autouse=True)
def _as_users_run(monkeypatch):
    monkeypatch.setattr(wall_clock, "ROUND_SECONDS", 0)
    with jax.numpy_rank_promotion("allow"), jax.default_device(jax.devices("cpu")[0]):
        yield


def drawn(rng, x):
    """JAX's generator would take longer to compile than the programs do."""
    if x.dtype in ("bool", "int32"):
        return (rng.integers(4, size=x.shape) // (3 if x.dtype == "bool" else 1)).astype(x.dtype)
    draw = rng.standard_normal if x.draw is jax.random.normal else rng.random
    return (x.scale * draw(x.shape)).astype(x.dtype)


@pytest.mark.parametrize("name", BUILDERS)
def test_all_ways_agree(rng, name):
    program = BUILDERS[name](*TINY[name.removesuffix("_vjp")])
    arrays = [drawn(rng, x) for x in program.inputs]
    is_narrow = any(x.dtype == "bfloat16" for x in program.inputs)
    want, *others = (jax.tree.leaves(jax.jit(f)(*arrays)) for f in program.contenders().values())
    assert all(y.any() for y in want)
    for got in others:
        assert whole.relative_error(want, got) < (0.01 if is_narrow else 1e-5)


def test_the_table_flags_each_fault_and_goes_on():
    ways = {
        "loop": lambda lib, x: lib.scan(lambda total, x: (total + x,) * 2, x[0] * 0, x)[1],
        "raising": lambda lib, x: x[1, 2],
        "wrong": lambda lib, x: x * jnp.nan,
        "cumsum": lambda lib, x: jax_scan.cumsum(x),
    }
    program = Program([Input((50_000,))], ways)
    row, _ = whole.measure(program, "import", {})
    assert list(tables.flags(program, row)) == [
        "import loop: no kernel, while",
        "import raising: FAILED",
        "import wrong: WRONG, no kernel",
    ]
    assert row.moved_bytes == 2 * 4 * 50_000 and row.cells["import cumsum"].microseconds
    for line in tables.by_program({"sums": program}, {"sums": row}):
        assert line.count("|") == len(tables.PROGRAM_COLUMNS) + 1
    excused = dataclasses.replace(program, may_lack_kernels=("import",))
    assert list(tables.flags(excused, row)) == ["import raising: FAILED", "import wrong: WRONG"]


def test_a_way_that_jax_lacks_has_no_contender_in_jax():
    program = BUILDERS["rg_lru_vjp"](*TINY["rg_lru"])
    kinds = [label.split()[0] for label in program.contenders() if "recurrence" in label]
    assert kinds == ["import", "accelerate", "around"]
    assert len(program.results()) == 1 + 4  # the flags have no gradient
    assert [(x.shape, x.dtype) for x in program.arrays()] == [x[:2] for x in program.inputs]


def test_each_way_is_set_against_the_floor_and_against_jax():
    times = {"jax associative": 400, "jax loop": 800, "import loop": 600, "around loop": 80}
    times |= {"accelerate loop": 200, "accelerate recurrence": 50}
    row = tables.Row({label: tables.Cell(time) for label, time in times.items()}, floor=40)
    *_, loop, recurrence, mean = tables.by_way({"p": BUILDERS["min_gru"]((1, 1, 1))}, {"p": row})
    assert loop.endswith("| 800 | 600 | 200 | 80.0 | 5.00 | 2.00 | 0.75 | 0.25 | 0.10 |")
    assert recurrence.endswith("| 1.25 | 8.00 |  |  |  |")
    assert "2.00 by each one's slowest way, and 8.00 by its fastest" in mean


def test_only_a_nucleus_may_differ_from_jax_and_by_one_token():
    want, one_more, two_more = (jnp.tri(2, 6, k) for k in (1, 2, 3))
    assert cpu.is_same_answer("top_p (2, 6) 3", want, one_more)
    assert not cpu.is_same_answer("top_p (2, 6) 3", want, two_more)
    assert not cpu.is_same_answer("sort (2, 6) 1", want, one_more)
