"""Plans a scan with a named operator, or a linear recurrence."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core import bands, custom_call
from jax_scan._backends.cuda.core.custom_call import Plan
from jax_scan._backends.cuda.core.program import Value, address
from jax_scan._backends.cuda.scan.access import Access
from jax_scan._backends.cuda.scan.kernel import ScanKernel
from jax_scan._backends.cuda.scan.tile import Footprint, Stage
from jax_scan._operators import AFFINE, NAMED, accumulator
from jax_scan._operators.dtypes import C_TYPES, native
from jax_scan._shared.arrays import with_batch_of
from jax_scan._shared.forms import ScanForm, ScanOperands
from jax_scan._shared.order import as_native


@dataclasses.dataclass(frozen=True)
class ScanJob:
    """A scan as the kernel sees it."""

    form: ScanForm
    is_adjoint: bool = False
    has_result: bool = True

    @property
    def outputs(self) -> int:
        return self.has_result + ("state" in self.form.operands)


def scan(context: Context, *flat: jax.Array, form: ScanForm) -> jax.Array:
    """Implements the scan primitive."""
    return _build(context, flat, ScanJob(form))[0]


def adjoint(
    context: Context, *flat: jax.Array, form: ScanForm, has_result: bool
) -> list[jax.Array]:
    """Implements the adjoint primitive."""
    return _build(context, flat, ScanJob(form, is_adjoint=True, has_result=has_result))


def _build(context: Context, flat: Sequence[jax.Array], job: ScanJob) -> list[jax.Array]:
    x, form = flat[0], job.form
    if x.size == 0:
        return [x.astype(form.dtype)] * job.outputs
    # XLA widens the types that the kernels lack, such as 8-bit floats, and narrows the result.
    operands, dtype = list(map(as_native, flat)), native(form.dtype)
    if context.is_partitioned:
        batch = [i for i in range(x.ndim) if i != form.axis]
        operands = [with_batch_of(x, array, batch) for array in operands]
    job = dataclasses.replace(job, form=dataclasses.replace(form, dtype=dtype))

    def build(context: Context) -> list[jax.Array]:
        chosen = plan(context, form.unpack(operands), job)
        return custom_call.call(context, chosen, operands, [dtype] * job.outputs, form.axis)

    outputs = bands.by_length(context, x.shape, form.axis, build)
    return [y.astype(form.dtype) for y in outputs]


def _footprint(accesses: ScanOperands, job: ScanJob) -> Footprint:
    form = job.form
    stages = [access.stage for access in accesses.present() if access.stage]
    if job.outputs > 1 or accesses.x.c_type != C_TYPES[form.dtype.name]:  # else x's stage serves
        stages.append(Stage(form.dtype.itemsize))
    state = max(form.dtype.itemsize, 4) * (2 if form.op == AFFINE else 1)
    compensated = form.op == "add" and jnp.issubdtype(form.dtype, jnp.inexact)
    has_halos = job.is_adjoint or form.boundary_kind in ("keys", "ends")
    carry = 2 * state if compensated else state
    wide = accumulator(form.dtype)
    is_single = wide.name in ("float32", "complex64")
    return Footprint(
        tuple(stages),
        state,
        carry,
        has_halos,
        bool(form.boundary_kind),
        is_bare=is_single and not form.boundary_kind,
        last=wide.itemsize if form.can_mislead else 0,
        is_last_bare=is_single,
    )


def _functor(job: ScanJob) -> str:
    if job.form.op != AFFINE:
        return NAMED[job.form.op].functor
    return "Adjoint" if job.form.keeps_zero else "Affine"


def plan(context: Context, operands: ScanOperands, job: ScanJob) -> Plan:
    """Plans the scan, from only the operands' shapes and dtypes."""
    form, shape = job.form, operands.x.shape

    def access_to(name: str) -> Access:
        x = getattr(operands, name)
        kind, size = C_TYPES[x.dtype.name], x.dtype.itemsize
        return Access.of(kind, size, x.shape, shape, form.axis, stages=name != "init")

    accesses = form.unpack(list(map(access_to, form.operands)))
    buffers = form.unpack(range(len(form.operands)))
    outputs = [len(form.operands) + i for i in range(job.outputs)]
    arguments: list[Value | int] = []
    for buffer, access in zip(buffers, accesses, strict=True):
        arguments += access.arguments(buffer) if access else [0]
    staged = [buffer for buffer, a in zip(buffers, accesses, strict=True) if a and a.stage]
    types = {
        "Out": C_TYPES[form.dtype.name],
        "Op": f"{_functor(job)}<Wide<Out>>",
        **{name.title(): a.spelling() if a else "Absent" for name, a in accesses._asdict().items()},
    }
    what = "adjoint" if job.is_adjoint else form.op
    kernel = ScanKernel(
        f"scan_{'by_key_' if form.boundary_kind else ''}{what}_{form.dtype.name}",
        types,
        _footprint(accesses, job),
        [*arguments, *map(address, outputs)],
        aligned=staged + outputs,
        scratch=outputs[-1] + 1,
        reverse=form.reverse,
        boundary_kind=form.boundary_kind,
        exclusive=form.exclusive,
        is_adjoint=job.is_adjoint,
        has_result=job.has_result,
    )
    return kernel.plan(context, shape, form.axis)
