"""The source of a report, with each line marked by where it went."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from polyfuse.display.markup import (
    HUES,
    Html,
    element,
    highlighted,
    join,
    note,
    table,
    text_table,
    with_fallback,
)
from polyfuse.display.programs.reports import CallReport
from polyfuse.display.programs.sources import Excerpt, SourceFunctions
from polyfuse.imperative.ir.statements import Line

PYTHON, NATIVE = "Python", "native"
_MOST_MARKS = 4
Mark = int | str
"""The number of a launch, `PYTHON` or `NATIVE`."""


def badge(mark: Mark, title: str = "") -> Html:
    style = f"hue{(mark - 1) % len(HUES)}" if isinstance(mark, int) else "quiet"
    return element("span", title, mark, style=f"badge {'bad' if mark == PYTHON else style}")


def badges(numbers: Sequence[int]) -> Html:
    """As the start of a sentence."""
    first, *others = numbers
    return join([badge(first, "Launch "), " ", *(x for n in others for x in (badge(n), " "))])


def launches_named(numbers: Sequence[int]) -> str:
    return f"Launch{'es' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


class Listing:
    def __init__(self, report: CallReport) -> None:
        self._marks: dict[Line, list[Mark]] = {}
        # A loop that Python drives holds the statements that are compiled, so it comes first.
        for each in sorted(report.notes, key=lambda x: (-len(x.lines), type(x.outcome) is not str)):
            mark = PYTHON if isinstance(each.outcome, str) else NATIVE
            self._marks |= {Line(each.file, number): [mark] for number in each.lines}
        launched: dict[Line, list[Mark]] = {}
        for launch in report.launches:
            for line in launch.lines:
                launched.setdefault(line, []).append(launch.number)
        for line, numbers in launched.items():
            self._marks[line] = [*numbers, *[PYTHON] * (self._marks.get(line) == [PYTHON])]
        named = (each.first for each in report.notes)
        self.sources = SourceFunctions(report.function, report.listing, [*self._marks, *named])
        for excerpt in self.sources.excerpts[: report.is_python]:
            self._marks = {line: [PYTHON] for line in excerpt.lines}
        for helper in self.sources.excerpts[1:] if report.notes else ():
            self._mark_calls(helper, launched)
        for excerpt in self.sources.excerpts:
            for statement in excerpt.statements:
                self._mark_whole([Line(excerpt.file, number) for number in statement], launched)

    def _mark_calls(self, helper: Excerpt, launched: Mapping[Line, list[Mark]]) -> None:
        """A segment knows the lines of a helper that it has inlined, but not those that call it."""
        marks = {x for line in helper.lines for x in launched.get(line, ())}
        call = re.compile(rf"(?<!def )\b{re.escape(helper.name)}\(")
        for excerpt in self.sources.excerpts if marks else ():
            for line, text in zip(excerpt.lines, excerpt.text):
                if call.search(text) and PYTHON not in (own := self._marks.get(line, [PYTHON])):
                    self._marks[line] = sorted(marks.union(own) - {NATIVE})

    def _mark_whole(self, lines: Sequence[Line], launched: Mapping[Line, list[Mark]]) -> None:
        """A line of a long statement that has no launch of its own goes with the others."""
        if marks := list(dict.fromkeys(x for line in lines for x in launched.get(line, ()))):
            self._marks |= {line: marks for line in lines if line not in launched}

    def _rows(
        self, excerpt: Excerpt, cells: Mapping[Line, Sequence[str]], columns: int
    ) -> Iterator[tuple[list[Mark], Sequence[str], str, str]]:
        for line, text in zip(excerpt.lines, excerpt.text):
            marks = [] if text.strip()[:1] in ("", "#") else self._marks.get(line, [])
            if len(marks) > _MOST_MARKS:
                marks = [*marks[: _MOST_MARKS - 1], f"+{len(marks) - _MOST_MARKS + 1}"]
            yield (
                marks,
                cells.get(line, [""] * columns),
                str(line.number) if line.file else "",
                text,
            )

    def text(self, header: Sequence[str] = (), cells: Mapping[Line, Any] | None = None) -> str:
        """`cells` are more columns, for some of the lines."""
        rows: list[Any] = []
        for number, excerpt in enumerate(self.sources.excerpts):
            rows += [[""] * (len(header) + 2) + [f"# {excerpt.title}"]] * bool(number)
            own = self._rows(excerpt, cells or {}, len(header))
            rows += ([" ".join(map(str, marks)), *more, n, text] for marks, more, n, text in own)
        listed = text_table(["launch", *header, "", ""], rows, range(len(header) + 2))
        return listed if rows else _NO_SOURCE

    def html(self, header: Sequence[str] = (), cells: Mapping[Line, Any] | None = None) -> Html:
        rows: list[Any] = []
        for number, excerpt in enumerate(self.sources.excerpts):
            rows += [[""] * (len(header) + 2) + [note(f"# {excerpt.title}")]] * bool(number)
            coloured = highlighted("\n".join(excerpt.text), "python").split("\n")
            for (marks, more, n, _), code in zip(
                self._rows(excerpt, cells or {}, len(header)), coloured
            ):
                shown = join(x for mark in marks for x in (badge(mark), " "))
                rows.append([shown, *more, note(n), element("pre", Html(code or " "))])
        listed = table(["launch", *header, "", ""], rows, range(len(header) + 2))
        # Without styles, JupyterLab would align the code to the right.
        plain = element("pre", self.text(header, cells))
        return with_fallback(element("div", listed, style="listing"), plain) if rows else plain


_NO_SOURCE = "Its source can't be found, or has changed."
