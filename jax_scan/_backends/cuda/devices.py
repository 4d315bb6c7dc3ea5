"""The GPUs that a plan must run on."""

import dataclasses
import functools

from jax_scan import _launcher

OLDEST_ARCHITECTURE = 75
_RESERVED_BYTES = 1024  # the shared memory that a block costs beyond what it asks for


@dataclasses.dataclass(frozen=True)
class Target:
    """What all the visible GPUs offer. JAX does not tell a lowering which of them will run it."""

    architectures: tuple[int, ...]  # none means any: the driver will compile PTX
    multiprocessors: int
    shared_bytes: int  # the most for one block

    @property
    def has_clusters(self) -> bool:
        return min(self.architectures, default=0) >= 90

    @property
    def multiprocessor_bytes(self) -> int:
        return self.shared_bytes + _RESERVED_BYTES

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """How many blocks with that much shared memory a multiprocessor holds."""
        return self.multiprocessor_bytes // (shared_bytes + _RESERVED_BYTES)

    def room(self, blocks: int) -> int:
        """The most shared memory for each of so many blocks on a multiprocessor."""
        return self.multiprocessor_bytes // blocks - _RESERVED_BYTES


PORTABLE = Target(architectures=(), multiprocessors=40, shared_bytes=64 * 1024)


@functools.cache
def target() -> Target:
    """Describes this machine's GPUs, or without any (when exporting), the least supported one."""
    try:
        found = _launcher.devices()
    except RuntimeError:  # no driver, or no device
        return PORTABLE
    usable = [device for device in found if device[0] >= OLDEST_ARCHITECTURE]
    if found and not usable:
        raise RuntimeError(
            f"jax_scan's kernels need a GPU of sm_{OLDEST_ARCHITECTURE} or later, and this one is "
            f"sm_{found[0][0]}; set JAX_SCAN_BACKEND=xla to run without them"
        )
    if not usable:
        return PORTABLE
    architectures, multiprocessors, shared_bytes = zip(*usable, strict=True)
    return Target(tuple(sorted(set(architectures))), min(multiprocessors), min(shared_bytes))
