"""Every public function against NumPy, on drawn shapes, types, options and transformations.

The examples are the same on each run. `--hypothesis-seed=N` tries others, and ten times as many.
"""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from reference import assert_close, assert_equal, assert_same_bits
from strategies import DTYPES, DTYPES_OF, FLOATS, INEXACT, INTEGERS, REAL, Draw, default_int

import jax_scan

EXAMPLES = {"emulator": 6, "gpu": 25, "xla": 8, "native": 30}


def holds_on(*paths):
    """Makes a test of a function of a `Draw`. The number of examples depends on the back end."""

    def decorate(check):
        @pytest.mark.parametrize("backend", paths, indirect=True)
        def test(backend, request, tmp_path_factory):
            path = request.node.callspec.params["backend"]
            if path == "small":
                path = "gpu" if jax.default_backend() == "gpu" else "emulator"
            hunt = request.config.getoption("hypothesis_seed")
            set_hypothesis_home_dir(tmp_path_factory.getbasetemp())  # not the checkout

            @hypothesis.seed(f"{request.node.name} {hunt}")  # else all tests would share one seed
            @hypothesis.settings(
                max_examples=EXAMPLES[path] * (1 if hunt is None else 10),
                derandomize=True,
                database=None,
                deadline=None,
                report_multiple_bugs=False,
                suppress_health_check=[hypothesis.HealthCheck.too_slow],
            )
            @hypothesis.given(st.data())
            def run(data):
                draw = Draw(data)
                with jax.enable_x64(draw.flag("x64")):
                    check(draw)

            run()

        return test

    return decorate


everywhere = holds_on("small", "xla", "native")
without_cpu_kernels = holds_on("small", "xla")


def comparison(op):
    def assert_nearly(got, want):
        assert got.dtype == want.dtype
        assert_close(got, want, roundings=2 if got.dtype.itemsize == 2 else 64)

    return assert_nearly if op == "logaddexp" else assert_equal


def identity(op, dtype):
    if dtype == np.bool_:
        return op in ("mul", "min", "and")
    if jnp.issubdtype(dtype, jnp.integer):
        low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        return {"mul": 1, "min": high, "max": low, "and": ~dtype.type(0)}.get(op, 0)
    top = complex(np.inf, np.inf) if dtype.kind == "c" else np.inf
    return {"add": 0, "mul": 1, "min": top, "max": -top, "logaddexp": -np.inf}[op]


def spread(marks, shape, axis):
    """Keys or resets in the values' shape."""
    if marks.ndim == 1:
        marks = np.expand_dims(marks, tuple(np.delete(range(len(shape)), axis)))
    return np.broadcast_to(marks, shape)


def reference_scan(x, *args, **options):
    return reference.scan(x, *args, **options) if x.size else x


def moved(tree, order, axis):
    """Each leaf in `order`, with its trailing axes."""

    def move(x):
        index = order.reshape(order.shape + (1,) * (x.ndim - order.ndim))
        return np.take_along_axis(x, index, axis % order.ndim)

    return jax.tree.map(move, tree)


def draw_cast(draw, op):
    """The input's type, the type asked for or None, and a maker of inputs."""
    dtype = draw.dtype(DTYPES_OF.get(op, DTYPES))
    if draw.choice("cast", [False, False, True]):
        source = draw.dtype(REAL, "source")
        return source, dtype, lambda shape: draw.cast_input(shape, source, op)
    return dtype, None, lambda shape: draw.scan_input(shape, dtype, op)


@everywhere
def test_numpy_cumulatives(draw):
    name = draw.choice("function", ["cumsum", "cumprod", "cumulative_sum", "cumulative_prod"])
    op = "add" if name.endswith("sum") else "mul"
    (shape, axis), (source, dtype, values) = draw.shape(), draw_cast(draw, op)
    options = draw.flags("include_initial") if "_" in name else {}
    if ("_" not in name or len(shape) == 1) and draw.flag("axis=None"):
        axis = None
    result = source if dtype is None else dtype
    if dtype is None and (source == np.bool_ or (name == "cumulative_sum" and source.kind in "iu")):
        result = jax.dtypes.canonicalize_dtype(np.uint64 if source.kind == "u" else np.int64)

    def expect(x):
        x, along = (x.ravel(), 0) if axis is None else (x, axis)
        want = reference_scan(x.astype(result), op, axis=along)
        return np.insert(want, 0, op == "mul", along) if options.get("include_initial") else want

    run = functools.partial(getattr(jax_scan, name), axis=axis, dtype=dtype, **options)
    draw.check(lambda: (values(shape),), run, expect)


@everywhere
def test_lax_cumulatives(draw):
    names = {"max": "max", "min": "min", "add": "sum", "mul": "prod", "logaddexp": "logsumexp"}
    op = draw.choice("op", list(names))
    shape, axis = draw.shape()
    numbers = [name for name in DTYPES if name != "bool"]
    dtype = draw.dtype({"add": numbers, "mul": numbers, **DTYPES_OF}.get(op, DTYPES))
    options = {"axis": axis, **draw.flags("reverse")}
    draw.check(
        lambda: (draw.scan_input(shape, dtype, op),),
        functools.partial(getattr(jax_scan.lax, f"cum{names[op]}"), **options),
        lambda x: reference_scan(x, op, **options),
        comparison(op),
    )


def check_named_scan(draw, shape, axis, make_marks, scan, as_options):
    """`scan` takes the keys or resets first, and `as_options` spells them for the reference."""
    op = draw.choice("op", list(reference.OPERATORS))
    source, dtype, values = draw_cast(draw, op)
    result = source if dtype is None else dtype
    options = {"axis": axis, **draw.flags("exclusive", "reverse")}
    kind = draw.choice("init", [None, "array", "number"])
    number = result.type(draw.integer("init", 0, 2)).item() if kind == "number" else None
    init_shape = draw.broadcastable("init", np.delete(shape, axis).tolist())
    if kind == "array" and jnp.result_type(source, result) == result:
        dtype = draw.choice("dtype=", [dtype, None])

    def make():
        init = draw.scan_input(init_shape, result, op) if kind == "array" else None
        return make_marks(), values(shape), init

    def run(marks, x, init):
        return scan(marks, x, op, init=number if init is None else init, dtype=dtype, **options)

    def expect(marks, x, init):
        init = number if init is None else init
        if init is None and options["exclusive"]:
            init = identity(op, result)
        return reference_scan(x.astype(result), op, init=init, **as_options(marks), **options)

    draw.check(make, run, expect, comparison(op))


def draw_resets(draw, shape, axis):
    """A maker of resets, or of None."""
    rate = draw.choice("resets", [None, 0.003, 0.05, 0.5])
    marks = draw.marks_shape("reset", shape, axis) if rate else None
    return lambda: np.asarray(draw.rng.random(marks) < rate) if rate else None


@everywhere
def test_scan(draw):
    shape, axis = draw.shape()
    check_named_scan(
        draw,
        shape,
        axis,
        draw_resets(draw, shape, axis),
        lambda reset, *args, **options: jax_scan.scan(*args, reset=reset, **options),
        lambda reset: {} if reset is None else {"reset": spread(reset, shape, axis)},
    )


@everywhere
def test_scan_by_key(draw):
    shape, axis = draw.shape()
    length = draw.choice("length of runs", [20, 2, 400])
    parts = [
        (draw.marks_shape("keys", shape, axis), draw.dtype(label="type of keys"))
        for _ in range(draw.choice("keys", [1, 1, 2, 3]))
    ]

    def make_part(marks, dtype):
        along = axis % len(shape) - len(shape) if len(marks) > 1 else -1
        if -along > len(marks):
            return draw.sort_input(marks, dtype)
        return draw.sort_input(3, dtype)[reference.runs(draw.rng, marks, along, length)]

    def make_keys():
        keys = tuple(make_part(*part) for part in parts)
        return keys if len(keys) > 1 else keys[0]

    def numbered_runs(keys):
        keys = [reference.widened(spread(part, shape, axis)) for part in jax.tree.leaves(keys)]
        changes = np.any([part != np.roll(part, 1, axis) for part in keys], 0)
        return {"keys": np.cumsum(changes, axis)}

    check_named_scan(draw, shape, axis, make_keys, jax_scan.scan_by_key, numbered_runs)


@everywhere
def test_linear_recurrence(draw):
    shape, axis = draw.shape()
    shapes = [draw.broadcastable("a or b", shape), shape][:: draw.choice("order", [1, -1])]
    dtypes = draw.dtype([*INEXACT, "int8"], "type of a"), draw.dtype(INEXACT, "type of b")
    result, resets = jnp.result_type(*dtypes), draw_resets(draw, shape, axis)
    options, has_init = {"axis": axis, **draw.flags("reverse")}, draw.flag("init")
    init_shape = draw.broadcastable("init", np.delete(shape, axis).tolist())

    def make():
        # Complex products of infinities depend on their grouping.
        values = draw.scan_input if result.kind != "c" else lambda *args: finite(*args, "add")
        a = draw.sprinkled(finite(shapes[0], dtypes[0], "mul"), [0])
        init = values(init_shape, result) if has_init else None
        return a, values(shapes[1], dtypes[1]), init, resets()

    def finite(shape, dtype, op):
        x = reference.scan_input(draw.rng, (1, *shape), dtype if dtype != np.int8 else "f4", op)
        return x.reshape(shape).astype(dtype)

    def run(a, b, init, reset):
        return jax_scan.linear_recurrence(a, b, init=init, reset=reset, **options)

    def expect(a, b, init, reset):
        b = np.broadcast_to(b, shape).astype(result)
        reset = None if reset is None else spread(reset, shape, axis)
        return reference_scan(b, gate=a, init=init, reset=reset, **options)

    draw.check(make, run, expect)


def affine(p, q):
    return q[0] * p[0], q[0] * p[1] + q[1]


def matrix_product(p, q):
    return (p[0] @ q[0],)


def last_marked(p, q):
    marked = (q[0] & 30) == 0
    return tuple(marked * new + ~marked * old for old, new in zip(p, q, strict=True))


@without_cpu_kernels
def test_operators_that_do_not_commute(draw):
    op = draw.choice("op", [matrix_product, affine, last_marked])
    (shape, axis), dtype = draw.shape(most_axes=3), draw.dtype(INTEGERS)
    state = (2, 2) if op is matrix_product else ()
    axis = axis % len(shape) if state else axis
    fn = jax_scan.heavy(op) if draw.flag("heavy") else op
    name = draw.choice("function", ["associative_scan", "scan", "scan_by_key"])
    options = {"axis": axis, **draw.flags("reverse")}
    has_init = name != "associative_scan" and draw.flag("init")
    has_marks = name == "scan_by_key" or (name == "scan" and draw.flag("reset"))
    options |= draw.flags("exclusive") if has_init else {}

    def leaves(shape):
        x = reference.scan_input(draw.rng, (2, *shape, *state), dtype)
        if state:  # an odd determinant, or the products would soon wrap to zero
            return (x[0] << 1 | np.array([[1, 1], [0, 1]], dtype),)
        return np.asarray(x[0] | 1), np.asarray(x[1])

    def make():
        init = leaves(np.delete(shape, axis).tolist()) if has_init else None
        return leaves(shape), init, reference.runs(draw.rng, shape[axis]) if has_marks else None

    def run(x, init, keys):
        if name == "associative_scan":
            return jax_scan.associative_scan(fn, x, **options)
        if name == "scan_by_key":
            return jax_scan.scan_by_key(keys, x, fn, init=init, **options)
        return jax_scan.scan(x, fn, init=init, reset=run_starts(keys), **options)

    def run_starts(keys):
        if keys is not None:
            return keys != keys[np.roll(np.arange(len(keys)), -1 if options["reverse"] else 1)]

    def expect(x, init, keys):
        with np.errstate(over="ignore"):
            return reference.serial(op, x, init=init, starts=run_starts(keys), **options)

    draw.check(make, run, expect)


@everywhere
def test_sort_and_argsort(draw):
    (shape, axis), dtype = draw.shape(), draw.dtype()
    name, descending = draw.choice("function", ["argsort", "sort"]), draw.flag("descending")
    axis = draw.choice("axis or None", [axis, axis, None])
    options = {"axis": axis, "descending": descending, "stable": not draw.flag("unstable")}
    if name == "argsort":
        options["dtype"] = draw.choice("type of indices", [None, np.uint16, np.int32])

    def expect(x):
        x, along = (x.ravel(), 0) if axis is None else (x, axis)
        if name == "argsort":
            return reference.argsort(x, along, descending).astype(options["dtype"] or default_int())
        ascending = moved(x, reference.argsort(x, along), along)
        return np.flip(ascending, along) if descending else ascending

    run = functools.partial(getattr(jax_scan, name), **options)
    draw.check(lambda: (draw.sort_input(shape, dtype),), run, expect, assert_same_bits)


def draw_keys(draw, shape, count):
    """A maker of tuples of keys, whose leading parts tie often enough for the last to matter."""
    dtypes = [draw.dtype(label="type of keys") for _ in range(count)]
    distinct = [4] * (count - 1) + [None]
    return lambda: tuple(map(functools.partial(draw.sort_input, shape), dtypes, distinct))


@everywhere
def test_sorts_of_several_arrays(draw):
    name = draw.choice("function", ["sort_key_val", "lexsort", "lax.sort"])
    (shape, axis), dtype = draw.shape(), draw.dtype(label="type of values")
    count = 1 if name == "sort_key_val" else draw.integer("keys", 1, 3)
    make_keys = draw_keys(draw, shape, count)

    def run(keys, values):
        if name == "lexsort":
            return jax_scan.lexsort(keys[::-1], axis)
        if name == "sort_key_val":
            return jax_scan.sort_key_val(*keys, values, axis)
        return jax_scan.lax.sort((*keys, values), axis, num_keys=count)

    def expect(keys, values):
        order = reference.argsort(keys, axis)
        if name == "lexsort":
            return order.astype(default_int())
        return moved((*keys, values), order, axis)

    draw.check(lambda: (make_keys(), draw.sort_input(shape, dtype)), run, expect, assert_same_bits)


@everywhere
def test_mergesort(draw):
    (shape, axis), count = draw.shape(), draw.integer("keys", 1, 3)
    make_keys, bare = draw_keys(draw, shape, count), count == 1 and draw.flag("bare key")
    descending = tuple(draw.flag("descending") for _ in range(count))
    descending = descending[0] if bare or draw.flag("one direction") else descending
    leaves = {
        name: (shape + draw.choice("trailing axes", [(), (), (3,), (2, 1), (0,)]), draw.dtype())
        for name in "abc"[: draw.choice("values", [1, 0, 2, 3])]
    }

    def make():
        keys, values = make_keys(), {name: draw.sort_input(*leaf) for name, leaf in leaves.items()}
        return keys[0] if bare else keys, values or None

    def expect(keys, values):
        order = reference.argsort(keys, axis, descending)
        return moved(keys if values is None else (keys, values), order, axis)

    run = functools.partial(jax_scan.mergesort, axis=axis, descending=descending)
    draw.check(make, run, expect, assert_same_bits)


@without_cpu_kernels
def test_mergesort_by_a_comparator(draw):
    (shape, axis), dtype = draw.shape(), draw.dtype(INTEGERS)
    by, descending = draw.choice("by", ["table", "remainder", "pair"]), draw.flag("descending")

    def rank(key, table):
        return key[0] ^ key[1] if by == "pair" else table[key & 15] if by == "table" else key % 7

    def make():
        keys = draw.sort_input(shape, dtype), draw.sort_input(shape, dtype)
        return keys if by == "pair" else keys[0], draw.small(shape, 999), draw.small(16)

    def run(keys, values, table):
        def less(a, b):
            return rank(a, jnp.asarray(table)) < rank(b, jnp.asarray(table))

        return jax_scan.mergesort(keys, values, axis=axis, descending=descending, less=less)

    def expect(keys, values, table):
        return moved((keys, values), reference.argsort(rank(keys, table), axis, descending), axis)

    draw.check(make, run, expect)


@everywhere
def test_top_k(draw):
    (shape, axis), dtype = draw.shape(), draw.dtype(REAL)
    k = min(draw.choice("k", [5, 1, 2, 0, 16, 33, 100, 300, 9999]), shape[axis])
    draw.check(
        lambda: (draw.sort_input(shape, dtype),),
        lambda x: tuple(jax_scan.top_k(x, k, axis=axis)),
        lambda x: reference.top_k(x, k, axis),
        assert_same_bits,
    )


@without_cpu_kernels
def test_nonzero_and_its_kin(draw):
    name = draw.choice("function", ["nonzero", "flatnonzero", "argwhere"])
    (shape, _), dtype = draw.shape(), draw.dtype()
    density = draw.choice("density", [0.5, 0.01, 1, 0])
    share = draw.choice("size over items", [0.3, None, 1, 0.01, 1.5, 0])
    size = None if share is None else int(np.ceil(share * max(np.prod(shape), 1)))
    fills = [None, -1, 7] + [tuple(range(-len(shape), 0))] * (name == "nonzero")
    fill = None if size is None else draw.choice("fill_value", fills)

    def make():
        x = draw.sort_input(shape, dtype)
        x[draw.rng.random(shape) >= density] = 0
        return (x,)

    def expect(x):
        count = np.count_nonzero(reference.widened(x)) if size is None else size
        x = x.ravel() if name == "flatnonzero" else x
        found = reference.argwhere(x, count, fill or 0).astype(default_int())
        return {"nonzero": tuple(found.T), "flatnonzero": found[:, 0], "argwhere": found}[name]

    run = functools.partial(getattr(jax_scan, name), size=size, fill_value=fill)
    draw.check(make, run, expect, traced=size is not None)


@without_cpu_kernels
def test_searchsorted(draw):
    length, shape, dtype = draw.length(), draw.shape(most_axes=3)[0], draw.dtype()
    shape = draw.choice("queries", [shape, shape, shape, ()])
    side, shuffled = draw.choice("side", ["left", "right"]), draw.flag("sorter")
    method = draw.choice("method", ["scan", "scan_unrolled", "sort", "compare_all"])

    def make():
        table, queries = draw.sort_input(length, dtype), draw.sort_input(shape, dtype)
        if length:
            hits = draw.rng.random(shape) < 0.5
            queries = np.where(hits, table[draw.rng.integers(length, size=shape)], queries)
        order = reference.argsort(table).astype(np.int32)
        return (table, order) if shuffled else (table[order], None), queries

    def run(table, queries):
        return jax_scan.searchsorted(table[0], queries, side, table[1], method=method)

    draw.check(make, run, lambda table, queries: reference.searchsorted(table[0], queries, side))


@everywhere
def test_accelerate(draw):
    (shape, axis), dtype = draw.shape(), draw.dtype([*FLOATS, *INTEGERS])
    axis, flag = axis % len(shape), draw.flag("reverse or descending")
    k = min(3, shape[-1])
    cases = {
        "cummax": (
            lambda x: jax.lax.cummax(x, axis, flag),
            lambda x: reference_scan(x, "max", axis=axis, reverse=flag),
        ),
        "cumsum": (lambda x: jnp.cumsum(x, axis), lambda x: reference_scan(x, axis=axis)),
        "argsort": (
            lambda x: jnp.argsort(x, axis, descending=flag),
            lambda x: reference.argsort(x, axis, flag).astype(default_int()),
        ),
        "sort": (lambda x: jnp.sort(x, axis), lambda x: moved(x, reference.argsort(x, axis), axis)),
        "top_k": (lambda x: tuple(jax.lax.top_k(x, k)), lambda x: reference.top_k(x, k)),
    }
    name = draw.choice("function", list(cases))
    (stock, expect), values = cases[name], draw.scan_input if "cum" in name else draw.sort_input
    inside = draw.choice("inside", [lambda fun: fun, jax.jit, jax.checkpoint])
    draw.check(lambda: (values(shape, dtype),), jax_scan.accelerate(inside(stock)), expect)


@pytest.mark.launches_nothing
@everywhere
def test_explain_names_the_operand(draw):
    (shape, axis), dtype = draw.shape(empty=False), draw.dtype(FLOATS)
    function = draw.choice("function", [jax_scan.scan, jax_scan.mergesort])
    text = jax_scan.explain(function, jax.ShapeDtypeStruct(shape, dtype), axis=axis)
    assert f"{dtype}{list(shape)} along axis {axis % len(shape)}" in text


@holds_on("small", "native")
def test_sums_are_monotone_and_repeatable(draw):
    (shape, axis), dtype = draw.shape(empty=False), draw.dtype(FLOATS)
    reverse, zeros = draw.flag("reverse"), draw.choice("zeros", [0.5, 0, 0.95])
    sizes = draw.rng.lognormal(-3, draw.choice("spread", [3, 0.1]), shape).clip(max=1000)
    x = (sizes * (draw.rng.random(shape) >= zeros)).astype(dtype)
    first, second = (jax_scan.scan(x, axis=axis, reverse=reverse) for _ in range(2))
    assert_same_bits(first, second)
    sums, x = (np.moveaxis(reference.widened(y), axis, 0)[:: 1 - 2 * reverse] for y in (first, x))
    assert (sums[1:] >= sums[:-1]).all()
    assert (sums[1:] == sums[:-1])[x[1:] == 0].all()


@everywhere
def test_tangents_are_exact_and_cotangents_adjoint(draw):
    name = draw.choice("function", ["recurrence", "add", "mul", "max", "sort", "top_k"])
    (shape, axis), flag = draw.shape(empty=False), draw.flag("reverse or descending")
    options = {"axis": axis, "reverse": flag}
    options["reset"] = draw.rng.random(shape) < 0.01 if draw.flag("reset") else None
    a = draw.sprinkled(draw.small(shape, [1, -1]), [0])
    b, da, db = (draw.small(shape) for _ in range(3))
    k = min(7, shape[axis])

    def run(a, b):
        if name == "recurrence":
            return jax_scan.linear_recurrence(a, b, **options)
        if name == "sort":
            return jax_scan.mergesort(b, axis=axis, descending=flag)
        if name == "top_k":
            return jax_scan.top_k(b, k, axis=axis)[0]
        return jax_scan.scan(a if name == "mul" else b, name, **options)

    def expected_tangent():
        if name == "recurrence":
            before = reference.recurrence(a, b, init=0, exclusive=True, **options)
            return reference.recurrence(a, da * before + db, **options)
        if name == "mul":
            before = reference.scan(a, "mul", init=1, exclusive=True, **options)
            return reference.recurrence(a, da * before, **options)
        if name == "max":
            leads = b == reference.scan(b, "max", **options)
            return reference.recurrence(~leads, leads * db, **options)
        if name == "add":
            return reference.scan(db, **options)
        order = (
            reference.argsort(b, axis, flag) if name == "sort" else reference.top_k(b, k, axis)[1]
        )
        return moved(db, order, axis)

    def dot(xs, ys):
        return sum(np.vdot(reference.widened(x), y) for x, y in zip(xs, ys, strict=True))

    want = expected_tangent()
    cotangent = draw.small(want.shape)
    tangent, pulled = jax.jit(
        lambda *x: (jax.jvp(run, x, (da, db))[1], jax.vjp(run, *x)[1](cotangent))
    )(a, b)
    assert_equal(tangent, want)
    assert dot(pulled, (da, db)) == dot([want], [cotangent])
