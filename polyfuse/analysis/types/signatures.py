"""The types of the functions that only the device knows: its built-ins, and a preamble's own."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyfuse.adapter.callables import preambles_of
from polyfuse.analysis.types.promotion import BOOL, WEAK_FLOAT, Type, common, floating, promote
from polyfuse.errors import KernelError
from polyfuse.ir import device_functions, functions
from polyfuse.ir.dtypes import is_half

_C_TYPES = {
    **{name: f"i{size}" for name, size in (("char", 1), ("short", 2), ("int", 4), ("long", 8))},
    **{f"int{8 * size}_t": f"i{size}" for size in (1, 2, 4, 8)},
    **{"longlong": "i8", "size_t": "u8", "bool": "?", "float": "f4", "double": "f8"},
    **{"cfloat_t": "c8", "cdouble_t": "c16"},
}
_QUALIFIERS = re.compile(r"\b(static|inline|extern|const|constexpr|signed|__\w+__|__inline)\b")
_IGNORED = re.compile(r'/\*.*?\*/|//[^\n]*|"[^"\n]*"|__attribute__\s*\(\(.*?\)\)', re.DOTALL)
_INT, _FLOAT = Type(np.dtype(np.int32)), Type(np.dtype(np.float32))


@dataclass(frozen=True)
class FunctionType:
    parameters: tuple[Type, ...]
    result: Type


def signature(kernel: Any, name: str, arguments: Sequence[Type]) -> FunctionType | None:
    """For a call in a loopy kernel. None if nothing tells the type of the result."""
    arguments = [_FLOAT if is_half(type_.dtype) else type_ for type_ in arguments]
    text = _IGNORED.sub(" ", "\n".join(_preambles(kernel, name, arguments))).replace("\\\n", " ")
    if macro := re.search(rf"#\s*define\s+{re.escape(name)}\((.*?)\)(.*)", text):
        return _of_macro(macro[1], macro[2], arguments)
    if declared := list(_declarations(text, name, arguments)):
        return _best_overload(declared, arguments)
    return _of_builtin(name, arguments)


def _preambles(kernel: Any, name: str, arguments: Sequence[Type]) -> list[str]:
    generic = _generic(arguments)
    dtypes = [type_.dtype for type_ in generic.parameters]
    return [
        text for _, text in preambles_of(kernel, dtypes, [(name, dtypes, generic.result.dtype)])
    ]


def _generic(arguments: Sequence[Type]) -> FunctionType:
    """The result has the promoted type, to which weak arguments of its kind are converted."""
    result = common(arguments) if arguments else WEAK_FLOAT
    alike = (result if type_.weak and type_.kind == result.kind else type_ for type_ in arguments)
    return FunctionType(tuple(alike), result)


def _of_macro(parameters: str, body: str, arguments: Sequence[Type]) -> FunctionType | None:
    """One that only does arithmetic on its arguments."""
    words = set(re.findall(r"(?<![\w.])[A-Za-z_]\w*", body)) - set(re.findall(r"\w+", parameters))
    if not words <= {*functions.FLOATING, *functions.SAME_TYPE, "min", "max"}:
        return None
    found = _generic(arguments)
    if words - {"min", "max"} or re.search(r"\d\.|\.\d|\b\d+[eE]", body):
        return FunctionType(found.parameters, promote(found.result, WEAK_FLOAT))
    return found


def _c_type(spelling: str, text: str = "") -> Type | None:
    """`text` may have a typedef or a #define for it."""
    words = _QUALIFIERS.sub(" ", spelling).split()
    is_unsigned = "unsigned" in words
    name = "".join(word for word in words if word not in ("unsigned", "int")) or "int"
    if name[0] == "u" and name[1:] in _C_TYPES:
        is_unsigned, name = True, name[1:]
    if name in _C_TYPES:
        return Type(np.dtype(_C_TYPES[name].replace("i", "u" if is_unsigned else "i")))
    alias = re.escape(name)
    pattern = rf"typedef\s+([\w ]+)\s{alias}\s*;|#\s*define\s+{alias} +([\w ]+)"
    meanings = {"".join(match) for match in re.findall(pattern, text)}
    return _c_type(meanings.pop(), re.sub(pattern, "", text)) if len(meanings) == 1 else None


def _declarations(text: str, name: str, arguments: Sequence[Type]) -> Iterator[FunctionType | None]:
    """None stands for one whose result is no plain number."""
    code = re.sub(r"(?m)^\s*#.*", ";", text)
    while (outer := re.sub(r"\{[^{}]*\}", ";", code)) != code:
        code = outer
    pattern = rf"(?:^|(?<=;))\s*(template\s*<[^;]*?>)?([\w\s*]+?)\b{re.escape(name)}\s*\(([^()]*)\)"
    for template, result, listed in re.findall(pattern, code):
        parameters = [each for each in listed.split(",") if each.strip() not in ("", "void")]
        if len(parameters) != len(arguments):
            continue
        if set(result.split()) & set(re.findall(r"\w+", template)):
            yield _generic(arguments)
            continue
        types = (_c_type(x, text) or _c_type(re.sub(r"\w+\s*$", "", x), text) for x in parameters)
        passed = tuple(own or given for own, given in zip(types, arguments))
        type_ = _c_type(result, text)
        yield None if type_ is None else FunctionType(passed, type_)


def _best_overload(
    found: list[FunctionType | None], arguments: Sequence[Type]
) -> FunctionType | None:
    wanted = [type_.dtype for type_ in _generic(arguments).parameters]
    exact = {each for each in found if each and [t.dtype for t in each.parameters] == wanted}
    choices: set[FunctionType | None] = {*(exact or found)}
    return choices.pop() if len(choices) == 1 else None


def _of_builtin(name: str, arguments: Sequence[Type]) -> FunctionType | None:
    kind = device_functions.result_kind(name)
    if kind is None:
        return None
    generic = _generic(arguments)
    own, count = generic.result, len(arguments)
    if fixed := _c_type(kind):
        return _reinterpretation(name, arguments, fixed) or FunctionType(generic.parameters, fixed)
    if kind in ("floating", "test"):
        real = _FLOAT if is_half(floating(own).dtype) else floating(own)
        return FunctionType((real,) * count, BOOL if kind == "test" else real)
    if kind == "scaled" and count == 2:
        real = promote(floating(arguments[0]), _FLOAT)
        real = WEAK_FLOAT if arguments[0].weak else real
        return FunctionType((real, _INT), real)
    if kind == "selected" and count == 3:
        own = common(arguments[:2])
        return FunctionType((own, own, Type(np.dtype(f"i{own.dtype.itemsize}"))), own)
    if kind == "widened" and count == 2 and own.is_integer and arguments[0].dtype.itemsize < 8:
        high = arguments[0].dtype
        low, both = np.dtype(f"u{high.itemsize}"), np.dtype(f"{high.kind}{2 * high.itemsize}")
        return FunctionType((Type(high), Type(low)), Type(both))
    if kind == "unsigned":
        return FunctionType((own,) * count, Type(np.dtype(f"u{own.dtype.itemsize}")))
    return FunctionType((own,) * count, own) if kind == "same" else None


def _reinterpretation(name: str, arguments: Sequence[Type], result: Type) -> FunctionType | None:
    if not name.startswith("as_") or len(arguments) != 1:
        return None
    (given,), size = arguments, result.dtype.itemsize
    if given.weak and (given.is_integer or size >= 4):
        given = Type(np.dtype(f"{'u' if given.is_integer else 'f'}{size}"))
    if given.dtype.itemsize != size:
        raise KernelError(f"{name} takes a value of {8 * size} bits, not {given.dtype}. Cast it.")
    return FunctionType((given,), result)
