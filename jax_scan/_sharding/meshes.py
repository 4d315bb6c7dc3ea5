"""Turns a scanned axis that an explicit mesh splits into a named axis, for sharded.py."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import lax

from jax_scan._primitives.scan.function_scan import Leaves
from jax_scan._shared.arrays import is_sharded


def splitting_axes(arrays: Sequence[Any], axes: Sequence[int]) -> Hashable | None:
    """The axes of an explicit mesh that split the scanned axis of any of `arrays`."""
    specs = (jax.typeof(x).sharding.spec[axis] for x, axis in zip(arrays, axes, strict=True))
    return next(filter(None, specs), None)


def names_of(entry: Any) -> tuple[Hashable, ...]:
    """Of one entry of a PartitionSpec."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def within(outer: Hashable | None, inner: Hashable) -> Hashable:
    """The names of a scanned axis whose `outer` shards are split again."""
    return (*names_of(outer), *names_of(inner))


def _placed(arrays: Leaves, axes: Sequence[int], count: int) -> Leaves:
    """Splits each array's axis by `splitting_axes`, unless it follows `count` and is broadcast."""
    names = splitting_axes(arrays, axes)
    mesh = next(s.mesh for s in (jax.typeof(x).sharding for x in arrays) if any(s.spec))

    def others(entry: Any) -> Any:
        return tuple(name for name in names_of(entry) if name not in names_of(names)) or None

    placed: Leaves = []
    for x, axis in zip(arrays, axes, strict=True):
        own = None if x.shape[axis] == 1 and len(placed) >= count else names
        spec = [own if i == axis else others(e) for i, e in enumerate(jax.typeof(x).sharding.spec)]
        placed.append(jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P(*spec))))
    return placed


def on_each_shard(function: Callable[[Leaves], jax.Array], arrays: Leaves, axis: int) -> jax.Array:
    """Runs `function` in a shard_map over `splitting_axes`. It maps the first array."""
    placed = _placed(arrays, [axis] * len(arrays), 1)
    shardings = [jax.typeof(x).sharding for x in placed]
    specs = [jax.P(*[None] * axis, sharding.spec[axis]) for sharding in shardings]
    mesh, manual = shardings[0].mesh, set(names_of(specs[0][axis]))
    return jax.shard_map(
        function, mesh=mesh, in_specs=(specs,), out_specs=specs[0], axis_names=manual
    )(placed)


def on_each_piece(
    function: Callable[[Leaves, Hashable], Leaves], arrays: Leaves, axes: Sequence[int], count: int
) -> Leaves:
    """The same by vmap, whose axis name `function` gets. Unlike there, it may close over arrays."""
    placed = _placed(arrays, axes, count)
    mesh = jax.typeof(placed[0]).sharding.mesh
    # vmap needs a mesh, and only jit can do without devices.
    if jax.sharding.get_abstract_mesh().empty:

        def in_mesh(arrays: Leaves) -> Leaves:
            with jax.sharding.use_abstract_mesh(mesh):
                return on_each_piece(function, arrays, axes, count)

        return jax.jit(in_mesh)(placed)
    pieces = math.prod(mesh.shape[name] for name in names_of(splitting_axes(arrays, axes)))

    def reshaped(x: jax.Array, axis: int, old: int, sizes: tuple[Any, ...]) -> jax.Array:
        sharding = jax.typeof(x).sharding
        spec = jax.P(
            *sharding.spec[: axis + 1], *[None] * (len(sizes) - 1), *sharding.spec[axis + old :]
        )
        shape = (*x.shape[:axis], *sizes, *x.shape[axis + old :])
        return lax.reshape(x, shape, out_sharding=sharding.update(spec=spec))

    mapped = [
        axis if is_sharded(jax.typeof(x), axis) else None
        for x, axis in zip(placed, axes, strict=True)
    ]
    each = zip(placed, mapped, strict=True)
    placed = [
        x if at is None else reshaped(x, at, 1, (pieces, x.shape[at] // pieces)) for x, at in each
    ]
    name = "jax_scan_pieces"
    results = jax.vmap(lambda xs: function(xs, name), (mapped,), mapped[:count], name)(placed)
    return [
        reshaped(y, at, 2, (x.shape[at],)) for y, x, at in zip(results, arrays, axes, strict=False)
    ]
