"""Calls outside jit: repeating one compiles nothing, and most skip their checks."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_equal, assert_same_bits

import jax_scan
from benchmarks import eager
from jax_scan._api import checks

COMPILING = "/jax/core/compile/"


@pytest.fixture
def stages():
    """Those of compilation that JAX goes through."""
    seen = []

    def listener(event, *_, **__):
        if event.startswith(COMPILING):
            seen.append(event.removeprefix(COMPILING))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


def test_a_repeated_call_is_neither_checked_nor_traced(without_native, monkeypatch, stages):
    calls = {name: ours for name, (ours, _) in eager.calls().items() if "associative" not in name}
    firsts = {name: jax.block_until_ready(call()) for name, call in calls.items()}
    assert "backend_compile_duration" in stages
    stages.clear()
    for name, call in calls.items():
        with monkeypatch.context() as patch:
            if "size" not in call.keywords:  # those check anew, as the size may depend on values
                patch.setattr(checks, "_is_numeric", None)
            jax.tree.map(assert_equal, call(), firsts[name])
    assert stages == []


def _halved(x):
    return jax.lax.while_loop(lambda x: (x > 1).any(), lambda x: jnp.where(x > 1, x / 2, x), x)


NEW_EACH_TIME = {
    "init": lambda x, i: jax_scan.scan(x, init=i + 5),
    "float init": lambda x, i: jax_scan.scan(x, init=i / 3),
    "static field": lambda x, i: jax_scan.mergesort(x, jax.tree_util.Partial(lambda: i, x)),
    "gate": lambda x, i: jax_scan.linear_recurrence(i / 4, x),
    "query": lambda x, i: jax_scan.searchsorted(x, i),
    "NumPy array": lambda x, i: jax_scan.argsort(np.asarray(x) + i),
    "operator": lambda x, i: jax_scan.associative_scan(lambda a, b: a + b + a * b, x),
    "operator with segments": lambda x, i: jax_scan.scan_by_key(x, x, lambda a, b: a, init=i),
    "comparator": lambda x, i: jax_scan.mergesort(x, less=lambda a, b: a > b),
    "float in an operator": lambda x, i: jax_scan.associative_scan(
        lambda a, b: a + b + i / 7 * a * b, x
    ),
    "int in an operator": lambda x, i: jax_scan.scan(x.astype(int), lambda a, b: (a + b) % (i + 6)),
    "array in an operator": lambda x, i: jax_scan.scan(x, lambda a, b: a + b + np.float32([i])),
    "operator with a loop": lambda x, i: jax_scan.scan(
        jax_scan.cumsum(x), lambda a, b: _halved(a + b + i)
    ),
    "gradient of an operator": lambda x, i: jax.value_and_grad(
        lambda x: jax_scan.scan(x, lambda a, b: a + b + i / 7 * a * b)[-1]
    )(x),
    "float in a comparator": lambda x, i: jax_scan.mergesort(
        x, less=lambda a, b: abs(a - i) < abs(b - i)
    ),
    "comparator with a loop": lambda x, i: jax_scan.mergesort(
        jax_scan.cumsum(x), less=lambda a, b: _halved(a) < _halved(b)
    ),
    "wide comparator": lambda x, i: jax_scan.mergesort(
        (jax_scan.cumsum(x),) * 9, less=lambda a, b: a[0] > b[8]
    ),
}


@pytest.mark.parametrize("name", NEW_EACH_TIME)
def test_a_new_value_or_function_compiles_nothing(without_native, stages, name):
    x = jnp.arange(9.0)
    jax.block_until_ready(NEW_EACH_TIME[name](x, 1))
    stages.clear()
    jax.block_until_ready(NEW_EACH_TIME[name](x, 2))
    assert "backend_compile_duration" not in stages


def test_a_new_number_in_a_function_gives_a_new_result(without_native):
    x = jnp.array([1.0, 2.0, 4.0])
    for w in 0.5, 3.0, 1.0, 0.0:
        got = jax_scan.associative_scan(lambda a, b, w=w: a + b + w * a * b * 1, x[:2])
        assert got.tolist() == [1, 3 + 2 * w]
        nearest = jax_scan.mergesort(x, less=lambda a, b, w=w: _halved(a) * abs(a - w) < abs(b - w))
        assert nearest.tolist() == sorted(x.tolist(), key=lambda a, w=w: abs(a - w))


def aligned(n):
    """A NumPy array that JAX could use without copying it."""
    memory = np.ones(n + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:n]


@pytest.mark.parametrize("n", [1, 5])
def test_results_are_arrays_of_their_own(native, n):
    x = aligned(n)
    results = [
        *(
            function(x)
            for function in (jax_scan.cumsum, jax_scan.cummax, jax_scan.sort, jax_scan.scan)
        ),
        jax_scan.associative_scan(jnp.add, x),
        jax_scan.associative_scan(lambda a, b: b, x),
        jax_scan.scan(x, lambda a, b: b, init=0),
        jax_scan.mergesort(x, {"x": x}, less=jnp.less),
        jax_scan.top_k(x, n),
        jax_scan.accelerate(lambda x: (x, jnp.asarray(x), jnp.array([1.0, 2.0]), jnp.float32(1)))(
            x
        ),
    ]
    leaves = jax.block_until_ready(jax.tree.leaves(results))
    before = [np.array(y) for y in leaves]
    x[:] = -7
    for y, want in zip(leaves, before, strict=True):
        assert type(y) is type(jnp.ones(1))
        assert_equal(y, want)


def test_accelerate_leaks_no_tracer(native):
    x = jnp.array([2.0, 1.0])
    with pytest.raises(TypeError, match="SimpleNamespace, which is not a valid JAX type"):
        jax_scan.accelerate(lambda x: types.SimpleNamespace(y=jnp.sort(x)))(x)
    with jax.checking_leaks():
        got = jax_scan.accelerate(lambda x, f: (jnp.sort(x), f, "name", 3))(x, min)
    assert (got[0].tolist(), *got[1:]) == ([1, 2], min, "name", 3)


def test_what_jit_would_refuse_still_works(native):
    x = jnp.array([[2, 1], [0, 3]])
    assert jax_scan.cumsum(x, np.array(1)).tolist() == [[2, 3], [0, 3]]
    assert jax_scan.sort(x, jnp.array(0)).tolist() == [[0, 1], [2, 3]]
    assert jax_scan.mergesort(x, descending=[True]).tolist() == [[2, 1], [3, 0]]
    assert jax_scan.cumsum(a=x).tolist() == [2, 3, 3, 6]


def test_values_keep_their_own_structure(native):
    for function in min, max:
        x = jnp.array([1, 0])
        moved = jax_scan.mergesort(x, jax.tree_util.Partial(function, x))[1]
        assert (moved.func, moved.args[0].tolist()) == (function, [0, 1])


@pytest.mark.parametrize("init", [0, 1, True, -0.0, 2.5, 1j, 7, np.int8(3)], ids=repr)
@pytest.mark.parametrize("dtype", ["int8", "uint32", "bfloat16"])
def test_jit_changes_no_result(native, dtype, init):
    x = jnp.array([0, 3]).astype(dtype)
    pair = jax_scan.scan, jax_scan.scan.__wrapped__
    got, want = (scan(x, init=init, exclusive=True) for scan in pair)
    assert_same_bits(got, want)
    assert got.weak_type == want.weak_type


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({"axis": 0}, {"axis": 0.0}, "axis=0.0 is not an integer"),
        ({"reverse": True}, {"reverse": 1.0}, "reverse=1.0 is not a bool"),
        ({"init": 1}, {"init": 300}, "init=300 does not fit in int8"),
        ({"init": 1.0, "dtype": "int8"}, {"init": 300.0, "dtype": "int8"}, "does not fit in int8"),
        ({"reset": np.ones(2, bool)}, {"reset": [True, False]}, r"the list \[True, False\]"),
    ],
)
def test_a_good_call_does_not_hide_a_bad_one(native, good, bad, message):
    x = jnp.ones(2, np.int8)
    jax_scan.scan(x, **good).block_until_ready()
    with pytest.raises((TypeError, ValueError), match=message):
        jax_scan.scan(x, **bad)
