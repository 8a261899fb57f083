"""Interpreting a run of statements until its hints settle."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, NamedTuple

from polyfuse.errors import first_line
from polyfuse.imperative import ops  # noqa: F401 (it adds handlers)
from polyfuse.imperative.ir.facts import Prover
from polyfuse.imperative.ir.statements import Exit
from polyfuse.imperative.passes.dead_code import remove_dead_code
from polyfuse.imperative.passes.inlining import require_unshared
from polyfuse.imperative.python.control import SymbolicInterpreter
from polyfuse.imperative.python.evaluation import Unreachable
from polyfuse.imperative.python.inputs import GuardedObject, Inputs
from polyfuse.imperative.python.joins import Conflict, Restart
from polyfuse.imperative.python.names import bound_in
from polyfuse.imperative.python.results import SegmentExit, SegmentTemplates, list_item
from polyfuse.imperative.values.builder import ACTIVE, Builder, Unsupported
from polyfuse.tracing.state.guards import History

_MOST_RESTARTS = 200


class Request(NamedTuple):
    function: Any
    names: Sequence[str]
    """Its variables, in the order of `cells`."""
    cells: Sequence[Any]
    statements: Sequence[ast.stmt]
    live: dict[str | None, set[str]]
    """The names that Python may still read, for each way of leaving."""
    history: History
    may_guard: bool = True
    is_for_kernel: bool = False
    looks_for_loops: bool = False
    """Then the first long loop raises `LongLoop`."""


class LongLoop(BaseException):
    pass


class SegmentRecording(SymbolicInterpreter):
    """If `failure` is set, it stopped at the statement with the number `position`."""

    def __init__(self, request: Request, hints: dict[Any, Any]) -> None:
        build = Builder(
            Prover(request.may_guard), lambda f, *args: self.call_definition(f, args, {})
        )
        build.is_for_kernel = request.is_for_kernel
        inputs = Inputs(build, request.cells, request.function, request.history)
        super().__init__(build, inputs, request.names, hints)
        self._request, self.body = request, build.block
        self.position, self.has_long_loops = 0, False
        self.returned: Any = None
        self.failure: Unsupported | None = None

    def run(self) -> None:
        token = ACTIVE.set(self.build)
        try:
            self._run_statements()
            self.position = 0
            require_unshared(self.body, self.build.maybe_views)
            remove_dead_code(self.body)
        except Conflict as conflict:
            if isinstance(outcome := self.resolve(conflict), Restart):
                raise outcome from None
            self._fail(conflict)
        except Unsupported as failure:
            self._fail(failure)
        except Exception as error:
            # If it is the user's fault, Python will raise it again.
            self._fail(
                Unsupported(f"compiling it raised {type(error).__name__}: {first_line(error)}")
            )
            self.failure.__cause__ = error  # type: ignore[union-attr]
        finally:
            ACTIVE.reset(token)

    def _fail(self, failure: Unsupported) -> None:
        failure.line, self.failure = failure.line or self.build.line, failure

    def _run_statements(self) -> None:
        try:
            for position, node in enumerate(self._request.statements):
                self.position = position
                self.run_block([node])
            self.leave(None)
        except Unreachable:
            pass

    def note_long_loop(self) -> None:
        if self._request.looks_for_loops:
            raise LongLoop
        self.has_long_loops = True

    def append(self, owner: GuardedObject, item: Any) -> None:
        self.inputs.note_use(owner, appends=True)
        self.build.emit(list_item(self.inputs, owner, item))

    def leave(self, how: str | None, value: Any = None) -> Unreachable:
        templates, request, position = SegmentTemplates(self.inputs), self._request, self.position
        result, cells, effects = templates.of(value), [], []
        for place in list(self.state):
            if place.frame is self.root and place.key in request.live[how]:
                # A value that can't be handed over is the fault of the statement that made it.
                binders = (
                    n for n in range(position + 1) if place.key in bound_in(request.statements[n])
                )
                self.position = max(binders, default=position)
                template = templates.of(self.phis.read(self.state, place))
                # A closure sees it too.
                self.inputs.has_effects |= place.key in request.live["return"]
                cells.append((request.names.index(place.key), template))
            elif place.frame is None and place.label in self.members:
                new = self.phis.read(self.state, place)
                effects.append(templates.effect(*self.members[place.label], new))
        self.position, self.returned = position, value
        ending = SegmentExit(how, result, cells, effects, len(templates.numbers))
        self.build.emit(Exit(ending, templates.numbers, templates.arrays))
        return Unreachable()


def record(request: Request) -> SegmentRecording:
    hints: dict[Any, Any] = {}
    for _ in range(_MOST_RESTARTS):
        recording = SegmentRecording(request, hints)
        try:
            recording.run()
            return recording
        except Restart:
            pass
    recording.position = 0
    recording.failure = Unsupported("the types of its variables don't settle")
    recording.failure.line = recording.build.line
    return recording
