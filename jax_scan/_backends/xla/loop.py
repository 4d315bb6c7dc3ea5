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
    """Implements the loop primitive. It stores every step of the carries that it saves or replays."""
    _, replayed, carry, xs, captured = form.unpack(flat)
    options = {"length": form.length, "unroll": form.unroll}

    def replay(states: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
        return list(body(*states, *carry, *x, *captured)[: form.replayed]), states

    def step(own: Arrays, given: tuple[Arrays, Arrays]) -> tuple[Arrays, Any]:
        results = list(body(*given[0], *own, *given[1], *captured)[form.replayed :])
        return results[: form.carries], (results[form.carries :], [own[i] for i in form.saved])

    states = scan(replay, replayed, xs, reverse=not form.reverse, **options)[1] if replayed else []
    last, (ys, before) = scan(step, carry, (states, xs), reverse=form.reverse, **options)
    return [*last, *ys, *(_at_each_span(x, form) for x in before)]


def _at_each_span(x: jax.Array, form: LoopForm) -> jax.Array:
    steps = lax.iota(np.int32, form.spans) * form.every + (form.every - 1) * form.reverse
    return x.take(steps, 0, mode="clip")
