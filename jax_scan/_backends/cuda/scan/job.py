"""What one launch of the scan kernel computes: its outputs, as scalar expressions of one step.

The leaves of those expressions are "input" scalars, whose value is one of the classes here. Every
array has the rank of the job's frame, with size 1 where it is broadcast, and then any fields.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jax_scan._operators.ir import Builder, Scalar, reachable

MOST_SHIFT = 4  # steps, between an array and the frame


class ExactBuilder(Builder):
    """Rounds each float product and sum, so that every copy of an expression has the same bits.

    A quotient or a function may end in a product, which the compiler would fuse with a plain sum.
    """

    def make(self, op: str, dtype: np.dtype, *args: Scalar, value: Any = None) -> Scalar:
        if dtype.kind in "fV":  # NumPy gives bfloat16 the kind V
            args = (args[0], -args[1]) if op == "sub" else args
            op = {"mul": "product", "add": "sum", "sub": "sum"}.get(op, op)
        return super().make(op, dtype, *args, value=value)

    def leaf(self, dtype: Any, value: Any) -> Scalar:
        return self.make("input", np.dtype(dtype), value=value)


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """An array in memory. It may have up to MOST_SHIFT more or fewer steps than the frame."""

    dtype: np.dtype
    shape: tuple[Any, ...]
    fields: int = 1


@dataclasses.dataclass(frozen=True)
class Operator:
    """How a scan combines its items, and what that costs. tile.Footprint explains the sizes."""

    name: str
    spelling: str
    state: int
    carry: int
    is_bare: bool = False
    last: int = 0
    is_last_bare: bool = False
    most_batch: int = 8
    is_function: bool = False
    source: str = ""  # of what `spelling` names


@dataclasses.dataclass(frozen=True, eq=False)
class Scan:
    """Its items, its init and its results have the fields of the operator's state."""

    operator: Operator
    item: tuple[Scalar, ...]
    reverse: bool
    starts: Scalar | None = None
    init: tuple[Scalar, ...] = ()  # the same at every step
    exclusive: bool = False

    @property
    def inputs(self) -> list[Scalar]:
        return [*self.item, *self.init, *filter(None, [self.starts])]


@dataclasses.dataclass(frozen=True, eq=False)
class Total:
    """A reduction of each lane's steps, by a named operator or to the "first" or the "last"."""

    op: str
    item: tuple[Scalar]

    @property
    def inputs(self) -> list[Scalar]:
        return list(self.item)


Fold = Scan | Total


@dataclasses.dataclass(frozen=True)
class Read:
    """An operand's element, or a fold's result, `shift` steps further on in memory."""

    source: Operand | Fold
    field: int = 0
    shift: int = 0


@dataclasses.dataclass(frozen=True)
class Margin:
    """Whether so many steps lie on that side of this one in memory."""

    side: str  # "before" or "after"
    steps: int


POSITION = "position"  # of this step in memory


class Across(NamedTuple):
    """A reduction of the frame's last axis, which is not the scanned one."""

    op: str
    width: int


@dataclasses.dataclass(frozen=True)
class Output:
    """An array that has all of the frame's axes, unless it reduces one."""

    dtype: np.dtype
    fields: tuple[Scalar, ...]
    across: Across | None = None
    total: Total | None = None  # whose result it is


def reads_in(scalars: Iterable[Scalar]) -> list[Read]:
    return [x.value for x in reachable(scalars) if isinstance(x.value, Read)]


@dataclasses.dataclass(frozen=True, eq=False)
class ScanJob:
    shape: tuple[Any, ...]  # of the frame
    axis: int
    outputs: list[Output]
    notes: tuple[str, ...] = ()  # for `explain`

    @functools.cached_property
    def _sources(self) -> dict[Operand | Fold, None]:
        """All that the outputs read. A fold comes after what it reads."""
        found: dict[Operand | Fold, None] = {}

        def visit(scalars: Iterable[Scalar]) -> None:
            for source in (read.source for read in reads_in(scalars)):
                if source not in found:
                    visit(() if isinstance(source, Operand) else source.inputs)
                    found[source] = None

        visit(x for output in self.outputs for x in output.fields)
        return found

    @property
    def operands(self) -> list[Operand]:
        return [source for source in self._sources if isinstance(source, Operand)]

    @property
    def folds(self) -> list[Fold]:
        return [source for source in self._sources if not isinstance(source, Operand)]

    @property
    def scans(self) -> list[Scan]:
        return [source for source in self._sources if isinstance(source, Scan)]

    @property
    def needs_whole_rows(self) -> bool:
        """Whether a step needs more of its lane than a chain of tiles passes on."""
        scalars = [x for fold in self.folds for x in fold.inputs]
        scalars += [x for output in self.outputs if not output.total for x in output.fields]
        return len(self.scans) > 1 or any(
            isinstance(read.source, Total) or (isinstance(read.source, Scan) and read.shift)
            for read in reads_in(scalars)
        )

    def excess(self, operand: Operand) -> int:
        """Returns how many more steps the operand has than the frame, if it has steps."""
        steps = operand.shape[self.axis]
        return 0 if steps == 1 else int(steps - self.shape[self.axis])
