"""What `tune` returns for a function, a program or a pipeline."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from polyfuse.display.markup import Html, HtmlView, element, folded, join, note
from polyfuse.display.programs.breakdown import Breakdown
from polyfuse.display.programs.listing import Listing, badges, launches_named
from polyfuse.formatting import format_seconds, percentage
from polyfuse.tune.hotspots import Hotspot
from polyfuse.tune.result import TuningResult

_NATIVE = "native loops have no parameters. pf.from_python makes a kernel, which a recipe can take"


class CallTuningResult(HtmlView):
    def __init__(self, parts: Breakdown) -> None:
        self.name = parts.report.name
        self.searches: dict[int, TuningResult] = {}
        """By the number of the launch. Launches of one kernel share one."""
        self.skipped = {x.number: _NATIVE for x, spent in parts.launches.items() if not spent.steps}
        """Why each other launch was not tuned."""
        self.seconds: float | None = None
        """The time of a whole call with the winners. None after Ctrl-C."""
        self.default_seconds: float | None = None
        """And without them."""
        self.is_final = True
        self._shares = {x.number: own.seconds / parts.seconds for x, own in parts.launches.items()}
        self._lines = {launch.number: launch.lines for launch in parts.launches}
        self._listing = Listing(parts.report)

    def skip(self, spots: Iterable[Hotspot], reason: str) -> None:
        numbers = (number for spot in spots for number in spot.numbers)
        self.skipped |= {number: reason for number in numbers if number not in self.searches}

    def add(self, spot: Hotspot, found: TuningResult) -> None:
        for number in spot.numbers:
            self.searches.setdefault(number, found)
            self.skipped.pop(number, None)

    def _answer(self) -> str:
        if self.seconds is None or self.default_seconds is None:
            return f"The search for {self.name} did not end. The same call goes on from here."
        ours, theirs = map(format_seconds, (self.seconds, self.default_seconds))
        if not self.searches:
            return f"No launch of {self.name} was tuned. A call takes {ours}."
        if not any(each.changes_the_schedule for each in self.searches.values()):
            return f"No candidate beat the schedules that {self.name} had. A call takes {ours}."
        speedup = self.default_seconds / self.seconds
        return f"A call of {self.name} takes {ours}, {speedup:.2f}x the speed untuned ({theirs})."

    def _groups(self) -> Iterator[tuple[list[int], str, TuningResult | str]]:
        """The launches that have one outcome, the longest first, with their lines and share."""
        groups: dict[TuningResult | str, list[int]] = {}
        for number in sorted(self._shares):
            outcome = self.searches.get(number) or self.skipped.get(number, "its turn did not come")
            groups.setdefault(outcome, []).append(number)
        shares = {
            outcome: sum(map(self._shares.__getitem__, own)) for outcome, own in groups.items()
        }
        for outcome in sorted(groups, key=lambda each: -shares[each]):
            lines = self._listing.sources.named(x for n in groups[outcome] for x in self._lines[n])
            about = ", ".join(filter(None, [lines, f"{percentage(shares[outcome])} of the time"]))
            yield groups[outcome], about, outcome

    def __str__(self) -> str:
        lines = [self._answer()]
        for numbers, about, outcome in self._groups():
            lines.append(f"{launches_named(numbers)} ({about}):")
            own = [f"Not tuned: {outcome}."] if isinstance(outcome, str) else outcome.summary()
            lines += (f"  {line}" for line in own)
        return "\n".join(lines)

    def content(self) -> Html:
        parts = [element("div", element("b", self._answer())), self._listing.html()]
        for numbers, about, outcome in self._groups():
            head = join([badges(numbers), f"{about}. "])
            if isinstance(outcome, str):
                parts.append(note(head, f"Not tuned: {outcome}."))
            else:
                inside = element("div", outcome.content(), style="inset")
                parts.append(folded(join([head, outcome.summary()[0]]), inside))
        return join(parts)
