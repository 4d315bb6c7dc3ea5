"""Knows where in a program a kernel can run, and keeps the intercepted calls within that."""

import weakref
from collections.abc import Callable
from typing import Any

from jax.extend.core import jaxprs_in_params

from jax_scan._accelerate.intercept import intercepting
from jax_scan._shared.jax_calls import ENTERED, in_scope, is_offloaded, is_ours, scope_for

_reached: weakref.WeakSet[Any] = weakref.WeakSet()  # the jaxprs that are known to hold no stray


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
        jaxpr, *rest = trace(False)
    scope = scope_for("the accelerated function also makes such a call where no kernel can run")
    return jaxpr.replace(eqns=[in_scope(own, scope) for own in jaxpr.eqns]), *rest


def _holds_a_stray(jaxpr: Any, is_reached: bool = True) -> bool:
    if is_reached and jaxpr in _reached:
        return False
    for equation in jaxpr.eqns:
        name, can_run = equation.primitive.name, is_reached and not is_offloaded(equation.ctx)
        if not can_run and is_ours(equation):
            return True
        for inner in jaxprs_in_params(equation.params):
            if _holds_a_stray(inner, can_run and name in ENTERED):
                return True
    if is_reached:
        _reached.add(jaxpr)
    return False
