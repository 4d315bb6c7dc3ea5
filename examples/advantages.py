"""Generalised advantage estimation, over a rollout of many environments whose episodes end."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_scan


def discounted_sums(rate: float, x: jax.Array, done: jax.Array) -> jax.Array:
    """Of each step and those that follow it in its episode."""
    return jax_scan.linear_recurrence(rate, x, axis=0, reverse=True, reset=done)


@jax_scan.accelerate
def estimate(
    rewards: jax.Array,
    values: jax.Array,
    done: jax.Array,
    discount: float = 0.99,
    decay: float = 0.95,
    sums: Callable[..., jax.Array] = discounted_sums,
) -> tuple[jax.Array, jax.Array]:
    """Normalised advantages, and targets for the values. Time is axis 0.

    `values` has one more step than the others, for the state in which the rollout stopped.
    """
    errors = rewards + discount * jnp.where(done, 0, values[1:]) - values[:-1]
    advantages = sums(discount * decay, errors, done)
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8), advantages + values[:-1]


def inputs(steps: int = 1024, environments: int = 4096) -> tuple[jax.Array, ...]:
    rng = np.random.default_rng(0)
    rewards, values = rng.standard_normal((2, steps + 1, environments), np.float32)
    done = rng.random((steps, environments)) < 0.01
    return tuple(map(jnp.asarray, (rewards[:-1], values, done)))


if __name__ == "__main__":
    advantages, targets = jax.jit(estimate)(*inputs())
    print(f"Advantages of shape {advantages.shape}; the targets' spread is {targets.std():.2f}.")
