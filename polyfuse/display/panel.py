"""The widget that `interact` returns. Importing this needs ipywidgets."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import ipywidgets
from IPython import get_ipython

from polyfuse.display.iteration_space import iteration_space
from polyfuse.display.kernel_view import Source, nest_html, steps_html
from polyfuse.display.markup import Html, element, join, note, table, view
from polyfuse.display.measuring import measure
from polyfuse.display.profiles import Profile
from polyfuse.errors import IllegalTransform, PolyfuseError, PolyfuseWarning
from polyfuse.formatting import format_seconds
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.steps import EVIDENCE
from polyfuse.runtime.devices import get_device
from polyfuse.transform.recipes import Recipe


@dataclass
class _Attempt:
    """What one choice of values gave."""

    values: dict[str, Any]
    kernel: Kernel | None = None
    error: Exception | None = None
    """Why there is no kernel, or else why it has no time."""
    profile: Profile | None = None
    remarks: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.values.items())

    @property
    def problem(self) -> str:
        if self.error is None or isinstance(self.error, PolyfuseError):
            return str(self.error or "")
        return f"{type(self.error).__name__}: {self.error}"

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Errors and warnings belong in the panel: Jupyter hides those of a widget's callback."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PolyfuseWarning)
            try:
                yield
            except Exception as error:
                self.error = error
        self.remarks += [str(warning.message) for warning in caught]


class Panel(ipywidgets.VBox):
    def __init__(
        self, kernel: Kernel, recipe: Recipe, parameters: Mapping[str, Any] | None, device: Any
    ) -> None:
        super().__init__()
        self._written, self._recipe = kernel, recipe
        self._parameters, self._device = parameters, device
        self._choices = {
            name: _with_default(values, recipe.defaults[name])
            for name, values in recipe.parameters.items()
        }
        self._controls = {
            name: _control(name, values, recipe.defaults[name])
            for name, values in self._choices.items()
        }
        self._attempts: dict[tuple[int, ...], _Attempt] = {}
        self._timed = ipywidgets.Checkbox(True, description="measure the time", indent=False)
        self._verdict, self._code, self._source, self._times = (ipywidgets.HTML() for _ in range(4))
        tabs = ipywidgets.Tab([self._code, self._source, self._times])
        tabs.titles = ("Loop nest", "Source", "Times")
        self.children = [*self._controls.values(), self._timed, self._verdict, tabs]
        self._inputs = (*self._controls.values(), self._timed)
        for control in self._inputs:
            control.observe(lambda _: self._update(), "value")
        self._start(get_ipython())

    def _start(self, shell: Any) -> None:
        """In a notebook the first timing waits for the cell's end, so that the panel shows."""

        def finish() -> None:
            shell.events.unregister("post_execute", finish)
            self._update()

        is_notebook = hasattr(shell, "kernel")
        self._update(may_time=not is_notebook)
        if is_notebook:
            shell.events.register("post_execute", finish)

    @property
    def values(self) -> dict[str, Any]:
        return {name: self._choices[name][c.value] for name, c in self._controls.items()}

    @property
    def kernel(self) -> Kernel | None:
        return self._current.kernel

    def _update(self, *, may_time: bool = True) -> None:
        key = tuple(control.value for control in self._controls.values())
        self._current = attempt = self._attempts.get(key) or _Attempt(self.values)
        try:
            # The browser would let a control move on, beside the results for its old value.
            self._disable(True)
            if key not in self._attempts:
                self._verdict.value = view(note("Checking..."))
                self._code.value = self._source.value = ""
                with attempt.recording():
                    attempt.kernel = self._recipe(self._written, **attempt.values)
                self._attempts[key] = attempt
            self._code.value, self._source.value = map(view, self._listings(attempt))
            if may_time and self._timed.value and not (attempt.error or attempt.profile):
                self._verdict.value = view(self._summary("timing..."))
                self._time(attempt)
        finally:
            # An interrupt must not leave the verdict on other values standing.
            self._verdict.value = view(self._summary(self._speed()))
            self._times.value = view(self._ranking())
            self._disable(False)

    def _disable(self, is_disabled: bool) -> None:
        for control in self._inputs:
            control.disabled = is_disabled

    def _time(self, attempt: _Attempt) -> None:
        earlier = [each.profile.sizes for each in self._attempts.values() if each.profile]
        with attempt.recording():
            sizes = earlier[0] if earlier else None
            attempt.profile = measure(attempt.kernel, self._parameters, self._device, sizes)

    def _listings(self, attempt: _Attempt) -> tuple[Html, Html]:
        kernel, nothing = attempt.kernel, note("These values give no kernel.")
        if kernel is None:
            if isinstance(attempt.error, IllegalTransform):
                with suppress(PolyfuseError):
                    return iteration_space(attempt.error).picture(), nothing
            return nothing, nothing
        target = None
        with suppress(PolyfuseError):
            target = get_device(self._device).target
        first = len(self._written.steps)
        nest = join([nest_html(kernel), steps_html(kernel.steps[first:], first + 1)])
        return nest, Source(kernel, target).html(is_folded=False)

    def _legality(self) -> tuple[str, str]:
        """A word, and its style."""
        kernel, error = self._current.kernel, self._current.error
        if kernel is None:
            is_refusal = isinstance(error, PolyfuseError)
            return "refused" if is_refusal else "error" if error else "interrupted", "bad"
        evidence = (step.evidence for step in kernel.steps)
        weakest = max(evidence, key=EVIDENCE.index, default="proved")
        if weakest == "asserted":
            return "not checked", "bad"
        return f"legal: {weakest}", "good" if weakest == "proved" else "doubtful"

    def _speed(self) -> str:
        measured = self._current.profile
        if measured is None:
            return ""
        rate = f", {measured.gflops:.3g} GFLOP/s" if measured.gflops else ""
        where = f" at {measured.setting}" if measured.setting else ""
        return f"{format_seconds(measured.seconds)}{rate}, {measured.bandwidth:.3g} GB/s{where}"

    def _summary(self, speed: str) -> Html:
        attempt, (word, style) = self._current, self._legality()
        problem = element("pre", attempt.problem, style="message") if attempt.error else ""
        heading = element("div", element("span", word, style=f"badge {style}"), " ", speed)
        return join([heading, problem, *map(note, dict.fromkeys(attempt.remarks))])

    def _ranking(self) -> Html:
        timed = [(a.profile.timing, a) for a in self._attempts.values() if a.profile]
        timed.sort(key=lambda pair: pair[0].median)
        rows = [
            (
                element("b" if attempt is self._current else "span", attempt.label),
                format_seconds(timing.median),
                " to ".join(map(format_seconds, timing.quartiles)),
                f"{timing.median / timed[0][0].median:.2f}x",
            )
            for timing, attempt in timed
        ]
        header = ("values", "time", "quartiles", "of the best")
        return table(header, rows, range(1, 4)) if rows else note("Nothing has been timed.")

    def __repr__(self) -> str:
        attempt = self._current
        heading = f"{self._recipe.name}({attempt.label}): {self._legality()[0]}"
        parts = [heading, self._speed(), attempt.problem, *attempt.remarks, attempt.kernel]
        return "\n".join(str(part) for part in parts if part)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        # ipywidgets would cut the text short.
        return {**super()._repr_mimebundle_(**options), "text/plain": repr(self)}


def _with_default(values: Sequence[Any], default: Any) -> list[Any]:
    choices = (
        list(values) if any(v is default or v == default for v in values) else [default, *values]
    )
    return sorted(choices) if _are_numbers(choices) else choices


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, Real) and not isinstance(value, bool) for value in values)


def _control(name: str, values: Sequence[Any], default: Any) -> Any:
    """Its value is a position in `values`, since ipywidgets takes None for "no choice"."""
    settings = {
        "options": [(str(value), position) for position, value in enumerate(values)],
        "value": values.index(default),
        "description": name,
        "style": {"description_width": f"{max(len(name) + 2, 12)}ch"},
    }
    if _are_numbers(values) and len(values) > 1:
        return ipywidgets.SelectionSlider(continuous_update=False, **settings)
    return ipywidgets.Dropdown(**settings)
