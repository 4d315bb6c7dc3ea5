"""NumPy versions of the segment reductions and the order statistics, and their checks."""

import jax.numpy as jnp
import numpy as np
import reference

SEGMENT_OPS = {"sum": "add", "prod": "mul", "min": "min", "max": "max"}


def segments(name, x, ids, count):
    """Floats accumulate in double precision. An id that is out of range is dropped."""
    wide, op = reference.widened(x), SEGMENT_OPS[name]
    if x.dtype == np.bool_:
        empty = op in ("mul", "min")
    elif jnp.issubdtype(x.dtype, jnp.integer):
        empty = {"min": jnp.iinfo(x.dtype).max, "max": jnp.iinfo(x.dtype).min}.get(op, op == "mul")
    else:
        empty = {"min": np.inf, "max": -np.inf}.get(op, op == "mul")
    result, held = np.full((count, *x.shape[1:]), empty, wide.dtype), (ids >= 0) & (ids < count)
    with np.errstate(all="ignore"):
        reference.OPERATORS[op].at(result, ids[held].astype(np.int64), wide[held])
        return result.astype(x.dtype)


def uneven_ids(rng, n, count):
    """Sorted, with some segments long, some short or empty, and some ids out of range."""
    weights = rng.random(count + 2) ** 12
    return np.sort(rng.choice(count + 2, n, p=weights / weights.sum()) - 1).astype(np.int32)


def at_ranks(x, ranks, axis):
    return np.take(np.take_along_axis(x, reference.argsort(x, axis), axis), ranks, axis)


def quantile(x, q, axis, method="linear", skips_nan=False):
    """In double precision, so q times the length must be exact. The first axis is q's."""
    rows = np.sort(np.moveaxis(reference.widened(x).astype(np.float64), axis, -1))
    count = (~np.isnan(rows)).sum(-1) if skips_nan else np.full(rows.shape[:-1], rows.shape[-1])
    q = np.reshape(q, (-1, *[1] * count.ndim)).astype(np.float64)
    place = np.ceil(q * count) - 1 if method == "inverted_cdf" else q * (count - 1)
    place = np.maximum(place, 0)
    low, high = (
        np.take_along_axis(rows[None], end(place).astype(int)[..., None], -1)[..., 0]
        for end in (np.floor, np.ceil)
    )
    weight = {
        **{"linear": place % 1, "midpoint": 0.5 * (place % 1 > 0)},
        **{"higher": 1.0 * (place % 1 > 0), "nearest": 1.0 * (place % 1 > 0.5)},
    }.get(method, 0 * place)
    with np.errstate(all="ignore"):
        y = np.select([weight == 0, weight == 1], [low, high], low * (1 - weight) + high * weight)
    return y if skips_nan else np.where(np.isnan(rows[..., -1]), np.nan, y)


def partition_order(x, kth, axis):
    ranks = np.unique(reference.widened(x), return_inverse=True)[1].reshape(x.shape)
    return np.argsort(np.sign(ranks - at_ranks(ranks, [kth], axis)), axis, kind="stable")


def mass_above(logits, axis=-1):
    """For each entry, the softmax's share of those that are strictly greater."""

    def of_row(row):
        values, inverse, counts = np.unique(row, return_inverse=True, return_counts=True)
        with np.errstate(all="ignore"):
            masses = counts * np.where(values == values[-1], 1, np.exp(values - values[-1]))
        return (np.append(np.cumsum(masses[:0:-1])[::-1], 0) / masses.sum())[inverse]

    return np.apply_along_axis(of_row, axis, reference.widened(logits))


def top_p(logits, p, axis=-1):
    """`p` has the rank of the logits, or is a scalar."""
    above = mass_above(logits, axis)
    is_whole = np.isnan(reference.widened(logits)).any(axis, keepdims=True) | ~np.less(p, 1)
    is_peak = logits == np.where(is_whole, 0, logits).max(axis, keepdims=True)
    return np.where((above < p) | is_peak | is_whole, logits, -np.inf).astype(logits.dtype)


def assert_nucleus(got, logits, p, axis=-1):
    """An entry whose mass above is within float32's error of p may stay or go."""
    assert got.dtype == logits.dtype
    p = np.where(np.less(p, 1), p, np.inf)
    fewest, most = (
        top_p(logits, np.minimum(p + e, np.where(p < 1, 1 - 1e-12, 1)), axis) for e in (-2e-6, 2e-6)
    )
    got, fewest, most = map(reference.widened, (got, fewest, most))
    np.testing.assert_array_equal(got, np.where(got == fewest, fewest, most))
