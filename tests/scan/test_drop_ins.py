"""The cumulative functions take and give what JAX's do."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import lax
from reference import assert_close, assert_equal

import jax_scan

FOLLOWED = [
    *((jax_scan, jnp, name) for name in ("cumsum", "cumprod", "cumulative_sum", "cumulative_prod")),
    *((jax_scan, jnp, name) for name in ("nonzero", "flatnonzero", "argwhere", "searchsorted")),
    *((jax_scan, lax, name) for name in ("cummax", "cummin", "cumlogsumexp", "top_k")),
    *((jax_scan.lax, lax, name) for name in jax_scan.lax.__all__),
]


def assert_follows(got, want):
    assert_equal(got, want)
    assert got.weak_type == want.weak_type


@pytest.mark.parametrize(("ours", "theirs", "name"), FOLLOWED)
def test_signatures(ours, theirs, name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in found]

    known = parameters(theirs)  # older JAX lacks the last of top_k's
    assert parameters(ours)[: len(known) if name == "top_k" else None] == known


@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
@pytest.mark.parametrize(
    ("x", "options"),
    [
        (np.array([100, 100], np.int8), {}),
        (np.array([True, True, False]), {}),
        (np.array([1.6, 2.6], np.float32), {"dtype": int}),
        (np.array([2, -2, 0, 1]), {"dtype": bool}),
        (np.arange(1.0, 7).reshape(2, 3), {}),
        (np.arange(6).reshape(2, 3), {"axis": -2}),
        (2.5, {}),
    ],
)
@pytest.mark.sampled
def test_numpy_style(backend, name, x, options):
    assert_follows(getattr(jax_scan, name)(x, **options), getattr(jnp, name)(x, **options))


@pytest.mark.parametrize("name", ["cumulative_sum", "cumulative_prod"])
@pytest.mark.parametrize(
    ("x", "options"),
    [
        (np.array([100, 100], np.int8), {}),
        (np.array([200, 200], np.uint8), {"include_initial": True}),
        (np.array([True, True, False]), {}),
        (np.array([300, 300], np.int32), {"dtype": np.int8}),
        (np.arange(1, 7, dtype=np.float16).reshape(2, 3), {"axis": -1, "include_initial": True}),
    ],
)
@pytest.mark.sampled
def test_array_api_style(backend, name, x, options):
    assert_follows(getattr(jax_scan, name)(x, **options), getattr(jnp, name)(x, **options))


def test_sums_widen_to_64_bits_under_x64(backend, x64):
    x = np.full(2, 2**31 - 1, np.int32)
    assert_equal(jax_scan.cumulative_sum(x), np.cumsum(x, dtype=np.int64))


@pytest.mark.launches_nothing
def test_the_initial_value_of_nothing(backend):
    empty = np.zeros(0, np.float32)
    assert_equal(jax_scan.cumulative_prod(empty, include_initial=True), np.float32([1]))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("cumsum", "add"),
        ("cumprod", "mul"),
        ("cummax", "max"),
        ("cummin", "min"),
        ("cumlogsumexp", "logaddexp"),
    ],
)
@pytest.mark.sampled
def test_lax_style(backend, rng, name, op, reverse):
    x = reference.scan_input(rng, (40, 3), "float32", op)
    function = getattr(jax_scan.lax, name)
    assert_close(function(x, reverse=reverse), reference.scan(x, op, axis=0, reverse=reverse), 4)
    for like in x, jnp.full(3, 2.0):
        got, want = jax.eval_shape(function, like), jax.eval_shape(getattr(lax, name), like)
        assert (got.dtype, got.weak_type) == (want.dtype, want.weak_type)


def test_a_weak_input_has_a_gradient(backend):
    assert jax.grad(lambda x: jax_scan.lax.cumprod(jnp.full(3, x)).sum())(2.0) == 1 + 4 + 12


def test_what_lax_refuses_without_need(backend):
    flags = np.array([[False, True, False]])
    assert jax_scan.cummax(flags, -1).tolist() == [[False, True, True]]
    assert_close(jax_scan.cumlogsumexp(np.zeros(3, np.int8)), np.log([1, 2, 3]), 2)
    narrow = jax_scan.cumlogsumexp(np.zeros(3, jnp.float8_e4m3fn))
    assert_equal(narrow, np.log([1, 2, 3]).astype(narrow.dtype))


def test_logaddexp_is_accurate_at_every_gap(kernels):
    pairs = np.stack([np.zeros(4000), -np.linspace(0, 20, 4000)]).astype(np.float32)
    got, want = jax_scan.cumlogsumexp(pairs)[1], np.logaddexp(*pairs.astype(np.float64))
    np.testing.assert_allclose(got, want, rtol=2e-6, atol=0)
    np.testing.assert_allclose(got, want, rtol=0, atol=2.0**-23)
