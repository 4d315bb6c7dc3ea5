"""Mixture-of-experts routing: sends each token to its best experts, while they have room."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_scan


class Routes(NamedTuple):
    """The first two have an entry for each choice of an expert, grouped by expert."""

    tokens: jax.Array
    gates: jax.Array  # zero where the expert was full
    group_sizes: jax.Array  # as `jax.lax.ragged_dot` takes them


def route(
    logits: jax.Array,
    k: int = 4,
    slack: float = 1.25,
    lib: ModuleType = jax_scan,
    top_k: Callable[..., Any] = jax_scan.top_k,
) -> Routes:
    """With `lib=jnp` and `top_k=jax.lax.top_k` this is plain JAX."""
    count, experts = logits.shape
    best, chosen = top_k(logits, k)
    gates, chosen = jax.nn.softmax(best).ravel(), chosen.ravel()

    order = lib.argsort(chosen)  # stable, so an expert serves the earliest tokens
    grouped = chosen[order]
    starts = lib.searchsorted(grouped, jnp.arange(experts + 1))
    has_room = jnp.arange(count * k) - starts[grouped] < int(slack * count * k / experts)
    return Routes(order // k, jnp.where(has_room, gates[order], 0), jnp.diff(starts))


def inputs(tokens: int = 65536, experts: int = 128) -> tuple[jax.Array, ...]:
    rng = np.random.default_rng(0)
    popularity = 0.2 * rng.standard_normal(experts, np.float32)
    return (jnp.asarray(rng.standard_normal((tokens, experts), np.float32) + popularity),)


if __name__ == "__main__":
    routes = jax.jit(route)(*inputs())
    print(f"The busiest expert was chosen {routes.group_sizes.max()} times.")
    print(f"{(routes.gates == 0).mean():.1%} of all choices found their expert full.")
