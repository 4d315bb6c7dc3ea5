"""Keeps a `jit` around the accelerated form of a jitted function, for its repeated calls."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jax_scan._accelerate.intercept import intercepting
from jax_scan._accelerate.walk import run

JITTED = type(jax.jit(abs))

# For each function, what to call in its place, by the arguments' types and the keywords.
_known: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def accelerate_jitted(fun: Any) -> Callable[..., Any]:
    known = _known.setdefault(fun, {})

    def accelerated(*args: Any, **kwargs: Any) -> Any:
        key = *map(type, args), *kwargs
        call = known.get(key) or known.setdefault(key, _jitted_alike(fun, args, kwargs))
        return call(*args, **kwargs)

    return accelerated


def _jitted_alike(fun: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """Returns a function that holds `fun` weakly, so that `_known` lets go of both."""
    with intercepting():  # the call then finds this trace in JAX's cache
        options = _options_of(fun, args, kwargs)
    weak = weakref.proxy(fun)

    def call(*args: Any, **kwargs: Any) -> Any:
        return run(weak, *args, **kwargs)

    call.__name__ = getattr(fun, "__name__", call.__name__)
    return jax.jit(call, inline=True, **options) if options else call


def _options_of(fun: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the options of a `jit` that treats a call as `fun` does, if there are any."""
    if any(map(_places_arrays, jax.make_jaxpr(lambda: fun(*args, **kwargs))().eqns)):
        return None
    positional, named = fun.trace(*args, **kwargs).args_info  # of those that are not static
    dynamic = [i for i in range(len(args)) if not _is_static(fun, args, kwargs, i)]
    return {
        "static_argnums": [i for i in range(len(args)) if i not in dynamic],
        "static_argnames": [name for name in kwargs if name not in named],
        "donate_argnums": [i for i, x in zip(dynamic, positional, strict=True) if _is_donated(x)],
        "donate_argnames": [name for name, x in named.items() if _is_donated(x)],
    }


def _places_arrays(equation: Any) -> bool:
    """Whether it is a `jit` with layouts or kinds of memory, which only the outermost one obeys."""
    if equation.primitive.name != "jit":
        return False
    params = equation.params
    shardings = *params["in_shardings"], *params["out_shardings"]
    kinds = {own.memory_kind for own in shardings if isinstance(own, jax.sharding.Sharding)}
    return any((*params["in_layouts"], *params["out_layouts"], kinds - {None, "device"}))


def _is_static(fun: Any, args: tuple[Any, ...], kwargs: dict[str, Any], i: int) -> bool:
    """Offers a value that is neither hashable nor of arrays, which `jit` refuses untraced."""
    try:
        fun.trace(*args[:i], [object()], *args[i + 1 :], **kwargs)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)
    return False


def _is_donated(info: Any) -> bool:
    return any(leaf.donated for leaf in jax.tree.leaves(info))
