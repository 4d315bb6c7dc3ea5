"""Drop-ins for top-k, for listing nonzero items, and for searching a sorted array."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import concrete_or_error
from jax.typing import ArrayLike

from jax_scan._api.checks import check_array, check_axis, check_dtype, check_integer
from jax_scan._api.dispatch import dispatched
from jax_scan._api.promotion import (
    common_type,
    holds_indices,
    is_known_to_fit,
    nearest,
    nearest_python,
)
from jax_scan._primitives.select.compact import bind_compact
from jax_scan._primitives.select.search import bind_search
from jax_scan._primitives.select.top_k import bind_top_k
from jax_scan._shared.arrays import unshard
from jax_scan._shared.forms import CompactForm, SearchForm
from jax_scan._shared.order import as_native, gather_exactly, index_dtype, is_nonzero, widen_exactly

Fill = ArrayLike | tuple[ArrayLike, ...] | None

_METHODS = ("scan", "scan_unrolled", "sort", "compare_all")

_top_k = jax.jit(bind_top_k, static_argnames=("k", "axis"), inline=True)
_compact = jax.jit(bind_compact, static_argnames="form", inline=True)


@dispatched("operand")
def top_k(
    operand: ArrayLike, k: int, *, axis: int = -1, is_stable: bool = True
) -> tuple[jax.Array, jax.Array]:
    """A drop-in for `jax.lax.top_k`: the `k` greatest values, greatest first, and their indices.

    The order is IEEE's total one, so +0 is above -0, and a NaN lies beyond the infinity of its
    sign. Ties go to the lower index whatever `is_stable` says.
    """
    operand = check_array("top_k", "operand", operand)
    axis = check_axis("top_k", axis, jnp.shape(operand))
    n = jnp.shape(operand)[axis]
    if isinstance(k, (float, np.floating)) and k % 1 == 0:  # JAX takes these
        k = int(k)
    if not jax.export.is_symbolic_dim(k):
        k = check_integer("top_k", "k", k)
    if jnp.iscomplexobj(operand):
        raise ValueError("top_k: complex numbers have no order; pass a real array, such as abs(x)")
    if k < 0 or k > n:
        raise ValueError(f"top_k: k={k} is out of range; pass from 0 to the axis's length, {n}")
    if not jax.export.is_symbolic_dim(n) and n > 2**31:
        raise ValueError(f"top_k: its int32 indices cannot number {n} items; split the axis")
    return _top_k(operand, k, axis)  # a list, as JAX's is


def nonzero(
    a: ArrayLike, *, size: int | None = None, fill_value: Fill = None
) -> tuple[jax.Array, ...]:
    """A drop-in for `jax.numpy.nonzero`. Under `jit` or `vmap` it needs a `size`."""
    a = check_array("nonzero", "a", a)
    if jnp.ndim(a) == 0:
        raise ValueError("nonzero: a is a scalar, which has no indices; pass jnp.atleast_1d(a)")
    return tuple(_list_nonzero("nonzero", a, size, fill_value))


def flatnonzero(a: ArrayLike, *, size: int | None = None, fill_value: Fill = None) -> jax.Array:
    """A drop-in for `jax.numpy.flatnonzero`. Under `jit` or `vmap` it needs a `size`."""
    a = jnp.asarray(check_array("flatnonzero", "a", a))
    a = unshard(a, range(a.ndim)).ravel()
    return _list_nonzero("flatnonzero", a, size, fill_value)[0]


def argwhere(
    a: ArrayLike, *, size: int | None = None, fill_value: ArrayLike | None = None
) -> jax.Array:
    """A drop-in for `jax.numpy.argwhere`. Under `jit` or `vmap` it needs a `size`."""
    a = check_array("argwhere", "a", a)
    if jnp.ndim(a) == 0:
        return argwhere(jnp.atleast_1d(a), size=size, fill_value=fill_value)[:, :0]
    return _list_nonzero("argwhere", a, size, fill_value, stacked=True)[0]


def _list_nonzero(
    function: str, a: Any, size: Any, fill_value: Any, *, stacked: bool = False
) -> list[jax.Array]:
    shape, dtype = jnp.shape(a), check_dtype(function, int)
    longest = max((n for n in shape if isinstance(n, int)), default=0)
    index_dtype(longest)  # raises if the default integer is too narrow
    if not jax.export.is_symbolic_dim(size):
        remedy = f"{function}: the result's size must be known while tracing; pass a static size"
        size = concrete_or_error(None, count_nonzero(a) if size is None else size, remedy)
        size = check_integer(function, "size", size)
        if size < 0:
            raise TypeError(f"{function}: size={size} is negative; pass 0 or more")
    fill_value = 0 if fill_value is None else fill_value
    fills = fill_value if isinstance(fill_value, tuple) else (fill_value,) * len(shape)
    if len(fills) != len(shape) or any(np.shape(fill) for fill in fills):
        raise ValueError(
            f"{function}: fill_value={fill_value!r} does not fit an array of {len(shape)} axes; "
            "pass a scalar, or a tuple of one for each axis"
        )
    limits = np.iinfo(dtype)
    if all(type(fill) is int and limits.min <= fill <= limits.max for fill in fills):
        return _compact(a, CompactForm(size, fills, dtype, stacked))
    fills = tuple(check_array(function, "fill_value", fill) for fill in fills)
    promoted = jnp.result_type(dtype, *fills)
    if not holds_indices(promoted, longest) or any(map(functools.partial(_wraps, promoted), fills)):
        raise ValueError(
            f"{function}: fill_value={fill_value!r} makes the result {promoted}, which cannot hold "
            f"both it and the indices of {longest} items; pass a fill that fits in {dtype}"
        )
    return _compact_and_fill(a, fills, CompactForm(size, (-1,) * len(shape), dtype, stacked))


def _wraps(dtype: np.dtype, fill: Any) -> bool:
    """Whether `fill` is an integer of a known value that `dtype` does not hold."""
    is_known = not isinstance(fill, jax.core.Tracer)
    return is_known and jnp.issubdtype(dtype, jnp.integer) and not is_known_to_fit(fill, dtype)


def count_nonzero(a: Any) -> Any:
    """Counts the nonzero items in pieces, so that no sum passes 2^31."""
    counts = _count_pieces(a)
    is_traced = isinstance(counts, jax.core.Tracer)
    return counts.sum() if is_traced else np.asarray(counts).sum(dtype=int)


@jax.jit
def _count_pieces(a: jax.Array) -> jax.Array:
    if jax.export.is_symbolic_dim(a.size) or a.size < 2**31:
        return is_nonzero(a).sum()
    mask, piece = is_nonzero(a).ravel(), 2**30
    return jnp.stack(
        [lax.slice_in_dim(mask, i, min(i + piece, a.size)).sum() for i in range(0, a.size, piece)]
    )


@functools.partial(jax.jit, static_argnames="form", inline=True)
def _compact_and_fill(a: jax.Array, fills: tuple[Any, ...], form: CompactForm) -> list[jax.Array]:
    """Pads in XLA, for fills that are traced or that promote the indices."""
    results = bind_compact(a, form)
    columns = jnp.unstack(results[0], axis=-1) if form.stacked else results
    filled = (jnp.where(i < 0, fill, i) for i, fill in zip(columns, fills, strict=True))
    dtype = jnp.result_type(form.dtype, *fills)
    return form.arranged([column.astype(dtype) for column in filled])


def _keeps_query(a: Any = None, v: Any = None, *_: Any, **__: Any) -> bool:
    """Whether jit may take the query. It rounds a Python float, which is wrong beside integers."""
    is_integer = getattr(getattr(a, "dtype", None), "kind", None) in ("i", "u")
    return not is_integer or not isinstance(v, float)


@dispatched("a", "v", "sorter", keeps=_keeps_query)
def searchsorted(
    a: ArrayLike,
    v: ArrayLike,
    side: str = "left",
    sorter: ArrayLike | None = None,
    *,
    method: str = "scan",
) -> jax.Array:
    """A drop-in for `jax.numpy.searchsorted`. Every `method` runs the same kernel.

    `a`, or `a[sorter]`, is in the order of `sort`: zeros tie, and NaNs tie and are greatest. Keys
    and queries of different types compare by value.
    """
    a, v = check_array("searchsorted", "a", a), check_array("searchsorted", "v", v)
    if jnp.ndim(a) != 1:
        raise ValueError(
            f"searchsorted: a has shape {jnp.shape(a)}; pass a 1-D array, or use jax.vmap"
        )
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side={side!r} is not a side; pass 'left' or 'right'")
    if method not in _METHODS:
        raise ValueError(f"searchsorted: method={method!r} is unknown; pass one of {_METHODS}")
    if sorter is not None:
        sorter = check_array("searchsorted", "sorter", sorter)
        if not jnp.issubdtype(jnp.result_type(sorter), jnp.integer):
            raise TypeError(
                f"searchsorted: sorter has dtype {jnp.result_type(sorter)}; pass the integers "
                "that argsort gives"
            )
        if jnp.ndim(sorter) != 1:
            raise ValueError(
                f"searchsorted: sorter has shape {jnp.shape(sorter)}; pass a 1-D array"
            )
    right = side == "right"
    if type(v) is int or not _keeps_query(a, v):
        v, excess = nearest_python(v if type(v) is int else float(v), jnp.result_type(a))
        right = excess < 0 if excess else right
    return _search(a, v, sorter, right)


@functools.partial(jax.jit, static_argnames="right", inline=True)
def _search(a: jax.Array, v: jax.Array, sorter: jax.Array | None, right: bool) -> jax.Array:
    if sorter is not None:
        a = gather_exactly(unshard(a, [0]), lambda a: a[unshard(sorter, [0])])
    n = a.shape[0]  # which is itself an answer
    dtype = np.dtype(np.int32) if jax.export.is_symbolic_dim(n) else index_dtype(n + 1)
    if (common := common_type(a.dtype, v.dtype)) is not None:
        a, v = widen_exactly(a, common), widen_exactly(v, common)
        return bind_search(a, v, SearchForm(right, dtype))
    # No key lies between a query and its nearest, which precedes it only if it is less.
    a = as_native(a)
    near, excess = nearest(v, a.dtype)
    before, through = (bind_search(a, near, SearchForm(side, dtype)) for side in (False, True))
    return jnp.where((excess < 0) | ((excess == 0) & right), through, before)
