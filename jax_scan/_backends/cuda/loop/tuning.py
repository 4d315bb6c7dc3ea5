"""Chooses a loop's tile of lanes, and how far ahead it fetches."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from jax_scan._backends.context import Context, Target
from jax_scan._backends.cuda.core.sizes import (
    REGISTERS,
    WARP,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
    round_up,
)
from jax_scan._backends.cuda.loop.boxes import Box
from jax_scan._backends.cuda.loop.job import SPAN, STEP, Factor, LoopJob
from jax_scan._backends.cuda.loop.team_tuning import (
    LoopBudget,
    busiest_warps,
    choose_team,
    halving,
    registers,
)
from jax_scan._operators import Unsupported
from jax_scan._operators.emit import held
from jax_scan._operators.loop import guessed
from jax_scan._operators.stages import Stages, word_count
from jax_scan._operators.teams import Team

_PREPARED_COST = 640  # of the steps that a member prepares together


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
    helped: bool  # as many threads again do the work around the steps


@dataclasses.dataclass(frozen=True)
class Shape:
    """A block's share of the work, and the layout of its shared memory."""

    job: LoopJob
    team: Team
    body: Stages
    tile: dict[int, int]  # the extent of each role
    depth: int  # the chunks of inputs that it holds
    is_helped: bool = False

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
    def board_bytes(self) -> int:
        return max((own.board_bytes for own in self.body.statements), default=0)

    @property
    def prepared_owners(self) -> int:
        """The teams of a block, and as many more as keep a warp's writes in different banks."""
        return (self.threads + WARP) // self.team.members

    @property
    def prepared_at_once(self) -> int:
        return min(floor_power_of_two(_PREPARED_COST // (self.body.prepared_cost + 1)), 8)

    @functools.cached_property
    def offsets(self) -> list[int]:
        """Where each part of shared memory after the inputs starts, and the end."""
        body, steps = self.body, self.tile[STEP]
        sizes = (
            self.depth * self.stage_bytes,
            sum(box.bytes for box in (*self.outputs, *self.widened.values())),
            round_up(4 * word_count(body.prepared) * steps * self.prepared_owners, 16),
            4 * word_count(body.replayed) * self.job.form.every * self.threads,
            4 * round_up(len(body.kept), 4) * self.threads,
            self.board_bytes * (self.threads // self.team.members),
        )
        return list(itertools.accumulate(sizes))

    @property
    def shared_bytes(self) -> int:
        """Helpers work on a second copy of all that follows the inputs."""
        return self.offsets[-1] + self.is_helped * (self.offsets[-1] - self.offsets[0])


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
    team, body = choose_team(budget, job, target)
    # Few lanes go to smaller blocks, so that most multiprocessors get some.
    spread = 3 * job.lane_count * team.members // (2 * target.multiprocessors)
    most_threads = budget.most_threads if team.members == 1 else budget.most_team_threads
    least_threads = max(team.members, WARP)  # a team of several warps has a block to itself
    most_threads = min(most_threads, floor_power_of_two(spread)) if team.members <= WARP else 0
    most_threads = max(most_threads, least_threads)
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
        threads = min(budget.resident_threads, target.most_threads, REGISTERS // registers(body))
        return max(min(ceil_div(own.blocks, target.multiprocessors), threads // own.threads), 1)

    def with_fewer_resident(own: Shape) -> Iterator[tuple[Shape, int]]:
        most = resident(own)
        return ((own, blocks) for blocks in range(most, min(most, 2) - 1, -1))

    first = shape(most_threads, wanted, 2)
    if length <= min(2 * run, most_steps):  # whole lanes then lie in one piece, with no ragged edge
        yield from with_fewer_resident(shape(least_threads, most_steps, 1))
    is_plain = not (body.is_wide or body.replayed or body.kept)
    if body.prepared and is_plain and busiest_warps(job, team, target) == 1:
        for steps in halving(most_steps, wanted)[:2]:  # shorter chunks lose what helpers gain
            if length > budget.helped_stages * steps:
                own = shape(most_threads, steps, budget.helped_stages)
                yield dataclasses.replace(own, is_helped=True), resident(first)
    for steps in halving(most_steps, wanted):
        size = shape(most_threads, steps, 1).stage_bytes
        if steps == wanted or size <= budget.stage_bytes:
            deepest = min(
                max(budget.fetched_bytes // (size * resident(first) + 1), 3), budget.most_stages
            )
            yield from (
                (shape(most_threads, steps, depth), resident(first))
                for depth in range(deepest, 1, -1)
            )
    for threads in halving(most_threads, least_threads):
        yield from with_fewer_resident(shape(threads, wanted, 2))
    for depth in 2, 1:
        for steps in halving(wanted, every or 1):
            for threads in halving(most_threads, least_threads):
                yield shape(threads, steps, depth), 1


def _unrolled_steps(budget: LoopBudget, body: Stages) -> int:
    steps = (
        1
        if body.is_wide or body.cost > budget.lone_cost
        else budget.unrolled_cost // (body.cost + 1)
    )
    return floor_power_of_two(min(steps, budget.most_unrolled))


def tune(context: Context, job: LoopJob) -> tuple[Shape, LoopTuning, int]:
    """Also returns the blocks for a multiprocessor. It may raise Unsupported."""
    budget, target = context.budget(LoopBudget), context.target
    for shape, resident in _shapes(budget, job, target):
        if shape.shared_bytes <= target.room(resident):
            steps = shape.tile[STEP]
            every = job.form.every if job.form.saved or job.form.replayed else steps
            unroll = min(_unrolled_steps(budget, shape.body), floor_power_of_two(every))
            lanes = shape.threads, shape.team.members, shape.seats
            facts = *lanes, steps, shape.depth, every, unroll, shape.shared_bytes, shape.is_helped
            return shape, LoopTuning(*facts), resident
    raise Unsupported("one step of its xs and ys does not fit a block's shared memory")
