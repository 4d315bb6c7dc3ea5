"""Names the arguments and results of a function that is compiled into a kernel."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

Groups = tuple[tuple[str, int], ...]  # the name of each group, and how many arrays it has
OPERANDS = "earlier", "later"


class Signature(NamedTuple):
    """The arrays that the function captures follow its `inputs`."""

    inputs: Groups
    outputs: Groups
    alike: tuple[tuple[str, ...], ...]  # sets of groups whose arrays correspond, one to one

    @classmethod
    def operator(cls, leaves: int) -> "Signature":
        inputs = tuple((name, leaves) for name in OPERANDS)
        return cls(inputs, (("state", leaves),), ((*OPERANDS, "state"),))

    @classmethod
    def comparator(cls, keys: int) -> "Signature":
        return cls((("a", keys), ("b", keys)), (("verdict", 1),), (("a", "b"),))

    @classmethod
    def loop(cls, replayed: int, carries: int, xs: int, ys: int) -> "Signature":
        inputs = ("replayed", replayed), ("carry", carries), ("x", xs)
        outputs = ("next_replayed", replayed), ("next_carry", carries), ("y", ys)
        return cls(inputs, outputs, (("replayed", "next_replayed"), ("carry", "next_carry")))

    def alike_values(self, flat: Any) -> list[tuple[Any, ...]]:
        """Returns the sets of a flat function's values that are one array."""
        values = grouped(self.inputs, flat.inputs) | grouped(self.outputs, flat.outputs)
        sets = (zip(*(values[name] for name in names), strict=True) for names in self.alike)
        return list(itertools.chain.from_iterable(sets))

    @property
    def arity(self) -> int:
        return sum(size for _, size in self.inputs)


def grouped(groups: Groups, flat: Sequence[T]) -> dict[str, list[T]]:
    """Deals the first items of `flat` out to `groups`."""
    items = iter(flat)
    return {name: list(itertools.islice(items, size)) for name, size in groups}
