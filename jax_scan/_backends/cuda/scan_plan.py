"""Plans a scan: its kernel, its scratch and its launch."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_scan._backends.cuda import custom_call, devices, scan_tuning
from jax_scan._backends.cuda.custom_call import Plan
from jax_scan._backends.cuda.program import Program, address
from jax_scan._backends.cuda.scan_tuning import Footprint, ScanTuning
from jax_scan._backends.cuda.sizes import Actual, Expected, ceil_div
from jax_scan._backends.cuda.source import C_TYPES, Entry, generate, is_native
from jax_scan._backends.forms import AFFINE, ScanForm, ScanOperands
from jax_scan._operators import NAMED, accumulator


def scan(*flat: jax.Array, form: ScanForm) -> jax.Array:
    """Implements the scan primitive."""
    if flat[0].size == 0:
        return flat[0].astype(form.dtype)
    # XLA widens the types that the kernels lack, such as 8-bit floats, and narrows the result.
    operands = [x.astype(_native(x.dtype)) for x in flat]
    native = dataclasses.replace(form, dtype=_native(form.dtype))
    chosen = plan(form.unpack(operands), native)
    (y,) = custom_call.call(chosen, operands, [native.dtype], form.axis)
    return y.astype(form.dtype)


def _native(dtype: np.dtype) -> np.dtype:
    return dtype if is_native(dtype) else accumulator(dtype)


def _footprint(operands: ScanOperands, form: ScanForm) -> Footprint:
    inputs = [x.dtype.itemsize for x in (operands.x, operands.gate) if x is not None]
    out = [] if operands.x.dtype == form.dtype else [form.dtype.itemsize]
    state = len(inputs) * max(form.dtype.itemsize, 4)
    compensated = form.op == "add" and jnp.issubdtype(form.dtype, jnp.inexact)
    key = 0 if operands.keys is None else operands.keys.dtype.itemsize
    return Footprint((*inputs, *out), key, state, carry=2 * state if compensated else state)


def _source(
    operands: ScanOperands, form: ScanForm, tuning: ScanTuning, shared_bytes: int, entry: Entry
) -> str:
    functor = "Affine" if form.op == AFFINE else NAMED[form.op].functor
    types = {
        "In": C_TYPES[operands.x.dtype.name],
        "Out": C_TYPES[form.dtype.name],
        "Key": "u8" if operands.keys is None else C_TYPES[operands.keys.dtype.name],
        "Op": f"{functor}<Wide<Out>>",
    }
    constants = {
        "keyed": operands.keys is not None,
        "has_init": operands.init is not None,
        "exclusive": form.exclusive,
        "reverse": form.reverse,
        **dataclasses.asdict(tuning),
        "lanes": tuning.lanes,
        "shared_bytes": shared_bytes,
    }
    return generate("Scan", types, constants, [entry])


def plan(operands: ScanOperands, form: ScanForm) -> Plan:
    """Needs only the operands' shapes and dtypes."""
    x, _, keys, init = operands
    target, footprint = devices.target(), _footprint(operands, form)
    tuning = scan_tuning.tune(Expected.of(x.shape, form.axis), footprint, target)
    shared_bytes = scan_tuning.shared_bytes(tuning, footprint)
    entry = Entry(
        f"scan_{'' if keys is None else 'by_key_'}{form.op}_{form.dtype.name}",
        "run",
        tuning.threads,
        scan_tuning.resident_blocks(tuning, footprint, target),
    )

    def scratch_per_row(n: Any) -> Any:  # a Slot per tile, twice the size of its carry
        return ceil_div(n, tuning.steps) * (2 * footprint.carry) if tuning.window else 0

    out, scratch = len(form.operands), len(form.operands) + 1
    at = form.unpack([address(buffer) for buffer in range(out)])
    outer, n, inner = Actual.of(x.ndim, form.axis)
    tiles = (
        ceil_div(outer, tuning.slices),
        ceil_div(n, tuning.steps),
        ceil_div(inner, tuning.columns),
    )

    program = Program()
    staged = [buffer for buffer, name in enumerate(form.operands) if name != "init"]
    custom_call.require_aligned(program, [*staged, out])
    if tuning.window:
        slots = outer * inner * scratch_per_row(n)
        custom_call.require_scratch(program, scratch, slots)
        program.fill(scratch, slots)  # on every call: XLA's buffers are dirty
    else:
        program.require(n <= tuning.steps, "the scanned axis is longer than its plan allows")
    arguments = [  # ScanArguments
        *ScanOperands(at.x, at.gate).present(),
        at.keys or 0,
        at.init or 0,
        int(init is not None and init.ndim > 0),
        address(out),
        *(outer, n, inner),
        *tiles,
        address(scratch) if tuning.window else 0,
    ]
    blocks = tiles[0] * tiles[1] * tiles[2]
    program.launch(entry.name, blocks, tuning.threads, shared_bytes, arguments)
    return Plan(
        custom_call.SCAN if keys is None else custom_call.SCAN_BY_KEY,
        _source(operands, form, tuning, shared_bytes, entry),
        program,
        scratch_per_row(x.shape[form.axis]),
    )
