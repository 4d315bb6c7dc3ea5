"""The one way into a scan: every public scan describes its work as a ScanCall, and runs it.

A call is recognised, normalised, sharded and bound, in that order.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scan._api import function_options
from jax_scan._api.checks import is_weak
from jax_scan._operators import Unsupported
from jax_scan._primitives.fusion.fused import fused_in_view
from jax_scan._primitives.scan.function_scan import Combine, Leaves, aligned_gate, prepare
from jax_scan._primitives.scan.scan import bind_scan
from jax_scan._sharding import meshes
from jax_scan._shared.arrays import cast, precise
from jax_scan._shared.debugging import show_nans
from jax_scan._shared.forms import BoundaryKind, ScanForm, ScanOperands, Traversal
from jax_scan._shared.segments import aligned, along_all_steps, segment_starts_of_all
from jax_scan._shared.settings import WHILE_TRACING

_STATIC = ["op", "axes", "dtypes", "convert", "boundary_kind", "exclusive", "reverse", "shards"]
_BY_LEAF = "leaves", "axes", "dtypes", "inits"


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["leaves", "gate", "inits", "boundaries"],
    meta_fields=_STATIC,
)
@dataclasses.dataclass(frozen=True)
class ScanCall:
    """A scan whose arguments have been checked. Only a function scans several leaves."""

    op: str | Combine
    leaves: list[Any]
    axes: tuple[int, ...]
    dtypes: tuple[np.dtype, ...]  # of the results
    convert: Callable[[Any, np.dtype], jax.Array] | None = None  # makes a leaf or gate an operand
    gate: Any = None
    inits: tuple[Any, ...] = ()  # one for each leaf, or none
    boundaries: tuple[Any, ...] = ()  # each broadcasts to every leaf, or is 1-D along its axis
    boundary_kind: BoundaryKind | None = None
    exclusive: bool = False
    reverse: bool = False
    shards: tuple[Hashable, ...] = ()  # the named axes that split the scanned one

    def run(self) -> Leaves:
        if not callable(self.op):
            return _run_builtin(self)
        results = {i: _run_builtin(own)[0] for i, own in _recognise(self, self.op).items()}
        if len(results) < len(self.leaves):
            run = functools.partial(_run_function, self, self.op)
            fuses = (self.inits or self.boundaries) and not self.shards
            results = dict(enumerate(fused_in_view(run) if fuses else run())) | results
        return [results[i] for i in range(len(self.leaves))]

    def placed(self) -> list[tuple[Any, int | None]]:
        """Returns each array with its scanned axis, or None if it is broadcast along that."""
        rank, axis = jnp.ndim(self.leaves[0]), self.axes[0]
        along = (0 if jnp.ndim(x) == 1 else axis - rank + jnp.ndim(x) for x in self.boundaries)
        axes = [*self.axes, *[axis] * (self.gate is not None), *[None] * len(self.inits)]
        axes += [at if at >= 0 else None for at in along]
        return list(zip(jax.tree.leaves(self), axes, strict=True))


@functools.partial(jax.jit, inline=WHILE_TRACING)
def _run_builtin(call: ScanCall) -> Leaves:
    return list(map(show_nans, _shard(_normalise(call))))


def _run_function(call: ScanCall, function: Combine) -> Leaves:
    leaves = function_options.as_precise_as(call.inits, function, call.leaves)
    wide = dataclasses.replace(call, leaves=leaves, dtypes=tuple(x.dtype for x in leaves))
    pairs = zip(_shard(_normalise(wide)), call.dtypes, strict=True)
    return [show_nans(y if y.dtype == dtype else y.astype(dtype)) for y, dtype in pairs]


def _recognise(call: ScanCall, function: Combine) -> dict[int, ScanCall]:
    """Returns a call for each leaf that is a builtin scan, which takes every option in its kernel.

    Without options that is left to the primitive, which scans a recurrence and its gates at once.
    """
    has_options = call.inits or call.boundaries or call.shards
    is_empty = call.leaves[0].shape[call.axes[0]] == 0
    if is_empty or not (has_options or meshes.splitting_axes(call.placed())):
        return {}
    try:
        op, _ = prepare(function, call.leaves, call.axes)
    except Unsupported:
        return {}
    calls = {}
    for i, builtin in op.route(range(len(call.leaves))).builtin.items():
        own = {name: getattr(call, name)[i : i + 1] for name in _BY_LEAF}
        gate = aligned_gate(call.leaves, op, call.axes, i)
        calls[i] = dataclasses.replace(call, op=builtin.op, gate=gate, **own)
    return calls


def _normalise(call: ScanCall) -> ScanCall:
    """Gives the gate its leaf's rank, and makes each init one step of its leaf."""
    leaves, gate = call.leaves, call.gate
    if convert := call.convert:
        leaves, gate = jax.tree.map(lambda x: convert(x, call.dtypes[0]), (leaves, gate))
    if convert and gate is not None:  # a recognised gate suits its leaf already
        rank = max(gate.ndim, leaves[0].ndim)
        gate, x = (lax.broadcast_to_rank(y, rank) for y in (gate, *leaves))
        leaves = [jnp.broadcast_arrays(gate, x)[1]]

    def as_step(init: jax.Array, x: jax.Array, axis: int, dtype: np.dtype) -> jax.Array:
        are_integers = all(jnp.issubdtype(kind, jnp.integer) for kind in (init.dtype, dtype))
        if are_integers and is_weak(init) and call.op in ("min", "max"):
            # A traced Python int may not fit. Sums wrap in any case, but an order must not.
            own, limits = jnp.iinfo(init.dtype), jnp.iinfo(dtype)
            init = jnp.clip(init, max(own.min, limits.min), min(own.max, limits.max))
        init = (cast if init.dtype == dtype else precise)(init, dtype)
        return lax.expand_dims(lax.broadcast_to_rank(init, x.ndim - 1), [axis])

    inits = tuple(map(as_step, map(jnp.asarray, call.inits), leaves, call.axes, call.dtypes))
    boundaries = tuple(map(jnp.asarray, call.boundaries))
    return dataclasses.replace(call, leaves=leaves, gate=gate, inits=inits, boundaries=boundaries)


def _shard(call: ScanCall) -> Leaves:
    """Binds the call, on each piece of the scanned axis if an explicit mesh splits that."""
    if not meshes.splitting_axes(call.placed()):
        return _bind(call)

    def local(arrays: Leaves, names: tuple[Hashable, ...]) -> Leaves:
        own = jax.tree.unflatten(jax.tree.structure(call), arrays)
        return _bind(dataclasses.replace(own, shards=call.shards + names))

    # A function may capture sharded arrays, which only vmap takes. But inside a shard_map, JAX has
    # no collectives over vmap's axis.
    by_vmap = callable(call.op) and not jax.sharding.get_abstract_mesh().manual_axes
    on_each = meshes.on_each_piece if by_vmap else meshes.on_each_shard
    return on_each(local, call.placed(), len(call.leaves))


def _bind(call: ScanCall) -> Leaves:
    shards = call.shards if call.shards and lax.axis_size(call.shards) > 1 else ()
    if shards and any(jax.export.is_symbolic_dim(n) for x in call.leaves for n in x.shape):
        raise ValueError(  # JAX would crash as it runs
            "JAX cannot export a scan along a sharded axis with symbolic sizes; fix the sizes"
        )
    way: Any = {"reverse": call.reverse, "boundary_kind": call.boundary_kind, "shards": shards}
    if callable(call.op):
        ways = [Traversal(axis, **way) for axis in call.axes]
        arrays = call.leaves, list(call.inits), list(call.boundaries)
        return function_options.bind(call.op, *arrays, ways, exclusive=call.exclusive)

    form = ScanForm(call.axes[0], call.op, call.dtypes[0], call.exclusive, **way)
    (x,), gate = call.leaves, call.gate
    if shards and gate is not None:
        gate = along_all_steps(gate, x, form.axis)
    boundary = next((aligned(own, x, form.axis) for own in call.boundaries), None)
    if len(call.boundaries) > 1 or (call.boundaries and shards):
        boundary = segment_starts_of_all(x, call.boundaries, form)
        form = dataclasses.replace(form, boundary_kind="starts")
    return [bind_scan(ScanOperands(x, gate, boundary, *call.inits), form)]
