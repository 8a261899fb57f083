"""Where each iteration of a run goes in its picture.

A loop around others gives the rows, and the next gives the columns. Loops that follow each other
in one row get a line each, so that an untiled nest runs in reading order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from polyfuse.analysis.violations import Instance
from polyfuse.display.axes import PlotAxis, axes_of
from polyfuse.display.dependences import KINDS, InstanceGraph
from polyfuse.errors import ArgumentError, unknown_name
from polyfuse.ir.nest import Nest
from polyfuse.ir.statements import Statement

_MAX_NUMBERED = 200


class TextPosition(NamedTuple):
    line: int
    column: int


@dataclass(eq=False)
class _Track:
    """The statements that share a row axis and a column axis."""

    row: str | None
    column: str | None
    band: int
    number: int
    arrays: dict[str | None, None] = field(default_factory=dict)


class _Slot(NamedTuple):
    track: _Track
    row: PlotAxis | None
    column: PlotAxis | None
    side: int = 0
    """-1 or 1 for a statement outside the column's loop, which sits before or after its line."""


class PlotLayout:
    def __init__(
        self,
        nest: Nest,
        run: InstanceGraph,
        wanted: Sequence[str] | None,
        order: Sequence[Instance],
    ) -> None:
        """The points are numbered if `order` has them all."""
        self._nest = nest
        drawn = [s for s in nest.statements if s.target is not None and s.part != "start"]
        every_axis = {statement: axes_of(nest, statement) for statement in drawn}
        axes = {s: _chosen(found, wanted) for s, found in every_axis.items()}
        names = dict.fromkeys(axis.name for found in every_axis.values() for axis in found)
        for name in (name for name in wanted or () if name not in names):
            raise ArgumentError(unknown_name("axis", name, names))
        shown = {axis.name for found in axes.values() for axis in found}
        self.hidden = [name for name in names if name not in shown]
        """The axes whose iterations share a point."""
        self._tracks: dict[tuple[str | None, str | None], _Track] = {}
        self._slots = self._assign_slots(axes)

        keys = {i: self._keys(i) for i in run.instances if i.statement in self._slots}
        lines, columns = (sorted({pair[n] for pair in keys.values()}) for n in (0, 1))
        line_at, column_at = ({key: n for n, key in enumerate(each)} for each in (lines, columns))
        self.places = {i: TextPosition(line_at[a], column_at[b]) for i, (a, b) in keys.items()}
        ordered = dict.fromkeys(self.places[each] for each in order if each in self.places)
        self.points = list(dict.fromkeys([*ordered, *self.places.values()]))
        """In the order in which they first run."""
        self.is_numbered = len(ordered) == len(self.points) <= _MAX_NUMBERED
        self.line_labels = [self._line_label(row, number) for _, row, number in lines]
        self.column_labels = ["" if side else str(value) for side, value in columns]
        self.arrows: dict[tuple[TextPosition, TextPosition], str] = {}
        for earlier, later, kind in sorted(run.dependences, key=lambda d: KINDS.index(d.kind)):
            start, end = self.places.get(earlier), self.places.get(later)
            if start and end and start != end:
                self.arrows.setdefault((start, end), kind)

    def _assign_slots(self, axes: dict[Statement, list[PlotAxis]]) -> dict[Statement, _Slot]:
        rows = {found[0].name for found in axes.values() if len(found) == 2}
        slots, outside = {}, []
        for statement, found in axes.items():
            if len(found) == 2:
                slots[statement] = _Slot(
                    self._track(found[0].name, found[1].name), found[0], found[1]
                )
            elif found and found[0].name not in rows:
                slots[statement] = _Slot(self._track(None, found[0].name), None, found[0])
            else:
                outside.append(statement)
        order, inside = self._nest.positions, dict(slots)
        for statement in outside:
            row = axes[statement][0] if axes[statement] else None
            alike = [s for s, slot in inside.items() if slot.track.row == (row and row.name)]
            before = [s for s in alike if order[s] < order[statement]]
            host = before[-1:] or alike[:1]
            track = slots[host[0]].track if host else self._track(None, None)
            slots[statement] = _Slot(track, row, None, 1 if before else -1)
        for statement, slot in slots.items():
            if not slot.side or slot.track.column is None:
                slot.track.arrays[statement.writes] = None
        return slots

    def _track(self, row: str | None, column: str | None) -> _Track:
        number = len(self._tracks)
        band = next((t.band for t in self._tracks.values() if row and t.row == row), number)
        return self._tracks.setdefault((row, column), _Track(row, column, band, number))

    def _keys(self, instance: Instance) -> tuple[tuple[int, ...], tuple[int, ...]]:
        slot, iteration = self._slots[instance.statement], instance.iteration
        row, column = (axis.value(iteration) if axis else 0 for axis in (slot.row, slot.column))
        return (slot.track.band, row, slot.track.number), (slot.side, column)

    def _line_label(self, row: int, number: int) -> str:
        track = list(self._tracks.values())[number]
        if len(self._tracks) == 1:
            return str(row) if track.row else ""
        arrays = ", ".join(map(str, track.arrays))
        return f"{track.row}={row}: {arrays}" if track.row else arrays

    def title(self, *, of_rows: bool) -> str:
        """The names of the axes in one direction, with their loops' tags."""
        tagged: dict[str, dict[str, None]] = {}
        for slot in self._slots.values():
            if axis := slot.row if of_rows else slot.column:
                found = (self._nest.tags[iname] for iname, _ in reversed(axis.parts))
                tagged.setdefault(axis.name, {}).update(dict.fromkeys(filter(None, found)))
        return ", ".join(f"{n} ({', '.join(tags)})" if tags else n for n, tags in tagged.items())

    def tiles(self) -> list[list[TextPosition]]:
        """The places that share the outer parts of split loops."""
        tiles: dict[object, list[TextPosition]] = {}
        for instance, place in self.places.items():
            slot, iteration = self._slots[instance.statement], instance.iteration
            row, column = (axis.tile(iteration) if axis else () for axis in (slot.row, slot.column))
            if slot.side or not (row or column):
                continue
            loops = instance.statement.loops
            if slot.row and slot.column and not row:
                # Unless the split loop's outer part encloses the rows, a tile is within one row.
                is_strip = loops.index(slot.column.parts[1][0]) < loops.index(slot.row.parts[0][0])
                row = () if is_strip else (place.line,)
            tiles.setdefault((slot.track, row, column), []).append(place)
        return list(tiles.values())


def _chosen(axes: list[PlotAxis], wanted: Sequence[str] | None) -> list[PlotAxis]:
    if wanted is None:
        return axes[:2]
    return [axis for name in wanted for axis in axes if axis.name == name][:2]
