"""Flattens a jaxpr into a hashable list of equations, with no calls, branches or loops.

Equations are JAX's primitives. Those that only rearrange are reduced to a few.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal
from jax.interpreters import partial_eval

from jax_scan._operators import keys
from jax_scan._operators.ir import MOST_ATTEMPTS, MOST_SCALARS, Unsupported

HEAVY_SCOPE = "jax_scan_heavy"
SPARING_DOT = "jax_scan_sparing_dot"  # a jitted function that ends in a product of its operands

CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr", "eval_jaxpr": "call_jaxpr"}
CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}
_IDENTITIES = {
    *("copy", "name", "optimization_barrier", "pvary", "reshard", "sharding_constraint"),
    "jax_scan_fallback",
}
# For each of jax_scan's own primitives, by name, a function that computes it with JAX's.
SPELLINGS: dict[str, Callable[..., Any]] = {}


class Value(NamedTuple):
    number: int
    shape: tuple[Any, ...]
    dtype: np.dtype


class Equation(NamedTuple):
    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    params: tuple[tuple[str, Any], ...]

    def param(self, name: str) -> Any:
        return dict(self.params).get(name)


@dataclasses.dataclass(frozen=True)
class FlatFunction:
    """Two functions with equal equations compute the same, though their derivatives may differ."""

    inputs: tuple[Value, ...]
    constants: tuple[tuple[Value, bytes], ...]
    equations: tuple[Equation, ...]
    outputs: tuple[Value, ...]
    is_heavy: bool
    depends_on_platform: bool  # if so, these are a GPU's equations

    def giving(self, outputs: Sequence[Value]) -> "FlatFunction":
        """Returns what those of its values need of it, inputs included."""
        needed, equations = set(outputs), []
        for equation in reversed(self.equations):
            if needed.intersection(equation.outputs):
                needed.update(equation.inputs)
                equations.append(equation)
        return dataclasses.replace(
            self,
            inputs=tuple(x for x in self.inputs if x in needed),
            constants=tuple(item for item in self.constants if item[0] in needed),
            equations=tuple(equations[::-1]),
            outputs=tuple(outputs),
        )


def loop_counts(params: Any) -> tuple[int, int]:
    """Returns how many arrays one of JAX's `scan` equations captures, and how many it carries."""
    if "ft_in" not in params:  # before JAX 0.11
        return params["num_consts"], params["num_carry"]
    captured, carried, _ = (len(list(part)) for part in params["ft_in"].unpack())
    return captured, carried


def keeps_precision(dtype: np.dtype, exponent_bits: int, mantissa_bits: int) -> bool:
    info = jax.dtypes.finfo(dtype)
    return exponent_bits >= info.nexp and mantissa_bits >= info.nmant


class Flattener:
    def __init__(self, most_steps: int) -> None:
        self.numbers, self.attempts, self.most_steps = itertools.count(), 0, most_steps
        self.constants: dict[Value, bytes] = {}
        self.equations: list[Equation] = []
        self.is_heavy = self.depends_on_platform = False

    def new(self, shape: Sequence[Any], dtype: Any) -> Value:
        return Value(next(self.numbers), tuple(shape), keys.held_as(dtype))

    def constant(self, content: Any, aval: Any) -> Value:
        if not isinstance(aval.dtype, np.dtype):
            raise Unsupported(f"it has values of type {aval.dtype}")
        value = self.new(aval.shape, aval.dtype)
        self.constants[value] = np.asarray(content).astype(aval.dtype).tobytes()
        return value

    def add(
        self,
        name: str,
        inputs: Sequence[Value],
        shape: Sequence[Any],
        dtype: Any = None,
        **params: Any,
    ) -> Value:
        """Adds an equation with one result, by default of its last input's type."""
        result = self.new(shape, inputs[-1].dtype if dtype is None else np.dtype(dtype))
        self.equations.append(Equation(name, tuple(inputs), (result,), tuple(params.items())))
        return result

    def piece(self, x: Value, axis: int, start: int, size: int) -> Value:
        shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
        starts = tuple(start * (i == axis) for i in range(len(shape)))
        return self.add("slice", [x], shape, start_indices=starts)

    def unstack(self, x: Value, axis: int) -> list[Value]:
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        pieces = (self.piece(x, axis, i, 1) for i in range(x.shape[axis]))
        return [self.add("reshape", [piece], shape) for piece in pieces]

    def join(self, xs: Sequence[Value], axis: int) -> Value:
        shape = (*xs[0].shape[:axis], sum(x.shape[axis] for x in xs), *xs[0].shape[axis + 1 :])
        return self.add("concatenate", xs, shape, dimension=axis)

    def stack(self, xs: Sequence[Value], axis: int) -> Value:
        shape = (*xs[0].shape[:axis], 1, *xs[0].shape[axis:])
        return self.join([self.add("reshape", [x], shape) for x in xs], axis)

    def call(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        self.attempts += 1 + len(jaxpr.eqns)
        if self.attempts > MOST_ATTEMPTS:
            raise Unsupported(f"it takes over {MOST_ATTEMPTS} operations, idle ones included")
        constants = zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)
        values = {var: self.constant(content, var.aval) for var, content in constants}
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Value:
            return self.constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            if len(self.equations) > MOST_SCALARS:
                raise Unsupported(f"it takes over {MOST_SCALARS} operations")
            self.is_heavy |= HEAVY_SCOPE in str(equation.source_info.name_stack)
            results = self.translate(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def translate(self, equation: Any, xs: list[Value]) -> Sequence[Value]:
        name, params = equation.primitive.name, equation.params
        avals = [var.aval for var in equation.outvars]
        if name in _IDENTITIES:
            return xs
        if name == "jit" and params["name"] == SPARING_DOT:  # a kernel has a cheaper way to spare
            own = params["jaxpr"].eqns[-1].params | {"spares": True}
            return [self.add("dot_general", xs, avals[0].shape, avals[0].dtype, **own)]
        if name in CALLS:
            return self.call(params[CALLS[name]], xs)
        if name in CUSTOM_DERIVATIVES or name == "stop_gradient":
            ys = xs if name == "stop_gradient" else self.call(params["call_jaxpr"], xs)
            return [self.add("opaque", [y], y.shape, kind=name) for y in ys]
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            own = xs[lengths.matvec + lengths.vecmat :][: lengths.solve]
            return self.call(params["jaxprs"].solve, own + xs[sum(lengths) :])
        if name in SPELLINGS:
            spelling = jax.make_jaxpr(functools.partial(SPELLINGS[name], **params))
            with equation.ctx.manager:
                return self.call(spelling(*(x.aval for x in equation.invars)), xs)
        if name in keys.RULES:
            keys.held_as(avals[0].dtype)  # this refuses another generator
            return [keys.RULES[name](self, avals[0], *xs)]
        if name == "cond":
            return self.branch(params, xs[0], xs[1:])
        if name == "scan":
            return self.unroll(params, xs)
        if (rearranged := self.rearrange(name, params, xs, avals)) is not None:
            return rearranged
        ys = [self.new(aval.shape, aval.dtype) for aval in avals]
        self.equations.append(Equation(name, tuple(xs), tuple(ys), tuple(params.items())))
        return ys

    def rearrange(self, name: str, params: Any, xs: list[Value], avals: Any) -> list[Value] | None:
        axis = params.get("axis")
        if name in ("reshape", "squeeze"):
            x = xs[0]
            if name == "reshape" and (order := params["dimensions"]) is not None:
                x = self.add("transpose", [x], [x.shape[i] for i in order], permutation=order)
            return [self.add("reshape", [x], avals[0].shape)]
        if name == "concatenate" and (filled := [x for x in xs if 0 not in x.shape]):
            return [self.join(filled, params["dimension"])]
        if name == "reduce_precision" and keeps_precision(xs[0].dtype, **params):
            return xs
        if name == "stack":
            return [self.stack(xs, axis)]
        if name == "unstack":
            return self.unstack(xs[0], axis)
        if name == "split":
            sizes = params["sizes"]
            return [self.piece(xs[0], axis, sum(sizes[:i]), size) for i, size in enumerate(sizes)]
        if name == "tile" and math.prod(params["reps"]):
            copies = enumerate(params["reps"])
            return [functools.reduce(lambda x, c: self.join([x] * c[1], c[0]), copies, xs[0])]
        return None

    def branch(self, params: Any, index: Value, xs: list[Value]) -> list[Value]:
        """Runs every branch, and selects. A choice by platform takes the GPU's."""
        branches = params["branches"]
        if platforms := params.get("branches_platforms"):
            self.depends_on_platform = True
            chosen = (i for i, names in enumerate(platforms) if not names or "cuda" in names)
            return self.call(branches[next(chosen, 0)], xs)
        results = zip(*(self.call(branch, xs) for branch in branches), strict=True)
        return [self.add("select_n", [index, *cases], cases[0].shape) for cases in results]

    def unroll(self, params: Any, xs: list[Value]) -> list[Value]:
        (fixed, carried), length = loop_counts(params), params["length"]
        if not isinstance(length, int) or not 0 < length <= self.most_steps:
            raise Unsupported(f"it has a loop of {length} steps")
        carry, ys = xs[fixed : fixed + carried], {}
        rows = [self.unstack(x, 0) for x in xs[fixed + carried :]]
        for i in range(length)[:: -1 if params["reverse"] else 1]:
            results = self.call(params["jaxpr"], [*xs[:fixed], *carry, *(row[i] for row in rows)])
            carry, ys[i] = results[:carried], results[carried:]
        columns = zip(*(ys[i] for i in range(length)), strict=True)
        return carry + [self.stack(column, 0) for column in columns]


def flatten(closed: Any, most_steps: int = MOST_SCALARS) -> FlatFunction:
    """Returns the equations that a jaxpr's results need. It unrolls loops of up to `most_steps`."""
    if closed.effects:
        raise Unsupported("it has side effects or names a mesh axis")
    for aval in (*closed.in_avals, *closed.out_avals):
        if not isinstance(aval.dtype, np.dtype):  # a key is one word only within the function
            raise Unsupported(f"it takes or gives values of type {aval.dtype}")
    if getattr(closed, "is_high", False):  # from JAX 0.11, it has primitives that stand for others
        closed = partial_eval.lower_jaxpr2(closed)  # type: ignore[attr-defined, unused-ignore]
    flattener = Flattener(most_steps)
    inputs = tuple(flattener.new(aval.shape, aval.dtype) for aval in closed.in_avals)
    outputs = tuple(flattener.call(closed, inputs))
    made = tuple(flattener.constants.items()), tuple(flattener.equations), outputs
    whole = FlatFunction(inputs, *made, flattener.is_heavy, flattener.depends_on_platform)
    return dataclasses.replace(whole.giving(outputs), inputs=inputs)
