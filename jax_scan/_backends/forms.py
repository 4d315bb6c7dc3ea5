"""The strict forms in which the primitives hand their work to a back end."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

# The operator of h[i] = gate[i] * h[i - 1] + x[i], which the derivatives of scans solve.
AFFINE = "affine"


class ScanOperands(NamedTuple):
    """A scan's arrays, or something about each of them. None marks an absent one."""

    x: Any
    gate: Any = None  # x's shape and dtype; only for AFFINE
    keys: Any = None  # x's shape
    init: Any = None  # a scalar, or x's shape with a scanned axis of 1; the result's dtype

    def present(self) -> list[Any]:
        return [operand for operand in self if operand is not None]


@dataclasses.dataclass(frozen=True)
class ScanForm:
    """Everything about a scan but its arrays."""

    op: str  # a named operator, or AFFINE
    axis: int
    dtype: np.dtype  # of the result; see `fuses_cast`
    exclusive: bool = False  # needs an init
    reverse: bool = False
    operands: tuple[str, ...] = ("x",)  # the fields of ScanOperands that are present

    def unpack(self, flat: Sequence[Any]) -> ScanOperands:
        return ScanOperands(**dict(zip(self.operands, flat, strict=True)))


def fuses_cast(source: np.dtype, target: np.dtype) -> bool:
    """Whether a scan may convert its input itself: C++ and XLA agree, and tangents stay real."""
    if source == target:
        return True
    if source.kind in "biu":
        return target.kind in "biu" or target.name in ("float32", "float64")
    return source.name in ("float16", "bfloat16", "float32") and target.name in (
        "float32",
        "float64",
    )


@dataclasses.dataclass(frozen=True)
class SortForm:
    """Everything about a stable sort but its arrays.

    The operands are the keys, then any payloads of the same shape. The results are those that
    `moved` lists, in sorted order, then the indices if `index_dtype` asks for them.
    """

    axis: int
    # "flipped" is the ascending result backwards, so its ties are reversed.
    order: Literal["ascending", "descending", "flipped"]
    index_dtype: np.dtype | None = None
    keep_keys: bool = False

    def moved(self, operands: Sequence[Any]) -> list[Any]:
        return list(operands[0 if self.keep_keys else 1 :])
