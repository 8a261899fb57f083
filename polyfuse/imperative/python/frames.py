"""The variables of the functions that are being interpreted, and of the objects around them."""

from __future__ import annotations

import ast
import builtins
import types
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from polyfuse.imperative.ir.buffers import Buffer
from polyfuse.imperative.ir.statements import Line
from polyfuse.imperative.ops.builtins import CountedItems, StaticIterator
from polyfuse.imperative.python.inputs import GuardedObject, Inputs
from polyfuse.imperative.python.joins import Join, Location, MaybeUnbound, Phis, Restart, State
from polyfuse.imperative.python.source import Definition
from polyfuse.imperative.values.builder import Builder, NeedsUnrolling, Unsupported, raises
from polyfuse.imperative.values.symbolic import Array
from polyfuse.tracing.state.pytrees import MISSING


class LoopTargets(NamedTuple):
    leave: Join
    go_on: Join


@dataclass(eq=False)
class Frame:
    function: GuardedObject | types.FunctionType
    """What has its globals and its closure. polyfuse's own functions need no guards."""
    names: frozenset[str]
    path: str
    """The calls and the unrolled iterations that lead to it."""
    parent: Frame | None = None
    returns: Join | None = None
    loops: list[LoopTargets] = field(default_factory=list)

    @property
    def code(self) -> types.CodeType:
        own = self.function
        return (own.value if isinstance(own, GuardedObject) else own).__code__


@dataclass(eq=False)
class Closure:
    """A function that the segment itself defines."""

    definition: Definition
    frame: Frame
    defaults: dict[str, Any]


class Attribute(NamedTuple):
    name: str


class _Origin(NamedTuple):
    value: Any = None
    scope: int = -1
    number: int = -1


class OpenLoop(NamedTuple):
    site: Hashable
    first: int
    carried: set[str]
    """The labels of the places that have a phi at its head."""


class Variables:
    def __init__(
        self, build: Builder, inputs: Inputs, names: Sequence[str], hints: dict[Any, Any]
    ) -> None:
        self.build, self.inputs, self.hints = build, inputs, hints
        self._positions = {name: n for n, name in enumerate(names)}
        self.root = self.frame = Frame(inputs.function, frozenset(names), "")
        self.state: State = {}
        self.phis = Phis(hints, self._initial)
        self.open_loops: list[OpenLoop] = []
        self.path = ""
        self.members: dict[str, tuple[GuardedObject, Any]] = {}
        """The object and the key of each place that has no frame, by its label."""
        self.pending_jumps: dict[Join, int] = {}
        """When the latest edge left for each join that is still to come."""
        self._origins: dict[int, _Origin] = {}
        self._frames = {"": self.root}

    def site(self, node: ast.AST) -> tuple[str, ast.AST]:
        return self.path, node

    def hint(self, site: Hashable, name: str, value: Any = True) -> Restart:
        self.hints[site, name] = value
        return Restart()

    def _initial(self, place: Location) -> Any:
        if place.frame is self.root:
            return self.inputs.local(self._positions[place.key], place.key)
        if place.label not in self.members:
            return MISSING
        owner, key = self.members[place.label]
        if isinstance(key, Attribute):
            return self.inputs.member(owner, key.name)
        return self.inputs.item(owner, key)

    def place_of(self, name: str) -> Location | None:
        frame: Frame | None = self.frame
        while frame is not None and name not in frame.names:
            frame = frame.parent
        return Location(frame, name, f"{frame.path}:{name}") if frame else None

    def place_labelled(self, label: str) -> Location:
        if label.startswith("."):
            return Location(None, label.rpartition(".")[2], label)
        path, _, name = label.rpartition(":")
        return Location(self._frames[path], name, label)

    def read(self, place: Location) -> Any:
        value = self.phis.read(self.state, place)
        if value is MISSING:
            raise Unsupported(f"it reads `{place.key}`, which has no value")
        if type(value) is MaybeUnbound:
            if place.frame is None:
                raise Unsupported(f"it reads `{place.key}`, which may have no value")
            message = f"cannot access local variable {place.key!r} where it has no value"
            self.build.require(value.is_bound, raises(UnboundLocalError, message))
            return value.value
        return value

    def lookup(self, name: str) -> Any:
        if place := self.place_of(name):
            return self.read(place)
        function = self.frame.function
        if not isinstance(function, GuardedObject):
            value = function.__globals__.get(name, vars(builtins).get(name, MISSING))
        elif name in function.value.__code__.co_freevars:
            if (position := self.inputs.shared_cell(function, name)) is not None:
                return self.read(self.place_labelled(f":{list(self._positions)[position]}"))
            value = self.inputs.free_name(function, name)
        else:
            value = self.inputs.global_name(function, name)
        if value is MISSING:
            raise Unsupported(f"the name {name!r} is not defined")
        return value

    def bind(self, name: str, value: Any) -> None:
        if (place := self.place_of(name)) is None:
            raise Unsupported(f"it assigns to the global or nonlocal name {name!r}")
        if isinstance(value, Array) and type(value.buffer) is Buffer and name.isascii():
            value.buffer.title = value.buffer.title or name
        self.write(place, value)

    def write(self, place: Location, value: Any) -> None:
        if isinstance(value, StaticIterator) or (
            isinstance(value, CountedItems) and value.is_iterator
        ):
            raise Unsupported("it keeps an iterator")
        for loop in self.open_loops:
            if self._origin(place.frame).number < loop.first and place.label not in loop.carried:
                known = self.hints.get((loop.site, "carries"), frozenset())
                self.hint(loop.site, "carries", known | {place.label})
        self.inputs.has_effects |= place.frame is None
        self.state[place] = value

    def made(self, value: Any) -> Any:
        """Note where a frame, a list or a dict is made."""
        self._origins[id(value)] = _Origin(value, self.build.scope, next(self.build.numbers))
        if isinstance(value, Frame):
            self._frames[value.path] = value
        return value

    def _origin(self, value: Any) -> _Origin:
        return self._origins.get(id(value), _Origin())

    def require_own(self, container: Any) -> None:
        """A list that the segment makes exists only while it is compiled, so all paths share it."""
        _, scope, number = self._origin(container)
        if scope != self.build.scope or any(n > number for n in self.pending_jumps.values()):
            raise NeedsUnrolling(f"it changes a {type(container).__name__} in a loop or a branch")

    def at(self, node: ast.stmt | ast.expr) -> None:
        if isinstance(self.frame.function, GuardedObject):
            self.build.line = Line(self.frame.code.co_filename, node.lineno)
