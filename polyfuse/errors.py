"""The errors and warnings that polyfuse raises."""

from __future__ import annotations

import difflib
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from inspect import currentframe
from typing import Any

from polyfuse.adapter import LoopyError
from polyfuse.adapter.library import AutomaticTestFailure


class PolyfuseError(Exception):
    """Base of every error that polyfuse raises on purpose.

    Those that loopy has too are also its errors, so that a loopy script still catches them.
    """


class KernelError(PolyfuseError, LoopyError):
    """A kernel is malformed, or uses something that polyfuse can't run."""


class TransformError(PolyfuseError, LoopyError):
    """A transform was asked for something that it can't do."""


class ArgumentError(PolyfuseError, ValueError):
    """A call's arguments don't fit the kernel."""


class IndexCheckError(ArgumentError, IndexError):
    """A kernel has met an index that comes from data, and lies outside its array."""


class TraceError(PolyfuseError):
    """A function under `jit` does something that can't be turned into kernels."""


class ProgramError(PolyfuseError):
    """The calls of a program don't fit together, or an array can't be given a layout."""


class CompileError(PolyfuseError):
    """A list of operators does not make a valid pipeline."""


class DeviceError(PolyfuseError):
    """No device suits, or the device can't build or run the kernel."""


class LimitError(PolyfuseError):
    """A kernel or an analysis is past one of the documented limits."""


class StepsError(PolyfuseError):
    """Steps can't be saved, loaded or replayed."""


class TuningError(PolyfuseError):
    """A search can't run or finds nothing, or its stored results can't be used."""


class CacheMissError(PolyfuseError):
    """The cache lacks a kernel, and the environment forbids building it."""


class MismatchError(PolyfuseError, AssertionError, AutomaticTestFailure):
    """A kernel's results differ from its reference's."""


@dataclass(frozen=True)
class Counterexample:
    """Sizes at which two iterations meet on an array element in the wrong order."""

    sizes: Mapping[str, int]
    iterations: tuple[Mapping[str, int], ...] = ()
    array: str | None = None
    element: tuple[int, ...] = field(default=())
    kernel: Any = field(default=None, compare=False, repr=False)
    """The kernel whose loops `iterations` name. It may be a stage within the refused step."""
    refused: Any = field(default=None, compare=False, repr=False)
    """For a wrong order: the kernel that has it, and the origins of its instructions."""


class IllegalTransform(TransformError):
    """A transform changes the result, or could not be proved to keep it."""

    def __init__(self, message: str, counterexample: Counterexample | None = None) -> None:
        super().__init__(message)
        self.counterexample = counterexample


class PolyfuseWarning(UserWarning):
    """Something ran, but not as its caller may expect."""


def warn(message: str) -> None:
    """Warn at the user's line, however deep in polyfuse the cause was found."""
    package = os.path.dirname(__file__) + os.sep
    level, frame = 1, currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, PolyfuseWarning, stacklevel=level)


warn_once = cache(warn)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """A sentence that says that `name` is unknown, and offers the nearest names."""
    choices = sorted(known)
    near = difflib.get_close_matches(str(name), choices, n=3, cutoff=0.5)
    near += [c for c in choices if c.startswith(f"{name}_") and c not in near][:3]
    if near:
        return f"There is no {kind} {name!r}. Did you mean {' or '.join(map(repr, near))}?"
    return f"There is no {kind} {name!r}. The choices are: {', '.join(choices) or 'none'}."


def first_line(error: BaseException) -> str:
    """A foreign error in short: loopy's may go on to print a whole kernel."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
