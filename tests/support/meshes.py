"""Meshes of host devices, and programs to shard over them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType, Mesh

import jax_scan

COLLECTIVE = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)[-(]"


def mesh_of(mode, shape=(2, 2), names=("a", "b")):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    devices = np.reshape(jax.devices("cpu")[: np.prod(shape)], shape)
    return Mesh(devices, names, axis_types=(kind,) * len(names))


def line_of_devices(count):
    return mesh_of("explicit", (count,), ("t",))


def scans(x):
    """With operands that are broadcast along each batch axis, and scratch."""
    keys = np.arange(x.shape[1]) // 150
    keyed = jax_scan.scan_by_key(keys, x, "max", axis=1, init=2, exclusive=True)
    decayed = jax_scan.linear_recurrence(jnp.float32(-1), x, axis=1, init=1, reset=keys % 2 == 0)
    return jax_scan.cumsum(x, 1), keyed, decayed


def split(function, mode, *arrays):
    """`function(*arrays, axis_name)`, with axis 1 of each array split in four."""
    spec, mesh = P(None, "t"), mesh_of(mode, (4,), ("t",))
    if mode == "explicit":
        function = functools.partial(function, axis_name=None)
    else:
        function = functools.partial(function, axis_name="t")
        function = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.set_mesh(mesh):
        placed = jax.device_put(arrays, spec)
        compiled = jax.jit(function).lower(*placed).compile()
        return compiled(*placed), compiled
