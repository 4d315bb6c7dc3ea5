"""Chooses a loop's team, its tile of lanes, and how far ahead it fetches."""

import contextlib
import dataclasses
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
from jax_scan._backends.cuda.loop.job import SPAN, STEP, LoopJob
from jax_scan._operators import Unsupported
from jax_scan._operators.loop import MOST_WIDTH, guessed
from jax_scan._operators.stages import Stages, stage, state_words, word_count
from jax_scan._operators.teams import Team

_MOST_WORDS = 192  # of the carries that one thread holds
_SCHEDULERS, _REGISTERS = 4, 64 * 1024  # of a multiprocessor


@dataclasses.dataclass(frozen=True)
class LoopBudget:
    every: int = 8  # steps between saves
    members: int = 0  # of a team; 0 leaves it to the estimate
    least_team_width: int = 8
    most_threads: int = 128
    resident_threads: int = 1024  # the most to plan for on a multiprocessor
    most_steps: int = 64  # of a chunk
    most_stages: int = 3
    stage_bytes: int = 32 * KIB
    run_bytes: int = 128  # wanted of each lane at once, where its steps adjoin
    unrolled_cost: int = 640  # of the steps that are unrolled together
    most_unrolled: int = 8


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

    @property
    def inputs(self) -> list[Box]:
        return [Box.of(self.job, own, self.tile, self.team) for own in self.job.inputs]

    @property
    def outputs(self) -> list[Box]:
        return [Box.of(self.job, own, self.tile, self.team) for own in self.job.outputs]

    @property
    def stage_bytes(self) -> int:
        return sum(box.bytes for box in self.inputs)

    @property
    def prepared_owners(self) -> int:
        """The teams of a block, and as many more as keep a warp's writes in different banks."""
        return (self.threads + WARP) // self.team.members

    @property
    def offsets(self) -> list[int]:
        """Where the outputs, the prepared values and the replayed carries start, and then the end."""
        body, steps = self.body, self.tile[STEP]
        sizes = (
            self.depth * self.stage_bytes,
            sum(box.bytes for box in self.outputs),
            round_up(4 * word_count(body.prepared) * steps * self.prepared_owners, 16),
            4 * word_count(body.replayed) * self.job.form.every * self.threads,
        )
        return list(itertools.accumulate(sizes))


def _teams(budget: LoopBudget, job: LoopJob) -> Iterator[Team]:
    """Yields the teams that can hold the carries, from the largest."""
    analysis = job.analysis
    splits = (own for x in analysis.states for own in analysis.splits[x])
    width = max(
        (own.pieces for own in splits if own.grain == 1 and own.pieces <= MOST_WIDTH), default=1
    )
    if width < budget.least_team_width and state_words(analysis, Team()) <= _MOST_WORDS // 2:
        width = 1
    most = min(ceil_power_of_two(width), budget.members or WARP)
    if (words := state_words(analysis, Team(width, most))) > _MOST_WORDS:
        raise Unsupported(
            f"it leaves {4 * words} bytes of its carry to one thread, which holds {4 * _MOST_WORDS}"
        )
    for level in range(1 if budget.members else most.bit_length()):
        if state_words(analysis, team := Team(width, most >> level)) <= _MOST_WORDS:
            yield team


def _registers(body: Stages) -> int:
    """Estimates what a thread needs, as one of the counts that divide a multiprocessor's evenly."""
    needed = 48 + 2 * word_count(body.carry + body.replayed + body.outputs) + word_count(body.fixed)
    return min(ceil_power_of_two(needed + body.cost // 32), 256)


def _choose_team(budget: LoopBudget, job: LoopJob, target: Target) -> tuple[Team, Stages]:
    """Halves the team for as long as that shortens a step on the busiest scheduler."""
    lanes, best = math.prod(map(guessed, job.analysis.lanes.values())), None
    for team in _teams(budget, job):
        try:
            body = stage(job.analysis, team)
        except Unsupported:
            if best is None:
                raise
            break
        warps = ceil_div(lanes * team.members, WARP * _SCHEDULERS * target.multiprocessors)
        time = body.cost * (warps + 0.5)  # a lone warp waits on itself
        if best and time >= best[0]:
            break
        best = time, team, body
    assert best
    return best[1:]


def _tile(job: LoopJob, seats: int) -> dict[int, int]:
    """Deals the seats out to the classes of lanes, from the fastest."""
    tile = {}
    for own in job.lanes:
        size = guessed(job.analysis.lanes[own])
        tiles = ceil_div(size, seats)
        tile[own] = (
            size
            if tiles == 1
            else min(round_up(ceil_div(size, tiles), 8), floor_power_of_two(seats))
        )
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
    lanes = math.prod(map(guessed, job.analysis.lanes.values()))
    # Few lanes go to smaller blocks, so that most multiprocessors get some.
    spread = floor_power_of_two(3 * lanes * team.members // (2 * target.multiprocessors))
    most_threads = max(min(budget.most_threads, spread), WARP)
    every = job.form.every if job.form.saved or job.form.replayed else 0
    most_steps = max(min(budget.most_steps, ceil_power_of_two(guessed(job.form.length))), every)
    wanted = max(min(_least_steps(budget, job), most_steps), every, min(4, most_steps))

    def shape(threads: int, steps: int, depth: int) -> Shape:
        tile = _tile(job, threads // team.members) | {STEP: steps, SPAN: steps // (every or steps)}
        return Shape(job, team, body, tile, depth)

    def halving(most: int, least: int) -> list[int]:
        return [most >> level for level in range((most // least).bit_length())]

    first = shape(most_threads, wanted, 2)
    threads = min(budget.resident_threads, target.most_threads, _REGISTERS // _registers(body))
    resident = max(min(ceil_div(first.blocks, target.multiprocessors), threads // first.threads), 1)
    for steps in halving(most_steps, wanted):
        if steps == wanted or shape(most_threads, steps, 1).stage_bytes <= budget.stage_bytes:
            for depth in range(budget.most_stages, 1, -1):
                yield shape(most_threads, steps, depth), resident
    for blocks in range(resident - 1, 1, -1):
        yield first, blocks
    for depth in 2, 1:
        for steps in halving(wanted, every or 1):
            for threads in halving(most_threads, WARP):
                yield shape(threads, steps, depth), 1


def tune(context: Context, job: LoopJob) -> tuple[Shape, LoopTuning, int]:
    """Also returns the blocks for a multiprocessor. It may raise Unsupported."""
    budget, target = context.budget(LoopBudget), context.target
    fitting = (
        own for own in _shapes(budget, job, target) if own[0].offsets[-1] <= target.room(own[1])
    )
    with contextlib.suppress(StopIteration):
        shape, resident = next(fitting)
        steps, every = shape.tile[STEP], shape.tile[STEP] // shape.tile[SPAN]
        unroll = floor_power_of_two(budget.unrolled_cost // (shape.body.cost + 1))
        unroll = min(unroll, budget.most_unrolled, every)
        facts = shape.seats, steps, shape.depth, every, unroll, shape.offsets[-1]
        return shape, LoopTuning(shape.threads, shape.team.members, *facts), resident
    raise Unsupported("one step of its xs and ys does not fit a block's shared memory")
