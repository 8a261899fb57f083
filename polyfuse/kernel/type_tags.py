"""A tag by which a temporary takes another variable's type before that is known."""

from __future__ import annotations

from pytools.tag import UniqueTag, tag_dataclass


@tag_dataclass
class TypedLike(UniqueTag):
    name: str
