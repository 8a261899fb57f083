"""The names that a function's code uses, and breakpoints where it uses given ones."""

from __future__ import annotations

import dis
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise, product
from types import CodeType, FrameType
from typing import Any, NamedTuple

_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_ATTRIBUTE_WRITES = ("STORE_ATTR", "DELETE_ATTR")
_GLOBAL_USES = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
RELATIVE_IMPORT = "a relative import"
TYPE_TEST = "type()"
"""It sees through a tracer, which `isinstance` does not."""

Places = dict[int, dict[int, list[str]]]
"""Names by the id of the code, and the offset of the instruction, that uses them."""


def code_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_in(constant)


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the functions and comprehensions inside it too."""
    for each in code_in(code):
        yield from dis.get_instructions(each)


def operands(code: CodeType, *operations: str) -> frozenset[str]:
    return frozenset(each.argval for each in instructions(code) if each.opname in operations)


def has_loop(code: CodeType) -> bool:
    return any("JUMP_BACKWARD" in each.opname for each in instructions(code))


@lru_cache(maxsize=1024)
def has_open_loop(code: CodeType) -> bool:
    """Whether it seems to have a `while`, or a loop over a range."""
    counts = Counter(each.opname for each in dis.get_instructions(code))
    goes_back = any("JUMP_BACKWARD" in name for name in counts)
    return goes_back and (not counts["FOR_ITER"] or "range" in code.co_names)


def is_subscripting(frame: FrameType | None) -> bool:
    """Whether the frame is in the middle of reading `a[b]`."""
    return frame is not None and any(
        each.offset == frame.f_lasti and (each.opname == "BINARY_SUBSCR" or each.argrepr == "[]")
        for each in dis.get_instructions(frame.f_code)
    )


class UsedNames(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    modules: frozenset[str]
    stored: frozenset[str]
    """The attributes, globals and closure variables that it assigns."""
    compares_identity: bool
    """It has an `is` between two variables."""


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> UsedNames:
    found = list(instructions(code))
    attributes = operands(code, *_ATTRIBUTE_READS, *_ATTRIBUTE_WRITES)
    is_matching = any(each.opname == "MATCH_CLASS" for each in found)
    if is_matching or attributes & {"__setattr__", "__getattribute__", "__delattr__"}:
        attributes |= {"__dict__"}
    modules = operands(code, "IMPORT_NAME")
    return UsedNames(
        operands(code, *_GLOBAL_USES),
        attributes,
        modules | {name.partition(".")[0] for name in modules},
        operands(code, *_WRITES),
        any(b.opname == "IS_OP" and a.opname != "LOAD_CONST" for a, b in pairwise(found)),
    )


@lru_cache(maxsize=1024)
def _uses(code: CodeType) -> list[tuple[str, int]]:
    """Each name with the offsets of its instruction and of that one's prefixes."""
    found: list[dis.Instruction] = []
    offsets: list[list[int]] = [[]]
    for each in dis.get_instructions(code):
        offsets[-1].append(each.offset)
        if each.opname != "EXTENDED_ARG":
            found.append(each)
            offsets.append([])
    uses: list[tuple[str, int]] = []
    for position, each in enumerate(found):
        names = [each.argval] * (each.opcode in dis.hasname or each.opname.endswith("_DEREF"))
        if each.opname == "IMPORT_NAME":
            is_relative = found[position - 2].argval
            names.append(RELATIVE_IMPORT if is_relative else each.argval.partition(".")[0])
        is_type = each.opname == "LOAD_GLOBAL" and each.argval == "type"
        if is_type and found[position + 1].argval != "self":
            names.append(TYPE_TEST)
        uses += product(names, offsets[position])
    return uses


def places_using(codes: Iterable[CodeType], names: Collection[str | None]) -> Places:
    places: Places = {}
    for code in (inner for outer in codes for inner in code_in(outer)):
        for name, offset in _uses(code):
            if name in names:
                places.setdefault(id(code), {}).setdefault(offset, []).append(name)
    return places


@contextmanager
def breakpoints(places: Places, stop: Callable[[str, FrameType], None]) -> Iterator[None]:
    """Call `stop` before this thread runs one of the instructions. It may raise."""
    if not places:
        yield
        return

    def on_step(frame: FrameType, event: str, _: Any) -> Any:
        if event == "opcode":
            for name in places[id(frame.f_code)].get(frame.f_lasti, ()):
                stop(name, frame)
        return on_step

    def on_call(frame: FrameType, *_: Any) -> Any:
        if id(frame.f_code) in places:
            frame.f_trace, frame.f_trace_opcodes = on_step, True
        return frame.f_trace

    debugger = sys.gettrace()
    # Python 3.12 reports instructions only if some frame asked for them before `settrace`.
    sys._getframe().f_trace_opcodes = True
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(debugger)
