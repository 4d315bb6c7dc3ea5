"""The derivative of a linear recurrence, h[i] = gate[i] * h[i - 1] + x[i], as two primitives.

The tangent primitive is linear, and needs only the gate and h, so reverse mode saves nothing else.
It transposes to the adjoint primitive, which is the whole backward pass in one kernel. Each is
defined by a function of ordinary scans, which also supplies its higher derivatives.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_scan._backends.cuda.scan import plan as cuda
from jax_scan._backends.lowering import expect_lowering, register_lowering
from jax_scan._operators import accumulator
from jax_scan._primitives.common import in_parts, jvp_of_moved, sum_like
from jax_scan._primitives.guard import times
from jax_scan._primitives.scan.scan import bind_operands, bind_scan, new_scan_primitive
from jax_scan._shared.arrays import broadcast_like, castable, widened
from jax_scan._shared.forms import ScanForm, ScanOperands
from jax_scan._shared.segments import delay, previous, segment_starts

tangent_p = new_scan_primitive("jax_scan_tangent")
adjoint_p = new_scan_primitive("jax_scan_adjoint", multiple_results=True)


def bind_tangent(primals: ScanOperands, tangents: ScanOperands, form: ScanForm) -> jax.Array:
    """Returns the tangent of h, which `primals` has in place of x. The gate must have a tangent."""
    if form.shards:  # the fused forms know only one device
        form = dataclasses.replace(form, operands=primals.names())
        flat = *primals.present(), *tangents.present()
        return tangent_by_parts(*flat, form=form, moving=tangents.names())
    return bind_operands(tangent_p, primals, form, *tangents.present(), moving=tangents.names())


def _times_previous(factor: jax.Array, primals: ScanOperands, form: ScanForm) -> jax.Array:
    """Returns factor[i] * h[i - 1], which is zero where a segment starts without an init.

    The product has the accumulator's type.
    """
    h, _, boundaries, init, _ = primals
    h = widened(h, form.dtype)
    return times(
        widened(factor, form.dtype), previous(h, init, segment_starts(h, boundaries, form), form)
    )


def _split(flat: Sequence[Any], form: ScanForm, moving: Sequence[str]) -> list[ScanOperands]:
    count = len(form.operands)
    return [form.unpack(flat[:count]), ScanOperands.named(moving, flat[count:])]


def tangent_by_parts(*flat: jax.Array, form: ScanForm, moving: Sequence[str]) -> jax.Array:
    primals, tangents = _split(flat, form, moving)
    source = _times_previous(tangents.gate, primals, form)
    if tangents.x is not None:
        source += widened(tangents.x, form.dtype)
    return bind_scan(primals._replace(x=source, init=tangents.init), form)


def adjoint_by_parts(*flat: jax.Array, form: ScanForm, has_result: bool) -> list[jax.Array]:
    """Returns the cotangent of x if `has_result`, then that of the gate if there is a state.

    `form` is the recurrence's, backward. Going back from i + 1 to i passes through gate[i + 1].
    """
    cotangent, gate, boundaries, init, h = form.unpack(flat)
    wide = form if h is None else dataclasses.replace(form, dtype=accumulator(form.dtype))
    cotangent, delayed = (castable(x, wide.dtype) for x in (cotangent, delay(gate, form)))
    result = bind_scan(ScanOperands(cotangent, delayed, boundaries), wide)
    outputs = [result.astype(form.dtype)] if has_result else []
    if h is not None:
        primals = ScanOperands(broadcast_like(h, result), gate, boundaries, init)
        outputs.append(_times_previous(result, primals, form.backward()).astype(form.dtype))
    return outputs


def _init_cotangent(result: jax.Array, primals: ScanOperands, form: ScanForm) -> jax.Array:
    """Returns what reaches init from each start of a segment, before summing."""
    gate, result = widened(primals.gate, form.dtype), widened(result, form.dtype)
    if primals.boundaries is not None or form.shards:
        return times(gate, jnp.where(segment_starts(result, primals.boundaries, form), result, 0))
    first = functools.partial(lax.index_in_dim, index=-1 if form.reverse else 0, axis=form.axis)
    return times(first(gate), first(result))


def pull_back(
    cotangent: jax.Array, primals: ScanOperands, wanted: ScanOperands, form: ScanForm
) -> ScanOperands:
    """Returns the cotangents of the operands that have types in `wanted`. The gate's needs h."""
    h, gate, boundaries, init, _ = primals
    # A gate that was broadcast or cast needs XLA's reduction anyway, and that can form the product.
    fuses = (
        wanted.gate is not None
        and (wanted.gate.shape, wanted.gate.dtype) == (cotangent.shape, form.dtype)
        and form.boundary_kind in (None, "starts")
    )
    has_result = not fuses or wanted.x is not None or wanted.init is not None
    operands = ScanOperands(cotangent, gate, boundaries, *((init, h) if fuses else ()))
    backward = dataclasses.replace(form.backward(), operands=operands.names(), keeps_zero=True)
    if form.shards:
        outputs = adjoint_by_parts(*operands.present(), form=backward, has_result=has_result)
    else:
        # JAX lowers one call at a time, and this one last. So it compiles beside the forward one.
        expect_lowering(adjoint_p, operands.present(), form=backward, has_result=has_result)
        outputs = bind_operands(adjoint_p, operands, backward, has_result=has_result)
    found = ScanOperands(outputs[0], outputs[-1])
    if wanted.gate is not None and not fuses:
        found = found._replace(gate=_times_previous(outputs[0], primals, form))
    if wanted.init is not None:
        found = found._replace(init=_init_cotangent(outputs[0], primals, form))
    pairs = zip(found, wanted, strict=True)
    return ScanOperands(*(None if aval is None else sum_like(x, aval) for x, aval in pairs))


def undefined_types(operands: ScanOperands) -> ScanOperands:
    """Returns the types of the operands that a transposition must give cotangents for."""
    return ScanOperands(*(x.aval if ad.is_undefined_primal(x) else None for x in operands))


def _tangent_transpose(cotangent: Any, *flat: Any, form: ScanForm, moving: Sequence[str]) -> Any:
    if type(cotangent) is ad.Zero:
        return [None] * len(flat)
    primals, tangents = _split(flat, form, moving)
    found = pull_back(cotangent, primals, undefined_types(tangents), form)
    return [None] * len(form.operands) + [getattr(found, name) for name in moving]


def _adjoint_transpose(cotangents: Sequence[Any], x: Any, *fixed: Any, **params: Any) -> Any:
    transposed = jax.linear_transpose(lambda x: adjoint_by_parts(x, *fixed, **params), x.aval)
    return [*transposed(list(map(ad.instantiate_zeros, cotangents))), *(None for _ in fixed)]


def _jvp_by_parts(
    by_parts: Callable[..., Any], flat: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> Any:
    moved = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero}
    return jvp_of_moved(functools.partial(by_parts, **params), flat, moved)


tangent_p.def_abstract_eval(lambda h, *_, **__: h)
ad.primitive_jvps[tangent_p] = functools.partial(_jvp_by_parts, tangent_by_parts)
ad.primitive_transposes[tangent_p] = _tangent_transpose
_tangent_kernels = in_parts(tangent_by_parts)
register_lowering(tangent_p, tangent_by_parts, cuda=_tangent_kernels, cpu=_tangent_kernels)

adjoint_p.def_abstract_eval(
    lambda x, *_, form, has_result: [x] * (has_result + ("state" in form.operands))
)
ad.primitive_jvps[adjoint_p] = functools.partial(_jvp_by_parts, adjoint_by_parts)
ad.primitive_transposes[adjoint_p] = _adjoint_transpose
register_lowering(adjoint_p, adjoint_by_parts, cuda=cuda.adjoint, cpu=in_parts(adjoint_by_parts))
