"""Derivatives, against finite differences of the NumPy references and against known values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax.test_util import check_grads
from reference import assert_close, assert_equal

import jax_scan

DIFFERENTIABLE = ["add", "mul", "min", "max", "logaddexp"]


def check_first_order(rng, function, plain, *primals):
    """Checks the JVP against `plain`'s central difference, and the VJP as its transpose."""

    def noise(x):
        parts = rng.normal(size=(2, *np.shape(x)))
        return parts[0] + 1j * parts[1] if np.iscomplexobj(x) else parts[0]

    tangents, step = tuple(map(noise, primals)), 1e-7
    ahead, behind = (
        plain(*(x + sign * step * dx for x, dx in zip(primals, tangents, strict=True)))
        for sign in (1, -1)
    )
    value, tangent = jax.jit(lambda *both: jax.jvp(function, *both))(primals, tangents)
    assert_close(value, plain(*primals))
    assert_close(tangent, (ahead - behind) / (2 * step), roundings=1e10)
    cotangent = noise(value)
    pulled = jax.jit(lambda ct, *xs: jax.vjp(function, *xs)[1](ct))(cotangent, *primals)
    paired = sum(np.sum(np.asarray(ct) * dx) for ct, dx in zip(pulled, tangents, strict=True))
    assert paired.real == pytest.approx(np.sum(cotangent * np.asarray(tangent)).real, rel=1e-9)


@pytest.mark.parametrize("op", DIFFERENTIABLE)
@pytest.mark.sampled
def test_scan(backend, x64, rng, op):
    x = rng.normal(1, 0.1, (2, 300))
    check_first_order(rng, lambda x: jax_scan.scan(x, op), lambda x: reference.scan(x, op), x)


@pytest.mark.parametrize(("exclusive", "reverse"), [(False, True), (True, False)])
@pytest.mark.parametrize("op", DIFFERENTIABLE)
@pytest.mark.sampled
def test_keys_and_init(kernels, x64, rng, op, exclusive, reverse):
    x, keys = rng.normal(1, 0.1, (200, 2)), reference.segment_keys(rng, (200, 2), 0)
    options = {"axis": 0, "exclusive": exclusive, "reverse": reverse}
    check_first_order(
        rng,
        lambda x, init: jax_scan.scan_by_key(keys, x, op, init=init, **options),
        lambda x, init: reference.scan(x, op, keys=keys, init=init, **options),
        x,
        rng.normal(1, 0.1, (2,) if reverse else ()),
    )


@pytest.mark.parametrize("op", ["add", "mul", "logaddexp"])
def test_complex(kernels, x64, rng, op):
    x = rng.normal(1, 0.3, 20) + 0.3j * rng.normal(size=20)
    check_first_order(rng, lambda x: jax_scan.scan(x, op), lambda x: reference.scan(x, op), x)


@pytest.mark.parametrize("op", ["add", "mul", "max", "logaddexp"])
@pytest.mark.sampled
def test_second_order(backend, x64, rng, op):
    keys = np.array([0, 0, 0, 1, 1, 2, 2, 2, 2])
    function = jax.jit(lambda x, init: jax_scan.scan_by_key(keys, x, op, init=init))
    check_grads(function, (rng.normal(size=9), 0.7), order=2)


@pytest.mark.parametrize("op", DIFFERENTIABLE)
@pytest.mark.sampled
def test_resets(backend, x64, rng, op):
    options = {"axis": 0, "reset": rng.random((60, 1)) < 0.2, "reverse": op in ("mul", "min")}
    check_first_order(
        rng,
        lambda x, init: jax_scan.scan(x, op, init=init, **options),
        lambda x, init: reference.scan(x, op, init=init, **options),
        rng.normal(1, 0.1, (60, 2)),
        rng.normal(1, 0.1, 2),
    )


@pytest.mark.parametrize(
    ("gates", "kinds", "resets"),
    [
        ((2, 90, 3), "rr", False),
        ((2, 90, 3), "cc", True),
        ((3,), "cc", False),
        ((90, 1), "rc", True),
        ((), "cr", False),
    ],
)
@pytest.mark.sampled
def test_recurrence(backend, x64, rng, gates, kinds, resets):
    a, b = (
        rng.uniform(-0.7, 0.7, shape) * (1 + 1j if kind == "c" else 1)
        for shape, kind in zip((gates, (2, 90, 3)), kinds, strict=True)
    )
    options = {
        "axis": 1,
        "reset": rng.random((2, 90, 1)) < 0.1 if resets else None,
        "reverse": resets,
    }
    check_first_order(
        rng,
        lambda a, b, init: jax_scan.linear_recurrence(a, b, init=init, **options),
        lambda a, b, init: reference.recurrence(a, b, init=init, **options),
        a,
        b,
        rng.normal(size=3),
    )


@pytest.mark.parametrize("resets", [False, True])
@pytest.mark.sampled
def test_recurrence_to_second_order(backend, x64, rng, resets):
    reset = np.arange(7) == 3 if resets else None
    function = jax.jit(lambda a, b, init: jax_scan.linear_recurrence(a, b, init=init, reset=reset))
    check_grads(function, (rng.normal(size=7), rng.normal(size=7), 0.7), order=2)


def test_third_order(backend):
    # The last state is a^4 + a^3 + a^2 + a + 1.
    def last(a):
        return jax_scan.linear_recurrence(a, np.ones(4, np.float32), init=1)[-1]

    assert jax.grad(jax.grad(jax.grad(last)))(2.0) == 24 * 2 + 6


def test_a_pull_back_transposes_to_the_tangent(backend):
    a, b = np.float32([2, 3, 5]), np.float32([1, 10, 100])
    _, pull_back = jax.vjp(jax_scan.linear_recurrence, a, b)
    (tangent,) = jax.linear_transpose(pull_back, b)((np.float32([7, 1, 0]), np.float32([0, 0, 1])))
    assert tangent.tolist() == [0, 1, 6]


@pytest.mark.parametrize("op", ["add", "mul"])
def test_only_init_moves(backend, op):
    gradient = jax.grad(lambda init: jax_scan.scan(np.array([2, 3, 4]), op, init=init).sum())(1.0)
    assert gradient == {"add": 3, "mul": 2 + 6 + 24}[op]


@pytest.mark.parametrize(
    ("op", "x", "weights", "want"),
    [
        ("mul", [0, 2, 3], [1, 1, 1], [9, 0, 0]),
        ("mul", [2, 0, 0, 3], [1, 1, 1, 1], [1, 2, 0, 0]),
        ("logaddexp", [-np.inf, -np.inf, 2], [0, 0, 1], [0, 0, 1]),
        ("logaddexp", [1e8, 1e8], [1, 1], [1.5, 0.5]),
        ("max", [1, 1, 0], [0, 0, 1], [0, 1, 0]),
        ("min", [np.inf, 2, 3], [1, 1, 1], [1, 2, 0]),
    ],
)
@pytest.mark.sampled
def test_awkward_points(backend, op, x, weights, want):
    _, pull_back = jax.vjp(lambda x: jax_scan.scan(x, op), np.float32(x))
    assert_equal(pull_back(np.float32(weights))[0], np.float32(want))


@pytest.mark.parametrize("op", DIFFERENTIABLE)
@pytest.mark.sampled
def test_a_nan_stays_in_its_run(backend, op):
    keys, clean = np.array([0, 0, 1, 1, 2, 2]), np.float32([1, 2, 3, 4, 5, 6])

    def loss(x):
        return (jax_scan.scan_by_key(keys, x, op) ** 2).sum()

    both_orders = jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (x,)))
    dirty = np.where(keys == 1, np.nan, clean)
    for got, want in zip(both_orders(dirty), both_orders(clean), strict=True):
        assert_equal(got[keys != 1], want[keys != 1])


@pytest.mark.parametrize("op", ["add", "mul"])
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_narrow_floats(backend, op, dtype):
    x = np.array([2, 3, 4], jnp.bfloat16)
    gradient = jax.grad(lambda x: jax_scan.scan(x, op, dtype=dtype).sum())(x)
    assert_equal(gradient, np.array({"add": [3, 2, 1], "mul": [16, 10, 6]}[op], x.dtype))


def test_float_keys_have_no_gradient(backend):
    gradient = jax.grad(lambda keys: jax_scan.scan_by_key(keys, keys).sum())(np.float32([1, 1, 2]))
    assert gradient.tolist() == [2, 1, 1]


def test_sort(backend, x64, rng):
    def plain(keys, values):
        order = reference.argsort(keys, 0)
        return np.take_along_axis(keys, order, 0) * np.take_along_axis(values, order, 0)

    def function(keys, values):
        return jnp.multiply(*jax_scan.mergesort(keys, values, axis=0))

    primals = rng.permutation(800).reshape(400, 2) / 100, rng.normal(size=(400, 2))
    check_first_order(rng, function, plain, *primals)
    check_grads(jax.jit(function), primals, order=2)


def test_sort_by_several_keys(backend, rng):
    major, minor, values, cotangent = rng.integers(0, 3, (4, 2, 50)).astype(np.float32)
    order = reference.argsort((major, minor), -1, (True, False))

    def moved(*arrays):
        keys, payload = jax_scan.mergesort(arrays[:2], arrays[2], descending=(True, False))
        return *keys, payload

    tangents = jax.jvp(moved, (major, minor, values), (cotangent,) * 3)[1]
    cotangents = jax.vjp(moved, major, minor, values)[1]((cotangent,) * 3)
    transposed = jax.linear_transpose(lambda x: moved(major, minor, x)[2], values)(cotangent)
    for tangent in tangents:
        assert_equal(tangent, np.take_along_axis(cotangent, order, -1))
    for got in *cotangents, *transposed:
        assert_equal(got, np.take_along_axis(cotangent, np.argsort(order), -1))


def test_sort_ties_follow_jax(backend):
    ones, tangent = np.ones(3, np.float32), np.float32([0, 1, 2])
    flipped = jax.jvp(lambda x: jax_scan.sort(x, descending=True), (ones,), (tangent,))[1]
    stable = jax.jvp(lambda x: jax_scan.mergesort(x, descending=True), (ones,), (tangent,))[1]
    assert (flipped.tolist(), stable.tolist()) == ([2, 1, 0], [0, 1, 2])


def test_argsort_passes_gradients_by_indexing(backend):
    weights = np.float32([1, 2, 3])
    gradient = jax.grad(lambda x: x[jax_scan.argsort(x)] @ weights)(np.float32([5, 3, 4]))
    assert gradient.tolist() == [3, 1, 2]


def test_linear_transpose(backend):
    x, keys = np.float32([1, 2, 4]), np.array([2, 0, 1])
    assert jax.linear_transpose(jax_scan.cumsum, x)(x)[0].tolist() == [7, 6, 4]
    moved = jax.linear_transpose(lambda x: jax_scan.mergesort(keys, x)[1], x)(x)[0]
    assert moved.tolist() == [4, 1, 2]
