"""Tags that say what a variable's type or value will be, before that is known."""

from __future__ import annotations

from typing import Any

from pytools.tag import Tag, UniqueTag, tag_dataclass


@tag_dataclass
class TypedLike(UniqueTag):
    """The temporary has the type of another variable."""

    name: str


@tag_dataclass
class OutputOf(UniqueTag):
    """The array has the type in which one of several fused kernels would have returned it."""

    position: tuple[int, ...]
    """Of that kernel, in each fusion that it went through."""


@tag_dataclass
class KeepsType(Tag):
    """The instruction converts what it stores in an earlier kernel's output."""


@tag_dataclass
class Accumulator(UniqueTag):
    """The temporary holds a reduction that was spelled out, and is as wide as its result."""

    operation: str


@tag_dataclass
class DefaultsTo(UniqueTag):
    """The value of a size, in terms of other sizes, where neither a call nor a shape gives one."""

    value: Any
