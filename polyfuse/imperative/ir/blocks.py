"""Queries and edits of a block of statements, with all that they hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from types import UnionType

from polyfuse.imperative.ir.buffers import Buffer, Pointer
from polyfuse.imperative.ir.expressions import FALSE, TRUE, Expr, Load, TypedExpr, rewrite
from polyfuse.imperative.ir.statements import (
    Accumulate,
    Allocate,
    Block,
    Check,
    EndlessLoop,
    For,
    If,
    Move,
    StructuredStatement,
)


def walk(block: Sequence[StructuredStatement]) -> Iterator[StructuredStatement]:
    """In the order of the text."""
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from walk(inner)


def consists_of(block: Block, kinds: type | UnionType) -> bool:
    return all(isinstance(each, kinds) for each in walk(block))


def contains(block: Block, kinds: type | UnionType) -> bool:
    return any(isinstance(each, kinds) for each in walk(block))


def expressions_in(block: Block) -> list[Expr]:
    return [expr for each in walk(block) for expr in each.expressions]


def elements_in(block: Block) -> set[Load]:
    return {element for each in walk(block) for element in each.elements}


def targets_in(block: Block) -> list[Load]:
    return [each.target for each in walk(block) if each.target]


def written_in(block: Block) -> list[Buffer]:
    return [target.buffer for target in targets_in(block)]


def allocated_in(statements: Iterable[StructuredStatement]) -> set[Buffer]:
    return {each.buffer for each in statements if isinstance(each, Allocate)}


def pointers_in(statements: Iterable[StructuredStatement]) -> set[Pointer]:
    return {pointer for each in statements if isinstance(each, Move) for pointer in each.pointers}


def splice(block: Block, old: StructuredStatement, new: Block) -> None:
    position = block.index(old)
    block[position : position + 1] = new


def with_values(block: Block, values: Mapping[Expr, Expr]) -> Block:
    """A copy, without the branches and checks that the values settle."""

    def rule(node: TypedExpr) -> Expr | None:
        return rewrite(values[node], rule) if node in values else None

    result: Block = []
    for statement in map(copy, block):
        statement.change(partial(rewrite, rule=rule))
        if isinstance(statement, If):
            statement.then, statement.otherwise = (with_values(x, values) for x in statement.blocks)
        if isinstance(statement, EndlessLoop):
            statement.body = with_values(statement.body, values)
        if isinstance(statement, If) and statement.condition in (TRUE, FALSE):
            result += statement.then if statement.condition == TRUE else statement.otherwise
        elif not _is_idle(statement):
            result.append(statement)
    return result


def _is_idle(statement: StructuredStatement) -> bool:
    if isinstance(statement, Accumulate):
        return (statement.name, statement.term) == ("bitwise_or", FALSE)
    if isinstance(statement, For):
        return not statement.body
    return isinstance(statement, Check) and statement.condition == TRUE


def serial_statements(block: Block) -> Iterator[StructuredStatement]:
    """Without the bodies of the loops that the cores share, which have memory of their own."""
    for statement in block:
        yield statement
        for inner in statement.blocks if getattr(statement, "work", None) is None else ():
            yield from serial_statements(inner)


def all_blocks(block: Block) -> list[Block]:
    """The outer ones first."""
    return [block, *(inner for statement in walk(block) for inner in statement.blocks)]
