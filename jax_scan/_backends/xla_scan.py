"""Scans in plain XLA, for platforms without kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scan._backends.arrays import broadcast_like
from jax_scan._backends.forms import CombineForm, ScanForm, split_closed_over
from jax_scan._backends.runs import heads, previous
from jax_scan._operators import AFFINE, NAMED, Traced, accumulator

State = tuple[jax.Array, ...]

_CUMULATIVE = {"add": lax.cumsum, "mul": lax.cumprod, "min": lax.cummin, "max": lax.cummax}


def _combine(op: str, earlier: State, later: State) -> State:
    if op == AFFINE:
        (offset, gate), (later_offset, later_gate) = earlier, later
        applied = later_gate
        if jnp.issubdtype(gate.dtype, jnp.floating):  # as Affine in operators.cuh
            applied = jnp.where((offset == 0) & jnp.isinf(later_gate), 0, later_gate)
        return applied * offset + later_offset, later_gate * gate
    return (NAMED[op].combine(earlier[0], later[0]),)


def _associative_scan(function: Callable[..., Any], tree: Any, reverse: bool, axis: int) -> Any:
    """JAX's own, which takes no symbolic length. That gets a scan by doubling, in O(n log n)."""
    n = jax.tree.leaves(tree)[0].shape[axis]
    if not jax.export.is_symbolic_dim(n):
        return lax.associative_scan(function, tree, reverse, axis)
    length = jnp.asarray(n)

    def double(tree: Any, gap: jax.Array) -> Any:
        sources = jnp.arange(n) + (gap if reverse else -gap)
        is_inside = (sources >= 0) & (sources < length)

        def keep(joined: jax.Array, x: jax.Array) -> jax.Array:
            others = [i for i in range(x.ndim) if i != axis]
            return jnp.where(lax.expand_dims(is_inside, others), joined, x)

        earlier = jax.tree.map(lambda x: x.take(sources, axis, mode="clip"), tree)
        return jax.tree.map(keep, function(earlier, tree), tree)

    def step(tree: Any, gap: Any) -> tuple[Any, None]:
        return lax.cond(gap < length, double, lambda tree, _: tree, tree, gap), None

    return lax.scan(step, tree, 1 << np.arange(31, dtype=np.int32))[0]


def _inclusive(state: State, starts: jax.Array | None, form: ScanForm) -> jax.Array:
    along = form.reverse, form.axis
    if starts is None:
        if form.op in _CUMULATIVE:
            return _CUMULATIVE[form.op](state[0], form.axis, form.reverse)
        return _associative_scan(lambda a, b: _combine(form.op, a, b), state, *along)[0]

    def segmented(
        a: tuple[State, jax.Array], b: tuple[State, jax.Array]
    ) -> tuple[State, jax.Array]:
        # Cut by selection, so that not even a NaN crosses a boundary.
        joined = _combine(form.op, a[0], b[0])
        kept = tuple(jnp.where(b[1], own, both) for own, both in zip(b[0], joined, strict=True))
        return kept, a[1] | b[1]

    return _associative_scan(segmented, (state, starts), *along)[0][0]


def scan(*flat: jax.Array, form: ScanForm) -> jax.Array:
    """Implements the scan primitive."""
    x, gate, marks, init, _ = form.unpack(flat)
    x = x.astype(form.dtype)
    if x.size == 0:
        return x
    wide = accumulator(form.dtype)
    x = x.astype(wide)
    gates = () if gate is None else (broadcast_like(gate.astype(form.dtype).astype(wide), x),)
    starts = heads(x, marks, form)
    if init is not None:
        init = broadcast_like(init.astype(wide), x)
        x = jnp.where(starts, _combine(form.op, (init, *gates), (x, *gates))[0], x)
    y = _inclusive((x, *gates), None if marks is None else starts, form)
    if form.exclusive:
        y = previous(y, init, starts, form)
    return y.astype(form.dtype)


def at_each_step(
    function: Callable[..., list[jax.Array]],
    axes: Sequence[int],
    earlier: Sequence[jax.Array],
    later: Sequence[jax.Array],
    closed_over: Sequence[jax.Array],
) -> list[jax.Array]:
    """Applies an operator that was traced for one step to all of them."""

    def one(*sides: Sequence[jax.Array]) -> list[jax.Array]:
        steps = (
            lax.expand_dims(x, [at]) for side in sides for x, at in zip(side, axes, strict=True)
        )
        results = function(*steps, *closed_over)
        return [lax.squeeze(y, [axis]) for y, axis in zip(results, axes, strict=True)]

    return jax.vmap(one, (list(axes), list(axes)), list(axes))(list(earlier), list(later))


def scan_leaves(
    combine: Callable[..., list[jax.Array]],
    leaves: Sequence[jax.Array],
    axes: Sequence[int],
    reverse: bool,
) -> list[jax.Array]:
    """lax.associative_scan, where each leaf has an axis of its own."""

    def moved(xs: Sequence[jax.Array], way: int) -> list[jax.Array]:
        return [jnp.moveaxis(x, *(own, min(axes))[::way]) for x, own in zip(xs, axes, strict=True)]

    def aligned(earlier: Sequence[jax.Array], later: Sequence[jax.Array]) -> list[jax.Array]:
        return moved(combine(moved(earlier, -1), moved(later, -1)), 1)

    return moved(_associative_scan(aligned, moved(leaves, 1), reverse, min(axes)), -1)


def combine(*flat: jax.Array, op: Traced, form: CombineForm) -> list[jax.Array]:
    """Implements the combine primitive."""
    leaves, closed_over = split_closed_over(flat, op)
    function = functools.partial(at_each_step, op, form.axes, closed_over=closed_over)
    results = scan_leaves(function, leaves, form.axes, form.reverse)
    return [results[leaf] for leaf in form.wanted]
