"""Top-p sampling: draws each token from the fewest likeliest ones whose probabilities reach p."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

import jax_scan


def sample(
    key: jax.Array, logits: jax.Array, p: float = 0.9, lib: ModuleType = jax_scan
) -> tuple[jax.Array, jax.Array]:
    """A token for each row, and how many it was drawn from. With `lib=jnp` this is plain JAX."""
    ranked = lib.sort(logits, descending=True)
    mass = lib.cumsum(jax.nn.softmax(ranked), axis=-1)
    last = (mass < p).sum(-1, keepdims=True)
    is_kept = logits >= jnp.take_along_axis(ranked, last, -1, mode="clip")
    return jax.random.categorical(key, jnp.where(is_kept, logits, -jnp.inf)), is_kept.sum(-1)


def inputs(batch: int = 64, vocabulary: int = 128256) -> tuple[jax.Array, ...]:
    logits = 4 * np.random.default_rng(0).standard_normal((batch, vocabulary), np.float32)
    return jax.random.key(0), jnp.asarray(logits)


if __name__ == "__main__":
    tokens, choices = jax.jit(sample)(*inputs())
    print(f"Drew the tokens {tokens[:4].tolist()}, out of {choices[:4].tolist()} candidates.")
