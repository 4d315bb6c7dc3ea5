"""nonzero, flatnonzero and argwhere."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import assert_equal

import jax_scan

MATRIX = np.int32([[0, 5, 0], [7, 0, 9]])


def check_rows(x, size, fill=-1):
    got = jax.vmap(functools.partial(jax_scan.argwhere, size=size, fill_value=fill))(x)
    want = np.stack([reference.argwhere(row, size, fill) for row in x])
    assert_equal(got, want.astype(jnp.result_type(int)))


@pytest.mark.parametrize("n", [1, 33, 4095, 4096, 4097, 100001])
@pytest.mark.sampled
def test_lengths_densities_and_sizes(kernels, rng, n):
    """Each row's results lie just after the last's, so one written past `size` would show."""
    x = rng.random((5, n)) < np.array([[0.3], [0], [1], [0.001], [0.97]])
    for size in max(n // 3, 1), n, n + 5000:
        check_rows(x, size)


@pytest.mark.parametrize(
    "dtype", ["int8", "bfloat16", "float32", "uint64", "complex128", "float8_e4m3fn", "int4"]
)
@pytest.mark.sampled
def test_dtypes(backend, x64, rng, dtype):
    x = reference.sort_input(rng, (3, 1501), dtype)  # NaNs count, and -0 does not
    x[rng.random(x.shape) < 0.5] = 0
    check_rows(x, 800)


def test_subnormals_are_not_zero(backend):
    assert jax_scan.flatnonzero(np.float32([0, 1e-45, -0.0, -1e-45])).tolist() == [1, 3]


def test_several_axes(backend, rng):
    x = rng.random((2, 7, 1, 900)) < 0.4
    check_rows(x, 3000, fill=7)
    for got, want in zip(jax_scan.nonzero(x), np.nonzero(x), strict=True):
        assert_equal(got, want.astype(np.int32))


@pytest.mark.parametrize("name", ["nonzero", "flatnonzero", "argwhere"])
@pytest.mark.sampled
def test_it_gives_what_jax_does(backend, name):
    fills = [None, -2, 0.5, np.int8(3), True, jnp.float16(2)]
    fills += [(1, 2), (1.5, 2.5)] * (name == "nonzero")
    for options in {}, {"size": 2}, *({"size": 5, "fill_value": fill} for fill in fills):
        got, want = (getattr(module, name)(MATRIX, **options) for module in (jax_scan, jnp))
        jax.tree.map(assert_equal, got, want)
        assert not any(y.weak_type for y in jax.tree.leaves(got))


def test_a_fill_promotes_every_axis(backend):
    got = jax_scan.nonzero(MATRIX, size=4, fill_value=(-1, 0.5))
    jax.tree.map(assert_equal, got, (np.float32([0, 1, 1, -1]), np.float32([1, 0, 2, 0.5])))
    if jax.__version_info__ >= (0, 12):
        want = jnp.nonzero(MATRIX, size=4, fill_value=(-1, 0.5))
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)


def test_a_scalar(backend):
    assert [jax_scan.argwhere(x).shape for x in (3, 0.0)] == [(1, 0), (0, 0)]
    assert jax_scan.flatnonzero(3).tolist() == [0]


@pytest.mark.launches_nothing
def test_nothing_to_list(backend):
    assert jax_scan.argwhere(MATRIX * 0).shape == (0, 2)
    assert jax_scan.flatnonzero(MATRIX, size=0).shape == (0,)
    assert jax_scan.argwhere(MATRIX[:0], size=1, fill_value=4).tolist() == [[4, 4]]


def test_transformations(backend, rng):
    x = np.float32(rng.random((3, 4, 5)) < 0.5)
    fills = np.int32([5, 6, 7, 8])
    listed = jax.jit(jax.vmap(lambda x, f: jax_scan.argwhere(x, size=9, fill_value=f), (1, 0)))
    want = [reference.argwhere(x[:, i], 9, fills[i]) for i in range(4)]
    assert_equal(listed(x, fills), np.int32(want))

    def first_two(x):
        return x[jax_scan.nonzero(x, size=2)].sum()

    assert jax.grad(first_two)(jnp.float32([0, 2, 3, 4])).tolist() == [0, 1, 1, 0]


def test_one_plan_serves_any_size(kernels, rng):
    function = jax.jit(jax.vmap(lambda x: jax_scan.argwhere(x, size=x.shape[0] + 1)))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, a, b"), bool)
    exported = jax.export.export(function, disabled_checks=jax_scan.export_checks())(spec)
    for shape in (1, 1, 1), (3, 7000, 3):
        x = rng.random(shape) < 0.3
        want = [reference.argwhere(row, shape[1] + 1) for row in x]
        assert_equal(exported.call(x), np.int32(want))
    assert len(kernels) == 1
