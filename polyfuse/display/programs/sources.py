"""The user's source, with what became of each line."""

from __future__ import annotations

import ast
import linecache
import os
import types
from collections.abc import Iterable, Sequence
from itertools import groupby, islice
from textwrap import dedent
from typing import Any, NamedTuple

from polyfuse.imperative.ir.statements import Line
from polyfuse.imperative.python.source import definition_of
from polyfuse.tracing.origins import Stack

_LONGEST_QUOTE = 60
_DEFINITIONS = (ast.FunctionDef, ast.Lambda)


def _position(code: types.CodeType, offset: int) -> tuple[Any, ...]:
    return next(islice(code.co_positions(), offset // 2, None))


def _own_frames(stack: Stack) -> Stack:
    """Without the installed libraries that the outermost frame calls into."""
    files = [code.co_filename for code, _ in stack]
    return tuple(
        frame for frame, file in zip(stack, files) if file == files[-1] or "-packages" not in file
    )


def lines_of(stacks: Iterable[Stack]) -> list[Line]:
    frames = dict.fromkeys(frame for stack in stacks for frame in _own_frames(stack))
    lines = (Line(code.co_filename, _position(code, offset)[0] or 0) for code, offset in frames)
    return list(dict.fromkeys(lines))


def quoted(stack: Stack) -> str:
    """The innermost expression, if it is short."""
    code, offset = _own_frames(stack)[0]
    first, last, start, end = _position(code, offset)
    if first != last or start is None:
        return ""
    text = linecache.getline(code.co_filename, first).encode()[start:end].decode(errors="replace")
    return f"`{text}`" if 0 < len(text) <= _LONGEST_QUOTE else ""


class Excerpt(NamedTuple):
    """One function."""

    name: str
    file: str
    first: int
    text: Sequence[str]
    statements: Sequence[range] = ()
    """The lines of each simple statement that has several."""

    @property
    def lines(self) -> list[Line]:
        return [Line(self.file, n) for n in range(self.first, self.first + len(self.text))]

    @property
    def title(self) -> str:
        """A notebook's cell has a made-up file, which says nothing."""
        is_file = os.path.exists(self.file) and "ipykernel" not in self.file
        return f"{self.name}, in {os.path.basename(self.file)}" if is_file else self.name


class SourceFunctions:
    """The functions that hold some lines, the jitted one first."""

    def __init__(self, function: Any, listing: Sequence[str], lines: Iterable[Line]) -> None:
        self.excerpts = [Excerpt("", "", 1, listing)] if listing else []
        wanted, self._file = [line for line in lines if line.file], ""
        if isinstance(function, types.FunctionType):
            self._file = file = function.__code__.co_filename
            wanted.insert(0, Line(file, function.__code__.co_firstlineno))
            if definition_of(function) is None:
                # The file may have been edited, and its lines would be the wrong ones.
                wanted = [line for line in wanted if line.file != file]
        self._holders: dict[Line, Excerpt] = {}
        for line in wanted:
            if line not in self._holders and (excerpt := _function_at(line)):
                self.excerpts.append(excerpt)
                self._holders = dict.fromkeys(excerpt.lines, excerpt) | self._holders

    def named(self, lines: Iterable[Line]) -> str:
        """As in "lines 3 to 5 and 8, and line 20 of helper"."""
        groups: dict[str, set[int]] = {"": set()}
        for line in (line for line in lines if line.file):
            groups.setdefault(self._owner(line), set()).add(line.number)
        return "; ".join(_ranges(numbers) + owner for owner, numbers in groups.items() if numbers)

    def _owner(self, line: Line) -> str:
        if (holder := self._holders.get(line)) is None:
            return "" if line.file == self._file else f" of {os.path.basename(line.file)}"
        return "" if holder is self.excerpts[0] else f" of {holder.name}"


def _ranges(numbers: set[int]) -> str:
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    parts = (f"{span[0]} to {span[-1]}" if span[1:] else str(span[0]) for span in spans)
    return f"line{'s' * (len(numbers) > 1)} {', '.join(parts)}"


def _function_at(line: Line) -> Excerpt | None:
    text = linecache.getlines(line.file)
    try:
        nodes = [x for x in ast.walk(ast.parse("".join(text))) if isinstance(x, _DEFINITIONS)]
    except (SyntaxError, ValueError):
        return None
    spans = {
        (
            min(x.lineno for x in (node, *getattr(node, "decorator_list", ()))),
            node.end_lineno or 0,
        ): node
        for node in reversed(nodes)
    }
    around = [(first, last) for first, last in spans if first <= line.number <= last]
    if not around:
        return None
    first, last = min(around, key=lambda span: span[1] - span[0])
    own = dedent("".join(text[first - 1 : last])).removesuffix("\n").split("\n")
    simple = (x for x in ast.walk(spans[first, last]) if isinstance(x, ast.stmt))
    long = [
        range(x.lineno, (x.end_lineno or 0) + 1)
        for x in simple
        if not hasattr(x, "body") and x.lineno != x.end_lineno
    ]
    return Excerpt(getattr(spans[first, last], "name", "<lambda>"), line.file, first, own, long)
