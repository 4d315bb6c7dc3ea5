"""Shifts along a scanned axis, and the places where its runs start."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_scan._shared.arrays import shift_in
from jax_scan._shared.forms import ScanForm
from jax_scan._shared.order import are_equal
from jax_scan._shared.shards import Shards


def delay(x: jax.Array, form: ScanForm, fill: Any = 0) -> jax.Array:
    """Each element's predecessor in the direction of travel, or `fill` for the first.

    An operand that is broadcast along the axis comes back as it is: right for all but the first.
    Along a sharded axis no operand is broadcast, as its one step could differ between shards.
    """
    if form.shards and x.shape[form.axis] != 0:
        return Shards(form.shards, form.reverse).delay(x, form.axis, fill)
    if x.shape[form.axis] in (0, 1):
        return x
    edge = jnp.full_like(lax.slice_in_dim(x, 0, 1, axis=form.axis), fill)
    return shift_in(edge, x, form.axis, form.reverse)


def previous(y: jax.Array, init: jax.Array | None, starts: jax.Array, form: ScanForm) -> jax.Array:
    """What each step of the scan `y` started from: at the start of a run, `init` or else zero."""
    return jnp.where(starts, 0 if init is None else init.astype(y.dtype), delay(y, form))


def heads(x: jax.Array, marks: jax.Array | None, form: ScanForm) -> jax.Array:
    """Where a scan of `x` starts afresh. The result broadcasts against `x`."""
    line = tuple(size if i == form.axis else 1 for i, size in enumerate(x.shape))
    local = dataclasses.replace(form, shards=())
    first = delay(jnp.zeros(line, bool), local, True) | (line[form.axis] == 1)
    if form.shards:
        first &= Shards(form.shards, form.reverse).is_first
    if marks is None:
        return first
    if form.cuts == "keys":
        return first | ~are_equal(marks, delay(marks, form))
    return first | (marks if form.cuts == "starts" else delay(marks, form))


def heads_of_all(x: jax.Array, marks: Sequence[jax.Array], form: ScanForm) -> jax.Array:
    """The same for any number of marks. Several are keys, and a run starts where any changes."""
    if len(marks) > 1:
        form = dataclasses.replace(form, cuts="keys")
    if form.shards:
        marks = [along_all_steps(mark, x, form.axis) for mark in marks]
    starts = [heads(x, mark, form) for mark in marks] or [heads(x, None, form)]
    return functools.reduce(jnp.logical_or, starts)


def along_all_steps(operand: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    line = tuple(size if i == axis else 1 for i, size in enumerate(x.shape))
    return jnp.broadcast_arrays(operand, jnp.zeros(line, bool))[0]
