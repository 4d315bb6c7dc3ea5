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

# XLA fuses a search without a loop into its neighbours. A kernel pays only beyond both of these.
_MOST_FUSED_KEYS, _MOST_FUSED_COMPARISONS = 32, 2**21


def associative_scan(
    own: Callable[..., Any], fn: Any, elems: Any, reverse: Any = False, axis: Any = 0
) -> Any:
    def sample() -> Any:
        """Three steps give the types of any number, and take only two applications to trace."""
        at = range(jnp.ndim(jax.tree.leaves(elems)[0]))[axis]
        few = jax.tree.map(lambda x: lax.slice_in_dim(x, 0, min(x.shape[at], 3), axis=at), elems)
        return own(fn, few, reverse, axis)

    arguments = fn, elems, reverse, axis
    results = _if_alike(lambda: function_scans.associative_scan(*arguments), sample)
    return jax.tree.unflatten(jax.tree.structure(elems), results) if results else own(*arguments)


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
            raise Unsupported("it is too small")
        dtype = jnp.result_type(a, v)  # the drop-in would compare by value, and JAX promotes
        return selection.searchsorted(jnp.asarray(a, dtype), jnp.asarray(v, dtype), side, sorter)

    theirs = functools.partial(own, a, v, side, sorter, method=method)
    results = _if_alike(ours, theirs) if default_platform() == "cuda" else []
    return results[0] if results else theirs()


def _repays_a_kernel(keys: Any, queries: Any, method: str) -> bool:
    """Whether one launch beats JAX's `method`. Its loop and its sorts take several."""
    if any(map(jax.export.is_symbolic_dim, (keys, queries))):
        return True
    if method in ("scan", "sort"):
        return keys > 1
    steps = keys if method == "compare_all" else keys.bit_length()
    return keys > _MOST_FUSED_KEYS and steps * queries > _MOST_FUSED_COMPARISONS


def _if_alike(ours: Callable[[], Any], sample: Callable[[], Any]) -> list[jax.Array]:
    """Returns the leaves of `ours()`, or none unless a kernel fits and JAX gives the same types.

    `sample` gives JAX's results, but for their sizes. If either raises an error, it is left to
    JAX's own function to accept the call or to say what is wrong with it.
    """
    try:
        wanted = jax.make_jaxpr(sample)().out_avals
        closed = jax.make_jaxpr(lambda: list(map(_weak_like, jax.tree.leaves(ours()), wanted)))()
    except Exception:
        return []
    pairs = zip(closed.out_avals, wanted, strict=True)
    are_alike = all(got == want.update(shape=got.shape) for got, want in pairs)
    if not are_alike or any(map(_has_no_kernel, equations_in(closed.jaxpr))):
        return []
    return jax.core.eval_jaxpr(closed.jaxpr, closed.consts)


def _has_no_kernel(equation: Any) -> bool:
    """Only a GPU has kernels for an operator that is not builtin."""
    if equation.primitive is function_scan_p and default_platform() != "cuda":
        return bool(equation.params["op"].route(equation.params["form"].wanted).generated)
    return equation.primitive is fallback_p


def _weak_like(y: jax.Array, aval: Any) -> jax.Array:
    if not aval.weak_type:
        return y
    return lax.convert_element_type_p.bind(y, new_dtype=y.dtype, weak_type=True, sharding=None)


STAND_INS: dict[Any, Callable[..., Any]] = {
    lax.associative_scan: associative_scan,
    jnp.searchsorted: searchsorted,
}
