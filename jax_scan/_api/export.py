"""What `jax.export` needs to know."""

import jax

from jax_scan._backends import cpu
from jax_scan._backends.cuda.core import custom_call


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """Returns the `disabled_checks` with which `jax.export.export` accepts jax_scan's calls.

    JAX asks for them because it cannot vouch that a custom call will stay compatible. These do.
    Import jax_scan in the process that runs the export.
    """
    targets = *custom_call.TARGETS, *cpu.TARGETS
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
