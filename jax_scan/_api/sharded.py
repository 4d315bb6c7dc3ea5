"""Scans along an axis that is split among devices, which exchange one carry for each row.

Each shard scans its own part, and all gather the totals. Those are scanned in turn, for the carry
into each shard. All of it is made of ordinary scans, which supply the derivatives.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_scan._api.meshes import names_of
from jax_scan._backends.arrays import cast, unshard
from jax_scan._backends.forms import ScanForm, ScanOperands
from jax_scan._backends.order import index_dtype
from jax_scan._backends.runs import shift_in
from jax_scan._operators import accumulator
from jax_scan._primitives import bind_scan
from jax_scan._primitives.combine import Combine, Leaves, unless_cut
from jax_scan._primitives.common import shard_together, vary_together

# An inclusive scan of one shard's leaves, afresh wherever any given starts say.
Inclusive = Callable[[Leaves, Leaves | None], Leaves]


def _positions(x: jax.Array, axis: int) -> jax.Array:
    line = [n if i == axis else 1 for i, n in enumerate(x.shape)]
    return lax.broadcasted_iota(index_dtype(x.shape[axis]), line, axis)


def _pick(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    """The step at `index`, or the nearest. By halving, as vmap cannot shard such a gather."""
    while (n := x.shape[axis]) > 1:
        is_late = index >= n - n // 2
        late, early = (lax.slice_in_dim(x, i, i + n - n // 2, axis=axis) for i in (n // 2, 0))
        x, index = jnp.where(is_late, late, early), jnp.where(is_late, index - n // 2, index)
    return x


@dataclasses.dataclass(frozen=True)
class Shards:
    """The pieces of a scanned axis. First, last and previous go by the direction of travel."""

    name: Hashable
    reverse: bool
    stand_in: Callable[[Leaves], Leaves] = lax.stop_gradient  # for `unless_cut`

    @classmethod
    def of(cls, name: Hashable | None, reverse: bool) -> "Shards | None":
        """None if the axis is in one piece."""
        return None if name is None or lax.axis_size(name) == 1 else cls(name, reverse)

    @property
    def is_last(self) -> jax.Array:
        return lax.axis_index(self.name) == (lax.axis_size(self.name) - 1) * (not self.reverse)

    @property
    def is_first(self) -> jax.Array:
        return lax.axis_index(self.name) == (lax.axis_size(self.name) - 1) * self.reverse

    def first(self, x: jax.Array, axis: int) -> jax.Array:
        return lax.index_in_dim(x, -self.reverse, axis)

    def last(self, x: jax.Array, axis: int) -> jax.Array:
        return lax.index_in_dim(x, self.reverse - 1, axis)

    def with_first(self, x: jax.Array, step: jax.Array, axis: int) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(x, step, (x.shape[axis] - 1) * self.reverse, axis)

    def gather(self, step: jax.Array, axis: int) -> jax.Array:
        # The usual kind transposes to a reduce-scatter, which JAX 0.11.2 cannot lower beside
        # explicit axes. The other kind needs shard_map's check_vma.
        step, index = vary_together([step, lax.axis_index(self.name)])
        is_checked = set(names_of(self.name)) <= jax.typeof(index).manual_axis_type.varying
        kind = "invarying" if is_checked else "varying"
        return unshard(lax.all_gather(step, self.name, axis=axis, tiled=True, to=kind), [axis])

    def gather_any(self, flags: jax.Array, axis: int) -> jax.Array:
        return self.gather(flags.any(axis, keepdims=True), axis)

    def previous(self, gathered: jax.Array, axis: int) -> jax.Array:
        """The first shard gets its own."""
        return _pick(gathered, lax.axis_index(self.name) + (1 if self.reverse else -1), axis)

    def delay(self, x: jax.Array, axis: int) -> jax.Array:
        """Each step's predecessor. The very first step's is arbitrary."""
        edge = self.previous(self.gather(self.last(x, axis), axis), axis)
        return shift_in(edge, x, axis, self.reverse)

    def starts(self, x: jax.Array, marks: Sequence[jax.Array], form: ScanForm) -> jax.Array:
        """Where the whole scan starts afresh. It broadcasts against `x`, and has all its steps."""
        if any(map(jax.export.is_symbolic_dim, x.shape)):  # JAX would crash as it runs
            raise ValueError(
                "JAX cannot export a scan along a sharded axis with symbolic sizes; fix the sizes"
            )
        axis, n = form.axis, x.shape[form.axis]
        starts = (_positions(x, axis) == (n - 1) * self.reverse) & self.is_first
        for mark in marks:
            mark = jnp.broadcast_arrays(mark, starts)[0] if mark.shape[axis] != n else mark
            are_keys = form.cuts == "keys" or len(marks) > 1
            starts |= mark != self.delay(mark, axis) if are_keys else mark
        return starts

    def fold(
        self, function: Combine, cuts: Leaves, earlier: Leaves, leaves: Leaves, axes: Sequence[int]
    ) -> Leaves:
        """`leaves`, with the step `earlier` folded into their first, unless that is cut."""
        heads, firsts = (list(map(self.first, xs, axes)) for xs in (cuts, leaves))
        joined = unless_cut(function, heads, earlier, firsts, self.stand_in)
        each = zip(leaves, joined, firsts, axes, strict=True)
        return [x if new is old else self.with_first(x, new, axis) for x, new, old, axis in each]

    def scan_twice(
        self,
        function: Combine,
        inclusive: Inclusive,
        leaves: Leaves,
        starts: Leaves,
        axes: Sequence[int],
        *,
        has_runs: bool,
        totals: Leaves | None = None,
    ) -> Leaves:
        """The whole scan: once for each shard's total, and again from the carry into it."""
        cuts, closed = None, None
        if has_runs:  # leaves that share their starts go on sharing them
            pairs = {id(x): (x, axis) for x, axis in zip(starts, axes, strict=True)}
            gathered = {key: self.gather_any(*pair) for key, pair in pairs.items()}
            cuts, closed = starts, [gathered[id(x)] for x in starts]
        totals = totals or list(map(self.last, inclusive(leaves, cuts), axes))
        totals = list(map(self.gather, totals, axes))
        carries = list(map(self.previous, inclusive(totals, closed), axes))
        return inclusive(self.fold(function, starts, carries, leaves, axes), cuts)


def scan_shard(
    operands: ScanOperands, marks: Sequence[jax.Array], form: ScanForm, shards: Shards
) -> jax.Array:
    """One shard of a named scan or a recurrence."""
    if operands.x.size == 0:
        return cast(operands.x, form.dtype)
    wide = accumulator(form.dtype) if jnp.issubdtype(form.dtype, jnp.floating) else form.dtype
    widened = [cast(cast(array, form.dtype), wide) for array in operands.present()]
    *widened, starts = shard_together([*widened, shards.starts(operands.x, marks, form)])
    x, gate, _, init, _ = ScanOperands.named(operands.names(), widened)
    local = ScanForm(form.op, form.axis, wide, False, form.reverse, "starts" if marks else None)
    if form.op == "add":
        y = _sum(x, starts, init, local, shards)
    else:
        y = _other([x] if gate is None else [x, gate], starts, init, local, shards)
    return cast(
        jnp.where(starts, init, shards.delay(y, form.axis)) if form.exclusive else y, form.dtype
    )


def _sum(x: jax.Array, starts: jax.Array, init: Any, form: ScanForm, shards: Shards) -> jax.Array:
    """A carry is bit for bit the previous shard's last result, which keeps a sum monotone."""
    axis, marks = form.axis, starts if form.cuts else None
    if init is not None and form.cuts:
        x = jnp.where(starts, init + x, x)
    y = bind_scan(ScanOperands(x, marks=marks), form)
    totals = shards.gather(shards.last(y, axis), axis)
    closed = shards.gather_any(starts, axis) if form.cuts else jnp.zeros_like(totals, bool)

    def pass_shard(carry: jax.Array, shard: Leaves) -> tuple[jax.Array, jax.Array]:
        return jnp.where(shard[1], shard[0], carry + shard[0]), carry

    first = -jnp.zeros_like(shards.last(totals, axis))  # adding +0 would change a -0
    first = first if init is None or form.cuts else init + first
    each = [jnp.moveaxis(x, axis, 0) for x in (totals, closed)]
    carries = lax.scan(pass_shard, first.squeeze(axis), each, reverse=form.reverse, unroll=16)[1]
    carry = jnp.moveaxis(_pick(carries, lax.axis_index(shards.name), 0), 0, axis)
    if not form.cuts:
        return carry + y
    is_past_a_start = bind_scan(
        ScanOperands(starts), ScanForm("or", axis, starts.dtype, False, form.reverse)
    )
    return jnp.where(is_past_a_start, y, carry + y)


def _other(
    leaves: Leaves, starts: jax.Array, init: Any, form: ScanForm, shards: Shards
) -> jax.Array:
    """The leaves are x and any gate."""
    axes, cuts = [form.axis] * len(leaves), [starts] * len(leaves)

    def join(earlier: Leaves, later: Leaves) -> Leaves:
        """As a scan of one step, for the derivatives that a scan has at ties and infinities."""
        steps = ScanOperands(*(x[..., None] for x in later))._replace(init=earlier[0][..., None])
        return [bind_scan(steps, ScanForm(form.op, starts.ndim, form.dtype))[..., 0], *later[1:]]

    def inclusive(leaves: Leaves, cuts: Leaves | None) -> Leaves:
        operands = ScanOperands(*leaves)._replace(marks=cuts[0] if cuts else None)
        return [bind_scan(operands, form), *leaves[1:]]

    def decay(gate: jax.Array) -> jax.Array:
        """A product that goes unused must not overflow or be NaN, or its derivative would be."""
        is_unused = starts.any(form.axis, keepdims=True) | shards.is_last
        is_unused, gate = shard_together([jnp.broadcast_arrays(is_unused, starts)[0], gate])
        product = dataclasses.replace(form, op="mul", cuts=None)
        return bind_scan(ScanOperands(jnp.where(is_unused, 1, gate)), product)

    shards = dataclasses.replace(shards, stand_in=lambda xs: list(map(jnp.zeros_like, xs)))
    if init is not None:
        seeds, elsewhere = [init, *leaves[1:]], [~starts] * len(leaves)
        if form.cuts:
            leaves = unless_cut(join, elsewhere, seeds, leaves, shards.stand_in)
        else:
            leaves = shards.fold(
                join, elsewhere, list(map(shards.first, seeds, axes)), leaves, axes
            )
    has_runs = bool(form.cuts)
    local = [inclusive(leaves, cuts if has_runs else None)[0], *map(decay, leaves[1:])]
    totals = list(map(shards.last, local, axes))
    ys = shards.scan_twice(join, inclusive, leaves, cuts, axes, has_runs=has_runs, totals=totals)
    return ys[0]
