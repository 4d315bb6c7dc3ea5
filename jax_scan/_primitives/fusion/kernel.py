"""Builds one kernel of a scan and of as much of the work around it as fits."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import ad

from jax_scan._backends.context import Context
from jax_scan._backends.cuda.scan import launch
from jax_scan._backends.cuda.scan.job import Across, Output, ScanJob
from jax_scan._backends.cuda.scan.plan import result_of
from jax_scan._backends.cuda.scan.tile import VECTOR_BYTES
from jax_scan._operators import Unsupported
from jax_scan._operators.replay import Replayed, bind_as_it_is, line_of, variables
from jax_scan._primitives.fusion import kinds, scans, views
from jax_scan._primitives.fusion.fused import fused_p
from jax_scan._primitives.fusion.graph import Graph, Refused
from jax_scan._primitives.fusion.region import Region
from jax_scan._primitives.fusion.views import Frame, View
from jax_scan._primitives.scan.short_rows import is_tiny
from jax_scan._shared.arrays import of_type, vary_over, with_batch_of
from jax_scan._shared.forms import Arrays

_WIDEST_REDUCED = 128  # columns
_MOST_REFUSALS = 100


def _varying(x: Any) -> frozenset[Any]:
    return x.aval.manual_axis_type.varying


class Export(NamedTuple):
    """How a variable leaves the kernel. XLA finishes any `reduction`."""

    output: Output
    view: View
    reduction: Any = None

    def restore(self, y: jax.Array, aval: Any) -> jax.Array:
        if not self.reduction:
            return of_type(self.view.out_of_frame(y, aval.shape), aval)
        shape = self.reduction.invars[0].aval.shape
        places = self.view.places(shape)
        shape = [1 if at is None else y.shape[at] for at in places]
        y = self.view.of(shape, places).out_of_frame(y, shape)
        if self.reduction.primitive.name in kinds.TOTALS:
            (y,) = bind_as_it_is(self.reduction, y)
        return of_type(y, aval)


@dataclasses.dataclass(frozen=True)
class Attempt:
    """The region that remains once the equations that do not fit have been refused."""

    region: Region
    graph: Graph
    varying: frozenset[Any]  # the mesh axes over which the scan varies, in shard_map
    ends: dict[Any, Export]  # the reductions whose results nothing in the kernel may use

    @classmethod
    def of(
        cls, region: Region, graph: Graph, first: Any, view: View, *, reduces: bool
    ) -> "Attempt":
        """Checks each equation that depends on the scan, whose result `first` has `view`."""
        attempt = cls(region, graph, _varying(first), {})
        graph.scalar(first, view)
        for equation, depends in region.members.items():
            if depends and first not in equation.outvars:
                try:
                    attempt._follow(equation, reduces=reduces)
                except Unsupported as reason:
                    raise Refused(equation, str(reason)) from None
        return attempt

    def _follow(self, equation: Any, *, reduces: bool) -> None:
        graph, y = self.graph, equation.outvars[0]
        inputs = [x for x in equation.invars if self.region.members.get(graph.maker(x))]
        if any(x in self.ends for x in inputs):
            raise Unsupported("it uses a total of more than a block holds")
        x = min(inputs, key=lambda x: len(graph.homes[x].missing))
        home = graph.homes[x]
        if equation.primitive.name in kinds.TOTALS:
            self.ends[y] = self._reduction(equation, home, reduces=reduces)
        view = views.of_result(equation, x, home)
        if graph.takes_an_end(equation, view):
            self.ends[y] = self._total(equation, home)
        is_total = view.missing == [view.frame.axis] and graph.whole_rows
        if y not in self.ends or is_total:
            self.ends.pop(y, None)
            graph.homes[y] = view
            for own in view.each_field():
                graph.scalar(y, own)

    def _total(self, equation: Any, view: View) -> Export:
        total = self.graph.total(equation, view)
        dtype = total.item[0].dtype
        return Export(Output(dtype, (result_of(total, dtype),), total=total), view, equation)

    def _reduction(self, equation: Any, view: View, *, reduces: bool) -> Export:
        (x,), frame, op = equation.invars, view.frame, kinds.TOTALS[equation.primitive.name]
        axes = {view.places(x.aval.shape)[i] for i in equation.params["axes"]}
        if not view.is_full:
            raise Unsupported("it reduces an array of another shape than the scan's")
        if frame.axis in axes:
            return self._total(equation, view)
        width = frame.shape[-1]
        is_narrow = not jax.export.is_symbolic_dim(width) and width <= _WIDEST_REDUCED
        is_split = self.graph.context.is_partitioned
        if not reduces or len(frame.shape) - 1 not in axes or not is_narrow or is_split:
            raise Unsupported("it reduces over lanes that a block does not hold")
        item = self.graph.reduced(x, view, op)
        return Export(Output(item.dtype, (item,), Across(op, width)), view, equation)

    def export(self, y: Any) -> Export | None:
        """Returns how the kernel writes `y`, unless XLA should compute it from other results."""
        graph = self.graph
        equation, view = graph.makers[y], graph.homes.get(y)
        if _varying(y) != self.varying:
            return None
        if y in self.ends or not view:
            return self.ends.get(y)
        if spread := graph.spreads.get(y):
            return self._total(equation, spread)
        fits = VECTOR_BYTES % (math.prod(view.field_sizes) * y.aval.dtype.itemsize) == 0
        if not view.is_full or not fits or equation.primitive.name in kinds.LAYOUTS:
            return None
        return Export(
            Output(y.aval.dtype, tuple(graph.scalar(y, at) for at in view.each_field())), view
        )

    def best_view(self, view: View) -> View:
        """Returns `view` in the frame in which most of the bytes lie as they do in memory."""
        votes = collections.Counter[Any]({(tuple(range(len(view.frame.shape))), 1): 0})
        results = [(y, self.graph.homes.get(y)) for y in self.region.outputs()]
        for x, own in (*self.graph.operands, *results):
            if own and not own.missing:
                votes[tuple(at for at in own.axes if at >= 0), own.sign] += x.aval.dtype.itemsize
        order, sign = max(votes, key=votes.__getitem__)
        frame = Frame(tuple(view.frame.shape[at] for at in order), order.index(view.frame.axis))
        axes = tuple(at if at < 0 else order.index(at) for at in view.axes)
        return View(frame, view.sizes, axes, sign * view.sign).aligned()


def _notes(region: Region, seed: Any, refusals: dict[Any, str]) -> tuple[str, ...]:
    names = (own.primitive.name for own in region.members if own is not seed)
    taken = collections.Counter(name for name in names if name not in kinds.IDENTITIES)
    listed = ", ".join(f"{count} {name}" if count > 1 else name for name, count in taken.items())
    touched = {x for own in region.members for x in variables([*own.invars, *own.outvars])}
    stops = [
        f"stops at {own.primitive.name}{line_of(own)}, because {reason}"
        for own, reason in refusals.items()
        if reason and not touched.isdisjoint(variables([*own.invars, *own.outvars]))
    ]
    return (*[f"takes in {listed}"] * bool(listed), *dict.fromkeys(stops))


def _call(attempt: Attempt, seed: Any, first: Any, view: View, notes: tuple[str, ...]) -> Any:
    """Plans the kernel, which may raise Unsupported, and returns an equation that runs it."""
    exports = {
        y: attempt.export(y) for y in attempt.region.outputs(lambda y: bool(attempt.export(y)))
    }
    outputs = {
        (own.output.fields, own.output.across): own.output for own in exports.values() if own
    }
    job = ScanJob(view.frame.shape, view.frame.axis, list(outputs.values()), notes)
    context = attempt.graph.context
    sources = {operand: source for source, operand in attempt.graph.operands.items()}
    inputs = list(dict.fromkeys(sources[operand][0] for operand in job.operands))

    def run(*flat: jax.Array) -> Arrays:
        given, arrays = dict(zip(inputs, flat, strict=True)), {}
        lanes = [i for i in range(len(job.shape)) if i != job.axis]
        for operand in job.operands:
            x, own = sources[operand]
            array = vary_over(own.into_frame(given[x]), _varying(first))
            if context.is_partitioned:
                like = view.into_frame(ad.instantiate_zeros(ad.Zero(first.aval)))
                array = with_batch_of(like, array, lanes)
            arrays[operand] = array
        made = dict(zip(outputs, launch.run(context, job, arrays), strict=True))
        return [
            own.restore(made[own.output.fields, own.output.across], y.aval)
            for y, own in exports.items()
            if own
        ]

    function = Replayed(jax.make_jaxpr(run)(*(x.aval for x in inputs)))
    return seed.replace(
        primitive=fused_p, params={"function": function}, invars=inputs, outvars=list(exports)
    )


def fuse(
    context: Context, seed: Any, equations: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    """Returns `equations` with one kernel for the scan `seed` and for what fits around it.

    If none fits, or nothing around it does, it raises Unsupported.
    """
    first, own = scans.own_view(seed)
    if is_tiny(context, own.frame.shape, own.frame.axis):
        raise Unsupported("XLA fuses it")

    def attempt(view: View, refusals: dict[Any, str], whole_rows: bool, reduces: bool) -> Attempt:
        def admits(equation: Any) -> bool:
            if equation.primitive.name not in kinds.FUSED or equation in refusals:
                return False
            return all(_varying(y) <= _varying(first) for y in equation.outvars)

        while len(refusals) < _MOST_REFUSALS:
            region = Region.around(seed, equations, results, admits)
            try:
                graph = Graph(context, region, seed, whole_rows=whole_rows)
                return Attempt.of(region, graph, first, view, reduces=reduces)
            except Refused as refused:
                if refused.equation is seed:
                    raise Unsupported(refused.reason) from None
                refusals[refused.equation] = refused.reason
        raise Unsupported("too little of the work around it fits")

    # A kernel that needs whole rows, or several columns, may find no tile.
    for whole_rows, reduces in (True, True), (False, True), (False, False):
        try:
            refusals: dict[Any, str] = {}
            found = attempt(own, refusals, whole_rows, reduces)
            if (view := found.best_view(own)) != own:
                found = attempt(view, refusals := {}, whole_rows, reduces)
            if len(found.region.members) == 1:
                break
            call = _call(found, seed, first, view, _notes(found.region, seed, refusals))
        except Unsupported:
            if not reduces:
                raise
        else:
            return found.region.replaced_by(call)
    raise Unsupported("nothing around it fits")
