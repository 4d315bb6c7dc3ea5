"""Recognises the equations that read or write one row of an array, and does that for all steps."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_scan._primitives.scan.scan import bind_scan
from jax_scan._shared.forms import ScanForm, ScanOperands

READS = {"dynamic_slice", "gather"}
WRITES = {"dynamic_update_slice", "scatter", "scatter-add"}


@dataclasses.dataclass(frozen=True)
class RowAccess:
    """An access to a window that is whole on every axis but one, where it has a single element."""

    axis: int
    rows: int
    indices: Sequence[Any]  # the equation's operands that say where
    mapped: Sequence[int]  # the axis that each of their elements counts along
    drops: bool  # a window out of range is left out, and not clamped

    @classmethod
    def of(cls, equation: Any) -> "RowAccess | None":
        name, params, shape = (
            equation.primitive.name,
            equation.params,
            equation.invars[0].aval.shape,
        )
        indices, mapped = equation.invars[1 + (name == "dynamic_update_slice") :], range(len(shape))
        sizes = params.get("slice_sizes") or equation.invars[1].aval.shape
        if numbers := params.get("dimension_numbers"):
            window, dropped, mapped, batch, _ = numbers
            indices = indices[:1]
            if batch or indices[0].aval.size != len(mapped):
                return None
            if name != "gather":
                spans = (equation.invars[2].aval.shape[i] for i in window)
                sizes = [1 if i in dropped else next(spans) for i in range(len(shape))]
        axes = [i for i, size in enumerate(sizes) if size != shape[i]]
        if len(axes) != 1 or sizes[axes[0]] != 1 or axes[0] not in mapped:
            return None
        drops = params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP
        return cls(axes[0], shape[axes[0]], indices, mapped, drops)

    def locate(self, *indices: Any) -> tuple[jax.Array, jax.Array]:
        """Returns one step's row, and whether the access counts."""
        starts = [x for own in indices for x in jnp.ravel(own)]
        wide = [x if x.dtype.itemsize >= 4 else x.astype("int32") for x in starts]
        row = wide[self.mapped.index(self.axis)]
        clamped = lax.clamp(jnp.zeros_like(row), row, jnp.full_like(row, self.rows - 1))
        others = (x == 0 for x, axis in zip(wide, self.mapped, strict=True) if axis != self.axis)
        counts = functools.reduce(jnp.logical_and, others, clamped == row)
        return clamped.astype("int32"), counts | (not self.drops)


def _take(table: jax.Array, rows: jax.Array, axis: int) -> jax.Array:
    index = (slice(None),) * axis + (rows,)
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def along(x: jax.Array, like: jax.Array, axis: int) -> jax.Array:
    return lax.expand_dims(x, [i for i in range(like.ndim) if i != axis])


def _sum_runs(x: jax.Array, rows: jax.Array, axis: int, reverse: bool = False) -> jax.Array:
    form = ScanForm(axis, "add", x.dtype, reverse=reverse, boundary_kind="keys")
    return bind_scan(ScanOperands(x, boundaries=along(rows, x, axis)), form)


def _sorted(rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the rows in order, the step that each came from, and whether it is the first such."""
    rows, steps = lax.sort((rows, lax.iota(rows.dtype, rows.shape[0])), num_keys=1)
    return rows, steps, jnp.diff(rows, prepend=rows[:1] - 1) != 0


@functools.partial(jax.custom_jvp, nondiff_argnums=[2])
def take_rows(table: jax.Array, rows: jax.Array, axis: int) -> jax.Array:
    """Gathers along `axis`. Its gradient adds up repeated rows in a fixed order."""
    return _take(table, rows, axis)


@take_rows.defjvp
def _take_rows_jvp(axis: int, primals: Any, tangents: Any) -> Any:
    """Reads each row once and copies it on by a scan, so that the transpose scatters only sums."""
    table, rows = primals
    ordered, steps, is_first = _sorted(rows)
    firsts = jnp.where(along(is_first, table, axis), _take(tangents[0], ordered, axis), 0)
    places = jnp.zeros_like(steps).at[steps].set(lax.iota(steps.dtype, steps.shape[0]))
    return take_rows(table, rows, axis), _take(_sum_runs(firsts, ordered, axis), places, axis)


def add_rows(table: jax.Array, updates: jax.Array, rows: jax.Array, axis: int) -> jax.Array:
    """Adds each step's update to its row, in a fixed order."""
    ordered, steps, is_first = _sorted(rows)
    sums = _sum_runs(_take(updates, steps, axis), ordered, axis, reverse=True)
    targets = jnp.where(is_first, ordered, table.shape[axis])
    return table + set_rows(jnp.zeros_like(table), sums, targets, axis, reverse=False)


def set_rows(
    table: jax.Array, updates: jax.Array, rows: jax.Array, axis: int, reverse: bool
) -> jax.Array:
    """Gives each row the update of the last step that names it. A row past the end is dropped."""
    count = rows.shape[0]
    turns = lax.iota(rows.dtype, count)
    last = (
        jnp.full(table.shape[axis], -1, rows.dtype)
        .at[rows]
        .max(turns[::-1] if reverse else turns, mode="drop")
    )
    steps = jnp.maximum(last, 0)
    written = _take(updates, count - 1 - steps if reverse else steps, axis)
    return jnp.where(along(last >= 0, table, axis), written, table)
