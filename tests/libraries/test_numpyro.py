"""NumPyro, whose models tell the handlers around them of each site."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from other_libraries import check_with_and_without, library, smooth

numpyro = library("numpyro")
control_flow = library("numpyro.contrib.control_flow")
dist, infer = numpyro.distributions, numpyro.infer

X = np.float32(np.random.default_rng(0).normal(size=6))


def filtered(x, y=None):
    rate = numpyro.sample("rate", dist.Uniform(0, 1))
    mean = numpyro.deterministic("mean", smooth(x, rate))
    scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
    with numpyro.plate("steps", len(x)):
        numpyro.sample("y", dist.Normal(mean, scale), obs=y)


def autoregressive(x, y=None):
    rate = numpyro.sample("rate", dist.Uniform(0, 1))

    def step(last, given):
        y = numpyro.sample("y", dist.Normal(jnp.tanh(rate * last) + given[0]), obs=given[1])
        return y, y

    numpyro.deterministic("mean", control_flow.scan(step, 0.0, (x, y))[1])


def predict(model):
    return infer.Predictive(model, num_samples=3)(jax.random.key(0), X)


def fit(model):
    guide = infer.autoguide.AutoNormal(model)
    svi = infer.SVI(model, guide, numpyro.optim.SGD(0.1), infer.Trace_ELBO())
    fitted = svi.run(jax.random.key(0), 3, X, -X, progress_bar=False)
    return fitted.params, fitted.losses


def sampler(model):
    kernel = infer.HMC(model, step_size=0.1, num_steps=2, trajectory_length=None)
    return infer.MCMC(kernel, num_warmup=0, num_samples=3, progress_bar=False)


def sample(model):
    mcmc = sampler(model)
    mcmc.run(jax.random.key(0), X, -X)
    return mcmc.get_samples()


@pytest.mark.parametrize(
    ("model", "use"),
    [(filtered, predict), (filtered, fit), (filtered, sample), (autoregressive, predict)],
)
def test_a_model(kernels, model, use):
    check_with_and_without(lambda decorate: use(decorate(model)))


def test_a_whole_run(kernels):
    def program(decorate):
        mcmc = sampler(filtered)
        for seed in range(2):
            decorate(mcmc.run)(jax.random.key(seed), X, -X)
        return mcmc.get_samples()

    check_with_and_without(program)
