"""Checks the arguments of a scan, and brings them into the primitive's form."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scan._api.checks import broadcasts_to, check_array, is_weak
from jax_scan._api.debugging import show_nans
from jax_scan._api.promotion import holds, is_known_integer, is_known_to_fit, nearest_python
from jax_scan._operators import NAMED, accumulator
from jax_scan._primitives import bind_scan
from jax_scan._sharding import meshes
from jax_scan._shared.arrays import cast, precise
from jax_scan._shared.forms import ScanForm, ScanOperands
from jax_scan._shared.segments import along_all_steps, segment_starts_of_all

Shape = tuple[Any, ...]


def check_operator(function: str, op: Any, dtype: np.dtype) -> str:
    """Returns the name of the operator to run."""
    if not isinstance(op, str) or op not in NAMED:
        error = ValueError if isinstance(op, str) else TypeError
        raise error(
            f"{function}: op={op!r} is not an operator; pass a function, or one of {list(NAMED)}"
        )
    kinds = NAMED[op].kinds
    if not jnp.isdtype(dtype, kinds):
        raise TypeError(
            f"{function}: op={op!r} needs a {' or '.join(kinds)} type, but the result would be "
            f"{dtype}; cast the input, or pass such a dtype"
        )
    return (NAMED[op].on_bool or op) if dtype == np.bool_ else op


def check_promotion(function: str, operands: dict[str, Any], scanned: str = "") -> np.dtype:
    """Returns the type to which the named `operands` promote.

    JAX promotes a signed and an unsigned integer to a type that may hold neither. Then one of their
    own types serves, if the others are single numbers that are known to fit it. The `scanned`
    integers never take a narrower type, even if they are weakly typed.
    """
    dtype = jnp.result_type(*operands.values())
    strong = {name: x for name, x in operands.items() if name == scanned or not is_weak(x)}
    if any(jnp.issubdtype(jnp.result_type(x), jnp.inexact) for x in operands.values()):
        for name, x in strong.items():
            if is_known_integer(x) and nearest_python(int(x), accumulator(dtype))[1]:
                raise ValueError(
                    f"{function}: {name}={x} does not fit in {dtype} exactly; pass it as a float"
                )
        return dtype
    if len(strong) < 2:
        return dtype
    kinds = [jnp.result_type(x) for x in strong.values()]
    dtype = jnp.result_type(*kinds)
    if all(holds(dtype, kind) for kind in kinds):
        return dtype
    for kind in kinds:
        if all(
            holds(kind, own) or is_known_to_fit(x, kind)
            for x, own in zip(strong.values(), kinds, strict=True)
        ):
            return kind
    types = " and ".join(f"{name} has dtype {x.dtype}" for name, x in strong.items())
    raise ValueError(
        f"{function}: {types}, and no integer type holds all their values; cast them to one type"
    )


def _python_init(function: str, name: str, init: Any, form: ScanForm) -> np.ndarray:
    if jnp.issubdtype(form.dtype, jnp.inexact):
        with np.errstate(over="ignore"):
            return np.array(init, accumulator(form.dtype))
    if form.op in ("min", "max") and not form.exclusive and form.dtype != np.bool_:
        # An init that every item beats shows in no result.
        limits = jnp.iinfo(form.dtype)
        init = min(init, limits.max) if form.op == "min" else max(init, limits.min)
    try:
        return np.array(init, form.dtype)
    except (OverflowError, ValueError):
        raise ValueError(
            f"{function}: {name}={init} does not fit in {form.dtype}; pass a wider dtype"
        ) from None


def check_init(function: str, name: str, init: Any, shape: Shape, form: ScanForm) -> Any:
    if type(init) in (bool, int, float):
        return _python_init(function, name, init, form)
    if jnp.issubdtype(jnp.result_type(init), jnp.inexact) and not is_weak(init):
        init = cast(init, form.dtype)
    batch = shape[: form.axis] + shape[form.axis + 1 :]
    if not broadcasts_to(jnp.shape(init), batch):
        raise ValueError(
            f"{function}: {name} has shape {jnp.shape(init)}; pass a scalar, or an array that "
            f"broadcasts to {batch}, the input's shape without axis {form.axis}"
        )
    return init


def check_axis_name(function: str, axis_name: Any) -> Hashable | None:
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    if axis_name is None or axis_name == ():
        return None
    try:
        lax.axis_size(axis_name)
    except (NameError, TypeError):
        raise ValueError(
            f"{function}: axis_name={axis_name!r} is not an axis of an enclosing shard_map; "
            "pass one that is, or None"
        ) from None
    return axis_name


def check_reset(function: str, reset: Any) -> dict[str, Any]:
    """Returns the boundaries that `reset` stands for, by name."""
    if reset is None:
        return {}
    reset = check_array(function, "reset", reset)
    if (dtype := jnp.result_type(reset)) != np.bool_:
        raise TypeError(f"{function}: reset has dtype {dtype}; pass booleans, such as `reset != 0`")
    return {"reset": reset}


def check_keys(function: str, keys: Any) -> dict[str, Any]:
    """Returns each array of keys, by name."""
    if not isinstance(keys, tuple):
        return {"keys": check_array(function, "keys", keys)}
    if not keys:
        raise ValueError(f"{function}: keys=() is empty; pass at least one array")
    return {f"keys[{i}]": check_array(function, f"keys[{i}]", key) for i, key in enumerate(keys)}


def check_boundaries(
    function: str, boundaries: dict[str, Any], shape: Shape, axis: int
) -> tuple[Any, ...]:
    """Returns the keys or resets, which must suit `shape`."""
    for name, boundary in boundaries.items():
        target = shape[axis : axis + 1] if jnp.ndim(boundary) == 1 else shape
        if not broadcasts_to(jnp.shape(boundary), target):
            raise ValueError(
                f"{function}: {name} has shape {jnp.shape(boundary)}; pass an array that "
                f"broadcasts to the values' shape {shape}, or a 1-D one of length {shape[axis]}"
            )
    return tuple(boundaries.values())


def with_rank(x: jax.Array, rank: int) -> jax.Array:
    return lax.expand_dims(x, range(rank - x.ndim))


def along_axis(boundaries: Any, rank: int, axis: int) -> jax.Array:
    boundaries = jnp.asarray(boundaries)
    if boundaries.ndim == 1:
        return lax.expand_dims(boundaries, [i for i in range(rank) if i != axis])
    return with_rank(boundaries, rank)


def like_a_step(init: Any, rank: int, form: ScanForm) -> jax.Array:
    """`init` in the primitive's form."""
    init = jnp.asarray(init)
    are_integers = all(jnp.issubdtype(kind, jnp.integer) for kind in (init.dtype, form.dtype))
    if are_integers and is_weak(init) and form.op in ("min", "max"):
        # A traced Python int may not fit. Sums wrap in any case, but an order must not.
        own, limits = jnp.iinfo(init.dtype), jnp.iinfo(form.dtype)
        init = jnp.clip(init, max(own.min, limits.min), min(own.max, limits.max))
    init = (cast if init.dtype == form.dtype else precise)(init, form.dtype)
    return lax.expand_dims(with_rank(init, rank - 1), [form.axis])


def along_shards(form: ScanForm, x: jax.Array, axis_name: Hashable | None) -> ScanForm:
    """`form`, with the named axes that split its scanned one."""
    if axis_name is None or lax.axis_size(axis_name) == 1:
        return form
    if any(map(jax.export.is_symbolic_dim, x.shape)):  # JAX would crash as it runs
        raise ValueError(
            "JAX cannot export a scan along a sharded axis with symbolic sizes; fix the sizes"
        )
    return dataclasses.replace(form, shards=meshes.names_of(axis_name))


def bind_checked(
    x: jax.Array,
    gate: jax.Array | None,
    boundaries: Sequence[Any],
    init: Any,
    form: ScanForm,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """Scans `x`, which like `gate` is already in the primitive's form."""
    boundaries = [along_axis(boundary, x.ndim, form.axis) for boundary in boundaries]
    operands = ScanOperands(
        x, gate, None, None if init is None else like_a_step(init, x.ndim, form)
    )
    arrays, count = [*operands.present(), *boundaries], len(operands.names())
    axes = [form.axis] * len(arrays)
    if not (names := meshes.splitting_axes(arrays, axes)):
        return show_nans(_bind_local(operands, boundaries, form, axis_name))

    def of_shard(arrays: list[jax.Array]) -> jax.Array:
        own = ScanOperands.named(operands.names(), arrays[:count])
        return _bind_local(own, arrays[count:], form, meshes.within(axis_name, names))

    return show_nans(meshes.on_each_shard(of_shard, arrays, form.axis))


def _bind_local(
    operands: ScanOperands, boundaries: list[jax.Array], form: ScanForm, axis_name: Hashable | None
) -> jax.Array:
    x, gate, *_ = operands
    form = along_shards(form, x, axis_name)
    if form.shards and gate is not None:
        operands = operands._replace(gate=along_all_steps(gate, x, form.axis))
    if len(boundaries) > 1 or (boundaries and form.shards):
        boundaries, form = (
            [segment_starts_of_all(x, boundaries, form)],
            dataclasses.replace(form, boundary_kind="starts"),
        )
    return bind_scan(operands._replace(boundaries=boundaries[0] if boundaries else None), form)
