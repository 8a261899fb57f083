"""Typed expressions. A Python `int` is an int64 constant.

The operators + - * are exact arithmetic on indices, and give a normal form. `apply` is NumPy's.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polyfuse.ir.dtypes import DType

Expr: TypeAlias = "TypedExpr | int"
Interval: TypeAlias = tuple[int, int]
Monomial: TypeAlias = "tuple[TypedExpr, ...]"

INDEX, BOOL, REAL = np.dtype(np.int64), np.dtype(bool), np.dtype(np.float64)
OPPOSITES = {"less": "greater_equal", "greater": "less_equal", "equal": "not_equal"}
OPPOSITES |= {b: a for a, b in OPPOSITES.items()}
LARGEST_SIZE = 1 << 47
"""No array has more elements than an address has values."""


class TypedExpr:
    """Immutable. Two are equal if their `key`s are, which is also how they print."""

    dtype: DType
    key: str
    operands: tuple[Expr, ...] = ()

    def rebuilt(self, operands: Sequence[Expr]) -> Expr:
        return self

    @cached_property
    def variables(self) -> frozenset[Var]:
        return variables_of(*self.operands)

    @cached_property
    def loads(self) -> frozenset[Load]:
        return loads_of(*self.operands)

    @cached_property
    def depth(self) -> int:
        return 1 + max((x.depth for x in self.operands if isinstance(x, TypedExpr)), default=0)

    @cached_property
    def interval(self) -> Interval:
        return limits(self.dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TypedExpr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key

    def __add__(self, other: Expr) -> Expr:
        total = Counter(terms(self))
        total.update(terms(other))
        return polynomial(total)

    def __mul__(self, other: Expr) -> Expr:
        total = Counter[Monomial]()
        for left, a in terms(self).items():
            for right, b in terms(other).items():
                total[tuple(sorted(left + right, key=repr))] += a * b
        return polynomial(total)

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr) -> Expr:
        return self + -other

    def __rsub__(self, other: Expr) -> Expr:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


class Var(TypedExpr):
    """They are numbered in the order in which they are made."""

    def __init__(self, stem: str, number: int, dtype: DType, interval: Interval | None) -> None:
        self.stem, self.number, self.dtype, self.key = stem, number, dtype, f"{stem}_{number}"
        self.variables = frozenset([self])
        self.example: int | None = None
        """Its value in the call that is compiled, if it is an integer that is known on entry."""
        if interval is not None:
            self.interval = interval


class Const(TypedExpr):
    def __init__(self, value: np.generic) -> None:
        self.value, self.dtype = value.item(), value.dtype
        self.key = f"{self.dtype}({self.value!r})"
        if self.dtype.kind in "biu":
            self.interval = (int(self.value),) * 2


class Polynomial(TypedExpr):
    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms, self.dtype = dict(sorted(terms.items(), key=repr)), INDEX
        self.operands = tuple(dict.fromkeys(atom for each in self.terms for atom in each))
        texts = ("*".join([str(n), *map(repr, each)]) for each, n in self.terms.items())
        self.key = f"({' + '.join(texts)})"

    def rebuilt(self, operands: Sequence[Expr]) -> Expr:
        new = dict(zip(self.operands, operands))
        return sum(product([n, *(new[atom] for atom in each)]) for each, n in self.terms.items())

    @cached_property
    def interval(self) -> Interval:
        parts = [
            reduce(_times, (atom.interval for atom in each), (n, n))
            for each, n in self.terms.items()
        ]
        return sum(low for low, _ in parts), sum(high for _, high in parts)


class Apply(TypedExpr):
    """A ufunc by its name, "cast", or "where".

    A name that starts with "math." is the C library's scalar function, which Python calls too.
    """

    def __init__(self, name: str, dtype: DType, operands: Sequence[Expr]) -> None:
        self.name, self.dtype, self.operands = name, dtype, tuple(operands)
        self.key = f"{dtype if name == 'cast' else name}({', '.join(map(repr, operands))})"

    def rebuilt(self, operands: Sequence[Expr]) -> Expr:
        return apply(self.name, self.dtype, *operands)

    @cached_property
    def interval(self) -> Interval:
        if all(dtype_of(each).kind in "biu" for each in self.operands):
            found = _interval(self.name, *map(interval_of, self.operands))
            if found and fits(found, self.dtype):
                return found
        return limits(self.dtype)


class Load(TypedExpr):
    def __init__(self, buffer: Any, indices: Sequence[Expr]) -> None:
        self.buffer, self.operands, self.dtype = buffer, tuple(indices), buffer.dtype
        self.key = f"{buffer.name}[{', '.join(map(repr, indices))}]"

    def rebuilt(self, operands: Sequence[Expr]) -> Expr:
        return Load(self.buffer, operands)

    @cached_property
    def loads(self) -> frozenset[Load]:
        return loads_of(*self.operands) | {self}


class Axis(NamedTuple):
    """The counter runs from 0 to below the extent."""

    counter: Var
    extent: Expr


class Reduce(TypedExpr):
    """The terms of a ufunc, in any order."""

    def __init__(self, name: str, axes: Sequence[Axis], term: Expr) -> None:
        self.name, self.axes, self.term, self.dtype = name, tuple(axes), term, dtype_of(term)
        self.operands = (term, *(axis.extent for axis in axes))
        self.key = f"{name}.reduce({term} for {', '.join(f'{i} < {n}' for i, n in axes)})"

    def rebuilt(self, operands: Sequence[Expr]) -> Expr:
        axes = [Axis(axis.counter, extent) for axis, extent in zip(self.axes, operands[1:])]
        return Reduce(self.name, axes, operands[0])

    @cached_property
    def variables(self) -> frozenset[Var]:
        return variables_of(*self.operands) - {axis.counter for axis in self.axes}


def dtype_of(expr: Expr) -> DType:
    return INDEX if isinstance(expr, int) else expr.dtype


def interval_of(expr: Expr) -> Interval:
    return (expr, expr) if isinstance(expr, int) else expr.interval


def variables_of(*exprs: Expr) -> frozenset[Var]:
    return frozenset().union(*(x.variables for x in exprs if isinstance(x, TypedExpr)))


def loads_of(*exprs: Expr) -> frozenset[Load]:
    return frozenset().union(*(x.loads for x in exprs if isinstance(x, TypedExpr)))


def totals_in(*exprs: Expr) -> list[Reduce]:
    return [node for node in walk(*exprs) if isinstance(node, Reduce)]


def applies(expr: Expr, *names: str) -> bool:
    return isinstance(expr, Apply) and expr.name in names


def value_of(expr: Expr) -> Any:
    """The Python number, or None if it is not a constant."""
    return expr if isinstance(expr, int) else expr.value if isinstance(expr, Const) else None


def limits(dtype: DType) -> Interval:
    bits = 8 * dtype.itemsize
    if dtype.kind == "i":
        return -(1 << bits - 1), (1 << bits - 1) - 1
    return (0, 1) if dtype.kind == "b" else (0, (1 << bits) - 1)


def fits(interval: Interval, dtype: DType) -> bool:
    low, high = limits(dtype)
    return low <= interval[0] and interval[1] <= high


def _times(a: Interval, b: Interval) -> Interval:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def _interval(
    name: str, a: Interval, b: Interval = (0, 0), c: Interval = (0, 0)
) -> Interval | None:
    if name == "cast":
        return a
    if name == "where":
        return min(b[0], c[0]), max(b[1], c[1])
    if name in ("minimum", "maximum"):
        pick = min if name == "minimum" else max
        return pick(a[0], b[0]), pick(a[1], b[1])
    if name == "absolute":
        return 0, max(-a[0], a[1])
    if name == "remainder":
        return min(b[0] + 1, 0), max(b[1] - 1, 0)
    if name == "floor_divide" and b[0] >= 0:
        return min(a[0], 0) // max(b[0], 1), max(a[1], 0) // max(b[0], 1)
    if name == "right_shift":
        return min(a[0], 0), max(a[1], 0) >> max(b[0], 0)
    if name == "bitwise_and" and max(a[0], b[0]) >= 0:
        return 0, min(high for low, high in (a, b) if low >= 0)
    if name in ("bitwise_or", "bitwise_xor") and min(a[0], b[0]) >= 0:
        return 0, (1 << max(a[1], b[1]).bit_length()) - 1
    return None


def terms(expr: Expr) -> Mapping[Monomial, int]:
    if isinstance(expr, int):
        return {(): expr}
    return expr.terms if isinstance(expr, Polynomial) else {(expr,): 1}


def polynomial(given: Mapping[Monomial, int]) -> Expr:
    kept = {each: n for each, n in given.items() if n}
    if not any(kept):
        return kept.get((), 0)
    (first, factor), *others = kept.items()
    return first[0] if not others and factor == 1 and len(first) == 1 else Polynomial(kept)


def product(factors: Sequence[Expr]) -> Expr:
    return math.prod(factors)


def split(expr: Expr, atom: TypedExpr) -> tuple[Expr, Expr] | None:
    """`factor` and `rest` in `factor*atom + rest`, unless it has a higher power of the atom."""
    if any(each.count(atom) > 1 for each in terms(expr)):
        return None
    factor = {tuple(x for x in m if x != atom): n for m, n in terms(expr).items() if atom in m}
    return polynomial(factor), polynomial({m: n for m, n in terms(expr).items() if atom not in m})


def constant(value: Any, dtype: DType) -> Expr:
    with np.errstate(all="ignore"):
        return int(value) if dtype == INDEX else Const(dtype.type(value))


TRUE, FALSE = constant(True, BOOL), constant(False, BOOL)
_EXACT: dict[str, Callable[..., Expr]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "negative": lambda a: -a,
    "square": lambda a: a * a,
    "invert": lambda a: -1 - a,
}


def exact(name: str, dtype: DType, *operands: Expr) -> Expr | None:
    """Integer arithmetic as a polynomial, if it can't wrap around."""
    if name in _EXACT and dtype.kind in "iu" and all(fits(interval_of(x), INDEX) for x in operands):
        result = _EXACT[name](*(cast(x, INDEX) for x in operands))
        if fits(interval_of(result), dtype) and fits(interval_of(result), INDEX):
            return cast(result, dtype)
    return None


def apply(name: str, dtype: DType, *operands: Expr) -> Expr:
    if name == "cast":
        return cast(operands[0], dtype)
    if name == "where":
        return where(*operands)
    if (result := exact(name, dtype, *operands)) is not None:
        return result
    if all(value_of(x) is not None for x in operands):
        with np.errstate(all="ignore"), suppress(ValueError, AttributeError, TypeError):
            values = (dtype_of(x).type(value_of(x)) for x in operands)
            return constant(getattr(np, name)(*values), dtype)
    compares_indices = name in OPPOSITES and all(dtype_of(x) == INDEX for x in operands)
    if compares_indices and isinstance(excess := operands[0] - operands[1], int):
        return constant(getattr(np, name)(np.sign(excess), 0), BOOL)
    if dtype == BOOL and name in ("bitwise_and", "bitwise_or"):
        neutral, decisive = (TRUE, FALSE) if name == "bitwise_and" else (FALSE, TRUE)
        if decisive in operands or neutral in operands:
            return decisive if decisive in operands else operands[operands[0] == neutral]
    if dtype == INDEX and name in ("floor_divide", "remainder") and _divides(*operands):
        parts = {each: n // value_of(operands[1]) for each, n in terms(operands[0]).items()}
        return polynomial(parts) if name == "floor_divide" else 0
    return Apply(name, dtype, operands)


def _divides(dividend: Expr, divisor: Expr) -> bool:
    is_positive = isinstance(divisor, int) and divisor > 0
    return is_positive and not any(n % value_of(divisor) for n in terms(dividend).values())


def cast(expr: Expr, dtype: DType) -> Expr:
    if dtype_of(expr) == dtype:
        return expr
    if (value := value_of(expr)) is not None:
        value = value.real if dtype.kind in "iuf" else value
        with np.errstate(all="ignore"):
            return constant(np.array(value).astype(dtype)[()], dtype)
    if isinstance(expr, Apply) and expr.name == "cast" and expr.dtype.kind in "iu":
        (inner,) = expr.operands
        if dtype_of(inner).kind in "biu" and fits(interval_of(inner), expr.dtype):
            return cast(inner, dtype)
    return Apply("cast", dtype, [expr])


def where(condition: Expr, a: Expr, b: Expr) -> Expr:
    if condition in (TRUE, FALSE) or a == b:
        return b if condition == FALSE else a
    # As `and` and `or`, the conditions are open to proofs.
    if b in (FALSE, condition) and _is_plain_test(a):
        return all_of(condition, a)
    if a in (TRUE, condition) and _is_plain_test(b):
        return any_of(condition, b)
    return Apply("where", dtype_of(a), [condition, a, b])


def _is_plain_test(test: Expr) -> bool:
    """Whether it is a bool that is cheap and safe to compute even where it is not needed."""
    return dtype_of(test) == BOOL and all(
        not isinstance(node, Load | Reduce | Apply)
        or (isinstance(node, Apply) and node.dtype == BOOL)
        or (applies(node, "floor_divide") and isinstance(node.operands[1], int))
        for node in walk(test)
    )


def neutral(name: str, dtype: DType) -> Expr:
    if name in ("add", "bitwise_or", "bitwise_xor", "multiply"):
        return constant(name == "multiply", dtype)
    if name == "bitwise_and":
        return constant(~dtype.type(0), dtype)
    if dtype.kind == "f":
        return constant({"maximum": -np.inf, "minimum": np.inf}.get(name, np.nan), dtype)
    return constant(limits(dtype)[name in ("minimum", "fmin")], dtype)


def strips(extent: Expr, size: int, strip: Var) -> tuple[Expr, Expr]:
    """For strip mining: how many strips of this size there are, and the width of one."""
    count = apply("floor_divide", INDEX, extent + size - 1, size)
    return count, apply("minimum", INDEX, extent - strip * size, size)


def compare(name: str, a: Expr, b: Expr) -> Expr:
    return apply(name, BOOL, a, b)


def all_of(*conditions: Expr) -> Expr:
    return reduce(lambda a, b: apply("bitwise_and", BOOL, a, b), conditions, TRUE)


def any_of(*conditions: Expr) -> Expr:
    return reduce(lambda a, b: apply("bitwise_or", BOOL, a, b), conditions, FALSE)


def negation(condition: Expr) -> Expr:
    return apply("invert", BOOL, condition)


def wrapped(index: Expr, extent: Expr) -> Expr:
    """A negative index counts from the end."""
    if interval_of(index)[0] >= 0:
        return index
    return where(compare("less", index, 0), index + extent, index)


def as_wrapped(value: Expr) -> tuple[Expr, Expr] | None:
    """The arguments from which `wrapped` makes this value."""
    if isinstance(value, Apply) and value.name == "where" and value.dtype == INDEX:
        test, from_end, index = value.operands
        return (index, from_end - index) if test == compare("less", index, 0) else None
    return None


def is_inside(index: Expr, extent: Expr) -> Expr:
    return all_of(compare("greater_equal", index, 0), compare("less", index, extent))


def is_an_index(index: Expr, extent: Expr) -> Expr:
    """It may count from the end."""
    return all_of(compare("greater_equal", index, -extent), compare("less", index, extent))


def rewrite(expr: Expr, rule: Callable[[TypedExpr], Expr | None]) -> Expr:
    """From the root down. Where `rule` gives a replacement, that is not visited."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if isinstance(node, int):
            return node
        if node not in done:
            if (new := rule(node)) is None:
                operands = tuple(map(visit, node.operands))
                new = node if operands == node.operands else node.rebuilt(operands)
            done[node] = new
        return done[node]

    return visit(expr)


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    def rule(node: TypedExpr) -> Expr | None:
        return node if node.variables.isdisjoint(values) else values.get(node)  # type: ignore

    return rewrite(expr, rule)


def walk(*exprs: Expr) -> Iterator[TypedExpr]:
    """Each distinct node once, before its operands."""
    seen, pending = set(), list(reversed(exprs))
    while pending:
        if isinstance(node := pending.pop(), TypedExpr) and node not in seen:
            seen.add(node)
            yield node
            pending += reversed(node.operands)


def example_of(expr: Expr) -> Any:
    """Its value in the call that is compiled, or None if that is not known on entry."""
    variables = variables_of(expr)
    if loads_of(expr) or any(each.example is None for each in variables):
        return None
    return value_of(substitute(expr, {x: constant(x.example, x.dtype) for x in variables}))
