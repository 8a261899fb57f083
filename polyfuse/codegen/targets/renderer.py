"""How a language of the C family spells what the code generator has to say."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import cgen
import numpy as np
import pymbolic.primitives as p

from polyfuse.codegen.printer import prefix, word
from polyfuse.ir.expressions import Expr, call
from polyfuse.ir.nest import Nest
from polyfuse.lowering.lowered import Grid, HardwareAxis
from polyfuse.target import MAX_LANES, Target

DType: TypeAlias = np.dtype[Any]

SCALAR_TYPE = r"(?:u?(?:char|short|int|long)|float|double)"
"""A pattern for the short names of the types of lanes."""
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_OTHERS = {"b1": "int", "f4": "float", "f8": "double", "c8": "cfloat_t", "c16": "cdouble_t"}


def _short_name(dtype: DType, width: int) -> str:
    if dtype.kind in "iu":
        name = "u" * (dtype.kind == "u") + _INTEGERS[dtype.itemsize]
    else:
        name = _OTHERS[f"{dtype.kind}{dtype.itemsize}"]
    if width > MAX_LANES:
        return f"{name}{MAX_LANES}x{width // MAX_LANES}"
    return name if width == 1 else f"{name}{width}"


class Renderer(ABC):
    """A language is a subclass. It defines those of the names below that it hasn't built in."""

    has_vectors = True
    """Otherwise a `vec` loop is a plain one."""
    has_vector_functions = True
    """Functions and `?:` take vectors, which have halves. Otherwise they go lane by lane."""
    has_unaligned_vectors = True
    """Otherwise a vector is one access only where it is known to be aligned."""

    scalar_names: ClassVar[Mapping[str, str]] = {}
    """The types whose short name has another size or sign. Each is one word, to go into names."""
    long_suffix, least_long = "L", "LONG_MIN"
    spaces: ClassVar[Mapping[str, str]] = {}
    """The qualifier of a variable in each address space."""
    restrict = "restrict"
    inline = "static inline __attribute__((always_inline))"
    barrier = ""
    shuffle = ""
    """The `value` of the work-item whose id differs by the bits of `distance`."""
    multiply_add = "fma"
    """A GPU's function for `a*b + c`."""
    cpu_multiply_add = ""
    """The body of that function on a CPU, where `fma` may be emulated."""
    rounded_products: ClassVar[Mapping[int, str]] = {}
    """By size, the function for a product, where no pragma keeps `*` out of a multiply-add."""
    contract_off = contract_on = enable_atomics64 = quiet_vector_calls = ""
    """Directives, which are empty where the language needs none."""

    def require_support(self, nest: Nest) -> None:  # noqa: B027
        """Raises if the language can't express the nest."""

    @abstractmethod
    def source(
        self, preambles: Sequence[str], parts: Sequence[str], target: Target
    ) -> tuple[str, tuple[str, ...]]:
        """A whole program and its build options, from the user's text and the generated one."""

    def kernel(
        self, name: str, parameters: Sequence[str], group_size: Sequence[int] | None, grid: Grid
    ) -> str:
        return function_head(self.kernel_qualifiers(group_size, grid), name, parameters)

    @abstractmethod
    def kernel_qualifiers(self, group_size: Sequence[int] | None, grid: Grid) -> str:
        """All before the kernel's name. `group_size` has three axes, if it is constant."""

    @abstractmethod
    def hardware_id(self, tag: str) -> str: ...

    @property
    @abstractmethod
    def started_groups(self) -> str:
        """How many groups were started along axis 0."""

    def id_ranges(self, axes: Sequence[HardwareAxis]) -> list[cgen.Generable]:
        """What tells the compiler the ranges of the ids, if the kernel's head doesn't."""
        return []

    def unroll(self, count: int | None = None) -> str:
        return "#pragma unroll" if count is None else f"#pragma unroll {count}"

    def type_name(self, dtype: DType, width: int = 1) -> str:
        name = _short_name(dtype, width)
        return self.scalar_names.get(name, name)

    @property
    def long(self) -> str:
        return self.type_name(np.dtype(np.int64))

    def pointee_space(self, space: str) -> str:
        """What a pointer's type starts with."""
        return ""

    def pointer(self, space: str, dtype: DType, *, const: bool = False) -> str:
        return f"{self.pointee_space(space)}{'const ' * const}{self.type_name(dtype)} *"

    def array(self, space: str, dtype: DType, declarator: str) -> str:
        qualifier = f"{self.spaces[space]} " if space in self.spaces else ""
        return f"{qualifier}{self.type_name(dtype)} {declarator}"

    def aligned(self, declaration: str, alignment: int) -> str:
        return f"{declaration} __attribute__((aligned({alignment})))"

    def literal(self, value: Any, dtype: DType) -> Expr:
        """A constant that is already in the range of `dtype`."""
        if dtype.kind == "c":
            parts = (self.literal(x, np.finfo(dtype).dtype) for x in (value.real, value.imag))
            return self.complex_function("new", dtype, *parts)
        if dtype.kind == "f":
            return self._float_literal(value, dtype)
        if dtype.itemsize < 4:
            return word(str(int(value)))
        if dtype.kind == "i" and value == np.iinfo(dtype).min:
            return word("INT_MIN" if dtype.itemsize == 4 else self.least_long)
        suffix = "u" * (dtype.kind == "u") + self.long_suffix * (dtype.itemsize == 8)
        return word(f"{int(value)}{suffix}")

    def _float_literal(self, value: float, dtype: DType) -> Expr:
        if math.isfinite(value):
            return word(f"{np.float32(value)!s}f" if dtype.itemsize == 4 else repr(float(value)))
        special = word("NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY")
        return special if dtype.itemsize == 4 else self.cast(special, dtype)

    def complex_initializer(self, real: str, imag: str) -> str:
        return f"{{{real}, {imag}}}"

    def complex_function(self, name: str, dtype: DType, *arguments: Expr) -> Expr:
        return call(f"{self.type_name(dtype)[:-2]}_{name}", *arguments)

    def cast(self, code: Expr, dtype: DType) -> Expr:
        return prefix(f"({self.type_name(dtype)})", code)

    def bit_cast(self, dtype: DType, width: int = 1) -> str:
        """The function that reads its argument's bits as this type."""
        return f"as_{_short_name(dtype, width)}"

    def compare_and_swap(self, dtype: DType) -> str:
        return "atomic_cmpxchg" if dtype.itemsize == 4 else "atom_cmpxchg"

    def atomic(self, operation: str, dtype: DType) -> str | None:
        """A GPU's own function for an atomic "sum", "max" or "min", if it has one for the type."""
        return None

    def constructor(self, dtype: DType, width: int) -> str:
        """What goes before a vector's lanes, in their brackets."""
        return f"({self.type_name(dtype, width)})"

    def vector(self, lanes: Sequence[Expr], dtype: DType, width: int) -> Expr:
        """A vector from its lanes, or from one value for them all."""
        # A cast's operand must not take in a suffix, so the literal ranks as a unary expression.
        return prefix(self.constructor(dtype, width), p.Call(p.Variable(""), tuple(lanes)))

    def lane(self, name: str, number: int) -> str:
        return f"{name}.s{number:x}" if number < MAX_LANES else f"{name}[{number}]"

    def from_half(self, width: int) -> str:
        """The body of a function that returns the float16 `bits` as floats."""
        n = "" if width == 1 else width
        return f"return vload_half{n}(0, ({self.pointee_space('private')}const half *)&bits);"

    def to_half(self, dtype: DType, width: int) -> str:
        """The body of a function that returns the bits of `a` as a float16."""
        n, place = "" if width == 1 else width, f"({self.pointee_space('private')}half *)&bits"
        return f"ushort{n} bits;\nvstore_half{n}(a, 0, {place});\nreturn bits;"


def function_head(qualifiers: str, name: str, parameters: Sequence[str]) -> str:
    return f"{qualifiers}\n{name}(" + ",".join(f"\n    {each}" for each in parameters) + ")"
