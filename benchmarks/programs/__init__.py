"""Whole programs, written as users write them. Each family has a module and a list of cases."""

from benchmarks.programs.loops import LEFT_TO_JAX, LOOPS

CASES = [*LOOPS, *LEFT_TO_JAX]
