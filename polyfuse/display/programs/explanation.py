"""`explain`: the answer first, then the marked source, and then each launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from textwrap import indent
from typing import Any

from polyfuse.display.kernel_view import kernel_of, nest_html, steps_html
from polyfuse.display.markup import Html, HtmlView, element, folded, highlighted, join, note
from polyfuse.display.programs.calling import Caller
from polyfuse.display.programs.launches import ListedLaunch
from polyfuse.display.programs.listing import Listing, badges, launches_named
from polyfuse.display.programs.reports import CallReport, has_report, report_of
from polyfuse.errors import ArgumentError
from polyfuse.imperative.driver import Remark
from polyfuse.imperative.ir.statements import Line
from polyfuse.ir.kernel import Kernel
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.program.compiled import CompiledKernel
from polyfuse.runtime.variants import Variant
from polyfuse.schedule import driver


def explain(kernel: Any, parameters: Any = None) -> Explanation:
    """How a kernel was scheduled, or how the latest call of a function, program or pipeline ran.

    It is a string, which a notebook shows as a view. With `parameters`, as for `profile`, that call
    is made first, on copies. `.launches[n]` has launch n's `kernel`, `variant` and `sizes`.

    >>> import numpy as np, polyfuse as pf
    >>> centred = pf.jit(lambda x: x - x.mean(-1, keepdims=True))
    >>> explain(centred, {"x": np.ones((4, 100))}).splitlines()[0]
    'The latest call ran 1 kernel.'
    """
    if has_report(kernel):
        if parameters is not None:
            Caller(kernel, parameters).call()
        if not isinstance(kernel, CompiledKernel):
            return Explanation(ReportView(report_of(kernel)))
        return Explanation(_of_compiled(kernel))
    if parameters is not None:
        raise ArgumentError("Only what pf.jit or pf.compile made has calls. Leave parameters out.")
    if hasattr(type(kernel), "explain"):
        return Explanation(_Text(kernel.explain()))
    return Explanation(
        _ScheduleView(kernel.kernel if isinstance(kernel, Variant) else as_kernel(kernel))
    )


def _of_compiled(compiled: CompiledKernel) -> HtmlView:
    (launch,) = report_of(compiled).launches
    if launch.variant:
        return _ScheduleView(launch.variant.kernel, launch)
    if not compiled.is_jitted:
        return _ScheduleView(compiled.kernel)
    return _ScheduleView(kernel_of(compiled), None, _UNCALLED)


_UNCALLED = "It has not run yet. A call's sizes, dtypes and layouts may lead to another schedule."


class Explanation(str, HtmlView):
    """Text, with a view for notebooks."""

    _view: HtmlView
    launches: dict[int, ListedLaunch]

    def __new__(cls, shown: HtmlView) -> Explanation:
        self = super().__new__(cls, str(shown))
        self._view = shown
        self.launches = {each.number: each for each in getattr(shown, "launches", ())}
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def content(self) -> Html:
        return self._view.content()

    # IPython would find the `__repr__` of `str` first.
    _repr_pretty_ = HtmlView._repr_pretty_


class _Text(HtmlView):
    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text

    def content(self) -> Html:
        return element("pre", self._text)


class _ScheduleView(HtmlView):
    def __init__(
        self, kernel: Kernel, launch: ListedLaunch | None = None, remark: str = ""
    ) -> None:
        self._kernel, self._remark, self.launches = kernel, remark, [launch] if launch else []

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [driver.explain(self._kernel), self._remark]))

    def content(self) -> Html:
        source = self.launches[0].source if self.launches else ""
        return join([_schedule_html(self._kernel), _code_html(source), note(self._remark)])


def _schedule_html(kernel: Kernel) -> Html:
    lines = "\n".join(kernel.notes).splitlines()
    answer = [x for x in lines if " declined: " not in x and not x.startswith("Not for this")]
    rules = element("pre", "\n".join(answer) or "No rule was tried.", style="wrapped")
    parts = [rules, nest_html(kernel), steps_html(kernel.steps)]
    if len(answer) < len(lines):
        parts.append(folded("Why not the other rules", element("pre", "\n".join(lines))))
    return join(parts)


def _code_html(source: str) -> Html:
    return folded("Code", element("pre", highlighted(source, "c"))) if source else Html()


class ReportView(HtmlView):
    def __init__(self, report: CallReport) -> None:
        self._report, self._listing, self.launches = report, Listing(report), report.launches
        self._named = self._listing.sources.named

    def _summary(self, launch: ListedLaunch) -> str:
        return ": ".join(filter(None, [self._named(launch.lines), f"{launch.schedule}."]))

    def _about_loops(self, launch: ListedLaunch) -> Iterator[str]:
        if nest := launch.nest:
            for line in nest.shared_lines if nest.launch is None else ():
                yield f"{self._named([line])}: shared among the cores, where that pays."
            if nest.refusal:
                yield f"It is not a kernel: {nest.refusal}."

    def _about(self, each: Remark) -> str:
        lines = (Line(each.first.file, n) for n in range(each.first.number, each.last + 1))
        if isinstance(each.outcome, str):
            return f"{self._named(lines)}: left to Python, because {each.outcome}."
        return f"{self._named(lines)}: compiled."

    def _statements(self) -> list[str]:
        return list(dict.fromkeys(map(self._about, self._report.notes)))

    def _alike(self) -> list[Sequence[ListedLaunch]]:
        """Repeated layers run one kernel, which is shown once."""
        groups: dict[Any, list[ListedLaunch]] = {}
        for launch in self.launches:
            key = (launch.variant or launch, *launch.lines[:1], launch.why_apart)
            groups.setdefault(key, []).append(launch)
        return list(groups.values())

    def __str__(self) -> str:
        lines, details = self._statements(), []
        for group in self._alike():
            title = launches_named([each.number for each in group])
            first, merged = group[0], _merged(group)
            lines.append(
                f"{title}{',' if self._named(merged.lines) else ':'} {self._summary(merged)}"
            )
            lines += (f"  {remark}" for remark in (*self._about_loops(first), *_why_apart(first)))
            text = driver.explain(first.variant.kernel) if first.variant else first.loop_nest
            details += [f"{title}:\n{indent(text, '  ')}"] * bool(text)
        answer = "\n  ".join([self._report.heading, *lines, *self._report.remarks])
        return "\n\n".join([answer, self._listing.text(), *details])

    def content(self) -> Html:
        report = self._report
        remarks = [
            *(x for x in self._statements() if not x.endswith(": compiled.")),
            *report.remarks,
        ]
        parts = [element("div", element("b", report.heading)), *map(note, remarks)]
        return join([*parts, self._listing.html(), *map(self._opened, self._alike())])

    def _opened(self, group: Sequence[ListedLaunch]) -> Html:
        launch = group[0]
        summary = join([badges([each.number for each in group]), self._summary(_merged(group))])
        if launch.variant:
            inside = [_schedule_html(launch.variant.kernel)]
        else:
            nest = element("pre", highlighted(launch.loop_nest, "python"))
            inside = [*map(note, self._about_loops(launch)), nest]
        details = folded(summary, element("div", *inside, _code_html(launch.source), style="inset"))
        return join([details, element("div", *map(note, _why_apart(launch)), style="inset")])


def _why_apart(launch: ListedLaunch) -> list[str]:
    return [f"Not fused further: {launch.why_apart}."] * bool(launch.why_apart)


def _merged(group: Sequence[ListedLaunch]) -> ListedLaunch:
    return replace(group[0], lines=[line for launch in group for line in launch.lines])
