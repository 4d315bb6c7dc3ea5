"""Loops as users write them. Each takes a `scan` and arrays of the shapes that it lists."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

LOOPS = {}
STEPS = 19


def loop(*shapes):
    def register(function):
        LOOPS[function.__name__] = jax.numpy_rank_promotion("allow")(function), shapes
        return function

    return register


def inputs(name, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.uniform(-1, 1, shape), dtype) for shape in LOOPS[name][1]]


def with_gradients(function):
    """Returns a function that also pulls fixed cotangents back to every argument."""

    def both(*arrays):
        def floats(*xs):
            ys = jax.tree.leaves(function(*xs))
            return [y for y in ys if jnp.issubdtype(y.dtype, jnp.inexact)], ys

        ys, pull, every = jax.vjp(floats, *arrays, has_aux=True)
        weights = [np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype) for y in ys]
        return every, pull([w + jnp.zeros_like(y) for w, y in zip(weights, ys, strict=True)])

    return both


def assert_agree(got, want, tolerance=2e-5, least_scale=1e-3):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if jnp.issubdtype(ours.dtype, jax.dtypes.prng_key):
            ours, theirs = map(jax.random.key_data, (ours, theirs))
        if not jnp.issubdtype(ours.dtype, jnp.inexact):
            np.testing.assert_array_equal(ours, theirs)
            continue
        ours, theirs = (np.asarray(x).astype(np.complex128) for x in (ours, theirs))
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=least_scale)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


@jax.custom_jvp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defjvps(lambda dv, _, v: dv / (1 + abs(v)) ** 2)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.3, 0.3),))


@loop((STEPS, 3, 40), (40,))
def spiking(scan, current, leak):
    def step(v, now):
        v = leak * v + now
        fired = spike(v - 0.5)
        return v - fired, fired

    return scan(step, jnp.zeros(current.shape[1:]), current)


@loop((STEPS, 70), (STEPS,), (), (70,))
def shared_inputs_in_reverse(scan, x, gate, rate, init):
    def step(h, now):
        h = jnp.tanh(h * now["gate"] + jnp.exp(rate) * now["x"])
        return h, {"h": h, "gate": 2 * now["gate"]}

    return scan(step, init, {"x": x, "gate": gate}, reverse=True)


@loop((37, STEPS))
def steps_adjoin(scan, x):
    def step(s, u):
        y = 0.2 * u + s[0]
        return (0.4 * u + 0.6 * y + s[1], 0.2 * u - 0.4 * y), y

    return jax.vmap(lambda x: scan(step, (0.0, 0.0), x))(x)


@loop((37, 16), (37, 16))
def two_sweeps(scan, a, b):
    def eliminate(last, row):
        return (row[1] / (3 - row[0] * last),) * 2

    rows = scan(eliminate, jnp.zeros(len(a)), (a.T, b.T))[1]
    return scan(lambda x, row: (row - row * x,) * 2, jnp.ones(len(a)), rows, reverse=True)[1].T


@loop((2, STEPS, 20), (2, STEPS, 20), (2, STEPS, 8), (2, STEPS, 8), (20, 8))
def mamba(scan, x, dt, b, c, a):
    def step(h, now):
        x, dt, b, c = now
        dt = jax.nn.softplus(dt)
        h = jnp.exp(-dt[..., None] * a[None] ** 2) * h + (dt * x)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    xs = [own.swapaxes(0, 1) for own in (x, dt, b, c)]
    return scan(step, jnp.zeros((len(x), *a.shape)), xs)[1].swapaxes(0, 1)


def _hmm(scan, likelihood, logits):
    def step(belief, now):
        belief = jnp.dot(belief, jax.nn.softmax(logits), precision="highest") * jnp.exp(now)
        return belief / belief.sum(), (belief, jnp.log(belief.sum()))

    return jax.vmap(lambda x: scan(step, jnp.ones(len(logits)), x))(likelihood)


for _states in 3, 8, 11, 40:
    LOOPS[f"hmm_of_{_states}"] = _hmm, ((3, 9, _states), (_states, _states))


@loop((9, 10), (10, 10))
def log_space_and_viterbi(scan, scores, moves):
    def step(state, now):
        total, best = (own[:, None] + moves for own in state)
        return (jax.nn.logsumexp(total, 0) + now, best.max(0) + now), best.argmax(0)

    return scan(step, (scores[0], scores[0]), scores)


@loop((9, 5, 12))
def shifts(scan, scores):
    def step(alpha, now):
        before = jnp.pad(alpha[:, :-1], ((0, 0), (1, 0)), constant_values=-1e4)
        return jnp.logaddexp(alpha, before) + now, None

    return scan(step, jnp.zeros(scores.shape[1:]), scores)[0]


@loop((5, 9, 2), (3, 3))
def kalman_with_a_shared_covariance(scan, seen, change):
    move, look = 0.5 * jnp.eye(3) + 0.2 * change, jnp.eye(2, 3)

    def step(state, y):
        mean, cov = move @ state[0], move @ state[1] @ move.T + 0.1 * jnp.eye(3)
        gain = jnp.linalg.solve(look @ cov @ look.T + jnp.eye(2), look @ cov).T
        state = mean + gain @ (y - look @ mean), cov - gain @ look @ cov
        return state, state

    with jax.default_matmul_precision("highest"):
        run = jax.vmap(lambda y: scan(step, (jnp.zeros(3), jnp.eye(3)), y)[1], out_axes=(0, None))
        return run(seen)


@loop((STEPS, 3, 70))
def sums_over_lanes(scan, x):
    def step(state, now):
        h = jnp.sin(state[0] + now)
        return (h, state[1] + (h**2).mean()), (h.sum(), h.sum(1) + now[:, 0].size, (h > 0).sum(0))

    return scan(step, (jnp.zeros(x.shape[1:]), 1.5), x)


@loop((5, STEPS, 3), (4,))
def reads_by_the_counter(scan, data, table):
    def run(data):
        nothing = jnp.zeros((STEPS, 0))

        def step(h, t):
            later = data[jnp.minimum(t + 2, STEPS - 1)] + jnp.zeros((3, 0)) @ nothing[t]
            return jnp.cos(h * data[t] + later) + table[t % 4], (h, nothing[t])

        return scan(step, jnp.ones(3), jnp.arange(STEPS))

    return jax.vmap(run)(data)


@loop((STEPS, 4, 5), (3, 300), (40, 6))
def reads_parts_of_tables(scan, data, emissions, embedding):
    def run(tokens):
        def step(h, now):
            t, token = now
            window = lax.dynamic_slice(data, (t, 1, 2), (3, 1, 1)).ravel()
            past_the_end = data.at[t + 2, 0, :3].get(mode="fill", fill_value=0.5)
            return jnp.cos(h * emissions[:, token] + window * past_the_end) + embedding[
                token % 40
            ].sum(), h

        return scan(step, jnp.ones(3), (jnp.arange(STEPS), tokens))

    return jax.vmap(run)(np.arange(7 * STEPS).reshape(7, STEPS) * 37 % 120)


@loop((STEPS, 35))
def fills_a_buffer(scan, x):
    def step(state, _):
        i, h, out, totals = state
        h = jnp.sin(h + x[i])
        return (i + 1, h, out.at[i - 3].set(h), totals.at[i // 2].add(h)), None

    return scan(step, (0, x[0], x, x[:9]), length=STEPS)[0]


@loop((3, 35))
def random_numbers(scan, start):
    def step(state, key):
        x, own = state
        own, other = jax.random.split(own)
        x = 0.9 * x + jax.random.normal(key, x.shape) * jax.random.uniform(other, x.shape[1:])[None]
        return (x, own), (jax.random.bits(jax.random.fold_in(key, 7), x.shape, "uint16"), other)

    keys = jax.random.wrap_key_data(np.arange(2 * STEPS, dtype=np.uint32).reshape(STEPS, 2))
    return scan(step, (start, jax.random.key(5)), keys)


@loop((6, STEPS, 4))
def draws_a_category(scan, logits):
    def step(key, now):
        key, own = jax.random.split(key)
        return key, now * jax.random.choice(own, 4, p=jax.nn.softmax(now))

    return jax.vmap(lambda i, x: scan(step, jax.random.PRNGKey(i), x))(jnp.arange(6), logits)


@loop((STEPS, 35), (35,))
def custom_backward_rule(scan, x, weight):
    def step(h, now):
        h = clip_gradient(jnp.tanh(clip_gradient(weight) * h + now))
        return h, 3 * h

    return scan(jax.checkpoint(step), x[0], x)


@loop((STEPS, 35), (35,))
def complex_and_branching(scan, x, phase):
    def step(state, now):
        h, count = state
        h = h * jnp.exp(1j * phase) + now
        h = lax.cond(count % 3 == 0, lambda: h / 2, lambda: h.conj())
        return (h, count + 1), (abs(h) > 1, h, count.astype("int8") + jnp.arange(35, dtype="int8"))

    return scan(step, (jnp.zeros(35, "complex64"), 0), x)


@loop((STEPS, 2, 3 * 17))
def gates_in_one_array(scan, x):
    def step(h, now):
        keep, value, gate = jnp.split(now, 3, -1)
        h = lax.fori_loop(0, 2, lambda _, h: jax.nn.sigmoid(keep) * h + value, h)
        return h, jnp.concatenate([h, h * gate], -1)

    return scan(step, jnp.ones((2, 17)), x)


@loop((STEPS, 900), (STEPS, 3, 70), ())
def unrelated_leaves(scan, a, b, rate):
    def step(state, now):
        count, means = state
        means = jax.tree.map(lambda mean, x: mean * jnp.cos(mean) + rate * x / count, means, now)
        return (count + 1, means), means[1].sum()

    return scan(step, (1.0, (a[0], b[0])), (a, b))


@loop((STEPS, 5, 2, 3))
def only_maps(scan, x):
    return scan(lambda _, now: (None, jnp.sin(now[:, 0]) * now[:, 1, ::-1]), None, x)[1]
