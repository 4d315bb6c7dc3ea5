"""What runs in place of the intercepted functions. Each takes JAX's `own`, then its arguments."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_scan._api import function_scans, selection
from jax_scan._backends.lowering import default_platform
from jax_scan._operators import Unsupported
from jax_scan._operators.replay import equations_in
from jax_scan._primitives.fallback import fallback_p
from jax_scan._primitives.scan.function_scan import function_scan_p
from jax_scan._shared.arrays import as_weak_as
from jax_scan._shared.jax_calls import scope_for

# XLA fuses a search without a loop into its neighbours. A kernel pays only beyond both of these.
_MOST_FUSED_KEYS, _MOST_FUSED_COMPARISONS = 32, 2**21

_NO_KERNEL = "platform {} has no kernel for {}"


def associative_scan(
    own: Callable[..., Any], fn: Any, elems: Any, reverse: Any = False, axis: Any = 0
) -> Any:
    def sample() -> Any:
        """Three steps give the types of any number, and take only two applications to trace."""
        at = range(jnp.ndim(jax.tree.leaves(elems)[0]))[axis]
        few = jax.tree.map(lambda x: lax.slice_in_dim(x, 0, min(x.shape[at], 3), axis=at), elems)
        return own(fn, few, reverse, axis)

    arguments = fn, elems, reverse, axis
    found = _if_alike(lambda: function_scans.associative_scan(*arguments), sample)
    if isinstance(found, str):
        with jax.named_scope(scope_for(found)):
            return own(*arguments)
    return jax.tree.unflatten(jax.tree.structure(elems), found)


def searchsorted(
    own: Callable[..., Any],
    a: Any,
    v: Any,
    side: Any = "left",
    sorter: Any = None,
    *,
    method: Any = "scan",
) -> Any:
    def ours() -> Any:
        if not _repays_a_kernel(jnp.size(a), jnp.size(v), method):
            raise Unsupported("it is too small to repay a launch")
        dtype = jnp.result_type(a, v)  # the drop-in would compare by value, and JAX promotes
        return selection.searchsorted(jnp.asarray(a, dtype), jnp.asarray(v, dtype), side, sorter)

    theirs = functools.partial(own, a, v, side, sorter, method=method)
    platform = default_platform()
    found = _if_alike(ours, theirs) if platform == "cuda" else _NO_KERNEL.format(platform, "it")
    if isinstance(found, str):
        with jax.named_scope(scope_for(found)):
            return theirs()
    return found[0]


def _repays_a_kernel(keys: Any, queries: Any, method: str) -> bool:
    """Whether one launch beats JAX's `method`. Its loop and its sorts take several."""
    if any(map(jax.export.is_symbolic_dim, (keys, queries))):
        return True
    if method in ("scan", "sort"):
        return keys > 1
    steps = keys if method == "compare_all" else keys.bit_length()
    return keys > _MOST_FUSED_KEYS and steps * queries > _MOST_FUSED_COMPARISONS


def _if_alike(ours: Callable[[], Any], sample: Callable[[], Any]) -> list[jax.Array] | str:
    """Returns the leaves of `ours()` if a kernel fits and JAX gives the same types, or why not.

    `sample` gives JAX's results, but for their sizes. If either raises an error, it is left to
    JAX's own function to accept the call or to say what is wrong with it.
    """
    try:
        wanted = jax.make_jaxpr(sample)().out_avals
        closed = jax.make_jaxpr(lambda: list(map(as_weak_as, jax.tree.leaves(ours()), wanted)))()
    except Unsupported as reason:
        return str(reason)
    except Exception as error:
        return f"jax_scan's own function raises {type(error).__name__} for these arguments"
    pairs = zip(closed.out_avals, wanted, strict=True)
    if not all(got == want.update(shape=got.shape) for got, want in pairs):
        return "jax_scan's results would have other types than JAX's"
    obstacles = filter(None, map(_why_no_kernel, equations_in(closed.jaxpr)))
    return next(obstacles, None) or jax.core.eval_jaxpr(closed.jaxpr, closed.consts)


def _why_no_kernel(equation: Any) -> str | None:
    """Only a GPU has kernels for an operator that is not builtin."""
    params = equation.params
    if equation.primitive is function_scan_p and (platform := default_platform()) != "cuda":
        is_builtin = not params["op"].route(params["form"].wanted).generated
        return None if is_builtin else _NO_KERNEL.format(platform, "this operator")
    return params["reason"] if equation.primitive is fallback_p else None


STAND_INS: dict[Any, Callable[..., Any]] = {
    lax.associative_scan: associative_scan,
    jnp.searchsorted: searchsorted,
}
