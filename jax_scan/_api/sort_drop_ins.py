"""Drop-ins for the sorts of jax.numpy and jax.lax."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_scan._api.checks import check_array, check_axis, check_dtype, check_flag, check_integer
from jax_scan._api.dispatch import dispatched
from jax_scan._api.promotion import holds_indices
from jax_scan._api.sorts import check_same_shapes, check_sort_keys, sort_with
from jax_scan._primitives.sort import bind_sort
from jax_scan._shared.forms import SortForm
from jax_scan._shared.order import index_dtype


@dispatched("a")
def sort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
) -> jax.Array:
    """A drop-in for `jax.numpy.sort`. It is stable whatever `stable` says.

    As in JAX, `descending` flips the ascending result, which reverses ties.
    """
    a, axis = _check_drop_in("sort", a, axis, kind, order)
    flipped = check_flag("sort", "descending", descending)
    return sort_with([a], SortForm(axis, flipped=flipped))[0]


@dispatched("a")
def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """A drop-in for `jax.numpy.argsort`. It is stable whatever `stable` says.

    Unlike JAX, it raises a ValueError if the index type cannot hold every index.
    """
    a, axis = _check_drop_in("argsort", a, axis, kind, order)
    descending = check_flag("argsort", "descending", descending)
    n = jnp.shape(a)[axis]
    if dtype is None:
        index_dtype(n)  # raises if the default integer is too narrow
    dtype = check_dtype("argsort", int if dtype is None else dtype)
    _check_holds_indices(dtype, n)
    return _argsort([a], SortForm(axis, (descending,), dtype))


@dispatched("keys")
def lexsort(
    keys: ArrayLike | Sequence[ArrayLike], axis: int = -1, *, batch_size: int = 16
) -> jax.Array:
    """A drop-in for `jax.numpy.lexsort`: the last key is the most significant.

    `batch_size`, by which newer JAX bounds its compilation, has no effect.
    """
    if not isinstance(keys, Iterable) or getattr(keys, "ndim", 1) == 0:
        raise TypeError(f"lexsort: keys={keys!r} is not a sequence; pass a tuple of arrays")
    arrays = check_sort_keys("lexsort", tuple(keys), ValueError)[::-1]
    shape, dtype = jnp.shape(arrays[0]), check_dtype("lexsort", int)
    if not shape:
        return jnp.zeros((), dtype)
    axis = check_axis("lexsort", axis, shape)
    index_dtype(shape[axis])  # raises if the default integer is too narrow
    return _argsort(arrays, SortForm(axis, (False,) * len(arrays), dtype))


@dispatched("operand")
def lax_sort(
    operand: ArrayLike | Sequence[ArrayLike],
    dimension: int = -1,
    is_stable: bool = True,
    num_keys: int = 1,
) -> Any:
    """A drop-in for `jax.lax.sort`. It is stable whatever `is_stable` says."""
    if isinstance(operand, Sequence):
        return _sort_operands("sort", tuple(operand), dimension, num_keys)
    return _sort_operands("sort", (operand,), dimension, num_keys)[0]


@dispatched("keys", "values")
def sort_key_val(
    keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True
) -> tuple[jax.Array, jax.Array]:
    """A drop-in for `jax.lax.sort_key_val`. It is stable whatever `is_stable` says."""
    sorted_keys, moved = _sort_operands("sort_key_val", (keys, values), dimension, 1)
    return sorted_keys, moved


def _sort_operands(
    function: str, operands: tuple[Any, ...], dimension: int, count: int
) -> tuple[jax.Array, ...]:
    count = check_integer(function, "num_keys", count)
    if operands and not 1 <= count <= len(operands):
        raise ValueError(
            f"{function}: num_keys={count} is out of range; pass from 1 to the number of "
            f"operands, {len(operands)}"
        )
    arrays = check_sort_keys(function, operands[:count], TypeError)
    arrays += [check_array(function, "a value", x, numeric=False) for x in operands[count:]]
    check_same_shapes(function, "operands", arrays, TypeError)
    axis = check_axis(function, dimension, jnp.shape(arrays[0]))
    return tuple(sort_with(arrays, SortForm(axis, (False,) * count)))


def _check_drop_in(function: str, a: Any, axis: Any, kind: Any, order: Any) -> tuple[Any, int]:
    a = check_array(function, "a", a)
    if kind is not None:
        raise TypeError(f"{function}: kind={kind!r} is not supported; omit it, the sort is stable")
    if order is not None:
        raise TypeError(f"{function}: order={order!r} is not supported; sort by one field instead")
    if axis is None:
        return jnp.ravel(a), 0
    return a, check_axis(function, axis, jnp.shape(a))


def _check_holds_indices(dtype: np.dtype, n: Any) -> None:
    if dtype == np.bool_:
        raise TypeError("argsort: dtype=bool cannot hold indices; pass an integer type")
    if not holds_indices(dtype, n):
        raise ValueError(
            f"argsort: dtype={dtype} cannot hold the indices of {n} items; pass a wider dtype "
            "(64-bit types need jax_enable_x64)"
        )


@functools.partial(jax.jit, static_argnames="form", inline=True)
def _argsort(keys: list[jax.Array], form: SortForm) -> jax.Array:
    if jnp.issubdtype(form.index_dtype, jnp.integer):  # type: ignore[arg-type]
        return bind_sort(keys, form)[0]
    integer = dataclasses.replace(form, index_dtype=index_dtype(keys[0].shape[form.axis]))
    return bind_sort(keys, integer)[0].astype(form.index_dtype)
