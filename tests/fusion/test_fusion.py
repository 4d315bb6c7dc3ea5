"""What a scan's kernel takes in, and that XLA is left no pass over the arrays."""

import fused_programs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import lax
from lowered import lower_for_cuda, passes_beside
from overrides import override
from reference import assert_close, assert_equal
from scan_tiles import EVERY_TILE, WHOLE, shapes

import jax_scan
from benchmarks.programs.fused import FUSED
from benchmarks.programs.program import name_of
from jax_scan import accelerate


def check(rng, program, shape, axis=1):
    arrays, (fused, plain) = fused_programs.inputs(rng, shape), fused_programs.pair(program, axis)
    jax.tree.map(assert_equal, fused(*arrays), plain(*arrays))
    return passes_beside(fused, *arrays, size=arrays[0].size)


@pytest.mark.parametrize("program", fused_programs.CHAINABLE, ids=lambda f: f.__name__)
@EVERY_TILE
@pytest.mark.sampled
def test_at_the_borders_of_every_tile(kernels, monkeypatch, rng, tuning, program):
    for outer, n, inner in shapes(monkeypatch, tuning)[-2:]:
        shape = outer, n - (program is fused_programs.with_initial), inner
        assert not check(rng, program, shape)


@pytest.mark.parametrize("regime", WHOLE)
@pytest.mark.sampled
def test_a_whole_row_takes_reductions_and_a_second_scan(kernels, monkeypatch, rng, regime):
    for shape in shapes(monkeypatch, WHOLE[regime])[-2:]:
        assert not check(rng, fused_programs.whole_rows, shape)
    assert all("scan" in plan.notes[0].split(", ") for plan in kernels)


def test_a_long_row_takes_a_kernel_for_each_scan(tuned, rng):
    check(rng, fused_programs.whole_rows, (2, 40001))
    assert len({plan.source for plan in tuned}) == 2
    assert any("a row does not fit a block" in note for plan in tuned for note in plan.notes)


@pytest.mark.parametrize("shape", [(3, 20, 5), (1, 700, 24), (2, 90, 128)], ids=str)
def test_a_sum_of_a_few_columns(kernels, rng, shape):
    assert not check(rng, fused_programs.across, shape)


def test_a_sum_of_many_columns_is_left_to_xla(kernels, rng):
    check(rng, fused_programs.across, (2, 30, 300))
    assert "stops at reduce_sum" in kernels[0].notes[-1]


@pytest.mark.parametrize("case", [c for c in FUSED if "loop" not in c[0].__name__], ids=name_of)
@pytest.mark.sampled
def test_each_pass_of_a_benchmark_is_one_kernel(planned, case):
    override(platform="cuda")
    with jax.numpy_rank_promotion("allow"):
        program = case[0](*case[1:])
        size = max(x.size for x in program.specs)
        for label, function in program.contenders().items():
            if label.startswith("accelerate"):
                planned.clear()
                assert not passes_beside(function, *program.specs, size=size + (size < 2**19))
                assert len(planned) == 1 + bool(program.primals), label


def bounded(p, q):
    """Composes the maps `h -> max(h + step, floor)`, which no builtin scan does."""
    maximum = jnp.maximum if isinstance(p[0], jax.Array) else np.maximum
    return p[0] + q[0], maximum(p[1] + q[0], q[1])


@pytest.mark.parametrize("option", ["init", "exclusive", "dtype", "keys"])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_options_of_a_function_cost_no_pass(kernels, rng, option, reverse):
    xs, keys = tuple(rng.integers(-9, 9, (2, 400, 3), np.int32)), reference.segment_keys(rng, 400)
    options = {"reverse": reverse, "exclusive": option == "exclusive"}
    options["init"] = None if option == "dtype" else (np.int32(1), np.int32(2))

    def scan(xs, keys):
        if option == "keys":
            return jax_scan.scan_by_key(keys, xs, bounded, axis=0, **options)
        return jax_scan.scan(
            xs, bounded, axis=0, dtype="int16" * (option == "dtype") or None, **options
        )

    starts = keys != np.roll(keys, -1 if reverse else 1) if option == "keys" else None
    narrowed = [x.astype("int16" if option == "dtype" else x.dtype) for x in xs]
    want = reference.serial(bounded, narrowed, starts=starts, **options)
    jax.tree.map(assert_equal, scan(xs, keys), want)
    assert not passes_beside(scan, xs, keys, size=xs[0].size)


@pytest.mark.parametrize(
    ("name", "dtype"), [("sum", "float32"), ("sum", "complex64"), ("prod", "float32")]
)
def test_include_initial_costs_no_pass(kernels, rng, name, dtype):
    x = reference.scan_input(rng, (3, 900), dtype, "mul")

    def scan(x, lib=jax_scan):
        return getattr(lib, f"cumulative_{name}")(x, axis=1, include_initial=True)

    assert_equal(scan(x), scan(x, np))
    assert not passes_beside(scan, x, size=x.size)


def test_the_import_reads_a_broadcast_or_cast_operand_at_its_source(kernels, rng):
    a, b = rng.integers(-1, 2, 40).astype("float32"), rng.integers(-9, 9, (300, 40), np.int8)

    def scan(a, b):
        return jax_scan.linear_recurrence(jnp.broadcast_to(a, b.shape), b.astype(a.dtype), axis=0)

    assert_equal(jax.jit(scan)(a, b), reference.recurrence(a, b, axis=0))
    assert "Staged<i8," in kernels[0].source
    assert "Direct<float," in kernels[0].source


@pytest.mark.parametrize("size", [2, 4])
def test_an_operator_on_matrices_takes_its_inputs_in(kernels, rng, size):
    x, scales = rng.integers(0, 99, (200, size, size), np.uint8), rng.integers(1, 9, 200, np.uint32)

    def matrices(x, scales):
        return (x.astype("uint32") * 2 + 1) * (scales[:, None, None] | 1)

    def program(x, scales):
        return lax.associative_scan(jnp.matmul, matrices(x, scales))

    (want,) = reference.serial(lambda p, q: (p[0] @ q[0],), [matrices(x, scales)])
    assert_equal(accelerate(program)(x, scales), want)
    assert not passes_beside(accelerate(program), x, scales, size=x.size)


@pytest.mark.parametrize("shape", [(2, 1500, 4200), (1, 9001, 256)], ids=str)
@pytest.mark.gpu
def test_a_large_gated_recurrence_and_its_gradient(tuned, rng, shape):
    """Only an input that fills a GPU gets the tiles of a kernel that computes much."""
    gates, values, cotangent = rng.normal(size=(3, *shape)).astype("bfloat16")

    def model(gates, values):
        update = jax.nn.sigmoid(gates.astype("float32"))
        return jax_scan.linear_recurrence(1 - update, update * values, axis=1)

    h, pull_back = jax.vjp(accelerate(model), gates, values)
    update, wide = 1 / (1 + np.exp(-np.float64(gates))), np.float64(values)
    assert_close(h, reference.recurrence(1 - update, update * wide, axis=1))
    da, db = reference.recurrence_vjp(1 - update, update * wide, np.float64(cotangent))
    wanted = (db * wide - da) * update * (1 - update), db * update
    for got, want in zip(pull_back(np.float32(cotangent)), wanted, strict=True):
        assert_close(got, want, roundings=1)
    assert all(plan.tuning.batch == 8 for plan in tuned)


def test_costly_work_that_others_need_is_not_repeated(kernels, rng):
    def program(x, w):
        costly = jax.scipy.special.erfinv(jnp.sin(jnp.tanh(jnp.cos(jnp.log1p(x)))) ** 1.5)
        return jnp.cumsum(costly * (costly @ w), 1)

    x, w = np.float32(rng.random((9, 50))), np.float32(rng.random((50, 50)))
    with jax.default_matmul_precision("highest"):
        assert_close(accelerate(program)(x, w), program(x, w))
    assert kernels[0].notes[0] == "takes in mul"


def test_a_backward_pass_saves_only_the_inputs_and_the_scan(kernels):
    def model(gates, values):
        update = jax.nn.sigmoid(gates)
        return jnp.tanh(jax_scan.linear_recurrence(1 - update, update * jnp.exp(values)))

    gates, values = jnp.ones((4, 90)), jnp.zeros((4, 90))
    _, pull_back = jax.vjp(accelerate(model), gates, values)
    saved = [x for x in jax.tree.leaves(pull_back) if x.size == gates.size]
    assert len([x for x in saved if x is not gates and x is not values]) == 1


ODD = {
    "an unused branch": lambda x: jnp.where(False, jnp.cumsum(x, 1), x * 2),
    "a power of zero": lambda x: jnp.cumsum(x, 1) ** 0,
    "wider elements before": lambda x: jnp.cumsum(x.astype("uint8").view("int32"), 1),
    "wider elements after": lambda x: jnp.cumsum(x.astype("uint8"), 0).view("int32"),
    "padding that cuts it all": lambda x: lax.pad(x[:, :3].cumsum(1), 0, [(0, 0, 0), (3, -4, 0)]),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_work_around_a_scan(kernels, rng, name):
    x = rng.integers(0, 9, (6, 40), np.int32)
    assert_equal(jax.jit(accelerate(ODD[name]))(x), ODD[name](jnp.asarray(x)))
    assert_equal(jax_scan.cumsum(x, 1), x.cumsum(1, x.dtype))  # XLA may have dropped the other


def test_broadcast_keys_beside_a_scan(kernels):
    def program(x, *keys):
        both = (jnp.broadcast_to(key, x.shape) for key in keys)
        return accelerate(lambda *both: lax.select(jnp.cumsum(x) > 20, *both))(*both)

    keys = jax.random.key(0), jax.random.key(1)
    assert (jax.jit(program)(jnp.ones(40), *keys) == keys[0]).sum() == 20


def test_a_long_chain_of_scans_is_cut_into_kernels(planned):
    def program(x):
        for _ in range(14):
            x = jnp.cumsum(x, 1) * 2
        return x

    lower_for_cuda(accelerate(program), np.ones((999, 99), np.float32))
    assert len(planned) == 3
    assert "a kernel takes 6 scans" in planned[0].notes[-1]


def test_effects_keep_their_order(kernels):
    seen = []

    def program(x):
        y = jnp.cumsum(x * 2)
        jax.debug.callback(lambda y: seen.append(int(y[-1])), y, ordered=True)
        z = jnp.cumsum(y + 1)
        jax.debug.callback(lambda z: seen.append(int(z[-1])), z, ordered=True)
        return z

    assert_equal(accelerate(program)(jnp.ones(50, int))[:2], np.int32([3, 8]))
    jax.effects_barrier()
    assert seen == [100, 2600]
