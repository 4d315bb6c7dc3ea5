"""A training step of a network of leaky integrate-and-fire neurons, with a surrogate gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_scan

Weights = dict[str, Any]
Scan = Callable[..., Any]


@jax.custom_jvp
def spike(excess: jax.Array) -> jax.Array:
    return (excess > 0).astype(excess.dtype)


@spike.defjvp
def surrogate(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """A step's own slope is zero, so training uses that of a smooth step."""
    (excess,), (tangent,) = primals, tangents
    return spike(excess), tangent / (1 + 10 * abs(excess)) ** 2


def fire(currents: jax.Array, decay: jax.Array, scan: Scan = jax_scan.lax.scan) -> jax.Array:
    """The spikes for `currents` of shape (time, batch, neurons). Each neuron has its `decay`."""

    def step(voltage: jax.Array, current: jax.Array) -> tuple[jax.Array, jax.Array]:
        voltage = decay[None] * voltage + current
        spikes = spike(voltage - 1)
        return voltage - spikes, spikes

    return scan(step, jnp.zeros_like(currents[0]), currents)[1]


def network(weights: Weights, spikes: jax.Array, scan: Scan = jax_scan.lax.scan) -> jax.Array:
    """The logits of each class, from the last layer's rates of firing."""
    for synapses, decay_logits in weights["layers"]:
        # No layer feeds itself, so one matrix product outside the loop serves all the steps.
        spikes = fire(spikes @ synapses, jax.nn.sigmoid(decay_logits), scan)
    return spikes.mean(0) @ weights["readout"]


def train_step(
    weights: Weights,
    spikes: jax.Array,
    labels: jax.Array,
    rate: float = 1.0,
    scan: Scan = jax_scan.lax.scan,
) -> tuple[Weights, jax.Array]:
    """The weights after one step of gradient descent, and the loss before it."""

    def loss_of(weights: Weights) -> jax.Array:
        log_chances = jax.nn.log_softmax(network(weights, spikes, scan))
        return -jnp.take_along_axis(log_chances, labels[:, None], axis=1).mean()

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    return jax.tree.map(lambda w, gradient: w - rate * gradient, weights, gradients), loss


def inputs(
    steps: int = 500, batch: int = 128, channels: int = 128, neurons: int = 512, classes: int = 10
) -> tuple[Any, ...]:
    """The task is to tell classes apart by how often each channel fires."""
    rng = np.random.default_rng(0)
    labels, chances = rng.integers(0, classes, batch), rng.uniform(0, 0.4, (classes, channels))
    spikes = rng.random((steps, batch, channels), np.float32) < chances[labels]
    layers = [
        (rng.normal(0, sources**-0.5, (sources, neurons)), rng.uniform(1, 3, neurons))
        for sources in (channels, neurons)
    ]
    weights = {"layers": layers, "readout": rng.normal(0, neurons**-0.5, (neurons, classes))}
    floats = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), (weights, spikes))
    return *floats, jnp.asarray(labels, jnp.int32)


if __name__ == "__main__":
    weights, spikes, labels = inputs(steps=100, batch=32, neurons=128)  # small enough for a CPU
    step = jax.jit(train_step)
    for count in range(3):
        weights, loss = step(weights, spikes, labels)
        print(f"After {count} steps the loss is {loss:.4f}.")
