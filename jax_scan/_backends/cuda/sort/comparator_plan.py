"""Plans a sort by a user's comparator. See cuda/kernels/sort/device_comparator_sort.cuh."""

from collections.abc import Sequence
from typing import Any

from jax_scan._backends.cuda.core import custom_call, functor
from jax_scan._backends.cuda.core.custom_call import Plan
from jax_scan._backends.cuda.core.program import Value, address
from jax_scan._backends.cuda.core.sizes import WARP, ceil_div
from jax_scan._backends.cuda.core.source import Entry, generate
from jax_scan._backends.cuda.sort import tile_plan as sort_tile_plan
from jax_scan._backends.cuda.sort.job import SortJob, size_list
from jax_scan._backends.cuda.sort.tuning import MergeTuning, position_bytes

# A row that must be restored gets a warp for so many steps, up to a limit.
_RESTORED_STEPS, _MOST_RESTORERS = 4096, 512


def merge(shape: Sequence[Any], job: SortJob, tuning: MergeTuning) -> Plan:
    assert job.less
    merges, kept = sort_tile_plan.Merges(shape, job, tuning), job.form.kept_keys
    program, rows, captured = merges.program, merges.rows, job.less.captured_by([0])
    custom_call.require_scratch(program, merges.scratch, merges.scratch_bytes + rows * 4)
    program.fill(merges.scratch, rows * 4, offset=merges.scratch_bytes)

    fields: list[Value | int] = [address(merges.scratch) + merges.scratch_bytes]
    for key in range(len(job.keys)):
        fields.append(address(job.result_buffer(kept.index(key))) if key in kept else 0)
    fields += [address(len(job.keys + job.payloads) + i) for i in range(len(captured))] or [0]
    fields += sort_tile_plan.sort_arrays(job, merges.actual, skipped=len(kept))
    merges.launch(fields, thread_bytes=4)

    entries = merges.entries
    if tuning.team > 1 or merges.arrays:  # else nothing is merged
        entries.append(Entry(job.kernel_name("restore"), "restore_rows", WARP))
        sharing = ceil_div(merges.actual.n, _RESTORED_STEPS).at_most(_MOST_RESTORERS)
        blocks = ceil_div(rows, WARP) * sharing
        program.launch(entries[-1].name, blocks, WARP, 0, [sharing, 0, 0, *fields])

    types = job.types() | {
        "Payloads": size_list(job.moved_sizes[len(kept) :]),
        "Position": f"u{8 * position_bytes(merges.sizes.n)}",
        "Less": "Comparator",
    }
    constants = sort_tile_plan.constants(job, merges.sizes, tuning) | {"captured": len(captured)}
    (verdict,), descending = job.less.results[0], job.form.descending[0]
    less = functor.comparator(verdict, job.less.leaves, captured, descending=descending)
    source = generate("sort/ComparatorSort", types, constants, entries, less)
    words = merges.arrays * tuning.record_words
    scratch = (shape[job.form.axis] + 1, words) if words else (1,)
    return Plan(custom_call.SORT, source, program, tuning, scratch)
