"""The primitive of scans with a user's operator. Its derivative is in combine_derivatives.py."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching, partial_eval

from jax_scan._backends import register_lowering
from jax_scan._backends.cuda.scan import function_plan as cuda
from jax_scan._backends.xla import scan as xla_scan
from jax_scan._operators import Traced, Unsupported
from jax_scan._primitives.common import batch_together, new_primitive, trace_varying
from jax_scan._primitives.fallback import mark_fallback
from jax_scan._primitives.guard import guarded
from jax_scan._primitives.scan.scan import bind_scan
from jax_scan._shared.arrays import castable, is_sharded
from jax_scan._shared.forms import FunctionScanForm, ScanForm, ScanOperands, split_captured

Leaves = list[jax.Array]
Combine = Callable[[Leaves, Leaves], Leaves]

function_scan_p = new_primitive("jax_scan_function_scan", multiple_results=True)


def prepare(function: Combine, leaves: Leaves, axes: Sequence[int]) -> tuple[Traced, Leaves]:
    """`function` traced for one step, and its operands. Raises Unsupported if it has no kernel."""
    count = len(leaves)

    def one_step(x: jax.Array, axis: int) -> Any:
        aval = jax.typeof(x)
        spec = jax.P(*aval.sharding.spec[:axis], None, *aval.sharding.spec[axis + 1 :])
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        return aval.update(shape=shape, sharding=aval.sharding.update(spec=spec))

    try:
        jaxpr, captured, leaves = trace_varying(
            lambda *xs: function(list(xs[:count]), list(xs[count:])),
            leaves,
            lambda xs: list(map(one_step, xs, axes)) * 2,
        )
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # outside jit, JAX allows that
        raise Unsupported("it needs concrete values") from None
    if any(x.size == 0 for x in leaves):
        raise Unsupported("a leaf is empty")
    op, flat = Traced.of(jaxpr, count), leaves + captured
    for x, array in zip(flat, op.analysis.leaves + op.analysis.captured, strict=False):
        coupled = (axis for axis, split in enumerate(array.splits) if split.pieces != 1)
        if any(is_sharded(jax.typeof(x), axis) for axis in coupled):
            raise Unsupported("it mixes the elements along a sharded axis")
    return op, flat


def bind_function_scan(
    function: Combine, leaves: Leaves, form: FunctionScanForm, own_starts: Sequence[int] = ()
) -> Leaves:
    """Scans with `function`, which must take any number of steps.

    The leaves in `own_starts` say where segments start.
    """
    try:
        op, flat = prepare(function, leaves, form.axes)
    except Unsupported as obstacle:
        results = guarded(
            lambda *xs: xla_scan.scan_leaves(function, xs, form.axes, form.reverse), *leaves
        )
        reason = f"the operator does not fit a kernel: {obstacle}"
        return mark_fallback([results[i] for i in form.wanted], reason)
    if any(op.analysis.leaves[i].fields > 1 for i in own_starts):
        raise ValueError(
            "the keys or reset have an axis along which the operator mixes elements; give them "
            "size 1 there, so that a segment starts for the whole state at once"
        )
    if all(builtin and builtin.gate is None for builtin in op.builtins):
        return by_builtin_scans(*flat, op=op, form=form)
    builtin = [i for i in form.wanted if op.is_builtin_float(i) or all(op.builtins)]
    found: dict[int, jax.Array] = {}
    for wanted in filter(None, (builtin, [i for i in form.wanted if i not in builtin])):
        own = dataclasses.replace(form, wanted=tuple(wanted))
        found.update(zip(wanted, function_scan_p.bind(*flat, op=op, form=own), strict=True))
    return [found[i] for i in form.wanted]


def unless_at_start(function: Combine, starts: Leaves, earlier: Leaves, later: Leaves) -> Leaves:
    """`function(earlier, later)`, but `later` where cut.

    At a cut the function sees only `later`, without its tangent. So not even a derivative rule of
    the user's own carries a NaN from one segment to another.
    """
    fixed = lax.stop_gradient(later)
    sides = [list(map(jnp.where, starts, fixed, side)) for side in (earlier, later)]
    each = zip(starts, later, function(*sides), sides[1], strict=True)
    return [x if y is given else jnp.where(start, x, y) for start, x, y, given in each]


def guarding(function: Combine) -> Combine:
    """`function`, for applications outside a scan whose results may be discarded."""

    def apply(earlier: Leaves, later: Leaves) -> Leaves:
        count = len(earlier)
        return guarded(lambda *xs: function(list(xs[:count]), list(xs[count:])), *earlier, *later)

    return apply


def bind_segmented(
    function: Combine, leaves: Leaves, starts: Leaves, axes: Sequence[int], reverse: bool
) -> Leaves:
    """Scans afresh wherever `starts` says, which has an array of the same rank for each leaf."""
    owners = {id(own_starts): i for i, own_starts in reversed(list(enumerate(starts)))}
    count, first = len(leaves), sorted(owners.values())
    own = [count + first.index(owners[id(own_starts)]) for own_starts in starts]

    def segmented(earlier: Leaves, later: Leaves) -> Leaves:
        joined = unless_at_start(function, [later[i] for i in own], earlier[:count], later[:count])
        return joined + [a | b for a, b in zip(earlier[count:], later[count:], strict=True)]

    form = FunctionScanForm((*axes, *(axes[i] for i in first)), reverse, tuple(range(count)))
    return bind_function_scan(segmented, leaves + [starts[i] for i in first], form, own)


def aligned_gate(
    leaves: Sequence[jax.Array], op: Traced, axes: Sequence[int], leaf: int
) -> jax.Array | None:
    """The gate of a leaf that is a recurrence, as an array that broadcasts to it."""
    if (builtin := op.builtins[leaf]) is None or (gate := builtin.gate) is None:
        return None
    lanes = [split.axis_class for split in op.analysis.leaves[leaf].splits]
    splits = enumerate(op.analysis.leaves[gate].splits)
    places = {lanes.index(split.axis_class): i for i, split in splits if split.grain != 1}
    places[axes[leaf]] = axes[gate]
    order = [places[at] for at in sorted(places)]
    units = [i for i in range(leaves[gate].ndim) if i not in order]
    x = lax.squeeze(lax.transpose(leaves[gate], units + order), range(len(units)))
    x = castable(x, leaves[leaf].dtype)
    return lax.expand_dims(x, [i for i in range(len(lanes)) if i not in places])


def _builtin_scan(
    leaves: Sequence[jax.Array], op: Traced, form: FunctionScanForm, leaf: int
) -> jax.Array:
    x, builtin = leaves[leaf], op.builtins[leaf]
    assert builtin
    own = ScanForm(builtin.op, form.axes[leaf], x.dtype, reverse=form.reverse)
    return bind_scan(ScanOperands(x, aligned_gate(leaves, op, form.axes, leaf)), own)


def by_builtin_scans(*flat: jax.Array, op: Traced, form: FunctionScanForm) -> Leaves:
    """For an operator whose wanted leaves are all named scans or recurrences."""
    return [_builtin_scan(flat, op, form, leaf) for leaf in form.wanted]


def on_kernels(*flat: jax.Array, op: Traced, form: FunctionScanForm) -> Leaves:
    results: dict[int, jax.Array] = {}
    for group in op.analysis.groups(form.wanted):
        if op.is_recurrence_and_gates(group[::-1]):
            group = group[::-1]
        # One kernel makes a recurrence and its gates' products. Other floats get a kernel each.
        is_builtin = op.are_builtin(group) and (
            len(group) == 1 or any(map(op.is_builtin_float, group))
        )
        scan = (
            by_builtin_scans
            if is_builtin and not op.is_recurrence_and_gates(group)
            else cuda.function_scan
        )
        own = dataclasses.replace(form, wanted=tuple(group))
        results.update(zip(group, scan(*flat, op=op, form=own), strict=True))
    return [results[leaf] for leaf in form.wanted]


def in_xla(*flat: jax.Array, op: Traced, form: FunctionScanForm) -> Leaves:
    return (by_builtin_scans if op.are_builtin(form.wanted) else xla_scan.function_scan)(
        *flat, op=op, form=form
    )


def _on_cpu(*flat: jax.Array, op: Traced, form: FunctionScanForm) -> Leaves:
    if not op.are_builtin(form.wanted):
        raise Unsupported("the CPU kernels take only the named operators and recurrences")
    return by_builtin_scans(*flat, op=op, form=form)


def _batch(
    axis_data: Any,
    flat: Sequence[jax.Array],
    flat_dims: Sequence[int | None],
    *,
    op: Traced,
    form: FunctionScanForm,
) -> tuple[Leaves, list[int | None]]:
    leaves, captured = split_captured(flat, op)
    dims, other_dims = split_captured(flat_dims, op)
    if all(dim is None for dim in flat_dims):
        return function_scan_p.bind(*flat, op=op, form=form), [None] * len(form.wanted)
    if op.are_builtin(form.wanted) and None in dims:  # a shared gate is then not copied
        scans = jax.vmap(lambda *xs: by_builtin_scans(*xs, op=op, form=form), tuple(flat_dims))
        return scans(*flat), [0] * len(form.wanted)

    # The new axis is one more lane. It stays where it is if the leaves agree on that.
    agreed = dims[0] if len(set(dims)) == 1 else None
    position = agreed or 0
    mapped = jax.vmap(op, (position,) * 2 * op.count + tuple(other_dims), position)
    axes = tuple(axis + (position <= axis) for axis in form.axes)

    def function(earlier: Leaves, later: Leaves) -> Leaves:
        return xla_scan.at_each_step(mapped, axes, earlier, later, captured)

    leaves = batch_together(axis_data, leaves, dims, position)
    results = bind_function_scan(function, leaves, dataclasses.replace(form, axes=axes))
    return results, [position] * len(results)


def _drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]  # what precedes it depends on JAX's version
    if not any(used):
        return [False] * len(equation.invars), None
    form = equation.params["form"]
    form = dataclasses.replace(form, wanted=tuple(itertools.compress(form.wanted, used)))
    outputs = list(itertools.compress(equation.outvars, used))
    reads = [True] * len(equation.invars)
    return reads, equation.replace(outvars=outputs, params=equation.params | {"form": form})


function_scan_p.def_abstract_eval(lambda *flat, op, form: [flat[leaf] for leaf in form.wanted])
batching.fancy_primitive_batchers[function_scan_p] = _batch
partial_eval.dce_rules[function_scan_p] = _drop_unused
register_lowering(function_scan_p, in_xla, cuda=on_kernels, cpu=_on_cpu)
