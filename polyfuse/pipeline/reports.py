"""A pipeline's operators, each with the launch that it went into."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from polyfuse.display.programs.launches import ListedLaunch
from polyfuse.display.programs.reports import NOT_RUN, CallReport, report_of
from polyfuse.formatting import counted
from polyfuse.imperative.ir.statements import Line
from polyfuse.pipeline.functions import FunctionOperator
from polyfuse.pipeline.stages import Stage


def report_of_stages(
    name: str, listing: str, stages: Sequence[Stage], is_fused: bool
) -> CallReport:
    launches: list[ListedLaunch] = []
    for stage, following in zip(stages, [*stages[1:], None]):
        own = list(_launches(stage))
        if own and following:
            own[-1].why_apart = _why_apart(stage, following) if is_fused else "compile is False"
        launches += own
    if any(launch.step or launch.nest for launch in launches):
        heading = f"The latest call ran {counted(len(launches), 'kernel')}."
    else:
        heading = f"It has {counted(len(stages), 'operator')} after fusion. {NOT_RUN}"
    remarks = [f"After fusion: {', '.join(repr(stage.op) for stage in stages)}."]
    lines = [line.strip() for line in listing.splitlines()]
    return CallReport(name, heading, launches, [], remarks, listing=lines)


def _launches(stage: Stage) -> Iterator[ListedLaunch]:
    operators = [Line("", position + 1) for position in stage.op._positions]
    found = report_of(stage.latest).launches if stage.latest else []
    for launch in found or [ListedLaunch([])]:
        launch.lines = [*operators, *(line for line in launch.lines if line.file)]
        yield launch


def _why_apart(stage: Stage, following: Stage) -> str:
    for op in (stage.op, following.op):
        if isinstance(op, FunctionOperator):
            return f"{op.name} is a function, which is compiled by itself"
    names = f"{stage.op.name} and {following.op.name}"
    return (
        f"no fusion rule takes {names}, and neither can be computed element by element in the other"
    )
