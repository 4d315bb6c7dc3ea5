"""Knows where in a program a kernel can run, and keeps the intercepted calls within that."""

import weakref
from collections.abc import Callable
from typing import Any

from jax.extend.core import jaxprs_in_params

from jax_scan._accelerate.intercept import intercepting

# The primitives whose jaxprs XLA compiles. Others, such as a Pallas kernel's, take no custom call.
ENTERED = {
    *("jit", "closed_call", "eval_jaxpr", "scan", "while", "cond", "shard_map", "run_state"),
    *("remat2", "checkpoint", "remat_opt", "custom_linear_solve", "linear_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
}

_reached: weakref.WeakSet[Any] = weakref.WeakSet()  # the jaxprs that are known to hold no stray


def is_offloaded(equation: Any) -> bool:
    return getattr(equation.ctx, "compute_type", None) not in (None, "device")


def trace_intercepting(trace: Callable[[bool], tuple[Any, ...]]) -> tuple[Any, ...]:
    """Returns `trace(is_first)`, which starts with a jaxpr.

    A call cannot tell where it is being traced. So if a primitive of jax_scan's has strayed to
    where no kernel can run, everything is traced a second time, with JAX's own functions.
    """
    with intercepting():
        traced = trace(True)
    if not _holds_a_stray(traced[0]):
        return traced
    with intercepting(False):
        return trace(False)


def _holds_a_stray(jaxpr: Any, is_reached: bool = True) -> bool:
    if is_reached and jaxpr in _reached:
        return False
    for equation in jaxpr.eqns:
        name, can_run = equation.primitive.name, is_reached and not is_offloaded(equation)
        if not can_run and name.startswith("jax_scan_"):
            return True
        for inner in jaxprs_in_params(equation.params):
            if _holds_a_stray(inner, can_run and name in ENTERED):
                return True
    if is_reached:
        _reached.add(jaxpr)
    return False
