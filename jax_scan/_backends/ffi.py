"""An FFI call whose leading axes XLA may split among devices, which `jax.ffi.ffi_call`'s is not."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir


class Buffer(NamedTuple):
    """An operand, or the shape and type of a result."""

    array: Any
    layout: tuple[int, ...]  # its axes in memory, from major to minor

    @classmethod
    def row_major(cls, array: Any) -> "Buffer":
        return cls(array, tuple(range(array.ndim)))


class Plan(Protocol):
    """What a call runs."""

    @property
    def target(self) -> str: ...

    def attributes(self) -> dict[str, Any]:
        """Returns the handler's attributes. Only lowering asks, as it may take a compilation."""

    def describe(self) -> str: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    plan: Plan
    layouts: list[tuple[int, ...]]  # of the operands
    results: list[Buffer]
    aliases: dict[int, int]
    batch_axes: int


def call(
    plan: Plan,
    operands: Sequence[Buffer],
    results: Sequence[Buffer],
    aliases: dict[int, int],
    batch_axes: int,
) -> list[jax.Array]:
    """Runs `plan`. XLA may split the first `batch_axes` axes of each buffer that has so many.

    It gives each device the whole of any other buffer. If a buffer is broadcast along a batch
    axis the call is not split, since all devices but the first would get padding.
    """
    batches = {x.shape[:batch_axes] for x, _ in (*operands, *results) if x.ndim >= batch_axes}
    batch_axes *= len(batches) == 1 and any(x.ndim >= batch_axes for x, _ in operands)
    shapes = [Buffer(jax.ShapeDtypeStruct(y.shape, y.dtype), layout) for y, layout in results]
    described = Call(plan, [x.layout for x in operands], shapes, aliases, batch_axes)
    return call_p.bind(*(x.array for x in operands), call=described)


def _leader(operands: Sequence[Any], batch_axes: int) -> Any:
    """Returns the first operand that has the batch axes."""
    return next(x for x in operands if x.ndim >= batch_axes)


def _abstract_eval(*operands: Any, call: Call) -> list[Any]:
    first = _leader(operands, call.batch_axes) if operands else jax.typeof(0)

    def result(y: Any) -> Any:
        batch = first.sharding.spec[: call.batch_axes] if y.ndim >= call.batch_axes else ()
        sharding = first.sharding.update(spec=jax.P(*batch))
        return first.update(shape=y.shape, dtype=y.dtype, weak_type=False, sharding=sharding)

    return [result(y) for y, _ in call.results]


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any], batch_axes: int) -> str:
    """Tells Shardy that the buffers share their batch axes, and no others."""
    names = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{i}" for i in itertools.count(1)))
    sizes = {next(names): size for size in _leader(operands, batch_axes).shape[:batch_axes]}
    batch = list(sizes)

    def factors(x: Any) -> str:
        shared = batch if x.ndim >= batch_axes else []
        own = {next(names): size for size in x.shape[len(shared) :]}
        sizes.update(own)
        return f"[{', '.join([*shared, *own])}]"

    mapping = "->".join(f"({', '.join(map(factors, side))})" for side in (operands, results))
    listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
    return f"#sdy.op_sharding_rule<{mapping} {{{listed}}}, custom>"


def lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    # The first attribute has XLA split the call, and the second steers the shardings around it.
    extra = {}
    if call.batch_axes:
        count = {"num_batch_dims": str(call.batch_axes)}
        extra["mhlo.frontend_attributes"] = mlir.ir_attribute(count)
        avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
        sizes = (size for x in avals for size in x.shape)
        if not any(map(jax.export.is_symbolic_dim, sizes)):  # refining shapes would outdate it
            rule = _sharding_rule(ctx.avals_in, ctx.avals_out, call.batch_axes)
            extra["sdy.sharding_rule"] = ir.Attribute.parse(rule)
    return jax.ffi.ffi_lowering(
        call.plan.target,
        operand_layouts=[layout[::-1] for layout in call.layouts],
        result_layouts=[layout[::-1] for _, layout in call.results],
        operand_output_aliases=call.aliases,
        extra_attributes=extra,
    )(ctx, *operands, **call.plan.attributes())


call_p = Primitive("jax_scan_call")
call_p.multiple_results = True
call_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(call_p, lower)
