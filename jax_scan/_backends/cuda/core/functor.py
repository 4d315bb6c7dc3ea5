"""Generates the functors of users' operators and comparators."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from jax_scan._operators import emit
from jax_scan._operators.analysis import Array
from jax_scan._operators.dtypes import C_TYPES, words
from jax_scan._operators.ir import Scalar

_CHEAP = 4  # operations, as in a recurrence


def first_words(arrays: Sequence[Array]) -> list[int]:
    """Where each array's fields start in a state, and last, the state's size."""
    return list(itertools.accumulate((array.words for array in arrays), initial=0))


def _reader(
    leaves: Mapping[int, int], captured: Sequence[int], sides: str, *, raw: bool
) -> Callable[[Scalar, str], str]:
    def read(x: Scalar, index: str) -> str:
        kind = C_TYPES[x.dtype.name]
        if x.op == "load":
            return f"load<{kind}>(captured[{captured.index(x.value)}], {index})"
        side, leaf, field = x.value
        place = f"{sides[side]}, {leaves[leaf] + field * words(x.dtype)}"
        return f"hold(field<{kind}>({place}))" if raw else f"field<Held<{kind}>>({place})"

    return read


def _struct(head: str, signature: str, body: Sequence[str]) -> str:
    lines = [f"struct {head} {{", "  template <class Operand>", f"  static {signature} {{"]
    return "\n".join([*lines, *(f"    {line}" for line in body), "  }", "};"])


def operator(results: Mapping[int, Sequence[Scalar]], captured: Sequence[int]) -> str:
    """`results` has the fields of each leaf of the state, in the state's order."""
    fields = [field for leaf in results.values() for field in leaf]
    offsets = list(itertools.accumulate((words(field.dtype) for field in fields), initial=0))
    starts = itertools.accumulate(map(len, results.values()), initial=0)
    leaves = {leaf: offsets[start] for leaf, start in zip(results, starts, strict=False)}
    body, names = emit.statements(fields, _reader(leaves, captured, "ab", raw=False))
    body.append("State c;")
    body += [
        f"set_field(c.words + {at}, {name});" for at, name in zip(offsets, names, strict=False)
    ]
    is_cheap = str(emit.cost(fields) <= _CHEAP).lower()
    return _struct(
        f"Operator : GeneratedOperator<{offsets[-1]}, {is_cheap}>",
        "State combine(const Operand& a, const Operand& b, const void* const* captured = nullptr)",
        [*body, "return c;"],
    )


def comparator(
    verdict: Scalar, keys: Sequence[Array], captured: Sequence[int], *, descending: bool
) -> str:
    """Items hold their keys' own bits, so that sorted keys keep them."""
    leaves, sides = dict(enumerate(first_words(keys))), "ba" if descending else "ab"
    body, (name,) = emit.statements([verdict], _reader(leaves, captured, sides, raw=True))
    signature = "bool test(const Operand& a, const Operand& b, const void* const* captured)"
    return _struct("Comparator", signature, [*body, f"return {name};"])
