"""Derivatives of scans, which are scans.

A sum is linear, and transposes to a sum in the other direction. The tangents of any other operator
obey dy[i] = A[i] dy[i - 1] + B[i] dx[i], where A and B are its partial derivatives at that step: an
AFFINE scan, which is linear in its `x` and transposes to another. Nothing is divided by an input,
and runs are cut by selection, so a NaN stays in its own run.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_scan._backends.arrays import broadcast_like, heads, shift
from jax_scan._backends.forms import AFFINE, ScanForm, ScanOperands, fuses_cast
from jax_scan._operators import NAMED, accumulator
from jax_scan._primitives.scan import bind_scan, scan_p


def _partials(op: str, before: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The derivatives of op(before, x) by each operand."""
    if op == "mul":
        return x, before
    if op == "logaddexp":
        # Equal infinities share evenly, like any tie. Their difference would be NaN.
        tied = jnp.isinf(x) & (x == before)
        gap = jnp.where(tied, 0, x) - jnp.where(tied, 0, before)
        if not jnp.iscomplexobj(gap):
            return lax.logistic(-gap), lax.logistic(gap)
        rising = gap.real > 0
        ratio = jnp.exp(jnp.where(rising, -gap, gap))  # at most 1 in magnitude
        return jnp.where(rising, ratio, 1) / (1 + ratio), jnp.where(rising, 1, ratio) / (1 + ratio)
    # The latest of tied extremes takes the whole derivative.
    taken = (NAMED[op].combine(before, x) == x) | jnp.isnan(x)
    return (~taken).astype(x.dtype), taken.astype(x.dtype)


def _sum_jvp(primals: ScanOperands, tangents: ScanOperands, form: ScanForm) -> Any:
    dx = jnp.zeros_like(primals.x, form.dtype) if tangents.x is None else tangents.x
    dinit = tangents.init
    if dinit is None and form.exclusive:
        dinit = jnp.zeros((), form.dtype)
    return bind_scan(primals, form), bind_scan(ScanOperands(dx, None, primals.keys, dinit), form)


def _affine_jvp(primals: ScanOperands, tangents: ScanOperands, form: ScanForm) -> Any:
    h = bind_scan(primals, form)
    source = tangents.x
    if tangents.gate is not None:
        starts = heads(h, primals.keys, form.axis, form.reverse)
        before = jnp.where(starts, 0, shift(h, form.axis, form.reverse))
        driven = jnp.where(starts, 0, tangents.gate * before)
        source = driven if source is None else source + driven
    return h, bind_scan(primals._replace(x=source), form)


def _general_jvp(primals: ScanOperands, tangents: ScanOperands, form: ScanForm) -> Any:
    # Narrow floats would lose the differences between neighbouring results.
    wide = accumulator(form.dtype)
    x, _, keys, init = primals
    init = None if init is None else init.astype(wide)
    widened = ScanOperands(x if fuses_cast(x.dtype, wide) else x.astype(wide), None, keys, init)
    y = bind_scan(widened, dataclasses.replace(form, dtype=wide))
    x = x.astype(wide)

    def delayed(array: jax.Array) -> jax.Array:
        return shift(array, form.axis, form.reverse)

    starts = heads(x, keys, form.axis, form.reverse)
    start = broadcast_like(jnp.ones((), wide) if init is None else init, x)
    by_before, by_x = _partials(
        form.op, y if form.exclusive else jnp.where(starts, start, delayed(y)), x
    )
    if init is None:
        by_x = jnp.where(starts, 1, by_x)

    source = jnp.zeros_like(y) if tangents.x is None else by_x * tangents.x.astype(wide)
    dinit = None if tangents.init is None else broadcast_like(tangents.init.astype(wide), x)
    if form.exclusive:  # each step shows in the next result, and a run opens with its init
        by_before = delayed(by_before)
        source = jnp.where(starts, 0 if dinit is None else dinit, delayed(source))
    elif dinit is not None:
        source += jnp.where(starts, by_before * dinit, 0)
    recurrence = ScanForm(AFFINE, form.axis, wide, reverse=form.reverse)
    dy = bind_scan(ScanOperands(source, by_before, keys), recurrence)
    return y.astype(form.dtype), dy.astype(form.dtype)


def _jvp(flat: Sequence[jax.Array], flat_tangents: Sequence[Any], *, form: ScanForm) -> Any:
    primals = form.unpack(flat)
    tangents = form.unpack([None if type(t) is ad.Zero else t for t in flat_tangents])
    tangents = tangents._replace(keys=None)  # results are piecewise constant in the keys
    if not jnp.issubdtype(primals.x.dtype, jnp.inexact):
        tangents = tangents._replace(x=None)
    if not jnp.issubdtype(form.dtype, jnp.inexact) or not tangents.present() or flat[0].size == 0:
        y = bind_scan(primals, form)
        return y, ad.Zero(jax.typeof(y).to_tangent_aval())
    rule = {"add": _sum_jvp, AFFINE: _affine_jvp}.get(form.op, _general_jvp)
    return rule(primals, tangents, form)


def _transpose(cotangent: Any, *flat: Any, form: ScanForm) -> list[Any]:
    x, gate, keys, init = form.unpack(flat)
    if (
        form.op not in ("add", AFFINE)
        or ad.is_undefined_primal(gate)
        or ad.is_undefined_primal(keys)
    ):
        raise TypeError(f"a scan with op={form.op!r} is not linear in this operand; use jax.vjp")
    if type(cotangent) is ad.Zero:
        return [None] * len(flat)
    results: dict[str, jax.Array] = {}
    if ad.is_undefined_primal(x):
        backward = dataclasses.replace(form, reverse=not form.reverse)
        # Going back from i + 1 to i passes through gate[i + 1].
        gate = None if gate is None else shift(gate, form.axis, backward.reverse)
        zero = jnp.zeros((), form.dtype) if form.exclusive else None
        scanned = bind_scan(ScanOperands(cotangent, gate, keys, zero), backward)
        results["x"] = scanned.astype(x.aval.dtype)
    if ad.is_undefined_primal(init):  # every result of a sum holds its init once
        per_sequence = init.aval.ndim > 0
        results["init"] = cotangent.sum(form.axis if per_sequence else None, keepdims=per_sequence)
    return [results.get(name) for name in form.operands]


ad.primitive_jvps[scan_p] = _jvp
ad.primitive_transposes[scan_p] = _transpose
