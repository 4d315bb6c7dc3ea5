"""Programs whose time goes to a `lax.scan`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.random import uniform

from benchmarks.plain import affine
from benchmarks.programs.program import Case, Input, Library, Program, Shape, and_its_vjp


def mamba(batch: int, steps: int, width: int, states: int) -> Program:
    """The selective scan, with 16-bit inputs and outputs and a 32-bit state."""

    def discretise(x: Array, dt: Array, b: Array, rates: Array) -> tuple[Array, Array]:
        dt = jax.nn.softplus(dt.astype(jnp.float32))
        decay = jnp.exp(-dt[..., None] * rates)
        return decay, (dt * x.astype(jnp.float32))[..., None] * b.astype(jnp.float32)[..., None, :]

    def read_out(h: Array, c: Array) -> Array:
        return (h * c.astype(jnp.float32)[..., None, :]).sum(-1).astype(jnp.bfloat16)

    def loop(lib: Library, x: Array, dt: Array, b: Array, c: Array, rates: Array) -> Array:
        def step(h: Array, given: list[Array]) -> tuple[Array, Array]:
            x, dt, b, c = given
            decay, drive = discretise(x, dt, b, rates)
            h = decay * h + drive
            return h, read_out(h, c)

        time_first = [each.swapaxes(0, 1) for each in (x, dt, b, c)]
        _, y = lib.scan(step, jnp.zeros((batch, width, states)), time_first)
        return y.swapaxes(0, 1)

    def associative(lib: Library, x: Array, dt: Array, b: Array, c: Array, rates: Array) -> Array:
        _, h = lib.associative_scan(affine, discretise(x, dt, b, rates), axis=1)
        return read_out(h, c)

    wide, narrow = (Input((batch, steps, last), "bfloat16") for last in (width, states))
    inputs = [wide, wide, narrow, narrow, Input((width, states), draw=uniform)]
    return Program(inputs, {"loop": loop}, baselines={"associative": associative})


@jax.custom_jvp
def _spike(excess: Array) -> Array:
    return (excess > 0).astype(excess.dtype)


_spike.defjvps(lambda tangent, _, excess: tangent / (1 + 10 * abs(excess)) ** 2)


def spiking(shape: Shape) -> Program:
    """Leaky integrate-and-fire neurons with a surrogate gradient. Time is axis 0."""

    def loop(lib: Library, currents: Array, leak: Array) -> Array:
        def step(voltage: Array, current: Array) -> tuple[Array, Array]:
            voltage = leak * voltage + current
            spikes = _spike(voltage - 1)
            return voltage - spikes, spikes

        return lib.scan(step, jnp.zeros(shape[1:]), currents)[1]

    return Program([Input(shape), Input(shape[-1:], draw=uniform)], {"loop": loop})


def sru(shape: Shape) -> Program:
    """A simple recurrent unit. Its gate reads the state, so its steps are not associative."""

    def loop(lib: Library, forgets: Array, values: Array, peephole: Array) -> Array:
        def step(cell: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
            forget, value = given
            gate = jax.nn.sigmoid(forget + peephole * cell)
            cell = gate * cell + (1 - gate) * value
            return cell, jnp.tanh(cell)

        return lib.scan(step, jnp.zeros(shape[1:]), (forgets, values))[1]

    return Program([Input(shape), Input(shape), Input(shape[-1:], scale=0.3)], {"loop": loop})


def heston(steps: int, paths: int) -> Program:
    """The final prices of an asset whose variance is random too."""

    def step(state: tuple[Array, Array], shocks: tuple[Array, Array]) -> Any:
        (price, variance), (shared, own) = state, shocks
        spread = jnp.sqrt((variance + 1e-4) / steps)
        variance += 2 * (0.04 - variance) / steps + 0.3 * spread * (0.7 * own - 0.7 * shared)
        return (price * (1 + spread * shared), jnp.maximum(variance, 0)), None

    def loop(lib: Library, *shocks: Array) -> Array:
        (prices, _), _ = lib.scan(step, (jnp.ones(paths), jnp.full(paths, 0.04)), shocks)
        return prices

    return Program([Input((steps, paths))] * 2, {"loop": loop})


def random_walks(paths: int, steps: int) -> Program:
    """Particles in a double well, whose noise is drawn inside the loop."""

    def step(x: Array, key: Array) -> tuple[Array, None]:
        return x + (0.01 * (x - x**3) + 0.1 * jax.random.normal(key, x.shape)), None

    def loop(lib: Library, starts: Array) -> Array:
        return lib.scan(step, starts, jax.random.split(jax.random.key(0), steps))[0]

    return Program([Input((paths,))], {"loop": loop})


def biquad(channels: int, samples: int) -> Program:
    """A second-order filter under `vmap`, so that time is the last axis in memory."""

    def step(delays: tuple[Array, Array], x: Array) -> Any:
        y = 0.2 * x + delays[0]
        return (0.4 * x + 0.6 * y + delays[1], 0.2 * x - 0.4 * y), y

    def loop(lib: Library, signals: Array) -> Array:
        return jax.vmap(lambda x: lib.scan(step, (jnp.zeros(()), jnp.zeros(())), x)[1])(signals)

    return Program([Input((channels, samples))], {"loop": loop})


def tridiagonal(systems: int, size: int) -> Program:
    """The Thomas algorithm, for systems whose diagonal is 3: one loop down and one back up."""

    def eliminate(previous: tuple[Array, Array], row: tuple[Array, Array, Array]) -> Any:
        lower, upper, right = row
        pivot = 3 - lower * previous[0]
        reduced = upper / pivot, (right - lower * previous[1]) / pivot
        return reduced, reduced

    def substitute(following: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        upper, right = row
        x = right - upper * following
        return x, x

    def loop(lib: Library, lower: Array, upper: Array, right: Array) -> Array:
        zeros = jnp.zeros(systems)
        _, reduced = lib.scan(eliminate, (zeros, zeros), (lower.T, upper.T, right.T))
        return lib.scan(substitute, zeros, reduced, reverse=True)[1].T

    return Program([Input((systems, size), draw=uniform)] * 3, {"loop": loop})


def kalman_tracks(tracks: int, steps: int) -> Program:
    """A Kalman filter for each track, with a state of four numbers, of which two are observed."""

    def loop(lib: Library, observations: Array, perturbation: Array) -> Array:
        motion, sensor = 0.9 * jnp.eye(4) + perturbation, jnp.eye(2, 4)

        def step(state: tuple[Array, Array], seen: Array) -> Any:
            mean = motion @ state[0]
            spread = motion @ state[1] @ motion.T + 0.1 * jnp.eye(4)
            gain = jnp.linalg.solve(sensor @ spread @ sensor.T + jnp.eye(2), sensor @ spread).T
            mean += gain @ (seen - sensor @ mean)
            return (mean, spread - gain @ sensor @ spread), mean

        def follow(track: Array) -> Array:
            # The first covariance depends on the track, or else all tracks would share theirs.
            start = jnp.zeros(4), (1 + track[0, 0] ** 2) * jnp.eye(4)
            return lib.scan(step, start, track)[1]

        return jax.vmap(follow)(observations)

    return Program([Input((tracks, steps, 2)), Input((4, 4), scale=0.02)], {"loop": loop})


def hmm_filter(sequences: int, steps: int, states: int) -> Program:
    """The forward pass of a hidden Markov model, whose transitions all sequences share."""

    def loop(lib: Library, log_likelihoods: Array, logits: Array) -> Array:
        def step(belief: Array, evidence: Array) -> tuple[Array, Array]:
            weights = (belief @ jax.nn.softmax(logits)) * jnp.exp(evidence)
            belief = weights / weights.sum()
            return belief, belief

        def follow(sequence: Array) -> Array:
            return lib.scan(step, jnp.full(states, 1 / states), sequence)[1]

        return jax.vmap(follow)(log_likelihoods)

    return Program([Input((sequences, steps, states)), Input((states, states))], {"loop": loop})


def stacked_layers(layers: int, batch: int, width: int) -> Program:
    """A perceptron that loops over its layers. Each step is a large matrix product."""

    def step(x: Array, layer: tuple[Array, Array]) -> tuple[Array, None]:
        weights, bias = layer
        return x + jax.nn.gelu(x @ weights + bias), None

    def loop(lib: Library, x: Array, weights: Array, biases: Array) -> Array:
        return lib.scan(step, x, (weights, biases))[0]

    weights = Input((layers, width, width), scale=width**-0.5)
    inputs = [Input((batch, width)), weights, Input((layers, width), scale=0.1)]
    return Program(inputs, {"loop": loop}, stays_with_jax=True)


LOOPS: list[Case] = [
    *and_its_vjp(mamba, 8, 2048, 1536, 16),
    (mamba, 1, 16384, 1536, 16),
    *and_its_vjp(spiking, (500, 128, 1024)),
    *and_its_vjp(sru, (1024, 32, 1024)),
    *and_its_vjp(heston, 252, 262144),
    (random_walks, 16384, 1000),
    (biquad, 2048, 16384),
    (tridiagonal, 131072, 115),
    *and_its_vjp(kalman_tracks, 8192, 500),
    (kalman_tracks, 1, 2000),
    *and_its_vjp(hmm_filter, 1024, 1000, 16),
    (hmm_filter, 1, 10000, 8),
]
LEFT_TO_JAX: list[Case] = and_its_vjp(stacked_layers, 8, 2048, 1024)
