"""Watches the plans that are lowered, and makes their results start out dirty."""

import contextlib
import copy
import dataclasses
import math
import re

import jax
from jax.interpreters import mlir

from jax_scan._backends import ffi
from jax_scan._backends.cuda.core.custom_call import Plan
from jax_scan._backends.cuda.core.program import size_in_bytes

_watchers = []


def _with_dirty_results(call):
    """Fills every result, and the scratch, with bytes that would read as a published carry."""
    program = copy.copy(call.plan.program)
    program.words, first = [], len(call.layouts)
    for buffer in range(first, first + len(call.results) - len(call.aliases)):
        program.fill(buffer, size_in_bytes(buffer), byte=0x5A)
    program.words += call.plan.program.words
    return dataclasses.replace(call, plan=dataclasses.replace(call.plan, program=program))


def _lower(ctx, *operands, call):
    if _watchers and isinstance(call.plan, Plan):
        _watchers[-1](call.plan)
        call = _with_dirty_results(call)
    return ffi.lower(ctx, *operands, call=call)


@contextlib.contextmanager
def watching(watcher):
    """Calls `watcher` with each CUDA plan, just before it is compiled."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.pop()


def lower_for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def passes_beside(function, *arguments, size):
    """Names XLA's operations that store `size` elements or more. A new layout moves no data."""
    text = lower_for_cuda(function, *arguments)
    passes = []
    for value, name, types in re.findall(r"(%\w+) = stablehlo\.(\w+)(.*)", text):
        shapes = re.findall(r"tensor<((?:\d+x)*)", types) or [""]
        first, last = (math.prod(map(int, shapes[i].split("x")[:-1])) for i in (0, -1))
        is_sliced = set(re.findall(rf"stablehlo\.(\w+).*{value}\b", text)) == {"slice"}
        is_view = name == "broadcast_in_dim" and (first == last or is_sliced)
        if last >= size and not is_view and name not in ("custom_call", "transpose", "reshape"):
            passes.append(name)
    return passes


def kernel_names(plans):
    return [name for plan in plans for name in plan.program.entries]


mlir.register_lowering(ffi.call_p, _lower)
