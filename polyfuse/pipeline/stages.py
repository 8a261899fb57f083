"""Running one operator of a compiled pipeline."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import lru_cache, partial
from typing import Any

from polyfuse.errors import ArgumentError, LimitError, TransformError
from polyfuse.ir.kernel import Kernel
from polyfuse.pipeline.editing import broadcast
from polyfuse.pipeline.functions import FunctionOperator
from polyfuse.pipeline.lowering import lowered, memoized, typed_for
from polyfuse.pipeline.neighbours import FusedKernels
from polyfuse.pipeline.operators import INPUT, OUTPUT, Operator
from polyfuse.pipeline.parameters import Parameter
from polyfuse.pipeline.tracing import as_input, example_of, traced_argument
from polyfuse.program.compiled import CompiledKernel
from polyfuse.program.variants import schedule_call
from polyfuse.runtime.variants import Scheduler, Variants
from polyfuse.tracing.arrays import Tracer
from polyfuse.tracing.ops.kernels import call_kernel
from polyfuse.tracing.trace import Trace

_MAX_SHAPES = 256

Calls = list[tuple["Stage", dict[str, Any]]]
"""Each stage with its arguments."""


class Stage:
    def __init__(self, op: Operator, device: Any) -> None:
        self.op, self._device = op, device
        self.scheduler = op._scheduler or schedule_call
        self._parameters = dict(op.arguments)
        self._kernels: dict[Hashable, Kernel] = {}
        self._compiled: dict[Hashable, tuple[CompiledKernel, list[str]]] = {}
        self._parts: list[tuple[Stage, dict[str, str]]] = []
        self._jitted: Any = op.jitted(device) if isinstance(op, FunctionOperator) else None
        self.latest: Any = self._jitted
        """The jitted function or the compiled kernel that its latest call ran."""

    def calls(self, shape: tuple[int, ...], arguments: dict[str, Any]) -> Calls:
        """This stage, or a stage for each of its parts if their kernels can't be fused."""
        if isinstance(self.op, FusedKernels) and not (self._kernels or self._parts):
            try:
                self.kernel(tuple(shape), arguments)
            except (TransformError, LimitError):
                stages = (Stage(part, self._device) for part in self.op.parts)
                self._parts = list(zip(stages, self.op._renamed))
        return [
            (stage, {own: arguments[name] for own, name in names.items() if name in arguments})
            for stage, names in self._parts
        ] or [(self, arguments)]

    def arguments(
        self, given: Mapping[str, Any], trace: Trace | None = None, *, complete: bool = True
    ) -> dict[str, Any]:
        """The kernel's arguments but `x`: a call's values, or else the operator's own, checked."""
        arguments = {}
        for name, parameter in self._parameters.items():
            value = given.get(parameter.name)
            if value is None:
                value = parameter.default
            if trace is not None and value is not None:
                arguments[name] = traced_argument(trace, parameter, value)
            # A cache would take -0.0 for 0.0.
            elif type(value) in (int, float) and value:
                arguments[name] = _number_argument(parameter, value)
            elif value is not None:
                arguments[name] = parameter.argument(value)
            elif complete and not parameter.optional:
                raise ArgumentError(
                    f"{parameter.name} is missing. Pass it to the call, or to its operator."
                )
        return arguments

    def kernel(self, shape: tuple[int, ...], arguments: Mapping[str, Any]) -> Kernel:
        """The unscheduled kernel for an input of that shape."""
        ranks = {name: getattr(value, "ndim", 0) for name, value in arguments.items()}
        variant = self.op._variant(shape, ranks)
        key = (variant, *ranks.items())
        if key not in self._kernels:
            self._kernels[key] = _broadcast(lowered(self.op, variant), *ranks.items())
        return self._kernels[key]

    def function(self, shape: tuple[int, ...], arguments: dict[str, Any]) -> CompiledKernel:
        """The compiled kernel. The arguments that it has no use for are removed."""
        key = (shape, *arguments, *[getattr(value, "ndim", 0) for value in arguments.values()])
        found = self._compiled.get(key)
        if found is None:
            if len(self._compiled) >= _MAX_SHAPES:
                self._compiled.clear()
            kernel = self.kernel(tuple(shape), arguments)
            unused = [name for name in arguments if name not in kernel.entry.arg_dict]
            found = self._compiled[key] = _compiled(kernel, self._device, self.scheduler), unused
        for name in found[1]:
            del arguments[name]
        return found[0]

    def run(self, x: Any, arguments: dict[str, Any]) -> tuple[Any, list[Any]]:
        """The result, and the statuses."""
        if self._jitted is not None:
            return self._run_function(x, arguments), []
        try:
            outputs = (
                self._traced(x, arguments) if type(x) is Tracer else self._called(x, arguments)
            )
        except ArgumentError as error:
            cause, advice, _ = str(error).partition(" Pass ")
            if not (advice and "don't determine" in cause):
                raise
            raise ArgumentError(
                f"{self.op!r}: {cause} List each in its operator's `parameters` and pass it, or "
                "declare the arrays' shapes in the kernel."
            ) from None
        result, statuses = outputs.pop(OUTPUT), list(outputs.values())
        return result, [*statuses, result] if self.op._output_is_status else statuses

    def _called(self, x: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        self.latest = function = self.function(x.shape, arguments)
        result = function(**arguments, **{INPUT: x})
        if isinstance(result, tuple):
            return dict(zip(function.kernel.nest.outputs, result))
        return {OUTPUT: result}

    def _traced(self, x: Tracer, arguments: dict[str, Any]) -> dict[str, Any]:
        shape = x._view.shape
        kernel = self.kernel(shape, arguments)
        given = {name: value for name, value in arguments.items() if name in kernel.entry.arg_dict}
        examples = {
            name: example_of(value, fixed=name in kernel.nest.sizes)
            for name, value in given.items()
        }
        _, outputs, sizes = typed_for(kernel, shape, x.dtype, examples)
        inputs = {INPUT: x} | {name: value for name, value in given.items() if name not in sizes}
        return call_kernel(x._trace, kernel, self.scheduler, inputs, outputs, sizes)

    def _run_function(self, x: Any, arguments: dict[str, Any]) -> Any:
        trace = x._trace if type(x) is Tracer else None
        return as_input(trace, self._jitted(as_input(trace, x), **arguments))


@lru_cache(maxsize=64, typed=True)
def _number_argument(parameter: Parameter, value: float) -> Any:
    """Calls mostly repeat their numbers, and checking a few takes as long as a small kernel."""
    return parameter.argument(value)


@memoized
def _broadcast(kernel: Kernel, *ranks: tuple[str, int]) -> Kernel:
    return broadcast(kernel, dict(ranks))


@memoized
def _compiled(kernel: Kernel, device: Any, scheduler: Scheduler) -> CompiledKernel:
    return CompiledKernel(kernel, device, True, partial(Variants, schedule=scheduler))
