"""`accelerate` puts JAX's own operations on the kernels."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from meshes import COLLECTIVE, mesh_of
from reference import assert_close, assert_equal

import jax_scan
from jax_scan import accelerate, explain

X = np.float32([3, 1, 4, 1.5, 5, 9, 2, 6])
STOCK = r"stablehlo\.(sort|reduce_window)|chlo\.(top_k|scan)"


def check(function, *arguments, compare=assert_equal, under=lambda f: f):
    """`under(accelerate(function))` gives the same, and leaves XLA none of its operations."""
    plain, fast = (jax.jit(under(f)).lower(*arguments) for f in (function, accelerate(function)))
    assert re.search(STOCK, plain.as_text())
    assert not re.search(STOCK, fast.as_text())
    got, want = fast.compile()(*arguments), plain.compile()(*arguments)
    jax.tree.map(compare, got, want)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)


def test_each_operation(kernels):
    def everything(x):
        cumulative = lax.cumsum, lax.cumprod, lax.cummin, lax.cummax, lax.cumlogsumexp
        sorts = jnp.argsort(x, descending=True), lax.sort((x // 3, -x, x), num_keys=2)
        return [f(x, reverse=f is lax.cummin) for f in cumulative], sorts, lax.top_k(x, 3)

    check(everything, X, compare=lambda got, want: np.testing.assert_allclose(got, want, 1e-6))


def test_library_code(kernels, rng):
    check(lambda x: jnp.median(x, axis=1), np.float32(rng.normal(size=(3, 40))))
    check(lambda key: jax.random.permutation(key, 50), jax.random.key(0))
    x = rng.integers(0, 30, 50, np.int32)
    unique = functools.partial(jnp.unique, size=40, return_inverse=True)
    jax.tree.map(assert_equal, accelerate(unique)(x), unique(x))
    assert "sort of int32[50]" in explain(accelerate(unique), x)


def test_an_argsort_reads_no_indices(kernels):
    assert "sort of float32[8] along" in explain(accelerate(jnp.argsort), X)
    check(lambda x: lax.sort((x, lax.broadcasted_iota(np.int32, x.shape, 0)))[1], X.reshape(2, 4))


def test_control_flow(kernels):
    def nested(x):
        x = lax.scan(lambda x, _: (jax.jit(jnp.cumsum)(x), None), x, length=2)[0]
        x = lax.while_loop(lambda x: jnp.sort(x)[0] < 4, lambda x: jnp.cumsum(x[::-1]), x)
        x = lax.cond(x[0] > 0, jnp.sort, jnp.cumsum, -x)
        x = lax.custom_linear_solve(lambda x: jnp.diff(x, prepend=0), x, lambda _, x: jnp.cumsum(x))
        return jax.checkpoint(jnp.sort)(x)

    check(nested, X)


@jax.custom_jvp
def forward(x):
    return jnp.cumsum(x)


forward.defjvp(lambda xs, ts: (jnp.cumsum(xs[0]), jnp.sort(xs[0]) * jnp.cumsum(ts[0])))


@jax.custom_vjp
def backward(x):
    return jnp.cumsum(x)


backward.defvjp(lambda x: (jnp.cumsum(x), jnp.sort(x)), lambda kept, c: (kept * jnp.cumsum(c),))


def test_custom_derivatives(kernels):
    def loss(x):
        return (jax.jit(forward)(x) + jax.checkpoint(backward)(x)).sum()

    check(loss, X)
    check(loss, X, under=jax.value_and_grad)
    check(jax.grad(loss), X)
    check(lambda x: (forward(x) ** 2).sum(), X, under=jax.hessian, compare=assert_close)


def test_it_composes(kernels):
    def loss(x):
        return (jnp.cumsum(jnp.sort(x)) * X).sum() + lax.top_k(x, 2)[0].prod()

    check(loss, np.stack([X, -X]), under=lambda f: jax.vmap(jax.grad(f)))
    check(loss, X, under=lambda f: f if f is loss else accelerate(f))


def test_python_values_pass_through(kernels):
    def labelled(x, *, label, axis):
        return {"label": label, "axis": axis, "none": None, "sorted": jnp.sort(x, axis), "x": x}

    result = accelerate(labelled)(X, label="rows", axis=0)
    assert_equal(result.pop("sorted"), np.sort(X))
    assert_equal(result.pop("x"), X)
    assert result == {"label": "rows", "axis": 0, "none": None}
    assert accelerate(labelled).__name__ == "labelled"


def test_a_repeated_eager_call_compiles_nothing(kernels):
    for _ in range(3):
        assert accelerate(jnp.median)(X) == 3.5
    assert len(kernels) == 1


@pytest.mark.emulated
@pytest.mark.parametrize("mode", ["explicit", "shard_map"])
def test_sharded_arrays(kernels, mode):
    def function(x):
        return jnp.cumsum(lax.top_k(x, 3)[0], 1) + jnp.argsort(x)[:, :3]

    x, mesh = np.stack([X, -X]), mesh_of(mode)
    want = np.asarray(function(x))
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    with jax.set_mesh(mesh):
        x = jax.device_put(x, P("a"))
        compiled = jax.jit(accelerate(function)).lower(x).compile()
        assert_equal(compiled(x), want)
        assert "takes in" in jax_scan.explain(accelerate(function), x)
    assert not re.findall(COLLECTIVE, compiled.as_text())


def test_jax_itself_is_unchanged(kernels):
    accelerate(jnp.median)(X)
    assert "jax_scan" not in jax.jit(jnp.median).lower(X).as_text()


def test_a_pallas_kernel_is_left_alone(kernels):
    from jax.experimental import pallas

    def kernel(x, y):
        y[...] = jnp.cumsum(x[...])

    def function(x):
        return jnp.sort(
            pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)
        )

    assert_equal(accelerate(function)(-X), np.sort(np.cumsum(-X)))
    assert len(kernels) == 1
