"""Device code that is no function of one number, wrapped in functions that are.

Statements stay plain assignments that way, and transforms and the checker need know no more.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from constantdict import constantdict

from polyfuse.adapter import LoopyError, NumpyType, PyOpenCLTarget, ScalarCallable
from polyfuse.adapter.callables import with_types
from polyfuse.errors import KernelError, first_line
from polyfuse.frontend.records import fields_of, is_record
from polyfuse.ir.dtypes import DType


class Function(NamedTuple):
    """Its parameters are called `pf_0`, `pf_1`, and so on."""

    parameters: Sequence[DType]
    result: DType
    body: str
    preambles: Sequence[tuple[str, str]] = ()


class Definition(Protocol):
    def at(self, arguments: Sequence[DType]) -> Function: ...


@dataclass(frozen=True)
class Wrapper(ScalarCallable):
    definition: Definition

    def _function(self, dtypes: Any) -> Function:
        return self.definition.at([dtypes[n].numpy_dtype for n in sorted(dtypes) if n >= 0])

    def with_types(self, arg_id_to_dtype: Any, context: Any) -> tuple[Wrapper, Any]:
        if any(dtype is None for number, dtype in arg_id_to_dtype.items() if number >= 0):
            return self, context
        function = self._function({n: d for n, d in arg_id_to_dtype.items() if n >= 0})
        dtypes = {**dict(enumerate(function.parameters)), -1: function.result}
        suffix = "".join(dtype.str[1:] for dtype in dtypes.values())
        specialized = self.copy(
            arg_id_to_dtype=constantdict({n: NumpyType(d) for n, d in dtypes.items()}),
            name_in_target=f"pf_{self.name}_{suffix}",
        )
        return specialized, context

    def generate_preambles(self, target: Any) -> Iterator[tuple[str, str]]:
        function = self._function(self.arg_id_to_dtype)
        yield from function.preambles
        listed = ", ".join(f"{c_type(d)} pf_{n}" for n, d in enumerate(function.parameters))
        head = f"static inline {c_type(function.result)} {self.name_in_target}({listed or 'void'})"
        # Preambles are sorted by their tags, and this one needs the others.
        yield f"~{self.name_in_target}", f"{head}\n{{\n{function.body}\n}}"


def wrapper(name: str, definition: Definition) -> Wrapper:
    return Wrapper(None, None, name, None, definition)


def c_type(dtype: DType) -> str:
    return "bool" if dtype.kind == "b" else _OPENCL.dtype_to_typename(NumpyType(dtype))


_OPENCL = PyOpenCLTarget()


@dataclass(frozen=True)
class Symbol:
    """A name that a symbol mangler defines."""

    dtype: DType
    spelling: str

    def at(self, arguments: Sequence[DType]) -> Function:
        return Function((), self.dtype, f"  return {self.spelling};")


@dataclass(frozen=True)
class Result:
    """One number that a call gives. The callee returns its first result, as in loopy, and
    stores the others through pointers. Each number calls it anew, and the compiler shares that.
    """

    callee: Any
    target: Any
    records: tuple[DType | None, ...]
    """For each argument, its type if it is a vector or a struct, which comes field by field."""
    count: int
    number: int = 0
    field: str | None = None

    def specialized(self, arguments: Sequence[DType]) -> Any:
        """The callee for one argument type each."""
        try:
            callee = with_types(self.callee, arguments, {self.callee.name: self.callee})
        except LoopyError as error:
            raise KernelError(
                f"In the call of {self.callee.name!r}: {first_line(error)}"
            ) from error
        if any((callee.arg_id_to_dtype or {}).get(-1 - n) is None for n in range(self.count)):
            raise KernelError(
                f"The with_types method of {callee.name!r} gave no type for one of the "
                f"{self.count} results of its call."
            )
        return callee

    def at(self, arguments: Sequence[DType]) -> Function:
        starts = np.cumsum([0, *(len(fields_of(r)) if r else 1 for r in self.records)])
        given = [record or arguments[start] for record, start in zip(self.records, starts)]
        callee = self.specialized(given)
        dtypes = {n: t.numpy_dtype for n, t in (callee.arg_id_to_dtype or {}).items() if t}
        parameters: list[DType] = []
        lines = []
        for number, dtype in enumerate(dtypes.get(n, own) for n, own in enumerate(given)):
            if is_record(dtype) != bool(self.records[number]):
                raise KernelError(
                    f"Argument {number + 1} of {callee.name!r} must be {c_type(dtype)}."
                )
            lines.append(f"{c_type(dtype)} pf_in{number};")
            for field in fields_of(dtype) or [""]:
                lines.append(f"pf_in{number}{_member(field)} = pf_{len(parameters)};")
                parameters.append(dtype[field] if field else dtype)
        lines += [f"{c_type(dtypes[-1 - n])} pf_out{n};" for n in range(self.count)]
        passed = [f"pf_in{n}" for n in range(len(given))]
        passed += [f"&pf_out{n}" for n in range(1, self.count)]
        call = f"{callee.name_in_target or callee.name}({', '.join(passed)});"
        if self.count:
            result = dtypes[-1 - self.number]
            result = result[self.field] if self.field else result
            lines += [f"pf_out0 = {call}", f"return pf_out{self.number}{_member(self.field)};"]
        else:
            result, lines = np.dtype(np.int32), [*lines, call, "return 0;"]
        body = "\n".join(f"  {line}" for line in lines)
        return Function(parameters, result, body, list(callee.generate_preambles(self.target)))


def _member(field: str | None) -> str:
    return f".{field}" if field else ""


@dataclass(frozen=True)
class CCode:
    """The text of a `CInstruction`, and one of the variables that it writes.

    Each scalar is one argument. Each array is two: its address, and a value of its type. The last
    argument is the position of the element, if the result is in an array.
    """

    code: str
    variables: tuple[tuple[str, str | None, bool], ...]
    """Each one's name, its address space if it is an array, and whether the code writes it."""
    result: str | None

    def at(self, arguments: Sequence[DType]) -> Function:
        lines, number, result = [], 0, (np.dtype(np.int32), "0")
        for name, space, is_written in self.variables:
            number += space is not None
            declared = "const " * (not is_written) + c_type(arguments[number])
            if space is None:
                lines.append(f"{declared} {name} = pf_{number};")
            else:
                pointer = f"__{space} {declared} *"
                lines.append(f"{pointer}{name} = ({pointer})pf_{number - 1};")
            if name == self.result:
                result = arguments[number], name + f"[pf_{len(arguments) - 1}]" * bool(space)
            number += 1
        lines += ["{", *re.sub(r"(?m)^", "  ", self.code.strip()).splitlines(), "}"]
        body = "\n".join(f"  {line}" for line in [*lines, f"return {result[1]};"])
        return Function(arguments, result[0], body)


def has_c_code(unit: Any) -> bool:
    definitions = (getattr(each, "definition", None) for each in unit.callables_table.values())
    return any(isinstance(definition, CCode) for definition in definitions)
