"""top_p, by each method."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from lowered import kernel_names
from orders import patterns
from reference import assert_equal, assert_same_bits
from statistics_reference import assert_nucleus

import jax_scan

LENGTHS = {7: "network", 100: "block", 509: "block", 3001: "find_peaks"}


def test_how_many_stay(backend):
    logits = jnp.log(np.float32([0.125, 0.5, 0.25, 0.0625, 0.0625, 0]))
    kept = jax.vmap(lambda p: jax_scan.top_p(logits, p))(np.float32([0.1, 0.6, 0.9, 0, -1, 1]))
    assert jnp.isfinite(kept).sum(1).tolist() == [1, 2, 5, 1, 1, 5]


@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize("p", [0.0, 0.3, 0.95])
def test_patterns(kernels, rng, n, p):
    wide = rng.normal(size=(3, n)) * [[0.001], [3], [1e4]] + [[50], [0], [0]]
    logits = np.float32([*patterns(rng, n), *wide, np.where(wide[1] < 2, -np.inf, wide[1])])
    assert_nucleus(jax_scan.top_p(logits, p), logits, p)
    assert f"top_p_{LENGTHS[n]}_float32" in kernel_names(kernels)


@pytest.mark.parametrize("n", [6, 200, 3002])
@pytest.mark.parametrize("dtype", reference.FLOATS)
@pytest.mark.sampled
def test_a_p_for_each_row(backend, x64, rng, n, dtype):
    logits, p = (2 * rng.normal(size=(2, n, 3))).astype(dtype), rng.random((2, 3), np.float32)
    assert_nucleus(jax_scan.top_p(logits, p, axis=1), logits, p[:, None], 1)


@pytest.mark.parametrize("n", [1, 40, 1000])
def test_awkward_rows(backend, n):
    inf, nan = np.inf, np.nan
    rows = [
        [0, -0.0, -9],
        [1, -nan, 2],
        [inf, 3, inf],
        [-inf, -inf, -inf],
        [0, -200, -300],
        [2, 1, 0],
    ]
    want = [[0, -0.0, -inf], rows[1], [inf, -inf, inf], *rows[3:]]
    p = np.float32([0.1, 0.1, 0.9, 0.5, 1, nan])
    assert_same_bits(jax_scan.top_p(np.tile(np.float32(rows), n), p), np.tile(np.float32(want), n))


def test_many_small_masses_count(tuned):
    logits = np.float32([0, -11.9, *[-12] * 99998])
    share = 1 / np.exp(np.float64(logits)).sum()
    for p, count in (share - 1e-6, 1), (share + 1e-6, 2):
        assert jnp.isfinite(jax_scan.top_p(logits, p)).sum() == count


def test_integers_become_floats(backend):
    assert_equal(jax_scan.top_p(np.int32([1, 9, 2]), 0.5), np.float32([-np.inf, 9, -np.inf]))


def test_the_gradient_passes_through_what_stays(backend):
    _, pull = jax.vjp(jax_scan.top_p, np.float32([1, 3, 2.5, 0]), np.float32(0.7))
    assert [y.tolist() for y in pull(np.float32([1, 2, 3, 4]))] == [[0, 2, 3, 0], 0]


@pytest.mark.launches_nothing
def test_an_empty_array(backend):
    assert jax_scan.top_p(np.ones((2, 0), np.float32), 0.5).shape == (2, 0)
