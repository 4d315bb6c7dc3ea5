"""The eight named operators."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class Operator:
    """An associative operator on scalars."""

    combine: Callable[[jax.Array, jax.Array], jax.Array]
    functor: str  # its template in cuda/kernels/core/operators.cuh
    identity: Callable[[np.dtype], complex]
    kinds: tuple[str, ...] = ("bool", "numeric")  # as jnp.isdtype spells them
    on_bool: str | None = None  # the operator that it amounts to on bool

    def neutral(self, dtype: np.dtype) -> complex:
        """Returns the identity, but for a sum the one that does not change -0."""
        if self.combine is not lax.add or not jnp.issubdtype(dtype, jnp.inexact):
            return self.identity(dtype)
        return complex(-0.0, -0.0) if dtype.kind == "c" else -0.0


def _least(dtype: np.dtype) -> complex:
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return complex(-np.inf, -np.inf)
    has_infinity = np.isinf(np.array(-np.inf).astype(dtype))  # some 8-bit floats have none
    return -np.inf if has_infinity else float(jnp.finfo(dtype).min)


def _greatest(dtype: np.dtype) -> complex:
    return int(jnp.iinfo(dtype).max) if jnp.issubdtype(dtype, jnp.integer) else -_least(dtype)


def _all_ones(dtype: np.dtype) -> complex:
    if dtype == np.bool_:
        return 1
    return -1 if jnp.issubdtype(dtype, jnp.signedinteger) else _greatest(dtype)


def _logaddexp(a: jax.Array, b: jax.Array) -> jax.Array:
    """JAX's gives NaN for two complex numbers whose real parts are the same infinity."""
    if not jnp.iscomplexobj(a):
        return jnp.logaddexp(a, b)
    return jnp.where(jnp.isinf(a.real) & (a.real == b.real), a, jnp.logaddexp(a, b))


_BITS = ("bool", "integral")
_INEXACT = ("real floating", "complex floating")

NAMED = {
    "add": Operator(lax.add, "Add", lambda _: 0, on_bool="or"),
    "mul": Operator(lax.mul, "Mul", lambda _: 1, on_bool="and"),
    "min": Operator(lax.min, "Min", _greatest, on_bool="and"),
    "max": Operator(lax.max, "Max", _least, on_bool="or"),
    "logaddexp": Operator(_logaddexp, "LogAddExp", lambda dtype: _least(dtype).real, _INEXACT),
    "and": Operator(lax.bitwise_and, "And", _all_ones, _BITS),
    "or": Operator(lax.bitwise_or, "Or", lambda _: 0, _BITS),
    "xor": Operator(lax.bitwise_xor, "Xor", lambda _: 0, _BITS),
}


# The operator of h[i] = gate[i] * h[i - 1] + x[i], which the derivatives of scans solve.
AFFINE = "affine"
