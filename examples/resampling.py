"""Systematic resampling in a particle filter: copies each particle in proportion to its weight."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

import jax_scan


@jax_scan.accelerate
def resample(
    key: jax.Array, particles: jax.Array, log_weights: jax.Array, lib: ModuleType = jax_scan
) -> tuple[jax.Array, jax.Array]:
    """As many particles, of equal weight, and their ancestors.

    jax_scan's sums never fall, and stand still at a zero, so no particle of zero weight survives.
    """
    count = len(particles)
    sums = lib.cumsum(jnp.exp(log_weights - log_weights.max()))
    # These are above zero, and at most the last sum.
    pointers = (jnp.arange(1, count + 1) - jax.random.uniform(key)) / count * sums[-1]
    ancestors = lib.searchsorted(sums, jnp.minimum(pointers, sums[-1]))
    return particles[ancestors], ancestors


def inputs(count: int = 1_000_000, dimensions: int = 4) -> tuple[jax.Array, ...]:
    """Draws from a standard normal, weighed by observing a 1 in their first coordinate."""
    particles = np.random.default_rng(0).standard_normal((count, dimensions), np.float32)
    return jax.random.key(0), jnp.asarray(particles), jnp.asarray(-((particles[:, 0] - 1) ** 2) / 2)


if __name__ == "__main__":
    particles, ancestors = jax.jit(resample)(*inputs())
    print(f"{len(np.unique(ancestors))} particles survive.")
    print(f"Their first coordinate's mean is {particles[:, 0].mean():.3f}; the exact one is 0.5.")
