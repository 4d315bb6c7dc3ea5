"""The guarantees, derivatives, `accelerate` and `explain`, on drawn inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from properties import everywhere, holds_on, moved, reference_scan
from reference import assert_equal, assert_same_bits
from strategies import FLOATS, INTEGERS, default_int

import jax_scan


@everywhere
def test_accelerate(draw):
    (shape, axis), dtype = draw.shape(), draw.dtype([*FLOATS, *INTEGERS])
    axis, flag = axis % len(shape), draw.flag("reverse or descending")
    k = min(3, shape[-1])
    cases = {
        "cummax": (
            lambda x: jax.lax.cummax(x, axis, flag),
            lambda x: reference_scan(x, "max", axis=axis, reverse=flag),
        ),
        "cumsum": (lambda x: jnp.cumsum(x, axis), lambda x: reference_scan(x, axis=axis)),
        "argsort": (
            lambda x: jnp.argsort(x, axis, descending=flag),
            lambda x: reference.argsort(x, axis, flag).astype(default_int()),
        ),
        "sort": (lambda x: jnp.sort(x, axis), lambda x: moved(x, reference.argsort(x, axis), axis)),
        "top_k": (lambda x: tuple(jax.lax.top_k(x, k)), lambda x: reference.top_k(x, k)),
    }
    name = draw.choice("function", list(cases))
    (stock, expect), values = cases[name], draw.scan_input if "cum" in name else draw.sort_input
    inside = draw.choice("inside", [lambda fun: fun, jax.jit, jax.checkpoint])
    draw.check(lambda: (values(shape, dtype),), jax_scan.accelerate(inside(stock)), expect)


@pytest.mark.launches_nothing
@everywhere
def test_explain_names_the_operand(draw):
    (shape, axis), dtype = draw.shape(empty=False), draw.dtype(FLOATS)
    function = draw.choice("function", [jax_scan.scan, jax_scan.mergesort])
    text = jax_scan.explain(function, jax.ShapeDtypeStruct(shape, dtype), axis=axis)
    assert f"{dtype}{list(shape)} along axis {axis % len(shape)}" in text


@holds_on("small", "native")
def test_sums_are_monotone_and_repeatable(draw):
    (shape, axis), dtype = draw.shape(empty=False), draw.dtype(FLOATS)
    reverse, zeros = draw.flag("reverse"), draw.choice("zeros", [0.5, 0, 0.95])
    sizes = draw.rng.lognormal(-3, draw.choice("spread", [3, 0.1]), shape).clip(max=1000)
    x = (sizes * (draw.rng.random(shape) >= zeros)).astype(dtype)
    first, second = (jax_scan.scan(x, axis=axis, reverse=reverse) for _ in range(2))
    assert_same_bits(first, second)
    sums, x = (np.moveaxis(reference.widened(y), axis, 0)[:: 1 - 2 * reverse] for y in (first, x))
    assert (sums[1:] >= sums[:-1]).all()
    assert (sums[1:] == sums[:-1])[x[1:] == 0].all()


@everywhere
def test_tangents_are_exact_and_cotangents_adjoint(draw):
    name = draw.choice("function", ["recurrence", "add", "mul", "max", "sort", "top_k"])
    (shape, axis), flag = draw.shape(empty=False), draw.flag("reverse or descending")
    options = {"axis": axis, "reverse": flag}
    options["reset"] = draw.rng.random(shape) < 0.01 if draw.flag("reset") else None
    a = draw.sprinkled(draw.small(shape, [1, -1]), [0])
    b, da, db = (draw.small(shape) for _ in range(3))
    k = min(7, shape[axis])

    def run(a, b):
        if name == "recurrence":
            return jax_scan.linear_recurrence(a, b, **options)
        if name == "sort":
            return jax_scan.mergesort(b, axis=axis, descending=flag)
        if name == "top_k":
            return jax_scan.top_k(b, k, axis=axis)[0]
        return jax_scan.scan(a if name == "mul" else b, name, **options)

    def expected_tangent():
        if name == "recurrence":
            before = reference.recurrence(a, b, init=0, exclusive=True, **options)
            return reference.recurrence(a, da * before + db, **options)
        if name == "mul":
            before = reference.scan(a, "mul", init=1, exclusive=True, **options)
            return reference.recurrence(a, da * before, **options)
        if name == "max":
            leads = b == reference.scan(b, "max", **options)
            return reference.recurrence(~leads, leads * db, **options)
        if name == "add":
            return reference.scan(db, **options)
        order = (
            reference.argsort(b, axis, flag) if name == "sort" else reference.top_k(b, k, axis)[1]
        )
        return moved(db, order, axis)

    def dot(xs, ys):
        return sum(np.vdot(reference.widened(x), y) for x, y in zip(xs, ys, strict=True))

    want = expected_tangent()
    cotangent = draw.small(want.shape)
    tangent, pulled = jax.jit(
        lambda *x: (jax.jvp(run, x, (da, db))[1], jax.vjp(run, *x)[1](cotangent))
    )(a, b)
    assert_equal(tangent, want)
    assert dot(pulled, (da, db)) == dot([want], [cotangent])
