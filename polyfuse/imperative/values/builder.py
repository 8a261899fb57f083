"""Where the statements of a segment are recorded, with what is known at that place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from polyfuse.imperative.ir.buffers import Buffer, Numbering
from polyfuse.imperative.ir.expressions import (
    FALSE,
    INDEX,
    TRUE,
    Apply,
    Axis,
    Expr,
    Interval,
    Var,
    any_of,
    apply,
    compare,
    dtype_of,
    example_of,
    interval_of,
    loads_of,
    value_of,
)
from polyfuse.imperative.ir.facts import Facts, Guarding, Prover, facts_of
from polyfuse.imperative.ir.statements import (
    Allocate,
    Block,
    Check,
    CheckFailure,
    For,
    Let,
    Line,
    StructuredStatement,
)
from polyfuse.ir.dtypes import DType
from polyfuse.tracing.origins import identifier

_Statement = TypeVar("_Statement", bound=StructuredStatement)
_LONGEST_EXPRESSION = 300
_MOST_STATEMENTS = 20_000
ACTIVE: ContextVar[Builder] = ContextVar("builder")


class Unsupported(Exception):
    """The statement must be left to Python. The text says what it does."""

    line: Line | None = None


class NeedsUnrolling(Unsupported):
    """It could be compiled if the loops around it were unrolled."""


def raises(kind: type[BaseException], message: str) -> CheckFailure:
    """The message has a {} for each value of the check."""
    is_implied = kind is not ValueError or message == "math domain error"
    return CheckFailure(lambda *values: kind(message.format(*values)), True, is_implied)


class Builder:
    def __init__(self, prover: Prover, call: Callable[..., Any]) -> None:
        self.prover, self.call = prover, call
        self.block: Block = []
        self.facts: Facts = ()
        self.line = Line()
        self.numbers = Numbering(1)
        self._count = 0
        self.scope = 0
        """The number of the innermost block that may run any number of times."""
        self.epoch = 0
        """It changes with each write to an existing array, and with the block."""
        self.is_trusted = False
        """The library's own code is being recorded, whose indices need no check."""
        self.is_for_kernel = False
        """A kernel can assume only what is affine."""
        self.rounds_otherwise = False
        """A power has become a product, or a matrix is factored otherwise than by LAPACK."""
        self.unless: Expr = FALSE
        """Checks don't apply where this holds."""
        self._never_negative: set[Var] = set()
        self.memo: dict[Any, Any] = {}
        self.maybe_views: list[tuple[Buffer, Buffer, Line]] = []
        """Copies with their sources, where NumPy might have made a view."""

    def new_epoch(self) -> None:
        self.epoch = next(self.numbers)

    def variable(self, name: str, dtype: DType = INDEX, interval: Interval | None = None) -> Var:
        return self.numbers.variable(stem_of(name), dtype, interval)

    def emit(self, statement: _Statement) -> _Statement:
        self._count += 1
        if self._count > _MOST_STATEMENTS:
            raise Unsupported(f"it takes more than {_MOST_STATEMENTS:,} operations")
        statement.line, statement.facts = self.line, self.facts
        self.block.append(statement)
        return statement

    def let(self, value: Expr, name: str = "t", interval: Interval | None = None) -> Var:
        variable = self.variable(name, dtype_of(value), interval or interval_of(value))
        self._never_negative.update([variable] * self.is_never_negative(value))
        return self.emit(Let(variable, value)).variable

    def is_never_negative(self, value: Expr) -> bool:
        """Of a float, such as a sum of squares. It may be NaN."""
        if not isinstance(value, Apply) or value.dtype.kind != "f":
            known = value_of(value)
            return known >= 0 if isinstance(known, float) else value in self._never_negative
        name, operands = value.name, value.operands
        if name in ("absolute", "sqrt", "exp") or (name == "multiply" and len({*operands}) == 1):
            return True
        return name in ("add", "multiply") and all(map(self.is_never_negative, operands))

    def shared(self, value: Expr, name: str = "t", interval: Interval | None = None) -> Var:
        """Like `let`, but one variable serves the block until the next write."""
        if (value, self.epoch) not in self.memo:
            self.memo[value, self.epoch] = self.let(value, name, interval)
        return self.memo[value, self.epoch]

    def settled(self, value: Expr) -> Expr:
        """What stands for its present value from now on. Integers stay open to proofs."""
        if isinstance(value, Var) or value_of(value) is not None:
            return value
        is_integer = dtype_of(value).kind in "biu" and not loads_of(value)
        return (
            value if is_integer and len(repr(value)) < _LONGEST_EXPRESSION else self.shared(value)
        )

    def allocate(self, shape: Sequence[Expr], dtype: DType) -> Buffer:
        return self.emit(Allocate(self.numbers.buffer("array", dtype, *shape))).buffer

    def axes(self, shape: Sequence[Expr]) -> list[Axis]:
        return [Axis(self.numbers.counter("i", max(interval_of(n)[1] - 1, 0)), n) for n in shape]

    @contextmanager
    def inside(self, block: Block, facts: Facts = ()) -> Iterator[None]:
        saved = self.block, self.facts, self.scope
        self.block, self.facts, self.scope = block, self.facts + facts, next(self.numbers)
        self.new_epoch()
        try:
            yield
        finally:
            self.block, self.facts, self.scope = saved
            self.new_epoch()

    @contextmanager
    def loop(self, stop: Expr, start: Expr = 0, name: str = "i") -> Iterator[Var]:
        low = interval_of(start)[0]
        counter = self.variable(name, INDEX, (low, max(interval_of(stop)[1] - 1, low)))
        loop = self.emit(For([], counter, start, stop))
        with self.inside(loop.body, (stop - start - 1, counter - start, stop - 1 - counter)):
            yield counter

    def knows(self, *claims: Expr) -> bool:
        """Whether none is negative, in any call."""
        return self.prover.proves(self.facts, Guarding.NONE, *claims)

    def assumes(self, *claims: Expr) -> bool:
        """Whether none is negative, if need be by a guard that the present call passes."""
        return self.prover.proves(self.facts, Guarding.ANY, *claims)

    def equal(self, a: Expr, b: Expr) -> bool:
        return a == b or self.assumes(a - b, b - a)

    def decide(self, condition: Expr, guarding: Guarding = Guarding.NONE) -> bool | None:
        truths = (t for t in (True, False) if self.prover.holds(self.facts, guarding, condition, t))
        return next(truths, None)

    def consequences(self, condition: Expr, truth: bool) -> Facts:
        """`facts_of`, and that a counter which is not at the end of its range is short of it."""
        is_unequal = getattr(condition, "name", "") == ("not_equal" if truth else "equal")
        gaps = facts_of(condition, not truth) if is_unequal and not loads_of(condition) else ()
        return (*facts_of(condition, truth), *(gap - 1 for gap in gaps if self.knows(gap)))

    def static(self, value: Expr, purpose: str) -> Any:
        """The Python number. Other values of it are compiled anew."""
        if (example := example_of(value)) is None or not (
            value_of(value) is not None
            or self.decide(
                compare("equal", value, apply("cast", dtype_of(value), int(example))), Guarding.ANY
            )
        ):
            raise NeedsUnrolling(f"{purpose} must be known before the code runs")
        return example

    def require(self, condition: Expr, failure: CheckFailure, *values: Expr) -> None:
        condition = any_of(self.unless, condition)
        is_dropped = self.is_for_kernel and failure.is_implied and not facts_of(condition)
        guarding = Guarding.NONE if is_dropped else Guarding.ANY
        if condition != TRUE and not self.prover.holds(self.facts, guarding, condition):
            self.emit(Check(condition, failure, values))
            self.facts += tuple(fact for fact in facts_of(condition) if not loads_of(fact))

    def canonical(self, size: Expr) -> Expr:
        """The first size equal to it that was asked about, so that results can be compared."""
        if (example := example_of(size)) is None:
            return size
        first = self.memo.setdefault(("size", example), size)
        return first if self.equal(first, size) else size

    def larger(self, a: Expr, b: Expr) -> Expr:
        """Guards are tried for `a` first."""
        if self.knows(b - a):
            return b
        return a if self.assumes(a - b) else b if self.assumes(b - a) else _pick("maximum", a, b)

    def smaller(self, a: Expr, b: Expr) -> Expr:
        if self.knows(a - b):
            return b
        return a if self.assumes(b - a) else b if self.assumes(a - b) else _pick("minimum", a, b)


def _pick(name: str, a: Expr, b: Expr) -> Expr:
    return apply(name, INDEX, a, b)


def stem_of(name: str) -> str:
    """The user's name, as far as C and the kernel language can spell it."""
    return identifier(name, "v")


def builder() -> Builder:
    return ACTIVE.get()
