"""Scans and sorts in plain XLA, for platforms without kernels."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_scan._backends.arrays import broadcast_like, heads, index_dtype, previous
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
        y = previous(y, init, starts, form)
    return y.astype(form.dtype)


def _sortable(x: jax.Array) -> jax.Array:
    """XLA garbles 2-bit integers, and puts the NaN of a float without -0 first."""
    name = x.dtype.name
    return x.astype(accumulator(x.dtype)) if name.endswith(("int2", "fnuz")) else x


def _ascending(key: jax.Array, descending: bool) -> list[jax.Array]:
    """Keys that ascend as `key` ascends or descends."""
    if not descending:
        return [key]
    if jnp.issubdtype(key.dtype, jnp.complexfloating):
        return [*_ascending(key.real, True), *_ascending(key.imag, True)]
    if jnp.issubdtype(key.dtype, jnp.floating):  # NaNs come first, whatever their sign
        return [key == key, -key.astype(accumulator(key.dtype))]
    return [~key]


def sort(*operands: jax.Array, form: SortForm) -> list[jax.Array]:
    """Implements the sort primitive."""
    dtypes = [x.dtype for x in form.moved(operands)]
    operands = tuple(map(_sortable, operands))
    first, axis, results = operands[0], form.axis, form.moved(operands)
    if form.index_dtype is not None:
        positions = lax.broadcasted_iota(index_dtype(first.shape[axis]), first.shape, axis)
        results.append(broadcast_like(positions, first))
        dtypes.append(form.index_dtype)
    pairs = zip(operands, form.descending, strict=False)
    keys = [part for key, descending in pairs for part in _ascending(key, descending)]
    arrays = keys + [x for x in results if not any(x is key for key in keys)]
    outputs = lax.sort(arrays, axis, is_stable=True, num_keys=len(keys))
    by_identity = {id(x): y for x, y in zip(arrays, outputs, strict=True)}
    results = [by_identity[id(x)].astype(dtype) for x, dtype in zip(results, dtypes, strict=True)]
    return [lax.rev(y, [axis]) for y in results] if form.flipped else results
