"""Orders a job's work into sweeps, and gives each value that outlives its sweep a stage."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jax_scan._backends.cuda.scan.job import (
    MOST_SHIFT,
    Fold,
    Margin,
    Operand,
    Output,
    Read,
    Scan,
    ScanJob,
    Total,
    reads_in,
)
from jax_scan._operators import emit
from jax_scan._operators.ir import Scalar, reachable

_MOST_REPEATED = 12  # the instructions of a load that both passes of a scan run


@dataclasses.dataclass(eq=False)
class Slot:
    """An array of the kernel. One that is written takes several contents of its size in turn."""

    dtype: np.dtype
    fields: int = 1
    operand: Operand | None = None  # its first content
    output: Output | None = None  # its last
    holds_totals: bool = False
    shifts: set[int] = dataclasses.field(default_factory=lambda: {0})  # at which `operand` is read
    free_from: float = 0  # the first sweep that may overwrite it

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.fields


class Write(NamedTuple):
    """What a sweep's store leaves in a stage: an output, or a value that later sweeps read."""

    dtype: np.dtype
    fields: tuple[Scalar, ...]
    output: Output | None = None


@dataclasses.dataclass(eq=False)
class Sweep:
    fold: Fold | None  # or else it is a map
    saved: frozenset[Scalar]  # what it reads from earlier maps, and does not compute
    writes: list[Write] = dataclasses.field(default_factory=list)

    def roots(self) -> list[Scalar]:
        written = [x for write in self.writes for x in write.fields]
        return written + (self.fold.inputs if self.fold else [])

    def reach(self) -> int:
        """Returns the most steps by which it looks to either side, if those are few."""
        leaves = [x.value for x in reachable(self.roots(), self.saved)]
        shifts = [abs(own.shift) for own in leaves if isinstance(own, Read)]
        margins = [
            own.steps for own in leaves if isinstance(own, Margin) and own.steps <= MOST_SHIFT
        ]
        return max([0, *shifts, *margins])

    def leaves(self) -> list[Scalar]:
        """Returns what it reads from memory."""
        found = reachable(self.roots(), self.saved)
        reads = (x for x in found if isinstance(x.value, Read) and x.value.source is not self.fold)
        return [*reads, *(x for x in found if x in self.saved)]


class Schedule(NamedTuple):
    sweeps: list[Sweep]
    slots: list[Slot]
    homes: Mapping[Operand | Scalar | Output, Slot]  # of each content

    def home(self, x: Scalar) -> Slot:
        is_operand = isinstance(x.value, Read) and isinstance(x.value.source, Operand)
        return self.homes[x.value.source if is_operand else _unshifted(x)]


def _unshifted(x: Scalar) -> Scalar:
    if not isinstance(x.value, Read):
        return x
    return x.builder.make("input", x.dtype, value=dataclasses.replace(x.value, shift=0))


def _costly_ends(scalars: Iterable[Scalar], saved: frozenset[Scalar]) -> list[Scalar]:
    """Returns the last costly operations on each way to `scalars`."""
    scalars = list(scalars)
    every = reachable(scalars, saved)
    costly = {x for x in every if x not in saved and emit.cost([x], x.args) >= emit.COSTLY}
    return [x for x in reachable(scalars, saved | costly) if x in costly]


def _worth_saving(fold: Fold, saved: frozenset[Scalar], later: list[Scalar]) -> list[Scalar]:
    """Returns what a map should compute before `fold`, so that no costly work is repeated."""
    ends = _costly_ends(fold.item, saved)
    if isinstance(fold, Total):
        return [x for x in ends if x in reachable(later, saved)]
    item = list(dict.fromkeys(x for x in fold.item if x.args and x not in saved))
    are_enough = emit.cost(fold.item, saved.union(ends)) <= _MOST_REPEATED
    is_less = sum(x.dtype.itemsize for x in ends) <= sum(x.dtype.itemsize for x in item)
    starts = [fold.starts] if fold.starts and _costly_ends([fold.starts], saved) else []
    return list(dict.fromkeys((ends if are_enough and is_less else item) + starts))


def _kept(x: Scalar) -> Write:
    return Write(emit.held(x.dtype), (x,))


def _writer(folds: list[Fold], scalars: Iterable[Scalar], first: Scan | None = None) -> Fold | None:
    """Returns the last fold that they need, or else `first`, if its store can compute them."""
    reads = reads_in(scalars)
    sources = {read.source for read in reads}
    needed = next((fold for fold in reversed(folds) if fold in sources), first)
    is_shifted = any(read.shift for read in reads if read.source is needed)
    return needed if isinstance(needed, Scan) and not is_shifted else None


def _sweeps(job: ScanJob, saves: bool) -> list[Sweep]:
    sweeps, saved, folds = list[Sweep](), frozenset[Scalar](), job.folds
    outputs = [x for output in job.outputs for x in output.fields]
    for i, fold in enumerate(folds):
        later = outputs + [x for other in folds[i + 1 :] for x in other.inputs]
        if saves and (values := _worth_saving(fold, saved, later)):
            sweeps.append(Sweep(None, saved, list(map(_kept, values))))
            saved = saved.union(values)
        # A total's item is made where the scan's result is, so that the two share their work.
        totals = (own.item for own in folds[i + 1 :] if isinstance(own, Total))
        items = [x for (x,) in dict.fromkeys(totals) if x.args and _writer(folds, [x]) is fold]
        sweeps.append(Sweep(fold, saved, list(map(_kept, items))))
        saved = saved.union(items)
    by_fold, last = {sweep.fold: sweep for sweep in sweeps}, Sweep(None, saved)

    for output in job.outputs:
        writer = output.total or _writer(folds, output.fields, job.scans[0])
        sweep = by_fold[writer] if writer else last
        sweep.writes.append(Write(output.dtype, output.fields, output))
    sweeps += [last] * bool(last.writes)

    for x in dict.fromkeys(_unshifted(x) for sweep in sweeps for x in sweep.leaves()):
        if isinstance(x.value, Read) and x.value.source in by_fold:
            by_fold[x.value.source].writes.append(_kept(x))
    return sweeps


def schedule(job: ScanJob, *, saves: bool) -> Schedule:
    """If it `saves`, costly values are computed once and kept. Otherwise each use computes them."""
    sweeps = _sweeps(job, saves)
    slots = [Slot(operand.dtype, operand.fields, operand) for operand in job.operands]
    homes: dict[Operand | Scalar | Output, Slot] = dict(zip(job.operands, slots, strict=True))
    free_from: dict[Operand | Scalar, float] = {}
    for i, sweep in enumerate(sweeps):
        for x in sweep.leaves():
            source, shift = (x.value.source, x.value.shift) if x.op == "input" else (None, 0)
            content = source if isinstance(source, Operand) else _unshifted(x)
            # A thread overwrites only its own steps, and only once it has read them.
            free_from[content] = max(free_from.get(content, 0), i + bool(shift))
            if isinstance(source, Operand):
                homes[source].shifts.add(shift)
    for operand, slot in zip(job.operands, slots, strict=True):
        is_plain = operand.shape == job.shape and slot.shifts == {0}
        slot.free_from = free_from[operand] if is_plain else math.inf

    for i, sweep in enumerate(sweeps):
        for dtype, fields, output in sweep.writes:
            new = Slot(dtype, len(fields), holds_totals=isinstance(sweep.fold, Total))
            slot = next((own for own in slots if own.free_from <= i and _fits(new, own)), new)
            slots += [slot] * (slot is new)
            slot.output, homes[output or fields[0]] = output, slot
            slot.free_from = math.inf if output else free_from[fields[0]]
    return Schedule(sweeps, slots, homes)


def _fits(content: Slot, slot: Slot) -> bool:
    """Whether `slot` can take `content`. A bool cannot hold every byte, so it stays apart."""
    pair = {(own.size, own.dtype == np.bool_, own.holds_totals) for own in (content, slot)}
    return len(pair) == 1
