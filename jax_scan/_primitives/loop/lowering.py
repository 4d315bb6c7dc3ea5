"""Decides whether a loop runs on the kernel, and lowers it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core.devices import UnsupportedGpu
from jax_scan._backends.cuda.loop import plan as cuda
from jax_scan._backends.lowering import register_lowering, trace_kernels
from jax_scan._backends.xla import loop as xla_loop
from jax_scan._operators import Unsupported
from jax_scan._operators.flatten import loop_counts
from jax_scan._operators.loop import MOST_INNER_STEPS
from jax_scan._operators.replay import Replayed, bind_as_it_is, evaluate
from jax_scan._primitives.loop.loop import Body, loop_p
from jax_scan._primitives.loop.simplify import simplify
from jax_scan._shared.forms import Arrays, LoopForm

_MOST_EQUATIONS = 4000  # of a body, with its inner loops unrolled
_MOST_UNROLLED_STEPS = 16


def _count_equations(jaxpr: Any) -> int:
    count = 0
    for equation in jaxpr.eqns:
        inner, steps = list(jaxprs_in_params(equation.params)), equation.params.get("length", 1)
        if equation.primitive is loop_p:
            inner, steps = [equation.params["body"].jaxpr.jaxpr], equation.params["form"].length
        if inner and (not isinstance(steps, int) or steps > MOST_INNER_STEPS):
            raise Unsupported(f"it holds a loop of {steps} steps")
        count += 1 + steps * sum(map(_count_equations, inner)) if inner else 1
        if count > _MOST_EQUATIONS:
            raise Unsupported(f"it has over {_MOST_EQUATIONS} operations")
    return count


def _screen(body: Replayed, form: LoopForm) -> None:
    """Raises Unsupported for what shows without tracing anything."""
    closed = body.jaxpr
    if closed.effects:
        raise Unsupported("it has side effects or names a mesh axis")
    if not all(isinstance(x, jax.core.ShapedArray) for x in closed.in_avals):
        raise Unsupported("it has values that are not arrays")
    if isinstance(form.length, int) and form.length <= min(
        max(form.unroll, 1), _MOST_UNROLLED_STEPS
    ):
        raise Unsupported("it is unrolled whole, and XLA can fuse it with the work around it")
    _count_equations(closed.jaxpr)


def _on_gpu(context: Context, *flat: Any, body: Replayed, form: LoopForm, **seen: Any) -> Arrays:
    if form.is_simple:
        return cuda.loop(context, *flat, body=body, form=form, **seen)
    _screen(body, form)
    closed = simplify(body, form, *flat)
    for equation in closed.eqns:
        if (
            equation.primitive is loop_p
        ):  # if this has no kernel, it is the whole loop that falls back
            trace_kernels(loop_p, "cuda", [x.aval for x in equation.invars], equation.params)
    return jaxpr_as_fun(closed)(*flat)


def obstacle(avals: Sequence[Any], body: Replayed, form: LoopForm) -> str | None:
    """Returns why a GPU would run the loop as JAX's own, if it would."""
    try:
        if not form.is_simple:
            _screen(body, form)
        trace_kernels(loop_p, "cuda", avals, {"body": body, "form": form})
    except (Unsupported, UnsupportedGpu) as found:
        return str(found)
    return None


@functools.lru_cache(maxsize=256)
def _as_body(jaxpr: Any, captured: int) -> Replayed:
    """JAX's body takes what it captures first. Equal calls get one object, as JAX's caches need."""
    variables = list(jaxpr.jaxpr.invars)
    debug = jaxpr.jaxpr.debug_info._replace(arg_names=None)
    moved = jaxpr.jaxpr.replace(
        invars=variables[captured:] + variables[:captured], debug_info=debug
    )
    return Body(jax.extend.core.ClosedJaxpr(moved, jaxpr.consts))


def from_jax(equation: Any) -> tuple[list[Any], Replayed, LoopForm]:
    """Returns the operands, the body and the form of one of JAX's own `scan` equations."""
    params, (captured, carries) = equation.params, loop_counts(equation.params)
    xs, length = len(equation.invars) - captured - carries, params["length"]
    unroll = params["unroll"] or (length if isinstance(length, int) else 0)
    is_backward = "transpose(" in str(equation.source_info.name_stack)
    form = LoopForm(length, carries, xs, bool(params["reverse"]), unroll, is_backward=is_backward)
    operands = [*equation.invars[captured:], *equation.invars[:captured]]
    return operands, _as_body(params["jaxpr"], captured), form


def adopt(equation: Any) -> Any | None:
    """Returns one of JAX's own `scan` equations as a loop of jax_scan's, if a kernel fits it."""
    if equation.effects:
        return None
    operands, body, form = from_jax(equation)
    if obstacle([x.aval for x in operands], body, form):
        return None
    return equation.replace(primitive=loop_p, invars=operands, params={"body": body, "form": form})


# Through `jit`, an eager call finds its derivatives and its compiled code in JAX's caches.
_bind = jax.jit(
    lambda *flat, body, form: loop_p.bind(*flat, body=body, form=form),
    static_argnames=("body", "form"),
    inline=True,
)


def scan_on_kernels(f: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Calls `jax.lax.scan`, which checks the arguments and traces `f`, and adopts its loop."""
    structures = []

    def leaves() -> list[Any]:
        flat, structure = jax.tree.flatten(lax.scan(f, *args, **options))
        structures.append(structure)
        return flat

    def apply(equation: Any, *operands: Any) -> Arrays:
        if equation.primitive is not lax.scan_p or not (loop := adopt(equation)):
            return bind_as_it_is(equation, *operands)
        captured = loop_counts(equation.params)[0]
        return _bind(*operands[captured:], *operands[:captured], **loop.params)

    results = evaluate(jax.make_jaxpr(leaves)(), [], apply)
    return jax.tree.unflatten(structures[0], results)


register_lowering(loop_p, xla_loop.loop, sees_orders=True, cuda=_on_gpu)
