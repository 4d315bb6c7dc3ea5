"""Argument checks. Each error names the function, the argument, its value and the remedy."""

import functools
import operator
import reprlib
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

ARRAYS = (jax.Array, np.ndarray)
PYTHON_SCALARS = (bool, int, float, complex)


def check_array(function: str, name: str, value: Any, *, numeric: bool = True) -> Any:
    """Returns `value` as something that `jax.jit` takes as one array."""
    if not isinstance(value, jax.Array) and hasattr(value, "__jax_array__"):
        value = value.__jax_array__()
    if not isinstance(value, (*ARRAYS, np.generic, *PYTHON_SCALARS)):
        raise TypeError(
            f"{function}: {name} must be an array or a scalar, but got the {type(value).__name__} "
            f"{reprlib.repr(value)}; convert it with jnp.asarray"
        )
    if numeric and hasattr(value, "dtype") and not _is_numeric(value.dtype):
        raise TypeError(
            f"{function}: {name} has dtype {value.dtype}; pass booleans or numbers instead"
        )
    if would_wrap(value):
        raise ValueError(
            f"{function}: {name} holds integers that do not fit in 32 bits; turn on x64 with "
            "jax.config.update('jax_enable_x64', True)"
        )
    return value


def as_jax_array(x: Any) -> jax.Array:
    """Copies a NumPy array, so that changing it later changes no result."""
    return x if isinstance(x, jax.Array) else jnp.array(x)


def would_wrap(x: Any) -> bool:
    """Whether `x` holds 64-bit NumPy integers that JAX would wrap, as it cuts them to 32 bits."""
    if not isinstance(x, (np.ndarray, np.integer)) or x.dtype.kind not in "iu" or x.itemsize < 8:
        return False
    narrow = jax.dtypes.canonicalize_dtype(x.dtype)
    return narrow != x.dtype and bool(np.count_nonzero(x.astype(narrow) != x))


def is_weak(x: Any) -> bool:
    """Whether `x` is a Python number, or an array that stands for one."""
    return type(x) in PYTHON_SCALARS or (isinstance(x, jax.Array) and jax.typeof(x).weak_type)


def _is_numeric(dtype: Any) -> bool:
    return dtype == np.bool_ or jnp.issubdtype(dtype, jnp.number)


def check_callable(function: str, name: str, value: Any, remedy: str) -> None:
    if not callable(value):
        raise TypeError(f"{function}: {name}={value!r} is not callable; pass {remedy}")


def check_integer(function: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"{function}: {name}={value!r} is not an integer; pass a Python int, which under jit "
            "means a static argument"
        ) from None


def check_axis(function: str, axis: Any, shape: tuple[Any, ...]) -> int:
    """Returns `axis` counted from the front."""
    axis, rank = check_integer(function, "axis", axis), len(shape)
    if not -rank <= axis < rank:
        remedy = f"pass an axis from {-rank} to {rank - 1}" if rank else "give the array an axis"
        raise ValueError(f"{function}: axis={axis} is out of range for shape {shape}; {remedy}")
    return axis % rank


def check_flag(function: str, name: str, value: Any) -> bool:
    if value is not None and not isinstance(value, (int, np.bool_, np.integer)):
        raise TypeError(
            f"{function}: {name}={reprlib.repr(value)} is not a bool; pass True or False, which "
            "under jit means a static argument"
        )
    return bool(value)


def check_dtype(function: str, dtype: Any) -> np.dtype:
    """Returns the type that JAX would use for `dtype`, with JAX's warning if that is narrower."""
    try:
        asked = jnp.dtype(dtype)
    except TypeError:
        asked = None
    if asked is None or not _is_numeric(asked):
        raise TypeError(
            f"{function}: dtype={dtype!r} is not a boolean or numeric type; pass one such as "
            "jnp.float32"
        )
    available = jax.dtypes.canonicalize_dtype(asked)
    if available != asked and not any(dtype is kind for kind in PYTHON_SCALARS):
        warnings.warn(
            f"{function}: dtype={asked} is not available, and will be truncated to {available}; "
            "turn on jax_enable_x64 to use it",
            stacklevel=3,
        )
    return available


def broadcasts_to(shape: tuple[Any, ...], target: tuple[Any, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def not_to_be_confused_with(is_mistake: Callable[..., bool], message: str) -> Callable[[F], F]:
    """Raises a TypeError for arguments that are meant for another function of the same name."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if is_mistake(*args, **kwargs):
                raise TypeError(message)
            return function(*args, **kwargs)

        return cast(F, checked)

    return decorate
