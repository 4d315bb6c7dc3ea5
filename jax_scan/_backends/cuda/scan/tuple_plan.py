"""Runs a user's light operator on the builtin scans' kernel. See scan_tuple.cuh."""

import dataclasses

from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core import functor
from jax_scan._backends.cuda.core.custom_call import Plan
from jax_scan._backends.cuda.core.program import Value
from jax_scan._backends.cuda.scan.access import Access
from jax_scan._backends.cuda.scan.function_job import FunctionScanJob
from jax_scan._backends.cuda.scan.kernel import ScanKernel
from jax_scan._backends.cuda.scan.tile import VECTOR_BYTES, Footprint
from jax_scan._backends.cuda.scan.tree_tuning import TreeBudget
from jax_scan._operators import accumulator, emit
from jax_scan._operators.dtypes import C_TYPES
from jax_scan._operators.ir import Scalar, reachable
from jax_scan._operators.signature import OPERANDS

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


def plan(context: Context, job: FunctionScanJob) -> tuple[Plan, list[tuple[int, ...]]]:
    """Returns the plan and each operand's layout, which is the first one's."""
    rank = len(job.rows) + 1
    axis = [i for i in job.views[0].layout if i < rank].index(rank - 1)
    layout = (*range(axis), rank - 1, *range(axis, rank - 1), rank)
    shapes = [[view.shape[i] for i in layout[:-1]] for view in job.views]

    starts, kinds, stages = functor.first_words(job.arrays), [], []
    inputs: list[Value | int] = []
    outputs: list[Value | int] = []
    for i, (array, shape) in enumerate(zip(job.arrays, shapes, strict=True)):
        element = f"Element<{C_TYPES[array.dtype.name]}, {array.fields}>"
        size, is_written = array.fields * array.dtype.itemsize, i < job.written
        access = Access.of(element, size, shape, shapes[0], axis, stages=i < len(job.results))
        kinds.append(f"TupleLeaf<{access.spelling()}, {starts[i]}, {str(is_written).lower()}>")
        inputs += access.arguments(i)
        outputs += access.arguments(len(job.arrays) + i if is_written else i)
        if access.stage:
            stages.append(access.stage)

    state, cost = 4 * starts[-1], emit.cost(job.fields)
    stages.sort(key=lambda stage: (stage.has_inner, stage.size), reverse=True)
    is_bare = all(accumulator(x.dtype).name in ("float32", "complex64") for x in job.arrays)
    footprint = Footprint(
        tuple(stages),
        state,
        state,
        is_bare=is_bare and all(x.op != "bitcast" for x in reachable(job.fields)),
        most_batch=max(_UNROLLED_COST // max(cost, 1), 1),
        scratch_share=0.01 * state / sum(s.size for s in stages if s.has_inner),
    )
    budget, source = context.budget(TreeBudget), '#include "scan/scan_tuple.cuh"\n'
    if job.is_recurrence:
        footprint = dataclasses.replace(footprint, last=state, is_last_bare=is_bare)
        op = f"AffineAndGates<{C_TYPES[accumulator(job.arrays[0].dtype).name]}>"
    else:
        results = _carrying_captured(job)
        fields = [field for leaf in results.values() for field in leaf]
        source += functor.write(OPERANDS, dict(zip(results, starts, strict=False)), fields, [])
        is_inlined = state <= budget.inlined_state_bytes or cost <= budget.inlined_cost
        op = f"{'GeneratedOperator' if is_inlined else 'OutOfLine'}<Function>"
    absent = ["Gate", "Boundaries", "Init", "State"]
    types = {"Op": op, "Out": "Op::Result", "X": f"Tuple<{', '.join(kinds)}>"}
    kernel = ScanKernel(
        "scan_tuples",
        types | dict.fromkeys(absent, "Absent"),
        footprint,
        [*inputs, 0, *(0 for _ in absent), *outputs, 0],  # an empty Tuple ends each list
        aligned=list(range(len(job.arrays) + job.written)),
        scratch=len(job.arrays) + job.written,
        reverse=job.reverse,
        functor=source,
    )
    return kernel.plan(context, shapes[0], axis), [layout] * len(job.arrays)
