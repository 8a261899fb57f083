"""Software prefetching on a CPU. Its hardware follows a row, but is slow to start on another.

A loop that runs along the rows of an array fetches the same column of a later row. Only the
distance depends on how the rows are used.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import cgen
import pymbolic.primitives as p

from polyfuse.codegen.assignments import Code
from polyfuse.codegen.library import macros
from polyfuse.codegen.module import Module
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.vector.addresses import integer_address, memory_step
from polyfuse.ir import regions
from polyfuse.ir.expressions import (
    Expr,
    add,
    free_names,
    indices,
    is_integer,
    multiply,
    name_of,
    substitute,
    subtract,
    walk,
)
from polyfuse.ir.nest import Loop
from polyfuse.ir.statements import Statement
from polyfuse.target import LINE_BYTES

_ROWS_IN_CACHE = 16
_LONGEST_STRIP_BYTES = 2048
_STRIP_ROWS_AHEAD = 4
_PACKED_ROWS_AHEAD = 8
_MOST_STREAMS = 8


class _Read(NamedTuple):
    statement: Statement
    element: Expr


class Prefetcher:
    def __init__(self, module: Module, loop: Loop, scope: Scope) -> None:
        """`scope` is the one inside the loop."""
        self._module, self._nest, self._loop, self._scope = module, module.nest, loop, scope
        self._applies = module.target.kind == "cpu" and scope.mask is None
        self._statements = [node for node in loop.body if isinstance(node, Statement)]

    def for_vectors(self, *, is_short: bool = False, lines: int = 1) -> Code:
        """For the top of a vector loop's body: this many cache lines of each input."""
        streams: dict[str, list[_Read]] = {}
        for read in self._reads_along_rows() if self._applies else ():
            streams.setdefault(name_of(read.element), []).append(read)
        reduces = any(statement.accumulation for statement in self._statements)
        is_one_of_many = 1 < len(streams) <= _MOST_STREAMS and not reduces
        return self._for_bundle() + self._fetch(
            (
                element,
                add(ahead, line * LINE_BYTES // self._module.array(name).stored.itemsize),
            )
            for name, reads in streams.items()
            for element, ahead in (
                self._for_packing(reads) if is_short else self._for_stream(reads, is_one_of_many)
            )
            for line in range(lines)
        )

    def for_strip(self) -> Code:
        """For the top of `for j: for i (unr or vec): a[i, j] = ...`, which walks along many rows.

        Each step fetches for one row of the next strip, in turn, which reaches every line.
        """
        nest, loop, (strip, *others) = self._nest, self._loop, self._loop.body
        if self._scope.lanes and not nest.tags[loop.iname]:
            return self._for_bundle()
        if not self._applies or others or self._scope.lanes or not isinstance(strip, Loop):
            return []
        if nest.tags[strip.iname] not in ("unr", "vec") or nest.tags[loop.iname]:
            return []
        targets = [indices(statement.target) for statement in strip.statements]
        rows = nest.span(strip.iname)
        if not rows or not any(loop.iname in free_names(index[-1:]) for index in targets):
            return []
        turn, wanted = add(rows.stop, p.Remainder(p.Variable(loop.iname), len(rows))), {}
        for node in walk([(statement.value, statement.target) for statement in strip.statements]):
            row = indices(node)[:-1]
            if strip.iname in free_names(row) and name_of(node) not in nest.temporaries:
                first = substitute(node, {strip.iname: rows.start})
                if self._step(first) in (1, -1):
                    ahead = (*substitute(row, {strip.iname: turn}), indices(first)[-1])
                    wanted[name_of(node)] = p.Subscript(node.aggregate, ahead), 0
        return self._fetch(wanted.values())

    def _for_bundle(self) -> Code:
        """A sum over unrolled lines of packed integers fetches the same place in the next lines.

        It takes so long for each cache line that the hardware sees no stream.
        """
        nest, wanted = self._nest, {}
        for statement in self._loop.statements if self._applies else ():
            inner = statement.loops[statement.loops.index(self._loop.iname) + 1 :]
            if not statement.accumulation or any(nest.tags[iname] != "unr" for iname in inner):
                continue
            spans = {i: nest.span(i) or range(1) for i in inner}
            for node in _packed_reads(statement.value):
                lines = [i for i in inner if i in free_names(indices(node)[:-1])]
                for line in lines[-1:]:
                    for number in spans[line]:
                        place = {**dict.fromkeys(inner, 0), line: number + len(spans[line])}
                        ahead = substitute(node, place)
                        if self._step(ahead) is not None:
                            wanted[ahead] = ahead, 0
        return self._fetch(wanted.values())

    def _fetch(self, wanted: Iterable[tuple[Expr, Expr]]) -> Code:
        """Each is an element, and how far past it to fetch."""
        module, scope = self._module, replace(self._scope, lanes=None)
        addresses = [integer_address(module, element, scope, ahead) for element, ahead in wanted]
        if addresses:
            module.helpers.require(macros.CACHE_HINTS)
        return [cgen.Statement(f"pf_prefetch({address})") for address in addresses]

    def _step(self, element: Expr) -> Expr | None:
        return memory_step(self._module, element, self._loop.iname, self._scope)

    def _reads_along_rows(self) -> Iterator[_Read]:
        for statement in self._statements:
            for node in (node for node in walk(statement.value) if len(indices(node)) > 1):
                is_input = name_of(node) not in (*self._nest.written, *self._nest.temporaries)
                if is_input and free_names(indices(node)[-2]) and self._step(node) == 1:
                    yield _Read(statement, node)

    def _for_packing(self, reads: Sequence[_Read]) -> list[tuple[Expr, Expr]]:
        """A loop of a few vectors may copy a piece of each of many rows."""
        copies = (read for read in reads if self._fills_buffer(read, read.statement.loops[-3:-1]))
        return [self._rows_on(read.element, _PACKED_ROWS_AHEAD) for read in copies]

    def _for_stream(self, reads: Sequence[_Read], is_one_of_many: bool) -> list[tuple[Expr, Expr]]:
        rows = {_row_offset(read.element, reads[0].element): read.element for read in reads}
        if len(known := [row for row in rows if row is not None]) > 1:
            # A stencil finds all but its last row cached, which hides that one from the hardware.
            return [self._rows_on(rows[max(known)], 1)]
        for read in reversed(reads):
            if self._is_second_pass(read.element):
                # The row is cached, so memory is free to deliver a later one.
                return [self._rows_on(read.element, 2, if_short=True)]
            if self._is_narrow_strip(read):
                # Each run ends before the hardware has noticed it.
                return [self._rows_on(read.element, _STRIP_ROWS_AHEAD)]
            if self._fills_buffer(read, read.statement.loops[-2:-1]):
                # Other loops run before the next row is read, and the hardware stops.
                return [self._rows_on(read.element, 1)]
        return [self._rows_on(reads[-1].element, 1, if_short=True)] if is_one_of_many else []

    def _rows_on(self, element: Expr, count: int, *, if_short: bool = False) -> tuple[Expr, Expr]:
        """With `if_short`, the distance is 0 for rows that are too long to wait in the cache."""
        array = self._module.array(name_of(element))
        longest = self._module.target.cache_bytes // _ROWS_IN_CACHE // array.stored.itemsize
        stride = array.strides[-2]
        ahead = multiply(count, stride)
        return element, p.If(p.Comparison(stride, "<=", longest), ahead, 0) if if_short else ahead

    def _is_second_pass(self, element: Expr) -> bool:
        name, iname = name_of(element), self._loop.iname
        users = self._nest.users[name]
        if iname in users[0].loops or iname not in users[-1].loops:
            return False
        earlier = (n for n in walk(users[0].value) if indices(n) and name_of(n) == name)
        return any(indices(node)[:-1] == indices(element)[:-1] for node in earlier)

    def _is_narrow_strip(self, read: _Read) -> bool:
        size = self._module.array(name_of(read.element)).stored.itemsize
        span = regions.constant_range(read.statement.region, self._loop.iname)
        goes_down = free_names(indices(read.element)[-2]).intersection(read.statement.loops[-2:-1])
        return span is not None and len(span) * size <= _LONGEST_STRIP_BYTES and bool(goes_down)

    def _fills_buffer(self, read: _Read, loops: Iterable[str]) -> bool:
        """Whether it fills a temporary array from rows that one of these loops takes in turn."""
        nest, statement = self._nest, read.statement
        rows = free_names(indices(read.element)[-2]).intersection(loops)
        is_buffer = statement.writes in nest.temporaries and bool(indices(statement.target))
        return is_buffer and not statement.accumulation and any(not nest.tags[i] for i in rows)


def _packed_reads(value: Expr) -> Iterator[Expr]:
    """The elements from which bit fields are taken."""
    for node in walk(value):
        if isinstance(node, p.RightShift):
            yield from (x for x in walk(node.shiftee) if isinstance(x, p.Subscript))


def _row_offset(element: Expr, other: Expr) -> tuple[int, ...] | None:
    """How many planes and rows one element lies past another, if that is constant."""
    steps = tuple(map(subtract, indices(element)[:-1], indices(other)[:-1]))
    return steps if all(map(is_integer, steps)) else None
