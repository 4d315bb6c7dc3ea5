"""Turns a plan into an XLA custom call."""

import dataclasses
import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_scan import _launcher
from jax_scan._backends import ffi
from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core import cache, compiler
from jax_scan._backends.cuda.core.program import Program, Value
from jax_scan._backends.cuda.core.source import side_by_side
from jax_scan._backends.ffi import Buffer
from jax_scan._shared.forms import Arrays

# One handler serves all; the names tell them apart in a profile. Stored programs refer to these
# names, so each stays registered for good, with the same attributes.
SCAN, SCAN_BY_KEY = "jax_scan_scan_v1", "jax_scan_scan_by_key_v1"
SORT, SELECT, LOOP = "jax_scan_sort_v1", "jax_scan_select_v1", "jax_scan_loop_v1"
TARGETS = (SCAN, SCAN_BY_KEY, SORT, SELECT, LOOP)

_BACKGROUND = ThreadPoolExecutor(4, "jax_scan")  # its threads start on first use

for _target in TARGETS:
    jax.ffi.register_ffi_target(_target, _launcher.cuda_handlers(), platform="CUDA")
    jax.ffi.register_ffi_target_as_batch_partitionable(_target)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a custom call runs. If it has scratch, that follows its results."""

    target: str
    source: str
    program: Program
    tuning: Any  # for `explain`
    # The shape of each row's scratch, in 4-byte words. A symbolic size is computed in 32 bits, so
    # a multiple of one needs an axis for its factor.
    scratch: tuple[Any, ...] = ()
    # For each of these operands a buffer like it follows the scratch, and may have its memory. XLA
    # forgets that when it splits a call, so the program must write only to that buffer.
    overwrites: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()  # further lines for `explain`
    # `emit` fills in the next two fields.
    rows: tuple[Any, ...] = ()
    architectures: tuple[int, ...] = ()

    @property
    def scratch_bytes(self) -> Any:
        return 4 * math.prod(self.rows + self.scratch) if self.scratch else 0

    def attributes(self) -> dict[str, Any]:
        images, kernels = _images(compile_images, self), "\n".join(self.program.entries)
        return {
            "digest": cache.digest(kernels, *images),
            "images": b"".join(images),
            "image_sizes": np.array([len(image) for image in images], np.int64),
            "kernels": kernels,
            "program": np.array(self.program.words, np.int64),
            "messages": "\n".join(self.program.messages),
        }

    def describe(self) -> str:
        facts = dataclasses.asdict(self.tuning).items()
        tile = " ".join(f"{name}={int(value)}" for name, value in facts if value)
        line = f"{', '.join(self.program.entries)}: tile {tile}; scratch {self.scratch_bytes} bytes"
        return "\n    ".join([line, *self.notes])


def either(condition: Value, first: Plan, second: Plan) -> Plan:
    """Runs `first` if the condition is 1 at launch, and else `second`."""
    assert not first.scratch and not first.overwrites  # the call has only the buffers of `second`
    program = Program()
    for times, plan in (condition, first), (condition <= 0, second):
        with program.repeat(times):
            program.include(plan.program)
    source = side_by_side(first.source, second.source)
    return dataclasses.replace(second, source=source, program=program, tuning=first.tuning)


def compile_images(source: str, architectures: Sequence[int]) -> list[bytes]:
    """Puts the newest first: the launcher takes the first that loads, and older code may load."""
    wanted = architectures[::-1] or compiler.every_architecture()
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(functools.partial(compiler.compile_image, source), wanted))


@functools.lru_cache(maxsize=256)
def _turn(source: str) -> threading.Lock:
    return threading.Lock()


def _images(compile_: Callable[..., list[bytes]], plan: Plan) -> list[bytes]:
    with _turn(plan.source):  # whoever comes second finds them cached
        return compile_(plan.source, plan.architectures)


def compile_ahead(plans: Iterable[Plan]) -> None:
    """Starts to compile on other threads. A failure is left for the lowering to report."""
    for plan in plans:
        _BACKGROUND.submit(_images, compile_images, plan)


def emit(
    context: Context,
    plan: Plan,
    operands: Sequence[Buffer],
    results: Sequence[Buffer],
    rows: Sequence[Any],
    batch_axes: int | None = None,
) -> Arrays:
    """Runs `plan`, and returns its results and then the buffers of what it overwrites.

    The scratch, and by default every buffer, starts with axes of size `rows`. XLA may split those
    `batch_axes` among devices, unless some operand is broadcast along one.
    """
    plan = dataclasses.replace(plan, rows=tuple(rows), architectures=context.target.architectures)
    written = list(results)
    if plan.scratch:
        written.append(Buffer.row_major(jax.ShapeDtypeStruct((*rows, *plan.scratch), np.uint32)))
    aliases = {operand: len(written) + i for i, operand in enumerate(plan.overwrites)}
    written += [operands[operand] for operand in aliases]
    batch_axes = len(rows) if batch_axes is None else batch_axes
    found = ffi.call(plan, operands, written, aliases, batch_axes)
    return [*found[: len(results)], *(found[i] for i in aliases.values())]


def call(
    context: Context,
    plan: Plan,
    operands: Sequence[jax.Array],
    dtypes: Sequence[np.dtype],
    axis: int,
    result_axis: int | None = None,
    captured: Sequence[jax.Array] = (),
    length: Any = None,
) -> list[jax.Array]:
    """Runs `plan` along `axis`, for one result of the first operand's shape per dtype.

    The call sees the working axis last, after unflattened batch axes, which is the form that XLA
    can partition. Its layouts put that axis back where it lies in memory, so the transposes here
    move no data. All operands have the same rank. In the results the axis may lie elsewhere, and
    have another `length`. The `captured` arrays follow the operands, each flattened.
    """
    operands = [jnp.moveaxis(x, axis, -1) for x in operands]
    shape, result_axis = operands[0].shape, axis if result_axis is None else result_axis

    def layout(axis: int) -> tuple[int, ...]:
        return (*range(axis), len(shape) - 1, *range(axis, len(shape) - 1))

    given = [Buffer(x, layout(axis)) for x in operands]
    given += [Buffer.row_major(array.ravel()) for array in captured]
    shape = shape if length is None else (*shape[:-1], length)
    results = [Buffer(jax.ShapeDtypeStruct(shape, dtype), layout(result_axis)) for dtype in dtypes]
    # With one batch axis, XLA would take a flattened array's only axis for it, and split that.
    batch_axes = 0 if captured and len(shape) <= 2 else None
    outputs = emit(context, plan, given, results, shape[:-1], batch_axes)
    return [jnp.moveaxis(y, -1, result_axis) for y in outputs[: len(results)]]
