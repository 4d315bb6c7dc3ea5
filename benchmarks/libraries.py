"""Times dynamax, unedited, with and without `accelerate`. It needs `pip install dynamax`.

The method and the columns are those of benchmarks.whole. A program of one sequence has no `vmap`.
For a gradient, `accelerate` is `grad(accelerate(f))`, and `around` is `accelerate(grad(f))`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from dynamax.hidden_markov_model import inference as hmm
from dynamax.linear_gaussian_ssm import inference as lgssm
from jax import Array

from benchmarks import whole
from benchmarks.programs.program import Case, Function, Input, Library, Program, Shape


def _covariance(key: Array, shape: Shape) -> Array:
    root = 0.3 * jax.random.normal(key, shape)
    return jnp.eye(len(root)) + root @ root.T


def _stable_dynamics(key: Array, shape: Shape) -> Array:
    return 0.9 * jnp.eye(*shape) + 0.02 * jax.random.normal(key, shape)


def _probabilities(key: Array, shape: Shape) -> Array:
    return jax.nn.softmax(jax.random.normal(key, shape))


def _inference(infer: Function, parameters: list[Input], sequences: int, shape: Shape) -> Program:
    """`infer` takes the parameters, which all sequences share, and then one sequence."""
    if sequences > 1:
        infer, shape = jax.vmap(infer, (*[None] * len(parameters), 0)), (sequences, *shape)
    ways = {"loop": lambda _, *arrays: infer(*arrays)}
    return Program([*parameters, Input(shape)], ways, is_editable=False)


def lgssm_filter(sequences: int, steps: int, state: int, emissions: int) -> Program:
    parameters = {
        "initial_mean": Input((state,)),
        "initial_cov": Input((state, state), draw=_covariance),
        "dynamics_weights": Input((state, state), draw=_stable_dynamics),
        "dynamics_bias": Input((state,), scale=0.1),
        "dynamics_cov": Input((state, state), draw=_covariance, scale=0.1),
        "emissions_weights": Input((emissions, state)),
        "emissions_bias": Input((emissions,), scale=0.1),
        "emissions_cov": Input((emissions, emissions), draw=_covariance),
    }

    def infer(*arrays: Array) -> Any:
        model = lgssm.make_lgssm_params(**dict(zip(parameters, arrays[:-1], strict=True)))
        return lgssm.lgssm_filter(model, arrays[-1])

    return _inference(infer, list(parameters.values()), sequences, (steps, emissions))


def hmm_smoother(sequences: int, steps: int, states: int) -> Program:
    parameters = [Input(shape, draw=_probabilities) for shape in ((states,), (states, states))]
    return _inference(hmm.hmm_smoother, parameters, sequences, (steps, states))


def _gradient_of(build: Callable[..., Program], *, of_the_data: bool) -> Callable[..., Program]:
    """The gradient of the marginal log likelihood, summed over the sequences."""

    def build_gradient(*sizes: int) -> Program:
        forward = build(*sizes)
        count = len(forward.inputs)

        def gradient(lib: Library, *arrays: Array) -> Any:
            def likelihood(*arrays: Array) -> Array:
                return forward.ways["loop"](lib, *arrays).marginal_loglik.sum()

            varied = tuple(range(count if of_the_data else count - 1))
            return jax.grad(lib.decorate(likelihood), varied)(*arrays)

        return dataclasses.replace(forward, ways={"loop": gradient}, primals=count)

    build_gradient.__name__ = f"{build.__name__}_grad"
    return build_gradient


CASES: list[Case] = [
    (build, sequences, 1000, *sizes)
    for build, *sizes in (
        (lgssm_filter, 4, 2),
        (_gradient_of(lgssm_filter, of_the_data=False), 4, 2),
        (hmm_smoother, 8),
        (_gradient_of(hmm_smoother, of_the_data=True), 8),  # its data are log likelihoods
    )
    for sequences in (1, 256)
]

if __name__ == "__main__":
    whole.main(CASES, "benchmarks.libraries", __doc__)
