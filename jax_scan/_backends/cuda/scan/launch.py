"""Runs a job on the scan kernel."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core import bands, custom_call
from jax_scan._backends.cuda.core.sizes import ceil_div
from jax_scan._backends.cuda.scan import kernel
from jax_scan._backends.cuda.scan.job import Operand, Output, ScanJob
from jax_scan._backends.ffi import Buffer
from jax_scan._shared.forms import Arrays

REDUCE = {
    **{"add": lax.reduce_sum, "mul": lax.reduce_prod, "min": lax.reduce_min, "max": lax.reduce_max},
    **{"and": lax.reduce_and, "or": lax.reduce_or, "xor": lax.reduce_xor},
}


def _buffer(array: Any, job: ScanJob) -> Buffer:
    """The call sees the steps after the lanes, which is the form that XLA can partition."""
    axis, rank = job.axis, len(job.shape)
    return Buffer(array, (*range(axis), rank - 1, *range(axis, rank - 1), *range(rank, array.ndim)))


def _result(output: Output, job: ScanJob, links: Any) -> Buffer:
    lanes = [size for i, size in enumerate(job.shape) if i != job.axis]
    if output.across:
        lanes[-1] = 1
    fields = [len(output.fields)] * (len(output.fields) > 1)
    shape = (*lanes, links if output.total else job.shape[job.axis], *fields)
    return _buffer(jax.ShapeDtypeStruct(shape, output.dtype), job)


def _joined(totals: jax.Array, op: str, axis: int) -> jax.Array:
    """Folds the totals of a lane's tiles."""
    if op in REDUCE and totals.shape[axis] != 1:
        return lax.expand_dims(REDUCE[op](totals, [axis]), [axis])
    return lax.index_in_dim(totals, -(op == "last"), axis)


def _run(job: ScanJob, arrays: Mapping[Operand, jax.Array], context: Context) -> Arrays:
    plan, last = kernel.plan(context, job), len(job.shape) - 1
    n = job.shape[job.axis]
    links = ceil_div(n, plan.tuning.steps) if plan.tuning.is_chained else 1
    assert all(arrays[own].shape[: last + 1] == own.shape for own in job.operands)
    operands = [_buffer(jnp.moveaxis(arrays[own], job.axis, last), job) for own in job.operands]
    results = [_result(output, job, links) for output in job.outputs]
    rows = [size for i, size in enumerate(job.shape) if i != job.axis]
    ys = custom_call.emit(context, plan, operands, results, rows)
    ys = [jnp.moveaxis(y, last, job.axis) for y in ys]
    pairs = zip(ys, job.outputs, strict=True)
    return [_joined(y, own.total.op, job.axis) if own.total else y for y, own in pairs]


def run(context: Context, job: ScanJob, arrays: Mapping[Operand, jax.Array]) -> Arrays:
    """Returns the job's outputs. An axis that one of them reduces has size 1."""
    return bands.by_length(context, job.shape, job.axis, functools.partial(_run, job, arrays))
