"""Small C functions, defined when first used, that keep every generated expression pure."""

from __future__ import annotations

from collections.abc import Sequence
from string import Template
from textwrap import indent

import numpy as np

from polyfuse.codegen.library import complex_math, macros, operations
from polyfuse.codegen.targets.renderer import DType, Renderer
from polyfuse.ir.functions import ARITIES, COSTLY
from polyfuse.target import MAX_LANES

_INSTRUCTIONS = {
    **{name: f"__builtin_{name}" for name in ("sqrt", "fabs", "copysign", "fma")},
    **{name: f"__builtin_{name}" for name in ("floor", "ceil", "trunc", "rint")},
    "rsqrt": "1 / __builtin_sqrt",
}
# PoCL's vector versions of these go wrong. `fmod` of a double8 is off for some whole quotients, and
# can loop for ever. `tan` of floats spoils the small lanes of a vector that has a large one. Each
# text returns if it can answer for all lanes, and else they go to the scalar function one by one.
_SAFE_CASES = {
    "fmod": """\
const $T x = $fabs(a), y = $fabs(b), q = $trunc(x / y);
/* Below the limit, q is at most 1 too large, and r is exact. */
const $T r = $fma(-q, y, x);
if ($all(q < ($T)($whole_limit) && r == r))
  return $copysign(r < ($T)(0) ? r + y : r, a);""",
    "tan": "if ($all($fabs(a) < ($T)(100)))\n  return $tan(a);",
    # These get only the huge angles, whose results depend on the other lanes.
    "sin": "",
    "cos": "",
}
_ROUNDED_BY_WIDTH = COSTLY - _INSTRUCTIONS.keys() - _SAFE_CASES.keys()


def signed(dtype: DType) -> DType:
    return np.dtype(f"i{min(dtype.itemsize, 8)}")


def unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{min(dtype.itemsize, 8)}")


class Helpers:
    def __init__(self, on_cpu: bool, renderer: Renderer, contracts: bool) -> None:
        self.on_cpu, self.renderer, self.contracts = on_cpu, renderer, contracts
        self.definitions: dict[str, str] = {}
        """Each comes after those that it calls."""
        if not contracts:
            self.require(renderer.contract_off)

    def require(self, definition: str) -> None:
        if definition:
            self.definitions.setdefault(definition, definition)

    def define(self, name: str, result: str, parameters: Sequence[str], body: str) -> str:
        head = f"{self.renderer.inline}\n{result} {name}({', '.join(parameters)})"
        self.definitions.setdefault(name, f"{head}\n{{\n{indent(body, '  ')}\n}}")
        return name

    def define_on(
        self, name: str, dtype: DType, width: int, arity: int, body: str, result: str = ""
    ) -> str:
        """A function of `a`, `b` and so on. They have one type, which is the default result."""
        own = self.renderer.type_name(dtype, width)
        return self.define(name, result or own, [f"{own} {x}" for x in "abc"[:arity]], body)

    def lanewise(
        self, name: str, result: DType, parameter: DType, arity: int, scalar: str, width: int
    ) -> str:
        """A function of vectors that calls `scalar` on each of their lanes."""
        renderer, names = self.renderer, "abc"[:arity]
        lanes = (f"{scalar}({', '.join(renderer.lane(x, n) for x in names)})" for n in range(width))
        body = f"return {renderer.constructor(result, width)}({', '.join(lanes)});"
        return self.define_on(
            name, parameter, width, arity, body, renderer.type_name(result, width)
        )

    def in_halves(self, half: str, result: DType, parameter: DType, arity: int, width: int) -> str:
        """A function of vectors that calls `half` on each of their halves."""
        own = self.renderer.type_name(result, width)
        body = _by_halves(half, own, arity)
        return self.define_on(f"{half}_twice", parameter, width, arity, body, own)

    def goes_by_lanes(self, width: int) -> bool:
        return width > 1 and not self.renderer.has_vector_functions

    def rounded_product(self, dtype: DType, width: int) -> str | None:
        """The function to call where the compiler might contract a `*`."""
        scalar = None if self.contracts else self.renderer.rounded_products.get(dtype.itemsize)
        if scalar is None or width == 1:
            return scalar
        name = f"pf_multiply_{self.renderer.type_name(dtype, width)}"
        return self.lanewise(name, dtype, dtype, 2, scalar, width)

    def multiply_add(self, dtype: DType, width: int) -> str:
        """The function for `a*b + c`, in one instruction if the device has one."""
        if dtype.kind == "c":
            return self.operation("multiply_add", dtype, width, 3)
        if not self.on_cpu:
            return self.builtin(self.renderer.multiply_add, dtype, width, 3)
        own, body = self.renderer.type_name(dtype, width), self.renderer.cpu_multiply_add
        return self.define_on(f"pf_multiply_add_{own}", dtype, width, 3, body)

    def operation(self, operation: str, dtype: DType, width: int, arity: int) -> str:
        """The function for an operation that C lacks, or defines otherwise than NumPy does."""
        own = self.renderer.type_name(dtype, width)
        name = f"pf_{operation}_{own}"
        if name in self.definitions:
            return name
        if self.goes_by_lanes(width) or (width > 1 and operation == "power"):
            scalar = self.operation(operation, dtype, 1, arity)
            if operations.RESULTS.get(operation) == "$M":
                return self.lanewise(name, signed(dtype), dtype, arity, f"-{scalar}", width)
            return self.lanewise(name, dtype, dtype, arity, scalar, width)
        bit_cast, is_promoted = self.renderer.bit_cast, width == 1 and dtype.itemsize < 4
        twin = "uint" if is_promoted else self.renderer.type_name(unsigned(dtype), width)
        words = {
            "T": own,
            "U": twin,
            "signed_bits": bit_cast(signed(dtype), width),
            "M": "int" if width == 1 else self.renderer.type_name(signed(dtype), width),
            "R": own[1:-2],
            "new": f"{own[:-2]}_new",
            "zero": f"({own})(0)",
            "one": f"({own})(1)",
            "bits": 8 * dtype.itemsize,
            "wrap": f"({own})" if width == 1 else bit_cast(dtype, width),
            "unsign": f"({twin})" if width == 1 else bit_cast(unsigned(dtype), width),
        }
        template = Template(operations.TEXTS[dtype.kind][operation])
        for function in template.get_identifiers():
            if function not in words:
                words[function] = self._function_in_text(function, dtype, width)
        result = Template(operations.RESULTS.get(operation, own)).substitute(words)
        return self.define_on(name, dtype, width, arity, template.substitute(words), result)

    def _function_in_text(self, word: str, dtype: DType, width: int) -> str:
        if word.startswith("complex_"):
            operation = word.removeprefix("complex_")
            return self.operation(operation, dtype, 1, complex_math.ARITIES[operation])
        real = np.finfo(dtype).dtype
        if word == "mad":
            return self.multiply_add(real, width)
        if word != "times":
            return self.builtin(word, real, width, ARITIES[word])
        name, body = f"pf_times_{self.renderer.type_name(real, width)}", "return a * b;"
        return self.rounded_product(real, width) or self.define_on(name, real, width, 2, body)

    def fold(self, operation: str, dtype: DType, width: int) -> str:
        """The function that combines a vector's lanes by "+", "*", "&", "|", "max" or "min"."""
        label = {"+": "sum", "*": "product", "&": "all", "|": "any"}.get(operation, operation)
        own = self.renderer.type_name(dtype, width)
        low, high = "a.lo", "a.hi"
        if self.goes_by_lanes(width):
            lanes, half = [self.renderer.lane("a", n) for n in range(width)], width // 2
            low, high = (
                f"{self.renderer.constructor(dtype, half)}({', '.join(part)})"
                for part in (lanes[:half], lanes[half:])
            )
        if operation in ("max", "min"):
            halves = f"{self.operation(operation, dtype, width // 2, 2)}({low}, {high})"
        else:
            halves = f"{low} {operation} {high}"
        if width > 2:
            halves = f"{self.fold(operation, dtype, width // 2)}({halves})"
        name = f"pf_lanes_{label}_{own}"
        return self.define(name, self.renderer.type_name(dtype), [f"{own} a"], f"return {halves};")

    def builtin(self, function: str, dtype: DType, width: int, arity: int) -> str:
        """One of the device's math functions, in the form that is safe and fast to call."""
        if not self.renderer.has_vectors:
            return function
        if width > MAX_LANES:
            half = self.builtin(function, dtype, width // 2, arity)
            return self.in_halves(half, dtype, dtype, arity, width)
        if self.on_cpu and width > 1 and function in _SAFE_CASES:
            return self._around_fault(function, dtype, width, arity)
        if self.on_cpu and function in _ROUNDED_BY_WIDTH and dtype.itemsize * width < 16:
            return self._in_whole_register(function, dtype, width, arity)
        return self._device_function(function, dtype, width, arity)

    def _in_whole_register(self, function: str, dtype: DType, width: int, arity: int) -> str:
        """PoCL's library rounds differently for values that don't fill 16 bytes."""
        own, whole = (self.renderer.type_name(dtype, n) for n in (width, 16 // dtype.itemsize))
        filled = (f"({whole})({', '.join([x] * width)})" for x in "ab"[:arity])
        body = f"return {function}({', '.join(filled)}).{'s0' if width == 1 else 'lo'};"
        return self.define_on(f"pf_builtin_{function}_{own}", dtype, width, arity, body)

    def _around_fault(self, function: str, dtype: DType, width: int, arity: int) -> str:
        own, names = self.renderer.type_name(dtype, width), "ab"[:arity]
        template = Template(_SAFE_CASES[function])
        words = {
            "T": own,
            "all": self.fold("&", signed(dtype), width),
            "whole_limit": f"0x1p{np.finfo(dtype).nmant}f",
        }
        for used in template.get_identifiers():
            if used not in words:
                words[used] = self._device_function(used, dtype, width, ARITIES[used])
        copies = ", ".join(f"{x}s = {{{x}}}" for x in names)
        body = (
            f"{template.substitute(words)}\n"
            f"union {{ {own} all; {self.renderer.type_name(dtype)} lane[{width}]; }} {copies};\n"
            f"{self.renderer.unroll(1)}\nfor (int n = 0; n < {width}; ++n)\n"
            f"  as.lane[n] = {function}({', '.join(f'{x}s.lane[n]' for x in names)});\n"
            "return as.all;"
        )
        return self.define_on(f"pf_safe_{function}_{own}", dtype, width, arity, body)

    def _device_function(self, function: str, dtype: DType, width: int, arity: int) -> str:
        """An instruction where there is one, and else a call with vectors that the library takes.

        PoCL may build a kernel for AVX2 and link it to a library that was built for AVX-512. Then
        no built-in function is inlined, and passing one a 64-byte vector crashes.
        """
        is_instruction = function in _INSTRUCTIONS
        own, names = self.renderer.type_name(dtype, width), "abc"[:arity]
        name = f"pf_builtin_{function}_{own}"
        if self.goes_by_lanes(width):
            return self.lanewise(name, dtype, dtype, arity, function, width)
        if not self.on_cpu or not (is_instruction or dtype.itemsize * width > 16):
            return function
        cases = [f"return {function}({', '.join(names)});"]
        if dtype.itemsize * width > 16:
            self.require(macros.CALL_BYTES)
            half = self._device_function(function, dtype, width // 2, arity)
            in_halves = _by_halves(half, own, arity)
            if function == "pow" and dtype.itemsize == 8 and width > 4:
                # In PoCL's `pow` of a double8, a base near 0 spoils other lanes.
                return self.define_on(name, dtype, width, arity, in_halves)
            cases[:0] = [f"#if PF_CALL_BYTES < {dtype.itemsize * width}", in_halves, "#else"]
        if is_instruction:
            scalar = _INSTRUCTIONS[function] + "f" * (dtype.itemsize == 4)
            lanes = [
                [self.renderer.lane(x, n) if width > 1 else x for x in names] for n in range(width)
            ]
            calls = ",".join(f"\n  {scalar}({', '.join(lane)})" for lane in lanes)
            rest = ["#el" + cases[0][1:], *cases[1:]] if len(cases) > 1 else ["#else", *cases]
            cases = [f"#if {macros.HAS_MATH_INSTRUCTIONS}", f"return ({own})({calls});", *rest]
        return self.define_on(name, dtype, width, arity, "\n".join([*cases, "#endif"]))


def _by_halves(half: str, result: str, arity: int) -> str:
    halves = (f"{half}({', '.join(f'{x}.{end}' for x in 'abc'[:arity])})" for end in ("lo", "hi"))
    return f"return ({result})({', '.join(halves)});"
