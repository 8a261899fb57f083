"""The loop nests of a segment, each with the user's lines that went into it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from polyfuse.imperative.ir.blocks import walk, written_in
from polyfuse.imperative.ir.buffers import Buffer
from polyfuse.imperative.ir.expressions import interval_of
from polyfuse.imperative.ir.statements import (
    Accumulate,
    ArrayStore,
    Block,
    EndlessLoop,
    For,
    Handover,
    KernelCall,
    KernelLaunch,
    Line,
    StructuredStatement,
)

_SHORT = 16
"""A loop of at most so many iterations is a part of the statement around it."""


@dataclass(eq=False)
class SourceNest:
    """All the outermost loops that one line has become."""

    lines: list[Line]
    """That line comes first."""
    loops: list[StructuredStatement] = field(default_factory=list)
    launch: Handover | None = None
    """The kernel that has run in their place, if any."""
    refusal: str | None = None
    """Why the kernel that it was offered to has declined."""

    @property
    def shared_lines(self) -> list[Line]:
        return sorted({each.line for each in walk(self.loops) if _is_shared(each)})

    def stored_for(self, nests: Sequence[SourceNest]) -> Buffer | None:
        """A temporary array that one of its loops fills for another loop."""
        for loop in self.loops:
            others = [each for nest in nests for each in nest.loops if each is not loop]
            read = {load.buffer.root for each in walk(others) for load in each.loads}
            written = (each.root for each in written_in([loop]))
            if found := next((each for each in written if each.why_stored and each in read), None):
                return found
        return None


def line_flow(body: Block) -> dict[Line, set[Line]]:
    """Before the passes: the lines that each line's work may move to."""
    makers: dict[Any, set[Line]] = {}
    flow: dict[Line, set[Line]] = {}
    for statement in walk(body):
        used = [*(load.buffer.root for load in statement.loads), *statement.variables]
        for line in (line for item in used for line in makers.get(item, ())):
            flow.setdefault(line, set()).add(statement.line)
        written = [statement.target.buffer.root] if statement.target else []
        for item in (*written, *statement.assigned):
            makers.setdefault(item, set()).add(statement.line)
    return flow


def find_nests(
    body: Block, flow: Mapping[Line, set[Line]], launched: Collection[StructuredStatement]
) -> list[SourceNest]:
    nests: dict[Any, SourceNest] = {}
    outermost = list(_outermost(body, launched))
    line = next((each.line for each in outermost if each.line.file), Line())
    for statement in outermost:
        # A loop that a pass has added, as to combine partial totals, goes with the one before it.
        line = statement.line if statement.line.file else line
        is_kernel = isinstance(statement, Handover)
        nest = nests.setdefault(statement if is_kernel else line, SourceNest([line]))
        if isinstance(statement, Handover):
            nest.launch = statement
        nest.loops += [x for block in statement.blocks for x in block] if is_kernel else [statement]
    offers = (x for x in walk(body) if isinstance(x, KernelLaunch) and x not in launched)
    refusals = {x: offer.receiver.refusal for offer in offers for x in walk(offer.body)}
    standing = {
        x.line
        for x in walk(body)
        if isinstance(x, EndlessLoop | ArrayStore | Accumulate | KernelCall)
    }
    for nest in nests.values():
        own = {each.line for each in walk(nest.loops)} | {nest.lines[0]}
        while fused := {x for x in flow.keys() - standing - own if not own.isdisjoint(flow[x])}:
            own |= fused
        nest.lines += sorted(own - {nest.lines[0], Line()})
        nest.refusal = next(filter(None, map(refusals.get, nest.loops)), None)
    return list(nests.values())


def _outermost(
    block: Block, launched: Collection[StructuredStatement]
) -> Iterator[StructuredStatement]:
    """A loop that only runs other nests in turn, as a time loop does, is looked into."""
    for statement in block:
        if isinstance(statement, KernelCall) or statement in launched:
            yield statement
            continue
        inner = [each for own in statement.blocks for each in _outermost(own, launched)]
        if not isinstance(statement, EndlessLoop):
            yield from inner
            continue
        long = [each for each in inner if not _is_short(each)]
        has_launches = any(isinstance(each, Handover) or _is_shared(each) for each in long)
        is_driver = has_launches or len({each.line for each in long}) > 1
        yield from inner if is_driver and not _is_shared(statement) else [statement]


def _is_shared(statement: StructuredStatement) -> bool:
    return isinstance(statement, For) and statement.work is not None


def _is_short(statement: StructuredStatement) -> bool:
    loops = (each for each in walk([statement]) if isinstance(each, EndlessLoop | Handover))
    return all(isinstance(x, For) and interval_of(x.trips)[1] <= _SHORT for x in loops)
