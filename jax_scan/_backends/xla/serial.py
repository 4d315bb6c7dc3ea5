"""Scans of short rows as straight-line code, which XLA fuses with the work around it.

The steps are taken in order, so no result is in doubt, and nothing loops or branches.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_scan._backends.xla import scan as xla_scan
from jax_scan._operators import Traced
from jax_scan._shared.forms import Arrays, FunctionScanForm, ScanForm, split_captured


def _unrolled(
    step: Callable[[Arrays, int], Arrays], leaves: Arrays, axes: Sequence[int], reverse: bool
) -> Arrays:
    """Returns every state, where `step(state, i)` takes in item `i` and the first item is a state.

    Each place selects its own state. That is elementwise, and so faster than joining the states.
    """

    def from_place(i: int, state: jax.Array, y: jax.Array, axis: int) -> jax.Array:
        line = [size if own == axis else 1 for own, size in enumerate(y.shape)]
        places = lax.broadcasted_iota(jnp.int32, line, axis)
        return jnp.where(places <= i if reverse else places >= i, state, y)

    first, *others = range(leaves[0].shape[axes[0]])[:: -1 if reverse else 1]
    results, state = leaves, _items(leaves, axes, first)
    for i in others:
        state = step(state, i)
        results = list(map(functools.partial(from_place, i), state, results, axes))
    return results


def _items(leaves: Arrays, axes: Sequence[int], i: int) -> Arrays:
    return [lax.index_in_dim(x, i, axis) for x, axis in zip(leaves, axes, strict=True)]


def _inclusive(x: jax.Array, gate: Any, starts: jax.Array, form: ScanForm) -> jax.Array:
    def step(state: Arrays, i: int) -> Arrays:
        at_step = functools.partial(lax.index_in_dim, index=i, axis=form.axis)
        item, factor = jax.tree.map(at_step, (x, gate))
        advanced = xla_scan.advance(form, state[0], item, factor)
        return [jnp.where(at_step(starts), item, advanced) if form.boundary_kind else advanced]

    return _unrolled(step, [x], [form.axis], form.reverse)[0]


def scan(*flat: jax.Array, form: ScanForm) -> jax.Array:
    """Implements the scan primitive."""
    return xla_scan.scan(*flat, form=form, inclusive=_inclusive)


def function_scan(*flat: jax.Array, op: Traced, form: FunctionScanForm) -> Arrays:
    """Implements the function scan primitive."""
    leaves, captured = split_captured(flat, op)

    def step(state: Arrays, i: int) -> Arrays:
        return op(*state, *_items(leaves, form.axes, i), *captured)

    results = _unrolled(step, leaves, form.axes, form.reverse)
    return [results[leaf] for leaf in form.wanted]
