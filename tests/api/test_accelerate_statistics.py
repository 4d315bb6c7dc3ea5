"""`accelerate` replaces JAX's quantiles, `unique` and segment reductions, where that is faster."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lowered import kernel_names
from reference import assert_close, assert_equal

from jax_scan import accelerate, explain

X = np.random.default_rng(0).permutation(600).reshape(300, 2).astype(np.float32)
IDS = np.arange(300, dtype=np.int32) // 40


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (lambda x: jnp.median(x, 0), "kth_block"),
        (lambda x: jnp.nanmedian(a=x, axis=0, keepdims=True), "kth_block"),
        (lambda x: jnp.percentile(x, np.int32([10, 90])), "kth_finish"),
        (lambda x: jnp.nanquantile(x, 0.3, 1, method="nearest"), "kth_network"),
        (lambda x: jnp.unique(x, size=60, fill_value=0), "nonzero"),
        (lambda x: jax.ops.segment_sum(x, IDS, 9, indices_are_sorted=True), "segment_reduce_add"),
        (lambda x: jax.ops.segment_max(x, IDS, 8, True), "segment_reduce_max"),
    ],
)
def test_values_and_gradients(kernels, function, kernel):
    def gradient(f):
        return jax.grad(lambda x: (f(x) ** 2).sum())(X)

    assert_close(accelerate(function)(X), function(X), 4)
    assert any(name.startswith(kernel) for name in kernel_names(kernels))
    assert_close(gradient(accelerate(function)), gradient(function))


def test_several_results_stay_a_tuple(backend):
    got, want = (f(X // 9, True, True, True, size=9) for f in (accelerate(jnp.unique), jnp.unique))
    jax.tree.map(assert_equal, got, want)


def test_a_partition_keeps_the_order_that_jax_gives(kernels):
    for function in jnp.partition, jnp.argpartition:
        assert_equal(accelerate(function)(X, 9, 0), function(X, 9, 0))


def test_weights_keep_to_a_sort(native):
    options = {"method": "inverted_cdf", "weights": X + 1}
    assert_equal(accelerate(jnp.percentile)(X, 30, **options), jnp.percentile(X, 30, **options))


@pytest.mark.launches_nothing
@pytest.mark.parametrize(
    ("name", "is_sorted", "reason"),
    [
        ("segment_sum", True, "scatter is as fast for its shape"),
        ("segment_min", False, "a sort of its ids may take longer"),
        ("segment_prod", True, "accelerate leaves products"),
    ],
)
def test_what_stays_with_jax(tuned, name, is_sorted, reason):
    def function(x):
        return getattr(jax.ops, name)(x, IDS, 9, is_sorted)

    plain, fast = (jax.jit(f).lower(X).as_text() for f in (function, accelerate(function)))
    assert plain == fast
    report = explain(accelerate(function), X)
    assert f"JAX's own {name} of" in report
    assert reason in report
    assert f"call jax_scan.{name}" in explain(function, X)


@pytest.mark.launches_nothing
def test_errors_are_those_of_jax(kernels):
    with pytest.raises(ValueError, match="method can only be"):
        accelerate(jnp.quantile)(X, 0.5, method="guess")
    with pytest.raises(jax.errors.ConcretizationTypeError):
        jax.jit(accelerate(jnp.unique))(X)
