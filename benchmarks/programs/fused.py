"""Programs with work around a scan, which costs passes over memory unless it joins the kernel."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.random import randint, uniform

import jax_scan
from benchmarks.plain import affine
from benchmarks.programs.program import Case, Function, Input, Library, Program, Shape, and_its_vjp

EXPERTS = 64


def _flags(shape: Shape, share: float) -> Input:
    return Input(shape, "bool", lambda key, shape: jax.random.bernoulli(key, share, shape))


def exp_cumsum(shape: Shape) -> Program:
    return Program([Input(shape)], {"cumsum": lambda lib, x: lib.cumsum(jnp.exp(x), -1)})


def count_positive(items: int) -> Program:
    return Program([Input((items,))], {"cumsum": lambda lib, x: lib.cumsum(x > 0)})


def drawdown(shape: Shape) -> Program:
    """Each portfolio's greatest fall from an earlier peak."""

    def cumsum(lib: Library, returns: Array) -> Array:
        wealth = lib.cumprod(1 + returns, 1)
        return (1 - wealth / lib.cummax(wealth, 1)).max(1)

    return Program([Input(shape, scale=0.01)], {"cumsum": cumsum})


def ray_weights(shape: Shape) -> Program:
    """How much each sample along a ray adds to its pixel, in volume rendering."""

    def cumsum(lib: Library, densities: Array, lengths: Array) -> Array:
        depths = densities * lengths
        return (1 - jnp.exp(-depths)) * jnp.exp(depths - lib.cumsum(depths, -1))

    inputs = [Input(shape, draw=uniform), Input(shape, draw=uniform, scale=0.02)]
    return Program(inputs, {"cumsum": cumsum})


def spline_knots(shape: Shape) -> Program:
    """The knots of a normalising flow's splines, between -3 and 3. Its rows are very short."""

    def cumsum(lib: Library, logits: Array) -> Array:
        return 6 * lib.cumsum(jax.nn.softmax(logits), -1) - 3

    return Program([Input(shape)], {"cumsum": cumsum}, may_lack_kernels=("import",))


def expert_slots(tokens: int) -> Program:
    """Each token's place in the queue of its expert, counted from one."""

    def cumsum(lib: Library, experts: Array) -> Array:
        chosen = jax.nn.one_hot(experts, EXPERTS, dtype=jnp.int32)
        return (lib.cumsum(chosen, 0) * chosen).sum(1)

    experts = Input((tokens,), "int32", partial(randint, minval=0, maxval=EXPERTS))
    return Program([experts], {"cumsum": cumsum})


def small_scan_in_a_loop(items: int) -> Program:
    """A hundred scans, each of which takes less time than a launch."""

    def cumsum(lib: Library, x: Array) -> Array:
        return lax.fori_loop(0, 100, lambda _, x: jnp.cos(lib.cumsum(x * x) / items), x)

    kinds = ("import", "accelerate")
    return Program([Input((items,))], {"cumsum": cumsum}, may_lack_kernels=kinds)


def _recurrent(
    inputs: list[Input], terms: Function, read_out: Function, axis: int = 1, reverse: bool = False
) -> Program:
    """`read_out(h, *inputs)`, where `h = a * h + b` at each step and `a, b = terms(*inputs)`."""

    def associative(lib: Library, *arrays: Array) -> Any:
        pair = tuple(jnp.broadcast_arrays(*terms(*arrays)))
        return read_out(lib.associative_scan(affine, pair, reverse, axis)[1], *arrays)

    def loop(lib: Library, *arrays: Array) -> Any:
        def step(h: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            h = pair[0] * h + pair[1]
            return h, h

        a, b = (jnp.moveaxis(x, axis, 0) for x in jnp.broadcast_arrays(*terms(*arrays)))
        _, h = lib.scan(step, jnp.zeros_like(b[0]), (a, b), reverse=reverse)
        return read_out(jnp.moveaxis(h, 0, axis), *arrays)

    def recurrence(_: Library, *arrays: Array) -> Any:
        h = jax_scan.linear_recurrence(*terms(*arrays), axis=axis, reverse=reverse)
        return read_out(h, *arrays)

    ways = {"associative": associative, "loop": loop}
    return Program(inputs, ways, our_ways={"recurrence": recurrence})


def _to_16_bits(h: Array, *_: Array) -> Array:
    return h.astype(jnp.bfloat16)


def min_gru(shape: Shape) -> Program:
    """A gated recurrent unit whose gate does not read the state."""

    def terms(gates: Array, values: Array) -> tuple[Array, Array]:
        update = jax.nn.sigmoid(gates.astype(jnp.float32))
        return 1 - update, update * values.astype(jnp.float32)

    return _recurrent([Input(shape, "bfloat16")] * 2, terms, _to_16_bits)


def rg_lru(shape: Shape) -> Program:
    """Griffin's recurrent unit, which starts afresh at each document of a packed sequence."""

    def terms(x: Array, recall: Array, admit: Array, rates: Array, starts: Array) -> Any:
        x, recall, admit = (each.astype(jnp.float32) for each in (x, recall, admit))
        decay = jnp.exp(-8 * jax.nn.softplus(rates) * jax.nn.sigmoid(recall))
        decay = jnp.where(starts[..., None], 0, decay)
        return decay, jnp.sqrt(1 - decay * decay) * jax.nn.sigmoid(admit) * x

    inputs = [*[Input(shape, "bfloat16")] * 3, Input(shape[-1:]), _flags(shape[:2], 0.001)]
    return _recurrent(inputs, terms, _to_16_bits)


def complex_lru(shape: Shape) -> Program:
    """A linear recurrent unit, with one complex gate for each channel."""

    def terms(real: Array, imaginary: Array, decays: Array, phases: Array) -> tuple[Array, Array]:
        return jnp.exp(lax.complex(-decays, phases)), lax.complex(real, imaginary)

    inputs = [Input(shape)] * 2 + [Input(shape[-1:], draw=uniform)] * 2
    return _recurrent(inputs, terms, lambda h, *_: (h.real, h.imag))


def advantages(shape: Shape) -> Program:
    """Generalised advantage estimates, and the returns that they imply. Time is axis 0."""

    def terms(rewards: Array, values: Array, next_values: Array, done: Array) -> Any:
        discounts = 0.99 * (1 - done.astype(jnp.float32))
        return 0.95 * discounts, rewards + discounts * next_values - values

    def with_returns(h: Array, rewards: Array, values: Array, *_: Array) -> tuple[Array, Array]:
        return h, h + values

    inputs = [*[Input(shape)] * 3, _flags(shape, 0.01)]
    return _recurrent(inputs, terms, with_returns, axis=0, reverse=True)


FUSED: list[Case] = [
    (exp_cumsum, (8192, 8192)),
    (count_positive, 2**26),
    (drawdown, (16384, 2520)),
    *and_its_vjp(ray_weights, (262144, 192)),
    *and_its_vjp(spline_knots, (65536, 64, 8)),
    (expert_slots, 262144),
    (small_scan_in_a_loop, 16),
    *and_its_vjp(min_gru, (16, 4096, 1024)),
    *and_its_vjp(rg_lru, (8, 4096, 2560)),
    *and_its_vjp(complex_lru, (16, 4096, 512)),
    (advantages, (128, 4096)),
    (advantages, (2048, 8192)),
]
