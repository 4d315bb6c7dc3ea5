"""A result that is discarded, or that the loss ignores, adds nothing to a gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from floats import assert_follows, loop, problem
from jax import lax
from meshes import split
from reference import assert_close, assert_equal

import jax_scan

BAD = pytest.mark.parametrize("bad", [np.nan, np.inf])


@pytest.mark.parametrize(
    ("op", "x", "weights", "want"),
    [
        ("mul", [2, 3, np.nan], [1, 1, 1], [4, 2, 0]),
        ("mul", [2, 3, -np.inf], [1, 1, 1], [4, 2, 0]),
        ("logaddexp", [1, 1, np.nan], [0, 0, 1], [0.5, 0.5, 0]),
        ("max", [1, 2, np.nan], [0, 1, 1], [1, 1, 0]),
    ],
)
@pytest.mark.sampled
def test_the_last_item_of_an_exclusive_scan(backend, op, x, weights, want):
    for way in 1, -1:
        _, pull_back = jax.vjp(
            lambda x, way=way: jax_scan.scan(x, op, exclusive=True, reverse=way < 0),
            np.float32(x[::way]),
        )
        assert_close(pull_back(np.float32(weights[::way]))[0], np.float32(want[::way]))


def _solving(w):
    def op(p, q):
        matrix = jnp.eye(2)[None] + w * p * q
        return p + q + jnp.linalg.solve(matrix, q) / 9

    return op


def _looping(w):
    return lambda p, q: lax.fori_loop(0, 2, lambda _, c: c + w * p * q, p + q)


# Each takes a value that all steps share, the steps, and options.
SHARING = {
    "gate": lambda w, x, **o: jax_scan.linear_recurrence(w, x, **o),
    "init of a recurrence": lambda w, x, **o: jax_scan.linear_recurrence(x, x, init=w, **o),
    "init of a product": lambda w, x, **o: jax_scan.scan(x, "mul", init=w, exclusive=True, **o),
    "init of logaddexp": lambda w, x, **o: jax_scan.scan(x, "logaddexp", init=w, **o),
    "init of a function": lambda w, x, **o: jax_scan.scan(
        x, lambda p, q: p + q + p * q, init=w, **o
    ),
    "factor": lambda w, x, **o: jax_scan.scan(x, lambda p, q: p + q + w * p * q, **o),
    "root": lambda w, x, **o: jax_scan.scan(x, lambda p, q: jnp.sqrt(p * p + q * q / w), **o),
    "matrix": lambda w, x, **o: jax_scan.scan(x, lambda p, q: p @ (w * jnp.ones((2, 2))) @ q, **o),
    "solve": lambda w, x, **o: jax_scan.scan(x, _solving(w), **o),
    "loop": lambda w, x, **o: jax_scan.scan(x, _looping(w), **o),
    "no kernel": lambda w, x, **o: jax_scan.scan(
        x, lambda p, q: p + w * q * lax.erf_inv(p / 99), **o
    ),
}


@BAD
@pytest.mark.parametrize("name", SHARING)
@pytest.mark.sampled
def test_a_run_that_the_loss_ignores(without_native, rng, name, bad):
    """The gradients are those of the other segments alone, whatever this one holds."""
    x, segments = np.float32(rng.uniform(0.2, 0.8, (9, 2, 2))), np.arange(9) // 3
    used = (segments != 1)[:, None, None]

    @jax.jit
    def gradients(x):
        def loss(w, x):
            y = SHARING[name](w, x, axis=0, reset=np.diff(segments, prepend=0) > 0)
            return jnp.where(used, y, 0).sum()

        return jax.grad(loss, (0, 1))(0.5, x)

    want = gradients(x)
    assert np.isfinite(want[0])
    for got, own in zip(gradients(np.where(used, x, np.float32(bad))), want, strict=True):
        assert_close(got, np.asarray(own))
    assert jax_scan.cumsum(x, 0).shape == x.shape  # so that a kernel runs in every case


def test_an_ignored_lane_beside_a_used_one(without_native):
    x = np.float32([[1, np.inf], [2, 1], [3, 2], [np.nan, 3]])
    reset, used = np.isin(np.arange(8).reshape(4, 2), [5, 6]), np.isin(np.arange(8), [2, 7])

    def loss(w):
        y = jax_scan.scan(x, lambda p, q: p + q + w * p * q, axis=0, reset=reset)
        return y.ravel()[np.flatnonzero(used)].sum()

    assert jax.grad(loss)(0.5) == 1 * 2 + 2 * 3


def test_an_operator_without_a_derivative_across_a_reset(without_native):
    def loss(w):
        x, reset = np.float32([3, 4, 0]), np.array([False, False, True])
        return jax_scan.scan(x, lambda p, q: jnp.sqrt(w * (p * p + q * q)), reset=reset).sum()

    assert_close(jax.grad(loss)(1.0), 2.5)


@pytest.mark.parametrize("name", ["gate", "init of logaddexp", "factor"])
@pytest.mark.emulated
@pytest.mark.sampled
def test_an_ignored_run_across_devices(kernels, rng, name):
    x, segments = np.float32(rng.uniform(0.2, 0.8, (1, 24))), (np.arange(24)[None] + 2) // 9

    def gradient(x, reset, used, axis_name=None):
        def loss(w):
            return jnp.where(used, SHARING[name](w, x, reset=reset, axis_name=axis_name), 0).sum()

        return jax.grad(loss)(0.5) + 0 * used

    boundaries = np.diff(segments, prepend=0) > 0, segments != 1
    got = split(gradient, "explicit", np.where(segments == 1, np.float32(np.inf), x), *boundaries)[
        0
    ]
    assert_close(got, np.asarray(jax.jit(gradient)(x, *boundaries)))


def test_a_zero_cotangent_keeps_its_own_derivative(backend):
    """A residual of zero makes every cotangent zero, but not the Hessian."""
    x = np.float32([2, 3])

    def loss(x):
        return ((jax_scan.cumprod(x) - np.float32([2, 6])) ** 2).sum() / 2

    assert jax.hessian(loss)(x).tolist() == [[10, 6], [6, 4]]


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_hostile_values_after_the_last_used_result(backend, rng, dtype):
    """Against the serial backward pass of the part that the loss uses."""
    shape, stop = (6, 900, 1), 400
    for _ in range(4):
        a, b = problem(rng, "affine", shape, dtype)
        a[:, :stop], b[:, :stop] = rng.uniform(-1, 1, (2, 6, stop, 1))
        cotangent = (rng.normal(size=shape) * (np.arange(900) < stop)[:, None]).astype(dtype)
        da, db = jax.vjp(lambda a, b: jax_scan.linear_recurrence(a, b, axis=1), a, b)[1](cotangent)
        gates = np.roll(a, -1, 1)[:, :stop]
        want, bound = loop(gates, cotangent[:, :stop], reverse=True)
        assert_follows(db[:, :stop], want, bound)
        assert_close(da[:, 1:stop], want[:, 1:] * loop(a, b)[0][:, : stop - 1])
        for gradient in da, db:
            assert_equal(gradient[:, stop:], np.zeros((6, 900 - stop, 1), dtype))


SECOND_ORDERS = {
    "reverse over reverse": lambda f: jax.jacrev(jax.jacrev(f)),
    "forward over reverse": jax.hessian,
    "compiled": lambda f: jax.jit(jax.hessian(f)),
}


@pytest.mark.parametrize("order", SECOND_ORDERS)
@pytest.mark.parametrize("name", ["gate", "init of logaddexp", "factor", "root"])
def test_second_derivatives_beside_an_ignored_run(name, order):
    def second(*ignored):
        x, reset = np.float32([0.1, 0.2, 0.3, *ignored, 0.4]), np.arange(6) == 3
        return SECOND_ORDERS[order](lambda w: SHARING[name](w, x, reset=reset)[:3].sum())(0.5)

    want = np.asarray(second(0.5, 0.6))
    assert np.isfinite(want)
    assert want != 0
    assert_close(second(np.inf, np.nan), want)


def test_an_operator_that_is_being_debugged():
    x, seen = np.float32([1, 2, np.inf, 3]), []

    def loss(w):
        def op(p, q):
            jax.debug.callback(lambda: seen.append(True))
            return p + q + w * p * q

        return jax_scan.scan(x, op, reset=np.arange(4) == 2)[1]

    assert [gradient(0.5) for gradient in (jax.grad(loss), jax.jit(jax.grad(loss)))] == [2, 2]
    jax.effects_barrier()
    assert seen


def test_a_zero_tangent_meets_an_infinite_item(backend):
    _, tangent = jax.jvp(jax_scan.cumprod, [np.float32([2, np.inf])], [np.float32([0, 1])])
    assert tangent.tolist() == [0, 2]
