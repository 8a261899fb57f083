"""What differs between two calls, to say why a function was compiled again."""

from __future__ import annotations

import reprlib
import types
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from polyfuse.tracing.calls import is_array, is_scalar
from polyfuse.tracing.state.guards import Register

_MOST_NAMED, _MOST_KEPT = 3, 5


class StateSnapshot(NamedTuple):
    """Facts by their subjects, such as "x" and "the dtype of x". It keeps no array alive."""

    kinds: dict[str, Any]
    """A change in one of these always matters."""
    shapes: dict[str, Any]
    numbers: dict[str, Any]
    """These matter only where a branch, a loop or a shape depends on them."""


def snapshot(registers: Iterable[Register], values: Iterable[Any], leaves: Any) -> StateSnapshot:
    found, inputs = StateSnapshot({}, {}, {}), set(leaves)
    for register, value in zip(registers, values):
        if not (label := register.label):
            continue
        found.kinds.setdefault(f"the type of {label}", type(value).__name__)
        if is_scalar(value) and register in inputs:
            found.numbers[label] = value
        elif is_scalar(value) or isinstance(value, bool | str):
            found.kinds[label] = reprlib.repr(value)
        elif is_array(value) and hasattr(value, "dtype"):
            found.kinds[f"the dtype of {label}"] = value.dtype
            found.kinds[f"the layout of {label}"] = _layout(value)
            found.shapes[f"the shape of {label}"] = tuple(value.shape)
        elif type(value) is types.FunctionType:
            code = value.__code__
            found.kinds[label] = f"{code.co_name} at {id(code):#x}"
        elif type(value) in (list, tuple) and register.items:
            found.kinds[f"the length of {label}"] = len(value)
    return found


def _layout(array: Any) -> str:
    flags: Any = getattr(array, "flags", None)
    is_c, is_f = (getattr(flags, name, True) for name in ("c_contiguous", "f_contiguous"))
    order = "C order" if is_c else "Fortran order" if is_f else "strided"
    return order if getattr(flags, "writeable", True) else f"read-only {order}"


def changes(before: StateSnapshot, after: StateSnapshot) -> str:
    for old, new in zip(before, after):
        found = [
            f"{subject} went from {old[subject]} to {fact}"
            for subject, fact in new.items()
            if subject in old and old[subject] is not fact and old[subject] != fact
        ]
        if found:
            more = len(found) - _MOST_NAMED
            return ", ".join(found[:_MOST_NAMED]) + f", and {more} more changed" * (more > 0)
    return ""


class Recompilations:
    """The latest few, as sentences."""

    def __init__(self) -> None:
        self.count = 0
        self.latest: deque[str] = deque(maxlen=_MOST_KEPT)

    def note(self, what: str, before: StateSnapshot, after: StateSnapshot) -> None:
        cause = changes(before, after) or _UNSEEN
        self.count += 1
        self.latest.append(f"{what}, because {cause}.")


_UNSEEN = "its arguments are passed, strided or aliased differently, or an object was replaced"
