"""The function that `accelerate` returns."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from jax_scan._accelerate.jitted import JITTED, AcceleratedJit
from jax_scan._accelerate.walk import run
from jax_scan._api.checks import check_callable

# By a pattern for the error's class and message.
_REMEDIES = {
    r"ConcretizationTypeError|Tracer\w+ConversionError|TypeError: .*Tracer\.__format__": (
        "accelerate traces its function, as jit does, so Python cannot read an array's value. "
        "Accelerate a part that could be jitted, such as the model; see docs/libraries.md."
    ),
    "TraceContextError": (
        "accelerate follows updates to its function's arguments, and not to what the function "
        "closes over. Pass the object as an argument; see docs/libraries.md."
    ),
}


def _add_remedy(error: Exception) -> None:
    for pattern, remedy in _REMEDIES.items():
        is_new = remedy not in getattr(error, "__notes__", ())
        if is_new and re.match(pattern, f"{type(error).__name__}: {error}"):
            error.add_note(remedy)


def accelerate(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fun` with JAX's own scans, loops, sorts, selections and segment sums on kernels.

    >>> accelerate(jnp.median)(jnp.array([5.0, 1.0, 2.0]))
    Array(2., dtype=float32)

    That reaches into other libraries' code, control flow and custom derivative rules. `fun` is
    traced on each call, as under `jit`, except that Python values among its arguments stay as they
    are, and that it may update its arguments in place. If `fun` is itself jitted, it is traced only
    when `jit` would trace it, and the result has `lower`, `trace` and `eval_shape` too.
    """
    check_callable("accelerate", "fun", fun, "a function")
    if isinstance(fun, AcceleratedJit):
        return fun

    def traced(*args: Any, **kwargs: Any) -> Any:
        try:
            return run(fun, *args, **kwargs)
        except Exception as error:
            _add_remedy(error)
            raise

    accelerated: Any = AcceleratedJit(fun) if isinstance(fun, JITTED) else traced
    # A function keeps the marks that decorators have left on it. Its methods would bypass the
    # wrapper, and a callable object's attributes are not the wrapper's at all.
    if inspect.isfunction(fun):
        vars(accelerated).update({name: x for name, x in vars(fun).items() if not callable(x)})
    return functools.update_wrapper(accelerated, fun, updated=())
