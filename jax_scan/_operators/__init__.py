"""Scan operators, as JAX functions and as C++ functors."""

from jax_scan._operators.named import NAMED, Operator, accumulator

__all__ = ["NAMED", "Operator", "accumulator"]
