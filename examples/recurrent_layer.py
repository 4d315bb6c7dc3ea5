"""A training step of a linear recurrent unit, a layer whose state is complex and diagonal."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_scan

Weights = dict[str, jax.Array]
Recurrence = Callable[..., jax.Array]


def layer(weights: Weights, x: jax.Array, recurrence: Recurrence) -> jax.Array:
    """`x` is (batch, time, features)."""
    gates = jnp.exp(jax.lax.complex(-jnp.exp(weights["log_decay"]), weights["phase"]))
    scale = jnp.sqrt(1 - abs(gates) ** 2)[None, :]  # keeps the state's variance that of the input
    driven = jax.lax.complex(x @ (weights["in_real"] * scale), x @ (weights["in_imag"] * scale))
    states = recurrence(gates, driven, axis=1)  # all steps share the gates, which are not copied
    return states.real @ weights["out_real"] + states.imag @ weights["out_imag"]


@jax_scan.accelerate
def train_step(
    weights: Weights,
    x: jax.Array,
    target: jax.Array,
    rate: float = 1.0,
    recurrence: Recurrence = jax_scan.linear_recurrence,
) -> tuple[Weights, jax.Array]:
    """The weights after one step of gradient descent, and the loss before it."""

    def loss_of(weights: Weights) -> jax.Array:
        return jnp.mean((layer(weights, x, recurrence) - target) ** 2)

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    return jax.tree.map(lambda w, gradient: w - rate * gradient, weights, gradients), loss


def inputs(
    batch: int = 16, steps: int = 4096, features: int = 128, states: int = 256
) -> tuple[Any, ...]:
    """The task is to recall the previous step's input."""
    rng = np.random.default_rng(0)
    weights = {
        "log_decay": np.log(rng.uniform(0.01, 0.5, states)),
        "phase": rng.uniform(0, np.pi, states),
    }
    for part in "real", "imag":
        weights[f"in_{part}"] = rng.normal(0, (2 * features) ** -0.5, (features, states))
        weights[f"out_{part}"] = rng.normal(0, states**-0.5, (states, features))
    x = rng.standard_normal((batch, steps + 1, features), np.float32)
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), (weights, x[:, 1:], x[:, :-1]))


if __name__ == "__main__":
    weights, x, target = inputs()
    step = jax.jit(train_step)
    for count in range(3):
        weights, loss = step(weights, x, target)
        print(f"After {count} steps the loss is {loss:.4f}.")
