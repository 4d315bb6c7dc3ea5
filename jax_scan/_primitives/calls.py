"""The derivatives of a primitive that holds a function. Each is more calls of that primitive."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_scan._primitives.common import with_others, zero_tangent
from jax_scan._shared.forms import Arrays

Call = Callable[..., Arrays]  # takes a function, and then its arguments


def jvp_in_two_calls(
    primal: Call,
    linear: Call,
    function: Callable[..., Arrays],
    flat: Sequence[Any],
    moved: dict[int, Any],
) -> tuple[Arrays, list[Any]]:
    """Returns the results and their tangents, given tangents for some arguments, by position."""
    structure = None

    def of_moved(*values: jax.Array) -> tuple[dict[int, jax.Array], Arrays]:
        ys = with_others(function, flat)(dict(zip(moved, values, strict=True)))
        return {i: y for i, y in enumerate(ys) if jnp.issubdtype(y.dtype, jnp.inexact)}, ys

    def linearized(*values: jax.Array) -> Arrays:
        """Flattens the linearisation, so that the first call also makes its residuals."""
        nonlocal structure
        leaves, structure = jax.tree.flatten(jax.linearize(of_moved, *values, has_aux=True))
        return leaves

    leaves = primal(linearized, *(flat[i] for i in moved))
    inexact, push, ys = jax.tree.unflatten(structure, leaves)
    pushed = linear(lambda *ts: list(push(*ts).values()), *moved.values())
    tangents = dict(zip(sorted(inexact), pushed, strict=True))
    return ys, [tangents[i] if i in tangents else zero_tangent(y) for i, y in enumerate(ys)]


def transpose_in_a_call(
    call: Call, function: Callable[..., Arrays], cotangents: Sequence[Any], flat: Sequence[Any]
) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(flat) if ad.is_undefined_primal(x)}
    used = [i for i, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]

    def of_linear(*values: jax.Array) -> Arrays:
        ys = with_others(function, flat)(dict(zip(linear, values, strict=True)))
        return [ys[i] for i in used]

    def pull_back(*cotangents: jax.Array) -> Arrays:
        return list(jax.linear_transpose(of_linear, *linear.values())(list(cotangents)))

    found = dict(zip(linear, call(pull_back, *(cotangents[i] for i in used)), strict=True))
    return [found.get(i) for i in range(len(flat))]
