"""The derivative of a scan with a user's operator.

Its tangents obey dy[i] = A[i] dy[i - 1] + b[i], where A and b come from the operator's own JVP.
Leaves that depend on each other form a block of A. The blocks are solved in order, each as a linear
recurrence in as many unknowns as it has fields. Where a block is too large, XLA differentiates.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jax_scan._backends import xla_scan
from jax_scan._backends.arrays import broadcast_like
from jax_scan._backends.fields import FieldView
from jax_scan._backends.forms import CombineForm, Cuts, ScanForm, ScanOperands, split_closed_over
from jax_scan._backends.runs import delay
from jax_scan._operators import AFFINE, Traced, Unsupported
from jax_scan._operators.tangents import tangent_blocks
from jax_scan._primitives.combine import (
    Leaves,
    bind_combine,
    bind_in_runs,
    by_known_scans,
    combine_p,
)
from jax_scan._primitives.common import jvp_of_moved, zero_tangent
from jax_scan._primitives.plain import mark_plain
from jax_scan._primitives.scan import bind_scan


def _times(a: jax.Array, b: jax.Array) -> jax.Array:
    """Not matmul: XLA fuses this, and its GPU compiler aborts on some matmuls of one column."""
    return (a[..., None] * b[..., None, :, :]).sum(-2)


def _solve_matrices(
    matrices: jax.Array, sources: jax.Array, starts: jax.Array | None, reverse: bool
) -> jax.Array:
    """h[i] = matrices[i] @ h[i - 1] + sources[i], for [..., n, k, k] and [..., n, k, 1]."""
    axis = matrices.ndim - 3
    forward = ScanForm(AFFINE, axis, sources.dtype, reverse=reverse)

    def compose(earlier: Leaves, later: Leaves) -> Leaves:
        return [_times(later[0], earlier[0]), _times(later[0], earlier[1]) + later[1]]

    def scan(gates: jax.Array, x: jax.Array, cuts: jax.Array | None, reverse: bool) -> jax.Array:
        if cuts is None:
            return bind_combine(compose, [gates, x], CombineForm.whole([axis] * 2, reverse))[1]
        return bind_in_runs(compose, [gates, x], [cuts] * 2, [axis] * 2, reverse)[1]

    def apply(h: jax.Array) -> jax.Array:
        before = delay(h, forward)
        return h - _times(matrices, before if starts is None else jnp.where(starts, 0, before))

    def solve_transposed(_: Any, x: jax.Array) -> jax.Array:
        ends = None if starts is None else delay(starts, forward.backward())
        return scan(delay(matrices.mT, forward.backward()), x, ends, not reverse)

    return lax.custom_linear_solve(
        apply, sources, lambda _, x: scan(matrices, x, starts, reverse), solve_transposed
    )


@dataclasses.dataclass(frozen=True)
class _Linearised:
    """The operator's applications, y[i] = op(y[i - 1], x[i]), for every step but the first."""

    op: Traced
    form: CombineForm
    xs: Leaves
    ys: Leaves
    closed_over: Leaves

    def cut(self, x: jax.Array, leaf: int, part: str) -> jax.Array:
        """The "first" step in the direction of travel, the "later" ones, or the "earlier" ones."""
        axis = self.form.axes[leaf]
        n = x.shape[axis]
        start, stop = {"first": (0, 1), "later": (1, n), "earlier": (0, n - 1)}[part]
        start, stop = (n - stop, n - start) if self.form.reverse else (start, stop)
        return lax.slice_in_dim(x, start, stop, axis=axis)

    def after(self, first: jax.Array, later: jax.Array, leaf: int) -> jax.Array:
        way = -1 if self.form.reverse else 1
        return lax.concatenate([first, later][::way], self.form.axes[leaf])

    def push(self, dys: dict[int, Any], dxs: dict[int, Any], leaves: Sequence[int]) -> Leaves:
        """The tangents of `leaves`, from those of some earlier results and of some operands."""
        count = self.op.count
        flat = [self.cut(y, i, "earlier") for i, y in enumerate(self.ys)]
        flat += [self.cut(x, i, "later") for i, x in enumerate(self.xs)] + self.closed_over
        moved = {i: self.cut(dy, i, "earlier") for i, dy in dys.items()}
        moved |= {count + i: self.cut(dx, i, "later") if i < count else dx for i, dx in dxs.items()}

        def apply(*flat: jax.Array) -> Leaves:
            sides = flat[:count], flat[count : 2 * count], flat[2 * count :]
            results = xla_scan.at_each_step(self.op, self.form.axes, *sides)
            return [results[leaf] for leaf in leaves]

        laters = jvp_of_moved(apply, flat, moved)[1]
        firsts = (self.cut(dxs.get(i, jnp.zeros_like(self.xs[i])), i, "first") for i in leaves)
        return list(map(self.after, firsts, laters, leaves))

    def solve(self, block: Sequence[int], sources: Leaves) -> Leaves:
        """The block's tangents, given all that reaches them from outside it."""
        lead, leaves = block[0], self.op.analysis.leaves
        flags = self.form.starts[lead]
        starts = None if flags is None else self.xs[flags]
        if len(block) == 1 and leaves[lead].fields == 1:
            (gate,) = self.push({lead: jnp.ones_like(sources[0])}, {}, block)
            cuts: Cuts | None = None if starts is None else "starts"
            form = ScanForm(
                AFFINE, self.form.axes[lead], gate.dtype, False, self.form.reverse, cuts
            )
            return [bind_scan(ScanOperands(sources[0], gate, starts), form)]

        views = [
            FieldView.of(leaves[i], self.xs[i].shape, self.form.axes[i], leaves[lead].lanes)
            for i in block
        ]
        borders = np.cumsum([leaves[i].fields for i in block])

        def pack(xs: Leaves) -> jax.Array:
            return jnp.concatenate([view.view(x) for view, x in zip(views, xs, strict=True)], -1)

        def unpack(x: jax.Array) -> Leaves:
            parts = jnp.split(x, borders[:-1], -1)
            return [view.restore(part) for view, part in zip(views, parts, strict=True)]

        packed = pack(sources)
        blank = jnp.zeros_like(packed)

        def column(unit: jax.Array) -> jax.Array:
            dys = unpack(blank + lax.expand_dims(unit, range(blank.ndim - 1)))
            return pack(self.push(dict(zip(block, dys, strict=True)), {}, block))

        matrices = jax.vmap(column, 0, -1)(jnp.eye(borders[-1], dtype=packed.dtype))
        if starts is not None:
            starts = views[0].view(broadcast_like(starts, self.xs[lead]))[..., :1, None]
        solved = _solve_matrices(matrices, packed[..., None], starts, self.form.reverse)
        return unpack(solved[..., 0])


def _jvp(
    flat: Sequence[jax.Array], tangents: Sequence[Any], *, op: Traced, form: CombineForm
) -> Any:
    moved = {
        i: t
        for i, t in enumerate(tangents)
        if type(t) is not ad.Zero and jnp.issubdtype(flat[i].dtype, jnp.inexact)
    }
    if all(op.known):
        return jvp_of_moved(functools.partial(by_known_scans, op=op, form=form), flat, moved)
    try:
        blocks = tangent_blocks(op, list(moved), form.wanted)
    except Unsupported as obstacle:
        ys, dys = jvp_of_moved(functools.partial(xla_scan.combine, op=op, form=form), flat, moved)
        reason = f"the operator's derivative does not fit a kernel: {obstacle}"
        return mark_plain(ys, reason), mark_plain(dys, reason)

    xs, closed_over = split_closed_over(flat, op)
    ys = combine_p.bind(*flat, op=op, form=dataclasses.replace(form, wanted=tuple(range(op.count))))
    steps, solved = _Linearised(op, form, xs, ys, closed_over), dict[int, jax.Array]()
    for block in blocks:
        solved.update(zip(block, steps.solve(block, steps.push(solved, moved, block)), strict=True))
    zeros = list(map(zero_tangent, ys))
    return [ys[i] for i in form.wanted], [solved.get(i, zeros[i]) for i in form.wanted]


def _transpose(cotangents: Sequence[Any], *flat: Any, op: Traced, form: CombineForm) -> list[Any]:
    """An operator may be linear in some leaves, as JAX's own scan then is."""
    linear = {i: x.aval for i, x in enumerate(flat) if ad.is_undefined_primal(x)}

    def scan(given: dict[int, jax.Array]) -> Leaves:
        return combine_p.bind(*(given.get(i, x) for i, x in enumerate(flat)), op=op, form=form)

    _, pull_back = jax.vjp(
        scan, {i: ad.instantiate_zeros(ad.Zero(aval)) for i, aval in linear.items()}
    )
    (found,) = pull_back(list(map(ad.instantiate_zeros, cotangents)))
    return [found.get(i) for i in range(len(flat))]


ad.primitive_jvps[combine_p] = _jvp
ad.primitive_transposes[combine_p] = _transpose
