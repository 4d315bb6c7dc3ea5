"""Writes the stages of a loop's body as C++, for cuda/kernels/loop/frame.cuh."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jax_scan._backends.cuda.core import functor
from jax_scan._operators import emit
from jax_scan._operators.dtypes import C_TYPES
from jax_scan._operators.ir import Scalar
from jax_scan._operators.stages import Stages


def _words(name: str, scalars: Sequence[Scalar]) -> dict[Scalar, str]:
    """Spells scalars that lie packed in a member of the frame."""
    pairs = zip(scalars, functor.offsets(scalars), strict=False)
    return {x: f"field<Held<{C_TYPES[x.dtype.name]}>>(frame.{name}, {at})" for x, at in pairs}


def write(stages: Stages, members: int, names: Mapping[tuple[str, Any], Any]) -> str:
    """Returns `LoopBody`. `names` has each stream's type, and each other array's number."""

    def spell(given: Mapping[Scalar, str], x: Scalar, *arguments: str) -> str:
        kind, listed = C_TYPES[x.dtype.name], ", ".join(arguments)
        match x.op:
            case _ if x in given:
                return given[x]
            case "load" | "lane":
                return f"frame.template load<{kind}>({names[x.op, x.value]}, {listed or 0})"
            case "read":
                return f"frame.template read<{names[x.op, x.value]}>({listed})"
            case "write" if x.value[0] == "final":
                return f"frame.template store<{kind}>({names[x.value]}, {listed})"
            case "write":
                return f"frame.template write<{names[x.value]}>({listed})"
            case "from_member":
                return f"from_member<{members}>({listed})"
        return "frame.member" if x.op == "member" else f"exchange({listed})"

    def method(
        kind: str, name: str, results: Sequence[Scalar], given: Mapping[Scalar, str]
    ) -> list[str]:
        own = functools.partial(spell, given)
        if kind == "void":
            lines = [f"    {line}" for line in emit.statements(results, own, given)[0]]
        else:
            lines = functor.returning(kind, results, own, given)
        return [
            "  template <class Frame>",
            f"  static {kind} {name}(const Frame& frame) {{",
            *lines,
            "  }",
        ]

    packed = {
        "Fixed": stages.fixed,
        "Prepared": stages.prepared,
        "Replayed": stages.replayed,
        "State": stages.next_carry + stages.outputs,
    }
    fixed, carry = _words("fixed", stages.fixed), _words("state", stages.carry)
    at_a_step = (
        fixed | _words("prepared", stages.prepared) | carry | _words("replayed", stages.replayed)
    )
    state = _words("state", packed["State"])
    lines = [
        "struct LoopBody {",
        *(
            f"  using {name} = Fields<{functor.offsets(own)[-1] or 1}>;"
            for name, own in packed.items()
        ),
        f"  static constexpr bool kPrepares = {str(bool(stages.prepared)).lower()};",
        f"  static constexpr bool kReplays = {str(bool(stages.replayed)).lower()};",
        *method("Fixed", "fix", stages.fixed, {}),
        *method("State", "start", stages.start, {}),
        *method("Prepared", "prepare", stages.prepared, fixed),
        *method("Replayed", "restore", stages.restore, {}),
        *method("Replayed", "replay", stages.replay, at_a_step),
        *method("State", "step", packed["State"], at_a_step),
        *method("void", "put", stages.put, {x: state[x] for x in stages.outputs}),
        *method("void", "save", stages.save, carry),
        *method("void", "finish", stages.finish, carry),
        "};",
    ]
    return "\n".join(lines)
