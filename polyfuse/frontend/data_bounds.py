"""Loop bounds that a domain reads from arrays, as in `ptr[i] <= j < ptr[i+1]`.

Each such element becomes a scalar temporary, which is set just before its loop starts.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pymbolic.primitives as p
from pytools import UniqueNameGenerator

from polyfuse.adapter import Assignment
from polyfuse.errors import KernelError
from polyfuse.frontend.text import ForBlock, InstructionLine
from polyfuse.frontend.written_domains import WrittenDomains
from polyfuse.ir.expressions import Expr, free_names
from polyfuse.ir.instructions import as_predicates, expressions_of, written_names
from polyfuse.ir.rules import reduction_inames


def with_bound_reads(
    lines: Sequence[InstructionLine], written: WrittenDomains, rules: Mapping[str, Any]
) -> list[InstructionLine]:
    """The lines, whose blocks are all open, with a line for each bound that is read."""
    if not written.elements:
        return list(lines)
    changing = set().union(*(written_names(line.insn) for line in lines))
    fresh_id = UniqueNameGenerator({line.insn.id for line in lines})
    result: list[InstructionLine] = []
    done: set[Any] = set()
    for line in lines:
        for loop, outer, inside in _loops_of(line, lines, rules):
            inames = {block.iname for block in outer}
            unknown = changing.union(written.inames) - inames
            conditions = _shared_conditions(inside, unknown)
            for name in written.elements_bounding(loop.iname):
                value = written.elements[name]
                _require_enclosing(line, loop.iname, value, inames, written.inames)
                is_constant = changing.isdisjoint(free_names(value))
                if (key := (name, (outer, conditions) if is_constant else loop)) in done:
                    continue
                done.add(key)
                insn = Assignment(
                    p.Variable(name),
                    value,
                    id=fresh_id(name),
                    within_inames=frozenset(inames),
                    predicates=as_predicates(conditions),
                )
                result.append(InstructionLine(insn, outer, conditions, f"{name} = {value}"))
        result.append(line)
    return result


def _loops_of(
    line: InstructionLine, lines: Sequence[InstructionLine], rules: Mapping[str, Any]
) -> Iterator[tuple[ForBlock, tuple[ForBlock, ...], Sequence[InstructionLine]]]:
    """Each loop of the line, with the blocks around that loop and the lines inside it."""
    for depth, block in enumerate(line.blocks):
        yield block, line.blocks[:depth], [other for other in lines if block in other.blocks]
    for iname in sorted(reduction_inames(expressions_of(line.insn, rules))):
        yield ForBlock(iname), line.blocks, [line]


def _shared_conditions(lines: Sequence[InstructionLine], unknown: set[str]) -> tuple[Expr, ...]:
    """Those that can be tested before the loop. They may keep its bounds' indices in range."""
    shared: list[Expr] = []
    for first, *others in zip(*(line.conditions for line in lines)):
        if any(other != first for other in others) or free_names(first) & unknown:
            break
        shared.append(first)
    return tuple(shared)


def _require_enclosing(
    line: InstructionLine, iname: str, bound: Expr, outer: set[str], inames: Sequence[str]
) -> None:
    for missing in sorted(free_names(bound).intersection(inames) - outer):
        raise KernelError(
            f"In `{line.text}`: `{bound}` bounds {iname!r}, so that loop must be inside a block "
            f"`for {missing}`. In place of a reduction over both, write an update such as `s += x`."
        )
