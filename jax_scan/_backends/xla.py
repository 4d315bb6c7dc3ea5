"""Scans and sorts in plain XLA, for platforms without kernels."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_scan._backends.arrays import broadcast_like, heads, index_dtype, shift
from jax_scan._backends.forms import AFFINE, ScanForm, SortForm
from jax_scan._operators import NAMED, accumulator

State = tuple[jax.Array, ...]

_CUMULATIVE = {"add": lax.cumsum, "mul": lax.cumprod, "min": lax.cummin, "max": lax.cummax}


def _combine(op: str, earlier: State, later: State) -> State:
    if op == AFFINE:
        return later[1] * earlier[0] + later[0], later[1] * earlier[1]
    return (NAMED[op].combine(earlier[0], later[0]),)


def _inclusive(state: State, starts: jax.Array | None, form: ScanForm) -> jax.Array:
    along = form.reverse, form.axis
    if starts is None:
        if form.op in _CUMULATIVE:
            return _CUMULATIVE[form.op](state[0], form.axis, form.reverse)
        return lax.associative_scan(lambda a, b: _combine(form.op, a, b), state, *along)[0]

    def segmented(
        a: tuple[State, jax.Array], b: tuple[State, jax.Array]
    ) -> tuple[State, jax.Array]:
        # Cut by selection, so that not even a NaN crosses a boundary.
        joined = _combine(form.op, a[0], b[0])
        kept = tuple(jnp.where(b[1], own, both) for own, both in zip(b[0], joined, strict=True))
        return kept, a[1] | b[1]

    return lax.associative_scan(segmented, (state, starts), *along)[0][0]


def scan(*flat: jax.Array, form: ScanForm) -> jax.Array:
    """Implements the scan primitive."""
    x, gate, keys, init = form.unpack(flat)
    x = x.astype(form.dtype)
    if x.size == 0:
        return x
    wide = accumulator(form.dtype)
    x = x.astype(wide)
    starts = heads(x, keys, form.axis, form.reverse)
    if init is not None:
        init = broadcast_like(init.astype(wide), x)
        x = jnp.where(starts, NAMED[form.op].combine(init, x), x)
    state = (x,) if gate is None else (x, gate.astype(wide))
    y = _inclusive(state, None if keys is None else starts, form)
    if form.exclusive:
        y = jnp.where(starts, init, shift(y, form.axis, form.reverse))
    return y.astype(form.dtype)


def sort(keys: jax.Array, *payloads: jax.Array, form: SortForm) -> list[jax.Array]:
    """Implements the sort primitive."""
    operands = [keys, *payloads]
    if form.index_dtype is not None:
        positions = lax.broadcasted_iota(index_dtype(keys.shape[form.axis]), keys.shape, form.axis)
        operands.append(broadcast_like(positions.astype(form.index_dtype), keys))
    if form.order == "descending":  # flipping before as well as after keeps ties in order
        operands = [lax.rev(operand, [form.axis]) for operand in operands]
    results = lax.sort(operands, form.axis, is_stable=True)
    return [
        r if form.order == "ascending" else lax.rev(r, [form.axis]) for r in form.moved(results)
    ]
