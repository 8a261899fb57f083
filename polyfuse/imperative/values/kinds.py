"""The types of scalars: conversions, and numbers whose type depends on the path taken.

After `s = 0` and a loop of `s += x[i]`, `s` is an int or a float. Its value is kept in one variable
that holds either exactly, with a tag. Where the tag makes no difference, it is dead code.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from polyfuse.imperative.ir.expressions import (
    BOOL,
    INDEX,
    REAL,
    TRUE,
    Expr,
    all_of,
    any_of,
    apply,
    cast,
    compare,
    constant,
    dtype_of,
    fits,
    interval_of,
    limits,
    negation,
    value_of,
    where,
)
from polyfuse.imperative.ir.statements import CheckFailure
from polyfuse.imperative.values.builder import Unsupported, builder, raises
from polyfuse.imperative.values.symbolic import (
    PYTHON_KINDS,
    Array,
    Kind,
    Number,
    as_number,
    handles,
    number,
)
from polyfuse.ir.dtypes import DType

_EXACT_IN_A_FLOAT = 1 << 53


def beyond_native(what: str) -> CheckFailure:
    """Python would go on, where compiled code can't."""
    line = builder().line
    message = f"{line}: {what}, which compiled code can't hold. Use floats, or NumPy's integers."
    return CheckFailure(lambda *values: OverflowError(message), False, "integer" in what)


def typed(value: Number) -> Expr:
    """Its value in its own dtype."""
    is_huge = value.kind is int and dtype_of(value.expr) == np.uint64
    return value.expr if is_huge else cast(value.expr, value.dtype)


def is_within(value: Expr, dtype: DType) -> Expr:
    """Whether an integer fits."""
    own, (low, high) = dtype_of(value), limits(dtype)
    least, most = interval_of(value)
    return all_of(
        compare("greater_equal", value, constant(low, own)) if least < low else TRUE,
        compare("less_equal", value, constant(high, own)) if most > high else TRUE,
    )


def truncated(value: Expr, dtype: DType, overflow: CheckFailure) -> Expr:
    """A float as an integer, with Python's errors."""

    def error(bad: float) -> BaseException:
        try:
            return overflow.make(int(bad))
        except (ValueError, OverflowError) as pythons:
            return pythons

    value, (low, high) = builder().settled(cast(value, REAL)), limits(dtype)
    ends = (("greater", low - 1), ("less", high + 1))
    tests = [compare(name, value, constant(end, REAL)) for name, end in ends]
    if dtype == INDEX:
        # One comparison will do, at the price of the lowest integer.
        tests = [compare("less", apply("absolute", REAL, value), constant(high + 1, REAL))]
    builder().require(all_of(*tests), overflow._replace(make=error), value)
    return cast(value, dtype)


def converted(value: Number, dtype: DType, *, is_assignment: bool = False) -> Expr:
    """As NumPy converts it: Python's numbers must fit, and so must all that a signed array gets."""
    kind = value.dtype.kind
    if kind == "c" and dtype.kind in "iuf":
        raise Unsupported("it converts a complex number to a real one")
    is_checked = value.kind in PYTHON_KINDS or (is_assignment and dtype.kind == "i")
    if dtype.kind not in "iu" or kind == "b":
        return cast(value.expr, dtype)
    if is_checked:
        failure = raises(OverflowError, f"Python integer {{:.0f}} out of bounds for {dtype}")
        if kind == "f":
            return truncated(value.expr, dtype, failure)
        builder().require(is_within(typed(value), dtype), failure, typed(value))
    return cast(typed(value), dtype)


def carrier_for(values: Iterable[Expr], *dtypes: DType) -> DType:
    """The narrowest dtype that has all these values exactly."""
    known = [(value_of(x), dtype_of(x)) for x in values]
    needed = [*dtypes, *(dtype for value, dtype in known if value is None)]
    for value, dtype in known:
        if value is not None and not (needed and _holds(np.result_type(*needed), value)):
            needed.append(dtype)
    return np.result_type(*needed)


def _holds(dtype: DType, value: Any) -> bool:
    kept = value_of(cast(constant(value, np.asarray(value).dtype), dtype))
    # The text tells the signs of zero apart.
    return kept == value and repr(complex(kept)) == repr(complex(value))


def fits_carrier(value: Expr, carrier: DType) -> Expr:
    own = dtype_of(value)
    if own.kind not in "iu" or carrier.kind not in "fc":
        return TRUE
    low, high = (min(max(n * _EXACT_IN_A_FLOAT, limits(own)[0]), limits(own)[1]) for n in (-1, 1))
    if low <= interval_of(value)[0] and interval_of(value)[1] <= high:
        return TRUE
    return all_of(
        compare("greater_equal", value, constant(low, own)),
        compare("less_equal", value, constant(high, own)),
    )


def in_order(kinds: Iterable[Kind]) -> tuple[Kind, ...]:
    """Types mostly change to later ones, so a loop only ever raises a tag."""
    return tuple(sorted(set(kinds), key=lambda x: (x not in PYTHON_KINDS, np.dtype(x).num)))


def tag_among(value: Number, kinds: Sequence[Kind]) -> Expr:
    if value.kinds == tuple(kinds[: len(value.kinds)]):
        return value.tag
    tag: Expr = kinds.index(value.kinds[0])
    for n, kind in enumerate(value.kinds[1:], 1):
        tag = where(compare("equal", value.tag, n), kinds.index(kind), tag)
    return tag


def chosen(condition: Expr, a: Number, b: Number) -> Number:
    kinds = in_order(a.kinds + b.kinds)
    carrier = carrier_for([a.expr, b.expr])
    if len(kinds) == 1:
        carrier = np.result_type(carrier, a.dtype)
    is_exact = where(condition, fits_carrier(a.expr, carrier), fits_carrier(b.expr, carrier))
    builder().require(is_exact, beyond_native("a variable that may be a float has a huge integer"))
    value = where(condition, cast(a.expr, carrier), cast(b.expr, carrier))
    return Number(value, kinds, where(condition, tag_among(a, kinds), tag_among(b, kinds)))


def for_each_kind(function: Callable[..., Number], *operands: Any) -> Any:
    """`function` gets numbers of one type each. It may record checks, but nothing else."""
    numbers, build, result = list(map(as_number, operands)), builder(), None
    outer = build.unless
    for tags in itertools.product(*(range(len(each.kinds)) for each in numbers)):
        condition = all_of(*(compare("equal", x.tag, n) for x, n in zip(numbers, tags)))
        build.unless = any_of(outer, negation(condition))
        try:
            case = function(*(Number(x.expr, x.kinds[n]) for x, n in zip(numbers, tags)))
        finally:
            build.unless = outer
        result = case if result is None else chosen(condition, case, result)
    assert result is not None
    return settled(result)


def settled(value: Number) -> Any:
    build = builder()
    if len(value.kinds) == 1:
        return number(build.settled(typed(value)), value.kind)
    return Number(build.settled(value.expr), value.kinds, build.settled(value.tag))


def as_dtype(value: Any, dtype: DType, *, is_assignment: bool = False) -> Expr:
    def convert(each: Number) -> Number:
        return Number(converted(each, dtype, is_assignment=is_assignment), dtype.type)

    return as_number(for_each_kind(convert, value)).expr


@handles(int.__index__)
def _as_index(value: Any) -> Expr:
    if type(value) is int and fits((value, value), INDEX):
        return value
    given = as_number(value)
    is_bool = [kind is np.bool_ for kind in given.kinds]
    if any(np.dtype(kind).kind not in "biu" for kind in given.kinds) or any(is_bool):
        raise Unsupported("it uses a number that may not be an integer as an index or a size")
    return as_dtype(given, INDEX, is_assignment=True)


def truth(value: Any) -> Expr:
    if isinstance(value, Array):
        if not all(builder().equal(n, 1) for n in value.extents):
            raise Unsupported("it takes the truth of an array")
        value = Number(builder().let(value.at([0] * value.ndim)), value.dtype.type)
    expr = as_number(value).expr
    own = dtype_of(expr)
    return expr if own == BOOL else compare("not_equal", expr, constant(0, own))
