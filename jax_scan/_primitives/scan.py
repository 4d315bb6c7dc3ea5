"""The scan primitive. Its derivatives are in scan_derivatives.py."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import batching

from jax_scan._backends import cuda, register_lowering, xla
from jax_scan._backends.arrays import broadcast_like
from jax_scan._backends.forms import ScanForm, ScanOperands
from jax_scan._primitives.common import batch_together, is_sharded, new_primitive, vary_together

scan_p = new_primitive("jax_scan_scan")


def bind_scan(operands: ScanOperands, form: ScanForm) -> jax.Array:
    """Scans `operands`. Their `init` need only broadcast, and `form.operands` is filled in."""
    x, init = operands.x, operands.init
    if init is not None and init.ndim > 0:
        shape = tuple(1 if i == form.axis else size for i, size in enumerate(x.shape))
        operands = operands._replace(init=broadcast_like(init, x, shape))
    names = tuple(name for name, value in operands._asdict().items() if value is not None)
    form = dataclasses.replace(form, operands=names)
    return scan_p.bind(*vary_together(operands.present()), form=form)


def _abstract_eval(x: Any, *_: Any, form: ScanForm) -> Any:
    if is_sharded(x, form.axis):  # raises JAX's own error, whose type is not public
        stand_in = jax.ShapeDtypeStruct(x.shape, "float32", sharding=x.sharding)
        jax.eval_shape(lambda x: lax.cumsum(x, form.axis), stand_in)
    return x.update(dtype=form.dtype, weak_type=False)


def _batch(
    axis_data: Any, flat: Sequence[jax.Array], dims: Sequence[int | None], *, form: ScanForm
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return scan_p.bind(*flat, form=form), None
    # The new axis stays where a full operand has it: a kernel takes any axis, so nothing moves.
    full = sum(name != "init" for name in form.operands)
    position = next((dim for dim in dims[:full] if dim is not None), 0)
    batched = batch_together(axis_data, flat[:full], dims[:full], position)
    if full < len(flat):
        init, dim = flat[-1], dims[-1]
        if init.ndim == 1 and dim == 0:  # a scalar for each member of the batch
            init = lax.expand_dims(init, range(1, batched[0].ndim))
        batched += batch_together(axis_data, [init], [dim], position) if init.ndim else [init]
    moved = dataclasses.replace(form, axis=form.axis + (position <= form.axis))
    return bind_scan(form.unpack(batched), moved), position


scan_p.def_abstract_eval(_abstract_eval)
batching.fancy_primitive_batchers[scan_p] = _batch
register_lowering(scan_p, xla.scan)
register_lowering(scan_p, xla.scan, cuda.scan, platform="cuda")
