"""`accelerate` adds nothing to a repeated call of a jitted function, nor to a plain model."""

import copy
import functools
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.layout import Format, Layout
from reference import assert_close, assert_equal

from benchmarks.no_scans import MODELS
from jax_scan import accelerate
from jax_scan._accelerate import jitted

X = np.float32([3, 1, 4, 1.5, 5, 9, 2, 6])


@pytest.fixture
def traces(monkeypatch):
    """The calls of jitted functions that `accelerate` traces."""
    calls, run = [], jitted.run
    monkeypatch.setattr(jitted, "run", lambda *xs, **named: calls.append(1) or run(*xs, **named))
    return calls


def test_python_numbers_may_change_without_a_trace(kernels, traces):
    bodies = []

    @jax.jit
    def step(x, rate, *, shift):
        bodies.append(1)
        return jnp.cumsum(x) * rate + shift

    for rate in 0.5, 2.0, 4.0:
        assert_equal(accelerate(step)(X, rate, shift=-rate), np.cumsum(X) * rate - rate)
    assert (len(bodies), len(traces), len(kernels)) == (1, 1, 1)


def test_static_arguments_stay_static(kernels, traces):
    @functools.partial(jax.jit, static_argnames=("k", "order"))
    def head(scale, k, x, order):
        return scale * jnp.sort(x, descending=order == "down")[:k]

    fast = accelerate(head)
    for scale in 1, 2:
        assert_equal(fast(scale, 2, X, "up"), scale * np.sort(X)[:2])
        assert_equal(fast(scale, 3, X, "down"), scale * np.sort(X)[:-4:-1])
        assert_equal(fast(scale, x=X, order="up", k=1), scale * np.sort(X)[:1])
    assert len(traces) == 3
    with pytest.raises(ValueError, match="Non-hashable static"):
        fast(1, [2], X, "up")


@pytest.mark.parametrize("by_name", [False, True])
def test_the_same_arguments_are_donated(native, by_name):
    @functools.partial(jax.jit, static_argnums=0, donate_argnames="state")
    def step(_, x, state):
        return jnp.cumsum(x), {"h": state["h"] + x}

    for _ in range(2):
        x, state = jnp.array(X), {"h": jnp.array(X)}
        args, kwargs = ((), {"x": x, "state": state}) if by_name else ((x, state), {})
        assert_equal(accelerate(step)(0, *args, **kwargs)[1]["h"], 2 * X)
        assert (x.is_deleted(), state["h"].is_deleted()) == (False, True)


@pytest.mark.parametrize("abstract", [False, True])
def test_it_lowers_ahead_of_time(native, abstract):
    @functools.partial(jax.jit, static_argnums=0, donate_argnames="state")
    def step(scale, x, state):
        return {"h": state["h"] + scale * jnp.cumsum(x)}

    fast, spec = accelerate(step), jax.ShapeDtypeStruct(X.shape, X.dtype) if abstract else X
    lowered = fast.lower(2, spec, {"h": spec})
    assert "jax_scan" in lowered.as_text()
    assert "jax_scan" in str(fast.trace(2, spec, {"h": spec}).jaxpr)
    assert fast.eval_shape(2, spec, {"h": spec})["h"].shape == X.shape
    x, state = jnp.array(X), {"h": jnp.array(X)}
    assert_equal(lowered.compile()(x, state)["h"], X + 2 * np.cumsum(X))
    assert (x.is_deleted(), state["h"].is_deleted()) == (False, True)


def test_a_transformation_around_it_lowers_itself(native):
    mapped = jax.vmap(accelerate(jax.jit(jnp.cumsum)))
    assert_equal(jax.jit(mapped).lower(X[None]).compile()(X[None]), np.cumsum(X)[None])
    assert jax.jit(mapped).lower(X[None]).out_info.shape == (1, 8)
    assert not hasattr(mapped, "lower")


@accelerate
@jax.jit
def running_total(x):
    return jnp.cumsum(x)


def test_it_pickles_and_is_a_method(native):
    class Scaled:
        @accelerate
        @functools.partial(jax.jit, static_argnums=0)
        def total(self, x):
            return 2 * running_total(x)

    assert_equal(Scaled().total(X), 2 * np.cumsum(X))
    assert pickle.loads(pickle.dumps(running_total)) is running_total
    assert_equal(copy.copy(accelerate(jax.jit(lambda x: jnp.sort(x))))(X), np.sort(X))


def test_clearing_its_cache_traces_it_again():
    scales = [2, 3]
    fast = accelerate(jax.jit(lambda x: x * scales[-1]))
    assert fast(1) == 3
    scales.pop()
    assert fast(1) == 3
    fast.clear_cache()
    assert fast(1) == 2


@pytest.mark.parametrize("name", ["sharding", "memory", "layout"])
def test_results_lie_where_jit_puts_them(name):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "a"), jax.P("a"))
    placed = {
        "sharding": sharding,
        "memory": sharding.with_memory_kind("pinned_host"),
        "layout": Format(Layout((1, 0)), sharding),
    }
    double = jax.jit(lambda x: 2 * x, out_shardings=placed[name])
    assert accelerate(double)(X.reshape(2, 4)).format == double(X.reshape(2, 4)).format
    if name == "sharding":
        assert accelerate(double).lower(X).compile().output_shardings == sharding
    else:
        with pytest.raises(ValueError, match=r"give those options to a jit around accelerate"):
            accelerate(double).lower(X.reshape(2, 4))


def test_it_composes(kernels):
    @functools.partial(jax.jit, static_argnums=1)
    def loss(x, reverse):
        return lax.cumsum(jnp.sort(x), reverse=reverse) @ X

    rows = np.stack([X, -X])
    for under in jax.vmap, lambda f: jax.jit(jax.vmap(jax.grad(f))):
        got, want = (under(lambda x, f=f: f(x, True)) for f in (accelerate(loss), loss))
        assert_close(got(rows), want(rows))
        assert "stablehlo.sort" not in jax.jit(got).lower(rows).as_text()


def test_a_function_that_is_not_jitted_is_traced_on_each_call():
    scales = [2, 3]
    fast = accelerate(lambda x: x * scales.pop())
    assert [fast(jnp.ones(())), fast(jnp.ones(()))] == [3, 2]


def test_a_jitted_function_is_not_kept_alive():
    double = jax.jit(lambda x: 2 * x)
    assert_equal(accelerate(double)(X), 2 * X)
    weak = weakref.ref(double)
    del double
    gc.collect()
    assert weak() is None


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("under", [lambda f: f, jax.jit, jax.grad], ids=["plain", "jit", "grad"])
def test_a_model_with_no_scan_lowers_to_the_same_program(name, under):
    model, x = under(MODELS[name](200)), np.ones((8, 8), np.float32)
    plain, fast = (jax.jit(lambda x, f=f: f(x)).lower(x) for f in (model, accelerate(model)))
    assert fast.as_text() == plain.as_text()
