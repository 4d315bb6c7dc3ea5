"""Derivatives of scans, which are scans.

A sum is linear, and transposes to a sum in the other direction. The tangents of any other operator
obey dy[i] = A[i] dy[i - 1] + B[i] dx[i], where A and B are its partial derivatives at that step: a
linear recurrence. Nothing is divided by an input, and runs are cut by selection, so a NaN stays in
its own run.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_scan._backends.arrays import broadcast_like, filled
from jax_scan._backends.forms import ScanForm, ScanOperands, fuses_cast
from jax_scan._backends.runs import heads, previous
from jax_scan._operators import AFFINE, accumulator
from jax_scan._primitives.common import sum_like, zero_tangent
from jax_scan._primitives.recurrence import bind_tangent, pull_back, undefined_types
from jax_scan._primitives.scan import bind_scan, scan_p

Pair = tuple[jax.Array, jax.Array]


def _linear_jvp(primals: ScanOperands, tangents: ScanOperands, form: ScanForm) -> Pair:
    y = bind_scan(primals, form)
    if tangents.gate is not None:
        return y, bind_tangent(primals._replace(x=y), tangents, form)
    dx, dinit = jnp.zeros_like(y) if tangents.x is None else tangents.x, tangents.init
    if dinit is None and form.exclusive:
        dinit = filled(0, form.dtype, y.ndim)
    return y, bind_scan(primals._replace(x=dx, init=dinit), form)


def _product_jvp(primals: ScanOperands, tangents: ScanOperands, form: ScanForm) -> Pair:
    """A product is the recurrence whose gate is x, and which adds nothing."""
    x, _, marks, init, _ = primals
    y, recurrence = bind_scan(primals, form), dataclasses.replace(form, op=AFFINE)
    if tangents.x is None:
        return y, bind_scan(ScanOperands(jnp.zeros_like(y), x, marks, tangents.init), recurrence)
    init = filled(1, form.dtype, x.ndim) if init is None else init
    moved = ScanOperands(None, gate=tangents.x, init=tangents.init)
    return y, bind_tangent(ScanOperands(y, x, marks, init), moved, recurrence)


def _extreme_jvp(primals: ScanOperands, tangents: ScanOperands, form: ScanForm) -> Pair:
    """Each result copies the tangent of the latest element that attains it, or of init."""
    x = primals.x.astype(form.dtype)
    y, starts = bind_scan(primals, form), heads(x, primals.marks, form)
    taken = (y == x) | jnp.isnan(x)
    source = jnp.zeros_like(y)
    if tangents.init is not None:
        source = jnp.where(starts, broadcast_like(tangents.init, y), source)
    source = jnp.where(taken, 0 if tangents.x is None else tangents.x.astype(form.dtype), source)
    copying = dataclasses.replace(form, op="add", cuts="starts")
    return y, bind_scan(ScanOperands(source, marks=taken | starts), copying)


def _logaddexp_shares(before: jax.Array, x: jax.Array) -> Pair:
    """The derivatives of logaddexp(before, x) by each operand."""
    # Equal infinities share evenly, like any tie. Their difference would be NaN.
    tied = jnp.isinf(x) & (x == before)
    gap = jnp.where(tied, 0, x) - jnp.where(tied, 0, before)
    if not jnp.iscomplexobj(gap):
        return lax.logistic(-gap), lax.logistic(gap)
    rising = gap.real > 0
    ratio = jnp.exp(jnp.where(rising, -gap, gap))  # at most 1 in magnitude
    return jnp.where(rising, ratio, 1) / (1 + ratio), jnp.where(rising, 1, ratio) / (1 + ratio)


def _logaddexp_jvp(primals: ScanOperands, tangents: ScanOperands, form: ScanForm) -> Pair:
    # Narrow floats would lose the differences between neighbouring results.
    wide = dataclasses.replace(form, dtype=accumulator(form.dtype))
    x, _, marks, init, _ = primals
    init, dx, dinit = (
        None if value is None else value.astype(wide.dtype)
        for value in (init, tangents.x, tangents.init)
    )
    x = x if fuses_cast(x.dtype, wide.dtype) else x.astype(wide.dtype)
    y, starts = bind_scan(ScanOperands(x, None, marks, init), wide), heads(x, marks, form)
    by_before, by_x = _logaddexp_shares(previous(y, init, starts, form), x.astype(wide.dtype))
    if init is None:
        by_x = jnp.where(starts, 1, by_x)
    source = jnp.zeros_like(y) if dx is None else by_x * dx
    recurrence = dataclasses.replace(wide, op=AFFINE)
    dy = bind_scan(ScanOperands(source, by_before, marks, dinit), recurrence)
    return y.astype(form.dtype), dy.astype(form.dtype)


_RULES = {
    "add": _linear_jvp,
    AFFINE: _linear_jvp,
    "mul": _product_jvp,
    "min": _extreme_jvp,
    "max": _extreme_jvp,
    "logaddexp": _logaddexp_jvp,
}


def _jvp(flat: Sequence[jax.Array], flat_tangents: Sequence[Any], *, form: ScanForm) -> Any:
    primals = form.unpack(flat)
    tangents = form.unpack(
        [
            t if type(t) is not ad.Zero and jnp.issubdtype(x.dtype, jnp.inexact) else None
            for x, t in zip(flat, flat_tangents, strict=True)
        ]
    )._replace(marks=None)  # results are piecewise constant in the keys
    if not jnp.issubdtype(form.dtype, jnp.inexact) or not tangents.present() or flat[0].size == 0:
        y = bind_scan(primals, form)
        return y, zero_tangent(y)
    if form.op == "add" or not form.exclusive:
        return _RULES[form.op](primals, tangents, form)
    y, dy = _RULES[form.op](primals, tangents, dataclasses.replace(form, exclusive=False))
    starts = heads(y, primals.marks, form)
    return previous(y, primals.init, starts, form), previous(dy, tangents.init, starts, form)


def _sum_transpose(
    cotangent: jax.Array, marks: Any, wanted: ScanOperands, form: ScanForm
) -> ScanOperands:
    dx = dinit = None
    if wanted.x is not None:
        zero = filled(0, form.dtype, cotangent.ndim) if form.exclusive else None
        scanned = bind_scan(ScanOperands(cotangent, None, marks, zero), form.backward())
        dx = sum_like(scanned, wanted.x)
    if wanted.init is not None:  # every result holds its init once
        dinit = sum_like(cotangent, wanted.init)
    return ScanOperands(dx, init=dinit)


def _transpose(cotangent: Any, *flat: Any, form: ScanForm) -> list[Any]:
    operands = form.unpack(flat)
    wanted = undefined_types(operands)
    if form.op not in ("add", AFFINE) or not set(wanted.names()) <= {"x", "init"}:
        raise TypeError(f"a scan with op={form.op!r} is not linear in this operand; use jax.vjp")
    if type(cotangent) is ad.Zero:
        return [None] * len(flat)
    if form.op == AFFINE:
        found = pull_back(cotangent, operands, wanted, form)
    else:
        found = _sum_transpose(cotangent, operands.marks, wanted, form)
    return [getattr(found, name) for name in form.operands]


ad.primitive_jvps[scan_p] = _jvp
ad.primitive_transposes[scan_p] = _transpose
