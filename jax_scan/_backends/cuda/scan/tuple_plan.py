"""Runs a user's light operator on the builtin scans' kernel. See tuple_operators.cuh."""

from collections.abc import Callable

import jax.numpy as jnp

from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core import functor
from jax_scan._backends.cuda.scan import launch
from jax_scan._backends.cuda.scan.function_job import FunctionScanJob
from jax_scan._backends.cuda.scan.job import (
    ExactBuilder,
    Operand,
    Operator,
    Output,
    Read,
    Scan,
    ScanJob,
)
from jax_scan._backends.cuda.scan.plan import result_of
from jax_scan._backends.cuda.scan.tile import VECTOR_BYTES
from jax_scan._backends.cuda.scan.tree_tuning import TreeBudget
from jax_scan._operators import accumulator, emit
from jax_scan._operators.dtypes import C_TYPES
from jax_scan._operators.ir import Scalar, reachable
from jax_scan._operators.signature import OPERANDS
from jax_scan._shared.forms import Arrays

_UNROLLED_COST = 64  # the most operations in one batch of items


def suits(budget: TreeBudget, job: FunctionScanJob) -> bool:
    """Whether the state is small, the operator is cheap, and each leaf's item is one vector."""
    pairs = list(zip(job.arrays, job.views, strict=True))
    return (
        not job.is_marked_heavy
        and 4 * functor.first_words(job.arrays)[-1] <= budget.light_state_bytes
        and emit.cost(job.fields) <= budget.light_cost
        and all(VECTOR_BYTES % (x.fields * x.dtype.itemsize) == 0 for x in job.arrays)
        and all(x.fields == 1 or view.layout[-1] == view.rank - 1 for x, view in pairs)
        and all(x.args[0].op == "constant" for x in reachable(job.fields) if x.op == "load")
    )


def _carrying_captured(job: FunctionScanJob) -> dict[int, tuple[Scalar, ...]]:
    """Returns the results, with each captured array as one more leaf that is passed on unchanged.

    The threads of this kernel trade sequences, so what belongs to one must travel with it.
    """
    builder, first = job.fields[0].builder, max(job.results) + 1
    captured = {
        first + i: tuple(
            builder.make("input", array.dtype, value=("later", first + i, field))
            for field in range(array.fields)
        )
        for i, array in enumerate(job.arrays[len(job.results) :])
    }
    new: dict[Scalar, Scalar] = {}
    for x in reachable(job.fields):
        if x.op == "load":
            new[x] = captured[first + job.captured.index(x.value)][x.args[0].constant_value]
        else:
            new[x] = builder.make(x.op, x.dtype, *(new[arg] for arg in x.args), value=x.value)
    return {leaf: tuple(new[x] for x in own) for leaf, own in job.results.items()} | captured


def scan_of(context: Context, job: FunctionScanJob, read: Callable[[int, int], Scalar]) -> Scan:
    """Returns the scan of the arrays that `read` gives, by their number and a field."""
    starts, cost = functor.first_words(job.arrays), emit.cost(job.fields)
    is_bare = all(accumulator(x.dtype).name in ("float32", "complex64") for x in job.arrays)
    budget, state = context.budget(TreeBudget), 4 * starts[-1]
    source = '#include "scan/tuple_operators.cuh"\n'
    if job.is_recurrence:
        spelling = f"AffineAndGates<{C_TYPES[accumulator(job.arrays[0].dtype).name]}>"
    else:
        results = _carrying_captured(job)
        fields = [field for leaf in results.values() for field in leaf]
        source += functor.write(OPERANDS, dict(zip(results, starts, strict=False)), fields, [])
        is_inlined = state <= budget.inlined_state_bytes or cost <= budget.inlined_cost
        spelling = f"{'GeneratedOperator' if is_inlined else 'OutOfLine'}<Function>"
    operator = Operator(
        "tuples",
        spelling,
        state,
        state,
        is_bare=is_bare and all(x.op != "bitcast" for x in reachable(job.fields)),
        last=state * job.is_recurrence,
        is_last_bare=is_bare,
        most_batch=max(_UNROLLED_COST // max(cost, 1), 1),
        is_function=True,
        source=source,
    )
    item = (read(i, field) for i, array in enumerate(job.arrays) for field in range(array.fields))
    return Scan(operator, tuple(x.to(emit.held(x.dtype)) for x in item), job.reverse)


def leaf_of(scan: Scan, job: FunctionScanJob, leaf: int, field: int, shift: int = 0) -> Scalar:
    first = sum(array.fields for array in job.arrays[:leaf])
    return result_of(scan, job.arrays[leaf].dtype, first + field, shift)


def run(context: Context, job: FunctionScanJob, viewed: Arrays) -> Arrays:
    """Scans arrays of shape [*lanes, n, fields], whose steps lie in memory as the first's do."""
    builder, last = ExactBuilder(), len(job.rows)
    axis = [i for i in job.views[0].layout if i <= last].index(last)
    arrays = {}
    for x, array in zip(viewed, job.arrays, strict=True):
        x = jnp.moveaxis(x if array.fields > 1 else x[..., 0], last, axis)
        arrays[Operand(array.dtype, x.shape[: last + 1], array.fields)] = x
    operands = list(arrays)

    def read(number: int, field: int) -> Scalar:
        return builder.leaf(operands[number].dtype, Read(operands[number], field))

    scan = scan_of(context, job, read)
    outputs = [
        Output(array.dtype, tuple(leaf_of(scan, job, i, field) for field in range(array.fields)))
        for i, array in enumerate(job.arrays[: job.written])
    ]
    ys = launch.run(context, ScanJob(operands[0].shape, axis, outputs), arrays)
    return [jnp.moveaxis(y, axis, last).reshape(x.shape) for x, y in zip(viewed, ys, strict=False)]
