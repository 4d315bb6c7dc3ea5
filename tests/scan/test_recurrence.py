"""Linear recurrences: their values, their broadcasts, and what their gradients cost."""

import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import assert_close, assert_equal

import jax_scan
from jax_scan._backends.cuda.core import custom_call


def test_operands_are_in_order(backend):
    a, b = np.float32([2, 3, 5]), np.float32([1, 10, 100])
    assert jax_scan.linear_recurrence(a, b).tolist() == [1, 13, 165]
    assert jax_scan.linear_recurrence(a, b, reverse=True).tolist() == [621, 310, 100]
    assert jax_scan.linear_recurrence(a, b, init=1).tolist() == [3, 19, 195]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64", "complex128"])
@pytest.mark.sampled
def test_types(backend, x64, rng, dtype):
    a, b = rng.uniform(-1, 1, (2, 2, 700))
    if dtype.startswith("complex"):
        a, b = a * np.exp(1j * b), b + 1j * a
    a, b = a.astype(jnp.dtype(dtype)), b.astype(jnp.dtype(dtype))
    got = jax_scan.linear_recurrence(a, b)
    assert got.dtype == dtype
    assert_close(got, reference.recurrence(a, b), roundings=1 if dtype == "bfloat16" else 8)


@pytest.mark.parametrize(
    ("gate", "value", "result"),
    [
        ("bfloat16", "float32", "float32"),
        ("float32", "complex64", "complex64"),
        ("complex64", "float16", "complex64"),
        ("bool", "float16", "float16"),
        ("int8", "int32", "int32"),
    ],
)
@pytest.mark.sampled
def test_promotion(backend, rng, gate, value, result):
    a = reference.scan_input(rng, 300, gate, "mul")
    b = rng.integers(-3, 4, 300).astype(jnp.dtype(value))
    want = reference.recurrence(a.astype(result), b.astype(result))
    assert_equal(jax_scan.linear_recurrence(a, b), want)


def test_a_python_gate_is_weak(backend):
    got = jax_scan.linear_recurrence(0.5, np.ones(3, np.float16))
    assert_equal(got, np.float16([1, 1.5, 1.75]))


@pytest.mark.parametrize("steps", [1, 50])
@pytest.mark.parametrize("outer", [(1, 1, 1), (2, 3, 2), (2, 1, 2), (1, 3, 1)], ids=str)
@pytest.mark.parametrize("inner", [(1, 1), (5, 4), (5, 1), (1, 4)], ids=str)
@pytest.mark.sampled
def test_gates_broadcast_without_a_copy(kernels, rng, outer, steps, inner):
    a = rng.integers(0, 2**32, (*outer, steps, *inner), np.uint32) | 1
    b = rng.integers(0, 2**32, (2, 3, 2, 50, 5, 4), np.uint32)
    run = jax.jit(lambda a, b: jax_scan.linear_recurrence(a, b, axis=3))
    assert_equal(run(a, b), reference.recurrence(a, b, axis=3))
    (call,) = (line for line in run.lower(a, b).as_text().splitlines() if "custom_call" in line)
    assert f"tensor<{'x'.join(map(str, (*outer, *inner, steps)))}xui32>" in call


def test_values_broadcast_too(backend, rng):
    a, b = rng.integers(-2, 3, (3, 1, 4)), rng.integers(0, 9, (9, 1))
    got = jax_scan.linear_recurrence(a, b, axis=-2, init=np.arange(4))
    assert_equal(got, reference.recurrence(a, b, axis=1, init=np.arange(4)).astype(np.int32))


@pytest.mark.parametrize("n", [8, 3000])
def test_a_zero_state_survives_gates_that_overflow(backend, n):
    b = (np.arange(n) == n - 1).astype(np.float32)
    assert_equal(jax_scan.linear_recurrence(np.full(n, 1e20, np.float32), b), b)


def test_the_backward_pass_keeps_only_the_gates_and_the_states(backend, rng):
    a, b = jnp.asarray(rng.random((2, 4, 30), np.float32))
    h, pull_back = jax.vjp(jax_scan.linear_recurrence, a, b)
    kept = {np.asarray(x).tobytes() for x in jax.tree.leaves(pull_back)}
    assert kept == {np.asarray(a).tobytes(), np.asarray(h).tobytes()}


@pytest.mark.parametrize(
    "function", [jax_scan.linear_recurrence, lambda a, _: jax_scan.cumprod(a, 1)]
)
def test_the_backward_pass_is_one_kernel(kernels, function):
    x = jnp.ones((4, 30))
    _, pull_back = jax.vjp(function, x, x)
    made = re.findall(r"f32\[4,30\] = (\w+)", str(jax.make_jaxpr(pull_back)(x)))
    assert [name for name in made if name not in ("jit", "broadcast_in_dim")] == ["jax_scan_fused"]
    assert pull_back(x)[0][0, -1] > 0
    assert [len(plan.program.entries) for plan in kernels] == [1, 1]


def test_a_gradient_does_not_grow_with_the_length(tuned):
    def size(steps):
        x = jax.ShapeDtypeStruct((steps, 32), np.complex64)
        loss = jax.grad(lambda a, b: jax_scan.linear_recurrence(a, b, axis=0).real.sum(), (0, 1))
        return len(jax.jit(loss).lower(x, x).as_text().splitlines())

    assert size(64) == size(4096) == size(65536)
    assert jax_scan.linear_recurrence(1j, np.ones(2)).tolist() == [1, 1 + 1j]


@pytest.mark.emulated
def test_the_backward_kernel_compiles_ahead(kernels, monkeypatch):
    asked, compile_images = [], custom_call.compile_images

    def recording(source, *rest):
        asked.append((threading.current_thread() is threading.main_thread(), source))
        return compile_images(source, *rest)

    monkeypatch.setattr(custom_call, "compile_images", recording)
    gradient = jax.grad(lambda a: jax_scan.linear_recurrence(a, np.ones(3, np.float32))[-1])
    jax_scan.explain(gradient, np.ones(3, np.float32))
    assert not asked
    jax.clear_caches()
    assert jax.jit(gradient)(np.float32([2, 2, 2])).tolist() == [0, 2, 3]
    assert [source for is_main, source in asked if not is_main] == [kernels[-1].source]
