"""What a loop's kernel reads and writes, and how those arrays lie in memory."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_scan._operators.analysis import Array
from jax_scan._operators.emit import held
from jax_scan._operators.flatten import Value
from jax_scan._operators.lanes import Split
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
    summed: tuple[int, ...] = ()  # the classes of lanes whose shares the kernel adds up
    unsummed: int = 0  # the axes after its first, whose shares are left for XLA to add up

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
        batch = _batch(analysis) if is_partitioned else []
        ys = [_result(analysis, form, y, xs, batch) for y in analysis.outputs["y"]]
        inputs = xs + list(map(saves, analysis.inputs["replayed"]))
        outputs = ys + [saves(analysis.inputs["carry"][i]) for i in form.saved]

        heaviest = sorted(xs + ys, key=lambda stream: -stream.weight)
        found = [own.role for stream in heaviest for own in stream.factors[::-1] if own.role >= 0]
        lanes = list(dict.fromkeys([*found, *reversed(analysis.lanes)]))
        return cls(analysis, form, inputs, outputs, lanes, batch)

    @property
    def lane_count(self) -> int:
        return math.prod(map(guessed, self.analysis.lanes.values()))

    def is_fixed(self, factor: Factor) -> bool:
        """Whether the launch is sure to find the size that the planner sees."""
        return isinstance(factor.size, int) and factor.role not in self.batch


def with_shares(analysis: LoopAnalysis, y: Value, classes: Sequence[int]) -> Array:
    """Describes `y` with a leading axis for each of those classes, over which it is a sum."""
    dtype = held(y.dtype) if analysis.share_of[y] else y.dtype
    return Array(
        dtype, (*(Split(own, 1, analysis.lanes[own]) for own in classes), *analysis.splits[y])
    )


def _result(
    analysis: LoopAnalysis, form: LoopForm, y: Value, xs: Sequence[Stream], batch: Sequence[int]
) -> Stream:
    """A sum across devices is left to XLA."""
    left, summed = sorted(analysis.share_of[y] & {*batch}), sorted(analysis.share_of[y] - {*batch})
    array, shape = with_shares(analysis, y, left), (*map(analysis.lanes.get, left), *y.shape)
    return Stream(array, (form.length, *shape), _order(array, xs), STEP, tuple(summed), len(left))


def _order(array: Array, xs: Sequence[Stream]) -> Order:
    """Lays a result out as the xs are. Whoever transposed those is likely to transpose it back."""
    if twin := next((x for x in xs if x.array.splits == array.splits), None):
        return twin.order
    model = [own.role for own in max(xs, key=lambda x: x.weight).factors] if xs else [STEP]
    axes = {split.axis_class: i for i, split in enumerate(array.splits, 1) if split.grain != 1}
    leading = [axes[role] for role in model[: model.index(STEP)] if role in axes]
    return tuple(dict.fromkeys([*leading, *range(1 + len(array.splits))]))


def _batch(analysis: LoopAnalysis) -> list[int]:
    """Returns classes that fill whole axes, and that each stream and carry has all or none of."""
    cut = {
        own.axis_class for splits in analysis.splits.values() for own in splits if own.pieces != 1
    }
    values = analysis.states + analysis.inputs["x"] + analysis.outputs["y"]
    sets = [{*analysis.array(x).lanes, *analysis.share_of[x]} for x in values]
    usable = [own for own in analysis.lanes if own not in cut]
    return [own for own in usable if all((own in each) == (usable[0] in each) for each in sets)]
