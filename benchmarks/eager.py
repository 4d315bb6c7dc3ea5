"""Times each function outside `jit`, on a small array, beside JAX's nearest."""

import argparse
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_scan
from benchmarks import plain
from benchmarks.wall_clock import seconds_per_call


def calls(n: int = 100) -> dict[str, tuple[Any, Any]]:
    """jax_scan's call, and JAX's."""
    x = jnp.asarray(np.random.default_rng(0).random(n, np.float32))
    keys, table = jnp.arange(n) // 7, jnp.sort(x)
    step = jax.jit(lambda x, rate: jnp.cumsum(x) * rate)

    def drop_ins(module: Any, names: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        ours, prefix = (jax_scan.lax, "lax.") if module is lax else (jax_scan, "")
        return {
            prefix + name: tuple(partial(getattr(m, name), *args, **kwargs) for m in (ours, module))
            for name in names.split()
        }

    def additions(name: str, theirs: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {name: (partial(getattr(jax_scan, name), *args, **kwargs), partial(theirs, x))}

    return {
        **drop_ins(jnp, "cumsum cumprod cumulative_sum cumulative_prod sort argsort", x),
        **drop_ins(jnp, "lexsort", (x, keys)),
        **drop_ins(jnp, "nonzero flatnonzero argwhere", keys, size=n // 2),
        **drop_ins(jnp, "searchsorted", table, x),
        **drop_ins(jnp, "median", x),
        **drop_ins(jnp, "quantile", x, 0.3),
        **drop_ins(jnp, "partition", x, n // 2),
        **drop_ins(jnp, "unique", keys, size=n // 2),
        **drop_ins(jax.ops, "segment_sum", x, keys, n),
        **drop_ins(lax, "cumsum cumprod cummax cummin cumlogsumexp sort", x),
        **drop_ins(lax, "sort_key_val", x, keys),
        **drop_ins(lax, "top_k", x, min(n, 5)),
        **drop_ins(lax, "associative_scan", plain.affine, (x, x)),
        **additions("scan", jnp.cumsum, x),
        **additions("scan_by_key", jnp.cumsum, keys, x),
        **additions("linear_recurrence", jnp.cumsum, x, x),
        **additions("mergesort", jnp.sort, x),
        "accelerate": (partial(jax_scan.accelerate(step), x, 0.5), partial(step, x, 0.5)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.eager", description=__doc__)
    parser.add_argument("--items", type=int, default=100)
    pairs = calls(parser.parse_args().items)
    print(f"{jax.devices()[0].device_kind}; JAX {jax.__version__}.\n")
    print("| function | jax_scan | JAX | ratio |\n|---|--:|--:|--:|")
    for name, pair in pairs.items():
        ours, theirs = seconds_per_call(dict(zip(("jax_scan", "JAX"), pair, strict=True))).values()
        print(f"| `{name}` | {1e6 * ours:,.1f} | {1e6 * theirs:,.1f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
