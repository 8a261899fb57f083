"""Tags that say what a temporary's type will be, before the types are known."""

from __future__ import annotations

from pytools.tag import UniqueTag, tag_dataclass


@tag_dataclass
class TypedLike(UniqueTag):
    """The temporary has the type of another variable."""

    name: str


@tag_dataclass
class Accumulator(UniqueTag):
    """The temporary holds a reduction that was spelled out, and is as wide as its result."""

    operation: str
