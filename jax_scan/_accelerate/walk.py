"""Traces a function, and enters the jaxprs and derivative rules that are nested in it."""

import enum
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr

from jax_scan._accelerate.fuse import fuse
from jax_scan._accelerate.replace import replace, respell
from jax_scan._api.checks import ARRAYS, PYTHON_SCALARS, as_jax_array, check_callable
from jax_scan._primitives.loop.adopt import adopt, is_transposed

# The primitives whose jaxprs XLA compiles. Others, such as a Pallas kernel's, take no custom call.
_ENTERED = {
    *("jit", "closed_call", "eval_jaxpr", "scan", "while", "cond", "shard_map", "run_state"),
    *("remat2", "checkpoint", "remat_opt", "custom_linear_solve", "linear_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
}

_STATIC = (*PYTHON_SCALARS, str, bytes, type, np.dtype, enum.Enum)

# JAX caches compiled code by the identity of a jaxpr. An unchanged jaxpr maps to None, since as
# its own value it would never be freed.
_rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def accelerate(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fun` with JAX's own scans, loops, sorts and top-k run by jax_scan.

    >>> accelerate(jnp.median)(jnp.array([5.0, 1.0, 2.0]))
    Array(2., dtype=float32)

    That reaches into other libraries' code, control flow and custom derivative rules. `fun` is
    traced on each call, as under `jit`, except that Python values among its arguments stay as they
    are.
    """
    check_callable("accelerate", "fun", fun, "a function")

    @functools.wraps(fun, updated=())  # a callable object's attributes are not the wrapper's
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        given = {id(x) for x in jax.tree.leaves((args, kwargs))}
        kept: list[Any] = []  # the structure of the result, and its leaves that are not arrays

        def arrays_returned() -> dict[int, Any]:
            leaves, structure = jax.tree.flatten(fun(*args, **kwargs))
            arrays = {i: y for i, y in enumerate(leaves) if _is_array(y, given)}
            kept.extend([structure, *(None if i in arrays else y for i, y in enumerate(leaves))])
            return arrays

        closed, shapes = jax.make_jaxpr(arrays_returned, return_shape=True)()
        results = jax.core.eval_jaxpr(_rewrite(closed.jaxpr), closed.consts)
        structure, *leaves = kept
        for i, y in zip(sorted(shapes), results, strict=True):
            leaves[i] = as_jax_array(y)
        return jax.tree.unflatten(structure, leaves)

    return accelerated


def _is_array(leaf: Any, given: set[int]) -> bool:
    """Whether a result's leaf is an array. It refuses an object that could hide tracers."""
    if isinstance(leaf, (*ARRAYS, np.generic)):
        return True
    if id(leaf) in given or isinstance(leaf, _STATIC):
        return False
    raise TypeError(
        f"accelerate: fun returned a {type(leaf).__name__}, which is not a valid JAX type; return "
        "arrays, or register its class as a pytree"
    )


def _rewrite(jaxpr: Any, is_backward: bool = False) -> Any:
    """Returns a jaxpr of the same type, closed or not. It is the same object if nothing changes."""
    if jaxpr not in _rewritten:
        if isinstance(jaxpr, Jaxpr):
            makers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
            equations = [new for old in jaxpr.eqns for new in _visit(old, makers, is_backward)]
            equations = fuse(equations, jaxpr.outvars)
            is_same = all(map(operator.is_, equations, jaxpr.eqns))
            _rewritten[jaxpr] = None if is_same else jaxpr.replace(eqns=equations)
        else:
            inner = _rewrite(jaxpr.jaxpr, is_backward)
            _rewritten[jaxpr] = None if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
    return _rewritten[jaxpr] or jaxpr


def _visit(equation: Any, makers: dict[Any, Any], is_backward: bool) -> list[Any]:
    is_backward = is_backward or is_transposed(equation)
    if getattr(equation.ctx, "compute_type", None) not in (None, "device"):
        return [equation]
    if loop := adopt(equation, is_backward):
        return respell(equation, loop)
    if equation.primitive.name not in _ENTERED or not (equation.outvars or equation.effects):
        return replace(equation, makers)
    within = functools.partial(_within, is_backward)
    params = {name: _RULES.get(name, within)(value) for name, value in equation.params.items()}
    is_same = all(map(operator.is_, params.values(), equation.params.values()))
    return [equation if is_same else equation.replace(params=params)]


def _within(is_backward: bool, parameter: Any) -> Any:
    """Rewrites the jaxprs that an equation's parameter holds."""
    if isinstance(parameter, (Jaxpr, ClosedJaxpr)):
        return _rewrite(parameter, is_backward)
    if not isinstance(parameter, tuple):
        return parameter
    parts = tuple(_within(is_backward, part) for part in parameter)
    if all(map(operator.is_, parts, parameter)):
        return parameter
    return getattr(parameter, "_make", tuple)(parts)


@linear_util.transformation2
def _rewriting_its_jaxpr(trace_rule: Callable[..., Any], *args: Any) -> Any:
    jaxpr, *rest = trace_rule(*args)
    return _rewrite(jaxpr), *rest


@linear_util.transformation2
def _accelerating(rule: Callable[..., Any], *args: Any) -> Any:
    return accelerate(rule)(*args)


# Custom derivative rules are functions, which JAX calls only if it differentiates.
_RULES = {
    "jvp_jaxpr_fun": _rewriting_its_jaxpr,
    "fwd_jaxpr_thunk": _rewriting_its_jaxpr,
    "bwd": _accelerating,
}
