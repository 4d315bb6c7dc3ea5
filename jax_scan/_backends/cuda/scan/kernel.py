"""One use of device_scan.cuh: its tile, its source, its scratch and its launch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core import custom_call
from jax_scan._backends.cuda.core.custom_call import Plan
from jax_scan._backends.cuda.core.program import Entry, Program, Value, address
from jax_scan._backends.cuda.core.sizes import Actual, Expected, ceil_div
from jax_scan._backends.cuda.core.source import generate
from jax_scan._backends.cuda.scan import tile as scan_tile
from jax_scan._backends.cuda.scan import tuning as scan_tuning
from jax_scan._backends.cuda.scan.tile import Footprint, ScanTuning
from jax_scan._shared.forms import BoundaryKind


@dataclasses.dataclass(frozen=True)
class ScanKernel:
    """What a scan computes, and how its buffers reach the kernel. Buffer 0 has the full shape."""

    name: str
    types: dict[str, str]
    footprint: Footprint
    arguments: list[Value | int]  # the fields of ScanTile's Arguments
    aligned: list[int]  # the buffers that move in vectors
    scratch: int  # its buffer's number
    reverse: bool
    boundary_kind: BoundaryKind | None = None
    exclusive: bool = False
    is_adjoint: bool = False
    has_result: bool = True
    functor: str = ""

    def plan(self, context: Context, shape: Sequence[Any], axis: int) -> Plan:
        tuning = scan_tuning.tune(context, Expected.of(context, shape, axis), self.footprint)
        resident = scan_tile.resident_blocks(tuning, self.footprint, context.target)
        entry = Entry(self.name, "run", tuning.threads, resident, tuning.cluster)
        program = self._program(entry, tuning, Actual.of(len(shape), axis))
        return Plan(
            custom_call.SCAN_BY_KEY if self.boundary_kind else custom_call.SCAN,
            generate("scan/Scan", self.types, self._constants(tuning), program, self.functor),
            program,
            tuning,
            self._scratch_shape(tuning, shape[axis]),
        )

    def _constants(self, tuning: ScanTuning) -> dict[str, int | str]:
        return {
            "boundary_kind": self.boundary_kind or "no_boundaries",
            "exclusive": self.exclusive,
            "reverse": self.reverse,
            "adjoint": self.is_adjoint,
            "has_result": self.has_result,
            **dataclasses.asdict(tuning),
            "adjacent_lanes": tuning.adjacent_lanes,
            "bare": self.footprint.is_bare,
            "shared_bytes": scan_tile.shared_bytes(tuning, self.footprint),
        }

    def _program(self, entry: Entry, tuning: ScanTuning, actual: Actual) -> Program:
        outer, n, inner = actual
        down, across = ceil_div(outer, tuning.slices), ceil_div(inner, tuning.columns)
        links = ceil_div(n, tuning.steps)
        blocks = down * across * (links if tuning.group else tuning.cluster)

        program = Program()
        program.require_aligned(self.aligned)
        if tuning.spans:
            program.require(inner <= tuning.columns, "the array is wider than its plan allows")
        chain: list[Value | int] = [0]
        if tuning.group:
            per_row = scan_tile.scratch_bytes(tuning, self.footprint, links - links.at_most(1))
            groups, tiles, lasts = (outer * inner * size for size in per_row)
            program.require_scratch(self.scratch, groups + tiles + lasts)
            program.fill(self.scratch, groups + tiles + lasts)  # XLA's buffers are dirty
            start = address(self.scratch)  # the slots of wider words come first
            chain = [start + groups, start, start + groups + tiles]
        else:
            too_long = "the scanned axis is longer than its plan allows"
            program.require(links <= tuning.cluster, too_long)

        arguments = [*self.arguments, outer, n, inner, down, links, across, *chain]  # ScanArguments
        shared_bytes = scan_tile.shared_bytes(tuning, self.footprint)
        program.launch(entry, blocks, shared_bytes, arguments)
        return program

    def _scratch_shape(self, tuning: ScanTuning, n: Any) -> tuple[Any, ...]:
        if not tuning.group:
            return ()
        senders = jax.core.max_dim(n - 1, 0) // tuning.steps
        words = sum(scan_tile.scratch_bytes(tuning, self.footprint, senders)) // 4
        return (jax.core.max_dim(words, 1),)
