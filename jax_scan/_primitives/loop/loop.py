"""The primitive of `lax.scan`, with the rules that only rearrange it.

Its derivatives are in derivatives.py, and its lowering in lowering.py.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jax.interpreters import batching, partial_eval

from jax_scan._operators import trace
from jax_scan._operators.replay import Replayed
from jax_scan._primitives.common import batch_together, new_primitive
from jax_scan._primitives.probe import close_over_carries, probed
from jax_scan._primitives.pruning import Part, register_pruning
from jax_scan._shared.forms import Arrays, LoopForm

loop_p = new_primitive("jax_scan_loop", multiple_results=True)


class Body(Replayed):
    def interned(self) -> tuple[Self, list[Any]]:
        """Keeps its numbers as literals, which is how its lanes and its counters were found."""
        return self._shared({}, []), []


def stacked(aval: Any, length: Any) -> Any:
    sharding = aval.sharding.update(spec=jax.P(None, *aval.sharding.spec))
    return aval.update(shape=(length, *aval.shape), sharding=sharding)


def argument_types(flat: Sequence[Any], form: LoopForm) -> list[Any]:
    """Returns the types of the body's arguments, from the loop's operands."""

    def one_step(aval: Any) -> Any:
        sharding = aval.sharding.update(spec=jax.P(*aval.sharding.spec[1:]))
        return aval.update(shape=aval.shape[1:], sharding=sharding)

    types = form.unpack(list(map(jax.typeof, flat)))
    return types._replace(xs=list(map(one_step, types.xs))).arguments()


def steps_place(form: LoopForm, orders: Sequence[Sequence[int]]) -> int:
    """Returns how many axes of the xs lie before their steps in memory, given each operand's."""
    return max((order.index(0) for order in form.unpack(orders).xs), default=0)


def bind_loop(
    function: Callable[..., Arrays],
    flat: Sequence[Any],
    form: LoopForm,
    bind: Callable[..., Arrays] = loop_p.bind,
) -> Arrays:
    """Traces `function` as the body, and leaves out the operands that it does not need."""
    jaxpr, captured = trace(function, argument_types(flat, form))
    count = len(jaxpr.out_avals) - form.replayed + len(form.saved)
    part = prune(Body(jaxpr), form, [True] * count)
    return bind(*itertools.compress([*flat, *captured], part.read), **part.params)


def prune(body: Replayed, form: LoopForm, used: Sequence[bool]) -> Part:
    """Returns the least loop that has the `used` results."""
    carry, ys, saves = form.parts(used)
    saved = list(itertools.compress(form.saved, saves))
    states = [False] * form.replayed + [own or i in saved for i, own in enumerate(carry)]
    others = [False] * (len(body.jaxpr.in_avals) - len(states))
    while True:
        jaxpr, read = partial_eval.dce_jaxpr(body.jaxpr.jaxpr, states + ys, states + others)
        if list(read[: len(states)]) == states:
            break
        states = list(read[: len(states)])
    kept = form.unpack(states[: form.replayed] + list(read))
    if not all(read) or not all(ys):
        body = Body(ClosedJaxpr(jaxpr, body.jaxpr.consts))
    counts: Any = {"replayed": sum(kept.replayed), "carries": sum(kept.carry), "xs": sum(kept.xs)}
    form = dataclasses.replace(form, saved=tuple(sum(kept.carry[:i]) for i in saved), **counts)
    return Part(loop_p, {"body": body, "form": form}, kept.flat(), kept.carry + ys + saves)


def _abstract_eval(*_: Any, body: Replayed, form: LoopForm) -> list[Any]:
    avals = body.jaxpr.out_avals[form.replayed :]
    ys = [stacked(y, form.length) for y in avals[form.carries :]]
    return [*avals[: form.carries], *ys, *(stacked(avals[i], form.spans) for i in form.saved)]


def _batch(
    axis_data: Any, flat: Sequence[Any], dims: Sequence[Any], *, body: Replayed, form: LoopForm
) -> tuple[Arrays, list[int | None]]:
    """The new axis is one more lane, in only those carries that it reaches."""
    operands = form.unpack([dim is not None for dim in dims])
    replayed = list(map(any, zip(operands.saves, operands.replayed, strict=True)))
    if not any(marked := operands._replace(replayed=replayed).arguments()):
        results = loop_p.bind(*flat, body=body, form=form)
        return results, [None] * len(results)

    def mapped(function: Callable[..., Arrays], marks: list[bool], results: Any = 0) -> Any:
        axes = tuple(0 if own else None for own in marks)
        return jax.vmap(function, axes, results, spmd_axis_name=axis_data.spmd_name)

    def moved(marks: list[bool]) -> Arrays:
        own = form.unpack(marks[: form.replayed] + marks)
        places = [
            int(name in ("saves", "xs")) for name, group in own._asdict().items() for _ in group
        ]
        return _batch_some(axis_data, flat, dims, own.flat(), places)

    def reaches(marks: list[bool]) -> list[bool]:
        reached: list[bool] = []
        function = mapped(probed(body, marks.index(True), reached), marks)
        jax.make_jaxpr(function)(*argument_types(moved(marks), form))
        return reached

    marked, reached = close_over_carries(reaches, marked, form.replayed + form.carries)
    function = mapped(body, marked, [0 if own else None for own in reached])
    carry, ys = reached[form.replayed :][: form.carries], reached[form.replayed + form.carries :]
    stacks = [1 if own else None for own in (*ys, *(carry[i] for i in form.saved))]
    return bind_loop(function, moved(marked), form), [0 if own else None for own in carry] + stacks


def _batch_some(
    axis_data: Any,
    flat: Sequence[Any],
    dims: Sequence[Any],
    marks: Sequence[bool],
    places: Sequence[int],
) -> Arrays:
    """Gives each marked operand vmap's axis at its place."""
    lead = next(i for i, dim in enumerate(dims) if dim is not None)  # it knows the mesh

    def batched(i: int) -> jax.Array:
        pair = [i] if dims[i] is not None else [i, lead]
        return batch_together(axis_data, [flat[j] for j in pair], [dims[j] for j in pair], 0)[0]

    return [jnp.moveaxis(batched(i), 0, places[i]) if marks[i] else x for i, x in enumerate(flat)]


loop_p.def_abstract_eval(_abstract_eval)
register_pruning(loop_p, prune)
batching.fancy_primitive_batchers[loop_p] = _batch
