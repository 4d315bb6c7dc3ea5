"""Rewrites a loop as libraries write it into a simple one, which is what a kernel takes.

A simple loop has no empty arrays, no typed keys among its operands, and no work that is the same
at every step. An array that it read or wrote by the step counter has become one of its xs or ys.
XLA does what has been taken out, before or after the loop, and JAX differentiates that.
"""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from jax_scan._operators.elementwise import ELEMENTWISE
from jax_scan._operators.flatten import CALLS
from jax_scan._operators.replay import Replayed, bind_as_it_is, equations_in, evaluate
from jax_scan._primitives.loop import rows
from jax_scan._primitives.loop.buffers import Write, find_writes
from jax_scan._primitives.loop.loop import bind_loop, stacked
from jax_scan._primitives.loop.parts import bind_in_parts
from jax_scan._primitives.loop.rows import RowAccess
from jax_scan._shared.forms import Arrays, LoopForm

_FREE = {"broadcast_in_dim", "transpose"}  # in a kernel, whereas XLA would store their results
_MOST_READS = 2  # of each row, on average; a table that is read more often is not worth copying


class Varies(enum.IntEnum):
    NEVER = 0  # it is made of literals
    BY_CALL = 1
    BY_STEP = 2  # it is made of the xs and the counters too
    BY_CARRY = 3


def _inlined(equation: Any, *operands: Any) -> list[Any]:
    if (name := equation.primitive.name) in CALLS:
        return evaluate(equation.params[CALLS[name]], operands, _inlined)
    return bind_as_it_is(equation, *operands)


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _raw(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(jax.typeof(x)) else x


def _typed(x: Any, aval: Any) -> Any:
    return jax.random.wrap_key_data(x, dtype=aval.dtype) if _is_key(aval) else x


def _must_stay(equation: Any) -> bool:
    """Whether it is tied to the body, whatever its operands.

    A `custom_vjp` rule may not be linear, and so must see each step. What is computed on another
    mesh, as under `auto_axes`, cannot be an operand of the loop.
    """
    meshes = {jax.sharding.get_abstract_mesh(), *(y.aval.sharding.mesh for y in equation.outvars)}
    if sum(not mesh.empty for mesh in meshes) > 1:
        return True
    inner = (
        own
        for jaxpr in jax.extend.core.jaxprs_in_params(equation.params)
        for own in equations_in(jaxpr)
    )
    return any(own.primitive.name == "custom_vjp_call" for own in (equation, *inner))


class _Simplifier:
    def __init__(self, body: Replayed, form: LoopForm, flat: Sequence[Any]) -> None:
        closed = jax.make_jaxpr(lambda *xs: evaluate(body.jaxpr, xs, _inlined))(
            *body.jaxpr.in_avals
        )
        self.jaxpr, self.form = closed.jaxpr, form
        self.variables, self.operands = form.unpack(self.jaxpr.invars), form.unpack(flat)
        self.makers = {y: equation for equation in self.jaxpr.eqns for y in equation.outvars}
        # What is known outside the loop: one value if it varies by call, or all if by step.
        self.outside = dict(zip(self.variables.captured, self.operands.captured, strict=True))
        self.outside.update(zip(self.jaxpr.constvars, closed.consts, strict=True))
        self._varies = dict.fromkeys(self.outside, Varies.BY_CALL)
        self.outside.update(zip(self.variables.xs, self.operands.xs, strict=True))
        self._varies |= dict.fromkeys(self.variables.xs, Varies.BY_STEP)
        self._varies |= dict.fromkeys(self.variables.carry, Varies.BY_CARRY)
        self._find_counters()
        for equation in self.jaxpr.eqns:
            least = Varies.BY_CARRY if _must_stay(equation) else Varies.NEVER
            self._varies |= dict.fromkeys(
                equation.outvars, max([least, *map(self.varies, equation.invars)])
            )

    def varies(self, x: Any) -> Varies:
        if isinstance(x, Literal):
            return Varies.NEVER
        return Varies.BY_CALL if x.aval.size == 0 else self._varies[x]

    def _find_counters(self) -> None:
        for x, init, y in zip(
            self.variables.carry, self.operands.carry, self.jaxpr.outvars, strict=False
        ):
            maker = None if isinstance(y, Literal) else self.makers.get(y)
            if not maker or x.aval.shape or not jnp.issubdtype(x.aval.dtype, jnp.integer):
                continue
            for counter, stride in itertools.permutations(maker.invars, 2):
                is_forward = maker.primitive is lax.add_p
                is_backward = maker.primitive is lax.sub_p and maker.invars[0] is x
                if counter is x and isinstance(stride, Literal) and (is_forward or is_backward):
                    turns = lax.iota(x.aval.dtype, self.form.length) * stride.val
                    values = init + turns if is_forward else init - turns
                    self.outside[x], self._varies[x] = (
                        values[::-1] if self.form.reverse else values,
                        Varies.BY_STEP,
                    )

    def value(self, x: Any) -> Any:
        """Computes `x` outside the loop."""
        needed, pending = set(), [x]
        while pending:
            own = pending.pop()
            if not (
                isinstance(own, Literal)
                or own in self.outside
                or own in needed
                or own.aval.size == 0
            ):
                needed.add(own)
                pending += self.makers[own].invars
        for equation in self.jaxpr.eqns if needed else ():
            if needed.intersection(equation.outvars):
                results = self.at_each_step(
                    functools.partial(bind_as_it_is, equation), equation.invars
                )
                self.outside.update(zip(equation.outvars, results, strict=True))
        if isinstance(x, Literal):
            return x.val
        return jnp.zeros_like(x.aval) if x.aval.size == 0 else self.outside[x]

    def at_each_step(self, function: Callable[..., Any], xs: Sequence[Any]) -> Any:
        axes = tuple(0 if self.varies(x) == Varies.BY_STEP else None for x in xs)
        return (jax.vmap(function, axes) if 0 in axes else function)(*map(self.value, xs))

    def is_by_step(self, access: RowAccess | None) -> bool:
        if not access or max(map(self.varies, access.indices)) != Varies.BY_STEP:
            return False
        sizes = self.form.length, access.rows
        return any(map(jax.export.is_symbolic_dim, sizes)) or sizes[0] <= _MOST_READS * sizes[1]

    def _read_ahead(self, equation: Any) -> jax.Array | None:
        """Returns the results at all steps of an equation that reads a row by the step counter."""
        if (
            equation.primitive.name not in rows.READS
            or self.varies(equation.invars[0]) > Varies.BY_CALL
        ):
            return None
        (y,), access = equation.outvars, RowAccess.of(equation)
        if (
            not access
            or not self.is_by_step(access)
            or y.aval.size == 0
            or (access.drops and _is_key(y.aval))
        ):
            return None
        where, counts = self.at_each_step(access.locate, access.indices)
        taken = rows.take_rows(jnp.asarray(self.value(equation.invars[0])), where, access.axis)
        if access.drops:
            taken = jnp.where(
                rows.along(counts, taken, access.axis), taken, equation.params["fill_value"]
            )
        return jnp.moveaxis(taken, access.axis, 0)

    def _stays(self, equation: Any) -> bool:
        """Whether the kernel is to compute it."""
        name, varies = equation.primitive.name, max(map(self.varies, equation.outvars))
        is_literal = varies == Varies.NEVER and name in (*ELEMENTWISE, "iota")
        return (
            varies > Varies.BY_CALL
            or is_literal
            or (name in _FREE and equation.outvars[0].aval.size != 0)
        )

    def run(self) -> Arrays:
        form, outputs = self.form, list(self.jaxpr.outvars)
        writes = find_writes(self.jaxpr, form.carries, self.is_by_step)
        carries = [
            i for i, x in enumerate(self.variables.carry) if x.aval.size != 0 and i not in writes
        ]
        ys = [i for i in range(form.carries, len(outputs)) if outputs[i].aval.size != 0]
        updates = [write.update for own in writes.values() for write in own]
        wanted = [outputs[i] for i in carries + ys] + updates

        xs = {
            x: own
            for x, own in zip(self.variables.xs, self.operands.xs, strict=True)
            if x.aval.size != 0
        }
        captured, equations, needed = {}, [], {y for y in wanted if not isinstance(y, Literal)}
        for equation in reversed(self.jaxpr.eqns):
            if needed.intersection(equation.outvars) and self._stays(equation):
                if (ahead := self._read_ahead(equation)) is not None:
                    xs[equation.outvars[0]] = ahead
                else:
                    equations.insert(0, equation)
                    needed.update(x for x in equation.invars if not isinstance(x, Literal))
        made = {
            *xs,
            *(self.variables.carry[i] for i in carries),
            *(y for own in equations for y in own.outvars),
        }
        every = [*self.jaxpr.constvars, *self.jaxpr.invars, *self.makers]
        captured = {
            x: self.value(x) for x in every if x in needed and x not in made and x.aval.size != 0
        }
        given = {self.variables.carry[i]: self.operands.carry[i] for i in carries} | xs | captured

        def body(*arguments: Any) -> Arrays:
            values = {x: _typed(own, x.aval) for x, own in zip(given, arguments, strict=True)}
            for x in xs:  # a row that was read ahead may have other unit axes
                values[x] = values[x].reshape(x.aval.shape)

            def read(x: Any) -> Any:
                return values[x] if not isinstance(x, Literal) and x in values else self.value(x)

            for equation in equations:
                values.update(
                    zip(
                        equation.outvars,
                        bind_as_it_is(equation, *map(read, equation.invars)),
                        strict=True,
                    )
                )
            return [_raw(read(y)) for y in wanted]

        simple = dataclasses.replace(form, carries=len(carries), xs=len(xs), is_simple=True)
        found = (
            bind_loop(body, list(map(_raw, given.values())), simple, bind_in_parts)
            if wanted
            else []
        )
        stacks = iter(map(_typed, found, (y.aval for y in wanted)))
        results = dict(zip(carries + ys, stacks, strict=False))
        for i, own in writes.items():
            results[i] = functools.reduce(
                lambda table, write: self._write(table, write, next(stacks)),
                own,
                self.operands.carry[i],
            )
        empty = [
            *self.operands.carry,
            *(
                jnp.zeros_like(stacked(y.aval, form.length)) if y.aval.size == 0 else None
                for y in outputs[form.carries :]
            ),
        ]
        return [results.get(i, own) for i, own in enumerate(empty)]

    def _write(self, table: jax.Array, write: Write, updates: jax.Array) -> jax.Array:
        axis, shape = write.access.axis, table.shape
        where, counts = self.at_each_step(write.access.locate, write.access.indices)
        updates = jnp.moveaxis(
            updates.reshape(self.form.length, *shape[:axis], *shape[axis + 1 :]), 0, axis
        )
        where = jnp.where(counts, where, shape[axis])
        if write.adds:
            return rows.add_rows(table, updates, where, axis)
        return rows.set_rows(table, updates, where, axis, self.form.reverse)


@functools.partial(jax.make_jaxpr, static_argnums=(0, 1))
def simplify(body: Replayed, form: LoopForm, *flat: Any) -> Arrays:
    """Returns a jaxpr of the loop's operands, which binds only simple loops."""
    return _Simplifier(body, form, flat).run()
