"""Marks that say whose arithmetic an instruction has, until its types are known.

`analysis/types/loopy_arithmetic.py` then writes loopy's arithmetic out in polyfuse's.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pymbolic.primitives as p
from pytools.tag import Tag, tag_dataclass

from polyfuse.adapter import (
    ArgMaxReductionOperation,
    ArgMinReductionOperation,
    MultiAssignmentBase,
    Reduction,
    ValueArg,
)
from polyfuse.ir.expressions import Expr, free_names, is_reference, operands
from polyfuse.ir.rules import expand_rules


@tag_dataclass
class NumpyArithmetic(Tag):
    """The instruction came from `to_loopy`, and so its kernel keeps polyfuse's meaning."""

    def __str__(self) -> str:
        """As loopy's parser reads a tag."""
        return f"{__name__}.NumpyArithmetic"


@tag_dataclass
class LoopyArithmetic(Tag):
    """The instruction computes as loopy's C code would. The counts show if a step moved that."""

    operations: int
    """Those on arrays and temporaries."""
    fractions: int
    """Divisions and floating-point literals, which loopy truncates if the target is an integer."""

    @staticmethod
    def of(insn: Any, entry: Any) -> LoopyArithmetic:
        nodes = list(_outside_subscripts(expand_rules(insn.expression, entry.substitutions)))
        arrays = {arg.name for arg in entry.args if not isinstance(arg, ValueArg)}
        arrays.update(entry.temporary_variables)
        operations = (n for n in nodes if not (is_reference(n) or isinstance(n, p.If | Reduction)))
        return LoopyArithmetic(
            sum(not arrays.isdisjoint(free_names(node)) for node in operations),
            sum(type(node) in (p.Quotient, float) for node in nodes),
        )


class LastArgMax(ArgMaxReductionOperation):
    """Loopy's `argmax`: the last of equal values wins, and a NaN never does."""

    def __str__(self) -> str:
        return "argmax(last)"


class LastArgMin(ArgMinReductionOperation):
    def __str__(self) -> str:
        return "argmin(last)"


def _outside_subscripts(expr: Expr) -> Iterator[Expr]:
    yield expr
    for operand in () if is_reference(expr) else operands(expr):
        yield from _outside_subscripts(operand)


def mark_of(insn: Any) -> LoopyArithmetic | None:
    return next((tag for tag in insn.tags if isinstance(tag, LoopyArithmetic)), None)


def with_marks(entry: Any) -> Any:
    if any(NumpyArithmetic() in insn.tags for insn in entry.instructions):
        plain = [insn.copy(tags=insn.tags - {NumpyArithmetic()}) for insn in entry.instructions]
        return entry.copy(instructions=plain)

    def marked(insn: Any) -> Any:
        if not isinstance(insn, MultiAssignmentBase):
            return insn
        return insn.copy(tags=insn.tags - {mark_of(insn)} | {LoopyArithmetic.of(insn, entry)})

    return entry.copy(instructions=list(map(marked, entry.instructions)))
