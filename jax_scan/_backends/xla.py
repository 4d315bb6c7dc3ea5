"""Scans and sorts in plain XLA, for platforms without kernels."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_scan._backends.arrays import broadcast_like, delay, heads, index_dtype
from jax_scan._backends.forms import AFFINE, ScanForm, SortForm
from jax_scan._operators import NAMED, accumulator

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
        y = jnp.where(starts, init, delay(y, form))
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
