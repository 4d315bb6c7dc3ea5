"""What a primitive lowers to: kernels on NVIDIA GPUs and on CPUs, and plain XLA elsewhere."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_scan._backends import setting
from jax_scan._backends.cuda.core.custom_call import Plan, compile_ahead, rehearsal
from jax_scan._backends.cuda.core.devices import UnsupportedGpu
from jax_scan._operators import Unsupported

# What each primitive lowers to, by platform, where it has kernels. They may raise Unsupported.
KERNELS: dict[Primitive, dict[str | None, Callable[..., Any]]] = {}


def kernels_enabled() -> bool:
    """Whether JAX_SCAN_BACKEND leaves the kernels on."""
    chosen = os.environ.get("JAX_SCAN_BACKEND", "")
    if chosen not in ("", "xla"):
        raise ValueError(
            f"JAX_SCAN_BACKEND={chosen!r} is not a back end; set it to 'xla' to turn the kernels "
            "off, or unset it"
        )
    return not chosen


def default_platform() -> str:
    """Where a call will run, unless its arrays are elsewhere."""
    device = jax.config.values["jax_default_device"]
    device = jax.devices(device)[0] if device is None or isinstance(device, str) else device
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return "cuda" if is_cuda else str(device.platform)


def _plans(
    primitive: Primitive, platform: str | None, operands: Sequence[Any], params: dict[str, Any]
) -> Iterator[Plan]:
    """In the order of lowering: a call's own plans, then those of the primitives that it binds."""
    if kernels := KERNELS.get(primitive, {}).get(platform):
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
        try:
            with rehearsal() as own:
                jaxpr = jax.make_jaxpr(functools.partial(kernels, **params))(*shapes)
        except Unsupported:
            return
        yield from (plan for plan, _ in own)
        for call in jaxpr.eqns:
            yield from _plans(call.primitive, platform, [x.aval for x in call.invars], call.params)


def expect_lowering(primitive: Primitive, operands: Sequence[Any], **params: Any) -> None:
    """Gives the kernels of a call that is being traced a head start in compiling.

    It is only a guess: a later transformation may change the call, and it may run on another
    device than the default one. So if that cannot run kernels, it is not for this function to say.
    """
    if any(isinstance(x, jax.core.Tracer) for x in operands) and kernels_enabled():
        with contextlib.suppress(UnsupportedGpu):
            compile_ahead(_plans(primitive, default_platform(), operands, params))


def register_lowering(
    primitive: Primitive, fallback: Callable[..., Any], **kernels: Callable[..., Any]
) -> None:
    """Lowers by tracing a platform's `kernels` if they cover the call, or else `fallback`."""

    def rule(platform: str | None, ctx: Any, *operands: Any, **params: Any) -> Any:
        def lower(function: Callable[..., Any]) -> Any:
            # A new function each time, as JAX may cache its trace, which depends on the setting.
            traced = functools.partial(function, **params)
            return mlir.lower_fun(traced, primitive.multiple_results)(ctx, *operands)

        with setting.for_types_of(ctx.avals_in, ctx.avals_out, params):
            if kernels_enabled() and (own := KERNELS.get(primitive, {}).get(platform)):
                with setting.of(ctx.module_context), contextlib.suppress(Unsupported):
                    # A call of several kernels compiles them all at once.
                    plans = _plans(primitive, platform, ctx.avals_in, params)
                    compile_ahead(itertools.islice(plans, 1, None))
                    return lower(own)
            return lower(fallback)

    if kernels:
        KERNELS[primitive] = dict(kernels.items())
    for platform in None, "cuda", "cpu":
        mlir.register_lowering(primitive, functools.partial(rule, platform), platform=platform)
