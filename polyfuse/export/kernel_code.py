"""A kernel's host function, which takes its sizes and checks them as the runtime would."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.dataflow import reads_initial_value
from polyfuse.codegen.interface import (
    NARROW_LIMIT,
    Signature,
)
from polyfuse.codegen.module import c_strides
from polyfuse.codegen.names import Identifiers
from polyfuse.export import spelling
from polyfuse.export.launch_code import Binding, Code, LaunchCode, Passed, host_inames
from polyfuse.export.standalone import generate_standalone
from polyfuse.ir.expressions import Expr, add, call, multiply
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import show
from polyfuse.runtime.arguments import Argument, Parameters
from polyfuse.runtime.requirements import Requirements, spell_condition
from polyfuse.target import Target


class KernelCode(LaunchCode):
    """The kernel's inputs must have dtypes."""

    def __init__(self, kernel: Kernel, signature: Signature, target: Target) -> None:
        self._generated = generated = generate_standalone(kernel, signature, target)
        self._offsets = {name: array.offset for name, array in kernel.nest.arrays.items()}
        self._nest, self._is_narrow = kernel.nest, not signature.wide_indices
        self._parameters = Parameters(kernel)
        self._requirements = Requirements.of(kernel.nest, self._parameters)
        variables = {*self._parameters.by_name, *host_inames(generated.schedule)}
        names = Identifiers(variables, ())
        self._names = {name: names[name] for name in variables}
        super().__init__(names.own(kernel.name), generated.source, target.language)
        self.passed = list(map(self._passed, self._parameters.by_name.values()))
        self.statements += self._refusals()
        self.statements += self._work(generated, Binding(self._names, self._names, {}))

    def _passed(self, argument: Argument) -> Passed:
        name, own = argument.name, self._names[argument.name]
        if name in self._parameters.sizes:
            return Passed(own, np.dtype(np.int64), "a size")
        # An argument that nothing uses may have no type.
        dtype = self._generated.dtypes.get(name, np.dtype(np.float64))
        if not argument.is_array:
            return Passed(own, dtype, str(dtype))
        text = f"{dtype}[{', '.join(map(show, argument.shape))}]"
        if len(argument.shape) > 1 or argument.strides not in (None, (), (1,)):
            text += f" with strides ({', '.join(map(show, strides_of(argument)))})"
        if argument.has_offset:
            text += f" from element {show(self._offsets[name])} on"
        if not argument.is_output:
            return Passed(own, dtype, text, "read")
        is_updated = reads_initial_value(self._nest, name)
        return Passed(own, dtype, text, "read and written" if is_updated else "written")

    def _span(self, array: Argument) -> Expr:
        """How many elements the array's memory must have."""
        if None in array.shape:
            return 0
        if _is_dense(array):
            return multiply(*(p.Max((extent, 0)) for extent in array.shape))
        return _unless_empty(array, add(self._end(array, p.Max), 1))

    def _end(self, array: Argument, extremum: Any) -> Expr:
        """The place of the array's first element in memory for `p.Min`, or its last for `p.Max`."""
        axes = zip(array.shape, strides_of(array))
        reaches = (multiply(add(extent, -1), extremum((stride, 0))) for extent, stride in axes)
        return add(self._offsets[array.name], *reaches)

    def _size(self, expr: Expr) -> str:
        return spelling.size(expr, self._names)

    def _refusals(self) -> Code:
        for assumption in self._requirements.assumptions:
            if assumption is not True:
                message = f"The kernel assumes {spell_condition(assumption)}."
                yield self._refuse(f"!({self._size(assumption)})", message)
        for message, condition in self._requirements.out_of_bounds:
            yield self._refuse(self._size(condition), message)
        for read in self._requirements.unset:
            yield self._refuse(self._size(read.condition), read.message())
        yield from self._narrowing(self._generated, self._names)
        if self._is_narrow:
            yield from self._too_wide()
        yield from self._unfit_arrays()

    def _too_wide(self) -> Code:
        sizes = [p.Variable(name) for name in sorted(self._parameters.sizes)]
        spans = [self._span(array) for array in self._parameters.arrays.values()]
        counts = [*sizes, *(multiply(-1, size) for size in sizes), *spans]
        counts += [scratch.elements for scratch in self._generated.scratch]
        yield self._refuse(
            "\n    || ".join(f"{self._size(count)} >= {NARROW_LIMIT}" for count in counts),
            "The sizes are too large for 32-bit indices. Export the kernel with 64-bit ones.",
        )

    def _unfit_arrays(self) -> Code:
        arrays, names = self._parameters.arrays, self._names
        for name, array in arrays.items():
            if name in self._generated.dtypes:
                size = multiply(self._generated.dtypes[name].itemsize, self._span(array))
                yield self._require_array(name, names[name], self._size(size))
            # A CUDA pointer may lie within its allocation, but a buffer has nothing before it.
            if self.language == "opencl" and not _is_dense(array) and None not in array.shape:
                first = self._size(_unless_empty(array, self._end(array, p.Min)))
                yield self._refuse(f"({first}) < 0", f"{name!r} would start before its buffer.")
        used = [array for name, array in arrays.items() if name in self._generated.dtypes]
        for a, b in combinations(used, 2):
            if a.is_output or b.is_output:
                message = f"{a.name!r} and {b.name!r} must not share memory."
                yield self._refuse(self._overlap(a, b), message)

    def _overlap(self, a: Argument, b: Argument) -> str:
        """Arrays overlap if their spans meet, unless they interleave, as blocks of columns do."""
        own_a, own_b = self._names[a.name], self._names[b.name]
        pitches = [0]
        if not (_is_dense(a) or _is_dense(b) or None in (*a.shape, *b.shape)):
            pitches += [call("abs", step) for step in self._steps(a)]
        tests = [own_a, own_b]
        for pitch in pitches:
            (first_a, bytes_a), (first_b, bytes_b) = self._run(a, pitch), self._run(b, pitch)
            gap = f"pf_distance({own_a}, {own_b}) + ({first_b}) - ({first_a})"
            tests.append(f"pf_meet({gap}, {bytes_a}, {bytes_b}, {self._size(pitch)})")
        return "\n    && ".join(tests)

    def _steps(self, array: Argument) -> list[Expr]:
        size = self._generated.dtypes[array.name].itemsize
        return [multiply(size, stride) for stride in strides_of(array)]

    def _run(self, array: Argument, pitch: Expr) -> tuple[str, str]:
        """The first byte and the length of what the array covers, up to multiples of `pitch`."""
        if None in array.shape:
            return "0", f"pf_bytes({self._names[array.name]})"
        size, reaches = self._generated.dtypes[array.name].itemsize, []
        for extent, step in zip(array.shape, self._steps(array)):
            reach = multiply(add(extent, -1), step)
            repeats = p.Comparison(p.Remainder(step, pitch), "==", 0)
            reaches.append(reach if pitch == 0 else p.If(repeats, 0, reach))
        first = add(multiply(size, self._offsets[array.name]), *(p.Min((r, 0)) for r in reaches))
        length = add(size, *(call("abs", reach) for reach in reaches))
        return self._size(first), self._size(_unless_empty(array, length))


def strides_of(array: Argument) -> tuple[Expr, ...]:
    return c_strides(array.shape) if array.strides is None else tuple(map(multiply, array.strides))


def _is_dense(array: Argument) -> bool:
    return strides_of(array) == c_strides(array.shape) and not array.has_offset


def _unless_empty(array: Argument, place: Expr) -> Expr:
    return p.If(p.Comparison(p.Min((*array.shape, 1)), ">", 0), place, 0)
