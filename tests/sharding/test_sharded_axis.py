"""Scans along an axis that is split among four host devices."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from affine_maps import maps, mirrored
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import COLLECTIVE, mesh_of, split
from reference import assert_close, assert_equal

import jax_scan
from benchmarks.plain import affine

pytestmark = pytest.mark.emulated

N = 24
# Segments that start and end on a border of the shards, that span a whole shard, and of one step.
KEYS = np.repeat([0, 1, 0, 2, 3, 4], [6, 2, 11, 1, 3, 1]).astype(np.int32)
RESET = np.diff(KEYS, prepend=0) != 0


both_modes = pytest.mark.parametrize("mode", ["explicit", "shard_map"])


@pytest.mark.parametrize("op", reference.OPERATORS)
@pytest.mark.sampled
def test_each_operator(kernels, rng, op):
    x = reference.scan_input(rng, (2, N), "float32" if op == "logaddexp" else "int32", op)
    got, _ = split(functools.partial(jax_scan.scan, op=op), "shard_map", x)
    (assert_close if op == "logaddexp" else assert_equal)(got, reference.scan(x, op))


@pytest.mark.parametrize(("mode", "reverse"), [("explicit", False), ("shard_map", True)])
@pytest.mark.parametrize("op", ["add", "max"])
@pytest.mark.sampled
def test_options(backend, rng, op, mode, reverse):
    x, init = reference.scan_input(rng, (2, N, 3), "float32"), np.float32([1, -200, 90])
    options = [{}, {"init": init}, {"init": init, "exclusive": True}]

    def scans(x, keys, axis_name):
        fixed = {"op": op, "axis": 1, "reverse": reverse, "axis_name": axis_name}
        results = [jax_scan.scan(x, **fixed, **own) for own in options]
        results += [jax_scan.scan(x, reset=keys % 2 == 1, **fixed, **own) for own in options]
        results += [jax_scan.scan_by_key(keys, x, **fixed, **own) for own in options]
        return *results, jax_scan.scan_by_key((keys // 2, keys % 2, 7), x, **fixed)

    keys, plain = KEYS[None, :, None], functools.partial(reference.scan, x, op, axis=1)
    cuts = {}, {"reset": keys % 2 == 1}, {"keys": keys}
    want = [plain(reverse=reverse, **cut, **own) for cut in cuts for own in options]
    for got, whole in zip(split(scans, mode, x, keys)[0], [*want, want[6]], strict=True):
        assert_equal(got, whole)


@pytest.mark.parametrize(("mode", "reverse"), [("explicit", True), ("shard_map", False)])
@pytest.mark.sampled
def test_a_recurrence_and_its_gradient(backend, rng, mode, reverse):
    a, b, cotangent = reference.scan_input(rng, (3, 2, N), "float32", "mul")

    def everything(a, b, cotangent, reset, axis_name):
        results = []
        for options in {}, {"init": 2}, {"init": 2, "reset": reset}:
            fixed = {"reverse": reverse, "axis_name": axis_name, **options}
            h, pull_back = jax.vjp(functools.partial(jax_scan.linear_recurrence, **fixed), a, b)
            results += [h, *pull_back(cotangent)]
        return *results, jax_scan.linear_recurrence(-1, b, reverse=reverse, axis_name=axis_name)

    want = []
    for options in {}, {"init": 2}, {"init": 2, "reset": RESET}:
        want.append(reference.recurrence(a, b, reverse=reverse, **options))
        want += reference.recurrence_vjp(a, b, cotangent, reverse=reverse, **options)
    want.append(reference.recurrence(np.float32(-1), b, reverse=reverse))
    for got, whole in zip(
        split(everything, mode, a, b, cotangent, RESET[None])[0], want, strict=True
    ):
        assert_equal(got, whole)


@pytest.mark.parametrize(("mode", "reverse"), [("explicit", False), ("shard_map", True)])
@pytest.mark.sampled
def test_a_function(without_native, rng, mode, reverse):
    leaves, init = maps(rng, (2, N)), (np.uint32(3), np.uint32(5))
    options = [{}, {"init": init}, {"init": init, "exclusive": True}]

    def scans(a, b, reset, axis_name):
        fixed = {"reverse": reverse, "axis_name": axis_name}
        cuts = {}, {"reset": reset}
        return [
            jax_scan.scan((a, b), mirrored, **fixed, **cut, **own)
            for cut in cuts
            for own in options
        ]

    plain = functools.partial(reference.serial, mirrored, leaves, 1, reverse=reverse)
    want = [plain(starts=starts, **own) for starts in (None, RESET) for own in options]
    jax.tree.map(assert_equal, split(scans, mode, *leaves, RESET[None])[0], want)


@both_modes
@pytest.mark.sampled
def test_gradients_are_those_of_one_device(kernels, rng, mode):
    """Ties, zeros and infinities lie on borders. No NaN leaves its segment, nor reaches `rate`."""
    x = np.float32(rng.integers(0, 3, (2, N)))
    x[0, 7] = np.nan

    def gradients(x, keys, axis_name=None):
        def of(op, x):
            y, pull_back = jax.vjp(
                lambda x: jax_scan.scan_by_key(keys, x, op, axis_name=axis_name), x
            )
            return pull_back(jnp.ones_like(y))[0]

        named = [of(op, x) for op in ("add", "mul", "max")]
        return *named, of("logaddexp", jnp.log(x)), of(lambda p, q: p + q + p * q / 8, x)

    got, want = split(gradients, mode, x, KEYS[None])[0], jax.jit(gradients)(x, KEYS[None])
    for split_up, whole in zip(got, want, strict=True):
        assert np.isfinite(np.asarray(split_up)[:, KEYS != 1]).all()
        assert_close(np.asarray(split_up)[:, KEYS != 1], np.asarray(whole)[:, KEYS != 1])


def test_the_gradients_of_init_and_of_a_closed_over_value(kernels, rng):
    x = np.float32(rng.random((N, 2)))

    def loss(init, rate, x):
        compounded = jax_scan.scan(x / 9, lambda p, q: p + q + rate * p * q, axis=0, init=init)
        return (compounded + jax_scan.linear_recurrence(rate, x, axis=0, init=init)).sum()

    run = jax.jit(jax.grad(loss, (0, 1)))
    want = jax.tree.map(np.asarray, run(0.5, 0.25, x))
    with jax.set_mesh(mesh_of("explicit")):
        placed = jax.device_put((np.float32(0.5), np.float32(0.25), x), (P(), P(), P("a", "b")))
        jax.tree.map(assert_close, run(*placed), want)


@both_modes
@pytest.mark.sampled
def test_the_bytes_exchanged_do_not_grow_with_the_length(kernels, mode):
    def everything(x, axis_name):
        def total(x):
            keyed = jax_scan.scan_by_key(x > 0, x, exclusive=True, axis_name=axis_name)
            filled = jax_scan.scan(x, lambda p, q: jnp.where(q > 0, q, p), axis_name=axis_name)
            return keyed + filled + jax_scan.linear_recurrence(x, x, axis_name=axis_name)

        y, pull_back = jax.vjp(total, x)
        return pull_back(y)[0]

    def exchanged(n):
        text = split(everything, mode, np.ones((3, n), np.float32))[1].as_text()
        shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(COLLECTIVE, text)))
        return [math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes]

    short, long = exchanged(N), exchanged(50 * N)
    assert sum(short) == sum(long)
    assert max(long) == 3 * 4  # an element for each row and shard


def test_a_sum_stays_monotone_and_rounds_once(kernels, rng):
    x = np.float32(rng.random((99, N)) * (rng.random((99, N)) < 0.5))
    steps = np.diff(split(jax_scan.scan, "shard_map", x)[0], prepend=0)
    assert (steps >= 0).all()
    assert (steps[x == 0] == 0).all()
    ones = np.ones((1, 2000), jnp.bfloat16)
    assert_equal(split(jax_scan.scan, "shard_map", ones)[0], reference.scan(ones))


def test_drop_ins_on_an_explicit_mesh(kernels, rng):
    """Called eagerly, with a split batch, with one step to a shard, and with two mesh axes."""
    x = rng.integers(0, 9, (4, 2, 2), np.int32)
    for spec in P("a", "b"), P(("b", "a")):
        placed = jax.device_put(x, NamedSharding(mesh_of("explicit"), spec))
        summed = jax_scan.cumsum(placed, 0)
        assert_equal(summed, reference.scan(x, axis=0))
        assert summed.sharding.is_equivalent_to(placed.sharding, 3)
        assert_equal(jax.vmap(jax_scan.cummax, 2, 2)(placed), reference.scan(x, "max", axis=0))
    products = jax_scan.associative_scan(jnp.matmul, placed)
    assert_equal(products, reference.serial(lambda p, q: (p[0] @ q[0],), (x,))[0])


def test_every_shard_may_hold_the_same_values(kernels):
    def counts(x, axis_name):
        return jax_scan.scan(jnp.ones((1, 2)), axis_name=axis_name), jax_scan.scan(
            x[:, :0], axis_name=axis_name
        )

    assert split(counts, "shard_map", np.ones((1, 8)))[0][0].tolist() == [list(range(1, 9))]


@pytest.mark.parametrize("how", ["vmap", "unchecked shard_map"])
def test_other_named_axes(kernels, rng, how):
    x = reference.scan_input(rng, (4, 6), "float32", "mul")
    function = functools.partial(jax_scan.scan, op="mul", axis_name="t")
    if how == "vmap":
        mapped = jax.vmap(function, axis_name="t")
    else:
        mesh, x = mesh_of("auto", (4,), ("t",)), x.ravel()
        mapped = jax.shard_map(
            function, mesh=mesh, in_specs=P("t"), out_specs=P("t"), check_vma=False
        )
    products = np.cumprod(x).reshape(x.shape)
    got, gradient = jax.jit(lambda x: (mapped(x), jax.grad(lambda x: mapped(x).sum())(x)))(x)
    assert_equal(got, products)
    assert_equal(gradient, reference.scan(products.ravel(), reverse=True).reshape(x.shape) * x)


def test_a_gate_that_plays_no_part_stays_out_of_the_gradient(backend):
    """Those at starts are NaN, and the product of the first shard's overflows."""
    a, b, reset = np.full((3, N), 0.5, np.float32), np.ones((3, N), np.float32), np.arange(N) == 8
    a[0, 0], a[1, 8], a[2, :5], b[2, :5] = np.nan, np.nan, 1e20, 0

    def gradients(a, b, reset, axis_name=None):
        def one(a, b, **options):
            h, pull_back = jax.vjp(
                lambda a: jax_scan.linear_recurrence(a, b, axis_name=axis_name, **options), a
            )
            return pull_back(jnp.ones_like(h))[0]

        return one(a, b)[::2, :], one(a, b, reset=reset)[:2]

    for got in split(gradients, "shard_map", a, b, reset[None])[0]:
        assert np.isfinite(np.asarray(got)[:, 5:]).all()
        assert np.isfinite(np.asarray(got)[0]).all()


@pytest.mark.parametrize("spec", [P("a"), P("b", "a")], ids=str)
@pytest.mark.sampled
def test_whole_operands_beside_a_split_one(kernels, rng, spec):
    x = np.float32(rng.integers(-2, 3, (4, 8)))

    def everything(y):
        ops = "add", "max", lambda p, q: jnp.where(q > 0, q, p)
        scans = [jax_scan.scan(y, op, reset=x > 1, init=x[:, 0]) for op in ops]
        scans += [jax_scan.scan_by_key(y, x, ops[2]), jax_scan.scan(x, ops[2], init=y.sum(1))]
        return (
            *scans,
            jax_scan.linear_recurrence(y, x),
            jax_scan.linear_recurrence(2, y, reset=x > 1),
        )

    want = jax.tree.map(np.asarray, jax.jit(everything)(x))
    with jax.set_mesh(mesh_of("explicit")):
        jax.tree.map(assert_equal, jax.jit(everything)(jax.device_put(x, spec)), want)


def test_a_recurrence_transposes(native):
    with jax.set_mesh(mesh_of("explicit")):
        ones = jax.device_put(np.ones(4, np.float32), P("a"))
        transposed = jax.linear_transpose(lambda b: jax_scan.linear_recurrence(2, b), ones)
        assert transposed(ones)[0].tolist() == [15, 7, 3, 1]


def test_a_repeated_eager_call_compiles_nothing(kernels):
    x = jax.device_put(np.int32([1, 0, 0, 2]), NamedSharding(mesh_of("explicit"), P("a")))
    counts = []
    for _ in range(2):
        with jax.set_mesh(x.sharding.mesh):
            assert jax_scan.scan(x, lambda p, q: jnp.where(q > 0, q, p)).tolist() == [1, 1, 1, 2]
        counts.append(len(kernels))
    assert counts[0] == counts[1]


def test_symbolic_sizes_are_refused():
    sharding = NamedSharding(mesh_of("explicit"), P(None, "a"))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8"), "f4", sharding=sharding)
    with pytest.raises(ValueError, match="symbolic sizes"):
        jax.eval_shape(jax_scan.scan, spec)


def fill_forward(earlier, later):
    return jnp.where(later > 0, later, earlier)


def filled_forward(x, starts=None):
    fill = lambda p, q: (np.where(q[0] > 0, *q, *p),)  # noqa: E731
    return np.float32(reference.serial(fill, (x,), 1, starts=starts, init=(np.float32(-1),))[0])


@pytest.mark.parametrize("way", ["one device", "beside axis_name", "no mesh is set"])
def test_a_function_with_options_on_an_unusual_mesh(without_native, rng, way):
    x = np.float32(rng.integers(-9, 3, (4, N)))
    mesh = mesh_of("explicit", (4, 1) if way == "one device" else (2, 2))
    spec = P(None, ("a", "b")) if way == "beside axis_name" else P("a", "b")
    scan = functools.partial(jax_scan.scan, op=fill_forward, init=-1.0)
    placed, starts = jax.device_put(x, NamedSharding(mesh, spec)), None
    if way == "no mesh is set":
        got, starts = scan(placed, reset=RESET), RESET
    else:
        if way == "beside axis_name":
            specs = {"in_specs": P(None, "a"), "out_specs": P(None, "a"), "axis_names": {"a"}}
            scan = jax.shard_map(functools.partial(scan, axis_name="a"), mesh=mesh, **specs)
        with jax.set_mesh(mesh):
            got = jax.jit(scan)(placed)
    assert_equal(got, filled_forward(x, starts))
    assert got.sharding.is_equivalent_to(placed.sharding, 2)


def test_a_recognised_gate_may_be_sharded_unlike_its_leaf(kernels, rng):
    a, b = (np.float32(rng.integers(-1, 2, (rows, N))) for rows in (1, 4))
    with jax.set_mesh(mesh_of("explicit")):
        placed = jax.device_put((a, b), (P(None, "a"), P("a")))
        got = jax.jit(lambda *xs: jax_scan.associative_scan(affine, xs, axis=1))(*placed)
    assert_equal(got[1], reference.recurrence(a, b, axis=1))
