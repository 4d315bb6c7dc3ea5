"""The CUDA back end: plans a call, compiles its kernels, and emits the custom call."""

from jax_scan._backends.cuda.combine_plan import combine
from jax_scan._backends.cuda.compact_plan import compact
from jax_scan._backends.cuda.scan_plan import adjoint, scan
from jax_scan._backends.cuda.search_plan import search
from jax_scan._backends.cuda.sort_plan import sort
from jax_scan._backends.cuda.top_k_plan import top_k

__all__ = ["adjoint", "combine", "compact", "scan", "search", "sort", "top_k"]
