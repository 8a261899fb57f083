"""The picture of a call: a bar for each launch, beside the launches' places under the roofline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from polyfuse.display.markup import HUES
from polyfuse.display.plots import INK, drawing, new_figure
from polyfuse.display.profiles import Profile
from polyfuse.display.roofline import draw_roofs
from polyfuse.formatting import format_seconds

_MOST_BARS = 12


class Bar(NamedTuple):
    label: str
    seconds: float
    number: int = 0
    profile: Profile | None = None

    @property
    def colour(self) -> str:
        return HUES[(self.number - 1) % len(HUES)] if self.number else "gray"


def draw(bars: Sequence[Bar]) -> Any:
    longest = sorted(bars, key=lambda bar: -bar.seconds)
    if hidden := longest[_MOST_BARS:]:
        rest = Bar(f"{len(hidden)} shorter ones", sum(bar.seconds for bar in hidden))
        bars = [*(bar for bar in bars if bar not in hidden), rest]
    placed = [(bar, dot) for bar in bars if bar.profile and (dot := bar.profile.dot)]
    with drawing():
        figure = new_figure(9.5 if placed else 5.5, max(0.3 * len(bars) + 1, 3 if placed else 0))
        _draw_bars(figure.add_subplot(1, 1 + bool(placed), 1), bars)
        if placed:
            axes = figure.add_subplot(1, 2, 2)
            draw_roofs(axes, [dot for _, dot in placed])
            for bar, dot in placed:
                point = dot.intensity, dot.gflops
                axes.scatter(*point, color=bar.colour, s=45, zorder=3)
                look = {"textcoords": "offset points", "color": bar.colour}
                axes.annotate(str(bar.number), point, (6, -4), **look)
    return figure


def _draw_bars(axes: Any, bars: Sequence[Bar]) -> None:
    places, times = range(len(bars)), [bar.seconds for bar in bars]
    drawn = axes.barh(places, times, 0.6, color=[bar.colour for bar in bars], alpha=0.8)
    axes.bar_label(drawn, list(map(format_seconds, times)), padding=4)
    if least := {n: x.profile.share * x.seconds for n, x in enumerate(bars) if x.profile}:
        # A launch whose data stay in a cache can beat the roof.
        marks = [min(seconds, times[n]) for n, seconds in least.items()]
        axes.plot(marks, list(least), "|", color=INK, markersize=13, label="its time at the roof")
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), borderpad=0)
    axes.set_yticks(places, [bar.label for bar in bars])
    axes.set(ylim=(len(bars) - 0.4, -0.6), xlim=(0, 1.25 * max(times)), xticks=[])
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(length=0)
