"""The loops that make up the derivatives of a simple loop."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_scan._operators import accumulator
from jax_scan._operators.replay import Replayed
from jax_scan._primitives.common import jvp_of_moved, with_others
from jax_scan._primitives.loop.loop import bind_loop
from jax_scan._primitives.loop.probe import close_over_carries, sparse_jvp
from jax_scan._shared.forms import Arrays, LoopForm, LoopOperands


def _marked(marks: Sequence[bool]) -> list[int]:
    return [i for i, own in enumerate(marks) if own]


@dataclasses.dataclass(frozen=True)
class Passes:
    """A simple loop, and which of its operands and results have tangents."""

    body: Replayed
    form: LoopForm
    moving: tuple[int, ...]  # a carry moves at every step if it does at any
    moved: tuple[int, ...]  # results
    saved: tuple[int, ...]  # the carries that the backward pass may replay

    @classmethod
    def of(cls, body: Replayed, form: LoopForm, marks: Sequence[bool]) -> "Passes":
        def reaches(own: list[bool]) -> list[bool]:
            found: list[bool] = []

            def push(*xs: Any) -> None:
                tangents = sparse_jvp(body, xs, {i: xs[i] for i in _marked(own)})[1]
                found.extend(type(tangent) is not ad.Zero for tangent in tangents)

            jax.make_jaxpr(push)(*body.jaxpr.in_avals)
            return found

        moving, moved = close_over_carries(reaches, marks, form.carries)
        return cls(
            body, form, tuple(_marked(moving)), tuple(_marked(moved)), tuple(range(form.carries))
        )

    @functools.cached_property
    def _groups(self) -> LoopOperands:
        """The positions of the moving operands in each group."""
        positions = self.form.unpack(range(len(self.body.jaxpr.in_avals)))
        return LoopOperands(*([i for i in group if i in self.moving] for group in positions))

    def _vjp(self, xs: Sequence[Any], wanted: Sequence[int]) -> Any:
        """Returns the body's results, and the pull-back of the `wanted` ones."""

        def of_moving(own: dict[int, Any]) -> tuple[Arrays, Arrays]:
            ys = with_others(self.body, xs)(own)
            return [ys[i] for i in wanted], ys

        _, pull, ys = jax.vjp(of_moving, {i: xs[i] for i in self.moving}, has_aux=True)
        return ys, pull

    def forward(self, flat: Sequence[Any]) -> tuple[Arrays, Arrays]:
        """Returns the results, as any custom derivative rules compute them, and the saves."""
        form = dataclasses.replace(self.form, saved=self.saved)
        carry, ys, saves = form.parts(
            bind_loop(lambda *xs: self._vjp(xs, self.moved)[0], flat, form)
        )
        return carry + ys, saves

    def tangents(self, flat: Sequence[Any], tangents: Sequence[Any]) -> tuple[Arrays, Arrays]:
        """Returns the results and the moved ones' tangents, from one loop over the body's JVP."""
        form, count = self.form, len(flat)
        groups = zip(form.unpack(range(count)), self._groups, strict=True)
        order = [
            at
            for every, own in groups
            for at in (*every, *(count + self.moving.index(i) for i in own))
        ]
        carries, results = form.carries + len(self._groups.carry), len(self.body.jaxpr.out_avals)

        def step(*arguments: Any) -> Arrays:
            given = [
                x for _, x in sorted(zip(order, arguments, strict=True), key=lambda pair: pair[0])
            ]
            ys, dys = jvp_of_moved(
                self.body, given[:count], dict(zip(self.moving, given[count:], strict=True))
            )
            dcarry = [dys[i] for i in self._groups.carry]
            return [
                *ys[: form.carries],
                *dcarry,
                *ys[form.carries :],
                *(dys[i] for i in self.moved[len(dcarry) :]),
            ]

        both = dataclasses.replace(form, carries=carries, xs=form.xs + len(self._groups.xs))
        found = bind_loop(step, [[*flat, *tangents][at] for at in order], both)
        end = carries + results - form.carries
        return found[: form.carries] + found[carries:end], found[form.carries : carries] + found[
            end:
        ]

    def backward(self, flat: Sequence[Any], saves: Arrays, cotangents: Sequence[Any]) -> Arrays:
        """Returns the moving operands' cotangents, given the moved results'.

        The carry of this loop is the cotangents of the carries, and then of the captured arrays.
        """
        form, groups, operands = self.form, self._groups, self.form.unpack(flat)
        given = dict(zip(self.moved, cotangents, strict=True))
        ys = [i for i in self.moved if i >= form.carries and type(given[i]) is not ad.Zero]
        carry = [ad.instantiate_zeros(given[i]) for i in groups.carry]
        totals = [
            jnp.zeros_like(flat[i], accumulator(jax.typeof(flat[i]).dtype)) for i in groups.captured
        ]
        sizes = form.carries, len(carry), len(totals), form.xs, len(ys), len(operands.captured)

        def step(*arguments: Any) -> Arrays:
            each = iter(arguments)
            state, dstate, sums, xs, dys, captured = (
                list(itertools.islice(each, n)) for n in sizes
            )
            results, pull = self._vjp([*state, *xs, *captured], groups.carry + ys)
            (found,) = pull(dstate + dys)
            sums = [
                total + found[i].astype(total.dtype)
                for total, i in zip(sums, groups.captured, strict=True)
            ]
            return [
                *results[: form.carries],
                *(found[i] for i in groups.carry),
                *sums,
                *(found[i] for i in groups.xs),
            ]

        own = dataclasses.replace(
            form,
            carries=len(carry) + len(totals),
            xs=form.xs + len(ys),
            reverse=not form.reverse,
            replayed=form.carries,
            is_backward=True,
        )
        # `bind_loop` drops the carries that were not saved, and so never reads their stand-ins.
        known = dict(zip(self.saved, saves, strict=True))
        saves = [known.get(i, x) for i, x in enumerate(operands.carry)]
        arrays = LoopOperands(
            saves,
            operands.carry,
            carry + totals,
            operands.xs + [given[i] for i in ys],
            operands.captured,
        )
        found = dict(
            zip(
                groups.carry + groups.captured + groups.xs,
                bind_loop(step, arrays.flat(), own),
                strict=True,
            )
        )
        return [found[i].astype(jax.typeof(flat[i]).dtype) for i in self.moving]
