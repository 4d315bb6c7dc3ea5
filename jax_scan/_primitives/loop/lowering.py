"""Decides whether a loop runs on the kernel, and lowers it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import partial_eval

from jax_scan._backends.context import Context
from jax_scan._backends.cuda.core.devices import UnsupportedGpu
from jax_scan._backends.cuda.loop import plan as cuda
from jax_scan._backends.lowering import expect_types, register_lowering, trace_kernels
from jax_scan._backends.xla import loop as xla_loop
from jax_scan._operators import Unsupported
from jax_scan._operators.loop import MOST_INNER_STEPS
from jax_scan._operators.replay import Replayed
from jax_scan._primitives.loop.deferred import with_products_deferred
from jax_scan._primitives.loop.loop import loop_p, steps_place
from jax_scan._primitives.loop.simplify import simplify
from jax_scan._shared.forms import Arrays, LoopForm

_MOST_EQUATIONS = 4000  # of a body, with its inner loops unrolled
_MOST_UNROLLED_STEPS = 16


def _count_equations(jaxpr: Any, repeats: int = 1) -> int:
    """Counts as if inner loops were unrolled, within one that `repeats` so often."""
    count = 0
    for equation in jaxpr.eqns:
        inner, steps = list(jaxprs_in_params(equation.params)), equation.params.get("length", 1)
        if equation.primitive is loop_p:
            inner, steps = [equation.params["body"].jaxpr.jaxpr], equation.params["form"].length
        if inner and (not isinstance(steps, int) or steps * repeats > MOST_INNER_STEPS):
            raise Unsupported(f"it holds a loop of {steps * repeats} steps")
        count += repeats + sum(_count_equations(own, steps * repeats) for own in inner)
        if count > _MOST_EQUATIONS:
            raise Unsupported(f"it has over {_MOST_EQUATIONS} operations")
    return count


@functools.lru_cache(maxsize=256)
def _screen(body: Replayed, form: LoopForm) -> None:
    """Raises Unsupported for what shows without tracing anything."""
    closed = body.jaxpr
    if closed.effects:
        raise Unsupported("it has side effects or names a mesh axis")
    if not all(isinstance(x, jax.core.ShapedArray) for x in closed.in_avals):
        raise Unsupported("it has values that are not arrays")
    unrolled = min(max(form.unroll, 1), _MOST_UNROLLED_STEPS)
    if isinstance(form.length, int) and form.length <= unrolled:
        raise Unsupported("it is unrolled whole, and XLA can fuse it with the work around it")
    every = [True] * len(closed.out_avals)  # work that no result needs never reaches the kernel
    _count_equations(partial_eval.dce_jaxpr(closed.jaxpr, every, instantiate=True)[0])


def _expect_backward(form: LoopForm, orders: Sequence[Any]) -> None:
    """Starts to compile the backward pass again if the xs were transposed, which tracing hides.

    The guess is that as many axes lie before the steps in its own xs as in this loop's.
    """
    if form.backward and (place := steps_place(form, orders)):
        types, params = form.backward
        guess = params["form"].unpack([tuple(range(x.ndim)) for x in types])
        xs = [(*own[1 : place + 1], 0, *own[place + 1 :]) for own in guess.xs]
        expect_types(loop_p, types, params | {"orders": tuple(guess._replace(xs=xs).flat())})


def _on_gpu(
    context: Context, *flat: Any, body: Replayed, form: LoopForm, orders: Sequence[Any] = ()
) -> Arrays:
    if form.is_simple and form.is_backward and not form.saved:
        return with_products_deferred(context, flat, body, form, orders)
    if form.is_simple:
        _expect_backward(form, orders)
        return cuda.loop(context, *flat, body=body, form=form, orders=orders)
    _screen(body, form)
    closed = simplify(body, form, False, *flat)
    for equation in closed.eqns:  # if a part has no kernel, it is the whole loop that falls back
        if equation.primitive is loop_p:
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


register_lowering(loop_p, xla_loop.loop, sees_orders=True, cuda=_on_gpu)
