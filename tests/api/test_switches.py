"""The drop-ins under JAX's rarer transformations, its settings and its debugging switches."""

import contextlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet
from jax.extend.backend import get_default_device
from jax.sharding import PartitionSpec as P
from meshes import mesh_of
from reference import assert_close, assert_equal

import jax_scan
from benchmarks.plain import STOCK, affine

JAX = types.SimpleNamespace(
    **vars(STOCK), cummax=lax.cummax, flatnonzero=jnp.flatnonzero, sort_key_val=lax.sort_key_val
)
X = np.float32([2, 0.5, 3, 1.5, 0.25])

# Each takes a library, and floats along one axis.
SMOOTH = {
    "cumsum": lambda lib, x: lib.cumsum(x),
    "cumprod": lambda lib, x: lib.cumprod(x),
    "cummax": lambda lib, x: lib.cummax(x),
    "cumlogsumexp": lambda lib, x: lib.cumlogsumexp(x),
    "recurrence": lambda lib, x: sum(lib.associative_scan(affine, (x, x * x), True)),
    "function": lambda lib, x: lib.associative_scan(lambda a, b: a + b + a * b / 2, x),
    "sort": lambda lib, x: lib.sort(x),
    "top_k": lambda lib, x: lib.top_k(x, 1)[0],
}
CALLS = SMOOTH | {
    "argsort": lambda lib, x: lib.argsort(x, descending=True),
    "lexsort": lambda lib, x: lib.lexsort((x, x > 1)),
    "flatnonzero": lambda lib, x: lib.flatnonzero(x > 1, size=4),
    "searchsorted": lambda lib, x: lib.searchsorted(lib.sort(x), x),
}


def everything(lib, x):
    return {name: call(lib, x) for name, call in CALLS.items()}


def gradients(lib, x):
    return {name: jax.grad(lambda x, f=f: f(lib, x).sum())(x) for name, f in SMOOTH.items()}


def assert_alike(got, want):
    def alike(x, y):
        assert x.dtype == y.dtype
        (assert_close if jnp.issubdtype(x.dtype, jnp.inexact) else assert_equal)(x, np.asarray(y))

    jax.tree.map(alike, got, want)


def test_jet_of_a_product(backend):
    series = [[np.ones(3, np.float32), np.zeros(3, np.float32)]]
    _, (first, second) = jet.jet(jax_scan.cumprod, [np.float32([2, 3, 4])], series)
    # jet scales by factorials that it takes from lgamma, which on a GPU are off by over 1e-6.
    np.testing.assert_allclose([first, second], [[1, 5, 26], [0, 2, 18]], rtol=1e-5)


def test_jet_takes_8_bit_floats(native):
    x = np.ones(3, jnp.float8_e4m3fn)
    _, (slope,) = jet.jet(jax_scan.cumlogsumexp, [x], [[x]])
    assert slope.tolist() == [1, 1, 1]


RESET = np.arange(5) == 2
WITH_OPTIONS = {
    "product": lambda _, x: jax_scan.scan(x, "mul", init=x[1], exclusive=True, reset=RESET),
    "logaddexp": lambda _, x: jax_scan.scan_by_key(RESET, x, "logaddexp", init=x[0], reverse=True),
    "gates": lambda _, x: jax_scan.linear_recurrence(x[0], x, init=x[4], reset=RESET),
    "segments": lambda _, x: jax_scan.scan(
        x, lambda a, b: a + b + x[0] * a * b, init=1, reset=RESET
    ),
    "gradient": lambda _, x: jax.grad(lambda x: jax_scan.cumprod(x).sum())(x),
    "softmax": lambda _, x: jax.grad(lambda x: jax_scan.cumlogsumexp(x).sum())(x),
    "by index": lambda _, x: x[jax_scan.argsort(x)] * x[jax_scan.searchsorted(x, 0.0)],
}


@pytest.mark.parametrize("name", SMOOTH | WITH_OPTIONS)
def test_jet_gives_repeated_derivatives(native, rng, name):
    terms = np.float32(rng.normal(size=(3, 5)))

    def function(x):
        return (SMOOTH | WITH_OPTIONS)[name](jax_scan, x) + jax_scan.cumsum(x)[0]

    def along_the_curve(t):
        return function(X + t * terms[0] + t**2 / 2 * terms[1] + t**3 / 6 * terms[2])

    for got in jax.jit(lambda: jet.jet(function, [X], [list(terms)])[1])():
        along_the_curve = jax.jacfwd(along_the_curve)
        assert_close(got, np.asarray(jax.jit(along_the_curve)(0.0)), 256)


SCANS = pytest.mark.parametrize("name", sorted(SMOOTH.keys() - {"sort", "top_k"}))


@SCANS
def test_checkify_reports_a_nan(name):
    x = np.float32([1, np.nan])
    call = {"recurrence": lambda lib, x: lib.associative_scan(affine, (x, x))}.get(
        name, SMOOTH[name]
    )
    error, _ = checkify.checkify(lambda x: call(jax_scan, x), checkify.nan_checks)(x)
    assert "nan generated" in error.get()


def test_checkify_sees_through_accelerate_and_into_operators():
    def error(function, *x):
        return checkify.checkify(function, checkify.all_checks)(jnp.array(x))[0].get()

    def checking(a, b):
        checkify.check((b > 0).all(), "not positive")
        return a + b

    table = jnp.arange(4)
    assert "nan" in error(jax_scan.cumsum, np.inf, -np.inf)
    assert "nan" in error(jax_scan.accelerate(jnp.cumsum), np.inf, -np.inf)
    assert "by zero" in error(lambda x: jax_scan.associative_scan(lax.div, x), 1, 0)
    assert "bounds" in error(
        lambda x: jax_scan.associative_scan(lambda a, b: table[a + b], x), 3, 3
    )
    assert "not positive" in error(lambda x: jax_scan.associative_scan(checking, x), 1, -1)


def test_checkify_reports_nothing_else(backend):
    for function in everything, gradients:
        checked = checkify.checkify(lambda x, f=function: f(jax_scan, x), checkify.all_checks)
        error, got = jax.jit(checked)(X)
        assert error.get() is None
        assert_alike(got, jax.jit(lambda x, f=function: f(JAX, x))(X))


SWITCHES = {
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "disable_jit": jax.disable_jit,
    "enable_checks": lambda: jax.enable_checks(True),
    "checking_leaks": jax.checking_leaks,
    "strict promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
    "compile-time evaluation": jax.ensure_compile_time_eval,
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_switches(native, switch):
    x = jnp.asarray(X)
    want = jax.jit(lambda x: (everything(JAX, x), gradients(JAX, x)))(x)
    # Eager arithmetic with Python numbers, the tests' own included, would be a transfer.
    run = jax.jit if switch == "transfer_guard" else lambda function: function
    with SWITCHES[switch]():
        got = run(lambda x: (everything(jax_scan, x), gradients(jax_scan, x)))(x)
    assert_alike(got, want)


@pytest.mark.parametrize("switch", [jax.disable_jit, contextlib.nullcontext])
def test_debug_nans_stops_at_a_scan(native, switch):
    x = jnp.array([np.inf, -np.inf])
    with jax.debug_nans(True), switch():
        for scan in jax_scan.cumsum, lambda x: jax_scan.associative_scan(lambda a, b: a + 2 * b, x):
            with pytest.raises(FloatingPointError):
                scan(x).block_until_ready()


@pytest.mark.parametrize("outside", [False, True])
def test_a_block_may_switch_x64(backend, outside):
    """JAX lowers and transforms a call only after the block has ended."""

    def inside(lib, x):
        with jax.enable_x64(not outside):
            wide = x.astype(float)
            shift = 0 if outside else 2**40
            results = everything(lib, wide)
            results["integers"] = lib.sort(shift + (4 * wide).astype(int)) - shift
            results["digits"] = lib.cumsum(wide.at[0].add(shift)) - shift
            return jax.tree.map(lambda y: y.astype(np.float32), results)

    with jax.enable_x64(not outside):
        want = jax.tree.map(np.asarray, jax.jit(lambda x: inside(JAX, x))(X))
    with jax.enable_x64(outside):
        run = jax.jit(lambda x: inside(jax_scan, x))
        assert_alike(run(X), want)
        assert_alike(jax.tree.map(lambda y: y[0], jax.vmap(run)(X[None])), want)


@SCANS
def test_the_gradient_of_a_block_with_x64(native, name):
    @jax.jit
    def total(x):
        with jax.enable_x64():
            wide = jax_scan.cumsum(x.astype(float))
            return SMOOTH[name](jax_scan, wide).astype(np.float32).sum()

    assert_alike(jax.grad(total)(X), jax.grad(lambda x: SMOOTH[name](JAX, x.cumsum()).sum())(X))


def test_a_block_may_allow_promotion(backend):
    def mixed(x):
        with jax.numpy_dtype_promotion("standard"):
            return jax_scan.cumsum(x, dtype=float), jax_scan.searchsorted(X, x)

    with jax.numpy_dtype_promotion("strict"):
        assert jax.jit(mixed)(np.int8([0, 9]))[1].tolist() == [0, 5]


def test_an_operator_takes_the_branch_of_its_platform(native):
    def scan(on_cpu):
        def op(a, b):
            return lax.platform_dependent(a, b, cpu=on_cpu, default=jnp.minimum)

        return jax_scan.associative_scan(op, jnp.array([1, 3, 2])).tolist()

    assert scan(jnp.maximum) == jax_scan.cummax(jnp.array([1, 3, 2])).tolist() == [1, 3, 3]
    assert scan(jnp.add) == [1, 4, 6]


def test_a_scalar_has_an_axis(backend):
    assert jax_scan.cumprod(2, axis=0).tolist() == jax_scan.cumsum(2, axis=-1).tolist() == [2]
    with pytest.raises(ValueError, match="axis=1"):
        jax_scan.cumsum(2, axis=1)


def test_symbolic_sizes(backend):
    def both(x):
        return everything(jax_scan, x), gradients(jax_scan, x), jax_scan.searchsorted(x[1:], X)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    platform = {"gpu": "cuda", "cpu": "cpu"}[get_default_device().platform]
    options = {"platforms": [platform], "disabled_checks": jax_scan.export_checks()}
    exported = jax.export.export(jax.jit(both), **options)(spec)
    for x in np.sort(X), X[:1]:
        want = jax.jit(lambda x: (everything(JAX, x), gradients(JAX, x)))(x)
        assert_alike(exported.call(x), (*want, np.int32(np.searchsorted(x[1:], X))))


@pytest.mark.emulated
@pytest.mark.parametrize("op", [affine, lambda p, q: (p[0] * q[0] * 1, q[0] * p[1] * 1 + q[1])])
def test_a_replicated_leaf_stays_replicated(without_native, rng, op):
    a, b = np.float32(rng.random((6, 1))), np.float32(rng.random((6, 4)))
    specs = P(), P(None, "t")

    def both(scan, a, b):
        ys, pull_back = jax.vjp(lambda a, b: scan(op, (a, b)), a, b)
        return ys, pull_back(ys)

    want = jax.tree.map(np.asarray, jax.jit(both, static_argnums=0)(lax.associative_scan, a, b))

    def local(a, b):
        return both(jax_scan.associative_scan, a, b)

    mesh = mesh_of("explicit", (4,), ("t",))
    with jax.set_mesh(mesh):
        placed = jax.device_put((a, b), specs)
        for run in local, jax.shard_map(local, in_specs=specs, out_specs=(specs, specs)):
            got = jax.jit(run)(*placed)
            assert got[0][0].sharding.is_fully_replicated
            assert_alike(got, want)


@pytest.mark.parametrize("offset", [1, 4])
def test_an_array_imported_from_an_unaligned_slice(native, rng, offset):
    x = np.float32(rng.uniform(0.5, 1.5, 64))[offset:][:40]
    imported = jnp.from_dlpack(x)
    assert_alike(everything(jax_scan, imported), jax.jit(lambda x: everything(JAX, x))(x))


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.hessian])
def test_forward_mode_in_a_python_float_that_an_operator_closes_over(derivative):
    def of(scan):
        return derivative(lambda c: scan(lambda a, b: a + b + c * a * b, X).sum())(2.0)

    assert_alike(of(jax_scan.associative_scan), of(lax.associative_scan))
