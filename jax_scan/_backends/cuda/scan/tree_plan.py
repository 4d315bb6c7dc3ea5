"""Plans a scan with a costly or wide operator. See cuda/kernels/scan/device_tree_scan.cuh."""

import dataclasses
import math
from typing import Any

import jax

from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core import custom_call, functor
from jax_scan._backends.cuda.core.custom_call import Plan
from jax_scan._backends.cuda.core.program import Entry, Program, Value, address, constant, dimension
from jax_scan._backends.cuda.core.sizes import Expected, ceil_div
from jax_scan._backends.cuda.core.source import generate
from jax_scan._backends.cuda.scan import tree_tuning
from jax_scan._backends.cuda.scan.function_job import FunctionScanJob
from jax_scan._backends.cuda.scan.tree_tuning import TreeTuning
from jax_scan._operators.dtypes import C_TYPES
from jax_scan._operators.signature import OPERANDS

Layout = tuple[int, ...]


def _faster(layout: Layout, axis: int) -> Layout:
    return layout[layout.index(axis) + 1 :]


def _strides(job: FunctionScanJob, buffer: int, layout: Layout) -> list[Value | int]:
    """Returns the strides in bytes of each lane, a step and a field. A broadcast axis has 0."""
    size = constant(job.arrays[buffer].dtype.itemsize)
    strides: list[Value | int] = [
        math.prod((dimension(buffer, i) for i in _faster(layout, axis)), start=size)
        if axis in job.views[buffer].places
        else 0
        for axis in range(len(layout))
    ]
    return strides if job.rows else [0, *strides]


def _leaf(job: FunctionScanJob, index: int, first_word: int, tile: TreeTuning) -> str:
    array, view = job.arrays[index], job.views[index]
    step, field = view.rank - 2, view.rank - 1
    # The tile's lanes lie where the fastest of the view's do.
    own = tuple(i for i in view.layout if i >= step - 1)
    sizes = {step - 1: tile.lanes, step: tile.steps, field: array.fields}
    order = own if job.rows else (step - 1, *own)
    every = (math.prod(sizes[i] for i in _faster(order, axis)) for axis in sizes)
    facts = [array.fields, first_word, str(index < job.written).lower(), *every]
    return f"TreeLeaf<{C_TYPES[array.dtype.name]}, {', '.join(map(str, facts))}>"


def _program(
    job: FunctionScanJob, layouts: list[Layout], tile: TreeTuning, entry: Entry
) -> Program:
    sizes = [dimension(0, i) for i in range(len(job.rows))] or [constant(1)]
    sequences, n = math.prod(sizes[1:], start=sizes[0]), dimension(0, len(job.rows))
    links, across = ceil_div(n, tile.steps), ceil_div(sequences, tile.lanes)
    arguments: list[Value | int] = [sequences, n, *sizes]  # TreeScanArguments
    for i, layout in enumerate(layouts):
        output = address(len(layouts) + i) if i < job.written else 0
        arguments += [address(i), output, *_strides(job, i, layout)]

    program, scratch = Program(), len(layouts) + job.written
    program.require(links <= 2**tile.levels, "the scanned axis is longer than its plan allows")
    if tile.levels:
        totals = sequences * (links - links.at_most(1)) * (8 * job.words)
        program.require_scratch(scratch, totals)
        program.fill(scratch, totals)
    arguments += [links, across, address(scratch) if tile.levels else 0]
    program.launch(entry, links * across, tile.shared_bytes, arguments)
    return program


def _tune(context: Context, job: FunctionScanJob) -> TreeTuning:
    view = job.views[0]
    order = [i for i in view.layout if i < view.rank - 1]
    sizes = Expected.of(context, [view.shape[i] for i in order], order.index(view.rank - 2))
    contiguous = (
        x.dtype.itemsize * (x.fields if own.layout[-1] == own.rank - 1 else 1)
        for x, own in zip(job.arrays[: job.written], job.views, strict=False)
    )
    return tree_tuning.tune(context, sizes, job.words, len(job.arrays), min(contiguous))


def plan(context: Context, job: FunctionScanJob) -> tuple[Plan, list[Layout]]:
    """Returns the plan and each operand's layout: a leaf's own, or else with its fields last."""
    count, starts = len(job.leaves), functor.first_words(job.leaves)
    layouts = [view.layout for view in job.views[:count]]
    layouts += [tuple(range(view.rank)) for view in job.views[count:]]
    tile = _tune(context, job)

    leaves = ", ".join(_leaf(job, i, starts[i], tile) for i in range(count))
    constants = {
        "rank": max(len(job.rows), 1),
        "captured": len(job.captured),
        "reverse": job.reverse,
    }
    resident = tree_tuning.resident_blocks(tile, job.words, context.target)
    program = _program(job, layouts, tile, Entry("scan_tree", "run", tile.threads, resident))
    types = {"Op": "GeneratedOperator<Function>", "Leaves": f"TreeLeaves<{leaves}>"}
    code = functor.write(
        OPERANDS, dict(zip(job.results, starts, strict=False)), job.fields, job.captured
    )
    source = generate("scan/TreeScan", types, constants | dataclasses.asdict(tile), program, code)
    scratch: tuple[Any, ...] = ()
    if tile.levels:
        scratch = jax.core.max_dim((job.n - 1) // tile.steps, 1), 2 * job.words
    return Plan(custom_call.SCAN, source, program, tile, scratch), layouts
