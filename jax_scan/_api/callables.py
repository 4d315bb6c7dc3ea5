"""Scans whose operator is a JAX function."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scan._api import meshes, sharded
from jax_scan._api.checks import check_array, check_axis
from jax_scan._api.scan_arguments import along_axis, bind_checked, like_a_step, with_rank
from jax_scan._backends.arrays import broadcast_like, cast
from jax_scan._backends.forms import CombineForm, ScanForm
from jax_scan._backends.runs import delay, heads
from jax_scan._operators import AFFINE, Unsupported
from jax_scan._operators.steps import HEAVY_SCOPE
from jax_scan._primitives import combine
from jax_scan._primitives.combine import Combine, Leaves
from jax_scan._primitives.common import shard_together


def heavy(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a scan's operator as expensive, so that it is applied as few times as possible.

    Its code then appears once in the kernel, which also compiles faster. The results are the same,
    up to rounding. An unmarked operator is judged from its operations and the size of its state.
    """
    if not callable(fn):
        raise TypeError(f"heavy: fn={fn!r} is not callable; pass the operator itself")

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
    if not callable(fn):
        raise TypeError(f"{name}: fn={fn!r} is not callable; pass a function of two pytrees")
    named, structure = jax.tree.flatten_with_path(elems)
    if not named:
        raise ValueError(f"{name}: elems={elems!r} holds no array; pass at least one")
    paths = ["elems" + jax.tree_util.keystr(keys) for keys, _ in named]
    pairs = zip(paths, named, strict=True)
    leaves = [jnp.asarray(check_array(name, path, x, numeric=False)) for path, (_, x) in pairs]
    axis = check_axis(name, axis, leaves[0].shape)  # as in JAX, a negative one counts in the first
    axes = [check_axis(name, axis, x.shape) for x in leaves]
    lengths = {path: x.shape[at] for path, x, at in zip(paths, leaves, axes, strict=True)}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"{name}: the lengths along axis {axis} are {lengths}; pass leaves that agree"
        )
    function = on_leaves(name, "fn", fn, structure)
    forms = [
        ScanForm("", at, x.dtype, reverse=bool(reverse)) for x, at in zip(leaves, axes, strict=True)
    ]
    return jax.tree.unflatten(structure, scan_with(function, leaves, (), [None] * len(axes), forms))


def on_leaves(function: str, name: str, op: Callable[..., Any], structure: Any) -> Combine:
    """`op` as a function of two lists of leaves, which checks that it returns a third."""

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


def scan_with(
    function: Combine,
    xs: Sequence[Any],
    marks: Sequence[Any],
    inits: Sequence[Any],
    forms: Sequence[ScanForm],
    axis_name: Hashable | None = None,
) -> Leaves:
    """Any scan by a function, once its arguments are checked. Each leaf has a form.

    The kernels of generated operators scan inclusively, so XLA folds the init into the input.
    """
    leaves = [
        x if _is_plainly(x, form.dtype) else cast(x, form.dtype)
        for x, form in zip(xs, forms, strict=True)
    ]
    axes, reverse = [form.axis for form in forms], forms[0].reverse
    n, has_init = leaves[0].shape[axes[0]], inits[0] is not None
    aligned = [along_axis(mark, leaves[0].ndim, axes[0]) for mark in marks]
    if meshes.splitting_axes(leaves + aligned, axes + axes[:1] * len(marks)):
        return _on_explicit_mesh(function, leaves, marks, inits, forms, axis_name)
    shards = sharded.Shards.of(axis_name, reverse)
    if n == 0 or not (marks or has_init or shards):
        return _inclusive(function, leaves, axes, reverse)
    if (results := _as_known(function, leaves, marks, inits, forms, axis_name)) is not None:
        return results

    each = zip(leaves, forms, strict=True)
    by_rank = {(x.ndim, form.axis): _starts(x, marks, form, shards) for x, form in each}
    seeds, starts, distinct = [], [], dict[Any, jax.Array]()
    for i, (x, init, form) in enumerate(zip(leaves, inits, forms, strict=True)):
        seed = [like_a_step(init, x.ndim, form)] if has_init else []
        leaves[i], flags, *seed = shard_together([x, by_rank[x.ndim, form.axis], *seed])
        starts.append(distinct.setdefault((form.axis, jax.typeof(flags)), flags))
        seeds += [broadcast_like(step, leaves[i]) for step in seed]
    if has_init:
        if forms[0].exclusive:
            delayed = map(shards.delay, leaves, axes) if shards else map(delay, leaves, forms)
            firsts, leaves = seeds, list(delayed)
        else:
            narrowed = functools.partial(_at_starts, everywhere=bool(marks))
            firsts = function(*(list(map(narrowed, xs, starts, forms)) for xs in (seeds, leaves)))
        leaves = list(map(jnp.where, starts, firsts, leaves))

    def inclusive(leaves: Leaves, cuts: Leaves | None) -> Leaves:
        if cuts and leaves[0].shape[axes[0]] != 1:
            return combine.bind_in_runs(function, leaves, cuts, axes, reverse)
        return _inclusive(function, leaves, axes, reverse)

    if shards:
        return shards.scan_twice(function, inclusive, leaves, starts, axes, has_runs=bool(marks))
    return inclusive(leaves, starts if marks else None)


def _is_plainly(x: Any, dtype: np.dtype) -> bool:
    return isinstance(x, jax.Array) and x.dtype == dtype and not jax.typeof(x).weak_type


def _on_explicit_mesh(
    function: Combine,
    leaves: Leaves,
    marks: Sequence[Any],
    inits: Sequence[Any],
    forms: Sequence[ScanForm],
    axis_name: Hashable | None,
) -> Leaves:
    count, axes = len(leaves), [form.axis for form in forms]
    # A mark has one scanned axis, whichever leaf it is aligned with.
    marks = [jnp.atleast_1d(mark) for mark in marks]
    marks = [
        x if x.ndim == 1 else with_rank(x, max(x.ndim, leaves[0].ndim - axes[0])) for x in marks
    ]
    along = [0 if x.ndim == 1 else axes[0] - leaves[0].ndim + x.ndim for x in marks]
    given = zip(leaves, inits, forms, strict=True)
    seeds = [like_a_step(init, x.ndim, form) for x, init, form in given if init is not None]
    arrays, every = leaves + seeds + marks, axes + axes[: len(seeds)] + along

    def of_piece(arrays: Leaves, name: Hashable) -> Leaves:
        own = list(map(jnp.squeeze, arrays[count : count + len(seeds)], axes)) or inits
        names = meshes.within(axis_name, name)
        return scan_with(function, arrays[:count], arrays[count + len(seeds) :], own, forms, names)

    return meshes.on_each_piece(of_piece, arrays, every, count)


def _inclusive(function: Combine, leaves: Leaves, axes: Sequence[int], reverse: bool) -> Leaves:
    if leaves[0].shape[axes[0]] in (0, 1):
        return leaves
    return combine.bind_combine(function, leaves, CombineForm.whole(axes, reverse))


def _starts(
    x: jax.Array, marks: Sequence[Any], form: ScanForm, shards: sharded.Shards | None
) -> jax.Array:
    own: list[Any] = [along_axis(mark, x.ndim, form.axis) for mark in marks]
    if shards:
        return shards.starts(x, own, form)
    if len(own) > 1:  # a run starts where any key changes
        form = dataclasses.replace(form, cuts="keys")
    return functools.reduce(jnp.logical_or, (heads(x, mark, form) for mark in own or [None]))


def _at_starts(x: jax.Array, starts: jax.Array, form: ScanForm, *, everywhere: bool) -> jax.Array:
    """`x` for an application of the operator that counts only where a run starts."""
    if everywhere:
        return jnp.where(starts, x, lax.stop_gradient(x))
    return lax.index_in_dim(x, -form.reverse, form.axis)


def _as_known(
    function: Combine,
    leaves: Leaves,
    marks: Sequence[Any],
    inits: Sequence[Any],
    forms: Sequence[ScanForm],
    axis_name: Hashable | None,
) -> Leaves | None:
    """The results, if each leaf is a named scan or a recurrence, whose kernel does everything."""
    axes = [form.axis for form in forms]
    try:
        op, _ = combine.prepare(function, leaves, axes)
    except Unsupported:
        return None
    every = [known for known in op.known if known]
    # The recurrence's derivatives are those of an inclusive scan.
    if len(every) < len(leaves) or (forms[0].exclusive and any(k.op == AFFINE for k in every)):
        return None
    results = []
    for i, known in enumerate(every):
        gate = combine.aligned_gate(leaves, op, axes, i)
        form = dataclasses.replace(forms[i], op=known.op)
        results.append(bind_checked(leaves[i], gate, marks, inits[i], form, axis_name))
    return results
