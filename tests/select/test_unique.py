"""unique, with every option."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from lowered import kernel_names, lower_for_cuda
from reference import assert_equal

import jax_scan

EVERYTHING = True, True, True


def check_against_jax(*args, **options):
    got, want = (lib.unique(*args, **options) for lib in (jax_scan, jnp))
    assert type(got) is type(want)
    jax.tree.map(assert_equal, got, want)


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32", "uint64"])
@pytest.mark.sampled
def test_against_numpy(backend, x64, rng, dtype):
    x = reference.sort_input(rng, (9, 77), dtype)
    values, *rest = np.unique(reference.widened(x), *EVERYTHING)
    jax.tree.map(assert_equal, jax_scan.unique(x, *EVERYTHING), (values.astype(dtype), *rest))


def test_each_choice_of_results(native, rng):
    for wanted in itertools.product([False, True], repeat=3):
        check_against_jax(rng.integers(0, 9, (4, 5), np.int32), *wanted)


@pytest.mark.parametrize(("size", "fill"), [(0, None), (3, None), (70, None), (70, -1), (200, 2.5)])
@pytest.mark.sampled
def test_sizes_and_fills(backend, rng, size, fill):
    x = reference.sort_input(rng, 99, "float32")
    for equal_nan in False, True:
        check_against_jax(x, *EVERYTHING, size=size, fill_value=fill, equal_nan=equal_nan)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.sampled
def test_slices(backend, rng, axis):
    x = np.moveaxis(rng.choice(np.float32([0, 1, np.nan]), (60, 2, 1)), 0, axis)
    check_against_jax(x, *EVERYTHING, axis)
    check_against_jax(x, axis=axis, size=12, fill_value=np.float32([[5], [6]]))


def test_wide_slices_take_a_loop(backend, rng):
    x = (rng.random((40, 23)) < 0.04).astype(np.float32)
    want = np.unique(x, *EVERYTHING, axis=0)
    jax.tree.map(
        assert_equal, jax_scan.unique(x, *EVERYTHING, 0), (want[0], *map(np.int32, want[1:]))
    )
    wide = jax.make_jaxpr(lambda x: jax_scan.unique(x, axis=0, size=2))(
        np.ones((6, 3072), np.int32)
    )
    assert len(wide.eqns) < 99


def test_complex_numbers(backend, rng):
    check_against_jax(reference.sort_input(rng, 99, "complex64"), *EVERYTHING)


def test_subnormal_numbers_differ(backend):
    x = np.uint32([2, 0, 1, 2]).view(np.float32)
    assert jax_scan.unique(x, return_counts=True)[1].tolist() == [1, 1, 2]


def test_a_scalar(native):
    check_against_jax(3.0, *EVERYTHING)


@pytest.mark.launches_nothing
def test_empty_arrays(native):
    check_against_jax(np.ones(0, np.float32), *EVERYTHING, size=2, fill_value=1)
    check_against_jax(np.ones((3, 0), np.float32), *EVERYTHING, 0)
    assert jax_scan.accelerate(lambda x: jnp.unique(x, size=0))(np.ones(0, np.float32)).size == 0


def test_transformations(backend, rng):
    x = rng.integers(0, 9, (3, 20)).astype(np.float32)

    def gradient(lib):
        return jax.vmap(jax.grad(lambda row: (lib.unique(row, size=12, fill_value=0) ** 2).sum()))

    assert_equal(gradient(jax_scan)(x), gradient(jnp)(x))


def test_counts_take_one_sort_of_keys_and_one_compaction(planned):
    x = jax.ShapeDtypeStruct((2**24,), np.int32)
    lower_for_cuda(lambda x: jax_scan.unique(x, return_counts=True, size=99), x)
    assert kernel_names(planned) == ["sort_count_int32", "sort_move_int32", "nonzero_bool"]
    assert "kWritesIndices = false" in planned[0].source
