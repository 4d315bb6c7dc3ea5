"""The derivative of a scan with a user's operator.

Named operators and recurrences have derivatives of their own. Any other is differentiated through
the tree of its applications, in XLA. A path through that tree is only log n long, whereas a product
of one rounded Jacobian for each step would drift.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jax_scan._backends.xla import scan as xla_scan
from jax_scan._operators import Traced
from jax_scan._primitives.common import jvp_of_moved, moving, transpose_by_vjp
from jax_scan._primitives.fallback import mark_fallback
from jax_scan._primitives.guard import guarded_jvp
from jax_scan._primitives.scan.function_scan import by_builtin_scans, function_scan_p
from jax_scan._shared.forms import FunctionScanForm


def _jvp(
    flat: Sequence[jax.Array], tangents: Sequence[Any], *, op: Traced, form: FunctionScanForm
) -> Any:
    moved = moving(flat, tangents)
    if not op.route(form.wanted).generated:
        return jvp_of_moved(functools.partial(by_builtin_scans, op=op, form=form), flat, moved)
    _, dys = guarded_jvp(functools.partial(xla_scan.function_scan, op=op, form=form), flat, moved)
    reason = "it is the derivative of an operator that is neither named nor a recurrence"
    return function_scan_p.bind(*flat, op=op, form=form), mark_fallback(dys, reason)


ad.primitive_jvps[function_scan_p] = _jvp
ad.primitive_transposes[function_scan_p] = functools.partial(transpose_by_vjp, function_scan_p)
