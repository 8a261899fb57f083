"""Leaving a segment: how Python's objects are made of the numbers and arrays that it hands over."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polyfuse.imperative.ir.expressions import Expr, dtype_of
from polyfuse.imperative.ir.statements import Append, ArrayDescriptor
from polyfuse.imperative.python.frames import Attribute
from polyfuse.imperative.python.inputs import GuardedObject, Inputs
from polyfuse.imperative.python.joins import MaybeUnbound
from polyfuse.imperative.python.objects import is_constant
from polyfuse.imperative.values.builder import Unsupported
from polyfuse.imperative.values.symbolic import Array, Number, number_from
from polyfuse.tracing.state.effects import Outcome, Template
from polyfuse.tracing.state.pytrees import MISSING


class SegmentExit(NamedTuple):
    """One way out of a segment."""

    how: str | None
    """"return", "break" or "continue", or None at the end of its statements."""
    result: Template
    cells: list[tuple[int, Template]]
    effects: list[Template]
    number_count: int

    def finish(self, values: list[Any], registers: list[Any], cells: Sequence[Any]) -> Any:
        outcome = Outcome(registers, values, values[self.number_count :], {})
        for effect in self.effects:
            effect(outcome)
        for position, template in self.cells:
            if (value := template(outcome)) is not MISSING:
                cells[position].cell_contents = value
            else:
                del cells[position].cell_contents
        return self.result(outcome)


class ListItem(NamedTuple):
    """How the values of one `append` in the log become an item."""

    register: int
    """That of the list."""
    item: Template
    number_count: int
    value_count: int
    kind: Any
    """If the item is its one number: the type."""


def perform_appends(log: list[Any], endings: Sequence[Any], registers: list[Any]) -> None:
    """The log has the number of a statement and then its values, for each item. It ends with 0."""
    first = endings[log[0]].receiver
    stride = first.value_count + 1
    if first.kind and all(map(log[0].__eq__, log[:-1:stride])):
        registers[first.register].extend(map(first.kind, log[1::stride]))
        return
    start = 0
    while number := log[start]:
        register, item, number_count, value_count, _ = endings[number].receiver
        values = log[start + 1 : (start := start + 1 + value_count)]
        registers[register].append(item(Outcome(registers, values, values[number_count:], {})))


def list_item(inputs: Inputs, owner: GuardedObject, value: Any) -> Append:
    _require_settled(value)
    templates = SegmentTemplates(inputs)
    item, numbers, arrays = templates.of(value), templates.numbers, templates.arrays
    is_plain = type(value) is Number and len(value.kinds) == 1
    kind = value.kind if is_plain and dtype_of(value.expr) == value.dtype else None
    receiver = ListItem(owner.register.number, item, len(numbers), len(numbers) + len(arrays), kind)
    return Append(receiver, numbers, arrays)


def _require_settled(value: Any) -> None:
    """What the segment does to an item after appending it must show in the list too."""
    if type(value) in (list, dict):
        raise Unsupported(f"it appends a new {type(value).__name__} to a list")
    if type(value) is Array:
        value.scope = -1
    for each in value if isinstance(value, tuple) else ():
        _require_settled(each)


class SegmentTemplates:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.numbers: list[Expr] = []
        self.arrays: list[ArrayDescriptor] = []
        self._known: dict[int, tuple[Any, Template]] = {}

    def of(self, value: Any) -> Template:
        if id(value) not in self._known:
            self._known[id(value)] = value, self._new(value)
        return self._known[id(value)][1]

    def _new(self, value: Any) -> Template:
        kind = type(value)
        register = (
            value.register if kind is GuardedObject else self._inputs.originals.get(id(value))
        )
        if register is not None:
            return lambda outcome: outcome.registers[register.number]
        if kind is Number:
            make = number_from(value, len(self.numbers))
            self.numbers += value.expr, value.tag
            return lambda outcome: make(outcome.scalars)
        if kind is Array:
            position = len(self.arrays)
            self.arrays.append(value.window)
            return lambda outcome: outcome.arrays[position]
        if kind is MaybeUnbound:
            bound, flag = self.of(value.value), self.of(Number(value.is_bound, bool))
            return lambda outcome: bound(outcome) if flag(outcome) else MISSING
        if kind in (tuple, list, dict) or hasattr(kind, "_fields"):
            return self._of_container(value)
        if not (value is MISSING or is_constant(value) or _is_library(value)):
            raise Unsupported("it hands a function, a range or an iterator back to Python")
        return lambda outcome: value

    def _of_container(self, value: Any) -> Template:
        kind, key = type(value), id(value)
        items = list(map(self.of, value.items() if kind is dict else value))

        make = getattr(kind, "_make", kind)

        def build(outcome: Outcome) -> Any:
            if key not in outcome.built:
                outcome.built[key] = make([item(outcome) for item in items])
            return outcome.built[key]

        return build

    def effect(self, owner: GuardedObject, key: Any, value: Any) -> Template:
        write, name = (setattr, key.name) if isinstance(key, Attribute) else (operator.setitem, key)
        holder, new = self.of(owner), self.of(value)

        def perform(outcome: Outcome) -> None:
            if (item := new(outcome)) is not MISSING:
                write(holder(outcome), name, item)

        return perform


def _is_library(value: Any) -> bool:
    return isinstance(value, type(np)) or (callable(value) and hasattr(value, "__name__"))
