"""Lengths, strides and offsets that may differ from call to call.

Code that computes with a `Size` runs as it would with the integer. Each decision that it takes on
the way becomes a condition, so its result holds for all calls that meet the conditions.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

Polynomial: TypeAlias = Mapping[tuple[str, ...], int]
"""Coefficients by their factors. Each is the source of a symbol or of a rounded quotient."""


class Symbols:
    """The symbols of one trace. Each stands for an item of a list that every call supplies."""

    evaluate: Callable[[Sequence[Any]], list[int] | None]
    """Once they are frozen: the sizes of a call, or None if it fails a condition."""

    def __init__(self) -> None:
        self.values: dict[str, int] = {}
        """Of each factor, in the call that is traced."""
        self._conditions: dict[str, None] = {}
        self._results: dict[str, int] = {}
        self.is_fixed = False
        """Whether some size must keep its value."""

    def new(self, position: int, value: int) -> Any:
        return self.factor(f"int(given[{position}])", value)

    def factor(self, source: str, value: int) -> Any:
        self.values[source] = value
        return Size(self, {(source,): 1})

    def require(self, condition: str) -> None:
        self._conditions[condition] = None

    def position(self, size: Size) -> int:
        """Where `evaluate` puts its value."""
        return self._results.setdefault(size.source, len(self._results))

    def reader(self, value: Any) -> Callable[[Sequence[int]], Any]:
        """From what `evaluate` returns to a size, or to nested tuples that hold some."""

        def source(item: Any) -> str:
            if isinstance(item, tuple):
                return f"({''.join(f'{source(each)},' for each in item)})"
            return f"sizes[{self.position(item)}]" if type(item) is Size else str(int(item))

        return eval(f"lambda sizes: {source(value)}")

    def freeze(self) -> None:
        """From now on a size is only its traced value, and what is done with it doesn't count."""
        conditions = " and ".join(self._conditions) or "True"
        self.evaluate = eval(
            f"lambda given: [{', '.join(self._results)}] if {conditions} else None"
        )


class Size:
    """A polynomial in the symbols. Anything that needs its integer fixes that.

    `==` says whether two are equal in all calls, and adds no condition. Where two that differ must
    be known to have different values, or may be taken for equal, use `are_equal`.
    """

    __array_ufunc__ = None

    def __init__(self, symbols: Symbols, terms: Polynomial) -> None:
        self.symbols, self.terms = symbols, terms
        values = symbols.values.__getitem__
        self.value: int = sum(n * math.prod(map(values, each)) for each, n in terms.items())
        self._hash = hash(frozenset(terms.items()))

    @property
    def source(self) -> str:
        products = ("*".join((str(n), *factors)) for factors, n in sorted(self.terms.items()))
        return f"({' + '.join(products)})"

    def _made_of(self, terms: Polynomial) -> Any:
        terms = {factors: n for factors, n in terms.items() if n}
        return Size(self.symbols, terms) if any(terms) else terms.get((), 0)

    def __add__(self, other: Any) -> Any:
        total = dict(self.terms)
        for factors, n in _terms(other).items():
            total[factors] = total.get(factors, 0) + n
        return self._made_of(total)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, float):
            return int(self) * other
        total: dict[tuple[str, ...], int] = {}
        for theirs, m in _terms(other).items():
            for ours, n in self.terms.items():
                factors = tuple(sorted(ours + theirs))
                total[factors] = total.get(factors, 0) + m * n
        return self._made_of(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        if type(other) is Size:
            return other.__rdivmod__(self)
        divisor = operator.index(other)
        quotient = self._made_of({factors: n // divisor for factors, n in self.terms.items()})
        if type(rest := self - quotient * divisor) is Size:
            quotient += self.symbols.factor(f"({rest.source} // {divisor})", rest.value // divisor)
        return quotient, self - quotient * divisor

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        """Long division. What that leaves is taken to hold the divisor as often as it does now."""
        quotient, rest, (own, weight) = 0, other, _leading(self)
        while type(rest) is Size:
            factors, n = _leading(rest)
            if n % weight or Counter(own) - Counter(factors):
                break
            part = self._made_of({tuple((Counter(factors) - Counter(own)).elements()): n // weight})
            quotient, rest = quotient + part, rest - part * self
        quotient += traced_value(rest) // self.value
        rest = other - quotient * self
        if not 0 <= rest < self:
            return divmod(int(other), int(self))
        return quotient, rest

    def __floordiv__(self, other: Any) -> Any:
        return divmod(self, other)[0]

    def __rfloordiv__(self, other: Any) -> Any:
        return divmod(other, self)[0]

    def __mod__(self, other: Any) -> Any:
        return divmod(self, other)[1]

    def __rmod__(self, other: Any) -> Any:
        return divmod(other, self)[1]

    def _holds(self, sign: str, other: Any, test: Callable[[Any, Any], bool]) -> bool:
        if isinstance(other, float):
            result = test(self.value, other)
            condition = f"{self.source} {sign} {other!r}" if math.isfinite(other) else str(result)
        elif type(difference := self - other) is Size:
            result, condition = test(difference.value, 0), f"{difference.source} {sign} 0"
        else:
            return test(difference, 0)
        self.symbols.require(condition if result else f"not {condition}")
        return result

    def __lt__(self, other: Any) -> bool:
        return self._holds("<", other, operator.lt)

    def __gt__(self, other: Any) -> bool:
        return self._holds(">", other, operator.gt)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return not are_equal(self, 0)

    def __index__(self) -> int:
        self.symbols.is_fixed = are_equal(self, self.value)
        return self.value

    def __eq__(self, other: object) -> bool:
        return type(other) is Size and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return repr(self.value)


def _terms(number: Any) -> Polynomial:
    return number.terms if type(number) is Size else {(): operator.index(number)}


def _leading(size: Size) -> tuple[tuple[str, ...], int]:
    return max(size.terms.items(), key=lambda term: (len(term[0]), term[0]))


def are_equal(a: Any, b: Any) -> bool:
    """Whether two integers or sizes are equal now, and so in the calls that are like this one."""
    difference = a - b
    return difference._holds("==", 0, operator.eq) if type(difference) is Size else not difference


def fix(*numbers: Any) -> None:
    """Let only the calls with these very values be like the traced one."""
    for number in numbers:
        operator.index(number)


def traced_value(number: Any) -> Any:
    """Its value in the call that is traced, with no condition: for what decides only the speed."""
    return number.value if type(number) is Size else number


def has_symbols(*values: Any) -> bool:
    """Whether there is a size among the values, or in tuples, lists and slices among them."""
    for value in values:
        kind = type(value)
        parts = (value.start, value.stop, value.step) if kind is slice else value
        if kind is Size or (
            (kind is slice or issubclass(kind, tuple | list)) and has_symbols(*parts)
        ):
            return True
    return False
