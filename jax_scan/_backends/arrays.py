"""Array operations shared by the back ends and the derivative rules."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_scan._backends.forms import ScanForm, SortForm, fuses_cast
from jax_scan._operators.dtypes import accumulator, is_native


def cast(x: Any, dtype: np.dtype) -> jax.Array:
    """`x` as `dtype`, and no longer weakly typed."""
    x = jnp.asarray(x)
    if dtype == np.bool_ and x.dtype != np.bool_:
        return x != 0
    return lax.convert_element_type(x, dtype)


def castable(x: Any, dtype: np.dtype) -> jax.Array:
    """`x` as `dtype`, unless the scan can convert it while reading."""
    x = jnp.asarray(x)
    return cast(x, x.dtype if fuses_cast(x.dtype, dtype) else dtype)


def broadcast_like(value: Any, like: jax.Array) -> jax.Array:
    """Broadcasts `value` to `like`'s shape, sharded as `like` is."""
    sharding = jax.typeof(like).sharding
    explicit = any(axis is not None for axis in sharding.spec)
    return jnp.broadcast_to(value, like.shape, out_sharding=sharding if explicit else None)


def unshard(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """On an explicit mesh, gathers `x` along those axes."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec[axis] for axis in axes):
        return x
    spec = jax.P(*(None if axis in axes else own for axis, own in enumerate(sharding.spec)))
    return jax.sharding.reshard(x, sharding.update(spec=spec))


def with_batch_of(full: jax.Array, x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Broadcasts `x` along those of `axes` that `full` has, sharded as it is."""
    shape = [full.shape[i] if i in axes else n for i, n in enumerate(x.shape)]
    if tuple(shape) == x.shape:
        return x
    sharding = jax.typeof(full).sharding
    spec = jax.P(*(own if i in axes else None for i, own in enumerate(sharding.spec)))
    return jnp.broadcast_to(
        x, shape, out_sharding=sharding.update(spec=spec) if any(spec) else None
    )


def filled(value: Any, dtype: np.dtype, rank: int) -> jax.Array:
    """A scalar in the form of a scan's operand."""
    return jnp.full((1,) * rank, np.array(value).astype(dtype))


def delay(x: jax.Array, form: ScanForm, fill: Any = 0) -> jax.Array:
    """Each element's predecessor in the direction of travel, or `fill` for the first.

    An operand that is broadcast along the axis comes back as it is: right for all but the first.
    """
    if x.shape[form.axis] in (0, 1):
        return x
    edge = jnp.full_like(lax.slice_in_dim(x, 0, 1, axis=form.axis), fill)
    return shift_in(edge, x, form.axis, form.reverse)


def shift_in(edge: jax.Array, x: jax.Array, axis: int, reverse: bool) -> jax.Array:
    """The step `edge`, and then all but the last of `x`, in the direction of travel."""
    # Not lax.pad with a negative edge, some fusions of which fault on the GPU in JAX 0.11.2.
    rest = lax.slice_in_dim(x, int(reverse), x.shape[axis] - 1 + reverse, axis=axis)
    return lax.concatenate([rest, edge] if reverse else [edge, rest], axis)


def previous(y: jax.Array, init: jax.Array | None, starts: jax.Array, form: ScanForm) -> jax.Array:
    """What each step of the scan `y` started from: at the start of a run, `init` or else zero."""
    return jnp.where(starts, 0 if init is None else init, delay(y, form))


def heads(x: jax.Array, marks: jax.Array | None, form: ScanForm) -> jax.Array:
    """Where a scan of `x` starts afresh. The result broadcasts against `x`."""
    line = tuple(size if i == form.axis else 1 for i, size in enumerate(x.shape))
    first = delay(jnp.zeros(line, bool), form, True) | (line[form.axis] == 1)
    if marks is None:
        return first
    if form.cuts == "keys":
        return first | (marks != delay(marks, form))
    return first | (marks if form.cuts == "starts" else delay(marks, form))


def index_dtype(n: Any) -> np.dtype:
    """The narrowest usual type that indexes `n` items, a size that may be symbolic."""
    if jax.export.is_symbolic_dim(n):
        return jax.dtypes.canonicalize_dtype(np.int64)
    if n <= 2**31:
        return np.dtype(np.int32)
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(
            f"indexing an axis of {n} items needs 64-bit integers; turn on x64 with "
            "jax.config.update('jax_enable_x64', True)"
        )
    return np.dtype(np.int64)


def _bits(x: jax.Array) -> jax.Array:
    return x.view(np.dtype(f"u{x.dtype.itemsize}"))


def is_nonzero(x: jax.Array) -> jax.Array:
    """As `x != 0`, which on some platforms takes a subnormal number for zero."""
    if jnp.iscomplexobj(x):
        return is_nonzero(x.real) | is_nonzero(x.imag)
    is_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1
    return _bits(x) << 1 != 0 if is_float else x.astype(bool)


def total_order(x: jax.Array) -> jax.Array:
    """Unsigned integers that order as top-k orders `x`."""
    name = x.dtype.name
    if not is_native(x.dtype) and not name.startswith("float8"):  # under a byte, and without NaNs
        x = x.astype(accumulator(x.dtype))
    bits = _bits(x)
    sign = bits.dtype.type(1 << 8 * x.dtype.itemsize - 1)
    if jnp.issubdtype(x.dtype, jnp.floating) and not name.endswith("fnu"):  # those have no sign
        below = -bits & ~sign if name.endswith("fnuz") else ~bits  # their NaN is -0, and least
        return jnp.where(bits >= sign, below, bits | sign)
    return bits ^ sign if x.dtype.kind == "i" else bits


def permute(x: jax.Array, indices: jax.Array, axis: int, *, unique: bool = True) -> jax.Array:
    """Takes items of each row of `x` along `axis`. Axes past those of `indices` follow."""
    batch = tuple(i for i in range(indices.ndim) if i != axis)
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(indices.ndim, x.ndim)),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        operand_batching_dims=batch,
        start_indices_batching_dims=batch,
    )
    if x.size == 0:
        return lax.slice_in_dim(x, 0, indices.shape[axis], axis=axis)
    sizes = (1,) * indices.ndim + x.shape[indices.ndim :]
    return lax.gather(
        x, indices[..., None], numbers, sizes, unique_indices=unique, mode="promise_in_bounds"
    )


def in_order(
    operands: Sequence[jax.Array],
    form: SortForm,
    order: jax.Array,
    done: dict[int, jax.Array] | None = None,
) -> list[jax.Array]:
    """A sort's results, from its indices and from the operands that a kernel has already moved."""
    results = [
        done[i] if done and i in done else permute(operands[i], order, form.axis)
        for i in form.moved(range(len(operands)))
    ]
    return results if form.index_dtype is None else [*results, order.astype(form.index_dtype)]
