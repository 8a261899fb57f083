"""`iteration_space`: a kernel's iterations, dependences and tiles, or a refusal's example."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from polyfuse.analysis.checker.origins import Correspondence
from polyfuse.analysis.enumeration import integer_function, run_order
from polyfuse.analysis.inputs import nearest_sizes, size_names
from polyfuse.analysis.sizes import as_size, describe
from polyfuse.analysis.violations import Instance
from polyfuse.display.axes import axes_of
from polyfuse.display.dependences import InstanceGraph
from polyfuse.display.iteration_drawing import Mark, Viewport, draw
from polyfuse.display.iterations import PlotLayout, TextPosition
from polyfuse.display.markup import Html, HtmlView, element, join, note, text_table
from polyfuse.display.plots import plot_or
from polyfuse.errors import ArgumentError, Counterexample, IllegalTransform, unknown_name
from polyfuse.ir import regions
from polyfuse.ir.nest import Nest
from polyfuse.loopy_io.from_loopy import as_kernel

_MAX_INSTANCES = 50_000
_PLAIN_SIZE = 5
_MAX_LISTED = 8


def iteration_space(
    subject: Any,
    parameters: Mapping[str, int] | None = None,
    axes: str | Sequence[str] | None = None,
) -> IterationSpace:
    """A plot of a kernel's iterations at small sizes, with its dependences and tiles.

    `subject` is a kernel, or an `IllegalTransform` whose counterexample is to be drawn.
    `parameters` has sizes. `axes` names the loops for the rows and columns, by default the two
    outermost; the parts of a split loop go by its old name. `.figure()` gives Matplotlib's figure.

    >>> import polyfuse as pf
    >>> knl = pf.make_kernel("{[i,j]: 1<=i<n and 0<=j<n-1}", "a[i,j] = a[i-1,j+1]", name="shear")
    >>> iteration_space(knl, {"n": 4})
    shear at n=4. Rows: i. Columns: j. Points are numbered in the order in which they run.
       0  1  2
    1  1  2  3
    2  4  5  6
    3  7  8  9
    write, then read: 4 at (+1, -1)
    """
    if isinstance(axes, str):
        axes = [name.strip() for name in axes.split(",")]
    if not isinstance(axes, Sequence | None) or not isinstance(parameters, Mapping | None):
        raise ArgumentError('Call it as iteration_space(kernel, {"n": 6}, axes="i,j").')
    axes = list(dict.fromkeys(axes)) if axes else None
    if not isinstance(subject, IllegalTransform):
        return IterationSpace(as_kernel(subject).nest, parameters or {}, axes)
    example = subject.counterexample
    if example is None or example.kernel is None:
        raise ArgumentError(f"This refusal has no counterexample to draw: {subject}")
    if any(example.sizes.get(name, size) != size for name, size in (parameters or {}).items()):
        raise ArgumentError(f"The counterexample holds at {describe(example.sizes)}.")
    nest = example.kernel.nest
    sizes = {name: size for name, size in example.sizes.items() if name in size_names(nest)}
    return IterationSpace(nest, {**sizes, **(parameters or {})}, axes, subject)


class IterationSpace(HtmlView):
    def __init__(
        self,
        nest: Nest,
        given: Mapping[str, int],
        axes: Sequence[str] | None,
        refusal: IllegalTransform | None = None,
    ) -> None:
        self._name, self._refusal = nest.kernel.name, refusal
        self._sizes = _sizes(nest, given)
        self._run = InstanceGraph(nest, self._sizes)
        self._example = example = refusal.counterexample if refusal else None
        # A refusal's nest has the old order, whose numbers would make the step look legal.
        self._order = _refused_order(example, self._sizes) if example else self._run.instances
        self._layout = PlotLayout(nest, self._run, axes, self._order)
        self._marked = self._marks_of(example) if example else []
        if example and axes is None and len(dict(self._marked)) < len(self._marked):
            self._turn_to_show(nest, example)
        self._viewport = Viewport(self._layout, [mark.place for mark in self._marked])

    def _marks_of(self, example: Counterexample) -> list[Mark]:
        """The example's iterations, in the order in which they must run."""
        found = []
        for iteration in example.iterations:
            alike = [
                (position, instance, place)
                for position, (instance, place) in enumerate(self._layout.places.items())
                if instance.iteration == iteration
            ]
            touching = [each for each in alike if each[1].statement.touches(example.array)]
            action = self._run.action(iteration, example.array, example.element)
            for position, instance, place in (touching or alike)[:1]:
                found.append((position, Mark(place, f"{instance} {action or 'runs'}")))
        return [mark for _, mark in sorted(found)]

    def _turn_to_show(self, nest: Nest, example: Counterexample) -> None:
        """The iterations differ in deeper loops than the first two, so those become the axes."""
        one, other = example.iterations
        for statement in (s for s in nest.statements if set(s.loops) == set(one) == set(other)):
            axes = axes_of(nest, statement)
            chosen = sorted(axes, key=lambda axis: axis.value(one) == axis.value(other))[:2]
            names = [axis.name for axis in axes if axis in chosen]
            self._layout = PlotLayout(nest, self._run, names, self._order)
            self._marked = self._marks_of(example)
            return

    def figure(self) -> Any:
        """A new `matplotlib.figure.Figure`, to change or to save."""
        example, label = self._example, "the conflict"
        if example and example.array:
            index = f"[{','.join(map(str, example.element))}]" if example.element else ""
            label += f" on {example.array}{index}"
        return draw(self._layout, self._viewport, self._marked, label)

    def content(self) -> Html:
        message = element("pre", self._refusal, style="message") if self._refusal else ""
        return join([message, self.picture()])

    def picture(self) -> Html:
        plot = plot_or(self.figure, element("pre", self._grid())) if self._layout.points else ""
        return join([plot, note(self._caption())])

    def _caption(self) -> str:
        layout = self._layout
        where = f" at {describe(self._sizes)}" if self._sizes else ""
        if not layout.points:
            return f"{self._name} has no iterations{where}."
        sentences = [f"{self._name}{where}"]
        for direction, of_rows in (("Rows", True), ("Columns", False)):
            if title := layout.title(of_rows=of_rows):
                sentences.append(f"{direction}: {title}")
        if layout.hidden:
            sentences.append(f"A point stands for all of {', '.join(layout.hidden)}")
        if layout.is_numbered:
            when = "they would run after the step" if self._refusal else "they run"
            sentences.append(f"Points are numbered in the order in which {when}")
        if len(self._marked) == 2:
            first, second = (mark.label for mark in self._marked)
            sentences.append(f"The right order is that {first}, and then {second}")
        if not self._viewport.is_whole:
            sentences.append("Only a part is shown")
        if self._run.unknown:
            accesses = ", ".join(sorted(self._run.unknown))
            sentences.append(f"Dependences through {accesses} depend on data, and are left out")
        elif not layout.arrows:
            sentences.append("No point depends on another")
        return ". ".join(sentences) + "."

    def __str__(self) -> str:
        parts = [self._refusal, self._caption(), self._layout.points and self._grid()]
        return "\n".join(str(part) for part in parts if part)

    def _grid(self) -> str:
        """The picture, as text."""
        layout, viewport = self._layout, self._viewport
        cells = {p: str(n) if layout.is_numbered else "." for n, p in enumerate(layout.points, 1)}
        cells.update({place: f"[{cells[place]}]" for place, _ in self._marked})
        rows = [
            [
                layout.line_labels[line],
                *(cells.get(TextPosition(line, c), "") for c in viewport.columns),
            ]
            for line in viewport.lines
        ]
        header = ["", *(layout.column_labels[c] for c in viewport.columns)]
        lines = [text_table(header, rows, range(1, len(header)))]
        distances: dict[str, Counter[tuple[int, int]]] = {}
        for (start, end), kind in layout.arrows.items():
            distance = (end.line - start.line, end.column - start.column)
            distances.setdefault(kind, Counter())[distance] += 1
        for kind, counts in distances.items():
            listed = [f"{n} at ({a:+}, {b:+})" for (a, b), n in counts.most_common(_MAX_LISTED)]
            lines.append(f"{kind}: {', '.join(listed)}{', ...' * (len(counts) > _MAX_LISTED)}")
        if tiles := layout.tiles():
            lines.append(f"tiles: {len(tiles)}")
        return "\n".join(lines)


def _refused_order(example: Counterexample, sizes: Mapping[str, int]) -> list[Instance]:
    """The old instances, as the refused kernel would run them. A race has no order."""
    if example.refused is None:
        return []
    (after, origins), point = example.refused, dict(sizes)
    anchors = Correspondence(example.kernel.nest, after.nest, origins).anchors
    olds = {new: (each.old, integer_function(each.values)) for new, each in anchors.items()}
    known = (olds[new] for new in run_order(after.nest, point) if new in olds)
    return [Instance(old, tuple(values(point))) for old, values in known]


def _sizes(nest: Nest, given: Mapping[str, int]) -> dict[str, int]:
    """The given sizes, and for the rest ones that show two whole tiles and a partial one."""
    for statement in nest.statements:
        for name in nest.bound_variables(statement):
            raise ArgumentError(f"The loop bound {name!r} comes from data, so it can't be drawn.")
    names = size_names(nest)
    for name in (name for name in given if name not in names):
        raise ArgumentError(unknown_name("size", name, names))
    fixed = {name: as_size(name, value) for name, value in given.items()}
    allowed = regions.substitute(nest.assumptions, fixed)
    if allowed.is_empty():
        raise ArgumentError(f"The kernel's assumptions rule out {describe(fixed)}.")
    drawn = (statement for statement in nest.statements if statement.target is not None)
    steps = [a.parts[1][1] for s in drawn for a in axes_of(nest, s)[:2] if len(a.parts) > 1]
    tile = max(steps, default=0)
    for size in (max(2 * tile + 2, _PLAIN_SIZE), tile + 2, _PLAIN_SIZE, 2):
        wanted = {name: size for name in names if name not in fixed}
        sizes = {**fixed, **(nearest_sizes(allowed, wanted) or wanted)}
        if next(islice(run_order(nest, dict(sizes)), _MAX_INSTANCES, None), None) is None:
            return sizes
    raise ArgumentError(
        f"At {describe(sizes) or 'its fixed sizes'} the kernel runs more than {_MAX_INSTANCES:,} "
        "statements, which is too many to draw. Use smaller sizes or tiles."
    )
