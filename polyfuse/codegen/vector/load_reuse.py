"""Neighbours along a `vec` loop, such as `a[i-1]`, `a[i]` and `a[i+1]`, from one load.

Most of their own loads would cross a cache line, and that bounds a stencil whose data is cached.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import cgen
import pymbolic.primitives as p

from polyfuse.codegen.assignments import Code
from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import text, word
from polyfuse.codegen.scope import Lanes, Scope
from polyfuse.codegen.values import Value
from polyfuse.codegen.vector.addresses import memory_step, movable_reads
from polyfuse.ir.expressions import Expr, add, element, indices, linear_form, name_of, walk
from polyfuse.ir.nest import Loop
from polyfuse.ir.statements import Statement

COPIES = 4
"""Vectors in an iteration. With fewer, moving the windows along costs what the loads did."""
_FEWEST_READS = 3
_MOST_WINDOWS = 3
_MOST_NODES = 200


class LoadReuse:
    """For each set of neighbours, a vector from the first of them on, and the vector after that."""

    def __init__(self, module: Module, loop: Loop, scope: Scope, width: int) -> None:
        """`scope` is the one inside the loop."""
        self._module, self._loop, self._scope, self._width = module, loop, scope, width
        rows: dict[object, dict[Expr, int]] = {}
        for read in self._reads() if self._is_bound_by_loads() else ():
            *row, column = indices(read)
            if form := linear_form(column):
                terms = frozenset(term for term in form.items() if term[0])
                rows.setdefault((name_of(read), *row, terms), {})[read] = form.get("", 0)
        self._windows = [
            {read: offset - min(reads.values()) for read, offset in reads.items()}
            for reads in rows.values()
            if len(set(reads.values())) >= _FEWEST_READS
            and max(reads.values()) - min(reads.values()) <= width
        ][:_MOST_WINDOWS]

    def __bool__(self) -> bool:
        return bool(self._windows)

    def _is_bound_by_loads(self) -> bool:
        nodes = list(walk([statement.value for statement in self._loop.statements]))
        return (
            self._module.target.kind == "cpu"
            and all(isinstance(node, Statement) for node in self._loop.body)
            and len(nodes) <= _MOST_NODES
            and not any(isinstance(node, p.Call | p.Quotient) for node in nodes)
        )

    def _reads(self) -> Iterator[Expr]:
        """Those that may be loaded ahead of their iteration."""
        module, loop, scope = self._module, self._loop, self._scope
        for statement in loop.statements:
            for read, array in movable_reads(module, statement, loop, scope):
                if (
                    array.space == "global"
                    and array.dtype.itemsize * self._width <= module.target.vector_bytes
                    and array.strides[-1] == 1
                    and memory_step(module, read, loop.iname, scope) == 1
                ):
                    yield read

    def opened(self, at_first: Scope) -> Code:
        """The first vectors. `at_first` has the iname at the iteration that comes next."""
        return [
            cgen.Assign(f"{self._type(window)} {here}", self._load(window, at_first, 0))
            for window, here, _ in self._named()
        ]

    def around(self, body: Code) -> Code:
        """An iteration. It loads the elements of the next one, which must be in the loop too."""
        return [
            *(
                cgen.Assign(
                    f"const {self._type(window)} {ahead}",
                    self._load(window, self._scope, self._width),
                )
                for window, _, ahead in self._named()
            ),
            *body,
            *(cgen.Assign(here, ahead) for _, here, ahead in self._named()),
        ]

    def values(self) -> dict[Expr, Value]:
        """What each read is inside `around`."""
        found, width = {}, self._width
        for window, here, ahead in self._named():
            lanes = [
                word(self._module.renderer.lane(name, n))
                for name in (here, ahead)
                for n in range(width)
            ]
            for read, offset in window.items():
                array = self._module.array(name_of(read))
                code = self._module.renderer.vector(
                    lanes[offset : offset + width], array.dtype, width
                )
                found[read] = Value(code if offset else word(here), array.type, array.dtype, width)
        return found

    def _named(self) -> Iterator[tuple[dict[Expr, int], str, str]]:
        own = self._module.names.own
        for number, window in enumerate(self._windows):
            yield window, own(f"window{number}"), own(f"window{number}_ahead")

    def _type(self, window: dict[Expr, int]) -> str:
        return self._module.renderer.type_name(
            self._module.array(name_of(next(iter(window)))).dtype, self._width
        )

    def _load(self, window: dict[Expr, int], scope: Scope, ahead: int) -> str:
        first, iname = min(window, key=window.__getitem__), self._loop.iname
        *row, column = indices(first)
        lanes = Lanes(iname, self._width, frozenset(), {iname})
        writer = ExpressionWriter(self._module, replace(scope, lanes=lanes))
        return text(writer(element(name_of(first), [*row, add(column, ahead)])).code)
