"""A user's operator or comparator, traced once, in the form that a primitive holds."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from jax_scan._operators.analysis import Analysis, analyse
from jax_scan._operators.flatten import FlatFunction, flatten
from jax_scan._operators.recognise import Builtin, recognise
from jax_scan._operators.replay import Replayed

_recognise = functools.lru_cache(maxsize=128)(recognise)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Traced(Replayed):
    """A function that a kernel can run, of `count` leaves twice and then its captured arrays."""

    count: int
    compares: bool
    flat: FlatFunction
    analysis: Analysis

    @classmethod
    def of(cls, jaxpr: Any, count: int, *, compares: bool = False) -> "Traced":
        """Raises Unsupported if there is no kernel for it."""
        flat = flatten(jaxpr)
        return cls(jaxpr, count, compares, flat, analyse(flat, count, compares=compares))

    @property
    def captured(self) -> int:
        return len(self.flat.inputs) - 2 * self.count

    @property
    def builtins(self) -> list[Builtin | None]:
        # The equations follow only the GPU's branches, but what is known serves every platform.
        if self.flat.depends_on_platform:
            return [None] * self.count
        return _recognise(self.analysis)

    def are_builtin(self, leaves: Iterable[int]) -> bool:
        return all(self.builtins[leaf] for leaf in leaves)

    def is_builtin_float(self, leaf: int) -> bool:
        """Whether the leaf needs a built-in scan, for its guarantees and its derivatives."""
        is_inexact = jnp.issubdtype(self.analysis.leaves[leaf].dtype, jnp.inexact)
        return is_inexact and self.builtins[leaf] is not None

    def is_recurrence_and_gates(self, leaves: Sequence[int]) -> bool:
        """Whether `leaves` are a recurrence and then its gates, of one inexact type."""
        builtin, dtypes = self.builtins[leaves[0]], {self.analysis.leaves[i].dtype for i in leaves}
        is_pair = builtin is not None and list(leaves[1:]) == [builtin.gate]
        return is_pair and len(dtypes) == 1 and self.is_builtin_float(leaves[0])

    def _with_jaxpr(self, jaxpr: Any) -> "Traced":
        flat = dataclasses.replace(flatten(jaxpr), is_heavy=self.flat.is_heavy)
        analysis = analyse(flat, self.count, compares=self.compares)
        return dataclasses.replace(self, jaxpr=jaxpr, flat=flat, analysis=analysis)

    def _traits(self) -> Hashable:
        return self.count, self.compares, self.flat.is_heavy
