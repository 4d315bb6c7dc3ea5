"""The JAX primitives. Each accepts one strict form, and has its rules beside it."""

from jax_scan._primitives import scan_derivatives as scan_derivatives  # registers its rules
from jax_scan._primitives.recurrence import adjoint_p
from jax_scan._primitives.scan import bind_scan, scan_p
from jax_scan._primitives.sort import bind_sort, sort_p

__all__ = ["adjoint_p", "bind_scan", "bind_sort", "scan_p", "sort_p"]
