"""How the scan kernel reads an operand that may be broadcast. See scan_operand.cuh."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from jax_scan._backends.cuda.core.program import Value, address
from jax_scan._backends.cuda.core.sizes import volume
from jax_scan._backends.cuda.scan.tile import Stage


def _axis_groups(
    shape: Sequence[Any], full: Sequence[Any], axes: range
) -> tuple[list[range], bool]:
    """Returns the groups of adjacent `axes` along which an operand varies, and if those are all."""
    real = [i for i in axes if full[i] != 1]
    groups = [list(group) for _, group in itertools.groupby(real, lambda i: shape[i] == 1)]
    varying = [range(group[0], group[-1] + 1) for group in groups if shape[group[0]] != 1]
    return varying, len(varying) == len(groups)


@dataclasses.dataclass(frozen=True)
class Access:
    """The way to one operand: through shared memory if it has a `stage`, else directly."""

    c_type: str
    axis: int
    rank: int
    outer_groups: list[range]
    has_steps: bool
    inner_groups: list[range]
    stage: Stage | None

    @classmethod
    def of(
        cls,
        c_type: str,
        size: int,
        shape: Sequence[Any],
        full: Sequence[Any],
        axis: int,
        *,
        stages: bool,
    ) -> "Access":
        """Chooses the way to elements of `size` bytes, whose `shape` broadcasts to `full`."""
        rank = len(full)
        outer, has_outer = _axis_groups(shape, full, range(axis))
        inner, has_inner = _axis_groups(shape, full, range(axis + 1, rank))
        has_steps = shape[axis] == full[axis]
        stage = None
        if stages and has_steps and (has_outer or not outer) and (has_inner or not inner):
            stage = Stage(size, has_outer, has_inner)
        return cls(c_type, axis, rank, outer, has_steps, inner, stage)

    def spelling(self) -> str:
        if self.stage:
            kind, facts = "Staged", f"{self.stage.has_outer}, {self.stage.has_inner}"
        else:
            kind = "Direct"
            facts = f"{len(self.outer_groups)}, {self.has_steps}, {len(self.inner_groups)}"
        return f"{kind}<{self.c_type}, {facts.lower()}>"

    def arguments(self, buffer: int) -> list[Value]:
        """Returns the fields of this operand's Argument. Buffer 0 has the full shape."""

        def size(of: int, start: int, stop: int) -> Value:
            return volume(of, range(start, stop), self.axis, self.rank)

        if self.stage:
            return [address(buffer)]
        fields = [address(buffer), size(buffer, self.axis + 1, self.rank)]
        for group in self.outer_groups + self.inner_groups:
            divisor = size(0, group.stop, self.axis if group.start < self.axis else self.rank)
            fields += [
                divisor,
                size(0, group.start, group.stop),
                size(buffer, group.stop, self.rank),
            ]
        return fields
