"""Expands equations for one member of a wide team."""

import collections
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_scan._operators import expand, shares
from jax_scan._operators.elementwise import ELEMENTWISE
from jax_scan._operators.emit import held
from jax_scan._operators.flatten import Equation, FlatFunction, Value
from jax_scan._operators.indexing import Shape
from jax_scan._operators.ir import Scalar
from jax_scan._operators.lanes import Splits
from jax_scan._operators.rounding import is_rounded, rounded
from jax_scan._operators.wide import reductions, routines, views
from jax_scan._operators.wide.arrays import Array, WideTeam
from jax_scan._operators.wide.index import Position

_MOST_DEPTH = 24  # of rules that call one another, on Python's stack


class Work(NamedTuple):
    """What one lane of a function takes, as far as its shapes show."""

    largest: int  # elements of an array that the team must hold
    longest: int  # terms of a fold
    heaviest: int  # terms of all of one fold's elements
    terms: int  # of all folds and routines
    folds: int
    routines: int

    @classmethod
    def of(
        cls, flat: FlatFunction, splits: Splits, copies: Callable[[Value], int] = lambda _: 1
    ) -> "Work":
        """For several lanes, `copies` says how many of them have a value of their own."""

        def shape(x: Value) -> Shape:
            return expand.pieces(splits[x])

        def elements(x: Value) -> int:
            return math.prod(shape(x)) * copies(x)

        sizes, folds, solves = list(map(elements, flat.outputs)), [], []
        for equation in flat.equations:
            size, shapes = elements(equation.outputs[0]), list(map(shape, equation.inputs))
            if equation.name in routines.RULES:
                solves.append(size * shapes[0][-1])
            elif equation.name in reductions.REDUCING or equation.name == "sort":
                weight = 2 if equation.name in expand.ARG_EXTREMES else 1  # a term has an index too
                folds.append((size * weight, reductions.terms_in(equation, shapes)))
            else:
                continue
            sizes.append(size)
        totals = [size * count for size, count in folds]
        longest = max((count for _, count in folds), default=0)
        facts = longest, max(totals, default=0), sum(totals + solves), len(folds), len(solves)
        return cls(max(sizes, default=1), *facts)


class WideExpansion:
    """Expands the equations from the `given` arrays. A fold of `most_unrolled` terms has no loop.

    In a loop's body `share_of` says which values are shares, and 16-bit floats round at each step.
    """

    def __init__(
        self,
        team: WideTeam,
        flat: FlatFunction,
        splits: Splits,
        given: Mapping[Value, Array],
        most_unrolled: int,
        share_of: Mapping[Value, shares.Classes] | None = None,
    ) -> None:
        self._team, self._splits, self._most_unrolled = team, splits, most_unrolled
        self._share_of, self.values = share_of, dict(given)
        self._users: dict[Value, list[Equation | None]] = collections.defaultdict(list)
        for user in (*flat.equations, None):
            for x in user.inputs if user else flat.outputs:
                self._users[x].append(user)
        for equation in flat.equations:
            self.values.update(zip(equation.outputs, self._expand(equation), strict=True))

    def _as_share(self, x: Array, classes: shares.Classes) -> Array:
        if not classes:
            return x

        def element(at: Position) -> Scalar:
            return shares.first_lane_keeps(x.at(at), classes)

        return Array.derived(x.shape, x.dtype, element, x)

    def _with_shares(self, equation: Equation, xs: list[Array]) -> tuple[Equation, list[Array]]:
        """Makes shares of all terms of a share, and leaves its rounding to their sum."""
        y = equation.outputs[0]
        if not self._share_of or not (share := self._share_of[y]):
            return equation, xs
        for at in shares.terms(equation) if equation.name != "reduce_sum" else ():
            xs[at] = self._as_share(xs[at], share - self._share_of[equation.inputs[at]])
        if held(y.dtype) == y.dtype:
            return equation, xs

        def widened(x: Array) -> Array:
            return Array.derived(x.shape, held(x.dtype), lambda at: x.at(at).to(held(x.dtype)), x)

        return equation._replace(outputs=(y._replace(dtype=held(y.dtype)),)), list(map(widened, xs))

    def _expand(self, equation: Equation) -> Iterable[Array]:
        team, y = self._team, equation.outputs[0]
        if not math.prod(shape := expand.pieces(self._splits[y])) and len(equation.outputs) == 1:
            return [Array(shape, y.dtype, lambda _: team.builder.constant(0, y.dtype))]
        equation, xs = self._with_shares(equation, [self.values[x] for x in equation.inputs])
        finish: Any = rounded if self._share_of and is_rounded(equation) else lambda x: x
        if equation.name in routines.RULES:
            return routines.RULES[equation.name](team, equation, *xs)
        if equation.name == "sort":
            return reductions.sort(team, equation, xs, self._most_unrolled)
        if equation.name in reductions.REDUCING:
            return [self._reduce(y, equation, xs, finish)]
        result = views.view(team, equation, self._splits[y], xs, finish)
        # An array that a broadcast has made larger than its sources, such as the terms of a
        # logarithmic matrix product, is left for each reader to compute.
        is_stored = result.footprint and result.size <= max(result.footprint, team.members)
        is_due = (equation.name in ELEMENTWISE and is_stored) or result.depth > _MOST_DEPTH
        return [team.computed(result) if is_due else result]

    def _reduce(self, y: Value, equation: Equation, xs: Sequence[Array], finish: Any) -> Array:
        """A result that is only transposed is made in the blocks that it will then have."""
        shape, (user, *others) = expand.pieces(self._splits[y]), self._users[y]
        is_transposed = user and not others and user.name == "transpose"
        order = user.param("permutation") if user and is_transposed else range(len(shape))
        layout = self._team.layout(tuple(shape[axis] for axis in order))

        def restored(own: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(own[axis] for axis in np.argsort(order))

        positions = list(map(restored, layout.positions))
        layout = layout._replace(block=restored(layout.block), positions=positions)
        reducer = reductions.Reducer(self._team, equation, layout, xs, self._most_unrolled)
        scalars: list[Scalar] = list(map(finish, reducer.results()))
        return self._team.holding(shape, layout, scalars)
