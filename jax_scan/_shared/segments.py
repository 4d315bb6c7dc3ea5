"""Shifts along a scanned axis, and the places where its segments start."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_scan._shared.arrays import shift_in
from jax_scan._shared.forms import Traversal
from jax_scan._shared.order import are_equal
from jax_scan._shared.shards import Shards


def delay(x: jax.Array, form: Traversal, fill: Any = 0) -> jax.Array:
    """Returns each element's predecessor in the direction of travel, or `fill` for the first.

    An operand that is broadcast along the axis comes back as it is: right for all but the first.
    Along a sharded axis no operand is broadcast, as its one step could differ between shards.
    """
    if form.shards and x.shape[form.axis] != 0:
        return Shards(form.shards, form.reverse).delay(x, form.axis, fill)
    if x.shape[form.axis] in (0, 1):
        return x
    edge = jnp.full_like(lax.slice_in_dim(x, 0, 1, axis=form.axis), fill)
    return shift_in(edge, x, form.axis, form.reverse)


def previous(y: jax.Array, init: jax.Array | None, starts: jax.Array, form: Traversal) -> jax.Array:
    """Returns what each step of the scan `y` started from: at a start, `init` or else zero."""
    return jnp.where(starts, 0 if init is None else init.astype(y.dtype), delay(y, form))


def segment_starts(x: jax.Array, boundaries: jax.Array | None, form: Traversal) -> jax.Array:
    """Finds where a scan of `x` starts afresh. The result broadcasts against `x`."""
    line = tuple(size if i == form.axis else 1 for i, size in enumerate(x.shape))
    local = dataclasses.replace(form, shards=())
    first = delay(jnp.zeros(line, bool), local, True) | (line[form.axis] == 1)
    if form.shards:
        first &= Shards(form.shards, form.reverse).is_first
    if boundaries is None:
        return first
    if form.boundary_kind == "keys":
        return first | ~are_equal(boundaries, delay(boundaries, form))
    return first | (boundaries if form.boundary_kind == "starts" else delay(boundaries, form))


def aligned(boundary: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    """Gives a user's keys or resets the rank of `x`. A 1-D array lies along `axis`."""
    if boundary.ndim == 1:
        return lax.expand_dims(boundary, [i for i in range(x.ndim) if i != axis])
    return lax.broadcast_to_rank(boundary, x.ndim)


def segment_starts_of_all(x: jax.Array, given: Sequence[jax.Array], form: Traversal) -> jax.Array:
    """Returns the starts for any number of a user's boundaries. Of several keys, any may change."""
    boundaries = [aligned(boundary, x, form.axis) for boundary in given]
    if form.shards:
        boundaries = [along_all_steps(boundary, x, form.axis) for boundary in boundaries]
    starts = [segment_starts(x, boundary, form) for boundary in boundaries]
    return functools.reduce(jnp.logical_or, starts or [segment_starts(x, None, form)])


def along_all_steps(operand: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    line = tuple(size if i == axis else 1 for i, size in enumerate(x.shape))
    return jnp.broadcast_arrays(operand, jnp.zeros(line, bool))[0]
