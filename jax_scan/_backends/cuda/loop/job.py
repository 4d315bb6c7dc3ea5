"""What a loop's kernel reads and writes, and how those arrays lie in memory."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_scan._operators.analysis import Array
from jax_scan._operators.emit import held
from jax_scan._operators.flatten import Value
from jax_scan._operators.loop import LoopAnalysis, guessed
from jax_scan._shared.forms import LoopForm

Order = tuple[int, ...]  # an array's axes, from major to minor
# What a factor counts, if it is not a class of lanes. These are the Role of box.cuh.
STEP, SPAN, FIELD, MEMBER = -1, -2, -3, -4


class Factor(NamedTuple):
    role: int
    size: Any
    unit: int = 1  # by which the field's number grows


@dataclasses.dataclass(frozen=True)
class Stream:
    """An array whose axis 0 counts steps or spans. `array` describes its other axes."""

    array: Array
    shape: tuple[Any, ...]
    order: Order
    role: int = STEP
    summed: tuple[int, ...] = ()  # the classes of lanes whose shares make it up

    @functools.cached_property
    def factors(self) -> list[Factor]:
        """Its axes in the order of memory, each split into its fields and then its lanes."""
        factors: list[Factor] = []
        for axis in self.order:
            if axis == 0:
                factors.append(Factor(self.role, self.shape[0]))
                continue
            axis_class, pieces, grain = self.array.splits[axis - 1]
            unit = math.prod(split.pieces for split in self.array.splits[axis:])
            if pieces != 1:
                joins = factors and factors[-1][::2] == (FIELD, unit * pieces)
                factors.append(Factor(FIELD, pieces * (factors.pop().size if joins else 1), unit))
            factors += [Factor(axis_class, grain)] * (grain != 1)
        return factors

    @property
    def roles(self) -> list[int | None]:
        """What each axis counts, in the order of memory, where that is just one thing."""
        splits = self.array.splits
        roles = [
            self.role,
            *(own.axis_class if own.pieces == 1 != own.grain else None for own in splits),
        ]
        return [roles[axis] for axis in self.order]

    @property
    def weight(self) -> int:
        return math.prod(map(guessed, self.shape[1:])) * self.array.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class LoopJob:
    analysis: LoopAnalysis
    form: LoopForm
    inputs: list[Stream]  # the xs, and then the saves of the replayed carries
    outputs: list[Stream]  # the ys, and then the saves
    lanes: list[int]  # their classes, from the one that lies fastest in memory
    batch: list[int]  # those that XLA may split among devices

    @classmethod
    def of(
        cls, analysis: LoopAnalysis, form: LoopForm, orders: Sequence[Order], is_partitioned: bool
    ) -> "LoopJob":
        """`orders` says how the xs lie."""

        def saves(x: Value) -> Stream:
            return Stream(
                analysis.array(x), (form.spans, *x.shape), tuple(range(len(x.shape) + 1)), SPAN
            )

        pairs = zip(analysis.inputs["x"], orders, strict=True)
        xs = [Stream(analysis.array(x), (form.length, *x.shape), order) for x, order in pairs]
        ys = [_result(analysis, form, y, xs) for y in analysis.outputs["y"]]
        inputs = xs + list(map(saves, analysis.inputs["replayed"]))
        outputs = ys + [saves(analysis.inputs["carry"][i]) for i in form.saved]

        heaviest = sorted(xs + ys, key=lambda stream: -stream.weight)
        found = [own.role for stream in heaviest for own in stream.factors[::-1] if own.role >= 0]
        lanes = list(dict.fromkeys([*found, *reversed(analysis.lanes)]))
        batch = _batch(analysis, inputs + outputs) if is_partitioned else []
        return cls(analysis, form, inputs, outputs, lanes, batch)

    @property
    def lane_count(self) -> int:
        return math.prod(map(guessed, self.analysis.lanes.values()))

    def is_fixed(self, factor: Factor) -> bool:
        """Whether the launch is sure to find the size that the planner sees."""
        return isinstance(factor.size, int) and factor.role not in self.batch


def _result(analysis: LoopAnalysis, form: LoopForm, y: Value, xs: Sequence[Stream]) -> Stream:
    """Lays a result out as the xs are. Whoever transposed those is likely to transpose it back."""
    array, shape = analysis.array(y), (form.length, *y.shape)
    if summed := tuple(sorted(analysis.share_of[y])):
        array = dataclasses.replace(array, dtype=held(array.dtype))
    twin = next((x for x in xs if x.array.splits == array.splits), None)
    if twin or not xs:
        return Stream(array, shape, twin.order if twin else tuple(range(len(shape))), STEP, summed)
    model = [own.role for own in max(xs, key=lambda x: x.weight).factors]
    axes = {split.axis_class: i for i, split in enumerate(array.splits, 1) if split.grain != 1}
    leading = [axes[role] for role in model[: model.index(STEP)] if role in axes]
    return Stream(array, shape, tuple(dict.fromkeys([*leading, *range(len(shape))])), STEP, summed)


def _batch(analysis: LoopAnalysis, streams: Sequence[Stream]) -> list[int]:
    """Returns classes that fill whole axes, and that each stream and carry has all or none of."""
    whole = set(analysis.lanes).difference(*(stream.summed for stream in streams))
    whole -= {
        own.axis_class for splits in analysis.splits.values() for own in splits if own.pieces != 1
    }
    sets = [set(stream.array.lanes) for stream in streams]
    sets += [{*analysis.array(x).lanes, *analysis.share_of[x]} for x in analysis.inputs["carry"]]
    usable = [own for own in analysis.lanes if own in whole]
    return [own for own in usable if all((own in each) == (usable[0] in each) for each in sets)]
