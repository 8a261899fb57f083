"""The order that a reader expects of a kernel's text: which statement when, in which loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from polyfuse.errors import KernelError, warn
from polyfuse.frontend.text import ForBlock, InstructionLine
from polyfuse.ir.expressions import free_names, indices, is_reference, name_of, walk
from polyfuse.ir.instructions import expressions_of, order_by_name, read_names, written_names
from polyfuse.ir.ordering import stable_order
from polyfuse.ir.rules import reduction_inames


def _by_block(lines: Sequence[InstructionLine], depth: int) -> list[list[InstructionLine]]:
    """The lines, with those of each block at this depth together."""
    runs = groupby(lines, key=lambda line: line.blocks[depth : depth + 1] or line)
    return [list(run) for _, run in runs]


def obey_dependencies(
    lines: Sequence[InstructionLine], rules: Mapping[str, Any], depth: int = 0
) -> list[InstructionLine]:
    """Text order, changed as little as the `dep=` options allow."""
    units = _by_block(lines, depth)
    unit_of = {line.insn.id: number for number, unit in enumerate(units) for line in unit}
    needs = [
        {unit_of.get(name, number) for line in unit for name in line.insn.depends_on} - {number}
        for number, unit in enumerate(units)
    ]
    order: Sequence[int] = range(len(units))
    if any(max(earlier, default=0) > number for number, earlier in enumerate(needs)):
        if len(stable_order(needs)) < len(units):
            stuck = min(set(order).difference(stable_order(needs)))
            raise KernelError(
                f"The `dep=` options contradict each other or the `for` blocks, around "
                f"`{units[stuck][0].text}`."
            )
        accesses = [
            (
                set().union(*(read_names(line.insn, rules) for line in unit)),
                set().union(*(written_names(line.insn) for line in unit)),
            )
            for unit in units
        ]
        # Statements that share a variable keep their text order, where the options leave room.
        for number, earlier in enumerate(order_by_name(accesses)):
            for other in sorted(earlier - needs[number]):
                needs[number].add(other)
                if len(stable_order(needs)) < len(units):
                    needs[number].remove(other)
        order = stable_order(needs)
    result = []
    for unit in (units[number] for number in order):
        result += obey_dependencies(unit, rules, depth + 1) if unit[0].blocks[depth:] else unit
    return result


def open_loops(
    lines: Sequence[InstructionLine], depth: int, inames: Sequence[str], rules: Mapping[str, Any]
) -> None:
    """Give each line a block for every iname that it is within, and that no `for` has opened."""
    units = _by_block(lines, depth)
    loose = [_loose_inames(unit, lines, depth, rules) for unit in units]
    start = 0
    while start < len(units):
        spans = {
            iname: _run_length(loose, start, iname) for iname in inames if iname in loose[start]
        }
        length = max(spans.values(), default=1)
        run = [line for unit in units[start : start + length] for line in unit]
        if length == 1 and run[0].blocks[depth:]:
            open_loops(run, depth + 1, inames, rules)
        elif spans:
            block = ForBlock(max(spans, key=spans.__getitem__))
            for line in run:
                line.blocks = (*line.blocks[:depth], block, *line.blocks[depth:])
            open_loops(run, depth + 1, inames, rules)
        start += length


def _run_length(loose: Sequence[set[str]], start: int, iname: str) -> int:
    stop = start
    while stop < len(loose) and iname in loose[stop]:
        stop += 1
    return stop - start


def _loose_inames(
    unit: Sequence[InstructionLine],
    siblings: Sequence[InstructionLine],
    depth: int,
    rules: Mapping[str, Any],
) -> set[str]:
    """The inames whose loops may open around the unit."""
    loose = set.intersection(
        *(set(line.insn.within_inames) - {block.iname for block in line.blocks} for line in unit)
    )
    if not unit[0].blocks[depth:]:
        return loose

    # A block stays outermost, unless a value that lives for one iteration crosses its edge.
    def unindexed(group: Sequence[InstructionLine], iname: str) -> set[str]:
        return {
            name_of(node)
            for line in group
            if iname in line.insn.within_inames
            for node in walk(expressions_of(line.insn, rules))
            if is_reference(node) and iname not in free_names(indices(node))
        }

    others = [line for line in siblings if line not in unit]
    written = set().union(*(written_names(line.insn) for line in siblings))
    return {iname for iname in loose if unindexed(unit, iname) & unindexed(others, iname) & written}


def warn_where_loopy_differs(lines: Sequence[InstructionLine], rules: Mapping[str, Any]) -> None:
    """Warn about text that loopy would run in another order."""
    writers: dict[str, list[int]] = {}
    for position, line in enumerate(lines):
        for name in written_names(line.insn):
            writers.setdefault(name, []).append(position)
    # If the write itself waits for the read, loopy has no other order to offer.
    needs: list[set[int]] = []
    place = {line.insn.id: position for position, line in enumerate(lines)}
    for position, line in enumerate(lines):
        direct = {place[name] for name in line.insn.depends_on}
        direct.update(w for name in read_names(line.insn, rules) for w in writers.get(name, ()))
        needs.append(direct.union(*(needs[other] for other in direct if other < position)))
    for position, line in enumerate(lines):
        reduced = reduction_inames(expressions_of(line.insn, rules)) - line.insn.within_inames
        for name in sorted(read_names(line.insn, rules) & writers.keys()):
            if len(writers[name]) > 1 or line.insn.depends_on_is_final:
                continue
            writer = lines[writers[name][0]]
            if writers[name][0] > position and position not in needs[writers[name][0]]:
                warn(
                    f"`{line.text}` reads {name!r} before `{writer.text}` writes it, since "
                    "statements run in text order. Loopy would run the write first. Move the "
                    "write up if you meant that, or add `{dep=*}` to the read if you did not."
                )
            indexed = free_names(tuple(indices(target) for target in writer.insn.assignees))
            if writer is not line and (shared := (reduced & writer.insn.within_inames) - indexed):
                warn(
                    f"`{line.text}` sees only the last value of {name!r}, since a reduction is a "
                    f"loop of its own. Loopy would run `{writer.text}` inside it. Index {name!r} "
                    f"by {min(shared)!r}, or make it a rule with `:=`."
                )
