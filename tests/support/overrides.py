"""Changes what planners see, in every thread, until conftest.py restores it after the test."""

import dataclasses

from jax_scan._backends.context import OVERRIDE, Context, Target

H100 = Target(architectures=(90,), multiprocessors=132, shared_bytes=227 * 1024, cluster=8)


def override(**fields):
    OVERRIDE.set_global(OVERRIDE.value._replace(**fields))


def change_budget(kind, **fields):
    """Keeps that budget's other fields as the test has them so far."""
    budgets = OVERRIDE.value.budgets
    changed = dataclasses.replace(Context(H100, budgets).budget(kind), **fields)
    override(budgets=(changed, *budgets))
