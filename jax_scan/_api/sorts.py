"""The public sorts."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_scan._api.checks import check_array, check_axis, check_dtype, check_flag
from jax_scan._backends.arrays import index_dtype, permute
from jax_scan._backends.forms import SortForm
from jax_scan._primitives import bind_sort


def mergesort(
    keys: ArrayLike, values: Any = None, *, axis: int = -1, descending: bool = False
) -> Any:
    """Sorts `keys` along `axis`, stably, and moves `values` with them.

    >>> mergesort(jnp.array([2, 1, 2]), jnp.array([10, 20, 30]), descending=True)
    (Array([2, 2, 1], dtype=int32), Array([10, 30, 20], dtype=int32))

    Args:
        keys: The array to order by. As in `jnp.sort`, zeros tie, and NaNs tie and are greatest.
        values: A pytree. Each leaf has the keys' shape, optionally followed by more axes.
        axis: The axis of `keys` to sort along.
        descending: Put the greatest first. Ties still keep their order.

    Returns:
        The sorted keys, or `(keys, values)` if `values` is given.
    """
    keys = check_array("mergesort", "keys", keys)
    shape = jnp.shape(keys)
    axis = check_axis("mergesort", axis, shape)
    descending = check_flag("mergesort", "descending", descending)
    named_leaves, structure = jax.tree.flatten_with_path(values)
    leaves = []
    for path, leaf in named_leaves:
        name = "values" + jax.tree_util.keystr(path)
        leaves.append(check_array("mergesort", name, leaf, numeric=False))
        if jnp.shape(leaves[-1])[: len(shape)] != shape:
            raise ValueError(
                f"mergesort: {name} has shape {jnp.shape(leaves[-1])}; pass an array whose shape "
                f"starts with the keys' shape {shape}"
            )
    form = SortForm(axis, "descending" if descending else "ascending")
    sorted_keys, *moved = _sort_with(keys, leaves, form)
    return sorted_keys if values is None else (sorted_keys, jax.tree.unflatten(structure, moved))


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
    return _sort_with(a, [], SortForm(axis, "flipped" if flipped else "ascending"))[0]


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
    return _argsort(a, SortForm(axis, "descending" if descending else "ascending", dtype))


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
    if jnp.issubdtype(dtype, jnp.integer):
        greatest = int(jnp.iinfo(dtype).max)
    else:
        greatest = min(2 ** (jnp.finfo(dtype).nmant + 1), int(jnp.finfo(dtype).max))
    if not jax.export.is_symbolic_dim(n) and n - 1 > greatest:
        raise ValueError(
            f"argsort: dtype={dtype} cannot hold the indices of {n} items; pass a wider dtype "
            "(64-bit types need jax_enable_x64)"
        )


@functools.partial(jax.jit, static_argnames="form", inline=True)
def _argsort(keys: jax.Array, form: SortForm) -> jax.Array:
    if jnp.issubdtype(form.index_dtype, jnp.integer):  # type: ignore[arg-type]
        return bind_sort(keys, [], form)[0]
    integer = dataclasses.replace(form, index_dtype=index_dtype(keys.shape[form.axis]))
    return bind_sort(keys, [], integer)[0].astype(form.index_dtype)


@functools.partial(jax.jit, static_argnames="form", inline=True)
def _sort_with(keys: jax.Array, leaves: list[jax.Array], form: SortForm) -> list[jax.Array]:
    """The sorted keys, then the leaves in their order."""

    def is_payload(leaf: jax.Array) -> bool:  # the others are gathered afterwards
        return leaf.ndim == keys.ndim and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)

    arrays = [keys, *leaves]
    if not all(map(is_payload, arrays)):
        form = dataclasses.replace(form, index_dtype=index_dtype(keys.shape[form.axis]))
    form = dataclasses.replace(form, keep_keys=True)
    outputs = bind_sort(keys, list(filter(is_payload, leaves)), form)
    moved = iter(outputs)
    return [next(moved) if is_payload(x) else permute(x, outputs[-1], form.axis) for x in arrays]
