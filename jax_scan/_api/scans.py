"""The public scans."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_scan._api.checks import (
    PYTHON_SCALARS,
    broadcasts_to,
    check_array,
    check_axis,
    check_dtype,
    check_flag,
)
from jax_scan._backends.arrays import broadcast_like
from jax_scan._backends.forms import ScanForm, ScanOperands, fuses_cast
from jax_scan._operators import NAMED
from jax_scan._primitives import bind_scan


def scan(
    x: ArrayLike,
    op: str = "add",
    *,
    axis: int = -1,
    init: ArrayLike | None = None,
    exclusive: bool = False,
    reverse: bool = False,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Scans `x` along `axis`: `x0, op(x0, x1), ...`.

    >>> scan(jnp.array([1, 2, 3]), "mul", init=10, exclusive=True)
    Array([10, 10, 20], dtype=int32)

    Args:
        x: The array to scan.
        op: "add", "mul", "min", "max", "logaddexp", "and", "or" or "xor".
        axis: The axis to scan along.
        init: What the scan starts from: a scalar, or an array that broadcasts to `x`'s shape
            without `axis`. It may be traced, and is differentiable.
        exclusive: Leave each element out of its own result, so that the first result is `init`,
            by default the operator's identity.
        reverse: Scan from the end.
        dtype: The result's type, to which `x` and `init` are cast first. The default is
            `jnp.result_type(x, init)`, so "add" on bool is OR. Floats narrower than 32 bits
            accumulate in float32.
    """
    x = check_array("scan", "x", x)
    return _checked_scan("scan", x, None, op, axis, init, exclusive, reverse, dtype)


def scan_by_key(
    keys: ArrayLike,
    values: ArrayLike,
    op: str = "add",
    *,
    axis: int = -1,
    init: ArrayLike | None = None,
    exclusive: bool = False,
    reverse: bool = False,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Like `scan`, but starts afresh, from `init`, at each run of equal adjacent keys.

    >>> scan_by_key(jnp.array([7, 7, 2, 7]), jnp.array([1, 2, 3, 4]))
    Array([1, 3, 3, 4], dtype=int32)

    Keys compare with `==`, so each NaN is a run of its own. They broadcast to the shape of
    `values`, except that 1-D keys lie along `axis`. Nothing crosses from one run to another, in
    values or in gradients.
    """
    name = "scan_by_key"
    keys, values = check_array(name, "keys", keys), check_array(name, "values", values)
    return _checked_scan(name, values, keys, op, axis, init, exclusive, reverse, dtype)


def cumsum(
    a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
) -> jax.Array:
    """A drop-in for `jax.numpy.cumsum`.

    As there, `axis=None` flattens, bool sums in the default integer type, and narrow integers wrap.
    """
    a = check_array("cumsum", "a", a)
    if out is not None:
        raise NotImplementedError("cumsum: JAX arrays are immutable, so omit the argument out")
    if dtype is not None:
        dtype = check_dtype("cumsum", dtype)
    elif (dtype := jnp.result_type(a)) == np.bool_:
        dtype = jax.dtypes.canonicalize_dtype(int)
    if axis is None:
        a, axis = jnp.ravel(a), 0
    axis = check_axis("cumsum", axis, jnp.shape(a))
    return _scan(a, None, None, ScanForm("or" if dtype == np.bool_ else "add", axis, dtype))


def _check_operator(function: str, op: Any, dtype: np.dtype) -> str:
    """Returns the name of the operator to run."""
    if not isinstance(op, str) or op not in NAMED:
        error = ValueError if isinstance(op, str) else TypeError
        raise error(f"{function}: op={op!r} is not an operator; pass one of {list(NAMED)}")
    kinds = NAMED[op].kinds
    if not jnp.isdtype(dtype, kinds):
        raise TypeError(
            f"{function}: op={op!r} needs a {' or '.join(kinds)} type, but the result would be "
            f"{dtype}; cast the input, or pass such a dtype"
        )
    return (NAMED[op].on_bool or op) if dtype == np.bool_ else op


def _check_init(function: str, init: Any, shape: tuple[Any, ...], form: ScanForm) -> Any:
    if isinstance(init, PYTHON_SCALARS) and not isinstance(init, complex):
        try:
            return np.array(init, form.dtype)
        except (OverflowError, ValueError):
            raise ValueError(
                f"{function}: init={init} does not fit in {form.dtype}; pass a wider dtype"
            ) from None
    batch = shape[: form.axis] + shape[form.axis + 1 :]
    if not broadcasts_to(jnp.shape(init), batch):
        raise ValueError(
            f"{function}: init has shape {jnp.shape(init)}; pass a scalar, or an array that "
            f"broadcasts to {batch}, the input's shape without axis {form.axis}"
        )
    return init


def _check_keys(function: str, keys: Any, shape: tuple[Any, ...], axis: int) -> None:
    if not broadcasts_to(jnp.shape(keys), shape[axis : axis + 1] if jnp.ndim(keys) == 1 else shape):
        raise ValueError(
            f"{function}: keys has shape {jnp.shape(keys)}; pass keys that broadcast to the "
            f"values' shape {shape}, or 1-D keys of length {shape[axis]}"
        )


def _checked_scan(
    function: str,
    x: Any,
    keys: Any,
    op: Any,
    axis: Any,
    init: Any,
    exclusive: Any,
    reverse: Any,
    dtype: Any,
) -> jax.Array:
    shape = jnp.shape(x)
    axis = check_axis(function, axis, shape)
    if init is not None:
        init = check_array(function, "init", init)
    if dtype is None:
        dtype = jnp.result_type(x) if init is None else jnp.result_type(x, init)
    dtype = check_dtype(function, dtype)
    form = ScanForm(
        _check_operator(function, op, dtype),
        axis,
        dtype,
        check_flag(function, "exclusive", exclusive),
        check_flag(function, "reverse", reverse),
    )
    if keys is not None:
        _check_keys(function, keys, shape, axis)
    if init is not None:
        init = _check_init(function, init, shape, form)
    elif form.exclusive:
        init = np.array(NAMED[form.op].identity(dtype), dtype)
    return _scan(x, keys, init, form)


def _cast(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return (
        x != 0 if dtype == np.bool_ and x.dtype != np.bool_ else lax.convert_element_type(x, dtype)
    )


@functools.partial(jax.jit, static_argnames="form", inline=True)
def _scan(x: Any, keys: Any, init: Any, form: ScanForm) -> jax.Array:
    """Brings checked arguments into the primitive's form."""
    x = jnp.asarray(x)
    if not fuses_cast(x.dtype, form.dtype):
        x = _cast(x, form.dtype)
    if keys is not None:
        keys = jnp.asarray(keys)
        if keys.ndim == 1:
            keys = lax.expand_dims(keys, [i for i in range(x.ndim) if i != form.axis])
        keys = broadcast_like(keys, x)
    if init is not None:
        init = _cast(jnp.asarray(init), form.dtype)
        if init.ndim > 0:
            init = lax.expand_dims(init, range(x.ndim - 1 - init.ndim))
            init = lax.expand_dims(init, [form.axis])
    return bind_scan(ScanOperands(x, None, keys, init), form)
