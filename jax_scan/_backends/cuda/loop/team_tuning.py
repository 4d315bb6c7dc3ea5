"""Chooses the team that holds a lane of a loop, or leaves the loop to XLA if that is faster."""

import dataclasses
import math

from jax_scan._backends.context import Target
from jax_scan._backends.cuda.core.sizes import KIB, REGISTERS, WARP, ceil_div, ceil_power_of_two
from jax_scan._backends.cuda.loop.job import LoopJob
from jax_scan._operators import Unsupported
from jax_scan._operators.loop import MOST_WIDTH
from jax_scan._operators.stages import Stages, stage, state_words, word_count
from jax_scan._operators.teams import Team

_MOST_WORDS = 192  # of the carries that one thread holds
_SCHEDULERS = 4  # of a multiprocessor
_LATENCY_WARPS = 2.7  # with so many warps preparing steps, a scheduler waits as long as it works
_MOST_RELOADED_WORDS = 1600  # in each step, by the warps of a scheduler
_NEAR = 1.05  # a smaller team is taken if it is estimated to be no more than this much slower

_MOST_MEMBERS, _MOST_TERMS = 512, 2**18  # of a wide team, and of all its folds in one step
_SPARE_REGISTERS = 40  # of a member, for all but its fixed values and its carries
_STREAM_BYTES = 48 * KIB  # of shared memory, which fixed values leave to the streams
# Cycles of one step: of a barrier, and in XLA of the loop itself, a fold and a factorisation.
_BARRIER_CYCLES, _XLA_STEP_CYCLES, _XLA_FOLD_CYCLES, _XLA_ROUTINE_CYCLES = 40, 2500, 4000, 15000
# What one multiprocessor does in a cycle: XLA's multiplications, and words from the cache.
_XLA_TERMS, _CACHED_WORDS = 64, 8
_STALLS = 1.2  # a wide team takes this much longer than its instructions and waits add up to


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
    helped_stages: int = 4  # of a block with helpers, which a loop of no more chunks does without
    run_bytes: int = 256  # wanted of each lane at once, where its steps adjoin
    unrolled_cost: int = 1600  # of the steps that are unrolled together
    most_unrolled: int = 16
    lone_cost: int = 700  # a costlier step gains nothing from unrolling, and is slow to compile
    wide_terms: int = 2048  # of a lane's folds and routines, past which its team is wide
    member_terms: int = 96  # of a wide team's heaviest fold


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
    teams = (Team(width, members) for members in halving(most, most if budget.members else 1))
    return [team for team in teams if state_words(analysis, team) <= _MOST_WORDS]


def halving(most: int, least: int) -> list[int]:
    return [most >> level for level in range((most // least).bit_length())]


def registers(body: Stages) -> int:
    """Estimates what a thread needs, rounded up to a power of two."""
    needed = 48 + 2 * word_count(body.carry + body.replayed + body.outputs) + word_count(body.fixed)
    return min(ceil_power_of_two(needed + body.cost // 32), 256)


def busiest_warps(job: LoopJob, team: Team, target: Target) -> int:
    """Counts those of the busiest scheduler."""
    return ceil_div(job.lane_count * team.members, WARP * _SCHEDULERS * target.multiprocessors)


def _shuffling_team(budget: LoopBudget, job: LoopJob, target: Target) -> tuple[Team, Stages]:
    """Takes the team with the shortest step on the busiest scheduler."""
    best: tuple[float, Team, Stages] | None = None
    for team in _teams(budget, job):
        try:  # without a width, the stages of all teams are the same
            body = stage(job.analysis, team if team.width else Team(0, min(team.members, 2)))
        except Unsupported:
            if best is None:
                raise
            break
        warps = busiest_warps(job, team, target)
        prepared = body.prepared_cost / team.members * math.hypot(warps, _LATENCY_WARPS)
        time = (1 + body.cost) * warps + prepared
        # A smaller team has a longer step, which past a point takes many seconds to compile.
        if best and (time > _NEAR * best[0] or (team.width and body.cost > budget.lone_cost)):
            break
        best = min(time, best[0] if best else time), team, body
    assert best
    _, team, body = best
    if team.width and body.reloaded_words * busiest_warps(job, team, target) > _MOST_RELOADED_WORDS:
        raise Unsupported(
            "its matrices overflow the registers, so with this many lanes XLA is faster"
        )
    return team, body


def _check_speed(job: LoopJob, members: int, body: Stages, target: Target) -> None:
    """XLA takes all lanes' products in one, and computes once what each wide team would repeat."""
    lanes = ceil_div(job.lane_count, target.multiprocessors)
    work = job.analysis.work_of_all_lanes(target.multiprocessors)
    issued = (
        body.cost * members / (WARP * _SCHEDULERS) + body.reloaded_words * members / _CACHED_WORDS
    )
    waits = sum(_BARRIER_CYCLES * own.barriers + own.routine_cycles for own in body.statements)
    resident = target.resident_blocks(members, among=REGISTERS // registers(body))
    ours = max(issued * lanes, (2 * body.cost + waits) * ceil_div(lanes, resident))
    launches = (
        _XLA_STEP_CYCLES + _XLA_FOLD_CYCLES * work.folds + _XLA_ROUTINE_CYCLES * work.routines
    )
    # Each of XLA's kernels moves the largest array through memory, and its solves are slow.
    passes = work.terms / _XLA_TERMS + work.largest * (1 + work.folds / 2 + 16 * work.routines)
    if _STALLS * ours > launches + passes:
        raise Unsupported("its lanes are so many, or so wide, that XLA is faster")


def _wide_team(budget: LoopBudget, job: LoopJob, target: Target) -> tuple[Team, Stages]:
    """Gives a member one element of a carry if lanes are few, and four if they fill the GPU."""
    work = job.analysis.work
    if work.terms > _MOST_TERMS:
        raise Unsupported(f"a lane's step has {work.terms} terms, and a kernel takes {_MOST_TERMS}")
    idle = target.multiprocessors * target.most_threads // job.lane_count
    state = max((job.analysis.array(x).fields for x in job.analysis.states), default=1)
    elements = max(min(state, idle), work.largest // 4)
    members = ceil_power_of_two(max(elements, work.heaviest // budget.member_terms, WARP))
    team = Team(members=min(budget.members or members, _MOST_MEMBERS), is_wide=True)
    body = stage(job.analysis, team)

    held = word_count(body.carry + body.replayed + body.outputs)
    in_registers = min(REGISTERS // team.members, 255) - _SPARE_REGISTERS - 2 * held
    room = target.shared_bytes - _STREAM_BYTES - 4 * job.form.every * team.members * held
    body = body.keeping(in_registers, max(room // (16 * team.members), 0) * 4)
    _check_speed(job, team.members, body, target)
    return team, body


def choose_team(budget: LoopBudget, job: LoopJob, target: Target) -> tuple[Team, Stages]:
    """Shuffles are faster than a board, but only while each member needs few of them."""
    analysis, work = job.analysis, job.analysis.work
    sides = (own.pieces for x in analysis.states for own in analysis.splits[x])
    if max([work.longest, *sides]) <= MOST_WIDTH and work.terms <= budget.wide_terms:
        try:
            return _shuffling_team(budget, job, target)
        except Unsupported:
            if work.largest <= 1:  # a wide team would have no array to spread
                raise
    return _wide_team(budget, job, target)
