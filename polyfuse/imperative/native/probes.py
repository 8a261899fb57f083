"""A segment's source with a clock around each nest, or with counters at every statement."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polyfuse.imperative.ir.blocks import allocated_in, contains, walk
from polyfuse.imperative.ir.buffers import Buffer
from polyfuse.imperative.ir.expressions import Apply, Load
from polyfuse.imperative.ir.expressions import walk as walk_expression
from polyfuse.imperative.ir.statements import (
    Accumulate,
    ArrayStore,
    Assignment,
    Block,
    EndlessLoop,
    StructuredStatement,
)
from polyfuse.imperative.native.expressions import Printer, type_name
from polyfuse.imperative.native.source import SegmentSource
from polyfuse.imperative.nests import SourceNest

_FREE = frozenset(["cast", "where", "negative", "positive", "real", "imag", "conjugate"])


class TimedSource(SegmentSource):
    def __init__(self, nests: Sequence[SourceNest], body: Block, parameters: Any) -> None:
        self._count = len(nests)
        self._rows = {
            statement: row
            for row, nest in enumerate(nests, 1)
            for statement in nest.loops
            if contains([statement], EndlessLoop)
        }
        self._spans: dict[tuple[Buffer, bool], int] = {}
        super().__init__(body, parameters)

    @property
    def text(self) -> str:
        sizes = f"enum {{ PF_NESTS = {self._count}, PF_SPANS = {len(self._spans)} }};\n"
        return sizes + Path(__file__).with_name("probes.h").read_text() + super().text

    def _block(self, block: Block) -> str:
        texts, entered = [], set()
        for statement in block:
            text, row = self._statement(statement), self._rows.get(statement)
            # The loops of one nest that follow each other are one run of it.
            runs = int(row not in entered)
            texts.append(f"pf_enter({row}, {runs});\n{text}\npf_enter(0, 0);" if row else text)
            entered.add(row)
        return "\n".join(texts)

    def _statement(self, statement: StructuredStatement) -> str:
        return super()._block([statement])


class CountingSource(TimedSource):
    """It must run on one thread. An array that a nest allocates is no traffic."""

    def __init__(self, nests: Sequence[SourceNest], body: Block, parameters: Any) -> None:
        self._private = allocated_in(x for nest in nests for x in walk(nest.loops))
        super().__init__(nests, body, parameters)

    @property
    def text(self) -> str:
        # The counters make every iteration depend on the one before.
        return super().text.replace("vectorize(assume_safety)", "vectorize(disable)")

    def _statement(self, statement: StructuredStatement) -> str:
        if type(self.print) is Printer:
            self.print = _TouchingPrinter(self)
        text, flops = super()._statement(statement), operations_of(statement).total()
        return f"pf_rows[pf_row].flops += {flops};\n{text}" if flops else text

    def _ArrayStore(self, store: ArrayStore) -> str:
        target = self.touched(store.element, Printer.element(self.print, store.element), True)
        return f"{target} = {self.print(store.value)};"

    def touched(self, load: Load, element: str, is_write: bool) -> str:
        if load.buffer.root in self._private:
            return element
        span = self._spans.setdefault((load.buffer.root, is_write), len(self._spans))
        return f"(*({type_name(load.dtype)} *)pf_touch({span}, &{element}, {load.dtype.itemsize}))"


class _TouchingPrinter(Printer):
    def __init__(self, source: CountingSource) -> None:
        super().__init__()
        self._source = source

    def element(self, load: Load) -> str:
        return self._source.touched(load, super().element(load), False)


def operations_of(statement: StructuredStatement) -> Counter[Any]:
    """Those of one run, by their real type, and counted as `analysis/counts.py` does."""
    if not isinstance(statement, Assignment):
        return Counter()
    nodes = walk_expression(*statement.expressions)
    operations = [(x.name, x.dtype) for x in nodes if isinstance(x, Apply) and x.name not in _FREE]
    if isinstance(statement, Accumulate):
        operations.append((statement.name, statement.total.dtype))
    found: Counter[Any] = Counter()
    for name, dtype in operations:
        if dtype.kind in "fc":
            weight = 1 if dtype.kind == "f" else 6 if name == "multiply" else 2
            found[np.promote_types(np.finfo(dtype).dtype, np.float32)] += weight
    return found


def take_rows(library: ctypes.CDLL, count: int) -> Any:
    """Each nest's seconds, runs, operations and bytes since the last time."""
    library.pf_enter(0, 0)
    rows = np.ctypeslib.as_array(((ctypes.c_double * 4) * (count + 1)).in_dll(library, "pf_rows"))
    found, rows[...] = rows[1:].copy(), 0
    return found
