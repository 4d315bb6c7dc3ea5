"""`jax_scan.lax.scan` takes, refuses and rounds what `jax.lax.scan` does."""

import functools
import inspect
import time

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from loops import LOOPS, assert_agree, inputs, with_gradients
from lowered import lower_for_cuda
from reference import assert_same_bits

import jax_scan

X = np.linspace(0, 1, 12, dtype=np.float32)


def add(h, x):
    return h + x, h


CALLS = {
    "weak carry": lambda scan: scan(add, 0, X),
    "weak results": lambda scan: scan(lambda h, _: (h + 1, 2.0), 0, None, 5),
    "keywords": lambda scan: scan(f=add, init=0.0, xs=X, length=12, reverse=True, unroll=3),
    "no steps": lambda scan: scan(add, 1.0, X[:0]),
    "one step": lambda scan: scan(add, 1.0, X[:1]),
    "unrolled": lambda scan: scan(add, 1.0, X, unroll=True),
    "no results": lambda scan: scan(lambda h, x: (h, None), None, X),
    "forwarded": lambda scan: scan(lambda h, x: ((h[0], h[0] + x), x), (3.0, 0.0), X),
    "swapped": lambda scan: scan(lambda h, _: (h[::-1], h[0]), (1.0, 2.0), length=7),
    "empty carry": lambda scan: scan(
        lambda h, x: (h * x, (h, 2 * x)), np.ones((0, 2), np.float32), X
    ),
    "booleans": lambda scan: scan(lambda h, x: (h ^ (x > 0.5), h), False, X),
    "8-bit floats": lambda scan: scan(add, jnp.float8_e4m3fn(0), X.astype(ml_dtypes.float8_e4m3fn)),
    "pytrees": lambda scan: scan(
        lambda h, x: ({"a": h["a"] + x[1]}, [x[0] * 2, ()]), {"a": X}, (X, X)
    ),
}
MISTAKES = {
    "not callable": lambda scan: scan(3, 0.0, X),
    "no length": lambda scan: scan(add, 0.0),
    "other length": lambda scan: scan(add, 0.0, X, 3),
    "ragged": lambda scan: scan(add, 0.0, (X, X[1:])),
    "scalar xs": lambda scan: scan(add, 0.0, 1.0),
    "no pair": lambda scan: scan(lambda h, x: h, 0.0, X),
    "carry changes type": lambda scan: scan(add, np.int32(0), X),
    "carry changes structure": lambda scan: scan(lambda h, x: ((h, h), x), 0.0, X),
    "negative unroll": lambda scan: scan(add, 0.0, X, unroll=-1),
    "needs values": lambda scan: scan(lambda h, x: (h if x else -h, x), 0.0, X),
}


def test_the_signature_is_that_of_jax():
    ours, theirs = (
        [(own.name, own.default) for own in inspect.signature(f).parameters.values()]
        for f in (jax_scan.lax.scan, lax.scan)
    )
    assert ours == theirs


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_results_and_their_types(without_native, wrap):
    for name, call in CALLS.items():
        got, want = (wrap(functools.partial(call, own))() for own in (jax_scan.lax.scan, lax.scan))
        assert_agree(jax.tree.map(jnp.asarray, got), jax.tree.map(jnp.asarray, want))
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want), name


@pytest.mark.launches_nothing
def test_without_jit_the_body_sees_values(kernels):
    with jax.disable_jit():
        assert jax_scan.lax.scan(lambda h, x: (h + int(x > 0.5), None), 0, X)[0] == 6


@pytest.mark.parametrize("name", MISTAKES)
def test_errors(name):
    with pytest.raises((TypeError, ValueError)) as theirs:
        MISTAKES[name](lax.scan)
    with pytest.raises(theirs.type) as ours:
        MISTAKES[name](jax_scan.lax.scan)
    assert str(theirs.value)[:40] in str(ours.value)


def test_each_scan_names_the_other():
    for call in lambda: jax_scan.scan(add, 0.0, X), lambda: jax_scan.scan(add, 0.0, length=3):
        with pytest.raises(TypeError, match=r"call jax_scan\.lax\.scan"):
            call()
    for call in lambda: jax_scan.lax.scan(X), lambda: jax_scan.lax.scan(X, "add", axis=0):
        with pytest.raises(TypeError, match=r"call jax_scan\.scan"):
            call()


def test_steps_are_not_regrouped(tuned):
    """The map is chaotic, so one other rounding would change every later digit."""
    want = start = np.linspace(0.1, 0.9, 40, dtype=np.float32)
    for _ in range(300):
        want = np.float32(3.9) * want * (1 - want)
    got = jax_scan.accelerate(lax.fori_loop)(0, 300, lambda _, x: 3.9 * x * (1 - x), start)
    assert_same_bits(got, want)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_a_narrow_body_rounds_after_each_operation(kernels, rng, dtype):
    xs, h, want = rng.uniform(0.5, 1.5, (40, 9)).astype(dtype), np.zeros(9, dtype), []
    for x in xs:
        want.append(h := h * x + x)
    got = jax_scan.lax.scan(lambda h, x: (h * x + x,) * 2, jnp.zeros(9, dtype), xs)[1]
    assert_same_bits(got, np.stack(want))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_narrow_inputs_that_lanes_share(kernels, dtype):
    def run(scan, *arrays):
        def wide(f, init, xs):
            return scan(lambda h, now: f(h, [x.astype("float32") for x in now]), init, xs)

        return LOOPS["mamba"][0](wide, *arrays).astype(dtype)

    arrays = *inputs("mamba", dtype)[:-1], inputs("mamba")[-1]
    got, want = (
        jax.jit(with_gradients(functools.partial(run, own)))(*arrays)
        for own in (jax_scan.lax.scan, lax.scan)
    )
    assert_agree(got, want, 1e-2)
    assert all("Widened<" in plan.source for plan in kernels)


def test_a_narrow_sum_over_lanes_rounds_once(kernels):
    def loss(weight):
        ones = jnp.ones((30, 100), weight.dtype)
        return jax_scan.lax.scan(lambda h, x: (h + weight * x, None), ones[0], ones)[0].sum()

    assert jax.grad(loss)(jnp.bfloat16(1)) == jnp.bfloat16(3000)


def test_a_sum_over_lanes_times_infinity(without_native, rng):
    """A positive and a negative share would give a NaN."""
    x = np.float32(np.tile([3, -1], (5, 50)))
    step = lambda h, now: (h + now, (h + now).sum() / scale)  # noqa: E731
    scale = jnp.zeros(())
    assert np.isposinf(jax_scan.lax.scan(step, x[0], x)[1]).all()
    jax_scan.lax.scan(add, 0.0, X)  # for the fixture


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64", "float32", "float64", "bfloat16"])
def test_random_numbers_have_the_bits_of_jax(kernels, x64, dtype):
    draw = jax.random.bits if dtype[0] == "u" else jax.random.uniform

    def step(count, seed):
        keys = jax.random.split(jax.random.key(seed), (2, 3))
        return count + 1, jax.vmap(lambda key: draw(jax.random.fold_in(key, count), (5, 7), dtype))(
            keys[1]
        )

    seeds = np.array([-1, 0, 2**40 + 5, 7, 8])
    got, want = (own(step, 0, seeds)[1] for own in (jax_scan.lax.scan, lax.scan))
    assert_same_bits(got, np.asarray(want))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_tails_of_the_normal_distribution(kernels, x64, dtype):
    x = np.array([-1, -1 + 1e-7, -0.999, -0.5, 0, 1e-20, 0.9, 0.9967, 1, 2], dtype)
    got = jax_scan.lax.scan(lambda h, x: (h, lax.erf_inv(x)), None, x)[1]
    np.testing.assert_allclose(got, lax.erf_inv(x), rtol=1e-6 if dtype == "float32" else 1e-9)


def test_our_own_functions_in_the_body(kernels, rng):
    def run(scan, lib, x):
        def step(h, now):
            edges = lib.cumsum(lib.sort(jnp.exp(h + now)))
            return jnp.sin(edges), lib.searchsorted(edges, 2.0)

        return jax.vmap(lambda x: scan(step, x[0], x))(x)

    x = np.float32(rng.normal(size=(37, 6, 4)))
    assert_agree(run(jax_scan.lax.scan, jax_scan, x), run(lax.scan, jnp, x), 1e-3)
    assert {plan.target for plan in kernels} == {"jax_scan_loop_v1"}


def test_only_the_last_carry_takes_no_memory(tuned):
    def run(x):
        return lax.fori_loop(0, 10**8, lambda i, x: jnp.sin(x + i), x)

    compiled = jax.jit(jax_scan.accelerate(run)).lower(X).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1000
    jax_scan.lax.scan(add, 0.0, X)  # for the fixture


def test_an_index_that_takes_much_work_is_not_found_for_all_steps_at_once(tuned):
    def run(table, edges):
        return jax_scan.lax.scan(
            lambda h, t: (h * table[(edges < t).sum() % 9999], None), 1.0, jnp.arange(9999)
        )[0]

    compiled = jax.jit(run).lower(np.ones(9999, np.float32), np.ones(50, np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 4 * 9999
    assert compiled(np.ones(9999, np.float32), np.ones(50, np.int32)) == 1


WIDE = np.ones((600, 600), np.float32)
LEFT_TO_JAX = {
    "step has 360000 terms": lambda h, x: (jnp.tanh(h @ WIDE), None),
    "uses rng_uniform": lambda h, x: (h + lax.rng_uniform(0.0, 1.0, ()), None),
    "uses pure_callback": lambda h, x: (
        h + jnp.asarray(X)[jax.pure_callback(np.int32, jnp.int32(0), lax.stop_gradient(x))],
        None,
    ),
    "side effects": lambda h, x: (h + x, jax.debug.callback(lambda _: None, x)),
    "uses while": lambda h, x: (lax.while_loop(lambda h: h[0] < x, lambda h: h + 1, h), None),
    "holds a loop of 100 steps": lambda h, x: (lax.fori_loop(0, 100, lambda _, h: h * x, h), None),
    "values of type key<rbg>": lambda h, x: (
        h + jax.random.normal(jax.random.key(x.astype(int), impl="rbg")),
        None,
    ),
}


@pytest.mark.parametrize("reason", LEFT_TO_JAX)
def test_a_loop_that_stays_with_jax_is_the_same_program(planned, reason):
    def gradient(scan):
        def run(h):
            return scan(LEFT_TO_JAX[reason], h, X)[0].sum()

        return run if "uses" in reason else jax.grad(run)

    start = time.process_time()
    said = jax_scan.explain(lambda h: jax_scan.lax.scan(LEFT_TO_JAX[reason], h, X), WIDE[0])
    assert time.process_time() - start < 1
    assert (
        "JAX's own loop of 12 steps" in said and reason in said and "test_loop_drop_in.py" in said
    )
    ours, theirs = (
        str(jax.make_jaxpr(gradient(own))(WIDE[0])) for own in (jax_scan.lax.scan, lax.scan)
    )
    assert ours.count("\n") == theirs.count("\n") and "jax_scan" not in ours


def test_a_hot_loop_within_one_that_stays(planned):
    def run(h):
        return lax.scan(LEFT_TO_JAX["holds a loop of 100 steps"], h, X)[0]

    assert lower_for_cuda(jax_scan.accelerate(run), WIDE[0]).count("stablehlo.while") == 1
    assert len(planned) == 1


def test_work_that_the_body_discards_costs_it_no_kernel(tuned):
    def step(h, x):
        LEFT_TO_JAX["holds a loop of 100 steps"](h, x)
        return jnp.sin(h + x), None

    def run(x):
        return lax.scan(step, 0.0, x)[0]

    assert_agree(jax.value_and_grad(jax_scan.accelerate(run))(X), jax.value_and_grad(run)(X))
    assert "JAX's own" not in jax_scan.explain(jax.grad(jax_scan.accelerate(run)), X)


def test_explain_does_not_ask_for_accelerate_where_it_has_been(planned):
    def step(h, x):
        return jnp.sin(h + x * lax.rng_uniform(lax.stop_gradient(h), 2.0, ())), None

    gradient = jax.grad(jax_scan.accelerate(lambda x: lax.scan(step, 0.0, x)[0]))
    said = jax_scan.explain(gradient, X)
    assert "uses rng_uniform" in said and "JAX derived it" in said and "use accelerate" not in said


def test_explain_tells_the_two_backward_passes_apart(tuned):
    def loss(x):
        return lax.scan(lambda h, now: (jnp.sin(h + now), None), 0.0, x)[0]

    inside, around = jax.grad(jax_scan.accelerate(loss)), jax_scan.accelerate(jax.grad(loss))
    assert_agree(inside(X), around(X))
    texts = [jax_scan.explain(own, X) for own in (inside, around, loss)]
    assert all(
        "backward loop of 12 steps" in own and "kernel loop_backward" in own for own in texts[:2]
    )
    assert ["stores every step" in own for own in texts] == [False, True, False]
    assert "call jax_scan.lax.scan" in texts[2]


def test_xla_keeps_a_wide_state_that_many_lanes_would_repeat(planned):
    def step(state, now):
        common = jax.nn.softmax(state[0] + now[0])
        return (common, jnp.tanh(state[1] * common.max() + now[1])), None

    def run(*xs):
        return jax_scan.lax.scan(step, (xs[0][0], xs[1][0]), xs)

    for lanes, stays in (128, False), (65536, True):
        specs = [jax.ShapeDtypeStruct((20, size), "float32") for size in (900, lanes)]
        assert ("XLA is faster" in jax_scan.explain(run, *specs)) == stays


def test_xla_keeps_large_products_of_many_lanes(planned):
    def run(x, weights):
        return jax_scan.lax.scan(lambda h, now: (jnp.tanh(h @ weights + now),) * 2, x[0], x)

    for lanes, stays in (128, False), (65536, True):
        specs = [jax.ShapeDtypeStruct(own, "float32") for own in ((20, lanes, 128), (128, 128))]
        for function in run, jax.grad(lambda *xs: run(*xs)[0].sum(), (0, 1)):
            assert ("XLA is faster" in jax_scan.explain(function, *specs)) == stays
