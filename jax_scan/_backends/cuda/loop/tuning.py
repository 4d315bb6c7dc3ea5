"""Chooses a loop's team, its tile of lanes, and how far ahead it fetches."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from jax_scan._backends.context import Context, Target
from jax_scan._backends.cuda.core.sizes import (
    KIB,
    WARP,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
    round_up,
)
from jax_scan._backends.cuda.loop.boxes import Box
from jax_scan._backends.cuda.loop.job import SPAN, STEP, Factor, LoopJob
from jax_scan._operators import Unsupported
from jax_scan._operators.emit import held
from jax_scan._operators.loop import MOST_WIDTH, guessed
from jax_scan._operators.stages import Stages, stage, state_words, word_count
from jax_scan._operators.teams import Team

_MOST_WORDS = 192  # of the carries that one thread holds
_SCHEDULERS, _REGISTERS = 4, 64 * 1024  # of a multiprocessor
_LATENCY_WARPS = 2.7  # with so many warps preparing steps, a scheduler waits as long as it works
_MOST_RELOADED_WORDS = 1600  # in each step, by the warps of a scheduler
_NEAR = 1.05  # a smaller team is taken if it is estimated to be no more than this much slower
_PREPARED_COST = 640  # of the steps that a member prepares together


@dataclasses.dataclass(frozen=True)
class LoopBudget:
    every: int = 8  # steps between saves
    members: int = 0  # of a team; 0 leaves it to the estimate
    least_team_width: int = 8
    most_threads: int = 256
    most_team_threads: int = 128  # of a block whose lanes have teams
    resident_threads: int = 1024  # the most to plan for on a multiprocessor
    most_steps: int = 128  # of a chunk
    stage_bytes: int = 24 * KIB  # the most for a chunk's inputs, unless its runs would be short
    most_stages: int = 6
    # Past three stages, a multiprocessor holds no more inputs than this. Blocks that run further
    # ahead drift apart, and then memory serves them more slowly.
    fetched_bytes: int = 48 * KIB
    run_bytes: int = 256  # wanted of each lane at once, where its steps adjoin
    unrolled_cost: int = 1600  # of the steps that are unrolled together
    most_unrolled: int = 16
    lone_cost: int = 700  # a costlier step gains nothing from unrolling, and is slow to compile


@dataclasses.dataclass(frozen=True)
class LoopTuning:
    threads: int
    members: int
    lanes: int
    steps: int
    stages: int
    every: int
    unroll: int
    shared_bytes: int


@dataclasses.dataclass(frozen=True)
class Shape:
    """A block's share of the work, and the layout of its shared memory."""

    job: LoopJob
    team: Team
    body: Stages
    tile: dict[int, int]  # the extent of each role
    depth: int  # the chunks of inputs that it holds

    @property
    def seats(self) -> int:
        return math.prod(self.tile[own] for own in self.job.lanes)

    @property
    def threads(self) -> int:
        return round_up(self.seats * self.team.members, WARP)

    @property
    def blocks(self) -> int:
        return math.prod(
            ceil_div(guessed(size), self.tile[own]) for own, size in self.job.analysis.lanes.items()
        )

    @functools.cached_property
    def inputs(self) -> list[Box]:
        return [Box.of(self.job, own, self.tile, self.team) for own in self.job.inputs]

    @functools.cached_property
    def outputs(self) -> list[Box]:
        streams = enumerate(self.job.outputs)
        return [
            Box.of(self.job, own, self.tile, self.team, i in self.body.as_terms)
            for i, own in streams
        ]

    @functools.cached_property
    def widened(self) -> dict[int, Box]:
        """A second box for some of the inputs, by their numbers."""
        boxes = ((i, box) for i, box in enumerate(self.inputs) if box.is_worth_widening(self.seats))
        return {i: dataclasses.replace(box, dtype=held(box.dtype)) for i, box in boxes}

    @property
    def is_ragged(self) -> bool:
        """Whether a tile may reach past the lanes."""
        sizes = self.job.analysis.lanes.items()
        return any(
            not self.job.is_fixed(Factor(own, size)) or size % self.tile[own] for own, size in sizes
        )

    @property
    def stage_bytes(self) -> int:
        return sum(box.bytes for box in self.inputs)

    @property
    def prepared_owners(self) -> int:
        """The teams of a block, and as many more as keep a warp's writes in different banks."""
        return (self.threads + WARP) // self.team.members

    @property
    def prepared_at_once(self) -> int:
        return min(floor_power_of_two(_PREPARED_COST // (self.body.prepared_cost + 1)), 8)

    @functools.cached_property
    def offsets(self) -> list[int]:
        """Where the outputs, the prepared values and the replayed carries start, and the end."""
        body, steps = self.body, self.tile[STEP]
        sizes = (
            self.depth * self.stage_bytes,
            sum(box.bytes for box in (*self.outputs, *self.widened.values())),
            round_up(4 * word_count(body.prepared) * steps * self.prepared_owners, 16),
            4 * word_count(body.replayed) * self.job.form.every * self.threads,
        )
        return list(itertools.accumulate(sizes))


def _teams(budget: LoopBudget, job: LoopJob) -> list[Team]:
    """Returns the teams that can hold the carries, from the largest."""
    analysis = job.analysis
    splits = (own for x in analysis.states for own in analysis.splits[x] if own.grain == 1)
    width = max((own.pieces for own in splits if own.pieces <= MOST_WIDTH), default=0)
    if width < budget.least_team_width and state_words(analysis, Team()) <= _MOST_WORDS // 2:
        width = 0
    most = min(ceil_power_of_two(width or WARP), budget.members or WARP)
    if (words := state_words(analysis, Team(width, most))) > _MOST_WORDS:
        raise Unsupported(
            f"it mixes so many elements that {4 * words} bytes of its carry fall to one thread, "
            f"which holds {4 * _MOST_WORDS}"
        )
    teams = (Team(width, members) for members in _halving(most, most if budget.members else 1))
    return [team for team in teams if state_words(analysis, team) <= _MOST_WORDS]


def _halving(most: int, least: int) -> list[int]:
    return [most >> level for level in range((most // least).bit_length())]


def _registers(body: Stages) -> int:
    """Estimates what a thread needs, rounded up to a power of two."""
    needed = 48 + 2 * word_count(body.carry + body.replayed + body.outputs) + word_count(body.fixed)
    return min(ceil_power_of_two(needed + body.cost // 32), 256)


def _warps(job: LoopJob, team: Team, target: Target) -> int:
    """Counts those of the busiest scheduler."""
    return ceil_div(job.lane_count * team.members, WARP * _SCHEDULERS * target.multiprocessors)


def _choose_team(budget: LoopBudget, job: LoopJob, target: Target) -> tuple[Team, Stages]:
    """Takes the team with the shortest step on the busiest scheduler."""
    best: tuple[float, Team, Stages] | None = None
    for team in _teams(budget, job):
        try:  # without a width, the stages of all teams are the same
            body = stage(job.analysis, team if team.width else Team(0, min(team.members, 2)))
        except Unsupported:
            if best is None:
                raise
            break
        warps = _warps(job, team, target)
        prepared = body.prepared_cost / team.members * math.hypot(warps, _LATENCY_WARPS)
        time = (1 + body.cost) * warps + prepared
        # A smaller team has a longer step, which past a point takes many seconds to compile.
        if best and (time > _NEAR * best[0] or (team.width and body.cost > budget.lone_cost)):
            break
        best = min(time, best[0] if best else time), team, body
    assert best
    _, team, body = best
    if team.width and body.reloaded_words * _warps(job, team, target) > _MOST_RELOADED_WORDS:
        raise Unsupported(
            "its matrices overflow the registers, so with this many lanes XLA is faster"
        )
    return team, body


def _tile(job: LoopJob, seats: int) -> dict[int, int]:
    """Deals the seats out to the classes of lanes, from the fastest."""
    tile = {}
    for own in job.lanes:
        size = guessed(job.analysis.lanes[own])
        tiles = ceil_div(size, seats)
        even = min(round_up(ceil_div(size, tiles), 8), floor_power_of_two(seats))
        tile[own] = size if tiles == 1 else even
        seats //= tile[own]
    return tile


def _least_steps(budget: LoopBudget, job: LoopJob) -> int:
    """Returns the steps with which each stream moves in long enough runs."""
    steps, heaviest = 1, max((own.weight for own in job.inputs + job.outputs), default=0)
    for stream in job.inputs + job.outputs:
        roles = [own.role for own in stream.factors]
        if STEP in roles[1:] and 4 * stream.weight >= heaviest:
            faster = stream.factors[roles.index(STEP) + 1 :]
            run = math.prod(guessed(own.size) for own in faster) * stream.array.dtype.itemsize
            steps = max(steps, floor_power_of_two(budget.run_bytes // run))
    return steps


def _shapes(budget: LoopBudget, job: LoopJob, target: Target) -> Iterator[tuple[Shape, int]]:
    """Yields shapes, from the most desirable, each with the blocks that are to be resident."""
    team, body = _choose_team(budget, job, target)
    # Few lanes go to smaller blocks, so that most multiprocessors get some.
    spread = 3 * job.lane_count * team.members // (2 * target.multiprocessors)
    most_threads = budget.most_threads if team.members == 1 else budget.most_team_threads
    most_threads = max(min(most_threads, floor_power_of_two(spread)), WARP)
    every = job.form.every * bool(job.form.saved or job.form.replayed)
    length = guessed(job.form.length)
    most_steps = max(min(budget.most_steps, ceil_power_of_two(length)), every)
    run = _least_steps(budget, job)
    wanted = max(min(max(run, 4), most_steps), every)

    def shape(threads: int, steps: int, depth: int) -> Shape:
        if steps >= length and length == job.form.length:  # one chunk, which may be contiguous
            steps, depth = length, 1
        tile = _tile(job, threads // team.members) | {
            STEP: steps,
            SPAN: ceil_div(steps, every or steps),
        }
        return Shape(job, team, body, tile, depth)

    def resident(own: Shape) -> int:
        threads = min(budget.resident_threads, target.most_threads, _REGISTERS // _registers(body))
        return max(min(ceil_div(own.blocks, target.multiprocessors), threads // own.threads), 1)

    def with_fewer_resident(own: Shape) -> Iterator[tuple[Shape, int]]:
        most = resident(own)
        return ((own, blocks) for blocks in range(most, min(most, 2) - 1, -1))

    first = shape(most_threads, wanted, 2)
    if length <= min(2 * run, most_steps):  # whole lanes then lie in one piece, with no ragged edge
        yield from with_fewer_resident(shape(WARP, most_steps, 1))
    for steps in _halving(most_steps, wanted):
        size = shape(most_threads, steps, 1).stage_bytes
        if steps == wanted or size <= budget.stage_bytes:
            deepest = min(
                max(budget.fetched_bytes // (size * resident(first) + 1), 3), budget.most_stages
            )
            yield from (
                (shape(most_threads, steps, depth), resident(first))
                for depth in range(deepest, 1, -1)
            )
    for threads in _halving(most_threads, WARP):
        yield from with_fewer_resident(shape(threads, wanted, 2))
    for depth in 2, 1:
        for steps in _halving(wanted, every or 1):
            for threads in _halving(most_threads, WARP):
                yield shape(threads, steps, depth), 1


def _unrolled_steps(budget: LoopBudget, body: Stages) -> int:
    steps = 1 if body.cost > budget.lone_cost else budget.unrolled_cost // (body.cost + 1)
    return floor_power_of_two(min(steps, budget.most_unrolled))


def tune(context: Context, job: LoopJob) -> tuple[Shape, LoopTuning, int]:
    """Also returns the blocks for a multiprocessor. It may raise Unsupported."""
    budget, target = context.budget(LoopBudget), context.target
    for shape, resident in _shapes(budget, job, target):
        if shape.offsets[-1] <= target.room(resident):
            steps = shape.tile[STEP]
            every = job.form.every if job.form.saved or job.form.replayed else steps
            unroll = min(_unrolled_steps(budget, shape.body), floor_power_of_two(every))
            facts = shape.seats, steps, shape.depth, every, unroll, shape.offsets[-1]
            return shape, LoopTuning(shape.threads, shape.team.members, *facts), resident
    raise Unsupported("one step of its xs and ys does not fit a block's shared memory")
