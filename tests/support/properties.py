"""Runs a property on each back end, with Hypothesis.

The examples are the same on each run. `--hypothesis-seed=N` tries others, and ten times as many.
"""

import hypothesis
import jax
import numpy as np
import pytest
import reference
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from strategies import Draw

EXAMPLES = {"emulator": 6, "gpu": 25, "xla": 8, "native": 30}


def holds_on(*paths):
    """Makes a test of a function of a `Draw`. The number of examples depends on the back end."""

    def decorate(check):
        @pytest.mark.parametrize("backend", paths, indirect=True)
        def test(backend, request, tmp_path_factory):
            path = request.node.callspec.params["backend"]
            if path == "small":
                path = "gpu" if jax.default_backend() == "gpu" else "emulator"
            hunt = request.config.getoption("hypothesis_seed")
            set_hypothesis_home_dir(tmp_path_factory.getbasetemp())  # not the checkout

            @hypothesis.seed(f"{request.node.name} {hunt}")  # else all tests would share one seed
            @hypothesis.settings(
                max_examples=EXAMPLES[path] * (1 if hunt is None else 10),
                derandomize=True,
                database=None,
                deadline=None,
                report_multiple_bugs=False,
                suppress_health_check=[hypothesis.HealthCheck.too_slow],
            )
            @hypothesis.given(st.data())
            def run(data):
                draw = Draw(data)
                with jax.enable_x64(draw.flag("x64")):
                    check(draw)

            run()

        return test

    return decorate


everywhere = holds_on("small", "xla", "native")
without_cpu_kernels = holds_on("small", "xla")


def reference_scan(x, *args, **options):
    return reference.scan(x, *args, **options) if x.size else x


def moved(tree, order, axis):
    """Each leaf in `order`, with its trailing axes."""

    def move(x):
        index = order.reshape(order.shape + (1,) * (x.ndim - order.ndim))
        return np.take_along_axis(x, index, axis % order.ndim)

    return jax.tree.map(move, tree)
