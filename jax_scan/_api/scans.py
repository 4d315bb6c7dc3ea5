"""The scans that JAX lacks."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_scan._api import function_scans
from jax_scan._api.checks import (
    PYTHON_SCALARS,
    check_array,
    check_axis,
    check_dtype,
    check_flag,
    is_weak,
    not_to_be_confused_with,
)
from jax_scan._api.dispatch import dispatched
from jax_scan._api.promotion import holds, is_known_integer
from jax_scan._api.scan_arguments import (
    check_axis_name,
    check_boundaries,
    check_keys,
    check_lengths,
    check_operator,
    check_promotion,
    check_reset,
    with_init,
)
from jax_scan._api.scan_call import ScanCall
from jax_scan._operators import AFFINE, NAMED, accumulator
from jax_scan._primitives.fusion.fused import fused_in_view
from jax_scan._shared.arrays import castable, precise


def _keeps_init(*given: Any, init: Any = None, dtype: Any = None, **_: Any) -> bool:
    """Whether jit may take `init`. It would wrap a number that the checks must refuse."""
    if isinstance(init, PYTHON_SCALARS):
        return init in (0, 1) or (dtype is None and not isinstance(init, int))
    if init is None or not is_known_integer(init):
        return True
    return {x.dtype for x in given if hasattr(x, "dtype")} == {init.dtype}


def _runs_a_loop(*args: Any, **kwargs: Any) -> bool:
    """A callable pytree of arrays is something to scan, unless a loop's other arguments follow."""
    if not args or not callable(args[0]):
        return "f" in kwargs
    return (
        len(args) > 2 or bool({"xs", "length"} & set(kwargs)) or jax.tree_util.all_leaves(args[:1])
    )


@dispatched("x", "init", "reset", keeps=_keeps_init)
@not_to_be_confused_with(
    _runs_a_loop,
    "scan: x must hold arrays, but got a function; to run a loop, call jax_scan.lax.scan",
)
def scan(
    x: Any,
    op: str | Callable[[Any, Any], Any] = "add",
    *,
    axis: int = -1,
    init: Any = None,
    exclusive: bool = False,
    reverse: bool = False,
    reset: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    axis_name: Hashable | None = None,
) -> Any:
    """Scans `x` along `axis`: `x0, op(x0, x1), ...`.

    >>> scan(jnp.array([1, 2, 3]), "mul", init=10, exclusive=True)
    Array([10, 10, 20], dtype=int32)

    Args:
        x: An array, or a pytree of arrays that agree in length along `axis`.
        op: "add", "mul", "min", "max", "logaddexp", "and", "or" or "xor". Or an associative
            function `op(accumulated, next)`, written as for `jax.lax.associative_scan`.
        axis: The axis to scan along.
        init: What the scan starts from, in the structure of `x`. A leaf is a scalar, or an array
            that broadcasts to its input's shape without `axis`. It may be traced, and is
            differentiable.
        exclusive: Leave each element out of its own result, so that the first result is `init`,
            by default a named operator's identity.
        reverse: Scan from the end.
        reset: Booleans. Where one is true the scan starts afresh, from `init`, at that element.
            They broadcast to the shape of `x`, except that a 1-D array lies along `axis`.
        dtype: The result's type, to which `x` and `init` are cast first. The default is
            `jnp.result_type(x, init)`, so "add" on bool is OR. Floats narrower than 32 bits
            accumulate in float32, and Python numbers keep that precision.
        axis_name: Inside `shard_map`, the mesh axis, or a tuple of them, that splits `axis`. The
            result is this shard of the whole array's.
    """
    resets = check_reset("scan", reset)
    options = _options("scan", resets, "starts", exclusive, reverse, axis_name)
    return _scan_tree("scan", "x", x, resets, op, axis, init, dtype, options)


@dispatched("keys", "values", "init", keeps=_keeps_init)
def scan_by_key(
    keys: ArrayLike | tuple[ArrayLike, ...],
    values: Any,
    op: str | Callable[[Any, Any], Any] = "add",
    *,
    axis: int = -1,
    init: Any = None,
    exclusive: bool = False,
    reverse: bool = False,
    dtype: DTypeLike | None = None,
    axis_name: Hashable | None = None,
) -> Any:
    """Scans as `scan` does, but starts afresh, from `init`, wherever the keys change.

    >>> scan_by_key(jnp.array([7, 7, 2, 7]), jnp.array([1, 2, 3, 4]))
    Array([1, 3, 3, 4], dtype=int32)

    `keys` is an array or a tuple of arrays. They compare with `==`, so each NaN is a segment of its
    own. They broadcast to the shape of `values`, except that 1-D keys lie along `axis`. Nothing
    crosses from one segment to another, in values or in gradients.
    """
    name = "scan_by_key"
    named = check_keys(name, keys)
    options = _options(name, named, "keys", exclusive, reverse, axis_name)
    return _scan_tree(name, "values", values, named, op, axis, init, dtype, options)


@dispatched("a", "b", "init", "reset", keeps=_keeps_init)
def linear_recurrence(
    a: ArrayLike,
    b: ArrayLike,
    *,
    axis: int = -1,
    init: ArrayLike | None = None,
    reverse: bool = False,
    reset: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """Solves `h[t] = a[t] * h[t - 1] + b[t]`, real or complex.

    >>> linear_recurrence(jnp.array([2, 3, 5]), jnp.array([1, 10, 100]))
    Array([  1,  13, 165], dtype=int32)

    Args:
        a: The gates. They broadcast and promote with `b` by NumPy's rules, without being copied.
        b: What each step adds.
        axis: The result's axis that `t` counts.
        init: `h[-1]`: a scalar, or an array that broadcasts to the result's shape without `axis`.
            Without it `h[0]` is `b[0]`.
        reverse: Run from the end, so that `h[t]` follows from `h[t + 1]`.
        reset: Booleans. Where one is true, `init` takes the place of `h[t - 1]`. They broadcast as
            in `scan`.
        axis_name: As in `scan`.
    """
    name = "linear_recurrence"
    a, b = check_array(name, "a", a), check_array(name, "b", b)
    inits = {} if init is None else {"init": check_array(name, "init", init)}
    try:
        shape = jnp.broadcast_shapes(jnp.shape(a), jnp.shape(b))
    except ValueError:
        raise ValueError(
            f"{name}: a has shape {jnp.shape(a)} and b has shape {jnp.shape(b)}; pass arrays that "
            "broadcast together"
        ) from None
    dtype = check_promotion(name, {"a": a, "b": b, **inits})
    if dtype == np.bool_:
        raise TypeError(f"{name}: a and b both have dtype bool; cast one of them to a number")
    axis, resets = check_axis(name, axis, shape), check_reset(name, reset)
    check_boundaries(name, resets, shape, axis)
    options = _options(name, resets, "starts", False, reverse, axis_name)
    call = ScanCall(AFFINE, [b], (axis,), (dtype,), _promoted, gate=a, **options)
    return (with_init(name, "init", inits["init"], shape, call) if inits else call).run()[0]


def _options(
    function: str, boundaries: dict[str, Any], kind: str, exclusive: Any, reverse: Any, names: Any
) -> dict[str, Any]:
    """Returns the fields of a ScanCall that all of its leaves share."""
    return {
        "boundaries": tuple(boundaries.values()),
        "boundary_kind": kind if boundaries else None,
        "shards": check_axis_name(function, names),
        "exclusive": check_flag(function, "exclusive", exclusive),
        "reverse": check_flag(function, "reverse", reverse),
    }


def _leaves_with_inits(
    function: str, name: str, tree: Any, init: Any
) -> list[tuple[str, Any, Any]]:
    """Returns the path, the array and the init of each leaf. One init may serve a subtree."""
    # jax.tree.broadcast would build the user's classes around inits, which they may refuse.
    prefix: Any
    starts, prefix = jax.tree.flatten(init, is_leaf=lambda start: start is None)
    try:
        served = zip(starts, prefix.flatten_up_to(tree), strict=True)
    except ValueError:
        raise TypeError(
            f"{function}: init must be an array, a scalar, or a pytree like {name}, but has the "
            f"structure {jax.tree.structure(init)}; give it {jax.tree.structure(tree)}"
        ) from None
    found, inits = [], [start for start, subtree in served for _ in jax.tree.leaves(subtree)]
    for (keys, x), start in zip(jax.tree.leaves_with_path(tree), inits, strict=True):
        path = jax.tree_util.keystr(keys)
        x = check_array(function, name + path, x)
        if path and jnp.ndim(x) == 0:
            raise TypeError(
                f"{function}: {name}{path} is a scalar, and lists and tuples count as pytrees; "
                f"convert {name} with jnp.asarray, or give each leaf an axis"
            )
        start = None if start is None else check_array(function, "init" + path, start)
        found.append((path, x, start))
    return found


def _scan_tree(
    function: str,
    name: str,
    tree: Any,
    boundaries: dict[str, Any],
    op: Any,
    axis: Any,
    init: Any,
    dtype: Any,
    options: dict[str, Any],
) -> Any:
    dtype = None if dtype is None else check_dtype(function, dtype)
    if not (leaves := _leaves_with_inits(function, name, tree, init)):
        raise TypeError(f"{function}: {name}={tree!r} holds no array; pass at least one")
    lengths, calls, exclusive = {}, [], options["exclusive"]
    for path, x, start in leaves:
        shape = jnp.shape(x)
        along = check_axis(function, axis, shape)
        lengths[name + path] = shape[along]
        check_lengths(function, axis, lengths)
        given = {name + path: x} | ({} if start is None else {"init" + path: start})
        kind = check_promotion(function, given, scanned=name + path) if dtype is None else dtype
        own = op if callable(op) else check_operator(function, op, kind)
        convert = _promoted if dtype is None else castable
        call = ScanCall(own, [x], (along,), (kind,), convert, **options)
        if start is not None:
            call = with_init(function, "init" + path, start, shape, call)
        elif callable(op) and (exclusive or init is not None):
            raise ValueError(
                f"{function}: {name}{path} has no init, and a function has no identity; "
                f"pass an init for every leaf{'' if exclusive else ', or for none'}"
            )
        elif exclusive:
            call = dataclasses.replace(call, inits=(np.array(NAMED[own].identity(kind), kind),))
        check_boundaries(function, boundaries, shape, along)
        calls.append(call)
    structure = jax.tree.structure(tree)
    if not callable(op):
        return jax.tree.unflatten(structure, [y for call in calls for y in call.run()])

    def together() -> list[jax.Array]:
        combine = function_scans.on_leaves(function, "op", op, structure)
        arrays = [function_scans.as_leaf(*call.leaves, *call.dtypes) for call in calls]
        axes, dtypes = tuple(call.axes[0] for call in calls), tuple(x.dtype for x in arrays)
        inits = tuple(start for call in calls for start in call.inits)
        return ScanCall(combine, arrays, axes, dtypes, inits=inits, **options).run()

    casts = any(jnp.result_type(*call.leaves) != call.dtypes[0] for call in calls)
    fuses = casts and not options["shards"]
    return jax.tree.unflatten(structure, fused_in_view(together) if fuses else together())


def _promoted(x: Any, dtype: np.dtype) -> jax.Array:
    """Makes `x` an operand. A Python number or an integer keeps the accumulator's precision."""
    is_rounded = dtype != accumulator(dtype) and not holds(dtype, jnp.result_type(x))
    return precise(x, dtype) if is_weak(x) or is_rounded else castable(x, dtype)
