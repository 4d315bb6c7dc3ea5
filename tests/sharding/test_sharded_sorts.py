"""Sorts along an axis that is split among host devices. Eight of them need two processes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from comparators import keyless
from jax import P, lax
from meshes import line_of_devices, mesh_of
from reference import assert_equal, assert_same_bits
from sharded_checks import check_sorts, compile_within_shards, placed

import jax_scan

pytestmark = pytest.mark.emulated

# Rows and a shard's length, for each method on up to four devices.
WHOLE_ROWS, NEIGHBOURS, COLUMNS = (5, 7), (1, 5), (1, 41)


def in_order(x, order):
    return np.take_along_axis(x, order, -1)


@pytest.mark.parametrize(
    ("shards", "rows", "length"),
    [(2, 1, 40), (2, *NEIGHBOURS), (3, *COLUMNS), (3, 2, 1), (3, *WHOLE_ROWS), (4, 3, 33)],
)
def test_any_keys_and_their_gradient(native, rng, shards, rows, length):
    text = check_sorts(line_of_devices(shards), rng, rows, length).as_text()
    assert ("all-to-all" in text) == (rows >= shards or length > 2 * shards**2)
    assert ("collective-permute" in text) == (rows < shards)


def test_on_the_cuda_kernels_and_in_xla(without_native, rng):
    x = reference.sort_input(rng, (1, 3 * 21), "float32")
    got = jax_scan.argsort(*placed(line_of_devices(3), x))
    assert_equal(got, reference.argsort(x).astype(np.int32))


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.launches_nothing
def test_memory_follows_the_shard(native, rows):
    def scratch(shards):
        (x,) = placed(line_of_devices(shards), np.zeros((rows, 5001 * shards), np.float32))
        return compile_within_shards(jax_scan.argsort, x).memory_analysis().temp_size_in_bytes

    assert scratch(4) < 1.3 * scratch(2)


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64", "bool"])
def test_every_bit_is_kept(native, rng, dtype):
    x = reference.sort_input(rng, (1, 3 * 41), dtype)
    if dtype == "bfloat16":  # NaNs with every payload
        x.view(np.uint16)[:, ::2] = 0x7F81 + np.arange(62)
    got = jax_scan.sort(*placed(line_of_devices(3), x), descending=True)
    assert_same_bits(got, in_order(x, reference.argsort(x))[:, ::-1])


def test_several_keys_and_any_values(native, rng):
    """The mesh's axes split the sorted one in another order than their own."""
    major, minor = rng.integers(0, 3, (2, 4 * 35), np.int32)
    wide, seeds = np.float32(rng.random((140, 2, 3))), rng.integers(0, 99, (140, 2), np.uint32)

    def sort(major, minor, wide, seeds):
        values = wide, jax.random.wrap_key_data(seeds)
        keys, moved = jax_scan.mergesort((major, minor), values, descending=(True, False))
        return *keys, moved[0], jax.random.key_data(moved[1])

    with jax.set_mesh(mesh_of("explicit")):
        split = P(("b", "a"))
        arrays = jax.device_put((major, minor, wide, seeds), (split, P(), split, P()))
        compiled = jax.jit(sort).lower(*arrays).compile()
        order = reference.argsort((major, minor), descending=(True, False))
        for got, x in zip(compiled(*arrays), (major, minor, wide, seeds), strict=True):
            assert_equal(got, x[order])
    assert "all-gather" not in compiled.as_text()


def test_vmap_over_a_sharded_batch(native, rng):
    keys, values = rng.integers(0, 5, (2, 2, 22), np.int32)

    def sorts(keys, values):
        return jax_scan.lexsort((values, keys)), jax_scan.sort_key_val(keys, values)[1]

    with jax.set_mesh(mesh_of("explicit")):
        arrays = jax.device_put((keys, values), P("a", "b"))
        compiled = jax.jit(jax.vmap(sorts)).lower(*arrays).compile()
        order, moved = compiled(*arrays)
    assert_equal(order, reference.argsort((keys, values)).astype(np.int32))
    assert_equal(moved, in_order(values, reference.argsort(keys)))
    assert "all-gather" not in compiled.as_text()


TABLE = np.int32([3, 1, 4, 1, 5, 9, 2, 6])


def by_table(a, b):
    return jnp.asarray(TABLE)[a] < jnp.asarray(TABLE)[b]


def by_branches(a, b):
    return lax.cond(a == b, lambda: False, lambda: keyless(by_table)(a, b))


def by_a_loop(a, b):
    a, b = (lax.while_loop(lambda x: x > 7, lambda x: x - 8, x) for x in (a, b))
    return by_table(a, b)


@pytest.mark.parametrize(
    ("less", "shape"),
    [
        (by_table, WHOLE_ROWS),
        (by_branches, COLUMNS),
        pytest.param(by_a_loop, NEIGHBOURS, marks=pytest.mark.launches_nothing),
    ],
)
def test_a_comparator(native, rng, less, shape):
    """Only one that fits no kernel gathers the axis."""
    x, mesh = rng.integers(0, 8, (shape[0], 2 * shape[1]), np.int32), line_of_devices(2)
    with jax.set_mesh(mesh):
        (split,) = placed(mesh, x)
        compiled = jax.jit(lambda x: jax_scan.mergesort(x, less=less)).lower(split).compile()
        assert_equal(got := compiled(split), in_order(x, reference.argsort(TABLE[x])))
    assert got.sharding.is_equivalent_to(split.sharding, 2)
    assert ("all-gather" in compiled.as_text()) == (less is by_a_loop)


def test_a_comparator_that_is_no_order_loses_no_item(native):
    x = np.arange(2 * 41, dtype=np.int32)
    got = jax_scan.mergesort(*placed(line_of_devices(2), x), less=lambda a, b: (a * 7 + b) % 3 == 0)
    assert_equal(np.sort(np.asarray(got)), x)


def test_inside_a_shard_map_of_the_batch(native, rng):
    x = np.float32(rng.integers(0, 5, (2, 22)))
    gradient = jax.grad(lambda x: (jax_scan.sort(x) * np.arange(22.0)[None]).sum())
    with jax.set_mesh(mesh_of("explicit")):
        mapped = jax.shard_map(gradient, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
        got = jax.jit(mapped)(jax.device_put(x, P("a", "b")))
    assert_equal(got, np.float32(reference.argsort(reference.argsort(x))))
