"""Draws the arguments of a call, and the transformation that it runs under.

Hypothesis draws shapes, types and options. A seeded generator fills the arrays, which are too large
to draw item by item. Each first choice is one that launches a kernel, because Hypothesis always
begins with the example made of first choices.
"""

import jax
import jax.numpy as jnp
import numpy as np
import reference
from hypothesis import note
from hypothesis import strategies as st

import jax_scan

INTEGERS = ["int32", *(name for name in reference.INTEGERS if name != "int32")]
FLOATS = ["float32", "float16", "bfloat16", "float64"]
INEXACT = [*FLOATS, *reference.COMPLEX]
REAL = [*FLOATS, *INTEGERS, "bool"]
DTYPES = [*REAL, *reference.COMPLEX]
BITS = [*INTEGERS, "bool"]
DTYPES_OF = {"logaddexp": INEXACT, "and": BITS, "or": BITS, "xor": BITS}


def is_float(dtype):
    return jnp.issubdtype(dtype, jnp.floating)


def default_int():
    return jnp.result_type(int)


class Draw:
    """The choices of one example. A failure's report lists them by label."""

    def __init__(self, data):
        self.data = data
        self.rng = np.random.default_rng(self.integer("seed", 0, 99))

    def choice(self, label, options):
        return self.data.draw(st.sampled_from(options), label=label)

    def flag(self, label):
        return self.data.draw(st.booleans(), label=label)

    def flags(self, *labels):
        return {label: self.flag(label) for label in labels}

    def integer(self, label, low, high):
        return self.data.draw(st.integers(low, high), label=label)

    def dtype(self, names=DTYPES, label="dtype"):
        return jax.dtypes.canonicalize_dtype(jnp.dtype(self.choice(label, names)))

    def length(self):
        # Hypothesis mixes the constants of imported modules into ranges past 100, so a wider range
        # would make the examples depend on which other tests were collected.
        scale = self.choice("scale", ["tiles", "tile", "warp", "edge", "tiles"])
        if scale == "edge":
            return self.choice("length", [1, 0, 2, 32, 33, 255, 256, 257, 512, 513, 768, 1024])
        low, step = {"tiles": (800, 7), "tile": (70, 7), "warp": (1, 1)}[scale]
        return low + step * self.integer("steps", 0, 69)

    def shape(self, most_axes=4, empty=True):
        """A shape, and an axis of it that may be negative."""
        sizes = [2, 1, 3, 5, 2, 1, 3, 17, 33] + [0] * empty
        others = [self.choice("size", sizes) for _ in range(self.integer("rank", 1, most_axes) - 1)]
        length = max(min(self.length(), 20000 // max(np.prod(others, dtype=int), 1)), not empty)
        axis = self.integer("axis", -len(others) - 1, len(others))
        others.insert(axis % (len(others) + 1), int(length))
        note(f"shape: {others}")
        return tuple(others), axis

    def broadcastable(self, label, shape):
        kept = shape[self.choice(f"axes that {label} lacks", [0, 0, *range(len(shape) + 1)]) :]
        return tuple(self.choice(f"size in {label}", [size, size, 1]) for size in kept)

    def marks_shape(self, label, shape, axis):
        """Of keys or resets, which lie along the axis if they have only one."""
        drawn = self.broadcastable(label, shape)
        return (shape[axis],) if len(drawn) == 1 else drawn

    def sprinkled(self, x, values):
        """A few only, since a NaN hides all that follows it."""
        x = np.array(x)
        if x.size and is_float(x.dtype):
            count = self.rng.integers(4)
            x.flat[self.rng.integers(x.size, size=count)] = self.rng.choice(values, count)
        return x

    def scan_input(self, shape, dtype, op="add"):
        size = int(np.prod(shape))
        if op in ("min", "max") and jnp.issubdtype(dtype, jnp.integer):
            return self.sort_input(shape, dtype)
        x = reference.scan_input(self.rng, size, dtype, op).reshape(shape)
        return self.sprinkled(x, [0.0, -0.0, np.inf, -np.inf, np.nan])

    def cast_input(self, shape, dtype, op):
        """Values that every type can be cast from, and whose scans are exact afterwards."""
        if op == "mul":
            return np.asarray(self.rng.random(shape) < 0.995).astype(dtype)
        return np.asarray(self.rng.integers(0, 28, shape) / 4).astype(dtype)

    def sort_input(self, shape, dtype, distinct=None):
        size = int(np.prod(shape))
        x = reference.sort_input(self.rng, distinct or size, dtype)
        return (self.rng.choice(x, size) if distinct else x).reshape(shape)

    def small(self, shape, values=range(-3, 4)):
        return self.rng.choice(values, shape).astype(np.float32)

    def check(self, make, run, expect, compare=reference.assert_equal, traced=True):
        """Compares `run`, under some transformation, with `expect` on arguments from `make`."""
        args = make()
        how = self.choice("under", ["jit", "eager", "vmap", "export", "vmap", "jit"])
        if not traced or how == "eager":
            got, want = run(*args), expect(*args)
        elif how == "vmap":
            got, want = self._mapped(args, make, run, expect)
        else:
            run = _exported(run, args) if how == "export" else jax.jit(run)
            got, want = run(*args), expect(*args)
        jax.tree.map(compare, got, want)

    def _mapped(self, first, make, run, expect):
        batch = self.choice("batch", [2, 1, 3, 2, 3, 0])
        given = [i for i, arg in enumerate(first) if jax.tree.leaves(arg)]
        mapped = self.data.draw(st.sets(st.sampled_from(given), min_size=1), label="mapped")
        calls = [first]  # even in an empty batch, to give the results their shapes
        for _ in range(batch - 1):
            calls.append([new if i in mapped else first[i] for i, new in enumerate(make())])

        def stack(axis, *items):
            return np.take(np.stack(items, axis), np.arange(batch), axis)

        args, in_axes = list(first), [None] * len(first)
        for i in sorted(mapped):
            in_axes[i] = jax.tree.map(lambda x: self.integer("in_axes", 0, x.ndim), first[i])
            args[i] = jax.tree.map(stack, in_axes[i], *(call[i] for call in calls))
        want = jax.tree.map(lambda *items: stack(0, *items), *(expect(*call) for call in calls))
        return jax.jit(jax.vmap(run, tuple(in_axes)))(*args), want


def _exported(run, args):
    platform = "cpu" if jax.config.jax_default_device.platform == "cpu" else "cuda"
    options = {"platforms": [platform], "disabled_checks": jax_scan.export_checks()}
    return jax.export.export(jax.jit(run), **options)(*args).call
