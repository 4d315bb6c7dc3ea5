"""A user's operator or comparator, traced once, in the form that a primitive holds."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from jax_scan._operators.analysis import Analysis, analyse
from jax_scan._operators.flatten import Steps, flatten
from jax_scan._operators.recognise import Known, recognise
from jax_scan._operators.replay import Replayed

_recognise = functools.lru_cache(maxsize=128)(recognise)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Traced(Replayed):
    """A function that a kernel can run, of `count` leaves twice and then its closed-over arrays."""

    count: int
    compares: bool
    steps: Steps
    analysis: Analysis

    @classmethod
    def of(cls, jaxpr: Any, count: int, *, compares: bool = False) -> "Traced":
        """Raises Unsupported if there is no kernel for it."""
        steps = flatten(jaxpr)
        return cls(jaxpr, count, compares, steps, analyse(steps, count, compares=compares))

    @property
    def closed_over(self) -> int:
        return len(self.steps.inputs) - 2 * self.count

    @property
    def known(self) -> list[Known | None]:
        # The steps follow only the GPU's branches, but what is known serves every platform.
        if self.steps.depends_on_platform:
            return [None] * self.count
        return _recognise(self.analysis)

    def are_known(self, leaves: Iterable[int]) -> bool:
        return all(self.known[leaf] for leaf in leaves)

    def is_known_float(self, leaf: int) -> bool:
        """Whether the leaf needs a built-in scan, for its guarantees and its derivatives."""
        is_inexact = jnp.issubdtype(self.analysis.leaves[leaf].dtype, jnp.inexact)
        return is_inexact and self.known[leaf] is not None

    def is_recurrence_and_gates(self, leaves: Sequence[int]) -> bool:
        """Whether `leaves` are a recurrence and then its gates, of one inexact type."""
        known, dtypes = self.known[leaves[0]], {self.analysis.leaves[i].dtype for i in leaves}
        is_pair = known is not None and list(leaves[1:]) == [known.gate]
        return is_pair and len(dtypes) == 1 and self.is_known_float(leaves[0])

    def _with_jaxpr(self, jaxpr: Any) -> "Traced":
        steps = dataclasses.replace(flatten(jaxpr), is_heavy=self.steps.is_heavy)
        analysis = analyse(steps, self.count, compares=self.compares)
        return dataclasses.replace(self, jaxpr=jaxpr, steps=steps, analysis=analysis)

    def _traits(self) -> Hashable:
        return self.count, self.compares, self.steps.is_heavy
