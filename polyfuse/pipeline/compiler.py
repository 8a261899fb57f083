"""Checking a list of operators, and fusing it by rules."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyfuse.errors import CompileError, PolyfuseError, first_line
from polyfuse.pipeline.neighbours import with_neighbours_fused
from polyfuse.pipeline.operators import Operator, parameter_names, parameters_of, type_name, unfused

Check = Callable[[list[Operator]], Any]
_REWRITES_PER_OPERATOR = 100


@dataclass(frozen=True)
class FusionRule:
    """Replaces consecutive operators, of the classes in `pattern`, by one.

    `guard` and `build` take the list of those operators. `guard` says whether the rule applies,
    and may be None. Of the rules that match at one position, the highest `priority` wins.
    """

    pattern: Sequence[Any]
    guard: Callable[[list[Any]], bool] | None = None
    build: Callable[[list[Any]], Operator] | None = None
    priority: float = 0

    def __post_init__(self) -> None:
        try:
            for kinds in self.pattern:
                isinstance(None, kinds)
            is_pattern = isinstance(self.pattern, Sequence) and len(self.pattern) > 0
        except TypeError:
            is_pattern = False
        if not is_pattern:
            raise CompileError(
                f"A rule's pattern is a tuple of one or more classes, not {self.pattern!r}."
            )
        if not callable(self.build) or not (self.guard is None or callable(self.guard)):
            raise CompileError("A rule's build and guard must be functions of the operators.")
        if not isinstance(self.priority, int | float):
            raise CompileError(f"A rule's priority must be a number, not {self.priority!r}.")

    def matches(self, window: list[Operator]) -> bool:
        return (
            len(window) == len(self.pattern)
            and all(map(isinstance, window, self.pattern))
            and (self.guard is None or bool(_called(self.guard, "The guard", list(window))))
        )


class Compiler:
    """Fusion rules and validity checks, and the types that a pipeline may start with."""

    def __init__(self, input_types: Iterable[Hashable] | None = None) -> None:
        input_types = [input_types] if isinstance(input_types, str) else input_types
        self._input_types = None if input_types is None else tuple(input_types)
        self._rules: list[FusionRule] = []
        self._checks: list[Check] = []
        self._reorderings: list[Callable[[list[Operator]], list[Operator]]] = []
        """For operators whose meaning is not "in sequence". They apply even without fusion."""

    def register_fusion_rule(self, rule: FusionRule) -> None:
        """Among rules of equal priority, the one that was registered first wins."""
        if not isinstance(rule, FusionRule):
            raise CompileError(f"{rule!r} is not a FusionRule.")
        self._rules.append(rule)

    def register_validity_check(self, check: Check) -> Check:
        """`check` takes the typed operators, and raises a `CompileError` or returns False."""
        if not callable(check):
            raise CompileError(f"A validity check is a function of the operators, not {check!r}.")
        self._checks.append(check)
        return check

    def compile(self, ops: Iterable[Operator], input_type: Hashable = None) -> list[Operator]:
        """The operators that a pipeline would run: checked, and then fused."""
        ops = as_operators(ops)
        whole = self._joined(op.family for op in ops)
        return whole._fuse(whole._check(ops, input_type))[0]

    def _check(self, written: list[Operator], input_type: Hashable) -> list[Operator]:
        """Copies of the operators, each with one input type and one output type."""
        first = self._first_type(written[0], input_type)
        ops = _typed(written, first)
        for check in self._checks:
            verdict = _called(check, "The validity check", list(ops))
            if verdict is False or verdict is np.False_:
                raise CompileError(f"The validity check {_name(check)} refuses {ops}.")
        for reorder in self._reorderings:
            written = reorder(written)
        return _typed(written, first)

    def _joined(self, others: Iterable[Compiler | None]) -> Compiler:
        """A new compiler with the rules and checks of this one, and then those of the others."""
        result = Compiler()
        for each in dict.fromkeys([self, *filter(None, others)]):
            result._input_types = result._input_types or each._input_types
            result._rules += [rule for rule in each._rules if rule not in result._rules]
            result._checks += [check for check in each._checks if check not in result._checks]
            result._reorderings += [r for r in each._reorderings if r not in result._reorderings]
        return result

    def _first_type(self, first: Operator, given: Hashable) -> Hashable:
        allowed, own = self._input_types, _accepted(first, 0)
        if given is not None:
            if allowed is not None and given not in allowed:
                raise CompileError(
                    f"A pipeline's input is {type_name(allowed)}, but input_type is {given!r}."
                )
            return given
        choices = own if allowed is None else tuple(t for t in own if t in allowed)
        if not choices:
            raise CompileError(
                f"{_place(first, 0)} expects {type_name(own)}, but a pipeline's input is "
                f"{type_name(allowed)}."
            )
        if len(choices) > 1:
            raise CompileError(
                f"{_place(first, 0)} accepts {type_name(choices)}. Say which with input_type=."
            )
        return choices[0]

    def _fuse(
        self, ops: Sequence[Operator], late: Set[str] = frozenset()
    ) -> tuple[list[Operator], set[str]]:
        """The operators to run, and the parameters of those that rules replaced or made.

        `late` are the parameters that a call gives. The rules don't get to see values for them.
        """
        ops, rewritten = [op._without(late) for op in ops], set()
        rules = sorted(self._rules, key=lambda rule: -rule.priority)
        longest = max((len(rule.pattern) for rule in rules), default=1)
        position, rewrites_left = 0, _REWRITES_PER_OPERATOR * len(ops)
        while position < len(ops):
            windows = ((rule, ops[position : position + len(rule.pattern)]) for rule in rules)
            built = ((run, _applied(rule, run, position, late)) for rule, run in windows)
            match = next(((run, op) for run, op in built if op is not None), None)
            if match is None:
                position += 1
                continue
            window, op = match
            if not rewrites_left:
                raise CompileError(
                    f"The rules keep rewriting {_place(window[0], position)}. Add a guard, so "
                    "that a rule doesn't match its own result."
                )
            rewrites_left -= 1
            if unfused([op]) != unfused(window):
                rewritten |= parameter_names([op, *window])
            op = op._with(_positions=tuple(n for old in window for n in old._positions))
            ops = [*ops[:position], op, *ops[position + len(window) :]]
            position = max(position - longest + 1, 0)
        return with_neighbours_fused(ops), rewritten


def as_operators(ops: Iterable[Operator]) -> list[Operator]:
    if not isinstance(ops, Iterable):
        raise CompileError(f"A pipeline is a list of operators, not {ops!r}.")
    ops = list(ops)
    if not ops:
        raise CompileError("A pipeline needs at least one operator.")
    for position, op in enumerate(ops):
        if isinstance(op, type) and issubclass(op, Operator):
            raise CompileError(f"Operator {position} is a class. Write {op.__name__}().")
        if not isinstance(op, Operator):
            raise CompileError(f"Operator {position} is {op!r}, which is not an Operator.")
    return ops


def _place(op: Operator, position: int) -> str:
    return f"Operator {position} ({op.name})"


def _accepted(op: Operator, position: int) -> tuple[Hashable, ...]:
    if op.input_type is None:
        raise CompileError(f"{_place(op, position)} must set input_type.")
    return tuple(op.input_type) if isinstance(op.input_type, tuple | list) else (op.input_type,)


def _given(op: Operator, found: Hashable) -> Operator:
    return op._with(
        input_type=found, output_type=found if op.output_type is None else op.output_type
    )


def _typed(ops: Sequence[Operator], found: Hashable) -> list[Operator]:
    typed: list[Operator] = []
    for position, op in enumerate(ops):
        if found not in _accepted(op, position):
            source = f"from {typed[-1].name}" if typed else "as the pipeline's input"
            raise CompileError(
                f"{_place(op, position)} expects {type_name(op.input_type)}, but found "
                f"{type_name(found)} {source}."
            )
        typed.append(_given(op, found))
        found = typed[-1].output_type
    return typed


def _applied(
    rule: FusionRule, window: list[Operator], position: int, late: Set[str]
) -> Operator | None:
    """The operator that the rule puts in the window's place, if it applies."""
    try:
        if not rule.matches(window):
            return None
        op = _built(rule, window, position)
        return _inheriting(op, window, position, late) if _takes(late, op, window) else None
    except PolyfuseError:
        # The rule needs a value that only the call has.
        if late:
            return None
        raise


def _takes(late: Set[str], op: Operator, window: list[Operator]) -> bool:
    """Whether a call's values reach the operator just as they would have reached the window."""

    def uses(ops: list[Operator]) -> set[Any]:
        return {
            (parameter.name, parameter.dtype is None or np.dtype(parameter.dtype).str)
            for parameter in parameters_of(ops)
            if parameter.name in late
        }

    fixed = {name for part in unfused([op]) for name in part.values}
    return late.isdisjoint(fixed) and uses([op]) == uses(window)


def _built(rule: FusionRule, window: list[Operator], position: int) -> Operator:
    """The rule's operator, with the types of those that it replaces."""
    assert rule.build is not None
    op = _called(rule.build, "The builder", list(window))
    replaced = _run_of(window, position)
    if not isinstance(op, Operator):
        raise CompileError(f"The rule for {replaced} built {op!r}, which is not an Operator.")
    wanted = window[0].input_type, window[-1].output_type
    op = _given(op, wanted[0]) if wanted[0] in _accepted(op, position) else op
    if (op.input_type, op.output_type) != wanted:
        raise CompileError(
            f"The rule for {replaced} built {op.name}, from {type_name(op.input_type)} to "
            f"{type_name(op.output_type)}, but {' to '.join(map(type_name, wanted))} is expected."
        )
    return op


def _inheriting(op: Operator, window: list[Operator], position: int, late: Set[str]) -> Operator:
    """The operator with the window's construction values, where it has none of its own."""
    inherited = {}
    for name in op._declared().keys() - op.values.keys() - late:
        olds = [parameter.default for parameter in parameters_of(window) if parameter.name == name]
        if len({id(v) if hasattr(v, "__len__") else v for v in olds}) > 1:
            raise CompileError(
                f"{_run_of(window, position)} have different values of {name!r}. The rule must "
                f"give {op.name} one."
            )
        if olds and olds[0] is not None:
            inherited[name] = olds[0]
    return op._with(_values={**inherited, **op.values})


def _run_of(window: list[Operator], position: int) -> str:
    return f"{', '.join(old.name for old in window)} at position {position}"


def _called(function: Callable[[list[Operator]], Any], role: str, ops: list[Operator]) -> Any:
    try:
        return function(ops)
    except PolyfuseError:
        raise
    except Exception as error:
        raise CompileError(
            f"{role} {_name(function)} raised {type(error).__name__} on {ops}: {first_line(error)}"
        ) from error


def _name(function: Any) -> str:
    return getattr(function, "__name__", repr(function))
