"""`auto_test_vs_ref`: kernels against a reference, on random inputs at several sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import loopy as lp
import numpy as np
import pyopencl as cl

from polyfuse.analysis.inputs import is_small, shape_of
from polyfuse.analysis.interpreter import Interpreter, can_interpret
from polyfuse.analysis.sizes import describe
from polyfuse.analysis.types import declared_dtype
from polyfuse.errors import ArgumentError, MismatchError
from polyfuse.kernel.from_loopy import as_kernel
from polyfuse.kernel.kernel import Kernel
from polyfuse.runtime.compiled import compile
from polyfuse.testing.comparison import (
    Array,
    Difference,
    first_difference,
    is_inexact,
    relative_tolerance,
    sensitivities,
)
from polyfuse.testing.runners import (
    Arguments,
    NumpyReference,
    own_arguments,
    run_compiled,
    time_compiled,
    untagged,
)
from polyfuse.testing.timing import Timing
from polyfuse.testing.trials import Trials

_KERNELS = (Kernel, lp.TranslationUnit, lp.LoopKernel)


@dataclass(frozen=True)
class Report:
    """What a successful comparison covered, and the times of whole calls at the last sizes."""

    sizes: tuple[Mapping[str, int], ...]
    seed: int
    timings: tuple[Timing, ...]
    """One for each tested kernel."""
    reference_timing: Timing | None
    """None if the reference was only interpreted."""

    @property
    def timing(self) -> Timing:
        """That of the first tested kernel."""
        return self.timings[0]

    def __str__(self) -> str:
        count, last = len(self.sizes), describe(self.sizes[-1]) or "the fixed sizes"
        rows = [("reference", self.reference_timing)] if self.reference_timing else []
        for number, timing in enumerate(self.timings):
            rows.append((f"test {number}" if len(self.timings) > 1 else "test", timing))
        head = f"Results match at {count} set{'s' * (count > 1)} of sizes. Time per call at {last}:"
        return "\n".join([head, *(f"  {label:<9}  {timing}" for label, timing in rows)])


def auto_test_vs_ref(
    ref: Any,
    test: Any,
    *rest: Any,
    parameters: Mapping[str, Any] | None = None,
    device: Any = None,
    seed: int = 0,
    vary_sizes: bool = True,
    rtol: float | None = None,
    atol: float = 0.0,
    op_count: Sequence[float] = (),
    op_label: Sequence[str] = (),
    quiet: bool = False,
) -> Report:
    """Check that `test` computes what `ref` does, or raise `MismatchError`. Then time both.

    `ref` is a kernel, which runs in its written order, or a NumPy function that takes the inputs
    by name. `test` is a kernel, a compiled kernel or a list of them. `parameters` holds sizes and
    any scalars and arrays that should not be random. Loopy's `(ref, context, test)` works too.
    """
    if isinstance(test, cl.Context | cl.CommandQueue):
        device, test, rest = test, rest[0] if rest else ref, rest[1:]
    if len(rest) + (parameters is not None) > 1 or not all(isinstance(r, Mapping) for r in rest):
        raise ArgumentError("Call it as auto_test_vs_ref(ref, test, parameters={...}).")
    tests = [
        _compiled(each, device) for each in (test if isinstance(test, list | tuple) else [test])
    ]
    if not tests:
        raise ArgumentError("There is no kernel to test.")
    comparison = _Comparison(ref, tests, rest[0] if rest else parameters or {}, device, seed)
    with np.errstate(all="ignore"):
        report = comparison.run(vary_sizes, rtol, atol)
    if not quiet:
        print(report)
        for count, label in zip(op_count, op_label):
            print(f"  {label}/s:", ", ".join(f"{count / t.median:.3g}" for t in report.timings))
    return report


def _compiled(test: Any, device: Any) -> Any:
    is_compiled = callable(test) and isinstance(getattr(test, "kernel", None), Kernel)
    return test if is_compiled else compile(test, device)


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


class _Comparison:
    def __init__(
        self, ref: Any, tests: list[Any], parameters: Mapping[str, Any], device: Any, seed: int
    ) -> None:
        self._tests, self._seed = tests, seed
        kernels = [test.kernel for test in tests]
        ref = ref.kernel if isinstance(getattr(ref, "kernel", None), Kernel) else ref
        self._reference: _KernelReference | NumpyReference
        self._inner_dtypes = []
        if isinstance(ref, _KERNELS) or not callable(ref):
            ref = as_kernel(ref)
            self._trials = Trials([ref, *kernels], parameters, seed)
            self._reference = _KernelReference(ref, device, self._trials.inputs)
            self._inner_dtypes = list(map(declared_dtype, ref.nest.temporaries.values()))
        else:
            self._trials = Trials(kernels, parameters, seed)
            self._reference = NumpyReference(ref, kernels[0], self._trials.inputs)
        self._saw_numbers: dict[str, bool] = {}

    def run(self, vary_sizes: bool, rtol: float | None, atol: float) -> Report:
        choices = self._trials.other_sizes() if vary_sizes else []
        if isinstance(self._reference, NumpyReference):
            # NumPy refuses the maximum of nothing, and warns about the mean.
            choices = [sizes for sizes in choices if all(sizes.values())]
        choices.append(self._trials.main_sizes())
        for sizes in choices:
            for signed in (True, False):
                arguments = self._trials.arguments(sizes, signed=signed)
                # Roots and logarithms of signed inputs leave NaNs, which hide the other errors.
                if not self._compare(sizes, arguments, rtol, atol):
                    break
        for name in (name for name, saw in self._saw_numbers.items() if not saw):
            raise ArgumentError(
                f"The reference's {name!r} is all NaN on random inputs, so a match would show "
                "nothing. Pass valid arrays in `parameters`."
            )
        timings = [time_compiled(test, arguments, self._trials.inputs) for test in self._tests]
        return Report(tuple(choices), self._seed, tuple(timings), self._reference.time(arguments))

    def _compare(
        self, sizes: Mapping[str, int], arguments: Arguments, rtol: float | None, atol: float
    ) -> bool:
        """Raise if a test differs from the reference. Return whether the reference has NaNs."""
        expected, inputs = self._reference(arguments), self._trials.inputs
        sensitivity = cache(lambda: sensitivities(self._reference, arguments, expected, inputs))
        untouched = {}
        for name, array in expected.items():
            untouched[name] = np.zeros(array.shape, bool)
            if name in arguments and name not in inputs and arguments[name].shape == array.shape:
                untouched[name] |= array == arguments[name]
            if not untouched[name].all():
                numbers = not (np.isnan(array) | untouched[name]).all()
                self._saw_numbers[name] = self._saw_numbers.get(name, False) or numbers

        for number, test in enumerate(self._tests):
            fail = self._failure(number, sizes)
            _require_same_outputs(test.kernel, expected, inputs, sizes, fail)
            found = run_compiled(test, arguments)
            for name, array in expected.items():
                tolerance = self._tolerance(name, arguments, sizes) if rtol is None else rtol
                difference = first_difference(
                    found[name],
                    array,
                    untouched[name],
                    tolerance,
                    atol,
                    lambda name=name: sensitivity()[name],  # type: ignore[misc]
                )
                if difference is not None:
                    start = None if name in inputs else arguments[name]
                    raise fail(_explain(name, difference, found[name], array, start))
        return any(np.isnan(array).any() for array in expected.values())

    def _tolerance(self, output: str, arguments: Arguments, sizes: Mapping[str, int]) -> float:
        values = [arguments[name] for name in (*self._trials.inputs, output)]
        dtypes = [value.dtype for value in values if is_inexact(value)]
        dtypes += [dtype for dtype in self._inner_dtypes if dtype is not None]
        # The longest sum runs along one size, or over all that an input has per output element.
        per_element = max(map(np.size, values)) // max(arguments[output].size, 1)
        return relative_tolerance(dtypes, max([per_element, *sizes.values()]))

    def _failure(self, number: int, sizes: Mapping[str, int]) -> Callable[[str], MismatchError]:
        name = self._tests[number].kernel.name
        which = f"Test {number} ({name})" if len(self._tests) > 1 else name
        where = ", ".join(filter(None, [describe(sizes), f"seed={self._seed}"]))
        return lambda text: MismatchError(
            f"{which} differs from the reference at {where}.\n  {text}"
        )


def _require_same_outputs(
    kernel: Kernel,
    expected: Mapping[str, Array],
    inputs: Sequence[str],
    sizes: Mapping[str, int],
    fail: Callable[[str], MismatchError],
) -> None:
    for name, array in expected.items():
        if name not in kernel.nest.outputs:
            raise fail(f"It does not write {name!r}.")
        shape = shape_of(kernel.nest.arrays[name], sizes)
        if shape != array.shape:
            raise fail(f"{name!r} has shape {shape}, and the reference's has {array.shape}.")
    for name in (name for name in kernel.nest.outputs if name in inputs and name not in expected):
        raise fail(f"It overwrites the input {name!r}, and the reference does not.")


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
