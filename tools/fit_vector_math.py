"""Prints the coefficients in codegen/library/vector_math.py, with each fit's relative error.

Each is a minimax fit by the Remez exchange, in 50-digit decimals.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from decimal import Decimal, getcontext
from itertools import groupby

import numpy as np

Function = Callable[[Decimal], Decimal]
GRID_POINTS = 2000


def solve(rows: list[list[Decimal]]) -> list[Decimal]:
    """Gauss-Jordan elimination. Each row ends with its right-hand side."""
    for i in range(len(rows)):
        rows[i:] = sorted(rows[i:], key=lambda row: -abs(row[i]))
        pivot = [value / rows[i][i] for value in rows[i]]
        rows = [[a - row[i] * b for a, b in zip(row, pivot)] for row in rows]
        rows[i] = pivot
    return [row[-1] for row in rows]


def horner(coefficients: Sequence[Decimal], x: Decimal) -> Decimal:
    total = Decimal(0)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def remez(
    target: Function, weight: Function, low: float, high: float, terms: int, divisor_degree: int = 0
) -> tuple[list[Decimal], list[Decimal], float]:
    """P and Q, with Q(0) = 1, that minimise the largest `weight * (P/Q - target)`."""
    steps = [(1 - math.cos(math.pi * (i + 0.5) / GRID_POINTS)) / 2 for i in range(GRID_POINTS)]
    grid = [Decimal(low + (high - low) * step) for step in steps]
    values, weights = [target(x) for x in grid], [abs(weight(x)) for x in grid]
    count = terms + divisor_degree + 1
    nodes = [int(GRID_POINTS * (i + 0.37) / count) for i in range(count)]
    divisor = [Decimal(1)]
    for _ in range(30):
        *unknowns, _ = solve(
            [
                [grid[i] ** k for k in range(terms)]
                + [-values[i] * grid[i] ** (k + 1) for k in range(divisor_degree)]
                + [(-1) ** number * horner(divisor, grid[i]) / weights[i], values[i]]
                for number, i in enumerate(nodes)
            ]
        )
        dividend, divisor = unknowns[:terms], [Decimal(1), *unknowns[terms:]]
        errors = [
            w * (horner(dividend, x) / horner(divisor, x) - y)
            for x, y, w in zip(grid, values, weights)
        ]
        runs = groupby(range(GRID_POINTS), key=lambda i: errors[i] > 0)
        nodes = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
        while len(nodes) > count:
            nodes.pop(0 if abs(errors[nodes[0]]) < abs(errors[nodes[-1]]) else -1)
    return dividend, divisor, float(max(map(abs, errors)))


def fit_exp(terms: int) -> tuple[list[Decimal], list[Decimal], float]:
    """exp(r) = 1 + r*P(r)"""
    return remez(lambda r: (r.exp() - 1) / r, lambda r: r / r.exp(), -0.3466, 0.3466, terms)


def fit_tanh(terms: int) -> tuple[list[Decimal], list[Decimal], float]:
    """(exp(2r) - 1)/2 = r + r*r*P(r)"""

    def half(r: Decimal) -> Decimal:
        return ((2 * r).exp() - 1) / 2

    return remez(lambda r: (half(r) - r) / r**2, lambda r: r * r / half(r), -0.1733, 0.1733, terms)


def fit_log(terms: int) -> tuple[list[Decimal], list[Decimal], float]:
    """log((1 + s)/(1 - s)) = 2s + s*z*P(z), where z = s*s"""

    def ratio(z: Decimal) -> Decimal:
        return ((1 + z.sqrt()) / (1 - z.sqrt())).ln() / z.sqrt()

    return remez(lambda z: (ratio(z) - 2) / z, lambda z: z / ratio(z), 0, 0.02944, terms)


def fit_erf(terms: int, divisor_degree: int) -> tuple[list[Decimal], list[Decimal], float]:
    """erf(x) = x*P(z)/Q(z), where z = x*x"""

    def ratio(z: Decimal) -> Decimal:
        return Decimal(math.erf(z.sqrt())) / z.sqrt()

    return remez(ratio, lambda z: 1 / ratio(z), 0, 15, terms, divisor_degree)


def fit_sin(terms: int) -> tuple[list[Decimal], list[Decimal], float]:
    """sin(r) = r + r*z*P(z), where z = r*r"""

    def series(z: Decimal) -> Decimal:
        return -sum((-z) ** k / math.factorial(2 * k + 3) for k in range(25))

    return remez(series, lambda z: z / (1 + z * series(z)), 0, 2.468, terms)


def main() -> None:
    getcontext().prec = 50
    for name, dtype, (dividend, divisor, error) in [
        ("exp", np.float32, fit_exp(5)),
        ("exp", np.float64, fit_exp(11)),
        ("log", np.float32, fit_log(3)),
        ("log", np.float64, fit_log(7)),
        ("tanh", np.float32, fit_tanh(5)),
        ("tanh", np.float64, fit_tanh(10)),
        ("erf", np.float32, fit_erf(6, 5)),
        ("sin", np.float32, fit_sin(4)),
        ("sin", np.float64, fit_sin(8)),
    ]:
        print(f"{name} {dtype.__name__}, error {error:.2g}")
        for polynomial in (dividend, divisor) if len(divisor) > 1 else (dividend,):
            print("   ", " ".join(str(dtype(coefficient)) for coefficient in polynomial))


if __name__ == "__main__":
    main()
