"""Which of the user's expressions each node, and so each launch, comes from."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Iterable
from inspect import currentframe
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias

import numpy as np

from polyfuse import errors

LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (errors.__file__, np.__file__))

Stack: TypeAlias = tuple[tuple[CodeType, int], ...]
"""The user's frames, innermost first, each with the offset of its instruction."""


def users_stack(top: FrameType | None) -> Stack:
    """The frames below `top`."""
    frame, found = currentframe(), []
    while frame is not None and frame is not top:
        if not frame.f_code.co_filename.startswith(LIBRARIES):
            found.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(found)


class Provenance(NamedTuple):
    """Of a launch."""

    stacks: tuple[Stack, ...] = ()
    """Of all that it computes. The first does the most work."""
    stored: Stack = ()
    """Of the value that it leaves in memory for a later launch."""
    reason: str = ""
    """Why that is not fused into its readers."""


class Origins:
    def __init__(self) -> None:
        self.top: FrameType | None = None
        """The frame that calls the traced function, while that runs."""
        self._stacks: dict[Hashable, dict[Stack, None]] = {}
        self.reasons: dict[Hashable, str] = {}
        """Why each stored value, or its buffer, is not fused."""

    def note(self, item: Hashable) -> None:
        if self.top is not None and (stack := users_stack(self.top)):
            self._stacks.setdefault(item, {})[stack] = None

    def inherit(self, new: Hashable, old: Hashable) -> None:
        """A rewrite of the graph has put one node in another's place."""
        self._stacks[new] = self._stacks.get(new, {}) | self._stacks.get(old, {})

    def of(self, items: Iterable[Hashable]) -> tuple[Stack, ...]:
        return tuple(dict.fromkeys(x for item in items for x in self._stacks.get(item, ())))


def identifier(name: str, default: str) -> str:
    """A name that a kernel can use."""
    return name if re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) else default
