"""A run of statements as native code, for the calls that pass its guards."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from polyfuse.imperative.ir.blocks import walk, written_in
from polyfuse.imperative.ir.buffers import Input, origins
from polyfuse.imperative.ir.expressions import Apply
from polyfuse.imperative.ir.expressions import walk as walk_expression
from polyfuse.imperative.ir.statements import (
    Accumulate,
    Check,
    KernelCall,
    KernelLaunch,
    StructuredStatement,
)
from polyfuse.imperative.launches import Launching, add_launches
from polyfuse.imperative.native.build import NativeCode
from polyfuse.imperative.nests import SourceNest, find_nests, line_flow
from polyfuse.imperative.passes import optimise
from polyfuse.imperative.python.draws import locks_of
from polyfuse.imperative.python.inputs import Leaf
from polyfuse.imperative.python.recording import SegmentRecording
from polyfuse.imperative.python.results import perform_appends
from polyfuse.program.observing import OBSERVER, WATCHING
from polyfuse.runtime.layouts import spans_meet
from polyfuse.tracing.operations import COSTLY

MISSED = object()
"""The call needs another variant. Nothing has been done."""
BACK_TO_PYTHON = object()
"""It has met an error before it changed anything, so Python can run it and raise its own."""


class Segment:
    def __init__(self, recording: SegmentRecording, launching: Launching) -> None:
        body, inputs, build = recording.body, recording.inputs, recording.build
        written = {x for each in written_in(body) for x in origins(each) if isinstance(x, Input)}
        self._generators, self._has_effects = list(inputs.generators), inputs.has_effects
        self._is_repeatable = not written and not self._generators
        apart = _note_overlaps(inputs.leaves, written, build.prover.may_guard)
        self._body, self._flow = body, line_flow(body)
        optimise(body, build, lambda block: add_launches(block, build, launching))
        self.kernels = [each.receiver for each in walk(body) if isinstance(each, KernelLaunch)]
        self._launched: set[StructuredStatement] = set()
        """The kernels that its latest run has launched."""
        self.is_exact = not build.rounds_otherwise and not any(
            map(_may_round_otherwise, walk(body))
        )
        """Whether its results are Python's, to the bit."""
        self._check = inputs.check()
        self.build = partial(
            NativeCode, body, inputs.leaves, build.prover.guards, apart, self._launch
        )
        code = self.build()
        self.run, self._endings, self.source = code.run, [None, *code.endings], code.source
        for leaf in inputs.leaves:
            leaf.example = None

    def __call__(self, function: Any, cells: Sequence[Any]) -> Any:
        """How it was left, and the value of a `return`."""
        if not (found := self._check(function, cells, None)):
            return MISSED
        if self._launched:
            self._launched = set()
        observer = WATCHING and OBSERVER.get()
        run = partial(observer.run_segment, self) if observer else self.run
        if self._generators:
            with locks_of([found[1][n] for n in self._generators]):
                values = run(found[0])
        else:
            values = run(found[0])
        if values is None:
            return MISSED
        log = values.pop() if type(values[-1]) is list else None
        ending: Any = self._endings[values.pop()]
        has_failed = type(ending) is Check
        may_run_again = has_failed and self._is_repeatable
        if may_run_again and (self._has_effects or not ending.failure.is_pythons):
            return BACK_TO_PYTHON
        if log:
            perform_appends(log, self._endings, found[1])
        if ending is None:
            # Ctrl-C, or the error of a kernel.
            raise values[0]
        if not has_failed:
            return ending.receiver.how, ending.receiver.finish(values, found[1], cells)
        error = ending.failure.make(*values)
        error.add_note(f"It was raised by the compiled code of {ending.line}.")
        raise error

    def _launch(self, values: list[Any]) -> bool:
        launch: Any = self._endings[values.pop()]
        observer, receiver = WATCHING and OBSERVER.get(), launch.receiver
        if has_run := observer.within(launch, receiver, values) if observer else receiver(values):
            self._launched.add(launch)
        return bool(has_run)

    def nests(self) -> list[SourceNest]:
        """As they were in its latest run."""
        return find_nests(self._body, self._flow, self._launched)


def _may_round_otherwise(statement: StructuredStatement) -> bool:
    if isinstance(statement, Accumulate) and statement.total.dtype.kind in "fc":
        return True
    operations = (x for x in walk_expression(*statement.expressions) if isinstance(x, Apply))
    return (
        isinstance(statement, KernelLaunch | KernelCall)
        or any(x.name in (*COSTLY, "multiply_add") or x.dtype.kind == "c" for x in operations)
        or bool(getattr(statement, "has_copies", False))
    )


def _note_overlaps(leaves: Sequence[Leaf], written: set[Input], may_guard: bool) -> list[Any]:
    """Returns the pairs of arrays that each call must find apart."""
    apart = []
    for a, b in itertools.combinations((leaf for leaf in leaves if leaf.buffer), 2):
        assert a.buffer and b.buffer
        if a.buffer in written or b.buffer in written:
            if may_guard and not spans_meet(a.example, b.example):
                apart.append((a, b))
            else:
                a.buffer.overlapping.add(b.buffer)
                b.buffer.overlapping.add(a.buffer)
    return apart
