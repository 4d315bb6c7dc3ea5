"""What the scans compute: operators, types and options."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import assert_close, assert_equal, assert_same_bits

import jax_scan


def check(got, want, op):
    if op == "logaddexp":
        assert_close(got, want, roundings=2 if got.dtype.itemsize == 2 else 64)
    else:
        assert_equal(got, want)


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.sampled
def test_sum_of_every_type(kernels, x64, rng, dtype):
    x = reference.scan_input(rng, (2, 2503), dtype)
    assert_equal(jax_scan.scan(x), reference.scan(x))


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        *((op, dtype) for op in ("mul", "min", "max") for dtype in ("bool", "int8", "complex64")),
        *[("mul", "uint64"), ("mul", "float16"), ("min", "uint32"), ("min", "float64")],
        *[("max", "int64"), ("max", "bfloat16"), ("and", "bool"), ("and", "uint16")],
        *[("or", "int32"), ("xor", "bool"), ("xor", "int64"), ("logaddexp", "bfloat16")],
        *[("logaddexp", "float32"), ("logaddexp", "float64"), ("logaddexp", "complex64")],
    ],
)
@pytest.mark.sampled
def test_operators_by_key(without_native, x64, rng, op, dtype):
    n = 1100
    x, keys = reference.scan_input(rng, (2, n), dtype, op), reference.segment_keys(rng, (2, n))
    check(jax_scan.scan_by_key(keys, x, op), reference.scan(x, op, keys=keys), op)


@pytest.mark.parametrize(
    ("op", "dtype", "identity"),
    [
        ("add", "float32", 0),
        ("mul", "int32", 1),
        ("min", "float32", np.inf),
        ("min", "int8", 127),
        ("min", "bool", True),
        ("max", "float16", -np.inf),
        ("max", "int32", -(2**31)),
        ("logaddexp", "float32", -np.inf),
        ("and", "uint8", 255),
        ("and", "int32", -1),
        ("or", "bool", False),
        ("xor", "uint32", 0),
    ],
)
@pytest.mark.sampled
def test_exclusive_starts_from_the_identity(backend, rng, op, dtype, identity):
    x = reference.scan_input(rng, (150, 17), dtype, op)
    want = reference.scan(x, op, axis=0, init=identity, exclusive=True)
    check(jax_scan.scan(x, op, axis=0, exclusive=True), want, op)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.sampled
def test_traced_init(backend, rng, keyed, reverse, exclusive):
    x = reference.scan_input(rng, (2, 400, 3), "float32")
    keys = reference.segment_keys(rng, x.shape, 1, length=90) if keyed else None
    options = {"axis": 1, "exclusive": exclusive, "reverse": reverse}

    @jax.jit
    def run(init):
        if keyed:
            return jax_scan.scan_by_key(keys, x, init=init, **options)
        return jax_scan.scan(x, init=init, **options)

    for shape in [(), (3,), (2, 1)]:
        init = rng.integers(1, 99, shape).astype(np.float32)
        assert_equal(run(init), reference.scan(x, keys=keys, init=init, **options))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("bool", "int32"),
        ("int8", "int64"),
        ("int32", "uint8"),
        ("int16", "bool"),
        ("uint32", "float32"),
        ("bfloat16", "float32"),
        ("float32", "int32"),
        ("float64", "float16"),
        ("int32", "complex64"),
        ("float16", "complex64"),
    ],
)
@pytest.mark.sampled
def test_dtype_casts_first(backend, x64, rng, source, target):
    x = (rng.integers(0, 3, 1500) * rng.integers(0, 160, 1500) / 4).astype(jnp.dtype(source))
    assert_equal(jax_scan.scan(x, dtype=target), reference.scan(x.astype(jnp.dtype(target))))


def test_a_widening_cast_happens_in_the_kernel(kernels):
    got = jax_scan.scan(np.full(3, 100, np.int8), init=np.int32(1))
    assert_equal(got, np.array([101, 201, 301], np.int32))
    assert "Array<0, Staged<i8," in kernels[0].source


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int4"])
def test_rare_types(backend, dtype):
    x = np.array([1, -2, 3, 2, -1], jnp.dtype(dtype))
    assert_equal(jax_scan.cumsum(x), np.array([1, -1, 2, 4, 3], x.dtype))
    lowest = -448 if dtype.startswith("float") else -8
    assert_equal(jax_scan.scan(x, "max", exclusive=True), np.array([lowest, 1, 1, 3, 3], x.dtype))


def test_pytrees(backend, rng):
    x = {"n": reference.scan_input(rng, 40, "int8"), "p": (rng.random((40, 3), np.float32),)}
    reset = rng.random(40) < 0.2
    got = jax_scan.scan(x, "max", axis=0, reset=reset, init={"n": np.int32(5), "p": (None,)})
    assert jax.tree.structure(got) == jax.tree.structure(x)
    assert_equal(got["n"], reference.scan(x["n"].astype(np.int32), "max", reset=reset, init=5))
    assert_equal(got["p"][0], reference.scan(x["p"][0], "max", axis=0, reset=reset[:, None]))


def test_one_init_serves_every_leaf(backend):
    got = jax_scan.scan_by_key(np.int8([1, 1, 2]), [np.ones(3), np.ones((1, 3), int)], init=7)
    assert [leaf.tolist() for leaf in got] == [[8, 9, 8], [[8, 9, 8]]]


@pytest.mark.parametrize(
    ("op", "x", "want"),
    [
        ("max", [1, np.nan, 2], [1, np.nan, np.nan]),
        ("min", [1, np.nan, 0], [1, np.nan, np.nan]),
        ("logaddexp", [-np.inf, -np.inf, 0, np.inf, np.inf], [-np.inf, -np.inf, 0, np.inf, np.inf]),
        ("logaddexp", [1, np.nan, np.inf], [1, np.nan, np.nan]),
    ],
)
def test_special_values(backend, op, x, want):
    assert_equal(jax_scan.scan(np.float32(x), op), np.float32(want))


def test_signed_zeros(kernels):
    zeros = np.float32([-0.0, 0.0, -0.0])
    assert_same_bits(jax_scan.scan(zeros, "max"), np.float32([-0.0, 0.0, 0.0]))
    assert_same_bits(jax_scan.scan(-zeros, "min"), np.float32([0.0, -0.0, -0.0]))
    negative = np.full(3000, -0.0, np.float32)
    assert_same_bits(jax_scan.cumsum(negative), negative)


@pytest.mark.launches_nothing
@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_empty(backend, shape):
    x = np.zeros(shape, np.int8)
    assert_equal(jax_scan.cumsum(x, 0, dtype=np.int32), x.astype(np.int32))
    assert_equal(jax_scan.scan_by_key(x, x, "max", exclusive=True), x)
    assert_equal(jax_scan.scan_by_key((x, x), x), x)
    gradient = jax.grad(lambda x: jax_scan.scan(x, "mul").sum())(x.astype(np.float32))
    assert gradient.shape == shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Checked:
    x: jax.Array

    def __post_init__(self):
        assert self.x.ndim == 1


@pytest.mark.parametrize("init", [None, 2.0])
def test_a_users_class_is_built_only_around_arrays(native, init):
    got = jax_scan.scan(Checked(np.ones(3, np.float32)), init=init)
    assert got.x.tolist() == [i + (init or 0) for i in (1, 2, 3)]
