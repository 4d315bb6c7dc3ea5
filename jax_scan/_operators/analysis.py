"""What an operator or a comparator does to one lane, as scalar expressions."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_scan._operators import expand
from jax_scan._operators.dtypes import words
from jax_scan._operators.flatten import FlatFunction, Value
from jax_scan._operators.indexing import Captured
from jax_scan._operators.ir import Builder, Scalar, Unsupported, reachable
from jax_scan._operators.lanes import Split, split_axes

_MOST_WORDS, _MOST_ARRAYS = 128, 24  # of one kernel's state; and of its arguments
_MOST_KEY_WORDS = 8
_MOST_CAPTURED_ELEMENTS = 2**31 - 1  # its index is 32 bits


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """A leaf of the state, or a captured array. Its coupled elements are its fields."""

    dtype: np.dtype
    splits: tuple[Split, ...]
    content: np.ndarray | None = None  # of a constant

    @property
    def fields(self) -> int:
        return math.prod(expand.pieces(self.splits))

    @property
    def words(self) -> int:
        return self.fields * words(self.dtype)

    @property
    def lanes(self) -> list[int]:
        return [split.axis_class for split in self.splits if split.grain != 1]


@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    """The function takes the leaves twice, the earlier ones first, and then its traced arrays."""

    leaves: tuple[Array, ...]
    captured: tuple[Array, ...]  # those arrays, then its constants
    inputs: tuple[tuple[tuple[Scalar, ...], ...], ...]  # by side, leaf and field
    results: tuple[tuple[Scalar, ...], ...]  # by leaf and field; a comparator has one
    is_marked_heavy: bool

    def scalars(self, results: Iterable[int]) -> list[Scalar]:
        return reachable(scalar for result in results for scalar in self.results[result])

    def captured_by(self, results: Iterable[int]) -> list[int]:
        return sorted({x.value for x in self.scalars(results) if x.op == "load"})

    def arrays_of(self, captured: Sequence[jax.Array], results: Iterable[int]) -> list[jax.Array]:
        """The values of `captured_by(results)`."""
        every = [*captured, *(array.content for array in self.captured[len(captured) :])]
        return [jnp.asarray(every[i]) for i in self.captured_by(results)]

    @functools.cached_property
    def needs(self) -> list[frozenset[int]]:
        """For each leaf, those that a scan of it has to carry, itself included."""
        needs = [
            frozenset([leaf, *(x.value[1] for x in self.scalars([leaf]) if x.op == "input")])
            for leaf in range(len(self.leaves))
        ]
        while (wider := [own.union(*(needs[i] for i in own)) for own in needs]) != needs:
            needs = wider
        return needs

    def carried(self, leaves: Iterable[int]) -> list[int]:
        return sorted(frozenset().union(*(self.needs[leaf] for leaf in leaves)))

    def groups(self, wanted: Iterable[int]) -> list[list[int]]:
        """Sets of `wanted` for one kernel each: they have the same lanes, and share some state."""
        groups: list[list[int]] = []
        for leaf in wanted:
            joined = [
                group
                for group in groups
                if set(self.leaves[group[0]].lanes) == set(self.leaves[leaf].lanes)
                and self.needs[leaf].intersection(self.carried(group))
            ]
            merged = sorted([leaf, *(member for group in joined for member in group)])
            groups = [*(group for group in groups if group not in joined), merged]
        return groups


def _check_size(leaves: Sequence[Array], captured: int = 0, most: int = _MOST_WORDS) -> None:
    if (size := sum(leaf.words for leaf in leaves)) > most:
        raise Unsupported(f"it couples {4 * size} bytes, and a kernel takes {4 * most}")
    if len(leaves) + captured > _MOST_ARRAYS:
        raise Unsupported(f"it couples over {_MOST_ARRAYS} arrays")


@functools.lru_cache(maxsize=128)
def analyse(flat: FlatFunction, count: int, *, compares: bool) -> Analysis:
    """Of a function of twice `count` leaves. Raises Unsupported if no kernel could run it."""
    expand.check(flat)
    sides = flat.inputs[:count], flat.inputs[count : 2 * count]
    splits = split_axes(flat, zip(*sides, *([] if compares else [flat.outputs]), strict=True))
    leaves = tuple(Array(x.dtype, splits[x]) for x in sides[0])
    for leaf in leaves:  # before spending time on it
        _check_size([leaf])

    builder = Builder()
    inputs = tuple(
        tuple(
            tuple(builder.make("input", x.dtype, value=(side, i, f)) for f in range(x.fields))
            for i, x in enumerate(leaves)
        )
        for side in range(2)
    )
    given: dict[Value, Any] = {
        value: np.array(fields, object).reshape(expand.pieces(splits[value]))
        for value, fields in zip(flat.inputs, inputs[0] + inputs[1], strict=False)
    }
    captured: list[Array] = []
    for value, data in [*((x, None) for x in flat.inputs[2 * count :]), *flat.constants]:
        content = None if data is None else np.frombuffer(data, value.dtype).reshape(value.shape)
        array = Array(value.dtype, splits[value], content)
        if array.fields > _MOST_CAPTURED_ELEMENTS:
            raise Unsupported(f"it indexes an array of {array.fields} elements")
        shape = expand.pieces(array.splits)
        given[value] = Captured(
            builder, len(captured), shape, array.dtype, None if array.lanes else content
        )
        captured.append(array)

    results = tuple(tuple(y.flat) for y in expand.expand(flat, splits, given, builder))
    analysis = Analysis(leaves, tuple(captured), inputs, results, flat.is_heavy)
    if compares:
        _check_size(leaves, len(analysis.captured_by([0])), _MOST_KEY_WORDS)
    for state in [] if compares else map(analysis.carried, analysis.groups(range(count))):
        _check_size([leaves[i] for i in state], len(analysis.captured_by(state)))
    return analysis
