"""An offset in which the digits of a joined loop's counter come together again."""

from __future__ import annotations

import math
from collections import Counter

import pymbolic.primitives as p

from polyfuse.ir.expressions import Expr, add, is_integer, multiply


def with_digits_joined(offset: Expr) -> Expr:
    """`2*(k//2) + k%2` is `k`, and so a vector of neighbouring elements."""
    terms = Counter[Expr]()
    _collect(offset, 1, terms)
    for low in [term for term in terms if isinstance(term, p.Remainder)]:
        high = p.FloorDiv(low.numerator, low.denominator)
        if is_integer(low.denominator) and terms[high] == terms[low] * low.denominator:
            del terms[high]
            _collect(low.numerator, terms.pop(low), terms)
    return add(*(multiply(weight, term) for term, weight in terms.items()))


def _collect(expr: Expr, weight: int, terms: Counter[Expr]) -> None:
    factors = expr.children if isinstance(expr, p.Product) else ()
    others = [factor for factor in factors if not is_integer(factor)]
    if isinstance(expr, p.Sum):
        for child in expr.children:
            _collect(child, weight, terms)
    elif len(others) == 1:
        _collect(others[0], weight * math.prod(filter(is_integer, factors)), terms)
    else:
        terms[expr] += weight
