"""A call whose derivatives take zero times anything for zero, even times a NaN.

A scan discards some of what it computes, and a loss may ignore whole segments. Their cotangents are
zero. JAX would still multiply those by whatever the discarded steps held, and add the NaNs that
result into the gradient of any value that all steps share.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import ad, batching, mlir

from jax_scan._backends.context import OVERRIDE
from jax_scan._backends.lowering import register_lowering
from jax_scan._operators import accumulator
from jax_scan._operators.flatten import CALLS, CUSTOM_DERIVATIVES, SPARING_DOT
from jax_scan._operators.replay import Replayed, bind_as_it_is, evaluate, only_debugs, trace
from jax_scan._primitives.calls import Linearized, transpose_in_a_call, with_tangents
from jax_scan._primitives.common import moving, new_primitive
from jax_scan._shared.arrays import is_sharded
from jax_scan._shared.forms import Arrays
from jax_scan._shared.settings import for_types_of

# `spares` says that the function is itself a derivative, whose products must spare their zeros.
guard_p = new_primitive("jax_scan_guard", multiple_results=True)

_CALLS = CALLS | dict.fromkeys(CUSTOM_DERIVATIVES, "call_jaxpr")
_CONTROL_FLOW = {"scan", "while", "cond", "custom_linear_solve"}
_MOST_TERMS = 4  # of each element of a matrix product that a CPU spells out


def guarded(function: Callable[..., Arrays], *arrays: jax.Array, spares: bool = False) -> Arrays:
    """Returns `function(*arrays)`. One that has state or needs concrete values is only called."""
    try:
        jaxpr, captured = trace(function, list(map(jax.typeof, arrays)))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return function(*arrays)
    if not only_debugs(jaxpr):
        return function(*arrays)
    return list(guard_p.bind(*arrays, *captured, function=Replayed(jaxpr), spares=spares))


def times(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a * b`, but zero wherever either is. It is linear in each."""
    return guarded(lambda a, b: [a * b], a, b, spares=True)[0]


def guarded_jvp(
    function: Callable[..., Arrays],
    flat: Sequence[Any],
    moved: dict[int, Any],
    *,
    spares: bool = False,
) -> tuple[Arrays, list[Any]]:
    """Returns the results and their tangents, given tangents for some arguments, by position."""
    linearized = Linearized(function, flat, moved)
    # The residuals are results too, so that a second derivative finds them guarded.
    made = guarded(linearized, *(flat[i] for i in moved), spares=spares)
    push = functools.partial(linearized.push, made[linearized.results :])
    return with_tangents(made[: linearized.results], guarded(push, *moved.values(), spares=True))


def _spared(x: Any, is_idle: Any) -> jax.Array:
    """Replaces each idle entry of `x` that is not finite by a one."""
    return jnp.where(is_idle & ~jnp.isfinite(x), jnp.ones((), x.dtype), x)


def _spared_in_dot(x: jax.Array, own: Sequence[int], other: jax.Array, axes: Sequence[int]) -> Any:
    """Spares `x` where all that it meets in `other` is zero. `own` and `axes` are paired axes."""
    free = [i for i in range(other.ndim) if i not in axes]
    if any(is_sharded(jax.typeof(other), i) for i in free):
        return x  # all the lanes of `other` share it, and asking them would take communication
    is_idle = (other == 0).all(free)
    is_idle = is_idle.transpose([sorted(axes).index(axes[own.index(i)]) for i in sorted(own)])
    return _spared(x, lax.expand_dims(is_idle, [i for i in range(x.ndim) if i not in own]))


def _spared_operands(equation: Any, a: jax.Array, b: jax.Array) -> tuple[Any, Any]:
    name = equation.primitive.name
    if name == "div":
        return a, jnp.where((a == 0) & ~(abs(b) > 0), jnp.ones((), b.dtype), b)
    if name == "dot_general":
        summed, batch = equation.params["dimension_numbers"]
        left, right = ([*summed[i], *batch[i]] for i in range(2))
        return _spared_in_dot(a, left, b, right), _spared_in_dot(b, right, a, left)
    is_idle = (b == 0).all((-2, -1), keepdims=True)  # of a triangular solve
    is_diagonal = lax.broadcast_to_rank(jnp.eye(a.shape[-1], dtype=bool), a.ndim)
    return jnp.where(is_idle & is_diagonal & (a == 0), 1, _spared(a, is_idle)), b


def _sparing_jaxprs(parameter: Any) -> Any:
    if isinstance(parameter, ClosedJaxpr):
        return jax.make_jaxpr(lambda *xs: evaluate(parameter, xs, _sparing))(*parameter.in_avals)
    if isinstance(parameter, tuple) and any(isinstance(x, ClosedJaxpr) for x in parameter):
        return getattr(parameter, "_make", tuple)(map(_sparing_jaxprs, parameter))
    return parameter


def _sparing(equation: Any, *operands: Any) -> Arrays:
    name = equation.primitive.name
    if name in _CALLS:
        return evaluate(equation.params[_CALLS[name]], operands, _sparing)
    if name in _CONTROL_FLOW:
        params = {key: _sparing_jaxprs(value) for key, value in equation.params.items()}
        equation = equation.replace(params=params)
    multiplies = name in ("mul", "div", "dot_general", "triangular_solve")
    if multiplies and all(jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in equation.invars):
        with equation.ctx.manager:
            a, b = map(jnp.asarray, operands)
            if name == "mul":
                (product,) = bind_as_it_is(equation, a, b)
                return [jnp.where((a == 0) | (b == 0), jnp.zeros_like(product), product)]

            def spared(a: jax.Array, b: jax.Array) -> Arrays:
                return bind_as_it_is(equation, *_spared_operands(equation, a, b))

            spared.__name__ = SPARING_DOT
            return (jax.jit(spared) if name == "dot_general" else spared)(a, b)
    return bind_as_it_is(equation, *operands)


def _run(*flat: jax.Array, function: Replayed, spares: bool) -> Arrays:
    return evaluate(function.jaxpr, flat, _sparing) if spares else function(*flat)


def _by_products(equation: Any, *operands: Any) -> Arrays:
    """As `_sparing`, but a small matrix product becomes spared products of numbers."""
    if equation.primitive.name in _CALLS:
        return evaluate(equation.params[_CALLS[equation.primitive.name]], operands, _by_products)
    if equation.primitive is not lax.dot_general_p or not _is_small(equation):
        return _sparing(equation, *operands)
    (summed, batch), result = equation.params["dimension_numbers"], equation.outvars[0].aval
    wide, sides = accumulator(result.dtype), []
    for x, own, shared in zip(map(jnp.asarray, operands), summed, batch, strict=True):
        free = [i for i in range(x.ndim) if i not in (*own, *shared)]
        sides.append(x.astype(wide).transpose(*own, *shared, *free))
    a, b = sides
    lead = len(summed[0]) + len(batch[0])
    a, b = (
        lax.expand_dims(a, range(a.ndim, a.ndim + b.ndim - lead)),
        lax.expand_dims(b, range(lead, a.ndim)),
    )
    steps = np.ndindex(a.shape[: len(summed[0])])
    terms = (jnp.where((a[i] == 0) | (b[i] == 0), 0, a[i] * b[i]) for i in steps)
    return [functools.reduce(jnp.add, terms).astype(result.dtype)]


def _is_small(product: Any) -> bool:
    avals = [x.aval for x in product.invars]
    terms = math.prod(avals[0].shape[i] for i in product.params["dimension_numbers"][0][0])
    is_plain = all(jnp.issubdtype(x.dtype, jnp.inexact) and not any(x.sharding.spec) for x in avals)
    return is_plain and isinstance(terms, int) and 0 < terms <= _MOST_TERMS


def _lower_for_a_cpu(ctx: Any, *operands: Any, function: Replayed, spares: bool) -> Any:
    """XLA takes a batch of small matrices one at a time there, and fuses no sparing into that."""

    def run(*flat: jax.Array) -> Arrays:
        if spares and OVERRIDE.value.platform != "cuda":
            return evaluate(function.jaxpr, flat, _by_products)
        return _run(*flat, function=function, spares=spares)

    with for_types_of(ctx.avals_in, ctx.avals_out, function):
        return mlir.lower_fun(run)(ctx, *operands)


def _jvp(flat: Sequence[Any], tangents: Sequence[Any], *, function: Replayed, spares: bool) -> Any:
    return guarded_jvp(function, flat, moving(flat, tangents), spares=spares)


def _transpose(cotangents: Sequence[Any], *flat: Any, function: Replayed, spares: bool) -> Any:
    return transpose_in_a_call(functools.partial(guarded, spares=True), function, cotangents, flat)


def _batch(
    axis_data: Any, flat: Sequence[Any], dims: Sequence[Any], *, function: Replayed, spares: bool
) -> tuple[Arrays, list[int | None]]:
    if all(dim is None for dim in dims):
        ys = guard_p.bind(*flat, function=function, spares=spares)
        return ys, [None] * len(ys)
    ys = guarded(jax.vmap(function, tuple(dims)), *flat, spares=spares)
    return ys, [0] * len(ys)


guard_p.def_effectful_abstract_eval(
    lambda *_, function, spares: (function.jaxpr.out_avals, function.jaxpr.effects)
)
ad.primitive_jvps[guard_p] = _jvp
ad.primitive_transposes[guard_p] = _transpose
batching.fancy_primitive_batchers[guard_p] = _batch
register_lowering(guard_p, _run)
mlir.register_lowering(guard_p, _lower_for_a_cpu, platform="cpu")
