"""A Kalman filter that runs in parallel over time, and tracks a point that moves in a plane.

The method is Särkkä and García-Fernández's, from "Temporal parallelization of Bayesian smoothers".
"""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_scan

# The state is a position, then a velocity. It starts at zero, and only the position is seen.
MOTION = np.kron([[0.99, 0.1], [0, 0.95]], np.eye(2))
MOTION_NOISE = np.diag([0.001, 0.001, 0.1, 0.1])
SENSOR, SENSOR_NOISE = np.eye(2, 4), np.eye(2)


class Span(NamedTuple):
    """What some consecutive observations say, given the state x that precedes them."""

    transition: jax.Array  # the last state has the mean `transition @ x + mean`
    mean: jax.Array
    covariance: jax.Array
    information: jax.Array  # their likelihood is exp(information @ x - x @ precision @ x / 2)
    precision: jax.Array


def single_step(observation: jax.Array) -> Span:
    weighted = SENSOR.T @ np.linalg.inv(SENSOR @ MOTION_NOISE @ SENSOR.T + SENSOR_NOISE)
    gain = MOTION_NOISE @ weighted
    remaining = np.eye(4) - gain @ SENSOR
    return Span(
        jnp.asarray(remaining @ MOTION),
        jnp.dot(gain, observation),
        jnp.asarray(remaining @ MOTION_NOISE),
        jnp.dot(MOTION.T @ weighted, observation),
        jnp.asarray(MOTION.T @ weighted @ SENSOR @ MOTION),
    )


def join(a: Span, b: Span) -> Span:
    """`a` is the earlier."""
    inverse = jnp.linalg.inv(jnp.eye(4) + a.covariance @ b.precision)
    forward, backward = b.transition @ inverse, (inverse @ a.transition).T
    return Span(
        forward @ a.transition,
        forward @ (a.mean + a.covariance @ b.information) + b.mean,
        forward @ a.covariance @ b.transition.T + b.covariance,
        backward @ (b.information - b.precision @ a.mean) + a.information,
        backward @ b.precision @ a.transition + a.precision,
    )


def track(observations: jax.Array, lib: ModuleType = jax_scan) -> tuple[jax.Array, jax.Array]:
    """Each state's mean and covariance. With `lib=jax.lax` this is plain JAX."""
    spans = lib.associative_scan(jax.vmap(join), jax.vmap(single_step)(observations))
    return spans.mean, spans.covariance


def simulate(steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The true states, and the observations."""
    rng = np.random.default_rng(0)
    states = rng.multivariate_normal(np.zeros(4), MOTION_NOISE, steps)
    for t in range(1, steps):
        states[t] += MOTION @ states[t - 1]
    return states, states @ SENSOR.T + rng.multivariate_normal(np.zeros(2), SENSOR_NOISE, steps)


def inputs(steps: int = 100_000) -> tuple[jax.Array, ...]:
    return (jnp.asarray(simulate(steps)[1]),)


if __name__ == "__main__":
    states, observations = simulate(100_000)
    means, _ = jax.jit(track)(observations)
    seen, filtered = (np.std(x[:, :2] - states[:, :2]) for x in (observations, means))
    print(f"The sensor misses the position by {seen:.2f}, and the filter by {filtered:.2f}.")
