"""A search's table and plots."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from polyfuse.display import markup
from polyfuse.display.markup import BLUE, GREEN, RED, Html, element
from polyfuse.display.plots import INK, drawing, matplotlib, new_figure, plot_or
from polyfuse.formatting import format_seconds
from polyfuse.program.winners.records import DROPPED, FAILED, Point, Trial

_COLUMNS = 3
_LONGEST_LABEL = 14


def result_html(
    summary: Sequence[str],
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    shown: int,
    plot: Callable[[], Any],
) -> Html:
    """Each row ends with a status, four numbers and a note."""
    status = len(header) - 6

    def table(part: Sequence[Sequence[str]]) -> Html:
        cells = ([*row[:status], _badge(row[status]), *row[status + 1 :]] for row in part)
        return markup.table(header, cells, range(status + 1, status + 5))

    parts = [element("div", element("b", summary[0])), *map(markup.note, summary[1:])]
    if rows:
        parts.append(table(rows[:shown]))
        if rest := rows[shown:]:
            parts.append(markup.folded(f"{len(rest)} more", table(rest)))
        parts.append(plot_or(plot))
    return markup.join(parts)


def _badge(status: str) -> Html:
    tone = "bad" if status in FAILED else "doubtful" if status in DROPPED else "good"
    return element("span", status, style=f"badge {tone}")


def search_figure(
    trials: Mapping[Point, Trial],
    axes: Mapping[str, Sequence[str]],
    best: Point,
    default_seconds: float | None,
) -> Any:
    """The course of the search above a panel for each parameter, whose values are in `axes`."""
    times = {point: trial.seconds for point, trial in trials.items() if trial.seconds is not None}
    varied = {name: labels for name, labels in axes.items() if len(labels) > 1}
    columns = min(len(varied), _COLUMNS) or 1
    rows = 1 + math.ceil(len(varied) / columns)
    with drawing():
        figure = new_figure(7.5, 0.6 + 2 * rows)
        grid = figure.add_gridspec(rows, columns)
        course = figure.add_subplot(grid[0, :], xlabel="trial", ylabel="time per call")
        _draw_course(course, trials, default_seconds)
        if best in times:
            _mark_best(course, list(trials).index(best) + 1, times[best])
        figure.legend(loc="outside upper center", ncols=5)
        for number, (name, labels) in enumerate(varied.items()):
            row, column = divmod(number, columns)
            panel = figure.add_subplot(grid[1 + row, column], xlabel=name, sharey=course)
            places = {point: labels.index(dict(point)[name]) for point in times}
            panel.plot(list(places.values()), list(times.values()), "o", color=BLUE, alpha=0.55)
            if best in times:
                _mark_best(panel, places[best], times[best])
            short = [text[:_LONGEST_LABEL] for text in labels]
            is_crowded = sum(map(len, short)) + 2 * len(short) > 100 // columns
            panel.set_xticks(range(len(labels)), short, rotation=45 * is_crowded)
            panel.set_xlim(-0.5, len(labels) - 0.5)
            panel.tick_params("y", which="both", labelleft=column == 0)
            panel.grid(axis="y")
        _scale_times(course, [*times.values(), *filter(None, [default_seconds])])
    return figure


def _draw_course(plot: Any, trials: Mapping[Point, Trial], default_seconds: float | None) -> None:
    numbered = list(enumerate(trials.values(), 1))
    numbers = [number for number, trial in numbered if trial.seconds is not None]
    times = [trial.seconds for _, trial in numbered if trial.seconds is not None]
    plot.plot(numbers, times, "o", color=BLUE, alpha=0.7, label="timed")
    plot.step(numbers, list(accumulate(times, min)), where="post", color=GREEN, label="best so far")
    if default_seconds is not None:
        plot.axhline(default_seconds, color=INK, linestyle=":", linewidth=1, label="default")
    if untimed := [number for number, trial in numbered if trial.seconds is None]:
        top = {"transform": plot.get_xaxis_transform(), "clip_on": False}
        plot.plot(untimed, [1] * len(untimed), "x", color=RED, label="dropped or failed", **top)
    plot.set_xlim(0.5, len(numbered) + 0.5 + (not numbered))
    plot.xaxis.set_major_locator(matplotlib("ticker").MaxNLocator(integer=True, min_n_ticks=1))
    plot.grid(axis="y")


def _mark_best(plot: Any, place: int, seconds: float) -> None:
    plot.plot(place, seconds, "*", color=GREEN, markersize=14, label="winner")


def _scale_times(plot: Any, times: Sequence[float]) -> None:
    ticker = matplotlib("ticker")
    if times and max(times) > 5 * min(times):
        plot.set_yscale("log")
        is_wide = max(times) > 100 * min(times)
        plot.yaxis.set_major_locator(ticker.LogLocator(subs=(1,) if is_wide else (1, 2, 5)))
        plot.yaxis.set_minor_locator(ticker.NullLocator())
    plot.yaxis.set_major_formatter(lambda seconds, _: format_seconds(seconds))
