"""The examples run, agree with plain JAX, and compute what they say."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close

from benchmarks import plain
from benchmarks.examples import EXAMPLES
from examples import (
    kalman_filter,
    mamba_layer,
    moe_routing,
    resampling,
    spiking_network,
    top_p,
    volume_rendering,
)

SMALL = {
    "top_p": (4, 999),
    "moe_routing": (300, 8),
    "advantages": (150, 7),
    "recurrent_layer": (2, 150, 5, 6),
    "mamba_layer": (2, 40, 3, 4),
    "spiking_network": (40, 3, 8, 6, 3),
    "kalman_filter": (40,),
    "volume_rendering": (40, 30),
    "resampling": (999,),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_agrees_with_plain_jax(without_native, name):
    example = EXAMPLES[name]
    arrays = example.inputs(*SMALL[name])
    got = jax.block_until_ready(jax.jit(example.function)(*arrays))
    for rival in example.rivals.values():
        assert "jax_scan" not in str(jax.make_jaxpr(rival)(*arrays))
        assert example.agrees(jax.jit(rival)(*arrays), got)


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.sampled
def test_it_runs_as_a_script(capsys, name):
    runpy.run_path(top_p.__file__.replace("top_p.py", f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.endswith(".\n") and "nan" not in printed


def test_the_benchmark_refuses_to_time_plain_xla(backend, request):
    example = EXAMPLES["advantages"]
    arrays = example.inputs(*SMALL["advantages"])
    compiled = jax.jit(example.function).lower(*arrays).compile()
    jax.block_until_ready(compiled(*arrays))
    if request.node.callspec.params["backend"] == "xla":
        with pytest.raises(RuntimeError, match="kernels are off"):
            plain.require_kernels(compiled)
    else:
        plain.require_kernels(compiled)


def test_tokens_come_from_the_nucleus(native):
    logits = np.log(np.tile(np.float32([0.15, 0.5, 0.05, 0.3]), (200, 1)))
    tokens, choices = top_p.sample(jax.random.key(0), logits, p=0.75)
    assert (set(tokens.tolist()), set(choices.tolist())) == ({1, 3}, {2})


def test_a_full_expert_turns_later_tokens_away(native):
    logits = np.float32([[1, 0], [0, 1], [1, 0], [1, 0]])
    routes = moe_routing.route(logits, k=1, slack=1)
    assert [x.tolist() for x in routes] == [[0, 2, 3, 1], [1, 1, 0, 1], [3, 1]]


def test_the_filter_is_the_serial_one(x64):
    model, (_, observations) = kalman_filter, kalman_filter.simulate(9)
    mean, spread, steps = np.zeros(4), np.zeros((4, 4)), []
    for seen in observations:
        mean = model.MOTION @ mean
        spread = model.MOTION @ spread @ model.MOTION.T + model.MOTION_NOISE
        gain = spread[:, :2] @ np.linalg.inv(spread[:2, :2] + model.SENSOR_NOISE)
        mean, spread = mean + gain @ (seen - mean[:2]), spread - gain @ spread[:2]
        steps.append((mean, spread))
    got = jax.jit(model.track)(observations)
    for y, want in zip(got, zip(*steps, strict=True), strict=True):
        assert_close(y, np.stack(want), roundings=1000)


def mamba_loss(weights, x, target):
    def silu(z):
        return z / (1 + np.exp(-z))

    projected, gates, h, y = x @ weights["in"], silu(x @ weights["gate"]), 0, []
    for t in range(x.shape[1]):
        u = silu(sum(weights["taps"][-1 - k] * projected[:, t - k] for k in range(min(t + 1, 4))))
        dt = np.logaddexp(0, u @ weights["dt_down"] @ weights["dt_up"] + weights["dt_bias"])
        h = h * np.exp(-dt[..., None] * np.exp(weights["log_rates"]))
        h += np.einsum("bw,bs->bws", dt * u, u @ weights["b"])
        mixed = np.einsum("bws,bs->bw", h, u @ weights["c"]) + weights["skip"] * u
        y.append((mixed * gates[:, t]) @ weights["out"])
    return np.mean((np.stack(y, 1) - target) ** 2)


def test_the_mamba_layer_descends_its_loss(x64, rng):
    weights, x, target = jax.tree.map(np.float64, mamba_layer.inputs(2, 9, 3, 4))
    stepped, loss = jax.jit(mamba_layer.train_step)(weights, x, target)
    assert_close(loss, mamba_loss(weights, x, target))
    for name, w in weights.items():
        nudge = 1e-5 * rng.standard_normal(w.shape)
        up, down = (mamba_loss(weights | {name: w + d}, x, target) for d in (nudge, -nudge))
        np.testing.assert_allclose(np.vdot(w - stepped[name], nudge), (up - down) / 2, rtol=1e-4)


def test_neurons_fire_and_learn_by_the_surrogate(x64, rng):
    (currents, cotangents), decay = rng.standard_normal((2, 20, 3, 4)), rng.random(4)
    kept, peaks = np.zeros((21, 3, 4)), np.zeros((20, 3, 4))  # voltages after and before a spike
    for t, current in enumerate(currents):
        peaks[t] = decay * kept[t] + current
        kept[t + 1] = peaks[t] - (peaks[t] > 1)
    of_currents, of_kept = np.zeros_like(currents), 0
    for t in reversed(range(20)):
        of_currents[t] = of_kept + (cotangents[t] - of_kept) / (1 + 10 * abs(peaks[t] - 1)) ** 2
        of_kept = decay * of_currents[t]

    spikes, pull = jax.vjp(spiking_network.fire, currents, decay)
    assert spikes.any() and np.array_equal(spikes, peaks > 1)
    wanted = of_currents, (of_currents * kept[:-1]).sum((0, 1))
    for got, want in zip(pull(cotangents), wanted, strict=True):
        assert_close(got, want)


def test_a_sample_hides_those_behind_it(native):
    half, colours = np.full(3, np.log(2), np.float32), np.eye(3, dtype=np.float32)
    pixels = volume_rendering.render(np.array([1, 1, 3]), np.array([0, 2, 0, 1]), half, colours)
    assert_close(pixels, [[0, 0, 0], [0.5, 0.25, 0], [0, 0, 0], [0, 0, 0.5]])


def test_particles_are_copied_by_weight(native):
    log_weights = jnp.log(jnp.array([0, 4, 0, 0, 1, 3, 0, 0]))
    _, ancestors = resampling.resample(jax.random.key(0), jnp.arange(8), log_weights)
    assert ancestors.tolist() == [1, 1, 1, 1, 4, 5, 5, 5]
