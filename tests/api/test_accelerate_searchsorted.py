"""`accelerate` puts `jnp.searchsorted` on the kernel, where that is faster."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import lax
from jax.sharding import PartitionSpec as P
from meshes import mesh_of
from reference import assert_close, assert_equal, sort_input

from jax_scan import accelerate, explain
from jax_scan._accelerate import stand_ins

TABLE, QUERIES = np.float32(np.arange(50) // 2), np.float32(np.arange(-3, 57) / 2)
METHODS = "scan", "scan_unrolled", "sort", "compare_all"


def check(function, *arguments, want=None, compare=assert_equal):
    jax.tree.map(
        compare, accelerate(function)(*arguments), function(*arguments) if want is None else want
    )
    assert "search of" in explain(accelerate(function), *arguments)
    assert "search of" not in explain(function, *arguments)


def lowers_as_in_jax(function, *arguments):
    plain, fast = (jax.jit(f).lower(*arguments) for f in (function, accelerate(function)))
    return plain.as_text() == fast.as_text()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("method", METHODS)
def test_each_side_and_method(kernels, monkeypatch, rng, method, side):
    monkeypatch.setattr(stand_ins, "_MOST_FUSED_COMPARISONS", 100)
    keys, queries = sort_input(rng, 70, "float32"), sort_input(rng, (5, 9), "float32")
    sorter = np.int32(reference.argsort(keys))
    want = reference.searchsorted(keys[sorter], queries, side)
    check(
        lambda a, v: jnp.searchsorted(a, v, side, sorter, method=method), keys, queries, want=want
    )


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "complex64"])
def test_other_types(kernels, rng, dtype):
    keys, queries = sort_input(rng, 70, dtype), sort_input(rng, 30, dtype)
    check(jnp.searchsorted, keys[reference.argsort(keys)], queries)


def test_mixed_types_promote_as_in_jax(kernels):
    table = np.int32([2**24, 2**24 + 1, 2**24 + 2])
    check(lambda a: jnp.searchsorted(a, np.float32(2**24), "right"), table, want=np.int32(2))
    check(lambda a: jnp.asarray(a).searchsorted(2.5), TABLE, want=np.int32(6))


@pytest.mark.parametrize("axes", [(None, 0), (1, None), (1, 0)])
def test_vmap(kernels, axes):
    tables = TABLE if axes[0] is None else np.stack([TABLE, 2 * TABLE], 1)
    queries = QUERIES[20:22]
    want = jax.vmap(jnp.searchsorted, axes)(tables, queries)
    check(jax.vmap(jnp.searchsorted, axes), tables, queries)
    assert_equal(jax.vmap(accelerate(jnp.searchsorted), axes)(tables, queries), want)


def test_the_functions_that_call_it(kernels):
    knots, weights = np.float32(np.arange(30)), TABLE / 64
    check(jax.grad(lambda x: jnp.interp(x, knots, knots**2).sum()), QUERIES, compare=assert_close)
    check(lambda x: jnp.digitize(x, TABLE[::-1]), QUERIES)
    check(lambda x: jnp.histogram(x, knots)[0], QUERIES)
    check(lambda key: jax.random.choice(key, 50, (20,), p=weights), jax.random.key(0))


@pytest.mark.emulated
@pytest.mark.parametrize("mode", ["shard_map", *["explicit"] * (jax.__version_info__ >= (0, 12))])
def test_sharded_queries(kernels, mode):
    """Before 0.12, JAX's own function refuses queries that are sharded explicitly."""
    function, mesh = jnp.searchsorted, mesh_of(mode)
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=(P(), P("a")), out_specs=P("a"))
    with jax.set_mesh(mesh):
        got = accelerate(function)(jax.device_put(TABLE, P()), jax.device_put(QUERIES, P("a")))
        assert_equal(got, reference.searchsorted(TABLE, QUERIES))


def test_a_loop_around_a_search_still_gets_its_kernel(kernels):
    def loop(xs):
        return lax.scan(lambda i, x: (jnp.searchsorted(TABLE[:6], x - i), i), np.int32(0), xs)[1]

    assert_equal(accelerate(loop)(QUERIES), loop(QUERIES))
    assert explain(accelerate(loop), QUERIES).startswith("loop of 60 steps")


@pytest.mark.launches_nothing
def test_a_namesake_is_left_alone(kernels):
    @jax.jit
    def searchsorted(a, v):
        return (a[:, None] > v[None]).sum(0)

    assert lowers_as_in_jax(searchsorted, TABLE, QUERIES)


@pytest.mark.launches_nothing
@pytest.mark.parametrize("method", ["scan_unrolled", "compare_all"])
@pytest.mark.parametrize(("keys", "queries"), [(2**16, 1), (8, 2**24)])
def test_a_small_search_that_xla_fuses_is_left_alone(kernels, method, keys, queries):
    types = [jax.ShapeDtypeStruct((n,), np.float32) for n in (keys, queries)]
    function = functools.partial(jnp.searchsorted, method=method)
    assert "search of" not in explain(accelerate(function), *types)


def test_a_cpu_gets_its_kernel(native):
    got = accelerate(jnp.searchsorted)(TABLE, QUERIES)
    assert got.tolist() == np.searchsorted(TABLE, QUERIES).tolist()


@pytest.mark.launches_nothing
@pytest.mark.parametrize("options", [{"side": "up"}, {"method": "guess"}, {"sorter": TABLE}])
def test_the_errors_are_jax_s(kernels, options):
    errors = []
    for function in jnp.searchsorted, accelerate(jnp.searchsorted):
        with pytest.raises((TypeError, ValueError)) as caught:
            function(TABLE, QUERIES, **options)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]
