"""Lays out a stream's box in shared memory. See cuda/kernels/loop/stream.cuh."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from jax_scan._backends.cuda.core.sizes import ceil_power_of_two, round_up
from jax_scan._backends.cuda.loop.job import FIELD, LoopJob, Stream
from jax_scan._operators.dtypes import C_TYPES
from jax_scan._operators.teams import Team

_VECTOR_BYTES, _BANK_BYTES, _HALF_THE_BANKS_BYTES = 16, 4, 64


@dataclasses.dataclass(frozen=True)
class Box:
    """Its axes are the stream's summed classes, and then its factors."""

    stream: Stream
    roles: list[int]
    extents: list[int]
    pitches: list[int]
    vector: int  # elements

    @classmethod
    def of(cls, job: LoopJob, stream: Stream, tile: Mapping[int, int], team: Team) -> "Box":
        """`tile` gives the extent of every role but the fields'."""
        factors, size = stream.factors, stream.array.dtype.itemsize
        roles = [*stream.summed, *(own.role for own in factors)]
        extents = [tile[own] for own in stream.summed]
        extents += [own.size if own.role == FIELD else tile[own.role] for own in factors]
        vector = _vector(job, stream, extents[len(stream.summed) :])

        # Adjacent teams start an odd number of units apart, so that they use different banks.
        unit = max(vector * size, _BANK_BYTES)
        if team.axes(stream.array.splits):
            unit = max(unit, min(ceil_power_of_two(team.width * size), _HALF_THE_BANKS_BYTES))
        unit, fastest = unit // size, next((own for own in job.lanes if tile[own] > 1), None)
        pitches, pitch = list[int](), 1
        for role, extent in zip(roles[::-1], extents[::-1], strict=True):
            if role == fastest and pitch > unit and pitch % vector == 0:
                pitch = (-(-pitch // unit) | 1) * unit
            pitches.insert(0, pitch)
            pitch *= extent
        return cls(stream, roles, extents, pitches, vector)

    @property
    def bytes(self) -> int:
        size = self.stream.array.dtype.itemsize
        return round_up(self.extents[0] * self.pitches[0] * size, _VECTOR_BYTES)

    def spell(self, lanes: Sequence[int], offset: int, threads: int) -> str:
        """Returns its C++ type."""
        first, count = len(self.stream.summed), len(self.roles)
        units = [1] * first + [own.unit for own in self.stream.factors]

        def axes(start: int, stop: int) -> str:
            facts = (
                (
                    lanes.index(role) if (role := self.roles[i]) >= 0 else role,
                    self.extents[i],
                    math.prod(self.extents[i + 1 : stop]),
                    self.pitches[i],
                    units[i],
                )
                for i in range(start, stop)
            )
            return "Axes<" + ", ".join(f"Axis<{', '.join(map(str, own))}>" for own in facts) + ">"

        is_separable = _is_separable(self.extents[first:], threads * self.vector)
        facts = offset, self.vector, str(is_separable).lower(), axes(first, count), axes(0, first)
        return f"Stream<{C_TYPES[self.stream.array.dtype.name]}, {', '.join(map(str, facts))}>"


def _vector(job: LoopJob, stream: Stream, extents: Sequence[int]) -> int:
    """Returns the most elements that always adjoin, are aligned, and lie all inside or outside."""
    run = 1
    for factor, extent in zip(stream.factors[::-1], extents[::-1], strict=True):
        if not job.is_fixed(factor):
            break
        run *= math.gcd(factor.size, extent)
        if factor.size != extent:
            break
    return math.gcd(run, _VECTOR_BYTES // stream.array.dtype.itemsize)


def _is_separable(extents: Sequence[int], per_pass: int) -> bool:
    """Whether adding `per_pass` elements to an index of fewer never carries into a slower axis."""
    if math.prod(extents) <= per_pass:
        return True
    for extent in extents[:0:-1]:
        if per_pass % extent:
            return extent % per_pass == 0
        per_pass //= extent
    return True
