"""Bad arguments raise while tracing, and name the argument and its value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_scan import (
    accelerate,
    argsort,
    cummax,
    cumsum,
    cumulative_sum,
    lax,
    lexsort,
    linear_recurrence,
    median,
    mergesort,
    nonzero,
    partition,
    percentile,
    quantile,
    scan,
    scan_by_key,
    searchsorted,
    segment_sum,
    sort,
    sort_key_val,
    top_k,
    top_p,
    unique,
)

X = np.ones((2, 3), np.float32)
BYTES = np.ones(200, np.int8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cumsum([1, 2]), TypeError, r"a must be an array.*\[1, 2\].*jnp.asarray"),
        (lambda: cumsum(X, 2), ValueError, r"axis=2 .* \(2, 3\).* -2 to 1"),
        (lambda: cumsum(X, 1.0), TypeError, "axis=1.0 is not an integer"),
        (lambda: cumsum(X, out=X), NotImplementedError, "omit the argument out"),
        (lambda: cumsum(X, dtype="text"), TypeError, "dtype='text'"),
        (lambda: cumsum(np.array(["a"])), TypeError, "a has dtype <U1"),
        (lambda: scan(1.0), ValueError, "give the array an axis"),
        (lambda: scan(X, axis=None), TypeError, "axis=None"),
        (lambda: scan(X, "sum"), ValueError, "op='sum'.*'add'"),
        (lambda: scan(X, axis_name="t"), ValueError, "axis_name='t' is not an axis of an"),
        (lambda: linear_recurrence(X, X, axis_name={}), ValueError, "axis_name={}"),
        (lambda: accelerate(X), TypeError, "not callable"),
        (lambda: scan(X, None), TypeError, "op=None"),
        (lambda: scan(X, "xor"), TypeError, "op='xor' needs .*float32"),
        (lambda: scan(BYTES, "logaddexp"), TypeError, "op='logaddexp' needs .*int8"),
        (lambda: scan(X, init=np.ones(3)), ValueError, r"init has shape \(3,\).*\(2,\)"),
        (lambda: scan(X, init=np.ones((2, 1))), ValueError, r"init has shape \(2, 1\)"),
        (lambda: scan(X, init=[0, 0]), TypeError, "init must be an array"),
        (lambda: scan(BYTES, init=300), ValueError, "init=300 does not fit in int8"),
        (lambda: scan(X, reverse="no"), TypeError, "reverse='no' is not a bool"),
        (lambda: jax.jit(scan)(X, exclusive=True), TypeError, "exclusive=.*static"),
        (lambda: scan(jax.random.split(jax.random.key(0))), TypeError, "x has dtype key"),
        (lambda: scan_by_key(np.ones(2), X), ValueError, r"keys has shape \(2,\).*length 3"),
        (lambda: scan_by_key(np.ones((3, 3)), X), ValueError, r"keys has shape \(3, 3\)"),
        (lambda: scan_by_key(None, X), TypeError, "keys must be an array"),
        (lambda: scan_by_key((), X), ValueError, r"keys=\(\) is empty"),
        (lambda: scan_by_key((X, X.T), X), ValueError, r"keys\[1\] has shape \(3, 2\)"),
        (lambda: scan(X, reset=X), TypeError, "reset has dtype float32"),
        (lambda: scan(X, reset=np.ones(2, bool)), ValueError, r"reset has shape \(2,\)"),
        (lambda: scan([1, 2]), TypeError, r"x\[0\] is a scalar.*jnp.asarray"),
        (lambda: scan(None), TypeError, "x=None holds no array"),
        (lambda: scan({"a": X, "b": "text"}), TypeError, r"x\['b'\] must be an array"),
        (lambda: scan((X, X.T)), ValueError, r"lengths along axis -1 .*'x\[1\]': 2"),
        (lambda: scan((X, X), init=(0, 0, 0)), TypeError, "pytree like x"),
        (lambda: scan((X, X), init=(0, X)), ValueError, r"init\[1\] has shape \(2, 3\)"),
        (lambda: linear_recurrence(X.T, X), ValueError, r"a has shape \(3, 2\) and b .*\(2, 3\)"),
        (lambda: linear_recurrence(1.0, 2.0), ValueError, "give the array an axis"),
        (lambda: linear_recurrence(X > 0, X > 0), TypeError, "dtype bool"),
        (lambda: linear_recurrence(X, X, init=X), ValueError, r"init has shape \(2, 3\)"),
        (lambda: linear_recurrence([1], X), TypeError, "a must be an array"),
        (lambda: cumulative_sum(X), ValueError, r"x has shape \(2, 3\); pass an axis"),
        (lambda: cumulative_sum(1.0), ValueError, "give the array an axis"),
        (lambda: cummax(X, 2), ValueError, "axis=2"),
        (lambda: lax.cumsum(X > 0), TypeError, "operand has dtype bool"),
        (lambda: sort(1.0), ValueError, "give the array an axis"),
        (lambda: sort(X, kind="stable"), TypeError, "kind='stable'"),
        (lambda: argsort(X, order="name"), TypeError, "order='name'"),
        (lambda: argsort(X, -3), ValueError, "axis=-3"),
        (lambda: argsort(BYTES, dtype=np.int8), ValueError, "dtype=int8 cannot hold .* 200"),
        (lambda: argsort(np.ones(300), dtype=jnp.bfloat16), ValueError, "bfloat16 cannot hold"),
        (lambda: argsort(X, dtype=bool), TypeError, "dtype=bool"),
        (lambda: mergesort(X, {"v": X.T}), ValueError, r"values\['v'\] has shape \(3, 2\)"),
        (lambda: mergesort(X, "text"), TypeError, "values must be an array"),
        (lambda: mergesort(()), TypeError, "no keys"),
        (lambda: mergesort((X, X.T)), ValueError, r"keys have shapes \[\(2, 3\), \(3, 2\)\]"),
        (lambda: mergesort((X, X), descending=[True]), ValueError, "for 1 keys, but there are 2"),
        (lambda: lexsort([]), TypeError, "no keys"),
        (lambda: lexsort(3), TypeError, "keys=3 is not a sequence"),
        (lambda: lexsort([[1, 2]]), TypeError, "keys must be an array"),
        (lambda: lexsort([X, X.T]), ValueError, "arrays of one shape"),
        (lambda: lax.sort(()), TypeError, "no keys"),
        (lambda: lax.sort(X, num_keys=2), ValueError, "num_keys=2"),
        (lambda: lax.sort((X, X), num_keys=0), ValueError, "num_keys=0"),
        (lambda: sort_key_val(X, X.T), TypeError, "arrays of one shape"),
        (lambda: sort_key_val(X, X, 2), ValueError, "axis=2"),
        (lambda: top_k(X, 4), ValueError, "k=4 .* length, 3"),
        (lambda: top_k(X, -1), ValueError, "k=-1"),
        (lambda: top_k(X, 1.5), TypeError, "k=1.5 is not an integer"),
        (lambda: top_k(X, 1, axis=2), ValueError, "axis=2"),
        (lambda: top_k(1.0, 1), ValueError, "give the array an axis"),
        (lambda: top_k(X * 1j, 1), ValueError, "complex numbers have no order"),
        (lambda: top_k(jnp.ones(2**31 + 1, bool), 1), ValueError, "int32 indices"),
        (lambda: nonzero(1), ValueError, "atleast_1d"),
        (lambda: nonzero([1], size=1), TypeError, "a must be an array"),
        (lambda: nonzero(jnp.ones(3)), jax.errors.ConcretizationTypeError, "pass a static size"),
        (lambda: nonzero(X, size=-1), TypeError, "size=-1"),
        (lambda: nonzero(X, size=1.5), TypeError, "size=1.5 is not an integer"),
        (lambda: nonzero(X, size=1, fill_value=(1,)), ValueError, "one for each axis"),
        (lambda: nonzero(X, size=1, fill_value=X), ValueError, "pass a scalar"),
        (lambda: nonzero(X, size=1, fill_value="a"), TypeError, "fill_value must be an array"),
        (lambda: nonzero(jnp.ones(2**31 + 1, bool), size=1), ValueError, "x64"),
        (lambda: searchsorted(X, 1), ValueError, r"a has shape \(2, 3\)"),
        (lambda: searchsorted(BYTES, [1]), TypeError, "v must be an array"),
        (lambda: searchsorted(BYTES, 1, "up"), ValueError, "side='up'"),
        (lambda: searchsorted(BYTES, 1, method="guess"), ValueError, "method='guess'"),
        (lambda: searchsorted(BYTES, 1, sorter=X[0]), TypeError, "sorter has dtype float32"),
        (lambda: searchsorted(BYTES, 1, sorter=BYTES[None]), ValueError, "sorter has shape"),
        (lambda: searchsorted(jnp.ones(2**31, bool), True), ValueError, "x64"),
        (lambda: median(X, (0, -2)), ValueError, "repeated axis"),
        (lambda: median(X[:0]), ValueError, "non-empty"),
        (lambda: median(X * 1j), ValueError, "complex numbers have no order"),
        (lambda: median(X, overwrite_input=True), ValueError, "omit out and overwrite_input"),
        (lambda: quantile(X[:0], 0.5), TypeError, "non-empty"),
        (lambda: quantile(X, 1), TypeError, "q has dtype int32"),
        (lambda: quantile(X, [0.5]), TypeError, "q must be an array"),
        (lambda: percentile(X, X), ValueError, r"q has shape \(2, 3\)"),
        (lambda: quantile(X, 0.5, method="guess"), ValueError, "method='guess'"),
        (lambda: partition(X, 3), ValueError, "kth=3 is out of range"),
        (lambda: partition(X, 1.0), TypeError, "kth=1.0 is not an integer"),
        (lambda: partition(X * 1j, 1), NotImplementedError, "a is complex"),
        (lambda: top_p(X, X[0]), ValueError, r"p has shape \(3,\).*\(2,\)"),
        (lambda: top_p(X * 1j, 0.5), TypeError, "complex numbers have no order"),
        (lambda: top_p(1.0, 0.5), ValueError, "give the array an axis"),
        (lambda: unique(jnp.ones(3)), jax.errors.ConcretizationTypeError, "pass a static size"),
        (lambda: unique(X, size=-1), ValueError, "size=-1"),
        (lambda: unique(X, axis=2), ValueError, "axis=2"),
        (lambda: segment_sum(X, X[:, 0], 2), TypeError, "segment_ids has dtype float32"),
        (lambda: segment_sum(X, BYTES, 2), ValueError, r"segment_ids has shape \(200,\)"),
        (lambda: segment_sum(BYTES, BYTES, -1), ValueError, "num_segments=-1"),
        (lambda: segment_sum(BYTES, BYTES, 2, mode="wrap"), ValueError, "wrap"),
        (lambda: segment_sum(BYTES, BYTES, 2**31), ValueError, "x64"),
        (
            lambda: segment_sum(BYTES, jnp.ones(200, int)),
            jax.errors.ConcretizationTypeError,
            "pass a static num_segments",
        ),
    ],
)
def test_bad_argument(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


def test_indices_past_int32_need_x64():
    keys = jax.ShapeDtypeStruct((2**31 + 1,), np.int8)
    with pytest.raises(ValueError, match="x64"):
        jax.eval_shape(argsort, keys)
    with jax.enable_x64(True):
        assert jax.eval_shape(argsort, keys).dtype == np.int64


def test_an_unavailable_dtype_warns():
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        assert cumsum(X, dtype=np.float64).dtype == np.float32


def test_an_unknown_backend(monkeypatch):
    monkeypatch.setenv("JAX_SCAN_BACKEND", "fast")
    jax.clear_caches()
    with pytest.raises(ValueError, match="JAX_SCAN_BACKEND='fast'"):
        cumsum(X)
