"""Removing the statements that no check, no result and no array of the caller's depends on."""

from __future__ import annotations

from collections import defaultdict
from itertools import takewhile
from typing import Any

from polyfuse.imperative.ir.blocks import all_blocks, walk
from polyfuse.imperative.ir.buffers import Input, origins
from polyfuse.imperative.ir.expressions import loads_of, variables_of
from polyfuse.imperative.ir.statements import (
    Allocate,
    Block,
    Check,
    EndlessLoop,
    For,
    Handover,
    If,
    Jump,
    Label,
    Move,
)
from polyfuse.ir.reachability import reachable


def remove_dead_code(body: Block) -> None:
    _sweep(body)
    _remove_idle_jumps(body, ())
    _sweep(body)


def _sweep(body: Block) -> None:
    live = _live(body)
    for block in reversed(all_blocks(body)):
        for move in (each for each in block if isinstance(each, Move)):
            move.values = {a: b for a, b in move.values.items() if a in live and a is not b}
            move.pointers = {a: b for a, b in move.pointers.items() if a in live}
        block[:] = [each for each in block if each in live and each.heading()]


def _remove_idle_jumps(block: Block, labels_after: tuple[Label, ...]) -> None:
    """Those to where control goes anyway, as after the `return`s of an `if` and its `else`."""
    for position in reversed(range(len(block))):
        if isinstance(block[position], If):
            _take_rest_as_branch(block, position, labels_after)
    for statement in reversed(list(block)):
        if isinstance(statement, Label):
            labels_after += (statement,)
        elif isinstance(statement, Jump) and statement.label in labels_after:
            block.remove(statement)
        elif not isinstance(statement, Move) or statement.values or statement.pointers:
            for inner in statement.blocks:
                _remove_idle_jumps(
                    inner, () if isinstance(statement, EndlessLoop) else labels_after
                )
            labels_after = ()


def _take_rest_as_branch(block: Block, position: int, labels_after: tuple[Label, ...]) -> None:
    """What `if c: continue` skips becomes its `else`."""
    branches, rest = block[position].blocks, block[position + 1 :]
    for jumping, other in (branches, branches[::-1]):
        if jumping and isinstance(jump := jumping[-1], Jump):
            skipped = list(takewhile(lambda each: each is not jump.label, rest))
            is_reached = len(skipped) < len(rest) or jump.label in labels_after
            entered = {x.label for x in walk(block[: position + 1]) if isinstance(x, Jump)}
            if is_reached and entered.isdisjoint(skipped):
                other += skipped
                del block[position + 1 : position + 1 + len(skipped)]
            return


def _live(body: Block) -> set[Any]:
    """The statements, variables and buffers that are needed."""
    needs: dict[Any, list[Any]] = defaultdict(list)
    roots: list[Any] = []
    for statement in walk(body):
        for inner in (each for block in statement.blocks for each in block):
            needs[inner].append(statement)
        if isinstance(statement, Move):
            _note_move(statement, needs)
            continue
        target = statement.target
        needs[statement] += statement.variables
        needs[statement] += (each.buffer.root for each in statement.loads)
        needs[statement] += (each.first.buffer.root for each in statement.windows)
        for variable in statement.assigned:
            needs[variable].append(statement)
        if isinstance(statement, Allocate):
            needs[statement.buffer].append(statement)
        elif isinstance(statement, Jump):
            needs[statement].append(statement.label)
        for origin in origins(target.buffer) if target else ():
            needs[origin].append(statement)
            needs[statement].append(target.buffer.root)  # type: ignore[union-attr]
            roots += [statement] * isinstance(origin, Input)
        is_endless = isinstance(statement, EndlessLoop) and not isinstance(statement, For)
        roots += [statement] * (is_endless or isinstance(statement, Check | Handover | Jump))
    return reachable(roots, needs.__getitem__)


def _note_move(move: Move, needs: dict[Any, list[Any]]) -> None:
    """Each of its assignments lives or dies by itself."""
    for variable, value in move.values.items():
        buffers = [load.buffer for load in loads_of(value)]
        layouts = (x for each in buffers for x in each.variables)
        needs[variable] += (move, *variables_of(value, *layouts), *(x.root for x in buffers))
    for pointer, window in move.pointers.items():
        buffer, indices = window.first.buffer, window.first.operands
        needs[pointer] += (move, buffer.root, *variables_of(buffer.address(indices)))
