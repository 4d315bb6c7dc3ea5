"""The demo: checks scans, a sort, a loop and a fused program against JAX, and times both."""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_scan
from jax_scan._backends.lowering import kernels_enabled

Job = Callable[[jax.Array, jax.Array], jax.Array]  # of one row of keys, and one of values


def stock_by_key(keys: jax.Array, values: jax.Array) -> jax.Array:
    def combine(a: Any, b: Any) -> Any:
        return a[0] | b[0], jnp.where(b[0], b[1], a[1] + b[1])

    return lax.associative_scan(combine, (keys != jnp.roll(keys, 1), values))[1]


def neurons(scan: Callable[..., Any], _: jax.Array, currents: jax.Array) -> jax.Array:
    def step(voltage: jax.Array, current: jax.Array) -> tuple[jax.Array, jax.Array]:
        voltage = jnp.tanh(0.5 * voltage + current)
        return voltage, voltage

    steps = currents.reshape(256, -1)
    return scan(step, jnp.zeros_like(steps[0]), steps)[1].ravel()


def ray_weights(_: jax.Array, densities: jax.Array) -> jax.Array:
    depths = densities.reshape(-1, 256) / 64
    return (jnp.exp(depths - jnp.cumsum(depths, 1)) * -jnp.expm1(-depths)).ravel()


JOBS: dict[str, tuple[Job, Job]] = {
    "scan": (lambda _, x: jax_scan.cumsum(x), lambda _, x: jnp.cumsum(x)),
    "scan_by_key": (jax_scan.scan_by_key, stock_by_key),
    "mergesort": (lambda _, x: jax_scan.mergesort(x), lambda _, x: jnp.sort(x)),
    "loop": (partial(neurons, jax_scan.lax.scan), partial(neurons, lax.scan)),
    "fused": (jax_scan.accelerate(ray_weights), ray_weights),
}


def gradient(job: Job) -> Job:
    return jax.grad(lambda keys, x: (job(keys, x) * jnp.cos(keys)).sum(), argnums=1)


TRANSFORMS: dict[str, Callable[[Job], Job]] = {
    "jit": lambda job: job,
    "vmap": jax.vmap,
    "grad": gradient,
}


def measure(job: Job, *arguments: jax.Array) -> tuple[jax.Array, float]:
    """Returns the result, and the wall-clock milliseconds of each call in a stream of them."""
    compiled = jax.jit(job)

    def seconds_per_call(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            last = compiled(*arguments)
        last.block_until_ready()
        return (time.perf_counter() - start) / calls

    result = compiled(*arguments).block_until_ready()
    calls = min(20, 1 + int(0.05 / seconds_per_call(1)))
    return result, 1e3 * min(seconds_per_call(calls) for _ in range(3))


@jax.jit
def agree(got: jax.Array, want: jax.Array, tolerance: float) -> jax.Array:
    return abs(got - want).max() <= tolerance * abs(want).max()


def sees_nvidia_gpu() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so.1").exists()


def main() -> int:
    device = jax.devices()[0]
    on_nvidia = "cuda" in device.client.platform_version.lower()
    print(f"Device:   {device.device_kind}, with JAX {jax.__version__}")
    if kernels_enabled() and (on_nvidia or device.platform == "cpu"):
        print(f"Back end: jax_scan's {'CUDA' if on_nvidia else 'CPU'} kernels")
        if not on_nvidia:
            print("On a CPU the loop is JAX's own, and no work is fused into a kernel.")
    else:
        reason = "no kernels for this device" if kernels_enabled() else "JAX_SCAN_BACKEND=xla"
        print(f"Back end: plain XLA ({reason}), so expect JAX's own speed")
    if not on_nvidia and sees_nvidia_gpu():
        print(
            "This machine has an NVIDIA GPU that JAX is not using. Check JAX_PLATFORMS and "
            "CUDA_VISIBLE_DEVICES, and in the project's folder run `pip install '.[cuda13]'`."
        )

    print(f"\n{'':<18}{'shape':<18}{'jax_scan, ms':>13}{'JAX, ms':>10}{'speed-up':>10}  answers")
    rng, all_agree = np.random.default_rng(0), True
    for name, jobs in JOBS.items():
        size = 2**18 if not on_nvidia else 2**19 if name == "mergesort" else 2**25
        for transform_name, transform in TRANSFORMS.items():
            shape = (64, size // 64) if transform_name == "vmap" else (size,)
            keys = jnp.asarray(np.cumsum(rng.random(shape, np.float32) < 0.01, -1, np.int32))
            values = jnp.asarray(rng.random(shape, np.float32))
            (got, ours), (want, theirs) = (measure(transform(job), keys, values) for job in jobs)
            same = bool(agree(got, want, 0.0 if name == "mergesort" else 1e-4))
            all_agree &= same
            print(
                f"{name:<12}{transform_name:<6}{shape!s:<18}{ours:>13.3f}{theirs:>10.3f}"
                f"{theirs / ours:>10.1f}  {'agree' if same else 'DIFFER'}",
                flush=True,
            )
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
