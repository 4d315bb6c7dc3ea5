"""The search primitive, with its rules."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jax_scan._backends import cpu
from jax_scan._backends.cuda.select import search_plan as cuda
from jax_scan._backends.lowering import register_lowering
from jax_scan._backends.xla import select as xla_selection
from jax_scan._primitives.common import batch_together, new_primitive, no_derivative
from jax_scan._primitives.short_rows import suits_search, unless_serial
from jax_scan._shared.arrays import unshard, vary_together
from jax_scan._shared.forms import SearchForm

search_p = new_primitive("jax_scan_search")


def bind_search(tables: jax.Array, queries: jax.Array, form: SearchForm) -> jax.Array:
    return search_p.bind(*vary_together([unshard(tables, [tables.ndim - 1]), queries]), form=form)


def _abstract_eval(_: Any, queries: Any, *, form: SearchForm) -> Any:
    return queries.update(dtype=form.dtype, weak_type=False)


def _batch(
    axis_data: Any, flat: Sequence[jax.Array], dims: Sequence[int | None], *, form: SearchForm
) -> tuple[jax.Array, int | None]:
    (tables, queries), (table_dim, position) = flat, dims
    if table_dim is not None:
        tables, queries = batch_together(axis_data, flat, dims, position := 0)
    elif position is not None:  # each table has more queries, and is not copied
        queries = jnp.moveaxis(queries, position, position := max(position, tables.ndim - 1))
    return bind_search(tables, queries, form), position


search_p.def_abstract_eval(_abstract_eval)
batching.fancy_primitive_batchers[search_p] = _batch
no_derivative(search_p)
register_lowering(
    search_p,
    xla_selection.search,
    cuda=unless_serial(suits_search, cuda.search),
    cpu=unless_serial(suits_search, cpu.search),
)
