"""A fused program composes with JAX's transformations, meshes and exports."""

import functools
import re

import fused_programs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import P, lax
from jax.experimental import checkify
from meshes import COLLECTIVE, mesh_of
from reference import assert_close, assert_equal

import jax_scan
from benchmarks.plain import affine
from jax_scan import accelerate


def model(x, rate):
    gates = jax.nn.sigmoid(x * rate[None])
    h = lax.associative_scan(affine, (gates, jax.nn.softplus(x)))[1]
    return jnp.tanh(h) * x


def loss_of(f):
    return lambda x, rate: jnp.sin(f(x, rate)).sum()


def _hessian_times(f, x, rate):
    return jax.jvp(jax.grad(loss_of(f), (0, 1)), (x, rate), (x, rate))[1]


TRANSFORMED = {
    "jvp": lambda f, x, rate: jax.jvp(f, (x, rate), (x * x, rate)),
    "vmap of one argument": lambda f, x, rate: jax.vmap(f, (None, 1), 2)(x, x[:6]),
    "vmap of grad": lambda f, x, rate: jax.vmap(jax.grad(loss_of(f), 1), (None, 0))(x, x[:2]),
    "grad of vmap": lambda f, x, rate: jax.grad(loss_of(jax.vmap(f, (0, None))), 1)(
        jnp.stack([x, -x]), rate
    ),
    "checkpoint": lambda f, x, rate: jax.grad(loss_of(jax.checkpoint(f)), (0, 1))(x, rate),
    "forward over reverse": _hessian_times,
    "reverse over reverse": lambda f, x, rate: jax.grad(loss_of(jax.grad(loss_of(f))), 1)(x, rate),
    "in a loop": lambda f, x, rate: jax.grad(
        lambda x: lax.fori_loop(0, 3, lambda _, x: f(x, rate), x).sum()
    )(x),
}


@pytest.mark.parametrize("name", TRANSFORMED)
@pytest.mark.sampled
def test_a_transformation(kernels, rng, name):
    x, rate = np.float32(rng.normal(size=(70, 6))), np.float32(rng.normal(size=6))
    run = jax.jit(TRANSFORMED[name], static_argnums=0)
    got, want = run(accelerate(model), x, rate), run(model, x, rate)
    jax.tree.map(assert_close, got, want)
    assert all(plan.notes for plan in kernels)


def test_a_custom_rule_beside_a_scan_is_kept(kernels):
    @jax.custom_jvp
    def spike(x):
        return (x > 0).astype(x.dtype)

    spike.defjvp(lambda xs, dxs: (spike(*xs), 3 * dxs[0]))

    def loss(x):
        return (spike(jnp.cumsum(spike(x))) + jnp.cumsum(lax.stop_gradient(x))).sum()

    assert_equal(jax.grad(accelerate(loss))(jnp.ones(50)), np.float32(9 * np.arange(50, 0, -1)))


def test_checkify_sees_the_work_in_the_kernel(kernels):
    def program(x):
        return jnp.cumsum(jnp.where(x > 0, jnp.log(x), 0))

    for function in accelerate(program), jax.jit(accelerate(program)):
        checked = checkify.checkify(function, checkify.nan_checks)
        assert checked(jnp.ones(50))[0].get() is None
        assert "log" in checked(-jnp.ones(50))[0].get()


@pytest.mark.parametrize("program", fused_programs.PROGRAMS, ids=lambda f: f.__name__)
@pytest.mark.sampled
def test_an_export_of_symbolic_sizes(kernels, rng, program):
    fused, plain = fused_programs.pair(program, 1)
    shape = jax.export.symbolic_shape("rows, n, 4", constraints=["n >= 2"])
    if program in (fused_programs.across, fused_programs.with_initial):
        sizes = [(1, 2), (3, 900)]
    else:  # JAX's own tree needs a known length
        shape, sizes = jax.export.symbolic_shape("rows, 70, 4"), [(1, 70), (9, 70)]
    export = jax.export.export(fused, disabled_checks=jax_scan.export_checks())
    exported = export(*[jax.ShapeDtypeStruct(shape, np.int32)] * 2)
    for rows, n in sizes:
        arrays = fused_programs.inputs(rng, (rows, n, 4))
        jax.tree.map(assert_equal, exported.call(*arrays), plain(*arrays))
    assert any(plan.notes for plan in kernels)


@pytest.mark.emulated
@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
@pytest.mark.parametrize("name", ["neighbours", "totals", "whole_rows"])
@pytest.mark.sampled
def test_sharded_lanes_stay_on_their_devices(kernels, rng, name, mode):
    fused, plain = fused_programs.pair(getattr(fused_programs, name), 1)
    arrays, spec = fused_programs.inputs(rng, (4, 50, 24)), P("a", None, "b")
    with jax.set_mesh(mesh_of(mode)):
        if mode == "manual":
            results = tuple(spec if y.ndim == 3 else P("a", "b") for y in plain(*arrays))
            fused = jax.jit(jax.shard_map(fused, in_specs=spec, out_specs=results))
        placed = jax.device_put(arrays, spec)
        compiled = fused.lower(*placed).compile()
        jax.tree.map(assert_equal, compiled(*placed), plain(*arrays))
    assert not re.findall(COLLECTIVE, compiled.as_text())
    assert all(plan.notes for plan in kernels)


@pytest.mark.emulated
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("op", ["add", "function", "tree"])
def test_sharded_lanes_beside_broadcast_operands(kernels, rng, op, mode):
    x = rng.integers(-9, 9, (4, 50, 6), np.int32)
    shared = [rng.integers(-9, 9, own, np.int32) for own in ((1, 50, 1), (4, 1, 1), (1, 1, 6))]

    def program(x, by_step, by_slice, by_column):
        items = x * by_step + by_slice - by_column
        if op == "add":
            return items.cumsum(1, x.dtype)
        combine = jax_scan.heavy(latest_large) if op == "tree" else latest_large
        return jax_scan.associative_scan(combine, items, axis=1)

    def latest_large(p, q):
        return (jnp if isinstance(q, jax.Array) else np).where(q > 12, q, p)

    items = x * shared[0] + shared[1] - shared[2]
    want = reference.serial(lambda p, q: (latest_large(*p, *q),), [items], 1)[0]
    with jax.set_mesh(mesh_of(mode)):
        placed = jax.device_put(x, P("a", None, "b"))
        compiled = jax.jit(accelerate(program)).lower(placed, *shared).compile()
        assert_equal(compiled(placed, *shared), program(x, *shared) if op == "add" else want)
    assert not re.findall(COLLECTIVE, compiled.as_text())
    assert all(plan.notes for plan in kernels)


IN_SHARDS = {
    "fused": lambda x, w: jnp.cumsum(x * w[None], 0) * 2,
    "shared gate": lambda x, w: jax_scan.linear_recurrence(w, x * 2, axis=0),
    "affine loop": lambda x, w: lax.scan(lambda h, x: (h * w + x, h), x[0], x)[1],
    "other loop": lambda x, w: lax.scan(lambda h, x: (jnp.tanh(h * w + x), h), x[0], x)[1],
}


@pytest.mark.emulated
@pytest.mark.parametrize("name", IN_SHARDS)
def test_accelerate_around_a_shard_map_with_a_replicated_operand(kernels, rng, name):
    x, w = np.float32(rng.normal(size=(100, 8))), np.float32([0.5, -0.25])
    specs = {"in_specs": (P(None, "a"), P()), "out_specs": P(None, "a")}
    mapped = jax.shard_map(IN_SHARDS[name], mesh=mesh_of("auto", (4,), ("a",)), **specs)
    plain = jax.value_and_grad(loss_of(mapped), (0, 1))
    for function in jax.value_and_grad(accelerate(loss_of(mapped)), (0, 1)), accelerate(plain):
        close = functools.partial(assert_close, roundings=500)
        jax.tree.map(close, jax.jit(function)(x, w), jax.jit(plain)(x, w))
        assert "  kernel " in jax_scan.explain(function, x, w)


@pytest.mark.parametrize("program", fused_programs.PROGRAMS, ids=lambda f: f.__name__)
def test_a_cpu_runs_the_scans_alone(native, rng, program):
    arrays, (fused, plain) = fused_programs.inputs(rng, (3, 90, 5)), fused_programs.pair(program, 1)
    jax.tree.map(assert_equal, fused(*arrays), plain(*arrays))
