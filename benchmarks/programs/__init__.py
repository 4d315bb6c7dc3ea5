"""Whole programs, written as users write them. Each family has a module and a list of cases."""

from benchmarks.programs.fused import FUSED
from benchmarks.programs.loops import LEFT_TO_JAX, LOOPS
from benchmarks.programs.segments import SEGMENTS
from benchmarks.programs.styles import STYLE_GRADIENTS
from benchmarks.programs.wide import WIDE

FAMILIES = {
    "fused": FUSED,
    "loops": [*LOOPS, *LEFT_TO_JAX],
    "wide": WIDE,
    "segments": SEGMENTS,
    "styles": STYLE_GRADIENTS,
}
CASES = [case for family in FAMILIES.values() for case in family]
