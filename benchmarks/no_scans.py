"""Times tracing, lowering and compiling a large model with no scan, with `accelerate` or not."""

import argparse
import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_scan import accelerate

Model = Callable[[jax.Array], jax.Array]

_LAYER_EQUATIONS, _BLOCK_LAYERS = 10, 5


def _layer(x: jax.Array, scale: float) -> jax.Array:
    h = jnp.tanh(x @ x.T * scale)
    return x + h * jax.lax.rsqrt((h * h).sum() + 1)


def _block(x: jax.Array, number: int) -> jax.Array:
    return functools.reduce(_layer, (1 / (2 + number + i) for i in range(_BLOCK_LAYERS)), x)


def _model(wrap: Callable[[Model], Model], equations: int) -> Model:
    """Each block is a function of its own, so that JAX traces them all."""
    count = equations // (_LAYER_EQUATIONS * _BLOCK_LAYERS)
    blocks = [wrap(functools.partial(_block, number=i)) for i in range(count)]
    return lambda x: functools.reduce(lambda x, block: block(x), blocks, x).sum()


MODELS = {
    "flat": functools.partial(_model, lambda block: block),
    "jit in jit": functools.partial(_model, lambda block: jax.jit(jax.jit(block))),
    "checkpoints": functools.partial(_model, jax.checkpoint),
}


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    jax.clear_caches()
    gc.collect()
    start, result = time.perf_counter(), call()
    return time.perf_counter() - start, result


def _lowering(model: Model) -> tuple[float, Any]:
    """The least of three times to trace and lower, and the program."""
    lower = functools.partial(jax.jit(model).lower, jax.ShapeDtypeStruct((8, 8), jnp.float32))
    return min((_timed(lower) for _ in range(3)), key=lambda timed: timed[0])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.no_scans", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"some of {list(MODELS)}")
    parser.add_argument("--equations", type=int, default=5000)
    options = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    _lowering(MODELS["flat"](50))[1].compile()  # the compiler's own start does not count
    print(f"{jax.devices()[0].device_kind}; JAX {jax.__version__}; seconds.\n")
    print(
        "| model | trace and lower | with `accelerate` | compile | ratio |\n|---|--:|--:|--:|--:|"
    )
    for name in options.models or MODELS:
        model = MODELS[name](options.equations)
        (plain, theirs), (fast, ours) = _lowering(model), _lowering(accelerate(model))
        if ours.as_text() != theirs.as_text():
            raise SystemExit(f"{name}: accelerate has changed the program")
        compiling = _timed(ours.compile)[0]  # the two are one program
        ratio = (fast + compiling) / (plain + compiling)
        print(f"| {name} | {plain:.2f} | {fast:.2f} | {compiling:.2f} | {ratio:.3f} |", flush=True)


if __name__ == "__main__":
    main()
