"""The memory that statements load from and store to."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from polyfuse.imperative.ir.expressions import (
    INDEX,
    LARGEST_SIZE,
    Expr,
    Interval,
    Var,
    product,
    terms,
    variables_of,
)
from polyfuse.ir.dtypes import DType
from polyfuse.ir.reachability import reachable


@dataclass(eq=False, repr=False)
class Buffer:
    """Memory that the segment allocates. Strides count elements."""

    stem: str
    number: int
    """Buffers and variables are numbered together, in the order in which they are made."""
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    title: str = field(default="", kw_only=True)
    """The first name that the user gave it."""
    why_stored: str = field(default="", kw_only=True)
    """Why it is not fused into its readers."""

    @property
    def name(self) -> str:
        return f"{self.stem}_{self.number}"

    @property
    def root(self) -> Buffer:
        """The one that has the address."""
        return self

    @property
    def is_dense(self) -> bool:
        return self.root is self and self.strides == dense_strides(self.shape)

    @property
    def variables(self) -> frozenset[Var]:
        """Those that its addresses are computed from."""
        return variables_of(*self.strides, self.address(()))

    def address(self, indices: Sequence[Expr]) -> Expr:
        """In its own elements, from the root's address."""
        return sum(index * stride for index, stride in zip(indices, self.strides))

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, repr=False)
class Input(Buffer):
    """An array of the caller's."""

    overlapping: set[Input] = field(default_factory=set)
    """The inputs with which it may share memory."""
    extremes: Callable[[], tuple[Expr, Expr]] | None = None
    """Of a constant: makes its least and greatest element, with 0, parameters of the segment."""


@dataclass(eq=False, repr=False)
class Reshaped(Buffer):
    """A part of another buffer, under another shape. It may have the parts of complex numbers."""

    base: Buffer
    offset: Expr

    @property
    def root(self) -> Buffer:
        return self.base

    def address(self, indices: Sequence[Expr]) -> Expr:
        return self.offset + super().address(indices)


@dataclass(eq=False, repr=False)
class Pointer(Buffer):
    """Whichever array came to a join of the control flow, as `u` does after `u, v = v, u`."""

    join: int
    sources: list[Buffer] = field(default_factory=list)
    """For each edge of the join."""


class Numbering(itertools.count):
    """Makes the variables and buffers of one segment."""

    def variable(self, stem: str, dtype: DType = INDEX, interval: Interval | None = None) -> Var:
        return Var(stem, next(self), dtype, interval)

    def counter(self, stem: str, most: int = LARGEST_SIZE) -> Var:
        return self.variable(stem, INDEX, (0, most))

    def buffer(self, stem: str, dtype: DType, *shape: Expr) -> Buffer:
        return Buffer(stem, next(self), dtype, shape, dense_strides(shape))

    def flattened(self, dense: Buffer) -> Buffer:
        return Reshaped("all", next(self), dense.dtype, (product(dense.shape),), (1,), dense, 0)


def dense_strides(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def may_alias(a: Buffer, b: Buffer) -> bool:
    """Whether two buffers can have memory in common, at a place where both are in use."""
    seen, pending = set(), [(a, b)]
    while pending:
        earlier, later = sorted((each.root for each in pending.pop()), key=_age)
        if earlier is later or (isinstance(later, Input) and earlier in later.overlapping):
            return True
        if isinstance(later, Pointer) and (earlier, later) not in seen:
            seen.add((earlier, later))
            if isinstance(earlier, Pointer) and earlier.join == later.join:
                pending += zip(earlier.sources, later.sources)
            else:
                pending += ((earlier, source) for source in later.sources)
    return False


def _age(buffer: Buffer) -> float:
    """When it gets its address. Inputs and pointers are made later, once they are first used."""
    if isinstance(buffer, Pointer):
        return buffer.join - 0.5
    return -1 if isinstance(buffer, Input) else buffer.number


def roots_behind(buffer: Buffer) -> set[Buffer]:
    """Its root, and whatever that may point to, directly or through other pointers."""
    return reachable([buffer.root], lambda x: (each.root for each in getattr(x, "sources", ())))


def origins(buffer: Buffer) -> set[Buffer]:
    """The inputs and allocations that it may lie in."""
    return {each for each in roots_behind(buffer) if not isinstance(each, Pointer)}


def rough_size(stride: Expr) -> int:
    """For comparing strides. A size that is not known counts as large."""
    return max(abs(n) * 64 ** len(each) for each, n in terms(stride).items())
