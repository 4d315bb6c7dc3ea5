"""Drop-ins for the cumulative functions of jax.numpy and jax.lax."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_scan._api.checks import check_array, check_axis, check_dtype, check_flag
from jax_scan._api.dispatch import dispatched
from jax_scan._api.scan_arguments import check_operator
from jax_scan._api.scan_call import ScanCall
from jax_scan._operators import NAMED
from jax_scan._primitives.fusion.fused import fused_in_view
from jax_scan._shared.arrays import castable


@dispatched("a")
def cumsum(
    a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
) -> jax.Array:
    """A drop-in for `jax.numpy.cumsum`.

    As there, `axis=None` flattens, bool sums in the default integer type, and narrow integers wrap.
    """
    return _as_numpy("cumsum", "add", a, axis, dtype, out)


@dispatched("a")
def cumprod(
    a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
) -> jax.Array:
    """A drop-in for `jax.numpy.cumprod`. Its gradient is right at zeros."""
    return _as_numpy("cumprod", "mul", a, axis, dtype, out)


@dispatched("x")
def cumulative_sum(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> jax.Array:
    """A drop-in for `jax.numpy.cumulative_sum`, which unlike `cumsum` widens narrow integers."""
    x = check_array("cumulative_sum", "x", x)
    if dtype is None and jnp.issubdtype(own := jnp.result_type(x), jnp.integer):
        widest = jax.dtypes.canonicalize_dtype(
            np.uint64 if jnp.issubdtype(own, jnp.unsignedinteger) else np.int64
        )
        dtype = widest if own.itemsize < widest.itemsize else None
    return _as_array_api("cumulative_sum", "add", x, axis, dtype, include_initial)


@dispatched("x")
def cumulative_prod(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> jax.Array:
    """A drop-in for `jax.numpy.cumulative_prod`."""
    x = check_array("cumulative_prod", "x", x)
    return _as_array_api("cumulative_prod", "mul", x, axis, dtype, include_initial)


@dispatched("operand")
def cummax(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> jax.Array:
    """A drop-in for `jax.lax.cummax`. Of tied elements, the latest takes the whole derivative."""
    return _as_lax("cummax", "max", operand, axis, reverse)


@dispatched("operand")
def cummin(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> jax.Array:
    """A drop-in for `jax.lax.cummin`. Of tied elements, the latest takes the whole derivative."""
    return _as_lax("cummin", "min", operand, axis, reverse)


@dispatched("operand")
def cumlogsumexp(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> jax.Array:
    """A drop-in for `jax.lax.cumlogsumexp`. Integers give the default float type."""
    return _as_lax("cumlogsumexp", "logaddexp", operand, axis, reverse)


@dispatched("operand")
def lax_cumsum(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> jax.Array:
    """A drop-in for `jax.lax.cumsum`."""
    return _as_lax("lax.cumsum", "add", operand, axis, reverse)


@dispatched("operand")
def lax_cumprod(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> jax.Array:
    """A drop-in for `jax.lax.cumprod`."""
    return _as_lax("lax.cumprod", "mul", operand, axis, reverse)


def _as_numpy(function: str, op: str, a: Any, axis: Any, dtype: Any, out: Any) -> jax.Array:
    a = check_array(function, "a", a)
    if out is not None:
        raise NotImplementedError(f"{function}: JAX arrays are immutable, so omit the argument out")
    if dtype is not None:
        dtype = check_dtype(function, dtype)
    elif (dtype := jnp.result_type(a)) == np.bool_:
        dtype = jax.dtypes.canonicalize_dtype(int)
    if axis is None or jnp.ndim(a) == 0:
        a, axis = jnp.ravel(a), 0 if axis is None else axis
    axis = check_axis(function, axis, jnp.shape(a))
    return ScanCall(check_operator(function, op, dtype), [a], (axis,), (dtype,), castable).run()[0]


def _as_array_api(
    function: str, op: str, x: Any, axis: Any, dtype: Any, include_initial: Any
) -> jax.Array:
    shape = jnp.shape(x)
    if axis is None and len(shape) > 1:
        raise ValueError(f"{function}: x has shape {shape}; pass an axis for more than 1 dimension")
    axis = check_axis(function, 0 if axis is None else axis, shape)
    scan = functools.partial(_as_numpy, function, op, x, axis, dtype, None)

    def padded() -> list[jax.Array]:
        y = scan()
        edges = [(int(i == axis), 0, 0) for i in range(y.ndim)]
        return [lax.pad(y, np.array(NAMED[op].identity(y.dtype), y.dtype), edges)]

    is_padded = check_flag(function, "include_initial", include_initial)
    return fused_in_view(padded)[0] if is_padded else scan()


def _as_lax(function: str, op: str, operand: Any, axis: Any, reverse: Any) -> jax.Array:
    operand = check_array(function, "operand", operand)
    dtype = jnp.result_type(operand)
    if dtype == np.bool_ and op not in ("min", "max"):
        raise TypeError(f"{function}: operand has dtype bool; cast it to a number first")
    if op == "logaddexp" and jnp.issubdtype(dtype, jnp.integer):
        dtype = jax.dtypes.canonicalize_dtype(float)
        operand = lax.convert_element_type(operand, dtype)
    axis = check_axis(function, axis, jnp.shape(operand))
    reverse = check_flag(function, "reverse", reverse)
    # The operand is not converted, so that as in lax a weak type stays weak.
    op = check_operator(function, op, dtype)
    return ScanCall(op, [operand], (axis,), (dtype,), reverse=reverse).run()[0]
