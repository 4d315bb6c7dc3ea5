"""Grouping invents no NaN or infinity, and loses no state that a serial loop keeps."""

import functools

import jax
import numpy as np
import pytest
import reference
from floats import assert_follows, loop, problem
from meshes import split
from reference import assert_equal
from scan_tiles import EVERY_TILE, shapes

import jax_scan
from benchmarks.plain import affine


def ours(a, b, **options):
    if a is None or b is None:
        return jax_scan.scan(*((b, "add") if a is None else (a, "mul")), axis=1, **options)
    return jax_scan.linear_recurrence(a, b, axis=1, **options)


OPS = pytest.mark.parametrize("op", ["add", "mul", "affine"])


@OPS
@pytest.mark.parametrize(
    ("dtype", "resets", "init", "reverse"),
    [
        ("float32", False, None, False),
        ("float32", True, 3, True),
        ("float64", False, 0.5, True),
        ("complex64", True, None, False),
    ],
)
@pytest.mark.sampled
def test_hostile_values(backend, x64, rng, op, dtype, resets, init, reverse):
    for shape in [(3, 2100, 1)] * 12 + [(4, 300, 6)] * 2:
        a, b = problem(rng, op, shape, dtype)
        options = {"init": init, "reverse": reverse}
        options |= {"reset": rng.random(shape) < 3 / shape[1]} if resets else {}
        assert_follows(ours(a, b, **options), *loop(a, b, **options))


@pytest.mark.parametrize(("op", "resets"), [("add", True), ("affine", False)])
@EVERY_TILE
@pytest.mark.sampled
def test_hostile_values_in_every_tile(kernels, monkeypatch, rng, tuning, op, resets):
    for shape in shapes(monkeypatch, tuning)[-2:] * (8 if tuning.columns == 1 else 1):
        a, b = problem(rng, op, shape, "float32")
        options = {"reset": rng.random(shape) < 2 / shape[1]} if resets else {}
        got = ours(a, b, **options)
        assert_follows(got, *loop(a, b, **options))
        reference.assert_same_bits(ours(a, b, **options), got)


@OPS
@pytest.mark.parametrize(("mode", "reverse"), [("explicit", False), ("shard_map", True)])
@pytest.mark.emulated
@pytest.mark.sampled
def test_hostile_values_across_devices(backend, rng, op, mode, reverse):
    shape = 200, 24, 1
    a, b = problem(rng, op, shape, "float32")
    options = {"reverse": reverse, "init": 2 if reverse else None}

    def scan(x, axis_name):
        pair = None if a is None else x[..., :1], None if b is None else x[..., -1:]
        return ours(*pair, axis_name=axis_name, **options)

    given = np.concatenate([x for x in (a, b) if x is not None], -1)
    assert_follows(split(scan, mode, given)[0], *loop(a, b, **options))


@pytest.mark.gpu
@OPS
@pytest.mark.parametrize(
    "shape", [(20, 32000, 1), (3, 300007, 1), (600, 8192, 1), (2, 9001, 260), (900, 30, 1)], ids=str
)
def test_hostile_values_on_a_full_gpu(tuned, rng, op, shape):
    a, b = problem(rng, op, shape, "float32")
    got = ours(a, b)
    assert_follows(got, *loop(a, b))
    for _ in range(5):
        reference.assert_same_bits(ours(a, b), got)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.sampled
def test_gradients_of_hostile_values(backend, rng, reverse):
    """The backward pass is a recurrence in the cotangents, with the same gates."""
    for _ in range(6):
        a, cotangent = problem(rng, "affine", (4, 1500, 1), "float32")
        solve = functools.partial(jax_scan.linear_recurrence, a, axis=1, reverse=reverse)
        (got,) = jax.vjp(solve, np.ones_like(a))[1](cotangent)
        gates = np.roll(a, 1 if reverse else -1, 1)
        assert_follows(got, *loop(gates, cotangent, reverse=not reverse))
        add = functools.partial(jax_scan.scan, axis=1, reverse=reverse)
        (got,) = jax.vjp(add, np.ones_like(a))[1](cotangent)
        assert_follows(got, *loop(None, cotangent, reverse=not reverse))


def test_a_product_stays_zero(backend):
    x = np.full(200_003, 1.5, np.float32)
    x[5] = 0
    want = np.where(np.arange(x.size) < 5, 1.5 ** np.arange(1, x.size + 1).clip(0, 5), 0)
    assert_equal(jax_scan.cumprod(x), np.float32(want))


def test_an_infinite_state_outlives_gates_that_underflow(backend):
    x = np.full(3000, 0.5, np.float32)
    x[7] = np.inf
    assert np.isposinf(jax_scan.cumprod(x)[7:]).all()
    assert np.isposinf(jax_scan.linear_recurrence(0.5, x)[7:]).all()


@pytest.mark.parametrize(("state", "gate"), [(2.0**-100, 2.0**70), (2.0**100, 2.0**-80)])
@pytest.mark.parametrize("spelling", ["named", "function", "product"])
@pytest.mark.sampled
def test_two_extreme_gates_at_any_place(backend, spelling, state, gate):
    n, places = 700, np.arange(1, 699, 3)
    a, b = np.ones((len(places), n), np.float32), np.zeros((len(places), n), np.float32)
    for shift in 0, 1:
        a[np.arange(len(places)), places + shift] = gate
    a[:, 0] = b[:, 0] = state
    want = np.float32(np.cumprod(np.float64(a), 1))
    results = {
        "named": lambda: [jax_scan.linear_recurrence(a, b)],
        "function": lambda: jax_scan.associative_scan(affine, (a, b), axis=1),
        "product": lambda: [jax_scan.cumprod(a, 1)],
    }
    for got in results[spelling]():
        assert_equal(got, want)


@pytest.mark.parametrize("gate", [2, -3, 1.25])
def test_an_unstable_fixed_point_holds(backend, gate):
    b = np.full(5000, 1 - gate, np.float32)
    assert_equal(jax_scan.linear_recurrence(gate, b, init=1), np.ones_like(b))


def test_huge_sums_stay_accurate(kernels, rng):
    x = np.float32(rng.random(40_000) * 1e33)
    got = np.asarray(jax_scan.cumsum(x))
    assert (np.diff(got) >= 0).all()
    np.testing.assert_allclose(got, np.cumsum(x, dtype=np.float64), rtol=1e-6)


def test_the_gradient_of_a_product_that_stays_zero(backend):
    """The backward pass overflows on its way to the zero, which then stops it."""
    x = np.full(3000, 1.5, np.float32)
    x[5] = 0
    want = [sum(1.5**j for j in range(i, 5)) for i in range(5)] + [np.inf] + [0] * 2994
    assert_equal(jax.grad(lambda x: jax_scan.cumprod(x).sum())(x), np.float32(want))


def test_a_backward_pass_may_leave_the_range_of_its_results(backend):
    x = np.float16([2**-10, 2**-10, 2**10, 2**10])
    gradient = jax.grad(lambda x: jax_scan.cumprod(x)[-1])(x)
    assert_equal(gradient, 1 / x)


def test_a_mean_of_huge_tangents(backend):
    x, tangents = np.zeros(300, np.float32), np.full(300, 1e38, np.float32)
    np.testing.assert_allclose(jax.jvp(jax_scan.cumlogsumexp, [x], [tangents])[1], 1e38, 1e-5)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([1] * 8, [1e38, 0, -2e38, -2e38, 0, 0, 0, 0]),
        ([1, 1, 1, 1, 1e20, 1e20, 1, 1], [0, 1, -1e8, 1e8, 0, 0, 0, 0]),
        ([1] * 200 + [2] * 200, [1] + [0] * 197 + [-1e8, 1e8] + [0] * 200),
    ],
    ids=["overflows", "jumps", "grows"],
)
@pytest.mark.emulated
@pytest.mark.sampled
def test_a_total_that_cancels_across_devices(without_native, a, b):
    a, b = np.float32([a]), np.float32([b])
    got = split(lambda a, b, axis_name: ours(a, b, axis_name=axis_name), "shard_map", a, b)[0]
    assert np.isfinite(got).all()
    assert got[0, -1] == loop(a, b)[0][0, -1]
