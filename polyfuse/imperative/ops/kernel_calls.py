"""Calls of compiled kernels. The segment allocates their outputs, and calls back for the launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from pymbolic import evaluate

from polyfuse.codegen.interface import Signature
from polyfuse.imperative.ir.expressions import INDEX, Load
from polyfuse.imperative.ir.statements import Clobber, KernelCall
from polyfuse.imperative.values.arrays import begin_writing, empty
from polyfuse.imperative.values.builder import Unsupported, builder
from polyfuse.imperative.values.symbolic import (
    PYTHON_KINDS,
    Array,
    as_index,
    as_number,
    is_number,
    number_from,
    supported,
)
from polyfuse.ir.expressions import free_names
from polyfuse.program.compiled import CompiledKernel
from polyfuse.program.variants import typed_for_call
from polyfuse.runtime.arguments import Parameters, named_outputs
from polyfuse.runtime.requirements import Requirements


class _Callee(NamedTuple):
    launch: Callable[[list[Any]], bool]
    compiled: CompiledKernel

    def __call__(self, values: list[Any]) -> bool:
        return self.launch(values)


def call_kernel(compiled: CompiledKernel, given: Mapping[str, Any]) -> Any:
    build, parameters = builder(), Parameters(compiled.kernel)
    numbers = {name: as_number(value) for name, value in given.items() if is_number(value)}
    arrays = {name: value for name, value in given.items() if isinstance(value, Array)}
    if len(numbers) + len(arrays) < len(given) or parameters.parts:
        raise Unsupported("it passes a kernel what is neither an array nor a number")
    new = _new_outputs(compiled, parameters, arrays, given)
    # The kernel's own call starts these as zeros, or says that they are missing.
    copied = Requirements.of(compiled.kernel.nest, parameters).zeroed & new.keys()
    arrays |= new
    makers = {name: number_from(each, 2 * n) for n, (name, each) in enumerate(numbers.items())}

    def launch(values: list[Any]) -> bool:
        arguments = {name: make(values) for name, make in makers.items()}
        arguments.update(zip(arrays, values[2 * len(makers) :]))
        targets = {name: arguments.pop(name) for name in copied}
        results = compiled(**arguments)
        for name, target in targets.items():
            target[...] = results if len(parameters.outputs) == 1 else getattr(results, name)
        return True

    outputs = [arrays[name] for name in parameters.outputs]
    scalars = [part for each in numbers.values() for part in (each.expr, each.tag)]
    build.emit(
        KernelCall(_Callee(launch, compiled), scalars, [array.window for array in arrays.values()])
    )
    for output in outputs:
        begin_writing(output)
        anywhere = [build.variable("any", INDEX) for _ in output.buffer.shape]
        build.emit(Clobber(Load(output.buffer, anywhere)))
    return outputs[0] if len(outputs) == 1 else named_outputs(parameters.outputs, outputs)


def _new_outputs(
    compiled: CompiledKernel, parameters: Parameters, arrays: Any, given: Mapping[str, Any]
) -> dict[str, Array]:
    sizes = {name: value for name, value in given.items() if name in parameters.sizes}
    axes = [pair for n, x in arrays.items() for pair in zip(parameters.arrays[n].shape, x.shape)]
    for extent, length in axes * len(parameters.sizes):
        if len(unknown := free_names(extent) - sizes.keys()) == 1:
            (name,) = unknown
            at_zero, at_one = (evaluate(extent, sizes | {name: n}) for n in (0, 1))
            sizes |= {name: length - at_zero} if as_index(at_one - at_zero) == 1 else {}
    dtypes = {name: _type_of(value) for name, value in given.items() if name not in sizes}
    typed, outputs = typed_for_call(compiled.kernel, Signature(dtypes)), {}
    for name in (name for name in parameters.outputs if name not in given):
        declared = parameters.arrays[name].shape
        if not free_names(declared) <= sizes.keys():
            raise Unsupported(f"the shape of the kernel's output {name!r} is not evident")
        shape = [builder().larger(as_index(evaluate(extent, sizes)), 0) for extent in declared]
        outputs[name] = empty(shape, supported(Parameters(typed).arrays[name].dtype))
    return outputs


def _type_of(value: Any) -> Any:
    kind = value.dtype if isinstance(value, Array) else as_number(value).kind
    return kind if isinstance(kind, type) and kind in PYTHON_KINDS else np.dtype(kind)
