"""Fits a sort to what the kernels take, and hands it to the planner of the best method."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from jax_scan._backends import setting
from jax_scan._backends.cuda.core import bands, custom_call, devices
from jax_scan._backends.cuda.core.custom_call import Plan
from jax_scan._backends.cuda.core.sizes import Expected
from jax_scan._backends.cuda.core.transpose_plan import move_axis
from jax_scan._backends.cuda.sort import comparator_plan as sort_comparator_plan
from jax_scan._backends.cuda.sort import radix_plan as sort_radix_plan
from jax_scan._backends.cuda.sort import tile_plan as sort_tile_plan
from jax_scan._backends.cuda.sort import tuning as sort_tuning
from jax_scan._backends.cuda.sort.job import SortJob
from jax_scan._backends.cuda.sort.tuning import BlockRadixTuning, MergeTuning
from jax_scan._operators import Traced
from jax_scan._operators.dtypes import is_native
from jax_scan._shared.arrays import unshard
from jax_scan._shared.forms import SortForm, split_captured
from jax_scan._shared.order import as_native, in_order, index_dtype, order_in_stages

# Of the keys, and of the payloads, in one call. Wider ones would make its tiles too small.
_MOST_BYTES, _MOST_ARRAYS = 16, 8


def sort(
    *flat: jax.Array, form: SortForm, less: Traced | None = None, total_order: bool = False
) -> list[jax.Array]:
    """Implements the sort primitive. With `total_order`, one real key is in top-k's order."""
    operands, values = split_captured(flat, less)
    count = form.key_count
    if operands[0].size == 0:
        return in_order(operands, form, operands[0].astype(bool))
    keys = list(map(as_native, operands[:count]))
    if not less and _fitting(keys) < count:
        return in_order(operands, form, order_in_stages(sort, _fitting, keys, form))

    # The kernels move what they can. XLA gathers the rest by the indices.
    kept = [i for i in form.kept_keys if is_native(operands[i].dtype)]
    payloads = [i for i in range(count, len(operands)) if is_native(operands[i].dtype)]
    payloads = payloads[: _fitting([operands[i] for i in payloads])]
    fused, indices = kept + payloads, form.index_dtype
    if fused != form.moved(range(len(operands))) or (indices is not None and indices.itemsize < 4):
        indices = index_dtype(operands[0].shape[form.axis])
    direct = dataclasses.replace(form, kept_keys=tuple(kept), index_dtype=indices)
    key_types, payload_types = [x.dtype for x in keys], [operands[i].dtype for i in payloads]
    analysis = less.analysis if less else None
    job = SortJob(direct, tuple(key_types), tuple(payload_types), analysis, total_order)
    captured = less.analysis.arrays_of(values, [0]) if less else []
    captured = [unshard(array, range(array.ndim)) for array in captured]
    outputs = _call(job, keys + [operands[i] for i in payloads], captured)
    return in_order(operands, form, outputs[-1], dict(zip(fused, outputs, strict=False)))


def _fitting(arrays: Sequence[jax.Array]) -> int:
    """How many of `arrays`, from the first, one call takes."""
    totals = itertools.accumulate(x.dtype.itemsize for x in arrays[:_MOST_ARRAYS])
    return sum(total <= _MOST_BYTES for total in totals)


def _call(job: SortJob, operands: list[jax.Array], captured: list[jax.Array]) -> list[jax.Array]:
    n = operands[0].shape[job.form.axis]
    if captured and operands[0].ndim == 2 and setting.is_partitioned():  # see custom_call.call
        job = dataclasses.replace(job, form=dataclasses.replace(job.form, axis=job.form.axis + 1))
        return [y[0] for y in _call(job, [x[None] for x in operands], captured)]
    build = functools.partial(_build, job, operands, captured)
    if job.less or not jax.export.is_symbolic_dim(n):
        return build(None)
    rows = [size for i, size in enumerate(operands[0].shape) if i != job.form.axis]
    plans = bands.of_short_rows(n, rows, functools.partial(build, "block_radix"))
    plans[sort_tuning.BUDGET.shortest_symbolic_radix - 1] = merge = functools.partial(
        build, "merge"
    )
    plans[sort_tuning.LONGEST_SYMBOLIC_RADIX] = functools.partial(build, "radix")
    return bands.choose(n, plans, merge)


def _build(
    job: SortJob, operands: list[jax.Array], captured: list[jax.Array], method: str | None
) -> list[jax.Array]:
    form, shape = job.form, operands[0].shape
    choice = sort_tuning.tune(Expected.of(shape, form.axis), job, devices.target(), method)
    axis = len(shape) - 1 if choice.transposes else form.axis
    operands = [move_axis(x, form.axis, axis) if choice.transposes else x for x in operands]
    job = dataclasses.replace(job, form=dataclasses.replace(form, axis=axis))
    chosen = _plan(operands[0].shape, job, choice)
    outputs = custom_call.call(chosen, operands, job.results, axis, captured=captured)
    return [move_axis(y, axis, form.axis) if choice.transposes else y for y in outputs]


def _plan(shape: Sequence[Any], job: SortJob, choice: sort_tuning.Choice) -> Plan:
    if isinstance(choice.tuning, MergeTuning):
        planner = sort_comparator_plan if job.less else sort_tile_plan
        return planner.merge(shape, job, choice.tuning)
    if isinstance(choice.tuning, BlockRadixTuning):
        return sort_tile_plan.block_radix(shape, job, choice.tuning)
    return sort_radix_plan.radix(shape, job, choice.tuning, owns_operands=choice.transposes)
