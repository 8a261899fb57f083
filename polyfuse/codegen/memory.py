"""Arrays in device memory, and the loads and stores that reach them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.types.promotion import BOOL, Type
from polyfuse.codegen.arithmetic import Arithmetic
from polyfuse.codegen.printer import infix, text, word
from polyfuse.codegen.targets import opencl
from polyfuse.codegen.targets.opencl import DType, type_name
from polyfuse.codegen.values import HALF, NotVectorizable, Value
from polyfuse.codegen.vector import strided_loads
from polyfuse.codegen.vector.masked_moves import with_instructions
from polyfuse.ir.expressions import Expr, call


@dataclass(frozen=True)
class Array:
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
        if self.dtype == HALF:
            return np.dtype(np.uint16)
        return np.dtype(np.uint8) if self.dtype.kind == "b" else self.dtype


@dataclass(frozen=True)
class Address:
    array: Array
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


class Memory:
    def __init__(self, arithmetic: Arithmetic) -> None:
        self._ops, self._helpers = arithmetic, arithmetic.helpers

    def element(self, address: Address) -> Expr:
        return p.Subscript(word(address.array.c_name), address.offset.code)

    def load(self, address: Address) -> Value:
        array, width = address.array, address.width
        code = self.element(address) if width == 1 else self._transfer("load", address)
        value = self.decoded(code, array, width)
        if address.condition is None:
            return value
        return self._ops.select(address.condition, value, self._ops.constant(False), value.type)

    def store(self, address: Address, value: Value) -> str:
        """A statement, less the address's condition."""
        code = self.encoded(value, address.array, address.width)
        if address.width == 1:
            return f"{text(self.element(address))} = {text(code)}"
        return text(self._transfer("store", address, code))

    def stream(self, address: Address, value: Value, flag: str) -> str:
        """A store that goes past the caches if `flag` holds. The address is then aligned."""
        array, plain = address.array, self._transfer_function("store", address)
        own = type_name(array.stored, address.width)
        self._helpers.require(opencl.CACHE_HINTS)
        function = self._helpers.define(
            f"{opencl.STREAM}_{own}",
            "void",
            [f"{opencl.pointer('global', array.stored)}p", "long at", f"{own} value", "int flag"],
            f"if (flag)\n  {opencl.STREAM}(value, (__global {own} *)(p + at));\n"
            f"else\n  {plain}(p, at, value);",
        )
        code = self.encoded(value, array, address.width)
        return text(call(function, word(array.c_name), address.offset.code, code, word(flag)))

    def decoded(self, code: Expr, array: Array, width: int) -> Value:
        if array.dtype == HALF:
            return self._ops.from_half_bits(code, width)
        if array.dtype.kind == "b":
            return self._ops.cast(Value(code, Type(array.stored), array.stored, width), BOOL)
        return Value(code, array.type, array.dtype, width)

    def encoded(self, value: Value, array: Array, width: int) -> Expr:
        ops = self._ops
        if array.dtype == HALF:
            bits = Value(ops.half_bits(value), Type(array.stored), array.stored, value.width)
            return ops.code_in(bits, array.stored, width)
        return ops.code_in(ops.to(value, array.type), array.stored, width)

    def _transfer(self, action: str, address: Address, *stored: Expr) -> Expr:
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
        if address.mask is not None:
            arguments.append(address.mask.code)
        return call(self._transfer_function(action, address), *arguments, *stored)

    def _is_shuffled(self, address: Address) -> bool:
        step = None if address.step is None else address.step.constant
        is_plain = self._helpers.on_cpu and address.mask is None and address.array.space == "global"
        return is_plain and strided_loads.is_short(step, address.width)

    def _shuffling_load(self, address: Address) -> str:
        assert address.step is not None
        array, width, step = address.array, address.width, address.step.constant
        own = type_name(array.stored, width)
        plain = self._transfer_function("load", replace(address, step=self._ops.constant(1)))
        by_lanes = f"return {self._transfer_function('load', address)}(p, at, {step});"
        return self._helpers.define(
            f"{plain}_by_{str(step).replace('-', 'minus_')}",
            own,
            [f"{opencl.pointer(array.space, array.stored, const=True)}p", "long at"],
            strided_loads.load_body(own, width, step, plain, by_lanes),
        )

    def _transfer_function(self, action: str, address: Address) -> str:
        array, width, step = address.array, address.width, address.step
        own, is_load = type_name(array.stored, width), action == "load"
        at = type_name(address.offset.dtype, address.offset.width)
        parameters = [f"{opencl.pointer(array.space, array.stored, const=is_load)}p", f"{at} at"]
        if step is None:
            pattern, places = "indexed_", [opencl.lane("at", n) for n in range(width)]
        elif step.constant == 1:
            pattern, places = "", [f"at + {n}" for n in range(width)]
        else:
            pattern, places = "strided_", [f"at + {n} * step" for n in range(width)]
            parameters.append("long step")
        name = f"pf_{action}_{pattern}{array.space}_{own}" + (f"_at_{at}" if at != "long" else "")
        tests, shortcut = [""] * width, ""
        if address.mask is not None:
            whole = self._transfer_function(action, replace(address, mask=None))
            passed = [parameter.split()[-1].lstrip("*") for parameter in parameters]
            whole += f"({', '.join(passed if is_load else [*passed, 'value'])})"
            every = self._helpers.fold("&", self._ops.mask_dtype, width)
            done = f"return {whole};" if is_load else f"{{ {whole}; return; }}"
            shortcut = f"if ({every}(mask))\n  {done}\n"
            mask = type_name(self._ops.mask_dtype, width)
            name, tests = f"{name}_if_{mask}", [opencl.lane("mask", n) for n in range(width)]
            parameters.append(f"{mask} mask")
        if not pattern and address.mask is None and not self._helpers.in_cuda:
            # vloadN and vstoreN cost up to twice as much as a cast to a less aligned type.
            loose = f"pf_unaligned_{own}"
            attributes = f"aligned({array.stored.itemsize}), may_alias"
            self._helpers.require(f"typedef {own} __attribute__(({attributes})) {loose};")
            place = f"*({opencl.SPACES[array.space]} {'const ' * is_load}{loose} *)(p + at)"
            body = f"return {place};" if is_load else f"{place} = {self._stored_whole(array)};"
        elif is_load:
            lanes = (
                f"{test} ? p[{at}] : 0" if test else f"p[{at}]" for test, at in zip(tests, places)
            )
            scalar = f"({type_name(array.stored)})"
            body = f"return ({own})(\n" + ",\n".join(f"  {scalar}({x})" for x in lanes) + ");"
        else:
            body = "\n".join(
                f"if ({test}) " * bool(test) + f"p[{at}] = {opencl.lane('value', n)};"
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

    def _stored_whole(self, array: Array) -> str:
        # AVX2 masks only lanes of 4 or 8 bytes, and a private array may stay in registers.
        if not self._helpers.on_cpu or array.space != "global" or array.stored.itemsize < 4:
            return "value"
        self._helpers.require(opencl.WHOLE_STORE)
        return "pf_whole(value)"

    def is_inside(self, index: Value, extent: Value, mask: Value | None, report: Expr) -> Value:
        """Where an index is in range. If it is not, `report`, a buffer and a number, is made."""
        ops, width = self._ops, index.width
        own = type_name(index.dtype, width)
        parameters = [f"{own} index", "long length", "__global int *status", "int number"]
        arguments = [index.code, extent.code, *report]
        if width == 1:
            name, result = f"pf_is_inside_{own}", "int"
            body = "if (index >= 0 && index < length)\n  return 1;\n*status = number;\nreturn 0;"
        else:
            result = type_name(ops.mask_dtype, width)
            name = f"pf_is_inside_{own}_if_{result}"
            longest = text(opencl.literal(np.iinfo(index.dtype).max, index.dtype))
            end = f"length < 0 ? 0 : length < {longest} ? length : {longest}"
            test = infix(word(f"index >= ({type_name(index.dtype)})0"), "&&", word("index < end"))
            body = (
                f"const {type_name(index.dtype)} end = {end};\n"
                f"const {result} inside = {text(ops.truth(test, index.dtype, width).code)};\n"
                f"if ({self._helpers.fold('|', ops.mask_dtype, width)}(mask & ~inside))\n"
                "  *status = number;\n"
                "return mask & inside;"
            )
            parameters.append(f"{result} mask")
            arguments.append(ops.code_in(mask or ops.constant(True), BOOL.dtype, width))
        function = self._helpers.define(name, result, parameters, body)
        return Value(call(function, *arguments), BOOL, BOOL.dtype, width)
