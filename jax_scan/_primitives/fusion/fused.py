"""The primitive that holds some scans with the work around them. lowering.py makes its kernels.

It keeps that work together through transformations, so the lowering sees a backward pass whole.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Literal, Primitive
from jax.interpreters import ad, batching, partial_eval

from jax_scan._backends.context import OVERRIDE
from jax_scan._backends.lowering import expect_lowering
from jax_scan._operators.replay import Replayed, equations_in, trace
from jax_scan._primitives.calls import jvp_in_two_calls, transpose_in_a_call
from jax_scan._primitives.common import moving, new_primitive, zero_tangent
from jax_scan._primitives.fusion import kinds
from jax_scan._primitives.probe import probed
from jax_scan._primitives.pruning import Part, register_pruning
from jax_scan._shared.forms import Arrays

fused_p = new_primitive("jax_scan_fused", multiple_results=True)


def _prune(function: Replayed, used: Sequence[bool]) -> Part:
    jaxpr, read = partial_eval.dce_jaxpr(function.jaxpr.jaxpr, list(used))
    if not all(read) or not all(used):
        function = Replayed(ClosedJaxpr(jaxpr, function.jaxpr.consts))
    return Part(fused_p, {"function": function}, list(read), list(used))


def fused(function: Callable[..., Arrays], *arrays: Any, compiles_ahead: bool = False) -> Arrays:
    """Returns `function(*arrays)`, which must be pure. If it scans, that is one call of `fused_p`.

    JAX lowers one call at a time, and a backward pass last. If it `compiles_ahead`, its kernels
    compile beside the forward one.
    """
    with OVERRIDE(OVERRIDE.value._replace(compiles_ahead=False)):  # a call inside has no kernel
        closed, captured = trace(function, list(map(jax.typeof, arrays)))
    flat, whole = [*arrays, *captured], Replayed(closed)
    if not any(map(kinds.has_scan, equations_in(closed.jaxpr))):
        return whole(*flat)
    # An argument that is only passed on stays the same array, so JAX saves no copy of it.
    given = dict(zip(closed.jaxpr.invars, flat, strict=True))
    passed: Any = [None if isinstance(y, Literal) else given.get(y) for y in closed.jaxpr.outvars]
    part = _prune(whole, [x is None for x in passed])
    if compiles_ahead:
        expect_lowering(fused_p, list(itertools.compress(flat, part.read)), **part.params)
    made = part.bind(flat)
    return [made.get(i, x) for i, x in enumerate(passed)]


def _is_saved(primitive: Primitive, *_: Any, **params: Any) -> bool:
    return not kinds.is_pointwise(primitive.name, params)


def _jvp(flat: Sequence[Any], tangents: Sequence[Any], *, function: Replayed) -> Any:
    """Saves only the results of scans and reductions. The tangent's call repeats the rest."""
    if not (moved := moving(flat, tangents)):
        ys = fused_p.bind(*flat, function=function)
        return ys, list(map(zero_tangent, ys))
    reached: list[bool] = []
    sparing = jax.checkpoint(lambda *xs: function(*xs), prevent_cse=False, policy=_is_saved)
    ys, dys = jvp_in_two_calls(fused, fused, probed(sparing, min(moved), reached), flat, moved)
    triples = zip(ys, dys, reached, strict=True)
    return ys, [dy if moves else zero_tangent(y) for y, dy, moves in triples]


def _transpose(cotangents: Sequence[Any], *flat: Any, function: Replayed) -> list[Any]:
    call = functools.partial(fused, compiles_ahead=True)
    return transpose_in_a_call(call, function, cotangents, flat)


def _batch(axis_data: Any, flat: Sequence[Any], dims: Sequence[Any], *, function: Replayed) -> Any:
    """The new axis goes first, in only those results that it reaches."""
    if (lead := next((i for i, dim in enumerate(dims) if dim is not None), None)) is None:
        return fused_p.bind(*flat, function=function), [None] * len(function.jaxpr.out_avals)
    mapped = functools.partial(jax.vmap, in_axes=tuple(dims), spmd_axis_name=axis_data.spmd_name)
    reached: list[bool] = []
    jax.make_jaxpr(mapped(probed(function, lead, reached)))(*flat)
    places = [0 if own else None for own in reached]
    return fused(mapped(function, out_axes=places), *flat), places


fused_p.def_abstract_eval(lambda *_, function: function.jaxpr.out_avals)
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.fancy_primitive_batchers[fused_p] = _batch
register_pruning(fused_p, _prune)
