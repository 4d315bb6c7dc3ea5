"""Expands steps into scalar expressions, for one lane.

Each value becomes a NumPy array of scalars, whose axes count only the coupled pieces (lanes.py).
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_scan._operators import elementwise, indexing, linalg
from jax_scan._operators.dtypes import C_TYPES
from jax_scan._operators.flatten import Step, Steps, Value
from jax_scan._operators.indexing import Table
from jax_scan._operators.ir import Builder, Scalar, Unsupported, each, fold, tabulate
from jax_scan._operators.lanes import Split

_MOST_ELEMENTS = 4096  # of one value

_REDUCTIONS = {"sum": "add", "prod": "mul", **{op: op for op in ("min", "max", "and", "or", "xor")}}
_CUMULATIVE = {f"cum{name}": _REDUCTIONS[name] for name in ("sum", "prod", "min", "max")}
_ARG_EXTREMES = {"argmin": "lt", "argmax": "gt"}
_SUPPORTED = {
    *("broadcast_in_dim", "reshape", "transpose", "slice", "concatenate", "pad", "rev", "iota"),
    *("empty", "dot_general", "gather", "dynamic_slice", "dynamic_update_slice", "sort"),
    *(f"reduce_{name}" for name in _REDUCTIONS),
    *(*_CUMULATIVE, *_ARG_EXTREMES, *indexing.SCATTERS, *linalg.RULES, *elementwise.ELEMENTWISE),
}


def check(steps: Steps) -> None:
    """Raises Unsupported for a primitive or a type that has no expression."""
    for step in steps.steps:
        if step.name not in _SUPPORTED or step.param("pivoting"):
            raise Unsupported(f"it uses {step.name}")
        if step.name == "scatter" and step.param("update_jaxpr") is not None:
            raise Unsupported("it uses .at[...].apply")
        if step.name in elementwise.ELEMENTWISE:
            elementwise.check(step)
        elif step.name in ("cholesky", "qr", "sort", *_ARG_EXTREMES) and any(
            x.dtype.kind == "c" for x in step.inputs
        ):
            raise Unsupported(f"it uses {step.name} on complex numbers")
    for value in (*steps.inputs, *(v for s in steps.steps for v in (*s.inputs, *s.outputs))):
        if value.dtype.name not in C_TYPES:
            raise Unsupported(f"it has values of type {value.dtype}")


def _batched(
    function: Callable[..., Sequence[Any]], rank: int, *xs: np.ndarray
) -> list[np.ndarray]:
    """Applies `function` to the last `rank` axes."""
    batch = xs[0].shape[: xs[0].ndim - rank]
    results = zip(*(function(*(x[at] for x in xs)) for at in np.ndindex(batch)), strict=True)
    return [np.array(ys, object).reshape(batch + np.shape(ys[0])) for ys in results]


def _along(axis: int, function: Callable[..., Sequence[Any]], *xs: np.ndarray) -> list[np.ndarray]:
    ys = _batched(function, 1, *(np.moveaxis(x, axis, -1) for x in xs))
    return [np.moveaxis(y, -1, axis) for y in ys]


def _reduce(axes: Sequence[int], function: Callable[..., Scalar], x: np.ndarray) -> np.ndarray:
    x = np.moveaxis(x, axes, range(-len(axes), 0))
    return _batched(lambda block: [function(np.ravel(block))], len(axes), x)[0]


def _dot(step: Step, shape: tuple[int, ...], *xs: np.ndarray) -> np.ndarray:
    (contracted, batch), matrices = step.param("dimension_numbers"), []
    for x, summed, shared in zip(xs, contracted, batch, strict=True):
        free = [i for i in range(x.ndim) if i not in (*summed, *shared)]
        sizes = [math.prod(x.shape[i] for i in axes) for axes in (shared, free, summed)]
        x = each(lambda scalar: scalar.to(step.outputs[0].dtype), x)
        matrices.append(x.transpose(*shared, *free, *summed).reshape(sizes))
    plus, times = ("or", "and") if step.outputs[0].dtype == np.bool_ else ("add", "mul")
    terms = each(lambda a, b: a.apply(times, b), matrices[0][:, :, None], matrices[1][:, None])
    return _reduce([3], functools.partial(fold, plus), terms).reshape(shape)


def _pad(step: Step, splits: Sequence[Split], x: np.ndarray, fill: np.ndarray) -> np.ndarray:
    def element(index: tuple[int, ...]) -> Scalar:
        edges = zip(index, step.param("padding_config"), splits, x.shape, strict=True)
        source = []
        for at, (low, _, interior), split, size in edges:
            own, gap = divmod(at - int(low // split.grain), interior + 1)
            if gap or not 0 <= own < size:
                return fill.item()
            source.append(own)
        return x[tuple(source)]

    return tabulate(pieces(splits), element)


def _single(step: Step, splits: Sequence[Split], builder: Builder, *xs: Any) -> np.ndarray:
    """A step with one result."""
    name, shape, dtype = step.name, pieces(splits), step.outputs[0].dtype
    match name:
        case _ if name in elementwise.ELEMENTWISE:
            return each(functools.partial(elementwise.apply, step), *xs)
        case "broadcast_in_dim":
            sizes = dict(zip(step.param("broadcast_dimensions"), xs[0].shape, strict=True))
            x = xs[0].transpose(np.argsort(list(sizes)))
            return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)
        case "reshape":
            return xs[0].reshape(shape)
        case "transpose":
            return xs[0].transpose(step.param("permutation"))
        case "slice":
            strides = step.param("strides") or [1] * len(shape)
            starts = zip(step.param("start_indices"), splits, strides, strict=True)
            x = xs[0][(*(slice(int(at // s.grain), None, by) for at, s, by in starts), ...)]
            return x[(*map(slice, shape), ...)]
        case "concatenate":
            return np.concatenate(xs, step.param("dimension"))
        case "pad":
            return _pad(step, splits, *xs)
        case "rev":
            return np.flip(xs[0], step.param("dimensions"))
        case "iota":
            return tabulate(shape, lambda at: builder.constant(at[step.param("dimension")], dtype))
        case "empty":
            return tabulate(shape, lambda _: builder.constant(0, dtype))
        case "dot_general":
            return _dot(step, shape, *xs)
        case "gather":
            return indexing.gather(step, shape, *xs)
        case "dynamic_slice":
            return indexing.dynamic_slice(shape, *xs)
        case "dynamic_update_slice":
            return indexing.dynamic_update_slice(*xs)
        case _ if name in indexing.SCATTERS:
            return indexing.scatter(step, *xs)
        case _ if name in _ARG_EXTREMES:
            find = functools.partial(indexing.arg_extreme, _ARG_EXTREMES[name], dtype)
            return _reduce(step.param("axes"), find, *xs)
        case _ if name in _CUMULATIVE:
            way = slice(None, None, -1 if step.param("reverse") else 1)

            def running(row: np.ndarray) -> list[Any]:
                sums = itertools.accumulate(row[way], lambda a, b: a.apply(_CUMULATIVE[name], b))
                return [list(sums)[way]]

            return _along(step.param("axis"), running, *xs)[0]
    op = _REDUCTIONS[name.removeprefix("reduce_")]
    return _reduce(step.param("axes"), functools.partial(fold, op), *xs)


def pieces(splits: Sequence[Split]) -> tuple[int, ...]:
    """The shape of one lane."""
    return tuple(split.pieces for split in splits)


def in_registers(splits: Sequence[Split], element: Callable[..., Scalar]) -> np.ndarray:
    """Like `tabulate`, for a value of one lane that may be too large."""
    _check_size(splits)
    return tabulate(pieces(splits), element)


def _check_size(splits: Sequence[Split]) -> None:
    if not 0 < (size := math.prod(pieces(splits))) <= _MOST_ELEMENTS:
        raise Unsupported(f"it couples {size} elements of one array")


def expand(
    steps: Steps,
    splits: Mapping[Value, Sequence[Split]],
    given: Mapping[Value, np.ndarray | Table],
    builder: Builder,
) -> list[np.ndarray]:
    """The outputs, from the inputs and constants."""
    values = dict(given)

    def read(value: Value, *, by_index: bool = False) -> Any:
        x = values[value]
        return in_registers(splits[value], x.load) if isinstance(x, Table) and not by_index else x

    for step in steps.steps:
        looks_up = step.name in ("gather", "dynamic_slice")
        xs = [read(x, by_index=looks_up and i == 0) for i, x in enumerate(step.inputs)]
        for y in step.outputs:
            _check_size(splits[y])
        if step.name in linalg.RULES:
            ys = _batched(functools.partial(linalg.RULES[step.name], step), 2, *xs)
        elif step.name == "sort":
            sort = functools.partial(indexing.sort, step.param("num_keys"))
            ys = _along(step.param("dimension"), sort, *xs)
        else:
            ys = [_single(step, splits[step.outputs[0]], builder, *xs)]
        values.update(zip(step.outputs, (np.asarray(y, object) for y in ys), strict=True))
    return list(map(read, steps.outputs))
