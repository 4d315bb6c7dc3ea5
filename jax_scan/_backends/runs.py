"""Shifts along a scanned axis, and the places where its runs start."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_scan._backends.forms import ScanForm


def delay(x: jax.Array, form: ScanForm, fill: Any = 0) -> jax.Array:
    """Each element's predecessor in the direction of travel, or `fill` for the first.

    An operand that is broadcast along the axis comes back as it is: right for all but the first.
    """
    if x.shape[form.axis] in (0, 1):
        return x
    edge = jnp.full_like(lax.slice_in_dim(x, 0, 1, axis=form.axis), fill)
    return shift_in(edge, x, form.axis, form.reverse)


def shift_in(edge: jax.Array, x: jax.Array, axis: int, reverse: bool) -> jax.Array:
    """The step `edge`, and then all but the last of `x`, in the direction of travel."""
    # Not lax.pad with a negative edge, some fusions of which fault on the GPU in JAX 0.11.2.
    rest = lax.slice_in_dim(x, int(reverse), x.shape[axis] - 1 + reverse, axis=axis)
    return lax.concatenate([rest, edge] if reverse else [edge, rest], axis)


def previous(y: jax.Array, init: jax.Array | None, starts: jax.Array, form: ScanForm) -> jax.Array:
    """What each step of the scan `y` started from: at the start of a run, `init` or else zero."""
    return jnp.where(starts, 0 if init is None else init, delay(y, form))


def heads(x: jax.Array, marks: jax.Array | None, form: ScanForm) -> jax.Array:
    """Where a scan of `x` starts afresh. The result broadcasts against `x`."""
    line = tuple(size if i == form.axis else 1 for i, size in enumerate(x.shape))
    first = delay(jnp.zeros(line, bool), form, True) | (line[form.axis] == 1)
    if marks is None:
        return first
    if form.cuts == "keys":
        return first | (marks != delay(marks, form))
    return first | (marks if form.cuts == "starts" else delay(marks, form))
