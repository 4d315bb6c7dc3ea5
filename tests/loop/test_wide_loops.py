"""Loops whose carry a wide team holds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from loops import assert_agree, spike, with_gradients
from lowered import kernel_names, lower_for_cuda
from meshes import mesh_of
from operator_checks import check_with_gradient
from overrides import override
from reference import assert_equal

import jax_scan
from benchmarks.programs import wide
from benchmarks.programs.loops import hmm_filter
from benchmarks.programs.program import IMPORTED, Input, Library, Program
from jax_scan._backends.context import OVERRIDE, Context
from jax_scan._backends.cuda.core import devices
from jax_scan._backends.cuda.loop.outer_sum import outer_sum


@pytest.fixture(autouse=True)
def _as_the_programs_are_run():
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        yield


def recurrent_spikes(steps, batch, width):
    def loop(lib, currents, weights):
        def step(state, current):
            v = 0.9 * state[0] + current + state[1] @ weights
            fired = spike(v - 1)
            return (v - fired, fired), fired

        return lib.scan(step, (jnp.zeros((batch, width)),) * 2, currents)[1]

    inputs = [Input((steps, batch, width)), Input((width, width), scale=width**-0.5)]
    return Program(inputs, {"loop": loop})


def lstm_with_its_projection(steps, batch, features, width):
    """As libraries write it. The first matrix alone would be too large for a kernel."""

    def loop(lib, x, projection, weights):
        def scan(step, init, xs):
            return lib.scan(lambda state, now: step(state, now @ projection + 0.1), init, xs)

        return wide.lstm(steps, batch, width).ways["loop"](Library(scan), x, weights)

    shapes = (features, 4 * width), (width, 4 * width)
    matrices = [Input(shape, scale=shape[0] ** -0.5) for shape in shapes]
    return Program([Input((steps, batch, features)), *matrices], {"loop": loop})


def ctc(steps, batch, symbols, length):
    """Each step looks up its labels' scores, and a label may skip the blank before it."""
    labels = np.zeros((batch, 2 * length + 1), np.int32)
    labels[:, 1::2] = np.random.default_rng(0).integers(1, symbols, (batch, length))

    def one(lib, scores, labels):
        def step(alpha, now):
            near, far = (jnp.pad(alpha[:-by], (by, 0), constant_values=-1e4) for by in (1, 2))
            far = jnp.where(labels != jnp.roll(labels, 2), far, -1e4)
            return jnp.logaddexp(jnp.logaddexp(alpha, near), far) + now[labels], None

        return lib.scan(step, jnp.zeros(len(labels)), scores)[0]

    def loop(lib, scores):
        return jax.vmap(functools.partial(one, lib))(scores, labels)

    return Program([Input((batch, steps, symbols))], {"loop": loop})


PROGRAMS = {
    "gru": (wide.gru, 11, 3, 64),
    "odd gru": (wide.gru, 5, 2, 67),
    "lstm": (wide.lstm, 5, 2, 128),
    "projected": (lstm_with_its_projection, 5, 2, 784, 96),
    "spikes": (recurrent_spikes, 11, 2, 200),
    "alignment": (wide.alignment, 11, 3, 201),
    "ctc": (ctc, 11, 3, 9, 40),
    "hmm": (hmm_filter, 3, 11, 64),
    "viterbi": (wide.viterbi, 11, 3, 64),
    "kalman": (wide.serial_kalman, 7, 16),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(kernels, name):
    build, *sizes = PROGRAMS[name]
    program = build(*sizes)
    ours, theirs = (
        jax.jit(with_gradients(functools.partial(program.ways["loop"], lib)))
        for lib in (IMPORTED, Library())
    )
    arrays = program.arrays()
    lowered = ours.lower(*arrays)
    assert "stablehlo.while" not in lowered.as_text()
    assert_agree(lowered.compile()(*arrays), theirs(*arrays), 1e-4)
    assert {"loop_forward", "loop_backward"} <= set(kernel_names(kernels))


def recur(xp, scan, x, weights):
    def step(h, now):
        h = xp.tanh(h @ weights + xp.sin(weights @ h + now))
        return h, h

    return scan(step, 0 * x[0], x)


def numpy_scan(step, h, xs):
    ys = [h := step(h, x)[0] for x in xs]
    return h, np.array(ys)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_matrix_that_is_used_in_both_orders(tuned, x64, rng, dtype):
    xs = rng.normal(size=(19, 70)).astype(dtype), (rng.normal(size=(70, 70)) / 16).astype(dtype)
    ours = functools.partial(recur, jnp, jax_scan.lax.scan)
    check_with_gradient(rng, ours, functools.partial(recur, np, numpy_scan), xs)
    products = ["loop_outer_sum"] * 2 if dtype == "float32" else []
    assert kernel_names(tuned) == ["loop_forward", "loop_backward", *products]


def test_a_gradient_for_each_example_and_a_second_derivative(kernels, rng):
    def run(scan, x, weights):
        def loss(weights, x):
            return recur(jnp, scan, x, weights)[1].sum()

        each = jax.vmap(jax.grad(loss), (None, 0))(weights, x)
        return each, jax.grad(lambda w: (jax.grad(loss)(w, x[0]) ** 2).sum())(weights)

    xs = np.float32(rng.normal(size=(2, 5, 40))), np.float32(rng.normal(size=(40, 40)) / 16)
    got, want = (jax.jit(functools.partial(run, own))(*xs) for own in (jax_scan.lax.scan, lax.scan))
    assert_agree(got, want)


@pytest.mark.parametrize("width", [4, 40])
def test_narrow_products_of_wide_weights_are_summed_widely(kernels, rng, width):
    """The sum over the steps is past the range of float16, although no step's term is."""

    def loss(scan, weights, x):
        def step(h, now):
            return (jnp.tanh(h.astype("float16") @ weights.astype("float16") + now),) * 2

        return 4096 * scan(step, x[0], x)[1].sum()

    xs = (
        np.float32(rng.normal(size=(width, width)) / 20),
        np.float32(rng.uniform(0.4, 0.6, (99, 2, width))),
    )
    got, want = (
        jax.grad(functools.partial(loss, own))(*xs) for own in (jax_scan.lax.scan, lax.scan)
    )
    assert want.max() > 65504
    assert_agree(got, want, 1e-3)


def test_strided_slices_and_cumulative_functions(kernels, rng):
    def run(scan, x):
        def step(h, now):
            return (jnp.sin(jnp.cumsum(jnp.concatenate([h[1::2], h[::2]])) / 9 + now),) * 2

        return scan(step, x[0], x)

    x = np.float32(rng.normal(size=(5, 65)))
    ours, theirs = (
        with_gradients(functools.partial(run, f)) for f in (jax_scan.lax.scan, lax.scan)
    )
    assert_agree(jax.jit(ours)(x), jax.jit(theirs)(x))
    assert "loop_backward" in kernel_names(kernels)


def test_the_backward_kernel_holds_no_gradient_of_the_weights(planned):
    program = wide.gru(1000, 128, 64)
    run = with_gradients(functools.partial(program.ways["loop"], IMPORTED))
    text = lower_for_cuda(run, *program.specs)
    assert "stablehlo.dot_general" not in text and "128x64x192" not in text
    assert kernel_names(planned) == ["loop_forward", "loop_backward", "loop_outer_sum"]


@pytest.mark.parametrize(
    "shapes",
    [((1, 1, 16), 16), ((7, 45, 64), 132), ((33, 5, 70), 18), ((9, 31, 129), 67)],
    ids=str,
)
def test_outer_products_are_summed_exactly(tuned, rng, shapes):
    a, b = (np.float32(rng.integers(-9, 9, (*shapes[0][:2], n))) for n in (shapes[0][2], shapes[1]))
    context = Context(OVERRIDE.value.target or devices.visible())
    got = jax.jit(lambda *xs: outer_sum(context, xs, [(0, 1), (1, 0)]))(a, b.swapaxes(0, 1))
    assert_equal(got, np.einsum("tbi,tbj->ij", a, b))


def test_the_weights_gradient_of_rows_that_lie_lane_by_lane(tuned, rng):
    def step(xp, weights, h, now):
        return (xp.tanh(h @ weights + now),) * 2

    def ours(x, weights):
        body = functools.partial(step, jnp, weights)
        return [jax.vmap(lambda row: jax_scan.lax.scan(body, jnp.zeros(40), row)[1])(x)]

    def plain(x, weights):
        ys = numpy_scan(functools.partial(step, np, weights), np.zeros(40), x.swapaxes(0, 1))[1]
        return [ys.swapaxes(0, 1)]

    xs = np.float32(rng.normal(size=(5, 37, 40))), np.float32(rng.normal(size=(40, 40)) / 16)
    check_with_gradient(rng, ours, plain, xs)
    assert kernel_names(tuned)[-1] == "loop_outer_sum"


@pytest.mark.emulated
@pytest.mark.launches_nothing
def test_weights_that_a_mesh_splits_stay_with_jax(kernels, rng):
    def loss(scan, weights, x):
        return scan(lambda h, now: (jnp.tanh(h @ weights + now),) * 2, x[0], x)[1].sum()

    xs = np.float32(rng.normal(size=(40, 40)) / 16), np.float32(rng.normal(size=(9, 3, 40)))
    ours, theirs = (jax.grad(functools.partial(loss, f)) for f in (jax_scan.lax.scan, lax.scan))
    with jax.set_mesh(mesh_of("explicit")):
        got = jax.jit(ours)(*jax.device_put(xs, (jax.P(None, "a"), jax.P(None, None, "a"))))
    assert_agree(got, theirs(*xs))


@pytest.mark.parametrize("sizes", ["11, 3", "steps, 3"])
def test_an_export_leaves_the_weights_gradient_to_xla(planned, sizes):
    override(platform="cuda")
    program = wide.gru(*jax.export.symbolic_shape(sizes), 64)
    run = jax.jit(jax.grad(lambda *xs: program.ways["loop"](IMPORTED, *xs).sum(), 1))
    exported = jax.export.export(run, platforms=["cuda"], disabled_checks=jax_scan.export_checks())(
        *program.specs
    )
    assert exported.mlir_module().count("stablehlo.dot_general") == 1
    assert kernel_names(planned) == ["loop_forward", "loop_backward"]
