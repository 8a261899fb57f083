"""Arrays in device memory, and the loads and stores that reach them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.types.promotion import BOOL, Type
from polyfuse.codegen.arithmetic import Arithmetic
from polyfuse.codegen.library import macros
from polyfuse.codegen.printer import infix, text, word
from polyfuse.codegen.targets.renderer import DType
from polyfuse.codegen.values import NotVectorizable, Value
from polyfuse.codegen.vector import strided_loads
from polyfuse.codegen.vector.masked_moves import with_instructions
from polyfuse.ir.dtypes import is_half
from polyfuse.ir.expressions import Expr, call


@dataclass(frozen=True)
class DeclaredArray:
    """An array argument or a temporary. Strides count elements."""

    c_name: str
    type: Type
    dtype: DType
    space: str
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    is_argument: bool = False
    lane_loop: str | None = None

    @property
    def is_register(self) -> bool:
        """Whether it is held as values are computed, rather than as NumPy stores them."""
        return self.space == "private" and (not self.shape or self.lane_loop is not None)

    @property
    def stored(self) -> DType:
        """The C type of an element. OpenCL allows no variables of type half, nor bool buffers."""
        if is_half(self.dtype):
            return np.dtype(np.uint16)
        return np.dtype(np.uint8) if self.dtype.kind == "b" else self.dtype


@dataclass(frozen=True)
class ElementAccess:
    array: DeclaredArray
    offset: Value
    """A vector of offsets, or else the first lane's."""
    width: int = 1
    step: Value | None = None
    """The distance between the elements of neighbouring lanes."""
    condition: Value | None = None
    """A scalar that must hold before the address is used."""
    mask: Value | None = None
    """The lanes that may use it."""
    is_aligned: str | None = None
    """In CUDA, a constant that tells if one wide access can reach all lanes."""
    rows: tuple[Value, Value] | None = None
    """A vector of offsets counts rows: where the first is, and how far apart they are."""


class Memory:
    def __init__(self, arithmetic: Arithmetic) -> None:
        self._ops, self._helpers = arithmetic, arithmetic.helpers
        self._renderer = arithmetic.renderer

    def element(self, address: ElementAccess) -> Expr:
        return p.Subscript(word(address.array.c_name), address.offset.code)

    def load(self, address: ElementAccess) -> Value:
        array, width = address.array, address.width
        code = self.element(address) if width == 1 else self._transfer("load", address)
        value = self.decoded(code, array, width)
        if address.condition is None:
            return value
        return self._ops.select(address.condition, value, self._ops.constant(False), value.type)

    def store(self, address: ElementAccess, value: Value) -> str:
        """A statement, less the address's condition."""
        code = self.encoded(value, address.array, address.width)
        if address.width == 1:
            return f"{text(self.element(address))} = {text(code)}"
        return text(self._transfer("store", address, code))

    def stream(self, address: ElementAccess, value: Value, flag: str) -> str:
        """A store that goes past the caches if `flag` holds. The address is then aligned."""
        array, plain = address.array, self._transfer_function("store", address)
        own = self._renderer.type_name(array.stored, address.width)
        space = self._renderer.pointee_space("global")
        self._helpers.require(macros.CACHE_HINTS)
        function = self._helpers.define(
            f"{macros.STREAM}_{own}",
            "void",
            [
                f"{self._renderer.pointer('global', array.stored)}p",
                f"{self._renderer.long} at",
                f"{own} value",
                "int flag",
            ],
            f"if (flag)\n  {macros.STREAM}(value, ({space}{own} *)(p + at));\n"
            f"else\n  {plain}(p, at, value);",
        )
        code = self.encoded(value, array, address.width)
        return text(call(function, word(array.c_name), address.offset.code, code, word(flag)))

    def decoded(self, code: Expr, array: DeclaredArray, width: int) -> Value:
        if is_half(array.dtype):
            return self._ops.from_half_bits(code, array.dtype, width)
        if array.dtype.kind == "b":
            return self._ops.cast(Value(code, Type(array.stored), array.stored, width), BOOL)
        return Value(code, array.type, array.dtype, width)

    def encoded(self, value: Value, array: DeclaredArray, width: int) -> Expr:
        ops = self._ops
        if is_half(array.dtype):
            code = ops.half_bits(value, array.dtype)
            bits = Value(code, Type(array.stored), array.stored, value.width)
            return ops.code_in(bits, array.stored, width)
        return ops.code_in(ops.to(value, array.type), array.stored, width)

    def _transfer(self, action: str, address: ElementAccess, *stored: Expr) -> Expr:
        if address.array.dtype.kind == "c":
            raise NotVectorizable("OpenCL has no vectors of complex numbers")
        arguments = [word(address.array.c_name), address.offset.code]
        if address.is_aligned is not None:
            function = f"pf_{action}<{address.is_aligned}, {address.width}>"
            return call(function, infix(arguments[0], "+", arguments[1]), *stored)
        if action == "load" and self._is_shuffled(address):
            return call(self._shuffling_load(address), *arguments)
        if address.step is not None and address.step.constant != 1:
            arguments.append(address.step.code)
        arguments += (each.code for each in address.rows or ())
        if address.mask is not None:
            arguments.append(address.mask.code)
        return call(self._transfer_function(action, address), *arguments, *stored)

    def _is_shuffled(self, address: ElementAccess) -> bool:
        step = None if address.step is None else address.step.constant
        is_plain = self._helpers.on_cpu and address.mask is None and address.array.space == "global"
        return is_plain and strided_loads.is_short(step, address.width)

    def _shuffling_load(self, address: ElementAccess) -> str:
        assert address.step is not None
        array, width, step = address.array, address.width, address.step.constant
        own = self._renderer.type_name(array.stored, width)
        plain = self._transfer_function("load", replace(address, step=self._ops.constant(1)))
        by_lanes = f"return {self._transfer_function('load', address)}(p, at, {step});"
        return self._helpers.define(
            f"{plain}_by_{str(step).replace('-', 'minus_')}",
            own,
            [
                f"{self._renderer.pointer(array.space, array.stored, const=True)}p",
                f"{self._renderer.long} at",
            ],
            strided_loads.load_body(self._renderer, array.stored, width, step, plain, by_lanes),
        )

    def _transfer_function(self, action: str, address: ElementAccess) -> str:
        renderer, array, width = self._renderer, address.array, address.width
        own, is_load = renderer.type_name(array.stored, width), action == "load"
        at = renderer.type_name(address.offset.dtype, address.offset.width)
        pattern, places, more = self._lane_places(address)
        pointer = renderer.pointer(array.space, array.stored, const=is_load)
        parameters = [f"{pointer}p", f"{at} at", *(f"{renderer.long} {each}" for each in more)]
        name = f"pf_{action}_{pattern}{array.space}_{own}" + f"_at_{at}" * (at != renderer.long)
        tests, shortcut = [""] * width, ""
        if address.mask is not None:
            whole = self._transfer_function(action, replace(address, mask=None))
            whole += f"({', '.join(['p', 'at', *more])}{'' if is_load else ', value'})"
            every = self._helpers.fold("&", self._ops.mask_dtype, width)
            done = f"return {whole};" if is_load else f"{{ {whole}; return; }}"
            shortcut = f"if ({every}(mask))\n  {done}\n"
            mask = renderer.type_name(self._ops.mask_dtype, width)
            name, tests = f"{name}_if_{mask}", [renderer.lane("mask", n) for n in range(width)]
            parameters.append(f"{mask} mask")
        if not pattern and address.mask is None and renderer.has_unaligned_vectors:
            body = self._as_one_access(array, width, is_load=is_load)
        elif is_load:
            body = self._gather(array.stored, tests, places)
        else:
            body = "\n".join(
                f"if ({test}) " * bool(test) + f"p[{at}] = {renderer.lane('value', n)};"
                for n, (test, at) in enumerate(zip(tests, places))
            )
        if not is_load:
            parameters.append(f"{own} value")
        # Taking the address of a private array would keep it out of registers.
        if shortcut and not pattern and self._helpers.on_cpu and array.space == "global":
            body = with_instructions(self._helpers, action, array.stored, width, body, shortcut)
        else:
            body = shortcut + body
        return self._helpers.define(name, own if is_load else "void", parameters, body)

    def _lane_places(self, address: ElementAccess) -> tuple[str, list[str], list[str]]:
        """A name for the pattern, each lane's offset, and the parameters they need beside `at`."""
        numbers = range(address.width)
        lanes = [self._renderer.lane("at", n) for n in numbers]
        if address.rows is not None:
            return "rows_", [f"first + {lane} * step" for lane in lanes], ["first", "step"]
        if address.step is None:
            return "indexed_", lanes, []
        if address.step.constant == 1:
            return "", [f"at + {n}" for n in numbers], []
        return "strided_", [f"at + {n} * step" for n in numbers], ["step"]

    def _as_one_access(self, array: DeclaredArray, width: int, *, is_load: bool) -> str:
        # vloadN and vstoreN cost up to twice as much as a cast to a less aligned type.
        own = self._renderer.type_name(array.stored, width)
        loose, attributes = f"pf_unaligned_{own}", f"aligned({array.stored.itemsize}), may_alias"
        self._helpers.require(f"typedef {own} __attribute__(({attributes})) {loose};")
        space = self._renderer.pointee_space(array.space)
        place = f"*({space}{'const ' * is_load}{loose} *)(p + at)"
        return f"return {place};" if is_load else f"{place} = {self._stored_whole(array)};"

    def _gather(self, dtype: DType, tests: Sequence[str], places: Sequence[str]) -> str:
        lanes = (f"{test} ? p[{at}] : 0" if test else f"p[{at}]" for test, at in zip(tests, places))
        listed = ",\n".join(f"  ({self._renderer.type_name(dtype)})({lane})" for lane in lanes)
        return f"return {self._renderer.constructor(dtype, len(places))}(\n{listed});"

    def _stored_whole(self, array: DeclaredArray) -> str:
        # AVX2 masks only lanes of 4 or 8 bytes, and a private array may stay in registers.
        if not self._helpers.on_cpu or array.space != "global" or array.stored.itemsize < 4:
            return "value"
        self._helpers.require(macros.WHOLE_STORE)
        return "pf_whole(value)"
