"""Drawing a layout of iterations: points, tiles, arrows and a counterexample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np

from polyfuse.display.dependences import KINDS
from polyfuse.display.iterations import PlotLayout, TextPosition
from polyfuse.display.markup import BLUE, GREEN, ORANGE, PURPLE, RED
from polyfuse.display.plots import INK, drawing, matplotlib, new_figure

_COLOURS = dict(zip(KINDS, (BLUE, GREEN, ORANGE, PURPLE)))
_LEGEND_COLUMNS = 28


class Mark(NamedTuple):
    """An iteration of a counterexample."""

    place: TextPosition
    label: str
    """Its coordinates as the message has them, and what it does."""


class Viewport:
    """The part of a layout that fits in a picture, around some places."""

    _WIDE, _CLOSE = (24, 32), (10, 16)

    def __init__(self, layout: PlotLayout, focus: Sequence[TextPosition]) -> None:
        counts = len(layout.line_labels), len(layout.column_labels)
        self.lines, self.columns = (
            _around([place[axis] for place in focus], length, counts[axis])
            for axis, length in enumerate(self._CLOSE if focus else self._WIDE)
        )
        self.is_whole = (len(self.lines), len(self.columns)) == counts

    def __contains__(self, place: TextPosition) -> bool:
        return place.line in self.lines and place.column in self.columns


def _around(focus: Sequence[int], length: int, count: int) -> range:
    low, high = min(focus, default=0), max(focus, default=0)
    length = max(length, high - low + 1)
    start = max(min((low + high + 1 - length) // 2, count - length), 0)
    return range(start, min(start + length, count))


def draw(layout: PlotLayout, viewport: Viewport, marks: Sequence[Mark], label: str) -> Any:
    """`marks` are in their right order."""
    width, height = max(len(viewport.columns), 1), max(len(viewport.lines), 1)
    pitch = min(0.62, 8.5 / width, 7.5 / height)
    with drawing():
        figure = new_figure(pitch * width + (4.4 if marks else 3.6), max(pitch * height + 0.8, 1.5))
        axes = figure.add_subplot(aspect="equal")
        _frame(axes, layout, viewport)
        handles = _tiles(axes, layout)
        for kind, colour in _COLOURS.items():
            pairs = [
                pair
                for pair, own in layout.arrows.items()
                if own == kind and all(place in viewport for place in pair)
            ]
            if pairs:
                handles.append(_arrows(axes, pairs, colour, kind, 1.1))
        _points(axes, layout, viewport, pitch)
        if marked := [mark.place for mark in marks]:
            handles += _name_marks(axes, marks)
            lines, columns = zip(*marked)
            ring = {"s": (34 * pitch) ** 2, "facecolors": "none", "edgecolors": RED, "zorder": 5}
            rings = axes.scatter(columns, lines, linewidths=2, label=label, **ring)
            is_pair = len(set(marked)) == 2
            handles.append(_arrows(axes, [marked], RED, label, 2.6) if is_pair else rings)
        if handles:
            axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.02, 1))
    return figure


def _name_marks(axes: Any, marks: Sequence[Mark]) -> list[Any]:
    """Puts a letter on each, and returns the legend's entries that explain those."""
    entries, look = [], {"color": RED, "weight": "bold", "textcoords": "offset points"}
    for letter, (place, label) in zip("AB", marks):
        axes.annotate(letter, (place.column, place.line), (11, 8 if letter == "A" else -14), **look)
        entry = fill(f"{letter}: {label}", _LEGEND_COLUMNS)
        entries.append(matplotlib("lines").Line2D([], [], linewidth=0, label=entry))
    return entries


def _frame(axes: Any, layout: PlotLayout, viewport: Viewport) -> None:
    lines, columns = viewport.lines, viewport.columns
    # Beyond a few dozen, labels would run into each other.
    named_lines, named_columns = (each[:: len(each) // 34 + 1] for each in (lines, columns))
    axes.set_yticks(named_lines, [layout.line_labels[n] for n in named_lines])
    axes.set_xticks(named_columns, [layout.column_labels[n] for n in named_columns])
    axes.set(xlim=(columns.start - 0.6, columns.stop - 0.3), xlabel=layout.title(of_rows=False))
    axes.set(ylim=(lines.stop - 0.3, lines.start - 0.6))
    axes.set_ylabel(
        layout.title(of_rows=True).replace(" ", "\n"), rotation=0, ha="right", va="center"
    )
    axes.yaxis.labelpad = 10
    axes.xaxis.set(ticks_position="top", label_position="top")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=8)


def _tiles(axes: Any, layout: PlotLayout) -> list[Any]:
    """Returns the legend's entry, if there are tiles."""
    patches = []
    for places in layout.tiles():
        low, high = np.min(places, axis=0)[::-1] - 0.44, np.max(places, axis=0)[::-1] + 0.44
        if _meets(low, high, axes):
            look = {"facecolor": "#8080802b", "edgecolor": "#80808090", "label": "tile"}
            patches.append(matplotlib("patches").Rectangle(low, *(high - low), **look))
    return [axes.add_patch(patch) for patch in patches][:1]


def _meets(low: Any, high: Any, axes: Any) -> bool:
    limits = (sorted(axes.get_xlim()), sorted(axes.get_ylim()))
    return all(a < last and b > first for a, b, (first, last) in zip(low, high, limits))


def _points(axes: Any, layout: PlotLayout, viewport: Viewport, pitch: float) -> None:
    shown = [(n, place) for n, place in enumerate(layout.points, 1) if place in viewport]
    if layout.is_numbered:
        look = {"ha": "center", "va": "center_baseline", "size": min(9, 20 * pitch), "zorder": 4}
        for number, place in shown:
            axes.text(place.column, place.line, str(number), **look)
    else:
        lines, columns = zip(*(place for _, place in shown)) if shown else ((), ())
        axes.scatter(columns, lines, s=(12 * pitch) ** 2, color=INK, linewidths=0, zorder=4)


def _arrows(
    axes: Any, pairs: Sequence[Sequence[TextPosition]], colour: str, label: str, weight: float
) -> Any:
    """All in one path, since there may be thousands. Returns the legend's entry."""
    path = matplotlib("path").Path
    vertices: list[complex] = []
    for start, end in pairs:
        tail, tip = complex(start.column, start.line), complex(end.column, end.line)
        # An arrow bends around the points that lie on its way.
        passes_points = math.gcd(end.line - start.line, end.column - start.column) > 1
        middle = (tail + tip) / 2 + 0.8j * _unit(tip - tail) * passes_points
        heading = _unit(tip - middle)
        tail, tip = tail + 0.25 * _unit(middle - tail), tip - 0.27 * heading
        barbs = [tip - heading * complex(0.15, side) for side in (0.075, -0.075)]
        vertices += [tail, middle, tip, barbs[0], tip, barbs[1]]
    codes = [path.MOVETO, path.CURVE3, path.CURVE3, path.MOVETO, path.LINETO, path.LINETO]
    shape = path([(z.real, z.imag) for z in vertices], codes * len(pairs))
    look = {"color": colour, "linewidth": weight}
    axes.add_artist(matplotlib("patches").PathPatch(shape, fill=False, zorder=weight, **look))
    return matplotlib("lines").Line2D([], [], label=label, **look)


def _unit(direction: complex) -> complex:
    return direction / abs(direction)
