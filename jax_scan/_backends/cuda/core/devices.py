"""The GPUs that a plan must run on."""

import dataclasses
import functools

import jax

from jax_scan import _launcher
from jax_scan._backends import setting

OLDEST_ARCHITECTURE = 75
_RESERVED_BYTES = 1024  # the shared memory that a block costs beyond what it asks for


class UnsupportedGpu(RuntimeError):
    """The kernels cannot run on the GPUs that JAX uses."""


@dataclasses.dataclass(frozen=True)
class Target:
    """What all the GPUs offer that may run a plan."""

    architectures: tuple[int, ...]  # none means any
    multiprocessors: int
    shared_bytes: int  # the most for one block
    tuned_bytes: int = 0  # that of the GPU to tune for, if it has more
    cluster: int = 1  # the most blocks in one

    @property
    def multiprocessor_bytes(self) -> int:
        return max(self.shared_bytes, self.tuned_bytes) + _RESERVED_BYTES

    @property
    def most_threads(self) -> int:
        """That a multiprocessor is sure to hold."""
        return 1536 if self.multiprocessor_bytes > 65 * 1024 else 1024

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """How many blocks with that much shared memory a multiprocessor holds."""
        return self.multiprocessor_bytes // (shared_bytes + _RESERVED_BYTES)

    def room(self, blocks: int) -> int:
        """The most shared memory for each of so many blocks on a multiprocessor."""
        return min(self.multiprocessor_bytes // blocks - _RESERVED_BYTES, self.shared_bytes)


# Within the limits of the least supported GPU, and otherwise tuned for an H100.
PORTABLE = Target((), multiprocessors=132, shared_bytes=64 * 1024, tuned_bytes=227 * 1024)


def target() -> Target:
    return PORTABLE if setting.is_exported() else visible()


def _ordinals() -> list[int]:
    """CUDA's numbers for the GPUs that JAX uses, which may be only some of this machine's."""
    try:
        return [device.local_hardware_id for device in jax.local_devices(backend="cuda")]
    except RuntimeError:  # JAX has no CUDA back end
        return []


@functools.cache
def visible() -> Target:
    """This process's GPUs. JAX does not tell a lowering which of them will run it."""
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
