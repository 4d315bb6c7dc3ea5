"""The JAX primitives. Each accepts one strict form, and has its rules beside it."""

# These register their primitives' rules.
from jax_scan._primitives import taylor as taylor
from jax_scan._primitives.common import keep_types_in_rules
from jax_scan._primitives.fallback import fallback_p
from jax_scan._primitives.guard import guard_p
from jax_scan._primitives.scan import function_derivatives as function_derivatives
from jax_scan._primitives.scan import scan_derivatives as scan_derivatives
from jax_scan._primitives.scan import sharded_scan as sharded_scan
from jax_scan._primitives.scan.function_scan import function_scan_p
from jax_scan._primitives.scan.recurrence import adjoint_p, tangent_p
from jax_scan._primitives.scan.scan import bind_scan, scan_p, sharded_scan_p
from jax_scan._primitives.select.compact import bind_compact, compact_p
from jax_scan._primitives.select.search import bind_search, search_p
from jax_scan._primitives.select.top_k import bind_top_k, top_k_p
from jax_scan._primitives.sort import bind_sort, sort_by, sort_p

for _primitive in (
    *(scan_p, sharded_scan_p, tangent_p, adjoint_p, function_scan_p, guard_p),
    *(sort_p, top_k_p, compact_p, search_p),
):
    keep_types_in_rules(_primitive)

__all__ = [
    "adjoint_p",
    "bind_compact",
    "bind_scan",
    "bind_search",
    "bind_sort",
    "bind_top_k",
    "compact_p",
    "fallback_p",
    "function_scan_p",
    "guard_p",
    "scan_p",
    "search_p",
    "sharded_scan_p",
    "sort_by",
    "sort_p",
    "tangent_p",
    "top_k_p",
]
