"""Tags that say what a variable's type or value will be, before that is known."""

from __future__ import annotations

from dataclasses import field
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
class TypeLabel(Tag):
    """What `conversions.as_stored` calls the variable, which a renaming does not change."""

    label: str


ANY_ORDER = "any order"
"""The accumulations into the variable may take their terms in any order."""
EXACT_STORES = "exact stores"
"""What is stored in the variable has its type already."""
FLOATING = "floating"
"""The variable has a real floating-point type."""
NOT_FLOAT16 = "not float16"
"""The variable is not stored as a float16."""
SIGNED = "signed"
"""Negating the variable does not wrap around."""
WIDE = {32: "32 bits", 64: "64 bits"}
"""Arithmetic on the variable does not wrap around below that width."""


@tag_dataclass
class Assumes(Tag):
    """A condition on the variable's type, on which a step's proof rests."""

    condition: str
    step: str = field(compare=False)

    def update_persistent_hash(self, key_hash: Any, key_builder: Any) -> None:
        key_builder.rec(key_hash, ("assumes", self.condition))


@tag_dataclass
class CallTypes(UniqueTag):
    """On a kernel that is scheduled for a call: the types of arguments that stay undeclared.

    Each is a dtype's string, or the name of a Python type.
    """

    types: tuple[tuple[str, str], ...]


@tag_dataclass
class DefaultsTo(UniqueTag):
    """The value of a size, in terms of other sizes, where neither a call nor a shape gives one."""

    value: Any


@tag_dataclass
class OpenShape(UniqueTag):
    """The array was declared with `shape=None`, so its first axis may be longer than inferred."""
