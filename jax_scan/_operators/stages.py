"""Parts the scalar expressions of a loop's body into the stages that its kernel runs.

Arrays in memory are numbered. A "load" counts the captured arrays and then the carries' first
values, and a "read" counts the xs and then the saved states.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jax_scan._operators import emit, expand
from jax_scan._operators.dtypes import words
from jax_scan._operators.flatten import Value
from jax_scan._operators.indexing import flat_index
from jax_scan._operators.ir import Builder, Scalar, reachable, tabulate
from jax_scan._operators.loop import LoopAnalysis
from jax_scan._operators.teams import Member, Team, TeamExpansion, settled

_MOST_FIXED_WORDS = 144  # that a thread keeps in registers; past that it loads them at each step
_FETCHES = "load", "from_member", "exchange"  # these cost more than arithmetic does
_LEAST_PREPARED_COST = 12  # that is worth a trip through shared memory


@dataclasses.dataclass(frozen=True)
class Stages:
    """What each method of the functor in device_loop.cuh computes."""

    fixed: list[Scalar]  # the same at every step
    reloaded_words: int  # of such values, if they are too many to keep
    prepared: list[Scalar]  # the same in every member, and independent of the carries
    carry: list[Scalar]  # as inputs
    replayed: list[Scalar]  # likewise
    start: list[Scalar]
    restore: list[Scalar]
    replay: list[Scalar]
    next_carry: list[Scalar]
    outputs: list[Scalar]
    put: list[Scalar]  # writes of the outputs
    as_terms: set[int]  # the ys of which each member writes one term
    save: list[Scalar]  # writes of the saved carries
    finish: list[Scalar]  # writes of the last carry

    @functools.cached_property
    def cost(self) -> int:
        """Estimates the instructions of one step, once it is prepared."""
        stages = self.next_carry + self.outputs, self.replay
        places = _frontier(stages[0] + stages[1], {"member"}, {"input", "read", "load", "lane"})
        given = {*self.fixed, *self.prepared, *places}
        fetched = [x for own in stages for x in reachable(own, given) if x.op in _FETCHES]
        moved = len(fetched) + word_count(self.prepared + self.outputs + 2 * self.replayed)
        return sum(emit.cost(own, given) for own in stages) + 3 * moved

    @functools.cached_property
    def prepared_cost(self) -> int:
        return emit.cost(self.prepared, set(self.fixed))

    @functools.cached_property
    def accesses(self) -> set[tuple[str, Any]]:
        """The kind and the number of everything that the stages fetch from memory."""
        results = self.start + self.restore + self.replay + self.next_carry + self.outputs
        return {(x.op, x.value) for x in reachable(results) if x.op in ("load", "read", "lane")}


def word_count(scalars: Iterable[Scalar]) -> int:
    return sum(words(x.dtype) for x in scalars)


def state_words(analysis: LoopAnalysis, team: Team) -> int:
    """Returns the words of the carries that one member holds."""
    pairs = ((x, analysis.splits[x]) for x in analysis.states)
    return sum(math.prod(team.shape(own, team.home(own))) * words(x.dtype) for x, own in pairs)


def _frontier(results: Sequence[Scalar], needs: set[str], lacks: set[str]) -> list[Scalar]:
    """Returns the last scalars that depend on some op of `needs` and on none of `lacks`."""
    sources: dict[Scalar, set[str]] = {}
    for x in reachable(results):
        sources[x] = ({x.op} & (needs | lacks)).union(*(sources[own] for own in x.args))
    inside = {x for x, ops in sources.items() if ops and not ops & lacks}
    used = {*results, *(own for x in sources if x not in inside for own in x.args)}
    return [x for x in sources if x in inside and x in used]


class _Stager:
    def __init__(self, analysis: LoopAnalysis, team: Team) -> None:
        self.analysis, self.team, self.builder = analysis, team, Builder()
        self.member = Member(team, self.builder)
        self.states = {
            x: self._state(group, leaf, x)
            for group in ("replayed", "carry")
            for leaf, x in enumerate(analysis.inputs[group])
        }
        given: dict[Any, Any] = {(x, self._home(x)): own for x, own in self.states.items()}
        for op, values in ("load", analysis.captured), ("read", analysis.inputs["x"]):
            for number, x in enumerate(values):
                given[x, None] = analysis.array(x).in_memory(self.builder, number, op)
        flat, splits = analysis.flat, analysis.splits
        self.expansion = TeamExpansion(
            flat, splits, analysis.share_of, self.member, given, flat.outputs
        )

    def _home(self, x: Value) -> int | None:
        return self.team.home(self.analysis.splits[x])

    def _state(self, group: str, leaf: int, x: Value) -> np.ndarray:
        shape = self.team.shape(self.analysis.splits[x], self._home(x))
        return tabulate(
            shape, lambda at: self.builder.make("input", x.dtype, value=(group, leaf, at))
        )

    def result(self, y: Value) -> np.ndarray:
        return expand.as_scalars(self.expansion.get(y, self._home(y)))

    def fetched(self, xs: Sequence[Value], op: str, first: int) -> list[Scalar]:
        """Returns a member's fields of those states, from consecutive arrays in memory."""
        fields: list[Scalar] = []
        for number, x in enumerate(xs, first):
            own: Any = self.analysis.array(x).in_memory(self.builder, number, op)
            if (axis := self._home(x)) is not None:
                own = self.member.pick(own, axis)
            fields += expand.as_scalars(
                self.expansion.as_share(own, self.analysis.share_of[x])
            ).flat
        return fields

    def advanced(self, group: str) -> list[Scalar]:
        analysis, fields = self.analysis, list[Scalar]()
        for x, y in zip(analysis.inputs[group], analysis.outputs[f"next_{group}"], strict=True):
            missing = analysis.share_of[x] - analysis.share_of[y]
            fields += map(settled, self.expansion.as_share(self.result(y), missing).flat)
        return fields

    def writes(
        self, name: tuple[str, int], y: Value, scalars: np.ndarray, are_terms: bool = False
    ) -> list[Scalar]:
        """Each member writes its own elements or terms, and the first writes what all have."""
        axis, shape, found = self._home(y), expand.pieces(self.analysis.splits[y]), []
        for at, x in np.ndenumerate(scalars):
            index = flat_index(self.builder, self.member.position(at, axis), shape)
            is_own = (
                self.member.index.apply("eq", 0) if axis is None else self.member.holds(at[axis])
            )
            x = _unrounded(x)
            if are_terms:
                x, is_own = self.member.terms[x], is_own.like(True)
            found.append(self.builder.make("write", y.dtype, index, x, is_own, value=name))
        return found


def _unrounded(x: Scalar) -> Scalar:
    """Leaves out a last rounding to 16 bits, which a write does anyway."""
    is_rounding = x.op == "convert" and emit.held(x.dtype) == emit.held(x.args[0].dtype) != x.dtype
    return x.args[0] if is_rounding else x


@functools.lru_cache(maxsize=128)
def stage(analysis: LoopAnalysis, team: Team) -> Stages:
    """It may raise Unsupported."""
    stager, inputs = _Stager(analysis, team), analysis.inputs
    replay, next_carry = stager.advanced("replayed"), stager.advanced("carry")

    # A sum over the team that no carry waits for is cheaper to add up as it is stored.
    put, as_terms, awaited = [], set(), set(reachable(replay + next_carry))
    for number, y in enumerate(analysis.outputs["y"]):
        sums = set(map(_unrounded, (scalars := stager.result(y)).flat))
        if sums <= stager.member.terms.keys() - awaited and team.home(analysis.splits[y]) is None:
            as_terms.add(number)
        put += stager.writes(("y", number), y, scalars, number in as_terms)
    outputs = list(dict.fromkeys(x.args[1] for x in put if x.args[1].op != "constant"))
    results = replay + next_carry + outputs

    fixed = _frontier(results, {"load", "lane"}, {"input", "read"})
    reloaded = word_count(fixed) if word_count(fixed) > _MOST_FIXED_WORDS else 0
    fixed = [] if reloaded else fixed
    prepared = _frontier(results, {"read"}, {"input", "member", "exchange", "from_member"})
    prepared = [x for x in prepared if x.op != "read"]
    if team.members == 1 or emit.cost(prepared, set(fixed)) < _LEAST_PREPARED_COST:
        prepared = []

    carries = [(x, stager.states[x]) for x in inputs["carry"]]
    return Stages(
        fixed=fixed,
        reloaded_words=reloaded,
        prepared=prepared,
        carry=[field for _, own in carries for field in own.flat],
        replayed=[field for x in inputs["replayed"] for field in stager.states[x].flat],
        start=stager.fetched(inputs["carry"], "load", len(analysis.captured)),
        restore=stager.fetched(inputs["replayed"], "read", len(inputs["x"])),
        replay=replay,
        next_carry=next_carry,
        outputs=outputs,
        put=put,
        as_terms=as_terms,
        save=[
            x
            for i, at in enumerate(analysis.saved)
            for x in stager.writes(("saved", i), *carries[at])
        ],
        finish=[x for i, own in enumerate(carries) for x in stager.writes(("final", i), *own)],
    )
