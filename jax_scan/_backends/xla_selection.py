"""Top-k, compaction and search in plain XLA, for platforms without kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_scan._backends.forms import CompactForm, SearchForm
from jax_scan._backends.order import is_nonzero, top_k_by_rank
from jax_scan._backends.xla_sort import sortable


def _batched(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(axes), function)


def top_k(x: jax.Array, *, k: Any, axis: int) -> list[jax.Array]:
    """Implements the top-k primitive."""

    def by_value(x: jax.Array) -> list[jax.Array]:
        return list(lax.top_k(x, k, axis=axis))

    if not jnp.issubdtype(x.dtype, jnp.floating):
        return by_value(x)
    by_rank = functools.partial(top_k_by_rank, lax.top_k, k=k, axis=axis)
    # XLA's misses NaNs on a GPU, and rewrites those of bfloat16 on a CPU.
    on_cpu = by_rank if x.dtype == jnp.bfloat16 else by_value
    return lax.platform_dependent(x, cuda=by_rank, cpu=on_cpu, default=by_value)


def compact(x: jax.Array, *, form: CompactForm) -> list[jax.Array]:
    """Implements the compaction primitive."""

    def of_one(mask: jax.Array) -> list[jax.Array]:
        is_padding = jnp.arange(form.size) >= mask.sum()
        pairs = zip(jnp.nonzero(mask, size=form.size), form.fills, strict=True)
        return form.arranged([jnp.where(is_padding, f, i).astype(form.dtype) for i, f in pairs])

    return _batched(of_one, x.ndim - form.axes)(is_nonzero(x))


def search(tables: jax.Array, queries: jax.Array, *, form: SearchForm) -> jax.Array:
    """Implements the search primitive."""
    in_one = functools.partial(jnp.searchsorted, side="right" if form.right else "left")
    return _batched(in_one, tables.ndim - 1)(sortable(tables), sortable(queries)).astype(form.dtype)
