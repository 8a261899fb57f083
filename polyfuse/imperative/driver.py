"""Running a function as segments, with Python for the statements between them.

At each statement, the longest run that compiles for the variables' present types becomes a segment.
A loop or a branch that doesn't compile whole is driven from here, so its body can have segments.
"""

from __future__ import annotations

import ast
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from polyfuse.errors import TraceError
from polyfuse.imperative.ir.blocks import contains, walk
from polyfuse.imperative.ir.expressions import example_of, value_of
from polyfuse.imperative.ir.statements import ArrayStore, EndlessLoop, Line
from polyfuse.imperative.launches import Launching
from polyfuse.imperative.pace import BriefItems, Pace
from polyfuse.imperative.passes.work import work_of
from polyfuse.imperative.python.names import captured_in, live_at_head, live_before, own_nodes
from polyfuse.imperative.python.recording import Request, SegmentRecording, record
from polyfuse.imperative.python.source import Definition, definition_of
from polyfuse.imperative.python.statement_code import StatementCode, body_of, why_inseparable
from polyfuse.imperative.segments import BACK_TO_PYTHON, MISSED, Segment
from polyfuse.program.observing import OBSERVER, WATCHING
from polyfuse.runtime.variants import building
from polyfuse.tracing.state import bytecode, pytrees
from polyfuse.tracing.state.changes import Recompilations, StateSnapshot, snapshot
from polyfuse.tracing.state.guards import History
from polyfuse.tracing.state.purity import Purity, purity_of

MOST_GUARDED_VARIANTS = 4
"""After so many for the same types, one is compiled that assumes nothing of the sizes."""
MOST_VARIANTS = 32
_LEAST_WORK = 50_000
"""Statements without a loop that take fewer operations are as fast in NumPy."""
_LEAST_LOOP_WORK = 50
_LEAST_ELEMENTS = 4096
_TRIAL_ITERATIONS = 4

Cells = tuple[types.CellType, ...]
Exit = tuple[str, Any] | None
"""How a statement left its block, and the value of a `return`."""


@dataclass(eq=False)
class Remark:
    """What became of some statements: a segment, or the reason why Python runs them."""

    first: Line
    last: int
    outcome: Segment | str
    lines: range
    """Those of the whole statements. A reason may name a line inside them, or in a helper."""
    file: str


@dataclass
class Drivers:
    """Those of a jitted function and of its helpers, with all that they share."""

    launching: Launching
    is_strict: bool
    recompilations: Recompilations = field(default_factory=Recompilations)
    history: History = field(default_factory=History)
    notes: dict[Remark, None] = field(default_factory=dict)
    """Of the latest call."""
    declined: set[ast.AST] = field(default_factory=set)
    """The statements that were reached, and did not become a segment."""
    compilations: int = 0
    segments_run: int = 0
    inexact_run: int = 0
    """Of those, the ones that may round otherwise than Python."""
    _by_code: dict[types.CodeType, Driver | str] = field(default_factory=dict)

    def of(self, function: Any) -> Driver | str:
        """Or else why it can't be taken apart."""
        if type(function) is not types.FunctionType:
            return "it is not a Python function"
        if function.__code__ not in self._by_code:
            if (definition := definition_of(function)) is None:
                return "its source can't be found, or has changed"
            found = why_inseparable(definition) or Driver(function.__code__, definition, self)
            self._by_code[function.__code__] = found
        return self._by_code[function.__code__]

    def callee(self, function: Any) -> Any:
        """What a statement that Python runs should call. A helper with loops is driven too."""
        kind = type(function)
        if kind is types.MethodType:
            own = self.callee(function.__func__)
            return function if own is function.__func__ else partial(own, function.__self__)
        if kind is not types.FunctionType or not bytecode.has_open_loop(function.__code__):
            return function
        if function.__code__ not in self._by_code:
            found = self.of(function) if purity_of(function) is Purity.USER else "it is a library's"
            self._by_code[function.__code__] = found
        driver = self._by_code[function.__code__]
        return function if isinstance(driver, str) else partial(driver.call_as_helper, function)


class _Step(NamedTuple):
    """It runs the statements before `stop`, or returns `MISSED`."""

    run: Callable[[Any, Cells], Any]
    stop: int
    note: Remark
    signature: Any = None
    """Of a segment: its guards on types."""
    unguarded: Callable[[Any, Cells], Any] | None = None
    """Of statements that Python runs."""


class Driver:
    """It serves all functions that have one code object."""

    def __init__(self, code: types.CodeType, definition: Definition, shared: Drivers) -> None:
        self.code, self.shared = code, shared
        self.statements = StatementCode(code, definition, shared.callee)
        body = body_of(definition)
        self.always_live = captured_in(*body) | set(code.co_freevars)
        self._body, self._pace = _Block(self, body, set(), set()), Pace()

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        left = self._body.run(function, self.statements.cells(function, args, kwargs))
        return left and left[1]

    def call_as_helper(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        pace, began = self._pace, perf_counter()
        if pace.prefers_python:
            result = function(*args, **kwargs)
            pace.note_python(began)
            return result
        before = self.shared.inexact_run
        result = self.call(function, *args, **kwargs)
        pace.note(began, is_exact=self.shared.inexact_run == before)
        return result

    def repeater(self) -> tuple[Callable[..., Any], Callable[[Any], Any]] | None:
        """If the latest call was one segment: what prepares another, and what makes it."""
        notes = list(self.shared.notes)
        step = next((each for each in self._body.first_steps if [each.note] == notes), None)
        if step is None or step.stop < len(self._body.nodes) or not step.signature:
            return None
        segment, cells = step.run, self.statements.cells

        def call(found: Any) -> Any:
            left = segment(*found)
            return left[1] if type(left) is tuple else NotImplemented

        return (lambda function, args, kwargs: (function, cells(function, args, kwargs))), call

    def record(self, function: Any, args: Any, kwargs: Any, **options: bool) -> SegmentRecording:
        """The whole function, for these arguments."""
        cells = self.statements.cells(function, args, kwargs)
        with building:
            return self._body.record(function, cells, 0, len(self._body.nodes), **options)


def _python(code: types.CodeType) -> Callable[..., Any]:
    def run(function: Any, cells: Cells, *args: Any) -> Any:
        return types.FunctionType(code, function.__globals__, None, None, cells)(*args)

    return run


class _Block:
    def __init__(
        self, driver: Driver, nodes: Sequence[ast.stmt], after: set[str], leaving: set[str]
    ) -> None:
        self._driver, self.nodes, self._after, self._leaving = driver, nodes, after, leaving
        self._steps: list[list[_Step]] = [[] for _ in nodes]
        self._python: dict[tuple[int, int], Callable[..., Any]] = {}
        self._compiled_for: dict[int, StateSnapshot] = {}
        self._shared = driver.shared

    @property
    def first_steps(self) -> list[_Step]:
        return self._steps[0]

    def run(self, function: Any, cells: Cells) -> Exit:
        position, end, observer = 0, len(self.nodes), WATCHING and OBSERVER.get()
        while position < end:
            step = None
            try:
                for step in self._steps[position]:
                    run = partial(observer.within, step.note, step.run) if observer else step.run
                    if (left := run(function, cells)) is not MISSED:
                        break
                else:
                    step = None
                    step = self._add_step(function, cells, position)
                    left = step.run(function, cells)
            finally:
                if step:
                    self._shared.notes[step.note] = None
                    if step.signature is not None:
                        self._shared.segments_run += 1
                        self._shared.inexact_run += not step.run.is_exact  # type: ignore[attr-defined]
            # A new step misses only if another thread has changed what its guards read.
            if left is BACK_TO_PYTHON or left is MISSED:
                left = self._plain(position, step.stop)(function, cells)
            if left and left[0]:
                return left
            position = step.stop
        return None

    def _add_step(self, function: Any, cells: Cells, start: int) -> _Step:
        steps, stop = self._steps[start], len(self.nodes)
        with building:
            if len(steps) < MOST_VARIANTS or self._driver.shared.is_strict:
                step = self._decide(function, cells, start)
                is_hopeless = not any(each.signature for each in (step, *steps))
                if is_hopeless and len(steps) >= MOST_GUARDED_VARIANTS:
                    # Going through the guards would take longer than the statements do.
                    step, steps = step._replace(run=step.unguarded or step.run), []
                self._steps[start] = [step, *steps][:MOST_VARIANTS]
            else:
                reason = f"it has met more than {MOST_VARIANTS} kinds of values"
                step = _Step(self._plain(start, stop), stop, self._note(start, stop, reason))
                self._steps[start] = [*steps, step]
        return step

    def _live(self, position: int) -> set[str]:
        return live_before(self.nodes[position:], self._after, self._leaving)

    def record(
        self, function: Any, cells: Cells, start: int, stop: int, **options: bool
    ) -> SegmentRecording:
        driver, always = self._driver, self._driver.always_live
        live = {None: self._live(stop) | always, "return": always}
        live |= dict.fromkeys(["break", "continue"], self._leaving | always)
        names, nodes, history = (
            driver.statements.names,
            self.nodes[start:stop],
            driver.shared.history,
        )
        return record(Request(function, names, cells, nodes, live, history, **options))

    def _note(self, start: int, stop: int, outcome: Segment | str) -> Remark:
        file, first = self._driver.code.co_filename, self.nodes[start].lineno
        last = self.nodes[stop - 1].end_lineno or 0
        return Remark(Line(file, first), last, outcome, range(first, last + 1), file)

    def _decide(self, function: Any, cells: Cells, start: int) -> _Step:
        stop, shared = len(self.nodes), self._driver.shared
        while (recording := self.record(function, cells, start, stop)).failure:
            if shared.is_strict:
                raise refusal(recording, "Without strict=True, it is left to Python.")
            if not recording.position:
                return self._left_to_python(recording, start)
            stop = start + recording.position
        signature = recording.inputs.signature
        if sum(step.signature == signature for step in self._steps[start]) >= MOST_GUARDED_VARIANTS:
            general = self.record(function, cells, start, stop, may_guard=False)
            recording = recording if general.failure else general
        is_whole = self is self._driver._body and (start, stop) == (0, len(self.nodes))
        if not is_whole and (reason := _why_not_worth_it(recording)):
            note = self._note(start, stop, reason)
            shared.declined.update(own_nodes(*self.nodes[start:stop]))
            return _in_python(recording, self._plain(start, stop), stop, note)
        segment = Segment(recording, shared.launching)
        shared.compilations += 1
        self._note_compilation(start, recording, function, cells)
        return _Step(segment, stop, self._note(start, stop, segment), signature)

    def _note_compilation(
        self, start: int, recording: SegmentRecording, function: Any, cells: Any
    ) -> None:
        inputs, before = recording.inputs, self._compiled_for.get(start)
        found, leaves = inputs.check()(function, cells, None), (x.register for x in inputs.leaves)
        now = self._compiled_for[start] = snapshot(
            inputs.registers, (found and found[1]) or (), leaves
        )
        if before is not None:
            what = f"Compiled again from line {self.nodes[start].lineno}"
            self._shared.recompilations.note(what, before, now)

    def _plain(self, start: int, stop: int) -> Callable[..., Any]:
        if (start, stop) not in self._python:
            code = self._driver.statements.of_statements(self.nodes[start:stop])
            self._python[start, stop] = _python(code)
        return self._python[start, stop]

    def _left_to_python(self, recording: SegmentRecording, start: int) -> _Step:
        node, failure, run = self.nodes[start], recording.failure, self._plain(start, start + 1)
        assert failure is not None and failure.line is not None
        if isinstance(node, ast.If | ast.For | ast.While):
            run = _Compound(self._driver, node, self._live(start + 1), self._leaving, run).run
        note = self._note(start, start + 1, str(failure))
        note.first, note.last = failure.line, failure.line.number
        return _in_python(recording, run, start + 1, note)


def refusal(recording: SegmentRecording, remedy: str) -> TraceError:
    failure = recording.failure
    assert failure is not None
    error = TraceError(f"{failure.line}: this can't be compiled, because {failure}. {remedy}")
    error.__cause__ = failure.__cause__
    return error


def _in_python(
    recording: SegmentRecording, run: Callable[..., Any], stop: int, note: Remark
) -> _Step:
    """Other types, or much larger arrays, get a new decision."""
    recording.inputs.limit_sizes()
    check = recording.inputs.check()

    def guarded(function: Any, cells: Cells) -> Any:
        return run(function, cells) if check(function, cells, None) else MISSED

    return _Step(guarded, stop, note, None, run)


def _why_not_worth_it(recording: SegmentRecording) -> str | None:
    if contains(recording.body, EndlessLoop):
        fixed = [value_of(work_of(each)) for each in recording.body]
        is_open = None in fixed or any(type(each) is EndlessLoop for each in walk(recording.body))
        return None if is_open or sum(fixed) >= _LEAST_LOOP_WORK else "it has too little work"
    works = [example_of(work_of(each)) for each in recording.body]
    if None not in works and sum(works) < _LEAST_WORK:
        return "it has too little work"
    operations = sum(isinstance(each, ArrayStore) for each in walk(recording.body))
    return None if operations > 1 else "there is nothing to fuse"


class _Compound:
    """A loop or a branch whose head Python evaluates."""

    def __init__(
        self,
        driver: Driver,
        node: ast.If | ast.For | ast.While,
        after: set[str],
        leaving: set[str],
        plain: Callable[..., Any],
    ) -> None:
        self._node, self._plain, self._shared, code = node, plain, driver.shared, driver.statements
        self._pace = Pace()
        inner = list(own_nodes(*node.body, *node.orelse))
        self._has_loops = _has_loops(inner)
        self._has_given_up = False
        conditional = own_nodes(*(x for x in inner if isinstance(x, ast.If)))
        self._later_loops = {x for x in conditional if _has_loops([x])}
        """They may have their turn only later."""
        driver.shared.declined.add(node)
        self._head = _python(
            code.of_expression(node.iter if isinstance(node, ast.For) else node.test)
        )
        self._otherwise = _Block(driver, node.orelse, after, leaving)
        if not isinstance(node, ast.If):
            after = leaving = live_at_head(node, after, leaving)
        self._body = _Block(driver, node.body, after, leaving)
        if isinstance(node, ast.For):
            self._assign = _python(code.of_target(node.target))
            self._rest = _python(code.of_loop_over_argument(node))

    def run(self, function: Any, cells: Cells) -> Exit:
        if self._has_given_up or not (self._has_loops or any(map(_has_a_large_array, cells))):
            # Going through its statements one by one would cost more than a segment could save.
            return self._plain(function, cells)
        node, head = self._node, partial(self._head, function, cells)
        if isinstance(node, ast.If):
            return (self._body if head() else self._otherwise).run(function, cells)
        is_for, before = isinstance(node, ast.For), self._shared.segments_run
        items = iter(head()) if is_for else iter(lambda: bool(head()), False)
        for count, item in enumerate(items, 1):
            began, inexact = perf_counter(), self._shared.inexact_run
            if is_for:
                self._assign(function, cells, item)
            if (left := self._body.run(function, cells)) and left[0] != "continue":
                return left if left[0] == "return" else None
            is_in_vain = count >= _TRIAL_ITERATIONS and self._shared.segments_run == before
            if is_in_vain and self._later_loops <= self._shared.declined:
                self._has_given_up = True
                return (
                    self._rest(function, cells, items) if is_for else self._plain(function, cells)
                )
            self._pace.note(began, is_exact=self._shared.inexact_run == inexact)
            if is_for and self._pace.prefers_python and not node.orelse:
                brief = BriefItems(items, self._pace)
                left = self._rest(function, cells, iter(brief))
                if brief.was_left:
                    return left
        return self._otherwise.run(function, cells)


def _has_loops(nodes: Iterable[ast.AST]) -> bool:
    return any(isinstance(each, ast.For | ast.While) for each in nodes)


def _has_a_large_array(cell: types.CellType) -> bool:
    value = pytrees.read_slot(cell, pytrees.CELL)
    return isinstance(value, np.ndarray) and value.size >= _LEAST_ELEMENTS
