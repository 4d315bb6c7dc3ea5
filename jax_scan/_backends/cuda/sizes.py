"""The [outer, n, inner] view of an array, as the planner expects it and as the launch finds it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_scan._backends.cuda.program import Value, constant, dimension

# A symbolic size is tuned for as if it were this.
_GUESSED_LENGTH, _GUESSED_BATCH = 1 << 24, 64


def ceil_div(size: Any, unit: int) -> Any:
    """Works on integers, on JAX's symbolic sizes and on launch values."""
    return (size + (unit - 1)) // unit


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def floor_power_of_two(size: int) -> int:
    return 1 << (max(size, 1).bit_length() - 1)


def ceil_power_of_two(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()


class Expected(NamedTuple):
    """Sizes to tune for. A plan may rely on `n` if it is exact, and on an `inner` of 1."""

    outer: int
    n: int
    inner: int
    exact_n: bool = True

    @classmethod
    def of(cls, shape: Sequence[Any], axis: int) -> "Expected":
        symbolic = jax.export.is_symbolic_dim
        sizes = [_GUESSED_BATCH if symbolic(size) else size for size in shape]
        exact = not symbolic(shape[axis])
        n = shape[axis] if exact else _GUESSED_LENGTH
        return cls(math.prod(sizes[:axis]), n, math.prod(sizes[axis + 1 :]), exact)


class Actual(NamedTuple):
    """Sizes at launch, read from the first operand. The call presents its working axis last."""

    outer: Value
    n: Value
    inner: Value

    @classmethod
    def of(cls, rank: int, axis: int) -> "Actual":
        def product(axes: range) -> Value:
            return math.prod((dimension(0, i) for i in axes), start=constant(1))

        return cls(product(range(axis)), dimension(0, rank - 1), product(range(axis, rank - 1)))
