"""`auto_test_vs_ref`: kernels against a reference, on random inputs at several sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from polyfuse.analysis.sizes import describe
from polyfuse.errors import ArgumentError, MismatchError
from polyfuse.kernel.kernel import Kernel
from polyfuse.runtime.compiled import compile
from polyfuse.testing.reference import Reference
from polyfuse.testing.runners import time_compiled
from polyfuse.testing.timing import Timing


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
    kernels = [each.kernel for each in tests]
    reference = Reference(ref, kernels, rest[0] if rest else parameters or {}, device, seed)
    with np.errstate(all="ignore"):
        report = _compare(reference, tests, vary_sizes, rtol, atol)
    if not quiet:
        print(report)
        for count, label in zip(op_count, op_label):
            print(f"  {label}/s:", ", ".join(f"{count / t.median:.3g}" for t in report.timings))
    return report


def _compiled(test: Any, device: Any) -> Any:
    is_compiled = callable(test) and isinstance(getattr(test, "kernel", None), Kernel)
    return test if is_compiled else compile(test, device)


def _compare(
    reference: Reference, tests: list[Any], vary_sizes: bool, rtol: float | None, atol: float
) -> Report:
    trials = reference.trials
    choices = [*(reference.other_sizes() if vary_sizes else []), trials.main_sizes()]
    for sizes in choices:
        for case in reference.cases(sizes):
            for number, test in enumerate(tests):
                if mismatch := case.mismatch(test, rtol, atol):
                    name = test.kernel.name
                    which = f"Test {number} ({name})" if len(tests) > 1 else name
                    where = ", ".join(filter(None, [describe(sizes), f"seed={trials.seed}"]))
                    raise MismatchError(
                        f"{which} differs from the reference at {where}.\n  {mismatch}"
                    )
    reference.require_numbers()
    timings = [time_compiled(test, case.arguments, trials.inputs) for test in tests]
    return Report(tuple(choices), trials.seed, tuple(timings), reference.time(case.arguments))
