"""One kernel's share of a scan with a user's operator."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax_scan._backends.cuda.scan.job import Operand
from jax_scan._operators.analysis import Array
from jax_scan._operators.ir import Scalar
from jax_scan._shared.fields import FieldView


@dataclasses.dataclass(frozen=True)
class FunctionScanJob:
    """The call's operands are the state's leaves, then the captured arrays. Each has the same rank.

    The first `written` leaves have every lane, and a result.
    """

    arrays: list[Array]
    views: list[FieldView]
    results: dict[int, tuple[Scalar, ...]]  # of each leaf, by its number in the operator
    captured: list[int]  # their numbers in the operator
    written: int
    reverse: bool
    is_marked_heavy: bool
    is_recurrence: bool  # the leaves are a recurrence and then its gates, of one inexact type
    # The tree may compute each leaf from `sources`, which are then operands in the leaves' place.
    loads: Sequence[Scalar] = ()
    sources: Mapping[Operand, FieldView] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def leaves(self) -> list[Array]:
        return self.arrays[: len(self.results)]

    @property
    def words(self) -> int:
        return sum(leaf.words for leaf in self.leaves)

    @property
    def rows(self) -> tuple[Any, ...]:
        return self.views[0].shape[:-2]

    @property
    def n(self) -> Any:
        return self.views[0].shape[-2]

    @property
    def fields(self) -> list[Scalar]:
        return [field for leaf in self.results.values() for field in leaf]
