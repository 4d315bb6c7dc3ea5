"""A fused scan is as repeatable, monotone and finite as a lone one, and rounds where it is told."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from floats import assert_monotone, weights
from reference import assert_close, assert_equal, assert_same_bits

import jax_scan
from jax_scan import accelerate

SHAPES = [(2, 9001, 1), (40, 300, 1), (1, 901, 40)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.sampled
def test_a_sum_of_products_is_monotone_and_repeats(kernels, rng, shape):
    """A product that fused into the sum in one pass of the kernel alone would break this."""
    x, y = weights(rng, shape), np.float32(rng.random(shape) + 0.5)
    run = jax.jit(accelerate(lambda x, y: jnp.cumsum(x * y * jnp.exp(y), 1)))
    first = run(x, y)
    assert_monotone(first, x, 1)
    assert_same_bits(run(x, y), first)
    assert_close(first, np.cumsum(x * y * np.exp(np.float64(y)), 1), roundings=8)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.sampled
def test_gradients_of_shared_values_repeat(kernels, rng, shape):
    def loss(rates, x):
        return jnp.sin(jax_scan.linear_recurrence(jax.nn.sigmoid(rates), x, axis=1)).sum()

    arrays = [np.float32(rng.normal(size=own)) for own in ((1, 1, shape[2]), shape)]
    run = jax.jit(jax.value_and_grad(accelerate(loss), (0, 1)))
    jax.tree.map(assert_same_bits, run(*arrays), run(*arrays))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.sampled
def test_it_stays_finite_where_a_loop_does(kernels, shape):
    """The gates' product overflows, and meets only zeros."""
    a, b = np.full(shape, 500, np.float32), np.ones(shape, np.float32)
    b[:, -5:] = 2

    def program(a, b, solve):
        h = solve(2 * a, b - 1, axis=1)
        return h + b, h.max(1)

    got = accelerate(program)(a, b, jax_scan.linear_recurrence)
    jax.tree.map(assert_close, got, program(a, b, reference.recurrence))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
@pytest.mark.sampled
def test_narrow_floats_round_at_each_operation(kernels, rng, shape, dtype):
    """Every item is a multiple of 2 ** -10, so float32 holds the sums exactly."""
    x, y = rng.uniform(1, 1.25, (2, *shape)).astype(dtype)

    def program(x, y):
        sums = (x * y * y).astype("float32").cumsum(1).astype(dtype)
        return (sums * y - sums).astype("float32")

    assert_equal(accelerate(program)(jnp.asarray(x), jnp.asarray(y)), program(x, y))
    assert len(kernels) == 1


def test_the_result_of_a_narrow_scan_is_rounded_before_its_use(kernels, rng):
    x = rng.integers(0, 9, (3, 700)).astype("bfloat16")
    got = accelerate(lambda x: jnp.cumsum(x, 1).astype("float32") + 1)(x)
    assert_equal(got, np.float32(reference.scan(x)) + 1)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.sampled
def test_a_maximum_equals_the_item_that_it_came_from(kernels, rng, shape):
    """XLA's tanh rounds otherwise than a kernel's, so neither may repeat the other's."""
    x, y = np.float32(rng.uniform(-1, 1, (2, *shape)))
    wanted = np.tanh(np.float64(x)) / 3 + y
    are_records = wanted == np.maximum.accumulate(wanted, 1)

    def peaks(x, y):
        items = jnp.tanh(x) / 3 + y
        return items, jax.lax.cummax(items, 1)

    def records(x, y):
        return jnp.equal(*jax.lax.optimization_barrier(peaks(x, y)))

    def total(x, y):
        return peaks(x, y)[1].sum()

    assert_equal(accelerate(records)(x, y), are_records)
    for gradient in jax.grad(accelerate(total), 1), accelerate(jax.grad(total, 1)):
        got = jax.jit(gradient)(x, y)
        assert_equal(got > 0, are_records)
        assert (got.sum(1) == shape[1]).all()


PICKS = {
    "slice": lambda p: p[:, :1],
    "gather": lambda p: jnp.take_along_axis(p, np.ones((64, 1), int), 1),
    "top_k": lambda p: jax.lax.top_k(p, 1)[0],
    "loop": lambda p: jax.lax.while_loop(lambda q: q[0, 0] > 9, jnp.sin, p)[:, 7:8],
}


@pytest.mark.parametrize("name", PICKS)
def test_an_item_that_xla_picks_equals_the_kernels(kernels, rng, name):
    def matches(x):
        p = jnp.tanh(x.astype("float32"))
        return jnp.cumsum(p == PICKS[name](p), 1)

    assert accelerate(matches)(rng.normal(size=(64, 90)).astype("bfloat16"))[:, -1].all()


def test_counts_agree_with_their_offsets(kernels, rng):
    def counts(x):
        n = jnp.floor(jnp.exp(x.astype("float32")) * 1e5).astype(int)
        return n, jnp.cumsum(n, 1)

    n, ends = accelerate(counts)(rng.normal(size=(64, 500)).astype("bfloat16"))
    assert_equal(ends, np.cumsum(n, 1, n.dtype))


def test_a_discarded_nan_stays_out_of_the_gradient(kernels, rng):
    x = np.float32(rng.uniform(0.5, 1, (2, 80)))
    x[:, 60] = np.nan

    def loss(b, a):
        return (2 * jax_scan.linear_recurrence(a * a, b * 3))[:, :50].sum()

    cotangent = np.broadcast_to(np.arange(80) < 50, x.shape) * 2.0
    _, want = reference.recurrence_vjp(*[np.float64(np.nan_to_num(x * x))] * 2, cotangent)
    assert_close(jax.grad(accelerate(loss))(x, x), 3 * want)
