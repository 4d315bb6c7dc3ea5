"""The function that `accelerate` returns."""

import functools
from collections.abc import Callable
from typing import Any

from jax_scan._accelerate.jitted import JITTED, accelerate_jitted
from jax_scan._accelerate.walk import run
from jax_scan._api.checks import check_callable


def accelerate(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fun` with JAX's own scans, loops, sorts, selections and segment sums on kernels.

    >>> accelerate(jnp.median)(jnp.array([5.0, 1.0, 2.0]))
    Array(2., dtype=float32)

    That reaches into other libraries' code, control flow and custom derivative rules. `fun` is
    traced on each call, as under `jit`, except that Python values among its arguments stay as they
    are. If `fun` is itself jitted, it is traced only when `jit` would trace it.
    """
    check_callable("accelerate", "fun", fun, "a function")

    def traced(*args: Any, **kwargs: Any) -> Any:
        return run(fun, *args, **kwargs)

    accelerated = accelerate_jitted(fun) if isinstance(fun, JITTED) else traced
    # A callable object's attributes are not the wrapper's.
    return functools.update_wrapper(accelerated, fun, updated=())
