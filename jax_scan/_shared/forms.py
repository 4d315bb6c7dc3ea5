"""The strict forms in which the primitives hand their work to a back end."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_scan._operators import AFFINE, Traced

Arrays = list[jax.Array]

# In the direction of travel, a segment starts where the keys change, at each true one of the
# starts, or after each true one of the ends.
BoundaryKind = Literal["keys", "starts", "ends"]
_MIRRORED: dict[Any, BoundaryKind] = {"keys": "keys", "starts": "ends", "ends": "starts"}


class ScanOperands(NamedTuple):
    """A scan's arrays, or something about each of them. None marks an absent one.

    All have x's rank. The others may have size 1 on any axis, and then broadcast along it.
    Numbers are cast to the result's type, but for floats that have its accumulator's type.
    """

    x: Any
    gate: Any = None  # only for AFFINE
    boundaries: Any = None
    init: Any = None  # of size 1 on the scanned axis

    def present(self) -> list[Any]:
        return [operand for operand in self if operand is not None]

    def names(self) -> tuple[str, ...]:
        return tuple(name for name, value in self._asdict().items() if value is not None)

    @classmethod
    def named(cls, names: Sequence[str], flat: Sequence[Any]) -> "ScanOperands":
        return cls(**{"x": None, **dict(zip(names, flat, strict=True))})


@dataclasses.dataclass(frozen=True)
class Traversal:
    """The way that a scan travels, whatever its operator."""

    axis: int
    _: dataclasses.KW_ONLY
    reverse: bool = False
    boundary_kind: BoundaryKind | None = None  # given exactly if there are boundaries
    shards: tuple[Hashable, ...] = ()  # the named axes that split the scanned one


@dataclasses.dataclass(frozen=True)
class ScanForm(Traversal):
    """Everything about a builtin scan but its arrays."""

    op: str  # a named operator, or AFFINE
    dtype: np.dtype  # of the result; see `fuses_cast`
    exclusive: bool = False  # needs an init
    operands: tuple[str, ...] = ("x",)  # the fields of ScanOperands that are present
    keeps_zero: bool = False  # as kKeepsZero in cuda/kernels/core/operators.cuh

    @property
    def can_mislead(self) -> bool:
        """Whether grouping the items can overflow or underflow where a serial loop does not."""
        return self.op in ("add", "mul", AFFINE) and jnp.issubdtype(self.dtype, jnp.inexact)

    def unpack(self, flat: Sequence[Any]) -> ScanOperands:
        return ScanOperands.named(self.operands, flat)

    def backward(self) -> "ScanForm":
        """Returns the scan that travels the other way through the same segments."""
        return dataclasses.replace(
            self, reverse=not self.reverse, boundary_kind=_MIRRORED.get(self.boundary_kind)
        )


_FUSED_WIDENINGS = {
    "float16": ("float32", "float64", "complex64", "complex128"),
    "bfloat16": ("float32", "float64", "complex64", "complex128"),
    "float32": ("float64", "complex64", "complex128"),
    "float64": ("complex128",),
}


def fuses_cast(source: np.dtype, target: np.dtype) -> bool:
    """Whether a scan may convert its x or gate itself, because C++ and XLA agree on how."""
    if source.kind in "biu":
        return target.kind in "biu" or target.name in ("float32", "float64")
    return source == target or target.name in _FUSED_WIDENINGS.get(source.name, ())


@dataclasses.dataclass(frozen=True)
class SortForm:
    """Everything about a stable sort but its arrays.

    The operands are the keys, then any payloads of the same shape. The results are those that
    `moved` lists, in sorted order, then the indices if `index_dtype` asks for them.
    """

    axis: int
    descending: tuple[bool, ...] = (False,)  # for each key, the most significant first
    index_dtype: np.dtype | None = None
    kept_keys: tuple[int, ...] = ()  # the keys that have a result
    flipped: bool = False  # the results come backwards, so their ties are reversed

    @property
    def key_count(self) -> int:
        return len(self.descending)

    def moved(self, operands: Sequence[Any]) -> list[Any]:
        return [*(operands[i] for i in self.kept_keys), *operands[self.key_count :]]


@dataclasses.dataclass(frozen=True)
class FunctionScanForm:
    """Everything about an inclusive scan with a user's operator, but that and the arrays.

    The operands are the leaves, then the arrays that the operator closes over. The operator takes
    one step of each leaf, as an axis of size 1.
    """

    axes: tuple[int, ...]  # of each leaf
    reverse: bool
    wanted: tuple[int, ...]  # the leaves that have a result
    is_differentiated: bool = False  # a backward pass may want the nodes of its tree


class LoopOperands(NamedTuple):
    """A loop's operands, or something about each. The body takes one step of all but the first."""

    saves: list[Any]  # of the replayed carries, which they only help to recompute
    replayed: list[Any]
    carry: list[Any]
    xs: list[Any]
    captured: list[Any]

    def flat(self) -> list[Any]:
        return [x for group in self for x in group]

    def arguments(self) -> list[Any]:
        return self.flat()[len(self.saves) :]


@dataclasses.dataclass(frozen=True)
class LoopForm:
    """Everything about a `lax.scan` but its body and its arrays.

    The body returns the next replayed carries, the next carry and the ys. The loop returns the last
    carry, the stacked ys, and the `saved` carries as they were before each span of `every` steps.
    A backward pass has `replayed` carries: those of the forward pass, which travel the other way.
    """

    length: Any
    carries: int
    xs: int
    reverse: bool = False
    unroll: int = 1  # only for JAX's own loop
    is_simple: bool = False  # see jax_scan/_primitives/loop/simplify.py
    every: int = 0
    saved: tuple[int, ...] = ()
    replayed: int = 0
    is_backward: bool = False
    # The operands' types and the parameters of its likely backward pass, for compiling that ahead.
    backward: Any = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def spans(self) -> Any:
        return (self.length + self.every - 1) // self.every

    def unpack(self, flat: Sequence[Any]) -> LoopOperands:
        ends = itertools.accumulate([0, self.replayed, self.replayed, self.carries, self.xs])
        return LoopOperands(*(list(flat[a:b]) for a, b in itertools.pairwise([*ends, None])))

    def parts(self, results: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Returns the loop's last carry, its ys and its saves."""
        end = len(results) - len(self.saved)
        return list(results[: self.carries]), list(results[self.carries : end]), list(results[end:])


@dataclasses.dataclass(frozen=True)
class CompactForm:
    """Everything about listing the nonzero items of an array's last axes, but the array.

    There is a result for each of those axes, or one whose last axis holds them all.
    """

    size: Any  # of each list
    fills: tuple[int, ...]  # what pads the list, for each axis
    dtype: np.dtype
    stacked: bool = False

    @property
    def axes(self) -> int:
        return len(self.fills)

    def result_shapes(self, shape: Sequence[Any]) -> list[tuple[Any, ...]]:
        listed = (*shape[: -self.axes], self.size)
        return [(*listed, self.axes)] if self.stacked else [listed] * self.axes

    def arranged(self, lists: list[jax.Array]) -> list[jax.Array]:
        """Returns the results, from a list for each axis."""
        return [jnp.stack(lists, -1)] if self.stacked else lists


@dataclasses.dataclass(frozen=True)
class SearchForm:
    """Everything about a search but its arrays.

    Those have one dtype. Tables are sorted along their last axis, and the queries start with the
    tables' other axes.
    """

    right: bool  # keys that equal a query count as preceding it
    dtype: np.dtype  # of the result


@dataclasses.dataclass(frozen=True)
class KthForm:
    """Everything about finding the items of given ranks in each row, but the arrays.

    The rows are real, of a type that the kernels have, and in the sorts' order. Unless there is one
    `rank` for all, a second operand has each row's targets along `axis`, as the results do. With
    `by_mass` a target is a share p, and finds the least logit of that nucleus.
    """

    axis: int
    rank: int | None = None
    pairs: bool = False  # a second result has the item of the next rank, or else the last again
    spreads_nan: bool = False  # a row with a NaN gives only NaNs
    by_mass: bool = False
    # Only along a sharded axis: further results have each item's position, or -1 for a spread NaN.
    locates: bool = False

    def result_shape(self, x: Any, *targets: Any) -> tuple[Any, ...]:
        count = targets[0].shape[self.axis] if targets else 1
        return (*x.shape[: self.axis], count, *x.shape[self.axis + 1 :])


@dataclasses.dataclass(frozen=True)
class SegmentForm:
    """Everything about a reduction of the items that share an id, but the arrays.

    The ids have the data's first axes. Their last is the reduced one, and the result has
    `segments` in its place. An id that is out of range belongs to no segment.
    """

    op: str  # a named operator
    segments: Any
    # These two are only hints. If one is false of the ids, the result may not be repeatable.
    is_sorted: bool = False
    is_unique: bool = False
    shards: tuple[Hashable, ...] = ()  # the mesh axes that split the segments, but then not the ids

    def result_shape(self, data: Any, ids: Any) -> tuple[Any, ...]:
        return (*ids.shape[:-1], self.segments, *data.shape[ids.ndim :])

    def rounds(self, dtype: np.dtype) -> bool:
        """Whether the result depends on the order of the items."""
        is_inexact = jnp.issubdtype(dtype, jnp.inexact)
        return is_inexact and self.op in ("add", "mul") and not self.is_unique


def split_captured(flat: Sequence[Any], function: Traced | None) -> tuple[list[Any], list[Any]]:
    """Parts a primitive's own operands from those that its operator or comparator captures."""
    captured = len(function.jaxpr.in_avals) - function.analysis.signature.arity if function else 0
    return list(flat[: len(flat) - captured]), list(flat[len(flat) - captured :])
