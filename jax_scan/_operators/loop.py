"""Finds the lanes of a loop's body, and which of its results are sums over them."""

import functools
import math
from typing import Any

import jax

from jax_scan._operators import expand
from jax_scan._operators.analysis import Array, captured_values
from jax_scan._operators.flatten import FlatFunction, Value
from jax_scan._operators.lanes import couple, split_axes
from jax_scan._operators.shares import NONE, Classes, find_shares, lanes_of
from jax_scan._operators.signature import Signature, grouped
from jax_scan._operators.wide.expansion import Work

MOST_INNER_STEPS = 64  # of a loop within the body; a longer one is better off with its own kernel
MOST_WIDTH = 64  # of a coupled axis that a team spreads within a warp, or that it sums over
_FEW = 4  # lanes, which are coupled wherever they lie if each step sums over them
_GUESSED_LANES = 1 << 16  # of a symbolic size


def guessed(size: Any) -> int:
    return _GUESSED_LANES if jax.export.is_symbolic_dim(size) else size


class LoopAnalysis:
    """Takes a body with a `Signature.loop`, and the carries that the loop saves.

    Building it may raise Unsupported.
    """

    def __init__(
        self, flat: FlatFunction, signature: Signature, saved: tuple[int, ...], is_backward: bool
    ) -> None:
        expand.check(flat)
        self.flat, self.saved, self._is_backward = flat, saved, is_backward
        self.inputs = grouped(signature.inputs, flat.inputs)
        self.outputs = grouped(signature.outputs, flat.outputs)
        self.captured = captured_values(flat, signature)
        self.splits = split_axes(flat, signature.alike_values(flat), is_loop=True)
        self._follow_shares()
        while (
            classes := self._refused
            or self._strays()
            or self._summed_at_each_step()
            or self._idle()
        ):
            self.splits = couple(self.splits, classes)
            self._follow_shares()
        grains = {split.axis_class: split.grain for split in self.splits[self._widest()]}
        self.lanes = {own: grain for own, grain in grains.items() if grain != 1}  # by class

    @property
    def states(self) -> list[Value]:
        return self.inputs["replayed"] + self.inputs["carry"]

    def array(self, x: Value) -> Array:
        return Array.of(x, self.splits[x], self.captured.get(x))

    def _follow_shares(self) -> None:
        carries = zip(self.states, self.flat.outputs, strict=False)
        whole = self.inputs["replayed"] + [self.inputs["carry"][i] for i in self.saved]
        self.share_of, self._refused = find_shares(
            self.flat, self.splits, carries, whole, self._is_backward
        )

    def _lane_count(self, x: Value) -> int:
        return math.prod(guessed(split.grain) for split in self.splits[x])

    def _widest(self) -> Value:
        """Returns the value whose lanes are the kernel's. It has those of the widest result."""
        least = lanes_of(self.splits[max(self.flat.outputs, key=self._lane_count)])
        return max(
            (x for x in self.splits if least <= lanes_of(self.splits[x])), key=self._lane_count
        )

    def _strays(self) -> Classes:
        """Returns the classes of lanes that the widest value lacks."""
        every = NONE.union(*map(lanes_of, self.splits.values()))
        return every - lanes_of(self.splits[self._widest()])

    def _summed_at_each_step(self) -> Classes:
        """Returns a short class that each step sums over, which is cheaper within a team."""
        summed = NONE.union(*(self.share_of[y] for y in self.outputs["y"]))
        states = [self.array(x) for x in self.states if not self.share_of[x]]
        fields = max((array.fields for array in states), default=1)
        splits = [split for split in self.splits[self._widest()] if split.grain != 1]
        for at, split in enumerate(reversed(splits)):
            most = min(MOST_WIDTH // fields, _FEW if at else MOST_WIDTH)
            if split.axis_class in summed and guessed(split.grain) <= most:
                return frozenset([split.axis_class])
        return NONE

    def _idle(self) -> Classes:
        """Returns a short class that only sums have. Its lanes would all repeat the other work."""
        whole = [x for x in self.states if not self.share_of[x]]
        busy = NONE.union(*(lanes_of(self.splits[x]) for x in whole + self.outputs["y"]))
        for axis_class, _, grain in self.splits[self._widest()] if whole else ():
            xs = [own for own in map(self.array, self.inputs["x"]) if axis_class in own.lanes]
            fields = guessed(grain) * max((own.fields for own in xs), default=1)
            if grain != 1 and axis_class not in busy and fields <= MOST_WIDTH:
                return frozenset([axis_class])
        return NONE

    @functools.cached_property
    def work(self) -> Work:
        return Work.of(self.flat, self.splits)

    def work_of_all_lanes(self, parts: int) -> Work:
        """That of one of so many equal parts. A value that lanes have in common counts once."""

        def copies(x: Value) -> int:
            classes = lanes_of(self.splits[x]) | self.share_of[x]
            return -(-math.prod(guessed(self.lanes[own]) for own in classes) // parts)

        return Work.of(self.flat, self.splits, copies)


analyse_loop = functools.lru_cache(maxsize=128)(LoopAnalysis)
