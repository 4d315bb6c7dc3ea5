"""Plain NumPy versions of the scans and sorts, inputs for them, and comparisons."""

import jax
import jax.numpy as jnp
import numpy as np

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
DTYPES = ["bool", *INTEGERS, *FLOATS, *COMPLEX]


def _logaddexp(a, b):
    return np.log(np.exp(a) + np.exp(b)) if np.iscomplexobj(a) else np.logaddexp(a, b)


OPERATORS = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "logaddexp": _logaddexp,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def widened(x):
    """Floats in double precision; other types unchanged, so that they wrap."""
    x = np.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        with np.errstate(invalid="ignore"):  # of signalling NaNs
            return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)
    return x


def scan(
    x,
    op="add",
    *,
    axis=-1,
    keys=None,
    reset=None,
    init=None,
    exclusive=False,
    reverse=False,
    gate=None,
):
    """One step at a time. With `gate`, it solves h[i] = gate[i] * h[i - 1] + x[i]."""

    def in_order(array):
        array = np.moveaxis(np.broadcast_to(widened(array), x.shape), axis, 0)
        return array[::-1] if reverse else array

    items = in_order(x)
    keys, reset = in_order(0 if keys is None else keys), in_order(False if reset is None else reset)
    gate = None if gate is None else in_order(gate)
    init = None if init is None else widened(np.asarray(init, x.dtype))
    results, total = np.empty_like(items), items[0]
    with np.errstate(all="ignore"):
        for i, item in enumerate(items):
            head = (i == 0) | (keys[i] != keys[i - 1]) | reset[i]
            before = total if init is None else np.where(head, init, total)
            total = OPERATORS[op](before, item) if gate is None else gate[i] * before + item
            total = np.where(head, item, total) if init is None else total
            results[i] = before if exclusive else total
        return np.moveaxis(results[::-1] if reverse else results, 0, axis).astype(x.dtype)


def by_doubling(op, leaves, starts, axis, reverse=False):
    """An inclusive scan in log n steps, afresh at `starts`, which broadcast against each leaf."""

    def in_order(x):
        return np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]

    leaves = [in_order(widened(x)).copy() for x in leaves]
    closed, gap = in_order(starts).copy(), 1
    closed[0] = True
    while not closed.all():
        joined = op([x[:-gap] for x in leaves], [x[gap:] for x in leaves])
        for x, y in zip(leaves, joined, strict=True):
            x[gap:] = np.where(closed[gap:], x[gap:], y)
        closed[gap:] |= closed[:-gap].copy()
        gap *= 2
    return [np.moveaxis(x[:: -1 if reverse else 1], 0, axis) for x in leaves]


def recurrence(a, b, **options):
    a, b = np.broadcast_arrays(a, b)
    return scan(b.astype(np.result_type(a, b)), gate=a, **options)


def recurrence_vjp(a, b, cotangent, *, reset=False, init=0, reverse=False):
    """The cotangents of `a` and `b`, of one shape, for a recurrence along axis 1."""
    h = recurrence(a, b, axis=1, reset=reset, init=init, reverse=reverse)
    starts, steps = np.broadcast_to(reset, a.shape), range(a.shape[1])[:: -1 if reverse else 1]
    da, db, carried = np.empty_like(a), np.empty_like(b), 0
    for i in reversed(steps):
        head = starts[:, i] | (i == steps[0])
        db[:, i] = cotangent[:, i] + carried
        da[:, i] = db[:, i] * np.where(head, init, h[:, (i - steps.step) % len(steps)])
        carried = np.where(head, 0, a[:, i] * db[:, i])
    return da, db


def argsort(keys, axis=-1, descending=False):
    """Stable either way. Complex keys order by real part, then imaginary, each with NaN last.

    `keys` may be a tuple, the most significant first, and `descending` one flag for each.
    """
    keys, ranks = keys if isinstance(keys, tuple) else (keys,), []
    for key, down in zip(map(widened, keys), np.broadcast_to(descending, len(keys)), strict=True):
        for part in [key.real, key.imag] if np.iscomplexobj(key) else [key]:
            rank = np.unique(part, return_inverse=True)[1].reshape(key.shape)
            ranks.append(-rank if down else rank)
    return np.lexsort(ranks[::-1], axis)


def top_k(x, k, axis=-1):
    """The values and their indices. NaNs of one sign tie, so they must share a payload."""
    wide, sign = widened(x), np.zeros(x.shape)
    if wide.dtype.kind == "f":
        sign = np.where(np.signbit(wide), -1, 1)
    beyond = sign * (wide != wide)
    order = argsort((beyond, np.where(beyond, 0, wide).astype(wide.dtype), sign), axis, True)
    indices = np.take(order, range(k), axis).astype(np.int32)
    return np.take_along_axis(x, indices, axis), indices


def argwhere(x, size, fill=0):
    found = np.argwhere(widened(x) != 0)[:size]
    return np.concatenate([found, np.full((size - len(found), x.ndim), fill)])


def searchsorted(table, queries, side="left"):
    """By each query's place in a stable sort of both, so in `argsort`'s order."""
    both = np.concatenate([table, np.ravel(queries)])
    is_key = np.arange(len(both)) < len(table)
    order = argsort((both, is_key == (side == "left")))
    counts = np.empty(len(both), np.int32)
    counts[order] = np.cumsum(is_key[order])
    return counts[len(table) :].reshape(np.shape(queries))


def segment_keys(rng, shape, axis=-1, length=20):
    """Keys in segments of about `length`. Equal keys also recur in separate segments."""
    return (np.cumsum(rng.random(shape) < 1 / length, axis) % 3).astype(np.int32)


def scan_input(rng, shape, dtype, op="add"):
    """Values whose scans are exact in float32 (but for logaddexp), and keep changing."""
    dtype = jnp.dtype(dtype)
    if dtype == np.bool_:
        return rng.random(shape) < (0.97 if op in ("mul", "min", "and") else 0.03)
    if jnp.issubdtype(dtype, jnp.integer):
        bits = rng.integers(0, 2**64, (4, *np.atleast_1d(shape)), np.uint64)
        dense = {"mul": bits[0] | 1, "and": np.bitwise_or.reduce(bits)}
        return {**dense, "or": np.bitwise_and.reduce(bits)}.get(op, bits[0]).astype(dtype)
    units = [1, -1, 1j, -1j] if dtype.kind == "c" else [1, -1]
    if op == "mul":
        return rng.choice(units, shape).astype(dtype)
    values = rng.integers(-100, 100, shape) * rng.choice(units, shape)
    return (values / 128 if op == "logaddexp" else values).astype(dtype)


def sort_input(rng, shape, dtype):
    """Keys with many ties, the type's extremes, and for floats both zeros and both NaNs."""
    dtype = jnp.dtype(dtype)
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    if dtype.kind == "c":
        pairs = sort_input(rng, (*np.atleast_1d(shape), 2), jnp.finfo(dtype).dtype)
        return pairs.view(dtype)[..., 0]
    if jnp.issubdtype(dtype, jnp.integer):
        extremes = np.array([jnp.iinfo(dtype).min, jnp.iinfo(dtype).max, 0], dtype)
        return rng.choice(np.concatenate([extremes, scan_input(rng, 60, dtype)]), shape)
    top = float(jnp.finfo(dtype).max)
    special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, top, -top]
    return rng.choice(np.concatenate([special, rng.normal(size=40)]).astype(dtype), shape)


def assert_equal(got, want):
    """The same type, shape and values, with NaN equal to NaN."""
    want = np.asarray(want)
    assert got.dtype == want.dtype
    jax.block_until_ready(got)  # on every device, so that no launch outlives its test
    np.testing.assert_array_equal(widened(got), widened(want), strict=True)


def assert_same_bits(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert np.asarray(got).tobytes() == np.asarray(want).tobytes()


def assert_close(got, want, roundings=64):
    """Within so many roundings of the type, relative to the greatest value."""
    assert got.shape == np.shape(want)
    want, epsilon = widened(want), float(jnp.finfo(got.dtype).eps)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(widened(got), want, rtol=0, atol=roundings * epsilon * scale)


def assert_rounded(got, want):
    """For a scan. A 16-bit one accumulates in float32, and so rounds only once."""
    assert got.dtype == want.dtype
    assert_close(got, want, roundings=2 if got.dtype.itemsize == 2 else 64)


def serial(op, leaves, axis=0, *, reverse=False, starts=None, init=None, exclusive=False):
    """A scan by a loop. `op` takes two tuples of one step each, and `starts` is 1-D."""
    rows = [np.moveaxis(widened(x), axis, 0) for x in leaves]
    results, state = [np.empty_like(x) for x in rows], init
    for t in range(len(rows[0]))[:: -1 if reverse else 1]:
        before = init if starts is not None and starts[t] else state
        step = tuple(x[t] for x in rows)
        state = step if before is None else op(before, step)
        for result, value in zip(results, before if exclusive else state, strict=True):
            result[t] = value
    return tuple(np.moveaxis(y, 0, axis) for y in results)
