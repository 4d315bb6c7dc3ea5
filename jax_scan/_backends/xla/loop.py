"""A loop as JAX's own."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_scan._shared.forms import Arrays, LoopForm


def loop(
    *flat: Any, body: Callable[..., Arrays], form: LoopForm, scan: Callable[..., Any] = lax.scan
) -> Arrays:
    """Implements the loop primitive. It stores each step of a carry that it saves or replays."""
    _, replayed, carry, xs, captured = form.unpack(flat)
    # JAX takes a symbolic length only from the xs, of which there may be none left.
    is_symbolic = jax.export.is_symbolic_dim(form.length)
    ticks = lax.iota(np.int32, form.length) if is_symbolic else None

    def run(f: Callable[..., Any], init: Arrays, xs: Any, reverse: bool) -> Any:
        length = None if is_symbolic else form.length
        return scan(lambda own, x: f(own, x[0]), init, (xs, ticks), length, reverse, form.unroll)

    def replay(states: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
        return list(body(*states, *carry, *x, *captured)[: form.replayed]), states

    def step(own: Arrays, given: tuple[Arrays, Arrays]) -> tuple[Arrays, Any]:
        results = list(body(*given[0], *own, *given[1], *captured)[form.replayed :])
        return results[: form.carries], (results[form.carries :], [own[i] for i in form.saved])

    states = run(replay, replayed, xs, not form.reverse)[1] if replayed else []
    last, (ys, before) = run(step, carry, (states, xs), form.reverse)
    return [*last, *ys, *(_at_each_span(x, form) for x in before)]


def _at_each_span(x: jax.Array, form: LoopForm) -> jax.Array:
    steps = lax.iota(np.int32, form.spans) * form.every + (form.every - 1) * form.reverse
    return x.take(steps, 0, mode="clip")
