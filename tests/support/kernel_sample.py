"""Calls that between them reach every kernel, regime and operator.

test_compiler.py compiles them. Run as a script, which test_stress.py does under compute-sanitizer,
this runs them and checks their answers.
"""

import functools
from typing import NamedTuple

import fused_programs
import jax
import jax.numpy as jnp
import numpy as np
import reference
import statistics_reference
from comparators import keyless
from overrides import borrow_limits, override
from small_tiles import NEVER_SERIAL

import jax_scan
from benchmarks.operators import STYLES
from jax_scan._backends.cuda.sort.task import SortBudget


class Call(NamedTuple):
    function: object
    plain: object
    arguments: tuple


def _scan(rng, shape, dtype, op="add", key=None, **options):
    x, options = reference.scan_input(rng, shape, dtype, op), {"op": op, "axis": 1, **options}
    plain = functools.partial(reference.scan, **options)
    if key is None:
        return Call(functools.partial(jax_scan.scan, **options), plain, (x,))
    keys = reference.segment_keys(rng, shape, 1, length=shape[1] / 4).astype(key)
    function = functools.partial(jax_scan.scan_by_key, **options)
    return Call(function, lambda keys, x: plain(x, keys=keys), (keys, x))


def _product_gradient(rng, shape, dtype):
    def plain(x):  # x is its own inverse
        return reference.scan(reference.scan(x, "mul", axis=1), axis=1, reverse=True) * x

    function = jax.grad(lambda x: jax_scan.scan(x, "mul", axis=1).sum())
    return Call(function, plain, (reference.scan_input(rng, shape, dtype, "mul"),))


def _recurrence_gradient(rng, shape, dtype, reverse):
    a, b = reference.scan_input(rng, (2, *shape), dtype, "mul")
    options = {"reset": rng.random(shape) < 0.01, "init": 2, "reverse": reverse}

    def function(a, b):
        solve = functools.partial(jax_scan.linear_recurrence, axis=1, **options)
        return jnp.stack(jax.vjp(solve, a, b)[1](b))

    return Call(
        function, lambda a, b: np.stack(reference.recurrence_vjp(a, b, b, **options)), (a, b)
    )


def _recurrence(rng, gates, shape, dtype):
    a, b = (reference.scan_input(rng, s, dtype, "mul") for s in (gates, shape))
    pair = jax_scan.linear_recurrence, reference.recurrence
    return Call(*(functools.partial(f, axis=1) for f in pair), (a, b))


def _sort(rng, shape, dtype, descending=False):
    def plain(keys):
        return np.take_along_axis(keys, reference.argsort(keys, 1, descending), 1)

    function = functools.partial(jax_scan.mergesort, axis=1, descending=descending)
    return Call(function, plain, (reference.sort_input(rng, shape, dtype),))


def _argsort(rng, shape, dtype):
    function, plain = (functools.partial(f, axis=1) for f in (jax_scan.argsort, reference.argsort))
    return Call(function, plain, (reference.sort_input(rng, shape, dtype),))


def _even_sort(rng, shape, dtype=np.uint32, limit=2**32):
    return _argsort(rng, 1, dtype)._replace(arguments=(rng.integers(0, limit, shape, dtype),))


def _style(rng, name, n, x64=True):
    style = STYLES[name]

    def function(*leaves):
        return jax_scan.associative_scan(style.operator(jax.numpy), leaves, style.reverse)[1]

    def plain(*leaves):
        return reference.serial(style.operator(np), leaves, reverse=style.reverse)[1]

    with jax.enable_x64(x64):
        return Call(function, plain, style.inputs(rng, n))


def _matrices(rng, shape, dtype):
    x = rng.integers(0, 99, shape).astype(dtype) * 2 + np.eye(shape[-1], dtype=dtype)
    function = functools.partial(jax_scan.associative_scan, jax.numpy.matmul, axis=1)
    return Call(function, lambda x: reference.serial(lambda p, q: (p[0] @ q[0],), (x,), 1)[0], (x,))


def _solved_chain(rng, shape):
    """The gradient of products of inverses. The reference takes a tiny imaginary step."""
    x = np.linalg.qr(rng.normal(size=shape))[0]

    def product(xp, a, b):
        return xp.linalg.solve(xp.linalg.inv(a), b)

    def function(x):
        def total(x):
            ys = jax_scan.associative_scan(functools.partial(product, jnp), x)
            return ys.mean(), ys

        gradient, ys = jax.grad(total, has_aux=True)(x)
        return jnp.append(ys, jnp.vdot(gradient, x) / len(x))

    def plain(x):
        (ys,) = reference.serial(lambda p, q: (product(np, *p, *q),), (x * (1 + 1e-30j),))
        return np.append(ys.real, 1e30 * ys.mean().imag / len(x))

    return Call(function, plain, (x,))


def _compared(rng, shape, dtype):
    keys, table = rng.integers(0, 50, shape).astype(dtype), rng.permutation(50) // 2

    def function(keys, table):
        return jax_scan.mergesort(
            keys, -keys, axis=1, less=keyless(lambda a, b: table[a] < table[b])
        )[1]

    def plain(keys, table):
        return np.take_along_axis(-keys, reference.argsort(table[keys], 1), 1)

    return Call(function, plain, (keys, table))


def _misordered(rng, n):
    def function(keys):
        return jax_scan.sort(jax_scan.mergesort(keys, less=lambda a, b: a * b % 3 == 0))

    return Call(function, np.sort, (rng.integers(0, 999, n, np.int32),))


def _top_k(rng, shape, dtype, k, *, tied=False):
    x = reference.sort_input(rng, shape, dtype) if tied else rng.normal(size=shape).astype(dtype)
    return Call(
        lambda x: jax_scan.top_k(x, k, axis=1)[1], lambda x: reference.top_k(x, k, 1)[1], (x,)
    )


def _quantiles(rng, shape, dtype, q):
    options = {"q": np.float32(q), "axis": 1, "method": "midpoint"}
    return Call(
        lambda x: jax_scan.quantile(x, **options).astype(np.float64),
        functools.partial(statistics_reference.quantile, **options),
        (rng.integers(-60, 60, shape).astype(dtype) ** (3 if dtype[-2:] in "32 64" else 1),),
    )


def _median(rng, shape):
    pair = (functools.partial(lib.median, axis=1) for lib in (jax_scan, np))
    return Call(*pair, (rng.normal(size=shape).astype(np.float32),))


def _top_p(rng, shape, dtype):
    pair = (functools.partial(lib.top_p, p=0.9) for lib in (jax_scan, statistics_reference))
    return Call(*pair, ((rng.normal(size=shape) * 24).round().astype(dtype) / np.array(8, dtype),))


def _segments(rng, name, shape, dtype, count, is_sorted=True):
    ids = statistics_reference.uneven_ids(rng, shape[0], count)
    return Call(
        lambda *xs: getattr(jax_scan, f"segment_{name}")(*xs, count, is_sorted),
        functools.partial(statistics_reference.segments, name, count=count),
        (reference.scan_input(rng, shape, dtype), ids if is_sorted else rng.permutation(ids)),
    )


def _argwhere(rng, shape, dtype, size):
    function = jax.vmap(functools.partial(jax_scan.argwhere, size=size))
    x = (rng.random(shape) < 0.3).astype(dtype)
    return Call(function, lambda x: np.stack([reference.argwhere(row, size) for row in x]), (x,))


def _search(rng, rows, n, count, dtype):
    tables, queries = (rng.integers(0, 9999, (rows, size)).astype(dtype) for size in (n, count))

    def plain(tables, queries):
        return np.stack(list(map(reference.searchsorted, tables, queries)))

    return Call(jax.vmap(jax_scan.searchsorted), plain, (np.sort(tables), queries))


def _loop(rng, step, state, *shapes, dtype="float64"):
    """A loop along axis 1 of all arrays but the last, which the body closes over, and its gradient.

    The reference takes a tiny imaginary step along the inputs, which gives a derivative exactly.
    """
    arrays = tuple(rng.uniform(-1, 1, shape).astype(dtype) for shape in shapes)

    def states(*arrays):
        xs, body = [x.swapaxes(0, 1) for x in arrays[:-1]], functools.partial(step, jnp, arrays[-1])
        ys = jax_scan.lax.scan(body, jnp.zeros(state, dtype), xs)[1].ravel()
        return ys.mean(), ys

    def run(*arrays):
        gradients, ys = jax.grad(lambda own: states(*own), has_aux=True)(arrays)
        return jnp.append(ys, sum(map(jnp.vdot, gradients, arrays)))

    def plain(*arrays):
        *xs, shared = (np.float64(x) * (1 + 1e-30j) for x in arrays)
        h, ys = np.zeros(state), []
        for now in zip(*(x.swapaxes(0, 1) for x in xs), strict=True):
            h, y = step(np, shared, h, now)
            ys.append(y)
        return np.append(np.real(ys), 1e30 * np.mean(ys).imag)

    return Call(run, plain, arrays)


def _selective_step(lib, rates, h, now):
    x, b = now[0][..., None], now[1][:, None]
    h = lib.exp(-lib.exp(x) * rates[None] ** 2 - 1) * h + x * b
    return h, (h * b).sum(-1)


def _mixing_step(lib, weights, h, now):
    return (lib.sin(h @ weights / (1 + len(weights) // 3) + now[0]),) * 2


def _summing_step(lib, leak, h, now):
    h = lib.sin(leak[None] * h / 2 + now[0])
    return h, h.sum(-1)


def _widened_loop(rng):
    def run(x, shared):
        def step(h, now):
            return h + now[0][:, None] * now[1][None], h.sum(-1, "float32")

        return jax_scan.lax.scan(step, jnp.zeros((99, 16), x.dtype), (x, shared))[1]

    def plain(x, shared):
        steps = x.astype(np.float32) * shared.astype(np.float32).sum(-1, keepdims=True)
        return steps.cumsum(0) - steps

    return Call(
        run, plain, tuple(rng.integers(-1, 2, (301, n)).astype("bfloat16") for n in (99, 16))
    )


def _fused(rng, program, shape):
    def joined(lib, function):
        return lambda *xs: lib.concatenate([y.astype("int32").ravel() for y in function(*xs)])

    pair = map(joined, (jnp, np), fused_programs.pair(program, 1))
    return Call(*pair, fused_programs.inputs(rng, shape))


SAMPLE = {
    "fused neighbours": lambda rng: _fused(rng, fused_programs.neighbours, (2, 9001, 70)),
    "fused totals": lambda rng: _fused(rng, fused_programs.totals, (2, 30011)),
    "fused sums of columns": lambda rng: _fused(rng, fused_programs.across, (1, 20001, 24)),
    "fused whole rows": lambda rng: _fused(rng, fused_programs.whole_rows, (99, 301)),
    "fused whole columns": lambda rng: _fused(rng, fused_programs.whole_rows, (3, 70, 200)),
    "rounded selective loop": lambda rng: _loop(
        rng, _selective_step, (2, 70, 16), (2, 301, 70), (2, 301, 16), (70, 16)
    ),
    "rounded mixing loop": lambda rng: _loop(rng, _mixing_step, (7, 11), (7, 301, 11), (11, 11)),
    "rounded wide loop": lambda rng: _loop(rng, _mixing_step, (3, 70), (3, 19, 70), (70, 70)),
    "rounded gradient of weights": lambda rng: _loop(
        rng, _mixing_step, (9, 68), (9, 19, 68), (68, 68), dtype="float32"
    ),
    "rounded summing loop": lambda rng: _loop(rng, _summing_step, (3, 99), (3, 19, 99), (99,)),
    "loop with widened inputs": _widened_loop,
    "long rows": lambda rng: _scan(rng, (2, 150011), "float32"),
    "clustered rows": lambda rng: _scan(rng, (2, 30011), "float32"),
    "whole rows": lambda rng: _scan(rng, (3, 5001), "bfloat16", exclusive=True, init=0),
    "short rows": lambda rng: _scan(rng, (999, 32), "int32", "xor", reverse=True),
    "tiny rows": lambda rng: _scan(rng, (999, 3), "bool", "and"),
    "narrow columns": lambda rng: _scan(rng, (1, 99001, 3), "float16", "max"),
    "wide columns": lambda rng: _scan(rng, (1, 20001, 67), "float64", reverse=True),
    "short columns": lambda rng: _scan(rng, (3, 20, 301), "uint8", "or"),
    "keyed rows": lambda rng: _scan(rng, (1, 90011), "float32", key="int32", init=1),
    "keyed columns": lambda rng: _scan(rng, (1, 2001, 35), "int64", "min", "int8", reverse=True),
    "complex sum": lambda rng: _scan(rng, (1, 9001), "complex128", key="complex64"),
    "logaddexp": lambda rng: _scan(rng, (1, 30011), "float32", "logaddexp"),
    "complex logaddexp": lambda rng: _scan(rng, (5, 99), "complex64", "logaddexp"),
    "shared gates": lambda rng: _recurrence(rng, (48,), (2, 999, 48), "complex64"),
    "gates by step": lambda rng: _recurrence(rng, (999, 1), (2, 999, 48), "float32"),
    "backward rows": lambda rng: _recurrence_gradient(rng, (1, 70001), "float32", False),
    "backward columns": lambda rng: _recurrence_gradient(rng, (1, 9001, 70), "float32", True),
    "product gradient": lambda rng: _product_gradient(rng, (1, 30011), "float32"),
    "tuples in a cluster": lambda rng: _matrices(rng, (2, 3001, 2, 2), "uint32"),
    "tuples that look back": lambda rng: _matrices(rng, (1, 90001, 2, 2), "uint32"),
    "rounded tuples with a shared flag": lambda rng: _style(rng, "S5 with resets", 9001, x64=False),
    "tree of short rows": lambda rng: _matrices(rng, (99, 7, 3, 3), "uint8"),
    "tree": lambda rng: _matrices(rng, (2, 9001, 3, 4, 4), "uint64"),
    "passes of teams in a warp": lambda rng: _matrices(rng, (3, 301, 13, 13), "uint32"),
    "passes of teams of warps": lambda rng: _matrices(rng, (1, 37, 36, 36), "uint32"),
    "rounded backward passes": lambda rng: _solved_chain(rng, (19, 2, 5, 5)),
    "rounded tree of packed blocks": lambda rng: _style(rng, "LinOSS", 3001),
    "rounded Kalman filter": lambda rng: _style(rng, "Kalman filter", 1001),
    "compared short rows": lambda rng: _compared(rng, (999, 70, 3), "int8"),
    "compared merges": lambda rng: _compared(rng, (2, 20001), "int64"),
    "long compared merges": lambda rng: _compared(rng, (2, 40003), "int32"),
    "compared at random": lambda rng: _misordered(rng, 20001),
    "short sorts": lambda rng: _argsort(rng, (9999, 19, 3), "float16"),
    "short sorts of wide columns": lambda rng: _argsort(rng, (99, 19, 300), "float32"),
    "transposed radix": lambda rng: _even_sort(rng, (1, 750003, 3), np.int32, 200),
    "one-warp radix": lambda rng: _argsort(rng, (99, 19, 3), "float16"),
    "block sort": lambda rng: _sort(rng, (2, 999), "int8", descending=True),
    "merges": lambda rng: _argsort(rng, (2, 20001), "float64"),
    "crowded bins": lambda rng: _argsort(rng, (300, 701), "float32"),
    "strided merges": lambda rng: _argsort(rng, (1, 12001, 3), "float64"),
    "widest records": lambda rng: _argsort(rng, (1, 12001), "complex128"),
    "strided block radix": lambda rng: _sort(rng, (1, 7001, 3), "float64"),
    "widest block radix": lambda rng: _sort(rng, (1, 7001), "complex128"),
    "block radix": lambda rng: _even_sort(rng, (3, 3001)),
    "skewed block radix": lambda rng: _sort(rng, (2, 2999, 2), "bfloat16"),
    "radix": lambda rng: _even_sort(rng, (2, 300001)),
    "bare radix": lambda rng: _sort(rng, (1, 99001), "float32"),
    "skewed radix": lambda rng: _argsort(rng, (1, 99001), "float16"),
    "top-k network": lambda rng: _top_k(rng, (999, 100), "float32", 6),
    "top-k network of columns": lambda rng: _top_k(rng, (2, 301, 999), "bfloat16", 3),
    "top-k of whole rows": lambda rng: _top_k(rng, (9, 3001), "float64", 40, tied=True),
    "top-k tree": lambda rng: _top_k(rng, (2, 900001), "float32", 1000),
    "transposed top-k tree": lambda rng: _top_k(rng, (1, 300001, 3), "int16", 40, tied=True),
    "top-k tree of columns": lambda rng: _top_k(rng, (1, 30001, 67), "int16", 40),
    "top-k by a select": lambda rng: _top_k(rng, (1, 1100001), "float32", 70001),
    "medians of columns": lambda rng: _median(rng, (2, 25, 999)),
    "median of a long row": lambda rng: _median(rng, (2, 300002)),
    "quantiles of short rows": lambda rng: _quantiles(rng, (999, 10), "int8", [0.25, 1]),
    "quantiles of rows": lambda rng: _quantiles(rng, (9, 3001), "float64", [0.25, 1]),
    "quantiles of long rows": lambda rng: _quantiles(rng, (2, 90001), "int64", [0, 0.5]),
    "nucleus of rows": lambda rng: _top_p(rng, (300, 999), "bfloat16"),
    "nucleus of long rows": lambda rng: _top_p(rng, (3, 50257), "float32"),
    "segment sums": lambda rng: _segments(rng, "sum", (300001,), "float32", 999),
    "segment sums of rows": lambda rng: _segments(rng, "sum", (9001, 24), "float16", 99, False),
    "segment maxima": lambda rng: _segments(rng, "max", (300001, 7), "float64", 999),
    "segment minima": lambda rng: _segments(rng, "min", (300001, 3), "int8", 9),
    "nonzero bytes": lambda rng: _argwhere(rng, (2, 700001), "bool", 300001),
    "nonzero matrices": lambda rng: _argwhere(rng, (9, 7, 33), "float64", 300),
    "search of small tables": lambda rng: _search(rng, 999, 65, 100, "float32"),
    "indexed search": lambda rng: _search(rng, 2, 300001, 200001, "float32"),
    "few searches": lambda rng: _search(rng, 1, 99999, 9, "complex64"),
}


def check(name):
    function, plain, arguments = SAMPLE[name](np.random.default_rng(0))
    rounds = "logaddexp" in name or "rounded" in name
    compare = reference.assert_close if rounds else reference.assert_equal
    compare(jax.jit(function)(*arguments), plain(*arguments))


def main():
    borrow_limits()
    # The kernels of very large sorts would take a sanitizer too long at their own sizes.
    override(budgets=(NEVER_SERIAL, SortBudget(least_copied_count=4000, least_compared_load=400)))
    for name in SAMPLE:
        print(name, flush=True)  # places what a sanitizer prints next
        check(name)
    print(f"{len(SAMPLE)} calls ran on {jax.default_backend()}")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
