"""Each kind of loop runs on the kernel, forward and backward, and agrees with JAX's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from loops import LOOPS, assert_agree, inputs, with_gradients
from lowered import kernel_names

import jax_scan


def run_on_kernels(function, *arrays):
    lowered = jax.jit(function).lower(*arrays)
    assert "stablehlo.while" not in lowered.as_text()
    return lowered.compile()(*arrays)


def with_scan(name, scan):
    return functools.partial(LOOPS[name][0], scan)


@pytest.mark.parametrize("name", LOOPS)
def test_values(kernels, name):
    got = run_on_kernels(with_scan(name, jax_scan.lax.scan), *inputs(name))
    assert_agree(got, jax.jit(with_scan(name, lax.scan))(*inputs(name)))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [25, 32, 41])
def test_helpers_prepare_the_steps_of_few_lanes(kernels, rng, steps, reverse):
    x, rates = np.float32(rng.uniform(0, 1, (steps, 21))), np.float32(rng.uniform(1, 2, (21, 8)))

    def step(xp, h, x):
        h = xp.exp(-xp.log1p(xp.exp(x))[:, None] * rates) * h + x[:, None]
        return h, h.sum(1)

    h, ys = np.ones_like(rates), np.empty_like(x)
    loop = functools.partial(jax_scan.lax.scan, functools.partial(step, jnp), reverse=reverse)
    got = run_on_kernels(loop, h, x)
    for i in range(steps)[:: -1 if reverse else 1]:
        h, ys[i] = step(np, h, x[i])
    assert_agree(got, (h, ys))
    assert kernels[0].tuning.helped


@pytest.mark.parametrize("name", LOOPS)
def test_gradients(kernels, name):
    got = run_on_kernels(with_gradients(with_scan(name, jax_scan.lax.scan)), *inputs(name))
    assert_agree(got, jax.jit(with_gradients(with_scan(name, lax.scan)))(*inputs(name)))
    assert "loop_backward" in kernel_names(kernels)


@pytest.mark.sampled
@pytest.mark.parametrize("name", LOOPS)
def test_gradients_under_accelerate_with_the_tiles_that_users_get(tuned, name):
    function = with_scan(name, lax.scan)
    got = run_on_kernels(with_gradients(jax_scan.accelerate(function)), *inputs(name))
    assert_agree(got, jax.jit(with_gradients(function))(*inputs(name)))


@pytest.mark.sampled
@pytest.mark.parametrize("name", LOOPS)
def test_loops_that_jax_has_differentiated(kernels, name):
    function, arrays = with_gradients(with_scan(name, lax.scan)), inputs(name)
    assert_agree(jax.jit(jax_scan.accelerate(function))(*arrays), jax.jit(function)(*arrays))
    assert "loop_backward" in kernel_names(kernels)


@pytest.mark.sampled
@pytest.mark.launches_nothing
@pytest.mark.parametrize("name", LOOPS)
def test_a_cpu_runs_the_loops_of_jax(native, name):
    ours, theirs = (
        jax.jit(with_gradients(with_scan(name, own))) for own in (jax_scan.lax.scan, lax.scan)
    )
    texts = [own.lower(*inputs(name)).as_text() for own in (ours, theirs)]
    assert texts[0].count("stablehlo.while") == texts[1].count("stablehlo.while")
    assert_agree(ours(*inputs(name)), theirs(*inputs(name)))
