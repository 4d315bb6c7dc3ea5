"""Changes what planners see, in every thread, until conftest.py restores it after the test."""

import dataclasses
import functools
import os

from jax_scan._backends.context import OVERRIDE, Context, Target
from jax_scan._backends.cuda.core import devices

H100 = Target(architectures=(90,), multiprocessors=132, shared_bytes=227 * 1024, cluster=8)
# The limits are those of a T4, an A100, an RTX 3090, an RTX 4090, a B200 and an RTX 5090.
OTHER_GPUS = {
    "sm_75": Target((75,), 40, 64 * 1024),
    "sm_80": Target((80,), 108, 163 * 1024),
    "sm_86": Target((86,), 82, 99 * 1024),
    "sm_89": Target((89,), 128, 99 * 1024),
    "sm_100": Target((100,), 148, 227 * 1024, cluster=8),
    "sm_120": Target((120,), 170, 99 * 1024, cluster=8),
}


def borrowed():
    """Returns the GPU that JAX_SCAN_TEST_GPU names, if any."""
    return OTHER_GPUS[name] if (name := os.environ.get("JAX_SCAN_TEST_GPU")) else None


def borrow_limits():
    """Plans within that GPU's limits, but compiles for this machine's."""
    if other := borrowed():
        own = devices.visible

        @functools.wraps(own.__wrapped__)
        def visible():
            architectures = own().architectures or other.architectures
            return dataclasses.replace(other, architectures=architectures)

        devices.visible = visible


def override(**fields):
    OVERRIDE.set_global(OVERRIDE.value._replace(**fields))


def change_budget(kind, **fields):
    """Keeps that budget's other fields as the test has them so far."""
    budgets = OVERRIDE.value.budgets
    changed = dataclasses.replace(Context(H100, budgets).budget(kind), **fields)
    override(budgets=(changed, *budgets))
