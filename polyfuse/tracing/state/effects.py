"""What a function does to the lists, dicts, objects and globals that it reaches.

Stand-ins are put into those objects for the trace. Afterwards each object is compared with what it
was, and put back. The differences are the *effects*, which every call repeats with real values.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np

from polyfuse.program.constants import snapshot_of
from polyfuse.tracing.arrays import Tracer, as_operand
from polyfuse.tracing.scalars import Scalar
from polyfuse.tracing.state import pytrees
from polyfuse.tracing.state.guards import Guards, Register
from polyfuse.tracing.state.purity import Purity, is_immutable, purity_of
from polyfuse.tracing.state.pytrees import MISSING
from polyfuse.tracing.state.sharing import share, stand_for
from polyfuse.tracing.tensors import TensorTracer
from polyfuse.tracing.trace import NeedsPython, Trace

Write = Callable[[Any, Any, Any], None]


class Outcome(NamedTuple):
    """The values of one call."""

    registers: list[Any]
    scalars: list[Any]
    arrays: Sequence[Any]
    built: dict[int, Any]


Template = Callable[[Outcome], Any]


class Effect(NamedTuple):
    register: int
    write: Write
    key: Template
    value: Template


class LogWasRead(BaseException):
    """The function must be traced again, with guards on the items of this list."""


class Log:
    """It stands for a list that is only appended to, so that the list's length is not guarded."""

    def __init__(self, register: Register, original: Any, trace: Trace) -> None:
        self._register, self._kind, self._trace = register, type(original), trace
        self._added: list[Any] = []

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def append(self, item: Any) -> None:
        self._added.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        self._added.extend(items)

    def __iadd__(self, items: Iterable[Any]) -> Log:  # type: ignore[misc]
        self.extend(items)
        return self

    def _read(self, *_: Any) -> NoReturn:
        raise self._trace.stop(LogWasRead(self._register.pattern))

    __getattr__ = __len__ = __iter__ = __reversed__ = __contains__ = __repr__ = _read
    __getitem__ = __setitem__ = __delitem__ = __reduce_ex__ = _read
    __add__ = __radd__ = __mul__ = __rmul__ = __imul__ = _read
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _read


share(Log)


def _extend(log: Any, _: Any, items: Any) -> None:
    log.extend(items)


class State:
    """The objects that a call reaches, as the function sees them while it is traced."""

    def __init__(
        self, guards: Guards, values: list[Any], leaves: dict[Register, Any], trace: Trace
    ) -> None:
        self._values = values
        self._holders = [(each, each.access) for each in guards.registers if each.access]
        self._logs = {log: Log(log, values[log.number], trace) for log in guards.logs}
        self._stand_ins = leaves | self._logs
        for register, stand_in in self._stand_ins.items():
            stand_for(stand_in, values[register.number])
        self.registers = {id(self.seen(each)): each.number for each in guards.registers}
        """By the id of what the function sees."""
        self.changes: list[tuple[int, Write, Any, Any]] = []

    def seen(self, register: Register) -> Any:
        if register not in self._stand_ins:
            value = self._values[register.number]
            if register.rebuild:
                items = list(register.items.values())
                if any(self.seen(each) is not self._values[each.number] for each in items):
                    value = register.rebuild(list(map(self.seen, items)))
            self._stand_ins[register] = value
        return self._stand_ins[register]

    @contextmanager
    def substituted(self) -> Iterator[None]:
        originals = self._snapshot()
        try:
            for holder, access in self._holders:
                for key, item in holder.items.items():
                    if self.seen(item) is not self._values[item.number]:
                        access.write(self._values[holder.number], key, self.seen(item))
            before = self._snapshot()
            yield
            self.changes = list(self._differences(before, self._snapshot()))
            for register, log in self._logs.items():
                self.changes += [(register.number, _extend, None, log._added)] * bool(log._added)
        finally:
            for number, write, key, value in list(self._differences(self._snapshot(), originals)):
                write(self._values[number], key, value)

    def _snapshot(self) -> list[dict[Any, Any]]:
        return [access.read(self._values[holder.number]) for holder, access in self._holders]

    def _differences(self, before: Any, after: Any) -> Iterator[tuple[int, Write, Any, Any]]:
        for (holder, access), old, new in zip(self._holders, before, after):
            if access is pytrees.SEQUENCE:
                if len(old) != len(new) or type(self._values[holder.number]) is set:
                    if not _are_identical(old.values(), new.values()):
                        yield holder.number, pytrees.refill, None, list(new.values())
                    continue
            elif access is pytrees.MAPPING and not _are_identical(old, list(new)[: len(old)]):
                yield holder.number, pytrees.refill, None, list(new.items())
                continue
            for key, value in new.items():
                if old.get(key, MISSING) is not value:
                    yield holder.number, access.write, key, value
            for key in old.keys() - new.keys():
                yield holder.number, access.write, key, MISSING


def _are_identical(items: Any, others: Any) -> bool:
    return len(items) == len(others) and all(map(operator.is_, items, others))


class Templates:
    """Turns what a trace made into what makes the like from an `Outcome`.

    Templates must be filled in the order in which they were made: an object is built where it
    first appears, and shared after that.
    """

    def __init__(self, trace: Trace, registers: dict[int, int]) -> None:
        self._trace, self._registers = trace, registers
        self._built: dict[int, Any] = {}
        self._positions: dict[int, int] = {}
        self.arrays: list[Tracer | TensorTracer] = []
        """The tracers that `Outcome.arrays` has the values of."""

    def of(self, value: Any) -> Template:
        kind, identity = type(value), id(value)
        if kind is Scalar:
            slot = as_operand(self._trace, value)._slot
            return lambda outcome: outcome.scalars[slot]
        if value is MISSING or is_immutable(value):
            return lambda _: value
        if (number := self._registers.get(identity)) is not None:
            return lambda outcome: outcome.registers[number]
        if kind is Tracer or kind is TensorTracer:
            as_operand(self._trace, value)
            position = self._positions.setdefault(identity, len(self.arrays))
            self.arrays += [value] * (position == len(self.arrays))
            return lambda outcome: outcome.arrays[position]
        if pytrees.is_tuple(value):
            items = list(map(self.of, tuple.__iter__(value)))
            return lambda outcome: tuple.__new__(kind, [item(outcome) for item in items])
        if identity in self._built:
            return lambda outcome: outcome.built[identity]
        if snapshot_of(value) or (isinstance(value, type) and purity_of(value) is Purity.PURE):
            return lambda _: value
        return self._of_new_object(value)

    def _of_new_object(self, value: Any) -> Template:
        identity = id(value)
        self._built[identity] = value
        found = self._unpack_array(value) if type(value) is np.ndarray else pytrees.unpack(value)
        if found is None:
            raise NeedsPython(f"it returns or stores a new {type(value).__name__}")
        make = found[0]
        writes = [(write, key, self._of_written(write, item)) for write, key, item in found[1]]

        def build(outcome: Outcome) -> Any:
            outcome.built[identity] = built = make()
            for write, key, item in writes:
                write(built, key, item(outcome))
            return built

        return build

    def _unpack_array(self, array: Any) -> tuple[Callable[[], Any], list[Any]] | None:
        if array.dtype.hasobject:
            return None
        if array.base is not None or not array.flags.writeable:
            self._trace.differs("it returns or stores a view of an array that is not traced")
        unused, saved = [array], array.copy("K")
        return (lambda: unused.pop() if unused else saved.copy("K")), []

    def _of_written(self, write: Write, value: Any) -> Template:
        return self.of(tuple(value) if write in (pytrees.refill, _extend) else value)

    def effect(self, register: int, write: Write, key: Any, value: Any) -> Effect:
        is_slot = hasattr(type(key), "__set__")
        name = (lambda _: key) if is_slot else self.of(key)
        return Effect(register, write, name, self._of_written(write, value))


def replay(effects: Iterable[Effect], outcome: Outcome) -> None:
    for register, write, key, value in effects:
        write(outcome.registers[register], key(outcome), value(outcome))
