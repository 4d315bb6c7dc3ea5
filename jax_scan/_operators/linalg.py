"""Factorisations and solves of one small matrix, as scalar expressions.

They pivot and choose signs as LAPACK does, so the factors are JAX's own, up to rounding.
"""

import numpy as np

from jax_scan._operators.elementwise import conjugate, real_part
from jax_scan._operators.flatten import Equation
from jax_scan._operators.ir import INDEX, Scalar, each, fold, tabulate


def _magnitude(x: Scalar) -> Scalar:
    if x.dtype.kind == "c":
        return real_part(x).apply("abs") + real_part(x, "imag").apply("abs")
    return x.apply("abs")


def lu(equation: Equation, a: np.ndarray) -> list[np.ndarray]:
    """Returns the packed factors, the row exchanged at each step, and the rows' final order."""
    (rows, columns), pivots = a.shape, []
    numbers = tabulate((rows, 1), lambda at: a[0, 0].builder.constant(at[0], INDEX))
    a = np.concatenate([a, numbers], 1)
    for k in range(min(rows, columns)):
        best, pivot = _magnitude(a[k, k]), numbers[k, 0]
        for i in range(k + 1, rows):
            wins = _magnitude(a[i, k]).apply("gt", best)
            best, pivot = wins.select(_magnitude(a[i, k]), best), wins.select(numbers[i, 0], pivot)
        pivots.append(pivot)
        top = a[k].copy()
        for i in range(k + 1, rows):
            choose = pivot.apply("eq", i).select
            a[k], a[i] = each(choose, a[i], a[k]), each(choose, top, a[i])
        # Below a zero pivot all is zero, and stays so.
        divisor = a[k, k].apply("eq", 0).select(a[k, k].like(1), a[k, k])
        for i in range(k + 1, rows):
            a[i, k] /= divisor
            a[i, k + 1 : -1] -= a[k, k + 1 : -1] * a[i, k]
    return [a[:, :-1], np.array(pivots, object), a[:, -1]]


def triangular_solve(equation: Equation, a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    from_left = equation.param("left_side")  # else x a = b, which is a.T x.T = b.T
    turns = equation.param("transpose_a") == from_left
    a = each(conjugate, a) if equation.param("conjugate_a") else a
    a, x = a.T if turns else a, (b if from_left else b.T).copy()
    order = range(len(a))[:: 1 if equation.param("lower") != turns else -1]
    for done, i in enumerate(order):
        for j in order[:done]:
            x[i] -= x[j] * a[i, j]
        if not equation.param("unit_diagonal"):
            x[i] /= a[i, i]
    return [x if from_left else x.T]


def cholesky(equation: Equation, a: np.ndarray) -> list[np.ndarray]:
    """Returns the lower factor, which is all NaN if the matrix is not positive definite."""
    a, n, positive = a.copy(), len(a), []
    for k in range(n):
        positive.append(a[k, k].apply("gt", 0))
        a[k, k] = a[k, k].apply("sqrt")
        a[k + 1 :, k] /= a[k, k]
        for i in range(k + 1, n):
            a[i, k + 1 : i + 1] -= a[k + 1 : i + 1, k] * a[i, k]
    succeeds = fold("and", positive)
    lower = tabulate(a.shape, lambda at: a[at] if at[0] >= at[1] else a[at].like(0))
    return [each(lambda x: succeeds.select(x, np.nan), lower)]


def _reflect(a: np.ndarray, vector: np.ndarray, scale: Scalar) -> None:
    """Applies 1 - scale * vector * vector.T to each column."""
    for column in a.T:
        column -= vector * (fold("add", vector * column) * scale)


def qr(equation: Equation, a: np.ndarray) -> list[np.ndarray]:
    """Factors by Householder reflections."""
    (rows, columns), a, reflections = a.shape, a.copy(), []
    zero, one = a[0, 0].like(0), a[0, 0].like(1)
    for k in range(min(rows - 1, columns)):
        head, tail = a[k, k], a[k + 1 :, k]
        # Scaled, so that squaring neither overflows nor loses a small column.
        largest = fold("max", each(_magnitude, a[k:, k]))
        scaled = a[k:, k] * (one / largest)
        norm = fold("add", scaled * scaled).apply("sqrt") * largest
        is_done = fold("and", (x.apply("eq", 0) for x in tail))
        diagonal = is_done.select(head, head.apply("lt", 0).select(norm, -norm))
        vector = np.array([one, *(tail * is_done.select(zero, one / (head - diagonal)))], object)
        reflections.append((vector, is_done.select(zero, (diagonal - head) / diagonal)))
        _reflect(a[k:, k + 1 :], *reflections[-1])
        a[k, k], a[k + 1 :, k] = diagonal, zero
    kept = rows if equation.param("full_matrices") else min(rows, columns)
    q = tabulate((rows, kept), lambda at: one if at[0] == at[1] else zero)
    for k, reflection in reversed(list(enumerate(reflections))):
        _reflect(q[k:, k:], *reflection)
    return [q, a[:kept]]


RULES = {rule.__name__: rule for rule in (lu, triangular_solve, cholesky, qr)}
