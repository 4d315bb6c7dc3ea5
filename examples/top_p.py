"""Top-p sampling: draws each token from the fewest likeliest ones whose probabilities reach p."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_scan


def sample(
    key: jax.Array,
    logits: jax.Array,
    p: float = 0.9,
    nucleus: Callable[..., jax.Array] = jax_scan.top_p,
) -> tuple[jax.Array, jax.Array]:
    """A token for each row, and how many it was drawn from."""
    kept = nucleus(logits, p)
    return jax.random.categorical(key, kept), (kept > -jnp.inf).sum(-1)


def inputs(batch: int = 64, vocabulary: int = 128256) -> tuple[jax.Array, ...]:
    logits = 4 * np.random.default_rng(0).standard_normal((batch, vocabulary), np.float32)
    return jax.random.key(0), jnp.asarray(logits)


if __name__ == "__main__":
    tokens, choices = jax.jit(sample)(*inputs())
    print(f"Drew the tokens {tokens[:4].tolist()}, out of {choices[:4].tolist()} candidates.")
