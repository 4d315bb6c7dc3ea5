"""Plans a scan with a user's operator, on the kernel that suits its state and its cost."""

import dataclasses

import jax

from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core import bands, custom_call, functor
from jax_scan._backends.cuda.scan import tree_plan, tuple_plan
from jax_scan._backends.cuda.scan.function_job import FunctionScanJob
from jax_scan._backends.cuda.scan.tree_tuning import TreeBudget
from jax_scan._backends.ffi import Buffer
from jax_scan._operators import Traced
from jax_scan._operators.analysis import Analysis
from jax_scan._shared.arrays import with_batch_of
from jax_scan._shared.fields import FieldView
from jax_scan._shared.forms import FunctionScanForm, split_captured

_MOST_WORDS = 128  # of one kernel's state


def check(analysis: Analysis) -> None:
    """Raises Unsupported if no kernel holds the operator's state."""
    for leaf in analysis.leaves:  # this needs no expansion, so a wide leaf is refused quickly
        functor.check_size([leaf], 0, _MOST_WORDS)
    for state in map(analysis.carried, analysis.groups(range(len(analysis.leaves)))):
        arrays = [analysis.leaves[i] for i in state]
        functor.check_size(arrays, len(analysis.captured_by(state)), _MOST_WORDS)


def function_scan(
    context: Context, *flat: jax.Array, op: Traced, form: FunctionScanForm, is_recurrence: bool
) -> list[jax.Array]:
    """Implements the function scan primitive, for one of the operator's groups of leaves."""
    (leaves, values), analysis = split_captured(flat, op), op.analysis
    lanes = analysis.leaves[form.wanted[0]].lanes
    # The leaves that are only read follow the written ones, in descending order of their lanes.
    others = [i for i in analysis.carried(form.wanted) if i not in form.wanted]
    state = [*form.wanted, *sorted(others, key=lambda i: -len(analysis.leaves[i].lanes))]
    captured = analysis.captured_by(state)

    operands = [leaves[i] for i in state] + analysis.arrays_of(values, state)
    arrays = [analysis.leaves[i] for i in state] + [analysis.captured[i] for i in captured]
    axes = [form.axes[i] for i in state] + [None] * len(captured)
    triples = zip(arrays, operands, axes, strict=True)
    views = [FieldView.of(array, x.shape, axis, lanes) for array, x, axis in triples]
    if context.is_partitioned:
        views = [dataclasses.replace(view, rows=views[0].shape[:-2]) for view in views]
    results = {leaf: analysis.results[leaf] for leaf in state}
    traits = form.reverse, analysis.flat.is_heavy, is_recurrence
    job = FunctionScanJob(arrays, views, results, captured, len(form.wanted), *traits)
    is_light = is_recurrence or tuple_plan.suits(context.budget(TreeBudget), job)

    viewed = [view.view(x) for view, x in zip(views, operands, strict=True)]
    viewed = [with_batch_of(viewed[0], x, range(len(views[0].rows))) for x in viewed]

    def build(context: Context) -> list[jax.Array]:
        plan, layouts = (tuple_plan if is_light else tree_plan).plan(context, job)
        buffers = list(map(Buffer, viewed, layouts))
        return custom_call.emit(context, plan, buffers, buffers[: job.written], job.rows)

    outputs = bands.by_length(context, (*job.rows, job.n), len(job.rows), build)
    return [view.restore(y) for view, y in zip(views, outputs, strict=False)]
