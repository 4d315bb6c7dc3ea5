"""The calls of dynamax, blackjax and rlax that benchmarks/libraries.py times."""

import importlib
import re

import jax
import pytest
from lowered import lower_for_cuda
from other_libraries import assert_alike, library
from overrides import override

from benchmarks.programs.program import kernels_in, name_of

for name in "dynamax.hidden_markov_model", "dynamax.linear_gaussian_ssm", "blackjax", "rlax":
    library(name)
CASES = importlib.import_module("benchmarks.libraries").CASES
BUILDERS = {build.__name__: build for build, *_ in CASES}

SMALL = [
    ("lgssm_filter", 1, 19, 2, 1),
    ("lgssm_filter_grad", 3, 19, 2, 1),
    ("lgssm_smoother", 3, 19, 2, 1),
    ("lgssm_smoother_vjp", 1, 19, 2, 1),
    ("parallel_lgssm_smoother", 1, 5, 2, 1),
    ("hmm_smoother", 3, 19, 4),
    ("hmm_smoother_grad", 1, 19, 4),
    ("hmm_viterbi", 3, 19, 4),
    ("resample", "systematic", 1, 300),
    ("resample", "stratified", 3, 300),
    ("resample", "multinomial", 1, 300),
    ("resample", "residual", 1, 300),
    ("lambda_returns", 19, 3),
    ("advantages", 70, 3),
    ("vtrace", 70, 3),
]


def test_each_call_is_checked():
    assert {name for name, *_ in SMALL} == set(BUILDERS)


@pytest.mark.sampled
@pytest.mark.parametrize("case", SMALL, ids=lambda case: " ".join(map(str, case)))
def test_it_agrees_with_plain_jax(kernels, case):
    program = BUILDERS[case[0]](*case[1:])
    arrays = program.arrays()
    with jax.default_matmul_precision("highest"):
        want, *others = (jax.jit(way)(*arrays) for way in program.contenders().values())
    for got in others:
        assert_alike(got, want)


@pytest.mark.parametrize("case", {case[0]: case for case in CASES}.values(), ids=name_of)
def test_at_its_timed_size_xla_is_left_no_loop(planned, case):
    program = case[0](*case[1:])
    ours = next(way for label, way in program.contenders().items() if "accelerate" in label)
    override(platform="cuda")
    text = lower_for_cuda(ours, *program.specs)
    assert kernels_in(text)
    assert not re.search(r"stablehlo\.(while|reduce_window)|chlo\.scan", text)
    assert program.primals or "stablehlo.sort" not in text  # a table's gradient sorts its indices
