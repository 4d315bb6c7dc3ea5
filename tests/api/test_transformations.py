"""vmap, control flow, remat, meshes and symbolic shapes."""

import jax
import numpy as np
import pytest
import reference
from jax import lax
from reference import assert_equal

import jax_scan


def check_vmap(function, plain, arguments, in_axes):
    def member(i):
        pairs = zip(arguments, in_axes, strict=True)
        return plain(*(x if axis is None else x.take(i, axis) for x, axis in pairs))

    assert_equal(jax.vmap(function, in_axes)(*arguments), np.stack([member(i) for i in range(3)]))


def batched(rng, shape, axis, high):
    shape = shape if axis is None else (*shape[:axis], 3, *shape[axis:])
    return rng.integers(0, high, shape, np.int32)


@pytest.mark.parametrize(
    ("in_axes", "init_shape"),
    [
        ((0, 0, 0), (4,)),
        ((None, 1, None), (4,)),
        ((2, None, None), ()),
        ((0, 2, 1), (4,)),
        ((None, None, 0), ()),
        ((1, 1, 0), ()),
    ],
)
@pytest.mark.sampled
def test_vmap_of_scan(backend, rng, in_axes, init_shape):
    shapes = [(50, 4), (50, 4), init_shape]
    check_vmap(
        lambda keys, x, init: jax_scan.scan_by_key(keys, x, axis=0, init=init),
        lambda keys, x, init: reference.scan(x, axis=0, keys=keys, init=init),
        [batched(rng, *spec) for spec in zip(shapes, in_axes, (2, 99, 99), strict=True)],
        in_axes,
    )
    assert len(backend) <= 1  # one call serves the batch


@pytest.mark.parametrize("in_axes", [(None, 0, None), (1, None, None), (2, 0, 0), (None, None, 0)])
def test_vmap_of_recurrence(backend, rng, in_axes):
    shapes = [(20, 4), (20, 4), (20,)]
    check_vmap(
        lambda a, b, flags: jax_scan.linear_recurrence(a, b, axis=0, reset=flags == 0),
        lambda a, b, flags: reference.recurrence(a, b, axis=0, reset=flags[:, None] == 0),
        [batched(rng, *spec) for spec in zip(shapes, in_axes, (3, 9, 4), strict=True)],
        in_axes,
    )
    assert len(backend) <= 1


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobian_of_recurrence(backend, jacobian):
    a, b = np.float32([2, 3, 5]), np.float32([1, 10, 100])
    by_a, by_b = jacobian(jax_scan.linear_recurrence, (0, 1))(a, b)
    assert by_a.tolist() == [[0, 0, 0], [0, 1, 0], [0, 5, 13]]
    assert by_b.tolist() == [[1, 0, 0], [3, 1, 0], [15, 5, 1]]


@pytest.mark.parametrize("in_axes", [(0, 0), (2, None), (None, 1), (1, 2)])
def test_vmap_of_sort(backend, rng, in_axes):
    check_vmap(
        lambda keys, values: jax_scan.mergesort(keys, values, axis=0)[1],
        lambda keys, values: np.take_along_axis(values, reference.argsort(keys, 0), 0),
        [batched(rng, (50, 4), axis, 20) for axis in in_axes],
        in_axes,
    )
    assert len(backend) <= 1


def test_nested_vmap_of_grad(backend, rng):
    x = rng.integers(1, 3, (2, 5, 3)).astype(np.float32)
    gradient = jax.grad(lambda row: jax_scan.scan(jax_scan.sort(row), "mul")[-1])
    assert_equal(jax.vmap(jax.vmap(gradient, 1, 1))(x), x.prod(1, keepdims=True) / x)


def test_control_flow_and_remat(backend):
    @jax.checkpoint
    def step(x, flag):
        return lax.cond(flag, jax_scan.cumsum, jax_scan.sort, x), None

    def loss(x):
        return lax.scan(step, x, np.array([False, True, True]))[0][-1]

    value, gradient = jax.jit(jax.value_and_grad(loss))(np.float32([3, 1, 2]))
    assert (value, gradient.tolist()) == (10, [1, 3, 2])


def test_without_jit(backend):
    with jax.disable_jit():
        assert jax_scan.cumsum(jax_scan.argsort(np.array([3, 1, 2]))).tolist() == [1, 3, 3]
