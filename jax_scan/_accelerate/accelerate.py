"""Runs JAX's own cumulative, sort and top-k operations on the kernels, by rewriting jaxprs."""

import enum
import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from jax_scan._api.checks import ARRAYS, PYTHON_SCALARS, as_jax_array
from jax_scan._primitives import scan_p, sort_p, top_k_p
from jax_scan._shared.arrays import is_sharded
from jax_scan._shared.forms import ScanForm, SortForm

_CUMULATIVE = {
    lax.cumsum_p: "add",
    lax.cumprod_p: "mul",
    lax.cummin_p: "min",
    lax.cummax_p: "max",
    lax.cumlogsumexp_p: "logaddexp",
}

# The primitives whose jaxprs XLA compiles. Others, such as a Pallas kernel's, take no custom call.
_ENTERED = frozenset(
    {
        "jit",
        "closed_call",
        "eval_jaxpr",
        "scan",
        "while",
        "cond",
        "remat2",
        "checkpoint",
        "shard_map",
        "run_state",
    }
    | {
        "custom_jvp_call",
        "custom_vjp_call",
        "custom_vmap_call",
        "custom_linear_solve",
        "linear_call",
        "remat_opt",
    }
)

# JAX caches compiled code by the identity of a jaxpr. None stands for an unchanged one, which as a
# value would keep its own key alive.
_rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def accelerate(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fun` with JAX's own cumulative, sort and top-k operations run by jax_scan.

    >>> accelerate(jnp.median)(jnp.array([5.0, 1.0, 2.0]))
    Array(2., dtype=float32)

    That reaches into other libraries' code, control flow and custom derivative rules. `fun` is
    traced on each call, as under `jit`, except that Python values among its arguments stay as they
    are.
    """
    if not callable(fun):
        raise TypeError(f"accelerate: fun={fun!r} is not callable; pass a function")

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
    """Says so of a result's leaf. An object that `fun` made could hide tracers, and is refused."""
    if isinstance(leaf, (*ARRAYS, np.generic)):
        return True
    if (
        isinstance(leaf, (*PYTHON_SCALARS, str, bytes, type, np.dtype, enum.Enum))
        or id(leaf) in given
    ):
        return False
    raise TypeError(
        f"accelerate: fun returned a {type(leaf).__name__}, which is not a valid JAX type; return "
        "arrays, or register its class as a pytree"
    )


def _rewrite(jaxpr: Any) -> Any:
    """A jaxpr, closed or not, of the same type. It is the same object if nothing changes."""
    if jaxpr not in _rewritten:
        if isinstance(jaxpr, Jaxpr):
            makers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
            equations = [_replace(equation, makers) for equation in jaxpr.eqns]
            is_same = all(new is old for new, old in zip(equations, jaxpr.eqns, strict=True))
            checked = [step for new in equations for step in (new, *_nan_checks(new))]
            _rewritten[jaxpr] = None if is_same else jaxpr.replace(eqns=checked)
        else:
            inner = _rewrite(jaxpr.jaxpr)
            _rewritten[jaxpr] = None if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
    return _rewritten[jaxpr] or jaxpr


def _nan_checks(equation: Any) -> list[Any]:
    """What `debugging.show_nans` would add after one of our scans."""
    y = equation.outvars[0] if equation.primitive is scan_p else None
    if y is None or not jnp.issubdtype(y.aval.dtype, jnp.inexact):
        return []
    return [equation.replace(primitive=lax.add_p, invars=[y, y], outvars=[Var(y.aval)], params={})]


def _replace(equation: Any, makers: dict[Any, Any]) -> Any:
    """Each of our primitives has the types of the one that it replaces."""
    primitive, params = equation.primitive, equation.params
    if getattr(equation.ctx, "compute_type", None) not in (None, "device"):
        return equation
    if primitive in _CUMULATIVE:
        dtype, reverse = equation.invars[0].aval.dtype, params["reverse"]
        form = ScanForm(_CUMULATIVE[primitive], params["axis"], dtype, reverse=reverse)
        return equation.replace(primitive=scan_p, params={"form": form})
    if primitive is lax.top_k_p and not is_sharded(equation.invars[0].aval, params["axis"]):
        return equation.replace(
            primitive=top_k_p, params={key: params[key] for key in ("k", "axis")}
        )
    if primitive is lax.sort_p:
        return _replace_sort(equation, makers)
    if primitive.name not in _ENTERED:
        return equation
    new = {name: _RULES.get(name, _within)(value) for name, value in params.items()}
    return (
        equation if all(new[name] is params[name] for name in new) else equation.replace(params=new)
    )


def _replace_sort(equation: Any, makers: dict[Any, Any]) -> Any:
    operands, axis, count = (
        equation.invars,
        equation.params["dimension"],
        equation.params["num_keys"],
    )
    types = [x.aval for x in operands]
    # In shard_map, older JAX lets a result vary less than the keys do, which ours never does.
    varies_alike = len({aval.manual_axis_type for aval in types}) == 1
    if not varies_alike or any(jnp.issubdtype(x.dtype, jax.dtypes.extended) for x in types):
        return equation
    index_dtype = None
    maker = None if isinstance(operands[-1], Literal) else makers.get(operands[-1])
    is_iota = maker and maker.primitive is lax.iota_p and maker.params["dimension"] == axis
    if is_iota and len(operands) > count and types[-1].dtype in (jnp.int32, jnp.int64):
        operands, index_dtype = operands[:-1], types[-1].dtype  # the kernel makes it up
    form = SortForm(axis, (False,) * count, index_dtype, tuple(range(count)))
    return equation.replace(primitive=sort_p, invars=operands, params={"form": form, "less": None})


def _within(parameter: Any) -> Any:
    """Rewrites the jaxprs that an equation's parameter holds."""
    if isinstance(parameter, (Jaxpr, ClosedJaxpr)):
        return _rewrite(parameter)
    if not isinstance(parameter, tuple):
        return parameter
    parts = tuple(map(_within, parameter))
    if all(new is old for new, old in zip(parts, parameter, strict=True)):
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
