"""Scan operators and comparators, as JAX functions and as C++ functors.

A user's function goes from a jaxpr (traced.py) to flat equations (flatten.py), which show its lanes
(lanes.py), to the scalar expressions of one lane (expand.py), and so to C++ (emit.py).
"""

from jax_scan._operators.dtypes import accumulator
from jax_scan._operators.ir import Unsupported
from jax_scan._operators.named import AFFINE, NAMED, Operator
from jax_scan._operators.replay import trace
from jax_scan._operators.traced import Traced

__all__ = ["AFFINE", "NAMED", "Operator", "Traced", "Unsupported", "accumulator", "trace"]
