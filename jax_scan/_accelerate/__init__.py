"""Rewrites a function's jaxpr, so that JAX's own operations run on the kernels."""
