"""Plans the product that gives a loop's weights their gradient. See device_outer_sum.cuh."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core import custom_call
from jax_scan._backends.cuda.core.custom_call import Plan
from jax_scan._backends.cuda.core.program import Entry, Program, address
from jax_scan._backends.cuda.core.sizes import ceil_div, round_up
from jax_scan._backends.cuda.core.source import generate
from jax_scan._backends.ffi import Buffer
from jax_scan._operators import Unsupported

_THREADS, _SIDE, _ROWS = 64, 64, 16
_SHARED_BYTES = 2 * 2 * _ROWS * _SIDE * 4  # two stages of both factors


@dataclasses.dataclass(frozen=True)
class OuterSumBudget:
    blocks_per_multiprocessor: int = 6
    least_span: int = 128  # with fewer rows, a block would write over a quarter of what it reads
    least_width: int = 16  # a narrower factor would leave most of each square empty


@dataclasses.dataclass(frozen=True)
class _Tuning:
    threads: int
    side: int
    rows: int
    vector: int
    shared_bytes: int


def _of_matrices(context: Context, a: jax.Array, b: jax.Array) -> jax.Array:
    budget, rows, widths = context.budget(OuterSumBudget), len(a), (a.shape[1], b.shape[1])
    if not rows or min(widths) < budget.least_width:
        raise Unsupported("a factor is narrow or empty")
    squares = [ceil_div(width, _SIDE) for width in widths]
    resident = min(budget.blocks_per_multiprocessor, context.target.blocks_that_fit(_SHARED_BYTES))
    wave = resident * context.target.multiprocessors
    span = ceil_div(rows, max(wave // math.prod(squares), 1))
    span = round_up(max(span, budget.least_span), _ROWS)
    spans = ceil_div(rows, span)
    tuning = _Tuning(_THREADS, _SIDE, _ROWS, math.gcd(4, *widths), _SHARED_BYTES)

    program = Program()
    program.require_aligned([0, 1, 2])
    factors = (field for i in range(2) for field in (address(i), widths[i], squares[i]))
    arguments = [*factors, address(2), rows, span]  # OuterSumArguments
    entry = Entry("loop_outer_sum", "run", _THREADS, resident)
    program.launch(entry, spans * math.prod(squares), _SHARED_BYTES, arguments)
    source = generate("loop/OuterSum", {}, dataclasses.asdict(tuning), program)
    plan = Plan(custom_call.LOOP, source, program, tuning)
    sums = jax.ShapeDtypeStruct((spans, *(count * _SIDE for count in squares)), a.dtype)
    *operands, result = map(Buffer.row_major, (a, b, sums))
    (found,) = custom_call.emit(context, plan, operands, [result], ())
    return found[:, : widths[0], : widths[1]].sum(0)


def outer_sum(
    context: Context, factors: Sequence[jax.Array], summed: Sequence[Sequence[int]]
) -> jax.Array:
    """Does what `dot_general` does with no batch axes, or raises Unsupported.

    XLA copies a factor unless its `summed` axes lie first in memory, in that order.
    """
    if not context.keeps_sizes:
        raise Unsupported("XLA may split the sum among devices")
    if any(jax.export.is_symbolic_dim(x.size) for x in factors):
        raise Unsupported("a size is symbolic")
    if any(x.dtype != np.float32 for x in factors):
        raise Unsupported("its factors are not float32")
    matrices, shape = [], list[int]()
    for x, axes in zip(factors, summed, strict=True):
        x = x.transpose(*axes, *(i for i in range(x.ndim) if i not in axes))
        rows, columns = x.shape[: len(axes)], x.shape[len(axes) :]
        matrices.append(x.reshape(math.prod(rows), math.prod(columns)))
        shape += columns
    return _of_matrices(context, *matrices).reshape(shape)
