"""Each kind of loop runs on the kernel, forward and backward, and agrees with JAX's own."""

import functools

import jax
import pytest
from jax import lax
from loops import LOOPS, assert_agree, inputs, with_gradients
from lowered import kernel_names

import jax_scan


def run_without_a_while(function, *arrays):
    lowered = jax.jit(function).lower(*arrays)
    assert "stablehlo.while" not in lowered.as_text()
    return lowered.compile()(*arrays)


@pytest.mark.parametrize("name", LOOPS)
def test_values(kernels, name):
    function, arrays = LOOPS[name][0], inputs(name)
    got = jax.jit(functools.partial(function, jax_scan.lax.scan))(*arrays)
    assert_agree(got, jax.jit(functools.partial(function, lax.scan))(*arrays))
    assert set(kernel_names(kernels)) >= {"loop"}


@pytest.mark.parametrize("name", LOOPS)
def test_gradients(kernels, name):
    function, arrays = LOOPS[name][0], inputs(name)
    got = jax.jit(with_gradients(functools.partial(function, jax_scan.lax.scan)))(*arrays)
    assert_agree(got, jax.jit(with_gradients(functools.partial(function, lax.scan)))(*arrays))
    assert set(kernel_names(kernels)) >= {"loop", "loop_backward"}


@pytest.mark.parametrize("name", LOOPS)
def test_loops_that_jax_has_differentiated(kernels, name):
    function, arrays = with_gradients(functools.partial(LOOPS[name][0], lax.scan)), inputs(name)
    assert_agree(jax.jit(jax_scan.accelerate(function))(*arrays), jax.jit(function)(*arrays))
    assert set(kernel_names(kernels)) >= {"loop", "loop_backward"}
