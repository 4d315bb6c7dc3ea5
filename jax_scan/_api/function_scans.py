"""Scans whose operator is a JAX function."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scan._api import debugging
from jax_scan._api.checks import as_jax_array, check_array, check_axis
from jax_scan._api.scan_arguments import (
    along_axis,
    along_shards,
    bind_checked,
    like_a_step,
    with_rank,
)
from jax_scan._operators import Unsupported, accumulator
from jax_scan._operators.flatten import HEAVY_SCOPE
from jax_scan._primitives.scan import function_scan
from jax_scan._primitives.scan.function_scan import Combine, Leaves
from jax_scan._sharding import meshes, sharded
from jax_scan._shared.arrays import broadcast_like, cast, shard_together
from jax_scan._shared.forms import FunctionScanForm, ScanForm
from jax_scan._shared.segments import delay, segment_starts_of_all
from jax_scan._shared.shards import Shards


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
    leaves = [as_jax_array(check_array(name, path, x, numeric=False)) for path, (_, x) in pairs]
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
    results = scan_with(function, leaves, (), [None] * len(axes), forms)
    debugging.show_operator(function, leaves, results, axis, bool(reverse))
    return jax.tree.unflatten(structure, results)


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
    boundaries: Sequence[Any],
    inits: Sequence[Any],
    forms: Sequence[ScanForm],
    axis_name: Hashable | None = None,
) -> Leaves:
    """Any scan by a function, once its arguments are checked. Each leaf has a form."""
    leaves = [
        x if _has_strong_dtype(x, form.dtype) else cast(as_jax_array(x), form.dtype)
        for x, form in zip(xs, forms, strict=True)
    ]
    axes = [form.axis for form in forms]
    aligned = [along_axis(boundary, leaves[0].ndim, axes[0]) for boundary in boundaries]
    is_split = meshes.splitting_axes(leaves + aligned, axes + axes[:1] * len(boundaries))
    has_options = boundaries or inits[0] is not None or axis_name is not None
    if not is_split and (leaves[0].shape[axes[0]] == 0 or not has_options):
        results = _inclusive(function, leaves, axes, forms[0].reverse)
        return list(map(debugging.show_nans, results))
    builtin = _as_builtin(function, leaves, boundaries, inits, forms, axis_name)
    if len(builtin) == len(leaves):
        return list(builtin.values())
    leaves, wide = _as_precise_as(inits, function, leaves, forms)
    scan = _on_explicit_mesh if is_split else _with_options
    each = enumerate(
        zip(scan(function, leaves, boundaries, inits, wide, axis_name), forms, strict=True)
    )
    return [builtin.get(i, debugging.show_nans(y.astype(form.dtype))) for i, (y, form) in each]


def _as_precise_as(
    inits: Sequence[Any], function: Combine, leaves: Leaves, forms: Sequence[ScanForm]
) -> tuple[Leaves, Sequence[ScanForm]]:
    """The scan in float32, if rounding some init to a leaf's narrow type might change it.

    An operator that insists on the narrow type keeps it.
    """
    wide = [
        accumulator(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype for x in leaves
    ]

    def is_kept(init: Any, x: jax.Array, dtype: np.dtype) -> bool:
        if init is None or x.dtype in (dtype, jnp.result_type(init)):
            return True
        return isinstance(init, np.ndarray) and np.array_equal(init.astype(x.dtype), init)

    if all(map(is_kept, inits, leaves, wide)):
        return leaves, forms
    widened = list(map(cast, leaves, wide))
    try:
        jax.eval_shape(function, widened, widened)
    except (TypeError, ValueError):
        return leaves, forms
    return widened, [dataclasses.replace(f, dtype=t) for f, t in zip(forms, wide, strict=True)]


def _with_options(
    function: Combine,
    leaves: Leaves,
    boundaries: Sequence[Any],
    inits: Sequence[Any],
    forms: Sequence[ScanForm],
    axis_name: Hashable | None,
) -> Leaves:
    """The kernels of generated operators scan inclusively, so XLA folds the init into the input."""
    forms = [along_shards(form, x, axis_name) for form, x in zip(forms, leaves, strict=True)]
    axes, reverse, has_init = [form.axis for form in forms], forms[0].reverse, inits[0] is not None
    by_rank = {
        (x.ndim, form.axis): segment_starts_of_all(
            x, [along_axis(m, x.ndim, form.axis) for m in boundaries], form
        )
        for x, form in zip(leaves, forms, strict=True)
    }
    leaves, seeds, starts, distinct = list(leaves), [], [], dict[Any, jax.Array]()
    for i, (x, init, form) in enumerate(zip(leaves, inits, forms, strict=True)):
        seed = [like_a_step(init, x.ndim, form).astype(x.dtype)] if has_init else []
        leaves[i], own_starts, *seed = shard_together([x, by_rank[x.ndim, form.axis], *seed])
        starts.append(distinct.setdefault((form.axis, jax.typeof(own_starts)), own_starts))
        seeds += [broadcast_like(step, leaves[i]) for step in seed]
    if has_init:
        if forms[0].exclusive:
            firsts, leaves = seeds, list(map(delay, leaves, forms))
        else:
            narrowed = functools.partial(_at_starts, everywhere=bool(boundaries))
            sides = (list(map(narrowed, xs, starts, forms)) for xs in (seeds, leaves))
            firsts = function_scan.guarding(function)(*sides)
        leaves = list(map(jnp.where, starts, firsts, leaves))

    def inclusive(leaves: Leaves, starts: Leaves | None) -> Leaves:
        if starts and leaves[0].shape[axes[0]] != 1:
            return function_scan.bind_segmented(function, leaves, starts, axes, reverse)
        return _inclusive(function, leaves, axes, reverse)

    if forms[0].shards:
        shards = Shards(forms[0].shards, reverse)
        return sharded.scan_twice(
            shards, function, inclusive, leaves, starts, axes, is_segmented=bool(boundaries)
        )
    return inclusive(leaves, starts if boundaries else None)


def _has_strong_dtype(x: Any, dtype: np.dtype) -> bool:
    return isinstance(x, jax.Array) and x.dtype == dtype and not jax.typeof(x).weak_type


def _on_explicit_mesh(
    function: Combine,
    leaves: Leaves,
    boundaries: Sequence[Any],
    inits: Sequence[Any],
    forms: Sequence[ScanForm],
    axis_name: Hashable | None,
) -> Leaves:
    count, axes = len(leaves), [form.axis for form in forms]
    # A boundary has one scanned axis, whichever leaf it is aligned with.
    boundaries = [jnp.atleast_1d(boundary) for boundary in boundaries]
    boundaries = [
        x if x.ndim == 1 else with_rank(x, max(x.ndim, leaves[0].ndim - axes[0]))
        for x in boundaries
    ]
    along = [0 if x.ndim == 1 else axes[0] - leaves[0].ndim + x.ndim for x in boundaries]
    given = zip(leaves, inits, forms, strict=True)
    seeds = [like_a_step(init, x.ndim, form) for x, init, form in given if init is not None]
    arrays, every = leaves + seeds + boundaries, axes + axes[: len(seeds)] + along

    def of_piece(arrays: Leaves, name: Hashable) -> Leaves:
        own = list(map(jnp.squeeze, arrays[count : count + len(seeds)], axes)) or inits
        names = meshes.within(axis_name, name)
        return _with_options(
            function, arrays[:count], arrays[count + len(seeds) :], own, forms, names
        )

    return meshes.on_each_piece(of_piece, arrays, every, count)


def _inclusive(function: Combine, leaves: Leaves, axes: Sequence[int], reverse: bool) -> Leaves:
    if leaves[0].shape[axes[0]] in (0, 1):
        return leaves
    return function_scan.bind_function_scan(function, leaves, FunctionScanForm.whole(axes, reverse))


def _at_starts(x: jax.Array, starts: jax.Array, form: ScanForm, *, everywhere: bool) -> jax.Array:
    """`x` for an application of the operator that counts only where a segment starts."""
    if everywhere:
        return jnp.where(starts, x, lax.stop_gradient(x))
    return lax.index_in_dim(x, -form.reverse, form.axis)


def _as_builtin(
    function: Combine,
    leaves: Leaves,
    boundaries: Sequence[Any],
    inits: Sequence[Any],
    forms: Sequence[ScanForm],
    axis_name: Hashable | None,
) -> dict[int, jax.Array]:
    """The results of the leaves that a named scan or a recurrence makes, with every option."""
    axes = [form.axis for form in forms]
    try:
        op, _ = function_scan.prepare(function, leaves, axes)
    except Unsupported:
        return {}
    results = {}
    for i, match in enumerate(op.builtins):
        if match and (all(op.builtins) or op.is_builtin_float(i)):
            gate = function_scan.aligned_gate(leaves, op, axes, i)
            form = dataclasses.replace(forms[i], op=match.op)
            results[i] = bind_checked(leaves[i], gate, boundaries, inits[i], form, axis_name)
    return results
