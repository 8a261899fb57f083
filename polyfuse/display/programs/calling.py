"""Repeating a call on copies of its arguments."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from polyfuse.display.programs.reports import unbound
from polyfuse.errors import ArgumentError
from polyfuse.program.program import Program
from polyfuse.runtime.layouts import Placement, is_addressable
from polyfuse.testing.runners import with_strides
from polyfuse.tracing.state import pytrees


class Caller:
    """`parameters` is a dict of the arguments by name, or a tuple of them in order."""

    def __init__(self, subject: Any, parameters: Any) -> None:
        args, kwargs = _bound(subject, parameters)
        self.subject = unbound(subject)
        self._copies: dict[int, Any] = {}
        self._arrays: list[tuple[Any, Any]] = []
        """Each copy with its original."""
        self._contents: list[tuple[Any, Any]] = []
        """Each list and dict among the copies, with what it held at first."""
        self._written: list[tuple[Any, Any]] | None = None
        owner = () if self.subject is subject else (subject.__self__,)
        self._args, self._kwargs = self._copied(((*owner, *args), kwargs))
        named = parameters.items() if isinstance(parameters, Mapping) else (("", x) for x in args)
        self.setting = ", ".join(f"{n}{list(x.shape)}" for n, x in named if getattr(x, "shape", ()))

    def call(self) -> None:
        self.subject(*self._args, **self._kwargs)

    def restore(self) -> None:
        """A call on what the last one left might do other work, or drift to infinities."""
        if self._written is None:
            changed = [(own, x) for own, x in self._arrays if own.tobytes() != x.tobytes()]
            self._written = changed
        for own, original in self._written:
            own[...] = original
        for container, contents in self._contents:
            container.clear()
            (container.extend if type(container) is list else container.update)(contents)

    def _copied(self, value: Any) -> Any:
        """NumPy arrays keep their strides, since those decide which code runs."""
        kind = type(value)
        if id(value) in self._copies:
            return self._copies[id(value)]
        own: Any
        if isinstance(value, np.ndarray) and value.flags.writeable and not value.dtype.hasobject:
            is_plain = value.flags.forc or not is_addressable(value)
            own = value.copy("K") if is_plain else with_strides(value, Placement.of(value).strides)
            self._arrays.append((own, value))
            return self._copies.setdefault(id(value), own)
        if pytrees.is_tuple(value):
            return tuple.__new__(kind, map(self._copied, value))
        if isinstance(value, np.random.Generator):
            return self._copies.setdefault(id(value), copy.deepcopy(value))
        if kind is list:
            own = self._copies[id(value)] = []
            own += map(self._copied, value)
            self._contents.append((own, own.copy()))
        elif kind in pytrees.DICTS or _is_users_object(value):
            own = self._copies[id(value)] = copy.copy(value)
            members = own if kind in pytrees.DICTS else vars(own)
            members.update({key: self._copied(x) for key, x in members.items()})
            self._contents.append((members, dict(members)))
        return self._copies.get(id(value), value)


def _is_users_object(value: Any) -> bool:
    return (
        pytrees.is_record(type(value))
        and hasattr(value, "__dict__")
        and not isinstance(value, type)
    )


def _bound(subject: Any, parameters: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(parameters, Mapping | tuple):
        raise ArgumentError(
            "A function, a program or a pipeline is run on its arguments. Pass them in a dict, as "
            'in parameters={"x": x}, or in a tuple.'
        )
    args, kwargs = (parameters, {}) if isinstance(parameters, tuple) else ((), dict(parameters))
    if isinstance(subject, Program):
        return args, kwargs
    signature = inspect.signature(subject)
    for name, each in signature.parameters.items():
        if each.kind is each.POSITIONAL_ONLY and name in kwargs:
            args += (kwargs.pop(name),)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(f"parameters must hold the function's arguments: {error}.") from None
    return args, kwargs
