"""What the primitives' rules share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from jax_scan._operators import Traced, trace


def _run_eagerly(primitive: Primitive, *operands: jax.Array, **params: Any) -> Any:
    shared = {name: p.interned() for name, p in params.items() if isinstance(p, Traced)}
    return xla.apply_primitive(primitive, *operands, **params | shared)


def new_primitive(name: str, *, multiple_results: bool = False) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(functools.partial(_run_eagerly, primitive))
    return primitive


def vary_together(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside shard_map, marks each array as varying over every mesh axis that any of them does."""
    own = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*own)
    return [
        x if axes == every else lax.pcast(x, tuple(sorted(every - axes, key=str)), to="varying")
        for x, axes in zip(arrays, own, strict=True)
    ]


def trace_varying(
    function: Callable[..., list[jax.Array]],
    arrays: Sequence[jax.Array],
    avals_of: Callable[[list[jax.Array]], list[Any]],
) -> tuple[Any, list[jax.Array], list[jax.Array]]:
    """A jaxpr of `function`, what it closes over, and `arrays`, made to vary wherever that does."""

    def varying(*xs: jax.Array) -> list[jax.Array]:
        return vary_together([xs[0], *function(*xs)])[1:]

    arrays = vary_together(arrays)
    jaxpr, closed_over = trace(varying, avals_of(arrays))
    widened = vary_together([*arrays, *closed_over])[: len(arrays)]
    if widened[0] is not arrays[0]:
        jaxpr, closed_over = trace(varying, avals_of(widened))
    return jaxpr, closed_over, widened


def shard_together(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """On an explicit mesh, splits each array along the axes that another is split along.

    That moves no data. The arrays have one rank, and an axis of size 1 may be broadcast.
    """
    shardings = [jax.typeof(x).sharding for x in arrays]
    split = [sharding for sharding in shardings if any(sharding.spec)]
    if not split:
        return list(arrays)
    common = [next(filter(None, axes), None) for axes in zip(*(s.spec for s in split), strict=True)]
    results = []
    for x, sharding in zip(arrays, shardings, strict=True):
        wanted = zip(sharding.spec, common, x.shape, strict=True)
        spec = jax.P(*(own or (None if size == 1 else shared) for own, shared, size in wanted))
        same = tuple(spec) == tuple(sharding.spec)
        results.append(x if same else jax.sharding.reshard(x, split[0].update(spec=spec)))
    return results


def batch_together(
    axis_data: Any, arrays: Sequence[jax.Array], dims: Sequence[int | None], position: int
) -> list[jax.Array]:
    """Gives every array vmap's axis at `position`."""
    size, mesh_axis = axis_data.size, axis_data.explicit_mesh_axis
    meshes = [jax.typeof(x).sharding.mesh for x in arrays]

    def broadcast(x: jax.Array, mesh: Any) -> jax.Array:
        if mesh_axis and mesh.empty:  # JAX would leave a constant whole on every device
            mesh = next((other for other in meshes if not other.empty), mesh)
            x = x if mesh.empty else jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P()))
        return jnp.moveaxis(batching.bdim_at_front(x, None, size, mesh_axis), 0, position)

    return [
        broadcast(x, mesh) if dim is None else jnp.moveaxis(x, dim, position)
        for x, dim, mesh in zip(arrays, dims, meshes, strict=True)
    ]


def is_sharded(aval: Any, axis: int) -> bool:
    """Whether an explicit mesh splits `axis`."""
    return aval.sharding.spec[axis] is not None


def zero_tangent(y: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(y).to_tangent_aval())


def no_derivative(primitive: Primitive) -> None:
    """Gives the JVP rule of a primitive whose results are integers."""

    def jvp(flat: Sequence[jax.Array], _: Any, **params: Any) -> Any:
        results = primitive.bind(*flat, **params)
        return results, jax.tree.map(zero_tangent, results)

    ad.primitive_jvps[primitive] = jvp


def jvp_of_moved(function: Callable[..., Any], flat: Sequence[Any], moved: dict[int, Any]) -> Any:
    """jax.jvp, with tangents for only some arguments, by position."""

    def of_moved(values: dict[int, jax.Array]) -> Any:
        return function(*(values.get(i, x) for i, x in enumerate(flat)))

    return jax.jvp(of_moved, ({i: flat[i] for i in moved},), (moved,))


def sum_like(cotangent: jax.Array, aval: Any) -> jax.Array:
    """The cotangent of an operand of type `aval`, from that of its cast and broadcast."""
    axes = [i for i, size in enumerate(aval.shape) if size == 1 and cotangent.shape[i] != 1]
    if not jnp.issubdtype(aval.dtype, jnp.complexfloating):
        cotangent = cotangent.real
    return (cotangent.sum(axes, keepdims=True) if axes else cotangent).astype(aval.dtype)
