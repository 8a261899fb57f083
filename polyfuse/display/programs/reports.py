"""What the latest call of a jitted function, a program or a pipeline ran, and why."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from polyfuse.display.programs.launches import ListedLaunch
from polyfuse.display.programs.sources import lines_of, quoted
from polyfuse.errors import ArgumentError
from polyfuse.formatting import counted
from polyfuse.imperative.driver import Drivers, Remark
from polyfuse.imperative.ir.statements import Line
from polyfuse.imperative.nests import SourceNest
from polyfuse.imperative.segments import Segment
from polyfuse.program.compiled import CompiledKernel
from polyfuse.program.execution import Plan
from polyfuse.program.program import Program
from polyfuse.program.steps import LaunchStep
from polyfuse.tracing.function import TracedFunction, history_of
from polyfuse.tracing.origins import Provenance
from polyfuse.tracing.plans import CallPlan
from polyfuse.tracing.state.changes import Recompilations


@dataclass
class CallReport:
    name: str
    heading: str
    launches: list[ListedLaunch] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)
    """What became of each run of statements, if the function was not traced."""
    remarks: list[str] = field(default_factory=list)
    function: Any = None
    """The user's own."""
    listing: Sequence[str] = ()
    """What stands for the source of a program or a pipeline. Its lines are in no file."""
    is_python: bool = False

    def __post_init__(self) -> None:
        self.number_launches()

    def number_launches(self) -> None:
        for number, launch in enumerate(self.launches, 1):
            launch.number = number


def unbound(subject: Any) -> Any:
    """A jitted method, without its object."""
    is_method = isinstance(subject, types.MethodType)
    return (
        subject.__func__ if is_method and isinstance(subject.__func__, TracedFunction) else subject
    )


def has_report(subject: Any) -> bool:
    subject = unbound(subject)
    if isinstance(subject, types.FunctionType | types.MethodType):
        name = subject.__name__
        raise ArgumentError(f"{name} is a plain function. Pass pf.jit({name}), or decorate it.")
    return isinstance(subject, TracedFunction | Program) or hasattr(type(subject), "_report")


def is_whole_call(subject: Any) -> bool:
    """Whether it is a function, a program or a pipeline, and no single kernel."""
    return has_report(subject) and not isinstance(subject, CompiledKernel)


def report_of(subject: Any) -> CallReport:
    subject = unbound(subject)
    if isinstance(subject, TracedFunction):
        return _of_function(subject)
    return _of_program(subject) if isinstance(subject, Program) else subject._report()


def calls_in(plan: Plan) -> list[LaunchStep]:
    return [step for step in plan.steps if isinstance(step, LaunchStep) and step.kind == "call"]


def _of_program(program: Program) -> CallReport:
    plan, calls = program.latest_plan, program.calls
    steps: Sequence[Any] = calls_in(plan) if plan else [None] * len(calls)
    launches = [
        ListedLaunch([Line("", number)], "", call.kernel, step)
        for number, (call, step) in enumerate(zip(calls, steps, strict=True), 2)
    ]
    kernels = counted(len(calls), "kernel")
    heading = f"The latest call ran {kernels}." if plan else f"It has {kernels}. {NOT_RUN}"
    remarks = ["A program's calls are not fused. pf.fuse_kernels makes one kernel of several."]
    if plan and (others := [str(step) for step in plan.steps if step.kind != "call"]):
        remarks.append(f"Its other steps: {', '.join(others)}.")
    listing = str(program).splitlines()
    return CallReport("program", heading, launches, [], remarks[len(calls) < 2 :], listing=listing)


NOT_RUN = "It has not run yet. Call it, or pass pf.explain the arguments of a call."


def _of_function(jitted: TracedFunction) -> CallReport:
    function, latest, recompilations = history_of(jitted)
    while isinstance(function, types.MethodType | partial):
        function = function.func if isinstance(function, partial) else function.__func__
    function = inspect.unwrap(function)
    name = getattr(function, "__name__", type(function).__name__)
    made = partial(CallReport, name, function=function, remarks=_history(recompilations))
    if isinstance(latest, CallPlan):
        launches = _traced_launches(latest)
        report = made(f"The latest call ran {counted(len(launches), 'kernel')}.", launches)
        if latest.varies:
            report.remarks.insert(0, f"Such a call is traced again each time: {latest.varies}.")
        return report
    if isinstance(latest, CompiledKernel) and latest.latest_plan:
        code, (step,) = function.__code__, calls_in(latest.latest_plan)
        launch = ListedLaunch(
            [Line(code.co_filename, code.co_firstlineno)], "", latest.kernel, step
        )
        return made("The latest call ran as 1 kernel, with all its loops.", [launch])
    if isinstance(latest, Drivers):
        notes = sorted(latest.notes, key=lambda note: note.first)
        segments = [x.outcome for x in notes if isinstance(x.outcome, Segment)]
        launches = [launch for segment in segments for launch in segment_launches(segment)]
        report = made(_heading(len(segments), len(notes), len(launches)), launches, notes)
        if any(not each.why_apart for each in launches[:-1]):
            report.remarks.insert(0, _ONLY_TEMPORARIES)
        return report
    if latest is None:
        return made(NOT_RUN)
    return made(f"{_ALL_PYTHON[:-1]}: {latest}", is_python=True)


_ONLY_TEMPORARIES = "A segment fuses statements only through the temporary arrays between them."
_ALL_PYTHON = "The latest call ran as plain Python, with nothing compiled."


def _heading(segments: int, notes: int, launches: int) -> str:
    if not segments:
        return _ALL_PYTHON
    nests = f", with {counted(launches, 'loop nest')}" * bool(launches)
    rest = " Python ran the rest." * (segments < notes)
    return f"The latest call ran {counted(segments, 'compiled segment')}{nests}.{rest}"


def _history(log: Recompilations) -> list[str]:
    earlier = log.count - len(log.latest)
    return [
        *reversed(log.latest),
        *[f"And {counted(earlier, 'time')} before that."] * bool(earlier),
    ]


def _traced_launches(plan: CallPlan) -> list[ListedLaunch]:
    program = plan.program
    parts = zip(program.provenances, program.calls, calls_in(program.traced_plan), strict=True)
    return [
        ListedLaunch(lines_of(origin.stacks), _why_stored(origin), call.kernel, step)
        for origin, call, step in parts
    ]


def _why_stored(origin: Provenance) -> str:
    if not origin.stored:
        return origin.reason
    return f"{quoted(origin.stored) or 'its result'} is stored, because {origin.reason}"


def segment_launches(segment: Segment) -> Iterator[ListedLaunch]:
    nests = segment.nests()
    for nest in nests:
        launch = ListedLaunch(nest.lines, _why_apart(nest, nests), segment=segment, nest=nest)
        if nest.launch is not None:
            compiled = nest.launch.receiver.compiled
            launch.written, (launch.step,) = compiled.kernel, calls_in(compiled.latest_plan)
        yield launch


def _why_apart(nest: SourceNest, nests: Sequence[SourceNest]) -> str:
    if buffer := nest.stored_for(nests):
        subject = f"`{buffer.title}`" if buffer.title else "a temporary array"
        return f"{subject} is stored, because {buffer.why_stored}"
    return ""
