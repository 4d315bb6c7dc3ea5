"""Scans whose operator is a JAX function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_scan._api.checks import as_jax_array, check_array, check_axis, check_callable, is_weak
from jax_scan._api.scan_arguments import check_lengths
from jax_scan._api.scan_call import ScanCall
from jax_scan._operators.flatten import HEAVY_SCOPE
from jax_scan._primitives.scan.function_scan import Combine, Leaves
from jax_scan._shared import debugging
from jax_scan._shared.arrays import cast


def heavy(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a scan's operator as expensive, so that it is applied as few times as possible.

    Its code then appears once in the kernel, which also compiles faster. The results are the same,
    up to rounding. An unmarked operator is judged from its operations and the size of its state.
    """
    check_callable("heavy", "fn", fn, "the operator itself")

    @functools.wraps(fn)
    def marked(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(HEAVY_SCOPE):
            return fn(*args, **kwargs)

    return marked


def associative_scan(
    fn: Callable[..., Any], elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """A drop-in for `jax.lax.associative_scan`, which compiles `fn` into one kernel.

    >>> associative_scan(lambda a, b: jnp.where(b > 0, b, a), jnp.array([3, 0, 0, 5, 0]))
    Array([3, 3, 3, 5, 5], dtype=int32)

    What no kernel covers runs as JAX's own function does. `explain` says which it is.
    """
    name = "associative_scan"
    check_callable(name, "fn", fn, "a function of two pytrees")
    named, structure = jax.tree.flatten_with_path(elems)
    if not named:
        raise ValueError(f"{name}: elems={elems!r} holds no array; pass at least one")
    paths = ["elems" + jax.tree_util.keystr(keys) for keys, _ in named]
    pairs = zip(paths, named, strict=True)
    leaves = [as_jax_array(check_array(name, path, x, numeric=False)) for path, (_, x) in pairs]
    axis = check_axis(name, axis, leaves[0].shape)  # as in JAX, a negative one counts in the first
    axes = [check_axis(name, axis, x.shape) for x in leaves]
    lengths = {path: x.shape[at] for path, x, at in zip(paths, leaves, axes, strict=True)}
    check_lengths(name, axis, lengths)
    function = on_leaves(name, "fn", fn, structure)
    leaves = [as_leaf(x, x.dtype) for x in leaves]
    dtypes = tuple(x.dtype for x in leaves)
    results = ScanCall(function, leaves, tuple(axes), dtypes, reverse=bool(reverse)).run()
    debugging.show_operator(function, leaves, results, axis, bool(reverse))
    return jax.tree.unflatten(structure, results)


def on_leaves(function: str, name: str, op: Callable[..., Any], structure: Any) -> Combine:
    """Returns `op` as a function of two lists of leaves, which checks that it returns a third."""

    def checked(earlier: Leaves, later: Leaves) -> Leaves:
        result = op(jax.tree.unflatten(structure, earlier), jax.tree.unflatten(structure, later))
        leaves = [jnp.asarray(x) for x in jax.tree.leaves(result)]
        want, got = ([f"{x.dtype}{list(x.shape)}" for x in xs] for xs in (later, leaves))
        if got != want:
            raise TypeError(
                f"{function}: {name} was given leaves of {want}, but returned {got}; return the "
                "shapes and types that it is given"
            )
        return leaves

    return checked


def as_leaf(x: Any, dtype: np.dtype) -> jax.Array:
    """Returns `x` as an operator gets it: a JAX array of `dtype`, and not weakly typed."""
    has_strong_dtype = isinstance(x, jax.Array) and x.dtype == dtype and not is_weak(x)
    return x if has_strong_dtype else cast(as_jax_array(x), dtype)
