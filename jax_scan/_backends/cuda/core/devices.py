"""Finds the GPUs that a plan must run on."""

import functools

import jax

from jax_scan import _launcher
from jax_scan._backends.context import Target

OLDEST_ARCHITECTURE = 75
# An export keeps within the limits of the least supported GPU, and is otherwise tuned for an H100.
PORTABLE = Target((), multiprocessors=132, shared_bytes=64 * 1024, tuned_bytes=227 * 1024)


class UnsupportedGpu(RuntimeError):
    """The kernels cannot run on the GPUs that JAX uses."""


def _ordinals() -> list[int]:
    """Returns CUDA's numbers for the GPUs that JAX uses, which may not be all of the machine's."""
    try:
        return [device.local_hardware_id for device in jax.local_devices(backend="cuda")]
    except RuntimeError:  # JAX has no CUDA back end
        return []


@functools.cache
def visible() -> Target:
    """Returns the least of this process's GPUs, as JAX does not say which will run a call."""
    found = list(map(_launcher.describe_device, _ordinals()))
    usable = [device for device in found if device[0] >= OLDEST_ARCHITECTURE]
    if found and not usable:
        raise UnsupportedGpu(
            f"jax_scan's kernels need a GPU of sm_{OLDEST_ARCHITECTURE} or later, and this one is "
            f"sm_{found[0][0]}; set JAX_SCAN_BACKEND=xla to run without them"
        )
    if not usable:
        return PORTABLE
    architectures, *limits = zip(*usable, strict=True)
    multiprocessors, shared_bytes, cluster = map(min, limits)
    return Target(tuple(sorted(set(architectures))), multiprocessors, shared_bytes, cluster=cluster)
