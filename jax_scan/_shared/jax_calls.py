"""Recognises, in a jaxpr, the calls of JAX's own functions that have no primitive."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_scan._operators.replay import equations_in

_SEARCH = inspect.unwrap(jnp.searchsorted).__code__
_TREE = inspect.unwrap(lax.associative_scan).__code__


def is_jax_search(equation: Any) -> bool:
    """Whether it is the `jit` equation of `jnp.searchsorted`, and still searches in JAX's way."""
    if equation.primitive.name != "jit" or equation.params["name"] != _SEARCH.co_name:
        return False
    jaxpr = equation.params["jaxpr"].jaxpr
    is_replaced = any(own.primitive.name == "jax_scan_search" for own in equations_in(jaxpr))
    return jaxpr.debug_info.func_filename == _SEARCH.co_filename and not is_replaced


def jax_trees(jaxpr: Any) -> Iterator[Any]:
    """Yields, for each `lax.associative_scan` in the jaxpr itself, an equation of a result's type.

    A tree starts by slicing, and ends by padding at its outermost level. One of fewer than two
    steps has no equations, and the transpose of a tree is not counted.
    """
    parts = (own for own in jaxpr.eqns if own.primitive in (lax.slice_p, lax.pad_p))
    for is_last_level, equations in itertools.groupby(parts, _ends_a_tree):
        if is_last_level:
            yield next(equations)


def _ends_a_tree(equation: Any) -> bool:
    source = equation.source_info
    if equation.primitive is not lax.pad_p or not source.traceback:
        return False
    # The recursion, and the call of the operator, are functions that are defined in JAX's.
    levels = sum(code in _TREE.co_consts for code in source.traceback.raw_frames()[0])
    return levels == 1 and "transpose(" not in str(source.name_stack)
