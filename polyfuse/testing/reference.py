"""A reference's results on random inputs, to which any number of kernels can be compared."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from polyfuse.analysis.inputs import is_small, shape_of
from polyfuse.analysis.interpreter import Interpreter, can_interpret
from polyfuse.errors import ArgumentError
from polyfuse.frontend.records import packed
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.variables import declared_dtype
from polyfuse.loopy_io.from_loopy import as_kernel, is_kernel, unwrapped
from polyfuse.program.compiled import compile
from polyfuse.runtime.memory import Array
from polyfuse.testing.comparison import (
    Difference,
    first_difference,
    is_inexact,
    relative_tolerance,
    sensitivities,
)
from polyfuse.testing.inputs import InputGenerator
from polyfuse.testing.runners import (
    Arguments,
    NumpyReference,
    own_arguments,
    run_compiled,
    time_compiled,
    untagged,
)
from polyfuse.testing.timing import Timing


class _KernelReference:
    """A kernel in its written order: interpreted where that is quick, and else compiled."""

    def __init__(self, kernel: Kernel, device: Any, inputs: Sequence[str]) -> None:
        self._kernel, self._device, self._inputs = kernel, device, inputs

    @cached_property
    def _compiled(self) -> Any:
        return compile(untagged(self._kernel), self._device)

    def _is_interpreted(self, arguments: Arguments) -> bool:
        nest = self._kernel.nest
        return can_interpret(nest) and is_small(nest, {n: arguments[n] for n in nest.sizes})

    def __call__(self, arguments: Arguments) -> dict[str, Array]:
        if self._is_interpreted(arguments):
            return Interpreter(self._kernel, own_arguments(self._kernel, arguments)).run()
        return run_compiled(self._compiled, arguments)

    def time(self, arguments: Arguments) -> Timing | None:
        if self._is_interpreted(arguments):
            return None
        return time_compiled(self._compiled, arguments, self._inputs)


class Oracle:
    """A kernel or a NumPy function, with arguments that also suit all of `kernels`."""

    def __init__(
        self,
        ref: Any,
        kernels: Sequence[Kernel],
        parameters: Mapping[str, Any],
        device: Any,
        seed: int,
    ) -> None:
        ref = unwrapped(ref)
        self.run: _KernelReference | NumpyReference
        self.inner_dtypes = []
        if is_kernel(ref) or not callable(ref):
            ref = as_kernel(ref)
            self.generator = InputGenerator([ref, *kernels], parameters, seed)
            self.run = _KernelReference(ref, device, self.generator.inputs)
            self.inner_dtypes = list(map(declared_dtype, ref.nest.temporaries.values()))
        else:
            self.generator = InputGenerator(kernels, parameters, seed)
            self.run = NumpyReference(ref, kernels[0], self.generator.inputs)
        self._saw_numbers: dict[str, bool] = {}

    def other_sizes(self) -> list[dict[str, int]]:
        # NumPy refuses the maximum of nothing, and warns about the mean.
        allows_empty = not isinstance(self.run, NumpyReference)
        return [
            sizes for sizes in self.generator.other_sizes() if allows_empty or all(sizes.values())
        ]

    def cases(self, sizes: Mapping[str, int]) -> Iterator[Case]:
        for signed in (True, False):
            case = Case(self, sizes, self.generator.arguments(sizes, signed=signed))
            for name, array in case.expected.items():
                if not case.untouched[name].all():
                    numbers = not (np.isnan(array) | case.untouched[name]).all()
                    self._saw_numbers[name] = self._saw_numbers.get(name, False) or numbers
            yield case
            # Roots and logarithms of signed inputs leave NaNs, which hide the other errors.
            if not any(np.isnan(array).any() for array in case.expected.values()):
                return

    def require_numbers(self) -> None:
        """Raise if an output was NaN throughout all the cases so far."""
        for name in (name for name, saw in self._saw_numbers.items() if not saw):
            raise ArgumentError(
                f"The reference's {name!r} is all NaN on random inputs, so a match would show "
                "nothing. Pass valid arrays in `parameters`."
            )

    def time(self, arguments: Arguments) -> Timing | None:
        return self.run.time(arguments)


class Case:
    """One set of arguments, and what the reference makes of it."""

    def __init__(self, reference: Oracle, sizes: Mapping[str, int], arguments: Arguments) -> None:
        self._reference, self._sizes, self.arguments = reference, sizes, arguments
        self._inputs = reference.generator.inputs
        self.expected = reference.run(arguments)
        self.untouched = {name: np.zeros(a.shape, bool) for name, a in self.expected.items()}
        for name in self.expected.keys() & arguments.keys() - set(self._inputs):
            if arguments[name].shape == self.expected[name].shape:
                self.untouched[name] |= self.expected[name] == arguments[name]

    @cached_property
    def _sensitivity(self) -> dict[str, Array]:
        return sensitivities(self._reference.run, self.arguments, self.expected, self._inputs)

    def mismatch(
        self, test: Any, rtol: float | None = None, atol: float = 0.0, check_result: Any = None
    ) -> str | None:
        """Run a compiled kernel on copies of the arguments, and say where its results differ."""
        if other_outputs := self._other_outputs(test.kernel):
            return other_outputs
        found = run_compiled(test, self.arguments)
        if check_result is not None:
            return self._refusal_by(check_result, found)
        for name, array in self.expected.items():
            difference = first_difference(
                found[name],
                array,
                self.untouched[name],
                self._tolerance(name) if rtol is None else rtol,
                atol,
                lambda name=name: self._sensitivity[name],  # type: ignore[misc]
            )
            if difference is not None:
                start = None if name in self._inputs else self.arguments[name]
                return _explain(name, difference, found[name], array, start)
        return None

    def _refusal_by(self, check_result: Any, found: Mapping[str, Array]) -> str | None:
        found, expected = (
            packed(self._reference.generator.parts, x) for x in (found, self.expected)
        )
        for name, array in expected.items():
            agrees, message = check_result(found[name].flatten(), array.flatten())
            if not agrees:
                return f"check_result refuses {name!r}: {message}"
        return None

    def _tolerance(self, output: str) -> float:
        values = [self.arguments[name] for name in (*self._inputs, output)]
        dtypes = [value.dtype for value in values if is_inexact(value)]
        dtypes += [dtype for dtype in self._reference.inner_dtypes if dtype is not None]
        # The longest sum runs along one size, or over all that an input has per output element.
        per_element = max(map(np.size, values)) // max(self.arguments[output].size, 1)
        return relative_tolerance(dtypes, max([per_element, *self._sizes.values()]))

    def _other_outputs(self, kernel: Kernel) -> str | None:
        for name, array in self.expected.items():
            if name not in kernel.nest.outputs:
                return f"It does not write {name!r}."
            shape = shape_of(kernel.nest.arrays[name], self._sizes)
            is_split = len(shape) > array.ndim and math.prod(shape) >= array.size
            if shape != array.shape and not is_split:
                return f"{name!r} has shape {shape}, and the reference's has {array.shape}."
        for name in kernel.nest.outputs:
            if name in self._inputs and name not in self.expected:
                return f"It overwrites the input {name!r}, and the reference does not."
        return None


def _explain(
    name: str, difference: Difference, found: Array, expected: Array, poison: Array | None
) -> str:
    index = difference.index
    element = f"{name}[{','.join(map(str, index))}]" if index else name
    if poison is not None and found[index] == poison[index]:
        text = f"{element} was not written, and should be {expected[index]!s}."
    elif poison is not None and expected[index] == poison[index]:
        text = f"{element} was overwritten with {found[index]!s}. The reference leaves it alone."
    else:
        margin = f" within {difference.allowed:.2g}" if difference.allowed else ""
        text = f"{element} is {found[index]!s}, and should be {expected[index]!s}{margin}."
    return f"{text}\n  {difference.count} of {found.size} elements differ."
