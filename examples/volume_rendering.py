"""Volume rendering of packed rays, as in NeRF: all rays' samples lie in one array, ray by ray."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_scan


@jax_scan.accelerate
def render(
    rays: jax.Array, counts: jax.Array, thickness: jax.Array, colours: jax.Array
) -> jax.Array:
    """The colour of each ray.

    Args:
        rays: The ray of each sample.
        counts: The number of samples on each ray, which may be zero.
        thickness: Each sample's density times its length.
        colours: Of shape (samples, 3).
    """
    in_front = jax_scan.scan_by_key(rays, thickness, exclusive=True)
    weights = jnp.exp(-in_front) * -jnp.expm1(-thickness)
    # A ray's last running sum is its total. Unlike a scatter's, its bits repeat from call to call.
    sums = jax_scan.scan_by_key(rays, weights[:, None] * colours, axis=0)
    return jnp.where(counts[:, None] > 0, sums[jax_scan.cumsum(counts) - 1], 0)


def inputs(rays: int = 16384, longest: int = 256) -> tuple[jax.Array, ...]:
    rng = np.random.default_rng(0)
    counts = rng.integers(0, longest + 1, rays, np.int32)
    owners = np.repeat(np.arange(rays, dtype=np.int32), counts)
    thickness = rng.standard_exponential(owners.size, np.float32) * 4 / longest
    colours = rng.random((owners.size, 3), np.float32)
    return tuple(map(jnp.asarray, (owners, counts, thickness, colours)))


if __name__ == "__main__":
    rays, *rest = inputs()
    pixels = jax.jit(render)(rays, *rest)
    print(f"{rays.size} samples gave {len(pixels)} pixels, of mean brightness {pixels.mean():.3f}.")
