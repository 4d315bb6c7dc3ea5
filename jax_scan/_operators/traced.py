"""A user's operator or comparator, traced once, in the form that a primitive holds."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_scan._operators.analysis import Analysis, analyse
from jax_scan._operators.flatten import flatten
from jax_scan._operators.recognise import Builtin, recognise
from jax_scan._operators.replay import Replayed
from jax_scan._operators.signature import Signature


class Route(NamedTuple):
    """Which leaves of an operator run as builtin scans, and which by its own function."""

    builtin: dict[int, Builtin]
    generated: list[int]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Traced(Replayed):
    """A function that a kernel can run."""

    analysis: Analysis
    check: Callable[[Analysis], None]  # raises Unsupported past the limits of that kernel

    def __post_init__(self) -> None:
        self.check(self.analysis)

    @classmethod
    def of(cls, jaxpr: Any, signature: Signature, check: Callable[[Analysis], None]) -> "Traced":
        return cls(jaxpr, analyse(flatten(jaxpr), signature), check)

    def route(self, wanted: Sequence[int]) -> Route:
        """Makes a float leaf builtin whenever it can be, for the guarantees and the derivatives.

        An integer one is builtin only if all are, since it can share a generated leaf's kernel.
        """
        found = {i: builtin for i in wanted if (builtin := recognise(self.analysis)[i])}
        if len(found) < len(wanted):
            found = {i: builtin for i, builtin in found.items() if self.is_inexact(i)}
        return Route(found, [i for i in wanted if i not in found])

    def is_inexact(self, leaf: int) -> bool:
        return jnp.issubdtype(self.analysis.leaves[leaf].dtype, jnp.inexact)

    def _with_jaxpr(self, jaxpr: Any) -> "Traced":
        flat = dataclasses.replace(flatten(jaxpr), is_heavy=self.analysis.flat.is_heavy)
        return Traced(jaxpr, analyse(flat, self.analysis.signature), self.check)

    def _traits(self) -> Hashable:
        return self.analysis.signature, self.analysis.flat.is_heavy
