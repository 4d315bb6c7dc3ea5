"""vmap, control flow, remat, meshes and symbolic shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import assert_equal

import jax_scan
from jax_scan._backends.cuda import custom_call


def check_vmap(function, plain, arguments, in_axes):
    def member(i):
        pairs = zip(arguments, in_axes, strict=True)
        return plain(*(x if axis is None else x.take(i, axis) for x, axis in pairs))

    assert_equal(jax.vmap(function, in_axes)(*arguments), np.stack([member(i) for i in range(3)]))


def batched(rng, shape, axis, high):
    shape = shape if axis is None else (*shape[:axis], 3, *shape[axis:])
    return rng.integers(0, high, shape, np.int32)


@pytest.mark.parametrize(
    ("in_axes", "init_shape"),
    [
        ((0, 0, 0), (4,)),
        ((None, 1, None), (4,)),
        ((2, None, None), ()),
        ((0, 2, 1), (4,)),
        ((None, None, 0), ()),
        ((1, 1, 0), ()),
    ],
)
def test_vmap_of_scan(backend, rng, in_axes, init_shape):
    shapes = [(50, 4), (50, 4), init_shape]
    check_vmap(
        lambda keys, x, init: jax_scan.scan_by_key(keys, x, axis=0, init=init),
        lambda keys, x, init: reference.scan(x, axis=0, keys=keys, init=init),
        [batched(rng, *spec) for spec in zip(shapes, in_axes, (2, 99, 99), strict=True)],
        in_axes,
    )
    assert len(backend) <= 1  # one call serves the batch


@pytest.mark.parametrize("in_axes", [(None, 0, None), (1, None, None), (2, 0, 0), (None, None, 0)])
def test_vmap_of_recurrence(backend, rng, in_axes):
    shapes = [(20, 4), (20, 4), (20,)]
    check_vmap(
        lambda a, b, flags: jax_scan.linear_recurrence(a, b, axis=0, reset=flags == 0),
        lambda a, b, flags: reference.recurrence(a, b, axis=0, reset=flags[:, None] == 0),
        [batched(rng, *spec) for spec in zip(shapes, in_axes, (3, 9, 4), strict=True)],
        in_axes,
    )
    assert len(backend) <= 1


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobian_of_recurrence(backend, jacobian):
    a, b = np.float32([2, 3, 5]), np.float32([1, 10, 100])
    by_a, by_b = jacobian(jax_scan.linear_recurrence, (0, 1))(a, b)
    assert by_a.tolist() == [[0, 0, 0], [0, 1, 0], [0, 5, 13]]
    assert by_b.tolist() == [[1, 0, 0], [3, 1, 0], [15, 5, 1]]


@pytest.mark.parametrize("in_axes", [(0, 0), (2, None), (None, 1), (1, 2)])
def test_vmap_of_sort(backend, rng, in_axes):
    check_vmap(
        lambda keys, values: jax_scan.mergesort(keys, values, axis=0)[1],
        lambda keys, values: np.take_along_axis(values, reference.argsort(keys, 0), 0),
        [batched(rng, (50, 4), axis, 20) for axis in in_axes],
        in_axes,
    )
    assert len(backend) <= 1


def test_nested_vmap_of_grad(backend, rng):
    x = rng.integers(1, 3, (2, 5, 3)).astype(np.float32)
    gradient = jax.grad(lambda row: jax_scan.scan(jax_scan.sort(row), "mul")[-1])
    assert_equal(jax.vmap(jax.vmap(gradient, 1, 1))(x), x.prod(1, keepdims=True) / x)


def test_control_flow_and_remat(backend):
    @jax.checkpoint
    def step(x, flag):
        return lax.cond(flag, jax_scan.cumsum, jax_scan.sort, x), None

    def loss(x):
        return lax.scan(step, x, np.array([False, True, True]))[0][-1]

    value, gradient = jax.jit(jax.value_and_grad(loss))(np.float32([3, 1, 2]))
    assert (value, gradient.tolist()) == (10, [1, 3, 2])


def test_without_jit(backend):
    with jax.disable_jit():
        assert jax_scan.cumsum(jax_scan.argsort(np.array([3, 1, 2]))).tolist() == [1, 3, 3]


def pipeline(x):
    keyed = jax_scan.scan_by_key(np.arange(8) // 3, jax_scan.sort(x), "max", init=2, exclusive=True)
    decayed = jax_scan.linear_recurrence(x[:, :1] / 128, x, reset=np.arange(8) % 2 == 0)
    products = jax_scan.scan(x, "mul", reset=np.arange(8) % 2 == 0)
    return jax_scan.cumsum(keyed, 1) + jax_scan.argsort(x) + decayed + products


def plain_pipeline(x):
    keyed = reference.scan(np.sort(x), "max", keys=np.arange(8) // 3, init=2, exclusive=True)
    decayed = reference.recurrence(x[:, :1] / 128, x, reset=np.arange(8) % 2 == 0)
    products = reference.scan(x, "mul", reset=np.arange(8) % 2 == 0)
    return np.cumsum(keyed, 1) + reference.argsort(x).astype(x.dtype) + decayed + products


@pytest.mark.emulated
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_sharded_batch(backend, rng, mode):
    x = rng.permutation(96).reshape(12, 8).astype(np.float32)
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = Mesh(jax.devices("cpu"), "rows", axis_types=(kind,))
    function = pipeline
    if mode == "shard_map":
        function = jax.shard_map(pipeline, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    want_gradient = np.asarray(jax.jit(jax.grad(lambda x: pipeline(x).sum()))(x))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(x, NamedSharding(mesh, P("rows")))
        assert_equal(jax.jit(function)(sharded), plain_pipeline(x))
        assert_equal(jax.jit(jax.grad(lambda x: function(x).sum()))(sharded), want_gradient)


@pytest.mark.emulated
def test_a_sharded_working_axis_gives_the_whole_answer(backend, rng):
    x = rng.permutation(96).reshape(12, 8).astype(np.float32)
    sharding = NamedSharding(Mesh(jax.devices("cpu"), "steps"), P(None, "steps"))
    assert_equal(jax.jit(pipeline)(jax.device_put(x, sharding)), plain_pipeline(x))


@pytest.mark.parametrize("name", ["cumsum", "sort", "argsort"])
def test_an_explicitly_sharded_working_axis_raises_as_in_jax(name):
    mesh = Mesh(jax.devices("cpu"), "steps", axis_types=(AxisType.Explicit,))
    x = jax.device_put(np.ones(8, np.float32), NamedSharding(mesh, P("steps")))
    errors = []
    for library in jnp, jax_scan:
        with pytest.raises(Exception, match="shard") as caught:
            getattr(library, name)(x, axis=0)
        errors.append(caught.type)
    assert errors[0] is errors[1]


def test_results_vary_if_any_operand_does():
    mesh = Mesh(jax.devices("cpu"), "rows")
    for function in jax_scan.argsort, lambda keys: jax_scan.scan_by_key(keys, np.ones(2)):
        unsplit = jax.shard_map(function, mesh=mesh, in_specs=P("rows"), out_specs=P())
        with pytest.raises(ValueError, match="out_specs"):
            jax.eval_shape(unsplit, np.arange(8))


def test_one_plan_serves_any_size(kernels, rng):
    checks = [jax.export.DisabledSafetyCheck.custom_call(name) for name in custom_call.TARGETS]
    both = jax.jit(lambda x: (jax_scan.cumsum(x, 1), jax_scan.argsort(x, 1)))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("outer, n, inner"), np.int32)
    exported = jax.export.export(both, disabled_checks=checks)(spec)
    for shape in (1, 1, 1), (2, 300, 3), (1, 1000, 40):
        x = rng.integers(0, 99, shape, np.int32)
        sums, order = exported.call(x)
        assert_equal(sums, reference.scan(x, axis=1))
        assert_equal(order, reference.argsort(x, 1).astype(np.int32))
    assert len(kernels) == 2


def test_symbolic_sizes_with_broadcast_operands(kernels, rng):
    checks = [jax.export.DisabledSafetyCheck.custom_call(name) for name in custom_call.TARGETS]

    def gradients(a, b):
        return jax.vjp(lambda a, b: jax_scan.linear_recurrence(a, b, axis=1, init=2), a, b)[1](b)

    outer, n, inner = jax.export.symbolic_shape("outer, n, inner")
    specs = [jax.ShapeDtypeStruct(s, np.float32) for s in [(inner,), (outer, n, inner)]]
    exported = jax.export.export(jax.jit(gradients), disabled_checks=checks)(*specs)
    for shape in (1, 1, 1), (2, 200, 35):
        a, b = (reference.scan_input(rng, s, "float32", "mul") for s in (shape[2:], shape))
        da, db = reference.recurrence_vjp(np.broadcast_to(a, shape), b, b, init=2)
        for got, want in zip(exported.call(a, b), (da.sum((0, 1)), db), strict=True):
            assert_equal(got, want)


def test_a_symbolic_length_may_be_very_long(kernels):
    """Its scratch then has over 2^31 words."""
    checks = [jax.export.DisabledSafetyCheck.custom_call(custom_call.SORT)]
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    exported = jax.export.export(jax.jit(jax_scan.sort), disabled_checks=checks)(spec)
    compiled = jax.jit(exported.call).lower(jax.ShapeDtypeStruct((10**9,), np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes >= 16 * 10**9
    assert exported.call(np.float32([2, 1])).tolist() == [1, 2]


@pytest.mark.emulated
def test_a_replicated_operand_beside_a_split_one(backend, rng):
    keys, values = rng.integers(0, 4, (2, 4, 6)).astype(np.float32)
    mesh = Mesh(jax.devices("cpu"), "rows", axis_types=(AxisType.Explicit,))

    def loss(values, keys):
        moved = jax_scan.mergesort(keys, values)[1]
        decayed = jax_scan.linear_recurrence(keys[:, :1], values, reset=keys == 0)
        return (moved * keys + decayed + jax_scan.scan_by_key(keys, values, "mul")).sum()

    run = jax.jit(jax.value_and_grad(loss))
    want = jax.tree.map(np.asarray, run(values, keys))
    with jax.set_mesh(mesh):
        got = run(jax.device_put(values, P()), jax.device_put(keys, P("rows")))
    jax.tree.map(assert_equal, got, want)
