"""Plans a sort: its kernels, its scratch and its passes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_scan._backends.arrays import index_dtype, permute
from jax_scan._backends.cuda import custom_call, devices, sort_tuning
from jax_scan._backends.cuda.custom_call import Plan
from jax_scan._backends.cuda.program import Program, Value, address, constant
from jax_scan._backends.cuda.sizes import Actual, Expected, ceil_div, round_up
from jax_scan._backends.cuda.source import C_TYPES, Entry, generate, is_native
from jax_scan._backends.forms import SortForm
from jax_scan._operators import accumulator

# Each payload lengthens the kernels and their compilation.
_MOST_PAYLOADS = 8


def sort(keys: jax.Array, *payloads: jax.Array, form: SortForm) -> list[jax.Array]:
    """Implements the sort primitive."""
    payloads = tuple(form.moved([keys, *payloads]))
    wanted = [] if form.index_dtype is None else [form.index_dtype]
    if keys.size == 0:
        return [*payloads, *(keys.astype(bool).astype(dtype) for dtype in wanted)]
    if not is_native(keys.dtype):
        keys = keys.astype(accumulator(keys.dtype))

    # The last kernel moves the payloads that it can. XLA gathers the rest by the indices.
    fused = [i for i, x in enumerate(payloads) if is_native(x.dtype)][:_MOST_PAYLOADS]
    gathers = len(fused) < len(payloads)
    if gathers or not all(map(is_native, wanted)):
        form = dataclasses.replace(form, index_dtype=index_dtype(keys.shape[form.axis]))
    dtypes = [payloads[i].dtype for i in fused]
    outputs = custom_call.call(
        plan(keys, dtypes, form),
        [keys, *(payloads[i] for i in fused)],
        dtypes if form.index_dtype is None else [*dtypes, form.index_dtype],
        form.axis,
    )
    moved = [
        outputs[fused.index(i)] if i in fused else permute(x, outputs[-1], form.axis)
        for i, x in enumerate(payloads)
    ]
    return [*moved, *(outputs[-1].astype(dtype) for dtype in wanted)]


def plan(keys: Any, payloads: Sequence[np.dtype], form: SortForm) -> Plan:
    """Needs only the shape and dtype of `keys`."""
    sizes = Expected.of(keys.shape, form.axis)
    position_bytes = 4 if sizes.exact_n and sizes.n < 2**32 else 8
    record_bytes = round_up(keys.dtype.itemsize, 4) + position_bytes
    tuning = sort_tuning.tune(sizes, record_bytes, devices.target())
    merge_tile = tuning.merge_threads * tuning.items
    # Passes alternate between two arrays of records, and the last pass writes to neither.
    arrays = min(ceil_div(sizes.n, tuning.run) - 1, 2) if sizes.exact_n else 2

    first_result, has_indices = 1 + len(payloads), form.index_dtype is not None
    indices = first_result + len(payloads)
    scratch = indices + has_indices
    outer, n, inner = Actual.of(keys.ndim, form.axis)
    rows, runs = outer * inner, ceil_div(n, tuning.run)
    merges, array_bytes = runs.ceil_log2(), rows * n * record_bytes

    def records_after(passes: Value) -> Value | int:
        """Where the records lie after so many merges; null after the last."""
        if not arrays:
            return 0
        return (address(scratch) + passes % 2 * array_bytes) * (passes + 1 <= merges)

    def arguments(run: Value | int, source: Value | int, target: Value | int) -> list[Value | int]:
        fields = [rows, n, inner, run, source, target, address(0)]  # SortArguments
        fields.append(address(indices) if has_indices else 0)
        for i in range(len(payloads)):
            fields += [address(1 + i), address(first_result + i)]
        return fields

    program = Program()
    if sizes.exact_n:
        program.require(n <= sizes.n, "the sorted axis is longer than its plan allows")
    if arrays:
        custom_call.require_scratch(program, scratch, merges.at_most(2) * array_bytes)
    entries = [Entry(f"sort_tiles_{keys.dtype.name}", "sort_tiles", tuning.threads)]
    program.launch(
        entries[0].name,
        ceil_div(rows, tuning.threads // tuning.team) * runs,
        tuning.threads,
        tuning.threads * tuning.items * record_bytes,
        arguments(0, 0, records_after(constant(0))),
    )
    if arrays:
        entries.append(Entry(f"merge_runs_{keys.dtype.name}", "merge_runs", tuning.merge_threads))
        with program.repeat(merges) as done:
            program.launch(
                entries[1].name,
                rows * ceil_div(n, merge_tile),
                tuning.merge_threads,
                merge_tile * record_bytes + 24,  # and two splits
                arguments(
                    constant(tuning.run) << done, records_after(done), records_after(done + 1)
                ),
            )

    types = {
        "Key": C_TYPES[keys.dtype.name],
        "Position": f"u{8 * position_bytes}",
        "Index": "i32" if form.index_dtype is None else C_TYPES[form.index_dtype.name],
        "Payloads": f"PayloadSizes<{', '.join(str(dtype.itemsize) for dtype in payloads)}>",
    }
    constants = {
        "descending": form.order == "descending",
        "flipped": form.order == "flipped",
        "strided": sizes.inner > 1,
        "writes_indices": has_indices,
        **dataclasses.asdict(tuning),
    }
    source = generate("Sort", types, constants, entries)
    return Plan(custom_call.SORT, source, program, keys.shape[form.axis] * (arrays * record_bytes))
