"""The candidates of a search: the values of a recipe's parameters, or of the rules'."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import islice, product
from numbers import Number, Real
from typing import Any

import numpy as np

from polyfuse.errors import TransformError, TuningError, first_line
from polyfuse.ir.kernel import Kernel
from polyfuse.program.winners.records import RULES, Point, Trial, Winner, spell
from polyfuse.schedule import DEFAULT_RULES, ScheduleRule, autoschedule
from polyfuse.target import Strided, Target
from polyfuse.transform.recipes import Recipe
from polyfuse.tune.digests import code_digest
from polyfuse.version import __version__

Axes = Mapping[str, Sequence[str]]
"""The labels of the values to try for each parameter, sorted by the parameter's name."""


class Space(ABC):
    name: str
    starts_from_rules = False
    """Whether the default is the schedule that the built-in rules find by themselves."""

    def __init__(self, choices: Mapping[str, Sequence[Any]], defaults: Mapping[str, Any]) -> None:
        self._values: dict[str, dict[str, Any]] = {name: {} for name in sorted(choices)}
        self._axes = {
            name: list(dict.fromkeys(self._label(name, value) for value in choices[name]))
            for name in self._values
        }
        # A default need not be among the values that are worth trying.
        self._defaults = {name: self._label(name, defaults[name]) for name in self._values}

    def _label(self, name: str, value: Any) -> str:
        known, text = self._values[name], getattr(value, "__name__", None) or repr(value)
        if isinstance(value, set | frozenset):
            text = f"{{{', '.join(sorted(map(repr, value)))}}}"
        if " at 0x" in text or (text in known and code_digest(known[text]) != code_digest(value)):
            text = f"<{type(value).__name__} {code_digest(value)[:8]}>"
        known[text] = value
        return text

    def values(self, point: Point) -> dict[str, Any]:
        return {name: self._values[name][label] for name, label in point}

    def __contains__(self, point: Point) -> bool:
        return all(label in self._values.get(name, ()) for name, label in point)

    def is_numeric(self, name: str) -> bool:
        values = self._values[name].values()
        return all(isinstance(value, Real) and not isinstance(value, bool) for value in values)

    def in_order(self, name: str, labels: Iterable[str]) -> list[str]:
        """Numbers from the least to the greatest, and other values as they were declared."""
        known = self._values[name]
        return sorted(labels, key=known.__getitem__ if self.is_numeric(name) else list(known).index)

    def default(self, names: Iterable[str]) -> Point:
        return tuple((name, self._defaults[name]) for name in names)

    def is_default(self, point: Point) -> bool:
        return point == self.default(dict(point))

    def allows(self, point: Point) -> bool:
        return True

    def points(self, axes: Axes) -> Iterator[Point]:
        return filter(self.allows, (tuple(zip(axes, each)) for each in product(*axes.values())))

    def axes(self, kernel: Kernel, target: Target) -> Axes:
        return self._axes

    def is_searched(self, winner: Winner, trials: Mapping[Point, Trial]) -> bool:
        """Whether the search that found the winner has left no candidate out."""
        return winner.exhaustive

    def needs_trial(self, point: Point, trials: Mapping[Point, Trial]) -> bool:
        """Whether a duplicate has become the default, or lost its original, as a list changed."""
        if (trial := trials[point]).status != "duplicate":
            return False
        originals = (each.code for each in trials.values() if each.status != "duplicate")
        return self.is_default(point) or trial.code not in originals

    def has_default_of(self, winner: Winner, trials: Mapping[Point, Trial]) -> bool:
        """Whether the winner was compared with the present default."""
        return True

    def former_digest(self) -> str:
        """That under which release 0.1 filed its searches."""
        return self.digest()

    @abstractmethod
    def digest(self) -> str: ...

    @abstractmethod
    def apply(self, kernel: Kernel, target: Target, point: Point) -> Kernel: ...


class RecipeSpace(Space):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe.parameters, recipe.defaults)
        self._recipe, self.name = recipe, recipe.name

    def allows(self, point: Point) -> bool:
        try:
            return self._recipe.allows({**self._recipe.defaults, **self.values(point)})
        except Exception as error:
            raise TuningError(
                f"A constraint of the recipe {self.name} raised {type(error).__name__} for "
                f"{spell(point)}: {first_line(error)}"
            ) from error

    def is_searched(self, winner: Winner, trials: Mapping[Point, Trial]) -> bool:
        if trials:
            return all(point in trials for point in self.points(self._axes))
        # An imported winner comes with no trials but their number.
        beyond = islice(self.points(self._axes), winner.trials, None)
        return winner.exhaustive and next(beyond, None) is None

    def has_default_of(self, winner: Winner, trials: Mapping[Point, Trial]) -> bool:
        default = trials.get(self.default(self._axes))
        return not trials or (
            default is not None and default.final_seconds == winner.default_seconds
        )

    def digest(self) -> str:
        """A plain value is named in full by its trials' labels, so its list may change."""
        recipe = self._recipe
        others = {n: [x for x in xs if not _is_plain(x)] for n, xs in recipe.parameters.items()}
        return code_digest(recipe.function, recipe.constraints, others)

    def former_digest(self) -> str:
        return code_digest(self._recipe)

    def apply(self, kernel: Kernel, target: Target, point: Point) -> Kernel:
        return self._recipe(kernel, **self.values(point))


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list | set | frozenset):
        return all(map(_is_plain, value))
    is_dtype = isinstance(value, type) and issubclass(value, np.generic)
    return is_dtype or isinstance(value, Number | str | np.generic | np.dtype | None)


class RuleSpace(Space):
    """The parameters of the rules that apply to a kernel, as `Rule.parameter`.

    A rule of the caller's own is tried before the built-in ones, and is the only one to be tuned.
    """

    def __init__(self, own: ScheduleRule | None, layouts: Mapping[str, Strided]) -> None:
        self._layouts = layouts
        self._overruled: dict[tuple[Kernel, Target], set[str]] = {}
        self._own, self.starts_from_rules = own, own is None
        self.name = RULES if own is None else own.name
        pairs = [(rule, name) for rule in self._tuned() for name in rule.parameters]
        super().__init__(
            {f"{rule.name}.{name}": rule.parameters[name] for rule, name in pairs},
            {f"{rule.name}.{name}": rule.values[name] for rule, name in pairs},
        )

    def _tuned(self) -> Sequence[ScheduleRule]:
        return DEFAULT_RULES if self._own is None else [self._own]

    def _left_out(self, kernel: Kernel, target: Target) -> set[str]:
        """The built-in rules that apply, but that the cost model passes over."""
        if (kernel, target) not in self._overruled:
            chosen = self._applied(kernel, target, None) if self._own is None else None
            left_out = self._overruled[kernel, target] = set()
            while chosen is not None:
                rules = [rule for rule in DEFAULT_RULES if rule.name not in left_out]
                if not (others := self._applied(kernel, target, rules) - chosen):
                    break
                left_out |= others
        return self._overruled[kernel, target]

    def _applied(self, kernel: Kernel, target: Target, rules: Any) -> set[str]:
        lines = _new_notes(kernel, autoschedule(kernel, target, rules, layouts=self._layouts))
        return {rule.name for rule in DEFAULT_RULES if f"{rule!r} applied" in lines}

    def _schedule(
        self, kernel: Kernel, target: Target, point: Point
    ) -> tuple[Kernel, dict[str, str | None]]:
        """The kernel, and for each rule that had its say None if it applied, or else why not."""
        left_out = self._left_out(kernel, target)
        tuned = {rule.name: copy(rule) for rule in self._tuned() if rule.name not in left_out}
        for qualified, value in self.values(point).items():
            owner, _, name = qualified.rpartition(".")
            tuned[owner].values = {**tuned[owner].values, name: value}
        others = () if self._own is None else DEFAULT_RULES
        result = autoschedule(kernel, target, [*tuned.values(), *others], layouts=self._layouts)
        lines = _new_notes(kernel, result)
        verdicts: dict[str, str | None] = {}
        for name, rule in tuned.items():
            if any(line.startswith(f"{rule!r} applied") for line in lines):
                verdicts[name] = None
            elif refusals := [line for line in lines if line.startswith(f"{name} declined")]:
                verdicts[name] = refusals[0]
        return result, verdicts

    def axes(self, kernel: Kernel, target: Target) -> Axes:
        verdicts = self._schedule(kernel, target, ())[1]
        applied = {name for name, refusal in verdicts.items() if refusal is None}
        # The caller's own rule may decline at its default values only.
        applied |= set() if self._own is None else {self._own.name}
        return {name: axis for name, axis in self._axes.items() if _owner(name) in applied}

    def digest(self) -> str:
        rules = [(type(rule), rule.parameters, rule.values) for rule in self._tuned()]
        return code_digest(__version__, rules)

    def apply(self, kernel: Kernel, target: Target, point: Point) -> Kernel:
        result, verdicts = self._schedule(kernel, target, point)
        for name in {_owner(name) for name, _ in point} if self._own is None else [self._own.name]:
            if refusal := verdicts.get(name, f"{name} has no loops to schedule on this device."):
                raise TransformError(refusal)
        return result


def _new_notes(kernel: Kernel, result: Kernel) -> list[str]:
    return [line.strip() for note in result.notes[len(kernel.notes) :] for line in note.split("\n")]


def _owner(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def as_space(recipe: Any, layouts: Mapping[str, Strided] | None = None) -> Space:
    if isinstance(recipe, Recipe):
        return RecipeSpace(recipe)
    if isinstance(recipe, type) and issubclass(recipe, ScheduleRule):
        return RuleSpace(recipe(), layouts or {})
    if recipe is None or isinstance(recipe, ScheduleRule):
        return RuleSpace(recipe, layouts or {})
    if isinstance(recipe, Kernel):
        advice = "Pass the recipe itself, after the kernel: pf.tune(kernel, recipe)."
    elif callable(recipe):
        advice = "Give it the values to try, as in @pf.recipe(tile=[8, 16, 32])."
    else:
        advice = 'Sizes go by name: pf.tune(kernel, parameters={"n": 1024}).'
    raise TuningError(f"A {type(recipe).__name__} is neither a recipe nor a rule. {advice}")
