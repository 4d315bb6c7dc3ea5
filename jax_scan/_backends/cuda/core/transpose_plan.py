"""Makes a sort's rows contiguous, and puts them back. See device_transpose.cuh."""

import jax
import jax.numpy as jnp

from jax_scan._backends.cuda.core import custom_call
from jax_scan._backends.cuda.core.custom_call import Plan
from jax_scan._backends.cuda.core.program import Program, address
from jax_scan._backends.cuda.core.sizes import LINE_BYTES, Actual, Expected, ceil_div, round_up
from jax_scan._backends.cuda.core.source import Entry, generate
from jax_scan._backends.cuda.sort import tuning as sort_tuning

_THREADS = 256


def move_axis(x: jax.Array, source: int, destination: int) -> jax.Array:
    """`jnp.moveaxis`, where one of the two axes is the last."""
    axis, size = min(source, destination), x.dtype.itemsize
    shape = list(x.shape)
    shape.insert(axis, shape.pop(source))
    sizes = Expected.of(shape, axis)
    if not (steps := sort_tuning.transposed_steps(sizes, size)):
        return jnp.moveaxis(x, source, destination)

    method = "to_rows" if source < destination else "from_rows"
    entry = Entry(f"sort_{method}", method, _THREADS)
    shared_bytes = round_up(steps * sizes.inner * size, LINE_BYTES) + LINE_BYTES
    outer, n, inner = Actual.of(x.ndim, axis)
    tiles, program = ceil_div(n, steps), Program()
    custom_call.require_aligned(program, [0, 1])
    program.require(inner <= sizes.inner, "the array is wider than its plan allows")
    arguments = [address(0), address(1), outer, n, inner, tiles]  # TransposeArguments
    program.launch(entry.name, outer * tiles, _THREADS, shared_bytes, arguments)
    constants = {
        "threads": _THREADS,
        "steps": steps,
        "columns": sizes.inner,
        "shared_bytes": shared_bytes,
    }
    code = generate("core/Transpose", {"Element": f"Chunk<{size}>"}, constants, [entry])
    plan = Plan(custom_call.SORT, code, program, constants)
    return custom_call.call(plan, [x], [x.dtype], source, destination)[0]
