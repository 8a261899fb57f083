"""Powers and calls of functions, on values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from polyfuse.analysis.types.inference import Types
from polyfuse.analysis.types.promotion import BOOL, Type, common, function_type
from polyfuse.analysis.types.signatures import signature
from polyfuse.codegen.arithmetic import Arithmetic, widest
from polyfuse.codegen.library import vector_math
from polyfuse.codegen.library.helpers import signed
from polyfuse.codegen.targets.renderer import DType
from polyfuse.codegen.values import MOST_CONSTANT_BITS, NotVectorizable, Value, limit
from polyfuse.errors import KernelError, unknown_name
from polyfuse.ir import functions
from polyfuse.ir.expressions import Expr, call

_MAX_MULTIPLIED_POWER = 8
_ON_COMPLEX = {"sqrt", "exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh", "conj", "pow"}
_COMPLEX_POWERS = {2: "square", -1: "reciprocal", 0.5: "sqrt"}
_KEEP_INTEGERS = {"floor", "ceil", "trunc", "conj", "real"}


class Calls:
    def __init__(self, arithmetic: Arithmetic, types: Types) -> None:
        self._ops, self._types, self._renderer = arithmetic, types, arithmetic.renderer
        self.specialized: list[Any] = []
        """The registered callables that were used, for their preambles."""
        self.opaque: dict[tuple[str, tuple[Type, ...]], Type] = {}

    def call(self, name: str, arguments: Sequence[Value]) -> Value:
        if name in (functions.LOWEST, functions.HIGHEST):
            return limit(upper=name == functions.HIGHEST)
        if name not in functions.ARITIES:
            return self._opaque(name, arguments)
        if len(arguments) != functions.ARITIES[name]:
            raise KernelError(
                f"{name} takes {functions.ARITIES[name]} argument(s), not {len(arguments)}."
            )
        types = [argument.type for argument in arguments]
        result = function_type(name, types)
        if name == "pow":
            return self.power(arguments[0], arguments[1], result)
        if result.weak and (folded := _folded(name, arguments)) is not None:
            return self._ops.constant(folded, result)
        own = common(types) if name in functions.TESTS or name in functions.REAL else result
        arguments = [self._ops.to(argument, own) for argument in arguments]
        if own.kind == "c":
            return self._of_complex(name, arguments, result)
        if name == "imag":
            return self._ops.constant(0, result)
        if own.kind == "f":
            return self._of_floats(name, arguments, result)
        return self._of_integers(name, arguments, result)

    def _of_floats(self, name: str, arguments: Sequence[Value], result: Type) -> Value:
        ops, dtype, width = self._ops, arguments[0].dtype, widest(arguments)
        if name in ("conj", "real"):
            return arguments[0]
        if name in functions.TESTS:
            return ops.truth(ops.helper(name, arguments, arguments[0].type).code, dtype, width)
        if name in ("sign", "fmax", "fmin"):
            return ops.helper(name, arguments, result)
        function = self._function("fabs" if name == "abs" else name, dtype, width, len(arguments))
        codes = (ops.code_in(argument, dtype, width) for argument in arguments)
        return Value(call(function, *codes), result, dtype, width)

    def _function(self, name: str, dtype: DType, width: int, arity: int) -> str:
        """An inline version where there is one, and otherwise the device's own.

        Scalars take the same code as vectors, so a value doesn't depend on its place in a loop.
        """
        helpers, is_partial = self._ops.helpers, name in vector_math.PARTIAL
        inline = helpers.on_cpu and vector_math.inline_function(name, dtype, width, self._renderer)
        if not inline or (is_partial and not self._ops.has_float64):
            return helpers.builtin(name, dtype, width, arity)
        function, definitions = inline
        for definition in definitions:
            helpers.require(definition)
        if not is_partial:
            return function
        own, names = self._renderer.type_name(dtype, width), "ab"[:arity]
        device_own, passed = helpers.builtin(name, dtype, width, arity), ", ".join(names)
        body = f"const {own} y = {function}({passed});\n"
        if width > 1:
            body += f"if (!{helpers.fold('|', signed(dtype), width)}(y != y))\n  return y;\n"
        body += f"return y != y ? {device_own}({passed}) : y;"
        return helpers.define_on(f"pf_any_{name}_{own}", dtype, width, arity, body)

    def _of_integers(self, name: str, arguments: Sequence[Value], result: Type) -> Value:
        ops, first = self._ops, arguments[0]
        if name == "signbit":
            return ops.compare("<", first, ops.constant(0))
        if name in functions.TESTS:
            return ops.constant(name == "isfinite")
        if name in ("fmax", "fmin"):
            return ops.binary(name[1:], first, arguments[1])
        if name in _KEEP_INTEGERS or result == BOOL or (name == "abs" and result.kind == "u"):
            return first
        return ops.helper(name, arguments, result)

    def _of_complex(self, name: str, arguments: Sequence[Value], result: Type) -> Value:
        ops, dtype = self._ops, arguments[0].dtype
        if name in ("isnan", "isinf", "isfinite"):
            return ops.truth(ops.helper(name, arguments, arguments[0].type).code, dtype, 1)
        if name in _ON_COMPLEX and name != "conj":
            return ops.helper(name, arguments, result)
        if name not in _ON_COMPLEX and name not in functions.REAL:
            raise KernelError(
                f"{name} takes no complex numbers. These do: "
                f"{', '.join(sorted(_ON_COMPLEX.union(functions.REAL)))}."
            )
        code = self._renderer.complex_function(
            name, dtype, *(argument.code for argument in arguments)
        )
        return Value(code, result, ops.computed_in(result))

    def power(self, base: Value, exponent: Value, type_: Type) -> Value:
        ops, number = self._ops, exponent.constant
        base = ops.to(base, type_)
        if type_.kind == "c":
            # The shortcuts of NumPy's `**`. Each has its own results at zeros and infinities.
            if number in _COMPLEX_POWERS:
                return ops.helper(_COMPLEX_POWERS[number], [base], type_)
            return ops.helper("pow", [base, exponent], type_)
        if number is not None and math.isfinite(number):
            whole = int(number)
            if whole == number and (whole >= 0 or not type_.is_integer):
                if type_.weak and type_.is_integer and base.constant is not None:
                    whole = min(whole, MOST_CONSTANT_BITS) if abs(base.constant) > 1 else whole
                    return ops.constant(base.constant**whole, type_)
                if abs(whole) <= _MAX_MULTIPLIED_POWER:
                    product = self._multiplied(base, abs(whole))
                    return product if whole >= 0 else ops.binary("/", ops.constant(1), product)
            elif number == 0.5:
                return self.call("sqrt", [base])
            elif number == -0.5 and type_.kind == "f" and base.constant is None:
                return ops.helper("inverse_root", [base], type_)
        arguments = [base, ops.to(exponent, type_)]
        if type_.is_integer:
            return ops.helper("power", arguments, type_)
        if type_.weak and (folded := _folded("pow", arguments)) is not None:
            return ops.constant(folded, type_)
        return self._of_floats("pow", arguments, type_)

    def _multiplied(self, base: Value, exponent: int) -> Value:
        if exponent < 2:
            return base if exponent else self._ops.constant(1, base.type)
        square = self._ops.square(self._multiplied(base, exponent // 2))
        return self._ops.binary("*", square, base) if exponent % 2 else square

    def _opaque(self, name: str, arguments: Sequence[Value]) -> Value:
        if widest(arguments) > 1:
            raise NotVectorizable(f"{name} is not known to take vectors")
        ops, types = self._ops, [argument.type for argument in arguments]
        if self._types.is_registered(name):
            function = self._types.specialize(name, types)
            self.specialized.append(function)
            dtypes = {key: Type(t.numpy_dtype) for key, t in function.arg_id_to_dtype.items() if t}
            types = [dtypes.get(position, type_) for position, type_ in enumerate(types)]
            name, result = function.name_in_target or name, dtypes[-1]
        elif found := signature(self._types.kernel, name, types):
            types, result = list(found.parameters), found.result
        else:
            public = (each for each in functions.ARITIES if not each.startswith("_"))
            raise KernelError(
                f"{unknown_name('function', name, public)} If it is your own, polyfuse can't tell "
                f"the type of its result. Declare it in a preamble, as in "
                f"`float {name}(float a);`, and wrap a macro in such a function."
            )
        self.opaque[name, tuple(types)] = result
        code = call(
            name,
            *(self._in_own_type(ops.cast(x, _strong(own))) for x, own in zip(arguments, types)),
        )
        dtype = ops.computed_in(result)
        return Value(
            code if dtype.kind in "bc" else self._renderer.cast(code, dtype), result, dtype
        )

    def _in_own_type(self, value: Value) -> Expr:
        """C widens small integers, and a function may be overloaded."""
        is_small = value.type.is_integer and value.dtype.itemsize < 4
        return self._renderer.cast(value.code, value.dtype) if is_small else value.code


def _strong(type_: Type) -> Type:
    """A weak integer may be held in 32 bits or in 64."""
    return Type(type_.dtype) if type_.is_integer else type_


def _folded(name: str, arguments: Sequence[Value]) -> Any:
    """The function of real constants, in double precision, which the device may lack."""
    function = getattr(math, name, None) if name in functions.FLOATING or name == "pow" else None
    numbers = [argument.constant for argument in arguments]
    if function is None or not all(isinstance(number, int | float) for number in numbers):
        return None
    try:
        return function(*numbers)
    except (ArithmeticError, ValueError):
        return None
