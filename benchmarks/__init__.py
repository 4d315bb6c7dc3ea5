"""Times jax_scan on a GPU. Run `python -m benchmarks` from the project's folder."""

import os

# PyTorch shares the GPU, so JAX must not take most of its memory at start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# NVRTC keeps a cache of its own, which would hide the cost of a first call.
os.environ.setdefault("CUDA_CACHE_DISABLE", "1")
