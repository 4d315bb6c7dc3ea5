"""JAX's default random number generator, as flat equations.

A key is held as one 64-bit word, whose upper half is the key's first, so that it is rearranged like
any other number. Everything that a key makes is the hash of that word and a counter.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_scan._operators.ir import Unsupported

_WORD, _HALF = np.dtype(np.uint64), np.dtype(np.uint32)


def held_as(dtype: Any) -> np.dtype:
    """Returns the type of a flat value, from its type in JAX."""
    if isinstance(dtype, np.dtype):
        return dtype
    if str(dtype) != "key<fry>":
        raise Unsupported(f"it has values of type {dtype}")
    return _WORD


def _number(flattener: Any, value: int) -> Any:
    return flattener.constant(value, jax.ShapeDtypeStruct((), _WORD))


def _convert(flattener: Any, x: Any, dtype: np.dtype) -> Any:
    return flattener.add("convert_element_type", [x], x.shape, dtype)


def _upper(flattener: Any, word: Any) -> Any:
    return flattener.add("shift_right_logical", [word, _number(flattener, 32)], word.shape)


def _hash_positions(flattener: Any, aval: Any, key: Any) -> Any:
    """Hashes each key with every position, in row-major order, on the result's further axes."""
    if not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined, unused-ignore]
        raise Unsupported("it draws random numbers with jax_threefry_partitionable turned off")
    shape, rank = aval.shape, len(key.shape)
    if any(map(jax.export.is_symbolic_dim, shape[rank + 1 :])):
        raise Unsupported("it draws random numbers with a symbolic size after their first axis")
    position = _number(flattener, 0)
    for axis in range(rank, len(shape)):
        index = flattener.add("iota", [], shape, _WORD, dimension=axis)
        stride = _number(flattener, math.prod(shape[axis + 1 :]))
        offset = flattener.add("mul", [index, stride], shape)
        position = flattener.add("add", [position, offset], shape)
    key = flattener.add("broadcast_in_dim", [key], shape, broadcast_dimensions=tuple(range(rank)))
    return flattener.add("threefry", [key, position], shape)


def _bits(flattener: Any, aval: Any, key: Any) -> Any:
    word = _hash_positions(flattener, aval, key)
    if aval.dtype != _WORD:
        word = flattener.add("xor", [_upper(flattener, word), word], word.shape)
    return _convert(flattener, word, aval.dtype)


def _seed(flattener: Any, _: Any, seed: Any) -> Any:
    bits = seed if seed.dtype.itemsize == 8 else _convert(flattener, seed, _HALF)
    return _convert(flattener, bits, _WORD)


def _fold_in(flattener: Any, aval: Any, key: Any, data: Any) -> Any:
    return flattener.add("threefry", [key, _seed(flattener, aval, data)], aval.shape)


def _wrap(flattener: Any, aval: Any, halves: Any) -> Any:
    upper, lower = (_convert(flattener, x, _WORD) for x in flattener.unstack(halves, aval.ndim))
    upper = flattener.add("shift_left", [upper, _number(flattener, 32)], aval.shape)
    return flattener.add("or", [upper, lower], aval.shape)


def _unwrap(flattener: Any, _: Any, key: Any) -> Any:
    halves = [_convert(flattener, x, _HALF) for x in (_upper(flattener, key), key)]
    return flattener.stack(halves, len(key.shape))


# Each takes flatten.py's Flattener, the result's type and the operands.
RULES: dict[str, Callable[..., Any]] = {
    "random_bits": _bits,
    "random_split": _hash_positions,
    "random_fold_in": _fold_in,
    "random_seed": _seed,
    "random_wrap": _wrap,
    "random_unwrap": _unwrap,
    "random_clone": lambda _, aval, key: key,
}
