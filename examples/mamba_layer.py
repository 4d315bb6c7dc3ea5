"""A training step of a Mamba layer, whose selective scan is written as a plain loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_scan

Weights = dict[str, jax.Array]
Function = Callable[..., Any]


def selective_scan(
    x: jax.Array,
    dt: jax.Array,
    b: jax.Array,
    c: jax.Array,
    rates: jax.Array,
    scan: Function = jax_scan.lax.scan,
) -> jax.Array:
    """`x` and `dt` are (batch, time, width), `b` and `c` are (batch, time, states), and `rates`
    is (width, states)."""

    def step(h: jax.Array, given: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, dt, b, c = given
        h = jnp.exp(-dt[:, :, None] * rates[None]) * h + (dt * x)[:, :, None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    start = jnp.zeros((len(x), *rates.shape), x.dtype)
    _, y = scan(step, start, [each.swapaxes(0, 1) for each in (x, dt, b, c)])
    return y.swapaxes(0, 1)


def causal_convolution(x: jax.Array, taps: jax.Array) -> jax.Array:
    """Of each channel with its own taps, the last of which weighs the present step."""
    padded = jnp.pad(x, ((0, 0), (len(taps) - 1, 0), (0, 0)))
    terms = [padded[:, i : i + x.shape[1]] * tap[None, None] for i, tap in enumerate(taps)]
    return sum(terms[1:], terms[0])


def layer(weights: Weights, x: jax.Array, mix: Function = selective_scan) -> jax.Array:
    """`x` is (batch, time, features)."""
    u = jax.nn.silu(causal_convolution(x @ weights["in"], weights["taps"]))
    dt = jax.nn.softplus(u @ weights["dt_down"] @ weights["dt_up"] + weights["dt_bias"][None, None])
    y = mix(u, dt, u @ weights["b"], u @ weights["c"], jnp.exp(weights["log_rates"]))
    y += weights["skip"][None, None] * u
    return (y * jax.nn.silu(x @ weights["gate"])) @ weights["out"]


def train_step(
    weights: Weights,
    x: jax.Array,
    target: jax.Array,
    rate: float = 1.0,
    mix: Function = selective_scan,
) -> tuple[Weights, jax.Array]:
    """The weights after one step of gradient descent, and the loss before it."""

    def loss_of(weights: Weights) -> jax.Array:
        return jnp.mean((layer(weights, x, mix) - target) ** 2)

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    return jax.tree.map(lambda w, gradient: w - rate * gradient, weights, gradients), loss


def inputs(
    batch: int = 8, steps: int = 2048, features: int = 384, states: int = 16
) -> tuple[Any, ...]:
    """The task is to recall the previous step's input."""
    rng = np.random.default_rng(0)
    width, rank = 2 * features, max(features // 16, 1)
    shapes = {
        "in": (features, width),
        "gate": (features, width),
        "taps": (4, width),
        "dt_down": (width, rank),
        "dt_up": (rank, width),
        "b": (width, states),
        "c": (width, states),
        "out": (width, features),
    }
    weights: dict[str, Any] = {
        name: rng.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()
    }
    weights["dt_bias"] = np.log(np.expm1(np.geomspace(0.001, 0.1, width)))  # softplus undoes this
    weights["log_rates"] = np.log(np.tile(np.arange(1, states + 1), (width, 1)))
    weights["skip"] = np.ones(width)
    x = rng.standard_normal((batch, steps + 1, features), np.float32)
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), (weights, x[:, 1:], x[:, :-1]))


if __name__ == "__main__":
    weights, x, target = inputs(batch=4, steps=256, features=32)  # small enough for a CPU
    step = jax.jit(train_step)
    for count in range(3):
        weights, loss = step(weights, x, target)
        print(f"After {count} steps the loss is {loss:.4f}.")
