"""What a CPU's vector loop tells the caches: stores that bypass them, and the row to fetch next."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import cgen
import pymbolic.primitives as p

from polyfuse.codegen.assignments import Code
from polyfuse.codegen.expressions import Lowering
from polyfuse.codegen.library import macros
from polyfuse.codegen.printer import term, text
from polyfuse.codegen.scope import Lanes, Scope
from polyfuse.codegen.unit import Program
from polyfuse.ir import regions
from polyfuse.ir.expressions import (
    Expr,
    add,
    free_names,
    indices,
    is_integer,
    multiply,
    name_of,
    subtract,
    walk,
)
from polyfuse.ir.nest import Loop
from polyfuse.ir.statements import Statement

_SHARE_OF_CACHE = 3
"""An output that needs a third of the shared cache, beside its inputs, would not stay in it."""
_ROWS_IN_CACHE = 16
_LONGEST_STRIP_BYTES = 2048
_ROWS_AHEAD = 4
_MOST_ROWS_FETCHED = 8
_PACKED_ROWS_AHEAD = 8


class CacheHints:
    def __init__(self, program: Program, loop: Loop, scope: Scope) -> None:
        """`scope` is the one inside the loop."""
        self._program, self._loop, self._scope = program, loop, scope
        self._lanes = Lanes(loop.iname, 2, frozenset(), {loop.iname})
        applies = program.target.kind == "cpu" and scope.mask is None
        self._statements = [node for node in loop.body if isinstance(node, Statement) and applies]

    def streamable(self, element_bytes: int) -> list[Statement]:
        """The stores that fill whole lines of an output that nothing reads.

        An ordinary store would first fetch each line, only to overwrite it.
        """
        nest = self._program.nest
        if self._program.signature.rehearsal or element_bytes < 4:
            return []
        return [
            statement
            for statement in self._statements
            if statement.writes in nest.outputs
            and not any(statement.writes in user.reads for user in nest.users[statement.writes])
            and self._program.array(statement.writes).stored.itemsize == element_bytes
            and self.runs_along_memory(statement.target)
            and not statement.guards
            and self._scope.context.is_subset(statement.region)
            and not Lowering(self._program, self._scope, statement).checked_axes(statement.target)
        ]

    def is_large(self, statement: Statement) -> str:
        array = self._program.array(name_of(statement.target))
        least = self._program.target.shared_cache_bytes // _SHARE_OF_CACHE // array.stored.itemsize
        elements = Lowering(self._program, self._scope).index(multiply(*array.shape))
        return f"{term(elements.code)} >= {least}"

    def pointer(self, reference: Expr, scope: Scope, ahead: Expr = 0) -> str:
        """The first lane's address as an integer."""
        array = self._program.array(name_of(reference))
        flat = add(*map(multiply, indices(reference), array.strides), ahead)
        return (
            f"(ulong)({array.c_name} + ({text(Lowering(self._program, scope).index(flat).code)}))"
        )

    def prefetches(self) -> Code:
        reads = list(self._rows_of_inputs())
        wanted = {
            name_of(read): (read, ahead)
            for statement, read in reads
            if (ahead := self._ahead(statement, read)) is not None
        }
        wanted = self._side_by_side(reads) | wanted | self._rows_below([read for _, read in reads])
        return self._fetched(wanted.values())

    def packing_prefetches(self) -> Code:
        """For a loop of a few vectors that copies a piece of each of many rows into a temporary."""
        wanted = []
        for statement, read in self._rows_of_inputs():
            if self._buffers_rows(statement, read, statement.loops[-3:-1]):
                stride = self._program.array(name_of(read)).strides[-2]
                wanted.append((read, multiply(_PACKED_ROWS_AHEAD, stride)))
        return self._fetched(wanted)

    def _fetched(self, wanted: Iterable[tuple[Expr, Expr]]) -> Code:
        code: Code = []
        for reference, ahead in wanted:
            self._program.helpers.require(macros.CACHE_HINTS)
            code.append(
                cgen.Statement(f"pf_prefetch({self.pointer(reference, self._scope, ahead)})")
            )
        return code

    def _rows_of_inputs(self) -> Iterator[tuple[Statement, Expr]]:
        nest = self._program.nest
        for statement in self._statements:
            for read in (node for node in walk(statement.value) if len(indices(node)) > 1):
                is_input = name_of(read) not in (*nest.written, *nest.temporaries)
                if is_input and free_names(indices(read)[-2]) and self.runs_along_memory(read):
                    yield statement, read

    def _ahead(self, statement: Statement, read: Expr) -> Expr | None:
        found = (
            self._next_row(read),
            self._further_down(statement, read),
            self._next_to_buffer(statement, read),
        )
        return next((ahead for ahead in found if ahead is not None), None)

    def _side_by_side(self, reads: list[tuple[Statement, Expr]]) -> dict[str, tuple[Expr, Expr]]:
        """The hardware is slow to pick up several rows at once, above all the parts of a split."""
        reduces = any(statement.accumulation for statement in self._statements)
        rows = {name_of(read): (read, self._rows_on(read, 1)) for _, read in reads}
        return rows if 1 < len(rows) <= _MOST_ROWS_FETCHED and not reduces else {}

    def _rows_below(self, reads: list[Expr]) -> dict[str, tuple[Expr, Expr]]:
        """A stencil finds all but its last row cached, which hides that one from the hardware."""
        wanted = {}
        for name in dict.fromkeys(map(name_of, reads)):
            own = [read for read in reads if name_of(read) == name]
            rows = {_distance(read, own[0]): read for read in own}
            if len(known := [row for row in rows if row is not None]) > 1:
                wanted[name] = (rows[max(known)], self._program.array(name).strides[-2])
        return wanted

    def _next_row(self, read: Expr) -> Expr | None:
        """A second pass over a row finds it cached, so memory is free to deliver a later one."""
        name, iname = name_of(read), self._loop.iname
        users = self._program.nest.users[name]
        if iname in users[0].loops or iname not in users[-1].loops:
            return None
        earlier = (n for n in walk(users[0].value) if indices(n) and name_of(n) == name)
        if not any(indices(node)[:-1] == indices(read)[:-1] for node in earlier):
            return None
        return self._rows_on(read, 2)

    def _rows_on(self, read: Expr, count: int) -> Expr:
        """The distance to a later row, or 0 if rows are too long to wait in the cache."""
        array = self._program.array(name_of(read))
        longest = self._program.target.cache_bytes // _ROWS_IN_CACHE // array.stored.itemsize
        stride = array.strides[-2]
        return p.If(p.Comparison(stride, "<=", longest), multiply(count, stride), 0)

    def _further_down(self, statement: Statement, read: Expr) -> Expr | None:
        """A strip of columns has runs that end before the hardware has noticed them."""
        array = self._program.array(name_of(read))
        span = regions.constant_range(statement.region, self._loop.iname)
        is_strip = span is not None and len(span) * array.stored.itemsize <= _LONGEST_STRIP_BYTES
        if is_strip and not free_names(indices(read)[-2]).isdisjoint(statement.loops[-2:-1]):
            return multiply(_ROWS_AHEAD, array.strides[-2])
        return None

    def _next_to_buffer(self, statement: Statement, read: Expr) -> Expr | None:
        """Other loops work on a buffered row before the next is read, and the hardware stops."""
        if self._buffers_rows(statement, read, statement.loops[-2:-1]):
            return self._program.array(name_of(read)).strides[-2]
        return None

    def _buffers_rows(self, statement: Statement, read: Expr, loops: Iterable[str]) -> bool:
        """Whether it fills a temporary array from rows that one of these loops takes in turn."""
        nest = self._program.nest
        rows = free_names(indices(read)[-2]).intersection(loops)
        is_buffer = statement.writes in nest.temporaries and bool(indices(statement.target))
        return is_buffer and not statement.accumulation and any(not nest.tags[i] for i in rows)

    def runs_along_memory(self, reference: Expr, *, either_way: bool = False) -> bool:
        """Whether its stride is 1, and its address needs only the counters and the sizes."""
        array, index = self._program.array(name_of(reference)), indices(reference)
        if not isinstance(reference, p.Subscript) or len(index) != len(array.shape):
            return False
        is_plain = free_names(index) <= self._scope.values.keys() and None not in array.shape
        steps = (1, -1) if either_way else (1,)
        return is_plain and self._lanes.step(add(*map(multiply, index, array.strides))) in steps


def _distance(read: Expr, other: Expr) -> tuple[int, ...] | None:
    """How many planes and rows one element lies past another, if that is constant."""
    steps = tuple(map(subtract, indices(read)[:-1], indices(other)[:-1]))
    return steps if all(map(is_integer, steps)) else None
