"""An operator that is written as a NumPy function."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from inspect import signature
from typing import Any

from polyfuse.errors import CompileError
from polyfuse.jit import jit
from polyfuse.pipeline.operators import Operator
from polyfuse.pipeline.parameters import Parameter
from polyfuse.tracing.state.purity import note_jitted


class FunctionOperator(Operator):
    """`function(x, **parameters)`, which `jit` compiles. Its signature names the parameters."""

    def __init__(
        self,
        function: Callable[..., Any],
        /,
        input_type: Hashable,
        output_type: Hashable = None,
        **values: Any,
    ) -> None:
        if not callable(function):
            raise CompileError(f"FunctionOperator takes a function, not {function!r}.")
        self.function, self.input_type, self.output_type = function, input_type, output_type
        arguments = list(signature(function).parameters.values())
        named = [a for a in arguments[1:] if a.kind in (a.POSITIONAL_OR_KEYWORD, a.KEYWORD_ONLY)]
        if len(named) != len(arguments) - 1 or arguments[0].kind is arguments[0].VAR_POSITIONAL:
            raise CompileError(f"{self.name} must take an array, and then parameters by name.")
        self.parameters = [Parameter(a.name, optional=a.default is not a.empty) for a in named]
        super().__init__(**values)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self).__name__)

    def lower(self, *variant: Any) -> Any:
        raise CompileError(f"{self.name} is a function, which has no kernel until it is called.")

    def jitted(self, device: Any) -> Any:
        function = self.function
        reads, writes = (getattr(t, "dtype", None) for t in (self.input_type, self.output_type))

        def operator(x: Any, /, **parameters: Any) -> Any:
            # The function may write its input, which is the caller's. Fusion removes the copy.
            y = function(x.astype(reads or x.dtype), **parameters)
            return y.astype(writes or y.dtype, copy=False)

        note_jitted(function)
        return jit(operator, device)
