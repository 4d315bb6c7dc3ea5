"""Scans with a function as the operator, under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from affine_maps import assert_all_equal, maps, mirrored
from comparators import keyless
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from lowered import kernel_names
from operator_checks import differences
from reference import assert_close, assert_equal

import jax_scan
from benchmarks.operators import STYLES


@pytest.mark.parametrize("in_axes", [(0, 0), (2, 2), (1, 0), (None, 2)], ids=str)
@pytest.mark.sampled
def test_vmap(without_native, rng, in_axes):
    a, b = maps(rng, (3, 70, 4))
    a = np.broadcast_to(a[:1], a.shape) if in_axes[0] is None else a
    given = [
        x[0] if at is None else np.moveaxis(x, 0, at) for x, at in zip((a, b), in_axes, strict=True)
    ]
    got = jax.vmap(lambda *xs: jax_scan.associative_scan(mirrored, xs), in_axes)(*given)
    assert_all_equal(got, reference.serial(mirrored, (a, b), 1))
    assert len(without_native) <= 1


def test_vmap_of_a_closed_over_value_and_of_resets(without_native, rng):
    x, weights = rng.integers(0, 2**32, 90, np.uint32), np.uint32([2, 4, 6])
    resets = rng.random((3, 90)) < 0.1

    def weighted(weight):
        return lambda p, q: (p[0] + q[0] + weight * p[0] * q[0],)

    (got,) = jax.vmap(lambda w, reset: jax_scan.scan((x,), weighted(w), reset=reset))(
        weights, resets
    )
    for row, w, reset in zip(got, weights, resets, strict=True):
        assert_equal(row, reference.serial(weighted(w), (x[:, None],), starts=reset)[0][:, 0])


def test_vmap_leaves_a_shared_gate_as_it_is(kernels, rng):
    a, b = np.float32(rng.random((50, 4))), np.float32(rng.random((3, 50, 4)))
    op = STYLES["S5"].operator(jnp)
    got = jax.jit(jax.vmap(lambda b: jax_scan.associative_scan(op, (a, b))[1]))(b)
    assert_close(got, reference.recurrence(a, b, axis=1))
    assert "Staged<float, false, true," in kernels[0].source


def inner_product(xs, ys):
    return sum(np.sum(np.asarray(x) * np.asarray(y)).real for x, y in zip(xs, ys, strict=True))


SMALL = ["S5 with resets", "LinOSS", "scalar Kalman", "diffusion"]


@pytest.mark.parametrize("name", [*SMALL, "DEER", "HMM filter"])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.sampled
def test_derivatives(kernels, x64, rng, name, reverse):
    style, n = STYLES[name], 70 if name in SMALL else 5
    xs, directions, cotangents = (list(style.inputs(rng, n)) for _ in range(3))
    if name == "S5 with resets":  # the operator is associative only for flags of 0 and 1
        directions[2] *= 0
    if name == "HMM filter":  # and this one for rows that sum to 1
        directions[0] -= directions[0].mean(-1, keepdims=True)

    def scan(*xs):
        return jax_scan.associative_scan(style.operator(jnp), list(xs), reverse)

    want = differences(
        lambda *xs: reference.serial(style.operator(np), xs, reverse=reverse), xs, directions
    )
    assert_close(
        jax.jit(scan)(*xs)[1], reference.serial(style.operator(np), xs, reverse=reverse)[1], 1e4
    )
    for got, own in zip(jax.jit(lambda: jax.jvp(scan, xs, directions)[1])(), want, strict=True):
        assert_close(got, own, 1e9)
    pulled = jax.jit(lambda: jax.vjp(scan, *xs)[1](cotangents))()
    assert inner_product(pulled, directions) == pytest.approx(inner_product(cotangents, want), 1e-6)
    assert "plain XLA" not in jax_scan.explain(lambda *xs: jax.vjp(scan, *xs)[1](cotangents), *xs)
    assert "scan_backward_pass" in kernel_names(kernels)


def _decay(rate):
    return lambda p, q: (p[0] + q[0], p[1] * jnp.exp(-rate * q[0]) + q[1])


def test_second_derivatives_of_everything(without_native, x64, rng):
    reset = np.arange(7) == 4

    def scans(times, x, rate, start, matrices):
        options = {"axis": 0, "reset": reset, "init": (0, start)}
        decayed = jax_scan.scan((times, x), _decay(rate), **options)[1]
        products = jax_scan.scan(matrices, jnp.matmul, axis=0, reset=reset, reverse=True)
        return decayed, products

    shapes = (7, 1), (7, 3), (1, 3), (3,), (7, 2, 2)
    arguments = [jnp.asarray(rng.random(shape)) for shape in shapes]
    check_grads(jax.jit(scans), arguments, 2, modes=["rev"])


def test_a_nan_stays_in_its_run(without_native, rng):
    x, reset = np.float32(rng.random((9, 2, 2))), np.arange(9) % 3 == 0
    x[4] = np.nan

    def total(x, op):
        return jax_scan.scan(x, op, axis=0, reset=reset).sum()

    for op in jnp.matmul, lambda a, b: a + b + a * b:
        _, gradient = jax.jit(jax.value_and_grad(total), static_argnums=1)(x, op)
        assert np.isnan(gradient).reshape(3, -1).any(1).tolist() == [False, True, False]


def test_custom_derivatives_are_kept(without_native):
    @jax.custom_jvp
    def doubling(x):
        return x

    @jax.custom_vjp
    def negating(x):
        return x

    doubling.defjvps(lambda t, *_: 2 * t)
    negating.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    for wrap, want in (doubling, 2), (negating, -1), (lax.stop_gradient, 0):

        def last(x, wrap=wrap):
            return jax_scan.associative_scan(lambda a, b: a + wrap(b), x)[1]

        assert last(jnp.ones(2)) == 2
        assert jax.grad(last)(jnp.ones(2)).tolist() == [1, want]


def test_a_custom_derivative_may_couple_more_than_its_function(without_native, rng):
    @jax.custom_jvp
    def surrogate(hard, soft):
        return hard

    @jax.custom_jvp
    def centring(x):
        return x

    surrogate.defjvps(None, lambda t, *_: t)
    centring.defjvps(lambda t, *_: t - t.mean(-1, keepdims=True))
    x, weights = np.float32(rng.random((2, 2, 3)))

    def through_surrogate(t):
        return jax_scan.associative_scan(
            lambda a, b: a + surrogate(b, t * jnp.ones_like(b)), x
        ).sum()

    def through_centring(x):
        return (jax_scan.associative_scan(lambda a, b: centring(a) + b, x)[1] * weights[1]).sum()

    assert jax.grad(through_surrogate)(1.0) == 3
    assert_close(
        jax.grad(through_centring)(x), np.stack([weights[1] - weights[1].mean(), weights[1]])
    )

    assert_equal(jax_scan.associative_scan(lambda a, b: centring(a) + b, x), x.cumsum(0))


def test_discarded_applications_leave_no_nan(without_native):
    """The operator has no derivative at (0, 0), where it would meet itself or the init."""
    reset = np.array([False, False, True, False])

    def total(x, init):
        return jax_scan.scan(x, lambda a, b: jnp.sqrt(a * a + b * b), reset=reset, init=init).sum()

    assert_close(jax.grad(total)(jnp.array([3.0, 4, 0, 1]), None), np.array([1.6, 0.8, 1, 1]))
    assert_close(jax.grad(total)(jnp.array([1.0, 0, 3, 4]), 0.0), np.array([2, 0, 1.6, 0.8]))


@pytest.mark.emulated
@pytest.mark.launches_nothing
def test_an_explicit_mesh_may_split_a_coupled_axis(kernels, rng):
    x, spec = rng.integers(0, 3, (5, 4, 4), np.int32), P(None, None, "columns")
    with jax.set_mesh(Mesh(jax.devices("cpu"), "columns", axis_types=(AxisType.Explicit,))):
        product = functools.partial(jnp.einsum, "tij,tjk->tik", out_sharding=spec)
        got = jax.jit(lambda x: jax_scan.associative_scan(product, x))(jax.device_put(x, spec))
    assert_equal(got, reference.serial(lambda p, q: (p[0] @ q[0],), (x,))[0])


def test_a_linear_operator_transposes(without_native):
    filled = np.array([True, False, False, True, False])

    def fill(x):
        return jax_scan.associative_scan(
            lambda p, q: (p[0] | q[0], jnp.where(q[0], q[1], p[1])), (filled, x)
        )[1]

    (got,) = jax.linear_transpose(fill, jnp.ones(5))(jnp.arange(5.0))
    assert got.tolist() == [3, 0, 0, 7, 0]


def test_an_exclusive_recurrence_in_disguise_transposes(without_native):
    def states(b):
        options = {"init": (1, 0), "exclusive": True}
        return jax_scan.scan((jnp.full(3, 2.0), b), STYLES["Mamba"].operator(jnp), **options)[1]

    assert states(jnp.ones(3)).tolist() == [0, 1, 3]
    assert jax.linear_transpose(states, jnp.ones(3))(jnp.ones(3))[0].tolist() == [3, 1, 0]


def test_remat_and_control_flow(without_native, rng):
    x = np.float32(rng.random((2, 9, 2, 2)))

    def total(scan, x):
        body = jax.checkpoint(lambda c, x: (c + scan(jnp.matmul, x).sum(), None))
        with jax.default_matmul_precision("highest"):
            return lax.scan(body, 0.0, x)[0]

    got, want = (
        jax.jit(jax.value_and_grad(total, 1), static_argnums=0)(lib.associative_scan, x)[1]
        for lib in (jax_scan, lax)
    )
    assert_close(got, want)


def test_symbolic_sizes(kernels, rng):

    def all_three(a, b):
        light, heavy = (
            jax_scan.scan((a, b), op, axis=1)[1] for op in (mirrored, jax_scan.heavy(mirrored))
        )
        return light, heavy, jax_scan.mergesort(a, axis=1, less=keyless(jnp.greater))

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("outer, n, inner"), np.uint32)
    exported = jax.export.export(jax.jit(all_three), disabled_checks=jax_scan.export_checks())(
        spec, spec
    )
    for shape in (1, 1, 1), (2, 300, 3), (1, 70, 40):
        a, b = maps(rng, shape)
        want = reference.serial(mirrored, (a, b), 1)[1]
        assert_all_equal(exported.call(a, b), (want, want, np.sort(a, 1)[:, ::-1]))
    assert kernel_names(kernels)[:2] == ["scan_tuples", "scan_tree"]


def test_no_tracer_leaks(without_native):
    with jax.checking_leaks():
        got = jax.jit(lambda w: jax_scan.scan(jnp.ones(3), lambda a, b: a + b + w * a * b))(1.0)
    assert got.tolist() == [1, 3, 7]
